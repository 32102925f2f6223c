//! Converts messages to ChronoQueue's form, and serves the calls that peek at and cancel them.

use std::ops::ControlFlow::{Break, Continue};

use millpond::{Limit, State as Native};
use millpond_core::check::quote;
use millpond_core::operations::{CancelMessages, ShowMessage};

use crate::holder::Holder;
use crate::listing::{self, MOST_BYTES};
use crate::policy::Policy;
use crate::proto::*;
use crate::queues::{QueueConfig, saturated, show_attempts};
use crate::refusal::{Answer, Lookup, Refusal};
use crate::{Service, payload, time};

pub fn state_of(state: Native) -> State {
    match state {
        Native::Scheduled => State::Invisible,
        Native::Leased => State::Running,
        Native::Done => State::Completed,
        Native::Canceled => State::Canceled,
        Native::Dead => State::Errored,
        _ => State::Pending,
    }
}

/// Converts a millpond message to ChronoQueue's form.
pub fn show(message: millpond::Message, queue: &QueueConfig) -> Message {
    let own = payload::read(&message.body, message.content_type.as_deref(), &message.headers);
    let holder = Holder::of(message.worker.as_deref());
    let policy = Policy::of(holder.lease, &own, &queue.metadata, &queue.settings);
    let attempt = attempt_of(&message, holder, policy);
    // For ChronoQueue an attempt is used up only when it fails, so a running or successful one does
    // not count.
    let failed = message
        .attempt
        .saturating_sub(matches!(message.state, Native::Leased | Native::Done).into());
    let left = match message.max_attempts {
        _ if message.state == Native::Dead => 0.into(),
        Limit::Finite(most) => most.saturating_sub(failed).into(),
        Limit::Unlimited => Limit::Unlimited,
    };
    let lease = if attempt.is_some() { policy.base } else { message.lease.finite() };
    let metadata = Metadata {
        state: state_of(message.state).into(),
        attempts_left: show_attempts(left),
        max_attempts: if own.max_attempts == 0 {
            show_attempts(message.max_attempts)
        } else {
            own.max_attempts
        },
        lease_duration: lease.map(time::duration),
        lease_expiry: attempt.as_ref().map_or(0, |attempt| attempt.lease_expiry),
        lease_renewal_count: saturated(message.extensions),
        current_attempt: attempt,
        priority: message.priority.into(),
        priority_level: saturated(message.priority),
        scheduled_time: message.deliver_at.map(time::timestamp).or(own.scheduled_time),
        ..own
    };
    Message { message_id: message.id, metadata: Some(metadata) }
}

/// Describes the message's running attempt, or returns `None` if it is not leased.
fn attempt_of(
    message: &millpond::Message,
    holder: Holder,
    policy: Policy,
) -> Option<AttemptRuntime> {
    let began = message.leased_at?;
    let ends = message.lease_expires_at;
    let granted =
        message.lease.finite().map(|length| (began + length).max(ends.unwrap_or_default()));
    // The last heartbeat's time is not stored, so it is derived. A lease that ends before its
    // granted length is over was cut short by the heartbeat timeout, so the last heartbeat came one
    // timeout before that end.
    let beat = ends
        .filter(|_| ends != granted)
        .zip(policy.heartbeat_timeout)
        .map(|(ends, gap)| began + ends.since(began).saturating_sub(gap));
    let used = granted.zip(policy.base).map(|(granted, base)| granted.since(began + base));
    Some(AttemptRuntime {
        attempt_id: holder.attempt,
        worker_id: holder.worker,
        lease_started_at: Some(time::timestamp(began)),
        lease_expiry: granted.map_or(0, time::millis),
        lease_extension_used: used.map(time::duration),
        lease_renewal_count: saturated(message.extensions),
        last_heartbeat_at: beat.map(time::timestamp),
        heartbeat_expiry: policy.heartbeat_timeout.and(ends).map_or(0, time::millis),
    })
}

/// The messages for one reply, limited in number and in bytes.
pub struct MessageList {
    pub messages: Vec<Message>,
    limit: usize,
    bytes: usize,
}

impl MessageList {
    pub fn up_to(limit: usize) -> Self {
        Self { messages: Vec::new(), limit, bytes: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.messages.len() >= self.limit || self.bytes > MOST_BYTES
    }

    /// Adds a message if there is room for it. The first message is always added.
    pub fn push_if_room(&mut self, message: Message) {
        self.bytes += prost::encoding::message::encoded_len(1, &message);
        if !self.is_full() || self.messages.is_empty() {
            self.messages.push(message);
        }
    }
}

impl Service {
    pub(super) async fn peek_queue_messages(
        &self,
        request: PeekQueueMessagesRequest,
    ) -> Answer<PeekQueueMessagesResponse> {
        let queue = self.queue_config(&request.queue_name).await?;
        let range = request.priority_range.unwrap_or_default();
        let range = range.min..=if range.max == 0 { i64::MAX } else { range.max };
        if range.is_empty() {
            return Err(Refusal::invalid("the `priority_range` has its `min` above its `max`"));
        }
        let limit = listing::limit(request.limit)?;
        let mut listed = MessageList::up_to(limit);
        for state in [Native::Ready, Native::Leased, Native::Scheduled] {
            if listed.is_full() {
                break;
            }
            let visit = |message: millpond::Message| {
                if range.contains(&message.priority.into()) {
                    listed.push_if_room(show(message, &queue));
                }
                if listed.is_full() { Break(()) } else { Continue(()) }
            };
            self.each_message(&queue.name, state, limit, visit).await?;
        }
        Ok(PeekQueueMessagesResponse { messages: listed.messages })
    }

    pub(super) async fn cancel_message(
        &self,
        request: CancelMessageRequest,
    ) -> Answer<CancelMessageResponse> {
        let queue = &request.queue_name;
        let id = &request.message_id;
        if self
            .caller
            .call(CancelMessages::new(queue, vec![id.clone()]))
            .await
            .or_missing("queue", queue)?
            == 0
        {
            if self
                .caller
                .call(ShowMessage::new(queue, id, Default::default()))
                .await
                .or_missing("message", id)?
                .state
                != Native::Canceled
            {
                return Err(Refusal::wrong_state(format!(
                    "cannot cancel message {id:?}: it is COMPLETED"
                )));
            }
        } else if !request.reason().is_empty() {
            tracing::info!(
                "message {id:?} of queue {queue:?} was canceled: {}",
                quote(request.reason())
            );
        }
        Ok(CancelMessageResponse { success: true })
    }
}
