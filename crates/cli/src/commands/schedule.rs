//! The `schedule` commands, which set, list, preview, pause and delete schedules.

use std::ffi::OsString;
use std::time::SystemTime;

use clap::{Args, Subcommand};
use millpond::internals::*;
use millpond::{NewSchedule, Overlap, Page, Schedule, Timestamp, Timing};
use millpond_core::check::MAX_BATCH;
use millpond_core::json::schedules::{PreviewReply, SchedulesReply};

use super::send::MessageFlags;
use super::{Done, Session, input};
use crate::failure::Failure;
use crate::output;

#[derive(Subcommand)]
pub enum Command {
    /// List schedules with their next runs
    List,
    /// Show a schedule, with its last and its coming runs
    Show { name: String },
    /// Create a schedule, or replace it
    #[command(after_help = "\
Examples:
  millpond schedule set sales --cron '0 9 * * MON' --timezone Europe/Berlin reports weekly
  millpond schedule set payroll --calendar payroll.json payments '{\"run\":\"payroll\"}'")]
    Set(Box<Set>),
    /// Print the coming runs of a cron expression or a calendar; this needs no server
    Preview(Preview),
    /// Send a schedule's message now, and print its id
    Run { name: String },
    /// Stop a schedule's runs
    Pause { name: String },
    /// Let a schedule run again
    Resume { name: String },
    /// Remove a schedule
    Delete { name: String },
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("times").required(true))]
struct TimingFlags {
    /// Five fields, or six with seconds first, or @hourly and the like
    #[arg(long, value_name = "EXPRESSION", group = "times")]
    cron: Option<String>,
    /// A calendar in JSON, or a file with one; - is standard input
    #[arg(long, value_name = "JSON|FILE", group = "times")]
    calendar: Option<String>,
    /// An IANA name, such as Europe/Berlin
    #[arg(long, value_name = "ZONE", default_value = "UTC")]
    timezone: String,
}

#[derive(Args)]
pub struct Set {
    name: String,
    queue: String,
    /// Standard input by default
    body: Option<OsString>,
    #[command(flatten)]
    timing: TimingFlags,
    /// Stop after this many runs
    #[arg(long, value_name = "N")]
    max_runs: Option<u64>,
    /// What to do with a run that is due while the last one's job is unfinished
    #[arg(long, value_parser = ["allow", "skip"], default_value = "allow", ignore_case = true)]
    overlap: String,
    /// Do not run it yet
    #[arg(long)]
    paused: bool,
    #[command(flatten)]
    message: MessageFlags,
}

#[derive(Args)]
pub struct Preview {
    #[command(flatten)]
    timing: TimingFlags,
    /// Start from this time, and not from now
    #[arg(long, value_name = "TIME")]
    after: Option<Timestamp>,
    /// How many to print
    #[arg(long, value_name = "N", default_value_t = 10)]
    count: usize,
}

impl TimingFlags {
    fn timing(&self) -> Result<Timing, Failure> {
        let timing = match &self.calendar {
            Some(calendar) => Timing::calendar(&input::json(calendar)?),
            None => Timing::cron(self.cron.as_deref().unwrap_or_default()),
        };
        Ok(timing.timezone(&self.timezone))
    }
}

impl Preview {
    pub fn run(self, json: bool) -> Done {
        let timing = self.timing.timing()?;
        let after = self.after;
        let runs = timing.runs_after(after.unwrap_or(SystemTime::now().into()), self.count)?;
        if json {
            return Ok(output::json(&PreviewReply { next_runs: runs })?);
        }
        Ok(runs.iter().try_for_each(|run| output::line(&timing.local(*run)))?)
    }
}

impl Command {
    pub async fn run(self, session: &Session) -> Done {
        let broker = &session.broker;
        match self {
            Self::List => list(session).await,
            Self::Show { name } => show(session, &broker.schedule(&name).await?),
            Self::Set(set) => {
                let timing = set.timing.timing()?;
                let message = set.message.with_body(input::body(set.body)?);
                let new = NewSchedule::new(timing, &set.queue, message);
                let new = set.max_runs.into_iter().fold(new, NewSchedule::max_runs);
                let skips = set.overlap.eq_ignore_ascii_case("skip");
                let new = new.overlap(if skips { Overlap::Skip } else { Overlap::Allow });
                let new = if set.paused { new.paused(true) } else { new };
                show(session, &broker.set_schedule(&set.name, new).await?)
            }
            Self::Preview(preview) => preview.run(session.json),
            Self::Run { name } => {
                let schedule = broker.run_schedule(&name).await?;
                let mut runs = schedule.history.iter().take(1);
                session.show(&schedule, || runs.try_for_each(|run| output::line(&run.id)))
            }
            Self::Pause { name } => {
                show_action(session, "paused", &broker.pause_schedule(&name).await?)
            }
            Self::Resume { name } => {
                show_action(session, "resumed", &broker.resume_schedule(&name).await?)
            }
            Self::Delete { name } => {
                show_action(session, "deleted", &broker.delete_schedule(&name).await?)
            }
        }
    }
}

async fn list(session: &Session) -> Done {
    let all =
        Page::all(
            |after| async move { session.broker.schedules(after.as_deref(), MAX_BATCH).await },
        );
    let reply = SchedulesReply { schedules: all.await?, next: None };
    session.show(&reply, || {
        if reply.schedules.is_empty() {
            output::note("no schedules yet; `millpond schedule set --help` shows how to make one");
        }
        let rows = reply.schedules.iter().map(|schedule| {
            let times = schedule.timing.as_cron().unwrap_or("calendar");
            let runs = schedule.runs;
            let Schedule { name, queue, .. } = schedule.clone();
            [name, queue, times.into(), runs.to_string(), next(schedule)]
        });
        output::table(["SCHEDULE", "QUEUE", "TIMES", "RUNS", "NEXT"], rows)
    })
}

/// Returns the `NEXT` column of a schedule: its next run, or why it has none.
fn next(schedule: &Schedule) -> String {
    match (schedule.next_runs.first(), &schedule.last_error) {
        (_, Some(error)) => output::brief(format!("failing: {error}")),
        (Some(run), _) => schedule.timing.local(*run),
        _ => if schedule.paused { "paused" } else { "ended" }.into(),
    }
}

fn show(session: &Session, schedule: &Schedule) -> Done {
    session.show(schedule, || {
        let mut rows = Vec::new();
        let timing = &schedule.timing;
        let mut json = serde_json::json!(schedule);
        let fields = json.as_object_mut().expect("a schedule is an object");
        fields.retain(|name, _| !["name", "calendar", "next_runs", "history"].contains(&&**name));
        rows.push(["name".into(), schedule.name.clone()]);
        rows.extend(timing.as_calendar().map(|json| ["calendar".into(), json.into()]));
        output::add_rows(&mut rows, "", &json);
        let ran = schedule.history.iter().take(5).rev();
        rows.extend(
            ran.map(|run| ["ran".into(), format!("{}  {}", timing.local(run.due_at), run.id)]),
        );
        let coming = schedule.next_runs.iter().take(5);
        rows.extend(coming.map(|run| ["next".into(), timing.local(*run)]));
        output::table(["FIELD", "VALUE"], rows)
    })
}

fn show_action(session: &Session, what: &str, schedule: &Schedule) -> Done {
    session.show(schedule, || output::line(&format!("{what} {}", schedule.name)))
}
