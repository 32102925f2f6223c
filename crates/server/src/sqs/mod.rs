//! Amazon SQS's API, over its JSON and its Query protocol.
//!
//! What millpond has no field for is stored with the thing that it describes:
//!
//! | what | where |
//! |---|---|
//! | a queue's attributes | its settings and its labels (`queue_attributes`) |
//! | a message's attributes | its headers (`message_attributes`) |
//! | a message's group | its key |
//! | a receipt handle | nowhere: it contains the receipt (`handle`) |
//!
//! Only move tasks, the ids of receive attempts and a cache of settings are in this server's memory.

mod address;
mod attempts;
mod batch;
mod handle;
mod message_attributes;
mod moves;
mod output;
mod parameters;
mod permissions;
mod profiles;
mod query;
mod queue_attributes;
mod queues;
mod receiving;
mod refusal;
mod reply;
mod sending;
mod signature;
mod visibility;

use axum::body::Bytes;
use axum::http::request::Parts;
use axum::http::{HeaderName, Method, Request};
use axum::response::Response;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use millpond_core::check::quote;
use serde::Deserialize;
use tokio_util::task::TaskTracker;

use crate::access::Caller;
pub use address::PublicUrl;
use address::{Addresses, queue_in};
use output::Output;
pub(crate) use output::Protocol;
use parameters::{Parameters, required};
use refusal::Answer;
pub(crate) use refusal::Kind;
use reply::Reply;
pub(crate) use signature::Signature;

/// The most bytes of a message, or of the messages of a batch.
const MOST_BYTES: usize = 1 << 20;
/// The size limit of a request. A JSON escape can take six bytes for one byte of a message.
pub(crate) const MOST_REQUEST_BYTES: usize = 6 * MOST_BYTES + (64 << 10);
/// The header that names the action in the JSON protocol.
const TARGET: HeaderName = HeaderName::from_static("x-amz-target");

type Handler = for<'a> fn(&'a Call<'a>) -> BoxFuture<'a, Answer<Reply>>;

const ACTIONS: [(&str, Handler); 23] = [
    ("SendMessageBatch", |call| call.send_batch().boxed()),
    ("ReceiveMessage", |call| call.receive().boxed()),
    ("DeleteMessageBatch", |call| call.delete_batch().boxed()),
    ("SendMessage", |call| call.send().boxed()),
    ("DeleteMessage", |call| call.delete().boxed()),
    ("ChangeMessageVisibility", |call| call.change_visibility().boxed()),
    ("ChangeMessageVisibilityBatch", |call| call.change_visibility_batch().boxed()),
    ("CreateQueue", |call| call.create_queue().boxed()),
    ("GetQueueUrl", |call| call.get_url().boxed()),
    ("ListQueues", |call| call.list_queues().boxed()),
    ("DeleteQueue", |call| call.delete_queue().boxed()),
    ("PurgeQueue", |call| call.purge().boxed()),
    ("GetQueueAttributes", |call| call.get_attributes().boxed()),
    ("SetQueueAttributes", |call| call.set_attributes().boxed()),
    ("TagQueue", |call| call.tag().boxed()),
    ("UntagQueue", |call| call.untag().boxed()),
    ("ListQueueTags", |call| call.list_tags().boxed()),
    ("AddPermission", |call| call.add_permission().boxed()),
    ("RemovePermission", |call| call.remove_permission().boxed()),
    ("ListDeadLetterSourceQueues", |call| call.list_sources().boxed()),
    ("StartMessageMoveTask", |call| call.start_move().boxed()),
    ("CancelMessageMoveTask", |call| call.cancel_move().boxed()),
    ("ListMessageMoveTasks", |call| call.list_moves().boxed()),
];

/// Returns the names of all actions.
pub fn actions() -> impl Iterator<Item = &'static str> {
    ACTIONS.into_iter().map(|(name, _)| name)
}

/// Returns the protocol of a request if it is for SQS: a POST that names its action in a header, or
/// a request to the root or to a queue's URL that can only be one of the Query protocol.
pub(crate) fn protocol_of<B>(request: &Request<B>) -> Option<Protocol> {
    let is_post = request.method() == Method::POST;
    if is_post && request.headers().keys().any(|name| *name == TARGET) {
        return Some(Protocol::Json);
    }
    let first = request.uri().path().split('/').nth(1)?;
    let names_action = || {
        let mut pairs = request.uri().query().unwrap_or_default().split('&');
        request.method() == Method::GET && pairs.any(|pair| pair.starts_with("Action="))
    };
    (first.bytes().all(|byte| byte.is_ascii_digit()) && (is_post || names_action()))
        .then_some(Protocol::Query)
}

/// The state that all of a server's SQS requests share.
pub(crate) struct App {
    public_url: Option<PublicUrl>,
    profiles: profiles::Profiles,
    attempts: attempts::Attempts,
    moves: moves::Moves,
    tasks: TaskTracker,
}

/// One request. The other files of this folder give it a method for each action.
struct Call<'a> {
    app: &'a App,
    caller: &'a Caller,
    protocol: Protocol,
    action: &'static str,
    parameters: Parameters<'a>,
    addresses: Addresses<'a>,
}

impl App {
    pub fn new(public_url: Option<PublicUrl>, tasks: TaskTracker) -> Self {
        let (profiles, attempts, moves) = Default::default();
        Self { public_url, profiles, attempts, moves, tasks }
    }

    pub async fn answer(
        &self,
        protocol: Protocol,
        caller: &Caller,
        (head, body): (&Parts, &Bytes),
        signature: Option<&Signature<'_>>,
    ) -> Response {
        let answer = async {
            let parameters = match protocol {
                Protocol::Json => Parameters::of_json(body)?,
                Protocol::Query => Parameters::of_query(head, body)?,
            };
            let (action, handler) = find_action(&parameters, head)?;
            let region = signature.and_then(Signature::region);
            let addresses = Addresses {
                public_url: self.public_url.as_ref(),
                head,
                peer: &caller.peer,
                region,
            };
            let call = Call { app: self, caller, protocol, action, parameters, addresses };
            let reply = handler(&call).await?;
            Ok(reply.unwrap_or_else(|| protocol.reply(action, None::<fn(&mut Output)>)))
        };
        answer.await.unwrap_or_else(|refusal| protocol.refuse(refusal))
    }
}

fn find_action(parameters: &Parameters, head: &Parts) -> Answer<(&'static str, Handler)> {
    let name = match parameters {
        Parameters::Query(tree) => tree["Action"].as_str(),
        Parameters::Json(_) => {
            let target = head.headers.get(TARGET).and_then(|target| target.to_str().ok());
            target.map(|target| target.strip_prefix("AmazonSQS.").unwrap_or(target))
        }
    };
    let found = ACTIONS.into_iter().find(|(action, _)| Some(*action) == name);
    found.ok_or_else(|| {
        Kind::InvalidAction.because(match name {
            Some(name) => format!("{} is not an action of SQS; check its spelling", quote(name)),
            None => "the request has no `Action`; millpond's own API is under /api".into(),
        })
    })
}

impl Call<'_> {
    fn read<'a, T: Deserialize<'a>>(&'a self) -> Answer<T> {
        self.parameters.read()
    }

    fn reply(&self, members: impl FnOnce(&mut Output)) -> Answer<Reply> {
        Ok(Some(self.protocol.reply(self.action, Some(members))))
    }

    /// Returns the name of the queue that `QueueUrl` names, or else the request's own path.
    fn queue(&self, url: Option<&str>) -> Answer<String> {
        let path = self.addresses.head.uri.path();
        let is_a_url = matches!(self.parameters, Parameters::Query(_)) && path != "/";
        queue_in(required("QueueUrl", url.or(is_a_url.then_some(path)))?)
    }
}
