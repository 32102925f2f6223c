//! Sends a file's lines to the broker in batches, and tells the user how many were stored if it
//! fails or is interrupted.

use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use millpond_core::check::MAX_BATCH_BYTES;
use millpond_text::{Line, Lines};

use crate::failure::Failure;
use crate::interrupt::on_interrupt;
use crate::{output, progress};

/// Stores each line of a file as a message, and returns how many there were.
pub async fn as_messages(
    path: &Path,
    store: impl AsyncFn(&[Line]) -> millpond::Result<()>,
) -> Result<u64, Failure> {
    let lines = Lines::open(path, MAX_BATCH_BYTES).map_err(Failure::Failed)?;
    // These are the numbers of the last line that is surely stored, and of the last that may be.
    let reached = Arc::new(Mutex::new([0, 0]));
    let seen = reached.clone();
    let interrupt = on_interrupt(move || {
        // The lock is never released, so that no more lines are sent before the exit.
        let reached = ManuallyDrop::new(seen.lock().unwrap_or_else(PoisonError::into_inner));
        let [sure, unsure] = **reached;
        let doubt =
            if unsure > sure { format!(", perhaps those up to {unsure},") } else { String::new() };
        output::note(&format!(
            "\nmillpond: stopped; sent the lines up to {sure}{doubt} and none after them"
        ));
    })?;
    // Ctrl-C also ends the program that writes to our pipe, perhaps in the middle of a line, which
    // looks like the normal end of the input. So after a signal this thread parks, and neither
    // sends the cut line nor reports success.
    let store = async |lines: &[Line]| {
        interrupt.park_if_signaled();
        let record_progress = |which: usize| {
            reached.lock().unwrap_or_else(PoisonError::into_inner)[which] =
                lines[lines.len() - 1].number
        };
        record_progress(1);
        let stored = store(lines).await;
        if stored.is_ok() {
            record_progress(0);
        }
        stored
    };
    let outcome = all(lines, "sending", store).await;
    interrupt.park_if_signaled();
    outcome.map_err(|StoreError { fault, stored, is_in_doubt }| {
        let sent = output::count(stored, "message");
        let rest = if is_in_doubt {
            "perhaps those too, and none after them"
        } else {
            "and none after it"
        };
        Failure::Failed(format!("{fault}\nsent {sent} from the lines before that, {rest}"))
    })
}

/// Why not all lines were stored.
pub struct StoreError {
    /// The error's text, which names the line or lines.
    pub fault: String,
    pub stored: u64,
    /// Whether the lines that `fault` names may have been stored all the same.
    pub is_in_doubt: bool,
}

/// Stores lines in batches, and returns how many there were. It stops at a bad line, having stored
/// all before it.
pub async fn all(
    mut lines: Lines,
    doing: &'static str,
    store: impl AsyncFn(&[Line]) -> millpond::Result<()>,
) -> Result<u64, StoreError> {
    // A pipe gets no progress bar, since the program at its other end may be drawing one of its
    // own, or prompting for the lines.
    let bar = lines.size.map_or_else(progress::none, |size| progress::bytes(doing, Some(size)));
    let mut stored = 0;
    loop {
        let batch =
            lines.next_batch().map_err(|fault| StoreError { fault, stored, is_in_doubt: false })?;
        if batch.is_empty() {
            return Ok(stored);
        }
        let mut parts = vec![&batch[..]];
        while let Some(part) = parts.pop() {
            let Err(error) = store(part).await else {
                stored += part.len() as u64;
                bar.inc(part.iter().map(|line| line.text.len() as u64 + 1).sum());
                continue;
            };
            let is_in_doubt = error.is_in_doubt();
            let first = part[0].number;
            let last = part[part.len() - 1].number;
            if first == last {
                return Err(StoreError {
                    fault: format!("line {first}: {error}"),
                    stored,
                    is_in_doubt,
                });
            } else if is_in_doubt {
                return Err(StoreError {
                    fault: format!("lines {first} to {last}: {error}"),
                    stored,
                    is_in_doubt,
                });
            }
            // The broker refused the whole batch. Retry each half in order, to store the lines
            // before the bad one and find its number.
            let (first, second) = part.split_at(part.len() / 2);
            parts.extend([second, first]);
        }
    }
}
