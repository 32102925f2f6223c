//! A connection's open transactions. Nothing reaches the broker before a COMMIT.

use std::collections::HashMap;

use millpond::{Error, Result};
use millpond_core::check::{MAX_BATCH, MAX_BATCH_BYTES, quote, too_large};

use crate::push::Transaction;

const MOST_OPEN: usize = 64;
/// The most bytes in all open transactions: one batch of bodies, and room for their headers.
const MOST_BYTES: usize = MAX_BATCH_BYTES + (4 << 20);
/// About what a message takes in memory beside its frame's bytes.
const FRAME_OVERHEAD: usize = 256;

/// A connection's open transactions. Together they contain no more than one commit can take.
#[derive(Default)]
pub struct Transactions {
    /// The transactions by name, each with the size of its frames.
    open: HashMap<String, (Transaction, usize)>,
    frames: usize,
    bytes: usize,
}

impl Transactions {
    pub fn bytes(&self) -> usize {
        self.bytes + self.frames * FRAME_OVERHEAD
    }

    pub fn begin(&mut self, name: &str) -> Result<()> {
        if self.open.contains_key(name) {
            let message = format!("transaction {} is open; COMMIT or ABORT it first", quote(name));
            return Err(Error::invalid(message));
        } else if self.open.len() == MOST_OPEN {
            let message = format!("{MOST_OPEN} transactions are open; COMMIT or ABORT some first");
            return Err(too_large(message));
        }
        self.open.insert(name.into(), Default::default());
        Ok(())
    }

    /// Counts a frame of `bytes` against the limits, and returns the transaction to add it to.
    pub fn grow(&mut self, name: &str, bytes: usize) -> Result<&mut Transaction> {
        let (transaction, transaction_bytes) =
            self.open.get_mut(name).ok_or_else(|| not_open(name))?;
        if self.frames == MAX_BATCH || self.bytes + bytes > MOST_BYTES {
            return Err(too_large(format!(
                "a connection's open transactions hold at most {MAX_BATCH} frames and 64 MiB; \
                 COMMIT more often"
            )));
        }
        self.frames += 1;
        self.bytes += bytes;
        *transaction_bytes += bytes;
        Ok(transaction)
    }

    /// Removes a transaction, and returns it with the size of its frames.
    pub fn end(&mut self, name: &str) -> Result<(Transaction, usize)> {
        let (transaction, bytes) = self.open.remove(name).ok_or_else(|| not_open(name))?;
        self.frames -= transaction.sends.len() + transaction.settles.len();
        self.bytes -= bytes;
        Ok((transaction, bytes))
    }
}

fn not_open(name: &str) -> Error {
    Error::invalid(format!("transaction {} is not open; BEGIN it first", quote(name)))
}
