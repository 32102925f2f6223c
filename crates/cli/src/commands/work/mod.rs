//! The `work` command, which runs a program for each job of a queue.

mod job;

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use indicatif::ProgressBar;
use millpond::internals::*;
use millpond::{
    Broker, Claims, Counts, ErrorCode, Filter, Job, JobError, Json, Lost, Nack, Queue, State,
    Worker,
};
use millpond_core::check::MAX_BATCH;
use millpond_core::time::{Friendly, parse_duration};
use serde_json::json;

use super::{Done, Session};
use crate::failure::Failure;
use crate::program::template::{self, Template};
use crate::program::{self, Ending, Failed, Program, give_back};
use crate::{output, progress};
use job::ResultForm;

/// The exit status that makes a job dead at once. It is `EX_DATAERR` of `sysexits.h`.
const DEAD_STATUS: i32 = 65;
/// The exit status that has a job run again later, with no attempt used. It is `EX_TEMPFAIL`.
const SNOOZE_STATUS: i32 = 75;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// The prefix of a worker's name when it opens a data directory directly, with no server. Only one
/// process at a time can do that, so a lease with this prefix that is found on opening the
/// directory belongs to a dead worker.
const DIRECTORY_OWNER: &str = "millpond work in the directory";

/// Run a command for each job
#[derive(Args)]
#[command(after_help = format!("\
The body arrives on standard input, and the rest in MILLPOND_ID, MILLPOND_ATTEMPT and the like.
The body is also the item that a placeholder in the command stands for.
Exit status 0 finishes the job, 65 makes it dead at once, and 75 has it run again after --snooze.
Any other fails the attempt, with standard error as its error.
Ctrl-C lets the running jobs finish, and a second one stops them.

{}

Examples:
  millpond work emails -- ./send-email.py
  millpond work images --concurrency 4 --until-empty -- convert {{}} {{.}}.png
  millpond work checksums --result text -- sha256sum {{}}", template::HELP))]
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
    /// Store the command's standard output as the job's result, and do not print it
    #[arg(long, value_name = "FORM")]
    result: Option<ResultForm>,
    /// How long a job waits after its command has exited with 75
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    snooze: Duration,
    /// The program and its arguments. No shell reads them
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// The state that all running jobs share.
struct Runner {
    program: Program,
    result: Option<ResultForm>,
    snooze: Duration,
    bar: ProgressBar,
    /// How many jobs are done. [`Worker`] counts them, since a job is done only once its ack has
    /// taken effect.
    done: Arc<AtomicU64>,
    failed: AtomicU64,
    died: AtomicU64,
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
        let options = program::Options {
            concurrency: self.concurrency.into(),
            holds_output: self.result.is_some(),
            holds_errors: false,
            timeout: None,
        };
        let runner = Arc::new(Runner {
            program: Program::start(Template::parse(&self.command), options, &bar)?,
            result: self.result,
            snooze: self.snooze,
            bar,
            done: Arc::default(),
            failed: 0.into(),
            died: 0.into(),
        });
        let program = &runner.program;
        match before {
            None => program.note(&format!("there is no queue {queue:?} yet; creating it")).await,
            Some(found) if found.paused => {
                program
                    .note(&format!("{queue:?} is paused; `millpond queue resume` ends that"))
                    .await
            }
            Some(_) => {}
        }

        let worker = Worker::new(broker, queue).concurrency(self.concurrency.into());
        let worker = worker.name(name(session)).count_done(runner.done.clone());
        let worker = self.lease.into_iter().fold(worker, Worker::lease);
        let worker = if self.until_empty { worker.until_empty() } else { worker };
        let worker = worker.stop_on(program.shutdown.draining.clone().cancelled_owned());
        let shared = runner.clone();
        tokio::select! {
            biased;
            watched = program.watch_signals() => watched?,
            () = runner.show_progress(broker, queue), if !runner.bar.is_hidden() => {}
            worked = worker.run_with_results(move |job| shared.clone().handle(job)) => worked?,
        }
        runner.bar.finish_and_clear();
        if let Some(fault) = program.fault.get() {
            return Err(fault.clone());
        } else if !self.until_empty {
            return if program.shutdown.stopping.is_cancelled() {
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
    async fn handle(self: Arc<Self>, job: Job) -> Result<Option<Json>, JobError> {
        match self.program.run(&job, job::input(&job)).await {
            Ending::Succeeded(written) => {
                let Some(form) = self.result else { return Ok(None) };
                match job::result(written.output, form) {
                    Ok(result) => Ok(result),
                    // The work is done, so a retry would only repeat it and then fail the same way.
                    Err(why) => Err(self.bury(&job, "its output cannot be its result", &why).await),
                }
            }
            Ending::Unfit(why) => {
                Err(self.bury(&job, "its body cannot go into the command", &why).await)
            }
            Ending::Stopped => Err(give_back()),
            Ending::Lost(lost) => {
                // `died` is not counted up, since the job's fate is unknown here: another worker
                // may be running it.
                self.failed.fetch_add((lost == Lost::LeaseOver).into(), Relaxed);
                self.program
                    .note(&format!("job {}: {lost}, so its command was ended", job.id))
                    .await;
                Err(lost.into())
            }
            Ending::Failed(Failed { status: Some(SNOOZE_STATUS), .. }) => {
                let (id, snooze) = (&job.id, Friendly(self.snooze));
                let note =
                    format!("job {id} exited with {SNOOZE_STATUS}; it will run again in {snooze}");
                self.program.note(&note).await;
                Err(JobError::release(self.snooze))
            }
            Ending::Failed(failed) => Err(JobError::later(self.fail(job, failed))),
        }
    }

    /// Counts a failed command, prints a line about it, and returns the job's error. If the worker
    /// gets SIGTERM at about the same time, that may have caused the failure, so the job is
    /// released instead and loses no attempt.
    async fn fail(self: Arc<Self>, job: Job, failed: Failed) -> JobError {
        if self.program.is_terminated_soon(&failed).await {
            return give_back();
        }
        let Failed { how, error, status, .. } = failed;
        let is_hopeless = status == Some(DEAD_STATUS);
        let is_dead = is_hopeless || job.is_last_attempt();
        self.failed.fetch_add(1, Relaxed);
        self.died.fetch_add(is_dead.into(), Relaxed);
        let next = if is_dead { "it is dead" } else { "it will be retried" };
        let note = format!("job {} failed on attempt {} ({how}); {next}", job.id, job.attempt);
        self.program.note(&note).await;
        let error = if error.is_empty() { how } else { error };
        if is_hopeless { JobError::dead(error) } else { error.into() }
    }

    /// Counts a job that no retry would help, prints a line about it, and returns its error.
    async fn bury(&self, job: &Job, what: &str, why: &str) -> JobError {
        self.failed.fetch_add(1, Relaxed);
        self.died.fetch_add(1, Relaxed);
        self.program.note(&format!("job {} is dead, since {what}: {why}", job.id)).await;
        JobError::dead(format!("{what}: {why}"))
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
        if left > 0 && self.program.shutdown.draining.is_cancelled() {
            return Err(Failure::Failed(format!(
                "stopped with {} left; run this again to go on",
                output::count(left, "job")
            )));
        }
        Ok(())
    }
}
