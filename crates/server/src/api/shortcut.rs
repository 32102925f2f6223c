//! Takes the three requests that every job needs straight to their handlers, which saves the
//! router's work and its allocations.

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::Method;
use axum::response::{IntoResponse, Response};

use super::extract::{IdempotencyKey, Json, Path};
use super::{Reply, jobs};
use crate::access::Caller;

/// A request that the router would give to the same handler, with the same queue.
pub struct Shortcut {
    queue: String,
    action: Action,
}

enum Action {
    Send,
    Receive,
    Ack,
}

impl Shortcut {
    /// Returns `None` if the request has to go through the router, which also decodes any escapes
    /// in a queue's name.
    pub fn of(request: &Request) -> Option<Self> {
        let (queue, action) = request.uri().path().strip_prefix("/api/queues/")?.split_once('/')?;
        let action = match action {
            "send" => Action::Send,
            "receive" => Action::Receive,
            "ack" => Action::Ack,
            _ => return None,
        };
        let is_plain = !queue.is_empty() && !queue.contains('%');
        (is_plain && request.method() == Method::POST).then(|| Self { queue: queue.into(), action })
    }

    pub async fn answer(self, caller: Caller, request: Request) -> Response {
        self.try_answer(caller, request).await.into_response()
    }

    async fn try_answer(self, caller: Caller, request: Request) -> Reply {
        let queue = Path(self.queue);
        match self.action {
            Action::Send => {
                let (mut head, body) = request.into_parts();
                let key = IdempotencyKey::from_request_parts(&mut head, &()).await?;
                let json = Json::from_request(Request::from_parts(head, body), &()).await?;
                jobs::send(caller, queue, key, json).await
            }
            Action::Receive => {
                jobs::receive(caller, queue, Json::from_request(request, &()).await?).await
            }
            Action::Ack => jobs::ack(caller, queue, Json::from_request(request, &()).await?).await,
        }
    }
}
