//! The random calls on what jobs remember, and on the bundles that tie them together.

use std::time::Duration;

use millpond::internals::*;
use millpond::*;

use crate::history::{History, Step, said};

impl History {
    pub async fn call_on_job(&mut self) -> Step {
        let broker = self.broker.clone();
        let bundle = self.bundle();
        match self.random.u8(..20) {
            0..3 => said(format!("bundle {bundle}"), broker.bundle(&bundle).await),
            3..5 => self.list_results(bundle).await,
            5 => said(format!("cancel_bundle {bundle}"), broker.cancel_bundle(&bundle).await),
            6..9 => {
                let (queue, ids) = self.some_ids();
                said(format!("retry {queue} {}", ids[0]), broker.retry(&queue, &ids[0]).await)
            }
            9..12 => self.configure_keeping().await,
            12..15 => {
                let (queue, ids) = self.some_ids();
                let job = broker.wait_for(&queue, &ids[0], Duration::ZERO).await;
                said(format!("wait_for {queue} {}", ids[0]), job)
            }
            _ => self.exchange().await,
        }
    }

    fn bundle(&mut self) -> String {
        let index = self.pick(&[0, 0, 1]);
        self.bundles[index].clone()
    }

    /// Gives a message some of the options that tie it to other jobs.
    pub fn tie(&mut self, mut message: NewMessage) -> NewMessage {
        for _ in 0..self.pick(&[0, 1, 1, 1, 2]) {
            let wait = self.length(0..=3);
            message = match self.random.u8(..14) {
                0..6 => message.bundle(self.bundle()),
                6 | 7 => message.after(self.bundle()),
                8 => message.after(self.bundle()).after_any(),
                9 | 10 => message.key("k").replace(),
                11 => message.key("k").replace().delay(wait).max_delay(self.length(1..=4)),
                12 => message.timeout(self.length_limit(1..=4)),
                _ => message.backoff(wait, wait),
            };
        }
        message
    }

    /// Returns a result or a progress, or now and then none.
    pub fn json(&mut self) -> Option<Json> {
        (self.has_ties && !self.one_in(3)).then(|| self.receipts.len().to_string().parse().unwrap())
    }

    async fn configure_keeping(&mut self) -> Step {
        let [queue, other] = self.queues.clone();
        let change = match self.random.u8(..4) {
            0 => SettingsChange::new().keep_results(self.length_limit(0..=6)),
            1 => SettingsChange::new().dead_letter_queue((!self.one_in(4)).then_some(&*other)),
            _ => SettingsChange::new().keep_last(self.pick(&[0, 1, 2, 1000])),
        };
        let call = format!("configure {queue} {}", serde_json::json!(change));
        said(call, self.broker.configure(&queue, change).await)
    }

    /// Acks some jobs and leases the next. It names one queue, since several are asked in a random
    /// order.
    async fn exchange(&mut self) -> Step {
        let queue = self.pick(&self.queues.clone());
        let mut exchange = Exchange::new([&queue], Receive::new().max(self.random.usize(..3)));
        if let Some((from, receipts)) = self.some_of(&self.receipts.clone()) {
            // `settle` says why an outlived receipt has no one answer.
            for receipt in receipts {
                if !self.outlived.contains(&receipt) {
                    exchange = exchange.ack(&from, receipt, self.json());
                }
            }
        }
        let call = format!("{exchange:?}");
        let answer = self.broker.exchange(exchange).await;
        for (queue, job) in answer.iter().flat_map(|answer| &answer.messages) {
            self.note_delivered(queue, job);
        }
        said(call, answer)
    }

    /// Reads all the pages, since each engine has its own way to say where one ends.
    async fn list_results(&self, bundle: String) -> Step {
        let name = &bundle;
        let page = |after: Option<String>| async move {
            self.broker.bundle_results(name, after.as_deref(), 2).await
        };
        said(format!("bundle_results {bundle}"), Page::all(page).await)
    }
}
