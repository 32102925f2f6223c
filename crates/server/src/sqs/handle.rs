//! Receipt handles. A handle contains all that is needed to act on its message, so any server takes it.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use millpond::{Delivery, ErrorCode, Message, Timestamp};
use millpond_core::check::quote;
use millpond_core::operations::FindLease;

use super::refusal::{Answer, Kind};
use crate::access::Caller;

#[derive(Clone)]
pub struct Handle {
    pub receipt: String,
    pub id: String,
    pub attempt: u32,
    pub received_at: Timestamp,
}

impl Handle {
    pub fn of(job: &Delivery) -> Self {
        let received_at = job.leased_at.unwrap_or_default();
        Self { receipt: job.receipt.clone(), id: job.id.clone(), attempt: job.attempt, received_at }
    }

    /// Reads the handle's job as it is now, unless it is gone.
    pub async fn job(&self, caller: &Caller, queue: &str) -> Answer<Option<Message>> {
        match caller.call(FindLease::new(queue, &self.id)).await {
            Err(gone) if gone.code() == ErrorCode::NotFound => Ok(None),
            found => Ok(Some(found?.0)),
        }
    }

    /// Returns the handle's text. That ends with a checksum which covers the queue's name, since a
    /// delete with a damaged handle, or with another queue's, would otherwise seem to succeed.
    pub fn to_text(&self, queue: &str) -> String {
        let mut text = String::with_capacity(self.receipt.len() + 2 * self.id.len() + 32);
        let mut digits = itoa::Buffer::new();
        text.extend([&*self.receipt, ".", digits.format(self.attempt), "."]);
        text.extend([digits.format(self.received_at.unix_millis()), "."]);
        BASE64_URL_SAFE_NO_PAD.encode_string(&self.id, &mut text);
        let checksum = checksum(queue, &text);
        text.extend([".", digits.format(checksum)]);
        text
    }

    pub fn parse(queue: &str, text: &str) -> Answer<Self> {
        let parse = || {
            let (fields, given) = text.rsplit_once('.')?;
            let mut fields =
                (given.parse() == Ok(checksum(queue, fields))).then(|| fields.split('.'))?;
            Some(Self {
                receipt: fields.next()?.into(),
                attempt: fields.next()?.parse().ok()?,
                received_at: Timestamp::from_unix_millis(fields.next()?.parse().ok()?),
                id: String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(fields.next()?).ok()?).ok()?,
            })
        };
        parse().ok_or_else(|| {
            Kind::ReceiptHandleIsInvalid.because(format!(
                "{} is not a receipt handle of this queue; use the `ReceiptHandle` that came with the \
                 message",
                quote(text)
            ))
        })
    }
}

fn checksum(queue: &str, fields: &str) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(queue.as_bytes()), fields.as_bytes())
}
