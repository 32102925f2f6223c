//! Builds messages, events and replies from what SQL returns.

use std::collections::BTreeMap;

use millpond_core::internal::*;
use millpond_core::reply::Reply;
use millpond_core::why::{AwaitedBundle, Facts};
use millpond_core::{Event, Limit, Message, Rate, Result, Sent, State, Ties, Timestamp};
use serde::Deserialize;

use super::jobs::Extra;
use super::{QueueRow, duration, limit, stored, time};

pub struct MessageRow<'a> {
    pub id: String,
    pub state: &'a str,
    pub body: Vec<u8>,
    pub content_type: Option<String>,
    pub headers: Option<&'a str>,
    pub priority: i32,
    pub key: Option<String>,
    pub attempts: i32,
    pub max_attempts: Option<i64>,
    pub lease: Option<i64>,
    pub created_at: i64,
    /// When the message falls due, loses its lease or was finished, depending on its state.
    pub at: Option<i64>,
    pub expires_at: Option<i64>,
    pub last_error: Option<String>,
    pub worker: Option<String>,
    pub leased_at: Option<i64>,
    pub extensions: i32,
    pub was_released: bool,
    /// Whether the last attempt ended with no answer from its worker.
    pub is_unanswered: bool,
    pub extra: Option<&'a str>,
    /// The attempts as JSON, if the message was read with its story.
    pub story: Option<&'a str>,
    pub progress: Option<&'a str>,
    pub result: Option<&'a str>,
}

impl MessageRow<'_> {
    pub fn into_message(self) -> Result<Message> {
        let state = State::from_stored(self.state);
        let at = self.at.filter(|at| *at as u64 != Timestamp::NEVER.unix_millis()).map(time);
        let extra: Extra = self.extra.map(stored).transpose()?.unwrap_or_default();
        let story = self.story.map(|all| extra.story(stored(all)?, self.progress, self.result));
        Ok(MessageFields {
            story: story.transpose()?.map(Box::new),
            ties: Ties { bundle: extra.bundle, after: extra.after }.boxed(),
            id: self.id,
            state,
            body: self.body,
            content_type: self.content_type,
            headers: headers(self.headers)?,
            priority: self.priority as u32,
            key: self.key,
            attempt: self.attempts as u32,
            max_attempts: limit(self.max_attempts, |attempts| attempts as u32),
            lease: limit(self.lease, duration),
            created_at: time(self.created_at),
            deliver_at: at.filter(|_| state == State::Scheduled),
            expires_at: self.expires_at.map(time),
            last_error: self.last_error,
            finished_at: at.filter(|_| state.is_finished()),
            worker: self.worker,
            leased_at: self.leased_at.map(time),
            lease_expires_at: at.filter(|_| state == State::Leased),
            extensions: self.extensions as u32,
            waiting: None,
            was_released: self.was_released,
            is_suspect: self.is_unanswered && !state.is_finished(),
        }
        .build())
    }
}

pub fn sent(id: String, state_name: &str, duplicate: bool, replaced: bool) -> Sent {
    SentFields { id, state: State::from_stored(state_name), duplicate, replaced }.build()
}

pub fn event(
    (offset, created_at): (i64, i64),
    content_type: Option<String>,
    all_headers: Option<&str>,
    body: Vec<u8>,
    receipt: String,
) -> Result<Event> {
    let offset = offset as u64;
    let created_at = time(created_at);
    let headers = headers(all_headers)?;
    Ok(EventFields { offset, body, content_type, headers, created_at, receipt, attempt: 0 }.build())
}

pub fn reply(
    content_type: Option<String>,
    all_headers: Option<&str>,
    body: Vec<u8>,
) -> Result<Reply> {
    Ok(Reply { body, content_type, headers: headers(all_headers)? })
}

/// Reads the JSON in which SQL gives the facts that explain why a message is waiting. `asked_at`
/// maps the database's present time to when a receive last asked for messages.
pub fn facts(json: &str, asked_at: impl FnOnce(Timestamp) -> Option<Timestamp>) -> Result<Facts> {
    #[derive(Deserialize)]
    struct Row {
        now: i64,
        queue: QueueRow,
        ahead: u64,
        leased: u64,
        rate_opens_at: i64,
        key_rate_opens_at: i64,
        awaited: Option<AwaitedBundle>,
    }
    let row: Row = stored(json)?;
    let now = time(row.now);
    let settings = row.queue.settings()?;
    let used_up = |rate: Limit<Rate>, opens_at| Facts::used_up(rate, time(opens_at), now);
    Ok(Facts {
        now,
        paused: row.queue.paused,
        concurrency: settings.concurrency,
        leased: row.leased,
        ahead: row.ahead,
        rate: used_up(settings.rate, row.rate_opens_at),
        key_rate: used_up(settings.key_rate, row.key_rate_opens_at),
        asked_at: asked_at(now),
        awaited: row.awaited,
    })
}

fn headers(json: Option<&str>) -> Result<BTreeMap<String, String>> {
    json.map_or(Ok(BTreeMap::new()), stored)
}
