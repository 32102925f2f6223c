//! Accepts HTTP connections, and ends them gently.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Http;

/// After a failed accept, which usually means that file descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// Closing with unread input resets the connection, which can destroy the reply that says why a
/// request was refused. So input is read and dropped for this long.
const LINGER: Duration = Duration::from_secs(2);

pub async fn accept(
    listener: TcpListener,
    http: Arc<Http>,
    stopping: CancellationToken,
    tasks: TaskTracker,
) {
    while let Some(accepted) = stopping.run_until_cancelled(listener.accept()).await {
        match accepted {
            // A token of its own, so that connections do not share a lock each time they are polled.
            Ok((stream, _)) => {
                drop(tasks.spawn(serve(stream, http.clone(), stopping.child_token())))
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

async fn serve(mut stream: TcpStream, http: Arc<Http>, stopping: CancellationToken) {
    // Without it replies are only slower.
    let _ = stream.set_nodelay(true);
    let http = &*http;
    let service = service_fn(|request: Request<Incoming>| async move {
        Ok::<_, Infallible>(http.answer(request.map(Body::new)).await)
    });
    {
        let mut connection =
            pin!(http1::Builder::new().serve_connection(TokioIo::new(&mut stream), service));
        // An error here is the client's doing, and ends only this connection.
        tokio::select! {
            biased;
            _ = connection.as_mut() => {}
            () = stopping.cancelled() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    }
    let mut sink = tokio::io::sink();
    let drain = tokio::time::timeout(LINGER, tokio::io::copy(&mut stream, &mut sink));
    stopping.run_until_cancelled(drain).await;
}
