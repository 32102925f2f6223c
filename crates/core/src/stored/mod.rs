//! The JSON that engines store, in types of its own.
//!
//! A request may change its shape or tighten a limit, but what a release has stored must read the same
//! in all later ones. So nothing here is shared with `json`, and no limit is checked. A field can be
//! added if it is optional. None may be removed, or change its meaning.
//!
//! A plan's times are the one part that today's code interprets. Tests pin the odd ones that version 1 took.

mod plan;
mod schedule;
pub(crate) mod settings;
mod values;

pub(crate) use schedule::Part;
pub use schedule::{StoredSchedule, plan_json, progress_json};
