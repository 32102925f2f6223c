//! Writes the replies to sends and receives by hand, byte for byte as serde would.
//!
//! Serde looks at each byte of each key and value in turn, and formats every timestamp afresh. That
//! would be a third of the server's work for a job.

use serde::Serialize;

use super::values::{Attempts, Length, Span};
use crate::{Delivery, Sent, Timestamp};

/// Returns the JSON of a [`SendReply`](super::api::SendReply).
pub fn send_reply(messages: &[Sent]) -> Vec<u8> {
    let mut state = Memo::default();
    messages_reply(messages, 80 * messages.len(), |out, sent| {
        out.raw(r#"{"id":"#).text(&sent.id).raw(r#","state":"#).memo(&mut state, sent.state);
        out.raw(if sent.duplicate { r#","duplicate":true"# } else { r#","duplicate":false"# });
        out.raw(if sent.replaced { r#","replaced":true}"# } else { "}" });
    })
}

/// Returns the JSON of a [`ReceiveReply`](super::api::ReceiveReply).
pub fn receive_reply(messages: &[Delivery]) -> Vec<u8> {
    // The messages of one receive mostly share these values, so each field's last JSON is reused.
    let (mut state, mut lease, mut max_attempts, mut timeout) = Default::default();
    let [mut created_at, mut leased_at, mut lease_expires_at]: [Memo<Option<Timestamp>>; 3] =
        Default::default();
    let size = messages.iter().map(|job| job.body.len() + 448).sum();
    messages_reply(messages, size, |out, job| {
        let is_usual = job.leased_at.is_some()
            && job.deliver_at.is_none()
            && job.expires_at.is_none()
            && !job.is_suspect
            && job.after().is_empty()
            && job.last_error.as_ref().is_none_or(|error| !error.contains('\n'));
        let Some(body) = std::str::from_utf8(&job.body).ok().filter(|_| is_usual) else {
            out.value(job);
            return;
        };
        out.raw(r#"{"id":"#).text(&job.id).raw(r#","state":"#).memo(&mut state, job.state);
        out.raw(r#","body":"#).text(body).raw(r#","content_type":"#).value(&job.content_type);
        out.raw(r#","headers":"#).value(&job.headers).raw(r#","priority":"#).value(&job.priority);
        out.raw(r#","key":"#).value(&job.key).raw(r#","attempt":"#).value(&job.attempt);
        out.raw(r#","max_attempts":"#).memo(&mut max_attempts, Attempts(job.max_attempts));
        out.raw(r#","lease":"#).memo(&mut lease, Length(job.lease));
        out.raw(r#","created_at":"#).memo(&mut created_at, Some(job.created_at));
        out.raw(r#","last_error":"#).value(&job.last_error);
        out.raw(r#","finished_at":"#)
            .value(&job.finished_at)
            .raw(r#","worker":"#)
            .value(&job.worker);
        out.raw(r#","leased_at":"#).memo(&mut leased_at, job.leased_at);
        out.raw(r#","lease_expires_at":"#).memo(&mut lease_expires_at, job.lease_expires_at);
        out.raw(r#","extensions":"#).value(&job.extensions);
        out.raw(r#","receipt":"#).text(&job.receipt);
        if let Some(longest) = job.timeout {
            out.raw(r#","timeout":"#).memo(&mut timeout, Span(longest));
        }
        if job.is_exclusive {
            out.raw(r#","exclusive":true"#);
        }
        if let Some(bundle) = job.bundle() {
            out.raw(r#","bundle":"#).text(bundle);
        }
        out.raw("}");
    })
}

fn messages_reply<T>(items: &[T], size: usize, write: impl FnMut(&mut Out, &T)) -> Vec<u8> {
    let mut out = Out(Vec::with_capacity(size + 16));
    out.raw(r#"{"messages":"#).list(items, write).raw("}");
    out.0
}

/// The last value of a field, and where its JSON is in the output.
type Memo<T> = Option<(T, std::ops::Range<usize>)>;

/// JSON that is being put together by hand.
pub struct Out(pub Vec<u8>);

impl Out {
    #[inline(always)]
    pub fn raw(&mut self, json: &str) -> &mut Self {
        self.0.extend_from_slice(json.as_bytes());
        self
    }

    #[inline]
    pub fn value(&mut self, value: &(impl Serialize + ?Sized)) -> &mut Self {
        serde_json::to_writer(&mut self.0, value).expect("replies have only text keys");
        self
    }

    #[inline]
    pub fn text(&mut self, text: &str) -> &mut Self {
        // The fold has no early exit, so the compiler can vectorise it.
        let is_special =
            |byte: u8| u8::from(byte < 0x20) | u8::from(byte == b'"') | u8::from(byte == b'\\');
        match text.bytes().fold(0, |found, byte| found | is_special(byte)) {
            0 => self.raw("\"").raw(text).raw("\""),
            _ => self.value(text),
        }
    }

    pub fn list<T>(&mut self, items: &[T], mut write: impl FnMut(&mut Self, &T)) -> &mut Self {
        self.raw("[");
        for (index, item) in items.iter().enumerate() {
            write(self.raw(if index == 0 { "" } else { "," }), item);
        }
        self.raw("]")
    }

    /// Writes `value`, or copies its JSON from earlier in the output if it is the value in `memo`.
    #[inline]
    fn memo<T: Serialize + PartialEq>(&mut self, memo: &mut Memo<T>, value: T) -> &mut Self {
        match memo {
            Some((last, json)) if *last == value => self.0.extend_from_within(json.clone()),
            _ => {
                let start = self.0.len();
                self.value(&value);
                *memo = Some((value, start..self.0.len()));
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::api::{ReceiveReply, SendReply};
    use super::*;
    use crate::internal::*;
    use crate::{Limit, Message, State};

    fn delivery(random: &mut fastrand::Rng) -> Delivery {
        let texts = ["", "plain", "a \"quote\"", "back\\slash", "\n\0\u{1f}", "é\u{7f}🦀"];
        let [id, body, other] = [(); 3].map(|()| texts[random.usize(..texts.len())].to_owned());
        let mut time = || Timestamp::from_unix_millis(random.u64(..3) * 999);
        let (created_at, leased_at, later) = (time(), time(), time());
        let message = Message {
            id,
            state: State::Leased,
            body: if random.u8(..8) == 0 { vec![0xff] } else { body.into() },
            content_type: random.bool().then(|| other.clone()),
            headers: random.bool().then(|| (other.clone(), other.clone())).into_iter().collect(),
            priority: random.u32(..3),
            key: random.bool().then(|| other.clone()),
            attempt: random.u32(..),
            max_attempts: if random.bool() { 3.into() } else { Limit::Unlimited },
            lease: if random.bool() { Duration::from_secs(90).into() } else { Limit::Unlimited },
            created_at,
            deliver_at: None,
            expires_at: (random.u8(..8) == 0).then_some(later),
            last_error: random.bool().then(|| other.clone()),
            finished_at: None,
            worker: random.bool().then(|| other.clone()),
            leased_at: Some(leased_at),
            lease_expires_at: random.bool().then_some(later),
            extensions: random.u32(..3),
            waiting: None,
            was_released: false,
            is_suspect: random.u8(..8) == 0,
            ties: crate::Ties {
                bundle: random.bool().then(|| other.clone()),
                after: (random.u8(..8) == 0).then(|| other.clone()).into_iter().collect(),
            }
            .boxed(),
            story: None,
        };
        let mut delivery = Delivery::new(message, other);
        delivery.put_under(random.bool().then_some(Duration::from_secs(5)), random.bool());
        delivery
    }

    #[test]
    fn the_fast_replies_equal_serdes() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in 0..40 {
            let messages: Vec<_> = (0..count).map(|_| delivery(&mut random)).collect();
            let sent = messages.iter().map(|job| {
                let state = State::ALL[job.priority as usize];
                Sent {
                    id: job.id.clone(),
                    state,
                    duplicate: job.worker.is_some(),
                    replaced: job.is_suspect,
                }
            });
            let sent = SendReply { messages: sent.collect() };
            assert_eq!(send_reply(&sent.messages), serde_json::to_vec(&sent).unwrap());
            let fast = String::from_utf8(receive_reply(&messages)).unwrap();
            assert_eq!(fast, serde_json::to_string(&ReceiveReply { messages }).unwrap());
        }
    }
}
