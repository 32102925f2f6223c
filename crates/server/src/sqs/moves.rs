//! Move tasks, which send a dead-letter queue's messages back to their sources, or to another queue.
//!
//! One commit acks some messages and sends their copies. So a task that ends half way,
//! or whose server dies, loses and doubles nothing, and can simply be started again.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use millpond::{Claims, Commit, Delivery, Error, ErrorCode, NewMessage, Timestamp};
use millpond_core::internal::*;
use millpond_core::operations::{ShowQueue, ShowSettings};
use millpond_core::{SOURCE_HEADER, Settlement};
use parking_lot::Mutex;
use serde::Deserialize;

use super::Call;
use super::address::{is_fifo, queue_in};
use super::message_attributes::DEDUPLICATION_HEADER;
use super::output::Output;
use super::parameters::{Scalar, number, required};
use super::queues::is_source_of;
use super::receiving::{message_id, request_for};
use super::refusal::{Answer, Kind, Refusal, invalid};
use super::reply::{Reply, new_id};
use crate::access::{Caller, Right};

const KEPT_FOR_EACH_QUEUE: usize = 10;
const MOST_IN_STEP: u64 = 100;
/// The lease of a step's messages, and so the longest that a server's death keeps them hidden.
const LEASE: Duration = Duration::from_secs(30);
/// How long a task waits for a message, or after an error that can pass, before it looks again.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Input {
    source_arn: Option<String>,
    destination_arn: Option<String>,
    max_number_of_messages_per_second: Option<Scalar>,
    task_handle: Option<String>,
    max_results: Option<Scalar>,
}

/// The latest tasks of each dead-letter queue, newest first. Only the newest can be running.
#[derive(Default)]
pub struct Moves(Mutex<HashMap<String, VecDeque<Arc<Task>>>>);

struct Task {
    handle: String,
    source: String,
    destination: Option<String>,
    per_second: Option<u64>,
    started_at: Timestamp,
    /// How many messages were ready at the start. The task moves no more, so it ends even if they fail
    /// again as fast as it moves them.
    to_move: u64,
    progress: Mutex<Progress>,
}

#[derive(Clone, Default)]
struct Progress {
    moved: u64,
    is_cancelled: bool,
    end: Option<Result<(), String>>,
}

impl Moves {
    /// Stops and forgets the tasks of a queue that has been deleted.
    pub fn forget(&self, queue: &str) {
        for task in self.0.lock().remove(queue).unwrap_or_default() {
            task.progress.lock().is_cancelled = true;
        }
    }

    fn add(&self, task: Arc<Task>) -> Answer<()> {
        let mut all = self.0.lock();
        let tasks = all.entry(task.source.clone()).or_default();
        if tasks.front().is_some_and(|last| last.progress.lock().end.is_none()) {
            return Err(invalid(
                "this queue has a move task that is running; wait for it, or cancel it",
            ));
        }
        tasks.push_front(task);
        tasks.truncate(KEPT_FOR_EACH_QUEUE);
        Ok(())
    }
}

fn not_found(parameter: &str) -> impl Fn(Error) -> Refusal {
    move |error| Refusal::from(error).about(parameter, Kind::ResourceNotFoundException)
}

impl Call<'_> {
    pub(super) async fn start_move(&self) -> Answer<Reply> {
        let input: Input = self.read()?;
        let source = queue_in(&required("SourceArn", input.source_arn)?)?;
        let destination = input.destination_arn.filter(|arn| !arn.is_empty());
        let destination = destination.as_deref().map(queue_in).transpose()?;
        let per_second = number(
            "MaxNumberOfMessagesPerSecond",
            &input.max_number_of_messages_per_second,
            1..=500,
        )?;
        self.caller.require_on(Right::Manage, &source)?;
        let counts =
            self.caller.call(ShowQueue::new(&source)).await.map_err(not_found("SourceArn"))?.counts;
        if self.find_queues("", "", 1, |queue| is_source_of(&source, queue)).await?.is_empty() {
            return Err(invalid("`SourceArn` has to be the dead-letter queue of some queue"));
        }
        if let Some(destination) = &destination {
            self.caller.settings(destination).await.map_err(not_found("DestinationArn"))?;
            if *destination == source || is_fifo(destination) != is_fifo(&source) {
                return Err(invalid(
                    "`DestinationArn` has to be another queue of the same kind, FIFO or standard",
                ));
            }
        }
        let task = Arc::new(Task {
            handle: new_id(),
            source,
            destination,
            per_second,
            started_at: Timestamp::from(SystemTime::now()),
            to_move: counts.ready,
            progress: Mutex::default(),
        });
        self.app.moves.add(task.clone())?;
        let reply = self.reply(|out| out.text("TaskHandle", &task.handle));
        let caller = self.caller.clone();
        self.app.tasks.spawn(async move {
            let end = task.run(&caller).await;
            task.progress.lock().end = Some(end.map_err(|error| Refusal::from(error).message));
        });
        reply
    }

    pub(super) async fn cancel_move(&self) -> Answer<Reply> {
        let handle = required("TaskHandle", self.read::<Input>()?.task_handle)?;
        self.caller.require(Right::Manage)?;
        let all = self.app.moves.0.lock();
        let task = all.values().filter_map(VecDeque::front).find(|task| task.handle == handle);
        let Some(task) = task.filter(|task| task.progress.lock().end.is_none()) else {
            let message = "this server is running no task with that `TaskHandle`";
            return Err(Kind::ResourceNotFoundException.because(message));
        };
        self.caller.require_on(Right::Manage, &task.source)?;
        let mut progress = task.progress.lock();
        progress.is_cancelled = true;
        self.reply(|out| out.number("ApproximateNumberOfMessagesMoved", progress.moved))
    }

    pub(super) async fn list_moves(&self) -> Answer<Reply> {
        let input: Input = self.read()?;
        let source = queue_in(&required("SourceArn", input.source_arn)?)?;
        let most = number("MaxResults", &input.max_results, 1..=KEPT_FOR_EACH_QUEUE as u64)?;
        self.caller.call(ShowSettings::new(&source)).await.map_err(not_found("SourceArn"))?;
        let tasks = self.app.moves.0.lock().get(&source).cloned().unwrap_or_default();
        let tasks = tasks.iter().take(most.unwrap_or(1) as usize);
        self.reply(|out| {
            out.list(["Results", "ListMessageMoveTasksResultEntry"], tasks, |out, task| {
                out.record(|out| self.write_task(out, task));
            });
        })
    }

    fn write_task(&self, out: &mut Output, task: &Task) {
        let Progress { moved, is_cancelled, end } = task.progress.lock().clone();
        let status = match (&end, is_cancelled) {
            (None, false) => "RUNNING",
            (None, true) => "CANCELLING",
            (Some(Ok(())), false) => "COMPLETED",
            (Some(Ok(())), true) => "CANCELLED",
            (Some(Err(_)), _) => "FAILED",
        };
        if status == "RUNNING" {
            out.text("TaskHandle", &task.handle);
        }
        out.text("Status", status);
        out.text("SourceArn", &self.addresses.arn(&task.source));
        if let Some(destination) = &task.destination {
            out.text("DestinationArn", &self.addresses.arn(destination));
        }
        out.number("ApproximateNumberOfMessagesMoved", moved);
        out.number("ApproximateNumberOfMessagesToMove", task.to_move);
        out.text("FailureReason", &end.and_then(Result::err).unwrap_or_default());
        out.number("StartedTimestamp", task.started_at.unix_millis());
        if let Some(rate) = task.per_second {
            out.number("MaxNumberOfMessagesPerSecond", rate);
        }
    }
}

impl Task {
    async fn run(&self, caller: &Caller) -> millpond::Result<()> {
        let mut pause = Duration::ZERO;
        while self.progress.lock().moved < self.to_move {
            if caller.peer.stopping.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
                return Err(Error::new(
                    ErrorCode::Unavailable,
                    "the server is stopping, or the task's user has changed",
                ));
            } else if self.progress.lock().is_cancelled {
                break;
            }
            pause = match self.step(caller).await {
                Ok(None) => break,
                Ok(Some(moved)) => self
                    .per_second
                    .map_or(Duration::ZERO, |rate| Duration::from_millis(moved * 1000 / rate)),
                Err(error) if error.is_retryable() || error.code() == ErrorCode::LeaseLost => PAUSE,
                Err(error) => return Err(error),
            };
        }
        Ok(())
    }

    /// Moves some messages, and returns how many. Returns `None` if none is left.
    async fn step(&self, caller: &Caller) -> millpond::Result<Option<u64>> {
        let left = self.to_move - self.progress.lock().moved;
        let most = left.min(MOST_IN_STEP).min(self.per_second.unwrap_or(u64::MAX));
        let request = request_for(&self.source).max(most as usize).lease(LEASE).wait(PAUSE);
        let jobs = caller.receive(&self.source, request).await?;
        if jobs.is_empty() {
            // A pause or a limit can keep ready messages back.
            let ready = caller.call(ShowQueue::new(&self.source)).await?.counts.ready;
            return Ok((ready > 0).then_some(0));
        }
        let count = jobs.len() as u64;
        let mut by_target = BTreeMap::<_, Vec<_>>::new();
        for job in jobs {
            let target = self.destination.as_ref().or(job.headers.get(SOURCE_HEADER));
            by_target.entry(target.cloned()).or_default().push(job);
        }
        // If one target refuses its messages, this step's other messages are still moved.
        let mut moved = Ok(Some(count));
        for (target, jobs) in by_target {
            let receipts = Claims::from(jobs.iter().map(|job| &job.receipt));
            if let Err(error) = self.move_to(caller, target, jobs).await {
                // If the release fails too, the leases lapse.
                let _ = caller
                    .settle(&self.source, receipts, Settlement::Release(Duration::ZERO))
                    .await;
                moved = Err(error);
            }
        }
        moved
    }

    async fn move_to(
        &self,
        caller: &Caller,
        target: Option<String>,
        jobs: Vec<Delivery>,
    ) -> millpond::Result<()> {
        let target = target.ok_or_else(|| {
            Error::invalid("a message was sent straight to this queue, and so has no source; give a `DestinationArn`")
        })?;
        let add = |commit: Commit, job: Delivery| {
            commit.ack(&self.source, &job.receipt).send(&target, copy_of(job))
        };
        let commit = jobs.into_iter().fold(Commit::new().needing_queues(), add);
        let sent = caller.commit(commit).await.map_err(|error| match error.code() {
            ErrorCode::NotFound => Error::invalid(format!(
                "queue {target:?} has been deleted; create it again, or give another `DestinationArn`"
            )),
            _ => error,
        })?;
        self.progress.lock().moved += sent.len() as u64;
        Ok(())
    }
}

/// Returns a dead letter as a new message.
fn copy_of(job: Delivery) -> NewMessage {
    let id = message_id(&job).into_owned();
    let millpond::Message { body, key, content_type, mut headers, priority, .. } = job.message;
    headers.remove(SOURCE_HEADER);
    headers.entry(DEDUPLICATION_HEADER.into()).and_modify(|old| *old = id);
    NewMessage::from_parts(MessageParts {
        body,
        key,
        content_type,
        headers,
        priority,
        ..Default::default()
    })
}
