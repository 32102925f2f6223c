//! The transports of ChronoQueue's API: gRPC and REST. Each turns a request into protobuf bytes,
//! and runs it through the table in `rpcs`.

mod grpc;
mod health;
mod rest;
mod rpcs;

use std::sync::Arc;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, Request};
use axum::response::Response;
use futures_util::future::BoxFuture;
use millpond::Error;
use millpond_server::{Caller, Endpoint, FrontEnd};

use crate::{Service, Shared};

/// The request size that gRPC servers usually accept, and the lowest limit used here. It leaves
/// room for the fields around a small body.
const DEFAULT_REQUEST_BYTES: usize = 4 << 20;

/// ChronoQueue's API, as a front end of the server.
pub struct ChronoQueue {
    grpc: Transport,
    standard: Transport,
    rest: Transport,
    health: Transport,
}

struct Transport {
    kind: Kind,
    shared: Arc<Shared>,
}

#[derive(Clone, Copy)]
enum Kind {
    Grpc,
    /// gRPC's standard services: health and reflection.
    Standard,
    Rest,
    Health,
}

impl Default for ChronoQueue {
    fn default() -> Self {
        let shared = Arc::<Shared>::default();
        let of = |kind| Transport { kind, shared: shared.clone() };
        Self {
            grpc: of(Kind::Grpc),
            standard: of(Kind::Standard),
            rest: of(Kind::Rest),
            health: of(Kind::Health),
        }
    }
}

impl FrontEnd for ChronoQueue {
    fn endpoint(&self, path: &str, headers: &HeaderMap) -> Option<&dyn Endpoint> {
        let kind = headers.get(CONTENT_TYPE);
        if path.starts_with("/v1/") {
            Some(&self.rest)
        } else if kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
            Some(if path.starts_with("/grpc.") { &self.standard } else { &self.grpc })
        } else {
            (path == "/health").then_some(&self.health)
        }
    }
}

impl Endpoint for Transport {
    fn is_public(&self) -> bool {
        matches!(self.kind, Kind::Standard | Kind::Health)
    }

    fn most_request_bytes(&self, caller: &Caller) -> usize {
        most_request_bytes(caller)
    }

    fn refuse(&self, error: Error) -> Response {
        match self.kind {
            Kind::Grpc | Kind::Standard => grpc::refuse(error.into()),
            Kind::Rest | Kind::Health => rest::refuse(error.into()),
        }
    }

    fn answer(&self, caller: Caller, request: Request<Body>) -> BoxFuture<'_, Response> {
        let service = Service { caller, shared: self.shared.clone() };
        Box::pin(async move {
            match self.kind {
                Kind::Grpc | Kind::Standard => grpc::answer(service, request).await,
                Kind::Rest => rest::answer(service, request).await.unwrap_or_else(rest::refuse),
                Kind::Health => health::page(&service.caller).await,
            }
        })
    }
}

fn most_request_bytes(caller: &Caller) -> usize {
    DEFAULT_REQUEST_BYTES.max(2 * caller.max_message_size())
}
