//! `millpond work` and `millpond run`, and a client whose server comes and goes.

mod answers;
mod batches;
mod commands;
mod outages;

use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, ChildStderr, Stdio};

use millpond::{Broker, Worker};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

/// A running `millpond work` on the queue `q`. Tests follow its commands by what they write to
/// standard error.
struct WorkProcess {
    child: Child,
    stderr: Lines<BufReader<ChildStderr>>,
}

impl WorkProcess {
    fn start(dir: &tempfile::TempDir, url: &str, flags: &[&str], script: &str) -> Self {
        let mut command = millpond(dir.path());
        command
            .env("PATH", std::env::var("PATH").unwrap())
            .args(["work", "q", "--url", url])
            .args(flags);
        let mut child =
            command.args(["--", "sh", "-c", script]).stderr(Stdio::piped()).spawn().unwrap();
        Self { stderr: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    /// Reads standard error up to the first line that contains `words`, and returns that line.
    #[track_caller]
    fn wait_for(&mut self, words: &str) -> String {
        self.stderr.by_ref().map(Result::unwrap).find(|line| line.contains(words)).expect(words)
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn status(mut self) -> i32 {
        self.child.wait().unwrap().code().unwrap()
    }
}

impl Drop for WorkProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Makes a named pipe in `dir`. Opening one end of it waits until the other end is opened.
fn fifo(dir: &tempfile::TempDir, name: &str) -> std::path::PathBuf {
    let path = dir.path().join(name);
    assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());
    path
}

#[test]
fn a_command_gets_its_job_as_data_and_its_exit_status_settles_it() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.cli(&["queue", "set", "q", "--max-attempts", "2", "--backoff-min", "50ms"]).ok();
    let send = r#"{"messages":[{"id":"$(touch x)","body":"`touch x`\n\u0000","key":"k","headers":{"a":"b"}},
        {"id":"bad","body":""},{"id":"silent","body":""}]}"#;
    server.api("POST /api/queues/q/send", send);
    let script = r#"case $MILLPOND_ID in
        bad) seq 5000 >&2; echo "after ${MILLPOND_KEY-no key}, $MILLPOND_ATTEMPT" >&2; exit 1;;
        silent) exit 3;;
        *) echo "$MILLPOND_QUEUE $MILLPOND_ID $MILLPOND_KEY $MILLPOND_HEADERS"; cat;; esac"#;
    let mut command = millpond(dir.path());
    command.env("PATH", std::env::var("PATH").unwrap()).env("MILLPOND_KEY", "inherited");
    let output = run(
        command.args([
            "work",
            "q",
            "--until-empty",
            "--url",
            &server.url(),
            "--",
            "sh",
            "-c",
            script,
        ]),
        b"",
    );
    assert_eq!(output.out, "q $(touch x) k {\"a\":\"b\"}\n`touch x`\n\0");
    assert!(
        output.err.contains("1 job done in ") && output.err.contains("4 attempts failed, 2 died"),
        "{}",
        output.err
    );
    output.fails(1, "2 jobs died");
    assert!(!dir.path().join("x").exists());
    let error = |id| {
        server.api(&format!("GET /api/queues/q/messages/{id}"), "")["last_error"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert!(error("bad").starts_with("1\n2\n3\n"));
    assert!(error("bad").ends_with("5000\nafter no key, 2") && error("bad").len() > 4000);
    assert_eq!(error("silent"), "exit status 3");

    server.cli(&["send", "q", "", "--id", "spared"]).ok();
    server.cli(&["work", "q", "--", "/no/such/program"]).fails(1, "cannot run");
    assert_eq!(server.api("GET /api/queues/q/messages/spared", "")["attempt"], 0);
    server.cli(&["work", "q", "--until-empty", "--", "/bin/sh", "-c", ":"]).fails(1, "2 jobs died");
    server.cli(&["queue", "purge", "q", "--state", "dead"]).ok();
    server.cli(&["send", "q", ""]).ok();
    let summary =
        server.cli(&["work", "q", "--until-empty", "--json", "--", "/bin/sh", "-c", ":"]).ok();
    assert_eq!(summary, "{\"dead\":0,\"done\":1,\"failed_attempts\":0,\"left\":0}\n");
    let url = server.url();
    drop(server);
    run(millpond(dir.path()).args(["work", "q", "--url", &url, "--", "true"]), b"")
        .fails(1, "is the server running?");
}

#[test]
fn a_worker_that_is_killed_loses_nothing_and_a_long_job_runs_once() {
    let dir = scratch();
    let cli = |arguments: &[&str], input: &[u8]| {
        run(millpond(dir.path()).args(arguments).args(["--url", "jobs"]), input).ok()
    };
    cli(&["queue", "set", "q", "--lease", "1s", "--backoff-min", "0", "--backoff-max", "0"], b"");
    cli(&["send", "q", "--lines", "-"], b"a\nb\nc\n");
    let mut first = WorkProcess::start(&dir, "jobs", &[], "echo started >&2; sleep 30");
    first.wait_for("started");
    drop(first);
    let script = r#"job=$(cat); echo "$job$MILLPOND_ATTEMPT" >> ran; [ $job != c ] || sleep 2.5"#;
    let second = WorkProcess::start(&dir, "jobs", &["--until-empty", "--concurrency", "4"], script);
    assert_eq!(second.status(), 0);
    let ran = std::fs::read_to_string(dir.path().join("ran")).unwrap();
    let mut ran: Vec<_> = ran.lines().collect();
    ran.sort_unstable();
    assert_eq!(ran, ["a2", "b1", "c1"]);
}

#[test]
fn a_timeout_or_a_cancel_ends_the_whole_process_group() {
    let dir = scratch();
    let server = Server::start(&dir);
    let alive = fifo(&dir, "alive");
    server
        .cli(&["queue", "set", "q", "--lease", "600ms", "--timeout", "1s", "--max-attempts", "1"])
        .ok();
    // The child takes no notice of SIGTERM, and the pipe ends only when it does.
    let mut worker = WorkProcess::start(
        &dir,
        &server.url(),
        &[],
        "(trap '' TERM; exec sleep 600 > alive) & wait",
    );
    server.cli(&["send", "q", "", "--id", "slow"]).ok();
    std::fs::read(&alive).unwrap();
    worker.wait_for("the lease is over");
    server.cli(&["queue", "set", "q", "--timeout", "none"]).ok();
    drop(worker);

    let mut worker = WorkProcess::start(&dir, &server.url(), &[], "sleep 600 > alive & wait");
    server.cli(&["send", "q", "", "--id", "unwanted"]).ok();
    let mut pipe = std::fs::File::open(&alive).unwrap();
    server.cli(&["cancel", "q", "unwanted"]).ok();
    pipe.read_to_end(&mut Vec::new()).unwrap();
    worker.wait_for("was canceled");
    assert_eq!(server.api("GET /api/queues/q/messages/slow", "")["state"], "dead");
}

#[test]
fn one_interrupt_drains_and_a_second_gives_the_jobs_back() {
    let dir = scratch();
    let server = Server::start(&dir);
    let gate = fifo(&dir, "gate");
    server.cli_with(&["send", "q", "--lines", "-"], b"a\nb\n").ok();
    for interrupts in [1, 2] {
        let mut worker = WorkProcess::start(&dir, &server.url(), &[], "echo started >&2; cat gate");
        worker.wait_for("started");
        worker.signal(Signal::INT);
        worker.wait_for("Ctrl-C again");
        if interrupts == 1 {
            std::fs::write(&gate, "").unwrap()
        } else {
            worker.signal(Signal::INT)
        }
        assert_eq!(worker.status(), interrupts - 1);
        let left = server.api("GET /api/queues/q/messages?state=ready", "");
        let [job] = &left["messages"].as_array().unwrap()[..] else { panic!("{left}") };
        assert!(job["body"] == "b" && job["attempt"] == 0, "{job}");
        assert_eq!(server.api("GET /api/queues/q", "")["counts"]["leased"], 0);
    }
}

#[test]
fn a_closed_pipe_ends_the_worker_and_fails_no_job() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.cli_with(&["send", "q", "--lines", "-"], b"a\nb\n").ok();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut worker = millpond(dir.path());
    worker.args(["work", "q", "--until-empty", "--url", &server.url(), "--", "/bin/cat"]);
    assert!(worker.stdout(writer).status().unwrap().success());
    let left = server.api("GET /api/queues/q/messages", "");
    assert_eq!([0, 1].map(|at| left["messages"][at]["attempt"].as_u64()), [Some(0); 2]);
}

#[test]
fn an_interrupted_send_says_how_far_it_came() {
    for input in ["a\nb\n", "a\nb\nhalf a li"] {
        let dir = scratch();
        let server = Server::start(&dir);
        let mut sender = millpond(dir.path());
        sender.args(["send", "q", "--lines", "-", "--url", &server.url()]);
        let mut child = sender.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.as_ref().unwrap().write_all(input.as_bytes()).unwrap();
        let mut sender =
            WorkProcess { stderr: BufReader::new(child.stderr.take().unwrap()).lines(), child };
        server.api("POST /api/queues/q/receive", r#"{"wait":30}"#);
        sender.signal(Signal::INT);
        // The input is closed too, as in a shell, where Ctrl-C ends the whole pipeline.
        drop(sender.child.stdin.take());
        assert!(sender.wait_for("stopped").contains("up to 2"));
        assert_eq!(sender.status(), 1);
        assert_eq!(server.api("GET /api/queues/q", "")["counts"]["ready"], 1);
    }
}

fn restart(dir: &tempfile::TempDir, server: Server) -> Server {
    let port = server.port.to_string();
    drop(server);
    Server::spawn(millpond(dir.path()).args(["serve", "--http", &port]))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_outlives_its_server_and_acks_to_the_next() {
    let dir = scratch();
    let server = Server::start(&dir);
    let broker = Broker::open(server.url()).await.unwrap();
    let port = server.port.to_string();
    broker.send_batch("q", ["a", "b"]).await.unwrap();
    let (started, mut starts) = tokio::sync::mpsc::unbounded_channel();
    let worker = tokio::spawn(Worker::new(&broker, "q").until_empty().run(move |job| {
        let (end, ended) = tokio::sync::oneshot::channel();
        started.send((job.body.clone(), job.attempt, end)).unwrap();
        async { Ok(ended.await?) }
    }));
    let (_, _, end) = starts.recv().await.unwrap();
    drop(server);
    end.send(()).unwrap();
    let _server = Server::spawn(millpond(dir.path()).args(["serve", "--http", &port]));
    let (body, attempt, end) = starts.recv().await.unwrap();
    end.send(()).unwrap();
    worker.await.unwrap().unwrap();
    assert_eq!((&*body, attempt, starts.recv().await.is_none()), (&b"b"[..], 1, true));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_send_whose_answer_dies_with_the_server_is_stored_once() {
    let dir = scratch();
    let server = Server::start(&dir);
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let broker = Broker::open(format!("http://{}", proxy.local_addr().unwrap())).await.unwrap();
    let relaying = std::thread::spawn(move || {
        let mut server = server;
        for passes_answer in [false, false, true] {
            let mut client = proxy.accept().unwrap().0;
            let mut upstream = server.connect();
            let mut from = client.try_clone().unwrap();
            let mut to = upstream.try_clone().unwrap();
            std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            let mut answer = vec![0; 4096];
            let count = upstream.read(&mut answer).unwrap();
            if passes_answer {
                client.write_all(&answer[..count]).unwrap();
                std::thread::spawn(move || std::io::copy(&mut upstream, &mut client));
            } else {
                TcpStream::shutdown(&client, std::net::Shutdown::Both).unwrap();
                server = restart(&dir, server);
            }
        }
        (server, dir)
    });
    let sent = broker.send_batch("q", ["a", "b", "c"]).await.unwrap();
    let (server, _dir) = relaying.join().unwrap();
    let stored =
        Broker::open(server.url()).await.unwrap().messages("q", Default::default()).await.unwrap();
    assert!(sent.iter().map(|sent| &sent.id).eq(stored.items.iter().map(|job| &job.id)));
}
