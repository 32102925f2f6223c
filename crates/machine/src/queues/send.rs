//! Sends messages to queues, alone or in a commit with acks and nacks.

use std::sync::Arc;

use hashbrown::HashSet;
use millpond_core::check::{MAX_NAME_BYTES, can_run, quote};
use millpond_core::export::Following;
use millpond_core::internal::*;
use millpond_core::{
    Commit, Due, Error, ErrorCode, NewMessage, Outcome, Queue, Result, Sent, Settings, State,
    Timestamp,
};

use super::dedupe_keys::{mark_bound, repeat_of};
use super::fates::Claimed;
use super::memory::ids::Receipt;
use super::replacing::{Replaced, subject_of};
use super::settle::settlement_bound;
use super::transition::waiting_state;
use super::ttl::expiry_under;
use super::turns::Arrival;
use crate::bundles::adding::{MEMBER_BYTES, NewMembers};
use crate::journal::Purpose;
use crate::journal::links::{Follower, Links, Replaceable};
use crate::journal::numbers::{Id, Identity, QueueNumber, Slot};
use crate::journal::record::{Content, Expiry, Flags, Overrides, Record, Status, Wait, bound};
use crate::{Context, Machine};

/// What a new message's links have to know of its send.
struct Sending {
    ticket: u64,
    due: Timestamp,
    /// When the first of the jobs that it replaces was sent, or else now.
    since: Timestamp,
}

/// A queue that a commit sends to or settles on.
struct Touched<'a> {
    name: &'a str,
    /// The queue's number, if it existed before the commit.
    number: Option<QueueNumber>,
    is_target: bool,
}

impl Machine {
    /// Makes a commit's settlements and then its sends, all or none. In that order, an ack can free
    /// an id or room under `max_messages` for a send. If the commit has an idempotency key, call
    /// [`Machine::earlier_answer`] first.
    pub fn commit(&mut self, cx: &mut Context, commit: &Commit) -> Result<Vec<Sent>> {
        match &commit.parts().idempotency_key {
            Some(token) => self.commit_once(cx, commit, token),
            None => self.commit_with(cx, commit, 0, |_, _, _| {}),
        }
    }

    /// Makes a commit, and lets `append` add up to `more_bytes` of records to the same batch.
    pub(crate) fn commit_with(
        &mut self,
        cx: &mut Context,
        commit: &Commit,
        more_bytes: usize,
        append: impl FnOnce(&mut Self, &mut Context, &[Sent]),
    ) -> Result<Vec<Sent>> {
        let count = commit.messages().count();
        for (index, message) in commit.messages().enumerate() {
            let checked = self.policy.check_size(message).and_then(|()| can_run(message, cx.now));
            checked.map_err(|error| error.at(index, count))?;
        }
        let touched = self.queues_of(commit);
        let targets = || touched.iter().filter(|queue| queue.is_target);
        for queue in targets() {
            self.policy.allow(queue.name)?;
        }
        let new_queues = || targets().filter(|queue| queue.number.is_none());
        if let Some(missing) = new_queues().next().filter(|_| commit.parts().needs_queues) {
            return Err(Queue::not_found(missing.name));
        }
        self.check_room_for_queues(new_queues().count())?;
        for number in touched.iter().filter_map(|queue| queue.number) {
            self.catch_up(cx, number)?;
        }

        let settling = commit.parts().settlements.iter().map(|(_, receipt, how)| {
            settlement_bound(how)
                + Receipt::parse(receipt).map_or(0, |it| self.worker_bytes(it.slot))
        });
        let settling: usize = settling.sum();
        if settling > 0 {
            // Reserve before claiming: a lease that is found to be over gets a record that ends it,
            // even though the commit is then refused.
            cx.journal.reserve(settling, Purpose::Drain)?;
        }
        let claimed = self.claim_leases(cx, commit)?;
        self.check_ttls(commit)?;
        let has_bundles = commit.bundles().next().is_some();
        let mut bundles = None;
        let is_capped = |queue: &Touched| {
            let settings = queue.number.map(|number| &self.queues[&number].settings);
            let settings = settings.unwrap_or_else(|| self.policy.defaults_for(queue.name));
            settings.max_messages.finite().is_some()
        };
        if has_bundles || targets().any(is_capped) {
            let foresight = self.foresee(commit, &claimed, cx.now);
            self.check_capacity(commit, &claimed, &foresight)?;
            bundles = has_bundles.then(|| self.plan_bundles(commit, &foresight)).transpose()?;
        }
        let storing = self.storing_bound(commit, cx.now)
            + new_queues().map(|queue| self.creation_bound(queue.name)).sum::<usize>();
        if storing > 0 {
            let heads = bundles.as_ref().map_or(0, |plan| plan.bytes);
            cx.journal.reserve(settling + storing + heads + more_bytes, Purpose::Grow)?;
        } else if more_bytes > 0 {
            cx.journal.reserve(settling + more_bytes, Purpose::Drain)?;
        }

        for Claimed { slot, how, .. } in claimed {
            self.settle_slot(cx, slot, how).expect("a commit extends nothing");
        }
        if let Some(plan) = bundles {
            self.begin_bundles(cx, plan);
        }
        let mut sent = Vec::with_capacity(count);
        let mut members = None;
        for (name, messages) in &commit.parts().sends {
            let queue = (self.find_or_create(cx, name), &**name);
            sent.extend(messages.iter().map(|it| self.store(cx, queue, it, commit, &mut members)));
        }
        self.write_members(cx, members);
        append(self, cx, &sent);
        for Touched { name, number, .. } in touched {
            self.after_change(cx, number.unwrap_or_else(|| self.number_of(name)));
        }
        Ok(sent)
    }

    /// Returns each queue that a commit names once, in the order of their names.
    fn queues_of<'a>(&self, commit: &'a Commit) -> Vec<Touched<'a>> {
        let touched = |name: &'a String, is_target| Touched { name, number: None, is_target };
        let targets = commit.parts().sends.iter().map(|(name, _)| touched(name, true));
        let sources = commit.parts().settlements.iter().map(|(name, ..)| touched(name, false));
        let mut queues: Vec<_> = targets.chain(sources).collect();
        queues.sort_unstable_by_key(|queue| (queue.name, !queue.is_target));
        queues.dedup_by_key(|queue| queue.name);
        queues.iter_mut().for_each(|queue| queue.number = self.find(queue.name));
        queues
    }

    /// Returns the bytes to reserve for a commit's messages. A duplicate needs none, so a repeated
    /// send is answered even on a full disk. But if the commit also settles, every message counts,
    /// since an ack could free its id, and so it does if it replaces.
    fn storing_bound(&self, commit: &Commit, now: Timestamp) -> usize {
        let frees_ids = !commit.parts().settlements.is_empty()
            || commit.messages().any(|message| message.options().replace);
        let runs = commit.parts().sends.iter().flat_map(|(name, messages)| {
            let queue = move || self.find(name).filter(|_| !frees_ids);
            let is_known = move |id: &str| {
                let slot = queue().and_then(|queue| self.lookup(queue, id));
                slot.is_some_and(|slot| self.holds_its_id(slot, commit, now))
            };
            let is_marked = move |key: &str| {
                queue().and_then(|it| self.mark_of(it, key, commit, now)).is_some()
            };
            messages.iter().filter(move |message| {
                !message.parts().id.as_deref().is_some_and(is_known)
                    && !message.options().dedupe_key.as_deref().is_some_and(is_marked)
            })
        });
        let bounds = runs.map(|message| {
            let options = message.options();
            // A chosen id may need a record that removes or renames a finished message which has it.
            // A replaced job is canceled, and told the id of its successor.
            bound::stored(message)
                + usize::from(message.chosen_id().is_some()) * bound::MOVE
                + usize::from(options.replace) * (2 * bound::MOVE + MAX_NAME_BYTES)
                + usize::from(options.bundle.is_some()) * MEMBER_BYTES
                + options.dedupe_key.as_deref().map_or(0, mark_bound)
        });
        bounds.sum()
    }

    /// Finds each message that the commit settles. Fails if a lease is lost, or if two spellings of
    /// one receipt name a message twice.
    fn claim_leases<'a>(
        &mut self,
        cx: &mut Context,
        commit: &'a Commit,
    ) -> Result<Vec<Claimed<'a>>> {
        if commit.parts().settlements.is_empty() {
            return Ok(Vec::new());
        }
        let mut seen = HashSet::new();
        let all = commit.settlements_in_order().into_iter().map(|(name, text, how)| {
            let receipt = Receipt::parse(text)?;
            let claimed = self.find(name).ok_or(Outcome::Gone).and_then(|number| {
                self.claim(cx, number, receipt, commit.parts().is_late)
                    .inspect_err(|_| self.after_change(cx, number))
            });
            let slot = claimed.map_err(|outcome| {
                let why =
                    if outcome == Outcome::Gone { "its message is gone" } else { "it is over" };
                let message = format!(
                    "the lease of receipt {} in queue {name:?} is not held, as {why}; \
                     nothing was changed",
                    quote(text)
                );
                Error::new(ErrorCode::LeaseLost, message)
            })?;
            if !seen.insert(slot.0) {
                return Err(Commit::settled_twice(text));
            }
            Ok(Claimed { queue: name, slot, how })
        });
        all.collect()
    }

    /// Returns whether a send with this message's id is a duplicate. How long the message is kept
    /// plays no part, unless the commit sets `dedupes_kept_ids`.
    pub(crate) fn holds_its_id(&self, slot: Slot, commit: &Commit, now: Timestamp) -> bool {
        let entry = &self.entries[slot];
        match entry.state {
            _ if commit.parts().dedupes_kept_ids => true,
            State::Canceled => false,
            State::Done if !entry.flags.has(Flags::CHOSEN_ID) => false,
            State::Done | State::Dead => {
                // If the clock was set back, `finished_at` may lie in the future. So the window
                // extends both ways from it.
                let finished_at = self.shown_time(slot);
                let apart = now.since(finished_at).max(finished_at.since(now));
                apart < self.settings_of(slot).dedupe_window
            }
            _ => true,
        }
    }

    fn store<'a>(
        &mut self,
        cx: &mut Context,
        (queue, queue_name): (QueueNumber, &'a str),
        message: &'a NewMessage,
        commit: &Commit,
        members: &mut Option<NewMembers<'a>>,
    ) -> Sent {
        if let Some(id) = &message.parts().id
            && let Some(slot) = self.lookup(queue, id)
        {
            if self.holds_its_id(slot, commit, cx.now) {
                return SentFields {
                    id: id.clone(),
                    state: self.entries[slot].state,
                    duplicate: true,
                    replaced: false,
                }
                .build();
            }
            self.free_id(cx, slot);
        }
        let dedupe_key = message.options().dedupe_key.as_deref();
        if let Some(mark) = dedupe_key.and_then(|key| self.mark_of(queue, key, commit, cx.now)) {
            return repeat_of(self.first_sent_with(mark).expect("only a mark has such an id"));
        }
        let target = self.queue_mut(queue);
        target.activity().sent += 1;
        let Settings { delay: queue_delay, ttl: queue_ttl, .. } = target.settings;
        let slot = self.entries.vacant();
        let (id, text) = match &message.parts().id {
            Some(id) => (Id::Chosen(id), id.clone()),
            None => {
                self.next_id += 1;
                let identity = Identity::generate(cx.now, self.next_id, slot);
                (Id::Generated(identity), identity.to_uuid())
            }
        };
        let old =
            message.parts().options.as_ref().and_then(|_| self.job_to_replace(queue, message));
        let replaced = old.map(|old| self.replace(cx, old, message, &text));
        let since = replaced.as_ref().map_or(cx.now, |replaced| replaced.since);
        let due = match message.parts().due {
            None => cx.now + queue_delay,
            Some(Due::After(delay)) => cx.now + delay,
            Some(Due::At(time)) => time,
        };
        let due = message.options().max_delay.map_or(due, |most| due.min(since + most)).max(cx.now);
        let mut status = self.first_status(cx, queue, message, due, replaced);
        status.expiry = match message.parts().ttl {
            Some(ttl) => Some(Expiry { at: cx.now + ttl, from: None }),
            None => expiry_under(queue_ttl, cx.now, due),
        };
        let (mut member, mut links) = (None, None);
        if let Some(options) = &message.parts().options {
            let sending = Sending { ticket: status.ticket, due, since };
            links = self.link(cx, queue_name, message, sending);
            member = (options.bundle.as_deref())
                .map(|name| (self.add_member(cx, members, name, (queue_name, id)), name));
        }
        let key = message.parts().key.as_deref();
        let state = status.state;
        let priority = message.parts().priority;
        let overrides =
            Overrides { max_attempts: message.parts().max_attempts, lease: message.parts().lease };
        let record = Record::Stored {
            slot,
            queue,
            id,
            key,
            priority,
            overrides,
            status,
            member,
            links,
            is_copy: false,
        };
        self.emit_with(cx, record, Content::New { message, created_at: cx.now });
        if let (Some(key), Id::Generated(identity)) = (dedupe_key, id) {
            self.mark(cx, queue, key, identity);
        }
        SentFields { id: text, state, duplicate: false, replaced: old.is_some() }.build()
    }

    /// Returns the status of a new message that is due at `due`.
    #[inline]
    fn first_status(
        &mut self,
        cx: &Context,
        queue: QueueNumber,
        message: &NewMessage,
        due: Timestamp,
        replaced: Option<Replaced>,
    ) -> Status<'static> {
        if !message.options().after.is_empty() {
            return Status::new(State::Scheduled, Timestamp::NEVER, self.take_ticket());
        } else if let Some(place) = replaced.and_then(|it| it.place).filter(|_| due == cx.now) {
            return place;
        }
        let mut status = Status::new(waiting_state(due, cx.now), due, self.take_ticket());
        if let (Some(key), State::Ready) = (&message.parts().key, status.state) {
            let queue = &self.queues[&queue];
            if self.is_behind(queue, cx.now) {
                status.state = State::Scheduled;
            } else {
                let line = queue.keys.find(key).map(|key| &queue.keys[key]);
                self.line_up(queue, Arrival::new(key, line), &mut status, cx.now);
            }
        }
        if status.state == State::Scheduled && message.parts().due != Some(Due::At(due)) {
            status.wait = Some(Wait { start: cx.now, end: due });
        }
        status
    }

    /// Ties a new message to the bundles that it follows, and returns its links.
    fn link(
        &mut self,
        cx: &mut Context,
        queue: &str,
        message: &NewMessage,
        Sending { ticket, due, since }: Sending,
    ) -> Option<Arc<Links>> {
        let options = message.options();
        let follower = (!options.after.is_empty()).then(|| Follower {
            bundles: options
                .after
                .iter()
                .map(|it| self.enter_bundle(cx, it, queue, true))
                .collect(),
            ticket,
            takes_any: options.after_any,
            stage: Following::Waiting,
            not_before: due,
            delay: (message.parts().due != Some(Due::At(due))).then(|| due.since(cx.now)),
        });
        let subject = subject_of(message).filter(|_| options.can_be_replaced());
        Links {
            timeout: options.timeout,
            backoff: options.backoff,
            follower: follower.map(Box::new),
            replaceable: subject.map(|subject| Replaceable { subject, since }),
            first_sent: None,
        }
        .shared()
    }
}
