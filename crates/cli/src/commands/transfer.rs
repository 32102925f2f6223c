//! The `export` and `import` commands, which move all of a broker's data as JSON Lines.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use millpond::internals::*;
use millpond_core::export::{Input, Line, MAX_LINE_BYTES, Totals};
use millpond_core::operations;
use millpond_text as text;
use millpond_text::Lines;
use serde_json::json;

use super::{Done, Session, store};
use crate::failure::Failure;
use crate::{output, progress};

/// Write everything as JSON Lines: the backup, and the way to another engine
#[derive(Args)]
#[command(after_help = "\
It is a snapshot of one moment, even while the server is at work.

Examples:
  millpond export backup.jsonl
  millpond export | gzip > backup.jsonl.gz
  millpond export --url ./millpond-data | millpond import --url postgres://app@localhost/shop")]
pub struct Export {
    /// It is replaced only once the export is whole and on disk [default: standard output]
    file: Option<PathBuf>,
}

impl Export {
    pub async fn run(self, session: &Session) -> Done {
        let Some(path) = self.file.filter(|path| path != "-") else {
            return write(session, &mut io::stdout(), io::stdout().is_terminal()).await.map(drop);
        };
        let cannot =
            |error: io::Error| Failure::Failed(format!("cannot write {}: {error}", path.display()));
        let totals = if path.exists() && !path.is_file() {
            // A pipe or a device must not be replaced.
            write(session, &mut File::create(&path).map_err(cannot)?, false).await?
        } else {
            let target = path.canonicalize().unwrap_or_else(|_| path.clone());
            let dir = target.parent().filter(|dir| *dir != "").unwrap_or(Path::new("."));
            let mut file = tempfile::Builder::new()
                .prefix(".millpond-export-")
                .tempfile_in(dir)
                .map_err(cannot)?;
            let unfinished = file.path().to_owned();
            crate::interrupt::on_interrupt(|| drop(std::fs::remove_file(unfinished)))?;
            let totals = write(session, &mut file, false).await?;
            file.as_file().sync_all().map_err(cannot)?;
            file.persist(&target).map_err(|error| cannot(error.error))?;
            File::open(dir).and_then(|dir| dir.sync_all()).map_err(cannot)?;
            totals
        };
        session.show(&totals, || output::line(&format!("exported {totals}")))
    }
}

/// Writes the export to `out`, and returns the totals in its last line. It fails if that line is
/// missing.
async fn write(
    session: &Session,
    out: &mut impl Write,
    is_terminal: bool,
) -> Result<Totals, Failure> {
    /// How much of the export's end is kept, which is more than its last line takes.
    const TAIL_BYTES: usize = 1024;
    let mut export = session.broker.export();
    let mut tail = Vec::new();
    let bar = if is_terminal { progress::none() } else { progress::bytes("exporting", None) };
    while let Some(chunk) = export.next().await? {
        if is_terminal {
            out.write_all(text::sanitize_json(&String::from_utf8_lossy(&chunk)).as_bytes())?;
        } else {
            out.write_all(&chunk)?;
        }
        bar.inc(chunk.len() as u64);
        tail.extend_from_slice(&chunk[chunk.len().saturating_sub(TAIL_BYTES)..]);
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
    }
    out.flush()?;
    match String::from_utf8_lossy(&tail).lines().next_back().map(Line::parse) {
        Some(Ok(Line::End(totals))) => Ok(totals),
        _ => Err(Failure::Failed("the export was cut short; run it again".into())),
    }
}

/// Read an export into this server, database or directory
#[derive(Args)]
#[command(after_help = "\
What is there already is passed over, so an import that was interrupted can be run again.

Examples:
  millpond import backup.jsonl --url ./restored
  gunzip < backup.jsonl.gz | millpond import")]
pub struct Import {
    /// [default: standard input]
    file: Option<PathBuf>,
}

impl Import {
    pub async fn run(self, session: &Session) -> Done {
        if self.file.is_none() && io::stdin().is_terminal() {
            return Err(Failure::Usage("give a FILE, or pipe an export in".into()));
        }
        let lines = Lines::open(&self.file.unwrap_or("-".into()), MAX_LINE_BYTES)
            .map_err(Failure::Failed)?;
        let input = Cell::new(Input::default());
        let added = Cell::new(0);
        let stored = store::all(lines, "importing", async |lines| {
            let mut after = input.get();
            let lines = text::export_lines(lines, &mut after)?;
            added.set(added.get() + session.broker.call(operations::Import::new(lines)).await?);
            input.set(after);
            Ok(())
        });
        let stored = stored.await;
        let Input { has_ended, totals, .. } = input.get();
        let fault = match stored {
            Err(error) if error.is_in_doubt => {
                format!("{}\nimported {totals} before that, and perhaps some of those", error.fault)
            }
            Err(error) => format!(
                "{}\nimported {totals} from the lines before that, and nothing after it",
                error.fault
            ),
            Ok(_) if !has_ended => format!(
                "the export has no `end` line, so it was cut short\nimported {totals} from what there is"
            ),
            Ok(_) => {
                let known = totals.messages_and_events() - added.get();
                let passed_over = if known > 0 {
                    format!("; {known} of the messages and events were there already")
                } else {
                    String::new()
                };
                let mut reply = json!(totals);
                reply["already_there"] = known.into();
                return session
                    .show(&reply, || output::line(&format!("imported {totals}{passed_over}")));
            }
        };
        Err(Failure::Failed(format!("{fault}; it is safe to import again")))
    }
}
