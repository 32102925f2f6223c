//! Shortens the error text that ends an attempt, and finds the line of it that names the cause.
//!
//! `errors.sql` has the same two rules for PostgreSQL.

use crate::check::MAX_ERROR_BYTES;

/// The error of a message whose `ttl` ended.
pub const EXPIRED: &str = "expired";
/// The error of an attempt whose lease ended before it was settled.
pub const LAPSED: &str = "lease expired";
/// The error of an attempt that reached its queue's `timeout`.
pub const TIMED_OUT: &str = "timed out";
/// The error of an attempt that was nacked with no reason given.
pub const NACKED: &str = "nacked";

/// The text that replaces the part cut out of an error that was too long.
const GAP: &str = " ... ";
/// The start of a stack frame in a Python traceback.
const PYTHON_FRAME: &str = "\n  File \"";
/// Words that mark a line of an error as the one that names the cause.
const MARKS: [&str; 5] = ["Error:", "error:", "ERROR:", "Exception:", "panic:"];

/// Cuts an error to [`MAX_ERROR_BYTES`]. It keeps the start, the end, and the text around the start
/// of the line that names the cause.
pub fn shorten(error: String) -> String {
    if error.len() <= MAX_ERROR_BYTES {
        return error;
    }
    let line_break = error.find(&format!("\n{}", cause_of(&error)));
    let (before, after) = error.split_at(line_break.map_or(0, |at| at + 1));
    let before = keep_ends(before, MAX_ERROR_BYTES - after.len().min(MAX_ERROR_BYTES / 2));
    let after = keep_ends(after, MAX_ERROR_BYTES - before.len());
    before + &after
}

/// Cuts the middle out of `text`, if need be, so that it has `most_bytes` at most.
fn keep_ends(text: &str, most_bytes: usize) -> String {
    if text.len() <= most_bytes {
        return text.into();
    }
    let half = (most_bytes - GAP.len()) / 2;
    let start = text.floor_char_boundary(half);
    let end = text.ceil_char_boundary(text.len() - half);
    [&text[..start], GAP, &text[end..]].concat()
}

/// Returns the line of `error` that says what went wrong. Stack frames and source lines are
/// indented, so only lines that are not indented are considered.
pub fn cause_of(error: &str) -> &str {
    if !error.contains('\n') {
        return error;
    }
    let after_python = || unindented(error.rsplit_once(PYTHON_FRAME)?.1.split_once('\n')?.1).next();
    let marked = || unindented(error).rfind(|line| MARKS.iter().any(|mark| line.contains(mark)));
    // The fallback is the last line that is neither a heading, which ends in a colon, nor the
    // `note:` that Rust prints after a panic.
    let plain =
        || unindented(error).rfind(|line| !line.ends_with(':') && !line.starts_with("note: "));
    after_python().or_else(marked).or_else(plain).unwrap_or(error)
}

fn unindented(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    let lines = text.split('\n').map(|line| line.trim_end_matches([' ', '\t', '\r']));
    lines.filter(|line| !line.is_empty() && !line.starts_with([' ', '\t']))
}
