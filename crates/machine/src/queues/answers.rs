//! Remembers the answer to a commit that has an idempotency key (`Commit::token`), so that
//! repeating the commit stores nothing.
//!
//! An answer is stored as a done message, with the idempotency key as its id, in the queue whose
//! name is empty. No caller can name that queue, and answers need no code of their own to expire,
//! be compacted or be recovered.

use std::time::Duration;

use millpond_core::check::{IDEMPOTENCY_WINDOW, MAX_NAME_BYTES};
use millpond_core::internal::*;
use millpond_core::{Commit, Message, NewMessage, Result, Sent, Settings, State};

use super::reading::unread::Unread;
use crate::journal::fields::{Decoded, Malformed, Reader, Writer};
use crate::journal::numbers::{Id, Identity, Slot};
use crate::journal::record::{Content, Overrides, Record, Status, bound};
use crate::{Context, Machine};

/// The name of the internal queue that keeps the answers.
pub(crate) const QUEUE: &str = "";
/// The header that has the request's fingerprint.
const REQUEST: &str = "request";
// The answer for each message starts with a byte that has its state in the low three bits, and
// these flags.
const DUPLICATE: u8 = 8;
/// The message's id was generated, and its slot follows. The slot, the answer's time and a running
/// counter together give the id.
const GENERATED: u8 = 16;
const REPLACED: u8 = 32;

impl Machine {
    /// Returns the stored answer to read and pass to [`repeated_answer`], if a commit with this
    /// idempotency key has been made before.
    pub fn earlier_answer(&self, commit: &Commit) -> Option<Unread> {
        let token = commit.parts().idempotency_key.as_deref()?;
        Some(self.unread(self.lookup(self.find(QUEUE)?, token)?))
    }

    /// Makes a commit, and stores its answer under the idempotency key `token` in the same batch.
    pub(crate) fn commit_once(
        &mut self,
        cx: &mut Context,
        commit: &Commit,
        token: &str,
    ) -> Result<Vec<Sent>> {
        let mut settings = Settings::default();
        settings.keep_finished = IDEMPOTENCY_WINDOW.into();
        settings.dedupe_window = Duration::ZERO;
        let creation = self.find(QUEUE).map_or_else(|| bound::queue(QUEUE, &settings), |_| 0);
        let bytes = creation + bound::RECORD + MAX_NAME_BYTES + 64 + 6 * commit.messages().count();
        let counter = self.next_id;
        let sent = self.commit_with(cx, commit, bytes, |machine, cx, sent| {
            let queue = machine.find(QUEUE).unwrap_or_else(|| {
                let number = machine.next_queue;
                machine.emit(
                    cx,
                    Record::Queue { number, name: QUEUE, paused: false, settings: settings.into() },
                );
                number
            });
            let status = Status::new(State::Done, cx.now, machine.take_ticket());
            let slot = machine.entries.vacant();
            let id = Id::Chosen(token);
            let overrides = Overrides::default();
            let record = Record::Stored {
                slot,
                queue,
                id,
                key: None,
                priority: 0,
                overrides,
                status,
                member: None,
                links: None,
                is_copy: false,
            };
            let message = &NewMessage::new(encode(commit, sent, counter))
                .header(REQUEST, commit.fingerprint().unwrap_or_default());
            machine.emit_with(cx, record, Content::New { message, created_at: cx.now });
            machine.arm_timer(queue, cx.now);
        })?;
        Ok(sent)
    }
}

/// Encodes the body of a stored answer. `counter` is the id counter from before the commit.
fn encode(commit: &Commit, sent: &[Sent], counter: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut out = Writer(&mut bytes);
    out.number(counter);
    for (message, sent) in commit.messages().zip(sent) {
        let generated = Identity::from_uuid(&sent.id).filter(|_| message.parts().id.is_none());
        out.byte(
            sent.state as u8
                | (u8::from(sent.duplicate) * DUPLICATE)
                | (u8::from(sent.replaced) * REPLACED)
                | generated.map_or(0, |_| GENERATED),
        );
        if let Some(identity) = generated {
            out.number(identity.slot().0);
        }
    }
    bytes
}

/// Returns the answer that `earlier` stores. Fails if that answer was for a different request.
pub fn repeated_answer(commit: &Commit, earlier: &Message) -> Result<Vec<Sent>> {
    // Version 1 stored no fingerprints.
    if earlier.headers.get(REQUEST).is_some_and(|first| commit.fingerprint() != Some(first)) {
        return Err(commit.key_misused());
    }
    decode(commit, earlier).map_err(|Malformed| commit.key_misused())
}

fn decode(commit: &Commit, earlier: &Message) -> Decoded<Vec<Sent>> {
    let mut input = Reader(&earlier.body);
    let mut counter = input.number()?;
    let mut sent = Vec::new();
    for message in commit.messages() {
        let byte = input.byte()?;
        let id = match (&message.parts().id, byte & GENERATED) {
            (Some(id), 0) => id.clone(),
            (None, GENERATED) => {
                counter += 1;
                Identity::generate(earlier.created_at, counter, Slot(input.small()?)).to_uuid()
            }
            _ => return Err(Malformed),
        };
        let state = *State::ALL.get(usize::from(byte % DUPLICATE)).ok_or(Malformed)?;
        let (duplicate, replaced) = (byte & DUPLICATE != 0, byte & REPLACED != 0);
        sent.push(SentFields { id, state, duplicate, replaced }.build());
    }
    if input.0.is_empty() { Ok(sent) } else { Err(Malformed) }
}
