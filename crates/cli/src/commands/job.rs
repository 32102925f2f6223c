//! The `job` commands, which tell a job's story and retry it now, and the wait of `send --wait`.

use std::time::Duration;

use clap::{Args, Subcommand};
use millpond::{Attempt, ErrorCode, JobAddress, Message, State};
use millpond_core::cause::cause_of;
use millpond_core::time::Friendly;
use millpond_text as text;

use super::{Done, Session};
use crate::failure::Failure;
use crate::output;

/// How long one request waits for a job's end. It is short enough for any proxy.
const ONE_WAIT: Duration = Duration::from_secs(30);
/// The pause before asking again of a server that is away.
const RETRY_DELAY: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub enum Command {
    /// Show a job with its attempts, its progress and its result
    Show(Job),
    /// Wait until a job has ended, and print its result. Exit with 1 unless it is done
    Wait(Job),
    /// Make a scheduled or dead job ready now
    Retry(Job),
}

#[derive(Args)]
pub struct Job {
    /// The job's queue
    queue: String,
    /// The job's id, as its send printed it
    id: String,
}

impl Command {
    pub async fn run(self, session: &Session) -> Done {
        let broker = &session.broker;
        match self {
            Self::Show(Job { queue, id }) => show(session, &broker.message(&queue, &id).await?),
            Self::Wait(Job { queue, id }) => {
                // A server that is away from the start is an error, and not a reason to wait.
                broker.message(&queue, &id).await?;
                wait(session, &queue, &id).await
            }
            Self::Retry(Job { queue, id }) => retry(session, &queue, &id).await,
        }
    }
}

async fn retry(session: &Session, queue: &str, id: &str) -> Done {
    let retried = session.broker.retry(queue, id).await;
    if retried.is_err()
        && let Ok(job) = session.broker.message(queue, id).await
        && let Some(JobAddress { queue, id, .. }) = job.moved_to()
    {
        return Err(Failure::Failed(format!(
            "the job has moved to its dead-letter queue {queue}, as {id}; receive it there"
        )));
    }
    let job = retried?;
    session.show(&job, || output::line(&text::sanitize(&format!("{id} is {}", job.state))))
}

/// Refuses to wait in a data directory that this process has open, since no worker could reach it.
pub fn check_can_wait(session: &Session) -> Done {
    if session.owns_directory {
        return Err(Failure::Usage(
            "no worker can reach a directory while this waits in it; start `millpond serve` on it, \
             and leave out --url"
                .into(),
        ));
    }
    Ok(())
}

/// Waits for a job's end, and prints its result. It fails unless the job is done.
pub async fn wait(session: &Session, queue: &str, id: &str) -> Done {
    // In a directory that this process has open, only a job that has already ended can be told of.
    let wait = if session.owns_directory { Duration::ZERO } else { ONE_WAIT };
    let mut was_away = false;
    let job = loop {
        let answer = session.broker.wait_for(queue, id, wait).await;
        let is_away = answer.as_ref().is_err_and(|it| it.code() == ErrorCode::Unavailable);
        if is_away && !was_away {
            output::note("the server is away; still waiting");
        }
        was_away = is_away;
        match answer {
            Ok(job) if job.state.is_finished() => break job,
            Err(_) if is_away && !session.owns_directory => tokio::time::sleep(RETRY_DELAY).await,
            Ok(_) => check_can_wait(session)?,
            Err(error) => {
                let message = format!("job {id} was sent, but its end cannot be read: {error}");
                return Err(Failure::Failed(message));
            }
        }
    };
    session.show(&job, || job.result().map_or(Ok(()), |json| output::json_text(json.as_str())))?;
    let fate = match (job.state, job.replaced_by()) {
        (State::Done, _) => return Ok(()),
        (State::Dead, _) => {
            format!("is dead: {}", cause_of(job.last_error.as_deref().unwrap_or_default()))
        }
        (_, Some(successor)) => format!("was replaced by {successor}"),
        (state, None) => format!("is {state}"),
    };
    Err(Failure::Failed(format!("job {id} {fate}")))
}

fn show(session: &Session, job: &Message) -> Done {
    session.show(job, || {
        let fields = [
            ("id", Some(job.id.clone())),
            ("state", Some(job.state.to_string())),
            ("waiting", job.waiting.as_ref().map(|waiting| waiting.detail.clone())),
            ("key", job.key.clone()),
            ("bundle", job.bundle().map(Into::into)),
            ("after", Some(job.after().join(", ")).filter(|names| !names.is_empty())),
            ("sent", Some(job.created_at.to_string())),
            ("ended", job.finished_at.map(|time| time.to_string())),
            ("body", Some(output::brief(text::body(&job.body)))),
            ("progress", job.progress().map(ToString::to_string)),
            ("result", job.result().map(ToString::to_string)),
            ("error", job.last_error.as_deref().map(output::brief_error)),
            ("replaced by", job.replaced_by().map(Into::into)),
            ("moved to", job.moved_to().map(|to| format!("{} in queue {}", to.id, to.queue))),
        ];
        let rows = fields.into_iter().filter_map(|(name, value)| Some([name.into(), value?]));
        output::table(["FIELD", "VALUE"], rows.chain(job.attempts().iter().map(attempt_row)))
    })
}

fn attempt_row(attempt: &Attempt) -> [String; 2] {
    let Attempt { started_at, ended_at, outcome, worker, error, .. } = attempt;
    let ending = outcome.zip(*ended_at).map_or("running".into(), |(outcome, ended_at)| {
        format!("{outcome} after {}", Friendly(ended_at.since(*started_at)))
    });
    let worker = worker.as_ref().map(|name| format!(" with {name}")).unwrap_or_default();
    let error = error.as_ref().map(|text| format!(": {}", output::brief_error(text)));
    let told = format!("{started_at}{worker}, {ending}{}", error.unwrap_or_default());
    [format!("attempt {}", attempt.attempt), told]
}
