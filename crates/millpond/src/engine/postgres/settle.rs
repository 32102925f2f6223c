//! Ack, nack, release and extend.

use std::iter::repeat_n;
use std::sync::Arc;

use millpond_core::Settlement;
use millpond_core::internal::*;

use super::Database;
use super::batcher::{self, Batch, Batcher};
use super::columns::{SettlementColumns, duration, storable};
use super::statement::{Failure, LockTimeout, value};
use super::vitals::age;
use crate::{Claims, Json, Limit, Outcome, Result, Settled};

pub struct Settling;

/// What settlements must have in common to share a statement.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SettleKey {
    queue: String,
    are_ids: bool,
    is_late: bool,
    how: SettlementColumns,
}

impl Batch for Settling {
    type Key = SettleKey;
    /// The receipts or ids, and the result or the progress of each.
    type Call = (Vec<String>, Option<Json>);
    type Answer = Vec<Settled>;

    fn batcher(database: &Database) -> &Batcher<Self> {
        &database.settlements
    }

    fn size((claims, json): &Self::Call) -> (usize, usize) {
        (claims.len(), claims.len() * json.as_ref().map_or(0, |json| json.as_str().len()))
    }

    async fn run(
        database: &Arc<Database>,
        SettleKey { queue, are_ids, is_late, how }: &SettleKey,
        calls: &[Self::Call],
        LockTimeout(lock_timeout): LockTimeout,
    ) -> Result<Vec<Vec<Settled>>, Failure> {
        let claims: Vec<_> =
            calls.iter().flat_map(|(claims, _)| claims).map(|it| storable(it)).collect();
        let texts = calls
            .iter()
            .flat_map(|(claims, json)| repeat_n(json.as_ref().map(Json::as_str), claims.len()));
        let texts: Option<Vec<_>> =
            calls.iter().any(|(_, json)| json.is_some()).then(|| texts.collect());
        let bytes = calls.iter().map(|call| Self::size(call).1).sum();
        let sql = "select * from millpond._call_settle($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)";
        let SettlementColumns { action, length, error, is_dead } = how;
        let rows = database
            .pool
            .run_storing(
                bytes,
                sql,
                &[
                    &lock_timeout,
                    queue,
                    &claims,
                    are_ids,
                    action,
                    length,
                    error,
                    is_dead,
                    is_late,
                    &texts,
                ],
            )
            .await?;
        let outcomes: Vec<_> = value::<Vec<_>>(&rows)?.into_iter().map(outcome).collect();
        if let Some(ages) = rows[0].get::<_, Option<Vec<_>>>(2)
            && outcomes.contains(&Outcome::Ok)
        {
            let settled = ages.into_iter().zip(&outcomes).filter(|(_, is)| **is == Outcome::Ok);
            database.seen.note(queue, |seen| {
                for (ran, _) in settled {
                    seen.note_settlement(*action == "ack", age(ran));
                }
            });
        }
        let mut remaining = rows[0].get::<_, Option<Vec<Option<i64>>>>(3).into_iter().flatten();
        let length = |millis| if millis < 0 { Limit::Unlimited } else { duration(millis).into() };
        let mut outcomes =
            outcomes.into_iter().map(|it| Settled::new(it, remaining.next().flatten().map(length)));
        if rows[0].get(1) {
            database.waiters.wake_queue(queue);
        }
        Ok(calls.iter().map(|(claims, _)| outcomes.by_ref().take(claims.len()).collect()).collect())
    }
}

pub fn outcome(name: &str) -> Outcome {
    match name {
        "ok" => Outcome::Ok,
        "gone" => Outcome::Gone,
        _ => Outcome::LeaseLost,
    }
}

impl Database {
    pub async fn settle(
        self: &Arc<Self>,
        queue: &str,
        claims: Claims,
        how: &Settlement,
    ) -> Result<Vec<Settled>> {
        let is_late = matches!(claims, Claims::Late(_));
        let (are_ids, claims) = claims.into_parts();
        let key = SettleKey { queue: queue.into(), are_ids, is_late, how: how.into() };
        batcher::submit::<Settling>(self, key, (claims, how.json().cloned())).await
    }
}
