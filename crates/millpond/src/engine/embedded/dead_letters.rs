//! Reads the jobs that are on their way to a dead-letter queue, so that the machine can move them.

use millpond_machine::Inspected;

use super::bodies::Bodies;
use super::shared::Shared;
use crate::Result;

/// Some jobs to move, and the files that they are in.
struct Step {
    jobs: Vec<(u64, Inspected)>,
    bodies: Bodies,
}

impl Step {
    fn next(shared: &Shared) -> Result<Self> {
        shared.locked(|state| {
            let jobs = state.machine.leaving_jobs();
            let bodies = Bodies::pin(state, jobs.iter().flat_map(|(_, job)| job.locations()));
            Ok(Self { jobs, bodies })
        })
    }

    fn finish(self, shared: &Shared) -> Result<()> {
        let read = self.jobs.into_iter().map(|(ticket, job)| Ok((ticket, job.read(&self.bodies)?)));
        let jobs = read.collect::<Result<_>>()?;
        shared.locked(|state| state.run(|machine, cx| machine.move_dead_letters(cx, jobs)))
    }
}

/// Moves a step's worth of jobs, on a thread that may block.
pub fn move_some(shared: &Shared) -> Result<()> {
    Step::next(shared)?.finish(shared)
}

/// Moves a step's worth of jobs for a call that has just made some dead, so that its caller finds
/// them moved. The timer does the rest, and all of it if this fails.
pub async fn move_for_caller(shared: &Shared) {
    if let Ok(Step { jobs, bodies }) = Step::next(shared)
        && let Ok(bodies) = bodies.load().await
    {
        let _ = Step { jobs, bodies }.finish(shared);
    }
}
