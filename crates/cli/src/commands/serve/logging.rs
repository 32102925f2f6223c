//! The server's log, on standard error.

use std::str::FromStr;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, Default)]
pub enum Format {
    #[default]
    Text,
    Json,
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.to_lowercase() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err("use text or json"),
        }
    }
}

pub fn start(level: Level, format: Format) {
    // Other crates log only warnings and errors, since at `debug` they would log bodies and
    // credentials.
    let ours = Targets::new().with_default(level.min(Level::WARN)).with_target("millpond", level);
    let log =
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).with_target(false);
    let log = log.with_max_level(level).log_internal_errors(false);
    match format {
        Format::Text => log.finish().with(ours).init(),
        Format::Json => log.json().flatten_event(true).finish().with(ours).init(),
    }
}
