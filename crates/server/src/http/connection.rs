//! Serves one connection to the HTTP port: HTTP/1, HTTP/2 or a WebSocket. The connection closes
//! gracefully if the server stops, and at once if its user is revoked or it stalls.

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::http::HeaderValue;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::Http;
use crate::Port;
use crate::access::{Fallback, User};
use crate::limits::{FREE_BYTES, Meter, too_slow};
use crate::peers::Peer;
use crate::stomp::websocket::{self, Upgrade};
use crate::stream::{Stream, Traffic};

/// The first bytes that an HTTP/2 client sends.
const HTTP2_PREFACE: &[u8] = b"PRI ";
/// The most concurrent calls on one HTTP/2 connection. The client queues the rest.
const MOST_STREAMS: u32 = 1024;
const HEAD_BYTES: usize = 64 << 10;
/// How many times in each `slow_client_timeout` a connection is checked for a stall.
const CHECKS_PER_TIMEOUT: u32 = 4;
/// Between requests, a connection may be silent for this many times `slow_client_timeout`.
const IDLE_FACTOR: u32 = 10;

/// A connection's last login, which saves checking the same credentials for its next request. A
/// proxy can put a password guesser on the same connection, so the login is valid only for the same
/// client, and only until any login on the server fails.
pub struct CachedLogin {
    /// The `Authorization` or `api-key` header that the request had.
    pub given: Option<HeaderValue>,
    pub fallback: Fallback,
    pub forwarded_for: Option<IpAddr>,
    /// The server's count of failed logins before this one was checked.
    pub failures: u64,
    pub user: Arc<User>,
}

/// The state that the requests of one connection share.
pub struct ConnectionState {
    pub peer: Arc<Peer>,
    pub requests_running: AtomicUsize,
    /// The bytes of this connection's replies that are not yet written.
    pub unwritten: Arc<Meter>,
    /// The last login, so that repeating its credentials costs only a comparison.
    pub login: Mutex<Option<CachedLogin>>,
    /// The accepted WebSocket upgrade, if any, which is served after the HTTP exchange ends.
    pub upgrade: Mutex<Option<Upgrade>>,
}

pub async fn serve(socket: TcpStream, peer: Arc<Peer>, http: Arc<Http>) {
    let slow_client_timeout = peer.server.limits.slow_client_timeout;
    let opening = timeout(slow_client_timeout, async {
        let mut stream = Stream::open(socket, &peer, Port::Http, slow_client_timeout).await?;
        Some((stream.starts_with(HTTP2_PREFACE).await, stream))
    });
    let Some(Ok(Some((is_http2, mut stream)))) = peer.stopping.run_until_cancelled(opening).await
    else {
        return;
    };
    let state = ConnectionState {
        peer: peer.clone(),
        requests_running: AtomicUsize::new(0),
        unwritten: Meter::new("", 0),
        login: Mutex::default(),
        upgrade: Mutex::default(),
    };
    if is_http2 {
        return Box::pin(answer_streams(stream, state.into(), http)).await;
    }
    let (ending, read) = Box::pin(answer_requests(&mut stream, &state, &http)).await;
    match (ending, state.upgrade.into_inner()) {
        (Ending::Closed, Some(upgrade)) => {
            Box::pin(websocket::serve(http.hub.clone(), peer, stream, read, upgrade)).await
        }
        (Ending::Closed, None) => stream.linger(&peer).await,
        (Ending::Stalled, _) if !read.trim_ascii().is_empty() => {
            stream.refuse(&crate::reply::raw_error(too_slow()), &peer).await
        }
        (Ending::Stalled | Ending::Cut, _) => {}
    }
}

/// How the HTTP exchange on a connection ended.
enum Ending {
    Closed,
    /// The client made no progress for too long.
    Stalled,
    /// The server dropped the connection: its user was revoked, or a new connection displaced it.
    Cut,
}

/// Serves HTTP/1 requests until the connection ends. Returns how it ended, and the bytes that were
/// read beyond the last request.
async fn answer_requests(
    stream: &mut Stream,
    state: &ConnectionState,
    http: &Http,
) -> (Ending, Vec<u8>) {
    let service =
        service_fn(|request| async move { Ok::<_, Infallible>(http.answer(state, request).await) });
    let traffic = stream.traffic.clone();
    let mut connection = http1::Builder::new()
        .max_buf_size(HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    let until_stalled = until_stalled(state, &traffic, || traffic.is_at_rest.load(Relaxed));
    let ending =
        run(Pin::new(&mut connection), |it| it.graceful_shutdown(), &state.peer, until_stalled)
            .await;
    (ending, connection.into_parts().read_buf.into())
}

/// Serves HTTP/2 streams until the connection ends.
async fn answer_streams(stream: Stream, state: Arc<ConnectionState>, http: Arc<Http>) {
    let traffic = stream.traffic.clone();
    let shared = state.clone();
    let service = service_fn(move |request| {
        let http = http.clone();
        let state = shared.clone();
        async move { Ok::<_, Infallible>(http.answer(&state, request).await) }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    // A stream such as a health watch can be silent for ever, so pings check that its client is
    // alive.
    let ping_interval = state.peer.server.limits.slow_client_timeout * IDLE_FACTOR / 2;
    builder
        .timer(TokioTimer::new())
        .keep_alive_interval(ping_interval)
        .max_concurrent_streams(MOST_STREAMS);
    let connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    // An HTTP/2 connection gets the longer idle timeout as soon as any bytes have been read.
    let until_stalled = until_stalled(&state, &traffic, || traffic.bytes_read.load(Relaxed) > 0);
    run(connection, |it| it.graceful_shutdown(), &state.peer, until_stalled).await;
}

/// Drives a connection until it closes, stalls or is told to stop. A connection error is the
/// client's doing, and ends only this connection.
async fn run<C: Future>(
    mut connection: Pin<&mut C>,
    wind_down: fn(Pin<&mut C>),
    peer: &Peer,
    until_stalled: impl Future,
) -> Ending {
    tokio::select! {
        biased;
        () = peer.stopping.cancelled() => {}
        _ = connection.as_mut() => return Ending::Closed,
        _ = until_stalled => return Ending::Stalled,
    }
    if peer.is_revoked() || peer.is_displaced() {
        return Ending::Cut;
    }
    wind_down(connection.as_mut());
    connection.await;
    Ending::Closed
}

/// Completes once the connection has made no progress for too long: it ran no request and wrote
/// nothing, or its client reads a large reply too slowly. Periodic checks cost less than a timer
/// for each request.
async fn until_stalled(state: &ConnectionState, traffic: &Traffic, is_idle: impl Fn() -> bool) {
    let mut quiet_checks = 0;
    let mut was_idle = false;
    while quiet_checks
        < if was_idle { CHECKS_PER_TIMEOUT * IDLE_FACTOR } else { CHECKS_PER_TIMEOUT }
    {
        sleep(state.peer.server.limits.slow_client_timeout / CHECKS_PER_TIMEOUT).await;
        let written = traffic.bytes_written.swap(0, Relaxed);
        let has_unwritten = state.unwritten.used() > FREE_BYTES;
        // Over HTTP/2, pings and other calls must not keep an unread reply in memory.
        let is_active = match has_unwritten {
            true => written >= FREE_BYTES / CHECKS_PER_TIMEOUT as usize,
            false => written > 0 || state.requests_running.load(Relaxed) > 0,
        };
        let has_changed = std::mem::replace(&mut was_idle, is_idle() && !has_unwritten) != was_idle;
        quiet_checks = if is_active || has_changed { 0 } else { quiet_checks + 1 };
    }
}
