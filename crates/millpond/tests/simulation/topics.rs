//! The calls on topics, and what their callers know for sure.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use millpond::internals::simulation::Director;
use millpond::{
    Broker, Claims, Event, GroupChange, Limit, Nack, Outcome, Poll, Result, Seek, Timestamp,
};

use crate::body::{self, Serial};
use crate::waiting::{self, Source};
use crate::world::{Answer, Call, Client, Moment, World};
use crate::{dead_letters, event_times};

pub const CALLS: &[Call] = &[
    (80, |client| Box::pin(publish(client))),
    (60, |client| Box::pin(poll(client))),
    (60, |client| Box::pin(settle(client))),
    (15, |client| Box::pin(read(client))),
    (3, |client| Box::pin(move_group(client))),
    (3, |client| Box::pin(configure(client))),
    (2, |client| Box::pin(delete(client))),
];

pub const NAMES: [&str; 2] = ["news", "orders"];
pub const GROUP: &str = "readers";
/// The one topic that is never set to drop unread messages.
const KEEPS_UNREAD: &str = NAMES[1];
/// An upper bound on the bytes that the log adds to a message.
const OVERHEAD_BYTES: u64 = 128;
/// How far past a group's cursor acks surely survive a restart. A restart keeps 64 runs of acked
/// offsets, and this many offsets cannot hold more runs.
const SURELY_KEPT_ACKS: u64 = 128;

#[derive(Default)]
pub struct Topics(BTreeMap<&'static str, Facts>);

/// What callers know for sure about one topic.
#[derive(Default)]
struct Facts {
    /// Every event that may be in the topic.
    published: BTreeMap<Serial, Published>,
    /// The event at each known offset, with the moment since which that is known.
    offsets: BTreeMap<u64, (Serial, Moment)>,
    may_be_deleted: bool,
    /// Whether an import has aimed at the topic since the last audit. Such a topic is not deleted,
    /// since an import into a topic that is deleted meanwhile leaves a gap.
    is_import_target: bool,
    group: GroupFacts,
    audited_at: Moment,
}

struct Published {
    /// The event's place in its batch: how many come before it, and how many after.
    place: (usize, usize),
    sent_at: Moment,
    stored_at: Option<Moment>,
    gone_at: Option<Moment>,
}

/// What callers have learned about a topic's group since the last audit.
#[derive(Default)]
struct GroupFacts {
    first_cursor: u64,
    /// The group's `skipped` at the last audit. It is `None` if there was no group, or if its
    /// cursor was below the topic's start.
    first_skipped: Option<u64>,
    /// The offsets that may have been acked or made dead letters, including those from before the
    /// last audit that are above the cursor.
    acks_tried: BTreeSet<u64>,
    /// The offsets whose acks were confirmed. This includes acks from before the last audit, if
    /// every restart has to keep them.
    acks_confirmed: BTreeSet<u64>,
    leases: Vec<(u64, String)>,
    may_be_moved: bool,
}

impl Topics {
    pub fn forget_unsynced(&mut self) {
        for facts in self.0.values_mut() {
            facts.offsets.retain(|_, (_, since)| *since < facts.audited_at);
            facts.group.acks_confirmed.clear();
        }
    }
}

impl GroupFacts {
    fn cursor_after(&self, acks: &BTreeSet<u64>) -> u64 {
        (self.first_cursor..).find(|offset| !acks.contains(offset)).unwrap()
    }
}

impl Facts {
    fn see(&mut self, world: &World, (offset, serial): (u64, Serial), began: Moment) {
        let now = world.moment();
        let event = self
            .published
            .get_mut(&serial)
            .filter(|event| event.gone_at.is_none_or(|at| at > began));
        event.unwrap_or_else(|| panic!("event {serial} is back")).stored_at.get_or_insert(now);
        if !self.may_be_deleted {
            assert_eq!(
                self.offsets.entry(offset).or_insert((serial, now)).0,
                serial,
                "at offset {offset}"
            );
        }
    }

    fn see_all(&mut self, world: &World, events: &[Event], began: Moment) {
        for event in events {
            self.see(world, (event.offset, body::serial_in(&event.body)), began);
        }
    }
}

fn facts<'a>(world: &'a World, topic: &'static str) -> std::cell::RefMut<'a, Facts> {
    std::cell::RefMut::map(world.topics.borrow_mut(), |topics| topics.0.entry(topic).or_default())
}

/// Records a batch of events that is about to be stored.
pub fn expect(world: &World, topic: &'static str, serials: &[Serial]) {
    let new = |at| Published {
        place: (at, serials.len() - 1 - at),
        sent_at: world.moment(),
        stored_at: None,
        gone_at: None,
    };
    facts(world, topic).published.extend(serials.iter().copied().zip((0..serials.len()).map(new)));
}

pub fn see(world: &World, topic: &str, event: (u64, Serial), began: Moment) {
    world.topics.borrow_mut().0.get_mut(topic).unwrap().see(world, event, began);
}

pub fn claim_for_import(world: &World) -> Option<&'static str> {
    let topic = world.pick(&NAMES);
    let mut facts = facts(world, topic);
    facts.is_import_target = !facts.may_be_deleted;
    facts.is_import_target.then_some(topic)
}

async fn publish(Client { world, broker }: Client) {
    let began = world.moment();
    let topic = world.pick(&NAMES);
    let count = world.pick(&[1, 1, 2, 6]);
    let serials: Vec<_> = (0..count).map(|_| world.moment()).collect();
    world.note(format_args!("publish {serials:?} to {topic}"));
    expect(&world, topic, &serials);
    let answer = world
        .answer(broker.publish_batch(topic, serials.iter().map(|serial| body::of(*serial))).await);
    let mut facts = facts(&world, topic);
    match answer {
        Answer::Done(offsets) => {
            world.note(format_args!("{serials:?} are at {offsets:?}"));
            for event in offsets.zip(serials) {
                facts.see(&world, event, began);
            }
        }
        Answer::Refused => {
            for serial in &serials {
                facts.published.remove(serial);
            }
        }
        Answer::InDoubt => {}
    }
}

async fn poll(client: Client) {
    let topic = client.world.pick(&NAMES);
    let (wait, _sleeper) = waiting::choose(&client.world, Source::Group(topic));
    take(&client, topic, wait).await;
}

/// Polls the topic's group, checks the events against the model, and returns how many there were.
pub async fn take(Client { world, broker }: &Client, topic: &'static str, wait: Duration) -> usize {
    let began = world.moment();
    let (cursor, acked) = {
        let group = &facts(world, topic).group;
        (group.first_cursor, group.acks_confirmed.clone())
    };
    let request = Poll::new().max(5).wait(wait);
    let Answer::Done(got) = world.answer(broker.poll(topic, GROUP, request).await) else {
        return 0;
    };
    let mut facts = facts(world, topic);
    facts.see_all(world, &got.messages, began);
    assert!(got.messages.is_sorted_by(|a, b| a.offset < b.offset), "{topic} is out of order");
    for event in &got.messages {
        let is_open = event.offset >= cursor && !acked.contains(&event.offset);
        assert!(facts.group.may_be_moved || is_open, "{topic} gives {} again", event.offset);
        facts.group.leases.push((event.offset, event.receipt.clone()));
    }
    got.messages.len()
}

async fn settle(Client { world, broker }: Client) {
    let topic = world.pick(&NAMES);
    let (offsets, receipts): (Vec<_>, Vec<_>) =
        facts(&world, topic).group.leases.extract_if(.., |_| !world.one_in(4)).unzip();
    if offsets.is_empty() {
        return;
    } else if world.one_in(16) {
        world.answer(broker.release_events(topic, GROUP, receipts, Duration::ZERO).await);
        return;
    } else if world.one_in(6) {
        let nacks = [Nack::new(), Nack::new().error("boom"), Nack::new().dead()];
        world.note(format_args!("nack {offsets:?} of {topic}"));
        world.answer(broker.nack_events_with(topic, GROUP, receipts, world.pick(&nacks)).await);
        return;
    }
    let receipts = if world.one_in(2) { Claims::Late(receipts) } else { receipts.into() };
    world.note(format_args!("ack {offsets:?} of {topic}"));
    facts(&world, topic).group.acks_tried.extend(&offsets);
    if let Answer::Done(outcomes) = world.answer(broker.ack_events(topic, GROUP, receipts).await) {
        let acked =
            offsets.into_iter().zip(outcomes).filter(|(_, outcome)| *outcome == Outcome::Ok);
        facts(&world, topic).group.acks_confirmed.extend(acked.map(|(offset, _)| offset));
    }
}

async fn read(Client { world, broker }: Client) {
    let began = world.moment();
    let topic = world.pick(&NAMES);
    let recently =
        Timestamp::from_unix_millis(world.now().unix_millis() - world.below(2000) as u64);
    let from = world.pick(&[Seek::Start, Seek::Time(recently), Seek::Time(world.now())]);
    let request = Poll::new().max(20).wait(Duration::from_millis(world.pick(&[0, 0, 500])));
    if let Answer::Done(got) = world.answer(broker.read(topic, from, request).await) {
        facts(&world, topic).see_all(&world, &got.messages, began);
    }
}

async fn move_group(Client { world, broker }: Client) {
    let topic = world.pick(&NAMES);
    facts(&world, topic).group.may_be_moved = true;
    world.answer(match world.pick(&[None, Some(Seek::Start), Some(Seek::End)]) {
        Some(to) => broker.seek(topic, GROUP, to).await,
        None => broker.delete_group(topic, GROUP).await,
    });
}

async fn configure(Client { world, broker }: Client) {
    let topic = world.pick(&NAMES);
    if world.one_in(2) {
        let retention = world.plan.retention().drop_unread(topic != KEEPS_UNREAD);
        world.answer(broker.configure_topic(topic, retention).await);
    } else {
        let most = world.pick(&[Limit::Unlimited, 1.into(), 3.into()]);
        world.answer(
            broker.configure_group(topic, GROUP, GroupChange::new().max_attempts(most)).await,
        );
    }
}

async fn delete(Client { world, broker }: Client) {
    let began = world.moment();
    let topic = world.pick(&NAMES);
    if facts(&world, topic).is_import_target {
        return;
    }
    world.note(format_args!("delete {topic}"));
    facts(&world, topic).may_be_deleted = true;
    facts(&world, topic).group.may_be_moved = true;
    if let Answer::Done(_) = world.answer(broker.delete_topic(topic).await) {
        for event in facts(&world, topic).published.values_mut() {
            event.gone_at =
                event.gone_at.or(event.stored_at.filter(|at| *at < began).map(|_| world.moment()));
        }
    }
}

async fn all_events(broker: &Broker, topic: &str) -> Result<Vec<Event>> {
    Ok(broker.read(topic, Seek::Start, Poll::new().max(10_000)).await?.messages)
}

pub fn audit(client @ Client { world, broker }: &Client) {
    for name in NAMES {
        let dead_letters = dead_letters::take(client, name);
        let topic = world.finish_retrying(async || broker.topic(name).await);
        let events =
            world.finish_retrying(async || all_events(broker, name).await).unwrap_or_default();
        let (start, end) =
            topic.as_ref().map_or((0, 0), |topic| (topic.start_offset, topic.end_offset));
        assert!(events.iter().map(|event| event.offset).eq(start..end), "{name} has a gap");
        if let Some(topic) = &topic {
            event_times::audit(client, topic, &events);
        }
        let shown = topic.and_then(|mut topic| topic.groups.pop());
        dead_letters::check_access(client, name, shown.is_some());

        let mut facts = facts(world, name);
        facts.is_import_target = false;
        if std::mem::take(&mut facts.may_be_deleted) {
            facts.offsets.clear();
        }
        facts.see_all(world, &events, world.moment());
        assert_eq!(
            facts.offsets.range(end..).next(),
            None,
            "{name} ends at {end}, and has lost this"
        );
        let serials: Vec<_> = events.iter().map(|event| body::serial_in(&event.body)).collect();
        for (at, serial) in serials.iter().enumerate() {
            let Published { place: (before, after), sent_at, stored_at, .. } =
                facts.published[serial];
            event_times::check_time(world, &events[at], sent_at, stored_at.unwrap());
            let follows =
                before == 0 || (at == 0 && start > 0) || (at > 0 && serials[at - 1] == serial - 1);
            assert!(
                follows && (after == 0 || serials.get(at + 1) == Some(&(serial + 1))),
                "event {serial} lacks its batch"
            );
        }
        if let Some((_, (dropped, _))) = facts.offsets.range(..start).next_back() {
            let kept: u64 =
                events.iter().map(|event| event.body.len() as u64 + OVERHEAD_BYTES).sum();
            let Published { sent_at, stored_at, .. } = facts.published[dropped];
            let age = world.clock.borrow().greatest_age(sent_at, stored_at.unwrap());
            let is_due = world.plan.retain_bytes.is_some_and(|most| kept >= most)
                || world.plan.retain_for.is_some_and(|longest| age >= longest);
            assert!(is_due, "{name} has dropped event {dropped} too soon");
        }

        let mut group = std::mem::take(&mut facts.group);
        for (offset, serial) in dead_letters {
            assert!(
                facts.published.contains_key(&serial),
                "dead letter {serial} was never published"
            );
            group.acks_tried.insert(offset);
        }
        let (cursor, skipped) =
            shown.as_ref().map_or((0, 0), |shown| (shown.cursor, shown.skipped));
        assert!(cursor <= end, "the cursor of {name} is past its end");
        if !group.may_be_moved {
            let is_spared = name == KEEPS_UNREAD && group.first_skipped.is_some();
            let keeps_all =
                (world.plan.retain_for.is_none() || is_spared) && world.plan.retain_bytes.is_none();
            if keeps_all && is_spared {
                assert!(start <= cursor, "{name} has dropped unread events");
                assert_eq!(Some(skipped), group.first_skipped, "{name} has skipped events");
            }
            assert!(
                cursor >= group.cursor_after(&group.acks_confirmed),
                "{name} has lost acks: its cursor is {cursor}"
            );
            assert!(
                !keeps_all || cursor <= group.cursor_after(&group.acks_tried),
                "the cursor of {name} skips to {cursor}"
            );
            // Where retention moves the cursor, the stored runs may count from an earlier one.
            if keeps_all {
                let kept = group.acks_confirmed.range(cursor..cursor + SURELY_KEPT_ACKS);
                facts.group.acks_confirmed = kept.copied().collect();
            }
            if !facts.group.acks_confirmed.is_empty() {
                world.count("restarts with acks out of order");
            }
        }
        facts.group.first_cursor = cursor;
        facts.audited_at = world.moment();
        facts.group.first_skipped = shown.filter(|_| start <= cursor).map(|_| skipped);
        facts.group.acks_tried = group.acks_tried.split_off(&cursor);
    }
}

/// Checks that once the faults are over, a group gets every retained event that it has not
/// finished, in order.
pub fn drain(Client { world, broker }: &Client) {
    // A full disk refuses a new group, as it refuses anything that adds data.
    world.make_room();
    for name in NAMES {
        if world.finish_retrying(async || broker.topic(name).await).is_none() {
            continue;
        }
        let unlimited = GroupChange::new().max_attempts(Limit::Unlimited);
        world
            .finish_retrying(async || broker.configure_group(name, GROUP, unlimited.clone()).await);
        // A poll makes a lease from before a jump back begin again. The wait below covers that
        // lease, and the time that its reader then gets to settle late.
        world.finish_retrying(async || broker.poll(name, GROUP, Poll::new().max(1)).await);
        world.pass(Duration::from_secs(20));
        let topic = world.finish_retrying(async || broker.topic(name).await).unwrap();
        let mut offsets = Vec::new();
        loop {
            let got = world
                .finish_retrying(async || broker.poll(name, GROUP, Poll::new().max(100)).await);
            let got = got.unwrap().messages;
            if got.is_empty() {
                break;
            }
            offsets.extend(got.iter().map(|event| event.offset));
            world.finish_retrying(async || {
                broker.ack_events(name, GROUP, got.iter().map(|event| &event.receipt)).await
            });
        }
        let group = &mut facts(world, name).group;
        group.may_be_moved = true;
        let unread = group.first_cursor.max(topic.start_offset)..topic.end_offset;
        assert!(offsets.is_sorted_by(|a, b| a < b), "{name} gives {offsets:?}");
        let is_open = |offset| unread.contains(offset) && !group.acks_confirmed.contains(offset);
        assert!(offsets.iter().all(is_open), "{name} gives {offsets:?}");
        // Retention can drop events while a lease keeps the cursor back, and they can return after
        // a power cut has shortened the topic. The group has counted them as skipped, and does not
        // go back to them.
        let is_owed = |offset: &u64| !group.acks_tried.contains(offset);
        let missing: Vec<_> = unread.filter(is_owed).filter(|at| !offsets.contains(at)).collect();
        let skipped = topic.groups.first().map_or(0, |group| group.skipped);
        let may_miss =
            skipped.saturating_sub(topic.start_offset.saturating_sub(group.first_cursor));
        assert!(missing.len() as u64 <= may_miss, "{name} does not give {missing:?}");
    }
}
