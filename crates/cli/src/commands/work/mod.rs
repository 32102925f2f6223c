//! The `work` command, which runs a program for each job of a queue.

pub mod keeper;
mod mark;
mod process;
mod process_tree;
mod relay;
mod shutdown;

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use indicatif::ProgressBar;
use millpond::internals::*;
use millpond::{
    Broker, Claims, Counts, ErrorCode, Filter, Job, JobError, Lost, Nack, Queue, State, Worker,
};
use millpond_core::check::MAX_BATCH;
use millpond_core::time::{Friendly, parse_duration};
use serde_json::json;

use super::{Done, Session};
use crate::failure::Failure;
use crate::{output, progress};
use keeper::Keeper;
use process::{Ending, Failed, Program};
use relay::Printer;
use shutdown::Shutdown;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// The prefix of a worker's name when it opens a data directory directly, with no server. Only one
/// process at a time can do that, so a lease with this prefix that is found on opening the
/// directory belongs to a dead worker.
const DIRECTORY_OWNER: &str = "millpond work in the directory";

/// Run a command for each job
#[derive(Args)]
#[command(after_help = "\
The body arrives on standard input, and the rest in MILLPOND_ID, MILLPOND_ATTEMPT and the like.
Exit status 0 finishes the job. Any other fails it, with standard error as its error.
Ctrl-C lets the running jobs finish, and a second one stops them.

Examples:
  millpond work emails -- ./send-email.py
  millpond work images --concurrency 4 --until-empty -- sh -c 'convert \"$(cat)\" \"$MILLPOND_ID.png\"'")]
pub struct Work {
    queue: String,
    /// How many commands to run at once
    #[arg(long, short = 'j', value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    concurrency: u16,
    /// Exit once no job is left, retries included, and fail if any died
    #[arg(long)]
    until_empty: bool,
    /// How soon the jobs come back if this worker is killed [default: the queue's lease]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    lease: Option<Duration>,
    /// The program and its arguments. No shell reads them
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// The state that all running jobs share.
struct Runner {
    program: Program,
    bar: ProgressBar,
    /// How many jobs are done. [`Worker`] counts them, since a job is done only once its ack has
    /// taken effect.
    done: Arc<AtomicU64>,
    failed: AtomicU64,
    died: AtomicU64,
    shutdown: Shutdown,
    /// The failure that would hit every job, such as a missing program. It ends the worker.
    fault: std::sync::OnceLock<Failure>,
}

impl Work {
    pub async fn run(self, session: &Session) -> Done {
        let broker = &session.broker;
        let queue = &self.queue;
        let began = Instant::now();
        // Fail now if the server is unreachable. Later the worker waits for it to return, but at
        // the start the likelier cause is a wrong URL.
        let before = find_queue(broker, queue).await?;
        if session.owns_directory && before.as_ref().is_some_and(|found| found.counts.leased > 0) {
            end_leases_of_dead_run(broker, queue).await?;
        }
        let bar = if self.until_empty { progress::jobs() } else { progress::none() };
        let printer = Printer::new(&bar, self.concurrency > 1);
        let keeper = Keeper::start().map_err(|error| {
            Failure::Failed(format!("cannot start the process that watches the commands: {error}"))
        })?;
        let runner = Arc::new(Runner {
            program: Program { command: self.command, queue: queue.clone(), printer, keeper },
            bar,
            done: Arc::default(),
            failed: 0.into(),
            died: 0.into(),
            shutdown: Shutdown::default(),
            fault: Default::default(),
        });
        match before {
            None => runner.note(&format!("there is no queue {queue:?} yet; creating it")).await,
            Some(found) if found.paused => {
                runner
                    .note(&format!("{queue:?} is paused; `millpond queue resume` ends that"))
                    .await
            }
            Some(_) => {}
        }

        let worker = Worker::new(broker, queue).concurrency(self.concurrency.into());
        let worker = worker.name(name(session)).count_done(runner.done.clone());
        let worker = self.lease.into_iter().fold(worker, Worker::lease);
        let worker = if self.until_empty { worker.until_empty() } else { worker };
        let worker = worker.stop_on(runner.shutdown.draining.clone().cancelled_owned());
        let shared = runner.clone();
        tokio::select! {
            biased;
            watched = runner.shutdown.watch_signals(&runner.program.printer) => watched?,
            () = runner.show_progress(broker, queue), if !runner.bar.is_hidden() => {}
            worked = worker.run(move |job| shared.clone().handle(job)) => worked?,
        }
        runner.bar.finish_and_clear();
        if let Some(fault) = runner.fault.get() {
            return Err(fault.clone());
        } else if !self.until_empty {
            return if runner.shutdown.stopping.is_cancelled() {
                Err(Failure::Failed("stopped, and gave the running jobs back".into()))
            } else {
                Ok(())
            };
        }
        let after = find_queue(broker, queue).await?.map(|queue| queue.counts).unwrap_or_default();
        runner.print_summary(session, after, began.elapsed())
    }
}

/// Returns the worker's name, which is shown on the jobs that it has leased.
fn name(session: &Session) -> String {
    let program = if session.owns_directory { DIRECTORY_OWNER } else { "millpond work" };
    let host = whoami::hostname().map(|host| format!(" on {host}")).unwrap_or_default();
    format!("{program}, process {}{host}", std::process::id())
}

/// Nacks the jobs that a killed `work` on this directory left leased. Other leases stay, since they
/// came through a server or from `receive`, and may still be settled.
async fn end_leases_of_dead_run(broker: &Broker, queue: &str) -> millpond::Result<()> {
    let mut filter = Filter::new().state(State::Leased);
    let mut ids = Vec::new();
    loop {
        let page = broker.messages(queue, filter.clone()).await?;
        let is_ours = |name: &str| name.starts_with(DIRECTORY_OWNER);
        let ours = page.items.into_iter().filter(|job| job.worker.as_deref().is_some_and(is_ours));
        ids.extend(ours.map(|job| job.id));
        let Some(next) = page.next else { break };
        filter = filter.after(next);
    }
    // The attempt counts, since the job may be what killed its worker.
    let nack = Nack::new().unanswered().error("the worker was killed").delay(Duration::ZERO);
    for batch in ids.chunks(MAX_BATCH) {
        broker.nack(queue, Claims::Ids(batch.to_vec()), nack.clone()).await?;
    }
    Ok(())
}

async fn find_queue(broker: &Broker, queue: &str) -> millpond::Result<Option<Queue>> {
    match broker.queue(queue).await {
        Err(error) if error.code() == ErrorCode::NotFound => Ok(None),
        found => found.map(Some),
    }
}

fn unfinished(counts: Counts) -> u64 {
    counts.ready + counts.leased + counts.scheduled
}

impl Runner {
    async fn handle(self: Arc<Self>, job: Job) -> Result<(), JobError> {
        let failed = match self.program.run(&job, &self.shutdown).await {
            Ending::Succeeded => return Ok(()),
            Ending::Stopped => return Err(JobError::release(Duration::ZERO)),
            Ending::CannotRun(fault) => return self.give_up(Failure::Failed(fault)),
            Ending::PipeClosed => return self.give_up(Failure::PipeClosed),
            Ending::Lost(lost) => {
                // `died` is not counted up, since the job's fate is unknown here: another worker
                // may be running it.
                self.failed.fetch_add((lost == Lost::LeaseOver).into(), Relaxed);
                self.note(&format!("job {}: {lost}, so its command was ended", job.id)).await;
                return Err(lost.into());
            }
            Ending::Failed(failed) => failed,
        };
        Err(JobError::later(self.fail(job, failed)))
    }

    /// Counts a failed command, prints a line about it, and returns the job's error. If the worker
    /// gets SIGTERM at about the same time, that may have caused the failure, so the job is
    /// released instead and loses no attempt.
    async fn fail(self: Arc<Self>, job: Job, failed: Failed) -> JobError {
        if self.program.is_terminated_soon(&failed, &self.shutdown).await {
            return JobError::release(Duration::ZERO);
        }
        let Failed { how, error, .. } = failed;
        let is_last = job.is_last_attempt();
        self.failed.fetch_add(1, Relaxed);
        self.died.fetch_add(is_last.into(), Relaxed);
        let next = if is_last { "it is dead" } else { "it will be retried" };
        self.note(&format!("job {} failed on attempt {} ({how}); {next}", job.id, job.attempt))
            .await;
        JobError::from(if error.is_empty() { how } else { error })
    }

    /// Stops the worker for a failure that would hit every job, and releases this job so that it
    /// loses no attempt.
    fn give_up(&self, fault: Failure) -> Result<(), JobError> {
        self.fault.get_or_init(|| fault);
        self.shutdown.draining.cancel();
        Err(JobError::release(Duration::ZERO))
    }

    async fn note(&self, text: &str) {
        self.shutdown.stopping.run_until_cancelled(self.program.printer.note(text)).await;
    }

    /// Updates the progress bar each second, and never returns.
    async fn show_progress(&self, broker: &Broker, queue: &str) {
        loop {
            if let Ok(Some(Queue { counts, .. })) = find_queue(broker, queue).await {
                let parts = [
                    (counts.leased, "leased"),
                    (counts.scheduled, "scheduled"),
                    (counts.dead, "dead"),
                ];
                let parts = parts.into_iter().filter(|(count, _)| *count > 0);
                let done = self.done.load(Relaxed);
                self.bar.set_length(done + unfinished(counts));
                self.bar.set_position(done);
                self.bar.set_message(
                    parts.map(|(count, state)| format!(", {count} {state}")).collect::<String>(),
                );
            }
            tokio::time::sleep(PROGRESS_INTERVAL).await;
        }
    }

    /// Prints the summary of `--until-empty`. It fails if jobs are dead, or if a signal stopped the
    /// worker with jobs left.
    fn print_summary(&self, session: &Session, after: Counts, took: Duration) -> Done {
        let done = self.done.load(Relaxed);
        let failed = self.failed.load(Relaxed);
        let left = unfinished(after);
        // Use the queue's count of dead jobs, since this run may be resuming an earlier one in
        // which some died. If the queue keeps no dead jobs, this run's own count is the higher.
        let died = self.died.load(Relaxed).max(after.dead);
        if session.json {
            output::json(
                &json!({"done": done, "failed_attempts": failed, "dead": died, "left": left}),
            )?;
        } else {
            let took = Friendly(Duration::from_millis(took.as_millis() as u64 / 100 * 100));
            let done = output::count(done, "job");
            let failed = output::count(failed, "attempt");
            output::note(&format!("{done} done in {took}; {failed} failed, {died} died"));
        }
        let advice = "`millpond queue peek QUEUE --state dead` says which and why, and \
                      `millpond queue redrive QUEUE --all` retries them. If the queue has a \
                      `dead_letter_queue`, they are there instead";
        if died > 0 {
            return Err(Failure::Failed(format!("{} died; {advice}", output::count(died, "job"))));
        }
        if left > 0 && self.shutdown.draining.is_cancelled() {
            return Err(Failure::Failed(format!(
                "stopped with {} left; run this again to go on",
                output::count(left, "job")
            )));
        }
        Ok(())
    }
}
