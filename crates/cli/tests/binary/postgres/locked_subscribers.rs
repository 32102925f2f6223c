//! A subscriber's ack of a job that an open transaction has locked holds up none of its other jobs.

use millpond::*;

use super::rules::served;
use super::*;
use crate::frames::{Client as Subscriber, Frame};
use crate::harness::Server;

/// A server whose one subscriber has been given the job `x`, which an open transaction has locked.
struct Locked {
    database: Database,
    server: Server,
    broker: Broker,
    locker: Client,
    subscriber: Subscriber,
    job: Frame,
}

fn stomp(server: &Server) -> Subscriber {
    let mut subscriber = Subscriber::stomp(server);
    subscriber.call("SUBSCRIBE\nid:0\ndestination:/queue/jobs\nack:client-individual\nprefetch:1");
    subscriber
}

fn ttmp(server: &Server) -> Subscriber {
    let (mut subscriber, _) = Subscriber::ttmp(server);
    subscriber.ok("SUBSCRIBE /queue/jobs");
    subscriber
}

fn stomp_ack(job: &Frame) -> String {
    format!("ACK\nid:{}\n\n\0", &job["ack"])
}

fn stomp_ack_with_receipt(job: &Frame) -> String {
    format!("ACK\nid:{}\nreceipt:r\n\n\0", &job["ack"])
}

fn ttmp_ack(job: &Frame) -> String {
    format!("ACK {}\0\n", &job["ack"])
}

impl Locked {
    async fn new(subscribe: fn(&Server) -> Subscriber) -> Self {
        let (database, server, broker, locker) = served().await;
        let mut subscriber = subscribe(&server);
        broker.send(Q, NewMessage::new("locked").id("x")).await.unwrap();
        let job = subscriber.message();
        sql(&locker, "begin; select millpond.cancel('jobs', 'x')").await;
        Self { database, server, broker, locker, subscriber, job }
    }

    async fn until_ready_and_leased_are(&self, counts: (u64, u64)) {
        let are_reached = async || {
            let Counts { ready, leased, .. } = self.broker.queue(Q).await.unwrap().counts;
            ((ready, leased) == counts).then_some(())
        };
        eventually(&format!("ready and leased are {counts:?}"), are_reached).await;
    }

    /// Returns the command of each frame that comes before the connection ends.
    fn last_frames(&mut self) -> Vec<String> {
        let command = |frame: Frame| frame.first_line.split(' ').next().unwrap().to_owned();
        std::iter::from_fn(|| self.subscriber.next()).map(command).collect()
    }

    /// Rolls the transaction back, and checks how `x` is then settled.
    async fn roll_back_and_expect(&self, state_and_attempt: &str) {
        sql(&self.locker, "rollback").await;
        let settled =
            "select state, attempt from millpond.job('jobs', 'x') where state <> 'leased'";
        let found = eventually("it is settled", async || sql(&self.locker, settled).await.pop());
        assert_eq!(found.await, state_and_attempt);
    }
}

#[tokio::test]
async fn more_frames_than_a_connection_may_have_waiting_pass_a_locked_ack() {
    let mut locked = Locked::new(stomp).await;
    locked.subscriber.write(stomp_ack(&locked.job));
    locked
        .subscriber
        .write("SUBSCRIBE\nid:1\ndestination:/queue/other\nack:client-individual\n\n\0");
    locked.broker.send_batch("other", ["passes"; 5000]).await.unwrap();
    for _ in 0..5000 {
        let job = locked.subscriber.message();
        locked.subscriber.write(stomp_ack(&job));
    }
    locked.subscriber.write("SEND\ndestination:/queue/jobs\nid:y\n\nsent\0");
    assert_eq!(locked.subscriber.message().text(), "sent");
    assert_eq!(locked.broker.queue("other").await.unwrap().counts, Counts::default());
    locked.roll_back_and_expect("done|1").await;
}

#[tokio::test]
async fn later_acks_take_effect_while_their_answers_wait() {
    type Dialect =
        (fn(&Server) -> Subscriber, fn(&Frame) -> String, &'static str, [&'static str; 2]);
    let dialects: [Dialect; 3] = [
        (stomp, stomp_ack_with_receipt, "rollback", ["RECEIPT", "RECEIPT"]),
        (ttmp, ttmp_ack, "rollback", ["OK", "OK"]),
        (ttmp, ttmp_ack, "commit", ["ERROR", "OK"]),
    ];
    for (subscribe, ack, end, answers) in dialects {
        let mut locked = Locked::new(subscribe).await;
        locked.broker.send(Q, "second").await.unwrap();
        locked.subscriber.write(ack(&locked.job));
        let second = locked.subscriber.message();
        locked.subscriber.write(ack(&second));
        locked.until_ready_and_leased_are((0, 1)).await;
        // No answer has been written, or it would come before this job.
        locked.broker.send(Q, "third").await.unwrap();
        assert_eq!(locked.subscriber.message().text(), "third");

        sql(&locked.locker, end).await;
        for answer in answers {
            locked.subscriber.expect(answer);
        }
        assert_eq!(locked.broker.queue(Q).await.unwrap().counts.leased, 1);
    }
}

#[tokio::test]
async fn a_send_of_the_locked_id_waits_for_the_ack_and_is_no_duplicate() {
    let send = |id, more| format!("SEND\ndestination:/queue/jobs\nid:{id}{more}\n\nsent {id}\0");
    let in_transaction = send("x", "\ntransaction:t");
    let commit = format!("BEGIN\ntransaction:t\n\n\0{in_transaction}COMMIT\ntransaction:t\n\n\0");
    for again in [send("x", ""), commit] {
        let mut locked = Locked::new(stomp).await;
        locked.server.api("PUT /api/queues/jobs", r#"{"dedupe_window":0}"#);
        locked.subscriber.write(stomp_ack(&locked.job) + &send("y", "") + &again);
        let other = locked.subscriber.message();
        assert_eq!(other.text(), "sent y");
        locked.subscriber.write(stomp_ack(&other));
        sql(&locked.locker, "rollback").await;
        assert_eq!(locked.subscriber.message().text(), "sent x");
    }
}

#[tokio::test]
async fn a_ttmp_error_behind_a_locked_ack_holds_up_nothing() {
    let mut locked = Locked::new(ttmp).await;
    locked.subscriber.write(ttmp_ack(&locked.job) + "TYPO\0\nSEND /queue/jobs\n\nsent\0\n");
    assert_eq!(locked.subscriber.message().text(), "sent");
    locked.roll_back_and_expect("done|1").await;
    locked.subscriber.half_close();
    assert_eq!(locked.last_frames(), ["OK", "ERROR", "OK"]);
}

#[tokio::test]
async fn a_subscriber_that_goes_gives_back_its_other_jobs_at_once_and_gets_its_answers_later() {
    let endings: [(&str, &[&str]); 5] = [
        ("", &["RECEIPT"]),
        ("DISCONNECT\nreceipt:d\n\n\0", &["RECEIPT", "RECEIPT"]),
        ("SEND\ndestination:/queue/jobs\nid:x\nreceipt:s\n\n\0", &["RECEIPT", "RECEIPT"]),
        ("TYPO\n\n\0", &["RECEIPT", "ERROR"]),
        ("UNSUBSCRIBE\nid:unknown\n\n\0", &["RECEIPT", "ERROR"]),
    ];
    for (ending, answers) in endings {
        let mut locked = Locked::new(stomp).await;
        locked.broker.send(Q, "second").await.unwrap();
        locked.subscriber.write(stomp_ack_with_receipt(&locked.job));
        locked.subscriber.message();
        locked.subscriber.write(ending);
        if !answers.contains(&"ERROR") {
            locked.subscriber.half_close();
        }
        let again = stomp(&locked.server).message();
        let failures = if ending.starts_with("DISCONNECT") { "0" } else { "1" };
        assert_eq!(
            (&*again.text(), again.get("x-delivery-count").unwrap_or("0")),
            ("second", failures)
        );
        locked.roll_back_and_expect("done|1").await;
        assert_eq!(locked.last_frames(), answers, "after {ending:?}");
    }
}

#[tokio::test]
async fn a_locked_nack_outlasts_its_connection_and_its_lease() {
    let mut locked = Locked::new(stomp).await;
    locked.subscriber.write(format!("NACK\nid:{}\nrequeue:false\n\n\0", &locked.job["ack"]));
    locked.subscriber.half_close();
    assert_eq!(locked.subscriber.next(), None);
    let observer = connect(&locked.database.url).await;
    for extensions in 1..=2 {
        locked.database.set_clock_ahead_by(extensions * 16_000);
        let kept =
            format!("select from millpond.postponed_extensions having count(*) >= {extensions}");
        eventually("its lease is extended", async || sql(&observer, &kept).await.pop()).await;
    }
    locked.roll_back_and_expect("dead|1").await;
}

#[tokio::test]
async fn a_server_that_stops_confirms_nothing_after_an_ack_that_is_still_locked_out() {
    let mut locked = Locked::new(stomp).await;
    let send = "SEND\ndestination:/queue/jobs\nreceipt:s\n\nsent\0";
    locked.subscriber.write(stomp_ack(&locked.job) + send);
    locked.subscriber.message();
    assert_eq!(locked.server.terminate(), 0);
    assert_eq!(locked.subscriber.refused("open transaction").get("receipt-id"), None);
}

#[tokio::test]
async fn unsubscribing_does_not_wait_to_release_a_locked_job() {
    let mut locked = Locked::new(stomp).await;
    locked.subscriber.call("UNSUBSCRIBE\nid:0");
    locked.roll_back_and_expect("ready|0").await;
}
