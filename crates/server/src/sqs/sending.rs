//! The actions that send messages.

use std::time::Duration;

use millpond::{Commit, NewMessage, Sent};
use millpond_core::internal::*;
use serde::Deserialize;
use uuid::Uuid;

use super::address::is_fifo;
use super::batch::Batch;
use super::message_attributes::{
    self, Attributes, DEDUPLICATION_HEADER, Given, TRACE_HEADER, md5_of,
};
use super::output::Output;
use super::parameters::{Content, Scalar, Text, missing, number, required, token};
use super::profiles::Profile;
use super::queue_attributes::LONGEST_DELAY;
use super::refusal::{Answer, Kind, Refusal, invalid};
use super::reply::Reply;
use super::{Call, MOST_BYTES};
use crate::access::Right;
use crate::access::secrets::{digest_of, hex};

/// The parameters of `SendMessage`, or of one entry of a batch.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Input<'a> {
    queue_url: Option<String>,
    #[serde(borrow)]
    id: Option<Text<'a>>,
    message_body: Option<Content>,
    delay_seconds: Option<Scalar>,
    message_attributes: Option<Given>,
    message_system_attributes: Option<Given>,
    message_group_id: Option<String>,
    message_deduplication_id: Option<String>,
}

/// The checksums of a message's body, of its attributes and of its system attributes.
struct Checksums([Option<[u8; 16]>; 3]);

/// What the reply says of a message that has been stored.
struct Stored {
    id: String,
    checksums: Checksums,
}

impl Stored {
    fn write(&self, out: &mut Output, queue: &str) {
        let names = ["MD5OfMessageBody", "MD5OfMessageAttributes", "MD5OfMessageSystemAttributes"];
        names.into_iter().zip(self.checksums.0).for_each(|(name, md5)| out.md5(name, md5));
        if is_fifo(queue) {
            out.text("SequenceNumber", &sequence_number(&self.id).unwrap_or_default());
        }
        out.text("MessageId", &self.id);
    }
}

impl Input<'_> {
    fn size(&self) -> usize {
        self.message_body.as_ref().map_or(0, |body| body.0.len())
            + self.message_attributes.as_ref().map_or(0, message_attributes::size_of)
    }

    /// Returns the message to send, and the checksums that its reply has.
    fn into_message(self, queue: Profile) -> Answer<(NewMessage, Checksums)> {
        let size = self.size();
        let body = required("MessageBody", self.message_body)?;
        if size > queue.most_bytes {
            return Err(invalid(format!(
                "the message has {size} bytes with its attributes, but the queue's \
                 `MaximumMessageSize` is {}; send less",
                queue.most_bytes
            )));
        }
        body.text("the body")?;
        let attributes = Attributes::checked(self.message_attributes.unwrap_or_default())?;
        let system = Attributes::checked(self.message_system_attributes.unwrap_or_default())?;
        let checksums = Checksums([Some(md5_of(&body.0)), attributes.md5(), system.md5()]);
        let mut headers = attributes.into_headers();
        headers.extend(system.into_trace()?.map(|trace| (TRACE_HEADER.into(), trace)));
        let key = token("MessageGroupId", self.message_group_id)?;
        let message = NewMessage::from_parts(MessageParts {
            body: body.0,
            headers,
            key,
            ..Default::default()
        });
        let deduplication_id = token("MessageDeduplicationId", self.message_deduplication_id)?;
        let message = match number("DelaySeconds", &self.delay_seconds, 0..=LONGEST_DELAY)? {
            Some(1..) if queue.is_fifo => {
                return Err(invalid(
                    "a FIFO queue's messages take no `DelaySeconds`; set the queue's",
                ));
            }
            _ if queue.is_fifo => deduplicated(message, deduplication_id, queue)?,
            _ if deduplication_id.is_some() => {
                return Err(invalid(
                    "only a FIFO queue takes a `MessageDeduplicationId`; leave it out",
                ));
            }
            Some(seconds) => message.delay(Duration::from_secs(seconds)),
            None => message,
        };
        Ok((message, checksums))
    }
}

/// Gives a FIFO queue's message its deduplication key.
fn deduplicated(message: NewMessage, given: Option<String>, queue: Profile) -> Answer<NewMessage> {
    let MessageParts { body, key: group, .. } = message.parts();
    let group = group.as_ref().ok_or_else(|| missing("MessageGroupId"))?;
    let id = given.or_else(|| queue.dedupes_by_content.then(|| hex(&digest_of(body))));
    let id = id.ok_or_else(|| {
        invalid("give a `MessageDeduplicationId`, or set the queue's `ContentBasedDeduplication`")
    })?;
    // A group and an id together can be too long for a key. Neither has a space.
    let key = match queue.dedupes_in_groups {
        true => format!("{} {id}", hex(&digest_of(group.as_bytes()))),
        false => id.clone(),
    };
    Ok(message.dedupe_key(key).header(DEDUPLICATION_HEADER, id))
}

/// Returns the `SequenceNumber` of a message. That is its id as a number, since the ids of messages
/// with deduplication keys rise.
pub fn sequence_number(id: &str) -> Option<String> {
    Uuid::try_parse(id).ok().map(|id| id.as_u128().to_string())
}

impl Call<'_> {
    pub(super) async fn send(&self) -> Answer<Reply> {
        let input: Input = self.read()?;
        let queue = self.queue(input.queue_url.as_deref())?;
        let stored = self.send_all(&queue, vec![input]).await?.remove(0)?;
        self.reply(|out| stored.write(out, &queue))
    }

    pub(super) async fn send_batch(&self) -> Answer<Reply> {
        let batch: Batch<Input> = self.read()?;
        let queue = self.queue(batch.queue_url.as_deref())?;
        let (ids, entries) = batch.split(|entry| entry.id.take())?;
        let size: usize = entries.iter().map(Input::size).sum();
        if size > MOST_BYTES {
            let message =
                format!("the messages have {size} bytes, but a batch takes {MOST_BYTES}; split it");
            return Err(Kind::BatchRequestTooLong.because(message));
        }
        let answers = self.send_all(&queue, entries).await?;
        self.reply_to_batch(&ids, &answers, |out, stored| stored.write(out, &queue))
    }

    /// Sends the entries that are valid, and answers each.
    async fn send_all(&self, queue: &str, entries: Vec<Input<'_>>) -> Answer<Vec<Answer<Stored>>> {
        let profile = self.app.profiles.get(self.caller, Right::Send, queue).await?;
        let mut messages = Vec::with_capacity(entries.len());
        let checked = entries.into_iter().map(|entry| {
            let (message, checksums) = entry.into_message(profile)?;
            messages.push(message);
            Ok(checksums)
        });
        let checked: Vec<Answer<_>> = checked.collect();
        let mut stored = self.store(queue, messages).await?.into_iter();
        let answers = checked.into_iter().map(|checksums| {
            let checksums = checksums?;
            let Sent { id, .. } = stored.next().expect("each message is answered")?;
            Ok(Stored { id, checksums })
        });
        Ok(answers.collect())
    }

    /// Stores messages in one commit. If the broker finds fault with one of them, as a schema can, they
    /// are sent one by one, so that it fails alone.
    async fn store(&self, queue: &str, messages: Vec<NewMessage>) -> Answer<Vec<Answer<Sent>>> {
        let commit_of =
            |messages: Vec<NewMessage>| Commit::new().send_batch(queue, messages).needing_queues();
        let all = commit_of(messages);
        match self.caller.commit_unconfirmed(&all).await.map_err(Refusal::from) {
            Err(fault) if fault.kind == Kind::InvalidParameterValue => {}
            sent => {
                // The messages are freed before the wait for the disk, so that the next request can use
                // their memory while it is still in the cache.
                drop(all);
                return Ok(sent?.confirmed().await?.into_iter().map(Ok).collect());
            }
        }
        let store = async |commit| self.caller.commit_unconfirmed(&commit).await?.confirmed().await;
        let mut answers = Vec::new();
        for (_, message) in all.into_sends() {
            let sent = store(commit_of(vec![message])).await;
            answers.push(sent.map(|mut sent| sent.remove(0)).map_err(Refusal::from));
        }
        Ok(answers)
    }
}
