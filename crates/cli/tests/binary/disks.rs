//! The server on a disk that stalls, is slow to read, or is shared. Stalls are injected with
//! strace.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{Advice, fadvise};
use rustix::process::{PTracer, set_ptracer};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::json;

use crate::frames::Client;
use crate::harness::{JSON, Reply, Server, eventually, millpond, run, scratch};

/// A stalled disk: each of a server's syncs blocks at its start, until this is dropped.
struct Stall {
    strace: Child,
    pid: u32,
}

impl Stall {
    fn begin(server: &Server) -> Self {
        Self::inject(server, "delay_enter=600s")
    }

    /// Makes each sync meet `fault`, which is in strace's words, in place of the block.
    fn inject(server: &Server, fault: &str) -> Self {
        const SYNCS: &str = "msync,fsync,fdatasync";
        let pid = server.child.id();
        let mut strace = Command::new("strace")
            .args(["-f", "-o", "/dev/null", "-p", &pid.to_string()])
            .args([format!("--trace={SYNCS}"), format!("--inject={SYNCS}:{fault}")])
            .stderr(Stdio::piped())
            .spawn()
            .expect("strace is missing; run scripts/set-up");
        let mut said = String::new();
        BufReader::new(strace.stderr.as_mut().unwrap()).read_line(&mut said).unwrap();
        assert!(said.contains("attached"), "{said}");
        Self { strace, pid }
    }

    /// Returns the names of the threads that are blocked in a sync.
    fn stalled_threads(&self) -> Vec<String> {
        let syncs = [libc::SYS_msync, libc::SYS_fsync, libc::SYS_fdatasync];
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap().flatten();
        let stalled = threads.filter_map(|thread| {
            let read = |name| fs::read_to_string(thread.path().join(name)).ok();
            let call = read("syscall")?.split(' ').next()?.parse().ok()?;
            read("comm").filter(|_| syncs.contains(&call))
        });
        stalled.collect()
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        let _ = self.strace.kill();
        let _ = self.strace.wait();
    }
}

/// Starts a server on one core, so that its runtime has one thread on any machine. Its directory is
/// in memory, so that syncs are quick.
fn start_small() -> (Server, tempfile::TempDir) {
    let all = sched_getaffinity(None).unwrap();
    let mut one = CpuSet::new();
    one.set(rustix::thread::sched_getcpu());
    sched_setaffinity(None, &one).unwrap();
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut command = millpond(dir.path());
    #[allow(unsafe_code)]
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(|| {
            // Where Yama is on, strace needs this permission to attach. Elsewhere the call fails.
            let _ = set_ptracer(PTracer::Any);
            Ok(())
        });
    }
    let server = Server::spawn(command.args(["serve", "--http", "0"]));
    sched_setaffinity(None, &all).unwrap();
    (server, dir)
}

#[track_caller]
fn expect_health(server: &Server) {
    let mut request = server.begin("GET /healthz", &[], "");
    request.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    let mut reply = String::new();
    request.read_to_string(&mut reply).expect("/healthz did not answer within a second");
    assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
}

fn is_unanswered(request: &TcpStream) -> bool {
    request.set_nonblocking(true).unwrap();
    let is_silent = request.peek(&mut [0]).is_err();
    request.set_nonblocking(false).unwrap();
    is_silent
}

/// A sync on the runtime's only thread must not stop other tasks, and a connection must keep
/// renewing leases while its last renewal waits for a sync.
#[test]
fn health_checks_heart_beats_and_renewals_go_on_through_a_stalled_sync() {
    let (server, _dir) = start_small();
    server.api("POST /api/queues/held/send", r#"{"id":"job","body":"x","lease":"1500ms"}"#);
    let mut client = Client::stomp_with(&server, "accept-version:1.2\nheart-beat:0,1000");
    client.call("SUBSCRIBE\nid:1\ndestination:/queue/held\nack:client-individual");
    let ack = client.message()["ack"].to_owned();

    // After a slow sync the next one runs on the committer's thread. This loop repeats until the
    // stalled sync is on the runtime's thread.
    let stall = loop {
        for _ in 0..3 {
            client.send("destination:/queue/other", "warm");
        }
        let stall = Stall::begin(&server);
        client.write("SEND\ndestination:/queue/other\nreceipt:stalled\n\nx\0");
        eventually("a sync begins", || !stall.stalled_threads().is_empty());
        if !stall.stalled_threads().iter().any(|name| name.starts_with("millpond-comm")) {
            break stall;
        }
        drop(stall);
        client.expect("RECEIPT");
    };
    let began = Instant::now();
    client.0.get_ref().set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    while began.elapsed() < Duration::from_secs(3) {
        expect_health(&server);
        let mut byte = [0];
        client.0.read_exact(&mut byte).expect("no heart-beat came within a second");
        assert_eq!(&byte, b"\n", "a send was confirmed before its sync");
    }
    client.0.get_ref().set_read_timeout(None).unwrap();
    drop(stall);

    assert_eq!(&client.expect("RECEIPT")["receipt-id"], "stalled");
    let job = server.api("GET /api/queues/held/messages/job", "");
    assert_eq!((&job["state"], &job["attempt"]), (&json!("leased"), &json!(1)));
    assert!(job["extensions"].as_u64().unwrap() >= 4, "{job}");
    client.call(&format!("ACK\nid:{ack}"));
}

/// An ack makes room for the next job as soon as it has taken effect, but its receipt waits for the
/// sync. The connection runs ahead of the disk by 16 batches at most.
#[test]
fn a_subscriber_works_on_through_a_stalled_sync_and_gets_its_receipts_afterwards() {
    let (server, _dir) = start_small();
    let mut client = Client::stomp(&server);
    for number in 0..18 {
        client.send("destination:/queue/jobs", &number.to_string());
    }
    client.call("SUBSCRIBE\nid:1\ndestination:/queue/jobs\nack:client-individual\nprefetch:1");
    let mut message = client.message();
    let stall = Stall::begin(&server);
    for number in 0..=16 {
        assert_eq!(message.text(), number.to_string());
        client.write(format!("ACK\nid:{}\nreceipt:{number}\n\n\0", &message["ack"]));
        if number < 16 {
            message = client.message();
        }
    }
    // This round trip gives the connection a turn in which it could run further ahead.
    expect_health(&server);
    assert!(client.0.buffer().is_empty() && is_unanswered(client.0.get_ref()));
    drop(stall);
    let frames: Vec<_> = (0..18).map(|_| client.next().unwrap()).collect();
    let receipts = frames.iter().filter_map(|frame| frame.get("receipt-id"));
    assert!(receipts.eq((0..=16).map(|number| number.to_string())));
}

/// Each of these frames is a batch of its own, and has taken effect before the sync fails.
#[test]
fn no_frame_is_confirmed_by_a_sync_that_failed() {
    let (server, _dir) = start_small();
    let mut client = Client::stomp(&server);
    client.send("destination:/queue/jobs", "first");
    client.call("SUBSCRIBE\nid:1\ndestination:/queue/jobs\nack:client-individual");
    let ack = client.message()["ack"].to_owned();
    // This syncs the lease, or its background sync could fail before the frames have taken effect.
    client.send("destination:/queue/other", "second");
    let _failing = Stall::inject(&server, "error=EIO");
    let send = "SEND\ndestination:/queue/other\nid:chosen\nreceipt:send\n\nx\0";
    client.write(format!("ACK\nid:{ack}\nreceipt:ack\n\n\0{send}"));
    let error = client.expect("ERROR");
    assert_eq!((&error["code"], &error["receipt-id"]), ("storage", "ack"));
    assert!(client.next().is_none());
}

/// A receive leases a fresh job at once, but may not return it before the send is synced.
#[test]
fn a_lease_that_runs_out_during_a_stalled_sync_costs_its_job_nothing() {
    let (server, _dir) = start_small();
    server.api("PUT /api/queues/jobs", r#"{"lease":"1s","max_attempts":1}"#);
    let stall = Stall::begin(&server);
    let send = server.begin("POST /api/queues/jobs/send", &[JSON], r#"{"body":"x"}"#);
    let receive = server.begin("POST /api/queues/jobs/receive", &[JSON], r#"{"wait":"30s"}"#);
    // This sleeps, since no call that could show the lease's end answers during the stall.
    std::thread::sleep(Duration::from_millis(1500));
    drop(stall);
    assert_eq!(Reply::read(send).status, 200);
    let job = &Reply::read(receive).json()["messages"][0];
    let ack = json!({"receipts": [job["receipt"]]}).to_string();
    let acked = server.api("POST /api/queues/jobs/ack", &ack);
    assert_eq!((&job["attempt"], &acked["results"]), (&json!(1), &json!(["ok"])));
}

/// Making a log's next file takes syncs. They must not run on the runtime's thread, nor under the
/// engine's lock.
#[test]
fn a_message_that_needs_a_new_file_holds_up_nobody_else() {
    for route in ["POST /api/queues/jobs/send", "POST /api/topics/events/publish"] {
        let (server, _dir) = start_small();
        server.api(route, r#"{"body":"first"}"#);
        let stall = Stall::begin(&server);
        let large = json!({"body": "x".repeat(1_000_000)}).to_string();
        let requests: Vec<_> = (0..3).map(|_| server.begin(route, &[JSON], &large)).collect();
        eventually("a sync begins", || !stall.stalled_threads().is_empty());
        let ready = server.begin("GET /readyz", &[], "");
        for _ in 0..20 {
            expect_health(&server);
        }
        assert!(requests.iter().all(is_unanswered));
        drop(stall);
        for request in requests.into_iter().chain([ready]) {
            assert_eq!(Reply::read(request).status, 200);
        }
    }
}

/// Returns how many major page faults each of the server's threads has had, by thread id.
fn disk_waits(server: &Server) -> std::collections::BTreeMap<String, u64> {
    let threads = fs::read_dir(format!("/proc/{}/task", server.child.id())).unwrap().flatten();
    let waits = threads.filter_map(|thread| {
        let stat = fs::read_to_string(thread.path().join("stat")).ok()?;
        let major_faults = stat.rsplit_once(") ")?.1.split(' ').nth(9)?.parse().ok()?;
        Some((thread.file_name().into_string().ok()?, major_faults))
    });
    waits.collect()
}

/// Drops every file under `dir` from the page cache.
fn evict(dir: &Path) {
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            evict(&path);
        } else {
            fadvise(File::open(path).unwrap(), 0, None, Advice::DontNeed).unwrap();
        }
    }
}

/// The runtime's threads poll the sockets, so they must not wait for the disk.
#[test]
fn bodies_that_have_left_the_page_cache_are_read_on_another_thread() {
    let reads = [
        ("POST /api/queues/jobs/send", "POST /api/queues/jobs/receive", r#"{"max":50}"#),
        ("POST /api/queues/jobs/send", "GET /api/queues/jobs/messages", ""),
        ("POST /api/topics/events/publish", "POST /api/topics/events/groups/g/poll", "{}"),
    ];
    for (write, read, request) in reads {
        // The usual place for temporary files may be in memory, so this uses the target directory.
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let server = Server::start(&dir);
        let read_from_disk = || {
            for _ in 0..50 {
                server.api(write, &json!({"body": "x".repeat(40_000)}).to_string());
            }
            // The server assumes that recent writes are in the page cache, so this waits until they
            // are no longer recent.
            let delay = if write.contains("topics") { "2s" } else { "300ms" };
            let tick = json!({"body": "x", "delay": delay}).to_string();
            server.api("POST /api/queues/clock/send", &tick);
            server.api("POST /api/queues/clock/receive", r#"{"wait":"30s","lease":"none"}"#);
            evict(dir.path());
            let before = disk_waits(&server);
            assert!(server.api(read, request)["messages"].as_array().unwrap().len() >= 50);
            before
        };
        // A fault on the program's own code counts too. The first round maps all the code that a
        // read from the disk runs, so that the second has faults for bodies alone.
        read_from_disk();
        let before = read_from_disk();
        let mut waited = disk_waits(&server);
        waited.retain(|thread, waits| *waits > before.get(thread).copied().unwrap_or(0));
        assert!(!waited.is_empty(), "nothing was read from the disk");
        // An idle thread of the blocking pool sleeps on a futex, and never in `epoll`.
        eventually("the threads that waited are not the runtime's", || {
            let call = |thread| {
                let path = format!("/proc/{}/task/{thread}/syscall", server.child.id());
                fs::read_to_string(path).ok()?.split(' ').next()?.parse().ok()
            };
            waited.keys().all(|thread| call(thread) == Some(libc::SYS_futex))
        });
    }
}

/// A copy made of hard links is like an NFS mount on another machine: it has the same files, but
/// the directory's lock is not shared.
#[test]
fn a_directory_has_one_owner_even_where_its_own_lock_is_local() {
    let dir = scratch();
    let mut server = Server::start_with(&dir, &["--data", "here"], &[]);
    run(Command::new("cp").args(["-al", "here", "there"]).current_dir(&dir), b"").ok();
    let send = || run(millpond(dir.path()).args(["send", "jobs", "x", "--url", "./there"]), b"");
    send().fails(1, "in use");
    run(millpond(dir.path()).args(["check", "./there"]), b"").fails(1, "in use");
    assert_eq!(server.terminate(), 0);
    send().ok();
}
