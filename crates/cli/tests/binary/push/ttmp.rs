//! TTMP's commands, and the port that TTMP shares with STOMP.

use super::*;

on_each_engine! {
    fn a_person_can_send_look_and_finish(pond) {
        let (mut client, reply_to) = Client::ttmp(&pond);
        let key = reply_to.strip_prefix("ttmp://localhost/session/").unwrap();
        assert!(key.len() == 32 && u128::from_str_radix(key, 16).is_ok());
        let sent = client.ok(&format!("SEND ttmp://elsewhere:1/queue/a%20b\nsession: {key}\nto: me\nfirst"));
        client.ok("send /queue/a b\r\nid: 2\r\n\r\nto: be kept\n");
        assert_eq!(&client.ok("SEND /queue/a b\nid: 2\nagain")["duplicate"], "true");

        client.ok("subscribe /queue/a%20b");
        let first = client.message();
        assert_eq!(first.first_line, "MESSAGE ttmp://localhost/queue/a%20b");
        let id = format!("message-id: {}", &sent["message-id"]);
        assert_eq!(first.headers, [&id, "ack: 1", "redelivered: false", "to: me"]);
        client.ok("TOUCH 1");
        assert_eq!(pond.states("a%20b"), ["to: be kept\n:ready", "first:leased"]);
        assert_eq!(pond.messages("a%20b")[1]["extensions"], 1);

        // The next delivery does not wait for the answer to the ACK, so they can come in either
        // order.
        client.write("ACK 1\0");
        let mut both = [client.next().unwrap(), client.next().unwrap()];
        both.sort_by_key(|frame| frame.first_line.clone());
        assert_eq!((&both[0]["ack"], &*both[1].first_line), ("2", "OK"));
        client.error("ACK 1", "not yours to answer");
        client.ok("NACK 2\nerror: no paper\ndelay: 1h");
        client.ok("UNSUBSCRIBE /queue/a b");
        assert_eq!(pond.messages("a%20b")[0]["last_error"], "no paper");
        assert_eq!(&client.ok("SEND /topic/t\nnews")["offset"], "0");
        client.ok("LOGOUT");
        assert_eq!(client.next(), None);
    }

    fn each_command_of_a_batch_gets_its_own_answer(pond) {
        pond.set("full", r#"{"max_messages":2}"#);
        let (mut client, _) = Client::ttmp(&pond);
        let round = |n| format!("SEND /queue/full\n{n}\0SEND /topic/t\n{n}\0ACK 9\0SEND /queue/q\n{n}\0");
        client.write((0..4).map(round).collect::<String>() + "HELP");
        client.half_close();
        let answers = std::iter::from_fn(|| client.next()).map(|frame| frame.first_line[..1].to_owned());
        assert_eq!(answers.collect::<String>(), ["OOEO", "OOEO", "EOEO", "EOEO", "E"].concat());
        assert_eq!(pond.states("full"), ["0:ready", "1:ready"]);
        assert_eq!(pond.states("q"), ["0:ready", "1:ready", "2:ready", "3:ready"]);
        assert_eq!(pond.api("GET /api/topics/t", "")["end_offset"], 4);
    }
}

#[test]
fn an_error_says_what_to_type_and_the_subscription_goes_on() {
    let pond = Pond::new(None);
    let (_other, others_reply_to) = Client::ttmp(&pond);
    let others_key = others_reply_to.rsplit('/').next().unwrap();
    let (mut client, _) = Client::ttmp(&pond);
    client.ok("SUBSCRIBE /queue/q");
    let cases = [
        ("", "type HELP"),
        ("PUT \u{1b}[2J", "type HELP"),
        ("BEGIN", "STOMP"),
        ("SEND\nhello", "type SEND /queue/jobs"),
        ("SEND /queue/q", "needs a body"),
        ("SEND q\nhello", "/queue/NAME"),
        ("SEND /queue/%0A\nhello", "control character"),
        ("SEND /session/12\nhello", "32 hex digits"),
        (&format!("SEND /queue/q\nsession: {others_key}\nhello"), "leave the header out"),
        ("SEND /queue/q\nDelay: soon\nhello", "`delay`"),
        ("SEND /queue/q\nbody-encoding: base64\n!", "base64"),
        (&format!("SEND /queue/q\n{}", "x".repeat((1 << 20) + 1)), "max_message_size"),
        ("SUBSCRIBE /queue/q", "UNSUBSCRIBE"),
        ("SUBSCRIBE /queue/r\nprefech: 2", "use ack, prefetch"),
        ("SUBSCRIBE /queue/r\nack:auto", "with the space"),
        ("UNSUBSCRIBE /queue/r", "no subscription"),
        ("ACK", "type ACK 1"),
        ("TOUCH 1", "not yours"),
        ("LOGIN /\nlogin: a\npasscode: b", "already"),
    ];
    for (command, naming) in &cases {
        client.error(command, naming);
    }

    client.write(format!("SEND /queue/q\n{}", "x".repeat(2 << 20)));
    assert!(client.expect("ERROR").first_line.contains("up to its NUL"));
    client.write("\nSEND /queue/q\nstill the same frame\0");
    assert!(client.ok("help").text().contains("SUBSCRIBE"));
    pond.put("q", &["the only one"]);
    assert_eq!(client.message().text(), "the only one");
}

#[test]
fn a_login_comes_first_and_has_three_tries() {
    let pond = Pond::new(None);
    let mut client = Client::open(&pond);
    client.ok("HELP");
    for command in ["SEND /queue/q\nhello", "SUBSCRIBE /queue/q", "ACK 1", "NACK 1", "TOUCH 1"] {
        client.error(command, "log in first: type LOGIN");
    }
    client.error("LOGIN /", "needs `login`");
    client.error("LOGIN /\nlogin: me", "needs `passcode`");
    client.error("LOGIN", "last try");
    assert_eq!(client.next(), None);
    assert_eq!(pond.api("GET /api/queues", "")["queues"], serde_json::json!([]));
}

#[test]
fn what_ttmp_cannot_carry_is_encoded_or_left_out() {
    let pond = Pond::new(None);
    let (mut client, _) = Client::ttmp(&pond);
    client.ok("SEND /queue/q\nBody-Encoding: base64\ncontent-length: 1\n\nYQ\nBi\n");
    let headers = serde_json::json!({"a b": "x", "Session": "x", "ack": "9", "note": "1\r\n\n2\0"});
    pond.api(
        "POST /api/queues/q/send",
        &serde_json::json!({"body": "", "headers": headers}).to_string(),
    );
    let stored = &pond.messages("q")[0];
    assert_eq!((&stored["body"], &stored["headers"]), (&"a\0b".into(), &serde_json::json!({})));
    client.ok("SUBSCRIBE /queue/q\nack: auto");
    let encoded = client.message();
    assert_eq!((&encoded["body-encoding"], &*encoded.text()), ("base64", "YQBi"));
    assert_eq!(client.message().headers[1..], ["ack: 2", "redelivered: false", "note: 1   2 "]);
}

#[test]
fn a_web_page_cannot_get_commands_in() {
    let pond = Pond::new(None);
    for path in ["/".into(), "/x".repeat(200_000)] {
        let mut client = Client::open(&pond);
        client.write(format!(
            "POST {path} HTTP/1.1\r\n\r\n\0LOGIN /\nlogin: a\npasscode: b\0SEND /queue/q\nx\0"
        ));
        let reply = crate::harness::Reply::read(client.0.into_inner());
        assert!(
            reply.status == 400 && reply.body.contains(&format!("port {}", pond.port)),
            "{}",
            reply.body
        );
    }
    assert_eq!(pond.http("GET /api/queues/q", &[], "").status, 404);

    let upgrade = |more: &str| {
        let headers = [&UPGRADE[..], &[more]].concat();
        let lines = BufReader::new(pond.begin("GET /ws", &headers, "")).lines().map(Result::unwrap);
        lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n").to_lowercase()
    };
    assert!(upgrade("Origin: http://example.org").starts_with("http/1.1 403"));
    let chosen = upgrade("Sec-WebSocket-Protocol: v10.stomp, v11.stomp, mqtt");
    assert!(
        chosen.starts_with("http/1.1 101") && chosen.contains("protocol: v11.stomp"),
        "{chosen}"
    );
    assert!(!upgrade("Origin: http://localhost").contains("protocol:"));
    assert!(pond.http("GET /ws", &[], "").body.contains("STOMP over WebSocket"));

    let mut client = Client::open(&pond);
    client.write([0x16, 3, 1]);
    assert_eq!(client.0.fill_buf().unwrap()[0], 0x15, "a TLS alert");
    let mut client = Client::open(&pond);
    client.error(&"x".repeat(200_000), "up to its NUL");
    client.ok("HELP");
}
