//! What calls on a broker take and return, apart from messages and settings.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::check::MAX_BATCH_BYTES;
use crate::fields::with_fields;
use crate::{Error, ErrorCode, Json, Limit, Settings, State};

/// How to receive. By default: one message, without waiting, on its own or its queue's lease.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Receive(ReceiveParts);

/// The fields of a [`Receive`]. Users only get its setters, while millpond's crates read these.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReceiveParts {
    /// The most messages to return.
    pub max: usize,
    /// How long to wait for the first message.
    pub wait: Duration,
    /// Overrides the lease of the messages and of the queue.
    pub lease: Option<Limit<Duration>>,
    /// A name to show on the leased messages.
    pub worker: Option<String>,
    /// The lease to use in place of one that would never lapse. HTTP does not carry this.
    pub lease_if_endless: Option<Duration>,
    /// Whether a queue that does not exist is created. HTTP does not carry this.
    pub creates: bool,
    /// Whether `lease` can be 0. HTTP does not carry this.
    pub allows_zero_lease: bool,
    /// Which messages can be delivered together. HTTP does not carry this.
    pub batching: Batching,
}

/// Which messages one receive can take together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Batching {
    /// A suspect goes alone, so that it cannot use up the attempts of others.
    SuspectsAlone,
    /// Suspects go with other messages. This is for protocols whose workers fail a job by letting its
    /// lease lapse.
    Mixed,
    /// As `Mixed`, and a message with a key brings its *run*: the ready messages that come next in
    /// its key's line. The key then gives no more until the whole run is settled. Only a queue whose
    /// `key_concurrency` is 1, and that has no `key_rate`, gives runs.
    Runs,
}

impl Default for ReceiveParts {
    fn default() -> Self {
        Self {
            max: 1,
            wait: Duration::ZERO,
            lease: None,
            worker: None,
            lease_if_endless: None,
            creates: true,
            allows_zero_lease: false,
            batching: Batching::SuspectsAlone,
        }
    }
}

impl Receive {
    /// Returns a request for one message, without waiting.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns up to this many messages, from 1 to 10,000.
    pub fn max(self, max: usize) -> Self {
        Self(ReceiveParts { max, ..self.0 })
    }

    /// Waits this long for a message, an hour at most, and returns as soon as there is one.
    pub fn wait(self, wait: Duration) -> Self {
        Self(ReceiveParts { wait, ..self.0 })
    }

    /// Overrides the lease of the messages and of the queue.
    pub fn lease(self, lease: impl Into<Limit<Duration>>) -> Self {
        Self(ReceiveParts { lease: Some(lease.into()), ..self.0 })
    }

    /// Names the receiver, for whoever looks at the leased messages.
    pub fn worker(self, worker: impl Into<String>) -> Self {
        Self(ReceiveParts { worker: Some(worker.into()), ..self.0 })
    }
}

#[easy_ext::ext(ReceiveInternals)]
pub impl Receive {
    fn from_parts(parts: ReceiveParts) -> Self {
        Self(parts)
    }

    fn parts(&self) -> &ReceiveParts {
        &self.0
    }

    fn parts_mut(&mut self) -> &mut ReceiveParts {
        &mut self.0
    }

    fn into_parts(self) -> ReceiveParts {
        self.0
    }

    /// Uses `lease` in place of a lease that would never lapse. The server's protocol handlers need
    /// this: if the server dies, the jobs that they hold come back only when their leases lapse.
    fn lease_if_endless(self, lease: Duration) -> Self {
        Self(ReceiveParts { lease_if_endless: Some(lease), ..self.0 })
    }

    /// Sets a lease that can be 0. Such a lease uses up an attempt and lapses at once, so its receipt
    /// counts only with `late`. Users cannot ask for it, since many would take 0 for no limit.
    fn lease_even_zero(self, lease: Duration) -> Self {
        Self(ReceiveParts { allows_zero_lease: true, ..self.lease(lease).0 })
    }

    fn batching(self, batching: Batching) -> Self {
        Self(ReceiveParts { batching, ..self.0 })
    }

    /// Makes the receive get nothing from a queue that does not exist, and not create the queue.
    fn without_creating(self) -> Self {
        Self(ReceiveParts { creates: false, ..self.0 })
    }
}

/// How an attempt failed. By default the message is retried after its backoff, if it has attempts
/// left.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Nack(NackParts);

/// The fields of a [`Nack`]. Users only get its setters, while millpond's crates read these.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NackParts {
    pub delay: Option<Duration>,
    pub error: Option<String>,
    /// True makes the message dead at once. False retries it even past `max_attempts`.
    pub dead: Option<bool>,
    pub is_unanswered: bool,
}

impl Nack {
    /// Returns a nack with no reason given.
    pub fn new() -> Self {
        Self::default()
    }

    /// Records why the attempt failed, as the message's `last_error`. An error of more than 4,096
    /// bytes is shortened, and keeps its start and its end.
    pub fn error(self, error: impl Into<String>) -> Self {
        Self(NackParts { error: Some(crate::cause::shorten(error.into())), ..self.0 })
    }

    /// Retries after this long, in place of the backoff.
    pub fn delay(self, delay: Duration) -> Self {
        Self(NackParts { delay: Some(delay), ..self.0 })
    }

    /// Makes the message dead at once.
    pub fn dead(self) -> Self {
        Self(NackParts { dead: Some(true), ..self.0 })
    }

    /// Retries the message even if it has used its `max_attempts`.
    pub fn retry_past_limit(self) -> Self {
        Self(NackParts { dead: Some(false), ..self.0 })
    }
}

#[easy_ext::ext(NackInternals)]
pub impl Nack {
    fn from_parts(parts: NackParts) -> Self {
        Self(parts)
    }

    fn parts(&self) -> &NackParts {
        &self.0
    }

    fn parts_mut(&mut self) -> &mut NackParts {
        &mut self.0
    }

    fn into_parts(self) -> NackParts {
        self.0
    }

    /// Marks the nack as made for a worker that went away without answering, so the attempt counts
    /// as a possible crash, like a lapsed lease. Only millpond's own code uses this.
    fn unanswered(self) -> Self {
        Self(NackParts { is_unanswered: true, ..self.0 })
    }
}

/// Which leases to settle. Arrays, slices and vectors of receipts convert into this.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Claims {
    /// Receipts, each of which works only while its own lease lasts.
    Receipts(Vec<String>),
    /// Message ids. An id settles whichever lease the message has, even another worker's. An ack by
    /// id also finishes a message whose last lease lapsed.
    Ids(Vec<String>),
    /// Receipts that still work after their leases have lapsed, even if that made the message dead.
    /// Such a receipt stops working when another attempt begins, or the message times out, is
    /// canceled or redriven, or has its id reused. Extending is refused while other messages have
    /// taken the message's place under its key or `concurrency`.
    Late(Vec<String>),
}

#[easy_ext::ext(ClaimsInternals)]
pub impl Claims {
    /// Returns the ids or the receipts.
    fn texts(&self) -> &[String] {
        let (Self::Receipts(texts) | Self::Late(texts) | Self::Ids(texts)) = self;
        texts
    }

    /// Returns whether the claims are ids, and the list of ids or receipts.
    fn into_parts(self) -> (bool, Vec<String>) {
        match self {
            Self::Receipts(receipts) | Self::Late(receipts) => (false, receipts),
            Self::Ids(ids) => (true, ids),
        }
    }
}

impl<I: IntoIterator<Item: Into<String>>> From<I> for Claims {
    fn from(receipts: I) -> Self {
        Self::Receipts(receipts.into_iter().map(Into::into).collect())
    }
}

/// What to do with a lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Settlement {
    /// Finishes the job, with its result if it has one.
    Ack(Option<Json>),
    Nack(Nack),
    Release(Duration),
    /// Extends the lease to a new length or its own, and stores the job's progress if there is any.
    Extend(Option<Limit<Duration>>, Option<Json>),
}

impl Settlement {
    /// An ack with no result.
    pub const ACK: Self = Self::Ack(None);

    pub fn is_ack(&self) -> bool {
        matches!(self, Self::Ack(_))
    }

    /// Returns the result or the progress that the settlement stores.
    pub fn json(&self) -> Option<&Json> {
        match self {
            Self::Ack(json) | Self::Extend(_, json) => json.as_ref(),
            _ => None,
        }
    }

    pub fn error(&self) -> Option<&str> {
        if let Self::Nack(nack) = self { nack.parts().error.as_deref() } else { None }
    }
}

/// What became of one receipt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// The lease was valid, and the call took effect.
    Ok,
    /// The lease is over, and nothing changed.
    LeaseLost,
    /// The message is done, canceled or purged, and nothing changed.
    Gone,
    /// An open transaction on PostgreSQL holds the job, and nothing changed, so try again. Only an
    /// exchange answers this, or a request with `skip_locked`. Other calls wait up to five seconds
    /// for the transaction.
    Locked,
    /// An outcome from a later release.
    #[serde(other)]
    Unknown,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["ok", "lease_lost", "gone", "locked", "unknown"][*self as usize])
    }
}

/// Which dead messages to give a fresh start.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Redrive {
    /// The dead messages with these ids.
    Ids(Vec<String>),
    /// The dead messages whose last error contains this text.
    Error(String),
    /// The dead messages whose last error is this text, or has it as its cause. These are the
    /// messages that one [`ErrorCount`] counts.
    ExactError(String),
    /// All the queue's dead messages.
    All,
}

/// Which messages to remove, along with all memory of their ids.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purge {
    /// The messages in this state.
    State(State),
    /// All the queue's messages, in one step.
    All,
}

/// Which messages to list. By default: the first 100, in any state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
#[must_use]
pub struct Filter(FilterParts);

/// The fields of a [`Filter`], which its users can only set.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(default, deny_unknown_fields)]
pub struct FilterParts {
    /// Lists only messages in this state.
    #[serde(deserialize_with = "State::requested")]
    pub state: Option<State>,
    /// Lists only the message with this id, and says what it waits for.
    pub id: Option<String>,
    /// Lists only messages with this key.
    pub key: Option<String>,
    /// Lists only messages whose last error contains this text.
    pub error: Option<String>,
    /// The size of a page, from 1 to 10,000.
    pub limit: usize,
    /// The `next` of the page before.
    pub after: Option<String>,
}

impl Default for FilterParts {
    fn default() -> Self {
        Self { state: None, id: None, key: None, error: None, limit: 100, after: None }
    }
}

impl Filter {
    /// Returns a filter for the first 100 messages, in any state.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lists only messages in this state.
    pub fn state(self, state: State) -> Self {
        Self(FilterParts { state: Some(state), ..self.0 })
    }

    /// Lists only the message with this id.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self(FilterParts { id: Some(id.into()), ..self.0 })
    }

    /// Lists only messages with this key.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self(FilterParts { key: Some(key.into()), ..self.0 })
    }

    /// Lists only messages whose last error contains this text.
    pub fn error(self, text: impl Into<String>) -> Self {
        Self(FilterParts { error: Some(text.into()), ..self.0 })
    }

    /// Sets the size of a page, from 1 to 10,000.
    pub fn limit(self, limit: usize) -> Self {
        Self(FilterParts { limit, ..self.0 })
    }

    /// Continues the listing from a page's [`Page::next`].
    pub fn after(self, next: impl Into<String>) -> Self {
        Self(FilterParts { after: Some(next.into()), ..self.0 })
    }
}

#[easy_ext::ext(FilterInternals)]
pub impl Filter {
    fn from_parts(parts: FilterParts) -> Self {
        Self(parts)
    }

    fn parts(&self) -> &FilterParts {
        &self.0
    }

    fn parts_mut(&mut self) -> &mut FilterParts {
        &mut self.0
    }

    fn into_parts(self) -> FilterParts {
        self.0
    }
}

/// Part of a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page<T> {
    /// This page's items.
    pub items: Vec<T>,
    /// Where the next page starts, if there is one.
    pub next: Option<String>,
}

#[easy_ext::ext(PageInternals)]
pub impl<T> Page<T> {
    fn new(items: Vec<T>, next: Option<String>) -> Self {
        Self { items, next }
    }

    /// Collects the items of all pages. `page` fetches one page, given the `next` of the page
    /// before.
    #[allow(async_fn_in_trait, reason = "callers know the type, and so see that it is `Send`")]
    async fn all<F: Future<Output = crate::Result<Page<T>>>>(
        page: impl Fn(Option<String>) -> F,
    ) -> crate::Result<Vec<T>> {
        let mut all = page(None).await?;
        while all.next.is_some() {
            let more = page(all.next).await?;
            all.items.extend(more.items);
            all.next = more.next;
        }
        Ok(all.items)
    }

    /// Builds a page from up to `limit` items of `all`. It stops early once their total size
    /// reaches the limit on a batch's bytes.
    fn fill(
        mut all: impl Iterator<Item = T>,
        limit: usize,
        size: impl Fn(&T) -> usize,
        name: impl Fn(&T) -> String,
    ) -> Self {
        let mut items = Vec::new();
        let mut taken = 0;
        while items.len() < limit
            && taken < MAX_BATCH_BYTES
            && let Some(item) = all.next()
        {
            taken += size(&item);
            items.push(item);
        }
        Self { next: all.next().and(items.last()).map(name), items }
    }
}

with_fields! {
    QueueFields,
    /// A queue, as it was when it was read.
    #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    #[non_exhaustive]
    pub struct Queue {
        /// The queue's name.
        pub name: String,
        /// How the queue treats its messages.
        #[cfg_attr(feature = "openapi", schema(value_type = crate::SettingsChange))]
        pub settings: Settings,
        /// A paused queue takes sends and settlements, but delivers nothing.
        pub paused: bool,
        /// How many messages the queue has in each state.
        pub counts: Counts,
    }
}

#[easy_ext::ext(QueueInternals)]
pub impl Queue {
    fn not_found(name: &str) -> Error {
        let message = format!("there is no queue {name:?}; a queue is created on first use");
        Error::new(ErrorCode::NotFound, message)
    }

    fn dead_letters_come_back(name: &str) -> Error {
        Error::invalid(format!(
            "the dead letters of queue {name:?} would come back to it; choose another \
             `dead_letter_queue`"
        ))
    }
}

with_fields! {
    CountsFields,
    /// The numbers of a queue's messages, by state.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
    #[non_exhaustive]
    pub struct Counts {
        /// Waiting for a delay, a backoff or a bundle.
        pub scheduled: u64,
        /// Waiting for a receiver, for their key or for a limit.
        pub ready: u64,
        /// With a worker.
        pub leased: u64,
        /// Out of attempts, or expired.
        pub dead: u64,
    }
}

/// How many dead messages share the cause of their last error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct ErrorCount {
    /// The error's text or, if it has several lines, the line that names the cause.
    pub error: String,
    /// The number of messages.
    pub count: u64,
}

#[easy_ext::ext(ErrorCountInternals)]
pub impl ErrorCount {
    fn new(error: String, count: u64) -> Self {
        Self { error, count }
    }
}
