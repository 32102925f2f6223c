//! Runs slow work on threads that may block, so that it delays no other call.

use std::any::Any;
use std::sync::LazyLock;
use std::thread::available_parallelism;

use tokio::sync::Semaphore;

#[cfg(feature = "simulation")]
use super::simulation;
use super::{closed, stage};
use crate::Result;

/// Runs `work` where it may block.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    #[cfg(feature = "simulation")]
    if stage::is_simulated() {
        return simulation::alone(work);
    }
    // Tokio's code for a task is large and generic. With boxes it is compiled once for all callers.
    let work: Box<dyn FnOnce() -> Box<dyn Any + Send> + Send> = Box::new(|| Box::new(work()));
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(result) => *result.downcast().expect("it is what `work` returned"),
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => Err(closed()),
    }
}

/// Runs a check against a schema where it may block. Only about one check per core runs at a time,
/// so that many costly bodies at once take no more memory than a few.
pub async fn checking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    static TURNS: LazyLock<Semaphore> =
        LazyLock::new(|| Semaphore::new(available_parallelism().map_or(1, usize::from).max(2)));
    if stage::is_simulated() {
        return blocking(work).await;
    }
    let turn = TURNS.acquire().await;
    // The permit moves into the closure, which keeps running if this future is dropped.
    blocking(move || {
        let _turn = turn;
        work()
    })
    .await
}
