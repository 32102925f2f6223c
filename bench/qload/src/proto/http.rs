//! Just enough HTTP/1.1 for the JSON protocols. Responses must carry Content-Length.

use super::Cursor;
use crate::{Result, config::Config};

/// Returns the headers that every request has.
pub fn headers(cfg: &Config) -> String {
    let auth = cfg.auth.as_ref().map(|auth| format!("Authorization: {auth}\r\n"));
    format!("Host: localhost\r\n{}", auth.unwrap_or_default())
}

pub fn post(out: &mut Vec<u8>, path: &str, headers: &str, json: &[&[u8]]) {
    post_as("application/json", out, path, headers, json);
}

pub fn post_as(content_type: &str, out: &mut Vec<u8>, path: &str, headers: &str, json: &[&[u8]]) {
    let len: usize = json.iter().map(|part| part.len()).sum();
    put!(out, "POST {path} HTTP/1.1\r\n{headers}");
    put!(out, "Content-Type: {content_type}\r\nContent-Length: {len}\r\n\r\n");
    for part in json {
        out.extend_from_slice(part);
    }
}

/// Returns the body and total length of the first response, or `None` if it is incomplete.
pub fn response(input: &[u8]) -> Result<Option<(&str, usize)>> {
    let mut c = Cursor::new(input);
    let Some(status) = c.line() else { return Ok(None) };
    let mut length = None;
    loop {
        let Some(header) = c.line() else { return Ok(None) };
        let Some((name, value)) = header.split_once(':') else { break };
        if name.eq_ignore_ascii_case("content-length") {
            length = Some(value.trim().parse()?);
        }
    }
    let length = length.ok_or("a response without Content-Length")?;
    let Some(json) = c.take(length, 0) else { return Ok(None) };
    let json = std::str::from_utf8(json)?;
    if !status.starts_with("HTTP/1.1 2") {
        return Err(format!("{status}: {json}").into());
    }
    Ok(Some((json, c.at)))
}

/// Returns each string that follows `prefix` in compact JSON. It does not unescape them, which
/// qload's ids and bodies never need.
pub fn strings_after<'a>(json: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    memchr::memmem::find_iter(json.as_bytes(), prefix).filter_map(move |at| {
        let value = &json[at + prefix.len()..];
        Some(&value[..memchr::memchr(b'"', value.as_bytes())?])
    })
}
