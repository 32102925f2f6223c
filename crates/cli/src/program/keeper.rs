//! The *keeper*, a second process that kills the jobs' commands when the worker cannot. It kills
//! them all once the worker has died. It also kills one whose lease ends while the worker is
//! suspended, if that job's runs must not overlap.
//!
//! The worker writes each [`Update`] about a command to the keeper's standard input, as a line of
//! JSON. No other process has that pipe, so it closes when the worker ends.

use std::collections::HashMap;
use std::io::{self, BufRead, PipeWriter, Write};
use std::process::Stdio;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

use super::mark::{self, Mark};
use super::process_tree::ProcessTree;

/// The `argv[0]` with which this program runs as the keeper. It lacks "millpond", so that killing
/// the worker by name spares the keeper.
pub const NAME: &str = "job-keeper";

/// What the worker tells the keeper about one command.
#[derive(Serialize, Deserialize)]
enum Update {
    /// The command is about to start. This is sent first, so that no command runs unknown to the
    /// keeper.
    Starting,
    /// The command has started, in this process group.
    HasGroup(i32),
    /// The command has to be killed after this long, unless a later update moves that deadline.
    HasTimeLeft(Duration),
    Ended,
}

/// The worker's handle to the keeper process.
pub struct Keeper {
    lines: PipeWriter,
    signaled: CancellationToken,
}

/// A command's registration with the keeper, which watches the command until this is dropped.
pub struct Registration<'a> {
    keeper: &'a Keeper,
    pub mark: Mark,
}

impl Keeper {
    /// Runs this program again, as the keeper.
    pub fn start() -> io::Result<Self> {
        // `/proc/self/exe` works even after an upgrade has replaced the program's file.
        let linked = std::path::PathBuf::from("/proc/self/exe");
        let program = if linked.exists() { linked } else { std::env::current_exe()? };
        let (input, lines) = io::pipe()?;
        let mut command = Command::new(program);
        command.arg0(NAME).process_group(0).stdin(input).stdout(Stdio::piped());
        let mut child = command.stderr(Stdio::null()).spawn()?;
        let mut output = child.stdout.take().expect("it is piped");
        let signaled = CancellationToken::new();
        let heard = signaled.clone();
        tokio::spawn(async move {
            if output.read_u8().await.is_ok() {
                heard.cancel();
            }
        });
        Ok(Self { lines, signaled })
    }

    /// Registers a command with the keeper. Call this before the command starts.
    pub fn register(&self) -> Registration<'_> {
        let registration = Registration { keeper: self, mark: mark::new() };
        registration.send(Update::Starting);
        registration
    }

    /// Returns whether the keeper has had a signal to stop. Only a signal to all of a service's
    /// processes, as systemd sends it, reaches the keeper, so the commands have had it too.
    pub fn was_signaled(&self) -> bool {
        self.signaled.is_cancelled()
    }
}

impl Registration<'_> {
    pub fn report_group(&self, group: Pid) {
        self.send(Update::HasGroup(group.as_raw_pid()));
    }

    pub fn report_deadline(&self, deadline: Instant) {
        self.send(Update::HasTimeLeft(deadline.saturating_duration_since(Instant::now())));
    }

    fn send(&self, update: Update) {
        let line = format!("{}\n", serde_json::json!((self.mark, update)));
        // The write fails if somebody has killed the keeper. That is ignored, since jobs can run
        // without it.
        let _ = (&self.keeper.lines).write_all(line.as_bytes());
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.send(Update::Ended);
    }
}

/// Runs this process as the keeper, until the worker has gone.
pub fn run() -> io::Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    std::thread::Builder::new().spawn(move || {
        for _ in signals.forever() {
            // A line tells the worker that a signal has come. The worker reads only the first.
            let _ = writeln!(io::stdout());
        }
    })?;
    let (sender, updates) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        let lines = io::stdin().lock().lines().map_while(Result::ok);
        lines
            .flat_map(|line| serde_json::from_str(&line))
            .try_for_each(|update| sender.send(update))
    })?;
    watch_commands(&updates);
    Ok(())
}

/// Kills each command that passes its deadline. Once the worker has gone, it kills the rest and
/// returns. Commands get no time to clean up, since their retries may start at once.
fn watch_commands(updates: &mpsc::Receiver<(Mark, Update)>) {
    let mut trees = HashMap::new();
    let mut deadlines = HashMap::<Mark, Instant>::new();
    loop {
        let next =
            deadlines.values().min().map(|next| next.saturating_duration_since(Instant::now()));
        match updates.recv_timeout(next.unwrap_or(Duration::MAX)) {
            Ok((mark, Update::Starting)) => _ = trees.insert(mark, ProcessTree::new(mark, None)),
            Ok((mark, Update::HasGroup(group))) => {
                trees.entry(mark).and_modify(|tree| tree.group = Pid::from_raw(group));
            }
            Ok((mark, Update::HasTimeLeft(left))) => {
                _ = deadlines.insert(mark, Instant::now() + left)
            }
            Ok((mark, Update::Ended)) => {
                trees.remove(&mark);
                deadlines.remove(&mark);
            }
            Err(RecvTimeoutError::Timeout) => {
                let over = deadlines.extract_if(|_, deadline| *deadline <= Instant::now());
                ProcessTree::kill(
                    &mut over.filter_map(|(mark, _)| trees.remove(&mark)).collect::<Vec<_>>(),
                );
            }
            Err(RecvTimeoutError::Disconnected) => {
                return ProcessTree::kill(&mut trees.into_values().collect::<Vec<_>>());
            }
        }
    }
}
