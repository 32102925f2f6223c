//! Runs the user's program (the *command*) for one job, in a process group of its own so that
//! Ctrl-C does not reach it.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use millpond::internals::*;
use millpond::{Job, Lost};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

use super::keeper::Keeper;
use super::mark::{self, Mark};
use super::process_tree::ProcessTree;
use super::relay::{Printer, Relay, Stream};
use super::shutdown::Shutdown;

/// The time from SIGTERM to SIGKILL. It is short, since another worker may have the job by then.
const GRACE: Duration = Duration::from_secs(2);
/// The longest gap between the worker and a command getting a signal that was sent to both.
const SIGNAL_LAG: Duration = Duration::from_millis(500);
/// How long the nack of a failed command is put off, in case the worker is about to get a SIGTERM
/// that caused the failure too. The job is then released instead. It is shorter than
/// [`SIGNAL_LAG`], since it delays each retry.
const FAILURE_LAG: Duration = Duration::from_millis(200);
/// The longest value that is passed in an environment variable. Linux allows 128 KiB.
const LONGEST_VARIABLE: usize = 100_000;

/// The command that is run for each job.
pub struct Program {
    pub command: Vec<OsString>,
    pub queue: String,
    pub printer: Printer,
    pub keeper: Keeper,
}

/// A run of the command that has failed.
pub struct Failed {
    /// A short description, such as "exit status 3".
    pub how: String,
    /// The start and the end of the command's standard error.
    pub error: String,
    at: Instant,
}

/// How one run of the command has ended.
pub enum Ending {
    Succeeded,
    Failed(Failed),
    /// The job's lease was lost, so the command was ended.
    Lost(Lost),
    /// The command was ended by the worker's shutdown.
    Stopped,
    /// The reader of the worker's standard output has closed it.
    PipeClosed,
    /// The program cannot be started, or its output cannot be written. Every job would fail so.
    CannotRun(String),
}

impl Program {
    pub async fn run(&self, job: &Job, shutdown: &Shutdown) -> Ending {
        let registration = self.keeper.register();
        let mut child = match self.spawn(job, registration.mark) {
            Ok(child) => child,
            Err(error) => {
                let how = format!("cannot run {:?}: {error}", self.command[0]);
                return match error.kind() {
                    ErrorKind::ArgumentListTooLong
                    | ErrorKind::OutOfMemory
                    | ErrorKind::WouldBlock => {
                        Ending::Failed(Failed { how, error: String::new(), at: Instant::now() })
                    }
                    _ => Ending::CannotRun(how),
                };
            }
        };
        let group = child.id().and_then(|id| Pid::from_raw(id as i32));
        if let Some(group) = group {
            registration.report_group(group);
        }
        let printer = || self.printer.clone();
        let out = child.stdout.take().map(|from| Relay::start(from, Stream::Output, printer()));
        let err = child.stderr.take().map(|from| Relay::start(from, Stream::Errors, printer()));
        let input = child.stdin.take();
        let write_body = async {
            if let Some(mut input) = input {
                // The write may fail, since a command need not read its body.
                let _ = input.write_all(&job.body).await;
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            biased;
            never = job.watch_stop_by(|time| registration.report_deadline(time.into_std())) => match never {},
            outcome = wait_or_end(child, ProcessTree::new(registration.mark, group), job, shutdown) => outcome,
            never = write_body => never,
        };
        let status = match outcome {
            Ok(status) => status,
            Err(ending) => return ending,
        };
        drop(registration);
        // Passing on the output can take long, so the checks below use the time of the exit.
        let at = Instant::now();
        // The keeper, our watchdog process, sends SIGKILL at the job's `stop_by` deadline if this
        // worker has not ended the command by then. That counts as a lost lease, not as a failure
        // of the command.
        let was_killed =
            status.as_ref().is_ok_and(|status| status.signal() == Some(Signal::KILL.as_raw()));
        if was_killed && job.stop_by().is_some_and(|time| time <= at) {
            return Ending::Lost(Lost::LeaseOver);
        }
        let mut error = String::new();
        for relay in out.into_iter().chain(err) {
            // The job is not done until its output is written, however slow our reader is.
            error = tokio::select! {
                biased;
                report = relay.finish() => match report {
                    Ok(text) => text,
                    Err(cause) if cause.kind() == ErrorKind::BrokenPipe => return Ending::PipeClosed,
                    Err(cause) => return Ending::CannotRun(format!("cannot write the output: {cause}")),
                },
                () = shutdown.stopping.cancelled() => return Ending::Stopped,
            };
        }
        match status {
            Ok(status) if status.success() => Ending::Succeeded,
            Ok(status) if self.was_stopped_too(status, at, shutdown).await => Ending::Stopped,
            Ok(_) if is_output_closed() => Ending::PipeClosed,
            Ok(status) => {
                Ending::Failed(Failed { how: status.to_string().replacen(':', "", 1), error, at })
            }
            Err(cause) => Ending::Failed(Failed { how: cause.to_string(), error, at }),
        }
    }

    /// Returns whether a command failed because it got the signal that is stopping the worker.
    async fn was_stopped_too(&self, status: ExitStatus, at: Instant, shutdown: &Shutdown) -> bool {
        // A shell, or a program that handles the signal, exits with 128 plus the signal's number.
        let signal = status.signal().or(status.code().map(|code| code - 128));
        let stops = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT];
        if stops.iter().any(|stop| signal == Some(stop.as_raw())) {
            return timeout(SIGNAL_LAG, shutdown.draining.cancelled()).await.is_ok();
        }
        self.is_terminated(at, shutdown)
    }

    /// Waits briefly, and returns whether the worker got SIGTERM around the time of a failure. A
    /// command that traps SIGTERM can exit, with any status, before the worker has seen its own.
    pub async fn is_terminated_soon(&self, failed: &Failed, shutdown: &Shutdown) -> bool {
        let _ = timeout(FAILURE_LAG, shutdown.draining.cancelled()).await;
        self.is_terminated(failed.at, shutdown)
    }

    /// Returns whether a SIGTERM to the worker may also have caused a failure at `failed_at`.
    fn is_terminated(&self, failed_at: Instant, shutdown: &Shutdown) -> bool {
        shutdown.terminated_at.get().is_some_and(|terminated_at| {
            failed_at.into_std() < *terminated_at + SIGNAL_LAG || self.keeper.was_signaled()
        })
    }

    fn spawn(&self, job: &Job, mark: Mark) -> io::Result<Child> {
        let mut command = Command::new(&self.command[0]);
        command
            .args(&self.command[1..])
            .process_group(0)
            .stdin(Stdio::piped())
            .stderr(Stdio::piped());
        let relays_output = self.printer.is_shared(Stream::Output);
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
            ("BUNDLE", job.bundle().map(Into::into)),
            ("CONTENT_TYPE", job.content_type.clone()),
            ("LAST_ERROR", job.last_error.as_ref().map(|error| error.replace('\0', "\u{fffd}"))),
        ];
        for (name, value) in variables {
            // A variable with no value is removed, so that it is not inherited from an outer worker
            // whose job runs this one.
            match value.filter(|value| value.len() <= LONGEST_VARIABLE) {
                Some(value) => command.env(format!("MILLPOND_{name}"), value),
                None => command.env_remove(format!("MILLPOND_{name}")),
            };
        }
        // These are OpenTelemetry's names, so that a traced program carries on the sender's trace.
        for name in ["traceparent", "tracestate"] {
            match job.headers.get(name).filter(|value| !value.contains('\0')) {
                Some(value) => command.env(name.to_uppercase(), value),
                None => command.env_remove(name.to_uppercase()),
            };
        }
        mark::give(mark, || command.spawn())
    }
}

fn is_output_closed() -> bool {
    let output = io::stdout();
    let mut watched = [PollFd::new(&output, PollFlags::OUT)];
    poll(&mut watched, Some(&Timespec::default())).is_ok()
        && watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

/// Waits for the command, and returns its exit status. If its lease is lost or the worker stops
/// first, this ends the command and returns why.
async fn wait_or_end(
    mut child: Child,
    tree: ProcessTree,
    job: &Job,
    shutdown: &Shutdown,
) -> Result<io::Result<ExitStatus>, Ending> {
    let (ending, by) = tokio::select! {
        biased;
        status = child.wait() => return Ok(status),
        lost = job.lost() => (Ending::Lost(lost), job.stop_by()),
        () = shutdown.stopping.cancelled() => (Ending::Stopped, None),
    };
    // A worker that was suspended can wake to a lost lease before it sees that the command has
    // exited. So check for an exit once more, and return its status if there is one.
    if let Ok(Some(status)) = child.try_wait() {
        return Ok(Ok(status));
    }
    end(child, tree, by).await;
    Err(ending)
}

/// Ends a command and its process tree: SIGTERM first, and SIGKILL once the command has exited,
/// after [`GRACE`] or at `by`, whichever is first. If `by` has passed, they get only SIGKILL.
async fn end(mut child: Child, mut tree: ProcessTree, by: Option<Instant>) {
    let now = Instant::now();
    let by = by.map_or(now + GRACE, |by| by.min(now + GRACE));
    if by > now {
        let terminating = spawn_blocking(move || {
            tree.terminate();
            tree
        });
        tree = terminating.await.expect("sending signals does not panic");
        let _ = timeout_at(by, child.wait()).await;
    }
    let _ = spawn_blocking(|| ProcessTree::kill(&mut [tree])).await;
    let _ = child.wait().await;
}
