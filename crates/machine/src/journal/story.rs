//! The parts of a job's story, each of which is a record of its own, and their bytes.

use millpond_core::internal::*;
use millpond_core::{Attempt, AttemptOutcome, JobAddress, Json, Story};

use super::fields::{Decoded, Malformed, Reader, Writer};

/// The name of one part of a job's story. A later record of the same part replaces an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part(pub u32);

impl Part {
    /// The job's result. It is `null` from when somebody waits for the job's end, so that the job
    /// then stays readable as one with a result does.
    pub const RESULT: Self = Self(0);
    pub const PROGRESS: Self = Self(1);
    /// The id of the job that has taken this one's place.
    pub const REPLACED_BY: Self = Self(2);
    /// The job that this one has become in a dead-letter queue.
    pub const MOVED_TO: Self = Self(3);
    /// The job's first attempt. Each later one has the next number.
    pub const FIRST_ATTEMPT: Self = Self(16);

    pub fn is_attempt(self) -> bool {
        self >= Self::FIRST_ATTEMPT
    }

    pub fn is_known(self) -> bool {
        self <= Self::MOVED_TO || self.is_attempt()
    }

    /// Reads this part's value into `story`. Attempts have to be read in order.
    pub fn read_into(self, story: &mut Story, value: &[u8]) -> Decoded<()> {
        let mut input = Reader(value);
        match self {
            Self::RESULT => story.result = read_json(input.rest_as_text()?)?,
            Self::PROGRESS => story.progress = read_json(input.rest_as_text()?)?,
            Self::REPLACED_BY => story.replaced_by = Some(input.rest_as_text()?.into()),
            Self::MOVED_TO => {
                let (queue, id) = (input.text()?.into(), input.text()?.into());
                story.moved_to = Some(JobAddressFields { queue, id }.build());
            }
            _ => story.add(input.attempt()?),
        }
        Ok(())
    }
}

/// The outcomes of attempts, in the order of their numbers in the journal.
const OUTCOMES: [AttemptOutcome; 5] = {
    use AttemptOutcome::*;
    [Done, Failed, Lapsed, TimedOut, Canceled]
};

/// Reads a stored result or progress. Empty text and `null` are none.
pub fn read_json(text: &str) -> Decoded<Option<Json>> {
    match text {
        "" | "null" => Ok(None),
        _ => text.parse().map(Some).or(Err(Malformed)),
    }
}

/// Returns the value of the part for an attempt that has ended.
pub fn attempt_value(attempt: &Attempt) -> Vec<u8> {
    let outcome = OUTCOMES.iter().position(|outcome| attempt.outcome == Some(*outcome));
    let mut value = Vec::new();
    let mut out = Writer(&mut value);
    out.number(attempt.attempt).byte(outcome.expect("it has ended") as u8);
    out.time(attempt.started_at).time(attempt.ended_at.unwrap_or_default());
    out.text(attempt.worker.as_deref().unwrap_or_default());
    if let Some(error) = &attempt.error {
        out.text(error);
    }
    value
}

/// Returns the value of [`Part::MOVED_TO`].
pub fn address_value(address: &JobAddress) -> Vec<u8> {
    let mut value = Vec::new();
    Writer(&mut value).text(&address.queue).text(&address.id);
    value
}

impl Reader<'_> {
    fn attempt(&mut self) -> Decoded<Attempt> {
        Ok(AttemptFields {
            attempt: self.small()?,
            outcome: Some(*OUTCOMES.get(usize::from(self.byte()?)).ok_or(Malformed)?),
            started_at: self.time()?,
            ended_at: Some(self.time()?),
            worker: self.optional_text()?.map(Into::into),
            error: (!self.0.is_empty()).then(|| self.text()).transpose()?.map(Into::into),
        }
        .build())
    }
}
