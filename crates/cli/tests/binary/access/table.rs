//! Tries every route and frame as each role and without a login, against a table of who may use it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::*;

/// Every caller, by letter: `a` admin, `w` worker, `p` producer, `v` viewer, `o` an admin of other
/// queues, and `n` a caller that has not logged in.
const ALL: &str = "awpvon";
pub const SENDERS: &str = "awp";
pub const WORKERS: &str = "aw";
pub const READERS: &str = "awv";
/// The callers that may use a reading route that names no queue.
const ANY_READER: &str = "awvo";
pub const ADMIN: &str = "a";

const BODY: &str = r#"{"body":"x"}"#;
const RECEIPTS: &str = r#"{"receipts":[]}"#;
const EVERY: &str = r#"{"all":true}"#;
const REPLY: &str = r#"{"to":"/session/00000000000000000000000000000000","body":"x"}"#;
const IDS: &str = r#"{"ids":["00000000-0000-0000-0000-000000000000"]}"#;

/// Each route, with a valid body and the letters of the callers that may use it.
#[rustfmt::skip]
const ROUTES: &[(&str, &str, &str)] = &[
    ("GET /healthz", "", ALL),
    ("GET /readyz", "", ALL),
    ("GET /api/me", "", ALL),
    ("GET /api/database", "", "awpo"),
    ("GET /api/vitals", "", ANY_READER),
    ("GET /metrics", "", ANY_READER),
    ("GET /api/export", "", ADMIN),
    ("POST /api/import", r#"{"lines":[]}"#, ADMIN),
    ("POST /api/commit", r#"{"send":[{"queue":"tlq","body":"x"}]}"#, SENDERS),
    ("POST /api/reply", REPLY, "awpo"),
    ("GET /api/queues", "", ANY_READER),
    ("POST /api/queues/{queue}/send", BODY, SENDERS),
    ("POST /api/queues/{queue}/receive", "{}", WORKERS),
    ("POST /api/queues/{queue}/ack", RECEIPTS, WORKERS),
    ("POST /api/queues/{queue}/nack", RECEIPTS, WORKERS),
    ("POST /api/queues/{queue}/release", RECEIPTS, WORKERS),
    ("POST /api/queues/{queue}/extend", RECEIPTS, WORKERS),
    ("POST /api/receive", r#"{"queues":["tlq"]}"#, WORKERS),
    ("GET /api/bundles/{name}", "", READERS),
    ("GET /api/bundles/{name}/results", "", READERS),
    ("GET /api/queues/{queue}", "", READERS),
    ("GET /api/queues/{queue}/messages", "", READERS),
    ("GET /api/queues/{queue}/messages/{id}", "", READERS),
    ("GET /api/queues/{queue}/errors", "", READERS),
    ("PUT /api/queues/{queue}", r#"{"lease":5}"#, ADMIN),
    ("POST /api/queues/{queue}/pause", "{}", ADMIN),
    ("POST /api/queues/{queue}/resume", "{}", ADMIN),
    ("POST /api/queues/{queue}/messages/{id}/retry", "{}", ADMIN),
    ("POST /api/bundles/{name}/cancel", "{}", ADMIN),
    ("POST /api/queues/{queue}/cancel", r#"{"ids":["tlq"]}"#, ADMIN),
    ("POST /api/queues/{queue}/redrive", EVERY, ADMIN),
    ("POST /api/queues/{queue}/purge", EVERY, ADMIN),
    ("DELETE /api/queues/{queue}", "", ADMIN),
    ("GET /api/topics", "", ANY_READER),
    ("POST /api/topics/{topic}/publish", BODY, SENDERS),
    ("GET /api/topics/{topic}", "", READERS),
    ("GET /api/topics/{topic}/messages", "", READERS),
    ("GET /api/topics/{topic}/groups/{group}", "", READERS),
    ("POST /api/topics/{topic}/groups/{group}/poll", "{}", WORKERS),
    ("POST /api/topics/{topic}/groups/{group}/ack", RECEIPTS, WORKERS),
    ("POST /api/topics/{topic}/groups/{group}/nack", RECEIPTS, WORKERS),
    ("POST /api/topics/{topic}/groups/{group}/release", RECEIPTS, WORKERS),
    ("POST /api/topics/{topic}/groups/{group}/extend", RECEIPTS, WORKERS),
    ("POST /api/topics/{topic}/groups/{group}/seek", r#"{"to":"end"}"#, ADMIN),
    ("PUT /api/topics/{topic}/groups/{group}", r#"{"max_attempts":5}"#, ADMIN),
    ("DELETE /api/topics/{topic}/groups/{group}", "", ADMIN),
    ("PUT /api/topics/{topic}", r#"{"retain_for":5}"#, ADMIN),
    ("DELETE /api/topics/{topic}", "", ADMIN),
    ("GET /api/schedules", "", ANY_READER),
    ("POST /api/preview-schedule", r#"{"cron":"@yearly"}"#, ANY_READER),
    ("GET /api/schedules/{name}", "", READERS),
    // The admin `o` may use the queue `other`, but not the queue of the schedule that this would
    // replace.
    ("PUT /api/schedules/{name}", r#"{"cron":"@yearly","queue":"other","message":{"body":"x"}}"#, ADMIN),
    ("POST /api/schedules/{name}/run", "{}", ADMIN),
    ("POST /api/schedules/{name}/pause", "{}", ADMIN),
    ("POST /api/schedules/{name}/resume", "{}", ADMIN),
    ("DELETE /api/schedules/{name}", "", ADMIN),
    ("GET /api/schemas", "", READERS),
    ("GET /api/schemas/{name}", "", READERS),
    ("PUT /api/schemas/{name}", r#"{"type":"array"}"#, ADMIN),
    ("DELETE /api/schemas/{name}", "", ADMIN),
    ("GET /hello", "", ALL),
    ("GET /stats", "", READERS),
    ("POST /add", BODY, SENDERS),
    ("POST /get", "{}", WORKERS),
    ("POST /delete", IDS, WORKERS),
    ("POST /retry", IDS, WORKERS),
    ("POST /purge", "{}", ADMIN),
];

/// Starts a server with a queue, a bundle, a topic, a group, a schedule and a schema, all named
/// `tlq`. Also returns each caller's letter and access token.
pub fn populated() -> (TempDir, Server, Vec<(char, String)>) {
    let dir = scratch();
    let roles = ["a admin", "w worker", "p producer", "v viewer", "o admin --queues oth*"];
    let add = |role: &str| {
        (
            role.chars().next().unwrap(),
            user(&dir, &format!("add {} --token --role {}", &role[..1], &role[2..]), ""),
        )
    };
    let mut callers = Vec::from(roles.map(add));
    callers.push(('n', String::new()));
    let server = serve(&dir, &[], &[]);
    for (request, body) in [
        ("POST /api/queues/tlq/send", r#"{"id":"tlq","body":"x","delay":"1h","bundle":"tlq"}"#),
        ("POST /api/queues/tlq/send", BODY),
        ("POST /api/topics/tlq/groups/tlq/poll", "{}"),
        ("PUT /api/schedules/tlq", r#"{"cron":"@yearly","queue":"tlq","message":{"body":"x"}}"#),
        ("PUT /api/schemas/tlq", "{}"),
    ] {
        assert_eq!(call(&server, &callers[0].1, request, body).status, 200);
    }
    (dir, server, callers)
}

fn call(server: &Server, token: &str, request: &str, body: &str) -> Reply {
    let login = bearer(token);
    let path = request.split('/').map(|part| if part.starts_with('{') { "tlq" } else { part });
    server.http(
        &path.collect::<Vec<_>>().join("/"),
        &[JSON, &login][..2 - usize::from(token.is_empty())],
        body,
    )
}

#[test]
fn each_route_is_for_the_roles_that_its_row_names() {
    let (_dir, server, callers) = populated();
    let document = server.api("GET /api/openapi.json", "");
    let operations = document["paths"].as_object().unwrap().iter().flat_map(|(path, methods)| {
        methods
            .as_object()
            .unwrap()
            .keys()
            .map(move |method| format!("{} {path}", method.to_uppercase()))
    });
    let tlq = millpond_server::tlq::ROUTES.map(|(path, _)| {
        format!("{} {path}", if matches!(path, "/hello" | "/stats") { "GET" } else { "POST" })
    });
    assert_eq!(
        BTreeSet::from_iter(operations.chain(tlq)),
        ROUTES.iter().map(|row| row.0.to_owned()).collect()
    );

    let all_data = || call(&server, &callers[0].1, "GET /api/export", "").body;
    let before = all_data();
    for (request, body, allowed) in ROUTES {
        for (who, token) in callers.iter().filter(|(who, _)| !allowed.contains(*who)) {
            let reply = call(&server, token, request, body);
            assert_eq!(
                reply.status,
                if *who == 'n' { 401 } else { 403 },
                "{who} {request}: {}",
                reply.body
            );
        }
    }
    assert_eq!(all_data(), before);
    for (request, body, allowed) in ROUTES {
        for (who, token) in callers.iter().filter(|(who, _)| allowed.contains(*who)) {
            let reply = call(&server, token, request, body);
            assert_eq!(reply.status, 200, "{who} {request}: {}", reply.body);
        }
    }
    for unknown in ["GET /api/tomorrows-route", "GET /tomorrows-route", "GET /v1/tomorrows-route"] {
        let reply = call(&server, "", unknown, "");
        assert!(reply.status == 401 && reply.head.contains("www-authenticate: basic"), "{unknown}");
    }
}

#[test]
fn nothing_leads_around_a_users_queues() {
    let (_dir, server, callers) = populated();
    let [admin, producer, other] = [0, 2, 4].map(|at| &*callers[at].1);
    for name in ["a", "oth1", "oth2", "oth3", "z"] {
        call(&server, admin, &format!("PUT /api/queues/{name}"), "{}");
    }
    let list = |path: &str, field: &str| {
        let page = call(&server, other, &format!("GET /api/{path}"), "").json();
        let names =
            page[field].as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap());
        (names.collect::<Vec<_>>().join(" "), page["next"].clone())
    };
    assert_eq!(list("queues?limit=2", "queues"), ("oth1 oth2".into(), "oth2".into()));
    assert_eq!(list("queues?limit=2&after=oth2", "queues"), ("oth3".into(), Value::Null));
    assert_eq!([list("topics", "topics").0, list("schedules", "schedules").0], ["", ""]);
    let metrics = call(&server, other, "GET /metrics", "").body;
    assert!(
        metrics.contains("oth1") && !metrics.contains("tlq") && !metrics.contains("disk"),
        "{metrics}"
    );

    for (token, request, body) in [
        (
            other,
            "PUT /api/schedules/new",
            r#"{"cron":"@yearly","queue":"tlq","message":{"body":"x"}}"#,
        ),
        (
            other,
            "POST /api/commit",
            r#"{"send":[{"queue":"oth1","body":"x"},{"queue":"tlq","body":"x"}]}"#,
        ),
        (producer, "POST /api/commit", r#"{"ack":[{"queue":"tlq","receipt":"x"}]}"#),
        (other, "POST /api/queues/oth1/send", r#"{"body":"x","bundle":"tlq"}"#),
        (other, "POST /api/queues/oth1/send", r#"{"body":"x","after":"tlq"}"#),
        (other, "POST /api/commit", r#"{"send":[{"queue":"oth1","body":"x","bundle":"tlq"}]}"#),
        (other, "PUT /api/queues/oth1", r#"{"dead_letter_queue":"tlq"}"#),
        (other, "POST /api/receive", r#"{"queues":["oth1","tlq"]}"#),
        (
            other,
            "POST /api/receive",
            r#"{"queues":["oth1"],"ack":[{"queue":"tlq","receipt":"x"}]}"#,
        ),
    ] {
        assert_eq!(call(&server, token, request, body).status, 403, "{request} {body}");
    }
    // A follower does not tell its queue's users about a bundle that is in other queues.
    call(&server, admin, "POST /api/queues/oth1/send", r#"{"id":"f","body":"x","after":"tlq"}"#);
    let why = |token| {
        call(&server, token, "GET /api/queues/oth1/messages/f", "").json()["waiting"].take()
    };
    let [full, hidden] = [admin, other].map(why);
    assert!(hidden["reason"] == "after" && full != hidden, "{hidden}");
    // A cancel leaves a member that has moved out of the user's queues.
    call(&server, admin, "PUT /api/queues/oth2", r#"{"dead_letter_queue":"failed"}"#);
    let members = r#"{"messages":[{"body":"x","bundle":"own"},{"body":"y","bundle":"own"}]}"#;
    call(&server, other, "POST /api/queues/oth2/send", members);
    let job = call(&server, other, "POST /api/queues/oth2/receive", "{}").json();
    let nack = json!({"receipts": [job["messages"][0]["receipt"]], "dead": true});
    call(&server, other, "POST /api/queues/oth2/nack", &nack.to_string());
    let cancel = |token| call(&server, token, "POST /api/bundles/own/cancel", "{}").json();
    assert_eq!([other, other, admin].map(|token| cancel(token)["count"].take()), [1, 0, 1]);

    let send = |token| {
        server
            .http("POST /api/queues/oth1/send", &[JSON, &bearer(token), "Idempotency-Key: 1"], BODY)
            .body
    };
    assert!(send(admin) == send(admin) && send(admin) != send(other));
}

/// Each frame's command, destination and extra headers, with the letters of the callers that may
/// send it.
#[rustfmt::skip]
const FRAMES: &[(&str, &str, &str, &str)] = &[
    ("SEND", "/queue/tlq", "", SENDERS),
    ("SEND", "/topic/tlq", "", SENDERS),
    ("SEND", "/session/00000000000000000000000000000000", "", "awpo"),
    ("SUBSCRIBE", "/queue/tlq", "", WORKERS),
    ("SUBSCRIBE", "/topic/tlq", "", READERS),
    ("SUBSCRIBE", "/topic/tlq", "\ngroup:tlq", WORKERS),
];

/// Sends `frames` on a new STOMP connection, and returns the error code if they are refused.
fn over_stomp(server: &Server, is_websocket: bool, login: &str, frames: &str) -> Option<String> {
    let frames =
        format!("CONNECT\naccept-version:1.2\n{login}\n\0{frames}DISCONNECT\nreceipt:r\n\n\0");
    let mut answer = Vec::new();
    let mut stream = if is_websocket {
        server.begin("GET /ws", &UPGRADE, "")
    } else {
        Client::open(server).0.into_inner()
    };
    // This is the head of a WebSocket text message, with a mask that changes nothing.
    let head = [&[0x81, 0xfe][..], &(frames.len() as u16).to_be_bytes(), &[0; 4]].concat();
    std::io::Write::write_all(
        &mut stream,
        &[&head[..if is_websocket { 8 } else { 0 }], frames.as_bytes()].concat(),
    )
    .unwrap();
    std::io::Read::read_to_end(&mut stream, &mut answer).unwrap();
    let answer = String::from_utf8_lossy(&answer);
    let code =
        answer.split_once("\ncode:").map(|(_, rest)| rest.lines().next().unwrap().to_owned());
    assert!(code.is_some() || answer.contains("receipt-id:r"), "{answer}");
    code
}

#[test]
fn each_frame_is_for_the_roles_that_its_row_names() {
    let (_dir, server, callers) = populated();
    for (who, token) in &callers {
        let login =
            if *who == 'n' { String::new() } else { format!("login:{who}\npasscode:{token}\n") };
        let check = |frames: &str, allowed: &str| {
            let code = if *who == 'n' { "unauthorized" } else { "forbidden" };
            let expected = (!allowed.contains(*who)).then(|| code.to_owned());
            for is_websocket in [false, true] {
                assert_eq!(
                    over_stomp(&server, is_websocket, &login, frames),
                    expected,
                    "{who} {frames}"
                );
            }
            expected
        };
        for (verb, to, more, allowed) in FRAMES {
            let expected = check(
                &format!(
                    "{verb}\ndestination:{to}{}{more}\n\n\0",
                    if *verb == "SEND" { "" } else { "\nid:0" }
                ),
                allowed,
            );
            if *verb == "SEND" {
                check(
                    &format!(
                        "BEGIN\ntransaction:t\n\n\0SEND\ndestination:{to}\ntransaction:t\n\n\0COMMIT\ntransaction:t\n\n\0"
                    ),
                    allowed,
                );
            }
            let mut ttmp_client = Client::open(&server);
            if *who != 'n' {
                ttmp_client.ok(&format!("LOGIN /\nlogin: {who}\npasscode: {token}"));
            }
            ttmp_client.write(format!(
                "{verb} {to}{}{}\0",
                more.replace(':', ": "),
                if *verb == "SEND" { "\nx" } else { "" }
            ));
            assert_eq!(
                ttmp_client.next().unwrap().get("code"),
                expected.as_deref(),
                "{who} {verb} {to}"
            );
        }
        let durable = "id:d\ndurable:true\nauto-delete:false\n\n\0";
        check(
            &format!("SUBSCRIBE\ndestination:/topic/tlq\n{durable}UNSUBSCRIBE\n{durable}"),
            ADMIN,
        );
        check("SUBSCRIBE\ndestination:/temp-queue/mine\nid:0\n\n\0", "awpvo");
    }
}

#[test]
fn anonymous_callers_get_the_named_queues_under_any_host_and_never_over_ttmp() {
    let dir = scratch();
    user(&dir, "add ada --role admin --token", "");
    let server = serve(&dir, &[], &[("MILLPOND_ANONYMOUS", "tlq")]);
    let status = |request: &str, more: &[&str], body: &str| {
        server.http(request, &[&[JSON, "Host: queue.internal"], more].concat(), body).status
    };
    for (request, body, _) in ROUTES.iter().filter(|row| !row.0.contains("/api/")) {
        assert_eq!(status(request, &[], body), 200, "{request}");
    }
    assert_eq!(status("POST /api/queues/other/send", &[], BODY), 401);
    assert_eq!(status("DELETE /api/queues/tlq", &[], ""), 401);
    assert_eq!(status("POST /add", &[&bearer("wrong")], BODY), 401);
    // This request comes from a web page whose domain name has been pointed at this server.
    assert_eq!(status("POST /add", &["Origin: http://queue.internal"], BODY), 401);
    assert_eq!(over_stomp(&server, false, "", "SEND\ndestination:/queue/tlq\n\n\0"), None);
    Client::open(&server).error("LOGIN /\nlogin: guest\npasscode: guest", "wrong");

    std::fs::write(dir.path().join(FILE), "anonymous = ['tlq']\nanonymous_role = 'producer'")
        .unwrap();
    let server = serve(&dir, &[], &[]);
    let status = |request, host| server.http(request, &[JSON, host], BODY).status;
    for stranger in ["Host: q", "X-Forwarded-For: 203.0.113.9"] {
        assert_eq!([status("POST /add", stranger), status("POST /purge", stranger)], [200, 401]);
    }
    assert_eq!(
        status("POST /purge", "Host: localhost"),
        200,
        "with no users, this machine is trusted"
    );
}
