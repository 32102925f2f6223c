//! What a message that is ready or scheduled waits for, as callers see it.

use serde::{Deserialize, Serialize};

/// What a ready or scheduled message waits for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Waiting {
    /// The first obstacle, in the order of [`Reason`].
    pub reason: Reason,
    /// A sentence for a person. Its wording can change.
    pub detail: String,
}

/// The obstacles to a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The message was sent or released with a delay, and no attempt has failed.
    Delay,
    /// An attempt failed, and the next is not due yet.
    Backoff,
    /// The queue is paused.
    Paused,
    /// Other messages with the same key go first.
    Key,
    /// The queue has `concurrency` messages leased.
    Concurrency,
    /// The queue's `rate`, or the `key_rate` of the message's key, is used up.
    Rate,
    /// The workers are busy with other messages.
    Backlog,
    /// Nobody is receiving from the queue.
    NoWorker,
    /// The job follows a bundle that has an unfinished or a dead member. No other reason comes
    /// before this one.
    After,
    /// A reason from a later release.
    #[serde(other)]
    Unknown,
}
