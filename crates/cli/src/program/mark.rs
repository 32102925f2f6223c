//! A *mark* is a random number that a job's process and all its descendants inherit. The worker
//! uses it to find and kill them, even those that have left the process group.
//!
//! On Linux it is stored as their soft limit on file locks, which the kernel has long stopped
//! enforcing. An environment variable would not do: `env -i` drops it, and a daemon that sets its
//! own title overwrites it.

pub type Mark = u64;

/// Makes a random mark, far above any limit on file locks that a person would set.
pub fn new() -> Mark {
    fastrand::u64(1 << 40..1 << 62)
}

/// Calls `spawn` so that the process that it starts inherits `mark`. The process gets no mark if
/// the hard limit on file locks is below the mark.
#[cfg(target_os = "linux")]
pub fn give<T>(mark: Mark, spawn: impl FnOnce() -> T) -> T {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    // All threads share the limit, so only one at a time may change it and spawn.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    let own = getrlimit(Resource::Locks);
    let _ = setrlimit(Resource::Locks, Rlimit { current: Some(mark), ..own });
    let spawned = spawn();
    let _ = setrlimit(Resource::Locks, own);
    spawned
}

#[cfg(not(target_os = "linux"))]
pub fn give<T>(_: Mark, spawn: impl FnOnce() -> T) -> T {
    spawn()
}

/// Returns the process's soft limit on file locks, which is its mark if it has one.
#[cfg(target_os = "linux")]
pub fn of(process: &procfs::process::Process) -> Option<Mark> {
    match process.limits().ok()?.max_file_locks.soft_limit {
        procfs::process::LimitValue::Value(mark) => Some(mark),
        procfs::process::LimitValue::Unlimited => None,
    }
}
