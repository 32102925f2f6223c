//! The native HTTP API's exact JSON and errors. The rules behind it are tested in the conformance
//! suite.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn replies_have_the_documented_shapes() {
    let dir = scratch();
    let server = Server::start(&dir);
    let raw = r#"{ "b":1.10, "a":null }"#;
    let send = format!(r#"{{"json":{raw},"id":"one","headers":{{"h":"v"}},"lease":90}}"#);
    let sent = server.api("POST /api/queues/q/send", &send);
    assert_eq!(sent, json!({"messages": [{"id": "one", "state": "ready", "duplicate": false}]}));

    let mut job =
        server.api("POST /api/queues/q/receive", r#"{"worker":"w"}"#)["messages"][0].take();
    for varying in ["created_at", "leased_at", "lease_expires_at", "receipt"] {
        assert!(job.as_object_mut().unwrap().remove(varying).unwrap().is_string());
    }
    let expected = json!({
        "id": "one", "state": "leased", "body": raw, "content_type": "application/json",
        "headers": {"h": "v"}, "priority": 0, "key": null, "attempt": 1, "max_attempts": 20, "lease": "1m 30s",
        "last_error": null, "finished_at": null, "worker": "w", "extensions": 0,
    });
    assert_eq!(job, expected);

    let expected = json!({
        "name": "q", "paused": false, "counts": {"scheduled": 0, "ready": 0, "leased": 1, "dead": 0},
        "settings": {
            "lease": "30s", "timeout": null, "max_attempts": 20, "backoff": {"min": "1s", "max": "1h"},
            "dedupe_window": "10m", "keep_finished": "0s", "keep_dead": "forever",
            "max_messages": null, "concurrency": null, "key_concurrency": 1, "rate": null,
            "key_rate": null, "schema": null, "labels": {}, "keep_results": "1d", "keep_last": 1000,
            "dead_letter_queue": null, "delay": "0s", "ttl": null, "key_share": null,
        },
    });
    assert_eq!(server.api("GET /api/queues/q", ""), expected);
    assert_eq!(server.api("PUT /api/queues/q", &expected["settings"].to_string()), expected);
    assert_eq!(
        server.api("GET /api/queues?limit=&after=", ""),
        json!({"queues": [expected], "next": null})
    );
    assert_eq!(
        server.api("POST /api/queues/q/ack", r#"{"ids":["one"]}"#),
        json!({"results": ["ok"]})
    );

    server.api("POST /api/queues/q/send", r#"{"messages":[{"json":null},{"body_base64":"/wA="}]}"#);
    let listed = server.api("GET /api/queues/q/messages?state=ready", "");
    assert_eq!(listed["messages"][0]["body"], "null");
    assert_eq!(listed["messages"][1]["body_base64"], "/wA=");
    assert_eq!(listed["messages"][1].get("body"), None);
}

#[test]
fn bad_requests_get_a_clear_error_and_change_nothing() {
    let dir = scratch();
    let server = Server::start(&dir);
    let large = format!(r#"{{"body":"{}"}}"#, "x".repeat((1 << 20) + 1));
    let many = format!(r#"{{"messages":[{}{{"body":""}}]}}"#, r#"{"body":""},"#.repeat(20_000));
    let deep = format!(r#"{{"body":"","headers":{}}}"#, "[".repeat(100_000));
    let send = "POST /api/queues/q/send";
    let cases = [
        (send, r#"{"body":"#, 400, "not valid JSON"),
        (send, r#"{"body":"a"} {}"#, 400, "not valid JSON"),
        (send, r#"[{"body":"a"}]"#, 400, "array"),
        (send, "{}", 400, "exactly one of"),
        (send, r#"{"body":"a","json":1}"#, 400, "exactly one of"),
        (send, r#"{"body":{"a":1}}"#, 400, "`body`"),
        (send, r#"{"body_base64":"!"}"#, 400, "base64"),
        (send, r#"{"body":"a","prority":1}"#, 400, "did you mean `priority`"),
        (send, r#"{"body":"a","priority":-1}"#, 400, "0 to 2147483647"),
        (
            send,
            r#"{"messages":[{"body":"a"},{"body":"b","delay":"soon"}]}"#,
            400,
            "messages[1].delay",
        ),
        (send, r#"{"messages":[{"body":"a"}],"delay":5}"#, 400, "move them into each message"),
        (send, r#"{"body":"a","deliver_at":"2027-01-01 09:00"}"#, 400, "offset"),
        (send, r#"{"body":"a","delay":1,"deliver_at":"2027-01-01T09:00:00Z"}"#, 400, "not both"),
        (send, r#"{"body":"a","key":""}"#, 400, "the key is empty"),
        (send, &deep, 400, "headers"),
        (send, &large, 413, "max_message_size"),
        (send, &many, 413, "10000"),
        ("POST /api/queues/%FF/send", r#"{"body":"a"}"#, 400, "UTF-8"),
        ("POST /api/queues/a%0Ab/send", r#"{"body":"a"}"#, 400, "control character"),
        ("POST /api/queues/q/receive", r#"{"wait":"2h"}"#, 400, "an hour"),
        ("POST /api/queues/q/ack", "{}", 400, "`receipts`"),
        ("POST /api/queues/q/purge", r#"{"all":false}"#, 400, "state"),
        ("POST /api/queues/q/redrive", "{}", 400, "one of"),
        ("POST /api/queues/q/redrive", r#"{"error":""}"#, 400, "is empty"),
        ("GET /api/queues?limit=a=", "", 400, "`limit`"),
        ("POST /api/queues/q/pause", r#"{"for":5}"#, 400, "`for`"),
        ("PUT /api/queues/q", r#"{"max_attempts":0}"#, 400, "-1"),
        ("PUT /api/queues/q", r#"{"rate":{"limit":1}}"#, 400, "`per`"),
        ("PUT /api/queues/q", r#"{"schema":"missing"}"#, 404, "register it first"),
        ("PUT /api/schedules/s", r#"{"queue":"q","message":{"body":""}}"#, 400, "`cron`"),
        ("POST /api/preview-schedule", r#"{"cron":"@daily","count":0}"#, 400, "`count`"),
        ("PUT /api/schemas/s", "", 400, "not valid JSON"),
        ("GET /api/queues?limt=1", "", 400, "did you mean `limit`"),
        ("GET /api/queues/q", "", 404, "no queue"),
        ("GET /api/nothing", "", 404, "/api/docs/"),
        ("GET /api/queues/q/send", "", 405, "GET"),
    ];
    for (request, body, status, naming) in cases {
        let reply = server.http(request, &[JSON], body);
        let error = &reply.json()["error"];
        let is_clear =
            error["code"].is_string() && error["message"].as_str().unwrap().contains(naming);
        assert!(
            reply.status == status && is_clear,
            "{request} {body:.80}: {} {error}",
            reply.status
        );
    }
    let endless = server.http(send, &[JSON, "Content-Length: 99999999999"], "{");
    assert_eq!((endless.status, &endless.json()["error"]["code"]), (413, &json!("too_large")));
    assert_eq!(server.api("GET /api/queues", "")["queues"], json!([]));
}

#[test]
fn neither_web_pages_nor_strangers_behind_a_proxy_reach_the_server() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.api("POST /add", r#"{"body":"kept"}"#);
    let hostile = [
        "Host: evil.example",
        "Host: localhost.evil.example:1337",
        "Host: 127.0.0.1.evil.example",
        "Origin: http://evil.example",
        "Origin: http://localhost:3000",
        "Origin: null",
        "X-Forwarded-For: 203.0.113.9",
        "X-Forwarded-For: 203.0.113.9, 127.0.0.1",
        "X-Real-IP: 2001:db8::1",
        r#"Forwarded: proto=https;For="[2001:db8::1]:4711""#,
    ];
    for header in hostile {
        for request in ["POST /purge", "POST /api/queues/q/send", "GET /api/queues", "GET /stats"] {
            assert_eq!(
                server.http(request, &[JSON, header], "{}").status,
                403,
                "{request} {header}"
            );
        }
    }
    for headers in [
        &[][..],
        &["Content-Type: application/x-www-form-urlencoded"],
        &["Content-Type: text/plain"],
    ] {
        let reply = server.http("POST /api/queues/tlq/purge", headers, r#"{"all":true}"#);
        assert!(reply.status == 415 && reply.body.contains("-H 'Content-Type: application/json'"));
    }
    for host in ["LOCALHOST", "127.0.0.1:1", "[::1]:1337", "[::1]"] {
        let headers = [&format!("Host: {host}")[..], &format!("Origin: http://{host}")];
        assert_eq!(server.http("GET /stats", &headers, "").json()["ready"], 1);
    }
    for header in [
        "X-Forwarded-For: ::1, ::ffff:127.0.0.1",
        "Forwarded: for=127.0.0.1;by=proxy",
        "X-Real-IP: ",
    ] {
        assert_eq!(server.http("GET /stats", &[header], "").json()["ready"], 1, "{header}");
    }
    assert_eq!(server.http("GET /healthz", &["X-Real-IP: 203.0.113.9"], "").status, 200);
}

#[test]
fn the_openapi_document_is_whole_and_its_page_needs_no_network() {
    fn references<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
        found.extend(value.get("$ref").and_then(Value::as_str));
        let children = value.as_object().into_iter().flat_map(|fields| fields.values());
        for child in children.chain(value.as_array().into_iter().flatten()) {
            references(child, found);
        }
    }
    let dir = scratch();
    let server = Server::start(&dir);
    let document = server.api("GET /api/openapi.json", "");
    let mut found = Vec::new();
    references(&document, &mut found);
    assert!(found.len() > 50);
    for reference in found {
        assert!(document.pointer(&reference[1..]).is_some(), "{reference} leads nowhere");
    }
    // The settings that the server shows, nulls included, must match the document's own schema.
    let schema =
        json!({"$ref": "#/components/schemas/Settings", "components": document["components"]});
    server.api("PUT /api/schemas/settings", &schema.to_string());
    let queue = server.api("PUT /api/queues/q", r#"{"schema":"settings"}"#);
    server.api("POST /api/queues/q/send", &json!({"json": queue["settings"]}).to_string());
    let manual = include_str!("../../../../docs/http-api.md");
    for (path, operations) in document["paths"].as_object().unwrap() {
        assert!(manual.contains(&format!("{path}`")), "{path} is not in the manual");
        assert!(operations.get("post").is_none_or(|post| post.get("requestBody").is_some()));
    }

    let page = server.http("GET /api/docs/", &[], "");
    assert!(page.status == 200 && !page.body.contains("://"));
    assert_eq!(server.http("GET /api/docs/swagger-ui-bundle.js", &[], "").status, 200);
    let setup = server.http("GET /api/docs/swagger-initializer.js", &[], "").body;
    assert!(setup.contains("../openapi.json") && setup.contains(r#""validatorUrl": "none""#));
    assert_eq!(server.api("GET /healthz", ""), json!({"status": "ok"}));
}

#[test]
fn sigterm_answers_waiting_receivers_and_exits_cleanly() {
    let dir = scratch();
    let mut server = Server::start(&dir);
    let _idle = server.connect();
    let waiting = server.begin("POST /api/queues/q/receive", &[JSON], r#"{"wait":"1h"}"#);
    // The receive creates the queue.
    while server.http("GET /api/queues/q", &[], "").status != 200 {}
    assert_eq!(server.terminate(), 0);
    assert_eq!(Reply::read(waiting).json(), json!({"messages": []}));
}

/// A queue's name with an escape in it goes through the router, and a plain one takes the shortcut.
#[test]
fn the_shortcut_answers_as_the_router_does() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.api("POST /api/queues/q/send", r#"{"body":"","id":"known","delay":"1h"}"#);
    let bodies =
        [r#"{"body":"","id":"known"}"#, r#"{"ids":["known"]}"#, "{}", "", "[", r#"{"x":1}"#];
    let headers = [&[JSON][..], &[], &[JSON, "Idempotency-Key: é"]];
    let mut statuses = std::collections::BTreeSet::new();
    for action in ["send", "receive", "ack"] {
        for (body, headers) in bodies.iter().flat_map(|body| headers.map(|it| (body, it))) {
            let [short, routed] = ["q", "%71"].map(|queue| {
                let reply =
                    server.http(&format!("POST /api/queues/{queue}/{action}"), headers, body);
                let head = reply.head.lines().filter(|line| !line.starts_with("date:"));
                let head: std::collections::BTreeSet<_> = head.map(String::from).collect();
                (reply.status, head, reply.body)
            });
            assert_eq!(short, routed, "{action} {headers:?} {body}");
            statuses.insert(short.0);
        }
    }
    assert_eq!(statuses, [200, 400, 415].into());
}
