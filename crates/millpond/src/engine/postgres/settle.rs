//! Ack, nack, release and extend.
//!
//! If an open transaction has locked some of a batch's jobs, the others are settled without them.
//! `locked.sql` has the rest.

use std::iter::repeat_n;
use std::sync::Arc;
use std::time::Duration;

use millpond_core::Settlement;
use millpond_core::check::quote;
use millpond_core::internal::*;

use super::Database;
use super::allowance::{Allowance, Class, Pauses, Size};
use super::batcher::{self, Batch, Batcher};
use super::columns::{SettlementColumns, duration, storable};
use super::statement::{Failure, Kind, Parameters, value};
use super::vitals::age;
use crate::{Claims, Error, ErrorCode, Json, Limit, Outcome, Result, Settled};

const SETTLE: &str = "select * from millpond._call_settle($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)";
const SETTLE_AROUND_LOCKS: &str =
    "select * from millpond._call_settle_around_locks($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)";
/// How long the extension of a locked job is tried again. That is short, since its worker waits to
/// hear of its other leases. An extension is postponed unless its lease is over or about to be, so
/// one that is still locked out after this time has lost its lease.
const EXTENSION_PATIENCE: Duration = Duration::from_millis(500);

pub struct Settling;

/// What settlements must have in common to share a statement.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SettleKey {
    queue: String,
    are_ids: bool,
    is_late: bool,
    how: SettlementColumns,
    /// Whether the jobs were locked when they were last tried.
    were_locked: bool,
}

impl Batch for Settling {
    type Key = SettleKey;
    /// The receipts or ids, and the result or the progress of each.
    type Call = (Arc<Vec<String>>, Option<Json>);
    /// What became of each, or `None` if its job is locked.
    type Answer = Vec<Option<Settled>>;

    fn batcher(database: &Database) -> &Batcher<Self> {
        &database.settlements
    }

    fn size((claims, json): &Self::Call) -> Size {
        let bytes = claims.len() * json.as_ref().map_or(0, |json| json.as_str().len());
        Size { messages: claims.len(), bytes }
    }

    async fn run(
        database: &Arc<Database>,
        SettleKey { queue, are_ids, is_late, how, were_locked }: &SettleKey,
        calls: &[Self::Call],
        mut allowance: Allowance,
    ) -> Result<Vec<Self::Answer>, Failure> {
        let claims: Vec<_> =
            calls.iter().flat_map(|(claims, _)| claims.iter()).map(|it| storable(it)).collect();
        let texts = calls
            .iter()
            .flat_map(|(claims, json)| repeat_n(json.as_ref().map(Json::as_str), claims.len()));
        let texts: Option<Vec<_>> =
            calls.iter().any(|(_, json)| json.is_some()).then(|| texts.collect());
        let SettlementColumns { action, length, error, is_dead } = how;
        if *action == "extend" && allowance.class != Class::Long {
            allowance.class = Class::Urgent;
        }
        let lock_timeout = allowance.job_lock_timeout();
        #[rustfmt::skip]
        let parameters: &Parameters = &[
            &lock_timeout, queue, &claims, are_ids, action, length, error, is_dead, is_late, &texts,
        ];
        let first_try = if *were_locked { SETTLE_AROUND_LOCKS } else { SETTLE };
        let pool = &database.pool;
        let rows = match pool
            .run_with(allowance.with_patience(Duration::ZERO), first_try, parameters)
            .await
        {
            Err(Failure { kind: Kind::LockedOut, .. }) => {
                pool.run_with(allowance, SETTLE_AROUND_LOCKS, parameters).await?
            }
            rows => rows?,
        };

        let outcomes: Vec<&str> = value(&rows)?;
        if let Some(ages) = rows[0].get::<_, Option<Vec<_>>>(2)
            && outcomes.contains(&"ok")
        {
            let settled = ages.into_iter().zip(&outcomes).filter(|(_, is)| **is == "ok");
            database.seen.note(queue, |seen| {
                for (ran, _) in settled {
                    seen.note_settlement(*action == "ack", age(ran));
                }
            });
        }
        let mut remaining = rows[0].get::<_, Option<Vec<Option<i64>>>>(3).into_iter().flatten();
        let length = |millis| if millis < 0 { Limit::Unlimited } else { duration(millis).into() };
        let mut outcomes = outcomes.into_iter().map(|name| {
            let remaining = remaining.next().flatten().map(length);
            (name != "locked").then(|| Settled::new(outcome(name), remaining))
        });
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
        let claims = Arc::new(claims);
        let submit = |claims, were_locked| {
            let key =
                SettleKey { queue: queue.into(), are_ids, is_late, how: how.into(), were_locked };
            batcher::submit::<Settling>(self, key, (claims, how.json().cloned()))
        };
        let is_extension = matches!(how, Settlement::Extend(..));
        let mut pauses = Pauses::within(if is_extension {
            EXTENSION_PATIENCE
        } else {
            Allowance::USUAL.patience
        });
        let mut settled = submit(claims.clone(), false).await?;
        while settled.iter().any(Option::is_none) && pauses.pause().await {
            let locked = claims.iter().zip(&mut settled).filter(|(_, settled)| settled.is_none());
            let (again, places): (Vec<_>, Vec<_>) =
                locked.map(|(claim, place)| (claim.clone(), place)).unzip();
            for (place, answer) in places.into_iter().zip(submit(Arc::new(again), true).await?) {
                *place = answer;
            }
        }
        let give_up = |claim| match is_extension {
            true => Ok(Settled::new(Outcome::LeaseLost, None)),
            false => Err(still_locked(claim)),
        };
        claims
            .iter()
            .zip(settled)
            .map(|(claim, it)| it.map_or_else(|| give_up(claim), Ok))
            .collect()
    }
}

fn still_locked(claim: &str) -> Error {
    let message = format!(
        "an open transaction holds the job of {}, so try again; the call's other jobs are settled",
        quote(claim)
    );
    Error::new(ErrorCode::Unavailable, message)
}
