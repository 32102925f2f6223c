//! A process that ends the worker's commands when the worker cannot: once it has died, however it died, and while
//! it is frozen past the lease of a job whose runs must not overlap.
//!
//! The worker writes it a line of [`News`] about each command. Nobody else has the pipe, so it closes with the worker.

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

use super::family::Family;
use super::mark::{self, Mark};

/// This program is the keeper when it has this name. It lacks "millpond", so that killing the worker
/// by name spares the keeper.
pub const NAME: &str = "job-keeper";

#[derive(Serialize, Deserialize)]
enum News {
    /// This comes before the command runs, so that it never runs unknown to the keeper.
    Starting,
    HasGroup(i32),
    /// It has to be ended after this long, unless more news comes.
    HasTimeLeft(Duration),
    Ended,
}

pub struct Keeper {
    lines: PipeWriter,
    signaled: CancellationToken,
}

/// The keeper answers for a command until this is dropped.
pub struct Kept<'a> {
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
        let mut news = child.stdout.take().expect("it is piped");
        let signaled = CancellationToken::new();
        let heard = signaled.clone();
        tokio::spawn(async move {
            if news.read_u8().await.is_ok() {
                heard.cancel();
            }
        });
        Ok(Self { lines, signaled })
    }

    /// Call it before the command starts.
    pub fn keep(&self) -> Kept<'_> {
        let kept = Kept { keeper: self, mark: mark::new() };
        kept.tell(News::Starting);
        kept
    }

    /// Whether the keeper was told to stop. Only a signal to all of a service's processes, as systemd
    /// sends it, would reach the keeper, and so the commands have had it too.
    pub fn was_signaled(&self) -> bool {
        self.signaled.is_cancelled()
    }
}

impl Kept<'_> {
    pub fn note_group(&self, group: Pid) {
        self.tell(News::HasGroup(group.as_raw_pid()));
    }

    pub fn note_deadline(&self, deadline: Instant) {
        self.tell(News::HasTimeLeft(deadline.saturating_duration_since(Instant::now())));
    }

    fn tell(&self, news: News) {
        let line = format!("{}\n", serde_json::json!((self.mark, news)));
        // If somebody has killed the keeper, the jobs can still run.
        let _ = (&self.keeper.lines).write_all(line.as_bytes());
    }
}

impl Drop for Kept<'_> {
    fn drop(&mut self) {
        self.tell(News::Ended);
    }
}

/// The keeper's own `main`.
pub fn run() -> io::Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    std::thread::Builder::new().spawn(move || {
        for _ in signals.forever() {
            // The worker listens only for the first.
            let _ = writeln!(io::stdout());
        }
    })?;
    let (sender, news) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        let lines = io::stdin().lock().lines().map_while(Result::ok);
        lines.flat_map(|line| serde_json::from_str(&line)).try_for_each(|news| sender.send(news))
    })?;
    keep(&news);
    Ok(())
}

/// Returns once the worker has gone. Commands get no time to clean up, since their retries may start at once.
fn keep(news: &mpsc::Receiver<(Mark, News)>) {
    let (mut families, mut deadlines) = (HashMap::new(), HashMap::<Mark, Instant>::new());
    loop {
        let next =
            deadlines.values().min().map(|next| next.saturating_duration_since(Instant::now()));
        match news.recv_timeout(next.unwrap_or(Duration::MAX)) {
            Ok((mark, News::Starting)) => _ = families.insert(mark, Family::new(mark, None)),
            Ok((mark, News::HasGroup(group))) => {
                families.entry(mark).and_modify(|family| family.group = Pid::from_raw(group));
            }
            Ok((mark, News::HasTimeLeft(left))) => {
                _ = deadlines.insert(mark, Instant::now() + left)
            }
            Ok((mark, News::Ended)) => _ = (families.remove(&mark), deadlines.remove(&mark)),
            Err(RecvTimeoutError::Timeout) => {
                let over = deadlines.extract_if(|_, deadline| *deadline <= Instant::now());
                Family::kill(
                    &mut over.filter_map(|(mark, _)| families.remove(&mark)).collect::<Vec<_>>(),
                );
            }
            Err(RecvTimeoutError::Disconnected) => {
                return Family::kill(&mut families.into_values().collect::<Vec<_>>());
            }
        }
    }
}
