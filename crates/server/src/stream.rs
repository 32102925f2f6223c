//! A client's TCP stream, with or without TLS. The first byte that the client sends decides which.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use crate::Port;
use crate::peers::Peer;

/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;
/// The TLS alert that refuses a handshake.
const TLS_REFUSAL: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 40];
/// How long input is read and dropped before a connection closes. Closing with unread input resets
/// the connection, which can destroy the reply that says why a request was refused.
pub const LINGER: Duration = Duration::from_secs(2);

pub struct Stream {
    io: Either<TcpStream, Box<TlsStream<TcpStream>>>,
    /// The bytes that were read to detect the protocol, which the next reads return again.
    unread: Bytes,
    pub traffic: Arc<Traffic>,
}

/// Counters of a stream's activity, which stay readable once an HTTP or WebSocket library owns it.
#[derive(Default)]
pub struct Traffic {
    pub bytes_read: AtomicUsize,
    /// The bytes written since the code that watches for stalls last reset this count.
    pub bytes_written: AtomicUsize,
    /// Whether the last write went through without blocking, and nothing has been read since.
    pub is_at_rest: AtomicBool,
}

impl Stream {
    /// Opens a stream, with TLS if the client begins a handshake within `first_byte_timeout`.
    /// Returns `None` if the handshake fails, or the server has no TLS.
    pub async fn open(
        socket: TcpStream,
        peer: &Peer,
        port: Port,
        first_byte_timeout: Duration,
    ) -> Option<Self> {
        tune(&socket);
        let mut first = [0];
        let _ = timeout(first_byte_timeout, socket.peek(&mut first)).await;
        let new = |io| Self { io, unread: Bytes::new(), traffic: Arc::default() };
        if first != [TLS_HANDSHAKE] {
            return Some(new(Either::Left(socket)));
        }
        let Some(acceptor) =
            peer.server.security().tls.as_ref().map(|tls| tls.acceptor(port).clone())
        else {
            new(Either::Left(socket)).refuse(&TLS_REFUSAL, peer).await;
            return None;
        };
        let handshake =
            timeout(peer.server.limits.slow_client_timeout, Box::pin(acceptor.accept(socket)));
        let failed =
            |error: &io::Error| tracing::debug!(from = %peer.address, "TLS has failed: {error}");
        let stream = handshake.await.ok()?.inspect_err(failed).ok()?;
        peer.is_encrypted.store(true, Relaxed);
        Some(new(Either::Right(stream.into())))
    }

    pub fn socket(&self) -> &TcpStream {
        match &self.io {
            Either::Left(socket) => socket,
            Either::Right(tls) => tls.get_ref().0,
        }
    }

    /// Returns whether the stream begins with `start`. Later reads still get those bytes.
    pub async fn starts_with(&mut self, start: &[u8]) -> bool {
        let mut read = Vec::with_capacity(1 << 10);
        while read.len() < start.len()
            && start.starts_with(&read)
            && matches!(self.read_buf(&mut read).await, Ok(1..))
        {}
        self.unread = read.into();
        self.unread.starts_with(start)
    }

    /// Writes `refusal`, and closes the connection.
    pub async fn refuse(mut self, refusal: &[u8], peer: &Peer) {
        if let Ok(Ok(())) = timeout(LINGER, self.write_all(refusal)).await {
            self.linger(peer).await;
        }
    }

    /// Ends the output, and then reads and drops input for up to [`LINGER`] before closing.
    pub async fn linger(mut self, peer: &Peer) {
        let _ = timeout(LINGER, self.shutdown()).await;
        let mut sink = tokio::io::sink();
        peer.stopping
            .run_until_cancelled(timeout(LINGER, tokio::io::copy(&mut self, &mut sink)))
            .await;
    }

    fn note_write(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        self.traffic.is_at_rest.store(written.is_ready(), Relaxed);
        if let Poll::Ready(Ok(count)) = written {
            self.traffic.bytes_written.fetch_add(count, Relaxed);
        }
        written
    }
}

/// Turns off Nagle's algorithm, and sets keepalives that detect a vanished client within two
/// minutes. Errors are ignored, since without these options things only take longer.
fn tune(socket: &TcpStream) {
    let _ = socket.set_nodelay(true);
    let _ = sockopt::set_socket_keepalive(socket, true)
        .and(sockopt::set_tcp_keepidle(socket, Duration::from_mins(1)))
        .and(sockopt::set_tcp_keepintvl(socket, Duration::from_secs(10)))
        .and(sockopt::set_tcp_keepcnt(socket, 6));
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.unread.has_remaining() {
            let count = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread.split_to(count));
            return Poll::Ready(Ok(()));
        }
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        self.traffic.bytes_read.fetch_add(room - buffer.remaining(), Relaxed);
        self.traffic.is_at_rest.store(false, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.io).poll_write(cx, bytes);
        self.note_write(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.io).poll_write_vectored(cx, slices);
        self.note_write(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
