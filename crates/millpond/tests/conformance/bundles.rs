//! Bundles, and the jobs that follow them.

use millpond::*;

use crate::conformance;
use crate::fixture::*;
use crate::transfer::{export, import};

/// The queue of the members. The followers are in [`Q`].
const PARTS: &str = "parts";

fn member(bundle: &str, id: &str) -> NewMessage {
    NewMessage::new(id).id(id).bundle(bundle)
}

fn follower(bundle: &str, id: &str) -> NewMessage {
    NewMessage::new(id).id(id).after(bundle)
}

/// Sends members with these ids, and leases them.
async fn running<const N: usize>(pond: &Fixture, bundle: &str, ids: [&str; N]) -> [String; N] {
    pond.send_batch(PARTS, ids.map(|id| member(bundle, id))).await.unwrap();
    let jobs = pond.receive(PARTS, Receive::new().max(N).lease(HOUR)).await.unwrap();
    assert!(jobs.iter().all(|job| job.bundle() == Some(bundle)));
    jobs.into_iter().map(|job| job.receipt).collect::<Vec<_>>().try_into().unwrap()
}

async fn ack(pond: &Fixture, receipt: &str) {
    assert_eq!(pond.ack(PARTS, [receipt]).await.unwrap(), [Outcome::Ok]);
}

async fn kill(pond: &Fixture, receipt: &str) {
    pond.nack(PARTS, [receipt], Nack::new().error("boom").dead()).await.unwrap();
}

/// Returns a bundle's counts of waiting, leased, done, dead and canceled members.
async fn counts(pond: &Fixture, bundle: &str) -> [u64; 5] {
    let all = pond.bundle(bundle).await.unwrap().counts;
    [all.waiting, all.leased, all.done, all.dead, all.canceled]
}

/// Returns why a follower waits. It fails unless that is for a bundle.
async fn why(pond: &Fixture, id: &str) -> String {
    let job = pond.job(id).await;
    let waiting = job.waiting.expect("it waits");
    assert_eq!(
        (job.state, job.deliver_at, waiting.reason),
        (State::Scheduled, None, Reason::After)
    );
    waiting.detail
}

conformance! {
    async fn a_follower_runs_once_its_last_member_is_done_and_reads_their_results(pond) {
        let [a, b] = running(&pond, "v", ["a", "b"]).await;
        pond.ack_with(PARTS, [b], json("2")).await.unwrap();
        pond.send("other", member("v", "c")).await.unwrap();
        assert_eq!(pond.send(Q, follower("v", "merge")).await.unwrap().state, State::Scheduled);
        pond.restart().await;
        assert_eq!(counts(&pond, "v").await, [1, 1, 1, 0, 0]);
        assert_eq!(pond.bundle("v").await.unwrap().queues, [Q, "other", PARTS]);
        assert_eq!(why(&pond, "merge").await, "it waits for bundle v, which has 2 jobs unfinished");
        refused(pond.retry(Q, "merge").await, ErrorCode::InUse, "waits for a bundle");
        pond.commit(Commit::new().ack_with(PARTS, a, json("1"))).await.unwrap();
        assert_eq!(pond.take_all().await, []);

        let c = pond.receive("other", Receive::new()).await.unwrap().remove(0);
        pond.ack("other", [c.receipt]).await.unwrap();
        let jobs = pond.take_all().await;
        assert_eq!((bodies(&jobs), jobs[0].after()), (vec!["merge"], &["v".to_string()][..]));
        // A bundle's results do not depend on what its queues keep.
        pond.delete_queue(PARTS).await.unwrap();
        pond.restart().await;
        let first = pond.bundle_results("v", None, 2).await.unwrap();
        let rest = pond.bundle_results("v", first.next.as_deref(), 2).await.unwrap();
        let all = first.items.iter().chain(&rest.items).map(|it| (&*it.queue, &*it.id, it.state, it.result.clone()));
        let done = State::Done;
        assert!(all.eq([(PARTS, "a", done, Some(json("1"))), (PARTS, "b", done, Some(json("2"))), ("other", "c", done, None)]));
        assert_eq!((rest.next, pond.take_all().await), (None, vec![]));
        refused(pond.bundle_results("v", Some("x"), 2).await, ErrorCode::InvalidRequest, "`after`");
    }

    async fn a_waiting_receiver_gets_a_follower_when_it_is_let_go(pond) {
        let [a] = running(&pond, "v", ["a"]).await;
        pond.put(follower("v", "merge")).await;
        let (job, ()) = tokio::join!(pond.take(), async {
            pond.let_pass(BRIEF).await;
            ack(&pond, &a).await;
        });
        assert_eq!(job.id, "merge");
    }

    async fn a_graph_can_be_sent_in_any_order_in_one_request(pond) {
        let graph = [
            follower("left", "end").after("right"),
            follower("start", "l").bundle("left"),
            follower("start", "r").bundle("right"),
            member("start", "s"),
        ];
        pond.send_batch(Q, graph).await.unwrap();
        for expected in [&["s"][..], &["l", "r"], &["end"], &[]] {
            let jobs = pond.take_all().await;
            assert_eq!(bodies(&jobs), expected);
            for job in &jobs {
                assert_eq!(pond.take_all().await, []);
                pond.finish(job).await;
            }
        }
    }

    async fn a_running_member_can_add_members_even_to_a_bundle_that_has_passed(pond) {
        let [a] = running(&pond, "first", ["a"]).await;
        let [b] = running(&pond, "second", ["b"]).await;
        pond.put(follower("first", "end").after("second")).await;
        ack(&pond, &a).await;
        pond.commit(Commit::new().ack(PARTS, b).send(PARTS, member("first", "c"))).await.unwrap();
        assert!(why(&pond, "end").await.contains("bundle first"));
        ack(&pond, &pond.receive(PARTS, Receive::new()).await.unwrap()[0].receipt).await;
        assert_eq!(pond.drain().await, ["end"]);
    }

    async fn a_send_that_breaks_a_rule_of_bundles_stores_nothing(pond) {
        pond.send_batch(Q, [member("a", "a1"), follower("a", "b1").bundle("b"), NewMessage::new("").id("plain")]).await.unwrap();
        let many = (0..101).fold(NewMessage::new(""), |job, n| job.after(n.to_string()));
        for (job, code, naming) in [
            (follower("unknown", "x"), ErrorCode::NotFound, r#"no bundle "unknown""#),
            (follower("a", "x").bundle("a"), ErrorCode::InvalidRequest, "wait for itself"),
            (follower("b", "x").bundle("a"), ErrorCode::InvalidRequest, "wait for itself"),
            (follower("c", "x").bundle("a"), ErrorCode::InvalidRequest, "wait for itself"),
            (member("a", "plain"), ErrorCode::InvalidRequest, r#"not in bundle "a""#),
            (member("b", "a1"), ErrorCode::InvalidRequest, r#"not in bundle "b""#),
            (member("a", "c1"), ErrorCode::InvalidRequest, r#"not in bundle "a""#),
            (NewMessage::new("").after_any(), ErrorCode::InvalidRequest, "needs `after`"),
            (member("", "x"), ErrorCode::InvalidRequest, "bundle name"),
            (many, ErrorCode::TooLarge, "100 bundles"),
        ] {
            refused(pond.send_batch(Q, [follower("b", "c1").bundle("c"), job]).await, code, naming);
            refused(pond.bundle("c").await, ErrorCode::NotFound, "no bundle");
        }
        let wide = (0..100).fold(Commit::new(), |all, n| all.send(&n.to_string(), member("a", "x")));
        refused(pond.commit(wide).await, ErrorCode::TooLarge, "100 queues");
        assert!(pond.send(Q, member("a", "a1")).await.unwrap().duplicate);
        assert_eq!((pond.counts().await, counts(&pond, "a").await), ([1, 2, 0, 0], [1, 0, 0, 0, 0]));
    }

    async fn a_dead_member_holds_a_follower_until_it_is_done_and_why_names_it(pond) {
        let [a, b] = running(&pond, "v", ["a", "b"]).await;
        pond.send_batch(Q, [follower("v", "merge"), follower("v", "clean").after_any()]).await.unwrap();
        kill(&pond, &b).await;
        assert_eq!(pond.take_all().await, []);
        ack(&pond, &a).await;
        pond.restart().await;
        assert_eq!(pond.drain().await, ["clean"]);
        let detail = r#"it waits for bundle v, whose member b in queue parts is dead with "boom"; retry it to go on"#;
        assert_eq!((why(&pond, "merge").await, counts(&pond, "v").await), (detail.into(), [0, 0, 1, 1, 0]));
        pond.retry(PARTS, "b").await.unwrap();
        assert_eq!(pond.take_all().await, []);
        ack(&pond, &pond.receive(PARTS, Receive::new()).await.unwrap()[0].receipt).await;
        assert_eq!(pond.drain().await, ["merge"]);
    }

    async fn a_member_that_is_lost_in_any_way_makes_its_followers_dead(pond) {
        for way in ["cancel", "purge", "purge all", "delete", "drop"] {
            let [lost] = running(&pond, way, [way]).await;
            pond.send("other", member(way, way)).await.unwrap();
            pond.send_batch(Q, [follower(way, way), NewMessage::new(way).after(way).after_any()]).await.unwrap();
            match way {
                "cancel" => _ = pond.cancel(PARTS, [way]).await.unwrap(),
                "purge" => _ = pond.purge(PARTS, Purge::State(State::Leased)).await.unwrap(),
                "purge all" => _ = pond.purge(PARTS, Purge::All).await.unwrap(),
                "delete" => _ = pond.delete_queue(PARTS).await.unwrap(),
                _ => {
                    pond.configure(PARTS, SettingsChange::new().keep_dead(ZERO)).await.unwrap();
                    kill(&pond, &lost).await;
                }
            }
            pond.restart().await;
            let error = format!("a member of bundle {way:?} was canceled, purged or dropped");
            assert_eq!(pond.ended(way).await.last_error, Some(error));
            assert_eq!(counts(&pond, way).await, [1, 0, 0, 0, 1]);

            // A retry forgives the loss, but still waits for the other member.
            pond.retry(Q, way).await.unwrap();
            assert!(why(&pond, way).await.contains("1 job unfinished"));
            let other = pond.receive("other", Receive::new()).await.unwrap().remove(0);
            pond.ack("other", [other.receipt]).await.unwrap();
            assert_eq!(pond.drain().await, [way, way]);
        }
    }

    async fn a_follower_keeps_its_own_delay_ttl_and_key(pond) {
        let [a] = running(&pond, "v", ["a"]).await;
        let followers = [follower("v", "delayed").delay(HOUR), follower("v", "brief").ttl(BRIEF), follower("v", "keyed").key("k")];
        pond.send_batch(Q, followers).await.unwrap();
        pond.put(keyed("k", "first")).await;
        assert_eq!(pond.ended("brief").await.last_error.unwrap(), "expired");
        ack(&pond, &a).await;
        assert_eq!(pond.drain().await, ["first", "keyed"]);
        let delayed = pond.job("delayed").await;
        assert_eq!(delayed.deliver_at, Some(delayed.created_at + HOUR));
    }

    async fn a_name_begins_a_new_bundle_only_once_its_followers_have_ended(pond) {
        // A worker can be quicker than the sender, so a bundle without a follower goes on.
        for id in ["a", "b"] {
            ack(&pond, &running(&pond, "v", [id]).await[0]).await;
        }
        pond.put(follower("v", "merge")).await;
        let merge = pond.take().await;
        kill(&pond, &running(&pond, "v", ["c"]).await[0]).await;
        assert_eq!(counts(&pond, "v").await, [0, 0, 2, 1, 0]);
        assert!(pond.send(PARTS, member("v", "a")).await.unwrap().duplicate);

        pond.commit(Commit::new().ack(Q, &merge.receipt).send(PARTS, member("v", "d"))).await.unwrap();
        refused(pond.send(PARTS, member("v", "a")).await, ErrorCode::InvalidRequest, "not in bundle");
        pond.cancel(PARTS, ["c"]).await.unwrap();
        pond.restart().await;
        assert_eq!(counts(&pond, "v").await, [1, 0, 0, 0, 0]);
        assert_eq!(pond.bundle_results("v", None, 9).await.unwrap().items.len(), 1);
    }

    async fn a_bundle_is_kept_for_a_day_after_its_jobs_have_ended(pond) {
        ack(&pond, &running(&pond, "ended", ["a"]).await[0]).await;
        kill(&pond, &running(&pond, "held", ["b"]).await[0]).await;
        pond.put(follower("held", "merge")).await;
        for (hours_ahead, exists) in [(0, true), (23, true), (25, false)] {
            pond.set_clock(hours_ahead);
            pond.let_upkeep_run().await;
            assert_eq!(pond.bundle("ended").await.is_ok(), exists);
        }
        assert!(why(&pond, "merge").await.contains("member b"));
        pond.send(PARTS, member("ended", "c")).await.unwrap();
        assert_eq!(counts(&pond, "ended").await, [1, 0, 0, 0, 0]);
    }

    async fn canceling_a_bundle_cancels_its_members_and_lets_no_follower_run(pond) {
        let [done, _, dead] = running(&pond, "v", ["done", "leased", "dead"]).await;
        ack(&pond, &done).await;
        kill(&pond, &dead).await;
        pond.send_batch(PARTS, vec![NewMessage::new("").bundle("v"); 1500]).await.unwrap();
        pond.send_batch(Q, vec![NewMessage::new("").after("v").after_any(); 1500]).await.unwrap();
        pond.send_batch(Q, [follower("v", "next").bundle("w"), follower("w", "last")]).await.unwrap();
        assert_eq!(pond.cancel_bundle("v").await.unwrap(), 3003);
        assert_eq!(counts(&pond, "v").await, [0, 0, 1, 0, 1502]);
        assert_eq!((pond.ended("last").await.state, pond.counts().await), (State::Dead, [0, 0, 0, 1]));
        refused(pond.cancel_bundle("unknown").await, ErrorCode::NotFound, "unknown");
    }

    async fn more_followers_than_a_step_takes_all_run_once_and_in_order(pond) {
        let [a] = running(&pond, "v", ["a"]).await;
        let sent = pond.send_batch(Q, vec![NewMessage::new("").after("v"); 3000]).await.unwrap();
        ack(&pond, &a).await;
        let mut ids = Vec::new();
        while ids.len() < sent.len() {
            let jobs = pond.receive(Q, Receive::new().max(1000).lease(HOUR).wait(TEST_TIMEOUT)).await.unwrap();
            assert!(!jobs.is_empty());
            ids.extend(jobs.into_iter().map(|job| job.message.id));
        }
        assert!(ids.iter().eq(sent.iter().map(|sent| &sent.id)));
    }

    async fn bundles_come_back_whole_from_wherever_their_import_was_cut(pond) {
        let [done, dead, _] = running(&pond, "v", ["done", "dead", "leased"]).await;
        pond.ack_with(PARTS, [done], json("[1]")).await.unwrap();
        kill(&pond, &dead).await;
        pond.send_batch(PARTS, [member("v", "ready").timeout(HOUR).backoff(BRIEF, HOUR), member("lost", "canceled")]).await.unwrap();
        pond.send_batch(Q, [follower("v", "next").bundle("w"), follower("w", "last"), follower("lost", "orphan")]).await.unwrap();
        pond.cancel(PARTS, ["canceled"]).await.unwrap();
        pond.let_upkeep_run().await;
        pond.delete_queue("clock").await.unwrap();
        let text = export(&pond).await;

        pond.reset(Options::new()).await;
        for cut in 1..=text.lines().count() {
            import(&pond, text.lines().take(cut)).await.unwrap();
            let jobs = pond.messages(Q, Filter::new()).await.map(|page| page.items).unwrap_or_default();
            assert!(jobs.iter().all(|job| job.state == State::Scheduled || job.id == "orphan"), "{jobs:?}");
        }
        pond.restart().await;
        assert_eq!(export(&pond).await, text);
        assert_eq!(counts(&pond, "v").await, [1, 1, 1, 1, 0]);
        let other = text.replace(r#"{"name":"w","created_at":"2"#, r#"{"name":"w","created_at":"3"#);
        refused(import(&pond, other.lines().filter(|it| it.contains(r#""name":"w""#))).await, ErrorCode::InvalidRequest, "different bundle");

        pond.retry(PARTS, "dead").await.unwrap();
        let rest = pond.receive(PARTS, Receive::new().max(2)).await.unwrap();
        pond.ack(PARTS, rest.into_iter().map(|job| job.receipt)).await.unwrap();
        assert_eq!(pond.take_all().await, []);
        pond.ack(PARTS, Claims::Ids(vec!["leased".into()])).await.unwrap();
        assert_eq!(pond.drain().await, ["next", "last"]);
    }
}
