//! A broker's background tasks. Every broker runs all of them, so none is a leader.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::Database;
use super::allowance::{Allowance, DEADLINE, LOCK_TIMEOUT};
use super::connection::Connection;
use super::pool::within;
use super::schedules::Runner;
use super::statement::{Failure, value};
use super::waiters::Subject;
use crate::{Error, Result};

/// The channel on which brokers and applications notify each other of new work.
pub const CHANNEL: &str = "millpond";
/// The statement that records a broker's beat. It takes a lock timeout, and then whether the broker
/// is a server, which is null except in its first beat.
pub const BEAT: &str = "select millpond._call_beat($1, $2)";
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// How long notifications are gathered, since notifying takes a lock over the whole cluster.
const NOTIFY_INTERVAL: Duration = Duration::from_millis(10);
const CHORE_INTERVAL: Duration = Duration::from_secs(1);
/// How often a broker looks for queues that are due to be counted again, or to get new floors.
const SCAN_INTERVAL: Duration = Duration::from_secs(10);
/// How often a broker checks whether a pooler still keeps it from listening for notifications.
const POOLER_INTERVAL: Duration = Duration::from_mins(10);
/// A task pauses this many times as long as its last statement took, to keep its load low.
const IDLE_FACTOR: u32 = 10;
/// The task that polls for the ends of jobs pauses this many times as long as its last statement
/// took. That is long, since thousands of callers can wait, and polling is needed only for the jobs
/// that applications end: brokers announce their own.
const JOBS_IDLE_FACTOR: u32 = 100;

pub fn start(database: &Arc<Database>) -> JoinSet<()> {
    // The signature marks this broker's own notifications. No name can contain a line break.
    let signature = format!("\n{:x}", crate::engine::stage::random_seed());
    JoinSet::from_iter([
        serve_waiters(database.clone(), signature.clone()).boxed(),
        send_notifications(database.clone(), signature).boxed(),
        collect_replies(database.clone()).boxed(),
        beat(database.clone()).boxed(),
        maintain(database.clone()).boxed(),
        scan(database.clone(), "select millpond._call_recount($1)").boxed(),
        scan(database.clone(), "select millpond._call_renew_floors($1)").boxed(),
        super::topics::watch_overdue(database.clone()).boxed(),
        run_schedules(database.clone()).boxed(),
    ])
}

/// Polls the database and listens for notifications, to wake this broker's waiting calls. It starts
/// with the first such call, so a broker that never waits never listens.
async fn serve_waiters(database: Arc<Database>, signature: String) {
    database.waiters.joined.notified().await;
    tokio::join!(watch(&database, false), watch(&database, true), listen(&database, &signature));
}

/// Polls the database for whatever this broker's waiters wait for. With `of_jobs` that is the ends
/// of jobs, and otherwise messages. Each has its own pace, since many of one kind slow its polling.
async fn watch(database: &Database, of_jobs: bool) {
    let joined = if of_jobs { &database.waiters.joined_for_job } else { &database.waiters.joined };
    let mut pause = WATCH_INTERVAL;
    loop {
        sleep(pause).await;
        let began = Instant::now();
        let subjects = database.waiters.subjects(of_jobs);
        pause = WATCH_INTERVAL;
        if subjects.is_empty() {
            joined.notified().await;
        } else if of_jobs && poll_jobs(database, &subjects).await.is_ok() {
            pause = (began.elapsed() * JOBS_IDLE_FACTOR).max(WATCH_INTERVAL).min(DEADLINE);
        } else if !of_jobs && poll_subjects(database, &subjects).await.is_ok() {
            pause = (began.elapsed() * IDLE_FACTOR).clamp(WATCH_INTERVAL, CHORE_INTERVAL);
        } else {
            // Wake the waiters, so that their own calls fail and report the error.
            database.waiters.wake_all();
        }
    }
}

/// Asks in one statement which `subjects` may have messages, and wakes a waiter for each.
async fn poll_subjects(database: &Database, subjects: &[Subject]) -> Result<()> {
    let columns = subjects.iter().map(|subject| match subject {
        Subject::Queue(name) | Subject::Job(name, _) => (&**name, None, None),
        Subject::Topic(name, group, offset) => (&**name, group.as_deref(), *offset),
    });
    let (names, groups, offsets): (Vec<_>, Vec<_>, Vec<_>) = columns.collect();
    let sql = "select millpond._call_watch($1, $2, $3)";
    let wakes: Vec<bool> = value(&database.pool.run(sql, &[&names, &groups, &offsets]).await?)?;
    for (subject, should_wake) in subjects.iter().zip(wakes) {
        if should_wake {
            database.waiters.wake(subject);
        }
    }
    Ok(())
}

/// Asks in one statement which of the jobs in `subjects` have ended, and wakes a waiter for each.
async fn poll_jobs(database: &Database, subjects: &[Subject]) -> Result<()> {
    let jobs = subjects.iter().filter_map(|subject| match subject {
        Subject::Job(queue, id) => Some((&**queue, &**id)),
        _ => None,
    });
    let (queues, ids): (Vec<_>, Vec<_>) = jobs.collect();
    let sql = "select millpond._call_watch_jobs($1, $2)";
    for n in value::<Vec<i32>>(&database.pool.run(sql, &[&queues, &ids]).await?)? {
        database.waiters.wake(&subjects[n as usize - 1]);
    }
    Ok(())
}

async fn listen(database: &Database, signature: &str) {
    loop {
        let pause = match within(DEADLINE, start_listening(database)).await {
            Ok(Some(mut connection)) => {
                while let Some(payload) = connection.notifications.recv().await {
                    if !payload.ends_with(signature) {
                        database.waiters.wake_locally(payload.lines().next().unwrap_or_default());
                    }
                }
                CHORE_INTERVAL
            }
            Ok(None) => POOLER_INTERVAL,
            Err(_) => CHORE_INTERVAL,
        };
        sleep(pause).await;
    }
}

/// Opens a connection that listens for notifications. Returns `None` behind a pooler in transaction
/// mode, where the application's connections would get them instead.
async fn start_listening(database: &Database) -> Result<Option<Connection>, Failure> {
    let mut listener = database.pool.connect().await?;
    let other = database.pool.connect().await?;
    let is_shared = listener.is_shared(&other).await?;
    other.close().await;
    if is_shared {
        listener.close().await;
        return Ok(None);
    }
    listener.run_script(&format!("listen {CHANNEL}")).await?;
    Ok(Some(listener))
}

/// Sends this broker's wake-ups to the other brokers, in batches.
async fn send_notifications(database: Arc<Database>, signature: String) {
    let sql = "select set_config('synchronous_commit', 'off', true), pg_notify($1, payload || $3)
               from unnest($2) payload";
    loop {
        database.waiters.has_unsent.notified().await;
        let payloads: Vec<_> = database.waiters.take_unsent().into_iter().collect();
        // If a notification is lost, the other brokers find the work by polling.
        let _ = database.pool.run(sql, &[&CHANNEL, &payloads, &signature]).await;
        sleep(NOTIFY_INTERVAL).await;
    }
}

async fn collect_replies(database: Arc<Database>) {
    loop {
        if database.inboxes.is_empty() {
            database.inboxes.opened.notified().await;
            // This starts the task that listens for notifications.
            database.waiters.joined.notify_one();
        }
        let began = Instant::now();
        // `maintain` logs it if the database is unreachable.
        let _ = database.collect_replies().await;
        let pause = (began.elapsed() * IDLE_FACTOR).clamp(WATCH_INTERVAL, CHORE_INTERVAL);
        let _ = timeout(pause, database.waiters.replied.notified()).await;
    }
}

/// Records a beat each second. A gap in the beats of all brokers is an outage, after which workers
/// get a moment to settle their messages late.
async fn beat(database: Arc<Database>) {
    loop {
        sleep(CHORE_INTERVAL).await;
        // `maintain` logs it if the database is unreachable.
        let _ =
            database.pool.run_with(Allowance::URGENT, BEAT, &[LOCK_TIMEOUT, &None::<bool>]).await;
    }
}

async fn maintain(database: Arc<Database>) {
    let mut was_failing = false;
    let mut pause = CHORE_INTERVAL;
    loop {
        sleep(pause).await;
        let began = Instant::now();
        let sql = "select handled, has_more, millpond._call_max_message_size() from millpond._call_maintain($1)";
        let rows = database.pool.run(sql, &[LOCK_TIMEOUT]).await;
        let handled = rows.map_err(Error::from).and_then(|rows| {
            let handled = value::<i64>(&rows)?;
            database.max_message_bytes.store(rows[0].get::<_, i64>(2) as usize, Relaxed);
            Ok((handled, rows[0].get::<_, bool>(1)))
        });
        match &handled {
            Err(error) if !was_failing => tracing::error!("{error}"),
            Ok(_) if was_failing => tracing::info!("PostgreSQL answers again"),
            _ => {}
        }
        was_failing = handled.is_err();
        pause = match handled {
            Ok((1000.., _) | (_, true)) => Duration::ZERO,
            Ok((1.., _)) => began.elapsed().max(WATCH_INTERVAL),
            Ok(_) => (began.elapsed() * IDLE_FACTOR).max(CHORE_INTERVAL),
            Err(_) => CHORE_INTERVAL,
        };
    }
}

/// Repeats a statement that checks the queues' tallies or floors against their rows, and that returns
/// whether to go on soon. That takes time for each row, so it is no part of `maintain`, whose locks
/// other calls wait for.
async fn scan(database: Arc<Database>, sql: &str) {
    loop {
        let began = Instant::now();
        // `maintain` logs it if the database is unreachable.
        let rows = database.pool.run_with(Allowance::LONG, sql, &[LOCK_TIMEOUT]).await;
        let has_more = rows.is_ok_and(|rows| value(&rows) == Ok(true));
        sleep(if has_more { began.elapsed() } else { SCAN_INTERVAL }).await;
    }
}

async fn run_schedules(database: Arc<Database>) {
    let mut runner = Runner::default();
    loop {
        // `maintain` logs it if the database is unreachable.
        let until_next = runner.run_due(&database).await.ok().flatten();
        let pause = until_next.map_or(CHORE_INTERVAL, |wait| wait.min(CHORE_INTERVAL));
        let _ = timeout(pause, database.schedule_changed.notified()).await;
    }
}
