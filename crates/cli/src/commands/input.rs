//! Where bodies, schemas and calendars come from.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use millpond::ErrorCode;
use millpond_core::check::MAX_BATCH_BYTES;

use crate::failure::Failure;
use crate::interrupt::on_interrupt;
use crate::lines::{self, Line, Lines};
use crate::{output, progress};

/// The argument, or else all of standard input.
pub fn body(argument: Option<OsString>) -> Result<Vec<u8>, Failure> {
    if let Some(body) = argument {
        return Ok(body.into_vec());
    } else if io::stdin().is_terminal() {
        return Err(Failure::Usage("give a BODY, pipe one in, or use --lines".into()));
    }
    let mut body = Vec::new();
    io::stdin().take(MAX_BATCH_BYTES as u64 + 1).read_to_end(&mut body)?;
    if body.len() > MAX_BATCH_BYTES {
        return Err(Failure::Failed("the body is over 64 MiB, which no message can be".into()));
    }
    Ok(body)
}

/// JSON itself, or else the name of a file that has it, where `-` is standard input.
pub fn json(argument: &str) -> Result<String, Failure> {
    /// Above any limit on what is read this way, so that the limit's own error is the one shown.
    const MOST_BYTES: u64 = 4 << 20;
    if argument.trim_start().starts_with(['{', '[']) {
        return Ok(argument.into());
    }
    let mut bytes = Vec::new();
    let read = match argument {
        "-" => io::stdin().take(MOST_BYTES).read_to_end(&mut bytes),
        path => {
            std::fs::File::open(path).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes))
        }
    };
    read.map_err(|error| Failure::Failed(format!("cannot read {argument}: {error}")))?;
    lines::text(bytes).map_err(|fault| Failure::Failed(format!("{argument}: {fault}")))
}

/// Stores each line of a file as a message, and counts them.
pub async fn store_lines(
    path: &Path,
    store: impl AsyncFn(&[Line]) -> millpond::Result<()>,
) -> Result<u64, Failure> {
    let lines = Lines::open(path, MAX_BATCH_BYTES).map_err(Failure::Failed)?;
    // The last line that is stored, and the last that may be.
    let reached = Arc::new(Mutex::new([0, 0]));
    let seen = reached.clone();
    on_interrupt(move || {
        // It keeps the lock, so that no more are sent.
        let reached = ManuallyDrop::new(seen.lock().unwrap_or_else(PoisonError::into_inner));
        let [sure, unsure] = **reached;
        let doubt =
            if unsure > sure { format!(", perhaps those up to {unsure},") } else { String::new() };
        output::note(&format!(
            "\nmillpond: stopped; sent the lines up to {sure}{doubt} and none after them"
        ));
    })?;
    let store = async |lines: &[Line]| {
        let note = |which: usize| {
            reached.lock().unwrap_or_else(PoisonError::into_inner)[which] =
                lines[lines.len() - 1].number
        };
        note(1);
        store(lines).await.inspect(|()| note(0))
    };
    store_all(lines, "sending", store).await.map_err(|Stop { fault, stored, is_in_doubt }| {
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
pub struct Stop {
    /// It names the line.
    pub fault: String,
    pub stored: u64,
    /// The lines that it names may have been stored.
    pub is_in_doubt: bool,
}

/// Stores lines in batches, and counts them. At a bad line it stops, having stored all before it.
pub async fn store_all(
    mut lines: Lines,
    doing: &'static str,
    store: impl AsyncFn(&[Line]) -> millpond::Result<()>,
) -> Result<u64, Stop> {
    // A pipe's other end may be drawing a bar of its own, or asking for the lines.
    let bar = lines.size.map_or_else(progress::none, |size| progress::bytes(doing, Some(size)));
    let mut stored = 0;
    loop {
        let batch =
            lines.next_batch().map_err(|fault| Stop { fault, stored, is_in_doubt: false })?;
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
            let is_in_doubt = matches!(error.code(), ErrorCode::Unavailable | ErrorCode::Storage);
            let (first, last) = (part[0].number, part[part.len() - 1].number);
            if first == last {
                return Err(Stop { fault: format!("line {first}: {error}"), stored, is_in_doubt });
            } else if is_in_doubt {
                return Err(Stop {
                    fault: format!("lines {first} to {last}: {error}"),
                    stored,
                    is_in_doubt,
                });
            }
            // Halving finds the line that is at fault.
            let (first, second) = part.split_at(part.len() / 2);
            parts.extend([second, first]);
        }
    }
}
