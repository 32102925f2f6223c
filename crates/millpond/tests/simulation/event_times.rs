//! Checks that a topic's times follow the clock, and that its retention and seeks follow those
//! times, however the clock has jumped.

use std::time::Duration;

use millpond::internals::simulation::Director;
use millpond::{Event, Poll, Seek, Topic};

use crate::clock::are_of_one_setting;
use crate::world::{Client, Moment, World};

/// Checks the time of an event that was stored between the moments `from` and `to`. It may repeat
/// an earlier event's time that is up to an hour ahead of the clock.
pub fn check_time(world: &World, event: &Event, from: Moment, to: Moment) {
    let fits = |shown| (shown..=shown + Duration::from_hours(1)).contains(&event.created_at);
    let fits = world.clock.borrow().shown(from, to).any(fits);
    assert!(fits, "event {} has the time {}", event.offset, event.created_at);
}

/// Checks a topic's retention and seeks by time. `events` are all that the topic has. Only those
/// after the last event from another setting of the clock are checked.
pub fn audit(Client { world, broker }: &Client, topic: &Topic, events: &[Event]) {
    let name = &topic.name;
    let now = world.now();
    let other = events.iter().rposition(|event| !are_of_one_setting(event.created_at, now));
    let present = &events[other.map_or(0, |at| at + 1)..];
    let Some(last) = present.last() else { return };
    // Retention and seeks do not follow a second step back.
    if world.clock.borrow().may_have_gone_back_twice() {
        return;
    }
    if other.is_some_and(|at| events[at].created_at > now) {
        world.count("topics checked after a jump back");
    }

    let retention = topic.retention;
    let cursors = topic.groups.iter().map(|group| group.cursor);
    let spared_from = cursors.min().filter(|_| !retention.drop_unread).unwrap_or(u64::MAX);
    let is_too_old = |event: &&Event| {
        let age = now.since(event.created_at);
        event.offset < spared_from && retention.retain_for.finite().is_some_and(|most| age >= most)
    };
    let too_old = present.iter().find(is_too_old).map(|event| event.offset);
    assert_eq!(too_old, None, "{name} keeps an event for too long");

    // A seek to the earliest time under this setting may lead to events of another.
    if present[0].created_at < last.created_at {
        let first = present.iter().find(|event| event.created_at >= last.created_at).unwrap();
        let from = Seek::Time(last.created_at);
        let found =
            world.finish_retrying(async || broker.read(name, from, Poll::new().max(1)).await);
        let found = found.unwrap().messages.pop().map(|event| event.offset);
        assert_eq!(found, Some(first.offset), "a seek in {name} to {}", last.created_at);
    }
}
