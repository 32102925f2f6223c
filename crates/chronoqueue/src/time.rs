//! Converts between protobuf's durations and timestamps and millpond's.

use std::time::{Duration, SystemTime};

use millpond::Timestamp;
use prost_types as pb;

use crate::refusal::{Answer, Refusal};

const LONGEST_SECONDS: i64 = 1000 * 365 * 86_400;
/// The Unix seconds that a protobuf timestamp can have: the years 1 to 9999.
const SECONDS: std::ops::Range<i64> = -62_135_596_800..253_402_300_800;
/// The last second that calendars support, about a day before the end of the year 9999.
const LAST_SECOND: i64 = 253_402_207_199;

/// Reads a duration field in which zero is a real value.
pub fn length_or_zero(field: &str, given: Option<pb::Duration>) -> Answer<Option<Duration>> {
    let read = |given: pb::Duration| {
        let length = Duration::try_from(given).ok().filter(|_| given.seconds <= LONGEST_SECONDS);
        length.ok_or_else(|| {
            Refusal::invalid(format!("`{field}` is out of range; use 0 to 1000 years"))
        })
    };
    given.map(read).transpose()
}

/// Reads a duration field, and treats zero as unset, since clients send zero for an unset field.
pub fn length(field: &str, given: Option<pb::Duration>) -> Answer<Option<Duration>> {
    Ok(length_or_zero(field, given)?.filter(|length| !length.is_zero()))
}

/// Reads a timestamp field. A time before 1970 becomes the start of 1970, which is also long past.
pub fn moment(field: &str, given: Option<pb::Timestamp>) -> Answer<Option<Timestamp>> {
    let read = |pb::Timestamp { seconds, nanos }| {
        if !SECONDS.contains(&seconds) || !(0..1_000_000_000).contains(&nanos) {
            return Err(Refusal::invalid(format!(
                "`{field}` is out of range; use the years 1 to 9999"
            )));
        }
        let millis = seconds.min(LAST_SECOND) * 1000 + i64::from(nanos / 1_000_000);
        Ok(Timestamp::from_unix_millis(millis.try_into().unwrap_or(0)))
    };
    given.map(read).transpose()
}

pub fn duration(length: Duration) -> pb::Duration {
    pb::Duration { seconds: length.as_secs() as i64, nanos: length.subsec_nanos() as i32 }
}

pub fn timestamp(time: Timestamp) -> pb::Timestamp {
    SystemTime::from(time).into()
}

pub fn millis(time: Timestamp) -> i64 {
    time.unix_millis() as i64
}

pub fn now() -> Timestamp {
    SystemTime::now().into()
}
