//! The `send` command, and the flags of a new message.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};
use millpond::{NewMessage, Sent};
use millpond_core::check::MAX_PRIORITY;
use millpond_core::json::api::SendReply;
use millpond_core::time::{parse_delay, parse_duration};
use millpond_text as text;

use super::{Done, Session, input, job, store};
use crate::output;

/// Send a message, and print its id
#[derive(Args)]
#[command(after_help = "\
Examples:
  millpond send emails '{\"to\":\"a@example.org\"}'
  millpond send reports --delay 1h --id monthly-2027-01 < request.json
  find . -name '*.jpg' | millpond send images --lines - --bundle album-7
  millpond send covers album-7 --after album-7 --wait")]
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
    /// Make it a member of this bundle
    #[arg(long, value_name = "NAME")]
    bundle: Option<String>,
    /// Run it once all members of this bundle are done; repeat it for several
    #[arg(long, value_name = "BUNDLE")]
    after: Vec<String>,
    /// Run it however those members have ended
    #[arg(long, requires = "after")]
    after_any: bool,
    /// Wait until the job has ended, and print its result in place of its id
    #[arg(long, conflicts_with = "lines")]
    wait: bool,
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
    /// The longest that an attempt can last, in place of the queue's timeout
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// The wait before the first retry, in place of the queue's
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "backoff_max")]
    backoff_min: Option<Duration>,
    /// The longest wait before a retry, in place of the queue's
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "backoff_min")]
    backoff_max: Option<Duration>,
    /// Take the place of a waiting job that has the same key, and was also sent with --replace
    #[arg(long, requires = "key")]
    replace: bool,
    /// The longest that --replace can put the job off
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "replace")]
    max_delay: Option<Duration>,
    /// Give it a header, such as task=report; repeat it for several
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_header)]
    header: Vec<(String, String)>,
}

fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

impl MessageFlags {
    pub fn with_body(&self, body: impl Into<Vec<u8>>) -> NewMessage {
        let message = NewMessage::new(body).priority(self.priority);
        let message = self.delay.into_iter().fold(message, NewMessage::delay);
        let message = self.ttl.into_iter().fold(message, NewMessage::ttl);
        let message = self.timeout.into_iter().fold(message, NewMessage::timeout);
        let backoff = self.backoff_min.zip(self.backoff_max);
        let message = backoff.into_iter().fold(message, |it, (min, max)| it.backoff(min, max));
        let message = if self.replace { message.replace() } else { message };
        let message = self.max_delay.into_iter().fold(message, NewMessage::max_delay);
        let message = self.header.iter().fold(message, |it, (name, value)| it.header(name, value));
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
        if self.wait {
            job::check_can_wait(session)?;
        }
        let body = input::body(self.body.take())?;
        let sent = session.broker.send(&self.queue, self.message(body)).await?;
        if sent.duplicate && !session.json {
            output::note(&format!(
                "duplicate: that id is known and {}; nothing was stored",
                sent.state
            ));
        }
        if self.wait {
            return job::wait(session, &self.queue, &sent.id).await;
        }
        show_sent(session, vec![sent])
    }

    fn message(&self, body: impl Into<Vec<u8>>) -> NewMessage {
        let message = self.id.iter().fold(self.flags.with_body(body), NewMessage::id);
        let message = self.bundle.iter().fold(message, NewMessage::bundle);
        let message = self.after.iter().fold(message, NewMessage::after);
        if self.after_any { message.after_any() } else { message }
    }
}

fn show_sent(session: &Session, messages: Vec<Sent>) -> Done {
    let reply = SendReply { messages };
    session.show(&reply, || reply.messages.iter().try_for_each(|sent| output::line(&sent.id)))
}
