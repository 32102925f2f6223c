//! The port that STOMP and TTMP share. The client's first line decides which protocol it gets.

use std::sync::Arc;

use millpond::Error;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use crate::peers::Peer;
use crate::push::{self, Hub, LOGIN_TIMEOUT, Protocol};
use crate::stomp::Stomp;
use crate::stream::Stream;
use crate::ttmp::{self, Ttmp};
use crate::{Port, reply};

/// The protocol that a client's first line belongs to.
enum Detected {
    Stomp,
    Ttmp,
    Http,
}

pub async fn serve(socket: TcpStream, peer: Arc<Peer>, hub: Arc<Hub>, http_port: Option<u16>) {
    let opened_at = Instant::now();
    let mut input = Vec::new();
    let opening = Box::pin(async {
        let mut stream = Stream::open(socket, &peer, Port::Stomp, LOGIN_TIMEOUT).await?;
        Some((timeout_at(opened_at + LOGIN_TIMEOUT, sniff(&mut stream, &mut input)).await, stream))
    });
    let Some(Some((detected, stream))) = peer.stopping.run_until_cancelled(opening).await else {
        return;
    };
    let protocol: Box<dyn Protocol> = match detected {
        Ok(Detected::Stomp) => Stomp::new(None, peer.fallback()),
        // If the first line did not come in time, the connection reports that as a TTMP error.
        Ok(Detected::Ttmp) | Err(_) => Box::<Ttmp>::default(),
        // HTTP is refused, or a web page could send commands as the body of a request.
        Ok(Detected::Http) => return stream.refuse(&http_refusal(http_port), &peer).await,
    };
    push::serve(hub, peer, (Box::new(stream), input, opened_at), protocol).await;
}

/// Reads the client's first line into `input`, and returns which protocol it belongs to.
async fn sniff(stream: &mut Stream, input: &mut Vec<u8>) -> Detected {
    const TAIL_BYTES: usize = "HTTP/1.1".len();
    loop {
        let mut searched = input.len();
        input.reserve(1 << 10);
        if !matches!(stream.read_buf(input).await, Ok(1..)) {
            return Detected::Ttmp;
        } else if searched == 0 {
            input.drain(..input.iter().take_while(|byte| matches!(byte, b'\n' | b'\r')).count());
        }
        if let Some(end) = memchr::memchr2(b'\n', 0, &input[searched..]) {
            let line = &input[..searched + end];
            return match line.strip_suffix(b"\r").unwrap_or(line) {
                b"CONNECT" | b"STOMP" => Detected::Stomp,
                [start @ .., _] if start.ends_with(b"HTTP/1.") => Detected::Http,
                _ => Detected::Ttmp,
            };
        }
        // Drop the middle of a line that TTMP would refuse as too long, to bound memory. Keep its
        // end, since an HTTP request line is recognized by its final `HTTP/1.x`.
        searched = input.len().saturating_sub(TAIL_BYTES + 1);
        input.drain(searched.min(ttmp::HEAD_BYTES + 1)..searched);
    }
}

fn http_refusal(http_port: Option<u16>) -> Vec<u8> {
    let advice = http_port.map_or("start the server with --http for that".into(), |port| {
        format!("use port {port} for that, and for STOMP over WebSocket")
    });
    reply::raw_error(Error::invalid(format!("this port speaks STOMP and TTMP, not HTTP; {advice}")))
}
