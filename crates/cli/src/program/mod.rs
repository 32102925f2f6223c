//! Runs the user's program (the *command*) for one job, in a process group of its own so that
//! Ctrl-C does not reach it. `millpond work` and `millpond run` are both *workers* in this sense,
//! and share all of this.

pub mod keeper;
mod mark;
mod printer;
mod process_tree;
mod relay;
mod shutdown;
mod slots;
pub mod template;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use indicatif::ProgressBar;
use millpond::internals::*;
use millpond::{Job, JobError, Lost};
use millpond_core::time::Friendly;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, setrlimit};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub use printer::Held;

use crate::failure::Failure;
use keeper::Keeper;
use mark::Mark;
use printer::{Printer, Stream};
use process_tree::ProcessTree;
use relay::{Relay, Relayed};
use shutdown::Shutdown;
use slots::Slots;
use template::Template;

/// The time from SIGTERM to SIGKILL. It is short, since another worker may have the job by then.
const GRACE: Duration = Duration::from_secs(2);
/// The longest gap between the worker and a command getting a signal that was sent to both.
const SIGNAL_LAG: Duration = Duration::from_millis(500);
/// How long the nack of a failed command is put off, in case the worker is about to get a SIGTERM
/// that caused the failure too. The job is then released instead. It is shorter than
/// [`SIGNAL_LAG`], since it delays each retry.
const FAILURE_LAG: Duration = Duration::from_millis(200);
/// The most files that the worker has open for one command: its pipes, its process and what is held.
const FILES_PER_COMMAND: u64 = 6;

/// The command that is run for each job, and the state that all its runs share.
pub struct Program {
    template: Template,
    options: Options,
    printer: Printer,
    keeper: Keeper,
    slots: Slots,
    pub shutdown: Shutdown,
    /// The failure that would hit every job, such as a missing program. It ends the worker.
    pub fault: OnceLock<Failure>,
}

pub struct Options {
    pub concurrency: usize,
    /// Whether standard output is returned as [`Held`], and not passed on as it comes.
    pub holds_output: bool,
    /// Whether standard error is returned as [`Held`], and not passed on as it comes.
    pub holds_errors: bool,
    /// How long a command may run before it is ended, and has failed.
    pub timeout: Option<Duration>,
}

/// What one run of the command is given.
pub struct Input<'a> {
    /// What the placeholders stand for.
    pub item: &'a [u8],
    pub stdin: &'a [u8],
    /// The variables to set, and with `None` to remove.
    pub variables: Vec<(&'static str, Option<String>)>,
}

/// The streams that [`Options`] had held back. Any other is empty here.
#[derive(Default)]
pub struct Written {
    pub output: Held,
    pub errors: Held,
}

/// A run of the command that has failed.
pub struct Failed {
    /// A short description, such as "exit status 3".
    pub how: String,
    /// The exit status, if the command has exited by itself.
    pub status: Option<i32>,
    /// The start and the end of the command's standard error.
    pub error: String,
    pub written: Written,
    at: Instant,
}

/// How one run of the command has ended.
pub enum Ending {
    Succeeded(Written),
    Failed(Failed),
    /// The item cannot be put into the command, for this reason. No retry would help.
    Unfit(String),
    /// The job's lease was lost, so the command was ended.
    Lost(Lost),
    /// The worker is shutting down, for a signal or a [`Program::fault`], and the job is not done.
    Stopped,
}

/// How a command that the worker had no reason to end has come to its end.
enum Exit {
    Exited(io::Result<ExitStatus>),
    TimedOut(Duration),
}

impl Program {
    pub fn start(template: Template, options: Options, bar: &ProgressBar) -> Result<Self, Failure> {
        allow_open_files(FILES_PER_COMMAND * (options.concurrency as u64 + 16));
        let keeper = Keeper::start().map_err(|error| {
            Failure::Failed(format!("cannot start the process that watches the commands: {error}"))
        })?;
        Ok(Self {
            template,
            printer: Printer::new(bar, options.concurrency > 1),
            options,
            keeper,
            slots: Slots::default(),
            shutdown: Shutdown::default(),
            fault: OnceLock::new(),
        })
    }

    /// Begins the shutdown when signals come. It returns only if it cannot listen for them.
    pub async fn watch_signals(&self) -> io::Result<()> {
        self.shutdown.watch_signals(&self.printer).await
    }

    /// Prints a line about the work, unless the worker is stopped first.
    pub async fn note(&self, text: &str) {
        self.shutdown.stopping.run_until_cancelled(self.printer.note(text)).await;
    }

    /// Prints what a command has written, and a note, in one piece. Returns false if the worker is
    /// stopped first, or has to stop because it cannot write.
    pub async fn print(&self, written: Written, note: Option<String>) -> bool {
        let writing = self.printer.write_together(written.output, written.errors, note);
        match self.shutdown.stopping.run_until_cancelled(writing).await {
            Some(Ok(())) => return true,
            Some(Err(error)) => self.give_up(write_failure(error)),
            None => {}
        }
        false
    }

    /// Stops the worker for a failure that would hit every job.
    pub fn give_up(&self, fault: Failure) {
        self.fault.get_or_init(|| fault);
        self.shutdown.draining.cancel();
    }

    pub async fn run(&self, job: &Job, input: Input<'_>) -> Ending {
        let shutdown = &self.shutdown;
        let slot = self.slots.take();
        let words = match self.template.fill(input.item, &job.id, slot.number) {
            Ok(words) => words,
            Err(reason) => return Ending::Unfit(reason),
        };
        let registration = self.keeper.register();
        let mut child = match self.spawn(&words, &input, registration.mark) {
            Ok(child) => child,
            Err(error) => return self.cannot_start(&words[0], &error),
        };
        let group = child.id().and_then(|id| Pid::from_raw(id as i32));
        if let Some(group) = group {
            registration.report_group(group);
        }
        let Options { holds_output, holds_errors, .. } = self.options;
        let printer = || self.printer.clone();
        let out = child.stdout.take();
        let out = out.map(|from| Relay::start(from, Stream::Output, printer(), holds_output));
        let err = child.stderr.take();
        let err = err.map(|from| Relay::start(from, Stream::Errors, printer(), holds_errors));
        let stdin = child.stdin.take();
        let write_body = async {
            if let Some(mut stdin) = stdin {
                // The write may fail, since a command need not read its body.
                let _ = stdin.write_all(input.stdin).await;
            }
            std::future::pending().await
        };
        let tree = ProcessTree::new(registration.mark, group);
        let outcome = tokio::select! {
            biased;
            never = job.watch_stop_by(|time| registration.report_deadline(time.into_std())) => match never {},
            outcome = self.wait_or_end(child, tree, job) => outcome,
            never = write_body => never,
        };
        let exit = match outcome {
            Ok(exit) => exit,
            Err(ending) => return ending,
        };
        drop(registration);
        // Passing on the output can take long, so the checks below use the time of the exit.
        let at = Instant::now();
        // The keeper, our watchdog process, sends SIGKILL at the job's `stop_by` deadline if this
        // worker has not ended the command by then. That counts as a lost lease, not as a failure
        // of the command.
        let was_killed = matches!(&exit, Exit::Exited(Ok(status)) if status.signal() == Some(Signal::KILL.as_raw()));
        if was_killed && job.stop_by().is_some_and(|time| time <= at) {
            return Ending::Lost(Lost::LeaseOver);
        }
        // The job is not done until its output is written, however slow our reader is.
        let relaying = async { tokio::try_join!(finish(out), finish(err)) };
        let (out, err) = tokio::select! {
            biased;
            relayed = relaying => match relayed {
                Ok(relayed) => relayed,
                Err(error) => {
                    self.give_up(write_failure(error));
                    return Ending::Stopped;
                }
            },
            () = shutdown.stopping.cancelled() => return Ending::Stopped,
        };
        let written = Written { output: out.held, errors: err.held };
        let (how, status) = match exit {
            Exit::Exited(Ok(status)) if status.success() => return Ending::Succeeded(written),
            Exit::Exited(Ok(status)) if self.was_stopped_too(status, at).await => {
                return Ending::Stopped;
            }
            Exit::Exited(Ok(_)) if !holds_output && is_output_closed() => {
                self.give_up(Failure::PipeClosed);
                return Ending::Stopped;
            }
            Exit::Exited(Ok(status)) => (status.to_string().replacen(':', "", 1), status.code()),
            Exit::Exited(Err(cause)) => (cause.to_string(), None),
            Exit::TimedOut(after) => (format!("timed out after {}", Friendly(after)), None),
        };
        Ending::Failed(Failed { how, status, error: err.ends, written, at })
    }

    /// Fails the job if the next may fare better, and otherwise stops the worker.
    fn cannot_start(&self, program: &OsString, error: &io::Error) -> Ending {
        let mut how = format!("cannot run {program:?}: {error}");
        if error.raw_os_error() == Some(Errno::MFILE.raw_os_error()) {
            how += "; run fewer at once, or raise `ulimit -n`";
        }
        let passing =
            [ErrorKind::ArgumentListTooLong, ErrorKind::OutOfMemory, ErrorKind::WouldBlock];
        if passing.contains(&error.kind()) || self.template.has_varying_program() {
            let (error, written) = Default::default();
            return Ending::Failed(Failed {
                how,
                status: None,
                error,
                written,
                at: Instant::now(),
            });
        }
        self.give_up(Failure::Failed(how));
        Ending::Stopped
    }

    /// Returns whether a command failed because it got the signal that is stopping the worker.
    async fn was_stopped_too(&self, status: ExitStatus, at: Instant) -> bool {
        // A shell, or a program that handles the signal, exits with 128 plus the signal's number.
        let signal = status.signal().or(status.code().map(|code| code - 128));
        let stops = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT];
        if stops.iter().any(|stop| signal == Some(stop.as_raw())) {
            return timeout(SIGNAL_LAG, self.shutdown.draining.cancelled()).await.is_ok();
        }
        self.is_terminated(at)
    }

    /// Waits briefly, and returns whether the worker got SIGTERM around the time of a failure. A
    /// command that traps SIGTERM can exit, with any status, before the worker has seen its own.
    pub async fn is_terminated_soon(&self, failed: &Failed) -> bool {
        let _ = timeout(FAILURE_LAG, self.shutdown.draining.cancelled()).await;
        self.is_terminated(failed.at)
    }

    /// Returns whether a SIGTERM to the worker may also have caused a failure at `failed_at`.
    fn is_terminated(&self, failed_at: Instant) -> bool {
        self.shutdown.terminated_at.get().is_some_and(|terminated_at| {
            failed_at.into_std() < *terminated_at + SIGNAL_LAG || self.keeper.was_signaled()
        })
    }

    fn spawn(&self, words: &[OsString], input: &Input, mark: Mark) -> io::Result<Child> {
        let reads_output = self.options.holds_output || self.printer.is_shared(Stream::Output);
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .process_group(0)
            .stdin(if input.stdin.is_empty() { Stdio::null() } else { Stdio::piped() })
            .stdout(if reads_output { Stdio::piped() } else { Stdio::inherit() })
            .stderr(Stdio::piped());
        for (name, value) in &input.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        mark::give(mark, || command.spawn())
    }

    /// Waits for the command to exit or time out. If its lease is lost or the worker stops first,
    /// this ends the command and returns why.
    async fn wait_or_end(
        &self,
        mut child: Child,
        tree: ProcessTree,
        job: &Job,
    ) -> Result<Exit, Ending> {
        let limit = self.options.timeout.unwrap_or_default();
        let (outcome, by) = tokio::select! {
            biased;
            status = child.wait() => return Ok(Exit::Exited(status)),
            lost = job.lost() => (Err(Ending::Lost(lost)), job.stop_by()),
            () = self.shutdown.stopping.cancelled() => (Err(Ending::Stopped), None),
            () = sleep(limit), if self.options.timeout.is_some() => (Ok(Exit::TimedOut(limit)), None),
        };
        // A worker that was suspended can wake to a lost lease before it sees that the command has
        // exited. So check for an exit once more, and return its status if there is one.
        if let Ok(Some(status)) = child.try_wait() {
            return Ok(Exit::Exited(Ok(status)));
        }
        end(child, tree, by).await;
        outcome
    }
}

/// Returns the settlement of a job that the worker has stopped. It uses up no attempt.
pub fn give_back() -> JobError {
    JobError::release(Duration::ZERO)
}

/// Raises the limit on open files to `needed`, if it may. It goes no higher, since commands inherit
/// the limit, and some programs are slow or wrong with a high one.
fn allow_open_files(needed: u64) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = current.map(|files| files.max(needed.min(maximum.unwrap_or(needed))));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

async fn finish(relay: Option<Relay>) -> io::Result<Relayed> {
    match relay {
        Some(relay) => relay.finish().await,
        None => Ok(Relayed::default()),
    }
}

fn write_failure(error: io::Error) -> Failure {
    match error.kind() {
        ErrorKind::BrokenPipe => Failure::PipeClosed,
        _ => Failure::Failed(format!("cannot write the output: {error}")),
    }
}

pub fn is_output_closed() -> bool {
    let output = io::stdout();
    let mut watched = [PollFd::new(&output, PollFlags::OUT)];
    poll(&mut watched, Some(&Timespec::default())).is_ok()
        && watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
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
