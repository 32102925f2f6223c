//! What the three actions on batches share: the checks of their entries' ids, and their reply.

use std::borrow::Cow;

use millpond_core::check::quote;
use serde::Deserialize;

use super::Call;
use super::output::Output;
use super::parameters::{Text, is_plain_name};
use super::refusal::{Answer, Kind};
use super::reply::Reply;

pub const MOST_ENTRIES: usize = 10;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Batch<T> {
    pub queue_url: Option<String>,
    entries: Option<Vec<T>>,
}

impl<T> Batch<T> {
    /// Returns the entries' ids, which `id_of` takes out of them, and the entries.
    pub fn split<'a>(
        self,
        id_of: impl Fn(&mut T) -> Option<Text<'a>>,
    ) -> Answer<(Vec<Cow<'a, str>>, Vec<T>)> {
        let mut entries = self.entries.unwrap_or_default();
        if entries.is_empty() {
            return Err(Kind::EmptyBatchRequest.because("a batch needs at least one entry"));
        } else if entries.len() > MOST_ENTRIES {
            let message = format!("a batch takes at most {MOST_ENTRIES} entries; split it");
            return Err(Kind::TooManyEntriesInBatchRequest.because(message));
        }
        let mut ids = Vec::with_capacity(entries.len());
        for id in entries.iter_mut().map(|entry| id_of(entry).unwrap_or_default().0) {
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

impl Call<'_> {
    /// Replies to a batch. `members` writes what a successful entry has besides its id.
    pub(super) fn reply_to_batch<T>(
        &self,
        ids: &[Cow<str>],
        answers: &[Answer<T>],
        members: impl Fn(&mut Output, &T),
    ) -> Answer<Reply> {
        let entries = || ids.iter().zip(answers.iter().map(Result::as_ref));
        let successful = entries().filter_map(|(id, answer)| Some((id, answer.ok()?)));
        let failed = entries().filter_map(|(id, answer)| Some((id, answer.err()?)));
        self.reply(|out| {
            let item = [self.action, "ResultEntry"].concat();
            out.list_even_empty(["Successful", &item], successful, |out, (id, answer)| {
                out.record(|out| {
                    out.text("Id", id);
                    members(out, answer);
                });
            });
            out.list_even_empty(
                ["Failed", "BatchResultErrorEntry"],
                failed,
                |out, (id, refusal)| {
                    out.record(|out| {
                        out.text("Id", id);
                        out.text("Code", &refusal.kind.code());
                        out.text("Message", &refusal.message);
                        out.flag("SenderFault", refusal.kind.is_senders_fault());
                    });
                },
            );
        })
    }
}
