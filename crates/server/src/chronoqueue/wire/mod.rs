//! The transports of ChronoQueue's API: gRPC and REST. Each turns a request into protobuf bytes,
//! and runs it through the table in `rpcs`.

mod grpc;
mod health;
mod rest;
mod rpcs;

use std::sync::Arc;

use axum::body::Body;
use axum::http::Request;
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;
use millpond::Error;

use super::{Service, Shared};
use crate::access::Caller;

/// The request size that gRPC servers usually accept, and the lowest limit used here. It leaves
/// room for the fields around a small body.
const DEFAULT_REQUEST_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub enum Route {
    Grpc,
    /// gRPC's standard services: health and reflection.
    Standard,
    Rest,
    Health,
}

impl Route {
    pub fn of<B>(request: &Request<B>) -> Option<Self> {
        let path = request.uri().path();
        let kind = request.headers().get(CONTENT_TYPE);
        if path.starts_with("/v1/") {
            Some(Self::Rest)
        } else if kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
            Some(if path.starts_with("/grpc.") { Self::Standard } else { Self::Grpc })
        } else {
            (path == "/health").then_some(Self::Health)
        }
    }

    pub fn is_public(self) -> bool {
        matches!(self, Self::Standard | Self::Health)
    }

    pub fn refuse(self, error: Error) -> Response {
        match self {
            Self::Grpc | Self::Standard => grpc::refuse(error.into()),
            Self::Rest | Self::Health => rest::refuse(error.into()),
        }
    }
}

#[derive(Default)]
pub struct App(Arc<Shared>);

impl App {
    pub async fn answer(&self, route: Route, caller: Caller, request: Request<Body>) -> Response {
        let service = Service { caller, shared: self.0.clone() };
        match route {
            Route::Grpc | Route::Standard => grpc::answer(service, request).await,
            Route::Rest => rest::answer(service, request).await.unwrap_or_else(rest::refuse),
            Route::Health => health::page(&service.caller).await,
        }
    }
}

pub fn most_request_bytes(caller: &Caller) -> usize {
    DEFAULT_REQUEST_BYTES.max(2 * caller.max_message_size())
}
