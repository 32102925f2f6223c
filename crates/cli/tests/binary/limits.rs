//! Exceeds each of the server's limits, mostly tenfold. The excess must be refused, other clients
//! must be served, and memory must stay within bounds.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::frames::*;
use crate::harness::*;

const MIB: usize = 1 << 20;

/// A well-behaved client that connects before a limit is exceeded, and must still be served.
struct Bystander(Client);

impl Bystander {
    fn new(server: &Server) -> Self {
        let mut client = Client::stomp(server);
        client.call("SUBSCRIBE\ndestination:/queue/bystander\nid:0");
        Self(client)
    }

    #[track_caller]
    fn is_served(&mut self) {
        self.0.write("SEND\ndestination:/queue/bystander\n\nhello\0");
        assert_eq!(self.0.message().text(), "hello");
    }
}

fn start(dir: &tempfile::TempDir, variables: &[(&str, &str)]) -> (Server, Bystander) {
    let server = Server::start_with(dir, &[], variables);
    let bystander = Bystander::new(&server);
    (server, bystander)
}

/// Returns the server's peak resident memory in MiB, mapped files included.
fn peak_mib(server: &Server) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    status
        .split_once("VmHWM:")
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse::<usize>()
        .unwrap()
        >> 10
}

/// Returns what the server sends until it closes or resets the connection.
fn read_until_closed(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let ended = stream.read_to_end(&mut bytes);
    assert!(
        !ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock),
        "it stays open"
    );
    String::from_utf8_lossy(&bytes).into()
}

#[test]
fn connections() {
    let dir = scratch();
    let (server, mut bystander) = start(&dir, &[("MILLPOND_MAX_CONNECTIONS", "20")]);
    let within: Vec<_> = (1..20).map(|_| Client::stomp(&server)).collect();
    let reply = server.http("GET /api/queues", &[], "");
    assert!(
        reply.status == 429
            && reply.body.contains("max_connections")
            && reply.head.contains("retry-after")
    );
    assert_eq!(server.http("GET /healthz", &[], "").status, 200);
    let mut late = Client::open(&server);
    late.write("CONNECT\n\n\0");
    late.refused("max_connections");
    let crowd: Vec<_> = (0..200).map(|_| server.connect()).collect();
    bystander.is_served();
    for stream in crowd {
        read_until_closed(stream);
    }
    drop(within);
    eventually("there is room again", || server.http("GET /api/queues", &[], "").status == 200);
}

#[test]
fn connections_that_never_log_in_give_way() {
    let dir = scratch();
    let (server, mut bystander) = start(&dir, &[("MILLPOND_MAX_CONNECTIONS", "20")]);
    let _strangers: Vec<_> = (1..20).map(|_| server.connect()).collect();
    eventually("one is displaced", || server.http("GET /api/queues", &[], "").status == 200);
    bystander.is_served();
}

/// Sends a GET over HTTP/2 with a flow-control window of zero, so that the reply's body cannot be
/// sent.
fn ask_and_take_nothing(server: &Server, path: &str) -> TcpStream {
    let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
        [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
    };
    let headers =
        [&[0x82, 0x86, 0x04, path.len() as u8], path.as_bytes(), b"\x01\x09localhost"].concat();
    let frames = [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
        frame(4, 0, 0, &[0, 4, 0, 0, 0, 0]),
        frame(1, 5, 1, &headers),
    ];
    let mut stream = server.connect();
    stream.write_all(&frames.concat()).unwrap();
    stream
}

#[test]
fn pings_do_not_keep_an_unread_reply_in_flight() {
    let dir = scratch();
    let (server, _bystander) = start(&dir, &[("MILLPOND_SLOW_CLIENT_TIMEOUT", "3s")]);
    server.cli_with(&["send", "q"], &vec![b'x'; MIB]).ok();
    let _public = ask_and_take_nothing(&server, "/api/docs/swagger-ui-bundle.js");
    let mut stream = ask_and_take_nothing(&server, "/api/queues/q/messages");
    let mebibytes = || server.metric("millpond_bytes_in_flight").unwrap() as usize / MIB;
    eventually("the one reply counts", || mebibytes() == 1);
    eventually("it is dropped", || {
        let _ = stream.write_all(b"\0\0\x08\x06\0\0\0\0\0pingping");
        mebibytes() == 0
    });
}

#[test]
fn waiting_receivers() {
    let dir = scratch();
    let (server, mut bystander) = start(&dir, &[("MILLPOND_MAX_WAITING_RECEIVERS", "11")]);
    let wait = || server.begin("POST /api/queues/q/receive", &[JSON], r#"{"wait":600}"#);
    let within: Vec<_> = (0..10).map(|_| wait()).collect();
    eventually("they wait", || server.metric("millpond_waiting_receivers") == Some(11.0));
    for _ in 0..100 {
        assert!(Reply::read(wait()).body.contains("max_waiting_receivers"));
    }
    let mut subscriber = Client::stomp(&server);
    subscriber.write("SUBSCRIBE\ndestination:/queue/q\nid:0\n\n\0");
    subscriber.refused("max_waiting_receivers");
    server.api("POST /api/queues/q/receive", "{}");
    bystander.is_served();
    assert_eq!(server.metric(r#"millpond_refusals_total{limit="waiting_receivers"}"#), Some(101.0));
    drop(within);
    eventually("they have left", || server.metric("millpond_waiting_receivers") == Some(1.0));
}

#[test]
fn bytes_in_flight_through_every_protocol() {
    let dir = scratch();
    // With no purge delay, the allocator returns freed memory at once, and not a second later.
    let variables = [
        ("MIMALLOC_PURGE_DELAY", "0"),
        ("MILLPOND_MAX_BYTES_IN_FLIGHT", "16MiB"),
        ("MILLPOND_MAX_MESSAGE_SIZE", "4MiB"),
    ];
    let (server, mut bystander) = start(&dir, &variables);
    let before = peak_mib(&server);
    let most_of_it = vec![b'x'; 2 * MIB];
    let stomp = |start: &str| {
        let mut client = Client::stomp(&server);
        client.write(start);
        client.0.into_inner()
    };
    let length = format!("Content-Length: {}", 3 * MIB);
    let websocket = || {
        let mut stream = server.begin("GET /ws", &UPGRADE, "");
        stream.write_all(b"\x81\x8a\0\0\0\0CONNECT\n\n\0").unwrap();
        BufReader::new(&stream).read_until(0, &mut Vec::new()).unwrap();
        stream
            .write_all(&[&[0x82, 0xff][..], &(3 * MIB as u64).to_be_bytes(), &[0; 4]].concat())
            .unwrap();
        stream
    };
    let ways: [(&dyn Fn() -> TcpStream, &[u8]); 6] = [
        (&|| server.begin("POST /api/queues/q/send", &[JSON, &length], ""), b""),
        (&|| server.begin("POST /v1/queues/q/messages", &[&length], ""), b""),
        (&|| stomp("SEND\ndestination:/queue/q\n\n"), b""),
        (
            &|| stomp("BEGIN\ntransaction:t\n\n\0SEND\ndestination:/queue/q\ntransaction:t\n\n"),
            b"\0",
        ),
        (&|| Client::ttmp(&server).0.0.into_inner(), b""),
        (&websocket, b""),
    ];
    for (open, end) in ways {
        let hog = |_| {
            let mut stream = open();
            let _ = stream.write_all(&most_of_it).and_then(|()| stream.write_all(end));
            stream
        };
        let mut hogs: Vec<_> = (0..80).map(hog).collect();
        bystander.is_served();
        server.api("POST /api/queues/q/send", r#"{"body":"small"}"#);
        for hog in &hogs {
            let _ = hog.shutdown(std::net::Shutdown::Write);
        }
        let refused = hogs
            .drain(..)
            .map(read_until_closed)
            .filter(|words| words.contains("max_bytes_in_flight"));
        assert!(refused.count() >= 40);
        eventually("the room is back", || server.metric("millpond_bytes_in_flight") == Some(0.0));
    }
    assert!(peak_mib(&server) < before + 100, "from {before} to {} MiB", peak_mib(&server));
}

#[test]
fn replies_that_nobody_reads() {
    let dir = scratch();
    let variables =
        [("MILLPOND_MAX_BYTES_IN_FLIGHT", "24MiB"), ("MILLPOND_SLOW_CLIENT_TIMEOUT", "4s")];
    let (server, mut bystander) = start(&dir, &variables);
    for _ in 0..10 {
        server.cli_with(&["send", "q"], &vec![b'x'; MIB]).ok();
    }
    let status = |mut stream: &TcpStream| {
        let mut line = [0; 12];
        stream.read_exact(&mut line).unwrap();
        String::from_utf8_lossy(&line[9..]).into_owned()
    };
    let readers: Vec<_> =
        (0..24).map(|_| server.begin("GET /api/queues/q/messages", &[], "")).collect();
    assert!(readers.iter().filter(|reader| status(reader) == "429").count() >= 12);
    bystander.is_served();
    eventually("the stalled readers are cut off", || {
        server.metric("millpond_bytes_in_flight") == Some(0.0)
    });
}

#[test]
fn slow_senders() {
    let dir = scratch();
    let (server, mut bystander) = start(&dir, &[("MILLPOND_SLOW_CLIENT_TIMEOUT", "1s")]);
    let silent = server.connect();
    let mut head = server.connect();
    let mut frame = Client::stomp(&server);
    head.write_all(b"POST /api/queues/q/send HTTP/1.1\r\nHost: loc").unwrap();
    let body = server.begin(
        "POST /api/queues/q/send",
        &[JSON, "Content-Length: 100", "Connection: keep-alive"],
        "{",
    );
    frame.write(format!("SEND\ndestination:/queue/q\n\n{}", "x".repeat(20_000)));
    // The 10 MiB sent so far earn this request ten minutes in all, but a pause is still refused.
    let length = format!("Content-Length: {}", 11 * MIB);
    let paused = server.begin("POST /api/queues/q/send", &[JSON, &length], vec![b' '; 10 * MIB]);
    let waiting = server.begin("POST /api/queues/q/receive", &[JSON], r#"{"wait":600}"#);
    let (mut ttmp_client, _) = Client::ttmp(&server);
    ttmp_client.write("SEND /queue/q\n\nstill thinking");

    assert_eq!(read_until_closed(silent), "");
    for words in [head, body, paused].map(read_until_closed) {
        assert!(
            words.starts_with("HTTP/1.1 408") && words.contains("slow_client_timeout"),
            "{words}"
        );
    }
    frame.refused("slow_client_timeout");
    bystander.is_served();
    ttmp_client.ok("");
    assert!(Reply::read(waiting).body.contains("still thinking"));
}

#[test]
fn sizes_headers_nesting_and_transactions() {
    let dir = scratch();
    let (server, mut bystander) = start(&dir, &[]);
    let before = peak_mib(&server);
    let send = "POST /api/queues/q/send";
    let refusal = |request, headers: &[&str], body: &str| {
        read_until_closed(server.begin(request, headers, body))
    };
    assert!(refusal(send, &[JSON, "Content-Length: 1342177280"], "").starts_with("HTTP/1.1 413"));
    assert!(
        refusal(send, &[JSON, &format!("Long: {}", "x".repeat(640 << 10))], "")
            .starts_with("HTTP/1.1 431")
    );
    assert!(refusal(send, &["Many: x"; 1000], "").starts_with("HTTP/1.1 431"));
    let deep = format!("{}{}", r#"{"not":"#.repeat(1280), "}".repeat(1280).replacen('}', "{}}", 1));
    for request in ["PUT /api/schemas/deep", "POST /v1/queues"] {
        assert!(refusal(request, &[JSON], &deep).contains("recursion limit"), "{request}");
    }
    let nodes = format!(r#"{{"calendar":{{"x":[{}0]}}}}"#, r#"{"a":0},"#.repeat(MIB / 4));
    assert!(refusal("POST /api/preview-schedule", &[JSON], &nodes).starts_with("HTTP/1.1 413"));
    for (frames, naming) in [
        (
            format!("SEND\ndestination:/queue/q\ncontent-length:{}\n\n", 10 * MIB),
            "max_message_size",
        ),
        (format!("SEND\nlong:{}", "x".repeat(MIB)), "headers are over"),
        (
            (0..640).map(|name| format!("BEGIN\ntransaction:{name}\n\n\0")).collect(),
            "64 transactions",
        ),
    ] {
        let mut client = Client::stomp(&server);
        client.write(frames);
        client.refused(naming);
    }
    bystander.is_served();
    assert!(peak_mib(&server) < before + 50);
}

#[test]
fn running_out_of_file_descriptors() {
    let dir = scratch();
    let mut command = Command::new("sh");
    command.args([
        "-c",
        r#"ulimit -n 128 && exec "$0" serve --http 0 --stomp 0"#,
        env!("CARGO_BIN_EXE_millpond"),
    ]);
    let mut server = Server::spawn(command.current_dir(&dir).stderr(std::process::Stdio::piped()));
    let mut bystander = Bystander::new(&server);
    let (mut producer, _) = Client::ttmp(&server);
    let large = format!("SEND /queue/q\n\n{}", "x".repeat(MIB - 1));
    // Connections alone must leave the journal enough descriptors for its next files.
    let crowd: Vec<_> = (0..1280).map(|_| server.connect()).collect();
    for _ in 0..8 {
        producer.ok(&large);
    }
    drop(crowd);

    let mut answer = |command: String| {
        producer.write(command + "\0");
        producer.next().unwrap().first_line
    };
    let allow = |files| {
        let limit = Rlimit { current: Some(files), maximum: Some(128) };
        prlimit(Some(Pid::from_child(&server.child)), Resource::Nofile, limit).unwrap()
    };
    allow(3);
    let waiting = server.begin("GET /healthz", &[], "");
    assert!(answer("SEND /topic/t\nx".into()).contains("Too many open files"));
    let stored = (0..48).filter(|_| answer(large.clone()) == "OK").count();
    assert!(stored < 48);
    allow(128);
    assert_eq!(Reply::read(waiting).status, 200);
    let topics = (0..128).filter(|number| answer(format!("SEND /topic/t{number}\nx")) == "OK");
    assert_eq!(topics.count(), 32);
    assert_eq!(answer(large), "OK");
    bystander.is_served();
    assert_eq!(server.terminate(), 0);
    assert_eq!(Server::start(&dir).api("GET /api/queues/q", "")["counts"]["ready"], 9 + stored);
}

#[test]
fn http2_is_known_however_its_first_bytes_are_cut() {
    let dir = scratch();
    let server = Server::start(&dir);
    let mut stream = server.connect();
    stream.set_nodelay(true).unwrap();
    for byte in b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" {
        stream.write_all(&[*byte]).unwrap();
        server.api("GET /healthz", "");
    }
    let mut head = [0; 4];
    stream.read_exact(&mut head).unwrap();
    assert_eq!(head[3], 4, "a SETTINGS frame");
}
