//! Reads one stream of a command's output, and passes it on in whole lines or holds it back. It
//! also keeps the stream's start and end, to store as the job's error if the command fails.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::printer::{Held, Printer, Stream};

/// How long to wait for the end of a command's output after its exit. A process that it left behind
/// can keep the pipe open.
const LINGER: Duration = Duration::from_secs(1);
/// The most that a pipe holds. Output beyond this much after a command's exit is from another
/// process.
const PIPE_BYTES: usize = 1 << 20;
/// How much of the start, and of the end, of a stream is kept for the job's error.
const END_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 16 << 10;
/// The longest line that is passed on whole. A longer one is passed on in pieces.
const LINE_BYTES: usize = 16 << 20;

/// A handle to the task that passes on one stream of one command.
pub struct Relay {
    command_ended: CancellationToken,
    report: oneshot::Receiver<io::Result<Relayed>>,
}

/// What is left of a stream once its command has ended.
#[derive(Default)]
pub struct Relayed {
    /// The start and the end of its text.
    pub ends: String,
    /// All of it if it was held back, and otherwise nothing.
    pub held: Held,
}

impl Relay {
    pub fn start(
        from: impl AsyncRead + Unpin + Send + 'static,
        to: Stream,
        printer: Printer,
        is_held: bool,
    ) -> Self {
        let command_ended = CancellationToken::new();
        let (sender, report) = oneshot::channel();
        let ended = command_ended.clone();
        let held = is_held.then(Held::default);
        tokio::spawn(async move {
            let head_and_tail = HeadAndTail::default();
            let mut flow = Flow { from, to, printer, held, line: Vec::new(), head_and_tail };
            let passed = flow.pass_on(&ended).await;
            let is_writable = passed.is_ok();
            let held = flow.held.take().unwrap_or_default();
            let _ = sender.send(passed.map(|()| Relayed { ends: flow.head_and_tail.text(), held }));
            if is_writable {
                // Keep copying, since a process that the command left running may still write to
                // the pipe.
                let _ = flow.pass_on(&CancellationToken::new()).await;
            }
        });
        Self { command_ended, report }
    }

    /// Waits until all that the ended command wrote is passed on or held. It fails if standard
    /// output, or the file that holds the stream, could not be written.
    pub async fn finish(self) -> io::Result<Relayed> {
        self.command_ended.cancel();
        self.report.await.map_err(io::Error::other)?
    }
}

/// The state of a [`Relay`]'s task.
struct Flow<R> {
    from: R,
    to: Stream,
    printer: Printer,
    /// Where the stream goes in place of the printer, if it is held back.
    held: Option<Held>,
    /// The start of a line whose end has not come.
    line: Vec<u8>,
    head_and_tail: HeadAndTail,
}

impl<R: AsyncRead + Unpin> Flow<R> {
    /// Copies the stream to the printer. Returns at the stream's end, or once all that the ended
    /// command can have written is copied.
    async fn pass_on(&mut self, command_ended: &CancellationToken) -> io::Result<()> {
        let is_shared = self.printer.is_shared(self.to);
        let mut buffer = vec![0; READ_BYTES];
        let mut linger_left = LINGER;
        let mut bytes_since_end = 0;
        while bytes_since_end < PIPE_BYTES {
            let began = Instant::now();
            let had_ended = command_ended.is_cancelled();
            let count = tokio::select! {
                biased;
                read = self.from.read(&mut buffer) => read.unwrap_or(0),
                () = command_ended.cancelled(), if !had_ended => continue,
                () = sleep(linger_left), if had_ended => 0,
            };
            if count == 0 {
                break;
            } else if had_ended {
                // Only time spent waiting to read is deducted from `LINGER`, so that a slow reader
                // of our own output does not cut the command's output short.
                linger_left = linger_left.saturating_sub(began.elapsed());
                bytes_since_end += count;
            }
            let read = &buffer[..count];
            self.head_and_tail.add(read);
            if let Some(held) = &mut self.held {
                held.add(read)?;
                continue;
            }
            let ready = match is_shared && self.line.len() < LINE_BYTES {
                true => memchr::memrchr(b'\n', read).map_or(0, |at| at + 1),
                false => count,
            };
            if ready > 0 {
                self.write(&read[..ready]).await?;
            }
            self.line.extend_from_slice(&read[ready..]);
        }
        // An unfinished line is ended here, so that another job's line does not continue it and the
        // progress bar does not wipe it out.
        if self.line.is_empty() { Ok(()) } else { self.write(b"\n").await }
    }

    async fn write(&mut self, rest_of_line: &[u8]) -> io::Result<()> {
        let mut bytes = std::mem::take(&mut self.line);
        bytes.extend_from_slice(rest_of_line);
        let written = self.printer.write(self.to, bytes).await;
        // A job does not fail because its standard error cannot be written.
        if self.to == Stream::Errors { Ok(()) } else { written }
    }
}

/// The first and last `END_BYTES` of a stream, joined, for a failed job's error. That is far more
/// than a job stores, so that the nack can find the line that names the cause even if a long
/// message follows it. The nack then shortens the text, which cuts out the join.
#[derive(Default)]
struct HeadAndTail(Vec<u8>);

impl HeadAndTail {
    fn add(&mut self, more: &[u8]) {
        self.0.extend_from_slice(more);
        if self.0.len() > 2 * END_BYTES {
            self.0.drain(END_BYTES..self.0.len() - END_BYTES);
        }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.0).trim().into()
    }
}
