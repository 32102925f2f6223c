//! Moving a dead message to another queue, as ChronoQueue's requeue does.

use futures_util::future::join_all;
use millpond::internals::*;
use millpond::*;
use millpond_core::moving::{Destination, Moved};
use millpond_core::operations::MoveDead;

use crate::conformance;
use crate::fixture::*;

const OTHER: &str = "other";

async fn move_to(pond: &Fixture, queue: &str) -> Result<Moved> {
    let to = Destination::new(queue, NewMessage::new("copy").id("m"));
    pond.owner().call(MoveDead::new(Q, "m", to)).await
}

async fn state_in(pond: &Fixture, queue: &str) -> Option<State> {
    pond.message(queue, "m").await.ok().map(|message| message.state)
}

conformance! {
    async fn a_message_moves_only_while_it_is_dead(pond) {
        pond.put(NewMessage::new("job").id("m")).await;
        assert_eq!(move_to(&pond, OTHER).await, Ok(Moved::NotDead));
        assert_eq!(pond.queue(OTHER).await.unwrap_err().code(), ErrorCode::NotFound);
        pond.fail(&pond.take().await, Nack::new().dead()).await;
        assert_eq!(move_to(&pond, OTHER).await, Ok(Moved::Done));
        pond.restart().await;
        assert_eq!(state_in(&pond, Q).await, None);
        assert_eq!(pond.receive(OTHER, Receive::new()).await.unwrap()[0].body, b"copy");
    }

    async fn a_refused_move_leaves_the_message_dead(pond) {
        pond.put_dead(NewMessage::new("job").id("m"), "bad").await;
        pond.send(OTHER, NewMessage::new("first").id("m")).await.unwrap();
        assert_eq!(move_to(&pond, OTHER).await, Ok(Moved::IdTaken));
        pond.configure("full", SettingsChange::new().max_messages(1)).await.unwrap();
        pond.send("full", "first").await.unwrap();
        assert_eq!(move_to(&pond, "full").await.unwrap_err().code(), ErrorCode::QueueFull);
        assert_eq!(move_to(&pond, Q).await.unwrap_err().code(), ErrorCode::InvalidRequest);
        pond.restart().await;
        assert_eq!(state_in(&pond, Q).await, Some(State::Dead));
    }

    async fn of_moves_that_race_just_one_sends_the_message(pond) {
        pond.put_dead(NewMessage::new("job").id("m"), "bad").await;
        let queues = ["a", "b", "c", "d"];
        let outcomes = join_all(queues.map(|queue| move_to(&pond, queue))).await;
        assert_eq!(outcomes.iter().filter(|moved| **moved == Ok(Moved::Done)).count(), 1);
        for (queue, moved) in queues.into_iter().zip(outcomes) {
            let expected = (moved.unwrap() == Moved::Done).then_some(State::Ready);
            assert_eq!(state_in(&pond, queue).await, expected);
        }
    }
}
