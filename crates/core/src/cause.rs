//! What is kept of the error that ends an attempt, and which of its lines names the cause.
//!
//! `errors.sql` has the same two rules for PostgreSQL.

use crate::check::MAX_ERROR_BYTES;

/// Stands for what is left out of an error that was too long.
const GAP: &str = " ... ";
const PYTHON_FRAME: &str = "\n  File \"";
const MARKS: [&str; 5] = ["Error:", "error:", "ERROR:", "Exception:", "panic:"];

/// A long error keeps its start, its end, and what lies around the start of its cause.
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

fn keep_ends(text: &str, most_bytes: usize) -> String {
    if text.len() <= most_bytes {
        return text.into();
    }
    let half = (most_bytes - GAP.len()) / 2;
    let start = text.floor_char_boundary(half);
    let end = text.ceil_char_boundary(text.len() - half);
    [&text[..start], GAP, &text[end..]].concat()
}

/// The line that says what went wrong. Frames and source lines are indented, so it is one that is not.
pub fn cause_of(error: &str) -> &str {
    if !error.contains('\n') {
        return error;
    }
    let after_python = || unindented(error.rsplit_once(PYTHON_FRAME)?.1.split_once('\n')?.1).next();
    let marked = || unindented(error).rfind(|line| MARKS.iter().any(|mark| line.contains(mark)));
    // A heading, or the hint that follows a panic in Rust, is no cause.
    let plain =
        || unindented(error).rfind(|line| !line.ends_with(':') && !line.starts_with("note: "));
    after_python().or_else(marked).or_else(plain).unwrap_or(error)
}

fn unindented(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    let lines = text.split('\n').map(|line| line.trim_end_matches([' ', '\t', '\r']));
    lines.filter(|line| !line.is_empty() && !line.starts_with([' ', '\t']))
}
