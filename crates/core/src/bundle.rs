//! Bundles: named sets of jobs, in any queues, that other jobs can follow.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::check::{MAX_BUNDLE_QUEUES, quote, too_large};
use crate::fields::with_fields;
use crate::{Error, ErrorCode, Json, State};

/// How long a bundle is kept after its members and its followers have ended.
pub const BUNDLE_KEPT_FOR: Duration = Duration::from_hours(24);

with_fields! {
    BundleFields,
    /// A bundle, as it was when it was read.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    #[non_exhaustive]
    pub struct Bundle {
        /// The bundle's name.
        pub name: String,
        /// How many members are in each state.
        pub counts: BundleCounts,
        /// The queues that its members and its followers were sent to, by name.
        pub queues: Vec<String>,
    }
}

with_fields! {
    BundleCountsFields,
    /// The numbers of a bundle's members, by state.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    #[non_exhaustive]
    pub struct BundleCounts {
        /// Ready or scheduled.
        pub waiting: u64,
        /// With a worker.
        pub leased: u64,
        /// Acked.
        pub done: u64,
        /// Dead, or in a dead-letter queue.
        pub dead: u64,
        /// Canceled, or removed before they were done.
        pub canceled: u64,
    }
}

with_fields! {
    MemberFields,
    /// What has become of one member of a bundle.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    #[non_exhaustive]
    pub struct Member {
        /// The queue that the member was sent to.
        pub queue: String,
        /// The id that the member was sent with.
        pub id: String,
        /// The member's state. One that was removed before it was done is canceled.
        pub state: State,
        /// The result that the member was acked with.
        pub result: Option<Json>,
    }
}

/// The bundles that a stored job belongs to and follows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ties {
    pub bundle: Option<String>,
    pub after: Vec<String>,
}

impl Ties {
    /// Returns the ties as a message keeps them: `None` if there are none.
    #[inline]
    pub fn boxed(self) -> Option<Box<Self>> {
        (self.bundle.is_some() || !self.after.is_empty()).then(|| self.into())
    }
}

/// The errors of bundles. The SQL has the same words.
#[easy_ext::ext(BundleInternals)]
pub impl Bundle {
    fn not_found(name: &str) -> Error {
        let message = format!(
            "there is no bundle {}; a bundle begins with its first member, and is kept for a day \
             after its jobs have ended",
            quote(name)
        );
        Error::new(ErrorCode::NotFound, message)
    }

    fn circular() -> Error {
        Error::invalid(
            "the job would wait for itself, since it follows its own bundle or one that waits for \
             it; leave that out of `after`",
        )
    }

    fn foreign_duplicate(id: &str, name: &str) -> Error {
        Error::invalid(format!(
            "the id {} is taken by a job that is not in bundle {}; give the member another id",
            quote(id),
            quote(name)
        ))
    }

    fn too_many_queues(name: &str) -> Error {
        too_large(format!(
            "bundle {} would have jobs in over {MAX_BUNDLE_QUEUES} queues; split it, and follow \
             all the parts",
            quote(name)
        ))
    }

    /// Returns the last error of a follower that can never run.
    fn lost_member(name: &str) -> String {
        format!("a member of bundle {} was canceled, purged or dropped", quote(name))
    }

    /// Returns the error for retrying a follower that still waits.
    fn still_awaited() -> Error {
        let message = "the job waits for a bundle, and cannot run before it; `millpond why` says what holds it";
        Error::new(ErrorCode::InUse, message)
    }
}
