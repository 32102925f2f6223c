//! pgmq, over PostgreSQL's simple queries. A window's messages are sent as one batch, and consumers
//! read and then delete them.

use super::{Emit, Event, Protocol};
use crate::{Result, config::Config};
use std::collections::VecDeque;

/// A query that is waiting for its result.
enum Pending {
    /// A step of the handshake: the session's startup, or the creation of the queue. The flag is
    /// true for the last step.
    Opening(bool),
    Send(Vec<u64>),
    Read {
        is_empty: bool,
    },
    Delete,
}

pub struct Pgmq {
    queue: String,
    prefetch: u64,
    batch: Vec<u64>,
    batch_sql: String,
    pending: VecDeque<Pending>,
}

impl Pgmq {
    pub fn open(cfg: &Config, index: usize, out: &mut Vec<u8>) -> Self {
        sized(out, b"\0\x03\0\0user\0postgres\0");
        let (batch, batch_sql) = Default::default();
        let pending = [Pending::Opening(index > 0)].into();
        Pgmq { queue: cfg.queue.clone(), prefetch: cfg.prefetch, batch, batch_sql, pending }
    }

    fn query(&mut self, out: &mut Vec<u8>, sql: &str, pending: Pending) {
        out.push(b'Q');
        sized(out, sql.as_bytes());
        self.pending.push_back(pending);
    }
}

/// Writes `bytes` with a length before them and a NUL after, as PostgreSQL's protocol requires.
fn sized(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend((bytes.len() as u32 + 5).to_be_bytes());
    out.extend_from_slice(bytes);
    out.push(0);
}

impl Protocol for Pgmq {
    fn send(&mut self, seq: u64, body: &[u8], _: &mut Vec<u8>) {
        self.batch.push(seq);
        self.batch_sql.extend([
            ",'\"",
            std::str::from_utf8(body).expect("bodies are ASCII"),
            "\"'",
        ]);
    }

    fn end_batch(&mut self, out: &mut Vec<u8>) {
        let queue = &self.queue;
        let bodies = self.batch_sql.trim_start_matches(',');
        let sql = match self.batch.len() {
            0 => return,
            1 => format!("select pgmq.send('{queue}', {bodies}::jsonb)"),
            _ => {
                format!("select count(*) from pgmq.send_batch('{queue}', array[{bodies}]::jsonb[])")
            }
        };
        let batch = std::mem::take(&mut self.batch);
        self.query(out, &sql, Pending::Send(batch));
        self.batch_sql.clear();
    }

    fn pull(&mut self, out: &mut Vec<u8>) {
        if self.pending.is_empty() {
            let queue = &self.queue;
            let prefetch = self.prefetch;
            let sql = format!(
                "select msg_id || message::text from pgmq.read('{queue}', 300, {prefetch})"
            );
            self.query(out, &sql, Pending::Read { is_empty: true });
        }
    }

    fn ack(&mut self, ids: &[String], out: &mut Vec<u8>) {
        let queue = &self.queue;
        let ids = ids.join(",");
        let sql = format!("select count(*) from pgmq.delete('{queue}', array[{ids}]::bigint[])");
        self.query(out, &sql, Pending::Delete);
    }

    fn parse(&mut self, input: &[u8], out: &mut Vec<u8>, emit: Emit) -> Result<Option<usize>> {
        let Some(&[kind, a, b, c, d]) = input.first_chunk() else { return Ok(None) };
        let end = 1 + u32::from_be_bytes([a, b, c, d]) as usize;
        let Some(payload) = input.get(5..end) else { return Ok(None) };
        // Each row has one column, whose value follows six bytes: the column count and the value's
        // length.
        let value = || std::str::from_utf8(&payload[6..]);
        match (kind, self.pending.front_mut()) {
            (b'E', _) => return Err(String::from_utf8_lossy(payload).into()),
            (b'D', Some(Pending::Delete)) => emit(Event::Acked(value()?.parse()?)),
            (b'D', Some(Pending::Read { is_empty })) => {
                let (id, body) =
                    value()?.split_once('"').ok_or("a message that is not a string")?;
                *is_empty = false;
                emit(Event::Delivered { id, body: body.trim_end_matches('"').as_bytes() });
            }
            (b'Z', _) => match self.pending.pop_front().ok_or("a reply without a query")? {
                Pending::Opening(false) => self.query(
                    out,
                    &format!("select pgmq.create('{}')", self.queue),
                    Pending::Opening(true),
                ),
                Pending::Opening(true) => emit(Event::Ready),
                Pending::Send(batch) => {
                    for seq in batch {
                        emit(Event::Confirmed(seq));
                    }
                }
                Pending::Read { is_empty: true } => emit(Event::Empty),
                Pending::Read { .. } | Pending::Delete => {}
            },
            _ => {}
        }
        Ok(Some(end))
    }
}
