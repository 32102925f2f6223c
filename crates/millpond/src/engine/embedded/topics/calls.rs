//! The broker's calls on topics.

use std::future::pending;
use std::ops::Range;
use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use millpond_core::Settlement;
use millpond_core::machine::{Polled, TopicNumber};

use super::super::shared::{Shared, now};
use super::super::timer::LONGEST_SLEEP;
use super::super::{Embedded, blocking};
use super::{Found, configure, delete};
use crate::engine::TopicEngine;
use crate::engine::{Stop, unless};
use crate::stage::{instant, wait_until};
use crate::{Events, Group, NewMessage, Outcome, Page, Poll, Result, RetentionChange, Seek, Topic};

impl Embedded {
    fn find_topic(&self, name: &str) -> Result<Option<Found>> {
        self.shared().locked(|state| Ok(state.find_topic(name)))
    }

    async fn find_or_create(&self, name: &str) -> Result<Found> {
        let found = match self.find_topic(name)? {
            Some(found) => found,
            None => self.configure_blocking(name, RetentionChange::new()).await?,
        };
        self.shared().record_durable(found.info.location).await?;
        Ok(found)
    }

    /// Where a seek leads. One that cannot succeed creates no topic.
    async fn place(&self, topic: &str, to: Seek) -> Result<(Found, u64)> {
        if matches!(to, Seek::Offset(1..)) && self.find_topic(topic)?.is_none() {
            return Err(Topic::not_found(topic));
        }
        let found = self.find_or_create(topic).await?;
        let cursor = found.log.resolve(to, &found.log.offsets(found.info.retention, now()))?;
        Ok((found, cursor))
    }

    async fn configure_blocking(&self, name: &str, change: RetentionChange) -> Result<Found> {
        let (shared, name) = (self.0.shared.clone(), name.to_owned());
        blocking(move || configure(&shared, &name, &change)).await
    }

    async fn describe(&self, name: &str, found: Option<Found>) -> Result<Topic> {
        let topic = found.map(|found| found.describe(self.shared())).transpose()?.flatten();
        self.shared().durably(|_| topic.ok_or_else(|| Topic::not_found(name))).await
    }

    /// The offsets that the topic keeps, by its retention as that is now. `None` if it has been deleted.
    fn retained(&self, found: &Found) -> Result<Option<Range<u64>>> {
        let info = self.shared().locked(|state| Ok(state.machine.topic_info(found.info.number)))?;
        Ok(info.map(|info| found.log.offsets(info.retention, now())))
    }

    async fn deliver(&self, found: &Found, group: &str, polled: Polled) -> Result<Events> {
        let Polled { leases, skipped, depends_on, .. } = polled;
        let runs =
            leases.chunk_by(|a, b| a.0 + 1 == b.0).map(|run| run[0].0..run[0].0 + run.len() as u64);
        let runs = runs.collect();
        let mut unseen =
            Unseen { shared: self.shared(), topic: found.info.number, group, leases, skipped };
        let fetched = found.log.load(runs).await?;
        self.shared().record_durable(depends_on).await?;

        let (mut events, mut answer) = (fetched.events.into_iter().peekable(), Events::default());
        let mut missing = Vec::new();
        for (offset, receipt) in
            unseen.leases.extract_if(.., |(offset, _)| *offset < fetched.stopped_at)
        {
            match events.next_if(|event| event.offset == offset) {
                Some(mut event) => {
                    event.receipt = receipt;
                    answer.messages.push(event);
                }
                None => missing.push(receipt),
            }
        }
        // A repair left a gap, or retention took them just now.
        answer.skipped = std::mem::take(&mut unseen.skipped) + missing.len() as u64;
        unseen.settle(&missing, &Settlement::Ack);
        Ok(answer)
    }
}

/// Leases that no worker has seen. They go back when this is dropped.
struct Unseen<'a> {
    shared: &'a Shared,
    topic: TopicNumber,
    group: &'a str,
    leases: Vec<(u64, String)>,
    /// Likewise, the next poll has to tell of these.
    skipped: u64,
}

impl Unseen<'_> {
    /// If this fails, the leases lapse.
    fn settle(&self, receipts: &[String], how: &Settlement) {
        if !receipts.is_empty() {
            let group = (Some(self.topic), self.group);
            let _ = self.shared.locked(|state| {
                state.run(|machine, cx| machine.settle_group(cx, group, receipts, how))
            });
        }
    }
}

impl Drop for Unseen<'_> {
    fn drop(&mut self) {
        let receipts: Vec<_> = self.leases.drain(..).map(|(_, receipt)| receipt).collect();
        self.settle(&receipts, &Settlement::Release(Duration::ZERO));
        if self.skipped > 0 {
            let _ = self.shared.locked(|state| {
                state.machine.report_again((self.topic, self.group), self.skipped);
                Ok(())
            });
        }
    }
}

#[async_trait]
impl TopicEngine for Embedded {
    async fn publish(&self, topic: &str, messages: Vec<NewMessage>) -> Result<Range<u64>> {
        let checked = self.shared().begin_growing(|state| {
            state.machine.check_publish(topic, &messages)?;
            state.check_room_for_topics()
        });
        checked.await?.0?;
        loop {
            let found = self.find_or_create(topic).await?;
            found.log.prepare_for(&messages).await;
            // Otherwise it was deleted just now, and this is the first use of the next.
            if let Some(offsets) =
                found.log.append(messages.iter().zip(std::iter::repeat(now())), None)?
            {
                found.note_write(self.shared());
                return found.log.durable().await.map(|()| offsets);
            }
        }
    }

    async fn poll(&self, topic: &str, group: &str, request: Poll) -> Result<Events> {
        self.poll_until(topic, group, request, pin!(pending())).await
    }

    async fn poll_until(
        &self,
        topic: &str,
        group: &str,
        request: Poll,
        mut stop: Stop<'_>,
    ) -> Result<Events> {
        let deadline = instant() + request.wait;
        let mut create = request.creates;
        let found =
            if create { Some(self.find_or_create(topic).await?) } else { self.find_topic(topic)? };
        let Some(found) = found else { return Ok(Events::default()) };
        let waiter = found.log.waiters.join(group);
        while let Some(offsets) = self.retained(&found)? {
            let polled = self.shared().locked(|state| {
                state.run(|machine, cx| {
                    machine.poll(cx, (found.info.number, group), &request, offsets, create)
                })
            })?;
            // Waiting must not bring back a group that was deleted meanwhile.
            let Some(polled) = polled else { break };
            create = false;
            if !polled.leases.is_empty() || polled.skipped > 0 || instant() >= deadline {
                return self.deliver(&found, group, polled).await;
            }
            let lease_end =
                polled.next_due.map(|due| instant() + due.since(now()).min(LONGEST_SLEEP));
            let woken = wait_until(lease_end.unwrap_or(deadline).min(deadline), waiter.woken());
            if unless(stop.as_mut(), woken).await.is_none() {
                break;
            }
        }
        Ok(Events::default())
    }

    async fn read(&self, topic: &str, from: Seek, request: Poll) -> Result<Events> {
        let deadline = instant() + request.wait;
        let found = self.find_topic(topic)?.ok_or_else(|| Topic::not_found(topic))?;
        let mut from = from;
        loop {
            let published = found.log.waiters.next_event();
            let offsets = self.retained(&found)?.ok_or_else(|| Topic::not_found(topic))?;
            let wanted = found.log.resolve(from, &offsets)?;
            if wanted < offsets.end || instant() >= deadline {
                let start = wanted.max(offsets.start);
                let end = offsets.end.min(start + request.max as u64);
                let fetched = found.log.load(std::iter::once(start..end).collect()).await?;
                let (mut answer, next) = (Events::default(), end.min(fetched.stopped_at));
                answer.skipped = next - wanted - fetched.events.len() as u64;
                (answer.messages, answer.next) = (fetched.events, Some(next));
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
        receipts: Vec<String>,
        how: Settlement,
    ) -> Result<Vec<Outcome>> {
        let settled = self.shared().durably(|state| {
            let found = state.find_topic(topic);
            // A nack makes a message due, an ack makes room, and an extend moves a deadline.
            found.iter().for_each(|found| found.log.waiters.wake(group));
            let group = (found.map(|found| found.info.number), group);
            state.run(|machine, cx| machine.settle_group(cx, group, &receipts, &how))
        });
        settled.await
    }

    async fn seek(&self, topic: &str, group: &str, to: Seek) -> Result<Group> {
        let (found, cursor) = self.place(topic, to).await?;
        let sought = self.shared().durably(|state| {
            found.log.waiters.wake(group);
            state.run(|machine, cx| machine.seek(cx, (found.info.number, group), cursor))
        });
        sought.await?;
        Topic::into_group(self.describe(topic, Some(found)).await?, group)
    }

    async fn start_group(&self, topic: &str, group: &str, at: Seek) -> Result<()> {
        let (found, cursor) = self.place(topic, at).await?;
        let group = (found.info.number, group);
        self.shared().call(|machine, cx| machine.start_group(cx, group, cursor)).await
    }

    async fn delete_group(&self, topic: &str, group: &str) -> Result<Group> {
        let old = Topic::into_group(self.topic(topic).await?, group)?;
        let deleted = self.shared().durably(|state| {
            let found = state.find_topic(topic).ok_or_else(|| Topic::not_found(topic))?;
            found.log.waiters.wake(group);
            state.run(|machine, cx| machine.delete_group(cx, (found.info.number, group)))
        });
        deleted.await.map(|()| old)
    }

    async fn configure_topic(&self, topic: &str, change: RetentionChange) -> Result<Topic> {
        self.describe(topic, Some(self.configure_blocking(topic, change).await?)).await
    }

    async fn delete_topic(&self, topic: &str) -> Result<Topic> {
        let (shared, name) = (self.0.shared.clone(), topic.to_owned());
        blocking(move || delete(&shared, &name)).await
    }

    async fn topic(&self, topic: &str) -> Result<Topic> {
        self.describe(topic, self.find_topic(topic)?).await
    }

    async fn topics(&self, after: Option<&str>, limit: usize) -> Result<Page<Topic>> {
        let (found, next) = self.shared().locked(|state| {
            let names: Vec<_> =
                state.machine.topic_names(after).map(|(name, _)| name).take(limit + 1).collect();
            let found: Vec<_> =
                names.iter().take(limit).filter_map(|name| state.find_topic(name)).collect();
            Ok((found, (names.len() > limit).then(|| names[limit - 1].to_owned())))
        })?;
        let topics = found.iter().filter_map(|found| found.describe(self.shared()).transpose());
        let topics = topics.collect::<Result<_>>()?;
        self.shared().durably(|_| Ok(Page::new(topics, next))).await
    }
}
