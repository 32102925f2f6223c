//! Makes users' text safe to print. Its control characters are escaped, so that it cannot move the
//! cursor or forge a row.

use millpond_core::Event;
use serde::Serialize;

/// Escapes the control characters in `text`, so that it is safe to print.
pub fn sanitize(text: &str) -> String {
    escape(text, |c| c.escape_default().to_string())
}

fn escape(text: &str, escaped: fn(char) -> String) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { shown.push_str(&escaped(c)) } else { shown.push(c) }
    }
    shown
}

/// Escapes the control characters that JSON allows unescaped: DEL and U+0080 to U+009F, which some
/// terminals obey. A CR between tokens becomes a space.
pub fn sanitize_json(json: &str) -> String {
    escape(json, |c| match c {
        '\r' => " ".into(),
        '\n' | '\t' => String::from(c),
        _ => format!("\\u{:04x}", c as u32),
    })
}

/// Returns a body as text for one cell, escaping its bytes if it is not UTF-8. `--json` has the
/// exact bytes.
pub fn body(bytes: &[u8]) -> String {
    std::str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), Into::into)
}

/// Returns a value's JSON as one line, without a line break.
pub fn json_line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("replies have only text keys");
    // Embedded raw JSON can have line breaks between its tokens. They become spaces.
    sanitize_json(&json.replace('\n', " "))
}

/// Returns a line of JSON for each event.
pub fn events_as_json(events: &[Event]) -> String {
    events.iter().map(|event| json_line(event) + "\n").collect()
}

/// Returns a line for each event, with its offset, a tab and its body.
pub fn event_rows(events: &[Event]) -> String {
    let row = |event: &Event| format!("{}\t{}\n", event.offset, sanitize(&body(&event.body)));
    events.iter().map(row).collect()
}
