//! Writes STOMP's frames. No value can break out of its header.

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
        self.out.extend_from_slice(b"content-length:");
        self.out.extend_from_slice(itoa::Buffer::new().format(body.len()).as_bytes());
        self.out.reserve(body.len() + 3);
        self.out.extend_from_slice(b"\n\n");
        self.out.extend_from_slice(body);
        self.out.push(0);
    }

    #[inline(always)]
    fn text(&mut self, text: &str) {
        // The fold has no early exit, so the compiler can vectorise it.
        let is_special =
            |byte: u8| u8::from(byte <= b'\r') | u8::from(byte == b':') | u8::from(byte == b'\\');
        match text.bytes().fold(0, |found, byte| found | is_special(byte)) {
            0 => self.out.extend_from_slice(text.as_bytes()),
            _ => self.escaped(text),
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
