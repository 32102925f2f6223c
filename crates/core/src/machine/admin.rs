//! What operators do: configure, pause, delete, cancel, redrive and purge.

use super::entry::{Flags, HELD_FROM};
use super::line::Order;
use super::queue::QueueNumber;
use super::record::{Record, Status, bound};
use super::slab::Slot;
use super::{Context, Machine, Purpose, STEP};
use crate::{Caps, Purge, Queue, Redrive, Result, Settings, SettingsChange, State};

/// The progress of a job that goes through one state's messages a step at a time.
#[derive(Default)]
pub struct Sweep {
    /// How many messages it has changed.
    pub count: u64,
    from: Order,
    /// Held messages go first, since they move forward when their turn comes.
    is_among_held: bool,
    /// The queue and the next ticket when it began. Later arrivals are left alone, so it ends.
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
        let schema = change.applied_to(old)?.schema.filter(|new| old.schema.as_ref() != Some(new));
        schema.map(|name| self.schemas.find(&name)).transpose()?;
        self.update_queue(cx, name, |settings, _| {
            *settings = change.applied_to(settings)?;
            Ok(())
        })
    }

    pub fn set_paused(&mut self, cx: &mut Context, name: &str, pause: bool) -> Result<Queue> {
        self.update_queue(cx, name, |_, paused| {
            *paused = pause;
            Ok(())
        })
    }

    /// Changes a queue's settings and whether it is paused, creating it if need be.
    pub(super) fn update_queue(
        &mut self,
        cx: &mut Context,
        name: &str,
        change: impl FnOnce(&mut Settings, &mut bool) -> Result<()>,
    ) -> Result<Queue> {
        let (number, mut settings, mut paused, purpose) = match self.find(name) {
            Some(number) => {
                // What fell due under the old settings happens under them.
                self.catch_up(cx, number)?;
                let queue = &self.queues[&number];
                (number, queue.settings.clone(), queue.paused, Purpose::Drain)
            }
            None => {
                self.policy.allow(name)?;
                self.check_room_for_queues(1)?;
                (self.next_queue, self.policy.defaults_for(name).clone(), false, Purpose::Grow)
            }
        };
        change(&mut settings, &mut paused)?;
        cx.journal.reserve(bound::queue(name, &settings), purpose)?;
        self.emit(cx, Record::Queue { number, name, paused, settings: Box::new(settings) });
        self.review(cx, number);
        Ok(self.queues[&number].describe())
    }

    pub(super) fn check_room_for_queues(&self, more: usize) -> Result<()> {
        if more == 0 {
            return Ok(());
        }
        let count = self.names.len() - usize::from(self.find(super::answers::QUEUE).is_some());
        Caps::check("queues", count + more, self.policy.caps.queues)
    }

    /// The room that [`Self::find_or_create`] needs.
    pub(super) fn creation_bound(&self, name: &str) -> usize {
        self.find(name).map_or_else(|| bound::queue(name, self.policy.defaults_for(name)), |_| 0)
    }

    pub(super) fn find_or_create(&mut self, cx: &mut Context, name: &str) -> QueueNumber {
        self.find(name).unwrap_or_else(|| {
            let (number, settings) =
                (self.next_queue, self.policy.defaults_for(name).clone().into());
            self.emit(cx, Record::Queue { number, name, paused: false, settings });
            number
        })
    }

    /// Returns the queue as it was.
    pub fn delete_queue(&mut self, cx: &mut Context, name: &str) -> Result<Queue> {
        let number = self.existing(name)?;
        let queue = self.queues[&number].describe();
        cx.journal.reserve(bound::RECORD, Purpose::Reclaim)?;
        self.emit(cx, Record::QueueDeleted { number });
        Ok(queue)
    }

    /// Replaces the queue with an empty twin, which takes the same time and room for any backlog.
    fn purge_all(&mut self, cx: &mut Context, name: &str) -> Result<u64> {
        let old = self.existing(name)?;
        let queue = &self.queues[&old];
        let count = State::ALL.iter().map(|state| queue.line(*state).len() as u64).sum();
        let (paused, settings) = (queue.paused, Box::new(queue.settings.clone()));
        let (number, seen) = (self.next_queue, (queue.asked_at, queue.activity.clone()));
        cx.journal.reserve(bound::RECORD + bound::queue(name, &settings), Purpose::Reclaim)?;
        self.emit(cx, Record::QueueDeleted { number: old });
        self.emit(cx, Record::Queue { number, name, paused, settings });
        let twin = self.queue_mut(number);
        (twin.asked_at, twin.activity) = seen;
        Ok(count)
    }

    pub fn cancel(&mut self, cx: &mut Context, name: &str, ids: &[String]) -> Result<u64> {
        self.for_ids(cx, name, ids, |machine, cx, slot| {
            machine.finish(cx, slot, State::Canceled);
            true
        })
    }

    pub fn redrive_ids(&mut self, cx: &mut Context, name: &str, ids: &[String]) -> Result<u64> {
        self.for_ids(cx, name, ids, |machine, cx, slot| {
            let is_dead = machine.entries[slot].state == State::Dead;
            is_dead && machine.redrive(cx, slot)
        })
    }

    /// Removes those of the named messages that are dead, as a purge would.
    pub fn purge_dead(&mut self, cx: &mut Context, name: &str, ids: &[String]) -> Result<u64> {
        self.for_ids(cx, name, ids, |machine, cx, slot| {
            let is_dead = machine.entries[slot].state == State::Dead;
            if is_dead {
                machine.emit(cx, Record::Removed { slot });
            }
            is_dead
        })
    }

    /// Redrives some of the dead messages that `which` selects by their error. True if there are
    /// more steps.
    pub fn redrive_step(
        &mut self,
        cx: &mut Context,
        name: &str,
        which: &Redrive,
        sweep: &mut Sweep,
    ) -> Result<bool> {
        self.step(cx, name, State::Dead, sweep, |machine, cx, slot| {
            let is_selected = match which {
                Redrive::All => true,
                Redrive::Error(text) => machine.error_contains(slot, text),
                Redrive::ExactError(text) => {
                    machine.entries[slot].error().map_or("", |error| error) == text
                }
                Redrive::Ids(_) => false,
            };
            is_selected && machine.redrive(cx, slot)
        })
    }

    /// Removes some of the messages that `which` selects. True if there are more steps.
    pub fn purge_step(
        &mut self,
        cx: &mut Context,
        name: &str,
        which: &Purge,
        sweep: &mut Sweep,
    ) -> Result<bool> {
        let Purge::State(state) = *which else {
            sweep.count = self.purge_all(cx, name)?;
            return Ok(false);
        };
        self.step(cx, name, state, sweep, |machine, cx, slot| {
            machine.emit(cx, Record::Removed { slot });
            true
        })
    }

    /// Gives a dead message all its attempts again, and no `ttl`, or it might die at once.
    fn redrive(&mut self, cx: &mut Context, slot: Slot) -> bool {
        let mut status = Status { attempts: 0, expires_at: None, ..self.entries[slot].status() };
        status.flags.set(Flags::LAPSED, false);
        let entry = &self.entries[slot];
        if entry.key().is_some() && self.is_behind(&self.queues[&entry.queue], cx.now) {
            (status.state, status.time, status.ticket) =
                (State::Scheduled, cx.now, self.take_ticket());
            self.emit(cx, Record::Moved { slot, status });
        } else {
            self.enqueue(cx, slot, status, cx.now);
        }
        true
    }

    /// Calls `act` on each named message that is not gone, and counts those that it changes.
    fn for_ids(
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
        self.review(cx, number);
        Ok(count)
    }

    fn step(
        &mut self,
        cx: &mut Context,
        name: &str,
        state: State,
        sweep: &mut Sweep,
        act: impl Fn(&mut Self, &mut Context, Slot) -> bool,
    ) -> Result<bool> {
        if sweep.began.is_none() {
            let number = self.existing(name)?;
            self.catch_up(cx, number)?;
            sweep.began = Some((number, self.next_ticket));
            sweep.is_among_held = state == State::Ready;
            sweep.from = if sweep.is_among_held { HELD_FROM } else { Order::default() };
        }
        let Some((number, horizon)) = sweep.began.filter(|(n, _)| self.queues.contains_key(n))
        else {
            return Ok(false);
        };
        let mut slots: Vec<_> = self.walk(number, state, sweep.from).take(STEP + 1).collect();
        let next = slots.get(STEP).map(|slot| self.entries[*slot].order());
        slots.truncate(STEP);
        slots.retain(|slot| {
            let entry = &self.entries[*slot];
            let in_line = entry.place_in_line().filter(|_| state == State::Ready);
            in_line.map_or(entry.ticket(), |(_, place)| place) < horizon
        });
        cx.journal.reserve(slots.len() * bound::MOVE, Purpose::Drain)?;
        sweep.count += slots.iter().filter(|slot| act(self, cx, **slot)).count() as u64;
        self.review(cx, number);
        sweep.from = next.unwrap_or_default();
        Ok(next.is_some() || std::mem::take(&mut sweep.is_among_held))
    }
}
