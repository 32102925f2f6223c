//! A connection's commands, from when they are read until they are answered.
//!
//! One batch runs at a time while the next gathers, so commands share syncs and still take effect
//! in order. A batch is all sends, all settlements (acks and nacks), or one other command. Sends
//! may overtake settlements, so that a worker that alternates between them is batched too. A
//! settlement never overtakes a send, so a job is not acked unless what was sent before is stored.

use std::collections::VecDeque;

use millpond::internals::*;
use millpond::{NewMessage, Result};

use super::calls::Sends;
use super::{Command, Destination, Done, Settle};

/// With this many commands or `MOST_BYTES` waiting, the connection stops reading, and TCP slows the
/// client.
const MOST_COMMANDS: usize = 4096;
const MOST_BYTES: usize = 4 << 20;

pub struct Pipeline {
    entries: VecDeque<Entry>,
    bytes: usize,
    /// The most sends in the next batch. A refusal halves it, to find the send that is at fault,
    /// and a success doubles it.
    most_sends: usize,
}

struct Entry {
    step: Step,
    bytes: usize,
    /// Whether the protocol expects an answer. It does not for the server's own automatic acks.
    expects_answer: bool,
}

enum Step {
    Waiting(Command),
    Running,
    Answered(Result<Done>),
}

/// The commands that are to run next.
pub enum Batch {
    /// A batch of sends, which the caller gets from [`Pipeline::take_sends`].
    Sends,
    /// Acks and nacks, each with its position in the pipeline, which is fixed until the batch ends.
    Settles(Vec<(usize, Settle)>),
    /// Any other command. It runs alone, and is at position 0 of the pipeline.
    Other(Command),
}

impl Default for Pipeline {
    fn default() -> Self {
        Self { entries: VecDeque::new(), bytes: 0, most_sends: MOST_COMMANDS }
    }
}

impl Pipeline {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_room(&self) -> bool {
        self.entries.len() < MOST_COMMANDS && self.bytes < MOST_BYTES
    }

    /// Adds a command at the end. `bytes` is about how much memory it takes.
    #[inline(always)]
    pub fn push(&mut self, command: Command, bytes: usize, expects_answer: bool) {
        self.add(Entry { step: Step::Waiting(command), bytes, expects_answer });
    }

    pub fn push_answer(&mut self, result: Result<Done>, bytes: usize) {
        self.add(Entry { step: Step::Answered(result), bytes, expects_answer: true });
    }

    #[inline(always)]
    fn add(&mut self, entry: Entry) {
        self.bytes += entry.bytes;
        self.entries.push_back(entry);
    }

    /// Calls `write` with each answer that is due, oldest first, and removes its command. Returns
    /// false as soon as `write` does. The answers are lent, since moving one out of the pipeline
    /// costs more than writing it.
    pub fn write_answers(&mut self, mut write: impl FnMut(&Result<Done>) -> bool) -> bool {
        while let Some(entry @ Entry { step: Step::Answered(result), .. }) = self.entries.front() {
            if entry.expects_answer && !write(result) {
                return false;
            }
            self.bytes -= entry.bytes;
            self.entries.pop_front();
        }
        true
    }

    /// Returns the next batch to run. Call this only when no batch is running, and
    /// [`Self::write_answers`] has returned true.
    pub fn next_batch(&mut self) -> Option<Batch> {
        Some(match &self.entries.front()?.step {
            Step::Waiting(Command::Send(..)) => Batch::Sends,
            Step::Waiting(Command::Settle(_)) => Batch::Settles(self.take_settles()),
            _ => Batch::Other(self.entries[0].begin()?),
        })
    }

    /// Marks the next batch of sends as running, and returns each with its position.
    pub fn take_sends(&mut self) -> impl Iterator<Item = (usize, Box<(Destination, NewMessage)>)> {
        let most = self.most_sends;
        let mut has_passed = false;
        let entries =
            self.entries.iter_mut().enumerate().take_while(move |(_, entry)| match &entry.step {
                // A send with an id must not overtake a settlement. That may finish a message with
                // the same id, of which the send would otherwise count as a duplicate.
                Step::Waiting(Command::Send(send)) => !(has_passed && send.1.has_id()),
                Step::Waiting(Command::Settle(_)) => {
                    has_passed = true;
                    true
                }
                step => matches!(step, Step::Answered(Ok(_))),
            });
        let sends =
            entries.filter(|(_, entry)| matches!(entry.step, Step::Waiting(Command::Send(..))));
        sends.take(most).filter_map(|(place, entry)| match entry.begin()? {
            Command::Send(send) => Some((place, send)),
            _ => None,
        })
    }

    fn take_settles(&mut self) -> Vec<(usize, Settle)> {
        let entries = self.entries.iter_mut().enumerate().take_while(|(_, entry)| {
            matches!(entry.step, Step::Waiting(Command::Settle(_)) | Step::Answered(Ok(_)))
        });
        let settles = entries.filter_map(|(place, entry)| match entry.begin()? {
            Command::Settle(settle) => Some((place, settle)),
            _ => None,
        });
        settles.collect()
    }

    pub fn answer(&mut self, place: usize, result: Result<Done>) {
        self.entries[place].step = Step::Answered(result);
    }

    /// Records the results of a batch of sends. The sends of a refused call run again in smaller
    /// batches, until the one at fault is alone.
    pub fn answer_sends(&mut self, Sends { answered, returned }: Sends) {
        let has_failed = !returned.is_empty() || answered.iter().any(|(_, result)| result.is_err());
        self.most_sends = match has_failed {
            true => (answered.len() + returned.len()).div_ceil(2),
            false => (self.most_sends * 2).min(MOST_COMMANDS),
        };
        for (place, result) in answered {
            self.answer(place, result);
        }
        for (place, send) in returned {
            self.entries[place].step = Step::Waiting(Command::Send(send.into()));
        }
    }
}

impl Entry {
    /// Marks a waiting command as running, and returns it. Returns `None` if it is not waiting.
    fn begin(&mut self) -> Option<Command> {
        match std::mem::replace(&mut self.step, Step::Running) {
            Step::Waiting(command) => Some(command),
            other => {
                self.step = other;
                None
            }
        }
    }
}
