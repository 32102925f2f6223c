//! The commands that only apply to PostgreSQL: `migrate`, and `check` of a database.

use clap::Args;
use millpond::internals::database::{self, VERSION, deployment};
use millpond_text as text;
use serde_json::json;

use super::{Client, Done, block_on};
use crate::failure::Failure;
use crate::output;

/// Install millpond's schema in a PostgreSQL database, or bring it up to date
#[derive(Args)]
#[command(after_help = "\
It waits for open transactions that use the queue. Workers go on meanwhile.

Examples:
  millpond migrate --postgres postgres://app@db.example.org/shop
  millpond migrate --print > millpond.sql
  millpond migrate --print --from 1 > upgrade.sql")]
pub struct Migrate {
    /// The database; --url or MILLPOND_POSTGRES will do too
    #[arg(long, value_name = "URL")]
    postgres: Option<String>,
    /// Print the SQL, and connect to nothing
    #[arg(long)]
    print: bool,
    /// Print the steps for a schema that has this version [default: there is no schema yet]
    #[arg(long, value_name = "VERSION", requires = "print")]
    from: Option<i32>,
}

impl Migrate {
    pub fn run(self, Client { url, json: as_json, .. }: Client, is_url_typed: bool) -> Done {
        if self.print {
            let unknown = || Failure::Usage(format!("--from takes a version from 1 to {VERSION}"));
            return Ok(output::line(
                database::script(self.from.unwrap_or(0)).ok_or_else(unknown)?.trim_end(),
            )?);
        }
        let variable =
            std::env::var("MILLPOND_POSTGRES").ok().filter(|it| !it.is_empty() && !is_url_typed);
        let is_meant = url.starts_with("postgres") || database::names_a_database(&url);
        let Some(url) = self.postgres.or(variable).or(is_meant.then_some(url)) else {
            return Err(Failure::Usage("give --postgres URL, or --print".into()));
        };
        block_on(Box::pin(async {
            let from = database::migrate(&url).await?;
            if as_json {
                let from_version = from.unwrap_or(VERSION);
                return Ok(output::json(
                    &json!({"version": VERSION, "from_version": from_version, "installed": from.is_some()}),
                )?);
            }
            Ok(output::line(&match from {
                None => format!("the schema millpond is up to date, at version {VERSION}"),
                Some(0) => format!("installed version {VERSION} of the schema millpond"),
                Some(VERSION) => {
                    format!("updated the functions of the schema millpond, at version {VERSION}")
                }
                Some(from) => {
                    format!("migrated the schema millpond from version {from} to {VERSION}")
                }
            })?)
        }))
    }
}

/// Runs `check` on a database, and fails if it finds a danger.
pub fn check(url: &str, as_json: bool) -> Done {
    block_on(Box::pin(async {
        let findings = deployment::check(url).await?;
        let printed = if as_json {
            output::json(&json!({"checks": findings}))
        } else {
            findings.iter().try_for_each(|finding| {
                let status = if finding.dangers.is_empty() { "ok" } else { "DANGER" };
                output::line(&format!("{}: {status}", finding.check))?;
                let mut dangers = finding.dangers.iter();
                dangers
                    .try_for_each(|danger| output::line(&format!("  {}", text::sanitize(danger))))
            })
        };
        match findings.iter().map(|finding| finding.dangers.len() as u64).sum() {
            0 => Ok(printed?),
            count => Err(Failure::Failed(format!("found {}", output::count(count, "danger")))),
        }
    }))
}

/// Returns whether `text` looks like a PostgreSQL address that lacks `://`. Such text must not be
/// taken for a directory, since errors would show its name with the password in it.
pub fn is_mistyped_url(text: &str) -> bool {
    let signs = ["postgres:", "postgresql:", "host=", "password=", "dbname="];
    !text.contains("://") && signs.iter().any(|sign| text.contains(sign))
}
