//! A process that ends the worker's commands when the worker dies, however it dies.
//!
//! The worker writes it lines that begin with a command's mark. Then comes 0 before the command starts, its
//! process group once it has, and nothing once it has ended. Nobody else has the pipe, so it closes with the
//! worker. The keeper then kills the families of the commands that are left.

use std::collections::HashMap;
use std::io::{self, BufRead, PipeWriter, Write};
use std::process::Stdio;

use rustix::process::Pid;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

use super::family::Family;

/// This program is the keeper when it has this name. It lacks "millpond", so that killing the worker
/// by name spares the keeper.
pub const NAME: &str = "job-keeper";

pub struct Keeper {
    lines: PipeWriter,
    signaled: CancellationToken,
}

/// The keeper answers for a command until this is dropped.
pub struct Kept<'a> {
    keeper: &'a Keeper,
    /// To be put in the command's environment.
    pub mark: String,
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

    /// Call it before the command starts, so that it never runs unknown to the keeper.
    pub fn keep(&self) -> Kept<'_> {
        let mark = format!("{:016x}", fastrand::u64(..));
        self.tell(format!("{mark} 0\n"));
        Kept { keeper: self, mark }
    }

    /// Whether the keeper was told to stop. Only a signal to all of a service's processes, as systemd
    /// sends it, would reach the keeper, and so the commands have had it too.
    pub fn was_signaled(&self) -> bool {
        self.signaled.is_cancelled()
    }

    fn tell(&self, line: String) {
        // If somebody has killed the keeper, the jobs can still run.
        let _ = (&self.lines).write_all(line.as_bytes());
    }
}

impl Kept<'_> {
    pub fn note_group(&self, group: Pid) {
        self.keeper.tell(format!("{} {}\n", self.mark, group.as_raw_pid()));
    }
}

impl Drop for Kept<'_> {
    fn drop(&mut self) {
        self.keeper.tell(format!("{}\n", self.mark));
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
    let mut groups = HashMap::new();
    for line in io::stdin().lock().lines().map_while(Result::ok) {
        match line.split_once(' ') {
            Some((mark, group)) => {
                groups.insert(mark.to_owned(), group.parse().ok().and_then(Pid::from_raw))
            }
            None => groups.remove(&line),
        };
    }
    // They get no time to clean up, since their retries may start at once.
    let families = groups.into_iter().map(|(mark, group)| Family::new(mark, group));
    Family::kill(&mut families.collect::<Vec<_>>());
    Ok(())
}
