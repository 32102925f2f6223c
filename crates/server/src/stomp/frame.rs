//! Parses STOMP frames from input that can arrive in pieces. The search for a frame's end resumes
//! where it stopped, so it covers no byte twice.

use std::borrow::Cow;

use memchr::memchr;
use millpond::{Error, Result};
use millpond_core::check::{self, MAX_FRAME_HEADERS, MAX_PAIRS_BYTES, quote, too_large};

use super::Version;
use super::scan::positions;

/// The limit on a frame's command and headers. It has room for the most headers that a message can
/// have, all escaped, and for the frame's own.
pub const HEAD_BYTES: usize = 2 * MAX_PAIRS_BYTES + (16 << 10);

#[derive(Debug, Default, PartialEq)]
pub struct Frame<'a> {
    pub command: &'a str,
    /// The unescaped headers. Of those with the same name, only the first is kept.
    pub headers: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    pub body: &'a [u8],
    /// A second `content-length` that differs from the first.
    other_length: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub enum Read<'a> {
    /// The frame is incomplete, so more input is needed.
    More,
    /// The input starts with this many bytes of line endings, which come between frames.
    Gap(usize),
    /// A whole frame, and how many bytes of the input it took.
    Frame(Frame<'a>, usize),
}

/// Why a frame was refused, and the receipt that it asked for.
#[derive(Debug, PartialEq)]
pub struct FrameError(pub Error, pub Option<String>);

/// An incremental parser, which remembers its progress in the frame at the start of the input.
#[derive(Default)]
pub struct Reader {
    searched: usize,
    /// The head's lines so far, as far as a frame can have them, and the one that is not over yet.
    lines: Vec<Line>,
    line: Line,
    has_backslash: bool,
    /// Where the body starts and how it ends, once the head is all there.
    body: Option<(usize, Ending)>,
}

/// The positions of a line of a frame's head.
#[derive(Clone, Copy, Default)]
struct Line {
    start: u32,
    /// The position of the line's first colon, if it has one.
    colon: Option<u32>,
    end: u32,
}

/// How the end of a frame's body is found.
#[derive(Clone, Copy)]
enum Ending {
    FirstNul,
    After(usize),
    /// At the first NUL, which has to match one of two `content-length` headers. A client that
    /// forwards a message's headers sends the old length and then the new one.
    FirstNulAfterEither(usize, usize),
}

impl Reader {
    /// Reads the frame at the start of `input`. `most_body` is the limit on a body, in bytes.
    pub fn read<'a>(
        &mut self,
        input: &'a [u8],
        version: Version,
        most_body: usize,
    ) -> Result<Read<'a>, FrameError> {
        let mut frame = Frame::default();
        let is_resumed = self.body.is_some();
        let (start, ending) = match self.body {
            Some(known) => known,
            None => {
                match input.iter().take_while(|byte| matches!(byte, b'\n' | b'\r')).count() {
                    0 => {}
                    gap => return Ok(Read::Gap(gap)),
                }
                let Some(start) =
                    self.end_of_head(input).map_err(|error| FrameError(error, None))?
                else {
                    return Ok(Read::More);
                };
                frame.parse(&input[..start], self, version).map_err(|error| frame.error(error))?;
                *self.body.insert((start, frame.ending().map_err(|error| frame.error(error))?))
            }
        };
        let Some(end) = self.end_of_body(input, (start, ending), most_body).transpose() else {
            return Ok(Read::More);
        };
        if is_resumed {
            frame.parse(&input[..start], self, version).map_err(|error| frame.error(error))?;
        }
        let end = end.map_err(|error| frame.error(error))?;
        self.lines.clear();
        *self = Self { lines: std::mem::take(&mut self.lines), ..Self::default() };
        frame.body = &input[start..end];
        Ok(Read::Frame(frame, end + 1))
    }

    fn end_of_head(&mut self, input: &[u8]) -> Result<Option<usize>> {
        let head = &input[..input.len().min(HEAD_BYTES)];
        for at in positions(*b":\n\\\0", head, self.searched) {
            match head[at] {
                b':' => _ = self.line.colon.get_or_insert(at as u32),
                b'\n' => {
                    let next = Line { start: at as u32 + 1, ..Line::default() };
                    let line = Line { end: at as u32, ..std::mem::replace(&mut self.line, next) };
                    if matches!(head[line.start as usize..at], [] | [b'\r']) {
                        self.searched = at + 1;
                        return Ok(Some(at + 1));
                    } else if self.lines.len() <= 1 + MAX_FRAME_HEADERS {
                        self.lines.push(line);
                    }
                }
                b'\\' => self.has_backslash = true,
                _ => {
                    return Err(Error::invalid(
                        "the frame ends within its headers; put an empty line after them",
                    ));
                }
            }
        }
        self.searched = head.len();
        if head.len() == HEAD_BYTES {
            return Err(too_large(format!(
                "the headers are over {HEAD_BYTES} bytes; send fewer or shorter ones"
            )));
        }
        Ok(None)
    }

    fn end_of_body(
        &mut self,
        input: &[u8],
        (start, ending): (usize, Ending),
        most_body: usize,
    ) -> Result<Option<usize>> {
        let misplaced = |length| {
            Error::invalid(format!(
                "`content-length` is {length}, but the frame's NUL is elsewhere; count the body's \
                 bytes, and give the header once"
            ))
        };
        if let Ending::After(length) = ending {
            check::body_size(length, most_body)?;
            return match input.get(start + length) {
                Some(0) => Ok(Some(start + length)),
                Some(_) => Err(misplaced(length)),
                None => Ok(None),
            };
        }
        if input.get(start) == Some(&0) && matches!(ending, Ending::FirstNul) {
            return Ok(Some(start));
        }
        let allowed = &input[..input.len().min(start + most_body + 1)];
        let end = memchr(0, &allowed[self.searched..]).map(|at| self.searched + at);
        self.searched = allowed.len();
        match (end, ending) {
            (None, _) if allowed.len() > start + most_body => Err(too_large(format!(
                "the body is over the limit of {most_body} bytes; send less, or raise \
                 `max_message_size`"
            ))),
            (Some(end), Ending::FirstNulAfterEither(first, other))
                if ![first, other].contains(&(end - start)) =>
            {
                Err(misplaced(first))
            }
            _ => Ok(end),
        }
    }
}

impl Frame<'_> {
    #[inline(always)]
    pub fn get(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| &**value)
    }

    pub fn need(&self, name: &str) -> Result<&str> {
        let missing = || Error::invalid(format!("{} needs the header `{name}`", self.command));
        self.get(name).ok_or_else(missing)
    }

    fn error(&self, error: Error) -> FrameError {
        FrameError(error, self.get("receipt").map(Into::into))
    }

    /// Returns how the body ends. `content-length` counts only for SEND, since no other frame has a
    /// body, and some clients copy a message's length into its ACK.
    fn ending(&self) -> Result<Ending> {
        let Some(text) = self.get("content-length").filter(|_| self.command == "SEND") else {
            return Ok(Ending::FirstNul);
        };
        let length = check::number("content-length", text)?;
        let either = |other| Ending::FirstNulAfterEither(length, other);
        Ok(self.other_length.map_or(Ending::After(length), either))
    }
}

/// The methods that fill an empty frame. They work in place, since moving each header through a
/// `Result` costs more than finding it.
impl<'a> Frame<'a> {
    /// Parses the command and the headers, from the lines that `reader` has found in `head`.
    fn parse(&mut self, head: &'a [u8], reader: &Reader, version: Version) -> Result<()> {
        let not_text = |_| Error::invalid("the headers are not UTF-8; encode them so");
        let text = std::str::from_utf8(head).map_err(not_text)?;
        let (first, lines) = reader.lines.split_first().expect("a head begins with a line");
        let command = &text[..first.end as usize];
        // Before 1.2 a CR belongs to its value, unless the client shows that it ends lines with one.
        let drops_cr = version == Version::V1_2 || command.ends_with('\r');
        self.command = command.strip_suffix('\r').unwrap_or(command);
        let has_escapes = reader.has_backslash
            && version > Version::V1_0
            && !matches!(self.command, "CONNECT" | "STOMP");
        self.headers = Vec::with_capacity(lines.len());
        // Parsing continues after an error, to find the `receipt` header.
        let mut result = Ok(());
        for &Line { start, colon, end } in lines.iter().take(MAX_FRAME_HEADERS) {
            let end = end as usize - usize::from(drops_cr && head[end as usize - 1] == b'\r');
            let line = &text[start as usize..end];
            let Some((name, rest)) = colon.map(|at| line.split_at((at - start) as usize)) else {
                result = result.and(Err(not_a_header(line)));
                continue;
            };
            let value = &rest[1..];
            if has_escapes {
                result = result.and(self.add_escaped_header(name, value, version));
            } else {
                let unpadded = value.strip_prefix(' ').filter(|_| version == Version::V1_0);
                self.add_header(name, unpadded.unwrap_or(value));
            }
        }
        if lines.len() > MAX_FRAME_HEADERS {
            let message = format!("the frame has over {MAX_FRAME_HEADERS} headers; send fewer");
            return Err(too_large(message));
        }
        result
    }

    #[cold]
    fn add_escaped_header(&mut self, name: &str, value: &str, version: Version) -> Result<()> {
        self.add_header(unescape(name, version)?, unescape(value, version)?);
        Ok(())
    }

    #[inline(always)]
    fn add_header<T: AsRef<str> + Into<Cow<'a, str>>>(&mut self, name: T, value: T) {
        match self.get(name.as_ref()) {
            None => self.headers.push((name.into(), value.into())),
            Some(first) if name.as_ref() == "content-length" && first != value.as_ref() => {
                self.other_length = value.as_ref().parse().ok();
            }
            Some(_) => {}
        }
    }
}

#[cold]
fn not_a_header(line: &str) -> Error {
    Error::invalid(format!(
        "{} is not a header; write name:value, and put an empty line before the body",
        quote(line)
    ))
}

fn unescape(text: &str, version: Version) -> Result<String> {
    let mut plain = String::with_capacity(text.len());
    let mut rest = text.chars();
    while let Some(next) = rest.next() {
        plain.push(match (next, (next == '\\').then(|| rest.next()).flatten()) {
            ('\\', Some('n')) => '\n',
            ('\\', Some('c')) => ':',
            ('\\', Some('\\')) => '\\',
            ('\\', Some('r')) if version == Version::V1_2 => '\r',
            ('\\', _) => {
                return Err(Error::invalid(format!(
                    "{} has an escape that STOMP {version} lacks; write a backslash twice",
                    quote(text)
                )));
            }
            (other, _) => other,
        });
    }
    Ok(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a description of each frame that is read when the input arrives in these pieces.
    fn frames(pieces: &[&[u8]], version: Version) -> Vec<String> {
        let mut reader = Reader::default();
        let mut input = Vec::new();
        let mut seen = Vec::new();
        for piece in pieces {
            input.extend_from_slice(piece);
            loop {
                let taken = match reader.read(&input, version, 10) {
                    Ok(Read::More) => break,
                    Ok(Read::Gap(taken)) => taken,
                    Ok(Read::Frame(Frame { command, headers, body, .. }, taken)) => {
                        seen.push(format!("{command} {headers:?} {}", body.escape_ascii()));
                        taken
                    }
                    Err(FrameError(error, receipt)) => {
                        seen.push(format!("{receipt:?} {error}"));
                        return seen;
                    }
                };
                input.drain(..taken);
            }
        }
        seen
    }

    #[track_caller]
    fn reads(version: Version, stream: &[u8], expected: &[&str]) {
        let whole = frames(&[stream], version);
        assert_eq!(whole.len(), expected.len(), "{whole:?}");
        for (seen, start) in whole.iter().zip(expected) {
            assert!(seen.starts_with(start), "{seen}");
        }
        assert_eq!(frames(&stream.chunks(1).collect::<Vec<_>>(), version), whole);
        for cut in 0..stream.len() {
            assert_eq!(frames(&[&stream[..cut], &stream[cut..]], version), whole, "cut at {cut}");
        }
    }

    #[test]
    fn frames_read_the_same_wherever_they_are_cut() {
        let stream = "\r\n\nSEND\r\na\\c:\\\\\\n\\r:é\r\na\\c:second\r\nb:\r\n\r\nhi\n\n\0\n\
                      SEND\ncontent-length:3\n\n\0\n\0\0ACK\ncontent-length:9\n\n\0\
                      SEND\ncontent-length:9\ncontent-length:3\n\nnew\0SEND\n\n0123456789\0";
        let expected = [
            r#"SEND [("a:", "\\\n\r:é"), ("b", "")] hi\n\n"#,
            r#"SEND [("content-length", "3")] \x00\n\x00"#,
            r#"ACK [("content-length", "9")] "#,
            r#"SEND [("content-length", "9")] new"#,
            "SEND [] 0123456789",
        ];
        reads(Version::V1_2, stream.as_bytes(), &expected);
    }

    #[test]
    fn each_version_has_its_own_escapes() {
        let stream = b"SEND\na: \\c\r\n\n\0";
        reads(Version::V1_0, stream, &[r#"SEND [("a", "\\c\r")]"#]);
        reads(Version::V1_1, stream, &[r#"SEND [("a", " :\r")]"#]);
        reads(Version::V1_2, stream, &[r#"SEND [("a", " :")]"#]);
        reads(
            Version::V1_2,
            b"STOMP\npasscode:a\\b:c\n\n\0",
            &[r#"STOMP [("passcode", "a\\b:c")]"#],
        );
        reads(Version::V1_1, b"SEND\na:\\r\nreceipt:7\n\n", &[r#"Some("7") "\\r" has an escape"#]);
    }

    #[test]
    fn an_error_is_found_as_soon_as_it_shows() {
        let cases: [(&[u8], &str); 8] = [
            (b"SEND\nreceipt:1\ncontent-length:11\n\n", r#"Some("1") the body is 11 bytes"#),
            (b"SEND\ncontent-length:18446744073709551615\n\n", "None the body is"),
            (b"SEND\n\n0123456789a", "None the body is over"),
            (b"SEND\ncontent-length:1\n\nab", "None `content-length` is 1, but"),
            (b"SEND\ncontent-length:-1\n\n", "None `content-length` is \"-1\""),
            (
                b"SEND\ncontent-length:1\ncontent-length:3\n\nab\0",
                "None `content-length` is 1, but",
            ),
            (b"SEND\na:b\0", "None the frame ends within"),
            (b"SEND\na:\xff\n\n", "None the headers are not UTF-8"),
        ];
        for (stream, error) in cases {
            reads(Version::V1_2, &[b"BEGIN\n\n\0", stream].concat(), &["BEGIN", error]);
        }
        assert!(frames(&[&[b'x'; HEAD_BYTES]], Version::V1_2)[0].contains("headers are over"));
    }
}
