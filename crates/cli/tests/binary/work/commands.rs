//! The commands that `work` runs: their output, and what signals do to them.

use std::time::{Duration, Instant};

use rustix::process::kill_process_group;

use super::*;

fn pid(text: &str) -> Pid {
    Pid::from_raw(text.split_whitespace().last().unwrap().parse().unwrap()).unwrap()
}

fn on_directory(dir: &tempfile::TempDir, arguments: &[&str], input: &[u8]) -> Output {
    let mut command = millpond(dir.path());
    command.env("PATH", std::env::var("PATH").unwrap()).env("MILLPOND_URL", "jobs");
    run(command.args(arguments), input)
}

/// Shell fragments that each start `CHILD` in the background, detached from the command in a
/// different way.
const WAYS_TO_DETACH: &[&str] = &[
    "CHILD &",
    #[cfg(target_os = "linux")]
    "timeout 60 CHILD &",
    #[cfg(target_os = "linux")]
    "(env -i PATH=\"$PATH\" setsid CHILD &);",
    // This child loses the mark by which `work` finds it, as the command of a nested worker does.
    #[cfg(target_os = "linux")]
    "prlimit --locks=9: setsid CHILD &",
];

/// Runs a job that starts a child in each of [`WAYS_TO_DETACH`], and calls `end` to end the job.
/// Returns what the children print if they outlive it.
fn output_of_survivors(end: impl FnOnce(&Server, &WorkProcess)) -> String {
    let dir = scratch();
    let server = Server::start(&dir);
    let alive = fifo(&dir, "alive");
    server.cli(&["send", "q", "", "--id", "job"]).ok();
    let child = r#"sh -c 'trap "" TERM; echo started >&2; sleep 20; echo survived'"#;
    let script =
        format!("exec > alive; {} sleep 20", WAYS_TO_DETACH.join(" ").replace("CHILD", child));
    let mut worker = WorkProcess::start(&dir, &server.url(), &[], &script);
    // The pipe ends only when the last of the job's processes does.
    let pipe = std::fs::File::open(alive).unwrap();
    for _ in WAYS_TO_DETACH {
        worker.wait_for("started");
    }
    end(&server, &worker);
    std::io::read_to_string(pipe).unwrap()
}

#[test]
fn all_that_a_command_has_started_ends_with_a_killed_worker() {
    assert_eq!(output_of_survivors(|_, worker| worker.signal(Signal::KILL)), "");
}

#[test]
fn all_that_a_command_has_started_ends_with_a_canceled_job() {
    assert_eq!(output_of_survivors(|server, _| drop(server.cli(&["cancel", "q", "job"]).ok())), "");
}

#[test]
#[cfg(target_os = "linux")]
fn what_a_finished_job_has_left_running_outlives_other_jobs_and_the_worker() {
    let dir = scratch();
    let gate = fifo(&dir, "gate");
    let alive = fifo(&dir, "alive");
    on_directory(&dir, &["send", "q", "--lines", "-"], b"daemon\nlong\n").ok();
    let script = r#"if [ $(cat) = daemon ]; then setsid cat gate > /dev/null 2>&1 &
        else echo started >&2; exec sleep 20 > alive; fi"#;
    let mut worker = WorkProcess::start(&dir, "jobs", &[], script);
    let mut daemon = std::fs::File::create(gate).unwrap();
    let long = std::fs::File::open(alive).unwrap();
    worker.wait_for("started");
    drop(worker);
    std::io::read_to_string(long).unwrap();
    // No pipe holds 2 MiB, so this write succeeds only if the daemon is still reading.
    daemon.write_all(&vec![0; 2 << 20]).unwrap();
}

#[test]
fn on_a_directory_the_next_run_takes_up_a_killed_ones_jobs_at_once_and_no_others() {
    let dir = scratch();
    on_directory(&dir, &["send", "q", "--lines", "-"], b"taken\na\nb\n").ok();
    let receipt = on_directory(&dir, &["receive", "q", "--lease", "1h"], b"").ok();
    let mut first = WorkProcess::start(&dir, "jobs", &["-j2"], "echo started >&2; sleep 20");
    first.wait_for("started");
    first.wait_for("started");
    drop(first);
    let began = Instant::now();
    let mut second =
        WorkProcess::start(&dir, "jobs", &[], r#"echo "ran $(cat)$MILLPOND_ATTEMPT" >&2"#);
    assert_eq!([second.wait_for("ran"), second.wait_for("ran")], ["ran a2", "ran b2"]);
    assert!(began.elapsed() < Duration::from_secs(20));
    second.signal(Signal::TERM);
    assert_eq!(second.status(), 0);
    on_directory(&dir, &["ack", "q", receipt.split('\t').nth(1).unwrap()], b"").ok();
}

#[test]
fn concurrent_jobs_write_whole_lines_to_one_pipe() {
    let dir = scratch();
    on_directory(&dir, &["send", "q", "--lines", "-"], b"a\nb\nc\nd\ne\nf\ng\nh\n").ok();
    let script = r#"job=$(cat)
        yes "$job-short-$job" | head -n 20000 & yes "$job-short-$job" | head -n 20000 >&2; wait
        printf $job-; head -c 200000 /dev/zero | tr '\0' x; echo -$job
        printf $job-unfinished-$job"#;
    let (reader, writer) = std::io::pipe().unwrap();
    let mut worker = millpond(dir.path());
    worker.env("PATH", std::env::var("PATH").unwrap());
    worker.args(["work", "q", "--url", "jobs", "-j8", "--until-empty", "--", "sh", "-c", script]);
    let mut child = worker.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    drop(worker);
    let printed = std::io::read_to_string(reader).unwrap();
    assert!(child.wait().unwrap().success());
    let long = "x".repeat(200_000);
    let is_whole = |line: &&str| {
        matches!(line.split('-').collect::<Vec<_>>()[..], [job, middle, same]
            if job == same && job.len() == 1 && ["short", "unfinished", &long].contains(&middle))
    };
    assert_eq!(printed.lines().filter(is_whole).count(), 8 * 40_002);
}

#[test]
fn a_job_whose_output_cannot_be_passed_on_is_not_done() {
    let dir = scratch();
    on_directory(&dir, &["send", "q", "--lines", "-"], b"a\nb\nc\n").ok();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut worker = millpond(dir.path());
    worker.args(["work", "q", "--url", "jobs", "-j2", "--until-empty", "--", "/bin/cat"]);
    assert!(worker.stdout(writer).status().unwrap().success());
    let left = on_directory(&dir, &["queue", "peek", "q"], b"").ok();
    assert_eq!(left.matches("\tready\t0\t").count(), 3, "{left}");
}

#[test]
fn a_sigterm_to_the_worker_and_its_command_together_costs_no_attempt() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.cli(&["queue", "set", "q", "--max-attempts", "1"]).ok();
    server.cli(&["send", "q", "", "--id", "job"]).ok();
    let state = || {
        let job = server.api("GET /api/queues/q/messages/job", "");
        format!("{} {}", job["state"].as_str().unwrap(), job["attempt"])
    };
    for trap in ["-", "'exit 143'", "'sleep 1; exit 1'"] {
        let script = format!("trap {trap} TERM; sh -c 'echo started $PPID >&2; exec sleep 20'");
        let mut worker = WorkProcess::start(&dir, &server.url(), &[], &format!("{script}; :"));
        let group = pid(&worker.wait_for("started"));
        let mut listing = std::process::Command::new("pgrep");
        let children = run(listing.args(["-P", &worker.child.id().to_string()]), b"").ok();
        worker.signal(Signal::TERM);
        kill_process_group(group, Signal::TERM).unwrap();
        for other in children.lines().map(pid).filter(|child| *child != group) {
            kill_process(other, Signal::TERM).unwrap();
        }
        assert_eq!((worker.status(), &*state()), (0, "ready 0"), "{trap}");
    }

    // A command that has had no signal, and fails while the worker drains, uses up its attempt.
    let gate = fifo(&dir, "gate");
    let mut worker =
        WorkProcess::start(&dir, &server.url(), &[], "echo started >&2; cat gate; sleep 1; exit 1");
    worker.wait_for("started");
    let host = run(std::process::Command::new("uname").arg("-n"), b"").ok();
    let name = format!("millpond work, process {} on {}", worker.child.id(), host.trim());
    assert_eq!(server.api("GET /api/queues/q/messages/job", "")["worker"], name);
    worker.signal(Signal::TERM);
    worker.wait_for("finishing");
    std::fs::write(gate, "").unwrap();
    assert_eq!((worker.status(), &*state()), (0, "dead 1"));
}

#[test]
fn a_command_fails_on_an_id_that_it_does_not_find() {
    let dir = scratch();
    let cli = |line: &str| on_directory(&dir, &line.split(' ').collect::<Vec<_>>(), b"");
    for id in ["a", "b"] {
        cli(&format!("send q x --id {id}")).ok();
    }
    cli("cancel q typo").fails(1, r#"message with the id "typo""#);
    cli("queue redrive q typo").fails(1, r#"no dead message with the id "typo""#);
    cli("queue redrive q a").fails(1, "no dead message");
    let partly = cli("cancel q a typo");
    assert_eq!(partly.out, "canceled 1 message\n");
    partly.fails(1, "1 of the 2 ids");
    assert_eq!(cli("cancel q b b").ok(), "canceled 1 message\n");
    assert_eq!(cli("queue redrive q --all").ok(), "redrove 0 messages\n");
}

#[test]
fn a_command_that_fails_just_before_the_workers_sigterm_costs_no_attempt() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.cli(&["queue", "set", "q", "--max-attempts", "1"]).ok();
    server.cli(&["send", "q", "", "--id", "job"]).ok();
    // The command's child keeps the output open, so the worker judges the failure a second after
    // the exit.
    let script = "trap 'exit 1' TERM; (trap '' TERM; echo started $$ >&2; sleep 3) & wait";
    let mut worker = WorkProcess::start(&dir, &server.url(), &[], script);
    let command = pid(&worker.wait_for("started"));
    kill_process_group(command, Signal::TERM).unwrap();
    eventually("it is reaped", || rustix::process::test_kill_process(command).is_err());
    worker.signal(Signal::TERM);
    assert_eq!(worker.status(), 0);
    assert_eq!(server.api("GET /api/queues/q/messages/job", "")["state"], "ready");
}
