//! Fuzzes the STOMP parser: a stream must give the same frames whether it arrives whole or in
//! pieces.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/server/src/stomp/frame.rs"]
mod frame;
#[path = "../../crates/server/src/stomp/scan.rs"]
mod scan;
#[path = "../../crates/server/src/stomp/version.rs"]
mod version;

use frame::{Read, Reader};
use version::Version;

fn frames(stream: &[u8], piece: usize, version: Version) -> Vec<String> {
    let mut reader = Reader::default();
    let mut input = Vec::new();
    let mut seen = Vec::new();
    for piece in stream.chunks(piece) {
        input.extend_from_slice(piece);
        loop {
            let taken = match reader.read(&input, version, 100) {
                Ok(Read::More) => break,
                Ok(Read::Gap(taken)) => taken,
                Ok(Read::Frame(frame, taken)) => {
                    seen.push(format!("{frame:?}"));
                    taken
                }
                Err(error) => return [seen, vec![format!("{error:?}")]].concat(),
            };
            input.drain(..taken);
        }
    }
    seen
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [choice, stream @ ..] = bytes else { return };
    let piece = 1 + *choice as usize / 3;
    let version = Version::ALL[*choice as usize % 3];
    assert_eq!(frames(stream, piece, version), frames(stream, usize::MAX, version));
});
