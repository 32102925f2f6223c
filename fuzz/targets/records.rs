//! Any bytes are a journal record and a topic's entry, or are refused. What is read can be written again.

#![no_main]

use millpond_core::machine::{Content, Record, read_event};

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
