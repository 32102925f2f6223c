//! Lease extensions with upper limits, for protocols such as ChronoQueue's that have lease
//! policies.

use std::time::Duration;

use crate::{Limit, Outcome};

/// A request to extend a lease within limits. An attempt's *grant* is the total time that it may
/// run, at first the length of its lease. The request changes the grant. The lease then ends when
/// the grant does, or `gap` from now if that is sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CappedExtension {
    pub requested: RequestedLength,
    /// The most total time that the attempt may be given, counted from its start. An attempt that
    /// already has more keeps it.
    pub longest: Limit<Duration>,
    /// The longest time from now that the lease lasts without another extension.
    pub gap: Limit<Duration>,
    pub kind: ExtensionKind,
}

/// How much running time a [`CappedExtension`] asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestedLength {
    /// This much more than the attempt has been granted so far.
    More(Duration),
    /// A grant that ends this long from now.
    FromNow(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExtensionKind {
    /// A sign of life. It is not counted as an extension, is never refused at a limit, and never
    /// shortens the grant.
    Heartbeat,
    /// An extension that is counted. It is refused once the lease has had `most` of them.
    Renewal { most: Limit<u32> },
}

/// The answer to a [`CappedExtension`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extended {
    /// The extension succeeded, and the lease has this long left.
    By(Duration),
    /// The renewal was refused: the lease has had too many, or already has the longest grant. The
    /// lease is unchanged.
    AtCap,
    /// The caller does not have the lease. The outcome says why.
    NotLeased(Outcome),
}
