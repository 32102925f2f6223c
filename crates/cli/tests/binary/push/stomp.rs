//! STOMP's frames and commands.

use serde_json::json;

use super::*;

const WORKER: &str = "SUBSCRIBE\nid:0\ndestination:/queue/q\nack:client-individual";

on_each_engine! {
    fn each_ack_mode_covers_what_it_should(pond) {
        pond.put("q", &["a", "b", "c", "d"]);
        let mut client = Client::stomp(&pond);
        client.call(WORKER);
        let all = [(); 4].map(|()| client.message());
        assert_eq!((&all[0]["subscription"], &all[0]["redelivered"]), ("0", "false"));
        client.call(&format!("ACK\nid:{}", &all[1]["ack"]));
        client.call(&format!("ACK\nid:{}", &all[1]["ack"]));
        client.call("ACK\nid:never delivered");
        client.call("UNSUBSCRIBE\nid:0");
        assert_eq!(pond.states("q"), ["a:ready", "c:ready", "d:ready"]);

        client.call("SUBSCRIBE\nid:1\ndestination:/queue/q\nack:client");
        let all = [(); 3].map(|()| client.message());
        assert_eq!((&all[0]["redelivered"], all[0].get("x-delivery-count")), ("true", None));
        client.call(&format!("ACK\nid:{}", &all[1]["message-id"]));
        client.call("UNSUBSCRIBE\nid:1");
        assert_eq!(pond.states("q"), ["d:ready"]);

        client.call("SUBSCRIBE\nid:2\ndestination:/queue/q");
        assert_eq!(client.message().get("ack"), None);
        client.call("DISCONNECT");
        assert_eq!((client.next(), pond.count("q", "ready"), pond.count("q", "leased")), (None, 0, 0));
    }

    fn a_nack_uses_up_an_attempt(pond) {
        pond.put("q", &["a"]);
        let mut client = Client::stomp(&pond);
        client.call(WORKER);
        let first = client.message();
        client.write(format!("NACK\nid:{}\ndelay:0\n\n\0", &first["ack"]));
        let second = client.message();
        assert_eq!((&second["redelivered"], &second["x-delivery-count"]), ("true", "1"));
        client.call(&format!("NACK\nid:{}\nrequeue:false\nerror:no\\c such user", &second["ack"]));
        let dead = &pond.messages("q")[0];
        assert_eq!((&dead["state"], &dead["last_error"]), (&json!("dead"), &json!("no: such user")));
    }

    fn a_transaction_takes_effect_whole_or_not_at_all(pond) {
        pond.put("q", &["job"]);
        pond.set("full", r#"{"max_messages":1}"#);
        let mut client = Client::stomp(&pond);
        client.call(WORKER);
        let ack = format!("ACK\nid:{}", &client.message()["ack"]);
        for name in ["kept", "aborted"] {
            client.call(&format!("BEGIN\ntransaction:{name}"));
            client.send(&format!("destination:/queue/next\ntransaction:{name}"), name);
            client.send(&format!("destination:/queue/full\ntransaction:{name}"), name);
            client.call(&format!("{ack}\ntransaction:{name}"));
        }
        client.call("ABORT\ntransaction:aborted");
        assert_eq!((pond.states("q"), pond.count("full", "ready")), (vec!["job:leased".into()], 0));
        client.call("COMMIT\ntransaction:kept");
        assert_eq!([pond.states("next"), pond.states("full")], [["kept:ready"], ["kept:ready"]]);
        assert!(pond.states("q").is_empty());

        let refused = [
            ("destination:/queue/full", "max_messages"),
            ("destination:/topic/t", "cannot be atomic"),
        ];
        for (second, naming) in refused {
            let mut client = Client::stomp(&pond);
            client.call("BEGIN\ntransaction:t");
            client.send("destination:/queue/next\ntransaction:t", "lost");
            client.send(&format!("{second}\ntransaction:t"), "lost");
            client.write("COMMIT\ntransaction:t\nreceipt:c\n\n\0");
            assert_eq!(&client.refused(naming)["receipt-id"], "c");
        }
        client.call("BEGIN\ntransaction:left open");
        client.send("destination:/queue/next\ntransaction:left open", "lost");
        client.call("DISCONNECT");
        assert_eq!(pond.states("next"), ["kept:ready"]);
    }

    fn a_transaction_whose_lease_is_over_sends_nothing(pond) {
        pond.put("q", &["job"]);
        let mut client = Client::stomp(&pond);
        client.call(WORKER);
        let job = client.message();
        pond.api("POST /api/queues/q/cancel", &json!({"ids": [&job["message-id"]]}).to_string());
        client.call("BEGIN\ntransaction:t");
        client.send("destination:/queue/q\ntransaction:t", "result");
        client.call(&format!("ACK\nid:{}\ntransaction:t", &job["ack"]));
        client.write("COMMIT\ntransaction:t\n\n\0");
        assert_eq!(&client.refused("nothing was changed")["code"], "lease_lost");
        assert!(pond.states("q").is_empty());
    }

    fn a_refused_send_keeps_those_before_it_and_stops_all_after_it(pond) {
        pond.set("full", r#"{"max_messages":37}"#);
        pond.put("q", &["job"]);
        let mut client = Client::stomp(&pond);
        client.call(WORKER);
        let ack = format!("ACK\nid:{}\n\n\0", &client.message()["ack"]);
        let send = |n| format!("SEND\ndestination:/queue/full\nreceipt:{n}\n\n{n}\0");
        client.write((0..50).map(send).collect::<String>() + &ack + "SEND\ndestination:/queue/q\n\nlate\0");
        for n in 0..37 {
            assert_eq!(client.expect("RECEIPT")["receipt-id"], n.to_string());
        }
        assert_eq!(&client.refused("max_messages")["receipt-id"], "37");
        assert_eq!(pond.states("full"), (0..37).map(|n| format!("{n}:ready")).collect::<Vec<_>>());
        assert_eq!(pond.states("q"), ["job:ready"]);
    }

    fn a_job_can_send_itself_again_under_its_own_id(pond) {
        pond.set("q", r#"{"dedupe_window":0}"#);
        let mut client = Client::stomp(&pond);
        client.send("destination:/queue/q\nid:tick", "1");
        client.call(WORKER);
        let ack = client.message()["ack"].to_owned();
        client.write(format!(
            "SEND\ndestination:/queue/log\n\n\0ACK\nid:{ack}\n\n\0SEND\ndestination:/queue/q\nid:tick\n\n2\0"
        ));
        assert_eq!(client.message().text(), "2");
    }

    fn a_receipt_means_that_it_survives_a_kill(pond) {
        let mut client = Client::stomp(&pond);
        let send = |n| format!("SEND\ndestination:/queue/q\nreceipt:{n}\n\n{n}\0");
        client.write((0..500).map(send).collect::<String>());
        for n in 0..500 {
            assert_eq!(client.expect("RECEIPT")["receipt-id"], n.to_string());
        }
        pond.restart();
        assert_eq!(pond.states("q"), (0..500).map(|n| format!("{n}:ready")).collect::<Vec<_>>());
    }
}

#[test]
fn versions_and_heart_beats_are_negotiated() {
    let pond = Pond::new(None);
    let cases = [
        ("CONNECT\n", "1.0", "0,0"),
        ("STOMP\naccept-version:1.1\npasscode:a\\b:c\n", "1.1", "0,0"),
        (
            "\r\nCONNECT\r\naccept-version:1.2,1.1,2.0\r\nheart-beat:5,20000\r\n",
            "1.2",
            "20000,1000",
        ),
    ];
    for (head, version, beats) in cases {
        let mut client = Client::open(&pond);
        client.write(format!("{head}\n\0"));
        let connected = client.expect("CONNECTED");
        assert_eq!((&connected["version"], &connected["heart-beat"]), (version, beats));
    }
    let mut client = Client::open(&pond);
    client.write("CONNECT\naccept-version:2.0\n\n\0");
    assert_eq!(&client.refused("accept-version")["version"], "1.0,1.1,1.2");
}

#[test]
fn a_client_that_beats_is_kept_and_a_silent_one_is_dropped() {
    let pond = Pond::new(None);
    pond.put("q", &["job"]);
    let mut alive = Client::stomp_with(&pond, "accept-version:1.2\nheart-beat:1000,1000");
    let mut silent = Client::stomp_with(&pond, "accept-version:1.2\nheart-beat:1000,0");
    silent.call(WORKER);
    silent.message();
    while pond.count("q", "ready") == 0 {
        let mut beat = [0];
        alive.0.read_exact(&mut beat).unwrap();
        assert_eq!(&beat, b"\n");
        alive.write("\n");
    }
    silent.refused("no heart-beat");
    alive.call(WORKER);
    assert_eq!(&alive.message()["x-delivery-count"], "1");
}

#[test]
fn headers_set_options_in_every_spelling() {
    let pond = Pond::new(None);
    let mut client = Client::stomp(&pond);
    let in_2100 = json!("2100-01-01T00:00:00.000Z");
    let mut stored = |headers: &str| {
        client.send(&format!("destination:/queue/q\n{headers}"), "");
        let message = pond.messages("q").remove(0);
        pond.api("POST /api/queues/q/purge", r#"{"all":true}"#);
        message
    };
    let fields = [
        ("priority:7\npriority:x", "priority", json!(7)),
        ("id:a", "id", json!("a")),
        ("_AMQ_DUPL_ID:b", "id", json!("b")),
        ("x-deduplication-header:c", "id", json!("c")),
        ("key:k", "key", json!("k")),
        ("JMSXGroupID:k", "key", json!("k")),
        ("max-attempts:3", "max_attempts", json!(3)),
        ("deliver-at:2100-01-01T00:00:00Z", "deliver_at", in_2100.clone()),
        ("AMQ_SCHEDULED_TIME:4102444800000", "deliver_at", in_2100),
        ("expires:0", "expires_at", Value::Null),
        (
            "persistent:true\nmessage-id:1\nack:2\nredelivered:true\nbody-encoding:base64",
            "headers",
            json!({}),
        ),
    ];
    for (headers, field, expected) in fields {
        assert_eq!(stored(headers)[field], expected, "{headers}");
    }
    let millis =
        |time: &Value| time.as_str().unwrap().parse::<millpond::Timestamp>().unwrap().unix_millis();
    let hours = [
        ("delay:1h", "deliver_at"),
        ("x-delay:3600000", "deliver_at"),
        ("AMQ_SCHEDULED_DELAY:3600000", "deliver_at"),
        ("ttl:3600", "expires_at"),
        ("expiration:3600000", "expires_at"),
    ];
    for (header, field) in hours {
        let message = stored(header);
        assert_eq!(millis(&message[field]) - millis(&message["created_at"]), 3_600_000, "{header}");
    }
    let expiry = millis(&stored("expires:4102444800000")["expires_at"]);
    assert!(expiry.abs_diff(4_102_444_800_000) < TEST_TIMEOUT.as_millis() as u64);
}

#[test]
fn no_header_can_forge_another_in_any_version() {
    let pond = Pond::new(None);
    let headers = json!({
        "a:b": "x", "note": "1\nack:2\r\u{0}:\\", "message-id": "forged", "content-length": "1",
        "body-encoding": "base64",
    });
    let expected: [(&str, &[&str]); 3] = [
        ("1.0", &["note:1 ack:2  :\\"]),
        ("1.1", &["a\\cb:x", "note:1\\nack\\c2\r \\c\\\\"]),
        ("1.2", &["a\\cb:x", "note:1\\nack\\c2\\r \\c\\\\"]),
    ];
    for (version, lines) in expected {
        let message = json!({"id": version, "body": "a\0b", "headers": headers});
        pond.api("POST /api/queues/q/send", &message.to_string());
        assert!(pond.messages("q")[0]["headers"].get("body-encoding").is_none());
        let mut client = Client::stomp_with(&pond, &format!("accept-version:{version}"));
        client.call("SUBSCRIBE\nid:0\ndestination:/queue/q");
        let id = format!("message-id:{version}");
        let ours = ["destination:/queue/q", "subscription:0", &id, "redelivered:false"];
        let frame = client.message();
        assert_eq!(frame.headers, [&ours, lines, &["content-length:3"]].concat());
        assert_eq!(frame.body, b"a\0b");
        client.call("DISCONNECT");
    }
}

/// Forwarded messages that share a user's header `id` must not be taken for duplicates.
#[test]
fn forwarded_headers_lose_no_message() {
    let pond = Pond::new(None);
    let mut client = Client::stomp(&pond);
    client.call(WORKER);
    for body in ["a", "b"] {
        pond.api(
            "POST /api/queues/q/send",
            &json!({"body": body, "headers": {"id": "7"}}).to_string(),
        );
        let headers = client.message().headers.join("\n");
        client.send(&format!("destination:/queue/next\n{headers}"), body);
    }
    assert_eq!(pond.states("next"), ["a:ready", "b:ready"]);
    assert_eq!(pond.messages("next")[0]["headers"], json!({"id": "7"}));
}

#[test]
fn headers_that_would_keep_a_message_from_running_are_refused() {
    let pond = Pond::new(None);
    for (headers, naming) in [
        ("expires:1000", "has passed"),
        ("delay:3s\nttl:1s", "could never run"),
        ("x-delay:3000\nexpiration:1000", "could never run"),
        ("AMQ_SCHEDULED_TIME:4133980800000\nexpires:4102444800000", "could never run"),
        ("delay:1798000000", "since 1970"),
        ("x-delay:1798000000000", "since 1970"),
    ] {
        let mut client = Client::stomp(&pond);
        client.write(format!("SEND\ndestination:/queue/q\nreceipt:r\n{headers}\n\njob\0"));
        client.refused(naming);
    }
}

#[test]
fn old_clients_need_no_ids() {
    let pond = Pond::new(None);
    pond.put("q", &["a", "b"]);
    let mut client = Client::stomp_with(&pond, "login: guest\ncontent-length:0");
    client.call("SUBSCRIBE\ndestination: /queue/q\nack: client");
    let (first, _) = (client.message(), client.message());
    assert_eq!(first.get("subscription"), None);
    client.call(&format!("ACK\nmessage-id: {}\ncontent-length:1", &first["message-id"]));
    client.call("UNSUBSCRIBE\ndestination: /queue/q");
    assert_eq!(pond.states("q"), ["b:ready"]);
}

#[test]
fn an_ack_from_an_earlier_connection_finishes_nothing() {
    let pond = Pond::new(None);
    pond.put("q", &["a"]);
    let acks = [(); 2].map(|()| {
        let mut client = Client::stomp(&pond);
        client.call(WORKER);
        let job = client.message();
        let ack = format!("{}\nmessage-id:{}", &job["ack"], &job["message-id"]);
        client.call("UNSUBSCRIBE\nid:0");
        ack
    });
    let mut client = Client::stomp(&pond);
    client.call(WORKER);
    client.message();
    for ack in &acks {
        client.call(&format!("ACK\nid:{ack}"));
    }
    assert_eq!(pond.states("q"), ["a:leased"]);
}

#[test]
fn a_bad_frame_is_named_and_those_before_it_count() {
    let pond = Pond::new(None);
    let many = (0..200).map(|n| format!("h{n}:\n")).collect::<String>();
    let cases = [
        ("SEND\n\n\0", "needs the header `destination`"),
        ("send\n\n\0", "is not a command"),
        ("SEND\ndestination:jobs\n\n\0", "/queue/NAME"),
        ("SEND\ndestination:/queue/..\n\n\0", "queue name"),
        ("SEND\ndestination:/queue/q\npriority:high\n\n\0", "`priority`"),
        ("SEND\ndestination:/queue/q\npriority:2147483648\n\n\0", "`priority`"),
        ("SEND\ndestination:/topic/t\ndelay:1\n\n\0", "take no `delay`"),
        ("SEND\ndestination:/queue/q\ntransaction:t\n\n\0", "BEGIN it first"),
        ("SEND\ndestination:/queue/q\nbad:\\t\n\n\0", "escape"),
        ("SEND\ndestination:/queue/q\ncontent-length:1048577\n\n", "max_message_size"),
        (&format!("SEND\ndestination:/queue/q\n\n{}", "x".repeat(4 << 20)), "max_message_size"),
        (&format!("SEND\ndestination:/queue/q\n{many}\n\0"), "headers"),
        ("SUBSCRIBE\ndestination:/queue/q\n\n\0", "`id`"),
        ("SUBSCRIBE\nid:0\ndestination:/queue/q\nselector:a = 1\n\n\0", "selector"),
        ("SUBSCRIBE\nid:0\ndestination:/queue/q\nack:manual\n\n\0", "client-individual"),
        ("SUBSCRIBE\nid:0\ndestination:/queue/q\ngroup:g\n\n\0", "/topic/NAME"),
        (&"SUBSCRIBE\nid:0\ndestination:/queue/other\n\n\0".repeat(2), "already has"),
        (
            &format!(
                "BEGIN\ntransaction:t\n\n\0SEND\ndestination:/session/{:032}\ntransaction:t\n:nameless\n\n\0COMMIT\ntransaction:t\n\n\0",
                0
            ),
            "header name",
        ),
        ("UNSUBSCRIBE\nid:0\n\n\0", "no subscription"),
        ("ACK\n\n\0", "`id`"),
        ("BEGIN\ntransaction:t\n\nbody\0", "only SEND"),
        ("CONNECT\n\n\0", "already"),
    ];
    for (count, (frame, naming)) in (1..).zip(cases) {
        let mut client = Client::stomp(&pond);
        client.write(format!("SEND\ndestination:/queue/q\nreceipt:1\n\ngood\0{frame}"));
        client.expect("RECEIPT");
        client.refused(naming);
        assert_eq!(pond.count("q", "ready"), count, "{naming}");
    }
}

#[test]
fn frames_count_after_their_sender_has_vanished_or_a_byte_at_a_time() {
    let pond = Pond::new(None);
    let stream = "CONNECT\n\n\0SEND\ndestination:/queue/q\nreceipt:1\n\na\0\nSEND\ndestination:/queue/q\n\nb\0";
    pond.set("q", "{}");
    Client::open(&pond).write(stream);
    eventually("both are stored", || pond.count("q", "ready") == 2);
    let mut client = Client::open(&pond);
    for byte in stream.bytes() {
        client.write([byte]);
    }
    client.half_close();
    let answers: Vec<_> =
        std::iter::from_fn(|| client.next()).map(|frame| frame.first_line).collect();
    assert_eq!(answers, ["CONNECTED", "RECEIPT"]);
    assert_eq!(pond.states("q"), ["a:ready", "b:ready", "a:ready", "b:ready"]);
}

#[test]
fn a_name_that_is_not_allowed_cannot_be_subscribed_to() {
    let dir = scratch();
    Server::start(&dir).cli(&["send", "old", "left over"]).ok();
    let server = Server::start_with(&dir, &[], &[("MILLPOND_ALLOWED_QUEUES", "new")]);
    for destination in ["/queue/other", "/topic/other", "/topic/other\ngroup:g"] {
        let mut client = Client::stomp(&server);
        client.write(format!("SUBSCRIBE\nid:0\ndestination:{destination}\n\n\0"));
        client.refused("allowed_queues");
    }
    let mut client = Client::stomp(&server);
    client.call("SUBSCRIBE\nid:0\ndestination:/queue/old");
    assert_eq!(client.message().text(), "left over");
}
