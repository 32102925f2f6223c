//! The text that the command line reads from files, and prints to terminals.
//!
//! This code runs for every byte of a large input or output. It is a crate so that it is optimised
//! in the `release` profile, which leaves the rest of the command line unoptimised.
//!
//! This crate is internal to millpond and can change in any release.

mod convert;
mod decode;
mod items;
mod lines;
mod show;

pub use convert::{export_lines, sends};
pub use decode::decode;
pub use items::{lines_as_items, nul_separated_items};
pub use lines::{Line, Lines};
pub use show::{body, event_rows, events_as_json, json_line, sanitize, sanitize_json};
