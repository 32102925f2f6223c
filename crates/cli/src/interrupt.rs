//! A last word at Ctrl-C, for commands that block on their input or output.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{io, process, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

const SIGNALS: [i32; 2] = [SIGINT, SIGTERM];

/// Whether a signal has come. The handler itself sets it, so it does not wait for a thread's turn.
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Never returns once a signal has come, and leaves the exit to the last words.
    pub fn park_if_signaled(&self) {
        while self.0.load(SeqCst) {
            thread::park();
        }
    }
}

/// At SIGINT or SIGTERM, from now on, runs `last_words` on a thread of its own and exits with 1.
pub fn on_interrupt(before_exit: impl FnOnce() + Send + 'static) -> io::Result<Interrupt> {
    // The flag comes first, so that no signal wakes the thread without setting it.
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
