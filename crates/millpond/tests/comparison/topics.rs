//! The random calls on a topic and its groups.
//!
//! A message that retention has dropped stays stored for a while: in a directory until its whole
//! file can go, and on PostgreSQL until the next maintenance. The manual leaves it unspecified
//! whether such a message can be brought back or dead-lettered, so no history tries either.

use millpond::internals::*;
use millpond::*;
use millpond_core::Settlement;

use crate::history::{History, Step, said, ticks};

impl History {
    pub async fn call_on_topic(&mut self) -> Step {
        let broker = self.broker.clone();
        let topic = self.topic.clone();
        let group = self.pick(&["g", "g", "g", "h"]);
        match self.random.u8(..100) {
            0..18 => {
                let bodies = vec!["event"; self.random.usize(1..4)];
                said(format!("publish {bodies:?}"), broker.publish_batch(&topic, bodies).await)
            }
            18..46 => self.poll(group).await,
            46..76 => match self.some_of(&self.event_receipts.clone()) {
                None => self.poll(group).await,
                Some((group, receipts)) => {
                    let claims = self.claims(receipts);
                    let how = self.event_settlement(&group).await;
                    let call = format!("settle {group} {claims:?} {how:?}");
                    said(call, broker.settle_events(&topic, &group, claims, how).await)
                }
            },
            76..82 => {
                let change = self.group_change();
                let call = format!("configure {group} {}", serde_json::json!(change));
                said(call, broker.configure_group(&topic, group, change).await)
            }
            82..84 => {
                let to = self.seek_target().await;
                said(format!("seek {group} {to:?}"), broker.seek(&topic, group, to).await)
            }
            84 => said(format!("delete {group}"), broker.delete_group(&topic, group).await),
            85..88 => {
                let change = self.retention_change().await;
                let call = format!("configure {}", serde_json::json!(change));
                said(call, broker.configure_topic(&topic, change).await)
            }
            88..92 => {
                let from = self.place();
                said(format!("read {from:?}"), broker.read(&topic, from, Poll::new().max(3)).await)
            }
            _ => said("topic", broker.topic(&topic).await),
        }
    }

    async fn poll(&mut self, group: &str) -> Step {
        // A group's dead letters go to one of the history's own queues, which it reads and deletes.
        let change = GroupChange::new().dead_letter_queue(&self.queues[1]);
        if self.broker.group(&self.topic, group).await.is_err() {
            let created = self.broker.configure_group(&self.topic, group, change).await;
            return said(format!("create {group}"), created);
        }
        let mut request = Poll::new().max(self.pick(&[1, 2, 5]));
        if self.one_in(3) {
            request = request.lease(self.length_limit(1..=4));
        }
        let call = format!("poll {group} {request:?}");
        let answer = self.broker.poll(&self.topic, group, request).await;
        let events = answer.iter().flat_map(|events| &events.messages);
        self.event_receipts.extend(events.map(|event| (group.into(), event.receipt.clone())));
        said(call, answer)
    }

    fn group_change(&mut self) -> GroupChange {
        let change = GroupChange::new().dead_letter_queue(&self.queues[1]);
        if self.random.bool() {
            return change.max_attempts(self.pick(&[1.into(), 2.into(), Limit::Unlimited]));
        }
        let min = self.length(0..=2);
        change.backoff(min, min + self.length(0..=2))
    }

    /// Returns the topic, if its retention has dropped any message.
    async fn trimmed_topic(&self) -> Option<Topic> {
        self.broker.topic(&self.topic).await.ok().filter(|topic| topic.start_offset > 0)
    }

    /// Returns a settlement that cannot give up a dropped message.
    async fn event_settlement(&mut self, group: &str) -> Settlement {
        let how = self.settlement();
        let Settlement::Nack(nack) = &how else { return how };
        let Some(topic) = self.trimmed_topic().await else { return how };
        if topic.groups.iter().any(|it| it.name == group && it.cursor < topic.start_offset) {
            return Settlement::Nack(nack.clone().retry_past_limit());
        }
        how
    }

    /// Returns a change that brings back no dropped message. It leaves out `retain_bytes`, which
    /// counts bytes as each engine stores them.
    async fn retention_change(&mut self) -> RetentionChange {
        let mut retain_for = self.length_limit(2..=9);
        let mut drop_unread = self.random.bool();
        if let Some(topic) = self.trimmed_topic().await {
            retain_for = retain_for.min(topic.retention.retain_for);
            drop_unread |= topic.groups.iter().any(|group| group.cursor < topic.start_offset);
        }
        RetentionChange::new().retain_for(retain_for).drop_unread(drop_unread)
    }

    /// Returns a place to which a group can seek without bringing back a dropped message.
    async fn seek_target(&mut self) -> Seek {
        match (self.place(), self.trimmed_topic().await) {
            (Seek::Offset(offset), Some(topic)) if !topic.retention.drop_unread => {
                Seek::Offset(offset.max(topic.start_offset))
            }
            (place, _) => place,
        }
    }

    fn place(&mut self) -> Seek {
        let earlier = self.now.before(ticks(self.random.u32(..8)));
        let offset = self.random.u64(..12);
        self.pick(&[Seek::Start, Seek::End, Seek::Offset(offset), Seek::Time(earlier)])
    }
}
