//! How far the worker has been told to stop.

use std::io::{self, IsTerminal};
use std::sync::OnceLock;
use std::time::Instant;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::relay::Printer;

#[derive(Default)]
pub struct Shutdown {
    /// No more jobs start.
    pub draining: CancellationToken,
    /// The running commands are ended too.
    pub stopping: CancellationToken,
    /// When the first SIGTERM came.
    pub terminated_at: OnceLock<Instant>,
}

impl Shutdown {
    /// It returns only if it cannot listen.
    pub async fn watch_signals(&self, printer: &Printer) -> io::Result<()> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        // These would kill the worker, and cost its jobs an attempt. Listening for a hang-up would undo
        // `nohup`, which leaves no output on a terminal.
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
            if is_urgent || self.draining.is_cancelled() {
                self.stopping.cancel();
            } else {
                // A reader that has stalled must not hide the second signal.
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
