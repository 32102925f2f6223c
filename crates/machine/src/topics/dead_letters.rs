//! Turns the messages that a topic's group has given up into jobs in its dead-letter queue.
//!
//! Such a message is *dying* until its job is stored. The engine reads dying messages from the
//! topic's log, and passes them to the machine. One batch then holds both the jobs and the group's
//! progress, so no crash can keep the progress without the jobs.

use millpond_core::internal::*;
use millpond_core::{DEAD_LETTER_HEADERS, Event, NewMessage, Result, State};

use super::group::{GroupKey, group_record};
use crate::journal::Purpose;
use crate::journal::numbers::{Id, Identity};
use crate::journal::record::{Content, Overrides, Record, Status, bound};
use crate::queues::ttl::expiry_under;
use crate::{Context, Machine, STEP};

impl Machine {
    /// Returns up to a step's worth of the offsets that wait for [`Self::dead_letter`], in order.
    pub fn dying(&self, key: GroupKey) -> Vec<u64> {
        let dying = self.group(key).into_iter().flat_map(|group| group.dying.keys());
        dying.take(STEP).copied().collect()
    }

    /// Stores the dying messages at `offsets` as jobs. `events` are those of them that the topic's
    /// log still has, in order. The others count as skipped.
    ///
    /// The queue's `max_messages` and schema do not apply, since a refusal would stop the group.
    pub fn dead_letter(
        &mut self,
        cx: &mut Context,
        key: GroupKey,
        offsets: &[u64],
        events: &[Event],
    ) -> Result<()> {
        let Some(group) = self.group(key) else { return Ok(()) };
        let topic = &self.topics.by_number[&key.0].name;
        // Another call may have dead-lettered some of these messages meanwhile.
        let jobs = events.iter().filter_map(|event| {
            let offset = event.offset;
            let error = group.dying.get(&event.offset)?.clone();
            Some((offset, job_of(event.clone(), (topic, key.1), &error), error))
        });
        let jobs: Vec<_> = jobs.collect();
        let queue = group.retries().shown(topic, key.1).dead_letter_queue;
        let group_bytes = group.record_bound(offsets.len());

        if jobs.is_empty() {
            cx.journal.reserve(group_bytes, Purpose::Drain)?;
        } else {
            match self.find(&queue) {
                Some(number) => self.catch_up(cx, number)?,
                None => self.check_room_for_queues(1)?,
            }
            let sizes = jobs.iter().map(|(_, job, error)| bound::stored(job) + error.len());
            let bytes = group_bytes + self.creation_bound(&queue) + sizes.sum::<usize>();
            cx.journal.reserve(bytes, Purpose::Grow)?;
        }
        for (offset, job, error) in &jobs {
            self.store_failed(cx, &queue, job, error);
            self.group_mut(key).expect("it was just found").finish(*offset);
        }
        let group = self.group_mut(key).expect("it was just found");
        for offset in offsets {
            if group.dying.contains_key(offset) {
                group.skip(*offset);
            }
        }
        let record = group_record(key, group.to_stored());
        self.emit(cx, record);
        if !jobs.is_empty() {
            self.after_change(cx, self.number_of(&queue));
        }
        Ok(())
    }

    /// Refuses a name that is outside `allowed_queues`, unless it is some group's default
    /// dead-letter queue. The exception lets a worker wait on a dead-letter queue before its first
    /// job has created it.
    pub(crate) fn allow_queue(&self, name: &str) -> Result<()> {
        self.policy.allow(name).or_else(|refusal| {
            let topics =
                self.topics.by_number.values().filter(|topic| name.starts_with(&topic.name));
            let mut settings = topics.flat_map(|topic| {
                topic.groups.iter().map(|(group, state)| state.retries().shown(&topic.name, group))
            });
            if settings.any(|settings| settings.dead_letter_queue == name) {
                Ok(())
            } else {
                Err(refusal)
            }
        })
    }

    /// Creates a dead-letter queue if it does not exist, whatever `allowed_queues` says.
    pub fn open_dead_letter_queue(&mut self, cx: &mut Context, name: &str) -> Result<()> {
        self.check_room_for_queues(self.find(name).is_none().into())?;
        cx.journal.reserve(self.creation_bound(name), Purpose::Grow)?;
        self.find_or_create(cx, name);
        Ok(())
    }

    /// Has a group retry its dying messages. Call it when they cannot be read or stored.
    pub fn retry_dying(&mut self, cx: &mut Context, key: GroupKey) {
        let Some(group) = self.group_mut(key) else { return };
        while let Some((offset, error)) = group.dying.pop_first() {
            group.fail(offset, error, (None, Some(false)), cx.now);
        }
    }

    /// Stores a ready job that already has an error, in room that the caller has reserved.
    fn store_failed(&mut self, cx: &mut Context, queue: &str, job: &NewMessage, error: &str) {
        let queue = self.find_or_create(cx, queue);
        let slot = self.entries.vacant();
        self.queue_mut(queue).activity().sent += 1;
        self.next_id += 1;
        let mut status = Status::new(State::Ready, cx.now, self.take_ticket());
        status.error = Some(error);
        status.expiry = expiry_under(self.queues[&queue].settings.ttl, cx.now, cx.now);
        let record = Record::Stored {
            slot,
            queue,
            id: Id::Generated(Identity::generate(cx.now, self.next_id, slot)),
            key: None,
            priority: 0,
            overrides: Overrides::default(),
            status,
            member: None,
            links: None,
            is_copy: false,
        };
        self.emit_with(cx, record, Content::New { message: job, created_at: cx.now });
    }
}

/// Makes the dead-letter job for a topic's message. The job has no chosen id, since the queue would
/// drop it as a duplicate if it knew that id already.
fn job_of(event: Event, (topic, group): (&str, &str), error: &str) -> NewMessage {
    let Event { offset, body, content_type, mut headers, .. } = event;
    let values = [topic.into(), group.into(), offset.to_string(), error.into()];
    headers.extend(DEAD_LETTER_HEADERS.map(String::from).into_iter().zip(values));
    NewMessage::from_parts(MessageParts {
        content_type,
        headers,
        ..NewMessage::new(body).into_parts()
    })
}
