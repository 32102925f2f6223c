//! The commands on single messages: `send`, `receive`, `ack`, `nack`, `cancel` and `why`.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};
use millpond::{NewMessage, Outcome, Sent, State};
use millpond_core::check::{MAX_BATCH, MAX_PRIORITY};
use millpond_core::json::api::{ReceiveReply, SendReply, SettleReply};
use millpond_core::time::{parse_delay, parse_duration};
use millpond_text as text;

use super::{Done, Session, input, store};
use crate::failure::Failure;
use crate::output;

/// Send a message, and print its id
#[derive(Args)]
#[command(after_help = "\
Examples:
  millpond send emails '{\"to\":\"a@example.org\"}'
  millpond send reports --delay 1h --id monthly-2027-01 < request.json
  find . -name '*.jpg' | millpond send images --lines -")]
pub struct Send {
    queue: String,
    /// Standard input by default
    body: Option<OsString>,
    /// Send each line that is not blank as a message; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["body", "id"])]
    lines: Option<PathBuf>,
    #[command(flatten)]
    flags: MessageFlags,
    /// While the queue knows this id, sending it again stores nothing
    #[arg(long)]
    id: Option<String>,
}

#[derive(Args)]
pub struct MessageFlags {
    /// Messages with the same key are delivered in order
    #[arg(long, value_name = "K")]
    key: Option<String>,
    /// Higher goes first
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u32).range(..=i64::from(MAX_PRIORITY)))]
    priority: u32,
    /// Hold it back for this long
    #[arg(long, value_name = "DURATION", value_parser = parse_delay)]
    delay: Option<Duration>,
    /// Start no attempt later than this after the send
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    ttl: Option<Duration>,
}

impl MessageFlags {
    pub fn with_body(&self, body: impl Into<Vec<u8>>) -> NewMessage {
        let message = NewMessage::new(body).priority(self.priority);
        let message = self.delay.into_iter().fold(message, NewMessage::delay);
        let message = self.ttl.into_iter().fold(message, NewMessage::ttl);
        self.key.iter().fold(message, NewMessage::key)
    }
}

impl Send {
    pub async fn run(mut self, session: &Session) -> Done {
        if let Some(path) = &self.lines {
            let model = self.message("");
            let count = store::as_messages(path, async |lines| {
                session.broker.commit(text::sends(lines, &self.queue, &model)).await.map(drop)
            });
            return session.show_count("sent", count.await?);
        }
        let body = input::body(self.body.take())?;
        let sent = session.broker.send(&self.queue, self.message(body)).await?;
        if sent.duplicate && !session.json {
            output::note(&format!(
                "duplicate: that id is known and {}; nothing was stored",
                sent.state
            ));
        }
        show_sent(session, vec![sent])
    }

    fn message(&self, body: impl Into<Vec<u8>>) -> NewMessage {
        self.id.iter().fold(self.flags.with_body(body), NewMessage::id)
    }
}

fn show_sent(session: &Session, messages: Vec<Sent>) -> Done {
    let reply = SendReply { messages };
    session.show(&reply, || reply.messages.iter().try_for_each(|sent| output::line(&sent.id)))
}

/// Lease the next messages, and print them with their receipts
#[derive(Args)]
#[command(after_help = "\
Examples:
  millpond receive emails --wait 30s
  millpond receive emails --max 10 --ack --json")]
pub struct Receive {
    queue: String,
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
        let reply = ReceiveReply { messages: session.broker.receive(&self.queue, request).await? };
        let shown = session.show(&reply, || {
            if reply.messages.is_empty() {
                output::note("no messages are ready");
            }
            let rows = reply.messages.iter().map(|job| {
                [
                    job.id.clone(),
                    job.receipt.clone(),
                    job.attempt.to_string(),
                    text::body(&job.body),
                ]
            });
            output::table(["ID", "RECEIPT", "ATTEMPT", "BODY"], rows)
        });
        let receipts: Vec<_> = reply.messages.into_iter().map(|job| job.receipt).collect();
        if shown.is_err() {
            session.broker.release(&self.queue, receipts, Duration::ZERO).await?;
        } else if self.ack && !receipts.is_empty() {
            all_ok(&session.broker.ack(&self.queue, claims(receipts, true)).await?)?;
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
    /// Count receipts whose leases have lapsed, unless another attempt has begun
    #[arg(long)]
    late: bool,
}

impl Ack {
    pub async fn run(self, session: &Session) -> Done {
        show_outcomes(
            session,
            session.broker.ack(&self.queue, claims(self.receipts, self.late)).await?,
        )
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
            session.broker.nack(&self.queue, claims(self.receipts, self.late), nack).await?,
        )
    }
}

/// Returns the receipts as claims. With `is_late`, they count even if their leases have lapsed.
fn claims(receipts: Vec<String>, is_late: bool) -> millpond::Claims {
    if is_late { millpond::Claims::Late(receipts) } else { receipts.into() }
}

fn show_outcomes(session: &Session, results: Vec<Outcome>) -> Done {
    let reply = SettleReply { results };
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
