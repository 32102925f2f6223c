//! Remembers what a FIFO queue's receives have returned, by their `ReceiveRequestAttemptId`. A client
//! that has lost the reply can then ask again, and need not wait for its groups to become visible.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use millpond::{Claims, Delivery, Limit, Outcome, State};
use millpond_core::Settlement;
use millpond_core::internal::*;
use parking_lot::Mutex;

use super::handle::Handle;
use super::queue_attributes::NO_VISIBILITY;
use super::refusal::Answer;
use crate::access::Caller;

const KEPT_FOR: Duration = Duration::from_mins(5);
const MOST_KEPT: usize = 20_000;

/// What names a receive: its user, its queue and its `ReceiveRequestAttemptId`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct AttemptId {
    pub user: Option<String>,
    pub queue: String,
    pub id: String,
}

#[derive(Clone)]
struct Received {
    handles: Vec<String>,
    at: Instant,
    /// How often the receive has been repeated, each time with an extension of its leases.
    repeats: u32,
}

#[derive(Default)]
pub struct Attempts(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    by_id: HashMap<AttemptId, Received>,
    /// Each receive with its time, oldest first. An id that was used again is here twice.
    order: VecDeque<(Instant, AttemptId)>,
}

impl Attempts {
    pub fn remember(&self, id: AttemptId, jobs: &[Delivery]) {
        let Kept { by_id, order } = &mut *self.0.lock();
        while let Some((at, _)) = order.front()
            && (at.elapsed() >= KEPT_FOR || order.len() >= MOST_KEPT)
        {
            let (at, oldest) = order.pop_front().expect("it was just there");
            if by_id.get(&oldest).is_some_and(|received| received.at == at) {
                by_id.remove(&oldest);
            }
        }
        let at = Instant::now();
        let handles = jobs.iter().map(|job| Handle::text_of(job, &id.queue)).collect();
        by_id.insert(id.clone(), Received { handles, at, repeats: 0 });
        order.push_back((at, id));
    }

    /// Returns the jobs of an earlier receive with this id, and starts their leases again. Returns
    /// `None` if there was no such receive, or if anything has happened to one of its jobs since.
    pub async fn repeat(
        &self,
        caller: &Caller,
        id: &AttemptId,
        lease: Option<Limit<Duration>>,
    ) -> Answer<Option<Vec<Delivery>>> {
        let earlier = self.0.lock().by_id.get(id).cloned();
        let Some(earlier) = earlier.filter(|it| it.at.elapsed() < KEPT_FOR) else {
            return Ok(None);
        };
        let mut jobs = Vec::new();
        for handle in &earlier.handles {
            let handle = Handle::parse(&id.queue, handle)?;
            let Some(job) = handle.job(caller, &id.queue).await? else { return Ok(None) };
            if (job.state, job.attempt, job.extensions)
                != (State::Leased, handle.attempt, earlier.repeats)
            {
                return Ok(None);
            }
            jobs.push(Delivery::new(job, handle.receipt.into()));
        }
        let receipts = Claims::from(jobs.iter().map(|job| &job.receipt));
        let extension = Settlement::Extend(lease.map(|it| it.max(NO_VISIBILITY.into())), None);
        let outcomes = caller.settle(&id.queue, receipts, extension).await?;
        if let Some(received) = self.0.lock().by_id.get_mut(id) {
            received.repeats += 1;
        }
        Ok(outcomes.iter().all(|outcome| *outcome == Outcome::Ok).then_some(jobs))
    }
}
