//! Fuzzes the TTMP parser: a stream must give the same frames whether it arrives whole or in
//! pieces.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/server/src/ttmp/frame.rs"]
mod frame;

fn frames(stream: &[u8], piece: usize) -> Vec<String> {
    let mut reader = frame::Reader::default();
    let mut input = Vec::new();
    let mut seen = Vec::new();
    for piece in stream.chunks(piece) {
        input.extend_from_slice(piece);
        while let (taken @ 1.., frame) = reader.read(&input, 1000) {
            seen.extend(frame.map(|frame| format!("{frame:?}")));
            input.drain(..taken);
        }
    }
    seen
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [choice, stream @ ..] = bytes else { return };
    assert_eq!(frames(stream, 1 + *choice as usize), frames(stream, usize::MAX));
});
