//! ChronoQueue's calls that post messages, singly or in bulk, and the checks that they apply.

use std::time::Duration;

use millpond::internals::*;
use millpond::{Commit, Limit, NewMessage, Sent};
use millpond_core::check::{self, MAX_NAME_BYTES, MAX_PRIORITY, quote};
use prost::Message as _;
use tonic::Code;

use crate::content_types::check_content_type;
use crate::policy::Policy;
use crate::proto::post_messages_bulk_request::TransactionMode;
use crate::proto::post_messages_bulk_response::MessagePostResult;
use crate::proto::post_messages_bulk_response::message_post_result::ErrorCode as ResultCode;
use crate::proto::{
    Message, Metadata, Payload, PostMessageRequest, PostMessageResponse, PostMessagesBulkRequest,
    PostMessagesBulkResponse,
};
use crate::queues::{QueueConfig, attempts, saturated, show_attempts};
use crate::refusal::{Answer, Refusal, required, variant};
use crate::validation::{Checker, MISMATCH};
use crate::{Service, payload, time};

const DEFAULT_DATA_BYTES: usize = 256 << 10;
const MOST_IN_BULK: usize = 1000;
const MOST_BULK_BYTES: usize = 1 << 20;
/// The prefix of the error for an invalid message. A bulk result's error code is chosen by matching
/// this and `MISMATCH` in the error's text.
const INVALID: &str = "validation failed";

fn check_id(id: &str) -> Answer<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-:".contains(&byte);
    if !(1..=MAX_NAME_BYTES).contains(&id.len()) || !id.bytes().all(is_allowed) {
        return Err(Refusal::invalid(format!(
            "`message_id` is {}; use 1 to {MAX_NAME_BYTES} letters, digits, `_`, `-` and `:`",
            quote(id)
        )));
    }
    Ok(())
}

/// Returns the message's own limit on attempts, or `None` to use the queue's. If `attempts_left` is
/// below `max_attempts`, it becomes that limit, and the second value keeps `max_attempts` to show
/// to clients. Otherwise the second value is 0.
fn attempts_of(given: &Metadata, queue: &QueueConfig) -> Answer<(Option<Limit<u32>>, i32)> {
    let own = attempts("max_attempts", given.max_attempts)?;
    let most = own.unwrap_or(queue.settings.max_attempts);
    match attempts("attempts_left", given.attempts_left)? {
        Some(left) if left > most => {
            Err(Refusal::invalid("`attempts_left` is above `max_attempts`"))
        }
        Some(left) if left < most => Ok((Some(left), show_attempts(most))),
        _ => Ok((own, 0)),
    }
}

/// Checks a payload against its queue's rules, and takes its data out as a body.
pub async fn take_body(
    payload: &mut Payload,
    queue: &QueueConfig,
    checker: &mut Checker<'_>,
) -> Answer<Vec<u8>> {
    check_content_type(&payload.content_type, &queue.metadata.allowed_content_types)?;
    let data = payload.data.take().unwrap_or_default();
    let as_protobuf = data.encoded_len();
    let data = payload::to_json(data)?;
    let body = data.to_string().into_bytes();
    let most = usize::try_from(queue.metadata.max_payload_size).ok().filter(|most| *most > 0);
    let most = most.unwrap_or(DEFAULT_DATA_BYTES);
    if body.len() > most {
        return Err(Refusal::invalid(format!(
            "the data is {} bytes, but the limit is {most}; send less, or raise the queue's `max_payload_size`",
            body.len()
        )));
    }
    if payload::is_too_large_as_struct(body.len(), as_protobuf) {
        return Err(Refusal::invalid(format!(
            "the data is {as_protobuf} bytes as protobuf, which gRPC clients do not take; send less, or send it as a string"
        )));
    }
    checker.check(payload, &queue.metadata, data).await?;
    Ok(body)
}

/// Checks a ChronoQueue message against its queue's rules, and converts it to a `NewMessage`.
/// Fields that the server sets, such as the state, are ignored.
pub async fn prepare(
    given: Metadata,
    queue: &QueueConfig,
    checker: &mut Checker<'_>,
) -> Answer<NewMessage> {
    let priority = u32::try_from(given.priority).ok().filter(|priority| *priority <= MAX_PRIORITY);
    let priority = priority.ok_or_else(|| {
        Refusal::invalid(format!("`priority` is {}; use 0 to {MAX_PRIORITY}", given.priority))
    })?;
    if ![0, given.priority].contains(&given.priority_level.into()) {
        return Err(Refusal::invalid("`priority_level` only repeats `priority`; set that"));
    }
    if time::length("lease_duration", given.lease_duration)?
        .is_some_and(|lease| lease < Duration::from_secs(1))
    {
        return Err(Refusal::invalid("`lease_duration` is under a second; give more"));
    }
    let lease = Policy::read(given.lease_policy, given.lease_duration)?.base;
    let due = time::moment("scheduled_time", given.scheduled_time)?;
    let (attempts, max_attempts) = attempts_of(&given, queue)?;

    let mut payload = required("payload", given.payload)?;
    let body = take_body(&mut payload, queue, checker).await?;

    let own = Metadata {
        payload: Some(payload),
        lease_duration: given.lease_duration,
        lease_policy: given.lease_policy,
        scheduled_time: given.scheduled_time,
        max_attempts,
        ..Metadata::default()
    };
    let mut message = payload::write(body, own)?.priority(priority);
    if let Some(lease) = lease {
        message = message.lease(lease);
    }
    if let Some(due) = due {
        message = message.deliver_at(due);
    }
    if let Some(attempts) = attempts {
        message = message.max_attempts(attempts);
    }
    check::message(&message)?;
    Ok(message)
}

async fn prepare_post(
    message: Message,
    queue: &QueueConfig,
    checker: &mut Checker<'_>,
) -> Answer<NewMessage> {
    let prepared = async {
        check_id(&message.message_id)?;
        let metadata = required("metadata", message.metadata)?;
        Ok(prepare(metadata, queue, checker).await?.id(message.message_id))
    };
    prepared.await.map_err(|refusal: Refusal| match refusal.code {
        Code::InvalidArgument => refusal.prefixed(INVALID),
        _ => refusal,
    })
}

fn result(message_id: String, sent: Answer<Sent>) -> MessagePostResult {
    let code = match &sent {
        Ok(sent) if sent.duplicate => ResultCode::DuplicateMessageId,
        Ok(_) => ResultCode::Success,
        Err(refusal) if refusal.message.starts_with(&format!("{INVALID}: {MISMATCH}")) => {
            ResultCode::SchemaMismatch
        }
        Err(refusal) if refusal.code == Code::InvalidArgument => ResultCode::ValidationFailed,
        Err(_) => ResultCode::InternalError,
    };
    let success = sent.is_ok();
    let error = sent.err().map(|refusal| refusal.message);
    MessagePostResult {
        message_id,
        success,
        error: error.unwrap_or_default(),
        error_code: code.into(),
    }
}

impl Service {
    /// Sends one message by ChronoQueue's rule for duplicates: an id stays taken for as long as its
    /// message is kept, in any state.
    async fn post(&self, queue: &str, message: NewMessage) -> Answer<Sent> {
        let commit = Commit::new().send(queue, message).deduping_kept_ids();
        Ok(self.caller.commit(commit).await?.pop().expect("each message is answered"))
    }

    pub(super) async fn post_message(
        &self,
        request: PostMessageRequest,
    ) -> Answer<PostMessageResponse> {
        let queue = self.queue_config(&request.queue_name).await?;
        let message = required("message", request.message)?;
        let message = prepare_post(message, &queue, &mut Checker::new(self)).await?;
        self.post(&queue.name, message).await?;
        Ok(PostMessageResponse { success: true })
    }

    pub(super) async fn post_messages_bulk(
        &self,
        request: PostMessagesBulkRequest,
    ) -> Answer<PostMessagesBulkResponse> {
        let queue = self.queue_config(&request.queue_name).await?;
        let is_atomic = variant::<TransactionMode>("transaction_mode", request.transaction_mode)?
            == TransactionMode::AllOrNothing;
        let count = request.messages.len();
        let bytes = request.messages.iter().map(Message::encoded_len);
        if !(1..=MOST_IN_BULK).contains(&count) || bytes.sum::<usize>() > MOST_BULK_BYTES {
            return Err(Refusal::invalid(format!(
                "a bulk post takes 1 to {MOST_IN_BULK} messages, of {MOST_BULK_BYTES} bytes in all"
            )));
        }
        let ids: Vec<_> =
            request.messages.iter().map(|message| message.message_id.clone()).collect();
        let mut checker = Checker::new(self);
        let mut prepared = Vec::new();
        for (index, message) in request.messages.into_iter().enumerate() {
            match prepare_post(message, &queue, &mut checker).await {
                Err(refusal) if is_atomic => {
                    return Err(refusal.prefixed(&format!("message {} of {count}", index + 1)));
                }
                message => prepared.push(message),
            }
        }
        let sent = self.send_all(&queue.name, prepared, is_atomic).await?;
        let stored = sent.iter().flatten().count();
        Ok(PostMessagesBulkResponse {
            success: stored > 0,
            successful_count: saturated(stored),
            failed_count: saturated(count - stored),
            results: ids.into_iter().zip(sent).map(|(id, sent)| result(id, sent)).collect(),
        })
    }

    /// Sends the valid messages as one batch, and returns a result for every message. If the batch
    /// is refused and need not be atomic, each message is sent again by itself.
    async fn send_all(
        &self,
        queue: &str,
        messages: Vec<Answer<NewMessage>>,
        is_atomic: bool,
    ) -> Answer<Vec<Answer<Sent>>> {
        let batch = Commit::new().send_batch(queue, messages.iter().flatten().cloned());
        let batch = self.caller.commit(batch.deduping_kept_ids()).await;
        let mut batch = match batch.map_err(Refusal::from) {
            Ok(sent) => sent.into_iter(),
            Err(refusal)
                if is_atomic || matches!(refusal.code, Code::Unavailable | Code::Internal) =>
            {
                return Err(refusal);
            }
            Err(_) => Vec::new().into_iter(),
        };
        let mut answers = Vec::new();
        for message in messages {
            answers.push(match message {
                Ok(_) if let Some(sent) = batch.next() => Ok(sent),
                Ok(message) => self.post(queue, message).await,
                Err(refusal) => Err(refusal),
            });
        }
        Ok(answers)
    }
}
