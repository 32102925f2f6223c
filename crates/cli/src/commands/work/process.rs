//! Runs the command for one job, in a process group of its own. So Ctrl-C does not reach it, and
//! ending it ends all that it has started.

use std::ffi::OsString;
use std::io::{self, ErrorKind, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use indicatif::ProgressBar;
use millpond::{Job, Lost};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::relay::Relay;

/// From SIGTERM to SIGKILL. It is short, since another worker may have the job by now.
const GRACE: Duration = Duration::from_secs(2);
/// By then this process has heard of a signal that its group got.
const SIGNAL_LAG: Duration = Duration::from_millis(200);
/// Linux takes 128 KiB in a variable.
const LONGEST_VARIABLE: usize = 100_000;

pub struct Program {
    pub command: Vec<OsString>,
    pub queue: String,
}

pub enum Ending {
    Succeeded,
    /// `error` is the end of its standard error.
    Failed {
        how: String,
        error: String,
    },
    Lost(Lost),
    Stopped,
    /// It failed, and nobody reads its output.
    PipeClosed,
    CannotRun(String),
}

impl Program {
    pub async fn run(
        &self,
        job: &Job,
        bar: &ProgressBar,
        [draining, stopping]: [&CancellationToken; 2],
    ) -> Ending {
        let mut child = match self.spawn(job, !bar.is_hidden() && io::stdout().is_terminal()) {
            Ok(child) => child,
            Err(error) => {
                let how = format!("cannot run {:?}: {error}", self.command[0]);
                return match error.kind() {
                    ErrorKind::ArgumentListTooLong
                    | ErrorKind::OutOfMemory
                    | ErrorKind::WouldBlock => Ending::Failed { how, error: String::new() },
                    _ => Ending::CannotRun(how),
                };
            }
        };
        let group = child.id().and_then(|id| Pid::from_raw(id as i32));
        let out = child.stdout.take().map(|from| Relay::start(from, io::stdout(), bar.clone()));
        let err = child.stderr.take().map(|from| Relay::start(from, io::stderr(), bar.clone()));
        let input = child.stdin.take();
        let feed = async {
            if let Some(mut input) = input {
                // It need not read its body.
                let _ = input.write_all(&job.body).await;
            }
            std::future::pending().await
        };
        let status = tokio::select! {
            biased;
            status = child.wait() => status,
            lost = job.lost() => return end(child, group, Ending::Lost(lost)).await,
            () = stopping.cancelled() => return end(child, group, Ending::Stopped).await,
            never = feed => never,
        };
        let mut error = String::new();
        for relay in out.into_iter().chain(err) {
            error = relay.finish(stopping).await;
        }
        // A Ctrl-C reaches a command that is being started, and is not yet in a group of its own.
        let was_interrupted =
            status.as_ref().is_ok_and(|status| status.signal() == Some(Signal::INT.as_raw()));
        if was_interrupted && timeout(SIGNAL_LAG, draining.cancelled()).await.is_ok() {
            return Ending::Stopped;
        }
        match status {
            Ok(status) if status.success() => Ending::Succeeded,
            Ok(_) if is_output_closed() => Ending::PipeClosed,
            Ok(status) => Ending::Failed { how: status.to_string().replacen(':', "", 1), error },
            Err(cause) => Ending::Failed { how: cause.to_string(), error },
        }
    }

    fn spawn(&self, job: &Job, relays_output: bool) -> io::Result<Child> {
        let mut command = Command::new(&self.command[0]);
        command
            .args(&self.command[1..])
            .process_group(0)
            .stdin(Stdio::piped())
            .stderr(Stdio::piped());
        command.stdout(if relays_output { Stdio::piped() } else { Stdio::inherit() });
        let variables = [
            ("QUEUE", Some(self.queue.clone())),
            ("ID", Some(job.id.clone())),
            ("ATTEMPT", Some(job.attempt.to_string())),
            ("MAX_ATTEMPTS", Some(job.max_attempts.finite().map_or(-1, i64::from).to_string())),
            ("PRIORITY", Some(job.priority.to_string())),
            ("CREATED_AT", Some(job.created_at.to_string())),
            ("HEADERS", Some(serde_json::json!(job.headers).to_string())),
            ("KEY", job.key.clone()),
            ("CONTENT_TYPE", job.content_type.clone()),
            ("LAST_ERROR", job.last_error.as_ref().map(|error| error.replace('\0', "\u{fffd}"))),
        ];
        for (name, value) in variables {
            // One that is unset must not be inherited from a worker that runs this one.
            match value.filter(|value| value.len() <= LONGEST_VARIABLE) {
                Some(value) => command.env(format!("MILLPOND_{name}"), value),
                None => command.env_remove(format!("MILLPOND_{name}")),
            };
        }
        // OpenTelemetry's names, so that a traced program carries on the sender's trace.
        for name in ["traceparent", "tracestate"] {
            match job.headers.get(name).filter(|value| !value.contains('\0')) {
                Some(value) => command.env(name.to_uppercase(), value),
                None => command.env_remove(name.to_uppercase()),
            };
        }
        command.spawn()
    }
}

fn is_output_closed() -> bool {
    let output = io::stdout();
    let mut watched = [PollFd::new(&output, PollFlags::OUT)];
    poll(&mut watched, Some(&Timespec::default())).is_ok()
        && watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

async fn end(mut child: Child, group: Option<Pid>, ending: Ending) -> Ending {
    // It fails only if they have all ended.
    let signal = |signal| group.map(|group| kill_process_group(group, signal));
    signal(Signal::TERM);
    let _ = timeout(GRACE, child.wait()).await;
    signal(Signal::KILL);
    let _ = child.wait().await;
    ending
}
