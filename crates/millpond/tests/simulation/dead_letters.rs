//! Checks on a group's default dead-letter queue, which can be used although `allowed_queues` does
//! not name it.

use millpond::{Claims, ErrorCode, Filter, Receive};

use crate::body::{self, Serial};
use crate::topics::GROUP;
use crate::world::Client;

fn queue_of(topic: &str) -> String {
    format!("{topic}.{GROUP}.dead")
}

/// Returns the offset and serial of each dead letter, and deletes their queue so that they do not
/// fill the disk.
pub fn take(Client { world, broker }: &Client, topic: &str) -> Vec<(u64, Serial)> {
    let queue = queue_of(topic);
    let all = Filter::new().limit(10_000);
    let jobs = world.finish_retrying(async || broker.messages(&queue, all.clone()).await);
    world.finish_retrying(async || broker.delete_queue(&queue).await);
    let letters = jobs.into_iter().flat_map(|jobs| jobs.items).map(|job| {
        world.count("dead letters");
        (job.headers["x-offset"].parse().unwrap(), body::serial_in(&job.body))
    });
    letters.collect()
}

/// Checks that a dead-letter queue that does not exist yet can be used if and only if its group
/// exists.
pub fn check_access(Client { world, broker }: &Client, topic: &str, has_group: bool) {
    let queue = queue_of(topic);
    let error = match world.one_in(2) {
        true => world.finish(broker.receive(&queue, Receive::new())).err(),
        false => world.finish(broker.ack(&queue, Claims::Ids(vec!["none".into()]))).err(),
    };
    match (has_group, error.map(|error| error.code())) {
        (true, None) => world.count("dead-letter queues allowed"),
        (true, Some(ErrorCode::DiskFull)) => {}
        (false, Some(ErrorCode::QueueNotAllowed)) => world.count("dead-letter queues refused"),
        (_, code) => panic!("{queue} answers with {code:?}, and has its group: {has_group}"),
    }
}
