//! The random calls on queues.

use std::time::Duration;

use millpond::internals::*;
use millpond::*;
use millpond_core::moving::{Destination, Moved};
use millpond_core::operations::MoveDead;
use millpond_core::{Batching, Settlement};

use crate::history::{History, Step, TICK, said};

const STATES: [State; 6] =
    [State::Ready, State::Leased, State::Scheduled, State::Dead, State::Done, State::Canceled];

impl History {
    pub async fn call_on_queue(&mut self) -> Step {
        let queue = if self.one_in(6) { &self.queues[1] } else { &self.queues[0] }.clone();
        let broker = self.broker.clone();
        match self.random.u8(..100) {
            0..22 => self.commit(queue).await,
            22..46 => self.receive(queue).await,
            46..70 => self.settle().await,
            70..74 => self.configure(queue).await,
            74..78 => {
                let (queue, ids) = self.some_ids();
                said(format!("cancel {queue} {ids:?}"), broker.cancel(&queue, ids).await)
            }
            78..82 => {
                let (queue, ids) = self.some_ids();
                let errors = [Redrive::Error("e".into()), Redrive::ExactError("bad".into())];
                let which = self.pick(&[&errors[..], &[Redrive::Ids(ids), Redrive::All]].concat());
                said(format!("redrive {queue} {which:?}"), broker.redrive(&queue, which).await)
            }
            82..84 => {
                let which =
                    if self.one_in(6) { Purge::All } else { Purge::State(self.pick(&STATES)) };
                said(format!("purge {queue} {which:?}"), broker.purge(&queue, which).await)
            }
            84 if self.one_in(3) => {
                said(format!("delete {queue}"), broker.delete_queue(&queue).await)
            }
            84 => said(format!("pause {queue}"), broker.pause(&queue).await),
            85..87 => said(format!("resume {queue}"), broker.resume(&queue).await),
            87..90 => said(format!("queue {queue}"), broker.queue(&queue).await),
            90 => said(format!("errors {queue}"), broker.errors(&queue).await),
            91..96 => {
                let (queue, ids) = self.some_ids();
                said(format!("message {queue} {}", ids[0]), broker.message(&queue, &ids[0]).await)
            }
            _ => {
                let filter = match self.random.u8(..4) {
                    0 => Filter::new().state(self.pick(&STATES)),
                    1 => Filter::new().key("k"),
                    2 => Filter::new().error("e"),
                    _ => Filter::new(),
                };
                let limit = self.pick(&[2, 100]);
                self.list(queue, filter.limit(limit)).await
            }
        }
    }

    pub async fn configure(&mut self, queue: String) -> Step {
        let mut change = SettingsChange::new();
        for _ in 0..self.random.u8(1..5) {
            let count = self.pick(&[1.into(), 2.into(), 3.into(), Limit::Unlimited]);
            let rate = Rate::new(self.random.u64(1..4), self.length(1..=4));
            let rate = if self.one_in(4) { Limit::Unlimited } else { rate.into() };
            let wait = self.length(0..=3);
            change = match self.random.u8(..14) {
                0 => change.lease(self.length_limit(1..=5)),
                1 => change.timeout(self.length_limit(1..=6)),
                2 => change.max_attempts(self.random.u32(1..4)),
                3 | 4 => change.backoff(wait, wait),
                5 => change.dedupe_window(self.length(0..=6)),
                6 | 7 => change.keep_finished(self.length_limit(0..=6)),
                8 => change.keep_dead(self.length_limit(0..=6)),
                9 => change.max_messages(self.random.u64(3..12)),
                10 => change.concurrency(count),
                11 => change.key_concurrency(count),
                12 => change.rate(rate),
                _ => change.key_rate(rate),
            };
        }
        if self.has_protocol_rules {
            change = match self.random.u8(..6) {
                0 => change.delay(self.length(0..=2)),
                1 | 2 => change.ttl(self.length_limit(2..=12)),
                _ if !self.has_shares => change,
                3 => change.key_share(self.pick(&[1.into(), 2.into(), Limit::Unlimited])),
                4 => change.key_share(self.random.u64(1..3)).key_concurrency(Limit::Unlimited),
                _ => change,
            };
        }
        let call = format!("configure {queue} {}", serde_json::json!(change));
        said(call, self.broker.configure(&queue, change).await)
    }

    fn message(&mut self) -> NewMessage {
        let mut message = NewMessage::new(format!("{}", self.ids.len()));
        if self.random.u8(..100) < self.keyed {
            message = message.key(self.pick(&["k", "k", "l"]));
        }
        for _ in 0..self.pick(&[0, 1, 1, 2]) {
            message = match self.random.u8(..10) {
                0..3 => message.id(self.pick(&["x", "y", "z"])),
                3 | 4 => message.priority(self.random.u32(..3)),
                5 => message.delay(self.length(0..=4)),
                6 => message.deliver_at(self.now + self.length(0..=4)),
                7 => message.ttl(self.length(1..=6)),
                8 => message.max_attempts(self.pick(&[1.into(), 2.into(), Limit::Unlimited])),
                _ => message.lease(self.length_limit(1..=4)),
            };
        }
        if self.has_protocol_rules && message.chosen_id().is_none() && self.one_in(4) {
            return message.dedupe_key(self.pick(&["d", "e"]));
        }
        if self.has_ties { self.tie(message) } else { message }
    }

    /// Sends messages, and now and then settles leases in the same step.
    async fn commit(&mut self, queue: String) -> Step {
        let messages: Vec<_> = (0..self.random.u8(1..4)).map(|_| self.message()).collect();
        let mut commit = Commit::new().send_batch(&queue, messages);
        if self.has_protocol_rules && self.one_in(2) {
            commit = commit.needing_queues();
        }
        if let Some((from, receipts)) =
            self.some_of(&self.receipts.clone()).filter(|_| self.one_in(4))
        {
            for receipt in receipts {
                commit = match self.one_in(3) {
                    true => commit.nack(&from, receipt, self.nack()),
                    false => commit.ack(&from, receipt),
                };
            }
            commit = if self.one_in(3) { commit.late() } else { commit };
        }
        let call = format!("{commit:?}");
        let is_unspecified = commit
            .parts()
            .settlements
            .iter()
            .any(|(_, receipt, _)| self.outlived.contains(receipt));
        let answer = self.broker.commit(commit).await;
        for sent in answer.iter().flatten().filter(|sent| !sent.duplicate) {
            self.note_stored(&queue, &sent.id);
        }
        self.ids.extend(answer.iter().flatten().map(|sent| (queue.clone(), sent.id.clone())));
        let (call, answer) = said(call, answer);
        // `settle` says why these two are not told apart.
        (
            call,
            if is_unspecified {
                answer.replace("its message is gone", "it is over")
            } else {
                answer
            },
        )
    }

    /// Moves a message to the other queue. It picks a dead one if there is any.
    pub async fn move_dead(&mut self) -> Step {
        let (from, mut ids) = self.some_ids();
        let dead = self.broker.messages(&from, Filter::new().state(State::Dead)).await;
        let id =
            dead.ok().and_then(|mut dead| dead.items.pop()).map_or(ids.remove(0), |job| job.id);
        let to = self.queues[usize::from(from == self.queues[0])].clone();
        let new_id = self.pick(&["m", "n", "o"]);
        let message = self.message().id(new_id);
        let call = format!("move {from} {id} to {to} as {message:?}");
        let destination = Destination::new(&to, message);
        let answer = self.broker.call(MoveDead::new(&from, &id, destination)).await;
        if answer == Ok(Moved::Done) {
            self.note_stored(&to, new_id);
            self.ids.push((to, new_id.into()));
        }
        said(call, answer)
    }

    /// Notes that a new message has this id, so that the receipts of an earlier one are outlived.
    fn note_stored(&mut self, queue: &str, stored_id: &str) {
        let earlier = self.delivered.iter().filter(|(receipt, id)| {
            *id == stored_id && self.receipts.contains(&(queue.into(), receipt.clone()))
        });
        self.outlived.extend(earlier.map(|(receipt, _)| receipt.clone()));
    }

    async fn receive(&mut self, queue: String) -> Step {
        let mut request = Receive::new().max(self.pick(&[1, 1, 2, 5]));
        if self.one_in(4) {
            request = request.lease(self.length_limit(1..=4)).worker("w");
        }
        if self.has_protocol_rules {
            request = request.batching(self.pick(&[Batching::Mixed, Batching::Runs]));
            if !self.has_shares && self.one_in(5) {
                request = request.lease_even_zero(Duration::ZERO);
                self.has_taken_zero_lease = true;
            }
        }
        let call = format!("receive {queue} {request:?}");
        let answer = self.broker.receive(&queue, request).await;
        for job in answer.iter().flatten() {
            self.note_delivered(&queue, job);
        }
        said(call, answer)
    }

    pub fn note_delivered(&mut self, queue: &str, job: &Delivery) {
        self.receipts.push((queue.into(), job.receipt.clone()));
        self.delivered.push((job.receipt.clone(), job.id.clone()));
    }

    async fn settle(&mut self) -> Step {
        let mut how = self.settlement();
        if let Settlement::Ack(json) | Settlement::Extend(_, json) = &mut how {
            *json = self.json();
        }
        let (queue, claims) = match self.some_of(&self.receipts.clone()) {
            Some((queue, receipts)) if !self.one_in(8) => (queue, self.claims(receipts)),
            _ => {
                let (queue, ids) = self.some_ids();
                (queue, Claims::Ids(ids))
            }
        };
        // A lease that lapsed and went on has no old place in the queue to be released to. The
        // embedded engine uses the place that the lapse gave it, and PostgreSQL the front, since it
        // cannot put a row in the middle. So such a release gets a delay.
        let may_have_lapsed = claims.texts().iter().any(|claim| self.extended_late.contains(claim));
        if how == Settlement::Release(Duration::ZERO) && may_have_lapsed {
            how = Settlement::Release(TICK);
        }
        let is_late_extension =
            matches!((&claims, &how), (Claims::Late(_), Settlement::Extend(..)));
        let call = format!("settle {queue} {claims:?} {how:?}");
        let mut answer = self.broker.settle(&queue, claims.clone(), how).await;
        for (outcome, claim) in answer.iter_mut().flatten().zip(claims.texts()) {
            if *outcome == Outcome::Ok && is_late_extension {
                self.extended_late.push(claim.clone());
            }
            // Once a message's id has been used again, its receipts are refused as either gone or
            // lost. Neither engine can always tell them from stale receipts of the new message,
            // since that would take another field in every message.
            if *outcome == Outcome::Gone && self.outlived.contains(claim) {
                *outcome = Outcome::LeaseLost;
            }
        }
        said(call, answer)
    }

    pub fn claims(&mut self, receipts: Vec<String>) -> Claims {
        if self.one_in(3) { Claims::Late(receipts) } else { Claims::Receipts(receipts) }
    }

    pub fn settlement(&mut self) -> Settlement {
        match self.random.u8(..10) {
            0..3 => Settlement::ACK,
            3..6 => Settlement::Nack(self.nack()),
            6 => Settlement::Release(Duration::ZERO),
            7 => Settlement::Release(self.length(0..=3)),
            8 => Settlement::Extend(None, None),
            _ => Settlement::Extend(Some(self.length_limit(1..=5)), None),
        }
    }

    fn nack(&mut self) -> Nack {
        let nack = self.pick(&[Nack::new(), Nack::new().error("bad"), Nack::new().error("worse")]);
        match self.random.u8(..8) {
            0 | 1 => nack.dead(),
            2 => nack.retry_past_limit(),
            3 | 4 => nack.delay(self.length(0..=3)),
            5 => nack.unanswered(),
            _ => nack,
        }
    }

    pub fn some_ids(&mut self) -> (String, Vec<String>) {
        self.some_of(&self.ids.clone()).unwrap_or((self.queues[0].clone(), vec!["x".into()]))
    }

    pub async fn list_all(&self, queue: String) -> Step {
        self.list(queue, Filter::new()).await
    }

    /// Reads all the pages of a listing, since each engine has its own way to say where one ends.
    async fn list(&self, queue: String, filter: Filter) -> Step {
        let page = |after: Option<String>| {
            self.broker.messages(&queue, after.into_iter().fold(filter.clone(), Filter::after))
        };
        said(format!("messages {queue} {filter:?}"), Page::all(page).await)
    }
}
