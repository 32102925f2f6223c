//! Fuzzes the decoders of journal records and topic events. Any bytes must decode or be refused,
//! and a decoded record must survive being encoded and decoded again.

#![no_main]

use millpond_machine::{Content, Record, read_event};

/// Decodes `bytes` as a record and encodes it again. Returns `None` if they are not a record.
fn rewritten(bytes: &[u8]) -> Option<Vec<u8>> {
    let (record, content) = Record::decode(bytes).ok()?;
    let mut out = Vec::new();
    let _ = read_event(0, content);
    record.encode(Content::Encoded(content), &mut out);
    Some(out)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = read_event(0, bytes);
    if let Some(once) = rewritten(bytes) {
        assert_eq!(rewritten(&once).as_ref(), Some(&once));
    }
});
