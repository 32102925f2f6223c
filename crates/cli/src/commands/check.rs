//! The `check` command, which verifies or repairs a data directory. A PostgreSQL URL is passed on
//! to [`super::postgres::check`].

use std::path::PathBuf;

use clap::Args;
use millpond::internals::database::names_a_database;
use millpond::internals::directory::{self, Damage, Finding, LogKind};
use millpond_text as text;
use serde_json::json;

use super::Done;
use crate::failure::Failure;
use crate::{output, progress};

/// Verify a directory that no server has open, or find what endangers a database
#[derive(Args)]
#[command(after_help = "\
The exit status is 1 if there is damage that was not repaired, or a danger.

Examples:
  millpond check ./millpond-data
  millpond check ./millpond-data --repair
  millpond check postgres://app@db.example.org/shop")]
pub struct Check {
    /// A data directory, or that of a millpond-log, or a PostgreSQL URL
    #[arg(value_name = "DIR|URL")]
    dir: PathBuf,
    /// Rebuild each damaged log from what is intact, and keep the original beside it
    #[arg(long)]
    repair: bool,
}

impl Check {
    pub fn run(self, as_json: bool) -> Done {
        if let Some(url) = self.dir.to_str().filter(|text| {
            text.contains("://") || names_a_database(text) || super::postgres::is_mistyped_url(text)
        }) {
            if self.repair {
                return Err(Failure::Usage("--repair is for a directory; leave it out".into()));
            }
            return super::postgres::check(url, as_json);
        }
        let bar = progress::bytes("checking", Some(directory::size(&self.dir)));
        let findings = directory::check(&self.dir, self.repair, &mut |bytes| bar.inc(bytes));
        bar.finish_and_clear();
        let findings = findings?;

        let printed = if as_json {
            output::json(&json!({"logs": findings.iter().map(to_json).collect::<Vec<_>>()}))
        } else {
            let lines = findings.iter().flat_map(|finding| describe(finding, self.repair));
            lines.into_iter().try_for_each(|line| output::line(&text::sanitize(&line)))
        };
        if !self.repair && findings.iter().any(|finding| !finding.report.damage.is_empty()) {
            let advice =
                "found damage; restore a backup, or add --repair to save all that is intact";
            return Err(Failure::Failed(advice.into()));
        }
        Ok(printed?)
    }
}

/// Returns the lines that report on one log: its status, and then each damaged place.
fn describe(Finding { dir, kind, report, original }: &Finding, is_repaired: bool) -> Vec<String> {
    let (title, noun) = match kind {
        LogKind::Journal => ("journal".into(), "record"),
        LogKind::Topic(name) => (format!("topic {name:?}"), "message"),
        LogKind::Messages => (dir.display().to_string(), "message"),
    };
    let status = match (report.damage.is_empty(), is_repaired) {
        (true, _) => "ok",
        (false, true) => "repaired",
        (false, false) => "DAMAGED",
    };
    let mut lines =
        vec![format!("{title}: {status}, {} intact", output::count(report.entries, noun))];
    if report.has_torn_tail {
        lines.push("  it ends with a write that was never confirmed, which is dropped".into());
    }
    for Damage { path, bytes, reason, lost } in &report.damage {
        let range = if bytes.is_empty() { String::new() } else { format!(" to {}", bytes.end) };
        lines.push(format!("  {} at byte offset {}{range}: {reason}", path.display(), bytes.start));
        let verb = if is_repaired { "dropped" } else { "a repair would drop" };
        lines.push(match lost.clone() {
            None => format!("    {verb} what was there; nothing tells how many {noun}s that was"),
            Some(lost) if lost.is_empty() => format!("    no {noun} was there"),
            Some(lost) if lost.end - lost.start == 1 => {
                format!("    {verb} 1 {noun}, at offset {}", lost.start)
            }
            Some(lost) => {
                let count = lost.end - lost.start;
                let last = lost.end - 1;
                format!("    {verb} {count} {noun}s, at offsets {} to {last}", lost.start)
            }
        });
    }
    let drops_any =
        report.damage.iter().any(|damage| damage.lost.as_ref().is_none_or(|lost| !lost.is_empty()));
    if matches!(kind, LogKind::Journal) && drops_any {
        lines.push("  a record is either a job, which is then lost, or a step of one, which may then run again".into());
    }
    lines.extend(
        original.iter().map(|path| format!("  the damaged original is kept in {}", path.display())),
    );
    lines
}

fn to_json(Finding { dir, kind, report, original }: &Finding) -> serde_json::Value {
    let damage = report.damage.iter().map(|Damage { path, bytes, reason, lost }| {
        json!({"path": path.to_string_lossy(), "bytes": bytes, "reason": reason, "lost_offsets": lost})
    });
    json!({
        "dir": dir.to_string_lossy(),
        "topic": if let LogKind::Topic(name) = kind { Some(name) } else { None },
        "intact": report.entries,
        "torn_tail": report.has_torn_tail,
        "damage": damage.collect::<Vec<_>>(),
        "original": original.as_ref().map(|path| path.to_string_lossy()),
    })
}
