//! Which of a topic's messages one group has leased, failed and finished.
//!
//! Messages are handed out by offset. One that waits out a backoff holds back all later ones, which
//! keeps a lone reader in order. But once the group has finished a later message, it has given up that
//! order, and nothing is held back.
//!
//! The last of several attempts runs alone, so that a message which crashes its worker takes no other
//! to the dead-letter queue. It is all that its poll gets, and other last attempts wait for it.
//!
//! Only a [`StoredGroup`] outlasts a restart. All that it does not show as finished then comes again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::finished::Finished;
use super::ids::Receipt;
use super::late::LONGEST_GRACE;
use super::record::{Placement, bound};
use super::topic_record::{Head, Leases, Skipped, StoredGroup};
use super::transition::LAPSED;
use crate::check::{MAX_NAME_BYTES, MAX_OUTSTANDING};
use crate::group::Retries;
use crate::{Limit, Outcome, Stuck, Timestamp};

/// An error is shown only once the cursor has reached its message, so only the lowest are kept.
const MOST_ERRORS: usize = 64;
const MOST_STORED_RUNS: usize = 64;
/// Each ack looks through this many, if the group has a `max_attempts`.
const MOST_STORED_LEASES: u64 = 1000;

#[derive(Default)]
pub struct GroupState {
    /// What its latest record holds, and where that is.
    pub stored: StoredGroup,
    pub placement: Placement,
    pub skipped: Skipped,
    finished: Finished,
    /// The lowest offset that is neither delivered nor finished.
    next: u64,
    /// Those that are delivered and not finished. Each is also in `timers`, `ready` or `dying`.
    outstanding: BTreeMap<u64, Outstanding>,
    /// By when their lease or their wait ends.
    timers: BTreeSet<(Timestamp, u64)>,
    /// Those that can be delivered again. They stay so even if the clock steps back.
    ready: BTreeSet<u64>,
    /// Those that are on their way to the dead-letter queue, with their errors.
    pub dying: BTreeMap<u64, Arc<str>>,
    /// Those that later messages have to wait for.
    holding_back: BTreeSet<u64>,
    errors: BTreeMap<u64, Arc<str>>,
    /// Receipts with tokens up to this one are from before the last seek or restart.
    void_token: u64,
}

#[derive(Clone, Copy, PartialEq)]
struct Outstanding {
    /// That of its last lease, lapsed or not, until the worker answers.
    token: Option<u64>,
    due: Timestamp,
    length: Limit<Duration>,
    attempt: u32,
}

/// A message that a poll has leased.
pub struct EventLease {
    pub offset: u64,
    pub attempt: u32,
    pub receipt: String,
}

/// Being stored, and starting again.
impl GroupState {
    /// Forgets all that is not stored. Other receipts up to `void_token` no longer count.
    pub fn resume(&mut self, void_token: u64) {
        let (stored, placement) = (std::mem::take(&mut self.stored), self.placement);
        let mut finished = Finished::up_to(stored.cursor);
        stored.finished.iter().for_each(|run| finished.add(run.clone()));
        let (next, skipped, head) = (finished.cursor(), stored.skipped, stored.head.clone());
        *self = Self { stored, placement, skipped, finished, next, void_token, ..Self::default() };
        let Some(Head { attempt, leases, error }) = head else { return };
        let (due, length) = (Timestamp::default(), Limit::Unlimited);
        self.put(next, Outstanding { token: None, due, length, attempt });
        self.errors.extend(error.map(|error| (next, error)));
        if let Some(Leases { count, token, due, length }) = leases {
            for index in 0..count {
                let token = Some(token.wrapping_add(index));
                self.put(next + index, Outstanding { token, due, length, attempt });
            }
            if self.runs_alone(attempt) {
                self.holding_back.insert(next);
            }
        }
        self.next = self.finished.next_open(next + leases.map_or(1, |leases| leases.count));
    }

    pub fn to_stored(&self) -> StoredGroup {
        StoredGroup {
            cursor: self.cursor(),
            retries: self.retries().clone(),
            skipped: self.skipped,
            finished: self.finished.runs().take(MOST_STORED_RUNS).collect(),
            head: self.head().filter(|head| head.attempt > 0),
        }
    }

    /// Leases are stored only under a limit, since each takes a sync. Without them, a message that
    /// crashes the broker's own process would never reach the limit. A lease that is not stored uses
    /// up no attempt.
    fn head(&self) -> Option<Head> {
        let cursor = self.cursor();
        let error = self.errors.get(&cursor).cloned();
        let is_limited = self.retries().max_attempts != Limit::Unlimited;
        let first = *self.outstanding.get(&cursor).filter(|_| is_limited || error.is_some())?;
        let Outstanding { token, due, length, attempt } = first;
        let Some(token) = token.filter(|_| is_limited) else {
            return Some(Head {
                attempt: attempt - u32::from(token.is_some()),
                leases: None,
                error,
            });
        };
        let alike =
            (0..MOST_STORED_LEASES).zip(&self.outstanding).take_while(|(index, (at, it))| {
                let token = Some(token.wrapping_add(*index));
                **at == cursor + index && **it == Outstanding { token, ..first }
            });
        let leases = Leases { count: alike.count() as u64, token, due, length };
        Some(Head { attempt, leases: Some(leases), error })
    }

    /// What to store, if that is worth a record. Acks out of order are worth one only while the
    /// cursor is stuck, since the cursor otherwise passes them soon.
    pub fn news(&self) -> Option<StoredGroup> {
        let (new, old) = (self.to_stored(), &self.stored);
        let is_stuck = new.head.as_ref().is_some_and(|head| head.error.is_some());
        let has_changed =
            (new.cursor, new.skipped, &new.head) != (old.cursor, old.skipped, &old.head);
        (has_changed || (is_stuck && new.finished != old.finished)).then_some(new)
    }

    /// The most that its record can take after `count` more messages are finished.
    pub fn record_bound(&self, count: usize) -> usize {
        const RUN_BYTES: usize = 20;
        const LEASES_BYTES: usize = 40;
        let runs = (self.finished.runs().len() + count + 1).min(MOST_STORED_RUNS);
        let error = self.errors.values().map(|error| error.len()).max().unwrap_or(0);
        bound::TOPIC_RECORD
            + MAX_NAME_BYTES
            + runs * RUN_BYTES
            + LEASES_BYTES
            + error
            + LAPSED.len()
    }
}

/// What it shows.
impl GroupState {
    pub fn cursor(&self) -> u64 {
        self.finished.cursor()
    }

    pub fn retries(&self) -> &Retries {
        &self.stored.retries
    }

    /// `start` is the oldest offset that the topic keeps.
    pub fn stuck(&self, start: u64, now: Timestamp) -> Option<Stuck> {
        let offset = Some(self.cursor()).filter(|cursor| *cursor >= start)?;
        let head = self.outstanding.get(&offset)?;
        let has_lapsed = head.token.is_some() && !self.is_running(offset, head, now);
        let error = if has_lapsed { LAPSED } else { self.errors.get(&offset)? };
        Some(Stuck { offset, attempt: head.attempt, error: error.into() })
    }

    /// How many messages below `start` it has missed, which no poll has counted yet.
    pub fn missed(&self, start: u64, now: Timestamp) -> u64 {
        self.lost(start, now).count() as u64 + self.finished.count_open(self.next..start)
    }

    /// When a lease or a wait ends next.
    pub fn next_due(&self) -> Option<Timestamp> {
        self.timers.first().and_then(|(due, _)| due.unless_never())
    }

    /// Whether its lease or its wait is still running.
    fn is_running(&self, offset: u64, outstanding: &Outstanding, now: Timestamp) -> bool {
        outstanding.due > now && !self.ready.contains(&offset)
    }

    /// A worker that holds a message below `start` has it already, and may still ack it.
    fn lost(&self, start: u64, now: Timestamp) -> impl Iterator<Item = u64> {
        let below = self.outstanding.range(..start);
        below.filter(move |(offset, it)| !self.is_running(**offset, it, now)).map(|(at, _)| *at)
    }
}

/// Polling.
impl GroupState {
    /// If a lease has lapsed through an outage that ended at `resumed_at`, its worker has until this time
    /// to settle it late. The whole group waits, so that no message overtakes that one.
    pub fn awaits_reports_until(&self, resumed_at: Timestamp, now: Timestamp) -> Option<Timestamp> {
        if resumed_at > now || resumed_at + LONGEST_GRACE <= now {
            return None;
        }
        let over = self.timers.iter().take_while(|(due, _)| *due <= now);
        let ends = over.filter_map(|(_, offset)| {
            let Outstanding { token, due, length, .. } = self.outstanding[offset];
            let length = token.and(length.finite())?;
            (due < resumed_at + length).then(|| resumed_at + (2 * length).min(LONGEST_GRACE))
        });
        ends.max().filter(|end| *end > now)
    }

    /// Readies the messages whose lease or wait is over.
    pub fn catch_up(&mut self, now: Timestamp) {
        // A backoff can be longer than its `max` only if the clock has stepped back or the setting
        // was lowered. It must not stop the group for that long.
        let latest = now + self.retries().backoff.max;
        let is_too_long = |offset: &u64| {
            let Outstanding { token, due, .. } = self.outstanding[offset];
            token.is_none() && due > latest && !self.dying.contains_key(offset)
        };
        if self.barrier().is_some_and(|offset| is_too_long(&offset)) {
            for offset in self.holding_back.iter().copied().filter(is_too_long).collect::<Vec<_>>()
            {
                self.put(offset, Outstanding { due: latest, ..self.outstanding[&offset] });
                self.holding_back.insert(offset);
            }
        }
        while let Some(&(due, offset)) = self.timers.first()
            && due <= now
        {
            self.make_ready(offset);
        }
    }

    /// Moves past what retention has dropped, and counts it.
    pub fn skip_to(&mut self, start: u64, now: Timestamp) {
        for offset in self.lost(start, now).collect::<Vec<_>>() {
            self.skip(offset);
        }
        self.note_skipped(self.finished.count_open(self.next..start));
        self.finished.add(self.next..start);
        self.next = self.finished.next_open(self.next);
    }

    /// Gives up those of the next `most` messages whose last lease has lapsed.
    pub fn give_up_lapsed(&mut self, most: usize) {
        for offset in self.ready.iter().take(most).copied().collect::<Vec<_>>() {
            let Outstanding { token, attempt, .. } = self.outstanding[&offset];
            if token.is_some() && self.retries().is_last(attempt) {
                self.give_up(offset, LAPSED.into());
            }
        }
    }

    /// Leases up to `most` messages below `end`. Their tokens follow `token`, which is moved on.
    pub fn lease(
        &mut self,
        (most, end): (usize, u64),
        (now, length): (Timestamp, Limit<Duration>),
        token: &mut u64,
    ) -> Vec<EventLease> {
        let end = self.barrier().map_or(end, |barrier| barrier.min(end));
        let (again, may_go_on) = self.next_retries(most, end);
        let (mut again, mut leases) = (again.into_iter(), Vec::new());
        while leases.len() < most
            && let Some((offset, attempt)) =
                again.next().or_else(|| may_go_on.then(|| self.take_new(end))?)
        {
            if attempt > 1 && self.outstanding[&offset].token.is_some() {
                self.note_error(offset, LAPSED.into());
            }
            *token = token.wrapping_add(1);
            let (token, due) = (*token, now.after(length));
            self.put(offset, Outstanding { token: Some(token), due, length, attempt });
            if self.runs_alone(attempt) {
                self.holding_back.insert(offset);
            }
            let receipt = Receipt::of_offset(offset, token).to_text();
            leases.push(EventLease { offset, attempt, receipt });
        }
        leases
    }

    /// The offsets to deliver again, each with the attempt that this begins, and whether new messages
    /// may follow them in the same poll.
    fn next_retries(&self, most: usize, end: u64) -> (Vec<(u64, u32)>, bool) {
        let (mut again, mut is_one_running) = (Vec::new(), None);
        for &offset in self.ready.range(..end) {
            let attempt = self.outstanding[&offset].attempt.saturating_add(1);
            if again.len() == most {
                break;
            } else if !self.runs_alone(attempt) {
                again.push((offset, attempt));
            } else if !*is_one_running.get_or_insert_with(|| self.is_last_attempt_running()) {
                return (if again.is_empty() { vec![(offset, attempt)] } else { again }, false);
            }
        }
        (again, true)
    }

    /// The next offset that has not been delivered, and its attempt.
    fn take_new(&mut self, end: u64) -> Option<(u64, u32)> {
        let offset = self.next;
        (offset < end && self.outstanding.len() < MAX_OUTSTANDING).then(|| {
            self.next = self.finished.next_open(offset + 1);
            (offset, 1)
        })
    }

    /// Whether it is the last of several.
    fn runs_alone(&self, attempt: u32) -> bool {
        attempt > 1 && self.retries().is_last(attempt)
    }

    fn is_last_attempt_running(&self) -> bool {
        self.outstanding.iter().any(|(offset, it)| {
            it.token.is_some() && self.runs_alone(it.attempt) && !self.ready.contains(offset)
        })
    }

    /// No message after this offset is handed out now.
    fn barrier(&self) -> Option<u64> {
        self.holding_back.range(self.finished.end()..).next().copied()
    }
}

/// Settling. Each call but the first takes an offset that is outstanding.
impl GroupState {
    /// The offset whose lease `receipt` names, if that is still held. A late claim also counts after
    /// the lease has lapsed, until the next attempt begins.
    pub fn claim(
        &mut self,
        receipt: Receipt,
        is_late: bool,
        (last_token, now): (u64, Timestamp),
    ) -> Result<u64, Outcome> {
        let offset = receipt.offset();
        let issued = last_token.wrapping_sub(self.void_token);
        let is_ours = (1..=issued).contains(&receipt.token.wrapping_sub(self.void_token));
        match self.outstanding.get(&offset) {
            Some(held) if held.token != Some(receipt.token) => Err(Outcome::LeaseLost),
            Some(held) if is_late || self.is_running(offset, held, now) => Ok(offset),
            Some(_) => {
                self.make_ready(offset);
                Err(Outcome::LeaseLost)
            }
            None if is_ours && offset < self.next => Err(Outcome::Gone),
            None => Err(Outcome::LeaseLost),
        }
    }

    pub fn finish(&mut self, offset: u64) {
        if let Some(old) = self.outstanding.remove(&offset) {
            self.unlink(offset, old.due);
        }
        self.errors.remove(&offset);
        self.finished.add(offset..offset + 1);
    }

    /// Finishes a message that is no longer in the topic.
    pub fn skip(&mut self, offset: u64) {
        self.finish(offset);
        self.note_skipped(1);
    }

    /// Ends an attempt that has failed. A `delay` sets the message aside, so that later ones go on.
    pub fn fail(
        &mut self,
        offset: u64,
        error: Arc<str>,
        (delay, dead): (Option<Duration>, Option<bool>),
        now: Timestamp,
    ) {
        let old = self.outstanding[&offset];
        if dead.unwrap_or(self.retries().is_last(old.attempt)) {
            return self.give_up(offset, error);
        }
        let delay = delay.filter(|delay| !delay.is_zero());
        let due = now + delay.unwrap_or_else(|| self.retries().wait_after(old.attempt));
        self.put(offset, Outstanding { token: None, due, ..old });
        self.note_error(offset, error);
        if delay.is_none() {
            self.holding_back.insert(offset);
        }
    }

    pub fn release(&mut self, offset: u64, due: Timestamp) {
        let old = self.outstanding[&offset];
        self.put(offset, Outstanding { token: None, due, attempt: old.attempt - 1, ..old });
    }

    /// Returns when the lease now ends.
    pub fn extend(
        &mut self,
        offset: u64,
        length: Option<Limit<Duration>>,
        now: Timestamp,
    ) -> Timestamp {
        let (old, holds_back) = (self.outstanding[&offset], self.holding_back.contains(&offset));
        let length = length.unwrap_or(old.length);
        self.put(offset, Outstanding { due: now.after(length), length, ..old });
        if holds_back {
            self.holding_back.insert(offset);
        }
        now.after(length)
    }

    /// The engine has to read the message before it can become a job.
    fn give_up(&mut self, offset: u64, error: Arc<str>) {
        let old = self.outstanding[&offset];
        self.unlink(offset, old.due);
        self.outstanding.insert(offset, Outstanding { token: None, due: Timestamp::NEVER, ..old });
        self.dying.insert(offset, error);
        self.holding_back.insert(offset);
    }

    fn put(&mut self, offset: u64, new: Outstanding) {
        if let Some(old) = self.outstanding.insert(offset, new) {
            self.unlink(offset, old.due);
        }
        self.timers.insert((new.due, offset));
    }

    fn make_ready(&mut self, offset: u64) {
        self.unlink(offset, self.outstanding[&offset].due);
        self.ready.insert(offset);
    }

    fn unlink(&mut self, offset: u64, due: Timestamp) {
        self.timers.remove(&(due, offset));
        self.ready.remove(&offset);
        self.dying.remove(&offset);
        self.holding_back.remove(&offset);
    }

    fn note_error(&mut self, offset: u64, error: Arc<str>) {
        self.errors.insert(offset, error);
        if self.errors.len() > MOST_ERRORS {
            self.errors.pop_last();
        }
    }

    fn note_skipped(&mut self, count: u64) {
        self.skipped.total += count;
        self.skipped.unreported += count;
    }
}
