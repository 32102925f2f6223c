//! A batch while it runs: what becomes of each item, and the summary at the end.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use indicatif::ProgressBar;
use millpond::internals::*;
use millpond::{Job, JobError};
use millpond_core::cause::cause_of;
use millpond_core::time::Friendly;
use millpond_text as text;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::record::Record;
use crate::commands::Done;
use crate::failure::Failure;
use crate::output;
use crate::program::{Ending, Failed, Held, Input, Program, Written, give_back, is_output_closed};

/// How many characters of an item or an error are shown in a line about it.
const SHOWN_CHARACTERS: usize = 200;

pub struct Batch {
    pub program: Program,
    /// Canceled once each item is done or has failed.
    pub is_over: CancellationToken,
    items: Vec<Vec<u8>>,
    /// How many items an earlier run has done.
    skipped: usize,
    bar: ProgressBar,
    tally: Mutex<Tally>,
}

struct Tally {
    record: Record,
    /// Why each item that is out of retries has failed, by its index.
    failures: BTreeMap<usize, String>,
    /// The last byte that this run has written to standard output.
    last_output: Option<u8>,
}

/// Returns the id of an item's job, which is its number in the list.
pub fn id_of(index: usize) -> String {
    (index + 1).to_string()
}

impl Batch {
    pub fn new(program: Program, items: Vec<Vec<u8>>, record: Record, bar: ProgressBar) -> Self {
        let skipped = record.done();
        let tally = Mutex::new(Tally { record, failures: BTreeMap::new(), last_output: None });
        Self { program, is_over: CancellationToken::new(), items, skipped, bar, tally }
    }

    pub async fn handle(self: Arc<Self>, job: Job) -> Result<(), JobError> {
        // Anybody on this machine can send to the dashboard's port. So a job's body is never used,
        // and its id has to name an item that is left.
        let index = job.id.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
        let index =
            index.filter(|index| id_of(*index) == job.id && self.tally().record.is_left(*index));
        let index = index.ok_or_else(|| JobError::dead("this is not one of the batch's items"))?;
        // The dashboard can retry an item that has failed.
        self.tally().failures.remove(&index);

        let variables = vec![("MILLPOND_ATTEMPT", Some(job.attempt.to_string()))];
        match self
            .program
            .run(&job, Input { item: &self.items[index], stdin: &[], variables })
            .await
        {
            Ending::Succeeded(written) => {
                // An item is done only once its output is written.
                if !self.print(written, None).await {
                    return Err(give_back());
                }
                let mut tally = self.tally();
                if let Err(fault) = tally.record.mark_done(index) {
                    self.program.give_up(fault);
                }
                self.show_progress(&tally);
                Ok(())
            }
            Ending::Failed(failed) => Err(self.fail(&job, index, failed).await),
            Ending::Unfit(why) => Err(JobError::dead(why)),
            Ending::Lost(lost) => Err(lost.into()),
            Ending::Stopped => Err(give_back()),
        }
    }

    async fn fail(&self, job: &Job, index: usize, failed: Failed) -> JobError {
        let Failed { how, error, mut written, .. } = failed;
        let mut note =
            format!("item \"{}\" failed ({how})", shown(&text::body(&self.items[index])));
        if !job.is_last_attempt() {
            // The retry writes the output again, and a reader should get it only once.
            written.output = Held::default();
            note += &format!(" on attempt {}; it will be retried", job.attempt);
        }
        self.print(written, Some(note)).await;
        if job.is_last_attempt() {
            let cause = shown(cause_of(&error));
            let why = if cause.is_empty() { how.clone() } else { format!("{how}: {cause}") };
            let mut tally = self.tally();
            tally.failures.insert(index, why);
            self.show_progress(&tally);
        }
        JobError::from(if error.is_empty() { how } else { error })
    }

    async fn print(&self, written: Written, note: Option<String>) -> bool {
        if let last @ Some(_) = written.output.last_byte {
            self.tally().last_output = last;
        }
        self.program.print(written, note).await
    }

    fn show_progress(&self, tally: &Tally) {
        let (done, failed) = (tally.record.done(), tally.failures.len());
        self.bar.set_position((done - self.skipped + failed) as u64);
        if failed > 0 {
            self.bar.set_message(format!(", {failed} failed"));
        }
        if done + failed == self.items.len() {
            self.is_over.cancel();
        }
    }

    /// Keeps or removes the record, and sums up. It fails unless every item is done.
    pub fn finish(&self, took: Duration, is_json: bool) -> Done {
        self.bar.finish_and_clear();
        let Tally { record, failures, last_output } = &mut *self.tally();
        let (done, failed) = (record.done(), failures.len());
        let left = self.items.len() - done - failed;
        let fault = self.program.fault.get();
        // A reader such as `head` has thrown away some of the output of the items that are done, so
        // the next run has to do them again. But Ctrl-C ends the other programs of a pipe too.
        let is_output_lost = matches!(fault, Some(Failure::PipeClosed))
            && !self.program.shutdown.is_signaled.load(Relaxed);
        let is_kept = 0 < done && done < self.items.len() && !is_output_lost;
        if is_kept { record.keep() } else { record.remove() }?;

        let item = |index: &usize| text::body(&self.items[*index]);
        if is_json {
            let failures = failures.iter().map(|(at, why)| json!({"item": item(at), "error": why}));
            let (failures, skipped) = (failures.collect::<Vec<_>>(), self.skipped);
            let summary = json!({"done": done - skipped, "skipped": skipped, "failed": failures, "left": left});
            // The exit status has to tell of the items, even if nobody reads this.
            if last_output.is_some_and(|last| last != b'\n') {
                let _ = output::line("");
            }
            let _ = output::json(&summary);
        }
        if failed > 0 {
            output::note(&format!("{} failed:", output::count(failed as u64, "item")));
        }
        for (index, why) in failures.iter() {
            output::note(&text::sanitize(&format!("  {}: {why}", shown(&item(index)))));
        }
        let took = Friendly(Duration::from_millis(took.as_millis() as u64 / 100 * 100));
        let summary =
            format!("{done} of {} done in {took}", output::count(self.items.len() as u64, "item"));
        let advice = if is_kept { advice_to_go_on(last_output.is_some()) } else { "" };
        match fault {
            Some(Failure::PipeClosed) if is_output_lost => {
                Err(Failure::Failed(format!("stopped, since the output was closed; {summary}")))
            }
            Some(Failure::Failed(fault)) => {
                Err(Failure::Failed(format!("{fault}\nmillpond: stopped with {summary}{advice}")))
            }
            _ if left > 0 => Err(Failure::Failed(format!("stopped with {summary}{advice}"))),
            _ if failed > 0 => Err(Failure::Failed(format!("{summary}{advice}"))),
            _ => {
                if io::stderr().is_terminal() {
                    output::note(&summary);
                }
                Ok(())
            }
        }
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Says how to do the rest of a batch without losing what the items that are done have printed.
fn advice_to_go_on(has_output: bool) -> &'static str {
    if !has_output || io::stdout().is_terminal() {
        "; run the same command again to do the rest"
    } else if is_output_closed() {
        ". The program that read their output has ended, and may have lost it. Run the same command \
         again to do the rest, or with --from-scratch to get all of the output"
    } else {
        "; run the same command again to do the rest. That run prints only its own output, so append it \
         to a file with >>"
    }
}

pub fn shown(text: &str) -> String {
    match text.char_indices().nth(SHOWN_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}
