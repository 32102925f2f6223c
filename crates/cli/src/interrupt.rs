//! Runs a last action at Ctrl-C or SIGTERM, for commands that block on their input or output.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{io, process, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

const SIGNALS: [i32; 2] = [SIGINT, SIGTERM];

/// A flag that says whether SIGINT or SIGTERM has come. The signal handler itself sets it, so it
/// does not have to wait for the thread of `on_interrupt` to wake.
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Returns at once if no signal has come. Otherwise it blocks for ever, so that the thread of
    /// [`on_interrupt`] ends the process.
    pub fn park_if_signaled(&self) {
        while self.0.load(SeqCst) {
            thread::park();
        }
    }
}

/// Installs a handler for SIGINT and SIGTERM, which runs `before_exit` on a thread of its own and
/// exits with status 1.
pub fn on_interrupt(before_exit: impl FnOnce() + Send + 'static) -> io::Result<Interrupt> {
    // The flag is registered first, so that no signal wakes the thread without setting the flag.
    let is_signaled = Arc::<AtomicBool>::default();
    for signal in SIGNALS {
        signal_hook::flag::register(signal, Arc::clone(&is_signaled))?;
    }
    let mut signals = Signals::new(SIGNALS)?;
    let came_early = is_signaled.load(SeqCst);
    thread::Builder::new().spawn(move || {
        if !came_early {
            signals.forever().next();
        }
        before_exit();
        process::exit(1)
    })?;
    Ok(Interrupt(is_signaled))
}
