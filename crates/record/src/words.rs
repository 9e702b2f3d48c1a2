//! Works on short texts sixteen bytes at a time. For a name or a reading, a loop over its bytes or a call of
//! `memcpy` would cost more than the work itself.

pub const WORD: usize = 16;
/// Sets each byte that passes the test to all ones. The compiler makes a few vector instructions of this.
#[inline(always)]
fn marks(word: &[u8; WORD], test: impl Fn(u8) -> bool) -> u128 {
    let mut marks = [0; WORD];
    for index in 0..WORD {
        marks[index] = u8::from(test(word[index])) * 0xff;
    }
    u128::from_le_bytes(marks)
}

#[inline(always)]
fn is_escaped(byte: u8) -> bool {
    (byte == b'"') | (byte == b'\\') | (byte < b' ')
}

/// Returns the place of the first byte that JSON escapes, such as the quote that ends a text.
#[inline(always)]
pub fn first_escaped(bytes: &[u8]) -> Option<usize> {
    let (words, rest) = bytes.as_chunks::<WORD>();
    for (index, word) in words.iter().enumerate() {
        if let marks @ 1.. = marks(word, is_escaped) {
            return Some(index * WORD + marks.trailing_zeros() as usize / 8);
        }
    }
    Some(words.len() * WORD + rest.iter().position(|byte| is_escaped(*byte))?)
}

/// Returns whether the first `length` bytes are ASCII that JSON does not escape.
#[inline(always)]
pub fn is_plain(bytes: &[u8], length: usize) -> bool {
    let is_odd = |byte: u8| is_escaped(byte) | !byte.is_ascii();
    let (words, rest) = bytes[..length].as_chunks::<WORD>();
    let mut odd = 0;
    for word in words {
        odd |= marks(word, is_odd);
    }
    odd == 0
        && match bytes[length - rest.len()..].first_chunk() {
            Some(word) => marks(word, is_odd).trailing_zeros() as usize / 8 >= rest.len(),
            None => !rest.iter().copied().any(is_odd),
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

/// The two must have the same length. Short texts are copied as two pieces that overlap.
#[inline(always)]
pub fn copy(from: &[u8], to: &mut [u8]) {
    #[inline(always)]
    fn copy_ends<const N: usize>(from: &[u8], to: &mut [u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..last + N].copy_from_slice(&from[last..]);
    }
    match from.len() {
        4..8 => copy_ends::<4>(from, to),
        8..WORD => copy_ends::<8>(from, to),
        WORD..=32 => copy_ends::<WORD>(from, to),
        _ => to.copy_from_slice(from),
    }
}

/// Returns the number that the digits at the start of these bytes make, and how many they are. It takes no branch
/// on their count, which changes from row to row.
#[inline(always)]
pub fn leading_digits(bytes: [u8; 8]) -> (u64, usize) {
    const EACH: u64 = u64::MAX / 0xff;
    let values = u64::from_le_bytes(bytes) ^ (EACH * u64::from(b'0'));
    let others = (values.wrapping_add(EACH * (0x7f - 9)) | values) & (EACH << 7);
    let count = others.trailing_zeros() / 8;
    // Zeros are shifted in as the first digits. Then neighbours are joined, in pairs, fours and eights.
    let digits = values.unbounded_shl(64 - 8 * count);
    let pairs = (digits.wrapping_mul(10) + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(100) + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    (fours.wrapping_mul(10_000).wrapping_add(fours >> 32) & 0xffff_ffff, count as usize)
}

/// Returns the decimal digits of two numbers below 10,000, a byte for each, with the first digit in the lowest.
#[inline(always)]
pub fn four_digits(numbers: [u32; 2]) -> [u32; 2] {
    // Each product and shift divides all of the word's parts at once, first by 100 and then by 10.
    let fours = u64::from(numbers[0]) | u64::from(numbers[1]) << 32;
    let hundreds = ((fours * 10_486) >> 20) & 0x0000_007f_0000_007f;
    let pairs = hundreds | (fours - 100 * hundreds) << 16;
    let tens = ((pairs * 103) >> 10) & 0x000f_000f_000f_000f;
    let digits = tens | (pairs - 10 * tens) << 8;
    [digits as u32, (digits >> 32) as u32]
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
    fn every_number_below_ten_thousand_gets_its_digits() {
        for numbers in (0..10_000).map(|number| [number, 9999 - number]) {
            let digits = four_digits(numbers).map(|digits| digits.to_le_bytes().map(|digit| digit + b'0'));
            assert_eq!(digits.as_flattened(), format!("{:04}{:04}", numbers[0], numbers[1]).as_bytes());
        }
    }

    #[test]
    fn digits_end_at_any_other_byte() {
        for (count, digits) in (0..=8).flat_map(|count| [(count, *b"99999999"), (count, *b"80172635")]) {
            for other in (0..=255).filter(|byte: &u8| !byte.is_ascii_digit()) {
                let mut bytes = digits;
                bytes.iter_mut().skip(count).step_by(2).for_each(|byte| *byte = other);
                let number = String::from_utf8_lossy(&digits[..count]).parse().unwrap_or(0);
                assert_eq!(leading_digits(bytes), (number, count));
            }
        }
    }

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
                let (counted, mut copied) = (Vec::from_iter(1..=size as u8), vec![0; size]);
                copy(&counted, &mut copied);
                assert_eq!(copied, counted);
            }
        }
    }
}
