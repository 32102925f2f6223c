//! A process that ends the worker's commands when the worker dies, however it dies.
//!
//! The worker writes it the number of each process group that starts, and that number negated when
//! the command has ended. Nobody else has the pipe, so it closes with the worker. The keeper then
//! kills the groups that are left.

use std::collections::HashSet;
use std::io::{self, BufRead, PipeWriter, Write};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process_group};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

/// This program is the keeper when it has this name. It lacks "millpond", so that killing the worker
/// by name spares the keeper.
pub const NAME: &str = "job-keeper";

pub struct Keeper {
    groups: PipeWriter,
    signaled: CancellationToken,
}

/// The keeper answers for a process group until this is dropped.
pub struct Kept<'a> {
    keeper: &'a Keeper,
    group: Pid,
}

impl Keeper {
    pub fn start() -> io::Result<Self> {
        // That path works even after an upgrade has replaced the program's file.
        let linked = std::path::PathBuf::from("/proc/self/exe");
        let program = if linked.exists() { linked } else { std::env::current_exe()? };
        let (input, groups) = io::pipe()?;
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
        Ok(Self { groups, signaled })
    }

    pub fn keep(&self, group: Pid) -> Kept<'_> {
        self.tell(group.as_raw_pid());
        Kept { keeper: self, group }
    }

    /// Whether the keeper was told to stop. Only a signal to all of a service's processes, as systemd
    /// sends it, would reach the keeper, and so the commands have had it too.
    pub fn was_signaled(&self) -> bool {
        self.signaled.is_cancelled()
    }

    fn tell(&self, number: i32) {
        // If somebody has killed the keeper, the jobs can still run.
        let _ = (&self.groups).write_all(format!("{number}\n").as_bytes());
    }
}

impl Drop for Kept<'_> {
    fn drop(&mut self) {
        self.keeper.tell(-self.group.as_raw_pid());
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
    let mut groups = HashSet::new();
    let lines = io::stdin().lock().lines().map_while(Result::ok);
    for number in lines.filter_map(|line| line.parse::<i32>().ok()) {
        if number > 0 {
            groups.insert(number);
        } else {
            groups.remove(&number.wrapping_neg());
        }
    }
    // They get no time to clean up, since their retries may start at once.
    for group in groups.into_iter().filter_map(Pid::from_raw) {
        let _ = kill_process_group(group, Signal::KILL);
    }
    Ok(())
}
