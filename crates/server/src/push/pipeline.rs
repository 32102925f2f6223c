//! A connection's commands, from when they are read until they are answered.
//!
//! One batch runs at a time while the next gathers, so commands take effect in order. A batch is
//! all sends, all settlements (acks and nacks), or one other command. Sends may overtake
//! settlements, so that a worker that alternates between them is batched too. A settlement never
//! overtakes a send, so a job is not acked unless what was sent before is stored.
//!
//! A batch of sends or settlements ends when it has taken effect, and only its answers wait for the
//! disk. So an ack makes room for the next delivery without waiting for the sync of the ack before.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use millpond::Result;
use millpond::internals::*;

use super::sends::{Sends, Store, sort};
use super::{Command, Done, Settle};

/// With this many commands or `MOST_BYTES` waiting, the connection stops reading, and TCP slows the
/// client.
const MOST_COMMANDS: usize = 4096;
const MOST_BYTES: usize = 4 << 20;
/// With this many batches waiting for the disk, no other begins.
const MOST_UNCONFIRMED: usize = 16;

/// The commands, which are numbered from 0 in the order of their arrival.
pub struct Pipeline {
    entries: VecDeque<Entry>,
    /// The number of the first of `entries`.
    first: u64,
    /// The number of the command at which the latest batch began. All before it have taken effect.
    latest: u64,
    /// The confirmations that batches wait for, each after the number of its batch's first command.
    /// Neither that command nor a later one is answered until it has come.
    unconfirmed: VecDeque<(u64, Confirmation)>,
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
    /// The broker calls for a batch of sends, each with the numbers of its commands.
    Sends(Vec<(Store, Vec<u64>)>),
    /// Acks and nacks, each after its number.
    Settles(Vec<(u64, Settle)>),
    /// Any other command. It runs alone, once all before it are answered.
    Other(Command),
}

impl Default for Pipeline {
    fn default() -> Self {
        let (entries, unconfirmed) = Default::default();
        Self { entries, first: 0, latest: 0, unconfirmed, bytes: 0, most_sends: MOST_COMMANDS }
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
    pub fn write_answers(
        &mut self,
        cx: &mut Context,
        mut write: impl FnMut(&Result<Done>) -> bool,
    ) -> bool {
        let unconfirmed_from = self.poll_confirmations(cx);
        while self.first < unconfirmed_from
            && let Some(entry @ Entry { step: Step::Answered(result), .. }) = self.entries.front()
        {
            if entry.expects_answer && !write(result) {
                return false;
            }
            self.bytes -= entry.bytes;
            self.entries.pop_front();
            self.first += 1;
        }
        true
    }

    /// Takes in the confirmations that have come, and returns the number of the first command whose
    /// answer still has to wait for one.
    fn poll_confirmations(&mut self, cx: &mut Context) -> u64 {
        while let Some((from, confirmation)) = self.unconfirmed.front_mut() {
            let Poll::Ready(outcome) = confirmation.poll_unpin(cx) else { return *from };
            if let Err(error) = outcome {
                // The journal has failed or is closed, which leaves the later batches in doubt too.
                for entry in self.entries.range_mut((*from - self.first) as usize..) {
                    if let Step::Answered(result @ Ok(_)) = &mut entry.step {
                        *result = Err(error.clone());
                    }
                }
            }
            self.unconfirmed.pop_front();
        }
        u64::MAX
    }

    /// Returns the next batch to run. Call this only when no batch is running. None begins behind
    /// an error that is not written yet, since writing it may end the connection.
    pub fn next_batch(&mut self) -> Option<Batch> {
        if self.unconfirmed.len() >= MOST_UNCONFIRMED {
            return None;
        }
        let passed = self.latest.saturating_sub(self.first) as usize;
        let has_succeeded = |entry: &&Entry| matches!(entry.step, Step::Answered(Ok(_)));
        let start = passed + self.entries.range(passed..).take_while(has_succeeded).count();
        self.latest = self.first + start as u64;
        Some(match &self.entries.get(start)?.step {
            Step::Waiting(Command::Send(..)) => Batch::Sends(self.take_sends(start)),
            Step::Waiting(Command::Settle(_)) => Batch::Settles(self.take_settles(start)),
            _ if start == 0 => Batch::Other(self.entries[0].begin()?),
            _ => return None,
        })
    }

    /// Marks the sends of the batch that begins at the entry `start` as running.
    fn take_sends(&mut self, start: usize) -> Vec<(Store, Vec<u64>)> {
        let is_send = |entry: &Entry| matches!(entry.step, Step::Waiting(Command::Send(..)));
        let mut has_passed = false;
        let reached = self.entries.range(start..).take_while(|entry| match &entry.step {
            // A send with an id must not overtake a settlement. That may finish a message with
            // the same id, of which the send would otherwise count as a duplicate.
            Step::Waiting(Command::Send(send)) => !(has_passed && send.1.has_id()),
            Step::Waiting(Command::Settle(_)) => {
                has_passed = true;
                true
            }
            step => matches!(step, Step::Answered(Ok(_))),
        });
        let count = reached.filter(|entry| is_send(entry)).take(self.most_sends).count();
        let sends = (self.latest..).zip(self.entries.range_mut(start..)).filter(|it| is_send(it.1));
        let sends = sends.take(count).filter_map(|(number, entry)| match entry.begin()? {
            Command::Send(send) => Some((number, send)),
            _ => None,
        });
        sort(sends, count)
    }

    fn take_settles(&mut self, start: usize) -> Vec<(u64, Settle)> {
        let mut settles = Vec::new();
        for (number, entry) in (self.latest..).zip(self.entries.range_mut(start..)) {
            if !matches!(entry.step, Step::Waiting(Command::Settle(_)) | Step::Answered(Ok(_))) {
                break;
            } else if let Some(Command::Settle(settle)) = entry.begin() {
                settles.push((number, settle));
            }
        }
        settles
    }

    /// Records the result of the command that runs alone.
    pub fn answer_first(&mut self, result: Result<Done>) {
        self.answer(self.first, result);
    }

    /// Records a command's result. It replaces an earlier one, unless that is an error.
    #[inline]
    pub fn answer(&mut self, number: u64, result: Result<Done>) {
        let step = &mut self.entries[(number - self.first) as usize].step;
        if !matches!(step, Step::Answered(Err(_))) {
            *step = Step::Answered(result);
        }
    }

    /// Holds back the answers of the batch that has just ended, until its confirmation comes.
    pub fn wait_for(&mut self, confirmation: Confirmation) {
        if confirmation.is_pending() {
            self.unconfirmed.push_back((self.latest, confirmation));
        }
    }

    /// Records the results of a batch of sends. The sends of a refused call run again in smaller
    /// batches, until the one at fault is alone.
    pub fn answer_sends(&mut self, Sends { answered, returned }: Sends) {
        let has_failed = !returned.is_empty() || answered.iter().any(|(_, result)| result.is_err());
        self.most_sends = match has_failed {
            true => (answered.len() + returned.len()).div_ceil(2),
            false => (self.most_sends * 2).min(MOST_COMMANDS),
        };
        for (number, result) in answered {
            self.answer(number, result);
        }
        for (number, send) in returned {
            let entry = &mut self.entries[(number - self.first) as usize];
            entry.step = Step::Waiting(Command::Send(send.into()));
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
