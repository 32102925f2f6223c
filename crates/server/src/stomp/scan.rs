//! Finds the punctuation of a frame's head. It comes every few bytes, so one call of `memchr` for
//! each would cost several times the search.

use wide::u8x16;

const BLOCK: usize = 16;

/// Returns the position of each byte of `text`, from `start` on, that is one of `needles`.
#[inline(always)]
pub fn positions<const N: usize>(
    needles: [u8; N],
    text: &[u8],
    start: usize,
) -> impl Iterator<Item = usize> {
    // Each bit of `hits` stands for a byte of the block that ends at `end`.
    let (mut hits, mut end) = (0u32, start);
    std::iter::from_fn(move || {
        while hits == 0 {
            let rest = text.get(end..).filter(|rest| !rest.is_empty())?;
            hits = match rest.first_chunk() {
                Some(block) => hits_in(needles, *block),
                None => {
                    let mut block = [0; BLOCK];
                    block[..rest.len()].copy_from_slice(rest);
                    hits_in(needles, block) & ((1 << rest.len()) - 1)
                }
            };
            end += BLOCK;
        }
        let at = end - BLOCK + hits.trailing_zeros() as usize;
        hits &= hits - 1;
        Some(at)
    })
}

#[inline(always)]
fn hits_in<const N: usize>(needles: [u8; N], block: [u8; BLOCK]) -> u32 {
    let block = u8x16::from(block);
    let is_hit = |hits, needle: &u8| hits | block.simd_eq(u8x16::splat(*needle));
    needles.iter().fold(u8x16::splat(0), is_hit).to_bitmask()
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_finds_what_a_plain_search_finds() {
        let text: Vec<u8> =
            (0..70usize).map(|at| [0, 1, 10, 0x8a, b'a'][at * at % 7 % 5]).collect();
        for end in 0..=text.len() {
            for start in 0..=end {
                let expected = (start..end).filter(|at| matches!(text[*at], 0 | 10));
                assert!(super::positions([0, 10], &text[..end], start).eq(expected));
            }
        }
    }
}
