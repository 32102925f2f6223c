//! Parses TTMP frames: it finds the NUL that ends a frame, and then splits the frame into lines.

use memchr::memchr;
use millpond::{Error, Result};
use millpond_core::check::{MAX_FRAME_HEADERS, MAX_PAIRS_BYTES, quote, too_large};
use millpond_core::text::without_bom;

/// The room that a frame has beside its body: enough for the most headers that a message can have,
/// and for the frame's own.
pub const HEAD_BYTES: usize = MAX_PAIRS_BYTES + (8 << 10);

#[derive(Debug, Default, PartialEq)]
pub struct Frame<'a> {
    /// The first word of the frame, in upper case.
    pub verb: String,
    pub argument: &'a str,
    /// The headers. Of those with exactly the same name, only the first is kept.
    pub headers: Vec<(&'a str, &'a str)>,
    pub body: &'a [u8],
}

/// An incremental parser, which remembers its progress in the frame at the start of the input.
#[derive(Default)]
pub struct Reader {
    searched: usize,
    /// Whether the current frame was refused as too long, and is being skipped up to its NUL.
    is_discarding: bool,
}

impl Reader {
    /// Returns how many bytes were consumed, and the frame or error that they produced, if any.
    /// `most` is the limit on a frame, in bytes.
    pub fn read<'a>(&mut self, input: &'a [u8], most: usize) -> (usize, Option<Result<Frame<'a>>>) {
        let gap = input.iter().take_while(|byte| matches!(byte, b'\n' | b'\r')).count();
        if gap > 0 {
            return (gap, None);
        }
        let end = memchr(0, &input[self.searched..]).map(|at| self.searched + at);
        let is_too_long = !self.is_discarding && end.unwrap_or(input.len()) > most;
        if self.is_discarding || is_too_long {
            *self = Self { searched: 0, is_discarding: end.is_none() };
            let refusal = is_too_long.then(|| {
                Err(too_large(format!(
                    "the frame is over {most} bytes, and is dropped up to its NUL; send less, or \
                     raise `max_message_size`"
                )))
            });
            return (end.map_or(input.len(), |end| end + 1), refusal);
        }
        self.searched = if end.is_some() { 0 } else { input.len() };
        end.map_or((0, None), |end| (end + 1, Some(parse(&input[..end]))))
    }
}

impl Frame<'_> {
    /// Returns a header's value. Names match in upper or lower case, since people type them.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| *value)
    }
}

pub fn is_header_name(name: &[u8]) -> bool {
    name.first().is_some_and(u8::is_ascii_alphabetic)
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte))
}

fn parse(bytes: &[u8]) -> Result<Frame<'_>> {
    let (first, rest) = split_line(bytes);
    let first = without_bom(text(first)?).trim_ascii();
    let (verb, argument) = first.split_once([' ', '\t']).unwrap_or((first, ""));
    let verb = verb.to_ascii_uppercase();
    let argument = argument.trim_ascii();
    let is_send = verb == "SEND";
    let mut frame = Frame { verb, argument, ..Frame::default() };
    if is_send && rest.is_none() {
        return Err(Error::invalid(
            "SEND needs a body; type SEND /queue/jobs, Enter, and then the body",
        ));
    }
    let mut rest = rest.unwrap_or_default();
    let mut count = 0;
    loop {
        let (line, after) = split_line(rest);
        match split_header(line).filter(|_| after.is_some() || !is_send) {
            Some(_) if count == MAX_FRAME_HEADERS => {
                return Err(too_large(format!(
                    "the frame has over {MAX_FRAME_HEADERS} headers; put an empty line before a body that \
                     looks like them"
                )));
            }
            Some((name, value)) => {
                let name = text(name)?;
                let value = text(value)?;
                if frame.headers.iter().all(|(key, _)| *key != name) {
                    frame.headers.push((name, value));
                }
                rest = after.unwrap_or_default();
                count += 1;
            }
            None if is_send => {
                let body = after.filter(|_| line.is_empty()).unwrap_or(rest);
                return Ok(Frame { body, ..frame });
            }
            None if rest.trim_ascii().is_empty() => return Ok(frame),
            None => {
                let line = quote(&String::from_utf8_lossy(split_line(rest.trim_ascii()).0));
                return Err(Error::invalid(format!(
                    "{line} is not a header; write name: value, with the space, and end each command \
                     with Ctrl-@"
                )));
            }
        }
    }
}

/// Returns the first line without its line ending, and the bytes after that ending if there is one.
fn split_line(bytes: &[u8]) -> (&[u8], Option<&[u8]>) {
    let Some(at) = memchr(b'\n', bytes) else { return (bytes, None) };
    (bytes[..at].strip_suffix(b"\r").unwrap_or(&bytes[..at]), Some(&bytes[at + 1..]))
}

fn split_header(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (name, rest) = line.split_at(memchr(b':', line)?);
    let value = rest.strip_prefix(b": ")?;
    (is_header_name(name) && memchr(b'\r', value).is_none()).then_some((name, value))
}

fn text(bytes: &[u8]) -> Result<&str> {
    std::str::from_utf8(bytes).map_err(|_| {
        Error::invalid(
            "a command or header is not UTF-8; if it is part of the body, put an empty line before that",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a description of each frame that is read when the input arrives in these pieces.
    fn frames(pieces: &[&[u8]]) -> Vec<String> {
        let mut reader = Reader::default();
        let mut input = Vec::new();
        let mut seen = Vec::new();
        for piece in pieces {
            input.extend_from_slice(piece);
            while let (taken @ 1.., frame) = reader.read(&input, 40) {
                seen.extend(frame.map(|frame| match frame {
                    Ok(Frame { verb, argument, headers, body }) => {
                        format!("{verb} {argument} {headers:?} <{}>", body.escape_ascii())
                    }
                    Err(error) => error.to_string().split([';', ',']).next().unwrap().into(),
                }));
                input.drain(..taken);
            }
        }
        seen
    }

    #[test]
    fn frames_read_the_same_wherever_they_are_cut() {
        let cases: [(&[u8], &str); 13] = [
            (b"\r\n\nhelp", "HELP  [] <>"),
            (b"Ack  7 \r\na: b\r\na: c\r\n\r\n", r#"ACK 7 [("a", "b")] <>"#),
            (b"LOGIN /\nlogin: x", r#"LOGIN / [("login", "x")] <>"#),
            (b"SEND /q\na: b\nlast: line", r#"SEND /q [("a", "b")] <last: line>"#),
            (b"SEND /q\na:b\nc: d\n", r"SEND /q [] <a:b\nc: d\n>"),
            (b"SEND /q\r\n\r\n\r\na: b\n", r"SEND /q [] <\r\na: b\n>"),
            (b"SEND /q\na: b\rc\n", r"SEND /q [] <a: b\rc\n>"),
            (b"SEND /q\n1a: b\n\xff", r"SEND /q [] <1a: b\n\xff>"),
            (b"SEND /q\na: \n", r#"SEND /q [("a", "")] <>"#),
            (
                b"SEND /q\n0123456789\n\n0123456789\n\nHELP\n\n0123456789",
                "the frame is over 40 bytes",
            ),
            (b"SEND /q", "SEND needs a body"),
            (b"LOGIN /\nlogin:x", r#""login:x" is not a header"#),
            (b"SEND /q\na: \xff\n", "a command or header is not UTF-8"),
        ];
        let stream: Vec<u8> =
            cases.iter().flat_map(|(frame, _)| [*frame, b"\0"].concat()).collect();
        let expected = cases.map(|(_, read)| read);
        assert_eq!(frames(&stream.chunks(1).collect::<Vec<_>>()), expected);
        for cut in 0..stream.len() {
            assert_eq!(frames(&[&stream[..cut], &stream[cut..]]), expected, "cut at {cut}");
        }
    }
}
