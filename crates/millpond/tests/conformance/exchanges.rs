//! One receive over several queues, which can carry a worker's settlements.

use millpond::*;

use crate::conformance;
use crate::fixture::*;

const QUEUES: [&str; 3] = ["a", "b", "c"];

fn up_to(max: usize) -> Exchange {
    Exchange::new(QUEUES, Receive::new().max(max).lease(HOUR))
}

/// Returns how many jobs came from each queue.
fn shares(jobs: &[(String, Delivery)]) -> [usize; 3] {
    QUEUES.map(|queue| {
        jobs.iter().filter(|(from, job)| from == queue && job.body == queue.as_bytes()).count()
    })
}

conformance! {
    async fn queues_get_equal_shares_and_what_one_lacks_goes_to_the_others(pond) {
        for (queue, count) in QUEUES.into_iter().zip([100, 100, 5]) {
            pond.send_batch(queue, vec![queue; count]).await.unwrap();
        }
        assert_eq!(shares(&pond.exchange(up_to(9)).await.unwrap().messages), [3, 3, 3]);
        let [a, b, c] = shares(&pond.exchange(up_to(30)).await.unwrap().messages);
        assert_eq!((a + b, c), (28, 2));
        let mut singly = Vec::new();
        for _ in 0..40 {
            singly.extend(pond.exchange(up_to(1)).await.unwrap().messages);
        }
        // Each is asked first half of the time, so the odds against this are a trillion to one.
        assert!(shares(&singly)[..2].iter().all(|share| *share > 0));
        assert_eq!(pond.exchange(up_to(10_000)).await.unwrap().messages.len(), 205 - 79);
    }

    async fn a_waiting_exchange_gets_the_first_job_of_any_queue(pond) {
        for queue in QUEUES {
            let waiting = pond.exchange(Exchange::new(QUEUES, Receive::new().max(5).wait(TEST_TIMEOUT)));
            let (answer, _) = tokio::join!(waiting, pond.send(queue, NewMessage::new(queue).delay(BRIEF)));
            assert_eq!(shares(&answer.unwrap().messages), QUEUES.map(|other| usize::from(other == queue)));
        }
        let nothing = pond.exchange(Exchange::new(QUEUES, Receive::new().wait(BRIEF))).await;
        assert_eq!(nothing.unwrap().messages, []);
    }

    async fn each_settlement_has_its_own_outcome_and_comes_before_the_receive(pond) {
        pond.send_batch("a", ["a"; 3]).await.unwrap();
        pond.send_batch("b", ["b"; 2]).await.unwrap();
        let mut jobs = pond.exchange(up_to(9)).await.unwrap().messages;
        jobs.sort_by_key(|(queue, _)| queue.clone());
        let receipt = |index: usize| &jobs[index].1.receipt;
        let exchange = up_to(9)
            .extend("b", receipt(3), Some(Limit::Unlimited), Some(json("1")))
            .ack("a", receipt(0), Some(json("2")))
            .ack("b", receipt(1), None)
            .release("a", receipt(1), ZERO)
            .nack("b", receipt(4), Nack::new().error("boom").dead())
            .ack("a", receipt(2), Some(json("3")));
        let Exchanged { messages, settled, .. } = pond.exchange(exchange).await.unwrap();
        let ok = (Outcome::Ok, None);
        let expected = [(Outcome::Ok, Some(Limit::Unlimited)), ok, (Outcome::Gone, None), ok, ok, ok];
        assert_eq!(settled.iter().map(|it| (it.outcome, it.remaining)).collect::<Vec<_>>(), expected);
        assert_eq!(messages.iter().map(|(_, job)| &job.id).collect::<Vec<_>>(), [&jobs[1].1.id]);
        for (index, stored) in [(0, "2"), (2, "3"), (3, "1")] {
            let job = pond.message(&jobs[index].0, &jobs[index].1.id).await.unwrap();
            assert_eq!(job.result().or(job.progress()), Some(&json(stored)));
        }

        pond.send("c", "c").await.unwrap();
        let only_settled = pond.exchange(up_to(0).ack("b", receipt(3), None)).await.unwrap();
        assert_eq!((only_settled.messages.len(), only_settled.settled[0].outcome), (0, Outcome::Ok));
        refused(pond.exchange(Exchange::new([""; 0], Receive::new())).await, ErrorCode::InvalidRequest, "`queues`");
        refused(pond.exchange(Exchange::new(["a"; 101], Receive::new())).await, ErrorCode::TooLarge, "100 queues");
    }

    async fn a_suspect_comes_alone_and_costs_the_other_jobs_no_attempt(pond) {
        pond.configure("a", no_backoff().lease(BRIEF)).await.unwrap();
        pond.send("a", "a").await.unwrap();
        pond.receive("a", Receive::new()).await.unwrap();
        pond.let_pass(BRIEF).await;
        pond.send_batch("b", ["b"; 2]).await.unwrap();
        assert_eq!(shares(&pond.exchange(up_to(9)).await.unwrap().messages), [1, 0, 0]);
        for _ in 0..2 {
            let others = pond.receive("b", Receive::new().wait(TEST_TIMEOUT)).await.unwrap();
            assert_eq!(others[0].attempt, 1);
        }
    }
}
