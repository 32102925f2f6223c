//! Message bodies. Every message has a serial number of its own, from which its whole body is
//! derived.

pub type Serial = u64;

pub fn of(serial: Serial) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(serial);
    let length =
        if random.u8(..12) == 0 { random.usize(2_000..20_000) } else { random.usize(8..400) };
    // Some bodies are filled with zeros, which look like space that was never written.
    let filler = if random.u8(..4) == 0 { 0 } else { random.u8(..) };
    let mut body = vec![filler; length];
    body[..8].copy_from_slice(&serial.to_le_bytes());
    body
}

/// Returns the serial number in a body, and checks that the rest of the body is intact.
pub fn serial_in(body: &[u8]) -> Serial {
    let serial = Serial::from_le_bytes(body[..8].try_into().unwrap());
    assert!(body == of(serial), "the body of message {serial} has changed");
    serial
}
