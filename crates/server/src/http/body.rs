//! Bodies on their way in and out, which count as bytes in flight.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming, SizeHint};
use millpond::{Error, Result};
use millpond_core::check::too_large;
use tokio::time::{Instant, timeout_at};

use crate::limits::{FREE_BYTES, Hold, Meter, too_slow};
use crate::peers::Gate;

/// How many requests at once on one connection have their first bytes free.
const FREE_REQUESTS: usize = 16;

/// For a request that has this many others running beside it.
pub fn hold_for(gate: &Gate, others: usize) -> Result<Option<Hold>> {
    (others >= FREE_REQUESTS).then(|| gate.bytes.take(FREE_BYTES)).transpose()
}

/// Only what has come is held, so a length that a client merely announces takes nothing from others.
pub async fn read(
    mut body: Incoming,
    most: usize,
    gate: &Gate,
    hold: &mut Option<Hold>,
) -> Result<Bytes> {
    let refusal = || too_large(format!("the request is over {most} bytes; send less at a time"));
    let announced = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
    if announced > most {
        return Err(refusal());
    } else if announced > FREE_BYTES && !gate.bytes.has_room_for(announced) {
        return Err(gate.bytes.refuse());
    }
    let (began, mut first, mut whole) = (Instant::now(), Bytes::new(), Vec::new());
    while !body.is_end_stream() {
        let so_far = first.len() + whole.len();
        let frame = timeout_at(began + gate.limits.time_to_send(so_far), body.frame());
        let Some(frame) = frame.await.map_err(|_| too_slow())? else { break };
        let frame =
            frame.map_err(|error| Error::invalid(format!("cannot read the request: {error}")))?;
        let Ok(piece) = frame.into_data() else { continue };
        let length = so_far + piece.len();
        if length > most {
            return Err(refusal());
        } else if length > FREE_BYTES {
            hold.get_or_insert_with(|| gate.bytes.hold()).try_set(length)?;
        }
        // Most come in one piece, which needs no copy.
        if so_far == 0 {
            first = piece;
        } else {
            whole.extend_from_slice(&std::mem::take(&mut first));
            whole.extend_from_slice(&piece);
        }
    }
    Ok(if whole.is_empty() { first } else { whole.into() })
}

/// Counts a response until it is written. If there is no room for it, one that changed nothing is dropped.
pub fn count(response: Response, gate: &Gate, changed_nothing: bool) -> Result<Response> {
    match response.body().size_hint().exact().map(|length| length as usize) {
        Some(..=FREE_BYTES) => return Ok(response),
        // Alone, one of any size gets out.
        Some(length)
            if changed_nothing && gate.bytes.used() > 0 && !gate.bytes.has_room_for(length) =>
        {
            return Err(gate.bytes.refuse());
        }
        _ => {}
    }
    Ok(response.map(|body| Body::new(Counted { body, meter: gate.bytes.clone() })))
}

struct Counted {
    body: Body,
    meter: Arc<Meter>,
}

struct Piece(Bytes, #[expect(dead_code, reason = "it ends with the bytes")] Hold);

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// `map_frame` would lose the length.
impl HttpBody for Counted {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(cx).map_ok(|frame| {
            frame.map_data(|bytes| {
                let mut hold = self.meter.hold();
                hold.set(bytes.len());
                Bytes::from_owner(Piece(bytes, hold))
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
