//! Tests of reading what other releases have stored or sent: earlier ones with looser limits, and
//! later ones with more fields.

use millpond_core::internal::*;
use millpond_core::stored::{StoredSchedule, plan_json, progress_json};
use millpond_core::*;
use millpond_machine::{Content, Record, read_event};

use crate::pond::*;

const PLAN: &str = r#"{"cron":"* * * * *","timezone":"UTC","queue":"jobs","message":{"body":"tick"},"max_runs":null}"#;
const PROGRESS: &str = r#"{"next_run":"2027-01-01T00:00:00.000Z","paused":false,"runs":0,"history":[],"last_error":null}"#;

fn settings_in(bytes: &[u8]) -> Settings {
    let Ok((Record::Queue { settings, .. }, _)) = Record::decode(bytes) else {
        panic!("it is no queue")
    };
    *settings
}

#[test]
fn settings_of_version_1_are_read_unchecked_and_written_again_whole() {
    let json = r#"{"lease":"none","timeout":"1d 2h 3m 4s 5ms","max_attempts":0,"backoff":{"min":"2s","max":"1s"},
        "dedupe_window":"0s","keep_finished":"forever","keep_dead":"7d","max_messages":9,"concurrency":0,
        "key_concurrency":null,"rate":{"limit":0,"per":"1s"},"key_rate":{"limit":5,"per":"1m"},
        "schema":"a@b@","labels":{"":"é","b":""}}"#;
    let old = [b"\x01\x07\x01q\x00", json.as_bytes()].concat();
    // A queue of version 1 goes on forgetting its finished jobs, though a new one keeps the latest.
    let later = r#"{"keep_last":0,"keep_results":"1d","dead_letter_queue":null,
        "delay":"0s","ttl":null,"key_share":null,"#;
    let expected: serde_json::Value = json.replacen('{', later, 1).parse().unwrap();
    assert_eq!(serde_json::json!(settings_in(&old)), expected);

    let mut new = Vec::new();
    Record::decode(&old).unwrap().0.encode(Content::NONE, &mut new);
    assert_eq!((new[0], settings_in(&new)), (129, settings_in(&old)));
}

#[test]
fn an_absent_field_has_its_default_and_an_unknown_one_is_never_dropped() {
    let queue = |fields: &[u8]| [b"\x81", fields, b"\x00\x07\x01q\x00"].concat();
    let read = settings_in(&queue(b"\x03\x01\x07"));
    assert_eq!((read.max_attempts, read.lease), (5.into(), Settings::default().lease));
    assert!(Record::decode(&queue(b"\x63\x01\x07")).is_err());

    // The count of headers is 1,024 + 1.
    let event = read_event(0, b"\0\0\0\0\0\0\0\x81\x08\x01h\x01v\x63\x03new\x00body").unwrap();
    assert_eq!((&*event.headers["h"], &*event.body), ("v", &b"body"[..]));
}

#[test]
fn a_plan_is_stored_whole_and_reads_as_version_1_wrote_it() {
    let message =
        NewMessage::new([0, 255]).key("k").content_type("a/b").header("h", "v").priority(3);
    let message = message
        .delay(secs(61))
        .ttl(secs(86_400))
        .max_attempts(Limit::Unlimited)
        .lease(Limit::Unlimited);
    let plan = NewSchedule::new(Timing::cron("@daily").timezone("Asia/Tokyo"), QUEUE, message)
        .max_runs(4)
        .paused(true);
    let old = r#"{"cron":"@daily","timezone":"Asia/Tokyo","queue":"jobs","message":{"body_base64":"AP8=","key":"k",
        "content_type":"a/b","headers":{"h":"v"},"priority":3,"delay":"1m 1s","ttl":"1d","max_attempts":-1,
        "lease":"none"},"max_runs":4,"paused":true}"#;
    for json in [old, &plan_json(&plan)] {
        let stored = StoredSchedule::read("s", json, PROGRESS);
        let (read, progress) = stored.parts().unwrap();
        assert_eq!((read, &*progress_json(progress)), (&plan, PROGRESS));
    }
}

#[test]
fn stored_cron_lines_keep_their_times() {
    for (cron, second_run) in [
        ("0 0 */2 * 1", "2027-01-03T00:00:00Z"),
        ("0 0 5-7 * */7", "2027-01-03T00:00:00Z"),
        ("*/90 * * * *", "2027-01-01T01:00:00Z"),
        ("0 15 10 ? * 6L", "2027-01-30T10:15:00Z"),
    ] {
        let stored = StoredSchedule::read("s", &PLAN.replace("* * * * *", cron), PROGRESS);
        assert_eq!(
            stored.describe(Timestamp::default()).next_runs[1],
            second_run.parse().unwrap(),
            "{cron}"
        );
    }
}

#[test]
fn an_unreadable_schedule_is_kept_and_reported_and_stops_no_other() {
    let schedules = [
        ("a", PLAN.replace("max_runs", "overlap"), PROGRESS.into(), "`overlap`"),
        ("b", PLAN.replace("* * * * *", "@fortnightly"), PROGRESS.into(), "@fortnightly"),
        ("c", PLAN.replace("UTC", "Mars/Olympus"), PROGRESS.into(), "Mars/Olympus"),
        ("d", PLAN.into(), PROGRESS.replace("last_error", "missed"), "`missed`"),
        ("e", "{".into(), "".into(), "EOF"),
    ];
    let mut pond = Pond::new(SettingsChange::new());
    let record =
        |tag: u8, name: &str, json: &str| [&[tag, 1], name.as_bytes(), json.as_bytes()].concat();
    for (name, plan, progress, _) in
        schedules.iter().chain([&("z", PLAN.into(), PROGRESS.into(), "")])
    {
        pond.journal.all.extend([record(11, name, plan), record(12, name, progress)]);
    }
    pond.restart();
    for _ in 0..60 {
        pond.advance(secs(60));
        let [job] = &pond.receive_all()[..] else { panic!("one schedule can run") };
        pond.settle(job, Settlement::ACK);
        pond.compact(true);
        pond.restart();
    }
    assert_eq!(pond.machine.unreadable_schedules().count(), schedules.len());
    for (name, plan, _, cause) in &schedules {
        let shown = pond.machine.schedule(name).unwrap().describe(pond.now);
        assert!(shown.last_error.unwrap().contains(cause) && shown.next_runs.is_empty());
        assert!(
            pond.journal.all.iter().filter(|copy| **copy == record(11, name, plan)).count() > 1
        );
        assert!(pond.run(|machine, cx| machine.pause_schedule(cx, name, true)).is_err());

        let new = NewSchedule::new(Timing::cron("@daily"), QUEUE, "new");
        let shown =
            pond.run(|machine, cx| machine.set_schedule(cx, name, new)).unwrap().describe(pond.now);
        assert_eq!((shown.last_error, shown.next_runs.len()), (None, 10));
    }
}

#[test]
fn a_client_reads_the_states_reasons_and_outcomes_of_a_later_server() {
    let sent: Sent =
        serde_json::from_str(r#"{"id":"a","state":"blocked","duplicate":false,"replaced":true}"#)
            .unwrap();
    assert_eq!(sent.state, State::Unknown);
    assert_eq!(State::from_stored("blocked"), sent.state);
    assert_eq!(serde_json::from_str::<Reason>(r#""embargo""#).unwrap(), Reason::Unknown);
    assert_eq!(serde_json::from_str::<Outcome>(r#""late""#).unwrap(), Outcome::Unknown);

    let misspelt = json::parse::<Filter>(br#"{"state":"daed"}"#).unwrap_err();
    assert!(misspelt.to_string().contains(r#""daed" is not a state"#), "{misspelt}");
    assert!(check::purge(&Purge::State(State::Unknown)).is_err());
}
