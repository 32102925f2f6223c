//! The byte order mark that some editors put at the start of a file. Programs pass such a file on
//! as a request, a body, a schema or a calendar, and the mark is no part of any of them.

const BOM: &str = "\u{feff}";

pub fn without_bom(text: &str) -> &str {
    text.strip_prefix(BOM).unwrap_or(text)
}

pub fn bytes_without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(BOM.as_bytes()).unwrap_or(bytes)
}
