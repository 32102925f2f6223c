//! The `bundle` commands, which count a bundle's members, list their results and cancel it.

use clap::Subcommand;
use millpond_core::json::api::ResultsReply;

use super::{Done, Session};
use crate::output;

/// How many members one request asks for.
const PAGE: usize = 1000;

#[derive(Subcommand)]
pub enum Command {
    /// Count a bundle's members by state
    Show {
        /// The bundle's name
        name: String,
    },
    /// List a bundle's members with their results, in the order of sending
    Results {
        /// The bundle's name
        name: String,
    },
    /// Cancel a bundle's members and followers
    Cancel {
        /// The bundle's name
        name: String,
    },
}

impl Command {
    pub async fn run(self, session: &Session) -> Done {
        let broker = &session.broker;
        match self {
            Self::Show { name } => {
                let bundle = broker.bundle(&name).await?;
                let mut rows =
                    vec![["name".into(), name], ["queues".into(), bundle.queues.join(", ")]];
                output::add_rows(&mut rows, "", &serde_json::json!(bundle.counts));
                session.show(&bundle, || output::table(["FIELD", "VALUE"], rows))
            }
            Self::Results { name } => results(session, &name).await,
            Self::Cancel { name } => {
                session.show_count("canceled", broker.cancel_bundle(&name).await?)
            }
        }
    }
}

/// Prints the members a page at a time, since a bundle can have millions.
async fn results(session: &Session, name: &str) -> Done {
    let mut after = None;
    loop {
        let page = session.broker.bundle_results(name, after.as_deref(), PAGE).await?;
        let reply = ResultsReply { results: page.items, next: page.next };
        session.show(&reply, || {
            let rows = reply.results.iter().map(|member| {
                let result = member.result.as_ref().map(ToString::to_string).unwrap_or_default();
                [
                    member.queue.clone(),
                    member.id.clone(),
                    member.state.to_string(),
                    output::brief(result),
                ]
            });
            output::table(["QUEUE", "ID", "STATE", "RESULT"], rows)
        })?;
        after = reply.next;
        if after.is_none() {
            return Ok(());
        }
    }
}
