//! `migrate`, and `check` of a database.

use clap::Args;
use millpond::postgres::{self, VERSION, deployment};
use serde_json::json;

use super::{Client, Done, block_on};
use crate::failure::Failure;
use crate::output;

/// Install millpond's schema in a PostgreSQL database
#[derive(Args)]
#[command(after_help = "\
Examples:
  millpond migrate --postgres postgres://app@db.example.org/shop
  millpond migrate --print > millpond.sql")]
pub struct Migrate {
    /// The database; --url or MILLPOND_POSTGRES will do too
    #[arg(long, value_name = "URL")]
    postgres: Option<String>,
    /// Print the SQL for a database that lacks the schema, and connect to nothing
    #[arg(long)]
    print: bool,
}

impl Migrate {
    pub fn run(self, Client { url, json: as_json, .. }: Client, is_url_typed: bool) -> Done {
        if self.print {
            return Ok(output::line(postgres::script().trim_end())?);
        }
        let variable =
            std::env::var("MILLPOND_POSTGRES").ok().filter(|it| !it.is_empty() && !is_url_typed);
        let Some(url) = self.postgres.or(variable).or(url.starts_with("postgres").then_some(url))
        else {
            return Err(Failure::Usage("give --postgres URL, or --print".into()));
        };
        block_on(async {
            let installed = postgres::migrate(&url).await?;
            Ok(match (as_json, installed) {
                (true, _) => output::json(&json!({"version": VERSION, "installed": installed})),
                (_, true) => {
                    output::line(&format!("installed version {VERSION} of the schema millpond"))
                }
                (_, false) => output::line(&format!(
                    "the schema millpond is up to date, at version {VERSION}"
                )),
            }?)
        })
    }
}

pub fn check(url: &str, as_json: bool) -> Done {
    block_on(async {
        let findings = deployment::check(url).await?;
        let printed = if as_json {
            output::json(&json!({"checks": findings}))
        } else {
            findings.iter().try_for_each(|finding| {
                let verdict = if finding.dangers.is_empty() { "ok" } else { "DANGER" };
                output::line(&format!("{}: {verdict}", finding.check))?;
                let mut dangers = finding.dangers.iter();
                dangers
                    .try_for_each(|danger| output::line(&format!("  {}", output::harmless(danger))))
            })
        };
        match findings.iter().map(|finding| finding.dangers.len() as u64).sum() {
            0 => Ok(printed?),
            count => Err(Failure::Failed(format!("found {}", output::count(count, "danger")))),
        }
    })
}

/// It would be taken for a directory, whose name is shown in errors, password and all.
pub fn is_mistyped_url(text: &str) -> bool {
    let signs = ["postgres:", "postgresql:", "host=", "password=", "dbname="];
    !text.contains("://") && signs.iter().any(|sign| text.contains(sign))
}
