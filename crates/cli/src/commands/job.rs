//! The `job` commands, which tell a job's story and retry it now, and the wait of `send --wait`.

use std::time::Duration;

use clap::Subcommand;
use millpond::{Attempt, Message, State};
use millpond_core::cause::cause_of;
use millpond_core::time::Friendly;
use millpond_text as text;

use super::{Done, Session};
use crate::failure::Failure;
use crate::output;

/// How long one request waits for a job's end. It is short enough for any proxy.
const ONE_WAIT: Duration = Duration::from_secs(30);

#[derive(Subcommand)]
pub enum Command {
    /// Show a job with its attempts, its progress and its result
    Show { queue: String, id: String },
    /// Wait until a job has ended, and print its result
    Wait { queue: String, id: String },
    /// Make a scheduled or dead job ready now
    Retry { queue: String, id: String },
}

impl Command {
    pub async fn run(self, session: &Session) -> Done {
        let broker = &session.broker;
        match self {
            Self::Show { queue, id } => show(session, &broker.message(&queue, &id).await?),
            Self::Wait { queue, id } => wait(session, &queue, &id).await,
            Self::Retry { queue, id } => {
                let job = broker.retry(&queue, &id).await?;
                let waits = job.waiting.as_ref().map(|waiting| format!(": {}", waiting.detail));
                let said = format!("{id} is {}{}", job.state, waits.unwrap_or_default());
                session.show(&job, || output::line(&text::sanitize(&said)))
            }
        }
    }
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
    let job = loop {
        let job = session.broker.wait_for(queue, id, wait).await?;
        if job.state.is_finished() {
            break job;
        }
        check_can_wait(session)?;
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
