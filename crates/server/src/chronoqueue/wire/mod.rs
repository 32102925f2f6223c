//! The two transports. Each turns a request into protobuf bytes, and runs it through one table.

mod grpc;
mod health;
mod rest;
mod rpcs;

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;
use millpond::{Broker, Error};
use tokio_util::sync::CancellationToken;

use super::Service;
use super::refusal::Refusal;

/// What gRPC servers usually take. It also leaves room for what stands around a body.
const USUAL_REQUEST_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub enum Route {
    Grpc,
    Rest,
    Health,
}

impl Route {
    pub fn of(request: &Request) -> Option<Self> {
        let path = request.uri().path();
        let kind = request.headers().get(CONTENT_TYPE);
        if path.starts_with("/v1/") {
            Some(Self::Rest)
        } else if kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
            Some(Self::Grpc)
        } else {
            (path == "/health").then_some(Self::Health)
        }
    }

    pub fn refuse(self, error: Error) -> Response {
        match self {
            Self::Grpc => grpc::refuse(error.into()),
            Self::Rest | Self::Health => rest::refuse(error.into()),
        }
    }
}

pub struct App {
    service: Arc<Service>,
    stopping: CancellationToken,
}

impl App {
    pub fn new(broker: Broker, stopping: CancellationToken) -> Self {
        Self { service: Arc::new(Service::new(broker)), stopping }
    }

    pub async fn answer(&self, route: Route, request: Request) -> Response {
        match route {
            Route::Grpc => grpc::answer(self, request).await,
            Route::Rest => rest::answer(self, request).await.unwrap_or_else(rest::refuse),
            Route::Health => health::page(&self.service.broker).await,
        }
    }

    fn most_request_bytes(&self) -> usize {
        USUAL_REQUEST_BYTES.max(2 * self.service.broker.max_message_size())
    }

    fn too_large(&self) -> Refusal {
        Refusal::invalid(format!(
            "the request is over {} bytes; send less",
            self.most_request_bytes()
        ))
    }
}
