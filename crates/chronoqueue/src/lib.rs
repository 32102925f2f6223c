//! The API of ChronoQueue, another queue server, so that its clients work with millpond. `Service`
//! implements its calls, and `wire` serves them over gRPC and REST.
//!
//! Data for which millpond has no field is stored with the object that it describes, so this front
//! end keeps no state of its own:
//!
//! | what | where |
//! |---|---|
//! | a queue's metadata | its labels (`queues`) |
//! | a message's lease policy and the like | a header (`payload`) |
//! | an attempt's id | the worker's name on its lease (`holder`) |
//! | a schedule as it was written | a header of its message (`schedules`) |
//! | a schema's name and description | a keyword of the schema (`schemas`) |
//!
//! This crate is internal to millpond and can change in any release.

mod calendar;
mod content_types;
mod dead_letters;
mod holder;
mod leases;
mod listing;
mod messages;
mod payload;
mod policy;
mod posting;
mod proto;
mod queues;
mod refusal;
mod schedules;
mod schemas;
mod time;
mod validation;
mod wire;

use std::sync::Arc;

use millpond_server::Caller;

pub use wire::ChronoQueue;

/// The handler of ChronoQueue's calls. Each request gets its own, with that request's caller.
struct Service {
    caller: Caller,
    shared: Arc<Shared>,
}

/// The state that all ChronoQueue calls on this server share.
#[derive(Default)]
struct Shared {
    /// Held from checking that a queue, schedule or schema exists until it is created, so that two
    /// calls on this server cannot both create it. Deleting a queue holds it too.
    creating: tokio::sync::Mutex<()>,
    validators: validation::Validators,
}

/// Runs slow work on a blocking thread, so that it does not delay other connections.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> refusal::Answer<T> + Send + 'static,
) -> refusal::Answer<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| refusal::Refusal::new(tonic::Code::Internal, error.to_string()))?
}
