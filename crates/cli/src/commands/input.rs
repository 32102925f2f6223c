//! Reads bodies, schemas and calendars from an argument, a file or standard input.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read};
use std::os::unix::ffi::OsStringExt;

use millpond_core::check::MAX_BATCH_BYTES;
use millpond_text as text;

use crate::failure::Failure;

/// Returns a message's body: the argument if it is given, or else all of standard input.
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

/// Returns the argument if it is JSON, or else the text of the file that it names. `-` is standard
/// input.
pub fn json(argument: &str) -> Result<String, Failure> {
    /// The most that is read. It is above the limits on schemas and calendars, so that a large one
    /// gets the error that names its own limit.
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
    text::decode(&bytes).map_err(|fault| Failure::Failed(format!("{argument}: {fault}")))
}
