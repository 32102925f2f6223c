//! Starts the engine's tasks.
//!
//! Tokio's code for a task is large and generic. Each future is boxed, so that it is compiled once.

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

/// Starts a task, which runs to its end unless it is aborted.
pub fn spawn(task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
    tokio::spawn(task.boxed()).abort_handle()
}

/// Starts the clean-up of a value that is being dropped, and ignores its result. A value can be
/// dropped outside a runtime, and then this does nothing.
pub fn spawn_clean_up(task: impl Future + Send + 'static) {
    if Handle::try_current().is_ok() {
        spawn(task.map(drop));
    }
}
