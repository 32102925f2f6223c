//! Extending a lease within caps, for protocols whose workers hold a lease under a policy.

use std::time::Duration;

use crate::{Limit, Outcome};

/// An attempt is *granted* a length, at first that of its lease. This changes that length, and ends
/// the lease with it, or earlier if `gap` says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CappedExtension {
    pub wish: Wish,
    /// The most that it is granted, from the start of the attempt, unless it has more already.
    pub longest: Limit<Duration>,
    /// The lease ends this long from now, unless it is extended again.
    pub gap: Limit<Duration>,
    pub kind: ExtensionKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wish {
    /// This much more than it has been granted.
    More(Duration),
    FromNow(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExtensionKind {
    /// It is not counted, not refused at a cap, and takes away nothing that was granted.
    Heartbeat,
    /// It counts among the lease's extensions, which may come to `most`.
    Renewal { most: Limit<u32> },
}

/// The answer to a [`CappedExtension`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extended {
    /// The lease has this long left.
    By(Duration),
    /// A renewal that is one too many, or asks for more when there is none. The lease stays as it is.
    AtCap,
    NotHeld(Outcome),
}
