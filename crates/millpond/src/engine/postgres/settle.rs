//! Ack, nack, release and extend.

use std::sync::Arc;

use millpond_core::Settlement;
use millpond_core::internal::*;

use super::Database;
use super::batcher::{self, Batch, Batcher};
use super::columns::{SettlementColumns, storable};
use super::statement::{Failure, LockTimeout, value};
use super::vitals::age;
use crate::{Claims, Outcome, Result};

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
    type Call = Vec<String>;
    type Answer = Vec<Outcome>;

    fn batcher(database: &Database) -> &Batcher<Self> {
        &database.settlements
    }

    fn size(claims: &Vec<String>) -> (usize, usize) {
        (claims.len(), 0)
    }

    async fn run(
        database: &Arc<Database>,
        SettleKey { queue, are_ids, is_late, how }: &SettleKey,
        calls: &[Vec<String>],
        LockTimeout(lock_timeout): LockTimeout,
    ) -> Result<Vec<Vec<Outcome>>, Failure> {
        let claims: Vec<_> = calls.iter().flatten().map(|claim| storable(claim)).collect();
        let sql = "select * from millpond._call_settle($1, $2, $3, $4, $5, $6, $7, $8, $9)";
        let SettlementColumns { action, length, error, is_dead } = how;
        let rows = database
            .pool
            .run(
                sql,
                &[&lock_timeout, queue, &claims, are_ids, action, length, error, is_dead, is_late],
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
        let mut outcomes = outcomes.into_iter();
        if rows[0].get(1) {
            database.waiters.wake_queue(queue);
        }
        Ok(calls.iter().map(|claims| outcomes.by_ref().take(claims.len()).collect()).collect())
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
    ) -> Result<Vec<Outcome>> {
        let is_late = matches!(claims, Claims::Late(_));
        let (are_ids, claims) = claims.into_parts();
        let key = SettleKey { queue: queue.into(), are_ids, is_late, how: how.into() };
        batcher::submit::<Settling>(self, key, claims).await
    }
}
