//! A connection's commands, from when they are read until they are answered.
//!
//! One batch runs at a time while the next gathers, so commands take effect in order. A batch is
//! all sends, all settlements (acks and nacks), or one other command. Sends may overtake
//! settlements, so that a worker that alternates between them is batched too. A settlement never
//! overtakes a send, so a job is not acked unless what was sent before is stored.
//!
//! A batch of sends or settlements ends when it has taken effect, and only its answers wait for the
//! disk. So an ack makes room for the next delivery without waiting for the sync of the ack before.
//!
//! The settlement of a locked job is [set aside](super::calls), and later commands run meanwhile.
//! Only two things wait for it: a send of that job's id, which would count as a duplicate, and any
//! report of success, which tells the client that all before it is done.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use millpond::internals::*;
use millpond::{Error, Outcome, Result};

use super::calls::SetAside;
use super::sends::{Sends, Store, sort};
use super::{Command, Done, Settle, Tell};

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
    /// The settlements that are set aside.
    locked: Vec<LockedJob>,
    /// Why one of those failed after its command had left the pipeline. The next report of success
    /// would be untrue, and is replaced by this.
    untold_error: Option<Error>,
    bytes: usize,
    /// The most sends in the next batch. A refusal halves it, to find the send that is at fault,
    /// and a success doubles it.
    most_sends: usize,
}

struct Entry {
    step: Step,
    bytes: usize,
    tell: Tell,
}

struct LockedJob {
    /// The number of the command that settles the job, unless that is an automatic ack.
    command: Option<u64>,
    id: Box<str>,
    task: SetAside,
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
    /// Any other command. It runs alone, once all before it are durable or set aside.
    Other(Command),
}

impl Default for Pipeline {
    fn default() -> Self {
        Self {
            entries: VecDeque::new(),
            first: 0,
            latest: 0,
            unconfirmed: VecDeque::new(),
            locked: Vec::new(),
            untold_error: None,
            bytes: 0,
            most_sends: MOST_COMMANDS,
        }
    }
}

impl Pipeline {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Returns whether every command has run, and only locked jobs keep the answers back.
    pub fn waits_only_for_locks(&self) -> bool {
        !self.locked.is_empty()
            && self.unconfirmed.is_empty()
            && self.entries.iter().all(|entry| matches!(entry.step, Step::Answered(_)))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_room(&self) -> bool {
        self.entries.len() + self.locked.len() < MOST_COMMANDS && self.bytes < MOST_BYTES
    }

    /// Adds a command at the end. `bytes` is about how much memory it takes.
    #[inline(always)]
    pub fn push(&mut self, command: Command, bytes: usize, tell: Tell) {
        self.add(Entry { step: Step::Waiting(command), bytes, tell });
    }

    pub fn push_answer(&mut self, result: Result<Done>, bytes: usize) {
        self.add(Entry { step: Step::Answered(result), bytes, tell: Tell::Everything });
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
        let locked_from = self.poll_locked(cx);
        while self.first < unconfirmed_from
            && let Some(Entry { step: Step::Answered(result), bytes, tell }) =
                self.entries.front_mut()
        {
            if *tell == Tell::Everything && result.is_ok() {
                if self.first >= locked_from {
                    break;
                } else if let Some(error) = self.untold_error.take() {
                    *result = Err(error);
                }
            }
            if *tell != Tell::Nothing && !write(result) {
                return false;
            }
            self.bytes -= *bytes;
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

    /// Takes in the settlements that were set aside and have ended, and returns the number of the
    /// first command whose job is still locked.
    fn poll_locked(&mut self, cx: &mut Context) -> u64 {
        let mut ended = Vec::new();
        self.locked.retain_mut(|job| {
            let Poll::Ready(outcome) = job.task.poll_unpin(cx) else { return true };
            ended.extend(job.command.zip(Some(outcome.expect("settling does not panic"))));
            false
        });
        for (number, outcome) in ended {
            if number >= self.first {
                self.answer_settlement(number, outcome);
            } else if let Err(error) = outcome {
                self.untold_error = Some(error);
            }
        }
        self.locked.iter().filter_map(|job| job.command).min().unwrap_or(u64::MAX)
    }

    /// Returns whether a command sends the id of a job whose settlement is set aside.
    fn repeats_locked_id(&self, command: &Command) -> bool {
        self.locked.iter().any(|job| command.chosen_ids().any(|id| *id == *job.id))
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
            Step::Waiting(command) if self.repeats_locked_id(command) => return None,
            Step::Waiting(Command::Send(..)) => Batch::Sends(self.take_sends(start)),
            Step::Waiting(Command::Settle(_)) => Batch::Settles(self.take_settles(start)),
            _ if self.unconfirmed.is_empty() => Batch::Other(self.entries[start].begin()?),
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
            Step::Waiting(command @ Command::Send(send)) => {
                send.1.chosen_id().is_none() || !(has_passed || self.repeats_locked_id(command))
            }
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
    pub fn answer_lone(&mut self, result: Result<Done>) {
        self.answer(self.latest, result);
    }

    /// Records a command's result. It replaces an earlier one, unless that is an error.
    #[inline]
    pub fn answer(&mut self, number: u64, result: Result<Done>) {
        let step = &mut self.entries[(number - self.first) as usize].step;
        if !matches!(step, Step::Answered(Err(_))) {
            *step = Step::Answered(result);
        }
    }

    /// Records the outcome of one of the deliveries that a command covers. Any of them can spoil
    /// its answer.
    #[inline]
    pub fn answer_settlement(&mut self, number: u64, outcome: Result<Outcome>) {
        if outcome != Ok(Outcome::Ok) {
            self.answer(number, outcome.map(|_| Done::Late));
        }
    }

    /// Records that the command with this number has had its settlement of the job `id` set aside.
    pub fn wait_for_lock(&mut self, number: u64, id: Box<str>, task: SetAside) {
        let tell = self.entries[(number - self.first) as usize].tell;
        let command = (tell != Tell::Nothing).then_some(number);
        self.locked.push(LockedJob { command, id, task });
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
