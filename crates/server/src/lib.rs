//! millpond's listeners and protocols. Each front end translates into [`Broker`] calls, and holds no
//! queue rule of its own.
//!
//! This crate is internal to millpond and can change in any release.

mod api;
mod browser_guard;
mod chronoqueue;
mod connection;
mod listen;
mod port;
mod push;
mod reply;
mod stomp;
pub mod tlq;
mod ttmp;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::response::Response;
use millpond::Broker;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower_service::Service;

pub use listen::{Address, ListenError, Listeners, Port};

/// How long requests in progress get to finish at shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

/// Serves until `stop` is ready, and then answers the requests that are in progress.
pub async fn serve(
    listeners: Listeners,
    broker: Broker,
    tlq: tlq::Config,
    stop: impl Future<Output = ()>,
) {
    let (stopping, tasks) = (CancellationToken::new(), TaskTracker::new());
    let hub = push::Hub::new(broker.clone(), tasks.clone());
    let http = Arc::new(Http {
        hub: hub.clone(),
        tlq: tlq::App::new(broker.clone(), &tlq),
        chronoqueue: chronoqueue::wire::App::new(broker.clone(), stopping.clone()),
        api: api::router(broker, stopping.clone()),
    });
    let http_port = listeners.addresses(Port::Http).next().map(|address| address.port());
    for (port, listener) in listeners.into_sockets() {
        let (stopping, tracker) = (stopping.clone(), tasks.clone());
        let (http, hub) = (http.clone(), hub.clone());
        match port {
            Port::Http => {
                let serve = move |stream, stop| connection::serve_http(stream, http.clone(), stop);
                tasks.spawn(connection::accept(listener, serve, stopping, tracker))
            }
            Port::Stomp => {
                let serve = move |stream, stop| port::serve(stream, hub.clone(), http_port, stop);
                tasks.spawn(connection::accept(listener, serve, stopping, tracker))
            }
        };
    }
    stop.await;
    stopping.cancel();
    tasks.close();
    if tokio::time::timeout(SHUTDOWN_GRACE, tasks.wait()).await.is_err() {
        tracing::warn!("stopping with {} connections still busy", tasks.len());
    }
}

/// The front ends on the HTTP port.
struct Http {
    hub: Arc<push::Hub>,
    tlq: tlq::App,
    chronoqueue: chronoqueue::wire::App,
    api: Router,
}

impl Http {
    async fn answer(&self, request: Request) -> Response {
        let allowed = browser_guard::check(&request);
        if let Some(route) = chronoqueue::wire::Route::of(&request) {
            return match allowed {
                // Boxed, so that other requests do not carry its size.
                Ok(()) => Box::pin(self.chronoqueue.answer(route, request)).await,
                Err(refusal) => route.refuse(refusal),
            };
        }
        if let Err(refusal) = allowed {
            return reply::error(refusal);
        }
        if let Some(route) = tlq::Route::of(request.uri().path()) {
            return self.tlq.answer(route, request).await;
        }
        if request.uri().path() == stomp::websocket::PATH {
            return stomp::websocket::accept(&request).unwrap_or_else(reply::error);
        }
        let Ok(response) = self.api.clone().call(request).await;
        response
    }
}
