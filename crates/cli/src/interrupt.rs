//! A last word at Ctrl-C, for commands that block on their input or output.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// At SIGINT or SIGTERM, from now on, runs `last_words` on a thread of its own and exits with 1.
pub fn on_interrupt(last_words: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let entered = runtime.enter();
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    drop(entered);
    let wait = async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        last_words();
        std::process::exit(1)
    };
    std::thread::Builder::new().spawn(move || runtime.block_on(wait)).map(drop)
}
