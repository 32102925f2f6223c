//! Terminal output. Control characters in users' text are escaped, so that it cannot move the
//! cursor or forge a row.

use std::io::{self, IsTerminal, Write};

use comfy_table::{Table, presets};
use millpond_text::{sanitize, sanitize_json};
use serde::Serialize;
use serde_json::Value;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

pub fn json(value: &impl Serialize) -> io::Result<()> {
    line(&millpond_text::json_line(value))
}

pub fn json_text(json: &str) -> io::Result<()> {
    line(&sanitize_json(json))
}

/// Starts a log on standard error. It shows the library's notices, such as of an upgrade, and other
/// events of the level `others` or above.
pub fn start_log(others: LevelFilter) {
    let shown = Targets::new()
        .with_default(others)
        .with_target(millpond::internals::NOTICE, LevelFilter::INFO);
    let log = tracing_subscriber::fmt().with_writer(io::stderr).with_ansi(false).with_target(false);
    log.log_internal_errors(false).finish().with(shown).init();
}

pub fn line(text: &str) -> io::Result<()> {
    writeln!(io::stdout().lock(), "{text}")
}

/// Prints a remark for the user on standard error, so that it stays out of pipes.
pub fn note(text: &str) {
    for line in text.lines() {
        // A failed write is ignored, since standard error is where it would be reported.
        let _ = writeln!(io::stderr(), "{}", sanitize(line));
    }
}

/// Prints aligned columns with a header on a terminal, and otherwise tab-separated rows with no
/// header.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut rows = rows.into_iter().map(|row| row.map(|cell| sanitize(&cell))).peekable();
    if !io::stdout().is_terminal() || rows.peek().is_none() {
        let mut out = io::BufWriter::new(io::stdout().lock());
        rows.try_for_each(|row| writeln!(out, "{}", row.join("\t")))?;
        return out.flush();
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    line(&table.trim_fmt())
}

/// Cuts a cell to 60 characters, if standard output is a terminal.
pub fn brief(text: String) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) if io::stdout().is_terminal() => format!("{}…", &text[..end]),
        _ => text,
    }
}

/// Shortens a job's error for a table cell. A terminal gets only the line that names the cause, cut
/// by [`brief`]. Other output gets the whole error.
pub fn brief_error(error: &str) -> String {
    let shown =
        if io::stdout().is_terminal() { millpond_core::cause::cause_of(error) } else { error };
    brief(shown.into())
}

/// Returns a count with its noun, such as "1 job" or "2 jobs".
pub fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Adds a row for each leaf of `value`, named by its dotted path.
pub fn add_rows(rows: &mut Vec<[String; 2]>, name: &str, value: &Value) {
    match value {
        Value::Object(fields) => {
            let dot = if name.is_empty() { "" } else { "." };
            for (key, value) in fields {
                add_rows(rows, &format!("{name}{dot}{key}"), value);
            }
        }
        Value::String(text) => rows.push([name.into(), text.clone()]),
        Value::Null => rows.push([name.into(), "none".into()]),
        other => rows.push([name.into(), other.to_string()]),
    }
}
