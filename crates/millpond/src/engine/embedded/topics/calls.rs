//! The embedded engine's side of the broker's calls on topics.

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use millpond_core::Settlement;
use millpond_core::internal::*;
use millpond_machine::{EventLease, Extent, GroupKey, Polled, Receipt};

use super::super::shared::Shared;
use super::super::timer::LONGEST_SLEEP;
use super::super::{Embedded, blocking};
use super::reading::runs_of;
use super::registry::{Found, configure};
use crate::engine::stage::{instant, wait_until};
use crate::engine::{EventEngine, Stop, unless};
use crate::{Events, NewMessage, Outcome, Poll, Result, RetentionChange, Seek, Topic};

impl Embedded {
    pub(super) fn find_topic(&self, name: &str) -> Result<Option<Found>> {
        self.shared().locked(|state| Ok(state.find_topic(name)))
    }

    pub(super) async fn find_or_create(&self, name: &str) -> Result<Found> {
        let found = match self.find_topic(name)? {
            Some(found) => found,
            None => self.configure_blocking(name, RetentionChange::new()).await?,
        };
        self.shared().record_durable(found.info.location).await?;
        Ok(found)
    }

    /// Returns the topic, and the offset that a seek leads to. The topic is created if need be,
    /// unless the seek cannot succeed.
    pub(super) async fn resolve_seek(&self, topic: &str, to: Seek) -> Result<(Found, u64)> {
        if matches!(to, Seek::Offset(1..)) && self.find_topic(topic)?.is_none() {
            return Err(Topic::not_found(topic));
        }
        let found = self.find_or_create(topic).await?;
        let offsets = self.retained(&found)?.unwrap_or_default();
        let cursor = found.log.resolve(to, &offsets, self.now()).await?;
        Ok((found, cursor))
    }

    pub(super) async fn configure_blocking(
        &self,
        name: &str,
        change: RetentionChange,
    ) -> Result<Found> {
        let shared = self.0.shared.clone();
        let name = name.to_owned();
        blocking(move || configure(&shared, &name, &change)).await
    }

    pub(super) async fn describe(&self, name: &str, found: Option<Found>) -> Result<Topic> {
        let topic = found.map(|found| found.describe(self.shared())).transpose()?.flatten();
        self.shared().durably(|_| topic.ok_or_else(|| Topic::not_found(name))).await
    }

    /// Returns the log's extent (its end, and its oldest offsets within the topic's present
    /// retention), or `None` if the topic has been deleted.
    fn extent(&self, found: &Found) -> Result<Option<Extent>> {
        let info = self.shared().locked(|state| Ok(state.machine.topic_info(found.info.number)))?;
        Ok(info.map(|info| found.log.extent(info.retention, self.now())))
    }

    /// Returns the offsets that the topic keeps, or `None` if it has been deleted.
    fn retained(&self, found: &Found) -> Result<Option<Range<u64>>> {
        let Some(extent) = self.extent(found)? else { return Ok(None) };
        self.shared().locked(|state| Ok(Some(state.machine.retained(found.info.number, extent))))
    }

    async fn deliver(&self, found: &Found, group: &str, polled: Polled) -> Result<Events> {
        let Polled { leases, skipped, depends_on, .. } = polled;
        let runs = runs_of(&leases.iter().map(|lease| lease.offset).collect::<Vec<_>>());
        let key = (found.info.number, group);
        let mut unseen = Unseen { shared: self.shared(), key, leases, skipped };
        let fetched = found.log.load(runs).await?;
        self.shared().record_durable(depends_on).await?;

        let mut events = fetched.events.into_iter().peekable();
        let mut answer = Events::default();
        let mut missing = Vec::new();
        for lease in unseen.leases.extract_if(.., |lease| lease.offset < fetched.stopped_at) {
            match events.next_if(|event| event.offset == lease.offset) {
                Some(mut event) => {
                    event.receipt = lease.receipt;
                    event.attempt = lease.attempt;
                    answer.messages.push(event);
                }
                None => missing.push(lease.receipt),
            }
        }
        // Messages are missing if a repair left a gap, or if retention has just removed them.
        answer.skipped = std::mem::take(&mut unseen.skipped) + missing.len() as u64;
        if !missing.is_empty() {
            self.shared().locked(|state| {
                state.run(|machine, cx| machine.skip_missing(cx, key, &missing));
                Ok(())
            })?;
        }
        Ok(answer)
    }
}

/// Leases that no worker has seen. Dropping this releases them.
struct Unseen<'a> {
    shared: &'a Shared,
    key: GroupKey<'a>,
    leases: Vec<EventLease>,
    /// How many skipped messages the next poll has to report, if this poll is not answered.
    skipped: u64,
}

impl Drop for Unseen<'_> {
    fn drop(&mut self) {
        let receipts: Vec<_> = self.leases.drain(..).map(|lease| lease.receipt).collect();
        if !receipts.is_empty() || self.skipped > 0 {
            // If this fails, the leases lapse.
            let _ = self.shared.locked(|state| {
                state.machine.report_again(self.key, self.skipped);
                let release = Settlement::Release(Duration::ZERO);
                state.run(|machine, cx| {
                    machine.settle_group(cx, self.key, (&receipts, true), &release)
                })
            });
        }
    }
}

#[async_trait]
impl EventEngine for Embedded {
    async fn publish(&self, topic: &str, messages: Vec<NewMessage>) -> Result<Range<u64>> {
        let checked = self.shared().begin_growing(|state| {
            state.machine.check_publish(topic, &messages)?;
            state.check_room_for_topics()
        });
        checked.await?.0?;
        loop {
            let found = self.find_or_create(topic).await?;
            found.log.prepare_for(&messages).await;
            // If the append returns `None`, the topic was deleted just now, and the next round
            // creates it again.
            let appended =
                found.log.append(messages.iter().zip(std::iter::repeat(self.now())), None);
            if let Some(offsets) =
                appended.map_err(|error| self.shared().topics.overdue.explain(error))?
            {
                found.note_write(self.shared());
                return found.log.durable().await.map(|()| offsets);
            }
        }
    }

    async fn poll(
        &self,
        topic: &str,
        group: &str,
        request: Poll,
        mut stop: Stop<'_>,
    ) -> Result<Events> {
        let deadline = instant() + request.parts().wait;
        let mut create = request.parts().creates;
        let found =
            if create { Some(self.find_or_create(topic).await?) } else { self.find_topic(topic)? };
        let Some(found) = found else { return Ok(Events::default()) };
        let waiter = found.log.waiters.join(group);
        while let Some(extent) = self.extent(&found)? {
            let polled = self.shared().locked(|state| {
                state.run(|machine, cx| {
                    machine.poll(cx, (found.info.number, group), &request, extent, create)
                })
            })?;
            // Waiting must not bring back a group that was deleted meanwhile.
            let Some(polled) = polled else { break };
            create = false;
            if polled.has_dying {
                if let Err(error) = self.store_dead_letters(&found, group).await {
                    tracing::warn!(
                        "group {group:?} of topic {topic:?} cannot give up a message, and retries it: {error}"
                    );
                }
                continue;
            }
            if !polled.leases.is_empty() || polled.skipped > 0 || instant() >= deadline {
                return self.deliver(&found, group, polled).await;
            }
            let lease_end =
                polled.next_due.map(|due| instant() + due.since(self.now()).min(LONGEST_SLEEP));
            let woken = wait_until(lease_end.unwrap_or(deadline).min(deadline), waiter.woken());
            if unless(stop.as_mut(), woken).await.is_none() {
                break;
            }
        }
        Ok(Events::default())
    }

    async fn read(&self, topic: &str, from: Seek, request: Poll) -> Result<Events> {
        let deadline = instant() + request.parts().wait;
        let found = self.find_topic(topic)?.ok_or_else(|| Topic::not_found(topic))?;
        let mut from = from;
        loop {
            let published = found.log.waiters.next_event();
            let offsets = self.retained(&found)?.ok_or_else(|| Topic::not_found(topic))?;
            let wanted = found.log.resolve(from, &offsets, self.now()).await?;
            if wanted < offsets.end || instant() >= deadline {
                let start = wanted.max(offsets.start);
                let end = offsets.end.min(start + request.parts().max as u64);
                let fetched = found.log.load(std::iter::once(start..end).collect()).await?;
                let mut answer = Events::default();
                let next = end.min(fetched.stopped_at);
                answer.skipped = next - wanted - fetched.events.len() as u64;
                answer.messages = fetched.events;
                answer.next = Some(next);
                return Ok(answer);
            }
            from = Seek::Offset(wanted);
            wait_until(deadline, published).await;
        }
    }

    async fn settle_events(
        &self,
        topic: &str,
        group: &str,
        (receipts, is_late): (Vec<String>, bool),
        how: Settlement,
    ) -> Result<Vec<Outcome>> {
        let (settled, end) = self.shared().begin(|state| {
            let Some(found) = state.find_topic(topic) else {
                for text in &receipts {
                    Receipt::parse(text)?;
                }
                return Ok((vec![Outcome::Gone; receipts.len()], None));
            };
            // A waiting poll has to look again: a nack makes a message due, an ack may let the
            // group lease more, and an extend changes when a lease ends.
            found.log.waiters.wake(group);
            let key = (found.info.number, group);
            let outcomes = state
                .run(|machine, cx| machine.settle_group(cx, key, (&receipts, is_late), &how))?;
            let has_dying =
                matches!(how, Settlement::Nack(_)) && !state.machine.dying(key).is_empty();
            Ok((outcomes, has_dying.then_some(found)))
        })?;
        match settled {
            Ok((outcomes, Some(found))) => {
                let stored = self.store_dead_letters(&found, group).await;
                self.shared().durably(|_| stored.map(|()| outcomes)).await
            }
            settled => self.shared().durable(end).await.and(settled).map(|(outcomes, _)| outcomes),
        }
    }
}
