//! Atomic batches of sends, acks and nacks.

use crate::check::quote;
use crate::fingerprint::fingerprint;
use crate::internal::*;
use crate::{Error, ErrorCode, Json, Nack, NewMessage, Settlement};

/// Sends and settlements, on any queues, that take effect together or not at all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Commit(CommitParts);

/// The fields of a [`Commit`]. Users only get its setters, while millpond's crates read these.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CommitParts {
    /// The messages to send, as runs of consecutive messages with the name of their queue.
    pub sends: Vec<(String, Vec<NewMessage>)>,
    /// The acks and nacks, each with its queue and its receipt.
    pub settlements: Vec<(String, String, Settlement)>,
    /// The idempotency key. A request that repeats it changes nothing, and gets the first answer.
    pub idempotency_key: Option<String>,
    /// A hash of the request, which tells it from another with the same idempotency key.
    pub fingerprint: Option<String>,
    /// Whether the receipts still count after their leases have lapsed.
    pub is_late: bool,
    /// Whether an id is a duplicate for as long as the queue keeps any record of it.
    pub dedupes_kept_ids: bool,
    /// Whether a send to a queue that does not exist is refused, and does not create the queue.
    pub needs_queues: bool,
}

impl Commit {
    /// An empty commit.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a message to send.
    pub fn send(mut self, queue: &str, message: impl Into<NewMessage>) -> Self {
        match self.0.sends.last_mut() {
            Some((last, run)) if last == queue => run.push(message.into()),
            _ => self.0.sends.push((queue.into(), vec![message.into()])),
        }
        self
    }

    /// Adds several messages to send.
    pub fn send_batch(
        mut self,
        queue: &str,
        messages: impl IntoIterator<Item: Into<NewMessage>>,
    ) -> Self {
        self.0.sends.push((queue.into(), messages.into_iter().map(Into::into).collect()));
        self
    }

    /// Adds an ack.
    pub fn ack(mut self, queue: &str, receipt: impl Into<String>) -> Self {
        self.0.settlements.push((queue.into(), receipt.into(), Settlement::ACK));
        self
    }

    /// Adds an ack that stores the job's result.
    pub fn ack_with(mut self, queue: &str, receipt: impl Into<String>, result: Json) -> Self {
        let ack = Settlement::Ack(result.unless_null());
        self.0.settlements.push((queue.into(), receipt.into(), ack));
        self
    }

    /// Adds a nack.
    pub fn nack(mut self, queue: &str, receipt: impl Into<String>, nack: Nack) -> Self {
        self.0.settlements.push((queue.into(), receipt.into(), Settlement::Nack(nack)));
        self
    }

    /// Lets the commit's receipts count after their leases have lapsed, as
    /// [`Claims::Late`](crate::Claims::Late) does.
    pub fn late(self) -> Self {
        Self(CommitParts { is_late: true, ..self.0 })
    }
}

#[easy_ext::ext(CommitInternals)]
pub impl Commit {
    fn from_parts(parts: CommitParts) -> Self {
        Self(parts)
    }

    fn parts(&self) -> &CommitParts {
        &self.0
    }

    fn parts_mut(&mut self) -> &mut CommitParts {
        &mut self.0
    }

    fn into_parts(self) -> CommitParts {
        self.0
    }

    /// Treats an id as a duplicate for as long as the queue keeps any record of it, as ChronoQueue
    /// does.
    fn deduping_kept_ids(self) -> Self {
        Self(CommitParts { dedupes_kept_ids: true, ..self.0 })
    }

    /// Makes a send to a queue that does not exist fail as `NotFound`.
    fn needing_queues(self) -> Self {
        Self(CommitParts { needs_queues: true, ..self.0 })
    }

    /// Sets the idempotency key. The request's hash is taken when it first gets a key, so what a
    /// server adds later, such as tracing headers, does not make a repeat look like another
    /// request.
    fn idempotency_key(mut self, key: Option<String>) -> Self {
        if key.is_some() && self.0.fingerprint.is_none() {
            self.0.fingerprint = Some(fingerprint(&self.0.sends, &self.0.settlements));
        }
        Self(CommitParts { idempotency_key: key, ..self.0 })
    }

    fn fingerprint(&self) -> Option<&str> {
        self.0.fingerprint.as_deref()
    }

    /// Returns the idempotency key, if there is one.
    fn given_idempotency_key(&self) -> Option<&str> {
        self.0.idempotency_key.as_deref()
    }

    /// Returns the error for an idempotency key that was first used with a different request.
    fn key_misused(&self) -> Error {
        let message = "this Idempotency-Key came with another request before, so nothing was \
                       changed; give each request its own";
        Error::new(ErrorCode::IdempotencyMismatch, message)
    }

    /// Returns the total size of the bodies to send.
    fn body_bytes(&self) -> usize {
        self.messages().map(|message| message.parts().body.len()).sum()
    }

    /// Returns the messages to send, in order, each with its queue.
    fn into_sends(self) -> impl Iterator<Item = (String, NewMessage)> {
        let runs = self.0.sends.into_iter();
        runs.flat_map(|(queue, run)| run.into_iter().map(move |message| (queue.clone(), message)))
    }

    /// Returns each run of consecutive messages for one queue, with that queue's name.
    fn runs(&self) -> &[(String, Vec<NewMessage>)] {
        &self.0.sends
    }

    /// Returns the queue of each settlement, and whether the settlement is an ack.
    fn settled_queues(&self) -> impl Iterator<Item = (&str, bool)> {
        self.0.settlements.iter().map(|(queue, _, how)| (&**queue, how.is_ack()))
    }

    /// Returns the settlements in the order in which every engine makes them: by queue, the acks
    /// before the nacks, and otherwise as given. That lets a database ack them all at once.
    fn settlements_in_order(&self) -> Vec<&(String, String, Settlement)> {
        let mut all: Vec<_> = self.0.settlements.iter().collect();
        all.sort_by_key(|(queue, _, how)| (queue, !how.is_ack()));
        all
    }

    fn messages_mut(&mut self) -> impl Iterator<Item = &mut NewMessage> {
        self.0.sends.iter_mut().flat_map(|(_, run)| run)
    }

    /// Returns the queue if the commit is just a plain send to one queue. Such a commit can share a
    /// SQL statement with others.
    fn only_target(&self) -> Option<&str> {
        match (&self.0.sends[..], &self.0.settlements[..]) {
            _ if self.0.idempotency_key.is_some() || self.0.dedupes_kept_ids => None,
            // Whether a follower's bundle exists must not depend on whose send shares its statement.
            ([(queue, run)], []) if run.iter().all(|new| new.options().after.is_empty()) => {
                Some(queue)
            }
            _ => None,
        }
    }

    /// Returns the messages to send, in order, each after its queue.
    fn addressed(&self) -> impl Iterator<Item = (&str, &NewMessage)> {
        self.0
            .sends
            .iter()
            .flat_map(|(queue, run)| run.iter().map(move |message| (&**queue, message)))
    }

    /// Returns the names of the bundles that the commit's messages join or follow. A name can appear
    /// more than once.
    fn bundles(&self) -> impl Iterator<Item = &str> {
        self.messages().flat_map(|message| message.options().bundles())
    }

    fn message_count(&self) -> usize {
        self.messages().count()
    }

    /// Returns the queues that the commit sends to or settles on. A queue can appear more than
    /// once.
    fn queues(&self) -> impl Iterator<Item = &str> {
        let sources = self.0.settlements.iter().map(|(queue, ..)| &**queue);
        self.0.sends.iter().map(|(queue, _)| &**queue).chain(sources)
    }

    fn settled_twice(receipt: &str) -> Error {
        Error::invalid(format!("receipt {} is settled twice; give it once", quote(receipt)))
    }

    fn messages(&self) -> impl Iterator<Item = &NewMessage> {
        self.0.sends.iter().flat_map(|(_, run)| run)
    }
}
