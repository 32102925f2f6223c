//! Converts messages' rows, which travel as JSON, for an export or an import.

use std::collections::{BTreeMap, HashMap};

use millpond_core::export::{ExportedStatus, Following, LeaseLine, MessageLine};
use millpond_core::internal::*;
use millpond_core::{Limit, NewMessage, Result, State, Timestamp};
use millpond_schema::Validator;
use serde::{Deserialize, Serialize};

use super::jobs::{AttemptRow, Extra};
use super::{duration, limit, millis, overriding, storable, stored, time};

/// The columns of `messages` that say where a message is in its life, under their own names.
#[derive(Serialize, Deserialize)]
struct StatusRow {
    state: String,
    remembered_as: Option<State>,
    /// The message's place in its key's line. Only whether there is one matters.
    place: Option<i64>,
    attempts: u32,
    created_at: i64,
    at: Option<i64>,
    expires_at: Option<i64>,
    ttl_from: Option<i64>,
    last_error: Option<String>,
    leased_at: Option<i64>,
    lease_length: Option<i64>,
    worker: Option<String>,
    extensions: u32,
    has_lapsed: bool,
    timeout: Option<i64>,
    extra: Option<Extra>,
    story: Option<Vec<AttemptRow>>,
    progress: Option<String>,
    result: Option<String>,
}

/// The columns of `messages` that a send sets, and the time of the export.
#[derive(Deserialize)]
struct SentRow {
    id: String,
    key: Option<String>,
    content_type: Option<String>,
    headers: Option<String>,
    priority: u32,
    max_attempts: Option<i64>,
    lease: Option<i64>,
    schema_serial: Option<i64>,
    was_released: bool,
    exported_at: i64,
}

/// Returns the statuses of imported messages as a JSON array of rows.
pub fn statuses(all: &[(NewMessage, ExportedStatus)]) -> String {
    let number = |time: Timestamp| time.unix_millis() as i64;
    let rows = all.iter().map(|(message, status)| {
        let story = &status.story;
        let lease = status.lease.as_ref();
        StatusRow {
            state: match status {
                ExportedStatus { is_remembered: true, .. } => "remembered".into(),
                ExportedStatus { is_held: true, .. } => "held".into(),
                ExportedStatus { state, .. } => state.to_string(),
            },
            remembered_as: status.is_remembered.then_some(status.state),
            place: status.is_in_line.then_some(0),
            attempts: status.attempt,
            has_lapsed: status.is_suspect,
            timeout: overriding(message.options().timeout),
            extra: Extra::imported(message.options(), status.links, story),
            story: (!story.attempts.is_empty())
                .then(|| story.attempts.iter().map(AttemptRow::new).collect()),
            progress: story.progress.as_ref().map(ToString::to_string),
            result: story.result.as_ref().map(ToString::to_string),
            created_at: number(status.created_at),
            at: status.time.or(lease.map(|_| Timestamp::NEVER)).map(number),
            expires_at: status.expires_at.map(number),
            ttl_from: status.ttl_from.map(number),
            last_error: status.last_error.as_deref().map(storable),
            leased_at: lease.map(|lease| number(lease.at)),
            lease_length: lease.and_then(|lease| lease.length.0.finite()).map(millis),
            worker: lease.and_then(|lease| lease.worker.clone()),
            extensions: lease
                .map_or(0, |lease| lease.extensions.min(millpond_core::check::MAX_IMPORTED_COUNT)),
        }
    });
    serde_json::to_string(&rows.collect::<Vec<_>>()).expect("rows have only text keys")
}

/// Builds a message's line of an export. `json` is its row of `messages`, without the body and with
/// its `id`. `schemas` has each schema version by its serial number.
pub fn message_line(
    queue: &str,
    json: &str,
    body: Vec<u8>,
    schemas: &HashMap<i64, Validator>,
) -> Result<MessageLine> {
    let mut row: StatusRow = stored(json)?;
    let sent: SentRow = stored(json)?;
    // An import checks no schema, so a message that would fail its check on delivery is exported as
    // dead.
    let waits = matches!(&*row.state, "ready" | "held" | "scheduled");
    if let Some(schema) =
        sent.schema_serial.filter(|_| waits).and_then(|serial| schemas.get(&serial))
        && let Err(mismatch) = schema.check_body(&body)
    {
        row.state = "dead".into();
        row.place = None;
        row.at = Some(sent.exported_at);
        row.last_error = Some(millpond_core::cause::shorten(mismatch.to_string()));
    }
    let own = |bound: i64| Some(bound).filter(|bound| *bound >= 0);
    let extra = row.extra.unwrap_or_default();
    let (progress, result) = (row.progress.as_deref(), row.result.as_deref());
    let story = extra.story(row.story.unwrap_or_default(), progress, result)?;
    let (mut options, mut links) = extra.exported();
    options.timeout = row.timeout.map(|length| limit(own(length), duration));
    let is_untouched = waits && row.attempts == 0 && !sent.was_released && row.last_error.is_none();
    links.replacing_since = links.replacing_since.filter(|_| is_untouched);
    if matches!(&*row.state, "done" | "canceled") {
        links.following = Following::Released;
    }
    let message = NewMessage::from_parts(MessageParts {
        options: options.boxed(),
        id: Some(sent.id),
        key: sent.key,
        content_type: sent.content_type,
        headers: sent.headers.as_deref().map_or(Ok(BTreeMap::new()), stored)?,
        priority: sent.priority,
        max_attempts: sent.max_attempts.map(|most| limit(own(most), |most| most as u32)),
        lease: sent.lease.map(|length| limit(own(length), duration)),
        ..NewMessage::new(body).into_parts()
    });
    let is_held = row.state == "held";
    let length: Limit<_> = limit(row.lease_length, duration);
    let state = row
        .remembered_as
        .or(is_held.then_some(State::Ready))
        .map_or_else(|| row.state.parse(), Ok)?;
    let status = ExportedStatus {
        state,
        is_remembered: row.remembered_as.is_some(),
        is_held,
        is_in_line: row.place.is_some(),
        is_suspect: row.has_lapsed,
        attempt: row.attempts,
        story,
        links,
        created_at: time(row.created_at),
        time: row.at.filter(|at| *at as u64 != Timestamp::NEVER.unix_millis()).map(time),
        expires_at: row.expires_at.map(time),
        ttl_from: row.ttl_from.map(time),
        last_error: row.last_error,
        lease: row
            .leased_at
            .filter(|_| state == State::Leased)
            .map(|at| LeaseLine::new(time(at), length, row.worker, row.extensions)),
    };
    Ok(MessageLine::new(queue, message, status))
}
