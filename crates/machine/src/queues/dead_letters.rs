//! Moves the jobs that have failed for good to their queue's `dead_letter_queue`.
//!
//! Such a job is dead and *leaving* until the engine has read it from the journal. One batch then
//! stores its copy, and leaves only a trace in the old queue that says where it went.

use hashbrown::HashSet;
use millpond_core::internal::*;
use millpond_core::{Message, NewMessage, Queue, Result, SOURCE_HEADER, State, Story};

use super::reading::why::Inspected;
use super::ttl::expiry_under;
use crate::journal::Purpose;
use crate::journal::links::Membership;
use crate::journal::numbers::{Id, Identity, Slot};
use crate::journal::record::{Content, Flags, Overrides, Record, Status, Wait, bound};
use crate::journal::story::{Part, address_value};
use crate::{Context, Machine, STEP};

/// The most bytes of bodies and stories that one step moves, unless a single job has more.
const STEP_BYTES: usize = 4 << 20;

impl Machine {
    /// Refuses a dead-letter queue that is not allowed, or whose own dead letters lead back to `name`.
    pub(crate) fn check_dead_letter_queue(&self, name: &str, target: &str) -> Result<()> {
        self.allow_queue(target)?;
        let mut seen = HashSet::new();
        let mut next = Some(target);
        while let Some(queue) = next.filter(|queue| seen.insert(*queue)) {
            if queue == name {
                return Err(Queue::dead_letters_come_back(name));
            }
            next = self.settings_for(queue).dead_letter_queue.as_deref();
        }
        Ok(())
    }

    /// Returns the queue that a job would move to. The `[defaults]` can make a queue name itself,
    /// and then it has none.
    pub(crate) fn dead_letter_queue_of(&self, slot: Slot) -> Option<&str> {
        let queue = self.queues.get(&self.entries[slot].queue)?;
        queue.settings.dead_letter_queue.as_deref().filter(|target| **target != *queue.name)
    }

    pub fn has_leaving_jobs(&self) -> bool {
        !self.leaving.is_empty()
    }

    /// Returns a step's worth of the jobs to read and pass to [`Self::move_dead_letters`], each after
    /// the ticket that it got when it died.
    pub fn leaving_jobs(&mut self) -> Vec<(u64, Inspected)> {
        let mut jobs = Vec::new();
        let mut bytes = 0;
        let step: Vec<_> = self.leaving.iter().take(STEP / 4).map(|(a, b)| (*a, *b)).collect();
        for (ticket, slot) in step {
            if !self.queues.contains_key(&self.entries[slot].queue) {
                self.leaving.remove(&ticket);
            } else if bytes < STEP_BYTES {
                bytes += (self.entries[slot].bytes + self.stories.bytes(slot)) as usize;
                jobs.push((ticket, self.inspect_ended(slot)));
            }
        }
        jobs
    }

    /// Moves those of `jobs` that are still leaving. The target's `max_messages` and schema do not
    /// apply. A job stays dead if there is no room for its copy, or for a new queue.
    pub fn move_dead_letters(&mut self, cx: &mut Context, jobs: Vec<(u64, Message)>) -> Result<()> {
        for (ticket, job) in jobs {
            let Some(&slot) = self.leaving.get(&ticket) else { continue };
            let source = self.entries[slot].queue;
            if !self.queues.contains_key(&source) {
                continue;
            }
            let target = self.dead_letter_queue_of(slot).map(String::from);
            if target.is_none_or(|target| self.move_dead_letter(cx, slot, job, &target).is_err()) {
                cx.journal.reserve(bound::MOVE, Purpose::Drain)?;
                let mut status = self.entries[slot].status();
                status.flags.set(Flags::LEAVING, false);
                self.emit(cx, Record::Moved { slot, status });
            }
            self.after_change(cx, source);
        }
        Ok(())
    }

    fn move_dead_letter(
        &mut self,
        cx: &mut Context,
        old: Slot,
        job: Message,
        target: &str,
    ) -> Result<()> {
        match self.find(target) {
            Some(number) => self.catch_up(cx, number)?,
            None => self.check_room_for_queues(1)?,
        }
        let progress = job.progress().cloned();
        let story = Story { attempts: job.attempts().into(), progress, ..Story::default() };
        let bundle = job.bundle().map(String::from);
        let Message { id, body, content_type, mut headers, key, priority, last_error, .. } = job;
        headers
            .insert(SOURCE_HEADER.into(), self.queues[&self.entries[old].queue].name.to_string());
        let parts = MessageParts { body, content_type, headers, key, ..MessageParts::default() };
        let message = &NewMessage::from_parts(parts);
        let member = self.memberships.get(old).map(|it| Membership { is_dead_letter: true, ..*it });
        let copy = bound::stored(message) + last_error.as_ref().map_or(0, String::len);
        // The names are of the job's id, twice, of the target and of the job's bundle.
        let others = 4 * bound::TOPIC_RECORD + bound::story(&story) + self.creation_bound(target);
        cx.journal.reserve(copy + others, Purpose::Grow)?;

        let queue = self.find_or_create(cx, target);
        let slot = self.entries.vacant();
        // The counter is random and not `next_id`, for the reason that `free_id` gives.
        let new_id = match self.lookup(queue, &id) {
            None => Id::Chosen(&id),
            Some(_) => Id::Generated(Identity::generate(cx.now, self.random.u64(..), slot)),
        };
        let address = JobAddressFields { queue: target.into(), id: new_id.to_text() }.build();
        self.tell(cx, old, Part::MOVED_TO, &address_value(&address));
        self.leave_trace(cx, old);

        let mut status = Status::new(State::Ready, cx.now, self.take_ticket());
        status.error = last_error.as_deref();
        status.expiry = expiry_under(self.queues[&queue].settings.ttl, cx.now, cx.now);
        if message.parts().key.is_some() {
            // The job joins its key's line as it falls due, which is at once.
            status.state = State::Scheduled;
            status.wait = Some(Wait { start: cx.now, end: cx.now });
        }
        let record = Record::Stored {
            slot,
            queue,
            id: new_id,
            key: message.parts().key.as_deref(),
            priority,
            overrides: Overrides::default(),
            member: member.zip(bundle.as_deref()),
            links: None,
            status,
            is_copy: false,
        };
        self.emit_with(cx, record, Content::New { message, created_at: job.created_at });
        self.retell(cx, slot, &story);
        self.queue_mut(queue).activity().sent += 1;
        self.after_change(cx, queue);
        Ok(())
    }
}
