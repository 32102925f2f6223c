//! Reads one message, with its story and the facts that explain why it is waiting.

use millpond_core::internal::*;
use millpond_core::why::{Facts, MOST_COUNTED};
use millpond_core::{Message, Result, State, Timestamp};

use super::story::UnreadStory;
use super::unread::{Records, Unread};
use crate::journal::numbers::Slot;
use crate::journal::record::Location;
use crate::queues::turns::waits_for_key;
use crate::{Context, Machine};

/// A message and the facts about its wait, before the records have been read.
pub struct Inspected {
    message: Unread,
    story: UnreadStory,
    /// The message that this one waits behind within its key, or the dead member that holds it.
    blocker: Option<Unread>,
    facts: Option<Facts>,
}

impl Inspected {
    /// Returns the locations of the records that are needed to read the message.
    pub fn locations(&self) -> impl Iterator<Item = Location> {
        let messages = std::iter::once(&self.message).chain(&self.blocker);
        messages.flat_map(Unread::locations).chain(self.story.locations())
    }

    pub fn read(self, records: &impl Records) -> Result<Message> {
        let mut message = self.message.read(records)?;
        message.set_story(self.story.read(records)?);
        let blocker = self.blocker.map(|blocker| blocker.read(records)).transpose()?;
        message.waiting = self.facts.map(|facts| facts.explain(&message, blocker.as_ref()).into());
        Ok(message)
    }
}

impl Machine {
    pub fn message(&mut self, cx: &mut Context, name: &str, id: &str) -> Result<Inspected> {
        let number = self.look_at(cx, name)?;
        let slot = self.lookup(number, id).filter(|slot| !self.entries[*slot].is_only_an_id());
        let slot = slot.ok_or_else(|| Message::not_found(name, id))?;
        let waits = matches!(self.entries[slot].state, State::Ready | State::Scheduled);
        let (facts, blocker) = waits.then(|| self.facts(slot, cx.now)).unzip();
        let blocker = blocker.flatten().map(|slot| self.unread(slot));
        Ok(Inspected { blocker, facts, ..self.inspect_ended(slot) })
    }

    /// Returns a message that waits for nothing, with its story.
    pub(crate) fn inspect_ended(&self, slot: Slot) -> Inspected {
        let story = self.unread_story(slot);
        Inspected { message: self.unread(slot), story, blocker: None, facts: None }
    }

    /// Returns the facts about a waiting message, and the message that holds it back.
    fn facts(&self, slot: Slot, now: Timestamp) -> (Facts, Option<Slot>) {
        let entry = &self.entries[slot];
        let queue = &self.queues[&entry.queue];
        let settings = &queue.settings;
        let ahead = queue
            .index(State::Ready)
            .iter()
            .take_while(|other| *other != slot && !self.entries[*other].is_held());
        let mut facts = Facts {
            now,
            paused: queue.paused,
            concurrency: settings.concurrency,
            leased: queue.counts().leased,
            ahead: ahead.take(MOST_COUNTED as usize).count() as u64,
            rate: Facts::used_up(settings.rate, self.rate_opens_at(queue), now),
            key_rate: None,
            asked_at: queue.asked_at,
            awaited: None,
        };
        if let Some((bundle, dead_member)) = self.awaited_bundle(slot) {
            return (Facts { awaited: Some(bundle), ..facts }, dead_member);
        }
        let Some((key, place)) = entry.place_in_line() else { return (facts, None) };
        let line = &queue.keys[key];
        let claims = if entry.is_held() { u64::from(line.offered) + 1 } else { 1 };
        let opens_at = self.key_rate_opens_at(queue, &line.name, claims);
        facts.key_rate = Facts::used_up(settings.key_rate, opens_at, now);
        if !waits_for_key(queue, line, place) {
            return (facts, None);
        }
        facts.ahead = line.ahead_of(place, MOST_COUNTED);
        (facts, line.first_other(place))
    }
}
