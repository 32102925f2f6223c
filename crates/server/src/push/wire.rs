//! The transport under a connection, which is a plain stream or a WebSocket, and its output buffer.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncReadExt, AsyncWrite};

use super::backlog::Backlog;
use crate::stream::Stream;

/// An empty output buffer with more capacity than this is freed.
const KEPT_BYTES: usize = 256 << 10;

/// A transport that carries a connection's frames.
pub trait Wire: Send {
    /// Appends to `input`, and returns how many bytes were read, or 0 at the end of the stream. An
    /// error of the kind [`ErrorKind::InvalidData`] is reported to the client.
    fn poll_read(&mut self, cx: &mut Context, input: &mut Vec<u8>) -> Poll<io::Result<usize>>;

    /// Writes `output`, and returns `Ready` once all of it is written. An implementation calls
    /// [`Output::note_flushed`] whenever the socket has all that was written, and takes no more
    /// bytes while it still buffers some from an earlier call.
    fn poll_write(&mut self, cx: &mut Context, output: &mut Output) -> Poll<io::Result<()>>;

    /// Returns how many bytes the transport has read but not yet handed over.
    fn kept_bytes(&self) -> usize {
        0
    }

    /// Tells the client that nothing more will be written.
    fn poll_close(&mut self, _: &mut Context) -> Poll<()> {
        Poll::Ready(())
    }

    fn stream(&self) -> &Stream;

    fn into_stream(self: Box<Self>) -> Stream;
}

impl Wire for Stream {
    fn poll_read(&mut self, cx: &mut Context, input: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        pin!(self.read_buf(input)).poll(cx)
    }

    fn poll_write(&mut self, cx: &mut Context, output: &mut Output) -> Poll<io::Result<()>> {
        loop {
            // TLS may still be buffering bytes from an earlier write.
            ready!(Pin::new(&mut *self).poll_flush(cx))?;
            output.note_flushed();
            if output.is_empty() {
                return Poll::Ready(Ok(()));
            }
            match ready!(AsyncWrite::poll_write(Pin::new(&mut *self), cx, output.pending()))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                count => output.advance(count),
            }
        }
    }

    fn stream(&self) -> &Stream {
        self
    }

    fn into_stream(self: Box<Self>) -> Stream {
        *self
    }
}

/// The frames that wait to be written, and how far earlier ones have got. Positions count bytes
/// from the start of the connection.
#[derive(Default)]
pub struct Output {
    bytes: Vec<u8>,
    /// How many of `bytes` are already written.
    start: usize,
    /// The position up to which the transport has taken the output.
    written: u64,
    /// The position up to which the output has surely reached the socket.
    flushed: u64,
    /// The position up to which the socket has surely sent the output.
    sent: u64,
    /// The position up to which the client's TCP has surely acknowledged the output.
    received: u64,
    frame_ends: VecDeque<u64>,
}

impl Output {
    /// Lets `write` append one frame, or nothing.
    pub fn frame<T>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let before = self.end();
        let result = write(&mut self.bytes);
        if self.end() > before {
            self.frame_ends.push_back(self.end());
        }
        result
    }

    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn note_flushed(&mut self) {
        self.flushed = self.written;
    }

    /// Updates `sent` and `received` from the socket's backlog. The backlog includes the framing of
    /// TLS and WebSocket, so both can be too low until it is empty, but never too high.
    pub fn track(&mut self, stream: &Stream) {
        if let Some(Backlog { unreceived, unsent }) = Backlog::of(stream.socket()) {
            self.sent = self.sent.max(self.flushed.saturating_sub(unsent));
            self.received = self.received.max(self.flushed.saturating_sub(unreceived));
        }
    }

    /// Returns the position at which the next frame will start.
    pub fn end(&self) -> u64 {
        self.written + self.len() as u64
    }

    pub fn pending(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    pub fn first_frame(&self) -> Option<&[u8]> {
        self.frame_ends.front().map(|end| &self.pending()[..(end - self.written) as usize])
    }

    pub fn advance(&mut self, count: usize) {
        self.start += count;
        self.written += count as u64;
        while self.frame_ends.pop_front_if(|end| *end <= self.written).is_some() {}
        if self.is_empty() && self.bytes.capacity() > KEPT_BYTES {
            self.discard();
        } else if self.start >= self.len() {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
    }

    /// Drops the unwritten frames and frees the buffer. Those frames never count as written.
    pub fn discard(&mut self) {
        *self = Self { bytes: Vec::new(), start: 0, frame_ends: VecDeque::new(), ..*self };
    }
}
