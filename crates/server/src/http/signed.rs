//! Logs in the sender of an SQS request. A signature covers the body, so unlike any other login it can
//! be checked only once the body has been read.

use axum::http::{Method, Request};
use axum::response::Response;
use hyper::body::{Body, Incoming};
use millpond::{ErrorCode, Result};

use super::connection::ConnectionState;
use super::{body, headers, log_in};
use crate::access::Fallback;
use crate::sqs::{self, Kind, Protocol, Signature};

/// How many times its size a request takes while it is parsed and its messages are stored.
const GROWTH: usize = 4;

pub async fn answer(
    sqs: &sqs::App,
    state: &ConnectionState,
    (protocol, fallback): (Protocol, Fallback),
    request: Request<Incoming>,
) -> Result<Response> {
    let (head, incoming) = request.into_parts();
    let peer = &state.peer;
    let refuse = |kind: Kind, message: &str| Ok(protocol.refuse(kind.because(message)));
    let mut reservation = None;
    let announced = incoming.size_hint().upper().map_or(usize::MAX, |bytes| bytes as usize);
    let read = body::read(incoming, sqs::MOST_REQUEST_BYTES, state, &mut reservation);
    let signature = Signature::of(&head);
    let key = signature.as_ref().map(|it| peer.access_key(it.key_id())).transpose()?.flatten();
    let (caller, bytes) = if let Some((signature, key)) = signature.as_ref().zip(key) {
        let _unverified =
            key.count_unverified(announced.min(sqs::MOST_REQUEST_BYTES), &peer.server.bytes)?;
        let bytes = read.await?;
        match peer.log_in_by_key(&key, |secret| signature.verify(secret, &head, &bytes)) {
            Ok(caller) => (caller, bytes),
            Err(refusal) => return Ok(protocol.refuse(refusal)),
        }
    } else if head.method == Method::GET && signature.as_ref().is_none_or(|it| it.is_in_url) {
        // Any web page can cause a GET with any URL, and without an `Origin`.
        let message = "a GET needs a signed Authorization header, or a URL that is signed with a user's access key; or use POST";
        return refuse(Kind::MissingAuthenticationToken, message);
    } else {
        // SDKs sign every request, so a key that nobody has counts as no credentials.
        let caller = match signature {
            Some(_) => peer.clone().log_in(None, fallback).await,
            None => log_in(state, &head.headers, fallback).await,
        };
        match caller {
            Err(error) if error.code() == ErrorCode::Unauthorized => {
                let has_credentials =
                    signature.is_some() || headers::credentials(&head.headers).is_some();
                let kind = if has_credentials {
                    Kind::InvalidClientTokenId
                } else {
                    Kind::MissingAuthenticationToken
                };
                return refuse(
                    kind,
                    "this server needs a user's access key, which `millpond user key` makes",
                );
            }
            caller => (caller?, read.await?),
        }
    };
    body::count_as_parsed(bytes.len(), GROWTH, &peer.server, &mut reservation)?;
    let response = sqs.answer(protocol, &caller, (&head, &bytes), signature.as_ref()).await;
    drop(reservation);
    body::count(response, state, false)
}
