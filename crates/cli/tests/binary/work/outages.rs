//! An outage reruns no job and ends no command, as long as nobody else has had the job.

use std::path::Path;
use std::thread::{Scope, sleep};
use std::time::Duration;

use millpond_testing::{Cluster, Database, free_port};
use serde_json::{Value, json};

use super::*;
use crate::frames::Client;

const OUTAGE: Duration = Duration::from_secs(6);
/// A command that records its job's id, and runs until the file `ID.ends` exists. The job `short`
/// ends two seconds into the outage, and `long` well after it.
const SCRIPT: &str = r#"echo $MILLPOND_ID >> ran.$MILLPOND_QUEUE
    until [ -e $MILLPOND_ID.ends ]; do sleep 0.5; done"#;
/// Each worker's queue, concurrency flag and `max_attempts`. A worker with room to spare has a
/// receive waiting, which can be given that worker's own jobs once their leases lapse.
const QUEUES: [(&str, &str, u32); 2] = [("full", "-j2", 1), ("roomy", "-j4", 20)];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outage {
    ServerKilled,
    ServerFrozen,
    WorkerFrozen,
    ClockStepped,
    DatabaseStopped,
    DatabaseFrozen,
}

/// A running `work --until-empty`, which is killed when this is dropped.
struct DrainingWorker(Child);

impl DrainingWorker {
    fn start(dir: &Path, url: &str, queue: &str, flags: &[&str], script: &str) -> Self {
        let mut command = millpond(dir);
        command.env("PATH", std::env::var("PATH").unwrap()).stdout(Stdio::piped());
        command.args(["work", queue, "--until-empty", "--json", "--url", url]).args(flags);
        Self(command.args(["--", "sh", "-c", script]).stderr(Stdio::null()).spawn().unwrap())
    }

    /// Waits for the worker to exit, and returns its JSON summary, or null if it printed none.
    fn summary(mut self) -> Value {
        eventually("the worker ends", || self.0.try_wait().unwrap().is_some());
        serde_json::from_reader(self.0.stdout.take().unwrap()).unwrap_or_default()
    }
}

impl Drop for DrainingWorker {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// Returns the sorted lines that the queue's commands have recorded.
fn ran(dir: &Path, queue: &str) -> Vec<String> {
    let ran = std::fs::read_to_string(dir.join(format!("ran.{queue}"))).unwrap_or_default();
    let mut ran: Vec<_> = ran.lines().map(String::from).collect();
    ran.sort();
    ran
}

fn fill(server: &Server, queue: &str, max_attempts: u32) {
    let settings = json!({"lease": "4s", "max_attempts": max_attempts});
    server.api(&format!("PUT /api/queues/{queue}"), &settings.to_string());
    let jobs = r#"{"messages":[{"id":"short","body":""},{"id":"long","body":""}]}"#;
    server.api(&format!("POST /api/queues/{queue}/send"), jobs);
}

/// Checks that each job runs once through `outage`. Two workers and a STOMP subscriber each have a
/// short job and a long one when it begins.
fn ride_out(outage: Outage, database: Option<&str>, cluster: Option<&Cluster>) {
    let scratch = scratch();
    let port = free_port().to_string();
    let dir = scratch.path();
    let clock = FakeClock::new(scratch.path());
    let serve = || {
        let mut command = millpond(dir);
        command.args(["serve", "--http", &port]).stderr(Stdio::null());
        command.args(database.into_iter().flat_map(|url| ["--postgres", url]));
        if outage == Outage::ClockStepped {
            clock.give_to(&mut command);
        }
        Server::spawn(&mut command)
    };
    let mut server = serve();
    let workers = QUEUES.map(|(queue, concurrency, max_attempts)| {
        fill(&server, queue, max_attempts);
        // When the database is what fails, one worker connects to it directly.
        let direct = cluster.filter(|_| queue == "full").map(Cluster::url);
        DrainingWorker::start(dir, &direct.unwrap_or(server.url()), queue, &[concurrency], SCRIPT)
    });
    let mut subscriber = (outage != Outage::ServerKilled).then(|| {
        fill(&server, "pushed", 1);
        let mut client = Client::stomp(&server);
        client.call("SUBSCRIBE\nid:0\ndestination:/queue/pushed\nack:client-individual");
        let jobs = [(); 2].map(|()| client.message());
        (client, jobs.map(|job| format!("ACK\nid:{}\nreceipt:r\n\n\0", &job["ack"])))
    });
    eventually("the jobs start", || QUEUES.iter().all(|(queue, ..)| ran(dir, queue).len() == 2));

    match outage {
        Outage::ServerKilled => signal(&server.child, Signal::KILL),
        Outage::ServerFrozen => signal(&server.child, Signal::STOP),
        Outage::WorkerFrozen => {
            for worker in &workers {
                signal(&worker.0, Signal::STOP);
            }
        }
        Outage::ClockStepped => {
            clock.set_ahead_by(60);
        }
        Outage::DatabaseStopped => cluster.unwrap().control("stop"),
        Outage::DatabaseFrozen => cluster.unwrap().control("freeze"),
    }
    sleep(OUTAGE / 3);
    std::fs::write(dir.join("short.ends"), "").unwrap();
    if let Some((client, [short, _])) = &mut subscriber {
        client.write(short);
    }
    sleep(OUTAGE * 2 / 3);
    match outage {
        Outage::ServerKilled => server = serve(),
        Outage::ServerFrozen => signal(&server.child, Signal::CONT),
        Outage::WorkerFrozen => {
            for worker in &workers {
                signal(&worker.0, Signal::CONT);
            }
        }
        Outage::ClockStepped => {}
        Outage::DatabaseStopped => cluster.unwrap().control("start"),
        Outage::DatabaseFrozen => cluster.unwrap().control("thaw"),
    }

    let jobs = |queue: &str| {
        let reply = server.http(&format!("GET /api/queues/{queue}/messages"), &[], "");
        reply.json()["messages"].as_array().map(|jobs| not_done(jobs))
    };
    let pushed = subscriber.as_ref().map(|_| "pushed");
    for queue in QUEUES.map(|(queue, ..)| queue).into_iter().chain(pushed) {
        let mut first_seen = None;
        eventually(
            &format!("{outage:?}: only the long job of {queue} is left, and is extended"),
            || {
                let Some([job]) = &jobs(queue).and_then(|jobs| <[Value; 1]>::try_from(jobs).ok())
                else {
                    return false;
                };
                let extensions = job["extensions"].as_u64();
                job["state"] == "leased" && *first_seen.get_or_insert(extensions) < extensions
            },
        );
    }
    std::fs::write(dir.join("long.ends"), "").unwrap();
    for ((queue, ..), worker) in QUEUES.into_iter().zip(workers) {
        let summary = json!({"done": 2, "failed_attempts": 0, "dead": 0, "left": 0});
        assert_eq!(worker.summary(), summary, "{outage:?}, {queue}");
        assert_eq!(ran(dir, queue), ["long", "short"], "{outage:?}, {queue}");
    }
    if let Some((mut client, [_, long])) = subscriber {
        client.write(long);
        client.expect("RECEIPT");
        client.expect("RECEIPT");
        assert_eq!(jobs("pushed"), Some(vec![]), "{outage:?}");
    }
}

fn spawn<'a>(scope: &'a Scope<'a, '_>, name: String, test: impl FnOnce() + Send + 'a) {
    std::thread::Builder::new().name(name).spawn_scoped(scope, test).unwrap();
}

/// The cases spend their time waiting, so they run side by side.
#[test]
fn each_job_runs_once_through_each_kind_of_outage() {
    use Outage::*;
    std::thread::scope(|scope| {
        for outage in [ServerKilled, ServerFrozen, WorkerFrozen] {
            spawn(scope, format!("{outage:?}"), move || ride_out(outage, None, None));
            spawn(scope, format!("{outage:?} on PostgreSQL"), move || {
                let database = Database::new();
                ride_out(outage, Some(&database.url), None);
            });
        }
        for outage in [DatabaseStopped, DatabaseFrozen] {
            spawn(scope, format!("{outage:?}"), move || {
                let cluster = Cluster::start(&["fsync = off"]);
                ride_out(outage, Some(&cluster.url()), Some(&cluster));
            });
        }
        // On macOS, libfaketime takes other variables.
        if cfg!(target_os = "linux") {
            spawn(scope, "ClockStepped".into(), || ride_out(ClockStepped, None, None));
        }
    });
}

#[test]
fn a_worker_that_is_cut_off_stops_only_the_jobs_that_must_not_overlap_or_are_out_of_time() {
    let dir = scratch();
    let server = Server::start(&dir);
    let cases = [
        ("plain", json!({}), json!({"body": ""})),
        ("keyed", json!({}), json!({"body": "", "key": "k"})),
        ("limited", json!({"concurrency": 5}), json!({"body": ""})),
        ("timed", json!({"timeout": "2s"}), json!({"body": ""})),
    ];
    let script = "trap 'echo stopped >> ran.$MILLPOND_QUEUE' TERM
        echo started >> ran.$MILLPOND_QUEUE; sleep 60 & wait";
    let _workers = cases.map(|(queue, settings, job)| {
        server.api(&format!("PUT /api/queues/{queue}"), &settings.to_string());
        server.api(&format!("POST /api/queues/{queue}/send"), &job.to_string());
        DrainingWorker::start(dir.path(), &server.url(), queue, &["--lease", "1s"], script)
    });
    let ran = |queue| ran(dir.path(), queue);
    let stopped = ["keyed", "limited", "timed"];
    eventually("they start", || {
        !ran("plain").is_empty() && stopped.iter().all(|it| !ran(it).is_empty())
    });
    signal(&server.child, Signal::STOP);
    eventually("they stop", || stopped.iter().all(|queue| ran(queue).contains(&"stopped".into())));
    assert_eq!(ran("plain"), ["started"]);
}

#[test]
fn a_job_whose_ack_came_too_late_is_not_counted_as_done() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.api("PUT /api/queues/q", r#"{"lease":"500ms","backoff":{"min":0,"max":0}}"#);
    server.cli(&["send", "q", "", "--id", "short"]).ok();
    let worker = DrainingWorker::start(
        dir.path(),
        &server.url(),
        "q",
        &[],
        &format!("{SCRIPT}; touch ended"),
    );
    eventually("it starts", || ran(dir.path(), "q").len() == 1);
    signal(&worker.0, Signal::STOP);
    std::fs::write(dir.path().join("short.ends"), "").unwrap();
    assert!(
        server
            .cli(&["receive", "q", "--wait", "30s", "--lease", "1h", "--ack"])
            .ok()
            .contains("short")
    );
    eventually("it ends", || dir.path().join("ended").exists());
    signal(&worker.0, Signal::CONT);
    assert_eq!(worker.summary()["done"], 0);
}

#[test]
fn a_job_that_kills_the_worker_takes_no_other_with_it() {
    let dir = scratch();
    let server = Server::start(&dir);
    server
        .api("PUT /api/queues/q", r#"{"max_attempts":2,"lease":"2s","backoff":{"min":0,"max":0}}"#);
    let bodies = (0..100).map(|n| if n == 0 { "bad\n".into() } else { format!("{n}\n") });
    server.cli_with(&["send", "q", "--lines", "-"], bodies.collect::<String>().as_bytes()).ok();
    // Until the first crash, no job ends.
    let script = r#"read job; [ $job != bad ] || { sleep 0.05; kill -9 $PPID; sleep 9; }
        [ -e second ] || sleep 9"#;
    let work =
        || DrainingWorker::start(dir.path(), &server.url(), "q", &["-j16"], script).summary();
    assert_eq!(work(), Value::Null);
    std::fs::write(dir.path().join("second"), "").unwrap();
    assert_eq!(work(), Value::Null);
    assert_eq!(work()["dead"], 1);
    let left = server.api("GET /api/queues/q/messages", "");
    let [job] = &not_done(left["messages"].as_array().unwrap())[..] else { panic!("{left}") };
    assert!(job["body"] == "bad" && job["state"] == "dead", "{job}");
}

#[test]
fn a_thawed_worker_does_not_start_a_keyed_job_that_another_has_by_now() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.api("PUT /api/queues/q", r#"{"lease":"1s","backoff":{"min":0,"max":0}}"#);
    let mut worker = WorkProcess::start(&dir, &server.url(), &[], "echo ran $MILLPOND_ID >&2");
    let metrics = || server.http("GET /metrics", &[], "").body;
    eventually("its receive waits", || metrics().contains("millpond_waiting_receivers 1"));
    worker.signal(Signal::STOP);
    server.cli(&["send", "q", "", "--id", "stale", "--key", "k"]).ok();
    server.cli(&["receive", "q", "--wait", "30s", "--lease", "1h"]).ok();
    assert_eq!(server.api("GET /api/queues/q/messages/stale", "")["attempt"], 2);
    server.cli(&["send", "q", "", "--id", "fresh"]).ok();
    worker.signal(Signal::CONT);
    assert_eq!(worker.wait_for("ran "), "ran fresh");
}

#[test]
fn a_keyed_command_that_is_cut_off_is_warned_and_then_killed_by_its_leases_end() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.cli(&["send", "q", "", "--key", "k"]).ok();
    let script = "trap 'echo warned >&2' TERM; echo started >&2; while :; do sleep 9 & wait; done";
    let mut worker = WorkProcess::start(&dir, &server.url(), &["--lease", "3s"], script);
    worker.wait_for("started");
    signal(&server.child, Signal::STOP);
    let cut_off = std::time::Instant::now();
    worker.wait_for("warned");
    worker.wait_for("its command was ended");
    assert!(cut_off.elapsed() < Duration::from_millis(3800), "{:?}", cut_off.elapsed());
}

#[test]
fn a_keyed_command_gets_no_time_past_its_timeout_since_the_next_may_start() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.cli(&["queue", "set", "q", "--timeout", "1s", "--max-attempts", "1"]).ok();
    server.cli_with(&["send", "q", "--key", "k", "--lines", "-"], b"first\nsecond\n").ok();
    let script = r#"job=$(cat); trap 'echo "said $job lingers" >&2' TERM
        echo "said $job" >&2; sleep 20 & wait"#;
    let mut worker = WorkProcess::start(&dir, &server.url(), &["-j2"], script);
    worker.wait_for("said first");
    let stderr = worker.stderr.by_ref().map(Result::unwrap);
    let until_ended: Vec<_> = stderr.take_while(|line| !line.contains("was ended")).collect();
    assert!(!until_ended.iter().any(|line| line.contains("lingers")), "{until_ended:?}");
}

#[test]
fn a_keyed_command_ends_with_its_lease_while_its_worker_is_frozen() {
    let dir = scratch();
    let server = Server::start(&dir);
    let alive = fifo(&dir, "alive");
    server.cli(&["send", "q", "", "--key", "k"]).ok();
    let script = "exec > alive; echo started >&2; sleep 20; echo survived";
    let mut worker = WorkProcess::start(&dir, &server.url(), &["--lease", "3s"], script);
    let pipe = std::fs::File::open(alive).unwrap();
    worker.wait_for("started");
    worker.signal(Signal::STOP);
    assert_eq!(std::io::read_to_string(pipe).unwrap(), "");
    worker.signal(Signal::CONT);
    worker.wait_for("the lease is over");
}

#[test]
fn a_keyed_command_that_succeeds_while_its_worker_is_frozen_is_done() {
    let dir = scratch();
    let server = Server::start(&dir);
    let gate = fifo(&dir, "gate");
    server.cli(&["send", "q", "", "--key", "k", "--id", "job"]).ok();
    let flags = ["--lease", "3s", "--until-empty"];
    let mut worker = WorkProcess::start(&dir, &server.url(), &flags, "echo started >&2; cat gate");
    worker.wait_for("started");
    worker.signal(Signal::STOP);
    std::fs::write(gate, "").unwrap();
    eventually("the lease lapses", || {
        server.api("GET /api/queues/q/messages/job", "")["state"] != "leased"
    });
    worker.signal(Signal::CONT);
    assert!(worker.wait_for("job").starts_with("1 job done"));
}

#[test]
fn a_keyed_command_has_its_grace_at_a_shutdown_however_short_its_lease() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.cli(&["send", "q", "", "--key", "k"]).ok();
    let script = "trap '' TERM; echo started >&2; sleep 20";
    let mut worker = WorkProcess::start(&dir, &server.url(), &["--lease", "1800ms"], script);
    worker.wait_for("started");
    let told = std::time::Instant::now();
    worker.signal(Signal::QUIT);
    assert_eq!(worker.status(), 1);
    assert!(told.elapsed() >= Duration::from_secs(2), "{:?}", told.elapsed());
}

fn not_done(jobs: &[Value]) -> Vec<Value> {
    jobs.iter().filter(|job| job["state"] != "done").cloned().collect()
}
