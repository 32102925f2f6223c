//! A job that crashes its worker takes no other job with it. A *suspect* is a job whose last
//! attempt ended with no answer, and it is delivered alone.

use serde_json::json;

use super::*;

const SUBSCRIBE: &str = "SUBSCRIBE\nid:0\ndestination:/queue/q\nack:client-individual\n\n\0";

/// How a test's subscriber works through its jobs.
#[derive(Clone, Copy, Debug)]
enum Style {
    /// The subscriber acks each job before it looks at the next.
    InTurn,
    /// The subscriber starts all jobs that come within a moment, and `bad` crashes it before any
    /// ends.
    SideBySide,
    /// The subscriber acks each job before it looks at the next, over TTMP.
    InTurnOverTtmp,
}

/// Returns whether a frame comes within 20 ms.
fn has_more(client: &mut Client) -> bool {
    client.0.get_ref().set_read_timeout(Some(Duration::from_millis(20))).unwrap();
    while client.0.fill_buf().is_ok_and(|bytes| bytes.starts_with(b"\n")) {
        client.0.consume(1);
    }
    client.0.get_ref().set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    !client.0.buffer().is_empty()
}

/// Runs one subscriber until the job `bad` crashes it or nothing is left, and adds the bodies that
/// it has acked to `done`.
fn work(pond: &Pond, style: Style, done: &mut Vec<String>) {
    let is_ttmp = matches!(style, Style::InTurnOverTtmp);
    let mut client = if is_ttmp { Client::ttmp(pond).0 } else { Client::stomp(pond) };
    client.write(if is_ttmp { "SUBSCRIBE /queue/q\nprefetch: 64\0" } else { SUBSCRIBE });
    while unfinished(pond) > 0 {
        let mut started = Vec::new();
        while has_more(&mut client) {
            started.extend(client.next().filter(|frame| frame.first_line.starts_with("MESSAGE")));
            if matches!(style, Style::SideBySide) {
                continue;
            }
            if finish(&mut client, is_ttmp, &mut started, done).is_err() {
                return;
            }
        }
        if finish(&mut client, is_ttmp, &mut started, done).is_err() {
            return;
        }
    }
}

struct Crash;

fn finish(
    client: &mut Client,
    is_ttmp: bool,
    started: &mut Vec<Frame>,
    done: &mut Vec<String>,
) -> Result<(), Crash> {
    if started.iter().any(|job| job.body == b"bad") {
        std::thread::sleep(Duration::from_millis(50));
        return Err(Crash);
    }
    for job in started.drain(..) {
        let ack = &job["ack"];
        client.write(if is_ttmp { format!("ACK {ack}\0") } else { format!("ACK\nid:{ack}\n\n\0") });
        done.push(job.text());
    }
    Ok(())
}

fn unfinished(pond: &Pond) -> u64 {
    let counts = &pond.api("GET /api/queues/q", "")["counts"];
    ["ready", "leased", "scheduled"].map(|state| counts[state].as_u64().unwrap()).iter().sum()
}

/// Leaves a job whose last attempt ended with no answer.
fn make_suspect(pond: &Pond, body: &str) {
    pond.api("POST /api/queues/q/send", &json!({"id": body, "body": body}).to_string());
    let mut client = Client::stomp(pond);
    client.write(SUBSCRIBE);
    assert_eq!(client.message().text(), body);
    drop(client);
    eventually("it is back", || pond.count("q", "ready") == 1);
}

/// Returns a subscriber of `q` that has an unacked job of another queue, and that job.
fn busy_subscriber(pond: &Pond) -> (Client, Frame) {
    pond.put("other", &["long"]);
    let mut client = Client::stomp(pond);
    client.write("SUBSCRIBE\nid:1\ndestination:/queue/other\nack:client-individual\n\n\0");
    let long = client.message();
    client.write(SUBSCRIBE);
    (client, long)
}

fn ack(client: &mut Client, job: &Frame) {
    client.write(format!("ACK\nid:{}\n\n\0", &job["ack"]));
}

on_each_engine! {
    fn one_bad_job_dies_and_the_other_99_are_done(pond) {
        let others: Vec<_> = (1..100).map(|n| format!("{n:02}")).collect();
        let bodies: Vec<_> = ["bad"].into_iter().chain(others.iter().map(String::as_str)).collect();
        for (style, max_attempts) in [(Style::InTurn, 20), (Style::SideBySide, 2), (Style::InTurnOverTtmp, 2)] {
            pond.set("q", &json!({"max_attempts": max_attempts}).to_string());
            pond.put("q", &bodies);
            let mut done = Vec::new();
            while unfinished(&pond) > 0 {
                work(&pond, style, &mut done);
            }
            assert_eq!(pond.states("q"), ["bad:dead"], "{style:?}");
            done.sort();
            assert_eq!(done, others, "{style:?}");
            pond.api("POST /api/queues/q/purge", r#"{"all":true}"#);
        }
    }

    fn a_suspect_waits_past_its_lease_for_the_other_answers_and_lets_replies_by(pond) {
        pond.set("q", r#"{"lease":"900ms"}"#);
        make_suspect(&pond, "suspect");
        let (mut client, long) = busy_subscriber(&pond);
        let extensions = || pond.api("GET /api/queues/q/messages/suspect", "")["extensions"].as_u64();
        eventually("it outlasts its lease", || extensions() >= Some(4));
        pond.put("q", &["next"]);
        pond.put("other", &["next"]);
        client.write("SEND\ndestination:/temp-queue/replies\n\nreply\0");
        assert_eq!(client.message().text(), "reply");
        ack(&mut client, &long);
        let suspect = client.message();
        assert_eq!((&*suspect.text(), &suspect["x-delivery-count"]), ("suspect", "1"));
        client.call("BEGIN\ntransaction:t");
        assert!(!has_more(&mut client));
        ack(&mut client, &suspect);
        assert_eq!(client.bodies(2), ["next", "next"]);
    }
}

#[test]
fn a_suspect_that_waits_uses_neither_its_timeout_nor_an_attempt() {
    let pond = Pond::new(None);
    pond.set("q", r#"{"timeout":"5s","max_attempts":2}"#);
    make_suspect(&pond, "suspect");
    let (mut client, long) = busy_subscriber(&pond);
    eventually("it is taken", || pond.count("q", "leased") == 1);
    eventually("it is given back", || pond.count("q", "ready") == 1);
    assert_eq!(pond.messages("q")[0]["attempt"], 1);
    ack(&mut client, &long);
    assert_eq!(&client.message()["x-delivery-count"], "1");
}

#[test]
fn a_client_that_answers_only_in_batches_is_not_left_waiting_for_ever() {
    let pond = Pond::new(None);
    make_suspect(&pond, "suspect");
    pond.set("q", r#"{"lease":"200ms"}"#);
    pond.put("q", &["a", "b"]);
    let mut client = Client::stomp(&pond);
    client.write(SUBSCRIBE.replace("-individual", ""));
    assert_eq!(client.bodies(3), ["suspect", "a", "b"]);
}

#[test]
fn a_nack_keeps_the_start_and_the_end_of_a_long_error() {
    let pond = Pond::new(None);
    pond.put("q", &["job"]);
    let mut client = Client::stomp(&pond);
    client.write(SUBSCRIBE);
    let job = client.message();
    let frames = "  in a frame\\n".repeat(2000);
    client.call(&format!("NACK\nid:{}\nerror:Traceback\\n{frames}KeyError", &job["ack"]));
    let error = pond.messages("q")[0]["last_error"].as_str().unwrap().to_owned();
    assert!(error.starts_with("Traceback\n") && error.ends_with("\nKeyError"), "{error}");
}

#[test]
fn a_slow_crash_takes_no_suspect_on_its_last_attempt_along() {
    let pond = Pond::new(None);
    pond.set("q", r#"{"max_attempts":2}"#);
    pond.put("q", &["bad", "a", "b"]);
    let mut client = Client::stomp(&pond);
    client.write(SUBSCRIBE);
    client.bodies(3);
    drop(client);
    eventually("they are back", || pond.count("q", "ready") == 3);
    pond.set("q", r#"{"lease":"300ms"}"#);
    pond.put("q", &["fresh"]);
    let mut client = Client::stomp(&pond);
    client.write(SUBSCRIBE);
    assert_eq!(client.bodies(2), ["bad", "fresh"]);
    drop(client);
    eventually("only one dies", || pond.count("q", "ready") == 3 && pond.count("q", "dead") == 1);
}
