//! Accepts connections, serves those that speak HTTP, and ends them gently.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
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
        Some(read) => Box::pin(websocket::serve(http.hub.clone(), stream, read, stopping)).await,
        None => linger(stream, &stopping).await,
    }
}

/// If the last request was for a WebSocket, returns what has been read after it.
async fn answer_requests(
    stream: &mut TcpStream,
    http: &Http,
    stopping: &CancellationToken,
) -> Option<Vec<u8>> {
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
    is_upgraded.load(Relaxed).then(|| connection.into_parts().read_buf.into())
}

pub async fn linger(mut stream: TcpStream, stopping: &CancellationToken) {
    let _ = stream.shutdown().await;
    let mut sink = tokio::io::sink();
    let drain = tokio::time::timeout(LINGER, tokio::io::copy(&mut stream, &mut sink));
    stopping.run_until_cancelled(drain).await;
}
