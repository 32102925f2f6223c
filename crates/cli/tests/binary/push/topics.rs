//! Subscriptions to topics over STOMP and TTMP: plain subscribers, groups and durable
//! subscriptions.

use serde_json::json;

use super::*;

fn subscriber(pond: &Pond, headers: &str) -> Client {
    let mut client = Client::stomp_with(pond, "accept-version:1.2\nclient-id:app");
    client.call(&format!("SUBSCRIBE\nid:sub\ndestination:/topic/t\n{headers}"));
    client
}

fn groups(pond: &Pond) -> Value {
    pond.api("GET /api/topics/t", "")["groups"].clone()
}

on_each_engine! {
    fn a_plain_subscriber_gets_what_comes_after_it_and_leaves_nothing(pond) {
        let mut early = subscriber(&pond, "ack:auto");
        pond.publish("t", &["a", "b"]);
        let (mut late, _) = Client::ttmp(&pond);
        late.ok("SUBSCRIBE /topic/t");
        let mut publisher = Client::stomp(&pond);
        publisher.call("BEGIN\ntransaction:x");
        publisher.send("destination:/topic/t\ntransaction:x\npriority:4", "c");
        publisher.call("COMMIT\ntransaction:x");
        assert_eq!(early.bodies(3), ["a", "b", "c"]);
        let event = late.message();
        assert_eq!((&*event.text(), &event["x-stream-offset"], &event["priority"]), ("c", "2", "4"));

        let starts = [
            ("from:1", "b"),
            ("from:start", "a"),
            ("x-stream-offset:first", "a"),
            ("x-stream-offset:last", "c"),
            ("x-stream-offset:offset=1", "b"),
            ("x-stream-offset:timestamp=1", "a"),
        ];
        for (header, first) in starts {
            assert_eq!(subscriber(&pond, header).message().text(), first, "{header}");
        }
        assert_eq!(groups(&pond), json!([]));
    }

    fn a_group_starts_where_it_asks_and_resumes_where_it_was(pond) {
        pond.publish("t", &["a", "b", "c", "d"]);
        assert_eq!(subscriber(&pond, "group:all").bodies(4), ["a", "b", "c", "d"]);
        let headers = "group:g\nfrom:1\nack:client-individual\nprefetch:1";
        let mut client = subscriber(&pond, headers);
        let first = client.message();
        client.write(format!("NACK\nid:{}\n\n\0", &first["ack"]));
        let mut last = client.message();
        while last.text() != "b" {
            client.write(format!("NACK\nid:{}\ndelay:1h\n\n\0", &last["ack"]));
            last = client.message();
        }
        drop(client);

        let mut client = subscriber(&pond, "group:h\nfrom:1\nack:client");
        let (_, second, _) = (client.message(), client.message(), client.message());
        client.call(&format!("ACK\nid:{}", &second["ack"]));
        drop(client);
        assert_eq!(subscriber(&pond, "group:h\nfrom:1\nack:client").message().text(), "d");
    }

    fn a_poison_event_neither_spins_nor_is_overtaken_nor_is_thrown_away(pond) {
        pond.publish("t", &["poison", "b", "c", "d"]);
        let mut client = subscriber(&pond, "group:g\nack:client-individual\nprefetch:1");
        let began = std::time::Instant::now();
        let mut event = client.message();
        for _ in 0..4 {
            client.write(format!("NACK\nid:{}\nerror:boom\n\n\0", &event["ack"]));
            event = client.message();
            assert_eq!(event.text(), "poison");
        }
        assert!(began.elapsed() >= Duration::from_millis(690), "it spins");
        assert_eq!((&event["redelivered"], &event["x-delivery-count"]), ("true", "4"));
        assert_eq!(groups(&pond)[0]["stuck"], json!({"offset": 0, "attempt": 5, "error": "boom"}));

        client.write(format!("NACK\nid:{}\nrequeue:false\nerror:hopeless\n\n\0", &event["ack"]));
        assert_eq!(client.message().text(), "b");
        let job = &pond.messages("t.g.dead")[0];
        assert_eq!(json!([job["body"], job["last_error"], job["headers"]["x-offset"]]), json!(["poison", "hopeless", "0"]));
    }

    fn a_subscriber_that_comes_and_goes_does_not_use_up_the_report_of_a_loss(pond) {
        subscriber(&pond, "group:g").call("DISCONNECT");
        pond.publish("t", &["a", "b"]);
        pond.api("PUT /api/topics/t", r#"{"retain_for":"1ms","drop_unread":true}"#);
        eventually("both are lost", || groups(&pond)[0]["lag"] == 0);
        assert_eq!(groups(&pond)[0]["skipped"], 2);
        let mut visitor = subscriber(&pond, "group:g");
        eventually("it has polled", || groups(&pond)[0]["cursor"] == 2);
        visitor.call("DISCONNECT");

        pond.api("PUT /api/topics/t", r#"{"retain_for":"1h"}"#);
        pond.publish("t", &["c"]);
        assert_eq!(&subscriber(&pond, "group:g").message()["x-skipped"], "2");
        assert_eq!(groups(&pond)[0]["skipped"], 2);
    }

    fn after_a_stall_a_lapsed_event_waits_for_its_readers_late_ack(pond) {
        use rustix::process::{Pid, Signal, kill_process};
        pond.publish("t", &["a"]);
        let leased = pond.api("POST /api/topics/t/groups/g/poll", r#"{"lease":"3s"}"#);
        // The server's timer needs a moment to learn of the lease.
        pond.api("GET /api/topics/t/messages?from=end&wait=100ms", "");
        kill_process(Pid::from_child(&pond.child), Signal::STOP).unwrap();
        std::thread::sleep(Duration::from_millis(3500));
        kill_process(Pid::from_child(&pond.child), Signal::CONT).unwrap();
        assert_eq!(pond.api("POST /api/topics/t/groups/g/poll", "{}")["messages"], json!([]));
        let ack = json!({"receipts": [leased["messages"][0]["receipt"]], "late": true});
        assert_eq!(pond.api("POST /api/topics/t/groups/g/ack", &ack.to_string())["results"], json!(["ok"]));
    }

    fn a_durable_subscription_keeps_what_it_missed_until_it_is_removed(pond) {
        pond.publish("t", &["before"]);
        let spellings = [
            ("durable:true\nauto-delete:false", "sub"),
            ("durable:true\nx-queue-name:named", "named"),
            ("activemq.subscriptionName:news", "app.news"),
            ("durable-subscription-name:sport", "app.sport"),
        ];
        for (headers, name) in spellings {
            subscriber(&pond, headers).call("DISCONNECT");
            pond.publish("t", &[name]);
            let mut client = subscriber(&pond, headers);
            assert_eq!((client.message().text(), &groups(&pond)[0]["name"]), (name.into(), &json!(name)));
            client.call(&format!("UNSUBSCRIBE\nid:sub\n{headers}"));
            assert_eq!(groups(&pond), json!([]));
        }
    }

    fn a_deleted_durable_group_starts_again_at_the_end_for_those_who_stay(pond) {
        pond.publish("t", &["history"]);
        let mut staying = subscriber(&pond, "durable:true");
        let mut leaving = subscriber(&pond, "durable:true");
        leaving.call("UNSUBSCRIBE\nid:sub\ndurable:true");
        eventually("it is back", || groups(&pond) != json!([]));
        pond.publish("t", &["news"]);
        assert_eq!(staying.message().text(), "news");
        staying.call("DISCONNECT");
        for _ in 0..20 {
            subscriber(&pond, "durable:true").call("UNSUBSCRIBE\nid:sub\ndurable:true");
            assert_eq!(groups(&pond), json!([]));
        }
    }

    fn a_subscriber_is_told_what_retention_took_and_outlives_its_topic(pond) {
        pond.api("PUT /api/topics/t", r#"{"retain_bytes":1}"#);
        pond.publish("t", &["a", "b", "c"]);
        let mut client = subscriber(&pond, "from:0");
        let event = client.message();
        assert_eq!((&*event.text(), &event["x-skipped"]), ("c", "2"));
        pond.api("DELETE /api/topics/t", "");
        pond.publish("t", &["anew"]);
        assert_eq!(client.message().text(), "anew");
    }
}
