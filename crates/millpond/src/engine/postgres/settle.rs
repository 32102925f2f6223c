//! Ack, nack, release and extend.
//!
//! If an open transaction has locked some of a batch's jobs, the others are settled without them.
//! `locked.sql` has the rest.

use std::collections::HashMap;
use std::iter::repeat_n;
use std::sync::Arc;
use std::time::Duration;

use millpond_core::Settlement;
use millpond_core::check::quote;
use millpond_core::internal::*;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Database;
use super::allowance::{Allowance, Class, Pauses, Size};
use super::batcher::{self, Batch, Batcher};
use super::columns::{SettlementColumns, duration, storable};
use super::statement::{Failure, Kind, Parameters, value};
use super::vitals::age;
use crate::engine::IfLocked;
use crate::{Claims, Error, ErrorCode, Json, Limit, Outcome, Result, Settled};

const SETTLE: &str = "select * from millpond._call_settle($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)";
const SETTLE_AROUND_LOCKS: &str =
    "select * from millpond._call_settle_around_locks($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)";
/// How long the extension of a locked job is tried again. That is short, since its worker waits to
/// hear of its other leases. An extension is postponed unless its lease is over or about to be, so
/// one that is still locked out after this time has lost its lease.
const EXTENSION_PATIENCE: Duration = Duration::from_millis(500);

/// The receipts and ids whose jobs were lately found locked. A call that has one goes
/// straight around the locks. Its first try would only wait, and put an error in PostgreSQL's log.
#[derive(Default)]
pub struct LockedClaims(Mutex<Found>);

#[derive(Default)]
struct Found {
    /// When each claim was last found locked.
    at: HashMap<String, Instant>,
    swept_at: Option<Instant>,
}

impl LockedClaims {
    const KEPT_FOR: Duration = Duration::from_secs(1);

    fn note(&self, claims: &[String], settled: &[Settled]) {
        for (claim, _) in claims.iter().zip(settled).filter(|(_, settled)| is_locked(settled)) {
            self.0.lock().at.insert(claim.clone(), Instant::now());
        }
    }

    fn has_any(&self, claims: &[String]) -> bool {
        let (mut found, now) = (self.0.lock(), Instant::now());
        // A sweep for every call would be quadratic when one transaction has locked many jobs.
        if found.swept_at.is_none_or(|at| at + Self::KEPT_FOR <= now) {
            found.at.retain(|_, at| *at + Self::KEPT_FOR > now);
            found.swept_at = Some(now);
        }
        claims.iter().any(|claim| found.at.contains_key(claim))
    }
}

pub struct Settling;

/// What settlements must have in common to share a statement.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SettleKey {
    queue: String,
    are_ids: bool,
    is_late: bool,
    how: SettlementColumns,
    /// Whether some of the jobs were locked when they were last tried.
    were_locked: bool,
}

impl Batch for Settling {
    type Key = SettleKey;
    /// The receipts or ids, and the result or the progress of each.
    type Call = (Arc<Vec<String>>, Option<Json>);
    type Answer = Vec<Settled>;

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
        let mut outcomes = outcomes
            .into_iter()
            .map(|name| Settled::new(outcome(name), remaining.next().flatten().map(length)));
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
        "locked" => Outcome::Locked,
        _ => Outcome::LeaseLost,
    }
}

impl Database {
    pub async fn settle(
        self: &Arc<Self>,
        queue: &str,
        claims: Claims,
        how: &Settlement,
        if_locked: IfLocked,
    ) -> Result<Vec<Settled>> {
        let is_late = matches!(claims, Claims::Late(_));
        let (are_ids, claims) = claims.into_parts();
        let claims = Arc::new(claims);
        let submit = |claims: Arc<Vec<String>>| async move {
            let were_locked = self.locked_claims.has_any(&claims);
            let key =
                SettleKey { queue: queue.into(), are_ids, is_late, how: how.into(), were_locked };
            let call = (claims.clone(), how.json().cloned());
            let settled = batcher::submit::<Settling>(self, key, call).await;
            settled.inspect(|settled| self.locked_claims.note(&claims, settled))
        };
        let is_extension = matches!(how, Settlement::Extend(..));
        let mut pauses = Pauses::within(match if_locked {
            _ if is_extension => EXTENSION_PATIENCE,
            IfLocked::Wait => Allowance::USUAL.patience,
            IfLocked::Skip => Duration::ZERO,
        });
        let mut settled = submit(claims.clone()).await?;
        while settled.iter().any(is_locked) && pauses.pause().await {
            let locked = claims.iter().zip(&mut settled).filter(|(_, settled)| is_locked(settled));
            let (again, places): (Vec<_>, Vec<_>) =
                locked.map(|(claim, place)| (claim.clone(), place)).unzip();
            for (place, answer) in places.into_iter().zip(submit(Arc::new(again)).await?) {
                *place = answer;
            }
        }
        for lost in settled.iter_mut().filter(|it| is_extension && is_locked(it)) {
            lost.outcome = Outcome::LeaseLost;
        }
        match settled.iter().position(is_locked) {
            Some(at) if if_locked == IfLocked::Wait => Err(still_locked(&claims[at])),
            _ => Ok(settled),
        }
    }
}

fn is_locked(settled: &Settled) -> bool {
    settled.outcome == Outcome::Locked
}

fn still_locked(claim: &str) -> Error {
    let message = format!(
        "an open transaction holds the job of {}, so try again; the call's other jobs are settled",
        quote(claim)
    );
    Error::new(ErrorCode::Unavailable, message)
}
