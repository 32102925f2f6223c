//! Turns messages and settlements into the parameters of SQL statements.

use std::collections::{BTreeMap, HashSet};

use millpond_core::internal::*;
use millpond_core::{Commit, Due, NewMessage, Settlement};

use super::jobs::options_json;
use super::{millis, overriding, storable};

/// How many digits at the start of a receipt name its message.
const IDENTITY_DIGITS: usize = 32;

/// One field of a batch, with a value for each item. It is `None` if no item has a value.
pub type Column<T> = Option<Vec<Option<T>>>;

/// A batch of new messages, as parallel arrays.
pub struct MessageColumns<'a> {
    pub bodies: Vec<&'a [u8]>,
    pub are_text: Vec<bool>,
    pub ids: Column<&'a str>,
    pub keys: Column<&'a str>,
    pub content_types: Column<&'a str>,
    pub headers: Column<String>,
    pub priorities: Column<i32>,
    pub delays: Column<i64>,
    pub dues: Column<i64>,
    pub ttls: Column<i64>,
    pub max_attempts: Column<i64>,
    pub leases: Column<i64>,
}

fn column<I: Copy, T>(items: &[I], value: impl Fn(I) -> Option<T>) -> Column<T> {
    let values = || items.iter().map(|item| value(*item));
    values().any(|value| value.is_some()).then(|| values().collect())
}

impl<'a> MessageColumns<'a> {
    pub fn new(all: &[&'a NewMessage]) -> Self {
        let is_text =
            |body: &[u8]| std::str::from_utf8(body).is_ok_and(|text| !text.contains('\0'));
        Self {
            bodies: all.iter().map(|new| &*new.parts().body).collect(),
            are_text: all.iter().map(|new| is_text(&new.parts().body)).collect(),
            ids: column(all, |new| new.parts().id.as_deref()),
            keys: column(all, |new| new.parts().key.as_deref()),
            content_types: column(all, |new| new.parts().content_type.as_deref()),
            headers: column(all, |new| {
                (!new.parts().headers.is_empty())
                    .then(|| serde_json::json!(new.parts().headers).to_string())
            }),
            priorities: column(all, |new| {
                (new.parts().priority > 0).then_some(new.parts().priority as i32)
            }),
            delays: column(all, |new| match new.parts().due? {
                Due::After(delay) => Some(millis(delay)),
                Due::At(_) => None,
            }),
            dues: column(all, |new| match new.parts().due? {
                Due::At(time) => Some(time.unix_millis() as i64),
                Due::After(_) => None,
            }),
            ttls: column(all, |new| new.parts().ttl.map(millis)),
            max_attempts: column(all, |new| {
                Some(new.parts().max_attempts?.finite().map_or(-1, i64::from))
            }),
            leases: column(all, |new| overriding(new.parts().lease)),
        }
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct SettlementColumns {
    /// `ack`, `nack`, `release` or `extend`; or `drop`, a nack made for a worker that gave no
    /// answer, such as one whose connection dropped.
    pub action: &'static str,
    /// The delay of a nack or a release, or the new lease of an extension.
    pub length: Option<i64>,
    pub error: Option<String>,
    pub is_dead: Option<bool>,
}

impl From<&Settlement> for SettlementColumns {
    fn from(settlement: &Settlement) -> Self {
        let with = |action, length| Self { action, length, ..Self::default() };
        match settlement {
            Settlement::Ack(_) => with("ack", None),
            Settlement::Release(delay) => with("release", Some(millis(*delay))),
            Settlement::Extend(lease, _) => with("extend", overriding(*lease)),
            Settlement::Nack(nack) => Self {
                error: nack.parts().error.as_deref().map(storable),
                is_dead: nack.parts().dead,
                ..with(
                    if nack.parts().is_unanswered { "drop" } else { "nack" },
                    nack.parts().delay.map(millis),
                )
            },
        }
    }
}

/// Several commits merged into one statement's parameters, with a run of messages for each queue.
pub struct CommitColumns<'a> {
    /// The queues that are sent to, sorted by name, which is the order to lock them in.
    pub targets: Vec<&'a str>,
    /// For each target, the index in `messages` at which its run ends.
    pub run_ends: Vec<i32>,
    pub messages: MessageColumns<'a>,
    /// The options of each entry of `messages`, as JSON.
    pub options: Column<String>,
    /// The messages in the order in which they were given.
    pub given: Vec<&'a NewMessage>,
    /// For each entry of `messages`, its index in `given`.
    origins: Vec<usize>,
    /// The queue of each settlement. This column and the next six are parallel.
    pub sources: Column<&'a str>,
    pub receipts: Column<String>,
    pub actions: Column<&'static str>,
    pub lengths: Column<i64>,
    pub errors: Column<String>,
    pub are_dead: Column<bool>,
    pub results: Column<&'a str>,
    /// Whether lapsed leases can be settled. Commits that differ in this never share a statement.
    pub is_late: bool,
    /// Whether an id is a duplicate for as long as its queue has any trace of it. Commits that
    /// differ in this never share a statement.
    pub dedupes_kept_ids: bool,
    /// Whether the targets have to exist. Commits that differ in this never share a statement.
    pub needs_queues: bool,
}

impl<'a> CommitColumns<'a> {
    pub fn new(commits: &'a [Commit]) -> Self {
        let mut runs = BTreeMap::<&str, Vec<usize>>::new();
        let mut given = Vec::new();
        for (queue, run) in commits.iter().flat_map(|commit| &commit.parts().sends) {
            runs.entry(queue).or_default().extend(given.len()..given.len() + run.len());
            given.extend(run);
        }
        let origins: Vec<_> = runs.values().flatten().copied().collect();
        let run_ends = runs.values().scan(0, |end, run| {
            *end += run.len() as i32;
            Some(*end)
        });

        let settlements = commits.iter().flat_map(Commit::settlements_in_order);
        let settlements: Vec<_> =
            settlements.map(|all| (all, SettlementColumns::from(&all.2))).collect();
        let settlements: Vec<_> = settlements.iter().collect();
        // A commit with two receipts of one message has to be refused. The action `lock` makes the
        // SQL do that before it settles anything; after an ack, the other receipt would wrongly be
        // reported as gone.
        let mut named = HashSet::new();
        let is_doomed = settlements.iter().any(|((queue, receipt, _), _)| {
            receipt.get(..IDENTITY_DIGITS).is_some_and(|identity| !named.insert((queue, identity)))
        });
        Self {
            run_ends: run_ends.collect(),
            messages: MessageColumns::new(&origins.iter().map(|at| given[*at]).collect::<Vec<_>>()),
            options: column(&origins, |at| {
                Some(options_json(given[at].parts().options.as_ref()?, at))
            }),
            targets: runs.into_keys().collect(),
            given,
            origins,
            sources: column(&settlements, |((queue, ..), _)| Some(&**queue)),
            receipts: column(&settlements, |((_, receipt, _), _)| Some(storable(receipt))),
            actions: column(&settlements, |(_, how)| {
                Some(if is_doomed { "lock" } else { how.action })
            }),
            lengths: column(&settlements, |(_, how)| how.length),
            errors: column(&settlements, |(_, how)| how.error.clone()),
            are_dead: column(&settlements, |(_, how)| how.is_dead),
            results: column(&settlements, |((.., how), _)| Some(how.json()?.as_str())),
            is_late: commits.iter().any(|commit| commit.parts().is_late),
            dedupes_kept_ids: commits.iter().any(|commit| commit.parts().dedupes_kept_ids),
            needs_queues: commits.iter().any(|commit| commit.parts().needs_queues),
        }
    }

    /// Reorders `answers` from the order of the runs to the order in which the messages were given.
    pub fn as_given<T>(&self, answers: impl Iterator<Item = T>) -> Vec<T> {
        let mut answers: Vec<_> = self.origins.iter().zip(answers).collect();
        answers.sort_by_key(|(origin, _)| **origin);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }
}
