//! The `schema` commands, which keep the JSON Schemas that bodies must match.

use clap::Subcommand;
use millpond::internals::*;
use millpond::{Page, Schema};
use millpond_core::check::MAX_BATCH;
use millpond_core::json::schedules::SchemasReply;

use super::{Done, Session, confirm, input};
use crate::output;

#[derive(Subcommand)]
pub enum Command {
    /// List schemas with their latest versions
    List,
    /// Print a schema; a name such as order@2 gives that version
    Show { name: String },
    /// Add a version of a schema, unless the latest is the same
    #[command(after_help = "\
Examples:
  millpond schema set email email.schema.json
  millpond queue set emails --schema email")]
    Set {
        name: String,
        /// A JSON Schema, or a file with one; - is standard input
        #[arg(value_name = "JSON|FILE")]
        schema: String,
    },
    /// Remove all versions of a schema that no queue has
    Delete {
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

impl Command {
    pub async fn run(self, session: &Session) -> Done {
        let broker = &session.broker;
        match self {
            Self::List => {
                let all =
                    Page::all(
                        |after| async move { broker.schemas(after.as_deref(), MAX_BATCH).await },
                    );
                let reply = SchemasReply { schemas: all.await?, next: None };
                let rows =
                    reply.schemas.iter().map(|Schema { name, version, created_at, .. }| {
                        [name.clone(), version.to_string(), created_at.to_string()]
                    });
                session.show(&reply, || output::table(["SCHEMA", "VERSION", "CREATED"], rows))
            }
            Self::Show { name } => {
                let found = broker.schema(&name).await?;
                session.show(&found, || output::json_text(&found.schema))
            }
            Self::Set { name, schema } => {
                let set = broker.register_schema(&name, input::json(&schema)?).await?;
                session.show(&set, || output::line(&format!("{}@{}", set.name, set.version)))
            }
            Self::Delete { name, yes } => {
                confirm(&format!("Remove all versions of {name:?} for good?"), yes)?;
                let deleted = broker.delete_schema(&name).await?;
                session.show(&deleted, || output::line(&format!("deleted {name}")))
            }
        }
    }
}
