//! Writes TTMP frames. TTMP has no escapes, so bytes that would break a frame are replaced with
//! spaces in a header, and a body that has a NUL is encoded in base64.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::frame::is_header_name;

pub struct Writer<'a>(&'a mut Vec<u8>);

impl<'a> Writer<'a> {
    pub fn new(out: &'a mut Vec<u8>, first_line: &[u8]) -> Self {
        let mut writer = Self(out);
        writer.line(first_line);
        writer
    }

    pub fn header(&mut self, name: &str, value: &str) -> &mut Self {
        if is_header_name(name.as_bytes()) {
            self.0.extend_from_slice(name.as_bytes());
            self.0.extend_from_slice(b": ");
            self.line(value.as_bytes());
        }
        self
    }

    pub fn end_with(&mut self, body: &[u8]) {
        if memchr::memchr(0, body).is_some() {
            return self
                .header("body-encoding", "base64")
                .end_with(BASE64_STANDARD.encode(body).as_bytes());
        }
        self.0.push(b'\n');
        self.0.extend_from_slice(body);
        self.0.extend_from_slice(b"\0\n");
    }

    fn line(&mut self, text: &[u8]) {
        self.0.extend(
            text.iter().map(|&byte| if matches!(byte, 0 | b'\r' | b'\n') { b' ' } else { byte }),
        );
        self.0.push(b'\n');
    }
}
