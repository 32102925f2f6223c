//! Calls that must not create a queue, or that change one only if it is as the caller expects.

use millpond::internals::*;
use millpond::*;
use millpond_core::Amendment;
use millpond_core::operations::{AmendQueue, CreateQueue};

use crate::conformance;
use crate::fixture::*;

conformance! {
    async fn a_call_that_needs_its_queue_does_not_create_it(pond) {
        let (owner, send) = (pond.owner(), Commit::new().send(Q, "job").needing_queues());
        refused(owner.commit(send.clone()).await, ErrorCode::NotFound, Q);
        assert_eq!(owner.receive(Q, Receive::new().without_creating()).await.unwrap(), []);
        let amendment = Amendment { seen: Settings::default(), change: no_backoff() };
        assert!(!owner.call(AmendQueue::new(Q, amendment)).await.unwrap());
        refused(pond.queue(Q).await, ErrorCode::NotFound, Q);

        pond.set(SettingsChange::new()).await;
        owner.commit(send).await.unwrap();
        assert_eq!(pond.drain().await, ["job"]);
    }

    async fn of_calls_that_race_to_create_or_amend_a_queue_one_wins(pond) {
        let change = |attempts: u32| SettingsChange::new().max_attempts(attempts);
        let create = |attempts| pond.owner().call(CreateQueue::new(Q, change(attempts)));
        let (first, second) = tokio::try_join!(create(1), create(2)).unwrap();
        let seen = pond.queue(Q).await.unwrap().settings;
        assert_eq!((first != second, seen.max_attempts), (true, if first { 1 } else { 2 }.into()));

        let amend = |attempts| {
            let amendment = Amendment { seen: seen.clone(), change: change(attempts) };
            pond.owner().call(AmendQueue::new(Q, amendment))
        };
        let (first, second) = tokio::try_join!(amend(3), amend(4)).unwrap();
        let now = pond.queue(Q).await.unwrap().settings;
        assert_eq!((first != second, now.max_attempts), (true, if first { 3 } else { 4 }.into()));
    }
}
