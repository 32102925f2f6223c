//! STOMP over WebSocket. Incoming messages are joined into one stream of bytes, and each outgoing
//! frame is one message.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::http::header::SEC_WEBSOCKET_PROTOCOL;
use axum::response::Response;
use futures_util::{SinkExt, StreamExt};
use millpond::{Error, Result};
use tokio::time::Instant;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message};

use super::Stomp;
use super::frame::HEAD_BYTES;
use crate::access::{Credentials, Fallback};
use crate::peers::Peer;
use crate::push::{self, Hub, Output, Wire};
use crate::stream::Stream;

pub const PATH: &str = "/ws";
const SUBPROTOCOLS: [&str; 3] = ["v12.stomp", "v11.stomp", "v10.stomp"];
/// The size of the read buffer. It is small because every connection has one, even when idle.
const READ_BUFFER_BYTES: usize = 4 << 10;
/// The size of the WebSocket header of a client's ping or pong, including its mask.
const PING_HEAD_BYTES: usize = 6;

/// What the HTTP upgrade request contributes to the STOMP login.
pub struct Upgrade {
    pub credentials: Option<Credentials>,
    pub fallback: Fallback,
}

/// Returns the response that accepts a WebSocket upgrade, with the best subprotocol on offer.
pub fn accept(request: &Request) -> Result<Response> {
    let mut response = create_response_with_body(request, Body::empty).map_err(|cause| {
        Error::invalid(format!("{PATH} is STOMP over WebSocket; use a client for that ({cause})"))
    })?;
    let lists = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL);
    let offered = || lists.iter().flat_map(|list| list.to_str().unwrap_or_default().split(','));
    let is_offered = |name: &&str| offered().any(|offer| offer.trim() == *name);
    // ActiveMQ's clients offer plain `stomp`.
    if let Some(name) = SUBPROTOCOLS.into_iter().chain(["stomp"]).find(is_offered) {
        response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(name));
    }
    Ok(response)
}

/// Serves STOMP on an upgraded connection. `read` has the bytes that followed the HTTP request.
pub async fn serve(
    hub: Arc<Hub>,
    peer: Arc<Peer>,
    stream: Stream,
    read: Vec<u8>,
    upgrade: Upgrade,
) {
    // A message is read whole, and may hold several frames.
    let most = Some((peer.as_nobody().max_message_size() + HEAD_BYTES).max(16 << 20));
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_message_size(most)
        .max_frame_size(most);
    let socket =
        WebSocketStream::from_partially_read(stream, read, Role::Server, Some(config)).await;
    let wire = Box::new(WebSocket { socket, needs_flush: false });
    let protocol = Stomp::new(upgrade.credentials, upgrade.fallback);
    push::serve(hub, peer, (wire, Vec::new(), Instant::now()), protocol).await;
}

struct WebSocket {
    socket: WebSocketStream<Stream>,
    needs_flush: bool,
}

impl Wire for WebSocket {
    fn poll_read(&mut self, cx: &mut Context, input: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        loop {
            let next = ready!(self.socket.poll_next_unpin(cx));
            let kept = match &next {
                // `kept` is the size of the unfinished message. A ping or a pong can come between
                // its fragments, so subtract only that frame's bytes.
                Some(Ok(ping @ (Message::Ping(_) | Message::Pong(_)))) => {
                    self.kept_bytes().saturating_sub(PING_HEAD_BYTES + ping.len())
                }
                _ => 0,
            };
            self.socket.get_ref().traffic.bytes_read.store(kept, Relaxed);
            let bytes = match next {
                Some(Ok(message @ (Message::Text(_) | Message::Binary(_)))) => message.into_data(),
                Some(Err(
                    fault @ (tungstenite::Error::Capacity(_) | tungstenite::Error::Utf8(_)),
                )) => {
                    let message = format!(
                        "a WebSocket message was refused ({fault}); send less in each, and send \
                         what is not UTF-8 as binary"
                    );
                    return Poll::Ready(Err(io::Error::new(ErrorKind::InvalidData, message)));
                }
                Some(Ok(Message::Close(_)) | Err(_)) | None => return Poll::Ready(Ok(0)),
                // A ping queues a pong. Flush it before reading on, so that pongs cannot pile up.
                Some(Ok(_)) => {
                    ready!(self.socket.poll_flush_unpin(cx)).map_err(io::Error::other)?;
                    continue;
                }
            };
            if !bytes.is_empty() {
                input.extend_from_slice(&bytes);
                return Poll::Ready(Ok(bytes.len()));
            }
        }
    }

    fn poll_write(&mut self, cx: &mut Context, output: &mut Output) -> Poll<io::Result<()>> {
        loop {
            if self.needs_flush {
                ready!(self.socket.poll_flush_unpin(cx)).map_err(io::Error::other)?;
                self.needs_flush = false;
                output.note_flushed();
            }
            if output.is_empty() {
                return Poll::Ready(Ok(()));
            }
            while let Some(frame) = output.first_frame() {
                ready!(self.socket.poll_ready_unpin(cx)).map_err(io::Error::other)?;
                let message = match String::from_utf8(frame.to_vec()) {
                    Ok(text) => Message::text(text),
                    Err(binary) => Message::binary(binary.into_bytes()),
                };
                self.socket.start_send_unpin(message).map_err(io::Error::other)?;
                self.needs_flush = true;
                output.advance(frame.len());
            }
        }
    }

    fn kept_bytes(&self) -> usize {
        self.socket.get_ref().traffic.bytes_read.load(Relaxed)
    }

    fn poll_close(&mut self, cx: &mut Context) -> Poll<()> {
        // Closing fails if the client closed first, so the error is ignored.
        self.socket.poll_close_unpin(cx).map(drop)
    }

    fn stream(&self) -> &Stream {
        self.socket.get_ref()
    }

    fn into_stream(self: Box<Self>) -> Stream {
        self.socket.into_inner()
    }
}
