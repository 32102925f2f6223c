//! The actions on received messages: deleting them, and changing how long they stay hidden.

use std::time::{Duration, SystemTime};

use millpond::{Claims, Limit, Nack, Outcome, Timestamp};
use millpond_core::Settlement;
use serde::Deserialize;

use super::Call;
use super::address::is_fifo;
use super::batch::Batch;
use super::handle::Handle;
use super::parameters::{Scalar, Text, missing, number, required};
use super::queue_attributes::LONGEST_VISIBILITY;
use super::refusal::{Answer, invalid};
use super::reply::Reply;
use crate::access::Right;

/// The parameters of an action on one message, or of one entry of a batch.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Input<'a> {
    queue_url: Option<String>,
    #[serde(borrow)]
    id: Option<Text<'a>>,
    #[serde(borrow)]
    receipt_handle: Option<Text<'a>>,
    visibility_timeout: Option<Scalar>,
}

/// Reads from an entry what is to be done with the message of its handle.
type Intent = fn(&Input, &Handle) -> Answer<Settlement>;

fn deletion(_: &Input, _: &Handle) -> Answer<Settlement> {
    Ok(Settlement::ACK)
}

fn change_of_visibility(entry: &Input, handle: &Handle) -> Answer<Settlement> {
    let seconds = number("VisibilityTimeout", &entry.visibility_timeout, 0..=LONGEST_VISIBILITY)?;
    let left = LONGEST_VISIBILITY
        .saturating_sub(Timestamp::from(SystemTime::now()).since(handle.received_at).as_secs());
    match seconds.ok_or_else(|| missing("VisibilityTimeout"))? {
        // A release would give the attempt back, but in SQS each receive counts.
        0 => Ok(Settlement::Nack(
            Nack::new().error("made visible by an SQS client").delay(Duration::ZERO),
        )),
        seconds if seconds > left => Err(invalid(format!(
            "a message can be hidden for 12 hours from its receive, so `VisibilityTimeout` can be {left} at most"
        ))),
        seconds => Ok(Settlement::Extend(Some(Duration::from_secs(seconds).into()), None)),
    }
}

impl Call<'_> {
    pub(super) async fn delete(&self) -> Answer<Reply> {
        self.settle_one(deletion).await
    }

    pub(super) async fn delete_batch(&self) -> Answer<Reply> {
        self.settle_batch(deletion).await
    }

    pub(super) async fn change_visibility(&self) -> Answer<Reply> {
        self.settle_one(change_of_visibility).await
    }

    pub(super) async fn change_visibility_batch(&self) -> Answer<Reply> {
        self.settle_batch(change_of_visibility).await
    }

    async fn settle_one(&self, intent: Intent) -> Answer<Reply> {
        let input: Input = self.read()?;
        let queue = self.queue(input.queue_url.as_deref())?;
        self.settle_all(&queue, &[input], intent).await?.remove(0).map(|()| None)
    }

    async fn settle_batch(&self, intent: Intent) -> Answer<Reply> {
        let batch: Batch<Input> = self.read()?;
        let queue = self.queue(batch.queue_url.as_deref())?;
        let (ids, entries) = batch.split(|entry| entry.id.take())?;
        self.reply_to_batch(&ids, &self.settle_all(&queue, &entries, intent).await?, |_, ()| {})
    }

    /// Settles the entries that are valid, and answers each.
    async fn settle_all(
        &self,
        queue: &str,
        entries: &[Input<'_>],
        intent: Intent,
    ) -> Answer<Vec<Answer<()>>> {
        self.app.profiles.get(self.caller, Right::Receive, queue).await?;
        let mut valid = Vec::with_capacity(entries.len());
        let checked = entries.iter().enumerate().map(|(at, entry)| {
            let text = entry.receipt_handle.as_ref().map(|text| &*text.0);
            let handle = Handle::parse(queue, required("ReceiptHandle", text)?)?;
            valid.push((at, intent(entry, &handle)?, handle));
            Ok(())
        });
        let mut answers: Vec<_> = checked.collect();
        for alike in valid.chunk_by(|one, next| one.1 == next.1) {
            let how = &alike[0].1;
            let receipts = alike.iter().map(|(.., handle)| handle.receipt.into()).collect();
            // A handle counts until the next receive, except that a FIFO queue deletes only in time.
            let must_be_in_time = how.is_ack() && is_fifo(queue);
            let claims =
                if must_be_in_time { Claims::Receipts(receipts) } else { Claims::Late(receipts) };
            let settled = self.caller.settle_fully(queue, claims, how.clone()).await?;
            for ((at, _, handle), settled) in alike.iter().zip(settled) {
                let has_expired = match settled.outcome {
                    Outcome::Ok => false,
                    Outcome::LeaseLost if must_be_in_time => handle
                        .job(self.caller, queue)
                        .await?
                        .is_some_and(|job| job.attempt == handle.attempt),
                    // Deleting a message that is gone, or that another receive has, succeeds and does nothing.
                    _ => !how.is_ack(),
                };
                answers[*at] = match has_expired {
                    true => Err(invalid(
                        "the receipt handle has expired: its message is gone, is visible or has been received again",
                    )),
                    false => check_granted(how, settled.remaining),
                };
            }
        }
        Ok(answers)
    }
}

/// Fails if an extension has been cut short, which the `timeout` of a queue or of a job can do.
fn check_granted(how: &Settlement, granted: Option<Limit<Duration>>) -> Answer<()> {
    // The 12 hours are counted in whole seconds, and by the server's clock.
    const SLACK: Duration = Duration::from_secs(2);
    match (how, granted) {
        (Settlement::Extend(Some(Limit::Finite(asked)), _), Some(Limit::Finite(granted)))
            if granted + SLACK < *asked =>
        {
            Err(invalid(format!(
                "the message stays hidden for only {} s more, since its attempt then reaches its `timeout`; \
                 raise that setting",
                granted.as_secs()
            )))
        }
        _ => Ok(()),
    }
}
