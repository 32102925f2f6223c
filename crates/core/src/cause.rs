//! What is kept of the error that ends an attempt, and which of its lines names the cause.
//!
//! `errors.sql` has the same two rules for PostgreSQL.

use crate::check::MAX_ERROR_BYTES;

/// Stands for the middle of an error that was too long.
const GAP: &str = " ... ";
const PYTHON_FRAME: &str = "\n  File \"";
const MARKS: [&str; 5] = ["Error:", "error:", "ERROR:", "Exception:", "panic:"];

/// Some languages name the cause first and others last, so a long error loses its middle.
pub fn shorten(error: String) -> String {
    if error.len() <= MAX_ERROR_BYTES {
        return error;
    }
    let half = (MAX_ERROR_BYTES - GAP.len()) / 2;
    let (start, end) =
        (error.floor_char_boundary(half), error.ceil_char_boundary(error.len() - half));
    [&error[..start], GAP, &error[end..]].concat()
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
