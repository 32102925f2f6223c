//! The routes that report the server's health and metrics, its queues' vitals, its database, and
//! who the caller is.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use millpond::Counts;
use millpond_core::json::api::ListQuery;
use millpond_core::operations::ListVitals;
use serde::Serialize;

use super::extract::Query;
use super::{Reply, ok};
use crate::access::{Caller, Right};
use crate::metrics;

pub fn routes() -> Router {
    Router::new()
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
        .route("/metrics", get(show_metrics))
        .route("/api/vitals", get(list_vitals))
        .route("/api/database", get(show_database))
        .route("/api/me", get(show_caller))
}

#[cfg(test)]
#[derive(utoipa::OpenApi)]
#[openapi(paths(healthz, readyz, show_metrics, list_vitals, show_database, show_caller))]
pub struct Described;

#[derive(Serialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
struct Health {
    status: &'static str,
}

/// Say whether the server works
///
/// This check fails once storage has failed, which only a restart fixes.
#[cfg_attr(test, utoipa::path(get, path = "/healthz", tag = "server", responses((status = OK, body = Health))))]
async fn healthz(caller: Caller) -> Reply {
    caller.check_alive()?;
    ok(Health { status: "ok" })
}

/// Say whether the server can store a message now
///
/// This check fails when `/healthz` does. It also fails while the disk is full, or the database is
/// unreachable or a standby, which a restart would not fix.
#[cfg_attr(test, utoipa::path(get, path = "/readyz", tag = "server", responses((status = OK, body = Health))))]
async fn readyz(caller: Caller) -> Reply {
    caller.check_ready().await?;
    ok(Health { status: "ok" })
}

/// Read the metrics, for Prometheus
#[cfg_attr(test, utoipa::path(get, path = "/metrics", tag = "server",
    responses((status = OK, content_type = "application/openmetrics-text", body = String))))]
async fn show_metrics(caller: Caller) -> Reply {
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::scrape(&caller).await?).into_response())
}

#[derive(Serialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
struct VitalsReply {
    queues: Vec<Vitals>,
    /// The value to pass as `after` for the next page, or null on the last page.
    next: Option<String>,
    /// The reason why the server cannot store a message at present, or null if it can.
    fault: Option<String>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
struct Vitals {
    name: String,
    paused: bool,
    counts: Counts,
    oldest_ready_seconds: Option<f64>,
    oldest_attempt_seconds: Option<f64>,
    /// Whether jobs have been available for a while, with none running and no worker asking for
    /// them.
    lacks_workers: bool,
    /// The messages sent through this server since it started.
    sent: u64,
    /// The messages acked through this server since it started.
    acked: u64,
    /// The messages nacked through this server since it started.
    nacked: u64,
}

/// List how each queue is doing
#[cfg_attr(test, utoipa::path(get, path = "/api/vitals", tag = "queues",
    params(ListQuery), responses((status = OK, body = VitalsReply))))]
async fn list_vitals(caller: Caller, Query(query): Query<ListQuery>) -> Reply {
    let page = caller.list::<ListVitals>(query.after.as_deref(), query.limit()).await?;
    let queues = page.items.into_iter().map(|queue| {
        let [sent, acked, nacked] =
            queue.activity.as_ref().map_or([0; 3], |it| [it.sent, it.acked, it.nacked]);
        Vitals {
            lacks_workers: queue.lacks_workers(),
            name: queue.name,
            paused: queue.paused,
            counts: queue.counts,
            oldest_ready_seconds: queue.oldest_ready.map(|age| age.as_secs_f64()),
            oldest_attempt_seconds: queue.oldest_attempt.map(|age| age.as_secs_f64()),
            sent,
            acked,
            nacked,
        }
    });
    let fault = caller.check_ready().await.err().map(|error| error.to_string());
    ok(VitalsReply { queues: queues.collect(), next: page.next, fault })
}

#[derive(Serialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
struct Database {
    /// What `millpond.database_id()` returns in the server's database, or null if the server is not
    /// on PostgreSQL.
    id: Option<String>,
}

/// Say which PostgreSQL database the server uses
///
/// A client that sends jobs on its own connection checks this first. The id changes when PostgreSQL
/// restarts or fails over.
#[cfg_attr(test, utoipa::path(get, path = "/api/database", tag = "server", responses((status = OK, body = Database))))]
async fn show_database(caller: Caller) -> Reply {
    ok(Database { id: caller.database_id().await? })
}

#[derive(Serialize)]
#[cfg_attr(test, derive(utoipa::ToSchema))]
struct Me {
    /// The user's name, or null for a caller who has not logged in.
    name: Option<String>,
    role: Option<String>,
    rights: Vec<Right>,
    has_users: bool,
    /// The server's version, or null for a caller with no rights.
    version: Option<&'static str>,
}

/// Say who the caller is, and what it may do
#[cfg_attr(test, utoipa::path(get, path = "/api/me", tag = "server", responses((status = OK, body = Me))))]
async fn show_caller(Caller { user, peer, .. }: Caller) -> Reply {
    ok(Me {
        name: user.name.clone(),
        role: user.role().map(|role| role.to_string()),
        rights: user.rights.into(),
        has_users: peer.server.security().users.count() > 0,
        version: (!user.rights.is_empty()).then_some(env!("CARGO_PKG_VERSION")),
    })
}
