//! Accepts connections, serves those that speak HTTP, and ends them gently.

use std::convert::Infallible;
use std::io::Cursor;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Http;
use crate::stomp::websocket;

/// After a failed accept, which usually means that file descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// Closing with unread input resets the connection, which can destroy the reply that says why a
/// request was refused. So input is read and dropped for this long.
pub const LINGER: Duration = Duration::from_secs(2);
/// What a client sends first if it speaks HTTP/2 without asking, as gRPC's do.
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";
/// Calls at once on a connection. A client queues the rest.
const MOST_STREAMS: u32 = 1024;

/// What follows HTTP/1 on a connection, with what has been read of it.
enum Sequel {
    WebSocket(Vec<u8>),
    Http2(Vec<u8>),
}

pub async fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(TcpStream, CancellationToken) -> F,
    stopping: CancellationToken,
    tasks: TaskTracker,
) {
    while let Some(accepted) = stopping.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, _)) => {
                // Without it replies are only slower.
                let _ = stream.set_nodelay(true);
                // A token of its own, so that connections do not share a lock each time they are polled.
                tasks.spawn(serve(stream, stopping.child_token()));
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

pub async fn serve_http(mut stream: TcpStream, http: Arc<Http>, stopping: CancellationToken) {
    match Box::pin(answer_requests(&mut stream, &http, &stopping)).await {
        Some(Sequel::Http2(read)) => Box::pin(answer_streams(stream, read, http, stopping)).await,
        Some(Sequel::WebSocket(read)) => {
            Box::pin(websocket::serve(http.hub.clone(), stream, read, stopping)).await
        }
        None => linger(stream, &stopping).await,
    }
}

async fn answer_requests(
    stream: &mut TcpStream,
    http: &Http,
    stopping: &CancellationToken,
) -> Option<Sequel> {
    let is_upgraded = &AtomicBool::new(false);
    let service = service_fn(|request: Request<Incoming>| async move {
        let response = http.answer(request.map(Body::new)).await;
        is_upgraded.store(response.status() == StatusCode::SWITCHING_PROTOCOLS, Relaxed);
        Ok::<_, Infallible>(response)
    });
    let mut connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
    let mut running = Pin::new(&mut connection);
    // An error here is the client's doing, and ends only this connection.
    tokio::select! {
        biased;
        _ = running.as_mut() => {}
        () = stopping.cancelled() => {
            running.as_mut().graceful_shutdown();
            let _ = running.await;
        }
    }
    match connection.into_parts().read_buf {
        read if is_upgraded.load(Relaxed) => Some(Sequel::WebSocket(read.into())),
        read => read.starts_with(HTTP2_PREFACE).then(|| Sequel::Http2(read.into())),
    }
}

async fn answer_streams(
    stream: TcpStream,
    read: Vec<u8>,
    http: Arc<Http>,
    stopping: CancellationToken,
) {
    let (input, output) = stream.into_split();
    let stream = TokioIo::new(tokio::io::join(Cursor::new(read).chain(input), output));
    let service = service_fn(move |request: Request<Incoming>| {
        let http = http.clone();
        async move { Ok::<_, Infallible>(http.answer(request.map(Body::new)).await) }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    let mut running =
        pin!(builder.max_concurrent_streams(MOST_STREAMS).serve_connection(stream, service));
    if stopping.run_until_cancelled(running.as_mut()).await.is_none() {
        running.as_mut().graceful_shutdown();
        let _ = running.await;
    }
}

pub async fn linger(mut stream: TcpStream, stopping: &CancellationToken) {
    let _ = stream.shutdown().await;
    let mut sink = tokio::io::sink();
    let drain = tokio::time::timeout(LINGER, tokio::io::copy(&mut stream, &mut sink));
    stopping.run_until_cancelled(drain).await;
}
