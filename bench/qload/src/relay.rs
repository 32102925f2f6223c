//! A server that does nothing, to show what the load generator itself can reach. It confirms each
//! send at once, hands the body to a consumer, and forgets it. It speaks STOMP and millpond's
//! native API.

use crate::proto::{http, stomp::Frame};
use crate::{Result, sys};
use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Duration;

type Bodies = VecDeque<Vec<u8>>;

struct Client {
    socket: TcpStream,
    input: Vec<u8>,
    out: Vec<u8>,
    is_http: bool,
    /// How many more bodies the client has asked for.
    credit: usize,
}

pub fn serve(port: u16) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    let mut clients = Vec::<Client>::new();
    let mut bodies = Bodies::new();
    let mut buffer = vec![0; 1 << 18];
    loop {
        let sockets =
            clients.iter().map(|it| sys::PollFd::new(it.socket.as_raw_fd(), !it.out.is_empty()));
        let mut fds: Vec<_> =
            sockets.chain([sys::PollFd::new(listener.as_raw_fd(), false)]).collect();
        sys::poll(&mut fds, Duration::from_secs(60))?;
        let mut readable = fds.iter().map(sys::PollFd::readable);
        clients.retain_mut(|client| {
            readable.next() == Some(false) || client.read(&mut buffer, &mut bodies).is_ok()
        });
        clients.retain_mut(|client| client.write(&mut bodies).is_ok());
        if readable.next() == Some(true) {
            let socket = listener.accept()?.0;
            socket.set_nodelay(true).and(socket.set_nonblocking(true))?;
            clients.push(Client { socket, input: vec![], out: vec![], is_http: false, credit: 0 });
        }
    }
}

impl Client {
    fn read(&mut self, buffer: &mut [u8], bodies: &mut Bodies) -> Result<()> {
        let count = Some(self.socket.read(buffer)?).filter(|count| *count > 0).ok_or("closed")?;
        let mut input = std::mem::take(&mut self.input);
        let mut at = 0;
        input.extend_from_slice(&buffer[..count]);
        self.is_http |= input.starts_with(b"POST ");
        let take = if self.is_http { Self::take_request } else { Self::take_frame };
        while let Some(length) = take(self, &input[at..], bodies)? {
            at += length;
        }
        input.drain(..at);
        self.input = input;
        Ok(())
    }

    fn take_frame(&mut self, input: &[u8], bodies: &mut Bodies) -> Result<Option<usize>> {
        let Some(frame) = Frame::parse(input)? else { return Ok(None) };
        match frame.command {
            "CONNECT" => self.out.extend_from_slice(b"CONNECTED\n\n\0"),
            "SEND" => bodies.push_back(frame.body.into()),
            _ => self.credit += frame.prefetch.map_or(Ok(1), str::parse)?,
        }
        if let Some(receipt) = frame.receipt {
            put!(&mut self.out, "RECEIPT\nreceipt-id:{receipt}\n\n\0");
        }
        Ok(Some(frame.length))
    }

    fn take_request(&mut self, input: &[u8], bodies: &mut Bodies) -> Result<Option<usize>> {
        let Some((request, json, length)) = http::message(input)? else { return Ok(None) };
        if request.contains("/send ") {
            bodies.extend(http::strings_after(json, r#""body":""#).map(Into::into));
            self.respond(b"{}");
        } else if request.contains("/ack ") {
            self.respond(&br#""ok""#.repeat(json.split(',').count()));
        } else {
            self.credit = json.split([':', ',']).nth(1).ok_or(json)?.parse()?;
        }
        Ok(Some(length))
    }

    fn respond(&mut self, json: &[u8]) {
        put!(&mut self.out, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", json.len());
        self.out.extend_from_slice(json);
    }

    fn write(&mut self, bodies: &mut Bodies) -> Result<()> {
        let share = bodies.drain(..self.credit.min(bodies.len()));
        if self.is_http && share.len() > 0 {
            let mut json = Vec::new();
            for body in share {
                for part in [br#"{"receipt":"0","body":""#, &*body, br#""}"#] {
                    json.extend_from_slice(part);
                }
            }
            self.respond(&json);
            self.credit = 0;
        } else {
            self.credit -= share.len();
            for body in share {
                put!(&mut self.out, "MESSAGE\nack:0\ncontent-length:{}\n\n", body.len());
                self.out.extend_from_slice(&body);
                self.out.push(0);
            }
        }
        match (!self.out.is_empty()).then(|| self.socket.write(&self.out)) {
            Some(Ok(count)) => drop(self.out.drain(..count)),
            Some(Err(error)) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
            _ => {}
        }
        Ok(())
    }
}
