//! Works on short texts sixteen bytes at a time. For a name or a reading, a loop over its bytes or a call of
//! `memcpy` would cost more than the work itself.

pub const WORD: usize = 16;
const ONES: u128 = u128::MAX / 0xff;
const HIGH_BITS: u128 = ONES << 7;

/// Marks the bytes below `limit`. Only the first mark is exact, since a borrow may set those after it.
#[inline(always)]
fn below(word: u128, limit: u8) -> u128 {
    word.wrapping_sub(ONES * u128::from(limit)) & !word & HIGH_BITS
}

/// Marks the bytes that JSON escapes.
#[inline(always)]
fn escaped(word: u128) -> u128 {
    let equal = |byte: u8| below(word ^ (ONES * u128::from(byte)), 1);
    equal(b'"') | equal(b'\\') | below(word, b' ')
}

/// Returns the place of the first byte that JSON escapes, such as the quote that ends a text.
#[inline(always)]
pub fn first_escaped(bytes: &[u8]) -> Option<usize> {
    let (words, rest) = bytes.as_chunks::<WORD>();
    for (index, word) in words.iter().enumerate() {
        if let marks @ 1.. = escaped(u128::from_le_bytes(*word)) {
            return Some(index * WORD + marks.trailing_zeros() as usize / 8);
        }
    }
    Some(words.len() * WORD + rest.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?)
}

/// Returns whether the first `length` bytes are ASCII that JSON does not escape.
#[inline(always)]
pub fn is_plain(bytes: &[u8], length: usize) -> bool {
    match bytes.first_chunk::<WORD>().map(|word| u128::from_le_bytes(*word)) {
        Some(word) if length <= WORD => {
            (escaped(word) | word & HIGH_BITS).trailing_zeros() as usize / 8 >= length
        }
        _ => bytes[..length].is_ascii() && first_escaped(&bytes[..length]).is_none(),
    }
}

/// Appends the first `length` bytes. It is quickest if more follow them.
#[inline(always)]
pub fn append(bytes: &[u8], length: usize, out: &mut Vec<u8>) {
    match bytes.first_chunk::<WORD>() {
        Some(word) if length <= WORD => {
            let end = out.len() + length;
            out.extend_from_slice(word);
            out.truncate(end);
        }
        _ => out.extend_from_slice(&bytes[..length]),
    }
}

#[inline(always)]
pub fn are_equal(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len()
        && match a.len() {
            ..4 => a.iter().zip(b).all(|(a, b)| a == b),
            4..8 => a.first_chunk::<4>() == b.first_chunk() && a.last_chunk::<4>() == b.last_chunk(),
            8..=WORD => a.first_chunk::<8>() == b.first_chunk() && a.last_chunk::<8>() == b.last_chunk(),
            17..=32 => a.first_chunk::<WORD>() == b.first_chunk() && a.last_chunk::<WORD>() == b.last_chunk(),
            _ => a == b,
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_byte_at_any_place_is_judged_as_a_loop_would_judge_it() {
        for (size, place) in (1..=35).flat_map(|size| (0..size).map(move |place| (size, place))) {
            for byte in [0, 0x1f, b' ', b'!', b'"', b'#', b'\\', b']', 0x7f, 0x80, 0xa2, 0xdc, 0xff] {
                let (mut bytes, is_escaped) = (vec![b'a'; size], matches!(byte, b'"' | b'\\' | ..b' '));
                bytes[place] = byte;
                assert_eq!(first_escaped(&bytes), is_escaped.then_some(place));
                assert!(is_plain(&bytes, place) && are_equal(&bytes, &bytes.clone()));
                assert_eq!(is_plain(&bytes, place + 1), byte.is_ascii() && !is_escaped);
                assert!(!are_equal(&bytes, &vec![b'a'; size]));
                let mut out = vec![7];
                append(&bytes, place, &mut out);
                assert_eq!(out[1..], bytes[..place]);
            }
        }
    }
}
