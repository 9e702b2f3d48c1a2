//! A fast path for the usual record: an object of plain scalars, read in one pass. Whatever it does not
//! recognise, right or wrong, is left to the general parser.

use crate::{Record, RecordBuilder, Value};

const MOST_FIELDS: usize = 32;

pub struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    /// Skips spaces and returns the next byte.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        while let Some(rest) = self.0.strip_prefix(' ') {
            self.0 = rest;
        }
        self.0.bytes().next()
    }

    #[inline]
    pub fn skip(&mut self, byte: u8) -> Option<()> {
        (self.peek()? == byte).then(|| self.0 = &self.0[1..])
    }

    /// Takes the text up to the first byte for which `ends` holds, which must be ASCII.
    #[inline]
    fn until(&mut self, ends: impl Fn(u8) -> bool) -> Option<&'a str> {
        let (bytes, mut at) = (self.0.as_bytes(), 0);
        // The scan goes by whole blocks, which the compiler can test at once.
        while bytes
            .get(at..at + 16)
            .is_some_and(|block| !block.iter().fold(false, |any, byte| any | ends(*byte)))
        {
            at += 16;
        }
        let token;
        (token, self.0) = self.0.split_at_checked(at + bytes[at..].iter().position(|byte| ends(*byte))?)?;
        Some(token)
    }

    #[inline]
    pub fn text(&mut self) -> Option<&'a str> {
        self.skip(b'"')?;
        let text = self.until(|byte| (byte == b'"') | (byte == b'\\') | (byte < b' '))?;
        self.skip(b'"').map(|()| text)
    }

    #[inline]
    pub fn value(&mut self) -> Option<Value<'a>> {
        if self.peek()? == b'"' {
            return self.text().map(Value::Text);
        }
        match self.until(|byte| (byte == b',') | (byte == b'}') | (byte == b' '))? {
            "null" => Some(Value::Null),
            "true" => Some(Value::Bool(true)),
            "false" => Some(Value::Bool(false)),
            number => plain_number(number),
        }
    }
}

/// Parses a number of up to 15 digits, without an exponent. Its digits and the power of ten are then both
/// exact as floats, so dividing them rounds as a full parser does.
pub fn plain_number(text: &str) -> Option<Value<'static>> {
    let digits = text.strip_prefix('-').unwrap_or(text).as_bytes();
    if digits.len() > 15 || matches!(digits, [] | [b'.', ..] | [.., b'.'] | [b'0', b'0'..=b'9', ..]) {
        return None;
    }
    let (mut whole, mut scale) = (0, None);
    for digit in digits {
        match (digit, scale) {
            (b'0'..=b'9', _) => {
                (whole, scale) = (whole * 10 + i64::from(digit - b'0'), scale.map(|scale| scale * 10))
            }
            (b'.', None) => scale = Some(1i64),
            _ => return None,
        }
    }
    let sign = if digits.len() < text.len() { -1 } else { 1 };
    Some(scale.map_or(Value::Integer(sign * whole), |scale| {
        Value::Float(sign as f64 * (whole as f64 / scale as f64))
    }))
}

pub fn parse(line: &str) -> Option<Record> {
    let (mut cursor, mut names) = (Cursor(line), [""; MOST_FIELDS]);
    cursor.skip(b'{')?;
    let mut record = RecordBuilder::new(line.len() + 64);
    for index in 0..MOST_FIELDS {
        names[index] = cursor.text().filter(|name| !names[..index].contains(name))?;
        cursor.skip(b':')?;
        record.push(names[index], cursor.value()?);
        if cursor.skip(b',').is_none() {
            cursor.skip(b'}')?;
            return cursor.peek().is_none().then(|| record.finish());
        }
    }
    None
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
