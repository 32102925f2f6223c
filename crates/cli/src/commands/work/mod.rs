//! `work`

mod process;
mod relay;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use indicatif::ProgressBar;
use millpond::{Broker, Counts, ErrorCode, Job, JobError, Limit, Queue, Worker};
use millpond_core::time::{Friendly, parse_duration};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{Done, Session};
use crate::failure::Failure;
use crate::{output, progress};
use process::{Ending, Program};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// Run a command for each job
#[derive(Args)]
#[command(after_help = "\
The body arrives on standard input, and the rest in MILLPOND_ID, MILLPOND_ATTEMPT and the like.
Exit status 0 finishes the job. Any other fails it, with the end of standard error as its error.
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

/// What the running jobs share.
struct Shift {
    program: Program,
    bar: ProgressBar,
    done: AtomicU64,
    failed: AtomicU64,
    died: AtomicU64,
    draining: CancellationToken,
    stopping: CancellationToken,
    /// Why no job can succeed.
    fault: std::sync::OnceLock<Failure>,
}

impl Work {
    pub async fn run(self, session: &Session) -> Done {
        let (broker, queue, began) = (&session.broker, &self.queue, Instant::now());
        // The worker would wait for a server that is away, which at the start is more likely a slip.
        let before = look_at(broker, queue).await?;
        let shift = Arc::new(Shift {
            program: Program { command: self.command, queue: queue.clone() },
            bar: if self.until_empty { progress::jobs() } else { progress::none() },
            done: 0.into(),
            failed: 0.into(),
            died: 0.into(),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
            fault: Default::default(),
        });
        match before {
            None => shift.note(&format!("there is no queue {queue:?} yet; creating it")),
            Some(found) if found.paused => {
                shift.note(&format!("{queue:?} is paused; `millpond queue resume` ends that"))
            }
            Some(_) => {}
        }

        let worker = Worker::new(broker, queue).concurrency(self.concurrency.into());
        let worker = worker.name(format!("millpond work, process {}", std::process::id()));
        let worker = self.lease.into_iter().fold(worker, Worker::lease);
        let worker = if self.until_empty { worker.until_empty() } else { worker };
        let (worker, shared) =
            (worker.stop_on(shift.draining.clone().cancelled_owned()), shift.clone());
        tokio::select! {
            biased;
            watched = shift.watch_signals() => watched?,
            () = shift.show_progress(broker, queue), if !shift.bar.is_hidden() => {}
            worked = worker.run(move |job| shared.clone().handle(job)) => worked?,
        }
        shift.bar.finish_and_clear();
        if let Some(fault) = shift.fault.get() {
            return Err(fault.clone());
        } else if !self.until_empty {
            return if shift.stopping.is_cancelled() {
                Err(Failure::Failed("stopped, and gave the running jobs back".into()))
            } else {
                Ok(())
            };
        }
        let after = look_at(broker, queue).await?.map(|queue| queue.counts).unwrap_or_default();
        shift.sum_up(session, after, began.elapsed())
    }
}

async fn look_at(broker: &Broker, queue: &str) -> millpond::Result<Option<Queue>> {
    match broker.queue(queue).await {
        Err(error) if error.code() == ErrorCode::NotFound => Ok(None),
        found => found.map(Some),
    }
}

fn unfinished(counts: Counts) -> u64 {
    counts.ready + counts.leased + counts.scheduled
}

impl Shift {
    async fn handle(self: Arc<Self>, job: Job) -> Result<(), JobError> {
        let error = match self.program.run(&job, &self.bar, [&self.draining, &self.stopping]).await
        {
            Ending::Succeeded => {
                self.done.fetch_add(1, Relaxed);
                self.bar.inc(1);
                return Ok(());
            }
            Ending::Stopped => return Err(JobError::release(Duration::ZERO)),
            Ending::CannotRun(fault) => return self.give_up(Failure::Failed(fault)),
            Ending::PipeClosed => return self.give_up(Failure::PipeClosed),
            Ending::Lost(lost) => {
                self.note(&format!("job {}: {lost}, so its command was ended", job.id));
                return Err(lost.into());
            }
            Ending::Failed { how, error } => {
                let is_last = Limit::Finite(job.attempt) >= job.max_attempts;
                self.failed.fetch_add(1, Relaxed);
                self.died.fetch_add(is_last.into(), Relaxed);
                let next = if is_last { "it is dead" } else { "it will be retried" };
                self.note(&format!(
                    "job {} failed on attempt {} ({how}); {next}",
                    job.id, job.attempt
                ));
                if error.is_empty() { how } else { error }
            }
        };
        Err(error.into())
    }

    /// What would fail every job fails none.
    fn give_up(&self, fault: Failure) -> Result<(), JobError> {
        self.fault.get_or_init(|| fault);
        self.draining.cancel();
        Err(JobError::release(Duration::ZERO))
    }

    fn note(&self, text: &str) {
        self.bar.suspend(|| output::note(&format!("millpond: {text}")));
    }

    /// It returns only if it cannot listen.
    async fn watch_signals(&self) -> Done {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        // The commands are in groups of their own, and would outlive these. Listening for a hang-up would
        // undo `nohup`, which leaves no output on a terminal.
        let is_attended = io::stdout().is_terminal() || io::stderr().is_terminal();
        let hangup = if is_attended { SignalKind::hangup() } else { SignalKind::quit() };
        let (mut hangup, mut quit) = (signal(hangup)?, signal(SignalKind::quit())?);
        loop {
            let is_urgent = tokio::select! {
                _ = interrupt.recv() => false,
                _ = terminate.recv() => false,
                _ = hangup.recv() => true,
                _ = quit.recv() => true,
            };
            if is_urgent || self.draining.is_cancelled() {
                self.draining.cancel();
                self.stopping.cancel();
            } else {
                self.draining.cancel();
                self.note("finishing the running jobs; press Ctrl-C again to stop them");
            }
        }
    }

    /// It never returns.
    async fn show_progress(&self, broker: &Broker, queue: &str) {
        loop {
            if let Ok(Some(Queue { counts, .. })) = look_at(broker, queue).await {
                let parts = [
                    (counts.leased, "leased"),
                    (counts.scheduled, "scheduled"),
                    (counts.dead, "dead"),
                ];
                let parts = parts.into_iter().filter(|(count, _)| *count > 0);
                self.bar.set_length(self.done.load(Relaxed) + unfinished(counts));
                self.bar.set_message(
                    parts.map(|(count, state)| format!(", {count} {state}")).collect::<String>(),
                );
            }
            tokio::time::sleep(PROGRESS_INTERVAL).await;
        }
    }

    fn sum_up(&self, session: &Session, after: Counts, took: Duration) -> Done {
        let (done, failed, left) =
            (self.done.load(Relaxed), self.failed.load(Relaxed), unfinished(after));
        // Those of an earlier run count, since this one may be resuming it. And a queue may keep none.
        let died = self.died.load(Relaxed).max(after.dead);
        if session.json {
            output::json(
                &json!({"done": done, "failed_attempts": failed, "dead": died, "left": left}),
            )?;
        } else {
            let took = Friendly(Duration::from_millis(took.as_millis() as u64 / 100 * 100));
            let (done, failed) = (output::count(done, "job"), output::count(failed, "attempt"));
            output::note(&format!("{done} done in {took}; {failed} failed, {died} died"));
        }
        let advice = "`millpond queue peek QUEUE --state dead` says which and why, and \
                      `millpond queue redrive QUEUE --all` retries them";
        if died > 0 {
            return Err(Failure::Failed(format!("{} died; {advice}", output::count(died, "job"))));
        }
        if left > 0 && self.draining.is_cancelled() {
            return Err(Failure::Failed(format!(
                "stopped with {} left; run this again to go on",
                output::count(left, "job")
            )));
        }
        Ok(())
    }
}
