//! The `queue` commands, which list, configure, pause, purge and redrive queues.

use clap::{Args, Subcommand};
use millpond::internals::*;
use millpond::{Filter, Page, Purge, Queue, Redrive, SettingsChange, State};
use millpond_core::check::MAX_BATCH;
use millpond_core::json::api::{ErrorsReply, MessagesReply, QueuesReply};
use millpond_text as text;
use serde::Serialize;

use super::{Done, Session, confirm, jobs};
use crate::failure::Failure;
use crate::{config, output};

#[derive(Subcommand)]
pub enum Command {
    /// List queues with their counts
    List,
    /// Show a queue's counts and settings
    Show { queue: String },
    /// Change a queue's settings, and create it if need be
    #[command(after_help = "\
Examples:
  millpond queue set emails --lease 5m --max-attempts 3
  millpond queue set emails --keep-finished 1d --label team=billing")]
    Set {
        queue: String,
        #[command(flatten)]
        settings: Box<SettingFlags>,
    },
    /// List messages without leasing them
    #[command(after_help = "Example:\n  millpond queue peek emails --state dead --error timeout")]
    Peek {
        queue: String,
        /// Only those in this state: ready, leased, scheduled, dead, done or canceled
        #[arg(long)]
        state: Option<State>,
        /// Only those with this key
        #[arg(long, value_name = "K")]
        key: Option<String>,
        /// Only those whose last error contains this
        #[arg(long, value_name = "TEXT")]
        error: Option<String>,
        /// The most to list
        #[arg(long, value_name = "N", default_value_t = 20)]
        limit: usize,
        /// Go on from an earlier listing
        #[arg(long, value_name = "NEXT")]
        after: Option<String>,
    },
    /// Count dead messages by their last error
    #[command(after_help = "Example:\n  millpond queue errors emails")]
    Errors { queue: String },
    /// Stop deliveries
    Pause { queue: String },
    /// Let deliveries go on
    Resume { queue: String },
    /// Remove messages for good
    #[command(after_help = "Example:\n  millpond queue purge emails --state dead")]
    #[command(group = clap::ArgGroup::new("which").required(true))]
    Purge {
        queue: String,
        /// Those in this state
        #[arg(long, group = "which")]
        state: Option<State>,
        /// All of them
        #[arg(long, group = "which")]
        all: bool,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Give dead messages a fresh start
    #[command(group = clap::ArgGroup::new("which").required(true))]
    #[command(override_usage = "millpond queue redrive <QUEUE> <ID...|--error TEXT|--all>")]
    #[command(after_help = "Example:\n  millpond queue redrive emails --error timeout")]
    Redrive {
        queue: String,
        /// Those with these ids
        #[arg(value_name = "ID", group = "which")]
        ids: Vec<String>,
        /// Those whose last error contains this
        #[arg(long, value_name = "TEXT", group = "which")]
        error: Option<String>,
        /// All of them
        #[arg(long, group = "which")]
        all: bool,
    },
    /// Remove a queue and its messages
    Delete {
        queue: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args, Serialize)]
pub struct SettingFlags {
    /// The time to finish an attempt, or none
    #[arg(long, value_name = "DURATION")]
    lease: Option<String>,
    /// The longest that an attempt can last however it is extended, or none
    #[arg(long, value_name = "DURATION")]
    timeout: Option<String>,
    /// How long a new message waits, unless it has its own delay
    #[arg(long, value_name = "DURATION")]
    delay: Option<String>,
    /// How long a message may wait in all, unless it has its own ttl, or none
    #[arg(long, value_name = "DURATION")]
    ttl: Option<String>,
    /// Attempts before a message is dead, or -1 for no limit
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    max_attempts: Option<String>,
    #[command(flatten)]
    backoff: BackoffFlags,
    /// How long a chosen id is remembered after its message is finished
    #[arg(long, value_name = "DURATION")]
    dedupe_window: Option<String>,
    /// How long done and canceled messages stay readable, or forever
    #[arg(long, value_name = "DURATION")]
    keep_finished: Option<String>,
    /// How long a job with a result stays readable, or forever
    #[arg(long, value_name = "DURATION")]
    keep_results: Option<String>,
    /// How many of the latest done and canceled jobs stay readable
    #[arg(long, value_name = "N")]
    keep_last: Option<String>,
    /// The queue that a job moves to when it is out of attempts, or none
    #[arg(long, value_name = "QUEUE")]
    dead_letter_queue: Option<String>,
    /// How long dead messages stay, or forever
    #[arg(long, value_name = "DURATION")]
    keep_dead: Option<String>,
    /// The most unfinished messages before sends are refused, or none
    #[arg(long, value_name = "N")]
    max_messages: Option<String>,
    /// The most messages leased at once over all workers, or none
    #[arg(long, value_name = "N")]
    concurrency: Option<String>,
    /// The most messages with one key leased at once, or none; 1 keeps a key in order
    #[arg(long, value_name = "N")]
    key_concurrency: Option<String>,
    /// Makes keys take turns, with this many messages each, or none
    #[arg(long, value_name = "N")]
    key_share: Option<String>,
    /// The most deliveries in a stretch of time, such as 100/1m, or none
    #[arg(long, value_name = "N/DURATION")]
    rate: Option<String>,
    /// The most deliveries with one key in a stretch of time, or none
    #[arg(long, value_name = "N/DURATION")]
    key_rate: Option<String>,
    /// The schema that bodies must match, such as order or order@2, or none
    #[arg(long, value_name = "NAME")]
    schema: Option<String>,
    /// Replaces the labels; repeat it for several
    #[arg(long = "label", value_name = "NAME=VALUE", value_parser = pair)]
    #[serde(skip)]
    labels: Vec<(String, String)>,
}

#[derive(Args, Serialize)]
pub struct BackoffFlags {
    /// The wait before the first retry
    #[arg(long = "backoff-min", value_name = "DURATION")]
    min: Option<String>,
    /// The longest wait before a retry
    #[arg(long = "backoff-max", value_name = "DURATION")]
    max: Option<String>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE")
}

impl SettingFlags {
    fn into_change(self) -> Result<SettingsChange, Failure> {
        let change: SettingsChange = config::parse_flags(&self).map_err(Failure::Usage)?;
        Ok(if self.labels.is_empty() {
            change
        } else {
            change.labels(self.labels.into_iter().collect())
        })
    }
}

impl Command {
    pub async fn run(self, session: &Session) -> Done {
        let broker = &session.broker;
        match self {
            Self::List => list(session).await,
            Self::Show { queue } => show(session, &broker.queue(&queue).await?),
            Self::Set { queue, settings } => {
                show(session, &broker.configure(&queue, settings.into_change()?).await?)
            }
            Self::Peek { queue, state, key, error, limit, after } => {
                let mut filter = Filter::new().limit(limit);
                filter.parts_mut().state = state;
                filter.parts_mut().key = key;
                filter.parts_mut().error = error;
                filter.parts_mut().after = after;
                peek(session, &queue, filter).await
            }
            Self::Errors { queue } => {
                let reply = ErrorsReply { errors: broker.errors(&queue).await? };
                let rows =
                    reply.errors.iter().map(|row| [row.count.to_string(), row.error.clone()]);
                session.show(&reply, || output::table(["COUNT", "ERROR"], rows))
            }
            // Look the queue up first, since pausing a missing queue would create it. That would
            // hide a typo in the name, while the real queue keeps running.
            Self::Pause { queue } => {
                broker.queue(&queue).await?;
                show_action(session, "paused", &broker.pause(&queue).await?)
            }
            Self::Resume { queue } => {
                broker.queue(&queue).await?;
                show_action(session, "resumed", &broker.resume(&queue).await?)
            }
            Self::Purge { queue, state, yes, .. } => {
                let kind = state.map_or(String::new(), |state| format!("{state} "));
                confirm(&format!("Remove all {kind}messages of {queue:?} for good?"), yes)?;
                let which = state.map_or(Purge::All, Purge::State);
                session.show_count("purged", broker.purge(&queue, which).await?)
            }
            Self::Redrive { queue, ids, error, all } => {
                let which = if all {
                    Redrive::All
                } else {
                    error.map_or_else(|| Redrive::Ids(ids.clone()), Redrive::Error)
                };
                let count = broker.redrive(&queue, which).await?;
                let shown = session.show_count("redrove", count);
                jobs::all_found(&queue, &ids, count, "dead").and(shown)
            }
            Self::Delete { queue, yes } => {
                confirm(&format!("Remove {queue:?} and all its messages for good?"), yes)?;
                show_action(session, "deleted", &broker.delete_queue(&queue).await?)
            }
        }
    }
}

async fn list(session: &Session) -> Done {
    let queues =
        Page::all(|after| async move { session.broker.queues(after.as_deref(), MAX_BATCH).await })
            .await?;
    let reply = QueuesReply { queues, next: None };
    session.show(&reply, || {
        if reply.queues.is_empty() {
            output::note("no queues yet; `millpond send jobs hello` makes one");
        }
        let rows = reply.queues.iter().map(|Queue { name, counts, paused, .. }| {
            let [ready, scheduled, leased, dead] =
                [counts.ready, counts.scheduled, counts.leased, counts.dead].map(|n| n.to_string());
            [
                name.clone(),
                ready,
                scheduled,
                leased,
                dead,
                if *paused { "yes" } else { "no" }.into(),
            ]
        });
        output::table(["QUEUE", "READY", "SCHEDULED", "LEASED", "DEAD", "PAUSED"], rows)
    })
}

fn show(session: &Session, queue: &Queue) -> Done {
    session.show(queue, || {
        let mut rows =
            vec![["name".into(), queue.name.clone()], ["paused".into(), queue.paused.to_string()]];
        for part in [serde_json::json!(queue.counts), serde_json::json!(queue.settings)] {
            output::add_rows(&mut rows, "", &part);
        }
        output::table(["FIELD", "VALUE"], rows)
    })
}

fn show_action(session: &Session, what: &str, queue: &Queue) -> Done {
    session.show(queue, || output::line(&format!("{what} {}", queue.name)))
}

async fn peek(session: &Session, queue: &str, filter: Filter) -> Done {
    let page = session.broker.messages(queue, filter).await?;
    let reply = MessagesReply { messages: page.items, next: page.next };
    session.show(&reply, || {
        let rows = reply.messages.iter().map(|message| {
            [
                message.id.clone(),
                message.state.to_string(),
                message.attempt.to_string(),
                message.key.clone().unwrap_or_default(),
                output::brief_error(message.last_error.as_deref().unwrap_or_default()),
                output::brief(text::body(&message.body)),
            ]
        });
        output::table(["ID", "STATE", "ATTEMPT", "KEY", "ERROR", "BODY"], rows)?;
        if let Some(next) = &reply.next {
            output::note(&format!("there are more; add --after {next}"));
        }
        Ok(())
    })
}
