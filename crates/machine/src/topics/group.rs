//! The calls on a topic's groups. [`GroupState`] has the rules, and these calls store the results.

use std::sync::Arc;

use millpond_core::cause::NACKED;
use millpond_core::internal::*;
use millpond_core::{Caps, GroupChange, Outcome, Poll, Result, Settlement, Timestamp};

use super::group_state::{EventLease, GroupState};
use super::registry::Extent;
use crate::journal::Purpose;
use crate::journal::numbers::TopicNumber;
use crate::journal::record::{Location, Record};
use crate::journal::topic_record::{Skipped, StoredGroup, TopicRecord};
use crate::queues::memory::ids::Receipt;
use crate::{Context, Machine};

/// A topic's number, and the name of one of its groups.
pub type GroupKey<'a> = (TopicNumber, &'a str);

/// The result of a poll.
#[derive(Default)]
pub struct Polled {
    /// The leases that the poll took, in the order of their offsets.
    pub leases: Vec<EventLease>,
    pub skipped: u64,
    /// Whether nothing was leased because some messages have to go to the dead-letter queue first.
    pub has_dying: bool,
    /// When the next lease or backoff ends. A waiting poll should look again then.
    pub next_due: Option<Timestamp>,
    /// The location of the last record that has to be durable before the poll is answered.
    pub depends_on: Location,
}

impl Machine {
    /// Leases a group's next messages. With `create`, a group that does not exist starts at the
    /// beginning.
    pub fn poll(
        &mut self,
        cx: &mut Context,
        key: GroupKey,
        request: &Poll,
        extent: Extent,
        create: bool,
    ) -> Result<Option<Polled>> {
        let Some(topic) = self.topic_info(key.0) else { return Ok(None) };
        if create && self.group(key).is_none() {
            self.start_group(cx, key, self.retained(key.0, extent).start)?;
        }
        let length = request.parts().lease.unwrap_or(self.policy.default_lease());
        let mut token = self.next_token;
        let resumed_at = self.resumed_at;
        let Some(group) = self.group_mut(key) else { return Ok(None) };
        if let Some(time) = group.awaits_reports_until(resumed_at, cx.now) {
            return Ok(Some(Polled { next_due: Some(time), ..Polled::default() }));
        }
        group.catch_up(cx.now);
        let start = extent.start_for(topic.retention, group.cursor());
        if group.cursor() < start {
            let bytes = group.record_bound(group.missed(start, cx.now) as usize);
            cx.journal.reserve(bytes, Purpose::Drain)?;
            group.skip_to(start, cx.now);
            self.save_group(cx, key);
        }

        let group = self.group_mut(key).expect("it was just found");
        group.give_up_lapsed(request.parts().max);
        if !group.dying.is_empty() {
            return Ok(Some(Polled { has_dying: true, ..Polled::default() }));
        }
        let leases = group.lease((request.parts().max, extent.end), (cx.now, length), &mut token);
        let reports_skipped = request.parts().reports_skipped_when_empty || !leases.is_empty();
        let skipped =
            if reports_skipped { std::mem::take(&mut group.skipped.unreported) } else { 0 };
        let next_due = group.next_due();
        self.next_token = token;
        if !leases.is_empty() {
            self.topics.leases_end =
                self.topics.leases_end.max(cx.now.after(length).unless_never());
        }
        self.save_group_if_room(cx, key);
        let depends_on = self.group(key).expect("it was just found").placement.location;
        Ok(Some(Polled { leases, skipped, has_dying: false, next_due, depends_on }))
    }

    /// Makes the next poll report `skipped` more messages, because the poll that counted them was
    /// not answered.
    pub fn report_again(&mut self, key: GroupKey, skipped: u64) {
        if let Some(group) = self.group_mut(key) {
            group.skipped.unreported += skipped;
        }
    }

    /// Counts as skipped the leased messages that the topic's log turned out not to have.
    pub fn skip_missing(&mut self, cx: &mut Context, key: GroupKey, receipts: &[String]) {
        let last_token = self.next_token;
        let Some(group) = self.group_mut(key) else { return };
        let unreported = group.skipped.unreported;
        for receipt in receipts.iter().flat_map(|text| Receipt::parse(text)) {
            if let Ok(offset) = group.claim(receipt, true, (last_token, cx.now)) {
                group.skip(offset);
            }
        }
        // The poll that leased these messages counts them as skipped in its own answer, so the next
        // poll must not count them again.
        group.skipped.unreported = unreported;
        self.save_group_if_room(cx, key);
    }

    /// Acks, nacks, releases or extends a group's leases. After a nack, the engine has to
    /// dead-letter the messages that the group has given up, which [`Self::dying`] lists.
    pub fn settle_group(
        &mut self,
        cx: &mut Context,
        key: GroupKey,
        (receipts, is_late): (&[String], bool),
        settlement: &Settlement,
    ) -> Result<Vec<Outcome>> {
        let receipts =
            receipts.iter().map(|text| Receipt::parse(text)).collect::<Result<Vec<_>>>()?;
        let last_token = self.next_token;
        let Some(group) = self.group_mut(key) else {
            return Ok(vec![Outcome::Gone; receipts.len()]);
        };
        if settlement.is_ack() {
            cx.journal.reserve(group.record_bound(receipts.len()), Purpose::Drain)?;
        }
        let error: Arc<str> = settlement.error().unwrap_or(NACKED).into();
        let mut extended_to = None;
        let outcomes = receipts.into_iter().map(|receipt| {
            let offset = group.claim(receipt, is_late, (last_token, cx.now))?;
            match settlement {
                Settlement::Ack(_) => group.finish(offset),
                Settlement::Nack(nack) => {
                    group.fail(
                        offset,
                        error.clone(),
                        (nack.parts().delay, nack.parts().dead),
                        cx.now,
                    );
                }
                Settlement::Release(delay) => group.release(offset, *delay, cx.now),
                Settlement::Extend(length, _) => {
                    extended_to =
                        extended_to.max(group.extend(offset, *length, cx.now).unless_never());
                }
            }
            Ok(())
        });
        let outcomes = outcomes.map(|result| result.err().unwrap_or(Outcome::Ok)).collect();
        self.topics.leases_end = self.topics.leases_end.max(extended_to);
        match settlement {
            Settlement::Ack(_) => self.save_group(cx, key),
            _ => self.save_group_if_room(cx, key),
        }
        Ok(outcomes)
    }

    /// Creates a group, unless it exists.
    pub fn start_group(&mut self, cx: &mut Context, key: GroupKey, cursor: u64) -> Result<()> {
        match self.group(key) {
            Some(_) => Ok(()),
            None => self.write_group(cx, key, StoredGroup { cursor, ..StoredGroup::default() }),
        }
    }

    /// Refuses what [`Self::configure_group`] would, so that no topic is created for nothing.
    pub fn check_group_change(&self, topic: &str, name: &str, change: &GroupChange) -> Result<()> {
        if let Some(queue) = change.chosen_queue(topic, name) {
            self.policy.allow(queue)?;
        }
        let group = self.find_topic(topic).and_then(|info| self.group((info.number, name)));
        let old = group.map(|group| group.retries().clone()).unwrap_or_default();
        old.changed(change, topic, name).map(drop)
    }

    /// Changes a group's settings. A group that does not exist is created at the start of the
    /// topic.
    pub fn configure_group(
        &mut self,
        cx: &mut Context,
        key: GroupKey,
        change: &GroupChange,
        extent: Extent,
    ) -> Result<()> {
        let Some(topic) = self.topics.by_number.get(&key.0) else { return Ok(()) };
        let mut stored = match self.group(key) {
            Some(group) => group.to_stored(),
            None => {
                StoredGroup { cursor: self.retained(key.0, extent).start, ..StoredGroup::default() }
            }
        };
        stored.retries = stored.retries.changed(change, &topic.name, key.1)?;
        self.write_group(cx, key, stored)
    }

    /// Raises the group's total of skipped messages to `total`, for an import.
    pub fn restore_skipped(&mut self, cx: &mut Context, key: GroupKey, total: u64) -> Result<()> {
        if let Some(group) = self.group_mut(key) {
            cx.journal.reserve(group.record_bound(0), Purpose::Drain)?;
            group.skipped.total = group.skipped.total.max(total);
            self.save_group(cx, key);
        }
        Ok(())
    }

    /// Moves a group's cursor, voids its receipts and forgets its attempts. It creates the group if
    /// need be.
    pub fn seek(
        &mut self,
        cx: &mut Context,
        key: GroupKey,
        cursor: u64,
        extent: Extent,
    ) -> Result<()> {
        let (Some(topic), Some(group)) = (self.topic_info(key.0), self.group(key)) else {
            return self.start_group(cx, key, cursor);
        };
        // Messages that the group has already missed stay counted. The next poll counts those that
        // are missing from the new cursor on.
        let start = extent.start_for(topic.retention, group.cursor());
        let total = group.skipped.total + group.missed(start.min(cursor), cx.now);
        let stored = StoredGroup {
            cursor,
            retries: group.retries().clone(),
            skipped: Skipped { total, unreported: 0 },
            ..StoredGroup::default()
        };
        self.restart_group(cx, key, stored, Purpose::Drain)
    }

    pub fn delete_group(&mut self, cx: &mut Context, (topic, name): GroupKey) -> Result<()> {
        self.write(cx, Record::Topic(TopicRecord::GroupDeleted { topic, name }), Purpose::Drain)
    }

    /// Moves back the groups that are past `end`, after the tail of a topic's log was lost. Returns
    /// whether there were any.
    pub fn pull_back_cursors(
        &mut self,
        cx: &mut Context,
        topic: TopicNumber,
        end: u64,
    ) -> Result<bool> {
        let mut ahead = Vec::new();
        for (name, group) in &self.topics.by_number[&topic].groups {
            let mut stored = group.stored.clone();
            stored.head = stored.head.filter(|_| stored.cursor < end);
            if let Some(leases) = stored.head.as_mut().and_then(|head| head.leases.as_mut()) {
                leases.count = leases.count.min(end - stored.cursor);
            }
            stored.cursor = stored.cursor.min(end);
            stored.finished.retain(|run| run.start < end);
            for run in &mut stored.finished {
                run.end = run.end.min(end);
            }
            if stored != group.stored {
                ahead.push((name.clone(), stored));
            }
        }
        let has_pulled = !ahead.is_empty();
        for (name, stored) in ahead {
            self.restart_group(cx, (topic, &name), stored, Purpose::Reclaim)?;
        }
        Ok(has_pulled)
    }

    /// Stores new progress for an existing group, and makes the group forget all that `stored` does
    /// not hold.
    fn restart_group(
        &mut self,
        cx: &mut Context,
        key: GroupKey,
        stored: StoredGroup,
        purpose: Purpose,
    ) -> Result<()> {
        self.write(cx, group_record(key, stored), purpose)?;
        let void_token = self.next_token;
        self.group_mut(key).expect("it was just written").resume(void_token);
        Ok(())
    }

    /// Stores a group, which may be new. Does nothing if the topic has been deleted.
    fn write_group(&mut self, cx: &mut Context, key: GroupKey, stored: StoredGroup) -> Result<()> {
        let Some(topic) = self.topics.by_number.get(&key.0) else { return Ok(()) };
        if !topic.groups.contains_key(key.1) {
            Caps::check("groups", topic.groups.len() + 1, self.policy.caps.groups)?;
        }
        self.write(cx, group_record(key, stored), Purpose::Drain)
    }

    /// Stores the group's progress if it has changed, in room that the caller has reserved.
    fn save_group(&mut self, cx: &mut Context, key: GroupKey) {
        if let Some(stored) = self.group(key).and_then(GroupState::to_stored_if_changed) {
            self.emit(cx, group_record(key, stored));
        }
    }

    /// Stores the group's progress, and ignores a full disk. Use it for attempt counts and errors:
    /// losing those is better than failing the reader's call.
    fn save_group_if_room(&mut self, cx: &mut Context, key: GroupKey) {
        if let Some(stored) = self.group(key).and_then(GroupState::to_stored_if_changed) {
            let _ = self.write(cx, group_record(key, stored), Purpose::Drain);
        }
    }

    pub(crate) fn group(&self, (topic, name): GroupKey) -> Option<&GroupState> {
        self.topics.by_number.get(&topic)?.groups.get(name)
    }

    pub(crate) fn group_mut(&mut self, (topic, name): GroupKey) -> Option<&mut GroupState> {
        self.topics.by_number.get_mut(&topic)?.groups.get_mut(name)
    }
}

pub(crate) fn group_record((topic, name): GroupKey<'_>, stored: StoredGroup) -> Record<'_> {
    Record::Topic(TopicRecord::Group { topic, name, stored: stored.into() })
}
