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

/// Most readings have few decimals. A decimal of up to 15 digits is already the shortest text for its float.
pub fn write_float(number: f64, out: &mut Vec<u8>) {
    let scaled = (number.abs() * 1e4 + 0.5) as u64;
    if !(1..1_000_000_000_000_000).contains(&scaled) || scaled as f64 / 1e4 != number.abs() {
        return drop(serde_json::to_writer(out, &number));
    }
    let (mut digits, mut start, mut rest) = ([b'.'; 16], 16, scaled);
    while rest > 0 || start > 10 {
        start -= if start == 12 { 2 } else { 1 };
        (digits[start], rest) = (b'0' + (rest % 10) as u8, rest / 10);
    }
    let zeros = digits[13..].iter().rev().take_while(|digit| **digit == b'0').count();
    out.extend(number.is_sign_negative().then_some(b'-'));
    out.extend_from_slice(&digits[start..16 - zeros]);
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
