//! Lets calls that arrive together share a statement.
//!
//! Calls of one kind with the same key wait in one backlog. One statement runs at a time for each
//! backlog, and the next takes all that gathered meanwhile, so there is no timer to tune.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Arc;

use futures_util::FutureExt;
use millpond_core::check::MAX_BATCH;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Database;
use super::pool::within;
use super::statement::{DEADLINE, Failure, Kind, LARGE_BYTES, LockTimeout};
use super::tasks::spawn;
use crate::Result;
use crate::engine::closed;

/// A kind of call that can share a statement with others that have the same key.
pub trait Batch: Sized + 'static {
    type Key: Clone + Eq + Hash + Send + Sync;
    type Call: Send + Sync;
    type Answer: Send;

    fn batcher(database: &Database) -> &Batcher<Self>;

    /// Returns how many messages a call has, and their bytes.
    fn size(call: &Self::Call) -> (usize, usize);

    /// Runs `calls` as one statement, and returns an answer for each.
    fn run(
        database: &Arc<Database>,
        key: &Self::Key,
        calls: &[Self::Call],
        lock_timeout: LockTimeout,
    ) -> impl Future<Output = Result<Vec<Self::Answer>, Failure>> + Send;
}

type Answerer<B> = oneshot::Sender<Result<<B as Batch>::Answer>>;
type Backlog<B> = VecDeque<(<B as Batch>::Call, Answerer<B>)>;

type Taken<B> = (Vec<<B as Batch>::Call>, Vec<Answerer<B>>);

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
    if B::size(&call).1 > LARGE_BYTES {
        let calls = [call];
        let answers = B::run(database, &key, &calls, LockTimeout::FULL).boxed().await;
        return answers?.pop().ok_or_else(closed);
    }
    let (reply, answer) = oneshot::channel();
    let start = |key: &B::Key| {
        spawn(drain::<B>(database.clone(), key.clone()));
        Backlog::<B>::new()
    };
    B::batcher(database).0.lock().entry(key).or_insert_with_key(start).push_back((call, reply));
    Ok(within(DEADLINE, async { Ok(answer.await.map_err(|_| closed())??) }).await?)
}

async fn drain<B: Batch>(database: Arc<Database>, key: B::Key) {
    while let Some((calls, replies)) = take::<B>(&database, &key) {
        match B::run(&database, &key, &calls, LockTimeout::BRIEF).await {
            Ok(answers) => {
                for (reply, answer) in replies.into_iter().zip(answers) {
                    let _ = reply.send(Ok(answer));
                }
            }
            // Run each call by itself, so that one call neither fails the others nor blocks the
            // backlog while it waits for a lock.
            Err(Failure { kind, .. })
                if kind == Kind::LockedOut || (kind != Kind::Unknown && calls.len() > 1) =>
            {
                for (call, reply) in calls.into_iter().zip(replies) {
                    spawn(run_alone::<B>(database.clone(), key.clone(), call, reply));
                }
            }
            Err(Failure { error, .. }) => {
                for reply in replies {
                    let _ = reply.send(Err(error.clone()));
                }
            }
        }
        // Yield, so that the callers that were just answered can add their next calls in time for
        // the next batch.
        tokio::task::yield_now().await;
    }
}

async fn run_alone<B: Batch>(
    database: Arc<Database>,
    key: B::Key,
    call: B::Call,
    reply: Answerer<B>,
) {
    let calls = [call];
    let run = |lock_timeout| B::run(&database, &key, &calls, lock_timeout);
    let answers = match run(LockTimeout::BRIEF).await {
        Err(Failure { kind: Kind::LockedOut, .. }) => {
            database.pool.with_slow_permit(run(LockTimeout::FULL)).await
        }
        answers => answers,
    };
    let _ =
        reply.send(answers.map_err(Into::into).and_then(|mut all| all.pop().ok_or_else(closed)));
}

/// Takes the next batch of calls whose callers still wait. If there are none, it removes the
/// backlog.
fn take<B: Batch>(database: &Database, key: &B::Key) -> Option<Taken<B>> {
    let mut backlogs = B::batcher(database).0.lock();
    let backlog = backlogs.get_mut(key)?;
    let mut taken = (Vec::new(), Vec::new());
    let mut messages = 0;
    let mut bytes = 0;
    while let Some((call, reply)) = backlog.pop_front() {
        if reply.is_closed() {
            continue;
        }
        let size = B::size(&call);
        messages += size.0.max(1);
        bytes += size.1;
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
