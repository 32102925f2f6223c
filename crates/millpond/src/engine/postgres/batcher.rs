//! Lets calls that arrive together share a statement.
//!
//! Calls of one kind with the same key wait in one backlog. One statement runs at a time for each
//! backlog, and the next takes all that gathered meanwhile.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use millpond_core::check::MAX_BATCH;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::Database;
use super::allowance::{Allowance, Class, LARGE_BYTES, Size};
use super::pool::within;
use super::statement::{Failure, Kind};
use super::tasks::spawn;
use crate::Result;
use crate::engine::closed;

/// A call is small if it has no more messages than this. Most of its cost is then its statement's.
const SMALL: usize = 32;
/// The longest that a backlog waits for the callers that it has just answered.
const LONGEST_GATHERING: Duration = Duration::from_millis(5);

/// A kind of call that can share a statement with others that have the same key.
pub trait Batch: Sized + 'static {
    type Key: Clone + Eq + Hash + Send + Sync;
    type Call: Send + Sync;
    type Answer: Send;

    fn batcher(database: &Database) -> &Batcher<Self>;

    fn size(call: &Self::Call) -> Size;

    /// Runs `calls` as one statement, and returns an answer for each.
    fn run(
        database: &Arc<Database>,
        key: &Self::Key,
        calls: &[Self::Call],
        allowance: Allowance,
    ) -> impl Future<Output = Result<Vec<Self::Answer>, Failure>> + Send;
}

type Answerer<B> = oneshot::Sender<Result<<B as Batch>::Answer>>;
type Taken<B> = (Vec<<B as Batch>::Call>, Vec<Answerer<B>>);

struct Backlog<B: Batch> {
    calls: VecDeque<(B::Call, Answerer<B>)>,
    /// The number of calls that the backlog's task waits for, and how to wake it.
    awaited: Option<(usize, oneshot::Sender<()>)>,
}

impl<B: Batch> Backlog<B> {
    fn push(&mut self, call: B::Call, reply: Answerer<B>) {
        self.calls.push_back((call, reply));
        if let Some((_, wake)) = self.awaited.take_if(|(count, _)| self.calls.len() >= *count) {
            let _ = wake.send(());
        }
    }
}

/// The calls that wait for a statement, by key. A key is here for as long as its task runs.
pub struct Batcher<B: Batch>(Mutex<HashMap<B::Key, Backlog<B>>>);

impl<B: Batch> Default for Batcher<B> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// Adds a call to its key's backlog, and waits for its answer.
pub async fn submit<B: Batch>(
    database: &Arc<Database>,
    key: B::Key,
    call: B::Call,
) -> Result<B::Answer> {
    // A large call would gain nothing by sharing, and would hold the backlog up for long.
    let size = B::size(&call);
    let allowance = Allowance::of(size);
    if size.bytes > LARGE_BYTES {
        let calls = [call];
        let answers = B::run(database, &key, &calls, allowance).boxed().await;
        return answers?.pop().ok_or_else(closed);
    }
    let (reply, answer) = oneshot::channel();
    let start = |key: &B::Key| {
        spawn(drain::<B>(database.clone(), key.clone()));
        Backlog { calls: VecDeque::new(), awaited: None }
    };
    B::batcher(database).0.lock().entry(key).or_insert_with_key(start).push(call, reply);
    Ok(within(allowance.deadline, async { Ok(answer.await.map_err(|_| closed())??) }).await?)
}

async fn drain<B: Batch>(database: Arc<Database>, key: B::Key) {
    while let Some(taken) = take::<B>(&database, &key) {
        let (count, began) = (taken.0.len(), Instant::now());
        let are_small = taken.0.iter().all(|call| B::size(call).messages <= SMALL);
        run_shared::<B>(&database, &key, taken, false).await;
        if count > 1 && are_small {
            gather::<B>(&database, &key, count, began.elapsed().min(LONGEST_GATHERING)).await;
        } else {
            // The callers that were just answered may yet add their next calls to the next batch.
            tokio::task::yield_now().await;
        }
    }
}

/// Waits for `count` more calls, as many as were just answered, but no longer than their statement
/// took. Callers that call again at once would otherwise fall into two groups that take turns, and
/// need twice the statements.
async fn gather<B: Batch>(database: &Database, key: &B::Key, count: usize, longest: Duration) {
    let (wake, gathered) = oneshot::channel();
    if let Some(backlog) = B::batcher(database).0.lock().get_mut(key) {
        backlog.awaited = Some((backlog.calls.len() + count, wake));
    }
    let _ = timeout(longest, gathered).await;
}

/// Runs calls as one statement, and answers them. If that fails, it runs them in halves until the
/// call at fault is alone, so that one call neither fails the others nor keeps them waiting.
///
/// Calls that are locked out are set aside, into tasks of their own, so that the backlog moves on.
fn run_shared<'a, B: Batch>(
    database: &'a Arc<Database>,
    key: &'a B::Key,
    (mut calls, mut replies): Taken<B>,
    is_aside: bool,
) -> BoxFuture<'a, ()> {
    let set_aside = |taken: Taken<B>| {
        let (database, key) = (database.clone(), key.clone());
        spawn(async move { run_shared::<B>(&database, &key, taken, true).await });
    };
    Box::pin(async move {
        let is_alone = calls.len() == 1;
        let mut allowance = Allowance::of(calls.iter().map(B::size).sum());
        if is_aside {
            allowance.class = Class::LockedOut;
        }
        if !(is_alone && is_aside) {
            allowance.patience = Duration::ZERO;
        }
        match B::run(database, key, &calls, allowance).await {
            Ok(answers) => {
                for (reply, answer) in replies.into_iter().zip(answers) {
                    let _ = reply.send(Ok(answer));
                }
            }
            Err(Failure { kind: Kind::LockedOut, .. }) if is_alone && !is_aside => {
                set_aside((calls, replies));
            }
            Err(Failure { kind, .. }) if kind != Kind::Unknown && !is_alone => {
                let middle = calls.len() / 2;
                let later = (calls.split_off(middle), replies.split_off(middle));
                for half in [(calls, replies), later] {
                    match kind {
                        Kind::LockedOut => set_aside(half),
                        _ => run_shared::<B>(database, key, half, is_aside).await,
                    }
                }
            }
            Err(Failure { error, .. }) => {
                for reply in replies {
                    let _ = reply.send(Err(error.clone()));
                }
            }
        }
    })
}

/// Takes the next batch of calls whose callers still wait. If there are none, it removes the
/// backlog.
fn take<B: Batch>(database: &Database, key: &B::Key) -> Option<Taken<B>> {
    let mut backlogs = B::batcher(database).0.lock();
    let backlog = &mut backlogs.get_mut(key)?.calls;
    let mut taken = (Vec::new(), Vec::new());
    let mut messages = 0;
    let mut bytes = 0;
    while let Some((call, reply)) = backlog.pop_front() {
        if reply.is_closed() {
            continue;
        }
        let size = B::size(&call);
        messages += size.messages.max(1);
        bytes += size.bytes;
        if !taken.0.is_empty() && (messages > MAX_BATCH || bytes > LARGE_BYTES) {
            backlog.push_front((call, reply));
            break;
        }
        taken.extend([(call, reply)]);
    }
    if taken.0.is_empty() {
        backlogs.remove(key);
        return None;
    }
    Some(taken)
}
