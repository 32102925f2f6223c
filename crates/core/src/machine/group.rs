//! A topic's groups. Only the cursor is stored: after a restart, all from there on comes again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::ids::Receipt;
use super::record::{Location, Placement, bound};
use super::topic_record::TopicRecord;
use super::topics::TopicNumber;
use super::{Context, Machine, Purpose, Record};
use crate::check::MAX_OUTSTANDING;
use crate::{Limit, Outcome, Poll, Result, Settlement, Timestamp};

pub struct GroupState {
    /// The lowest offset that is not acked.
    pub cursor: u64,
    pub placement: Placement,
    /// The lowest offset that has not been delivered.
    next: u64,
    /// Those in between that are not acked.
    outstanding: BTreeMap<u64, Outstanding>,
    /// The same, by when they can be delivered again.
    due: BTreeSet<(Timestamp, u64)>,
    /// Receipts with tokens up to this one are from before the last seek or restart.
    void_token: u64,
    /// Skipped by a poll whose caller never heard of it.
    unreported: u64,
}

struct Outstanding {
    /// `None` once it is nacked.
    token: Option<u64>,
    due: Timestamp,
    length: Limit<Duration>,
}

/// What a poll got.
#[derive(Default)]
pub struct Polled {
    /// Offsets in order, and their receipts.
    pub leases: Vec<(u64, String)>,
    pub skipped: u64,
    /// When a lease ends, and with it the wait of a poll that got nothing.
    pub next_due: Option<Timestamp>,
    /// The answer rests on the records up to here.
    pub depends_on: Location,
}

impl GroupState {
    pub fn new(cursor: u64, void_token: u64) -> Self {
        let (placement, outstanding, due) = Default::default();
        Self { cursor, placement, next: cursor, outstanding, due, void_token, unreported: 0 }
    }

    pub fn resume(&mut self) {
        self.next = self.cursor;
    }

    fn lowest_unacked(&self) -> u64 {
        self.outstanding.keys().next().copied().unwrap_or(self.next)
    }

    fn put(&mut self, offset: u64, outstanding: Outstanding) {
        self.remove(offset);
        self.due.insert((outstanding.due, offset));
        self.outstanding.insert(offset, outstanding);
    }

    fn remove(&mut self, offset: u64) {
        if let Some(old) = self.outstanding.remove(&offset) {
            self.due.remove(&(old.due, offset));
        }
    }

    /// Moves past what retention has dropped, and counts it. A worker that holds a message has it
    /// already, and may still ack it.
    fn skip_to(&mut self, start: u64, now: Timestamp) -> u64 {
        let due = self.due.iter().take_while(|(due, _)| *due <= now).map(|(_, offset)| *offset);
        let lost: Vec<u64> = if self.cursor < start {
            due.filter(|offset| *offset < start).collect()
        } else {
            vec![]
        };
        lost.iter().for_each(|offset| self.remove(*offset));
        let never_delivered = start.saturating_sub(self.next);
        self.next += never_delivered;
        lost.len() as u64 + never_delivered + std::mem::take(&mut self.unreported)
    }

    /// The length of the lease that `token` names, if that is still held.
    fn claim(
        &mut self,
        offset: u64,
        token: u64,
        last_token: u64,
        now: Timestamp,
    ) -> Result<Limit<Duration>, Outcome> {
        let issued = last_token.wrapping_sub(self.void_token);
        let is_ours = (1..=issued).contains(&token.wrapping_sub(self.void_token));
        match self.outstanding.get_mut(&offset) {
            Some(held) if held.token != Some(token) => Err(Outcome::LeaseLost),
            Some(held) if held.due > now => Ok(held.length),
            // For good, even if the clock steps back.
            Some(held) => {
                held.token = None;
                Err(Outcome::LeaseLost)
            }
            None if is_ours && offset < self.next => Err(Outcome::Gone),
            None => Err(Outcome::LeaseLost),
        }
    }
}

impl Machine {
    /// Leases messages among the topic's `offsets`: those whose lease is over, and then new ones.
    /// With `create`, a group that does not exist starts at the beginning.
    pub fn poll(
        &mut self,
        cx: &mut Context,
        (topic, name): (TopicNumber, &str),
        request: &Poll,
        offsets: Range<u64>,
        create: bool,
    ) -> Result<Option<Polled>> {
        if create {
            self.start_group(cx, (topic, name), offsets.start)?;
        }
        let length = request.lease.unwrap_or(self.policy.default_lease());
        let mut token = self.next_token;
        let Some(group) = self.group_mut(topic, name) else { return Ok(None) };
        if group.cursor < offsets.start {
            cx.journal.reserve(bound::TOPIC_RECORD, Purpose::Drain)?;
        }
        let skipped = group.skip_to(offsets.start, cx.now);

        let due = group.due.iter().take_while(|(due, _)| *due <= cx.now).take(request.max);
        let mut leased: Vec<u64> = due.map(|(_, offset)| *offset).collect();
        leased.sort_unstable();
        let room = (request.max - leased.len()).min(MAX_OUTSTANDING - group.outstanding.len());
        let fresh = group.next..offsets.end.clamp(group.next, group.next + room as u64);
        group.next = fresh.end;
        let leases = leased.into_iter().chain(fresh).map(|offset| {
            token = token.wrapping_add(1);
            group
                .put(offset, Outstanding { token: Some(token), due: cx.now.after(length), length });
            (offset, Receipt::of_offset(offset, token).to_text())
        });
        let leases = leases.collect();
        let next_due = group.due.first().and_then(|(due, _)| due.unless_never());
        self.next_token = token;
        let depends_on = self.save_cursor(cx, topic, name);
        Ok(Some(Polled { leases, skipped, next_due, depends_on }))
    }

    /// Creates a group, unless it exists.
    pub fn start_group(
        &mut self,
        cx: &mut Context,
        (topic, name): (TopicNumber, &str),
        cursor: u64,
    ) -> Result<()> {
        if self.topic_info(topic).is_some() && self.group_mut(topic, name).is_none() {
            let record = TopicRecord::Group { topic, name, cursor };
            self.write_topic_record(cx, record, Purpose::Drain)?;
        }
        Ok(())
    }

    /// Has the next poll tell of messages that were skipped.
    pub fn report_again(&mut self, (topic, name): (TopicNumber, &str), skipped: u64) {
        self.group_mut(topic, name).into_iter().for_each(|group| group.unreported += skipped);
    }

    pub fn settle_group(
        &mut self,
        cx: &mut Context,
        (topic, name): (Option<TopicNumber>, &str),
        receipts: &[String],
        settlement: &Settlement,
    ) -> Result<Vec<Outcome>> {
        let receipts =
            receipts.iter().map(|text| Receipt::parse(text)).collect::<Result<Vec<_>>>()?;
        let last_token = self.next_token;
        let Some((topic, group)) =
            topic.and_then(|topic| Some((topic, self.group_mut(topic, name)?)))
        else {
            return Ok(vec![Outcome::Gone; receipts.len()]);
        };
        if *settlement == Settlement::Ack {
            cx.journal.reserve(bound::TOPIC_RECORD, Purpose::Drain)?;
        }
        let outcomes = receipts.into_iter().map(|receipt| {
            let (offset, token) = (receipt.offset(), receipt.token);
            let length = group.claim(offset, token, last_token, cx.now)?;
            let retry = |delay| Outstanding { token: None, due: cx.now + delay, length };
            match settlement {
                Settlement::Ack => group.remove(offset),
                Settlement::Nack(nack) => group.put(offset, retry(nack.delay.unwrap_or_default())),
                Settlement::Release(delay) => group.put(offset, retry(*delay)),
                Settlement::Extend(new) => {
                    let length = new.unwrap_or(length);
                    group.put(
                        offset,
                        Outstanding { token: Some(token), due: cx.now.after(length), length },
                    );
                }
            }
            Ok(())
        });
        let outcomes = outcomes.map(|result| result.err().unwrap_or(Outcome::Ok)).collect();
        self.save_cursor(cx, topic, name);
        Ok(outcomes)
    }

    /// Moves a group's cursor and voids its receipts. It creates the group if need be.
    pub fn seek(
        &mut self,
        cx: &mut Context,
        (topic, name): (TopicNumber, &str),
        cursor: u64,
    ) -> Result<()> {
        if self.topic_info(topic).is_some() {
            self.write_topic_record(
                cx,
                TopicRecord::Group { topic, name, cursor },
                Purpose::Drain,
            )?;
            let fresh = GroupState::new(cursor, self.next_token);
            let group = self.group_mut(topic, name).expect("just written");
            *group = GroupState { placement: group.placement, ..fresh };
        }
        Ok(())
    }

    pub fn delete_group(
        &mut self,
        cx: &mut Context,
        (topic, name): (TopicNumber, &str),
    ) -> Result<()> {
        self.write_topic_record(cx, TopicRecord::GroupDeleted { topic, name }, Purpose::Drain)
    }

    /// For cursors that outran a log whose tail was lost. True if there were any.
    pub fn pull_back_cursors(
        &mut self,
        cx: &mut Context,
        topic: TopicNumber,
        end: u64,
    ) -> Result<bool> {
        let groups = self.topics.by_number[&topic].groups.iter();
        let ahead: Vec<_> =
            groups.filter(|(_, group)| group.cursor > end).map(|(name, _)| name.clone()).collect();
        for name in &ahead {
            self.write_topic_record(
                cx,
                TopicRecord::Group { topic, name, cursor: end },
                Purpose::Reclaim,
            )?;
            self.group_mut(topic, name).expect("just written").resume();
        }
        Ok(!ahead.is_empty())
    }

    /// Writes the cursor if it has moved, into room that is reserved. Returns where it is stored.
    fn save_cursor(&mut self, cx: &mut Context, topic: TopicNumber, name: &str) -> Location {
        let group = self.group_mut(topic, name).expect("the caller found it");
        let cursor = group.lowest_unacked();
        if cursor != group.cursor {
            self.emit(cx, Record::Topic(TopicRecord::Group { topic, name, cursor }));
        }
        self.group_mut(topic, name).expect("the caller found it").placement.location
    }

    fn group_mut(&mut self, topic: TopicNumber, name: &str) -> Option<&mut GroupState> {
        self.topics.by_number.get_mut(&topic)?.groups.get_mut(name)
    }
}
