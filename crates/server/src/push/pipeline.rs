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
//! Every report of success after it waits, since that tells the client that all before it is done.
//! A send of that job's id waits too, with the commands behind it, or it would count as a duplicate.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use millpond::internals::*;
use millpond::{Error, Outcome, Result};

use super::calls::SetAside;
use super::sends::{Sends, Store, sort};
use super::{Answering, Command, Done, Settle};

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
    /// The number of the command at which the latest batch began. All before it have taken effect,
    /// or are set aside.
    latest: u64,
    /// The confirmations that batches wait for, each after the number of its batch's first command.
    /// Neither that command nor a later one is answered until it has come.
    unconfirmed: VecDeque<(u64, Confirmation)>,
    /// The settlements that are set aside.
    locked: Vec<LockedJob>,
    bytes: usize,
    /// The most sends in the next batch. A refusal halves it, to find the send that is at fault,
    /// and a success doubles it.
    most_sends: usize,
}

struct Entry {
    step: Step,
    bytes: usize,
    answering: Answering,
}

struct LockedJob {
    /// The number of the command that settles the job.
    command: u64,
    id: Box<str>,
    set_aside: SetAside,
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
            bytes: 0,
            most_sends: MOST_COMMANDS,
        }
    }
}

impl Pipeline {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Returns whether the connection will end when its locked jobs are settled, and no command can
    /// settle another delivery before then.
    pub fn ends_after_locks(&self, is_reading: bool) -> bool {
        let cannot_settle = |entry: &&Entry| {
            entry.lets_others_pass() || matches!(entry.step, Step::Waiting(Command::Send(_)))
        };
        !self.locked.is_empty()
            && match self.entries.iter().find(|entry| !cannot_settle(entry)) {
                Some(entry) => matches!(entry.step, Step::Answered(Err(_))),
                None => !is_reading,
            }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_room(&self) -> bool {
        self.entries.len() + self.locked.len() < MOST_COMMANDS && self.bytes < MOST_BYTES
    }

    /// Adds a command at the end. `bytes` is about how much memory it takes.
    #[inline(always)]
    pub fn push(&mut self, command: Command, bytes: usize, answering: Answering) {
        self.add(Entry { step: Step::Waiting(command), bytes, answering });
    }

    /// Adds an ack of the server's own. It takes the place of the last one if that has run, since
    /// they would otherwise pile up behind an answer that waits for a locked job.
    pub fn push_automatic(&mut self, ack: Settle) {
        if !self.locked.is_empty()
            && let Some(Entry { step: Step::Answered(_), answering: Answering::Never, .. }) =
                self.entries.back()
        {
            self.entries.pop_back();
            self.latest = self.latest.min(self.first + self.entries.len() as u64);
        }
        self.push(Command::Settle(ack), 0, Answering::Never);
    }

    pub fn push_answer(&mut self, result: Result<Done>, bytes: usize, answering: Answering) {
        self.add(Entry { step: Step::Answered(result), bytes, answering });
    }

    #[inline(always)]
    fn add(&mut self, entry: Entry) {
        self.bytes += entry.bytes;
        self.entries.push_back(entry);
    }

    /// Calls `write` with each answer that is due, oldest first, and removes its command. The answers
    /// are lent, since moving one out of the pipeline costs more than writing it.
    ///
    /// Breaks if the connection has to end: when `write` returns false, or with the error of a
    /// settlement that was set aside, after which no report of success would be true.
    pub fn write_answers(
        &mut self,
        cx: &mut Context,
        mut write: impl FnMut(&Result<Done>) -> bool,
    ) -> ControlFlow<Option<Error>> {
        let unconfirmed_from = self.poll_confirmations(cx);
        let locked_from = self.poll_locked(cx).map_break(Some)?;
        while self.first < unconfirmed_from
            && let Some(entry @ Entry { step: Step::Answered(result), .. }) = self.entries.front()
            && (self.first < locked_from || !entry.reports_success())
        {
            if entry.answering != Answering::Never && !write(result) {
                return ControlFlow::Break(None);
            }
            self.bytes -= entry.bytes;
            self.entries.pop_front();
            self.first += 1;
        }
        ControlFlow::Continue(())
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
    fn poll_locked(&mut self, cx: &mut Context) -> ControlFlow<Error, u64> {
        let mut ended = Vec::new();
        self.locked.retain_mut(|job| {
            let Poll::Ready(outcome) = job.set_aside.task.poll_unpin(cx) else { return true };
            ended.push((job.command, outcome.expect("settling does not panic")));
            false
        });
        for (number, outcome) in ended {
            match outcome {
                Err(error) => return ControlFlow::Break(error),
                Ok(_) if number >= self.first => self.answer_settlement(number, outcome),
                Ok(_) => {}
            }
        }
        ControlFlow::Continue(self.locked.iter().map(|job| job.command).min().unwrap_or(u64::MAX))
    }

    /// Returns whether a command sends the id of a job whose settlement is set aside.
    fn repeats_locked_id(&self, command: &Command) -> bool {
        self.locked.iter().any(|job| command.sends(&job.set_aside.queue, &job.id))
    }

    /// Returns the next batch to run. Call this only when no batch is running. None begins behind
    /// an error that will end the connection.
    pub fn next_batch(&mut self) -> Option<Batch> {
        if self.unconfirmed.len() >= MOST_UNCONFIRMED {
            return None;
        }
        let passed = self.latest.saturating_sub(self.first) as usize;
        let start =
            passed + self.entries.range(passed..).take_while(|it| it.lets_others_pass()).count();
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
            _ => entry.lets_others_pass(),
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
            if !matches!(entry.step, Step::Waiting(Command::Settle(_))) && !entry.lets_others_pass()
            {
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
    /// Nothing waits for an automatic ack, which has no place among the client's frames.
    pub fn wait_for_lock(&mut self, command: u64, id: Box<str>, set_aside: SetAside) {
        if self.entries[(command - self.first) as usize].answering != Answering::Never {
            self.locked.push(LockedJob { command, id, set_aside });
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
    /// Returns whether the command has run, and the connection will outlast its answer.
    fn lets_others_pass(&self) -> bool {
        let closes = matches!(self.answering, Answering::OkOrClose | Answering::SilenceOrClose);
        matches!(&self.step, Step::Answered(result) if result.is_ok() || !closes)
    }

    fn reports_success(&self) -> bool {
        matches!(self.step, Step::Answered(Ok(_)))
            && matches!(self.answering, Answering::OkOrError | Answering::OkOrClose)
    }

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

#[cfg(test)]
mod tests {
    use millpond::NewMessage;

    use super::*;
    use crate::push::{Claim, Destination, Transaction};

    /// Returns a pipeline that has set aside the ack of the job `x` in the queue `q`.
    fn behind_a_locked_ack() -> Pipeline {
        let mut pipeline = Pipeline::default();
        let ack = Settle { claim: Claim::Number(1), how: None };
        pipeline.push(Command::Settle(ack), 0, Answering::OkOrError);
        pipeline.next_batch().unwrap();
        pipeline.answer(0, Ok(Done::Plain));
        let task = tokio::spawn(std::future::pending());
        pipeline.wait_for_lock(0, "x".into(), SetAside { queue: "q".into(), task });
        pipeline
    }

    #[tokio::test]
    async fn only_a_send_of_the_same_id_to_the_same_queue_waits_for_a_locked_job() {
        for (queue, id, waits) in [("q", "x", true), ("q", "y", false), ("other", "x", false)] {
            let send = || (Destination::Queue(queue.into()), NewMessage::new("").id(id));
            let transaction = Transaction { sends: vec![send()], settles: Vec::new() };
            for command in [Command::Send(send().into()), Command::Commit(transaction.into())] {
                let mut pipeline = behind_a_locked_ack();
                pipeline.push(command, 0, Answering::OkOrError);
                assert_eq!(pipeline.next_batch().is_none(), waits, "{id} to {queue}");
            }
        }
    }

    #[tokio::test]
    async fn automatic_acks_do_not_pile_up_behind_an_answer_that_waits() {
        let mut pipeline = behind_a_locked_ack();
        for _ in 0..MOST_COMMANDS {
            pipeline.push_automatic(Settle { claim: Claim::Written(vec![2]), how: None });
            let Some(Batch::Settles(acks)) = pipeline.next_batch() else { panic!("no ack runs") };
            pipeline.answer(acks[0].0, Ok(Done::Plain));
            assert!(pipeline.next_batch().is_none() && pipeline.has_room());
        }
    }
}
