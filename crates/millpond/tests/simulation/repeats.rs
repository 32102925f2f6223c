//! Sends with an id or an idempotency key that has been used before.

use millpond::internals::*;
use millpond::{Commit, ErrorCode, Sent, State};
use millpond_core::check::IDEMPOTENCY_WINDOW;

use crate::body::Serial;
use crate::jobs::{self, Job};
use crate::plan::{LIMITED, PLAIN};
use crate::queues::add_job;
use crate::waits::Wait;
use crate::world::{Answer, Client};

/// Sends a new job, and keeps it in the model unless the answer shows that it was not stored.
async fn send(
    Client { world, broker }: &Client,
    queue: &'static str,
    id: Option<String>,
    token: Option<String>,
) -> Answer<Sent> {
    let began = world.moment();
    let (serial, message) = add_job(world, Job { queue, sent_at: began, ..Job::default() });
    world.note(format_args!("job {serial} has the id {id:?} and the token {token:?}"));
    world.jobs.borrow_mut().commits.insert(began, jobs::Commit { sends: vec![serial], ack: None });
    let message = id.into_iter().fold(message, millpond::NewMessage::id);
    let answer =
        match broker.commit(Commit::new().send(queue, message).idempotency_key(token)).await {
            Err(error) if error.code() == ErrorCode::IdempotencyMismatch => {
                world.count("reused tokens");
                Answer::Refused
            }
            result => world.answer(result.map(|mut sent| sent.remove(0))),
        };
    match &answer {
        Answer::Done(sent) if !sent.duplicate => {
            world.jobs.borrow_mut().confirm(began, world.moment())
        }
        Answer::Done(_) | Answer::Refused => world.jobs.borrow_mut().refuse(began),
        Answer::InDoubt => {}
    }
    answer
}

/// Sends a job with an earlier job's id, which must be a duplicate. The `dedupe_window` of
/// [`PLAIN`] never ends, so only a purge or a cancellation frees an id.
pub async fn send_again(client: Client) {
    let Client { world, broker } = &client;
    let find = |(serial, job): (&Serial, &mut Job)| {
        job.stored_at.and_then(|_| Some((*serial, job.chosen_id.take()?)))
    };
    let Some((first, id)) = world.jobs.borrow_mut().all.iter_mut().find_map(find) else { return };
    let cancels = world.one_in(3);
    if cancels {
        world.jobs.borrow_mut().change(first, |job| job.possible_removals += 1);
        let Answer::Done(1) = world.answer(broker.cancel(PLAIN, [&id]).await) else { return };
        world.jobs.borrow_mut().change(first, |job| _ = job.gone_at.get_or_insert(world.moment()));
    }
    let Answer::Done(sent) = send(&client, PLAIN, Some(id), None).await else { return };
    if sent.duplicate {
        world.count("repeated ids");
        assert!(!cancels, "job {first} was canceled, and still holds its id");
    } else {
        let may_be_purged = world.jobs.borrow().all[&first].may_be_purged;
        assert!(cancels || may_be_purged, "the id of job {first} is forgotten");
    }
}

/// Sends a job with one of a few ids to [`LIMITED`], which keeps finished jobs but has no
/// `dedupe_window`. If the send destroys a dead job with that id, the audit finds it missing.
pub async fn reuse_an_id(client: Client) {
    let id = format!("id {}", client.world.below(4));
    if let Answer::Done(sent) = send(&client, LIMITED, Some(id), None).await {
        let is_finished = matches!(sent.state, State::Done | State::Dead | State::Canceled);
        assert!(!is_finished, "a finished job holds its id: {sent:?}");
    }
}

/// Sends two different jobs with one idempotency key. The second must be refused while the key is
/// remembered.
pub async fn reuse_a_token(client: Client) {
    let world = &client.world;
    let began = client.world.moment();
    let token = Some(began.to_string());
    let Answer::Done(_) = send(&client, PLAIN, None, token.clone()).await else { return };
    if let Answer::Done(_) = send(&client, PLAIN, None, token).await {
        let clock = world.clock.borrow();
        let window = Wait::of_call(&clock, began, world.moment(), IDEMPOTENCY_WINDOW);
        let may_be_over = window.may_end_retention(&clock);
        assert!(may_be_over, "another request with the token {began} is confirmed");
    }
}
