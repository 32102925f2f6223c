//! Fetches and settles the messages of whatever a client can subscribe to: a queue, a topic, a
//! consumer group or an inbox.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use millpond::internals::*;
use millpond::{
    Broker, Claims, Delivery, ErrorCode, Event, Events, Outcome, Poll, Receive, Result,
    RetentionChange, Seek, Timestamp,
};
use millpond_core::Settlement;
use millpond_core::check::{MAX_WAIT, pairs_bytes};
use millpond_core::operations::StartGroup;
use millpond_core::reply::Reply;

use crate::access::{Caller, Right};

/// Gives a message back with no delay, and without using up an attempt.
pub const RELEASE: Settlement = Settlement::Release(Duration::ZERO);
/// The lease for a group's messages, and for jobs whose lease would never lapse. Since leases are
/// renewed, this is only how long a message stays leased after its server has died.
const OWN_LEASE: Duration = Duration::from_secs(30);

/// What a subscription asks for.
#[derive(Clone)]
pub enum Target {
    Queue(String),
    Topic {
        topic: String,
        from: Start,
    },
    /// A consumer group of a topic. `from` applies only if the group is new.
    Group {
        topic: String,
        group: String,
        from: Start,
    },
    Inbox(Arc<Inbox>),
}

/// Where in a topic a subscription starts.
#[derive(Clone, Copy)]
pub enum Start {
    At(Seek),
    /// The newest message.
    Last,
}

/// A [`Target`] that has been opened: access is checked, and the starting point is fixed.
pub enum Source {
    Queue(String),
    Topic {
        topic: String,
        start: u64,
    },
    /// A consumer group. If it is deleted, the next fetch creates it again at position `restart`.
    Group {
        topic: String,
        group: String,
        restart: Seek,
    },
    Inbox(Arc<Inbox>),
}

/// What a feed, the task that fetches from a source, remembers between fetches.
#[derive(Default)]
pub struct ReadState {
    /// The next offset for a topic's subscriber with no group, once it has moved from its start.
    next: Option<u64>,
    /// How many messages were skipped, as no longer retained, and not yet reported in a delivery.
    skipped: u64,
    /// Whether the topic or group may have been deleted, so that the next fetch has to create it.
    is_gone: bool,
}

/// A message on its way to a subscriber. It is small, since it is moved several times.
pub struct OutgoingMessage {
    pub id: Box<str>,
    pub body: Vec<u8>,
    /// The headers and origin, or `None` if they equal [`PLAIN_JOB`], which saves an allocation.
    details: Option<Box<Details>>,
    pub(super) lease: Option<Lease>,
}

pub struct Details {
    pub content_type: Option<String>,
    pub headers: BTreeMap<String, String>,
    pub origin: Origin,
    /// Set for a suspect: a job whose previous attempt ended with no ack or nack.
    suspicion: Option<Suspicion>,
}

/// What a connection needs to know about a suspect, a job that may have crashed its last worker.
#[derive(Clone, Copy)]
pub struct Suspicion {
    /// How long the job can be held back until its subscriber has no other jobs, if there is a
    /// limit.
    pub longest_wait: Option<Duration>,
    /// Whether another crash would make the job dead.
    pub is_last_attempt: bool,
}

/// The details of the commonest message: a job on its first delivery, with no options or headers.
static PLAIN_JOB: Details = Details {
    content_type: None,
    headers: BTreeMap::new(),
    origin: Origin::Queue {
        priority: 0,
        key: None,
        bundle: None,
        expires_at: None,
        failures: 0,
        was_delivered: false,
    },
    suspicion: None,
};

#[derive(PartialEq)]
pub enum Origin {
    Queue {
        priority: u32,
        key: Option<String>,
        bundle: Option<Box<str>>,
        expires_at: Option<Timestamp>,
        failures: u32,
        was_delivered: bool,
    },
    Topic {
        offset: u64,
        /// How many messages just before this one were skipped, since they were no longer retained.
        skipped: u64,
        /// The attempt's number, from 1 in a group. It is 0 for a subscriber with no group.
        attempt: u32,
    },
    Inbox,
}

pub struct Lease {
    pub receipt: String,
    /// The duration that each renewal asks for.
    pub length: Duration,
    /// How long the lease lasts before any renewal. A job's `timeout` can cut this short.
    pub lasts: Duration,
}

impl Source {
    /// Checks that the caller may read `target`, and creates it if it is missing. The subscriber
    /// misses nothing that is published after this returns.
    pub async fn open(caller: &Caller, target: Target) -> Result<Self> {
        match target {
            Target::Queue(queue) => caller.open_queue(&queue).await.map(|()| Self::Queue(queue)),
            Target::Topic { topic, from } => {
                Ok(Self::Topic { start: locate(caller, &topic, from).await?, topic })
            }
            Target::Group { topic, group, from } => {
                let at = match from {
                    Start::At(place) => place,
                    Start::Last => Seek::Offset(locate(caller, &topic, from).await?),
                };
                caller.call(StartGroup::new(&topic, &group, at)).await?;
                let restart = if at == Seek::Start { at } else { Seek::End };
                Ok(Self::Group { topic, group, restart })
            }
            Target::Inbox(inbox) => Ok(Self::Inbox(inbox)),
        }
    }

    /// Returns the queue, or the topic and group, whose subscribers share one feed and compete for
    /// its messages. Returns `None` if each subscriber needs a feed of its own.
    pub fn shared_name(&self) -> Option<(String, Option<String>)> {
        match self {
            Self::Queue(queue) => Some((queue.clone(), None)),
            Self::Group { topic, group, .. } => Some((topic.clone(), Some(group.clone()))),
            Self::Topic { .. } | Self::Inbox(_) => None,
        }
    }

    /// Waits for messages until `stop` completes, and returns up to `most`. It may return none.
    pub async fn fetch(
        &self,
        broker: &Broker,
        most: usize,
        read_state: &mut ReadState,
        stop: impl Future<Output = ()> + Send,
    ) -> Result<Vec<OutgoingMessage>> {
        let poll = Poll::new().max(most).wait(MAX_WAIT);
        match self {
            Self::Queue(queue) => {
                let request = Receive::new().max(most).wait(MAX_WAIT).lease_if_endless(OWN_LEASE);
                let deliveries = broker.receive_until(queue, request, stop).await?;
                Ok(deliveries.into_iter().map(OutgoingMessage::of_job).collect())
            }
            Self::Group { topic, group, restart } => {
                if read_state.is_gone {
                    broker.call(StartGroup::new(topic, group, *restart)).await?;
                }
                let poll = poll.lease(OWN_LEASE).if_it_exists().skipped_only_with_messages();
                let mut was_stopped = false;
                let stop = stop.map(|()| was_stopped = true);
                let events = broker.poll_until(topic, group, poll, stop).await?;
                read_state.is_gone = events.messages.is_empty() && !was_stopped;
                Ok(OutgoingMessage::of_events(topic, events, &mut read_state.skipped))
            }
            // Reading a topic or an inbox leases nothing, so it can be canceled at any point.
            Self::Topic { topic, start } => tokio::select! {
                biased;
                () = stop => Ok(Vec::new()),
                messages = read_state.read(broker, topic, *start, poll) => messages,
            },
            Self::Inbox(inbox) => tokio::select! {
                biased;
                () = stop => Ok(Vec::new()),
                replies = inbox.take(most) => Ok(replies.into_iter().map(OutgoingMessage::of_reply).collect()),
            },
        }
    }

    /// Takes back the messages of the last fetch that no subscriber took. Returns the leases of those
    /// that have one, which the caller has to release.
    pub fn put_back(
        &self,
        messages: Vec<OutgoingMessage>,
        read_state: &mut ReadState,
    ) -> Vec<Lease> {
        match (self, messages.first().map(|first| &first.details().origin)) {
            (_, None) => {}
            (Self::Topic { .. }, Some(Origin::Topic { offset, skipped, .. })) => {
                read_state.next = Some(*offset);
                read_state.skipped = *skipped;
            }
            (Self::Inbox(inbox), _) => {
                let reply = |OutgoingMessage { body, details, .. }| {
                    details.map(|it| Reply {
                        body,
                        content_type: it.content_type,
                        headers: it.headers,
                    })
                };
                inbox.put_back(messages.into_iter().filter_map(reply));
            }
            (_, Some(origin)) => {
                if let Origin::Topic { skipped, .. } = origin {
                    read_state.skipped += skipped;
                }
                return messages.into_iter().filter_map(|message| message.lease).collect();
            }
        }
        Vec::new()
    }

    /// Settles leases by their receipts, and waits for no locked job. Topics and inboxes have no
    /// leases, so this ignores them.
    pub async fn try_settle(
        &self,
        broker: &Broker,
        claims: &Claims,
        how: Settlement,
    ) -> Result<Unconfirmed<Vec<Outcome>>> {
        match self {
            Self::Queue(queue) => {
                let settled = broker
                    .settle_unconfirmed(queue, Cow::Borrowed(claims), how, IfLocked::Skip)
                    .await?;
                Ok(settled.map(|all| all.into_iter().map(|settled| settled.outcome).collect()))
            }
            Self::Group { topic, group, .. } => {
                let settling = broker.settle_events(topic, group, claims.clone(), how);
                Box::pin(settling).await.map(Unconfirmed::ready)
            }
            Self::Topic { .. } | Self::Inbox(_) => Ok(Unconfirmed::ready(Vec::new())),
        }
    }
}

impl ReadState {
    /// Reads a topic's next messages. If the topic was deleted, this creates it again and starts at
    /// its beginning.
    async fn read(
        &mut self,
        broker: &Broker,
        topic: &str,
        start: u64,
        poll: Poll,
    ) -> Result<Vec<OutgoingMessage>> {
        if self.is_gone {
            match broker.topic(topic).await {
                Ok(again) => *self = Self { next: Some(again.start_offset), ..Self::default() },
                Err(error) if error.code() == ErrorCode::NotFound => {
                    broker.configure_topic(topic, RetentionChange::new()).await?;
                    return Ok(Vec::new());
                }
                Err(error) => return Err(error),
            }
        }
        let from = Seek::Offset(self.next.unwrap_or(start));
        let events = match broker.read(topic, from, poll).await {
            Err(error)
                if matches!(error.code(), ErrorCode::NotFound | ErrorCode::InvalidRequest) =>
            {
                self.is_gone = true;
                return Ok(Vec::new());
            }
            events => events?,
        };
        self.next = events.next;
        Ok(OutgoingMessage::of_events(topic, events, &mut self.skipped))
    }
}

/// Returns the offset that `from` stands for. Creates the topic if it is missing.
async fn locate(caller: &Caller, topic: &str, from: Start) -> Result<u64> {
    let place = match from {
        Start::At(place) => place,
        Start::Last => Seek::End,
    };
    let read = || caller.read(topic, place, Poll::new().max(1));
    let events = match read().await {
        Err(error) if error.code() == ErrorCode::NotFound => {
            caller.require(Right::Receive).map_err(|_| error)?;
            caller.create_topic(topic).await?;
            read().await?
        }
        events => events?,
    };
    let first = events.messages.first().map(|event| event.offset).or(events.next);
    let offset = first.unwrap_or_default().saturating_sub(events.skipped);
    Ok(offset.saturating_sub(matches!(from, Start::Last).into()))
}

impl OutgoingMessage {
    pub(super) fn details(&self) -> &Details {
        self.details.as_deref().unwrap_or(&PLAIN_JOB)
    }

    pub(super) fn suspicion(&self) -> Option<Suspicion> {
        self.details.as_ref()?.suspicion
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.suspicion().is_some()
    }

    pub fn bytes(&self) -> usize {
        self.body.len() + self.details.as_ref().map_or(0, |details| pairs_bytes(&details.headers))
    }

    #[inline]
    fn of_job(delivery: Delivery) -> Self {
        let suspicion = delivery.is_suspect.then(|| Suspicion {
            longest_wait: delivery.longest_wait_to_be_alone(),
            is_last_attempt: delivery.is_last_attempt(),
        });
        let Delivery { mut message, receipt, .. } = delivery;
        let span = message.lease_expires_at.zip(message.leased_at);
        let length = message.lease.finite().unwrap_or(OWN_LEASE);
        let lasts = span.map_or(length, |(end, start)| end.since(start));
        let failures = message.attempt.saturating_sub(1);
        let origin = Origin::Queue {
            priority: message.priority,
            bundle: message.take_bundle().map(Into::into),
            key: message.key,
            expires_at: message.expires_at,
            failures,
            was_delivered: failures > 0 || message.was_released || message.last_error.is_some(),
        };
        let (content_type, headers) = (message.content_type, message.headers);
        let is_plain = (content_type.is_none() && headers.is_empty() && suspicion.is_none())
            && origin == PLAIN_JOB.origin;
        Self {
            id: message.id.into(),
            body: message.body,
            details: (!is_plain)
                .then(|| Box::new(Details { content_type, headers, origin, suspicion })),
            lease: Some(Lease { receipt, length, lasts }),
        }
    }

    fn of_events(topic: &str, events: Events, skipped: &mut u64) -> Vec<Self> {
        *skipped += events.skipped;
        let message = |Event { offset, body, content_type, headers, receipt, attempt, .. }| Self {
            id: format!("{topic}@{offset}").into(),
            body,
            details: Some(Box::new(Details {
                content_type,
                headers,
                origin: Origin::Topic { offset, skipped: std::mem::take(skipped), attempt },
                suspicion: None,
            })),
            lease: (!receipt.is_empty()).then_some(Lease {
                receipt,
                length: OWN_LEASE,
                lasts: OWN_LEASE,
            }),
        };
        events.messages.into_iter().map(message).collect()
    }

    fn of_reply(Reply { body, content_type, headers }: Reply) -> Self {
        let id = format!("{:032x}", super::random()).into();
        let details = Details { content_type, headers, origin: Origin::Inbox, suspicion: None };
        Self { id, body, details: Some(details.into()), lease: None }
    }
}
