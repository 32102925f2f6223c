//! Starts the `millpond` binary as a server or as a client command, and talks HTTP to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// How long a test waits for something that should happen, before it fails.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);
pub const JSON: &str = "Content-Type: application/json";

/// Returns a command for the binary, with no configuration from the environment and a free STOMP
/// port. The variable `BINARY` can name another build, such as a release's, to see whether a test
/// fails on that.
pub fn millpond(dir: &Path) -> Command {
    let binary = std::env::var_os("BINARY").unwrap_or(env!("CARGO_BIN_EXE_millpond").into());
    let mut command = Command::new(binary);
    command.env_clear().env("MILLPOND_STOMP", "0").current_dir(dir).stdin(Stdio::null());
    command
}

/// A running `millpond serve`, which is killed when this is dropped.
pub struct Server {
    pub child: Child,
    pub port: u16,
    pub banner: String,
    /// The lines of the server's log, if its standard error is piped.
    pub log: Mutex<Receiver<String>>,
}

pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

pub struct Output {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Server {
    pub fn start(dir: impl AsRef<Path>) -> Self {
        Self::start_with(dir, &[], &[])
    }

    pub fn start_with(dir: impl AsRef<Path>, flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let mut command = millpond(dir.as_ref());
        Self::spawn(command.args(["serve", "--http", "0"]).args(flags).envs(variables.to_vec()))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut banner = String::new();
        for line in lines {
            banner += &(line + "\n");
            if banner.contains("/receive") {
                break;
            }
        }
        let address =
            banner.split_once("://").expect("the server did not start").1.split_whitespace().next();
        let port = address.unwrap().rsplit(':').next().unwrap().parse().unwrap();
        let (said, log) = std::sync::mpsc::channel();
        if let Some(errors) = child.stderr.take() {
            std::thread::spawn(move || {
                BufReader::new(errors).lines().try_for_each(|line| said.send(line.unwrap()))
            });
        }
        Self { child, port, banner, log: Mutex::new(log) }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn stomp_port(&self) -> u16 {
        let address = self.banner.split_once("TTMP  127.0.0.1:").unwrap().1;
        address.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn connect(&self) -> TcpStream {
        TcpStream::connect(("127.0.0.1", self.port)).unwrap()
    }

    /// Sends an HTTP request, and returns the connection without reading the reply. `request` is a
    /// method and a path. `Host`, `Connection` and `Content-Length` are added unless they are
    /// given.
    pub fn begin(&self, request: &str, headers: &[&str], body: impl AsRef<[u8]>) -> TcpStream {
        let length = format!("Content-Length: {}", body.as_ref().len());
        let mut headers = headers.to_vec();
        for default in ["Host: localhost", "Connection: close", &length] {
            if !headers.iter().any(|header| header.split(':').next() == default.split(':').next()) {
                headers.push(default);
            }
        }
        let mut stream = self.connect();
        let head = format!("{request} HTTP/1.1\r\n{}\r\n\r\n", headers.join("\r\n"));
        stream.write_all(&[head.as_bytes(), body.as_ref()].concat()).unwrap();
        stream
    }

    pub fn http(&self, request: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Reply {
        Reply::read(self.begin(request, headers, body))
    }

    /// Makes a request that has to succeed, and returns the reply's JSON.
    #[track_caller]
    pub fn api(&self, request: &str, body: &str) -> Value {
        let reply = self.http(request, &[JSON], body);
        assert_eq!(reply.status, 200, "{}", reply.body);
        reply.json()
    }

    /// Runs a client command against this server.
    pub fn cli(&self, arguments: &[&str]) -> Output {
        self.cli_with(arguments, b"")
    }

    pub fn cli_with(&self, arguments: &[&str], input: &[u8]) -> Output {
        run(millpond(&std::env::temp_dir()).env("MILLPOND_URL", self.url()).args(arguments), input)
    }

    /// Sends SIGHUP, and returns the line in which the server logs the outcome of the reload.
    pub fn reload(&self) -> String {
        kill_process(Pid::from_child(&self.child), Signal::HUP).unwrap();
        self.log.lock().unwrap().iter().find(|line| line.contains("reload")).unwrap()
    }

    /// Returns the value of one series of `/metrics`, given by its name and labels as they are
    /// printed.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let text = self.http("GET /metrics", &[], "").body;
        text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// Sends SIGTERM, waits for the server to exit, and returns its exit status.
    pub fn terminate(&mut self) -> i32 {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        self.child.wait().unwrap().code().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Reply {
    pub fn read(mut stream: TcpStream) -> Self {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).unwrap();
        let text = String::from_utf8_lossy(&bytes);
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {}", self.body))
    }
}

pub fn run(command: &mut Command, input: &[u8]) -> Output {
    let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        // The write may fail, since the command can exit without reading its input.
        scope.spawn(move || stdin.write_all(input).ok());
        child.wait_with_output().unwrap()
    });
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Output {
        status: output.status.code().unwrap(),
        out: text(output.stdout),
        err: text(output.stderr),
    }
}

impl Output {
    /// Asserts that the command succeeded, and returns its standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{}", self.err);
        self.out
    }

    /// Asserts that the command exited with `status`, and that its standard error contains
    /// `naming`.
    #[track_caller]
    pub fn fails(self, status: i32, naming: &str) {
        assert!(
            self.status == status && self.err.contains(naming),
            "{}: {}",
            self.status,
            self.err
        );
    }
}

pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir().unwrap()
}

/// Polls until `holds` returns true, for conditions that have no event to wait on. It fails after
/// [`TEST_TIMEOUT`].
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TEST_TIMEOUT, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A clock for the binary that a test can set ahead and back again.
pub struct FakeClock(std::path::PathBuf);

impl FakeClock {
    pub fn new(dir: &Path) -> Self {
        let clock = Self(dir.join("clock"));
        clock.set_ahead_by(0);
        clock
    }

    pub fn give_to(&self, command: &mut Command) {
        let find = ["-m", "-f", "+0", "printenv", "LD_PRELOAD"];
        let library = run(Command::new("faketime").args(find), b"").ok();
        command.env("LD_PRELOAD", library.trim()).env("FAKETIME_TIMESTAMP_FILE", &self.0);
        command.envs([("FAKETIME_NO_CACHE", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")]);
    }

    /// Sets the clock ahead of the right time. Its file is replaced atomically, since the binary
    /// may read it at any moment.
    pub fn set_ahead_by(&self, seconds: i64) {
        let draft = self.0.with_extension("new");
        std::fs::write(&draft, format!("{seconds:+}")).unwrap();
        std::fs::rename(draft, &self.0).unwrap();
    }
}
