//! The port that STOMP and TTMP share. The client's first line says which it speaks.

use std::sync::Arc;
use std::time::Duration;

use millpond::Error;
use rustix::net::sockopt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::connection::linger;
use crate::push::{self, Hub, LOGIN_PATIENCE, Protocol};
use crate::stomp::Stomp;
use crate::ttmp::{self, Ttmp};

/// The first byte of a TLS handshake, and the alert that turns it down.
const TLS_HANDSHAKE: u8 = 0x16;
const TLS_REFUSAL: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 40];

enum Speaks {
    Stomp,
    Ttmp,
    Http,
    Tls,
}

pub async fn serve(
    mut stream: TcpStream,
    hub: Arc<Hub>,
    http_port: Option<u16>,
    stopping: CancellationToken,
) {
    keep_alive(&stream);
    let (opened_at, mut input) = (Instant::now(), Vec::new());
    let first_line = timeout_at(opened_at + LOGIN_PATIENCE, sniff(&mut stream, &mut input));
    let Some(speaks) = stopping.run_until_cancelled(first_line).await else { return };
    let protocol: Box<dyn Protocol> = match speaks {
        Ok(Speaks::Stomp) => Stomp::new(),
        // If the time is over, TTMP says so.
        Ok(Speaks::Ttmp) | Err(_) => Box::<Ttmp>::default(),
        // A web page must not get commands in, as the body of a request.
        Ok(Speaks::Http) => {
            return refuse(stream, http_refusal(http_port).as_bytes(), &stopping).await;
        }
        Ok(Speaks::Tls) => return refuse(stream, &TLS_REFUSAL, &stopping).await,
    };
    push::serve(hub, (Box::new(stream), input, opened_at), protocol, stopping).await;
}

/// Finds within two minutes that a client without heart-beats has vanished.
pub fn keep_alive(stream: &TcpStream) {
    // Without these it only takes longer.
    let _ = sockopt::set_socket_keepalive(stream, true)
        .and(sockopt::set_tcp_keepidle(stream, Duration::from_mins(1)))
        .and(sockopt::set_tcp_keepintvl(stream, Duration::from_secs(10)))
        .and(sockopt::set_tcp_keepcnt(stream, 6));
}

async fn sniff(stream: &mut TcpStream, input: &mut Vec<u8>) -> Speaks {
    const TAIL_BYTES: usize = "HTTP/1.1".len();
    loop {
        let mut searched = input.len();
        input.reserve(1 << 10);
        if !matches!(stream.read_buf(input).await, Ok(1..)) {
            return Speaks::Ttmp;
        } else if searched == 0 {
            input.drain(..input.iter().take_while(|byte| matches!(byte, b'\n' | b'\r')).count());
        }
        if input.first() == Some(&TLS_HANDSHAKE) {
            return Speaks::Tls;
        }
        if let Some(end) = memchr::memchr2(b'\n', 0, &input[searched..]) {
            let line = &input[..searched + end];
            return match line.strip_suffix(b"\r").unwrap_or(line) {
                b"CONNECT" | b"STOMP" => Speaks::Stomp,
                [start @ .., _] if start.ends_with(b"HTTP/1.") => Speaks::Http,
                _ => Speaks::Ttmp,
            };
        }
        // Of a line that TTMP would refuse as too long, only the end still matters.
        searched = input.len().saturating_sub(TAIL_BYTES + 1);
        input.drain(searched.min(ttmp::HEAD_BYTES + 1)..searched);
    }
}

fn http_refusal(http_port: Option<u16>) -> String {
    let advice = http_port.map_or("start the server with --http for that".into(), |port| {
        format!("use port {port} for that, and for STOMP over WebSocket")
    });
    let error = Error::invalid(format!("this port speaks STOMP and TTMP, not HTTP; {advice}"));
    let body = serde_json::json!({ "error": error }).to_string() + "\n";
    format!(
        "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\
         connection: close\r\n\r\n{body}",
        body.len()
    )
}

async fn refuse(mut stream: TcpStream, refusal: &[u8], stopping: &CancellationToken) {
    if stream.write_all(refusal).await.is_ok() {
        linger(stream, stopping).await;
    }
}
