//! The lines of an export that hold bundles and their members, and the part of a message's line
//! that ties it to them.

use serde::{Deserialize, Serialize};

use crate::{Error, Json, Member, Result, State, Timestamp, check};

/// The line that begins a bundle. From here to the bundle's `bundle_end` line, which follows all
/// messages, an import lets none of its followers run or die.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BundleLine {
    pub name: String,
    /// When the first member was sent. It tells the bundle from others that have had its name.
    pub created_at: Timestamp,
    pub queues: Vec<String>,
    /// Whether the bundle has had a follower.
    pub followed: bool,
    /// When the last of its members and followers ended, if all have.
    pub ended_at: Option<Timestamp>,
}

/// One member of a bundle. One that is not done counts as canceled, unless a message's line has its
/// `position`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemberLine {
    pub bundle: String,
    /// A number that orders the bundle's members, as they were sent.
    pub position: u64,
    pub queue: String,
    pub id: String,
    pub done: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<Json>,
}

/// How far a follower has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Following {
    /// The job waits for no bundle: those that it follows have let it go, or it follows none.
    #[default]
    Released,
    /// It waits for its bundles, or would if it were redriven.
    Waiting,
    /// It waits again after a redrive, and no longer minds members that were canceled.
    Forgiving,
}

/// Returns the error for importing a bundle whose name another has.
pub fn bundle_conflict(name: &str) -> Error {
    Error::invalid(format!(
        "there is a different bundle {name:?} here; wait until it is gone, or import somewhere else"
    ))
}

impl BundleLine {
    pub fn check(&self) -> Result<()> {
        check::bundle(&self.name)?;
        if !(1..=check::MAX_BUNDLE_QUEUES).contains(&self.queues.len()) {
            return Err(Error::invalid("`queues` is empty or too long, for a bundle"));
        }
        self.queues.iter().try_for_each(|queue| check::queue(queue))
    }
}

impl MemberLine {
    pub fn new(bundle: &str, position: u64, Member { queue, id, state, result }: Member) -> Self {
        Self { bundle: bundle.into(), position, queue, id, done: state == State::Done, result }
    }

    pub fn check(&self) -> Result<()> {
        check::bundle(&self.bundle)?;
        check::queue(&self.queue)?;
        check::name("id", &self.id)?;
        if self.position > check::MAX_COUNT || (self.result.is_some() && !self.done) {
            return Err(Error::invalid("`position` or `result` is wrong, for a bundle's member"));
        }
        check::result(self.result.as_ref())
    }
}
