//! Turns the bytes of users' files into text. A file is UTF-8, unless its byte order mark says
//! UTF-16. Bytes that are not text are an error, and are never replaced.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{Decoder, DecoderResult, UTF_8};

const NOT_TEXT: &str = "it is not UTF-8; save the file as UTF-8";

/// Returns the text of a whole file, without its byte order mark.
pub fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    if is_malformed { Err(NOT_TEXT) } else { refuse_binary(&text).map(Into::into) }
}

/// Refuses text with a NUL. That is valid UTF-8, but comes from binary data, or from UTF-16 that
/// has no byte order mark.
pub fn refuse_binary(text: &str) -> Result<&str, &'static str> {
    match text.contains('\0') {
        true => Err("it has a NUL byte, and so is not text; save the file as UTF-8"),
        false => Ok(text),
    }
}

/// A reader that decodes a file to UTF-8 as it arrives. If some bytes are malformed, it returns all
/// the text before them, and then an error.
pub struct Decoded<R> {
    input: BufReader<R>,
    /// `None` after the end of the input.
    decoder: Option<Decoder>,
    is_malformed: bool,
}

impl<R: Read> Decoded<R> {
    pub fn new(input: R, buffer_bytes: usize) -> Self {
        let input = BufReader::with_capacity(buffer_bytes, input);
        Self { input, decoder: Some(UTF_8.new_decoder()), is_malformed: false }
    }
}

impl<R: Read> Read for Decoded<R> {
    /// `out` has to have room for a character, which is four bytes.
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while !self.is_malformed {
            let Some(decoder) = &mut self.decoder else { return Ok(0) };
            let bytes = self.input.fill_buf()?;
            let is_end = bytes.is_empty();
            let (result, read, written) =
                decoder.decode_to_utf8_without_replacement(bytes, out, is_end);
            self.input.consume(read);
            self.is_malformed = matches!(result, DecoderResult::Malformed(..));
            self.decoder.take_if(|_| is_end);
            if written > 0 {
                return Ok(written);
            }
        }
        Err(io::Error::new(io::ErrorKind::InvalidData, NOT_TEXT))
    }
}
