//! Exports and imports, among all the other calls.

use millpond::internals::simulation::Director;
use millpond::internals::*;
use millpond::{Broker, ErrorCode, Result, State};
use millpond_core::export::{EventLine, ExportedStatus, Line, MessageLine};
use millpond_core::operations::Import;
use millpond_machine::{encode_event, read_event};

use crate::jobs::{self, Job};
use crate::plan::{PLAIN, QUEUES};
use crate::world::{Answer, Call, Client};
use crate::{body, queues, topics};

pub const CALLS: &[Call] = &[
    (2, |client| Box::pin(export(client))),
    (10, |client| Box::pin(import_jobs(client))),
    (2, |client| Box::pin(import_event(client))),
];

pub async fn all_lines(broker: &Broker) -> Result<Vec<Line>> {
    let (sender, mut chunks) = tokio::sync::mpsc::channel(1 << 20);
    broker.export_to(sender).await?;
    let text: Vec<u8> = std::iter::from_fn(|| chunks.try_recv().ok()).flatten().collect();
    Ok(str::from_utf8(&text).unwrap().lines().map(|line| Line::parse(line).unwrap()).collect())
}

/// Exports, and checks that the export has each job that was there all the while, and nothing that
/// a crash can take back.
async fn export(Client { world, broker }: Client) {
    let began = world.moment();
    let Answer::Done(lines) = world.answer(all_lines(&broker).await) else { return };
    world.count("exports");
    let mut found = Vec::new();
    for line in lines {
        match line {
            Line::Message(line) if QUEUES.contains(&&*line.queue) => {
                let queue = line.queue.clone();
                let (message, status) = line.into_parts().unwrap();
                if !status.is_remembered && !matches!(status.state, State::Done | State::Canceled) {
                    let serial = body::serial_in(message.content().0);
                    world.jobs.borrow_mut().see_unfinished(
                        &world,
                        (&queue, serial),
                        status.state,
                        began,
                    );
                    found.push(serial);
                }
            }
            Line::Event(line) if topics::NAMES.contains(&&*line.topic) => {
                let topic = line.topic.clone();
                let offset = line.offset;
                let serial = body::serial_in(line.into_message().unwrap().content().0);
                topics::see(&world, &topic, (offset, serial), began);
            }
            _ => {}
        }
    }
    for (serial, job) in &world.jobs.borrow().all {
        let was_there = job.must_exist() && job.stored_at < Some(began);
        assert!(!was_there || found.contains(serial), "the export lacks job {serial}: {job:?}");
    }
}

/// Imports a few jobs. The lines of one queue are stored together, so the model treats them as a
/// commit's sends.
async fn import_jobs(Client { world, broker }: Client) {
    let began = world.moment();
    let status = ExportedStatus {
        state: State::Ready,
        story: Default::default(),
        links: Default::default(),
        is_remembered: false,
        is_held: false,
        is_in_line: false,
        is_suspect: false,
        attempt: world.below(2) as u32,
        created_at: world.now(),
        time: None,
        expires_at: None,
        ttl_from: None,
        last_error: None,
        lease: None,
    };
    let line = |_| {
        let id = format!("id {}", world.moment());
        let job =
            Job { queue: PLAIN, chosen_id: Some(id.clone()), sent_at: began, ..Job::default() };
        let (serial, message) = queues::add_job(&world, job);
        (serial, Line::Message(MessageLine::new(PLAIN, message.id(id), status.clone()).into()))
    };
    let (sends, lines): (Vec<_>, Vec<_>) = (0..world.pick(&[1, 4])).map(line).unzip();
    world.note(format_args!("import {began} brings {sends:?}"));
    let count = sends.len() as u64;
    world.jobs.borrow_mut().commits.insert(began, jobs::Commit { sends, ack: None });
    match world.answer(broker.call(Import::new(lines)).await) {
        Answer::Done(added) => {
            assert_eq!(added, count, "a new id is taken for a known one");
            world.count("imports");
            world.jobs.borrow_mut().confirm(began, world.moment());
        }
        Answer::Refused => world.jobs.borrow_mut().refuse(began),
        Answer::InDoubt => {}
    }
}

/// Imports one event at the topic's end. A publisher may take that offset first.
async fn import_event(Client { world, broker }: Client) {
    let Some(name) = topics::claim_for_import(&world) else { return };
    let Answer::Done(topic) = world.answer(broker.topic(name).await) else { return };
    let began = world.moment();
    let serial = world.moment();
    let offset = topic.end_offset;
    world.note(format_args!("import event {serial} into {name} at {offset}"));
    topics::expect(&world, name, &[serial]);
    let mut entry = Vec::new();
    encode_event(&body::of(serial).into(), world.now().into(), &mut entry);
    let event = read_event(offset, &entry);
    let result = match broker
        .call(Import::new(vec![Line::Event(EventLine::new(name, event.unwrap()))]))
        .await
    {
        Err(error) if error.code() == ErrorCode::InvalidRequest => Ok(0),
        result => result,
    };
    if let Answer::Done(1) = world.answer(result) {
        world.count("imports");
        topics::see(&world, name, (offset, serial), began);
    }
}
