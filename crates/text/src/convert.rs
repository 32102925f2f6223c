//! Turns a file's lines into what the broker stores.

use millpond_core::internal::*;
use millpond_core::{Commit, NewMessage, Result, export};

use crate::lines::Line;

/// Returns a commit that sends each line to `queue`, as the body of a copy of `model`.
pub fn sends(lines: &[Line], queue: &str, model: &NewMessage) -> Commit {
    let messages = lines.iter().map(|line| {
        let mut message = model.clone();
        message.parts_mut().body = line.text.as_bytes().into();
        message
    });
    Commit::new().send_batch(queue, messages)
}

/// Parses the next lines of the export that `input` has read so far.
pub fn export_lines(lines: &[Line], input: &mut export::Input) -> Result<Vec<export::Line>> {
    lines.iter().map(|line| input.read(&line.text)).collect()
}
