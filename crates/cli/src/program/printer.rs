//! Writes the commands' output to the worker's own, without mixing it or garbling the progress bar.

use std::io::{self, IsTerminal, Read, Seek, Write};
use std::sync::Arc;

use indicatif::ProgressBar;
use millpond_text as text;
use tempfile::SpooledTempFile;
use tokio::sync::Mutex;

/// How much of a [`Held`] stream stays in memory. A longer one goes to a temporary file.
const HELD_IN_MEMORY: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Output,
    Errors,
}

/// All that a command has written to one stream, kept back until the command has ended.
pub struct Held {
    bytes: SpooledTempFile,
    pub last_byte: Option<u8>,
}

/// The writer of the worker's standard output and standard error. It writes one piece at a time
/// over both, since they may be the same pipe.
#[derive(Clone)]
pub struct Printer {
    /// The progress bar, or `None` if it is hidden.
    bar: Option<ProgressBar>,
    is_concurrent: bool,
    turn: Arc<Mutex<()>>,
}

impl Printer {
    pub fn new(bar: &ProgressBar, is_concurrent: bool) -> Self {
        let bar = (!bar.is_hidden()).then(|| bar.clone());
        Self { bar, is_concurrent, turn: Arc::default() }
    }

    /// Returns whether another command or the progress bar can write to `stream` in the middle of a
    /// command's line.
    pub fn is_shared(&self, stream: Stream) -> bool {
        self.is_concurrent || self.bar_on(stream).is_some()
    }

    pub async fn note(&self, text: &str) {
        // A failed write is ignored, since standard error is where it would be reported.
        let _ = self.write(Stream::Errors, note_line(text).into()).await;
    }

    pub async fn write(&self, stream: Stream, bytes: Vec<u8>) -> io::Result<()> {
        self.in_turn(self.bar_on(stream), move || match stream {
            Stream::Output => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()),
            Stream::Errors => io::stderr().write_all(&bytes),
        })
        .await
    }

    /// Writes one command's standard output, its standard error and a note about it, with nothing
    /// else in between. It fails only if standard output cannot be written.
    pub async fn write_together(
        &self,
        output: Held,
        errors: Held,
        note: Option<String>,
    ) -> io::Result<()> {
        if output.last_byte.is_none() && errors.last_byte.is_none() && note.is_none() {
            return Ok(());
        }
        // The bar would wipe out an unfinished line. Other output is exact, since it may be binary.
        let is_under_bar = self.bar_on(Stream::Output).is_some();
        self.in_turn(self.bar.as_ref(), move || {
            output.copy_to(&mut io::stdout(), is_under_bar)?;
            let _ = errors.copy_to(&mut io::stderr(), true);
            if let Some(note) = note {
                let _ = io::stderr().write_all(note_line(&note).as_bytes());
            }
            Ok(())
        })
        .await
    }

    fn bar_on(&self, stream: Stream) -> Option<&ProgressBar> {
        self.bar.as_ref().filter(|_| stream == Stream::Errors || io::stdout().is_terminal())
    }

    /// Calls `write` on another thread, so that a reader that stalls does not keep leases from
    /// being extended.
    async fn in_turn(
        &self,
        bar: Option<&ProgressBar>,
        write: impl FnOnce() -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let turn = self.turn.clone().lock_owned().await;
        let bar = bar.cloned();
        let writing = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            match bar {
                Some(bar) => bar.suspend(write),
                None => write(),
            }
        });
        writing.await?
    }
}

fn note_line(text: &str) -> String {
    format!("millpond: {}\n", text::sanitize(text))
}

impl Default for Held {
    fn default() -> Self {
        Self { bytes: SpooledTempFile::new(HELD_IN_MEMORY), last_byte: None }
    }
}

impl Held {
    pub fn add(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.last_byte = bytes.last().copied().or(self.last_byte);
        self.bytes.write_all(bytes).map_err(|error| {
            io::Error::other(format!("{error}; set TMPDIR to a directory that has room for it"))
        })
    }

    /// Returns the first `most` bytes.
    pub fn start(mut self, most: usize) -> io::Result<Vec<u8>> {
        let mut start = Vec::new();
        self.bytes.rewind()?;
        self.bytes.take(most as u64).read_to_end(&mut start)?;
        Ok(start)
    }

    fn copy_to(mut self, to: &mut impl Write, ends_line: bool) -> io::Result<()> {
        self.bytes.rewind()?;
        io::copy(&mut self.bytes, to)?;
        if ends_line && self.last_byte.is_some_and(|last| last != b'\n') {
            to.write_all(b"\n")?;
        }
        to.flush()
    }
}
