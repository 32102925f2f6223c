//! Writes STOMP's frames. No value can break out of its header.

use millpond_core::scan::find;

use super::Version;

pub struct Writer<'a> {
    pub out: &'a mut Vec<u8>,
    version: Version,
}

impl<'a> Writer<'a> {
    /// Begins a frame with `start`: its command line, and any headers that are already encoded.
    pub fn new(out: &'a mut Vec<u8>, version: Version, start: &[u8]) -> Self {
        out.extend_from_slice(start);
        Self { out, version }
    }

    /// Writes a header, unless this is STOMP 1.0 and its name has a colon. This is inlined so that
    /// constant text is not searched for characters to escape at run time.
    #[inline(always)]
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

    #[inline(always)]
    fn text(&mut self, text: &str) {
        match find(*b"\0\n\r:\\", text.as_bytes()) {
            None => self.out.extend_from_slice(text.as_bytes()),
            Some(_) => self.escaped(text),
        }
    }

    #[cold]
    fn escaped(&mut self, text: &str) {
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
