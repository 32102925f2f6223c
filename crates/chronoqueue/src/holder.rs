//! The worker and attempt that own a ChronoQueue lease. They are stored in the lease's worker name,
//! as in `worker-1a2b3c4d attempt=9f… lease=45s`.

use std::fmt;
use std::time::Duration;

use millpond_core::check::{self, MAX_NAME_BYTES};
use millpond_core::time::{Friendly, parse_duration};
use tonic::Code;

use crate::refusal::{Answer, Refusal};

const ATTEMPT: &str = " attempt=";
const LEASE: &str = " lease=";

/// The owner of a lease. If the lease was taken through another protocol, `attempt` is empty.
#[derive(Default)]
pub struct Holder {
    pub worker: String,
    pub attempt: String,
    /// The lease duration that `GetNextMessage` asked for, if any.
    pub lease: Option<Duration>,
}

impl Holder {
    /// Makes a holder, with a random id in place of each empty one. A generated worker id is new
    /// for each attempt, since it is the only id that old clients send back.
    pub fn new(worker: &str, attempt: &str, lease: Option<Duration>) -> Answer<Self> {
        let mut random = [0; 20];
        getrandom::fill(&mut random)
            .map_err(|error| Refusal::new(Code::Internal, error.to_string()))?;
        let hex: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
        let holder = Self {
            worker: if worker.is_empty() { format!("worker-{}", &hex[..8]) } else { worker.into() },
            attempt: if attempt.is_empty() { &hex[8..] } else { attempt }.into(),
            lease,
        };
        let name = holder.to_string();
        let read = Self::of(Some(&name));
        if check::name("", &name).is_err()
            || (&read.worker, &read.attempt) != (&holder.worker, &holder.attempt)
        {
            return Err(Refusal::invalid(format!(
                "`worker_id` and `attempt_id` take about {} bytes together, with no control \
                 character, {ATTEMPT:?} or {LEASE:?}",
                MAX_NAME_BYTES - 32
            )));
        }
        Ok(holder)
    }

    /// Parses the worker name that is stored on a lease.
    pub fn of(name: Option<&str>) -> Self {
        let name = name.unwrap_or_default();
        let (worker, rest) = name.split_once(ATTEMPT).unwrap_or((name, ""));
        let (attempt, lease) = rest.split_once(LEASE).unwrap_or((rest, ""));
        Self { worker: worker.into(), attempt: attempt.into(), lease: parse_duration(lease).ok() }
    }

    /// Returns whether the given ids identify this holder. Two empty ids match any holder. If an
    /// attempt id is given, the worker id is ignored, since a ChronoQueue 1.1.1 client sends junk
    /// as its worker id.
    pub fn is(&self, worker: &str, attempt: &str) -> bool {
        if attempt.is_empty() {
            worker.is_empty() || worker == self.worker
        } else {
            attempt == self.attempt
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{ATTEMPT}{}", self.worker, self.attempt)?;
        if let Some(lease) = self.lease {
            write!(f, "{LEASE}{}", Friendly(lease))?;
        }
        Ok(())
    }
}
