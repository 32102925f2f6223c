//! SQS's JSON protocol, in batches: so `--window` and `--prefetch` can be 10 at most. With `--keys`,
//! the queue is a FIFO one.

use super::{Emit, Event, Protocol, http};
use crate::{Result, config::Config};
use std::collections::VecDeque;

/// SDKs sign every request. A server without users does not verify this, but has to read it.
const SIGNATURE: &str = "X-Amz-Date: 20270101T000000Z\r\nAuthorization: AWS4-HMAC-SHA256 \
    Credential=qload/20270101/us-east-1/sqs/aws4_request, SignedHeaders=content-type;host;x-amz-date;x-amz-target, \
    Signature=0000000000000000000000000000000000000000000000000000000000000000\r\n";

/// A request that is waiting for its response.
enum Pending {
    Create,
    Send(Vec<u64>),
    Receive,
    Delete(usize),
}

pub struct Sqs {
    cfg: Config,
    /// The start of each request's JSON, which names the queue.
    start: String,
    batch: Vec<u64>,
    entries: Vec<u8>,
    pending: VecDeque<Pending>,
    is_closed: bool,
}

impl Sqs {
    pub fn open(cfg: &Config, out: &mut Vec<u8>) -> Self {
        let (ending, attributes) =
            if cfg.keys.is_some() { (".fifo", r#""FifoQueue":"true""#) } else { ("", "") };
        let name = format!("{}{ending}", cfg.queue);
        let create = format!(r#"{{"QueueName":"{name}","Attributes":{{{attributes}}}}}"#);
        post(out, "CreateQueue", &[create.as_bytes()]);
        let start = format!(r#"{{"QueueUrl":"http://localhost/123456789012/{name}","#);
        let (batch, entries) = Default::default();
        Sqs {
            cfg: cfg.clone(),
            start,
            batch,
            entries,
            pending: [Pending::Create].into(),
            is_closed: false,
        }
    }

    /// Writes a request with the entries that have gathered.
    fn post_entries(&mut self, out: &mut Vec<u8>, action: &str) {
        post(out, action, &[self.start.as_bytes(), br#""Entries":["#, &self.entries[1..], b"]}"]);
        self.entries.clear();
    }
}

fn post(out: &mut Vec<u8>, action: &str, json: &[&[u8]]) {
    let headers = format!("Host: localhost\r\n{SIGNATURE}X-Amz-Target: AmazonSQS.{action}\r\n");
    http::post_as("application/x-amz-json-1.0", out, "/", &headers, json);
}

/// Returns the values of the members with this name, whether or not a space follows their colons.
fn values<'a>(json: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    memchr::memmem::find_iter(json.as_bytes(), name).filter_map(move |at| {
        let value = json[at + name.len()..].trim_start().strip_prefix('"')?;
        Some(&value[..memchr::memchr(b'"', value.as_bytes())?])
    })
}

impl Protocol for Sqs {
    fn send(&mut self, seq: u64, body: &[u8], _: &mut Vec<u8>) {
        put!(&mut self.entries, r#",{{"Id":"{}","#, self.batch.len());
        if let Some(keys) = self.cfg.keys {
            put!(
                &mut self.entries,
                r#""MessageGroupId":"{}","MessageDeduplicationId":"{seq}","#,
                seq % keys
            );
        }
        for part in [br#""MessageBody":""#, body, br#""}"#] {
            self.entries.extend_from_slice(part);
        }
        self.batch.push(seq);
    }

    fn end_batch(&mut self, out: &mut Vec<u8>) {
        if !self.batch.is_empty() {
            self.post_entries(out, "SendMessageBatch");
            self.pending.push_back(Pending::Send(std::mem::take(&mut self.batch)));
        }
    }

    fn pull(&mut self, out: &mut Vec<u8>) {
        if self.pending.is_empty() {
            let rest =
                format!(r#""MaxNumberOfMessages":{},"WaitTimeSeconds":1}}"#, self.cfg.prefetch);
            post(out, "ReceiveMessage", &[self.start.as_bytes(), rest.as_bytes()]);
            self.pending.push_back(Pending::Receive);
        }
    }

    fn ack(&mut self, ids: &[String], out: &mut Vec<u8>) {
        for (n, handle) in ids.iter().enumerate() {
            put!(&mut self.entries, r#",{{"Id":"{n}","ReceiptHandle":"{handle}"}}"#);
        }
        self.post_entries(out, "DeleteMessageBatch");
        self.pending.push_back(Pending::Delete(ids.len()));
    }

    fn parse(&mut self, input: &[u8], _: &mut Vec<u8>, emit: Emit) -> Result<Option<usize>> {
        let Some((json, len)) = http::response(input)? else { return Ok(None) };
        self.is_closed =
            memchr::memmem::find(&input[..len - json.len()], b"Connection: close").is_some();
        let all_succeeded =
            |count| values(json, r#""Id":"#).count() == count && !json.contains("SenderFault");
        match self.pending.pop_front().ok_or("response without a request")? {
            Pending::Create => emit(Event::Ready),
            Pending::Send(batch) if all_succeeded(batch.len()) => {
                batch.into_iter().for_each(|seq| emit(Event::Confirmed(seq)));
            }
            Pending::Delete(count) if all_succeeded(count) => emit(Event::Acked(count as u64)),
            Pending::Send(_) | Pending::Delete(_) => return Err(format!("refused: {json}").into()),
            Pending::Receive => {
                for (id, body) in
                    values(json, r#""ReceiptHandle":"#).zip(values(json, r#""Body":"#))
                {
                    emit(Event::Delivered { id, body: body.as_bytes() });
                }
            }
        }
        Ok(Some(len))
    }

    fn take_closing(&mut self) -> bool {
        std::mem::take(&mut self.is_closed)
    }
}
