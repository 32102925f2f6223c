//! STOMP and TTMP, byte by byte. Real client libraries are in `tests/clients`.

mod grammar;
mod leases;
mod load;
mod replies;
mod stomp;
mod topics;
mod ttmp;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use millpond_testing::Database;
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Server, scratch};

const PATIENCE: Duration = Duration::from_secs(30);
const UPGRADE: [&str; 4] = [
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==",
];

/// Defines each test once on a directory and once on PostgreSQL.
macro_rules! on_each_engine {
    ($(fn $name:ident($pond:ident) $body:block)*) => {$(
        #[allow(unused_mut, reason = "only tests that restart need it")]
        fn $name(mut $pond: Pond) $body

        mod $name {
            #[test]
            fn embedded() {
                super::$name(super::Pond::new(None))
            }

            #[test]
            fn postgres() {
                super::$name(super::Pond::new(Some(millpond_testing::Database::new())))
            }
        }
    )*};
}
use on_each_engine;

/// A server, to which it dereferences, and its data.
struct Pond {
    server: Server,
    dir: TempDir,
    database: Option<Database>,
}

impl std::ops::Deref for Pond {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl Pond {
    fn new(database: Option<Database>) -> Self {
        let dir = scratch();
        Self { server: Self::start(&dir, &database), dir, database }
    }

    fn start(dir: &TempDir, database: &Option<Database>) -> Server {
        let flags = database.iter().flat_map(|database| ["--postgres", &database.url]);
        Server::start_with(dir, &flags.collect::<Vec<_>>(), &[])
    }

    /// Kills the server, if it still runs, and starts another.
    fn restart(&mut self) {
        self.server.child.kill().unwrap();
        self.server.child.wait().unwrap();
        self.server = Self::start(&self.dir, &self.database);
    }

    fn set(&self, queue: &str, settings: &str) {
        self.api(&format!("PUT /api/queues/{queue}"), settings);
    }

    fn put(&self, queue: &str, bodies: &[&str]) {
        self.post(&format!("queues/{queue}/send"), bodies);
    }

    fn publish(&self, topic: &str, bodies: &[&str]) {
        self.post(&format!("topics/{topic}/publish"), bodies);
    }

    fn post(&self, path: &str, bodies: &[&str]) {
        let messages: Vec<_> =
            bodies.iter().map(|body| serde_json::json!({"body": body})).collect();
        self.api(
            &format!("POST /api/{path}"),
            &serde_json::json!({"messages": messages}).to_string(),
        );
    }

    fn messages(&self, queue: &str) -> Vec<Value> {
        let listed = self.api(&format!("GET /api/queues/{queue}/messages?limit=10000"), "");
        listed["messages"].as_array().unwrap().clone()
    }

    /// Each message as `body:state`.
    fn states(&self, queue: &str) -> Vec<String> {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        self.messages(queue)
            .iter()
            .map(|it| text(&it["body"]) + ":" + &text(&it["state"]))
            .collect()
    }

    fn count(&self, queue: &str, state: &str) -> u64 {
        self.api(&format!("GET /api/queues/{queue}"), "")["counts"][state].as_u64().unwrap()
    }
}

/// For what has no event to wait on.
#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A connection in either protocol.
struct Client(BufReader<TcpStream>);

#[derive(Debug, PartialEq)]
struct Frame {
    first_line: String,
    /// As they were written.
    headers: Vec<String>,
    body: Vec<u8>,
}

impl Client {
    fn open(server: &Server) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", server.stomp_port())).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    fn stomp(server: &Server) -> Self {
        Self::stomp_with(server, "accept-version:1.2")
    }

    fn stomp_with(server: &Server, headers: &str) -> Self {
        let mut client = Self::open(server);
        client.write(format!("CONNECT\n{headers}\n\n\0"));
        client.expect("CONNECTED");
        client
    }

    /// Also returns its `reply-to`.
    fn ttmp(server: &Server) -> (Self, String) {
        let mut client = Self::open(server);
        let reply_to = client.ok("LOGIN /\nlogin: guest\npasscode: guest")["reply-to"].to_owned();
        (client, reply_to)
    }

    fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    fn half_close(&mut self) {
        self.0.get_ref().shutdown(Shutdown::Write).unwrap();
    }

    /// `None` once the server has closed.
    fn next(&mut self) -> Option<Frame> {
        let lines =
            (&mut self.0).split(b'\n').map(|line| String::from_utf8(line.unwrap()).unwrap());
        let mut head = lines.skip_while(String::is_empty).take_while(|line| !line.is_empty());
        let mut frame = Frame { first_line: head.next()?, headers: head.collect(), body: vec![] };
        frame.body.resize(frame.get("content-length").map_or(0, |it| it.parse().unwrap()), 0);
        self.0.read_exact(&mut frame.body).unwrap();
        self.0.read_until(0, &mut frame.body).unwrap();
        assert_eq!(frame.body.pop(), Some(0));
        Some(frame)
    }

    #[track_caller]
    fn expect(&mut self, command: &str) -> Frame {
        let frame = self.next().expect("the server closed the connection");
        assert!(frame.first_line.starts_with(command), "{frame:?} {}", frame.text());
        frame
    }

    #[track_caller]
    fn message(&mut self) -> Frame {
        self.expect("MESSAGE")
    }

    #[track_caller]
    fn bodies(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| self.message().text()).collect()
    }

    /// STOMP: a frame without a body, whose receipt has to be the next frame.
    #[track_caller]
    fn call(&mut self, head: &str) {
        self.write(format!("{head}\nreceipt:r\n\n\0"));
        assert_eq!(&self.expect("RECEIPT")["receipt-id"], "r");
    }

    /// STOMP: likewise, with a body.
    #[track_caller]
    fn send(&mut self, headers: &str, body: &str) {
        self.write(format!("SEND\n{headers}\nreceipt:s\n\n{body}\0"));
        assert_eq!(&self.expect("RECEIPT")["receipt-id"], "s");
    }

    /// STOMP: an ERROR comes next, and then the end.
    #[track_caller]
    fn refused(mut self, naming: &str) -> Frame {
        let error = self.expect("ERROR");
        assert!(error.text().contains(naming), "{}", error.text());
        assert_eq!(self.next(), None);
        error
    }

    /// TTMP.
    #[track_caller]
    fn ok(&mut self, command: &str) -> Frame {
        self.write(format!("{command}\0\n"));
        self.expect("OK")
    }

    /// TTMP.
    #[track_caller]
    fn error(&mut self, command: &str, naming: &str) {
        self.write(format!("{command}\0\n"));
        let error = self.expect("ERROR").first_line;
        assert!(error.contains(naming), "{error}");
    }
}

impl Frame {
    fn get(&self, name: &str) -> Option<&str> {
        let value = self.headers.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.map(str::trim_start)
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }
}

impl std::ops::Index<&str> for Frame {
    type Output = str;

    #[track_caller]
    fn index(&self, name: &str) -> &str {
        self.get(name).unwrap_or_else(|| panic!("no {name} in {self:?}"))
    }
}
