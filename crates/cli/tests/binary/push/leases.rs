//! What becomes of the messages that are leased to a subscriber.

use serde_json::json;

use super::*;

/// For STOMP and for TTMP, a function that subscribes to the queue `q` and takes one message at a
/// time.
const WORKERS: [fn(&Server) -> Client; 2] = [
    |server| {
        let mut client = Client::stomp(server);
        client.call("SUBSCRIBE\nid:0\ndestination:/queue/q\nack:client\nprefetch-count:1");
        client
    },
    |server| {
        let (mut client, _) = Client::ttmp(server);
        client.ok("SUBSCRIBE /queue/q");
        client
    },
];

on_each_engine! {
    fn an_endless_lease_has_an_end_from_the_receive_on(pond) {
        pond.set("q", r#"{"lease":"none"}"#);
        pond.put("q", &["the queue's"]);
        pond.api("POST /api/queues/q/send", r#"{"body":"finite","lease":"1h"}"#);
        pond.api("POST /api/queues/other/send", r#"{"body":"its own","lease":"none"}"#);
        let mut client = Client::stomp(&pond);
        for (queue, leases) in [("q", &["30s", "1h"][..]), ("other", &["30s"])] {
            client.write(format!("SUBSCRIBE\nid:{queue}\ndestination:/queue/{queue}\nack:client\n\n\0"));
            client.bodies(leases.len());
            // The receive itself must limit the lease. If an extension did, a kill could come
            // before it.
            let jobs = pond.messages(queue);
            assert_eq!(jobs.iter().map(|job| &job["lease"]).collect::<Vec<_>>(), leases);
            assert!(jobs.iter().all(|job| job["extensions"] == 0), "{jobs:?}");
        }
    }

    fn a_job_that_kills_its_worker_is_dead_after_its_attempts(pond) {
        pond.set("q", r#"{"max_attempts":3}"#);
        for worker in WORKERS {
            pond.put("q", &["poison"]);
            for attempt in 1..=3 {
                worker(&pond).message();
                eventually("it is given back", || pond.count("q", "leased") == 0);
                pond.restart();
                let job = &pond.messages("q")[0];
                assert_eq!(job["state"], if attempt == 3 { "dead" } else { "ready" });
                assert_eq!((&job["attempt"], &job["last_error"]), (&json!(attempt), &json!("connection dropped")));
            }
            pond.api("POST /api/queues/q/purge", r#"{"all":true}"#);
        }
    }

    fn a_job_that_kills_the_server_is_dead_after_its_attempts(pond) {
        pond.set("q", r#"{"max_attempts":3,"lease":"300ms","backoff":{"min":0,"max":0}}"#);
        for (dead, worker) in (1..).zip(WORKERS) {
            pond.put("q", &["poison"]);
            for _ in 0..3 {
                let mut client = worker(&pond);
                client.message();
                pond.restart();
            }
            eventually("it is dead", || pond.count("q", "dead") == dead);
        }
        assert_eq!(pond.messages("q")[1]["last_error"], "lease expired");
    }

    fn a_lease_is_renewed_until_the_timeout(pond) {
        pond.set("q", r#"{"lease":"2s","backoff":{"min":0,"max":0}}"#);
        pond.put("q", &["slow"]);
        let mut client = WORKERS[0](&pond);
        let first = client.message();
        eventually("it outlasts its lease", || pond.messages("q")[0]["extensions"].as_u64() >= Some(4));
        assert_eq!(pond.messages("q")[0]["attempt"], 1);

        pond.set("q", r#"{"timeout":"1s"}"#);
        let mut second = WORKERS[1](&pond);
        assert_eq!(&second.message()["x-delivery-count"], "1");
        assert_eq!(pond.messages("q")[0]["last_error"], "timed out");

        // Workers that hang are given no more jobs until they answer.
        pond.put("clock", &["tick"]);
        pond.api("POST /api/queues/clock/receive", r#"{"lease":"2s"}"#);
        eventually("two seconds pass", || pond.count("clock", "leased") == 0);
        assert_eq!((pond.states("q"), &pond.messages("q")[0]["attempt"]), (vec!["slow:ready".into()], &json!(2)));
        client.write(format!("ACK\nid:{}\n\n\0", &first["ack"]));
        assert_eq!(&client.message()["x-delivery-count"], "2");
    }

    fn leaving_properly_costs_no_attempt_and_keeps_the_order(pond) {
        pond.put("q", &["a", "b"]);
        for (worker, goodbye) in WORKERS.into_iter().zip(["DISCONNECT\n\n\0", "LOGOUT\0"]) {
            let mut client = worker(&pond);
            assert_eq!(client.message().text(), "a");
            client.write(goodbye);
            while client.next().is_some() {}
        }
        let mut client = WORKERS[0](&pond);
        client.message();
        assert_eq!(pond.server.terminate(), 0);
        client.refused("stopping");
        pond.restart();
        assert_eq!(pond.states("q"), ["a:ready", "b:ready"]);
        assert_eq!(pond.messages("q")[0]["attempt"], 0);
    }

    fn subscribers_share_a_batch_evenly_within_their_prefetch(pond) {
        let mut clients = [(); 3].map(|()| {
            let mut client = Client::stomp(&pond);
            client.call("SUBSCRIBE\nid:0\ndestination:/queue/q\nack:client");
            client
        });
        // Each subscriber has asked for messages by the time that its next frame is answered.
        for client in &mut clients {
            client.call("BEGIN\ntransaction:t");
        }
        pond.put("q", &["a", "b", "c", "d", "e", "f"]);
        assert_eq!(clients.each_mut().map(|client| client.bodies(2)), [["a", "d"], ["b", "e"], ["c", "f"]]);

        pond.put("q", &["more"; 200]);
        for client in &mut clients {
            client.bodies(62);
            client.call("ABORT\ntransaction:t");
        }
        assert_eq!((pond.count("q", "leased"), pond.count("q", "ready")), (3 * 64, 14));
    }
}

#[test]
fn a_cumulative_ack_in_a_transaction_is_fenced_by_what_it_covers() {
    let pond = Pond::new(None);
    pond.put("q", &["canceled", "kept"]);
    let mut client = Client::stomp(&pond);
    client.call("SUBSCRIBE\nid:0\ndestination:/queue/q\nack:client");
    let canceled = client.message();
    let kept = client.message();
    pond.api("POST /api/queues/q/cancel", &json!({"ids": [&canceled["message-id"]]}).to_string());
    client.call("BEGIN\ntransaction:t");
    client.call(&format!("ACK\nid:{}\ntransaction:t", &kept["ack"]));
    client.write("COMMIT\ntransaction:t\n\n\0");
    client.refused("nothing was changed");
    assert_eq!(pond.states("q"), ["kept:ready"]);
}

/// An ack by id for a job that was delivered twice must count for the first delivery. Taken for the
/// second, it would also cover a job that nobody has worked on.
#[test]
fn a_late_cumulative_ack_by_id_covers_nothing_that_came_after() {
    let pond = Pond::new(None);
    pond.put("q", &["slow", "next"]);
    let mut client = Client::stomp_with(&pond, "accept-version:1.1");
    client.call("SUBSCRIBE\nid:0\ndestination:/queue/q\nack:client");
    let id = client.message()["message-id"].to_owned();
    pond.api("POST /api/queues/q/nack", &json!({"ids": [id], "delay": 0}).to_string());
    assert_eq!(client.bodies(2), ["next", "slow"]);
    client.call(&format!("ACK\nmessage-id:{id}\nsubscription:0"));
    assert_eq!(pond.states("q"), ["next:leased"]);
}
