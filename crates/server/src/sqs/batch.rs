//! What the three actions on batches share: the checks of their entries' ids, and their reply.

use millpond_core::check::quote;
use serde::Deserialize;

use super::parameters::is_plain_name;
use super::refusal::{Answer, Kind};
use super::reply::{Part, Record, Reply};

pub const MOST_ENTRIES: usize = 10;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Batch<T> {
    pub queue_url: Option<String>,
    entries: Option<Vec<T>>,
}

impl<T> Batch<T> {
    /// Returns the entries' ids, which `id_of` takes out of them, and the entries.
    pub fn split(self, id_of: impl Fn(&mut T) -> Option<String>) -> Answer<(Vec<String>, Vec<T>)> {
        let mut entries = self.entries.unwrap_or_default();
        if entries.is_empty() {
            return Err(Kind::EmptyBatchRequest.because("a batch needs at least one entry"));
        } else if entries.len() > MOST_ENTRIES {
            let message = format!("a batch takes at most {MOST_ENTRIES} entries; split it");
            return Err(Kind::TooManyEntriesInBatchRequest.because(message));
        }
        let mut ids = Vec::with_capacity(entries.len());
        for id in entries.iter_mut().map(|entry| id_of(entry).unwrap_or_default()) {
            if !is_plain_name(&id) {
                let rule = "use 1 to 80 letters, digits, hyphens and underscores";
                return Err(
                    Kind::InvalidBatchEntryId.because(format!("an `Id` is {}; {rule}", quote(&id)))
                );
            } else if ids.contains(&id) {
                let message =
                    format!("two entries have the `Id` {}; give each its own", quote(&id));
                return Err(Kind::BatchEntryIdsNotDistinct.because(message));
            }
            ids.push(id);
        }
        Ok((ids, entries))
    }
}

/// Returns the reply to a batch. `item` is the name of a successful entry in XML.
pub fn reply(item: &'static str, ids: Vec<String>, answers: Vec<Answer<Record>>) -> Reply {
    let (mut successful, mut failed) = (Vec::new(), Vec::new());
    for (id, answer) in ids.into_iter().zip(answers) {
        match answer {
            Ok(mut members) => {
                members.insert(0, ("Id", id.into()));
                successful.push(Part::Record(members));
            }
            Err(refusal) => failed.push(Part::Record(vec![
                ("Id", id.into()),
                ("Code", refusal.kind.code().into()),
                ("Message", refusal.message.into()),
                ("SenderFault", Part::Flag(refusal.kind.is_senders_fault())),
            ])),
        }
    }
    Some(vec![
        ("Successful", Part::RequiredList(item, successful)),
        ("Failed", Part::RequiredList("BatchResultErrorEntry", failed)),
    ])
}
