//! Passes a command's output on, around the progress bar, and keeps the end of it.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use indicatif::ProgressBar;
use millpond_core::check::MAX_ERROR_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// How long to wait for the end of the output, which a process that was left behind can put off.
const LINGER: Duration = Duration::from_secs(1);
/// How many times as long to wait while it is our own reader who is slow.
const MOST_LINGERS: u32 = 60;
/// A longer line is passed on in pieces.
const LINE_BYTES: usize = 8 << 10;

pub struct Relay {
    task: JoinHandle<()>,
    tail: Arc<Mutex<Vec<u8>>>,
    is_writing: Arc<AtomicBool>,
}

impl Relay {
    pub fn start(
        mut from: impl AsyncRead + Unpin + Send + 'static,
        to: impl Write + Send + 'static,
        bar: ProgressBar,
    ) -> Self {
        let tail = Arc::new(Mutex::new(Vec::new()));
        let (kept, to) = (tail.clone(), Arc::new(Mutex::new(to)));
        let is_writing = Arc::new(AtomicBool::new(false));
        let writing = is_writing.clone();
        let task = tokio::spawn(async move {
            let (mut buffer, mut pending) = (vec![0; LINE_BYTES], Vec::new());
            loop {
                let count = from.read(&mut buffer).await.unwrap_or(0);
                pending.extend_from_slice(&buffer[..count]);
                keep(&mut kept.lock().unwrap_or_else(PoisonError::into_inner), &buffer[..count]);
                // The bar would wipe out half a line.
                if !bar.is_hidden() && count == 0 && !pending.is_empty() {
                    pending.push(b'\n');
                }
                let is_held = !bar.is_hidden() && count > 0 && pending.len() < LINE_BYTES;
                let whole_lines =
                    || pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
                let ready: Vec<u8> =
                    pending.drain(..if is_held { whole_lines() } else { pending.len() }).collect();
                if !ready.is_empty() {
                    let (bar, to) = (bar.clone(), to.clone());
                    // A reader that stalls must not keep leases from being extended, nor one that has left fail the job.
                    let write = move || {
                        to.lock()
                            .map(|mut to| to.write_all(&ready).and_then(|()| to.flush()))
                            .is_ok()
                    };
                    writing.store(true, Relaxed);
                    let _ = tokio::task::spawn_blocking(move || bar.suspend(write)).await;
                    writing.store(false, Relaxed);
                }
                if count == 0 {
                    return;
                }
            }
        });
        Self { task, tail, is_writing }
    }

    /// The end of the output, as much as an error can hold.
    pub async fn finish(mut self, stopping: &CancellationToken) -> String {
        for _ in 0..MOST_LINGERS {
            let has_ended = timeout(LINGER, &mut self.task).await.is_ok();
            if has_ended || !self.is_writing.load(Relaxed) || stopping.is_cancelled() {
                break;
            }
        }
        let tail = self.tail.lock().unwrap_or_else(PoisonError::into_inner);
        let text = String::from_utf8_lossy(&tail);
        text[text.ceil_char_boundary(text.len().saturating_sub(MAX_ERROR_BYTES))..].trim().into()
    }
}

/// With a few bytes more, so that the cut need not fall inside a character.
fn keep(tail: &mut Vec<u8>, more: &[u8]) {
    tail.extend_from_slice(more);
    tail.drain(..tail.len().saturating_sub(MAX_ERROR_BYTES + 3));
}
