//! The export format: JSON Lines that every engine writes and reads. `docs/export.md` describes it.

mod bundle;
mod input;
mod message;
mod output;
mod sparing;

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

pub use bundle::{BundleLine, Following, MemberLine, bundle_conflict};
pub use input::Input;
pub use message::{EventLine, ExportedLinks, ExportedStatus, LeaseLine, MessageLine};
pub use output::{Output, Totals};
pub use sparing::{sparing_events, sparing_messages};

use crate::json::values::Batch;
use crate::{
    Error, GroupChange, NewSchedule, Progress, Result, RetentionChange, SettingsChange, Timestamp,
    json,
};

pub const VERSION: u32 = 2;
/// The longest line of an export: the largest body as base64, plus the largest headers with every
/// character escaped.
pub const MAX_LINE_BYTES: usize = 96 << 20;

/// One line of an export. Each line is self-contained, so an import can resume from any of them.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[serde(expecting = r#"a line of an export, such as {"message":{…}}"#)]
pub enum Line {
    MillpondExport {
        version: u32,
    },
    Schema {
        name: String,
        version: u32,
        created_at: Timestamp,
        schema: String,
    },
    Queue {
        name: String,
        paused: bool,
        settings: Box<SettingsChange>,
    },
    Bundle(BundleLine),
    Member(MemberLine),
    Message(Box<MessageLine>),
    BundleEnd {
        name: String,
    },
    Topic {
        name: String,
        retention: RetentionChange,
        start_offset: u64,
    },
    Event(EventLine),
    Group {
        topic: String,
        name: String,
        cursor: u64,
        #[serde(default)]
        skipped: u64,
        #[serde(default)]
        settings: GroupChange,
    },
    Schedule {
        name: String,
        plan: Box<NewSchedule>,
        progress: Progress,
        /// Whether a run must match both the cron expression's day of the month and its weekday,
        /// when one of them starts with `*/`. If false, either is enough, as in version 1 of the
        /// export.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        both_days: bool,
    },
    End(Totals),
}

impl Line {
    pub fn parse(text: &str) -> Result<Self> {
        json::parse_quickly_as("line", text.as_bytes())
    }
}

pub fn check_version(version: u32) -> Result<()> {
    if !(1..=VERSION).contains(&version) {
        return Err(Error::invalid(format!(
            "the export has version {version}, but this release reads 1 to {VERSION}; upgrade millpond"
        )));
    }
    Ok(())
}

json::api::requests! {
    pub struct ImportRequest {
        /// Up to 10,000 lines of an export, in their order.
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<Object>))]
        lines: Batch<Box<RawValue>>,
    }
}

// The request holds its lines as text, so that their large parser is compiled only in this crate.
impl ImportRequest {
    pub(crate) fn new(lines: Vec<Line>) -> Self {
        let text = |line| to_raw_value(line).expect("lines have only text keys");
        Self { lines: Batch(lines.iter().map(text).collect()) }
    }

    pub(crate) fn into_lines(self) -> Result<Vec<Line>> {
        let lines = self.lines.0.into_iter().enumerate().map(|(index, line)| {
            Line::parse(line.get())
                .map_err(|error| Error::invalid(format!("`lines[{index}]`: {error}")))
        });
        lines.collect()
    }
}
