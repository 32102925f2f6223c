//! CRC32C of a frame. For short frames a call into the `crc32c` crate costs three times the
//! checksum itself, so that case is inlined where the processor has the instruction.

/// The payload size from which the `crc32c` crate is faster than the inlined code, because it runs
/// three streams at once.
#[cfg(target_arch = "x86_64")]
const INLINE_BELOW: usize = 2048;

/// Returns the CRC32C of `seed` and `word`, little-endian, followed by `payload`.
#[inline(always)]
pub fn frame(seed: u64, word: u32, payload: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if payload.len() < INLINE_BELOW
        && let Some(hardware) = x86::Sse42::detect()
    {
        return hardware.frame(seed, word, payload);
    }
    portable(seed, word, payload)
}

/// Prefetches a byte that is about to be checksummed. Each frame's position depends on the frame
/// before, so the processor cannot run ahead by itself, and its own prefetching stops at each page.
#[inline(always)]
#[allow(unsafe_code)]
pub fn prefetch(_file: &[u8], _byte: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it does not fault on any address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_file.as_ptr().wrapping_add(_byte).cast());
    }
}

/// Prefetches five cache lines that start 2 KiB after `byte`. If frames have a few hundred bytes,
/// that covers one that will be read soon.
#[inline(always)]
pub fn prefetch_ahead(file: &[u8], byte: usize) {
    for cache_line in 0..5 {
        prefetch(file, byte + 2048 + 64 * cache_line);
    }
}

#[inline(never)]
fn portable(seed: u64, word: u32, payload: &[u8]) -> u32 {
    let mut prefix = [0; 12];
    prefix[..8].copy_from_slice(&seed.to_le_bytes());
    prefix[8..].copy_from_slice(&word.to_le_bytes());
    crc32c::crc32c_append(crc32c::crc32c(&prefix), payload)
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod x86 {
    use std::arch::asm;

    /// Proof that the processor has the `crc32` instruction.
    #[derive(Clone, Copy)]
    pub struct Sse42(());

    /// Defines a method that runs one `crc32` instruction. It uses assembly, because an intrinsic
    /// is not inlined into code that is built without its target feature.
    macro_rules! step {
        ($name:ident, $input:ty, $class:ident, $instruction:literal) => {
            #[inline(always)]
            fn $name(self, mut crc: u64, input: $input) -> u64 {
                // SAFETY: `self` proves that the instruction exists, and it touches only registers.
                unsafe {
                    asm!($instruction, inout(reg) crc, in($class) input,
                         options(pure, nomem, nostack, preserves_flags));
                }
                crc
            }
        };
    }

    impl Sse42 {
        #[inline(always)]
        pub fn detect() -> Option<Self> {
            std::is_x86_feature_detected!("sse4.2").then_some(Self(()))
        }

        step!(eight, u64, reg, "crc32 {0}, {1}");
        step!(four, u32, reg, "crc32 {0:e}, {1:e}");
        step!(one, u8, reg_byte, "crc32 {0:e}, {1}");

        #[inline(always)]
        fn words(self, crc: u64, words: &[[u8; 8]]) -> u64 {
            words.iter().fold(crc, |crc, word| self.eight(crc, u64::from_le_bytes(*word)))
        }

        #[inline(always)]
        pub fn frame(self, seed: u64, word: u32, payload: &[u8]) -> u32 {
            let mut crc = self.four(self.eight(u64::from(u32::MAX), seed), word);
            let (blocks, rest) = payload.as_chunks::<32>();
            for block in blocks {
                crc = self.words(crc, block.as_chunks().0);
            }
            if !rest.is_empty() {
                let (words, bytes) = rest.as_chunks();
                crc = bytes.iter().fold(self.words(crc, words), |crc, byte| self.one(crc, *byte));
            }
            !(crc as u32)
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_inlined_checksum_equals_the_crates_at_every_length() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..2200).map(|_| random.u8(..)).collect();
        for len in 0..bytes.len() - 8 {
            let seed = random.u64(..);
            let word = random.u32(..);
            let payload = &bytes[len % 8..][..len];
            assert_eq!(super::frame(seed, word, payload), super::portable(seed, word, payload));
        }
    }
}
