//! ChronoQueue's calls on dead-letter queues (DLQs). In millpond a dead message stays in its own
//! queue, so a DLQ's name is resolved to the queues that it serves.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::ControlFlow::Continue;

use millpond::State::Dead;
use millpond::{NewMessage, Purge, Redrive};
use millpond_core::check;
use millpond_core::moving::Moved;
use millpond_core::operations::{FindLease, PurgeDead, PurgeMessages, RedriveMessages};

use crate::listing::{self, MOST_BYTES, PAGE};
use crate::messages::{MessageList, show, state_of};
use crate::policy::Policy;
use crate::proto::*;
use crate::queues::QueueConfig;
use crate::refusal::{Answer, Lookup, Refusal};
use crate::validation::Checker;
use crate::{Service, payload, posting, time};

/// A queue that a DLQ serves, and the number of its dead messages.
struct Source(QueueConfig, u64);

/// Returns a copy of a dead message to send to another queue. A `max_attempts` that equals the
/// source queue's is left unset, so that the target queue's applies.
fn copy_of(dead: millpond::Message, source: &QueueConfig) -> NewMessage {
    let own = payload::own_fields(&dead.headers).unwrap_or_default();
    let lease = Policy::read(own.lease_policy, own.lease_duration).unwrap_or_default().base;
    let attempts = Some(dead.max_attempts).filter(|most| *most != source.settings.max_attempts);
    let mut copy = NewMessage::new(dead.body).id(dead.id).priority(dead.priority);
    if let Some(attempts) = attempts {
        copy = copy.max_attempts(attempts);
    }
    if let Some(content_type) = dead.content_type {
        copy = copy.content_type(content_type);
    }
    if let Some(key) = dead.key {
        copy = copy.key(key);
    }
    if let Some(lease) = lease {
        copy = copy.lease(lease);
    }
    for (name, value) in dead.headers {
        copy = copy.header(name, value);
    }
    copy
}

fn no_longer_dead(id: &str) -> Refusal {
    Refusal::wrong_state(format!("message {id:?} is no longer ERRORED"))
}

impl Service {
    /// Returns the queues that a DLQ serves: the queue named `dlq`, the queue with that name less
    /// its `-dlq` or `_dlq`, and every queue whose `dead_letter_queue_name` is `dlq`.
    async fn sources(&self, dlq: &str) -> Answer<Vec<Source>> {
        check::queue(dlq)?;
        let without_suffix = dlq.strip_suffix("-dlq").or(dlq.strip_suffix("_dlq"));
        let all = self.all_queues("").await?.into_iter();
        let all = all
            .map(|queue| Source(QueueConfig::new(queue.name, queue.settings), queue.counts.dead));
        let is_source = |Source(queue, _): &Source| {
            queue.name == dlq
                || without_suffix == Some(&queue.name)
                || queue.metadata.dead_letter_queue_name == dlq
        };
        let sources: Vec<_> = all.filter(is_source).collect();
        if sources.is_empty() { Err(Refusal::not_found("queue", dlq)) } else { Ok(sources) }
    }

    /// Finds a dead message by id among the queues that a DLQ serves, and returns its queue and it.
    async fn dead_letter(&self, dlq: &str, id: &str) -> Answer<(QueueConfig, millpond::Message)> {
        let mut refusal = Refusal::not_found("message", id);
        for Source(queue, _) in self.sources(dlq).await? {
            let Some((message, _)) =
                self.caller.call(FindLease::new(&queue.name, id)).await.if_any()?
            else {
                continue;
            };
            if message.state == Dead {
                return Ok((queue, message));
            }
            let state = state_of(message.state).as_str_name();
            refusal = Refusal::wrong_state(format!("message {id:?} is {state}, not ERRORED"));
        }
        Err(refusal)
    }

    /// Returns up to `limit` of a queue's dead messages, newest first. The broker lists the oldest
    /// first, so this reads the whole list and keeps its end.
    async fn newest_dead(&self, queue: &str, limit: usize) -> Answer<VecDeque<millpond::Message>> {
        let size = |message: &millpond::Message| {
            message.body.len() + check::pairs_bytes(&message.headers) + 64
        };
        let mut kept = VecDeque::new();
        let mut bytes = 0;
        let keep = |message| {
            bytes += size(&message);
            kept.push_front(message);
            while kept.len() > limit || (bytes > MOST_BYTES && kept.len() > 1) {
                bytes -= kept.pop_back().as_ref().map_or(0, size);
            }
            Continue(())
        };
        self.each_message(queue, Dead, PAGE, keep).await?;
        Ok(kept)
    }

    pub(super) async fn get_dlq_messages(
        &self,
        request: GetDlqMessagesRequest,
    ) -> Answer<GetDlqMessagesResponse> {
        let limit = listing::limit(request.limit)?;
        let sources = self.sources(&request.dlq_name).await?;
        let mut dead = Vec::new();
        for Source(queue, _) in &sources {
            dead.extend(
                self.newest_dead(&queue.name, limit)
                    .await?
                    .into_iter()
                    .map(|message| (message, queue)),
            );
        }
        dead.sort_by_key(|(message, _)| Reverse(message.finished_at));
        let mut listed = MessageList::up_to(limit);
        for (message, queue) in dead.into_iter().take(limit) {
            listed.push_if_room(show(message, queue));
        }
        Ok(GetDlqMessagesResponse { messages: listed.messages })
    }

    pub(super) async fn requeue_from_dlq(
        &self,
        request: RequeueFromDlqRequest,
    ) -> Answer<RequeueFromDlqResponse> {
        let id = &request.message_id;
        let target = &request.target_queue;
        let (source, dead) = self.dead_letter(&request.dlq_name, id).await?;
        if target.is_empty() || *target == source.name {
            if self
                .caller
                .call(RedriveMessages::new(&source.name, Redrive::Ids(vec![id.clone()])))
                .await?
                == 0
            {
                return Err(no_longer_dead(id));
            }
        } else {
            let shown = payload::read(&dead.body, dead.content_type.as_deref(), &dead.headers);
            let mut payload = shown.payload.unwrap_or_default();
            let rules = self.queue_config(target).await?;
            posting::take_body(&mut payload, &rules, &mut Checker::new(self)).await?;
            match self.caller.move_dead((&source.name, id), target, copy_of(dead, &source)).await? {
                Moved::Done => {}
                Moved::NotDead => return Err(no_longer_dead(id)),
                Moved::IdTaken => {
                    return Err(Refusal::exists(&format!("in queue {target:?}, message"), id));
                }
            }
        }
        Ok(RequeueFromDlqResponse { success: true })
    }

    pub(super) async fn delete_from_dlq(
        &self,
        request: DeleteFromDlqRequest,
    ) -> Answer<DeleteFromDlqResponse> {
        let (source, dead) = self.dead_letter(&request.dlq_name, &request.message_id).await?;
        if !self.caller.call(PurgeDead::new(&source.name, &dead.id)).await? {
            return Err(no_longer_dead(&dead.id));
        }
        Ok(DeleteFromDlqResponse { success: true })
    }

    pub(super) async fn purge_dlq(&self, request: PurgeDlqRequest) -> Answer<PurgeDlqResponse> {
        for Source(queue, _) in self.sources(&request.dlq_name).await? {
            self.caller.call(PurgeMessages::new(&queue.name, Purge::State(Dead))).await?;
        }
        Ok(PurgeDlqResponse { success: true })
    }

    pub(super) async fn get_dlq_stats(
        &self,
        request: GetDlqStatsRequest,
    ) -> Answer<GetDlqStatsResponse> {
        let sources = self.sources(&request.dlq_name).await?;
        let created =
            || sources.iter().filter_map(|source| source.0.created_at()).map(time::millis);
        Ok(GetDlqStatsResponse {
            message_count: sources.iter().map(|source| source.1 as i64).sum(),
            created_at: created().min().unwrap_or(0),
            updated_at: created().max().unwrap_or(0),
            name: request.dlq_name,
        })
    }
}
