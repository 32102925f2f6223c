//! What a command is told of its job, and how its output becomes the job's result.

use clap::ValueEnum;
use millpond::internals::*;
use millpond::{Job, Json};
use millpond_core::check::{self, MAX_RESULT_BYTES};

use crate::program::{Held, Input};

/// The longest value that is passed in an environment variable. Linux allows 128 KiB.
const LONGEST_VARIABLE: usize = 100_000;

/// How a command's standard output is read as its job's result.
#[derive(Clone, Copy, ValueEnum)]
pub enum ResultForm {
    Text,
    Json,
}

pub fn input(job: &Job) -> Input<'_> {
    let header = |name| job.headers.get(name).filter(|value| !value.contains('\0')).cloned();
    let max_attempts = job.max_attempts.finite().map_or(-1, i64::from);
    let last_error = job.last_error.as_ref().map(|error| error.replace('\0', "\u{fffd}"));
    // A variable with no value is removed, so that it is not inherited from an outer worker whose
    // job runs this one.
    let variables = [
        ("MILLPOND_QUEUE", Some(job.queue().into())),
        ("MILLPOND_ID", Some(job.id.clone())),
        ("MILLPOND_ATTEMPT", Some(job.attempt.to_string())),
        ("MILLPOND_MAX_ATTEMPTS", Some(max_attempts.to_string())),
        ("MILLPOND_PRIORITY", Some(job.priority.to_string())),
        ("MILLPOND_CREATED_AT", Some(job.created_at.to_string())),
        ("MILLPOND_HEADERS", Some(serde_json::json!(job.headers).to_string())),
        ("MILLPOND_KEY", job.key.clone()),
        ("MILLPOND_BUNDLE", job.bundle().map(Into::into)),
        ("MILLPOND_CONTENT_TYPE", job.content_type.clone()),
        ("MILLPOND_LAST_ERROR", last_error),
        // These are OpenTelemetry's names, so that a traced program carries on the sender's trace.
        ("TRACEPARENT", header("traceparent")),
        ("TRACESTATE", header("tracestate")),
    ];
    let fits = |value: &String| value.len() <= LONGEST_VARIABLE;
    let variables = variables.map(|(name, value)| (name, value.filter(fits))).into();
    // `echo NAME | millpond send` stores a line break, which is no part of the name.
    Input { item: without_line_break(&job.body), stdin: &job.body, variables }
}

/// Returns the result that a command's output stands for, which is none if there is no output.
pub fn result(output: Held, form: ResultForm) -> Result<Option<Json>, String> {
    let output = output.start(MAX_RESULT_BYTES + 1).map_err(|error| error.to_string())?;
    if output.is_empty() {
        return Ok(None);
    } else if output.len() > MAX_RESULT_BYTES {
        return Err("it is over 1 MiB; store it elsewhere, and print where it is".into());
    }
    let text = millpond_text::decode(without_line_break(&output))
        .map_err(|_| "it is not UTF-8 text; store it elsewhere, and print where it is")?;
    let json = match form {
        ResultForm::Text => Json::new(&text),
        ResultForm::Json => text.parse(),
    };
    let result = json.map_err(|error| error.to_string())?.unless_null();
    check::result(result.as_ref()).map_err(|error| error.to_string())?;
    Ok(result)
}

fn without_line_break(bytes: &[u8]) -> &[u8] {
    bytes.strip_suffix(b"\r\n").or(bytes.strip_suffix(b"\n")).unwrap_or(bytes)
}
