//! gRPC's health service and ChronoQueue's `/health` route. Both run the same check as `/readyz`.

use std::time::Duration;

use axum::http::StatusCode;
use axum::response::Response;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use millpond_server::{Caller, reply};
use serde_json::json;
use tonic::{Request, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};

use crate::proto::SERVICE;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub async fn page(caller: &Caller) -> Response {
    let (code, status) = match caller.check_ready().await {
        Ok(()) => (StatusCode::OK, "healthy"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "unhealthy"),
    };
    let mut response =
        reply::json(&json!({"status": status, "service": "chronoqueue", "version": "2.0"}));
    *response.status_mut() = code;
    response
}

#[derive(Clone)]
pub struct Health(pub Caller);

impl Health {
    async fn status(&self, service: &str) -> ServingStatus {
        if !matches!(service, "" | SERVICE) {
            ServingStatus::ServiceUnknown
        } else if self.0.check_ready().await.is_err() {
            ServingStatus::NotServing
        } else {
            ServingStatus::Serving
        }
    }

    /// Waits for a status that differs from `last`, and returns it. Returns `None` once the server
    /// stops.
    async fn change(&self, service: &str, last: Option<ServingStatus>) -> Option<ServingStatus> {
        let stopping = &self.0.peer.stopping;
        loop {
            // Check for shutdown before reading the status, so that the watcher is sent the status
            // from after the shutdown began before its stream ends.
            let is_last_check = stopping.is_cancelled();
            match self.status(service).await {
                status if Some(status) != last => return Some(status),
                _ if is_last_check => return None,
                _ => stopping.run_until_cancelled(tokio::time::sleep(WATCH_INTERVAL)).await,
            };
        }
    }
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<HealthCheckResponse>, Status> {
        match self.status(&request.into_inner().service).await {
            ServingStatus::ServiceUnknown => {
                Err(Status::not_found(format!("the only service is {SERVICE}")))
            }
            status => Ok(HealthCheckResponse { status: status.into() }.into()),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<tonic::Response<Self::WatchStream>, Status> {
        let start = (self.clone(), request.into_inner().service, None);
        let changes = stream::unfold(start, async |(health, service, last)| {
            let status = health.change(&service, last).await?;
            Some((
                Ok(HealthCheckResponse { status: status.into() }),
                (health, service, Some(status)),
            ))
        });
        Ok(changes.boxed().into())
    }
}
