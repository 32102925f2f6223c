//! Schedules and schemas.

use millpond::internals::*;
use millpond::*;

use crate::conformance;
use crate::fixture::*;
use crate::transfer::{export, import};

const EMAIL: &str = r#"{
    "type": "object",
    "required": ["to"],
    "properties": {"to": {"type": "array", "items": {"type": "string", "format": "email"}}}
}"#;

fn each_second() -> NewSchedule {
    NewSchedule::new(Timing::cron("* * * * * *"), Q, keyed("k", "tick").header("h", "v"))
}

conformance! {
    async fn a_schedule_sends_one_message_for_each_run_up_to_its_limit(pond) {
        let set = pond.set_schedule("s", each_second().max_runs(2)).await.unwrap();
        assert_eq!((set.runs, set.next_runs.len()), (0, 2));
        let first = pond.take().await;
        assert_eq!((&*first.body, &*first.headers["h"]), (&b"tick"[..], "v"));
        pond.finish(&first).await;
        pond.restart().await;
        let second = pond.take().await;

        let ended = pond.schedule("s").await.unwrap();
        let ids: Vec<_> = ended.history.iter().map(|run| &run.id).collect();
        assert_eq!((ids, ended.runs, &*ended.next_runs), (vec![&second.id, &first.id], 2, &[][..]));
        assert_eq!(ended.history[1].due_at, set.next_runs[0]);
        assert!(ended.history[0].due_at > ended.history[1].due_at);

        pond.finish(&second).await;
        assert_eq!(pond.resume_schedule("s").await.unwrap().runs, 0);
        assert_eq!(pond.take().await.body, b"tick");
    }

    async fn schedules_are_paused_listed_replaced_and_deleted(pond) {
        let calendar = r#"{"rules": [{"every": "year", "on": "dec 25", "from": "2999-01-01"}]}"#;
        let yearly = Timing::calendar(calendar).timezone("Europe/Berlin");
        let message = NewMessage::new([0xff]).priority(3).delay(HOUR);
        let new = NewSchedule::new(yearly.clone(), Q, message.clone());
        let set = pond.set_schedule("b/é", new.clone()).await.unwrap();
        assert_eq!((&set.timing, &set.message, set.next_runs.len()), (&yearly, &message, 10));
        assert_eq!(set.next_runs[0], "2999-12-24T23:00:00Z".parse().unwrap());
        pond.set_schedule("a", each_second().paused(true)).await.unwrap();

        assert_eq!(pond.pause_schedule("b/é").await.unwrap().next_runs, []);
        assert!(pond.set_schedule("b/é", new).await.unwrap().paused);
        pond.restart().await;
        assert_eq!(pond.resume_schedule("b/é").await.unwrap(), set);
        let page = pond.schedules(None, 1).await.unwrap();
        assert_eq!((&*page.items[0].name, page.items[0].runs), ("a", 0));
        let rest = pond.schedules(page.next.as_deref(), 1).await.unwrap();
        assert_eq!((rest.items, rest.next), (vec![set.clone()], None));

        assert_eq!(pond.delete_schedule("b/é").await.unwrap(), set);
        pond.restart().await;
        refused(pond.schedule("b/é").await, ErrorCode::NotFound, "no schedule");
        refused(pond.pause_schedule("b/é").await, ErrorCode::NotFound, "no schedule");
    }

    async fn a_schedule_that_cannot_work_is_refused_when_it_is_set(pond) {
        let on = |timing| NewSchedule::new(timing, Q, "");
        let daily = || Timing::cron("@daily");
        for (new, naming) in [
            (on(Timing::cron("every day")), "not a cron expression"),
            (on(Timing::cron("0 0 31 4 *")), "never run"),
            (on(Timing::calendar("{")), "not valid JSON"),
            (on(daily().timezone("Mars")), "not a time zone"),
            (on(daily()).max_runs(0), "`max_runs`"),
            (NewSchedule::new(daily(), Q, NewMessage::new("").id("same")), "no `id`"),
        ] {
            refused(pond.set_schedule("s", new).await, ErrorCode::InvalidRequest, naming);
        }
        pond.reset(Options::new().allowed_queues(["other"])).await;
        refused(pond.set_schedule("s", on(daily())).await, ErrorCode::QueueNotAllowed, Q);
        assert_eq!(pond.schedules(None, 9).await.unwrap().items, []);
    }

    async fn a_schedule_that_has_ended_can_be_set_again(pond) {
        let soon = Timestamp::from(std::time::SystemTime::now() + 40 * BRIEF).to_string();
        let once = Timing::calendar(&format!(r#"{{"extra":"{}"}}"#, &soon[..19]));
        pond.set_schedule("s", NewSchedule::new(once.clone(), Q, "")).await.unwrap();
        pond.take().await;
        let again = pond.set_schedule("s", NewSchedule::new(once, Q, "")).await.unwrap();
        assert_eq!((again.runs, again.next_runs), (1, vec![]));
    }

    async fn a_cron_line_keeps_its_days_through_a_restart_and_an_export(pond) {
        let plan = |cron| NewSchedule::new(Timing::cron(cron), Q, "").paused(true);
        refused(pond.set_schedule("s", plan("*/90 * * * *")).await, ErrorCode::InvalidRequest, "step");
        let set = pond.set_schedule("s", plan("0 0 */2 * 1")).await.unwrap();
        pond.restart().await;
        assert_eq!(pond.schedule("s").await.unwrap(), set);
        let export = export(&pond).await;
        let of_version_1 = export.replace(r#","both_days":true"#, "");
        for (export, cron) in [(export, "0 0 */2 * 1"), (of_version_1, "0 0 1-31/2 * 1")] {
            pond.delete_schedule("s").await.unwrap();
            import(&pond, export.lines()).await.unwrap();
            assert_eq!(pond.schedule("s").await.unwrap().timing.as_cron(), Some(cron));
        }
    }

    async fn schedules_and_versions_of_schemas_are_capped_and_those_there_can_be_set_again(pond) {
        pond.reset(Options::new().max_schedules(1).max_schema_versions(2)).await;
        let plan = || each_second().paused(true);
        for _ in 0..2 {
            pond.set_schedule("s", plan()).await.unwrap();
            refused(pond.set_schedule("t", plan()).await, ErrorCode::TooLarge, "max_schedules");
        }
        for (name, schema) in [("a", "true"), ("a", "false"), ("a", "false")] {
            pond.register_schema(name, schema).await.unwrap();
        }
        for name in ["a", "b"] {
            refused(pond.register_schema(name, "{}").await, ErrorCode::TooLarge, "max_schema_versions");
        }
        import(&pond, export(&pond).await.lines()).await.unwrap();
        pond.delete_schedule("s").await.unwrap();
        pond.set_schedule("t", plan()).await.unwrap();
        pond.delete_schema("a").await.unwrap();
        pond.register_schema("b", "{}").await.unwrap();
    }

    async fn a_run_that_a_full_queue_refuses_is_sent_once_there_is_room(pond) {
        pond.set(SettingsChange::new().max_messages(0)).await;
        let set = pond.set_schedule("s", each_second().max_runs(1)).await.unwrap();
        while pond.schedule("s").await.unwrap().last_error.is_none() {
            pond.let_pass(BRIEF).await;
        }
        pond.set(SettingsChange::new().max_messages(1)).await;
        pond.take().await;
        let ran = pond.schedule("s").await.unwrap();
        assert_eq!((ran.history[0].due_at, ran.last_error), (set.next_runs[0], None));
    }

    async fn a_queue_refuses_a_body_that_does_not_match_and_names_the_field(pond) {
        pond.register_schema("email", EMAIL).await.unwrap();
        pond.set(SettingsChange::new().schema(Some("email"))).await;
        pond.restart().await;
        let good = r#"{"to":["a@example.org"]}"#;
        for (body, naming) in [
            ("{}", r#""to" is a required property"#),
            (r#"{"to":["a@example.org","secret"]}"#, r#"email@1: at "/to/1", the value is not"#),
            ("hello", "not JSON"),
        ] {
            let commit = Commit::new().send("other", "anything").send(Q, good).send(Q, body);
            refused(pond.commit(commit.clone()).await, ErrorCode::SchemaMismatch, naming);
            refused(pond.commit(commit).await, ErrorCode::SchemaMismatch, "message 3 of 3");
        }
        let new = NewSchedule::new(Timing::cron("@daily"), Q, "{}");
        refused(pond.set_schedule("s", new).await, ErrorCode::SchemaMismatch, "required");
        pond.send_batch(Q, vec![good; 10_000]).await.unwrap();
        assert_eq!(pond.counts().await, [0, 10_000, 0, 0]);
        refused(pond.queue("other").await, ErrorCode::NotFound, "other");
    }

    async fn a_body_that_costs_too_much_to_check_is_refused_in_a_send_and_in_a_schedule(pond) {
        let set = NewSchedule::new(Timing::cron("* * * * * *"), Q, format!("{:?}", "a".repeat(100_000)));
        pond.set_schedule("s", set.clone().paused(true)).await.unwrap();
        pond.register_schema("patterns", r#"{"format":"regex"}"#).await.unwrap();
        pond.set(SettingsChange::new().schema(Some("patterns"))).await;
        refused(pond.commit(set.commit()).await, ErrorCode::TooComplex, "patterns@1 takes too much work");
        refused(pond.set_schedule("t", set).await, ErrorCode::TooComplex, "too much work");
        pond.put(r#""a+""#).await;

        pond.resume_schedule("s").await.unwrap();
        while !pond.schedule("s").await.unwrap().last_error.is_some_and(|it| it.contains("too much work")) {
            pond.let_pass(BRIEF).await;
        }
        pond.take().await;
        pond.register_schema("patterns", "true").await.unwrap();
        assert_eq!(pond.take().await.body.len(), 100_002);
    }

    async fn a_queue_follows_the_latest_version_unless_it_names_one(pond) {
        let first = pond.register_schema("n", r#"{"type": "integer", "minimum": 0}"#).await.unwrap();
        let again = pond.register_schema("n", "\u{feff}{\"minimum\":0,\r\n\"type\":\"integer\"}");
        assert_eq!(again.await.unwrap(), first);
        pond.set(SettingsChange::new().schema(Some("n"))).await;
        pond.configure("pinned", SettingsChange::new().schema(Some("n@1"))).await.unwrap();
        pond.put("1").await;
        let second = pond.register_schema("n", r#"{"type":"string"}"#).await.unwrap();
        refused(pond.send(Q, "1").await, ErrorCode::SchemaMismatch, "n@2");
        pond.send("pinned", "1").await.unwrap();

        pond.restart().await;
        assert_eq!(pond.schema("n@1").await.unwrap(), first);
        assert_eq!(pond.schemas(None, 9).await.unwrap().items, [second]);
        let missing = SettingsChange::new().schema(Some("n@3"));
        refused(pond.configure(Q, missing).await, ErrorCode::NotFound, "n@3");
        let padded = format!("n@{}1", "0".repeat(1 << 20));
        let padded = SettingsChange::new().schema(Some(&padded));
        refused(pond.configure(Q, padded).await, ErrorCode::InvalidRequest, "256");
        pond.set(SettingsChange::new().schema(None)).await;
        pond.put("free").await;
        refused(pond.delete_schema("n").await, ErrorCode::InUse, "pinned");
        pond.delete_queue("pinned").await.unwrap();
        assert_eq!(pond.delete_schema("n").await.unwrap().version, 2);
        pond.restart().await;
        refused(pond.schema("n").await, ErrorCode::NotFound, "no schema");
    }

    async fn a_schema_reads_no_file_and_no_network(pond) {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "{}").unwrap();
        let address = listener.local_addr().unwrap();
        for url in [format!("http://{address}/s.json"), format!("file://{}", file.path().display())] {
            for keyword in ["$ref", "$schema"] {
                let schema = format!(r#"{{"{keyword}":"{url}"}}"#);
                refused(pond.register_schema("s", schema).await, ErrorCode::InvalidRequest, "nothing is fetched");
            }
        }
        assert!(listener.accept().is_err());
        let typo = pond.register_schema("s", r#"{"type":"objcet"}"#).await;
        refused(typo, ErrorCode::InvalidRequest, "/type");
        refused(pond.register_schema("s@1", "{}").await, ErrorCode::InvalidRequest, "version");

        let looped = r##"{"$defs":{"a":{"allOf":[{"$ref":"#"}]}},"$ref":"#/$defs/a","type":"null"}"##;
        pond.register_schema("looped", looped).await.unwrap();
        pond.set(SettingsChange::new().schema(Some("looped"))).await;
        pond.put("null").await;
    }
}
