//! The request and the reply of the route that settles jobs and receives from several queues.

use serde::{Deserialize, Serialize};

use super::MessageJson;
use super::api::{CommitAck, CommitNack, ReceiveRequest, nack, replies, requests};
use super::values::{Batch, Delay, Length, Span};
use crate::internal::*;
use crate::{Error, ErrorCode, Exchange, Exchanged, Json, Outcome, Result, Settled, Settlement};

requests! {
    #[cfg_attr(feature = "openapi", schema(example = json!({"queues": ["emails", "reports"], "max": 10})))]
    pub struct ExchangeRequest {
        /// Up to 100 queues to receive from.
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        queues: Batch<String>,
        /// The most messages to return: 1 by default, and up to 10,000. With 0 it only settles.
        max: Option<usize>,
        /// How long to wait for the first message. 0 by default.
        wait: Option<Span>,
        /// Overrides the lease of the messages and of the queues.
        lease: Option<Length>,
        /// A name to show on the leased messages.
        worker: Option<String>,
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<CommitAck>>))]
        ack: Option<Batch<CommitAck>>,
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<CommitNack>>))]
        nack: Option<Batch<CommitNack>>,
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<ExchangeRelease>>))]
        release: Option<Batch<ExchangeRelease>>,
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<ExchangeExtend>>))]
        extend: Option<Batch<ExchangeExtend>>,
        /// The receipts still count after their leases have lapsed, until another attempt begins.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        late: bool,
    }

    pub struct ExchangeRelease {
        queue: String,
        receipt: String,
        delay: Option<Delay>,
    }

    pub struct ExchangeExtend {
        queue: String,
        receipt: String,
        lease: Option<Length>,
        progress: Option<Json>,
    }
}

replies! {
    pub struct ExchangeReply<'a> {
        /// The leased messages, each with its `queue`.
        messages: Vec<MessageJson<'a>>,
        results: ExchangeResults,
        /// For each entry of `extend`, how long its lease now has, or null if it was refused.
        remaining: Vec<Option<Length>>,
    }

    /// The outcome for each entry of the request's list of the same name.
    pub struct ExchangeResults {
        ack: Vec<Outcome>,
        nack: Vec<Outcome>,
        release: Vec<Outcome>,
        extend: Vec<Outcome>,
    }
}

/// For each of an exchange's settlements, which of the four lists has it: 0 for `ack`, up to 3 for
/// `extend`.
pub struct Lists(Vec<usize>);

impl Lists {
    pub fn of(exchange: &Exchange) -> Self {
        let list = |(.., how): &(_, _, Settlement)| match how {
            Settlement::Ack(_) => 0,
            Settlement::Nack(_) => 1,
            Settlement::Release(_) => 2,
            Settlement::Extend(..) => 3,
        };
        Self(exchange.parts().settlements.iter().map(list).collect())
    }
}

impl ExchangeRequest {
    pub fn new(exchange: Exchange) -> Self {
        let ExchangeParts { queues, receive, settlements, is_late } = exchange.into_parts();
        let ReceiveRequest { max, wait, lease, worker } = ReceiveRequest::new(receive);
        let queues = Batch(queues);
        let mut all = Self { queues, max, wait, lease, worker, late: is_late, ..Self::default() };
        for (queue, receipt, how) in settlements {
            match how {
                Settlement::Ack(result) => add(&mut all.ack, CommitAck { queue, receipt, result }),
                Settlement::Nack(nack) => add(&mut all.nack, CommitNack::new(queue, receipt, nack)),
                Settlement::Release(delay) => {
                    let delay = Some(Delay(delay));
                    add(&mut all.release, ExchangeRelease { queue, receipt, delay })
                }
                Settlement::Extend(lease, progress) => {
                    let lease = lease.map(Length);
                    add(&mut all.extend, ExchangeExtend { queue, receipt, lease, progress })
                }
            }
        }
        all
    }

    pub fn into_exchange(self) -> Exchange {
        let Self { max, wait, lease, worker, .. } = self;
        let receive = ReceiveRequest { max, wait, lease, worker }.into_receive();
        let mut all = Exchange::new(self.queues.0, receive);
        for CommitAck { queue, receipt, result } in self.ack.unwrap_or_default().0 {
            all = all.ack(&queue, receipt, result);
        }
        for CommitNack { queue, receipt, delay, error, dead } in self.nack.unwrap_or_default().0 {
            all = all.nack(&queue, receipt, nack(delay, error, dead));
        }
        for ExchangeRelease { queue, receipt, delay } in self.release.unwrap_or_default().0 {
            all = all.release(&queue, receipt, delay.unwrap_or_default().0);
        }
        for ExchangeExtend { queue, receipt, lease, progress } in self.extend.unwrap_or_default().0
        {
            all = all.extend(&queue, receipt, lease.map(|lease| lease.0), progress);
        }
        if self.late { all.late() } else { all }
    }
}

fn add<T>(list: &mut Option<Batch<T>>, item: T) {
    list.get_or_insert_default().0.push(item);
}

impl<'a> ExchangeReply<'a> {
    pub fn new(answer: &'a Exchanged, lists: &Lists) -> Self {
        let of_list = |wanted| {
            let all = answer.settled.iter().zip(&lists.0);
            all.filter(move |(_, list)| **list == wanted).map(|(settled, _)| settled)
        };
        let [ack, nack, release, extend] =
            [0, 1, 2, 3].map(|list| of_list(list).map(|settled| settled.outcome).collect());
        let messages = answer.messages.iter().map(|(queue, job)| MessageJson::of_queue(queue, job));
        Self {
            messages: messages.collect(),
            results: ExchangeResults { ack, nack, release, extend },
            remaining: of_list(3).map(|settled| settled.remaining.map(Length)).collect(),
        }
    }

    pub fn into_answer(self, lists: &Lists) -> Result<Exchanged> {
        let ExchangeResults { ack, nack, release, extend } = self.results;
        let mut outcomes = [ack, nack, release, extend].map(Vec::into_iter);
        let mut remaining = self.remaining.into_iter();
        let settled = lists.0.iter().map(|&list| {
            let remaining = (list == 3).then(|| remaining.next()?).flatten();
            Some(Settled::new(outcomes[list].next()?, remaining.map(|length| length.0)))
        });
        let incomplete = || Error::new(ErrorCode::Unavailable, "the server's answer is incomplete");
        let messages = self.messages.into_iter().map(MessageJson::into_queue_and_delivery);
        Ok(Exchanged {
            settled: settled.collect::<Option<_>>().ok_or_else(incomplete)?,
            messages: messages.collect::<Result<_>>()?,
        })
    }
}
