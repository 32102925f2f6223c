//! Receipt handles. A handle contains all that is needed to act on its message, so any server takes it.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use millpond::{Delivery, ErrorCode, Message, Timestamp};
use millpond_core::check::quote;
use millpond_core::operations::FindLease;

use super::refusal::{Answer, Kind};
use crate::access::Caller;

pub struct Handle<'a> {
    pub receipt: &'a str,
    pub attempt: u32,
    pub received_at: Timestamp,
    /// The job's id, in base64.
    id: &'a str,
}

impl<'a> Handle<'a> {
    /// Reads the handle's job as it is now, unless it is gone.
    pub async fn job(&self, caller: &Caller, queue: &str) -> Answer<Option<Message>> {
        let id = BASE64_URL_SAFE_NO_PAD.decode(self.id).unwrap_or_default();
        match caller.call(FindLease::new(queue, &String::from_utf8_lossy(&id))).await {
            Err(gone) if gone.code() == ErrorCode::NotFound => Ok(None),
            found => Ok(Some(found?.0)),
        }
    }

    /// Returns the handle of a job as text. That ends with a checksum which covers the queue's name, since a
    /// delete with a damaged handle, or with another queue's, would otherwise seem to succeed.
    pub fn text_of(job: &Delivery, queue: &str) -> String {
        let mut text = String::with_capacity(job.receipt.len() + 2 * job.id.len() + 32);
        let mut digits = itoa::Buffer::new();
        text.extend([&*job.receipt, ".", digits.format(job.attempt), "."]);
        text.extend([digits.format(job.leased_at.unwrap_or_default().unix_millis()), "."]);
        BASE64_URL_SAFE_NO_PAD.encode_string(&job.id, &mut text);
        let checksum = checksum(queue, &text);
        text.extend([".", digits.format(checksum)]);
        text
    }

    pub fn parse(queue: &str, text: &'a str) -> Answer<Self> {
        let parse = || {
            let (fields, given) = text.rsplit_once('.')?;
            let mut fields =
                (given.parse() == Ok(checksum(queue, fields))).then(|| fields.split('.'))?;
            Some(Self {
                receipt: fields.next()?,
                attempt: fields.next()?.parse().ok()?,
                received_at: Timestamp::from_unix_millis(fields.next()?.parse().ok()?),
                id: fields.next()?,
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
