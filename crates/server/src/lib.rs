//! millpond's listeners and protocols. Each front end translates into calls on the broker, and
//! holds no queue rule of its own.
//!
//! This crate is internal to millpond and can change in any release.

mod access;
mod api;
mod dashboard;
mod http;
mod limits;
mod listen;
mod metrics;
mod peers;
mod push;
pub mod reply;
pub mod runtime;
pub mod sqs;
mod stomp;
mod stomp_port;
mod stream;
pub mod tlq;
mod tls;
mod ttmp;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use millpond::Broker;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

pub use access::{Caller, Right, Role, UserConfig, Users, secrets};
pub use http::front_end::{Endpoint, FrontEnd};
pub use limits::{FREE_BYTES, Limits};
pub use listen::{Address, ListenError, Listeners, Port};
pub use peers::{MOST_SURPLUS, Security};
pub use tls::Tls;

use http::Http;
use peers::ServerState;

// The allocator is chosen here, since the `release` profile does not optimise the binary's crate.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How long requests in progress get to finish at shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);
/// The pause after a failed accept, which usually means that file descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How long a connection beyond `max_connections` stays open, so that it can be told of the limit.
const SURPLUS_LIFE: Duration = Duration::from_secs(2);

pub struct Server {
    state: Arc<ServerState>,
    http: Arc<Http>,
    tasks: TaskTracker,
}

impl Server {
    /// Starts serving on `listeners`, in tasks on the current Tokio runtime. `added` has the
    /// protocols that come from other crates.
    pub fn start(
        listeners: Listeners,
        broker: Broker,
        tlq: &tlq::Config,
        public_url: Option<sqs::PublicUrl>,
        added: Vec<Box<dyn FrontEnd>>,
        limits: Limits,
        security: Security,
    ) -> Self {
        let tasks = TaskTracker::new();
        let http = Arc::new(Http {
            hub: push::Hub::new(broker.clone(), tasks.clone()),
            tlq: tlq::App::new(tlq),
            sqs: sqs::App::new(public_url, tasks.clone()),
            added,
            api: api::router().merge(dashboard::routes()),
        });
        let state = ServerState::new(broker, limits, security);
        let http_port = listeners.addresses(Port::Http).next().map(|address| address.port());
        for (port, listener) in listeners.into_sockets() {
            let server = Self { state: state.clone(), http: http.clone(), tasks: tasks.clone() };
            tasks.spawn(server.accept(listener, port, http_port));
        }
        Self { state, http, tasks }
    }

    /// Replaces the users and the TLS certificate. Closes the connections whose users were removed
    /// or changed, and returns their number.
    pub fn reload(&self, security: Security) -> usize {
        self.state.reload(security)
    }

    /// Stops accepting connections, and waits up to `SHUTDOWN_GRACE` for the requests in progress.
    pub async fn stop(self) {
        self.state.stopping.cancel();
        self.tasks.close();
        if timeout(SHUTDOWN_GRACE, self.tasks.wait()).await.is_err() {
            tracing::warn!("stopping with {} connections or calls still busy", self.tasks.len());
        }
    }

    async fn accept(self, listener: TcpListener, port: Port, http_port: Option<u16>) {
        let mut was_failing = false;
        while let Some(accepted) = self.state.stopping.run_until_cancelled(listener.accept()).await
        {
            let is_first_failure = !std::mem::replace(&mut was_failing, accepted.is_err());
            let (socket, from) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    if is_first_failure {
                        tracing::warn!("cannot accept connections for now: {error}");
                    }
                    sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            let Some(peer) = self.state.admit(from.ip()) else { continue };
            let is_surplus = peer.is_surplus;
            match port {
                Port::Http => {
                    self.spawn(is_surplus, http::connection::serve(socket, peer, self.http.clone()))
                }
                Port::Stomp => self.spawn(
                    is_surplus,
                    stomp_port::serve(socket, peer, self.http.hub.clone(), http_port),
                ),
            }
        }
    }

    fn spawn(&self, is_surplus: bool, serving: impl Future<Output = ()> + Send + 'static) {
        let serving = serving.boxed();
        self.tasks.spawn(match is_surplus {
            true => timeout(SURPLUS_LIFE, serving).map(drop).boxed(),
            false => serving,
        });
    }
}
