//! The broker's calls on topics.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use millpond_core::Settlement;
use millpond_core::internal::*;
use tokio_postgres::Row;

use super::allowance::{Allowance, Class, LOCK_TIMEOUT, Size};
use super::batcher::{self, Batch, Batcher};
use super::columns::{self, MessageColumns, SettlementColumns, overriding, storable, stored};
use super::send::name_message_at_fault;
use super::settle::outcome;
use super::statement::{Failure, Parameters, value};
use super::tasks::spawn_clean_up;
use super::waiters::Subject;
use super::{Database, Postgres};
use crate::engine::{EventEngine, Stop, closed};
use crate::{Error, ErrorCode, Events, NewMessage, Outcome, Poll, Result, Seek, Topic};

pub struct Publishing;

impl Batch for Publishing {
    type Key = String;
    type Call = Vec<NewMessage>;
    type Answer = Range<u64>;

    fn batcher(database: &Database) -> &Batcher<Self> {
        &database.publishes
    }

    fn size(messages: &Vec<NewMessage>) -> Size {
        Size { messages: messages.len(), bytes: messages.iter().map(NewMessage::bytes).sum() }
    }

    async fn run(
        database: &Arc<Database>,
        topic: &String,
        calls: &[Vec<NewMessage>],
        allowance: Allowance,
    ) -> Result<Vec<Range<u64>>, Failure> {
        let all: Vec<_> = calls.iter().flatten().collect();
        let MessageColumns { bodies, content_types, headers, .. } = MessageColumns::new(&all);
        let sql = "select millpond._call_publish($1, $2, $3, $4, $5)";
        // All publishes to a topic need the same lock, so none would gain by running alone.
        let allowance = allowance.with_patience(Allowance::USUAL.patience);
        let parameters: &Parameters = &[LOCK_TIMEOUT, topic, &bodies, &content_types, &headers];
        let rows = database.pool.run_with(allowance, sql, parameters).await;
        let mut next =
            value::<i64>(&rows.map_err(|failure| name_message_at_fault(failure, &all))?)? as u64;
        database.waiters.wake_topic(topic);
        let offsets = calls.iter().map(|messages| {
            next += messages.len() as u64;
            next - messages.len() as u64..next
        });
        Ok(offsets.collect())
    }
}

/// Reads the result of a poll or a read from rows of the SQL type `_event`.
fn events_from(rows: &[Row]) -> Result<Events> {
    let mut events = Events::default();
    let Some((head, rows)) = rows.split_first() else { return Ok(events) };
    events.next = head.get::<_, Option<i64>>(0).map(|next| next as u64);
    events.skipped = head.get::<_, i64>(1) as u64;
    for row in rows {
        let receipt = row.get::<_, Option<String>>(5).unwrap_or_default();
        let place = (row.get(0), row.get(1));
        let mut event = columns::event(place, row.get(2), row.get(3), row.get(4), receipt)?;
        event.attempt = row.get::<_, Option<i32>>(6).unwrap_or_default() as u32;
        events.messages.push(event);
    }
    Ok(events)
}

fn has_anything_to_report(events: &Events) -> bool {
    !events.messages.is_empty() || events.skipped > 0
}

/// Returns a seek as the `kind` and `value` that the SQL functions take.
pub(super) fn seek_parameters(seek: Seek) -> (&'static str, i64) {
    match seek {
        Seek::Start => ("start", 0),
        Seek::Offset(offset) => ("offset", offset.try_into().unwrap_or(i64::MAX)),
        Seek::Time(time) => ("time", time.unix_millis() as i64),
        _ => ("end", 0),
    }
}

/// A group's leased messages that no worker has seen yet. Dropping this releases them.
struct UnseenEvents {
    database: Arc<Database>,
    group: (String, String),
    /// The result of the poll. `None` if there is no such group.
    events: Option<Events>,
}

impl Drop for UnseenEvents {
    fn drop(&mut self) {
        let events = self.events.take().unwrap_or_default().messages;
        let receipts: Vec<_> = events.into_iter().map(|event| event.receipt).collect();
        // If the release fails, the leases lapse.
        if !receipts.is_empty() {
            let database = self.database.clone();
            let (topic, group) = self.group.clone();
            let release = Settlement::Release(Duration::ZERO);
            spawn_clean_up(async move {
                database.settle_events(&topic, &group, (&receipts, false), &release).await
            });
        }
    }
}

impl Database {
    async fn settle_events(
        &self,
        topic: &str,
        group: &str,
        (receipts, is_late): (&[String], bool),
        how: &Settlement,
    ) -> Result<Vec<Outcome>> {
        let SettlementColumns { action, length, error, is_dead, .. } = how.into();
        let receipts: Vec<_> = receipts.iter().map(|receipt| storable(receipt)).collect();
        let sql = "select millpond._call_settle_events($1, $2, $3, $4, $5, $6, $7, $8, $9)";
        let parameters: &Parameters = &[
            LOCK_TIMEOUT,
            &topic,
            &group,
            &receipts,
            &action,
            &length,
            &error,
            &is_dead,
            &is_late,
        ];
        let mut allowance = Allowance::of(Size { messages: receipts.len(), bytes: 0 });
        if matches!(how, Settlement::Extend(..)) {
            allowance.class = Class::Urgent;
        }
        let rows = self.pool.run_with(allowance, sql, parameters).await?;
        if matches!(how, Settlement::Nack(_) | Settlement::Release(_)) {
            self.waiters.wake_topic(topic);
        }
        let outcomes: Vec<&str> = value(&rows)?;
        match outcomes.get(receipts.len()) {
            Some(refusal) => Err(Error::new(ErrorCode::TooLarge, *refusal)),
            None => Ok(outcomes.into_iter().map(outcome).collect()),
        }
    }
}

/// Periodically finds the groups that keep a topic's messages past their retention.
pub async fn watch_overdue(database: Arc<Database>) {
    const INTERVAL: Duration = Duration::from_secs(5);
    /// The task pauses this many times as long as its last statement took, to keep its load low.
    const IDLE_FACTOR: u32 = 100;
    let mut pause = INTERVAL;
    loop {
        tokio::time::sleep(pause).await;
        let began = Instant::now();
        // The maintenance task logs it if the database is unreachable.
        let sql = "select millpond._call_overdue_topics()";
        if let Ok(rows) = database.pool.run_with(Allowance::LONG, sql, &[]).await {
            let topics: Vec<Topic> = rows.iter().flat_map(|row| stored(row.get(0))).collect();
            database.pool.overdue.note_all(&topics);
        }
        pause = (began.elapsed() * IDLE_FACTOR).clamp(INTERVAL, Duration::from_mins(10));
    }
}

impl Postgres {
    pub(super) async fn change_topic(
        &self,
        topic: &str,
        sql: &str,
        parameters: &Parameters<'_>,
    ) -> Result<Topic> {
        let rows = self.run_long(sql, parameters).await?;
        self.database.waiters.wake_topic(topic);
        stored(value(&rows)?)
    }
}

#[async_trait]
impl EventEngine for Postgres {
    async fn publish(&self, topic: &str, messages: Vec<NewMessage>) -> Result<Range<u64>> {
        batcher::submit::<Publishing>(&self.database, topic.into(), messages).await
    }

    async fn poll(
        &self,
        topic: &str,
        group: &str,
        request: Poll,
        mut stop: Stop<'_>,
    ) -> Result<Events> {
        let subject = || Subject::Topic(topic.into(), Some(group.into()), None);
        let waiter = self.database.waiters.join(request.parts().wait, subject);
        let mut creates = request.parts().creates;
        loop {
            let mut unseen = UnseenEvents {
                database: self.database.clone(),
                group: (topic.into(), group.into()),
                events: None,
            };
            // The poll runs in a task of its own, so that its leases are released if the caller
            // leaves.
            let most = request.parts().max as i64;
            let lease = overriding(request.parts().lease);
            let tells_alone = request.parts().reports_skipped_when_empty;
            let polling = tokio::spawn(async move {
                let (topic, group) = &unseen.group;
                let sql = "select * from millpond._call_poll($1, $2, $3, $4, $5, $6, $7)";
                let parameters: &Parameters =
                    &[LOCK_TIMEOUT, topic, group, &creates, &most, &lease, &tells_alone];
                let allowance = Allowance::of(Size { messages: most as usize, bytes: 0 });
                let rows = unseen.database.pool.run_with(allowance, sql, parameters).await?;
                if !rows.is_empty() {
                    unseen.events = Some(events_from(&rows)?);
                }
                Ok(unseen)
            });
            let polled = polling.await.unwrap_or_else(|_| Err(closed()));
            let events = polled.inspect_err(|_| waiter.pass_on())?.events.take();
            let is_deleted = events.is_none();
            let events = events.unwrap_or_default();
            if is_deleted || events.messages.len() == request.parts().max {
                waiter.pass_on();
            }
            if is_deleted
                || has_anything_to_report(&events)
                || !waiter.wait_unless(stop.as_mut()).await
            {
                return Ok(events);
            }
            creates = false;
        }
    }

    async fn read(&self, topic: &str, from: Seek, request: Poll) -> Result<Events> {
        let read = async |from| {
            let (kind, value) = seek_parameters(from);
            let most = request.parts().max as i64;
            let sql = "select * from millpond._call_read($1, $2, $3, $4)";
            events_from(&self.run(sql, &[&topic, &kind, &value, &most]).await?)
        };
        let events = read(from).await?;
        if has_anything_to_report(&events) || request.parts().wait.is_zero() {
            return Ok(events);
        }
        let next = events.next.unwrap_or_default();
        let subject = || Subject::Topic(topic.into(), None, Some(next as i64));
        let waiter = self.database.waiters.join(request.parts().wait, subject);
        while waiter.wait().await {
            let events = read(Seek::Offset(next)).await;
            if events.as_ref().map_or(true, has_anything_to_report) {
                // Wake the next waiter, since every reader at this offset wants the same messages.
                waiter.pass_on();
                return events;
            }
        }
        Ok(events)
    }

    async fn settle_events(
        &self,
        topic: &str,
        group: &str,
        (receipts, is_late): (Vec<String>, bool),
        how: Settlement,
    ) -> Result<Vec<Outcome>> {
        self.database.settle_events(topic, group, (&receipts, is_late), &how).await
    }
}
