//! A receipt for UNSUBSCRIBE or DISCONNECT means that nothing is leased for that subscriber any
//! more.
//!
//! On PostgreSQL, a receive that is still running could take the released messages again. That race
//! shows in a few rounds of a hundred, so each test has many rounds.

use super::*;

const ROUNDS: usize = 100;
const BODIES: [&str; 4] = ["a", "b", "c", "d"];

/// Subscribes, reads all the messages, leaves and calls `check`, many times. It leaves by
/// UNSUBSCRIBE and DISCONNECT in turn.
fn come_and_go(pond: &Pond, subscription: &str, mut check: impl FnMut()) {
    for farewell in ["UNSUBSCRIBE\nid:0", "DISCONNECT"].into_iter().cycle().take(ROUNDS) {
        let mut client = Client::stomp(pond);
        client.call(&format!("SUBSCRIBE\nid:0\nack:client-individual\n{subscription}"));
        assert_eq!(client.bodies(BODIES.len()), BODIES);
        client.call(farewell);
        check();
    }
}

on_each_engine! {
    fn a_queue_has_all_its_jobs_back(pond) {
        pond.put("q", &BODIES);
        come_and_go(&pond, "destination:/queue/q", || assert_eq!(pond.count("q", "ready"), 4));
    }

    fn a_group_has_all_its_events_back(pond) {
        pond.publish("t", &BODIES);
        come_and_go(&pond, "destination:/topic/t\ngroup:g", || {
            let polled = pond.api("POST /api/topics/t/groups/g/poll", r#"{"max":9}"#);
            let events = polled["messages"].as_array().unwrap();
            let receipts: Vec<_> = events.iter().map(|event| &event["receipt"]).collect();
            assert_eq!(receipts.len(), 4);
            let release = serde_json::json!({"receipts": receipts}).to_string();
            pond.api("POST /api/topics/t/groups/g/release", &release);
        });
    }

    fn jobs_that_need_no_ack_are_done_or_back(pond) {
        for farewell in ["UNSUBSCRIBE\nid:0", "DISCONNECT"].into_iter().cycle().take(ROUNDS / 5) {
            pond.put("q", &["job"; 50]);
            let mut client = Client::stomp(&pond);
            client.call("SUBSCRIBE\nid:0\ndestination:/queue/q\nprefetch:5");
            client.message();
            // The send delays the UNSUBSCRIBE or DISCONNECT behind it, while deliveries go on.
            client.write(format!("SEND\ndestination:/queue/other\n\n\0{farewell}\nreceipt:r\n\n\0"));
            while client.next().unwrap().first_line != "RECEIPT" {}
            assert_eq!(pond.count("q", "leased"), 0);
        }
    }
}
