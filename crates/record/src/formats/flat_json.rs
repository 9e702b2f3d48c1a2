//! A fast path for the usual record: an object of plain scalars, read in one pass. Whatever it does not
//! recognise, right or wrong, is left to the general parser.

use crate::{Record, RecordBuilder, Value, words};

const MOST_FIELDS: usize = 32;
/// With so few digits, a number's digits and its power of ten are both exact as floats, so dividing them
/// rounds as a full parser does.
const MOST_DIGITS: usize = 15;
const POWERS: [f64; MOST_DIGITS] =
    [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14];

/// The cursor holds the rest of a text. What it has read may be used only if it is valid UTF-8.
pub struct Cursor<'a>(&'a [u8]);

/// This is a text without escapes: the first `length` of these bytes.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    bytes: &'a [u8],
    length: usize,
}

/// A slot is where a value lies in its row. Places count the bytes that are left.
pub struct Slot {
    pub left_before: usize,
    pub left_after: usize,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Scalar,
    Text,
    Number,
    /// This is a number that becomes no field.
    Unused,
}

/// This builds a record, unless a name comes twice.
pub struct Fields {
    record: RecordBuilder,
    count: usize,
    /// Each name so far has set a bit, so that few names have to be compared.
    names: u128,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a (impl AsRef<[u8]> + ?Sized)) -> Cursor<'a> {
        Cursor(text.as_ref())
    }

    #[inline(always)]
    pub fn left(&self) -> usize {
        self.0.len()
    }

    /// Reads a value, and tells `note` where it was.
    #[inline(always)]
    pub fn noting<T>(
        &mut self,
        kind: Kind,
        note: &mut impl FnMut(Slot),
        read: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Option<T> {
        let left_before = self.left();
        read(self).inspect(|_| note(Slot { left_before, left_after: self.left(), kind }))
    }

    #[inline(always)]
    pub fn take_slice(&mut self, bytes: &[u8]) -> Option<()> {
        let (own, rest) = self.0.split_at_checked(bytes.len())?;
        words::are_equal(own, bytes).then(|| self.0 = rest)
    }

    /// Skips spaces and returns the next byte.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<u8> {
        while let [b' ', rest @ ..] = self.0 {
            self.0 = rest;
        }
        self.0.first().copied()
    }

    #[inline(always)]
    pub fn skip(&mut self, byte: u8) -> Option<()> {
        (self.peek()? == byte).then(|| self.0 = &self.0[1..])
    }

    /// Skips exactly these bytes, if they come next.
    #[inline(always)]
    pub fn take<const N: usize>(&mut self, bytes: &[u8; N]) -> bool {
        self.0.split_first_chunk().filter(|(own, _)| *own == bytes).map(|(_, rest)| self.0 = rest).is_some()
    }

    #[inline(always)]
    pub fn text(&mut self) -> Option<Text<'a>> {
        self.skip(b'"')?;
        let text = Text { bytes: self.0, length: words::first_escaped(self.0)? };
        self.0 = self.0[text.length..].strip_prefix(b"\"")?;
        Some(text)
    }

    /// Adds the digits that come next to `whole`, and counts them.
    #[inline(always)]
    fn digits(&mut self, whole: &mut i64) -> usize {
        const SCALES: [i64; 9] = [1, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000];
        let before = self.0.len();
        while let Some(word) = self.0.first_chunk() {
            let (number, count) = words::leading_digits(*word);
            (*whole, self.0) =
                (whole.wrapping_mul(SCALES[count]).wrapping_add(number as i64), &self.0[count..]);
            if count < word.len() {
                return before - self.0.len();
            }
        }
        while let [digit @ b'0'..=b'9', rest @ ..] = self.0 {
            (*whole, self.0) = (whole.wrapping_mul(10).wrapping_add(i64::from(digit - b'0')), rest);
        }
        before - self.0.len()
    }

    /// Reads a short number, and stops before any exponent.
    #[inline(always)]
    pub fn number(&mut self) -> Option<Value<'static>> {
        let (is_negative, mut whole) = (self.take(b"-"), 0);
        let (has_zero_first, digits) = (self.0.first() == Some(&b'0'), self.digits(&mut whole));
        if digits == 0 || digits > MOST_DIGITS || (has_zero_first && digits > 1) {
            return None;
        }
        if !self.take(b".") {
            return Some(Value::Integer(if is_negative { -whole } else { whole }));
        }
        let decimals =
            Some(self.digits(&mut whole)).filter(|count| *count > 0 && digits + count < MOST_DIGITS)?;
        let number = whole as f64 / POWERS[decimals];
        Some(Value::Float(if is_negative { -number } else { number }))
    }
}

impl Text<'_> {
    #[inline(always)]
    pub fn put(self, record: &mut RecordBuilder) {
        record.put_text(self.bytes, self.length);
    }

    pub fn of(text: &'static str) -> Text<'static> {
        Text { bytes: text.as_bytes(), length: text.len() }
    }
}

impl Fields {
    pub fn new(capacity: usize) -> Fields {
        Fields { record: RecordBuilder::new(capacity), count: 0, names: 0 }
    }

    /// Begins a field, whose value must follow.
    #[inline(always)]
    pub fn name(&mut self, Text { bytes, length }: Text) -> Option<()> {
        let name = &bytes[..length];
        let sample = [name.first(), name.get(length / 2), name.last()].map(|byte| byte.copied().unwrap_or(0));
        let hash =
            u32::from_le_bytes([sample[0], sample[1], sample[2], length as u8]).wrapping_mul(0x9e37_79b9);
        let bit = 1 << (hash >> 25);
        if self.count == MOST_FIELDS || (self.names & bit != 0 && self.record.has(name)) {
            return None;
        }
        (self.count, self.names) = (self.count + 1, self.names | bit);
        self.record.put_text(bytes, length);
        Some(())
    }

    #[inline(always)]
    pub fn text(&mut self, text: Text) {
        text.put(&mut self.record);
    }

    #[inline(always)]
    pub fn value(&mut self, value: Value) {
        self.record.put(value);
    }

    pub fn finish(self) -> Record {
        self.record.finish()
    }
}

/// Parses a number of up to 15 characters, without an exponent.
pub fn plain_number(text: &str) -> Option<Value<'static>> {
    let mut cursor = Cursor::new(text);
    cursor.number().filter(|_| cursor.0.is_empty())
}

#[inline(always)]
pub fn scalar(cursor: &mut Cursor, record: &mut RecordBuilder) -> Option<()> {
    match cursor.peek()? {
        b'"' => cursor.text()?.put(record),
        b'n' if cursor.take(b"null") => record.put(Value::Null),
        b't' if cursor.take(b"true") => record.put(Value::Bool(true)),
        b'f' if cursor.take(b"false") => record.put(Value::Bool(false)),
        _ => record.put(cursor.number()?),
    }
    Some(())
}

pub fn parse(line: &str) -> Option<Record> {
    parse_noting(line, |_| {})
}

pub fn teach(line: &str, slots: &mut Vec<Slot>) -> Option<Record> {
    parse_noting(line, |slot| slots.push(slot))
}

fn parse_noting(line: &str, mut note: impl FnMut(Slot)) -> Option<Record> {
    let mut cursor = Cursor::new(line);
    cursor.skip(b'{')?;
    let mut fields = Fields::new(line.len() + 64);
    loop {
        fields.name(cursor.text()?)?;
        cursor.skip(b':')?;
        cursor.noting(Kind::Scalar, &mut note, |cursor| scalar(cursor, &mut fields.record))?;
        if cursor.skip(b',').is_none() {
            cursor.skip(b'}')?;
            return cursor.peek().is_none().then(|| fields.finish());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::formats::json::parse_any;

    #[test]
    fn it_takes_the_usual_record() {
        let line = r#"{"id": "é-0123456789abcdef", "t":-0.25,"n":0,"on":true,"gap":null }"#;
        assert_eq!(parse(line).unwrap(), parse_any(line).unwrap());
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(3000))]

        #[test]
        fn what_it_takes_the_general_parser_reads_the_same(
            line in r#"\{( ?"[abé]{0,2}" ?: ?(-?[0-9]{0,9}(\.[0-9]{0,9})?(e1)?|"[a-z\\" \t]{0,20}"|true|nul|\[\]),?){0,3} ?\}[ x]?"#
        ) {
            if let Some(record) = parse(&line) {
                prop_assert_eq!(Ok(record), parse_any(&line));
            }
        }

        #[test]
        fn plain_numbers_round_as_the_standard_library_does(text in r"-?(0|[1-9][0-9]{0,6})\.[0-9]{1,7}") {
            prop_assert_eq!(plain_number(&text), Some(Value::Float(text.parse().unwrap())));
        }
    }
}
