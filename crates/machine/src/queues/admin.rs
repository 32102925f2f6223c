//! The operators' calls on a queue: configure, pause, delete, cancel and purge.

use millpond_core::internal::*;
use millpond_core::{Caps, Purge, Queue, Result, Settings, SettingsChange, State};

use super::endings::Ending;
use super::memory::entry::HELD_FROM;
use super::memory::index::SortKey;
use crate::journal::Purpose;
use crate::journal::numbers::{QueueNumber, Slot};
use crate::journal::record::{Record, bound};
use crate::{Context, Machine, STEP};

/// The progress of an operation that goes through one state's messages a step at a time.
#[derive(Clone, Default)]
pub struct Sweep {
    pub is_done: bool,
    /// The sort key at which the next step starts.
    from: SortKey,
    /// Whether the sweep is still among the ready messages that their key holds back. They sort
    /// last but are visited first, since one that is unblocked moves forward in the index and could
    /// otherwise be missed.
    is_among_held: bool,
    /// The queue's number and the next ticket (sequence number) when the sweep began. Messages with
    /// that ticket or a later one are left alone, so that the sweep ends.
    began: Option<(QueueNumber, u64)>,
}

impl Machine {
    pub fn configure(
        &mut self,
        cx: &mut Context,
        name: &str,
        change: &SettingsChange,
    ) -> Result<Queue> {
        let old = self.settings_for(name);
        let Settings { schema, dead_letter_queue, .. } = change.applied_to(old)?;
        if let Some(schema) = schema.filter(|new| old.schema.as_ref() != Some(new)) {
            self.schemas.find(&schema)?;
        }
        if let Some(target) =
            dead_letter_queue.filter(|new| old.dead_letter_queue.as_ref() != Some(new))
        {
            self.check_dead_letter_queue(name, &target)?;
        }
        self.update_queue(cx, name, |settings, _| {
            *settings = change.applied_to(settings)?;
            Ok(())
        })
    }

    /// Configures a queue only if its settings are as `seen`, which is `None` for a queue that does
    /// not exist.
    pub fn configure_if(
        &mut self,
        cx: &mut Context,
        name: &str,
        seen: Option<&Settings>,
        change: &SettingsChange,
    ) -> Result<Option<Queue>> {
        let present = self.find(name).map(|number| &self.queues[&number].settings);
        (present == seen).then(|| self.configure(cx, name, change)).transpose()
    }

    pub fn set_paused(&mut self, cx: &mut Context, name: &str, pause: bool) -> Result<Queue> {
        self.update_queue(cx, name, |_, paused| {
            *paused = pause;
            Ok(())
        })
    }

    /// Changes a queue's settings and whether it is paused, creating it if need be.
    pub(crate) fn update_queue(
        &mut self,
        cx: &mut Context,
        name: &str,
        change: impl FnOnce(&mut Settings, &mut bool) -> Result<()>,
    ) -> Result<Queue> {
        let (number, mut settings, mut paused, purpose) = match self.find(name) {
            Some(number) => {
                // Handle overdue deadlines first, so that the old settings apply to them.
                self.catch_up(cx, number)?;
                let queue = &self.queues[&number];
                (number, queue.settings.clone(), queue.paused, Purpose::Drain)
            }
            None => {
                self.allow_queue(name)?;
                self.check_room_for_queues(1)?;
                (self.next_queue, self.policy.defaults_for(name).clone(), false, Purpose::Grow)
            }
        };
        change(&mut settings, &mut paused)?;
        cx.journal.reserve(bound::queue(name, &settings), purpose)?;
        self.emit(cx, Record::Queue { number, name, paused, settings: Box::new(settings) });
        self.after_change(cx, number);
        Ok(self.queues[&number].describe())
    }

    pub(crate) fn check_room_for_queues(&self, more: usize) -> Result<()> {
        if more == 0 {
            return Ok(());
        }
        let count = self.names.in_order().len()
            - usize::from(self.find(crate::queues::answers::QUEUE).is_some());
        Caps::check("queues", count + more, self.policy.caps.queues)
    }

    /// Returns the bytes to reserve for [`Self::find_or_create`].
    pub(crate) fn creation_bound(&self, name: &str) -> usize {
        self.find(name).map_or_else(|| bound::queue(name, self.policy.defaults_for(name)), |_| 0)
    }

    pub(crate) fn find_or_create(&mut self, cx: &mut Context, name: &str) -> QueueNumber {
        self.find(name).unwrap_or_else(|| {
            let number = self.next_queue;
            let settings = self.policy.defaults_for(name).clone().into();
            self.emit(cx, Record::Queue { number, name, paused: false, settings });
            number
        })
    }

    /// Deletes a queue, and returns its description from just before.
    pub fn delete_queue(&mut self, cx: &mut Context, name: &str) -> Result<Queue> {
        let number = self.look_at(cx, name)?;
        let queue = self.queues[&number].describe();
        cx.journal.reserve(bound::RECORD, Purpose::Reclaim)?;
        self.end_all(cx, number);
        Ok(queue)
    }

    /// Replaces the queue with an empty one that has the same settings, and returns how many
    /// messages it had. That takes the same time and journal space for any backlog.
    fn purge_all(&mut self, cx: &mut Context, name: &str) -> Result<u64> {
        let old = self.look_at(cx, name)?;
        let queue = &self.queues[&old];
        let count = State::ALL.iter().map(|state| queue.index(*state).len() as u64).sum();
        let paused = queue.paused;
        let settings = Box::new(queue.settings.clone());
        let number = self.next_queue;
        let asked_at = queue.asked_at;
        let activity = queue.activity.clone();
        cx.journal.reserve(bound::RECORD + bound::queue(name, &settings), Purpose::Reclaim)?;
        self.end_all(cx, old);
        self.emit(cx, Record::Queue { number, name, paused, settings });
        let replacement = self.queue_mut(number);
        replacement.asked_at = asked_at;
        replacement.activity = activity;
        Ok(count)
    }

    pub fn cancel(&mut self, cx: &mut Context, name: &str, ids: &[String]) -> Result<u64> {
        self.for_ids(cx, name, ids, |machine, cx, slot| {
            machine.end(cx, slot, Ending::Canceled);
            true
        })
    }

    /// Removes those of the named messages that are dead, as a purge would.
    pub fn purge_dead(&mut self, cx: &mut Context, name: &str, ids: &[String]) -> Result<u64> {
        self.for_ids(cx, name, ids, |machine, cx, slot| {
            let is_dead = machine.entries[slot].state == State::Dead;
            if is_dead {
                machine.end(cx, slot, Ending::Purged);
            }
            is_dead
        })
    }

    /// Removes the next step's worth of the messages that `which` selects, and counts them.
    pub fn purge_step(
        &mut self,
        cx: &mut Context,
        name: &str,
        which: &Purge,
        sweep: &mut Sweep,
    ) -> Result<u64> {
        let Purge::State(state) = *which else {
            sweep.is_done = true;
            return self.purge_all(cx, name);
        };
        let slots = self.next_slots(cx, name, state, sweep)?;
        let Some(number) = slots.first().map(|slot| self.entries[*slot].queue) else {
            return Ok(0);
        };
        cx.journal.reserve(slots.len() * bound::MOVE, Purpose::Drain)?;
        for &slot in &slots {
            self.end(cx, slot, Ending::Purged);
        }
        self.after_change(cx, number);
        Ok(slots.len() as u64)
    }

    /// Calls `act` on each named message, unless it is done or canceled, or only its id is kept.
    /// Returns how many times `act` returned true.
    pub(crate) fn for_ids(
        &mut self,
        cx: &mut Context,
        name: &str,
        ids: &[String],
        act: impl Fn(&mut Self, &mut Context, Slot) -> bool,
    ) -> Result<u64> {
        let number = self.existing(name)?;
        self.catch_up(cx, number)?;
        cx.journal.reserve(ids.len() * bound::MOVE, Purpose::Drain)?;
        let changed = ids.iter().filter(|id| {
            let slot = self.lookup(number, id).filter(|slot| !self.entries[*slot].is_gone());
            slot.is_some_and(|slot| act(self, cx, slot))
        });
        let count = changed.count() as u64;
        self.after_change(cx, number);
        Ok(count)
    }

    /// Returns the slots for a sweep's next step, and moves the sweep past them.
    pub(crate) fn next_slots(
        &mut self,
        cx: &mut Context,
        name: &str,
        state: State,
        sweep: &mut Sweep,
    ) -> Result<Vec<Slot>> {
        if sweep.began.is_none() {
            let number = self.look_at(cx, name)?;
            sweep.began = Some((number, self.next_ticket));
            sweep.is_among_held = state == State::Ready;
            sweep.from = if sweep.is_among_held { HELD_FROM } else { SortKey::default() };
        }
        let Some((number, horizon)) = sweep.began.filter(|(n, _)| self.queues.contains_key(n))
        else {
            sweep.is_done = true;
            return Ok(Vec::new());
        };
        let mut slots: Vec<_> = self.walk(number, state, sweep.from).take(STEP + 1).collect();
        let next = slots.get(STEP).map(|slot| self.entries[*slot].sort_key());
        slots.truncate(STEP);
        slots.retain(|slot| {
            let entry = &self.entries[*slot];
            let in_line = entry.place_in_line().filter(|_| state == State::Ready);
            in_line.map_or(entry.ticket(), |(_, place)| place) < horizon
        });
        sweep.from = next.unwrap_or_default();
        sweep.is_done = next.is_none() && !std::mem::take(&mut sweep.is_among_held);
        Ok(slots)
    }
}
