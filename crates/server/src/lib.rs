//! millpond's listeners and protocols. Each front end translates into [`Broker`] calls, and holds no
//! queue rule of its own.
//!
//! This crate is internal to millpond and can change in any release.

mod api;
mod browser_guard;
mod connection;
mod listen;
mod reply;
pub mod tlq;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::response::Response;
use millpond::Broker;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower_service::Service;

pub use listen::{Address, ListenError, Listeners};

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
    let http = Arc::new(Http {
        tlq: tlq::App::new(broker.clone(), &tlq),
        api: api::router(broker, stopping.clone()),
    });
    for listener in listeners.into_sockets() {
        tasks.spawn(connection::accept(listener, http.clone(), stopping.clone(), tasks.clone()));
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
    tlq: tlq::App,
    api: Router,
}

impl Http {
    async fn answer(&self, request: Request) -> Response {
        if let Err(refusal) = browser_guard::check(&request) {
            return reply::error(refusal);
        }
        if let Some(route) = tlq::Route::of(request.uri().path()) {
            return self.tlq.answer(route, request).await;
        }
        let Ok(response) = self.api.clone().call(request).await;
        response
    }
}
