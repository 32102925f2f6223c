//! TLQ's routes, through its own client and byte for byte.

use serde_json::{Value, json};
use tlq_client::{MessageState, TlqClient};

use crate::harness::*;

fn ids(message: &Value) -> String {
    json!({"ids": [message["id"]]}).to_string()
}

fn get_one(server: &Server) -> Value {
    server.api("POST /get", "{}")[0].clone()
}

/// Waits until the count `name` in `/stats` is 1.
fn await_stat(server: &Server, name: &str) {
    let start = std::time::Instant::now();
    while server.api("GET /stats", "")[name] != 1 {
        assert!(start.elapsed().as_secs() < 30, "{name} never became 1");
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

#[tokio::test]
async fn tlqs_own_client_works_and_its_messages_survive_a_kill() {
    let dir = scratch();
    let server = Server::start(&dir);
    let client = TlqClient::new("localhost", server.port).unwrap();
    assert!(client.health_check().await.unwrap());
    assert_eq!(client.get_messages(5).await.unwrap(), []);
    let first = client.add_message("first").await.unwrap();
    assert_eq!(
        (first.state, first.lock_until, first.id.get_version_num()),
        (MessageState::Ready, None, 7)
    );
    client.add_message("\0\"é").await.unwrap();
    drop(server);

    let server = Server::start(&dir);
    let client = TlqClient::new("localhost", server.port).unwrap();
    let got = client.get_message().await.unwrap().unwrap();
    assert_eq!((got.id, got.state, got.retry_count), (first.id, MessageState::Processing, 0));
    assert_eq!(client.retry_messages(&[first.id, first.id]).await.unwrap(), "Success");
    let got = client.get_messages(10).await.unwrap();
    let seen: Vec<_> = got.iter().map(|message| (&*message.body, message.retry_count)).collect();
    assert_eq!(seen, [("\0\"é", 0), ("first", 1)]);

    assert_eq!(client.delete_message(first.id).await.unwrap(), "Success");
    assert_eq!(client.stats().await.unwrap().processing, 1);
    assert_eq!(client.purge_queue().await.unwrap(), "Success");
    assert_eq!(server.api("GET /stats", ""), json!({"ready": 0, "processing": 0, "dead": 0}));
}

#[test]
fn replies_and_errors_are_tlqs() {
    let dir = scratch();
    let server = Server::start(&dir);
    let body_of = |bytes: usize| json!({"body": "\u{1}".repeat(bytes), "unknown": 1}).to_string();
    let fits = body_of(65_536);
    let too_long = body_of(65_537);
    let huge = body_of(400_000);
    let cases = [
        ("GET /hello", "", 200, Some(r#""Hello World""#)),
        ("GET /stats", "", 200, Some(r#"{"ready":0,"processing":0,"dead":0}"#)),
        ("POST /purge", "", 200, Some(r#""Success""#)),
        ("POST /add", &fits, 200, None),
        ("POST /add", &too_long, 400, Some("Message body size is too large")),
        ("POST /add", &huge, 413, None),
        ("POST /add", "{", 400, None),
        ("POST /add", r#"{"body":1}"#, 422, None),
        ("POST /get", r#"{"count":0}"#, 200, Some("[]")),
        ("POST /get", r#"{"count":-1}"#, 422, None),
        ("POST /get", "", 400, None),
        ("POST /delete", r#"{"ids":[]}"#, 400, Some("No message IDs provided")),
        ("POST /retry", r#"{"ids":["x","y"]}"#, 400, Some(r#"Invalid message IDs: ["x", "y"]"#)),
        ("GET /hello/", "", 404, Some("")),
        ("GET /add", "", 405, Some("")),
    ];
    for (request, body, status, expected) in cases {
        let reply = server.http(request, &[JSON], body);
        assert_eq!(reply.status, status, "{request} {body:.40}");
        assert!(expected.is_none_or(|expected| reply.body == expected), "{}", reply.body);
        let content_type =
            if status == 200 { "application/json" } else { "text/plain; charset=utf-8" };
        assert!(reply.body.is_empty() || reply.head.contains(content_type));
    }
    assert_eq!(server.http("POST /add", &[], r#"{"body":""}"#).status, 415);

    let ready = server.api("POST /add", r#"{"body":""}"#);
    server.api("POST /delete", &ids(&ready));
    let all = server.api("POST /get", r#"{"count":18446744073709551615}"#);
    assert_eq!(all[1]["id"], ready["id"], "a ready message cannot be deleted");
    server.api("POST /delete", &ids(&ready).to_uppercase().replace("IDS", "ids"));
    assert_eq!(server.api("GET /stats", "")["processing"], 2);
    assert_eq!(server.http("POST /purge", &[], "").body, r#""Success""#);
}

#[test]
fn lapsed_locks_kill_only_with_max_retries_and_a_late_delete_still_counts() {
    let dir = scratch();
    let variables =
        [("TLQ_LOCK_DURATION", "1"), ("TLQ_MAX_RETRIES", "1"), ("TLQ_MAX_MESSAGE_SIZE", "1k")];
    let server = Server::start_with(&dir, &[], &variables);
    let too_long = json!({"body": "x".repeat(1025)}).to_string();
    assert_eq!(server.http("POST /add", &[JSON], too_long).status, 400);

    server.api("POST /add", r#"{"body":"slow"}"#);
    let slow = get_one(&server);
    await_stat(&server, "ready");
    server.api("POST /delete", &ids(&slow));
    assert_eq!(get_one(&server), Value::Null);

    server.api("POST /add", r#"{"body":"doomed"}"#);
    for retry_count in 0..3 {
        let message = get_one(&server);
        assert_eq!(message["retry_count"], retry_count);
        server.api("POST /retry", &ids(&message));
    }
    get_one(&server);
    await_stat(&server, "dead");
    drop(server);

    let server = Server::start_with(&dir, &[], &[("TLQ_MAX_RETRIES", "many")]);
    let settings = &server.api("GET /api/queues/tlq", "")["settings"];
    assert_eq!((&settings["lease"], &settings["max_attempts"]), (&json!("1m"), &json!(-1)));
    server.api("PUT /api/queues/tlq", r#"{"lease":"5m"}"#);
    drop(server);
    assert_eq!(Server::start(&dir).api("GET /api/queues/tlq", "")["settings"]["lease"], "5m");
}

#[test]
fn a_message_that_tlqs_clients_cannot_read_is_dead_with_the_reason() {
    let dir = scratch();
    let server = Server::start(&dir);
    let messages =
        r#"{"messages":[{"body":"","id":"mine"},{"body_base64":"/w=="},{"body":"fine"}]}"#;
    server.api("POST /api/queues/tlq/send", messages);
    let got = server.api("POST /get", r#"{"count":3}"#);
    assert_eq!((got.as_array().unwrap().len(), &got[0]["body"]), (1, &json!("fine")));
    assert_eq!(server.api("GET /api/queues/tlq/errors", "")["errors"][0]["count"], 2);
}
