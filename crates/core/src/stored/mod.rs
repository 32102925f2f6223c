//! The JSON that engines store, in types of its own.
//!
//! A request may change its shape or tighten a limit, but what a release has stored must read the
//! same in all later ones. So nothing here is shared with `json`, and no limit is checked. A field
//! can be added if it is optional. None may be removed, or change its meaning.
//!
//! A schedule's cron expression or calendar is the one part that the current code interprets. Tests
//! pin the unusual ones that version 1 accepted.

mod plan;
mod schedule;
pub mod settings;
mod values;

pub use schedule::{Part, StoredSchedule, plan_json, progress_json};
