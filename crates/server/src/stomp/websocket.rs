//! STOMP over WebSocket. What comes in is one stream of bytes; each frame goes out as one message.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::http::header::SEC_WEBSOCKET_PROTOCOL;
use axum::response::Response;
use futures_util::{SinkExt, StreamExt};
use millpond::{Error, Result};
use tokio::net::TcpStream;
use tokio::time::Instant;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_util::sync::CancellationToken;

use super::Stomp;
use super::frame::HEAD_BYTES;
use crate::push::{self, Hub, Output, Wire};

pub const PATH: &str = "/ws";
const SUBPROTOCOLS: [&str; 3] = ["v12.stomp", "v11.stomp", "v10.stomp"];
/// Each connection has one, idle or not.
const READ_BUFFER_BYTES: usize = 4 << 10;

/// The answer to a request to upgrade.
pub fn accept(request: &Request) -> Result<Response> {
    let mut response = create_response_with_body(request, Body::empty).map_err(|cause| {
        Error::invalid(format!("{PATH} is STOMP over WebSocket; use a client for that ({cause})"))
    })?;
    let lists = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL);
    let offered = || lists.iter().flat_map(|list| list.to_str().unwrap_or_default().split(','));
    let is_offered = |name: &&str| offered().any(|offer| offer.trim() == *name);
    // ActiveMQ's clients offer the last.
    if let Some(name) = SUBPROTOCOLS.into_iter().chain(["stomp"]).find(is_offered) {
        response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(name));
    }
    Ok(response)
}

/// `read` is what came after the request.
pub async fn serve(hub: Arc<Hub>, stream: TcpStream, read: Vec<u8>, stopping: CancellationToken) {
    crate::port::keep_alive(&stream);
    // A message is read whole, and may hold several frames.
    let most = Some((hub.broker.max_message_size() + HEAD_BYTES).max(16 << 20));
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_message_size(most)
        .max_frame_size(most);
    let socket =
        WebSocketStream::from_partially_read(stream, read, Role::Server, Some(config)).await;
    let wire = Box::new(WebSocket { socket, needs_flush: false, is_shut: false });
    push::serve(hub, (wire, Vec::new(), Instant::now()), Stomp::new(), stopping).await;
}

struct WebSocket {
    socket: WebSocketStream<TcpStream>,
    needs_flush: bool,
    is_shut: bool,
}

impl Wire for WebSocket {
    fn poll_read(&mut self, cx: &mut Context, input: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        if self.is_shut {
            // This is only to drain it, and it may be in the middle of a message that was refused.
            return self.socket.get_mut().poll_read(cx, input);
        }
        loop {
            let bytes = match ready!(self.socket.poll_next_unpin(cx)) {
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
                // A ping has left a pong to write, and those must not pile up.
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
        if self.needs_flush {
            ready!(self.socket.poll_flush_unpin(cx)).map_err(io::Error::other)?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        // It fails if the client was first to close.
        let _ = ready!(self.socket.poll_close_unpin(cx));
        self.is_shut = true;
        self.socket.get_mut().poll_shutdown(cx)
    }
}
