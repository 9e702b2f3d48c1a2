//! Fast paths for writing the usual values as JSON, exactly as serde_json would.

use crate::words;

#[inline]
pub fn write_text(text: &[u8], out: &mut Vec<u8>) {
    write_text_at(text, text.len(), out);
}

/// Writes the first `length` bytes. Most text needs no escapes, and seeing that is much faster than escaping it.
#[inline(always)]
pub fn write_text_at(bytes: &[u8], length: usize, out: &mut Vec<u8>) {
    if words::is_plain(bytes, length) {
        out.push(b'"');
        words::append(bytes, length, out);
        out.push(b'"');
    } else {
        write_escaped(&bytes[..length], out);
    }
}

#[cold]
fn write_escaped(text: &[u8], out: &mut Vec<u8>) {
    let _ = serde_json::to_writer(out, &String::from_utf8_lossy(text));
}

/// Most readings have at most four digits on each side of the point, and those are already the shortest text for
/// their float. The number of digits changes from row to row, so no branch depends on it.
#[inline]
pub fn write_float(number: f64, out: &mut Vec<u8>) {
    let scaled = (number.abs() * 1e4 + 0.5) as u32;
    if !(1..100_000_000).contains(&scaled) || f64::from(scaled) / 1e4 != number.abs() {
        return drop(serde_json::to_writer(out, &number));
    }
    let [whole, decimals] = words::four_digits([scaled / 10_000, scaled % 10_000]);
    let (leading, trailing) = ((whole.trailing_zeros() / 8).min(3), (decimals.leading_zeros() / 8).min(3));
    const ZEROS: u128 = u128::from_le_bytes(*b"0000.0000\0\0\0\0\0\0\0");
    let text = (ZEROS | u128::from(whole) | u128::from(decimals) << 40) >> (8 * leading);
    if number < 0.0 {
        out.push(b'-');
    }
    words::append(&text.to_le_bytes(), (9 - leading - trailing) as usize, out);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]

        #[test]
        fn the_text_is_that_of_serde_json(digits: i64, shift in 0..64u32, decimals in 0..7i32, text in ".{0,9}") {
            let (number, mut written) = ((digits >> shift) as f64 / 10f64.powi(decimals), Vec::new());
            write_float(number, &mut written);
            write_text(text.as_bytes(), &mut written);
            let expected = serde_json::to_string(&number).unwrap() + &serde_json::to_string(&text).unwrap();
            prop_assert_eq!(String::from_utf8(written).unwrap(), expected);
        }
    }
}
