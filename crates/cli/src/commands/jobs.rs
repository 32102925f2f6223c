//! The commands on single messages: `receive`, `ack`, `nack`, `extend`, `cancel` and `why`.

use std::collections::HashSet;
use std::time::Duration;

use clap::{Args, value_parser};
use millpond::internals::*;
use millpond::{Delivery, Exchange, Json, Outcome, State};
use millpond_core::Settlement;
use millpond_core::check::MAX_BATCH;
use millpond_core::json::api::{ReceiveReply, SettleReply};
use millpond_core::json::exchange::{ExchangeReply, Lists};
use millpond_core::time::{parse_delay, parse_duration};
use millpond_text as text;

use super::{Done, Session};
use crate::failure::Failure;
use crate::output;

/// Lease the next messages, and print them with their receipts
#[derive(Args)]
#[command(after_help = "\
Examples:
  millpond receive emails --wait 30s
  millpond receive emails --max 10 --ack --json")]
pub struct Receive {
    /// With several, they get fair shares, and each row ends with its queue
    #[arg(required = true, value_name = "QUEUE")]
    queues: Vec<String>,
    /// The most messages to take
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=MAX_BATCH as u64))]
    max: u64,
    /// How long to wait for the first
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = parse_duration)]
    wait: Duration,
    /// Override the queue's lease
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    lease: Option<Duration>,
    /// Finish them once they are printed
    #[arg(long)]
    ack: bool,
}

impl Receive {
    pub async fn run(self, session: &Session) -> Done {
        let request = millpond::Receive::new().max(self.max as usize).wait(self.wait);
        let request = self.lease.into_iter().fold(request, millpond::Receive::lease);
        let exchange = Exchange::new(&self.queues, request);
        let lists = Lists::of(&exchange);
        let answer = session.broker.exchange(exchange).await?;
        let jobs = &answer.messages;
        if jobs.is_empty() && !session.json {
            output::note("no messages are ready");
        }
        let row = |job: &Delivery| {
            [job.id.clone(), job.receipt.clone(), job.attempt.to_string(), text::body(&job.body)]
        };
        let shown = if self.queues.len() == 1 {
            let reply =
                ReceiveReply { messages: jobs.iter().map(|(_, job)| job.clone()).collect() };
            let rows = reply.messages.iter().map(row);
            session.show(&reply, || output::table(["ID", "RECEIPT", "ATTEMPT", "BODY"], rows))
        } else {
            let rows = jobs.iter().map(|(queue, job)| {
                let [id, receipt, attempt, body] = row(job);
                [id, receipt, attempt, body, queue.clone()]
            });
            let table = || output::table(["ID", "RECEIPT", "ATTEMPT", "BODY", "QUEUE"], rows);
            session.show(&ExchangeReply::new(&answer, &lists), table)
        };
        if !jobs.is_empty() && (self.ack || shown.is_err()) {
            let how =
                if shown.is_ok() { Settlement::ACK } else { Settlement::Release(Duration::ZERO) };
            let mut outcomes = Vec::new();
            for run in jobs.chunk_by(|a, b| a.0 == b.0) {
                let receipts =
                    claims(run.iter().map(|(_, job)| job.receipt.clone()).collect(), true);
                outcomes.extend(session.broker.settle(&run[0].0, receipts, how.clone()).await?);
            }
            all_ok(&outcomes)?;
        }
        shown
    }
}

/// Finish messages
#[derive(Args)]
#[command(
    after_help = "Example:\n  receipt=$(millpond receive emails | cut -f2)\n  millpond ack emails $receipt"
)]
pub struct Ack {
    queue: String,
    #[arg(required = true, value_name = "RECEIPT")]
    receipts: Vec<String>,
    /// The job's result, such as 42 or '{"url":"…"}'
    #[arg(long, value_name = "JSON", allow_hyphen_values = true)]
    result: Option<Json>,
    /// Count receipts whose leases have lapsed, unless another attempt has begun
    #[arg(long)]
    late: bool,
}

impl Ack {
    pub async fn run(self, session: &Session) -> Done {
        let (receipts, ack) = (claims(self.receipts, self.late), Settlement::Ack(self.result));
        show_outcomes(
            session,
            SettleReply::new(session.broker.settle(&self.queue, receipts, ack).await?),
        )
    }
}

/// Extend leases, and report progress
#[derive(Args)]
#[command(after_help = "Example:\n  millpond extend videos $receipt --lease 5m --progress 0.5")]
pub struct Extend {
    queue: String,
    #[arg(required = true, value_name = "RECEIPT")]
    receipts: Vec<String>,
    /// End the lease this long from now [default: its own length]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    lease: Option<Duration>,
    /// How far the job has got
    #[arg(long, value_name = "JSON", allow_hyphen_values = true)]
    progress: Option<Json>,
    /// Count receipts whose leases have lapsed, unless another attempt has begun
    #[arg(long)]
    late: bool,
}

impl Extend {
    pub async fn run(self, session: &Session) -> Done {
        let extend = Settlement::Extend(self.lease.map(Into::into), self.progress);
        let extended =
            session.broker.settle_fully(&self.queue, claims(self.receipts, self.late), extend);
        show_outcomes(session, SettleReply::of_extension(&extended.await?))
    }
}

/// End attempts in failure, so that the messages are retried or dead
#[derive(Args)]
#[command(
    after_help = "Example:\n  millpond nack emails $receipt --error 'mailbox full' --delay 10m"
)]
pub struct Nack {
    queue: String,
    #[arg(required = true, value_name = "RECEIPT")]
    receipts: Vec<String>,
    /// Why it failed
    #[arg(long, value_name = "TEXT")]
    error: Option<String>,
    /// Retry after this long, in place of the backoff
    #[arg(long, value_name = "DURATION", value_parser = parse_delay)]
    delay: Option<Duration>,
    /// Do not retry
    #[arg(long, conflicts_with = "delay")]
    dead: bool,
    /// Count receipts whose leases have lapsed, unless another attempt has begun
    #[arg(long)]
    late: bool,
}

impl Nack {
    pub async fn run(self, session: &Session) -> Done {
        let nack = self.error.into_iter().fold(millpond::Nack::new(), millpond::Nack::error);
        let nack = self.delay.into_iter().fold(nack, millpond::Nack::delay);
        let nack = if self.dead { nack.dead() } else { nack };
        show_outcomes(
            session,
            SettleReply::new(
                session.broker.nack(&self.queue, claims(self.receipts, self.late), nack).await?,
            ),
        )
    }
}

/// Returns the receipts as claims. With `is_late`, they count even if their leases have lapsed.
fn claims(receipts: Vec<String>, is_late: bool) -> millpond::Claims {
    if is_late { millpond::Claims::Late(receipts) } else { receipts.into() }
}

fn show_outcomes(session: &Session, reply: SettleReply) -> Done {
    let each = |outcome: &Outcome| output::line(&outcome.to_string());
    let shown = session.show(&reply, || reply.results.iter().try_for_each(each));
    all_ok(&reply.results).and(shown)
}

/// Fails if any receipt changed nothing.
fn all_ok(outcomes: &[Outcome]) -> Done {
    match outcomes.iter().filter(|outcome| **outcome != Outcome::Ok).count() {
        0 => Ok(()),
        stale => Err(Failure::Failed(format!(
            "{} changed nothing: the lease was over, or the message was gone",
            output::count(stale as u64, "receipt")
        ))),
    }
}

/// Cancel scheduled, ready, leased or dead messages
#[derive(Args)]
#[command(after_help = "Example:\n  millpond cancel reports monthly-2027-01")]
pub struct Cancel {
    queue: String,
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

impl Cancel {
    pub async fn run(self, session: &Session) -> Done {
        let count = session.broker.cancel(&self.queue, &self.ids).await?;
        let shown = session.show_count("canceled", count);
        all_found(&self.queue, &self.ids, count, "unfinished or dead").and(shown)
    }
}

/// Fails unless a command has changed a message for each distinct id. `kind` describes the messages
/// that the command can change, such as "dead".
pub(super) fn all_found(queue: &str, ids: &[String], changed: u64, kind: &str) -> Done {
    let given = ids.iter().collect::<HashSet<_>>().len() as u64;
    let which = match given.saturating_sub(changed) {
        0 => return Ok(()),
        _ if given == 1 => format!("with the id {:?}", ids[0]),
        missing => format!("for {missing} of the {given} ids"),
    };
    Err(Failure::Failed(format!(
        "queue {queue:?} has no {kind} message {which}; `millpond why QUEUE ID` says where one is"
    )))
}

/// Say why a message is not running
#[derive(Args)]
#[command(after_help = "Example:\n  millpond why reports monthly-2027-01")]
pub struct Why {
    queue: String,
    id: String,
}

impl Why {
    pub async fn run(self, session: &Session) -> Done {
        let Self { queue, id } = self;
        let message = session.broker.message(&queue, &id).await?;
        let attempt = message.attempt;
        let error =
            millpond_core::cause::cause_of(message.last_error.as_deref().unwrap_or_default());
        let answer = match (&message.waiting, message.state) {
            (Some(waiting), _) => waiting.detail.clone(),
            (_, State::Leased) => {
                let by = message.worker.as_ref().map(|worker| format!(" with worker {worker}"));
                let since = message.leased_at.unwrap_or_default();
                format!(
                    "it is running: attempt {attempt}{} began at {since}",
                    by.unwrap_or_default()
                )
            }
            _ if let Some(to) = message.moved_to() => format!(
                "it failed with the error {error:?}, and is now job {} in queue {}",
                to.id, to.queue
            ),
            _ if let Some(successor) = message.replaced_by() => {
                format!("it was replaced by job {successor}")
            }
            (_, State::Dead) => format!(
                "it is dead after {}, with the error {error:?}; `millpond queue redrive` gives it \
                 a fresh start",
                output::count(attempt.into(), "attempt")
            ),
            (_, state) => format!("it is {state}"),
        };
        session.show(&message, || output::line(&text::sanitize(&answer)))
    }
}
