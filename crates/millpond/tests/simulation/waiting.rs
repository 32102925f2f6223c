//! Checks on calls that wait for a message. None may sleep while there is one for it.

use std::rc::Rc;
use std::time::Duration;

use crate::world::{Client, World};
use crate::{queues, topics};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Queue(&'static str),
    Group(&'static str),
}

/// A guard that keeps a caller in [`World::sleepers`] until it is dropped.
pub struct Sleeper(Rc<World>, Source);

/// Chooses how long a call waits. Most calls do not wait, and one that does gets a [`Sleeper`].
pub fn choose(world: &Rc<World>, source: Source) -> (Duration, Option<Sleeper>) {
    if !world.one_in(5) {
        return (Duration::ZERO, None);
    }
    world.sleepers.borrow_mut().push(source);
    (Duration::from_millis(world.pick(&[100, 2000, 20_000])), Some(Sleeper(world.clone(), source)))
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        let mut sleepers = self.0.sleepers.borrow_mut();
        let mine = sleepers.iter().position(|source| *source == self.1).unwrap();
        sleepers.remove(mine);
    }
}

/// Checks that there is no message for the first waiting call. Call this when no caller and no
/// thread has anything left to do.
pub fn audit(client: &Client) {
    let Some(source) = client.world.sleepers.borrow().first().copied() else { return };
    // A jump or a step back can end a group's wait, and its sleepers look at the clock once a
    // second.
    if matches!(source, Source::Group(_)) && client.world.clock.borrow().has_just_stepped() {
        return;
    }
    client.world.count("sleepers checked");
    let found = match source {
        Source::Queue(queue) => client.world.finish(queues::take(client, queue, Duration::ZERO)),
        Source::Group(topic) => client.world.finish(topics::take(client, topic, Duration::ZERO)),
    };
    assert_eq!(found, 0, "a caller sleeps on {source:?}, which has messages");
}
