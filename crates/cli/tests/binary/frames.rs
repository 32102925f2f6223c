//! A test client for STOMP and TTMP, which writes exactly the bytes that a test gives it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};

use crate::harness::{Server, TEST_TIMEOUT};

/// The headers that upgrade an HTTP request to a WebSocket.
pub const UPGRADE: [&str; 4] = [
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==",
];

/// A connection in either protocol.
pub struct Client(pub BufReader<TcpStream>);

#[derive(Debug, PartialEq)]
pub struct Frame {
    pub first_line: String,
    /// The header lines, exactly as the server wrote them.
    pub headers: Vec<String>,
    pub body: Vec<u8>,
}

impl Client {
    pub fn open(server: &Server) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", server.stomp_port())).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn stomp(server: &Server) -> Self {
        Self::stomp_with(server, "accept-version:1.2")
    }

    pub fn stomp_with(server: &Server, headers: &str) -> Self {
        let mut client = Self::open(server);
        client.write(format!("CONNECT\n{headers}\n\n\0"));
        client.expect("CONNECTED");
        client
    }

    /// Connects and logs in over TTMP. Also returns the connection's `reply-to` address.
    pub fn ttmp(server: &Server) -> (Self, String) {
        let mut client = Self::open(server);
        let reply_to = client.ok("LOGIN /\nlogin: guest\npasscode: guest")["reply-to"].to_owned();
        (client, reply_to)
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub fn half_close(&mut self) {
        self.0.get_ref().shutdown(Shutdown::Write).unwrap();
    }

    /// Reads the next frame, or returns `None` once the server has closed the connection.
    pub fn next(&mut self) -> Option<Frame> {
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
    pub fn expect(&mut self, command: &str) -> Frame {
        let frame = self.next().expect("the server closed the connection");
        assert!(frame.first_line.starts_with(command), "{frame:?} {}", frame.text());
        frame
    }

    #[track_caller]
    pub fn message(&mut self) -> Frame {
        self.expect("MESSAGE")
    }

    #[track_caller]
    pub fn bodies(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| self.message().text()).collect()
    }

    /// Sends a STOMP frame with no body, and expects its receipt as the next frame.
    #[track_caller]
    pub fn call(&mut self, head: &str) {
        self.write(format!("{head}\nreceipt:r\n\n\0"));
        assert_eq!(&self.expect("RECEIPT")["receipt-id"], "r");
    }

    /// Sends a STOMP SEND frame, and expects its receipt as the next frame.
    #[track_caller]
    pub fn send(&mut self, headers: &str, body: &str) {
        self.write(format!("SEND\n{headers}\nreceipt:s\n\n{body}\0"));
        assert_eq!(&self.expect("RECEIPT")["receipt-id"], "s");
    }

    /// Expects a STOMP ERROR whose body contains `naming`, and then the end of the connection.
    #[track_caller]
    pub fn refused(mut self, naming: &str) -> Frame {
        let error = self.expect("ERROR");
        assert!(error.text().contains(naming), "{}", error.text());
        assert_eq!(self.next(), None);
        error
    }

    /// Sends a TTMP command, and expects OK.
    #[track_caller]
    pub fn ok(&mut self, command: &str) -> Frame {
        self.write(format!("{command}\0\n"));
        self.expect("OK")
    }

    /// Sends a TTMP command, and expects an ERROR whose first line contains `naming`.
    #[track_caller]
    pub fn error(&mut self, command: &str, naming: &str) {
        self.write(format!("{command}\0\n"));
        let error = self.expect("ERROR").first_line;
        assert!(error.contains(naming), "{error}");
    }
}

impl Frame {
    pub fn get(&self, name: &str) -> Option<&str> {
        let value = self.headers.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.map(str::trim_start)
    }

    pub fn text(&self) -> String {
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
