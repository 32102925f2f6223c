//! Requests and replies over STOMP, TTMP and HTTP, through `reply-to` addresses.

use serde_json::json;

use super::*;

/// Checks that replies reach requesters who are connected to `home`, from clients of `away`.
fn replies_find_their_owners(home: &Server, away: &Server) {
    let mut worker = Client::stomp(away);
    worker.call("SUBSCRIBE\nid:0\ndestination:/queue/q\nack:client");

    // The client first gets a reply without subscribing, as with RabbitMQ, and then subscribes, as
    // with ActiveMQ.
    let mut client = Client::stomp(home);
    client.send("destination:/queue/q\nreply-to:/temp-queue/x\ncorrelation-id:7", "ping");
    let request = worker.message();
    let to = format!("destination:{}", &request["reply-to"]);
    worker.call("BEGIN\ntransaction:t");
    worker.send(
        &format!("{to}\ntransaction:t\ncorrelation-id:{}\nttl:1", &request["correlation-id"]),
        "pong",
    );
    worker.call(&format!("ACK\nid:{}\ntransaction:t", &request["ack"]));
    worker.call("COMMIT\ntransaction:t");
    let reply = client.message();
    assert_eq!((&reply["subscription"], &reply["correlation-id"]), ("/temp-queue/x", "7"));
    client.call("SUBSCRIBE\nid:own\ndestination:/temp-queue/x");
    worker.send(&to, "again");
    assert_eq!(&client.message()["subscription"], "own");

    let (mut person, reply_to) = Client::ttmp(home);
    let (mut colleague, _) = Client::ttmp(away);
    worker.send(&format!("destination:{}", reply_to.replace(':', "\\c")), "from STOMP");
    colleague.ok(&format!("SEND {}\nfrom TTMP", reply_to.trim_start_matches("ttmp://localhost")));
    away.api("POST /api/reply", &json!({"to": reply_to, "body": "from HTTP"}).to_string());
    colleague.error(&format!("SUBSCRIBE {reply_to}"), "only its owner");
    person.error(&format!("SEND {reply_to}\nto myself"), "for receiving");
    person.ok(&format!("SUBSCRIBE {reply_to}"));
    assert_eq!(person.bodies(3), ["from STOMP", "from TTMP", "from HTTP"]);

    client.call("DISCONNECT");
    worker.send(&to, "too late, and no error");
    assert_eq!(home.api("GET /api/queues", "")["queues"].as_array().unwrap().len(), 1);
}

#[test]
fn replies_find_their_owners_on_one_server() {
    let pond = Pond::new(None);
    replies_find_their_owners(&pond, &pond);
    let refusal = pond.http("POST /api/reply", &[crate::harness::JSON], r#"{"to":"q","body":""}"#);
    assert!(refusal.status == 400 && refusal.body.contains("reply-to"), "{}", refusal.body);
}

#[test]
fn replies_find_their_owners_through_another_server() {
    let pond = Pond::new(Some(Database::new()));
    replies_find_their_owners(&pond, &Pond::start(&pond.dir, &pond.database));

    let admin = |sql| millpond_testing::psql(&pond.database.as_ref().unwrap().url, &[sql]).unwrap();
    let stray = json!({"to": format!("/session/{:032x}", 1), "body": ""});
    pond.api("POST /api/reply", &stray.to_string());
    assert_ne!(admin("update millpond.replies set created_at = 0 returning 1"), "");
    eventually("what nobody takes is removed", || {
        admin("select count(*) from millpond.replies") == "0"
    });
}

#[test]
fn a_reply_queue_is_bounded() {
    let pond = Pond::new(None);
    let (mut owner, reply_to) = Client::ttmp(&pond);
    let (mut sender, _) = Client::ttmp(&pond);
    for batch in 0..11 {
        sender.write(
            (0..1000).map(|n| format!("SEND {reply_to}\n{batch} {n}\0")).collect::<String>(),
        );
        for _ in 0..1000 {
            sender.expect("OK");
        }
    }
    owner.ok(&format!("SUBSCRIBE {reply_to}"));
    assert_eq!(owner.bodies(10_000).pop().unwrap(), "9 999");
    sender.ok(&format!("SEND {reply_to}\nlater"));
    assert_eq!(owner.message().text(), "later");
}
