//! The commands on topics: `publish`, `tail` and the `topic` group.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use millpond::internals::*;
use millpond::{
    Claims, ErrorCode, Events, Group, GroupChange, Page, Poll, RetentionChange, Seek, Stuck, Topic,
};
use millpond_core::check::{MAX_BATCH, quote};
use millpond_core::json::topics::{PublishReply, TopicsReply};
use millpond_text as text;
use serde::Serialize;

use super::queue::BackoffFlags;
use super::{Done, Session, confirm, input, store};
use crate::failure::Failure;
use crate::{config, output};

/// How long each of `tail`'s polls waits for a message.
const WAIT: Duration = Duration::from_secs(60);

/// Publish a message to a topic, and print its offset
#[derive(Args)]
#[command(after_help = "\
Examples:
  millpond publish orders '{\"id\":42}'
  tail -f access.log | millpond publish visits --lines -")]
pub struct Publish {
    topic: String,
    /// Standard input by default
    body: Option<OsString>,
    /// Publish each line that is not blank as a message; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "body")]
    lines: Option<PathBuf>,
}

impl Publish {
    pub async fn run(self, session: &Session) -> Done {
        let broker = &session.broker;
        let topic = &self.topic;
        if let Some(path) = &self.lines {
            let count = store::as_messages(path, async |lines| {
                broker.publish_batch(topic, lines.iter().map(|line| &*line.text)).await.map(drop)
            });
            return session.show_count("published", count.await?);
        }
        let offset = broker.publish(topic, input::body(self.body)?).await?;
        session.show(&PublishReply { offsets: vec![offset] }, || output::line(&offset.to_string()))
    }
}

/// Print a topic's messages as they come
#[derive(Args)]
#[command(after_help = "\
Each line has an offset and a body, or with --json a whole message.

Examples:
  millpond tail orders
  millpond tail orders --from start --until-end --json
  millpond tail orders --group audit >> audit.log")]
pub struct Tail {
    topic: String,
    /// Read as this group, and ack what is printed, so that the next run goes on from there
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// start, end, an offset or an RFC 3339 time [default: end, or the group's cursor]
    #[arg(long, value_name = "PLACE")]
    from: Option<Seek>,
    /// Exit once all is printed
    #[arg(long)]
    until_end: bool,
    /// Exit after this many messages
    #[arg(long, value_name = "N")]
    max: Option<usize>,
}

impl Tail {
    pub async fn run(self, session: &Session) -> Done {
        let broker = &session.broker;
        let topic = &self.topic;
        let mut from = self.from.unwrap_or(Seek::End);
        match broker.topic(topic).await {
            Err(error) if error.code() == ErrorCode::NotFound && !self.until_end => {
                output::note(&format!("there is no topic {topic:?} yet; creating it, and waiting"));
                broker.configure_topic(topic, RetentionChange::new()).await?;
                // The topic is new, so start at its beginning to miss nothing that is published
                // from here on.
                from = self.from.unwrap_or(Seek::Start);
            }
            // With `--until-end`, a missing topic is an error. Otherwise polling as a group would
            // create it, and a typo in its name would look like an empty topic.
            Err(error) if error.code() == ErrorCode::NotFound => return Err(error.into()),
            _ => {}
        }
        if let Some((group, to)) = self.group.as_ref().zip(self.from) {
            broker.seek(topic, group, to).await?;
        }
        let mut left = self.max.unwrap_or(usize::MAX);
        while left > 0 {
            let poll = Poll::new().max(left.min(256)).wait(if self.until_end {
                Duration::ZERO
            } else {
                WAIT
            });
            let events = match &self.group {
                Some(group) => broker.poll(topic, group, poll).await?,
                None => broker.read(topic, from, poll).await?,
            };
            let printed = print(session, &events);
            if let Some(group) = &self.group {
                // Printing to a full pipe can outlast the lease, so use `Claims::Late`, which
                // accepts receipts whose leases have lapsed.
                let late = Claims::Late(
                    events.messages.iter().map(|event| event.receipt.clone()).collect(),
                );
                match printed {
                    Ok(()) => broker.ack_events(topic, group, late).await?,
                    Err(_) => broker.release_events(topic, group, late, Duration::ZERO).await?,
                };
            }
            printed?;
            if self.until_end && events.messages.is_empty() && events.skipped == 0 {
                break;
            }
            from = events.next.map_or(from, Seek::Offset);
            left -= events.messages.len();
        }
        Ok(())
    }
}

fn print(session: &Session, events: &Events) -> Done {
    if events.skipped > 0 {
        output::note(&format!(
            "skipped {}, no longer retained",
            output::count(events.skipped, "message")
        ));
    }
    let lines = if session.json { text::events_as_json } else { text::event_rows };
    Ok(io::stdout().write_all(lines(&events.messages).as_bytes())?)
}

#[derive(Subcommand)]
pub enum Command {
    /// List topics with their offsets
    List,
    /// Show a topic's retention, and where each of its groups stands
    Show { topic: String },
    /// Change a topic's retention, and create it if need be
    #[command(
        after_help = "Example:\n  millpond topic set orders --retain-for 30d --retain-bytes 10GiB"
    )]
    Set {
        topic: String,
        #[command(flatten)]
        retention: RetentionFlags,
    },
    /// Show a group, or change what it does with a message that fails
    #[command(after_help = "\
With a setting, this creates the group if need be.

Example:
  millpond topic group orders billing --max-attempts 10")]
    Group {
        topic: String,
        group: String,
        #[command(flatten)]
        settings: GroupFlags,
    },
    /// Move a group's cursor, and create the group if need be
    Seek {
        topic: String,
        group: String,
        /// start, end, an offset or an RFC 3339 time
        #[arg(value_name = "PLACE")]
        to: Seek,
    },
    /// Remove a topic with its messages, or one of its groups
    Delete {
        topic: String,
        /// Only forget this group
        #[arg(long, value_name = "NAME")]
        group: Option<String>,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args, Serialize)]
pub struct RetentionFlags {
    /// Keep messages younger than this, or forever
    #[arg(long, value_name = "DURATION")]
    retain_for: Option<String>,
    /// Keep the newest messages that cover this much of the disk, or none for no limit
    #[arg(long, value_name = "SIZE")]
    retain_bytes: Option<String>,
    /// Let --retain-for also take messages that some group has not acked
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    drop_unread: Option<bool>,
}

#[derive(Args, Serialize)]
pub struct GroupFlags {
    /// Move a message to the dead-letter queue once this many attempts have failed, or -1 for never
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    max_attempts: Option<String>,
    #[command(flatten)]
    backoff: Option<BackoffFlags>,
    /// The queue in which a message becomes a job once its attempts are used up [default: TOPIC.GROUP.dead]
    #[arg(long, value_name = "QUEUE")]
    dead_letter_queue: Option<String>,
}

impl Command {
    pub async fn run(self, session: &Session) -> Done {
        let broker = &session.broker;
        match self {
            Self::List => list(session).await,
            Self::Show { topic } => show(session, &broker.topic(&topic).await?),
            Self::Set { topic, retention } => {
                let change = config::parse_flags(&retention).map_err(Failure::Usage)?;
                show(session, &broker.configure_topic(&topic, change).await?)
            }
            Self::Group { topic, group, settings } => {
                let change = config::parse_flags(&settings).map_err(Failure::Usage)?;
                let group = if change == GroupChange::new() {
                    broker.group(&topic, &group).await?
                } else {
                    // The API would create a missing topic, which would hide a typo in its name.
                    broker.topic(&topic).await?;
                    broker.configure_group(&topic, &group, change).await?
                };
                session.show(&group, || {
                    let mut rows = Vec::new();
                    output::add_rows(&mut rows, "", &serde_json::json!(group));
                    output::table(["FIELD", "VALUE"], rows)
                })
            }
            Self::Seek { topic, group, to } => {
                // The API would create a missing topic, which would hide a typo in its name.
                let is_new = broker.topic(&topic).await?.into_group(&group).is_err();
                let group = broker.seek(&topic, &group, to).await?;
                if is_new {
                    output::note(&format!("there was no group {:?}; created it", group.name));
                }
                session.show(&group, || output::table(["GROUP", "CURSOR", "LAG"], [row(&group)]))
            }
            Self::Delete { topic, group: Some(group), yes } => {
                confirm(&format!("Forget where group {group:?} is in {topic:?}?"), yes)?;
                let group = broker.delete_group(&topic, &group).await?;
                session.show(&group, || output::line(&format!("deleted group {}", group.name)))
            }
            Self::Delete { topic, group: None, yes } => {
                confirm(&format!("Remove {topic:?} and all its messages for good?"), yes)?;
                let topic = broker.delete_topic(&topic).await?;
                session.show(&topic, || output::line(&format!("deleted {}", topic.name)))
            }
        }
    }
}

fn row(group: &Group) -> [String; 3] {
    [group.name.clone(), group.cursor.to_string(), group.lag.to_string()]
}

async fn list(session: &Session) -> Done {
    let topics =
        Page::all(|after| async move { session.broker.topics(after.as_deref(), MAX_BATCH).await })
            .await?;
    let reply = TopicsReply { topics, next: None };
    session.show(&reply, || {
        if reply.topics.is_empty() {
            output::note("no topics yet; `millpond publish events hello` makes one");
        }
        let rows = reply.topics.iter().map(|topic| {
            let lag = topic.groups.iter().map(|group| group.lag).max().unwrap_or(0);
            let [start, end, groups, lag] =
                [topic.start_offset, topic.end_offset, topic.groups.len() as u64, lag]
                    .map(|n| n.to_string());
            [topic.name.clone(), start, end, groups, lag]
        });
        output::table(["TOPIC", "START", "END", "GROUPS", "MOST LAG"], rows)
    })
}

fn show(session: &Session, topic: &Topic) -> Done {
    session.show(topic, || {
        let mut rows = vec![
            ["name".into(), topic.name.clone()],
            ["start_offset".into(), topic.start_offset.to_string()],
            ["end_offset".into(), topic.end_offset.to_string()],
        ];
        output::add_rows(&mut rows, "", &serde_json::json!(topic.retention));
        rows.extend(topic.fault.clone().map(|fault| ["fault".into(), fault]));
        output::table(["FIELD", "VALUE"], rows)?;
        if !topic.groups.is_empty() {
            output::line("")?;
        }
        output::table(["GROUP", "CURSOR", "LAG"], topic.groups.iter().map(row))?;
        for group in &topic.groups {
            warn_about_group(group);
        }
        Ok(())
    })
}

/// Warns if a group is stuck on a failing message, keeps messages past their retention by not
/// acking them, or has missed messages that retention removed first.
fn warn_about_group(Group { name, skipped, overdue, stuck, .. }: &Group) {
    if let Some(Stuck { offset, attempt, error, .. }) = stuck {
        let attempts = output::count((*attempt).into(), "attempt");
        let error = quote(error);
        output::note(&format!("{name:?} is stuck on offset {offset} after {attempts}: {error}"));
    }
    if *overdue > 0 {
        let messages = output::count(*overdue, "message");
        output::note(&format!("{name:?} keeps {messages} past `retain_for`"));
    }
    if *skipped > 0 {
        let messages = output::count(*skipped, "message");
        output::note(&format!("{name:?} has skipped {messages}, no longer retained"));
    }
}
