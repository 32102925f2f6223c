//! Writes STOMP's frames. No value can break out of its header.

use super::Version;

pub struct Writer<'a> {
    pub out: &'a mut Vec<u8>,
    version: Version,
}

impl<'a> Writer<'a> {
    /// `start` is a command and its end of line, and any headers that are written already.
    pub fn new(out: &'a mut Vec<u8>, version: Version, start: &[u8]) -> Self {
        out.extend_from_slice(start);
        Self { out, version }
    }

    pub fn header(&mut self, name: &str, value: &str) -> &mut Self {
        if self.version > Version::V1_0 || !name.contains(':') {
            self.text(name);
            self.out.push(b':');
            self.text(value);
            self.out.push(b'\n');
        }
        self
    }

    pub fn end(&mut self) {
        self.out.extend_from_slice(b"\n\0");
    }

    pub fn end_with(&mut self, body: &[u8]) {
        self.header("content-length", itoa::Buffer::new().format(body.len()));
        self.out.reserve(body.len() + 2);
        self.out.push(b'\n');
        self.out.extend_from_slice(body);
        self.out.push(0);
    }

    fn text(&mut self, text: &str) {
        let is_special = |byte: u8| matches!(byte, b'\0' | b'\n' | b'\r' | b':' | b'\\');
        // Without an early exit, this is done many bytes at a time.
        if !text.bytes().fold(false, |found, byte| found | is_special(byte)) {
            return self.out.extend_from_slice(text.as_bytes());
        }
        for byte in text.bytes() {
            match (byte, self.version) {
                (b'\0', _) | (b'\n' | b'\r', Version::V1_0) => self.out.push(b' '),
                (_, Version::V1_0) => self.out.push(byte),
                (b'\n', _) => self.out.extend_from_slice(b"\\n"),
                (b':', _) => self.out.extend_from_slice(b"\\c"),
                (b'\\', _) => self.out.extend_from_slice(b"\\\\"),
                (b'\r', Version::V1_2) => self.out.extend_from_slice(b"\\r"),
                _ => self.out.push(byte),
            }
        }
    }
}
