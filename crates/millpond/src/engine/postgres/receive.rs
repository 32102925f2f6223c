//! Receiving from queues, and turning statements' rows into messages.

use std::sync::Arc;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::{Batching, Settlement};
use tokio_postgres::Row;

use super::Database;
use super::allowance::{Allowance, LOCK_TIMEOUT, Size};
use super::batcher::{self, Batch, Batcher};
use super::columns::{MessageRow, millis, overriding};
use super::statement::{Failure, Kind};
use super::tasks::spawn_clean_up;
use super::vitals::age;
use super::waiters::Subject;
use crate::engine::{IfLocked, Stop};
use crate::{Delivery, Message, Receive, Result};

const DELIVER: &str = "select * from millpond._call_deliver($1, $2, $3, $4, $5, $6, $7, $8, $9)";
/// How long a receive keeps trying for a queue's gate, the lock for its keys and limits. If an
/// application's transaction keeps the gate for longer, the receive gets nothing.
const GATE_PATIENCE: Duration = Duration::from_secs(1);

/// Reads a message from a row of the SQL type `_message`.
pub fn message_from(row: &Row) -> Result<Message> {
    let stored = MessageRow {
        id: row.get(0),
        state: row.get(1),
        body: row.get(2),
        content_type: row.get(4),
        headers: row.get(5),
        priority: row.get(6),
        key: row.get(7),
        attempts: row.get(8),
        max_attempts: row.get(9),
        lease: row.get(10),
        created_at: row.get(11),
        at: row.get(12),
        expires_at: row.get(13),
        last_error: row.get(14),
        worker: row.get(15),
        leased_at: row.get(16),
        extensions: row.get(17),
        was_released: row.get(18),
        is_unanswered: row.get(21),
        extra: row.get(25),
        story: row.get(26),
        progress: row.get(27),
        result: row.get(28),
    };
    stored.into_message()
}

pub fn receipt_from(row: &Row) -> Option<&str> {
    row.get(19)
}

pub fn delivery_from(row: &Row) -> Result<Delivery> {
    let mut delivery =
        Delivery::new(message_from(row)?, receipt_from(row).unwrap_or_default().into());
    let timeout = row.get::<_, Option<i64>>(23).map(|millis| Duration::from_millis(millis as u64));
    delivery.put_under(timeout, row.get(24));
    Ok(delivery)
}

pub struct Receiving;

/// What receives must have in common to share a statement.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ReceiveKey {
    queue: String,
    lease: Option<i64>,
    lease_if_endless: Option<i64>,
    creates: bool,
    batching: Batching,
}

impl Batch for Receiving {
    type Key = ReceiveKey;
    type Call = Receive;
    type Answer = UnseenDeliveries;

    fn batcher(database: &Database) -> &Batcher<Self> {
        &database.receives
    }

    fn size(request: &Receive) -> Size {
        Size { messages: request.parts().max, bytes: 0 }
    }

    async fn run(
        database: &Arc<Database>,
        ReceiveKey { queue, lease, lease_if_endless, creates, batching }: &ReceiveKey,
        requests: &[Receive],
        allowance: Allowance,
    ) -> Result<Vec<UnseenDeliveries>, Failure> {
        let mut wanted = 0;
        let mut firsts = Vec::new();
        for request in requests {
            firsts.push(wanted as i32 + 1);
            wanted += request.parts().max as i64;
        }
        let workers: Vec<_> =
            requests.iter().map(|request| request.parts().worker.as_deref()).collect();
        let batching_name = match batching {
            Batching::SuspectsAlone => "suspects_alone",
            Batching::Mixed => "mixed",
            Batching::Runs => "runs",
        };
        let parameters = [
            LOCK_TIMEOUT as _,
            queue as _,
            creates as _,
            &wanted as _,
            lease as _,
            lease_if_endless as _,
            &firsts as _,
            &workers as _,
            &batching_name as _,
        ];
        // All receives of a queue need the same gate, so none would gain by running alone.
        let allowance = allowance.with_patience(GATE_PATIENCE);
        let rows = match database.pool.run_with(allowance, DELIVER, &parameters).await {
            Err(Failure { kind: Kind::LockedOut, .. }) => Vec::new(),
            rows => rows?,
        };
        database.seen.note_receive(queue);
        if !rows.is_empty() {
            let waits = rows.iter().filter_map(|row| age(row.get(20)));
            database.seen.note(queue, |seen| {
                for wait in waits {
                    seen.note_delivery(wait);
                }
            });
        }
        let deliveries: Vec<_> = rows.iter().map(delivery_from).collect::<Result<_>>()?;
        let goes_alone = |job: &Delivery| job.is_suspect && *batching == Batching::SuspectsAlone;
        // Under a `key_share`, a delivery with a key makes room for that key's next message.
        let makes_room = |row: &Row| row.get::<_, Option<bool>>(29) == Some(true);
        if rows.len() as i64 == wanted
            || deliveries.iter().any(goes_alone)
            || rows.iter().any(makes_room)
        {
            // The queue may have more messages, so wake the next waiter.
            database.waiters.wake(&Subject::Queue(queue.clone()));
        }
        let mut dealt = deliveries
            .into_iter()
            .zip(rows.iter().map(|row| row.get::<_, Option<i64>>(22)))
            .peekable();
        let shares = requests.iter().map(|request| {
            let mut share = Vec::from_iter(dealt.next());
            while share.len() < request.parts().max
                && share.first().is_some_and(|(first, _)| !goes_alone(first))
                && let Some(next) = dealt.next_if(|(next, _)| !goes_alone(next))
            {
                share.push(next);
            }
            let (deliveries, schemas) = share.into_iter().unzip();
            UnseenDeliveries {
                database: database.clone(),
                queue: queue.clone(),
                deliveries,
                schemas,
            }
        });
        Ok(shares.collect())
    }
}

/// Leased messages that no worker has seen yet. Dropping this releases them, so they lose no
/// attempt if the caller leaves.
pub struct UnseenDeliveries {
    database: Arc<Database>,
    queue: String,
    deliveries: Vec<Delivery>,
    /// For each message that SQL sent, the serial number of the schema that it has yet to be
    /// checked against.
    schemas: Vec<Option<i64>>,
}

impl Drop for UnseenDeliveries {
    fn drop(&mut self) {
        // If the release fails, the leases lapse.
        if !self.deliveries.is_empty() {
            let receipts = self.deliveries.drain(..).map(|delivery| delivery.receipt).into();
            let database = self.database.clone();
            let queue = self.queue.clone();
            let release = Settlement::Release(Duration::ZERO);
            spawn_clean_up(async move {
                database.settle(&queue, receipts, &release, IfLocked::Wait).await
            });
        }
    }
}

impl Database {
    /// Receives messages, and waits for some if the request says so. `stop` ends only the wait: a
    /// statement that has begun runs to its end.
    pub async fn receive(
        self: &Arc<Self>,
        queue: &str,
        request: Receive,
        mut stop: Stop<'_>,
    ) -> Result<Vec<Delivery>> {
        let lease = overriding(request.parts().lease);
        let lease_if_endless = request.parts().lease_if_endless.map(millis);
        let batching = request.parts().batching;
        let waiter = self.waiters.join(request.parts().wait, || Subject::Queue(queue.into()));
        // Waiting must not bring back a queue that was deleted meanwhile.
        let mut creates = request.parts().creates;
        loop {
            let source =
                ReceiveKey { queue: queue.into(), lease, lease_if_endless, creates, batching };
            let unseen = batcher::submit::<Receiving>(self, source, request.clone()).await;
            let mut unseen = unseen.inspect_err(|_| waiter.pass_on())?;
            if unseen.schemas.iter().any(Option::is_some) {
                self.refuse_mismatches(queue, &mut unseen.deliveries, &unseen.schemas).await?;
                if unseen.deliveries.is_empty() {
                    continue;
                }
            }
            let deliveries = std::mem::take(&mut unseen.deliveries);
            if !deliveries.is_empty() || !waiter.wait_unless(stop.as_mut()).await {
                return Ok(deliveries);
            }
            creates = false;
        }
    }
}
