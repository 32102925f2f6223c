//! ChronoQueue's API. [`Service`] has its calls, and `wire` carries them over gRPC and REST.
//!
//! What has no place among millpond's own fields is kept beside them, so the server holds no state:
//!
//! | what | where |
//! |---|---|
//! | a queue's metadata | its labels (`queues`) |
//! | a message's lease policy and the like | a header (`payload`) |
//! | an attempt's id | the worker's name on its lease (`holder`) |
//! | a schedule as it was written | a header of its message (`schedules`) |
//! | a schema's name and description | a keyword of the schema (`schemas`) |

mod calendar;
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
pub mod wire;

use std::sync::Arc;

use crate::access::Caller;

/// It lasts for one call.
struct Service {
    caller: Caller,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// Held from seeing that a name is free to taking it.
    creating: tokio::sync::Mutex<()>,
    validators: validation::Validators,
}

/// Runs what can take long without holding up other connections.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> refusal::Answer<T> + Send + 'static,
) -> refusal::Answer<T> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| refusal::Refusal::new(tonic::Code::Internal, error.to_string()))?
}
