//! Carries out one connection's commands, and renews its leases.

use std::collections::{BTreeSet, VecDeque};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use millpond::internals::*;
use millpond::{Error, ErrorCode, Nack, Outcome, Result};
use millpond_core::Settlement;
use millpond_core::operations::DeleteGroup;
use tokio::time::Instant;

use super::atomic::Atomic;
use super::calls::{Outcomes, Report, Retry, Settlements};
use super::pipeline::{Batch, Pipeline};
use super::sends::{self, Sends};
use super::source::{RELEASE, Source};
use super::unacked::{Unacked, UnackedDelivery};
use super::{
    Answering, Claim, Command, Done, Hub, Output, Settle, Subscribe, Transaction, Unsubscribe,
};
use crate::access::Caller;
use crate::limits::{FREE_BYTES, Reservation};

/// The `last_error` of a message whose subscriber disconnected without settling it.
const DROPPED: &str = "connection dropped";
/// How many renewal calls of one connection may be in progress. A further one replaces the oldest.
const MOST_RENEWALS: usize = 4;

pub struct Session {
    hub: Arc<Hub>,
    /// The user as whom commands run. It has no rights until the login.
    caller: Caller,
    is_logging_in: bool,
    pipeline: Pipeline,
    pub(super) unacked: Unacked,
    batch: Option<BoxFuture<'static, Finished>>,
    /// The renewal calls in progress. They bypass the pipeline, so that waiting commands cannot
    /// make leases lapse. They do not wait for each other either: during a stalled sync a renewal
    /// takes effect at once, but is answered late.
    renewals: VecDeque<BoxFuture<'static, Outcomes>>,
    is_reading: bool,
    is_delivering: bool,
    has_given_back: bool,
}

/// The result of a batch. Except for `Sends` and `Settles`, it answers the command that ran
/// alone.
enum Finished {
    Sends(Unconfirmed<Sends>),
    Settles(Resolved, Unconfirmed<Report>),
    LoggedIn(Result<Caller>),
    Opened(Box<Subscribe>, Source, Reservation),
    /// A transaction succeeded, and settled the deliveries with these numbers.
    Committed(BTreeSet<u64>),
    Other(Result<Done>),
}

/// What a batch of acks and nacks has turned out to cover.
struct Resolved {
    /// The number of each command in the pipeline, and whether it came too late.
    commands: Vec<(u64, bool)>,
    /// The command's number and the message's id for each settlement, whose tag is its index here.
    messages: Vec<(u64, Box<str>)>,
}

/// The methods that a protocol calls. Each command gets one answer, in order.
impl Session {
    pub fn hub(&self) -> &Hub {
        &self.hub
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// Adds a command to the pipeline. `bytes` is the size of the frames that it came from.
    #[inline(always)]
    pub fn submit(&mut self, command: Command, bytes: usize, answering: Answering) {
        match command {
            Command::LogIn(..) => self.is_logging_in = true,
            Command::Leave => self.stop(),
            _ => {}
        }
        self.pipeline.push(command, bytes, answering);
    }

    /// Queues the answer to a frame that needs no work or is refused, behind the earlier answers.
    pub fn answer_in_turn(&mut self, result: Result<Done>, bytes: usize, answering: Answering) {
        self.pipeline.push_answer(result, bytes, answering);
    }

    /// Takes no more frames and delivers no more. The connection ends after the last answer.
    pub fn stop(&mut self) {
        self.is_reading = false;
        self.stop_deliveries();
    }
}

/// The methods that the connection's task calls.
impl Session {
    pub(super) fn new(hub: Arc<Hub>, caller: Caller) -> Self {
        let (pipeline, unacked) = Default::default();
        Self {
            hub,
            caller,
            is_logging_in: false,
            pipeline,
            unacked,
            batch: None,
            renewals: VecDeque::new(),
            is_reading: true,
            is_delivering: true,
            has_given_back: false,
        }
    }

    pub(super) fn is_reading(&self) -> bool {
        self.is_reading
    }

    pub(super) fn has_room(&self) -> bool {
        let is_crowded =
            || self.pipeline.bytes() > FREE_BYTES && !self.caller.peer.server.bytes.has_room_for(1);
        !self.is_logging_in && self.pipeline.has_room() && !is_crowded()
    }

    pub(super) fn command_bytes(&self) -> usize {
        self.pipeline.bytes()
    }

    pub(super) fn is_over(&self) -> bool {
        !self.is_reading && self.pipeline.is_empty()
    }

    /// Returns whether the deliveries should be given back now, although the session is not over.
    /// They must not wait for another job's lock.
    pub(super) fn can_give_back_early(&self) -> bool {
        !self.has_given_back && self.pipeline.ends_after_locks(self.is_reading)
    }

    pub(super) fn stop_deliveries(&mut self) {
        self.is_delivering = false;
        self.unacked.stop_deliveries();
    }

    /// Runs commands until one has to wait or none is left, and calls `write` with each answer.
    /// If the connection has to end, as when `write` returns false, the session stops and drops the
    /// commands that are left. This then breaks, with the error that the client is yet to be told.
    pub(super) fn run_commands(
        &mut self,
        cx: &mut Context,
        mut write: impl FnMut(&Result<Done>) -> bool,
    ) -> ControlFlow<Option<Error>> {
        loop {
            if let Some(Poll::Ready(finished)) = self.batch.as_mut().map(|it| it.poll_unpin(cx)) {
                self.batch = None;
                self.finish(finished);
            }
            if let ControlFlow::Break(why) = self.pipeline.write_answers(cx, &mut write) {
                self.stop();
                self.pipeline = Pipeline::default();
                self.batch = None;
                return ControlFlow::Break(why);
            }
            if self.batch.is_some() {
                return ControlFlow::Continue(());
            }
            let Some(batch) = self.pipeline.next_batch() else { return ControlFlow::Continue(()) };
            match self.begin(batch) {
                Ok(running) => self.batch = Some(running),
                Err(refusal) => self.pipeline.answer_lone(Err(refusal)),
            }
        }
    }

    /// Updates the deliveries from how much of `output` has reached the client, and queues an ack
    /// for the [`super::Mode::Auto`] ones that have arrived. Returns whether there were any.
    pub(super) fn note_written(&mut self, output: &Output) -> bool {
        let numbers = self.unacked.note_written(output);
        let has_written = !numbers.is_empty();
        if has_written {
            self.pipeline.push_automatic(Settle { claim: Claim::Written(numbers), how: None });
        }
        has_written
    }

    /// Renews the leases that are due. Returns the latest time at which to call this again.
    pub(super) fn poll_renewal(&mut self, cx: &mut Context, now: Instant) -> Option<Instant> {
        if self.unacked.next_renewal.is_some_and(|due| due <= now) {
            if self.renewals.len() == MOST_RENEWALS {
                self.renewals.pop_front();
            }
            self.renewals.push_back(self.unacked.renew(now).run(self.hub.clone()).boxed());
        }
        self.renewals.retain_mut(|renewal| {
            let Poll::Ready(outcomes) = renewal.poll_unpin(cx) else { return true };
            // After an error the lease may still be valid, and the next renewal finds out.
            let lost =
                outcomes.iter().filter(|(_, is)| is.as_ref().is_ok_and(|is| *is != Outcome::Ok));
            for (number, _) in lost {
                self.unacked.lose(*number);
                // Poll again, since a job that has to run alone may have been waiting for this
                // delivery to end.
                cx.waker().wake_by_ref();
            }
            false
        });
        self.unacked.next_renewal
    }

    /// Settles deliveries as the connection closes: those of [`super::Mode::Auto`] if `auto` is
    /// set, or else the others. A delivery beyond the first `reached` bytes of the output costs no
    /// attempt, since the client cannot have seen it. If settling fails, the leases lapse.
    pub(super) async fn give_back(&mut self, auto: bool, was_dropped: bool, reached: u64) {
        self.has_given_back = true;
        let dropped =
            Settlement::Nack(Nack::new().unanswered().error(DROPPED).delay(Duration::ZERO));
        let settlements = self.unacked.give_back(|delivery| match delivery.is_auto {
            is_auto if is_auto != auto => None,
            true if delivery.span.end <= reached => Some(&Settlement::ACK),
            false if delivery.span.start < reached && was_dropped => Some(&dropped),
            _ => Some(&RELEASE),
        });
        settlements.run(self.hub.clone()).await;
    }

    fn begin(&mut self, batch: Batch) -> Result<BoxFuture<'static, Finished>> {
        Ok(match batch {
            Batch::Sends(stores) => {
                sends::send(self.caller.clone(), stores).map(Finished::Sends).boxed()
            }
            Batch::Settles(settles) => {
                let (resolved, settlements) = self.resolve_settles(settles);
                let hub = self.hub.clone();
                Box::pin(async move {
                    let report = settlements.run_unconfirmed(&hub, Retry::WhileUnavailable).await;
                    Finished::Settles(resolved, report)
                })
            }
            Batch::Other(Command::LogIn(given, fallback)) => self
                .caller
                .peer
                .clone()
                .log_in(given.map(|given| *given), fallback)
                .map(Finished::LoggedIn)
                .boxed(),
            Batch::Other(Command::Touch(number, progress)) => self.touch(number, progress),
            Batch::Other(Command::Commit(transaction)) => self.commit(*transaction)?,
            Batch::Other(Command::Subscribe(subscribe)) => self.subscribe(subscribe)?,
            Batch::Other(Command::Unsubscribe(which)) => self.unsubscribe(which)?,
            Batch::Other(Command::Leave) => {
                let releases = self.unacked.leave(|_| true);
                releases.run(self.hub.clone()).map(|all| Finished::Other(first_error(all))).boxed()
            }
            Batch::Other(Command::Send(..) | Command::Settle(_)) => {
                unreachable!("they have batches")
            }
        })
    }

    fn finish(&mut self, finished: Finished) {
        let result = match finished {
            Finished::Sends(Unconfirmed { answer, confirmation }) => {
                self.pipeline.answer_sends(answer);
                return self.pipeline.wait_for(confirmation);
            }
            Finished::Settles(resolved, Unconfirmed { answer, confirmation }) => {
                let Resolved { commands, messages } = resolved;
                self.unacked.is_nacking_event = false;
                let done = |is_late| Ok(if is_late { Done::Late } else { Done::Plain });
                for (number, is_late) in &commands {
                    self.pipeline.answer(*number, done(*is_late));
                }
                for (tag, outcome) in answer.outcomes {
                    self.pipeline.answer_settlement(messages[tag as usize].0, outcome);
                }
                for (tag, set_aside) in answer.set_aside {
                    let (number, id) = &messages[tag as usize];
                    self.pipeline.wait_for_lock(*number, id.clone(), set_aside);
                }
                return self.pipeline.wait_for(confirmation);
            }
            Finished::LoggedIn(caller) => {
                self.is_logging_in = false;
                caller.map(|caller| self.caller = caller).map(|()| Done::Plain)
            }
            Finished::Opened(request, source, receiver_slot) => {
                self.unacked.subscribe(&self.hub, *request, source.into(), receiver_slot);
                if !self.is_delivering {
                    self.unacked.stop_deliveries();
                }
                Ok(Done::Plain)
            }
            Finished::Committed(covered) => {
                for number in covered {
                    self.unacked.settle(number);
                }
                Ok(Done::Plain)
            }
            Finished::Other(result) => result,
        };
        self.pipeline.answer_lone(result);
    }

    /// Turns acks and nacks into broker calls. The deliveries are removed at once, which frees
    /// prefetch for new ones while the broker syncs.
    fn resolve_settles(&mut self, settles: Vec<(u64, Settle)>) -> (Resolved, Settlements) {
        let mut commands = Vec::with_capacity(settles.len());
        let mut messages = Vec::with_capacity(settles.len());
        let mut settlements = Settlements::default();
        let mut numbers = Vec::new();
        let none = BTreeSet::new();
        let mut is_nacking_event = false;
        for (command, settle) in settles {
            self.unacked.resolve(&settle.claim, &none, &mut numbers);
            let last = numbers.last().copied();
            let mut is_late = true;
            for number in numbers.drain(..) {
                let Some(delivery) = self.unacked.settle(number) else { continue };
                let how = settle.how(Some(number) == last);
                is_late = delivery.is_lost;
                if let Some(lease) = delivery.lease {
                    settlements.add(messages.len() as u64, &delivery.source, lease.receipt, how);
                    messages.push((command, delivery.id));
                    is_nacking_event |=
                        settle.is_nack() && matches!(*delivery.source, Source::Group { .. });
                }
            }
            commands.push((command, is_late));
        }
        self.unacked.is_nacking_event = is_nacking_event;
        (Resolved { commands, messages }, settlements)
    }

    fn touch(
        &mut self,
        number: u64,
        progress: Option<millpond::Json>,
    ) -> BoxFuture<'static, Finished> {
        let delivery = self
            .unacked
            .get(number)
            .filter(|delivery| delivery.can_be_settled() && !delivery.is_lost);
        let is_unknown = delivery.is_none();
        let mut extension = Settlements::default();
        if let Some(UnackedDelivery { source, lease: Some(lease), .. }) = delivery {
            extension.add(0, source, lease.receipt.clone(), &Settlement::Extend(None, progress));
        }
        let finished = move |mut outcomes: Outcomes| {
            Finished::Other(match outcomes.pop() {
                Some((_, Err(error))) => Err(error),
                Some((_, Ok(Outcome::Ok))) => Ok(Done::Plain),
                None if !is_unknown => Ok(Done::Plain),
                _ => Ok(Done::Late),
            })
        };
        extension.run(self.hub.clone()).map(finished).boxed()
    }

    /// Starts a transaction's commit. Its deliveries stay unacked unless the commit succeeds.
    fn commit(&mut self, transaction: Transaction) -> Result<BoxFuture<'static, Finished>> {
        let not_leased = || {
            let message = "the transaction settles a message that this connection no longer holds, \
                           so nothing was changed; it was settled, canceled or timed out";
            Error::new(ErrorCode::LeaseLost, message)
        };
        let mut covered = BTreeSet::new();
        let mut leases = Vec::new();
        let mut numbers = Vec::new();
        for settle in transaction.settles {
            if !self.unacked.resolve(&settle.claim, &covered, &mut numbers) {
                return Err(not_leased());
            }
            let last = numbers.last().copied();
            for number in numbers.drain(..) {
                covered.insert(number);
                let delivery = self
                    .unacked
                    .get(number)
                    .filter(|delivery| !delivery.is_lost)
                    .ok_or_else(not_leased)?;
                if let Some(lease) = &delivery.lease {
                    let how = settle.how(Some(number) == last).clone();
                    leases.push((delivery.source.clone(), lease.receipt.clone(), how));
                }
            }
        }
        let running =
            Atomic::new(transaction.sends, leases)?.run(self.caller.clone(), self.hub.clone());
        let finished = |result| match result {
            Ok(()) => Finished::Committed(covered),
            Err(error) => Finished::Other(Err(error)),
        };
        Ok(running.map(finished).boxed())
    }

    fn subscribe(&mut self, request: Box<Subscribe>) -> Result<BoxFuture<'static, Finished>> {
        self.unacked.check_room_for(&request.name)?;
        let caller = self.caller.clone();
        let server = &self.caller.peer.server;
        if !server.bytes.has_room_for(1) {
            return Err(server.bytes.refuse());
        }
        let receiver_slot = server.receivers.take(1)?;
        Ok(Box::pin(async move {
            match Source::open(&caller, request.target.clone()).await {
                Ok(source) => Finished::Opened(request, source, receiver_slot),
                Err(error) => Finished::Other(Err(error)),
            }
        }))
    }

    fn unsubscribe(&mut self, which: Unsubscribe) -> Result<BoxFuture<'static, Finished>> {
        let (source, releases) = self.unacked.unsubscribe(&which)?;
        let hub = self.hub.clone();
        let caller = self.caller.clone();
        let unsubscribing = async move {
            first_error(releases.run(hub).await)?;
            if let (Unsubscribe::AndDeleteGroup(_), Source::Group { topic, group, .. }) =
                (which, &*source)
            {
                caller.call(DeleteGroup::new(topic, group)).await?;
            }
            Ok(Done::Plain)
        };
        Ok(unsubscribing.map(Finished::Other).boxed())
    }
}

fn first_error(outcomes: Outcomes) -> Result<Done> {
    outcomes.into_iter().try_for_each(|(_, outcome)| outcome.map(drop)).map(|()| Done::Plain)
}
