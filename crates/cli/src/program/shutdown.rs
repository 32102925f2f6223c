//! The two stages of the worker's shutdown, and the signals that start them.

use std::io::{self, IsTerminal};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::printer::Printer;

#[derive(Default)]
pub struct Shutdown {
    /// Canceled once no more jobs may start.
    pub draining: CancellationToken,
    /// Canceled once the running commands are to be ended too.
    pub stopping: CancellationToken,
    /// Whether any signal has come. A failure can begin a shutdown too.
    pub is_signaled: AtomicBool,
    /// When the first SIGTERM came.
    pub terminated_at: OnceLock<Instant>,
}

impl Shutdown {
    /// Starts draining at the first SIGINT or SIGTERM, and stopping at the second, or at SIGQUIT or
    /// SIGHUP. It returns only if it cannot listen for signals.
    pub async fn watch_signals(&self, printer: &Printer) -> io::Result<()> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        // Unhandled, SIGHUP and SIGQUIT would kill the worker and cost its jobs an attempt. SIGHUP
        // is handled only if output goes to a terminal, so as not to undo `nohup`.
        let is_attended = io::stdout().is_terminal() || io::stderr().is_terminal();
        let hangup = if is_attended { SignalKind::hangup() } else { SignalKind::quit() };
        let mut hangup = signal(hangup)?;
        let mut quit = signal(SignalKind::quit())?;
        loop {
            let is_urgent = tokio::select! {
                _ = interrupt.recv() => false,
                _ = terminate.recv() => {
                    self.terminated_at.get_or_init(Instant::now);
                    false
                }
                _ = hangup.recv() => true,
                _ = quit.recv() => true,
            };
            self.is_signaled.store(true, Relaxed);
            if is_urgent || self.draining.is_cancelled() {
                self.stopping.cancel();
            } else {
                // The notice is printed in a task of its own, so that this loop still sees a second
                // signal if the write to standard error blocks.
                let printer = printer.clone();
                tokio::spawn(async move {
                    printer
                        .note("finishing the running jobs; press Ctrl-C again to stop them")
                        .await
                });
            }
            self.draining.cancel();
        }
    }
}
