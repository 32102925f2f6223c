//! Reads a text file line by line, with any kind of line break.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use millpond_core::check::MAX_BATCH;
use millpond_core::text::without_bom;

use crate::decode::{Decoded, refuse_binary};

const BUFFER_BYTES: usize = 1 << 20;

pub struct Lines {
    input: BufReader<Decoded<Box<dyn Read>>>,
    longest: usize,
    /// The input's size in bytes, if it is a regular file.
    pub size: Option<u64>,
    /// The number of the last line that was read.
    number: u64,
    /// Whether the last line ended with CR, so that an LF that follows belongs to it.
    after_cr: bool,
    /// The error that cut the last batch short. The next call to `next_batch` returns it.
    fault: Option<String>,
}

pub struct Line {
    pub number: u64,
    pub text: String,
}

impl Lines {
    /// Opens a file, or standard input for `-`. A line of over `longest` bytes is an error.
    pub fn open(path: &Path, longest: usize) -> Result<Self, String> {
        let (input, size): (Box<dyn Read>, _) = if path == "-" {
            (Box::new(io::stdin()), None)
        } else {
            let file =
                File::open(path).map_err(|e| format!("cannot open {}: {e}", path.display()))?;
            let size = file.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
            (Box::new(file), size)
        };
        let input = BufReader::with_capacity(BUFFER_BYTES, Decoded::new(input, BUFFER_BYTES));
        Ok(Self { input, longest, size, number: 0, after_cr: false, fault: None })
    }

    /// Returns the lines that have arrived, without blank ones, or none at the end of the input. It
    /// waits only for the first, so that a slow pipe's lines are not kept back to fill a batch.
    pub fn next_batch(&mut self) -> Result<Vec<Line>, String> {
        let mut batch = Vec::new();
        while self.fault.is_none()
            && (batch.is_empty() || batch.len() < MAX_BATCH && self.has_line())
        {
            match self.next_line() {
                Ok(Some(text)) if text.trim().is_empty() => {}
                Ok(Some(text)) => batch.push(Line { number: self.number, text }),
                Ok(None) => break,
                Err(fault) => self.fault = Some(format!("line {}: {fault}", self.number)),
            }
            if batch.last().is_some_and(|line| line.text.len() > BUFFER_BYTES) {
                break;
            }
        }
        if batch.is_empty() { self.fault.take().map_or(Ok(batch), Err) } else { Ok(batch) }
    }

    fn has_line(&self) -> bool {
        self.input.buffer().get(self.after_cr.into()..).and_then(find_break).is_some()
    }

    fn next_line(&mut self) -> Result<Option<String>, String> {
        self.number += 1;
        let mut line = Vec::new();
        loop {
            let buffer =
                self.input.fill_buf().map_err(|error| format!("cannot read it: {error}"))?;
            if buffer.is_empty() {
                return if line.is_empty() { Ok(None) } else { line_text(&line).map(Some) };
            }
            let start = usize::from(std::mem::take(&mut self.after_cr) && buffer[0] == b'\n');
            let end = find_break(&buffer[start..]).map(|len| start + len);
            line.extend_from_slice(&buffer[start..end.unwrap_or(buffer.len())]);
            self.after_cr = end.is_some_and(|end| buffer[end] == b'\r');
            let used = end.map_or(buffer.len(), |end| end + 1);
            self.input.consume(used);
            if line.len() > self.longest {
                return Err(format!("it is over {} bytes, which no message can be", self.longest));
            } else if end.is_some() {
                return line_text(&line).map(Some);
            }
        }
    }
}

fn find_break(bytes: &[u8]) -> Option<usize> {
    memchr::memchr2(b'\n', b'\r', bytes)
}

fn line_text(line: &[u8]) -> Result<String, String> {
    let line = str::from_utf8(line).expect("it has been decoded");
    // Any line can begin with a byte order mark, since files get concatenated.
    Ok(without_bom(refuse_binary(line)?).into())
}
