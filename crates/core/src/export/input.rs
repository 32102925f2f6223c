//! Reads an export line by line, and checks that it is complete.

use super::{Line, Totals};
use crate::{Error, Result};

/// A reader of an export's lines. It checks that the export has one start and one end, and that the
/// totals in the end line are right.
#[derive(Clone, Copy, Default)]
pub struct Input {
    has_started: bool,
    pub has_ended: bool,
    pub totals: Totals,
}

impl Input {
    pub fn read(&mut self, text: &str) -> Result<Line> {
        let line = Line::parse(text).map_err(|error| match self.has_started {
            true => error,
            false => Error::invalid(format!("this is not an export of millpond's: {error}")),
        })?;
        if let Some(fault) = self.fault(&line) {
            return Err(Error::invalid(fault));
        }
        self.has_started = true;
        self.has_ended = matches!(line, Line::End(_));
        self.totals.count(&line);
        Ok(line)
    }

    /// Returns why `line` cannot come next, or `None` if it can.
    fn fault(&self, line: &Line) -> Option<String> {
        Some(match line {
            _ if self.has_ended => {
                "it follows the export's `end`; import one export at a time".into()
            }
            Line::MillpondExport { .. } if self.has_started => {
                "a second export starts here, before the first has its `end`".into()
            }
            Line::MillpondExport { .. } => return None,
            _ if !self.has_started => {
                "an export starts with a `millpond_export` line, which is missing".into()
            }
            Line::End(totals) if *totals != self.totals => format!(
                "the export was written with {totals}, but has {}; lines are missing or were added",
                self.totals
            ),
            _ => return None,
        })
    }
}
