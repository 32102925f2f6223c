//! Searches in texts of a few dozen bytes, where a call to `memchr` costs more than the search.

/// Returns the position of the first byte of `text` that is one of `needles`.
#[inline(always)]
pub fn find<const N: usize>(needles: [u8; N], text: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    // The lowest byte of `word` that is zero gets its top bit set. Bytes above that may too.
    let zeros = |word: u64| word.wrapping_sub(ONES) & !word & ONES << 7;
    let (words, rest) = text.as_chunks();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let hits =
            needles.iter().fold(0, |hits, needle| hits | zeros(word ^ (ONES * u64::from(*needle))));
        if hits != 0 {
            return Some(8 * index + hits.trailing_zeros() as usize / 8);
        }
    }
    let is_needle = |byte: &u8| needles.iter().any(|needle| needle == byte);
    rest.iter().position(is_needle).map(|at| 8 * words.len() + at)
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_finds_what_a_plain_search_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let near_misses = [0, 1, 9, 10, 11, 11, 0x80, 0x8a, 0xff, b'a', b'a', b'a'];
            let text: Vec<u8> =
                (0..random.usize(..40)).map(|_| random.choice(near_misses).unwrap()).collect();
            assert_eq!(
                super::find([0, 10], &text),
                text.iter().position(|byte| matches!(byte, 0 | 10))
            );
        }
    }
}
