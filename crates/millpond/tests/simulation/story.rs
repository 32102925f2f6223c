//! What a job has to remember of its attempts: each confirmed failure, and its latest progress.

use millpond::{AttemptOutcome, Message};
use millpond_core::KEPT_ATTEMPTS;

use crate::world::{Moment, World};

/// The confirmed parts of one job's story. Each is named by the moment at which its call began,
/// which is also its error or its progress.
#[derive(Debug, Default)]
pub struct Story {
    pub failures: Vec<Moment>,
    pub reports: Vec<Moment>,
}

pub fn error_of(began: Moment) -> String {
    format!("failure {began}")
}

impl Story {
    pub fn is_empty(&self) -> bool {
        self.failures.is_empty() && self.reports.is_empty()
    }

    pub fn forget_since(&mut self, moment: Moment) {
        self.failures.retain(|began| *began < moment);
        self.reports.retain(|began| *began < moment);
    }

    /// Checks the job as it is read by its id.
    pub fn check(&self, world: &World, job: &Message) {
        if let Some(latest) = self.reports.iter().max() {
            let shown = job.progress().map(|json| json.decode::<Moment>().unwrap());
            assert!(shown >= Some(*latest), "the progress {latest} is lost: {job:?}");
            world.count("progress checked");
        }
        // A story that is full has dropped attempts. It has one too few if the lapse that filled it
        // was taken back.
        let may_be_full = job.attempts().len() + 1 >= KEPT_ATTEMPTS;
        for began in &self.failures {
            let error = Some(error_of(*began));
            let told = job.attempts().iter().filter(|attempt| attempt.error == error);
            let outcomes: Vec<_> = told.map(|attempt| attempt.outcome).collect();
            assert!(
                outcomes == [Some(AttemptOutcome::Failed)] || outcomes.is_empty() && may_be_full,
                "the failure {began} is not told once: {job:?}"
            );
            world.count("failed attempts checked");
        }
    }
}
