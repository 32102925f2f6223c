//! Where bodies, schemas and calendars come from.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use millpond::ErrorCode;
use millpond_core::check::MAX_BATCH_BYTES;

use crate::failure::Failure;
use crate::lines::{self, Line, Lines};
use crate::output;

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

/// Stores each line of a file, and counts them. At a bad line it stops, having stored all before it.
pub async fn store_lines(
    path: &Path,
    store: impl AsyncFn(&[Line]) -> millpond::Result<()>,
) -> Result<u64, Failure> {
    let (mut lines, mut count) = (Lines::open(path).map_err(Failure::Failed)?, 0);
    let stopped = |fault: String, count| {
        let sent = output::count(count, "message");
        Failure::Failed(format!(
            "{fault}\nsent {sent} from the lines before that, and none after it"
        ))
    };
    loop {
        let batch = lines.next_batch().map_err(|fault| stopped(fault, count))?;
        if batch.is_empty() {
            return Ok(count);
        }
        let mut parts = vec![&batch[..]];
        while let Some(part) = parts.pop() {
            match store(part).await {
                Ok(()) => count += part.len() as u64,
                // Halving finds the line that is too large.
                Err(error) if error.code() == ErrorCode::TooLarge && part.len() > 1 => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
                Err(error) => {
                    let (first, last) = (part[0].number, part[part.len() - 1].number);
                    let lines = if first == last {
                        format!("line {first}")
                    } else {
                        format!("lines {first} to {last}")
                    };
                    return Err(stopped(format!("{lines}: {error}"), count));
                }
            }
        }
    }
}
