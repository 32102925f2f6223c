//! The content types that ChronoQueue's messages can have.

use millpond_core::check::{self, quote};

use crate::payload::{JSON, essence};
use crate::refusal::{Answer, Refusal};

const CONTENT_TYPES: [&str; 5] =
    [JSON, "application/x-json", "application/xml", "application/octet-stream", "text/plain"];

pub fn check_content_type(given: &str, allowed: &[String]) -> Answer<()> {
    let kind = if given.is_empty() { JSON.into() } else { essence(given) };
    let choices: Vec<_> = match allowed {
        [] => CONTENT_TYPES.map(Into::into).into(),
        _ => allowed.iter().map(|allowed| essence(allowed)).collect(),
    };
    if !choices.contains(&kind) {
        let choices = check::cut(&choices.join(", "));
        return Err(Refusal::invalid(format!(
            "the content type is {}; use {choices}",
            quote(&kind)
        )));
    }
    Ok(())
}
