//! Moves of dead jobs to another queue. Whatever fails, a job is in just one of the two queues.

use std::collections::{BTreeMap, BTreeSet};

use millpond::internals::*;
use millpond::{Filter, Nack, NewMessage, Receive};
use millpond_core::moving::{Destination, Moved};
use millpond_core::operations::MoveDead;

use crate::world::{Answer, Call, Client};

pub const CALLS: &[Call] = &[(15, |client| Box::pin(move_a_job(client)))];

/// The queues for these checks. No other calls use them.
pub const FROM: &str = "moved-from";
pub const TO: &str = "moved-to";

/// The id of each job whose send was confirmed, and whether its move was too.
pub type Moves = BTreeMap<String, bool>;

async fn move_a_job(Client { world, broker }: Client) {
    let id = format!("move {}", world.moment());
    let sent = broker.send(FROM, NewMessage::new("job").id(&id)).await;
    let Answer::Done(_) = world.answer(sent) else { return };
    world.moves.borrow_mut().insert(id, false);

    // This may be a job that another caller has sent.
    let Answer::Done(jobs) = world.answer(broker.receive(FROM, Receive::new()).await) else {
        return;
    };
    for job in jobs {
        world.answer(broker.nack(FROM, [&job.receipt], Nack::new().dead()).await);
        let to = Destination::new(TO, NewMessage::new("copy").id(&job.id));
        match world.answer(broker.call(MoveDead::new(FROM, &job.id, to)).await) {
            Answer::Done(Moved::Done) => _ = world.moves.borrow_mut().insert(job.id.clone(), true),
            Answer::Done(Moved::IdTaken) => panic!("{} is in both queues", job.id),
            Answer::InDoubt => world.count("moves in doubt"),
            Answer::Done(Moved::NotDead) | Answer::Refused => {}
        }
    }
}

/// Checks where each job is, and then deletes the queues so that they do not fill the disk.
pub fn audit(Client { world, broker }: &Client) {
    let [left, moved] = [FROM, TO].map(|queue| {
        let all = Filter::new().limit(10_000);
        let jobs = world.finish_retrying(async || broker.messages(queue, all.clone()).await);
        world.finish_retrying(async || broker.delete_queue(queue).await);
        BTreeSet::from_iter(jobs.into_iter().flat_map(|jobs| jobs.items).map(|job| job.id))
    });
    assert_eq!(left.intersection(&moved).next(), None, "this job is in both queues");
    for (id, was_moved) in world.moves.take() {
        assert!(moved.contains(&id) || !was_moved && left.contains(&id), "{id} is lost");
        if was_moved {
            world.count("moves");
        }
    }
}
