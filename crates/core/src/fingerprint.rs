//! Hashes a commit, to detect an idempotency key that is reused for a different request.
//!
//! The hash is stored, and other builds compare it. So each byte is written explicitly, since the
//! standard `Hash` trait does not promise a stable encoding.

use std::hash::Hasher;
use std::time::Duration;

use siphasher::sip128::{Hasher128, SipHasher13};

use crate::internal::*;
use crate::time::millis;
use crate::{Due, JobOptions, Limit, NewMessage, Settlement};

pub fn fingerprint(
    sends: &[(String, Vec<NewMessage>)],
    settlements: &[(String, String, Settlement)],
) -> String {
    let mut hash = Hash(SipHasher13::new());
    hash.number(Some(sends.iter().map(|(_, run)| run.len() as u64).sum()));
    for (queue, run) in sends {
        for message in run {
            hash.text(Some(queue)).message(message);
        }
    }
    for (queue, receipt, how) in settlements {
        hash.text(Some(queue)).text(Some(receipt)).number(Some(how.is_ack().into()));
        if let Some(result) = how.json() {
            hash.text(Some(result.as_str()));
        }
        if let Settlement::Nack(nack) = how {
            hash.text(nack.parts().error.as_deref())
                .length(nack.parts().delay)
                .number(nack.parts().dead.map(u64::from));
        }
    }
    format!("{:032x}", u128::from_le_bytes(hash.0.finish128().as_bytes()))
}

struct Hash(SipHasher13);

impl Hash {
    fn message(&mut self, message: &NewMessage) {
        let MessageParts {
            body,
            id,
            key,
            content_type,
            headers,
            priority,
            due,
            ttl,
            max_attempts,
            lease,
            options,
        } = message.parts();
        self.bytes(Some(body))
            .text(id.as_deref())
            .text(key.as_deref())
            .text(content_type.as_deref());
        self.number(Some(headers.len() as u64));
        for (name, value) in headers {
            self.text(Some(name)).text(Some(value));
        }
        match *due {
            Some(Due::At(time)) => self.number(Some(time.unix_millis())).length(None),
            Some(Due::After(delay)) => self.number(None).length(Some(delay)),
            None => self.number(None).length(None),
        };
        self.number(Some((*priority).into())).length(*ttl);
        self.limit(*max_attempts, u64::from).limit(*lease, millis);
        if let Some(options) = options {
            self.options(options);
        }
    }

    fn options(&mut self, options: &JobOptions) {
        // A commit with an idempotency key has no deduplication keys.
        let JobOptions {
            timeout,
            backoff,
            bundle,
            after,
            after_any,
            replace,
            max_delay,
            dedupe_key: _,
        } = options;
        self.limit(*timeout, millis).length(*max_delay).text(bundle.as_deref());
        self.length(backoff.map(|wait| wait.min)).length(backoff.map(|wait| wait.max));
        for number in [(*after_any).into(), (*replace).into(), after.len() as u64] {
            self.number(Some(number));
        }
        for name in after {
            self.text(Some(name));
        }
    }

    fn number(&mut self, number: Option<u64>) -> &mut Self {
        self.0.write(&[number.is_some().into()]);
        if let Some(number) = number {
            self.0.write(&number.to_le_bytes());
        }
        self
    }

    fn length(&mut self, length: Option<Duration>) -> &mut Self {
        self.number(length.map(millis))
    }

    fn limit<T>(&mut self, limit: Option<Limit<T>>, number: fn(T) -> u64) -> &mut Self {
        self.number(limit.map(|limit| limit.finite().map_or(u64::MAX, number)))
    }

    fn bytes(&mut self, bytes: Option<&[u8]>) -> &mut Self {
        self.number(bytes.map(|bytes| bytes.len() as u64)).0.write(bytes.unwrap_or_default());
        self
    }

    fn text(&mut self, text: Option<&str>) -> &mut Self {
        self.bytes(text.map(str::as_bytes))
    }
}
