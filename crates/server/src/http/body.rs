//! Reads request bodies and wraps response bodies, counting both against `max_bytes_in_flight`.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming, SizeHint};
use millpond::{Error, Result};
use millpond_core::check::too_large;
use tokio::time::{Instant, timeout_at};

use super::connection::ConnectionState;
use crate::limits::{FREE_BYTES, Meter, Reservation, too_slow};
use crate::peers::ServerState;

/// While a connection runs at most this many requests, a body of up to `FREE_BYTES` is not counted.
const FREE_REQUESTS: usize = 16;

/// Reads a request body of at most `most` bytes. Only bytes that have arrived are reserved, so a
/// length that a client merely announces takes no room from others.
pub async fn read(
    mut body: Incoming,
    most: usize,
    state: &ConnectionState,
    reservation: &mut Option<Reservation>,
) -> Result<Bytes> {
    let server = &state.peer.server;
    let most = most.min(server.bytes.most);
    let free = if state.requests_running.load(Relaxed) > FREE_REQUESTS { 0 } else { FREE_BYTES };
    let refusal = || too_large(format!("the request is over {most} bytes; send less at a time"));
    let announced = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
    if announced > most {
        return Err(refusal());
    } else if announced > free && !server.bytes.has_room_for(announced) {
        return Err(server.bytes.refuse());
    }
    let began = Instant::now();
    let mut first = Bytes::new();
    let mut whole = Vec::new();
    let mut heard_at = began;
    while !body.is_end_stream() {
        let so_far = first.len() + whole.len();
        let frame =
            timeout_at(server.limits.deadline_to_send(began, heard_at, so_far), body.frame());
        let Some(frame) = frame.await.map_err(|_| too_slow())? else { break };
        let frame =
            frame.map_err(|error| Error::invalid(format!("cannot read the request: {error}")))?;
        let Ok(piece) = frame.into_data() else { continue };
        let length = so_far + piece.len();
        if length > most {
            return Err(refusal());
        } else if length > free {
            reservation.get_or_insert_with(|| server.bytes.empty_reservation()).try_set(length)?;
        }
        if !body.is_end_stream() {
            heard_at = Instant::now();
        }
        // Most bodies arrive in one piece, which needs no copy.
        if so_far == 0 {
            first = piece;
        } else {
            whole.extend_from_slice(&std::mem::take(&mut first));
            whole.extend_from_slice(&piece);
        }
    }
    Ok(if whole.is_empty() { first } else { whole.into() })
}

/// Enlarges a request's reservation, if it has one, because parsing the request will take `growth`
/// times its size.
pub fn count_as_parsed(
    bytes: usize,
    growth: usize,
    server: &ServerState,
    reservation: &mut Option<Reservation>,
) -> Result<()> {
    if let Some(reservation) = reservation {
        reservation.try_set((bytes * growth).min(server.bytes.most / 2).max(bytes))?;
    }
    Ok(())
}

/// Counts a large response against `max_bytes_in_flight` until it is written. If it does not fit
/// and its request changed nothing, fails instead, since the client can safely ask again.
pub fn count(
    response: Response,
    state: &ConnectionState,
    changed_nothing: bool,
) -> Result<Response> {
    let server = &state.peer.server;
    match response.body().size_hint().exact().map(|length| length as usize) {
        Some(..=FREE_BYTES) => return Ok(response),
        // While nothing else is in flight, a response of any size is let through.
        Some(length)
            if changed_nothing && server.bytes.used() > 0 && !server.bytes.has_room_for(length) =>
        {
            return Err(server.bytes.refuse());
        }
        _ => {}
    }
    Ok(response.map(|body| {
        Body::new(Counted { body, meter: server.bytes.clone(), unwritten: state.unwritten.clone() })
    }))
}

/// A response body whose pieces count against the server's and the connection's meters.
struct Counted {
    body: Body,
    meter: Arc<Meter>,
    unwritten: Arc<Meter>,
}

/// A piece of a response body, with the reservations that are released when it has been written.
struct Piece(Bytes, #[expect(dead_code, reason = "they end with the bytes")] [Reservation; 2]);

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Written by hand, since `map_frame` would lose the body's length.
impl HttpBody for Counted {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(cx).map_ok(|frame| {
            frame.map_data(|bytes| {
                let holds = [&self.meter, &self.unwritten].map(|meter| meter.force(bytes.len()));
                Bytes::from_owner(Piece(bytes, holds))
            })
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
