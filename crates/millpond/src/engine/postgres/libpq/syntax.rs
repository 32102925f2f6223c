//! Parses connection strings, as URLs or as `name=value` pairs. No error quotes a value, since it
//! could be the password.

use percent_encoding::percent_decode_str;

use super::options::{self, ConnectionOptions};
use crate::{Error, Result};

const SCHEMES: [&str; 2] = ["postgres://", "postgresql://"];

/// Returns whether `text` is a PostgreSQL URL, or begins like `host=db dbname=shop`.
pub fn names_a_database(text: &str) -> bool {
    let text = text.trim();
    SCHEMES.iter().any(|scheme| text.starts_with(scheme))
        || text.split_once('=').is_some_and(|(name, _)| options::is_known(name.trim_end()))
}

pub fn parse(text: &str) -> Result<ConnectionOptions> {
    let text = text.trim();
    match SCHEMES.iter().find_map(|scheme| text.strip_prefix(scheme)) {
        Some(rest) => parse_url(rest),
        None if names_a_database(text) => parse_pairs(text),
        None => Err(malformed("it has another scheme, or none")),
    }
}

pub fn malformed(fault: &str) -> Error {
    Error::invalid(format!(
        "bad PostgreSQL URL ({fault}); write it like postgres://user:password@host:5432/database"
    ))
}

fn parse_url(url: &str) -> Result<ConnectionOptions> {
    let (login, rest) =
        url.split_once('@').filter(|(before, _)| is_login(before)).unwrap_or(("", url));
    let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
    if place.contains('@') || login.contains("password=") {
        return Err(stray_at());
    }
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (addresses, database) = place.split_once('/').unwrap_or((place, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) =
        addresses.split(',').map(host_and_port).collect::<Result<_>>()?;

    let mut options = ConnectionOptions::default();
    let hosts = hosts.join(",");
    let ports = ports.join(",");
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    for (name, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
        options.set(name, decode(value)?)?;
    }
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').ok_or_else(|| malformed("an option has no ="))?;
        let set = options.set(&decode(name)?, decode(value)?);
        set.map_err(|error| if query.contains('@') { stray_at() } else { error })?;
    }
    Ok(options)
}

/// Returns the error for a misplaced `@`. Any other error could show part of a password that was
/// mistaken for a host or an option.
fn stray_at() -> Error {
    malformed("it has a stray @; in a password, write %40 for @, %2F for / and %3F for ?")
}

/// Returns whether the text before a URL's first `@` is a user and a password, rather than a host,
/// a database and the start of the options. A password may have a `/`, as long as the two readings
/// cannot be confused.
fn is_login(before: &str) -> bool {
    let has_bad_port = |address| {
        host_and_port(address).is_ok_and(|(_, port)| port.contains(|c: char| !c.is_ascii_digit()))
    };
    match before.split_once('/') {
        Some((addresses, rest)) => {
            !rest.contains('?') && addresses.contains(':') || addresses.split(',').any(has_bad_port)
        }
        None => true,
    }
}

fn host_and_port(address: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = address.strip_prefix('[') else {
        return Ok(address.split_once(':').unwrap_or((address, "")));
    };
    let (host, port) = bracketed.split_once(']').ok_or_else(|| malformed("a [ has no ]"))?;
    Ok((host, port.strip_prefix(':').unwrap_or(port)))
}

fn decode(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded
        .map_err(|_| malformed("a % does not stand for UTF-8; write a % itself as %25"))?
        .into())
}

fn parse_pairs(mut text: &str) -> Result<ConnectionOptions> {
    let refuse = |fault| {
        Error::invalid(format!(
            "bad connection string ({fault}); write it like host=db password='a b'"
        ))
    };
    let mut options = ConnectionOptions::default();
    while !text.is_empty() {
        let pair =
            text.split_once('=').filter(|(name, _)| !name.trim_end().contains(char::is_whitespace));
        let (name, rest) = pair.ok_or_else(|| refuse("a word has no ="))?;
        let (value, rest) =
            take_value(rest.trim_start()).ok_or_else(|| refuse("a quote is not closed"))?;
        options.set(name.trim_end(), value)?;
        text = rest.trim_start();
    }
    Ok(options)
}

/// Splits one value off the start of `text`. A value ends at a space, or else is in single quotes,
/// and a backslash escapes the next character. Returns `None` if a quote is not closed.
fn take_value(text: &str) -> Option<(String, &str)> {
    let quoted = text.strip_prefix('\'');
    let mut characters = quoted.unwrap_or(text).chars();
    let mut value = String::new();
    loop {
        match characters.next() {
            Some('\\') => value.extend(characters.next()),
            Some('\'') if quoted.is_some() => break,
            Some(space) if quoted.is_none() && space.is_whitespace() => break,
            Some(other) => value.push(other),
            None if quoted.is_some() => return None,
            None => break,
        }
    }
    Some((value, characters.as_str()))
}
