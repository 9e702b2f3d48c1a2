//! An event's fields: a flat CBOR map, the same in memory as on the wire, so that crossing
//! between nodes costs no parsing.

use std::{borrow::Cow, io::Write};

use bytes::Bytes;
use minicbor::{
    Decoder, Encoder,
    data::{Tag, Type},
};

/// The IANA tag for embedded JSON.
const EMBEDDED_JSON: Tag = Tag::new(262);

#[derive(Clone, Debug, PartialEq)]
pub struct Record(pub Bytes);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    /// Always finite.
    Float(f64),
    Text(&'a str),
    /// A list, an object, or a number that would not survive as an `i64` or an `f64`.
    Json(&'a str),
}

pub struct RecordBuilder(Encoder<Vec<u8>>);

/// A field as it lies in a record. Passing over one, or copying it, decodes nothing.
#[derive(Clone, Copy)]
pub struct RawField<'a> {
    pub name: &'a [u8],
    pub value: &'a [u8],
    whole: &'a [u8],
}

/// Where the content of the CBOR item at the start of `bytes` begins, and where it ends.
#[inline(always)]
fn extent(bytes: &[u8]) -> Option<(usize, usize)> {
    let head = match bytes {
        [short @ 0x60..=0x77, ..] => return Some((1, usize::from(short - 0x5f))),
        [0xfb, ..] => return Some((1, 9)),
        [0xd9, ..] => 3,
        _ => 0,
    };
    let first = *bytes.get(head)?;
    let width = match first & 0x1f {
        0..=23 => 0,
        size @ 24..=27 => 1 << (size - 24),
        _ => return None,
    };
    let start = head + 1 + width;
    if !matches!(first >> 5, 2 | 3) {
        return Some((start, start));
    }
    let digits = bytes.get(head + 1..start)?;
    let length = digits.iter().fold(0, |length, digit| length << 8 | usize::from(*digit));
    Some((start, start.checked_add(if width == 0 { (first & 0x1f).into() } else { length })?))
}

impl RawField<'_> {
    pub fn is(&self, name: &str) -> bool {
        // Names mostly differ in length or at once, and calling `memcmp` costs more than seeing that.
        self.name.len() == name.len()
            && self.name.first() == name.as_bytes().first()
            && self.name == name.as_bytes()
    }

    pub fn is_among(&self, names: &[String]) -> bool {
        names.iter().any(|name| self.is(name))
    }
}

impl Record {
    pub fn raw_fields(&self) -> impl Iterator<Item = RawField<'_>> {
        let mut rest = self.0.get(1..).unwrap_or_default();
        std::iter::from_fn(move || {
            let (name_start, name_end) = extent(rest)?;
            let end = name_end.checked_add(extent(rest.get(name_end..)?)?.1)?;
            let whole;
            (whole, rest) = rest.split_at_checked(end)?;
            Some(RawField { name: &whole[name_start..name_end], value: &whole[name_end..], whole })
        })
    }

    pub fn fields(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.raw_fields()
            .map_while(|field| Some((std::str::from_utf8(field.name).ok()?, Value::decode(field.value)?)))
    }

    pub fn raw(&self, name: &str) -> Option<RawField<'_>> {
        self.raw_fields().find(|field| field.is(name))
    }

    /// The [`RawField::value`]s of several fields, in one pass.
    pub fn raw_values<const N: usize>(&self, names: [&str; N]) -> [Option<&[u8]>; N] {
        let mut values = [None; N];
        for field in self.raw_fields() {
            names
                .iter()
                .position(|name| field.is(name))
                .into_iter()
                .for_each(|index| values[index] = Some(field.value));
        }
        values
    }

    pub fn get(&self, name: &str) -> Option<Value<'_>> {
        Value::decode(self.raw(name)?.value)
    }

    /// A copy that does not keep alive the batch that the record came in.
    pub fn detached(&self) -> Bytes {
        Bytes::copy_from_slice(&self.0)
    }

    /// The error says why the record is rejected.
    pub fn require(&self, name: &str) -> Result<Value<'_>, String> {
        self.get(name).ok_or_else(|| format!("the record has no field `{name}`"))
    }

    pub fn number(&self, name: &str) -> Result<f64, String> {
        self.require(name)?.number().ok_or_else(|| format!("the field `{name}` is not a number"))
    }

    /// Null is a gap, and anything else that is not a number an error.
    pub fn reading(&self, name: &str) -> Result<Option<f64>, String> {
        self.require(name)?.reading(name)
    }

    /// A copy in which these fields replace those of the same name, or come last.
    pub fn with(&self, changes: &[(&str, Value)]) -> Record {
        let mut builder = RecordBuilder::new(self.0.len() + 32 * changes.len());
        let mut replaced = 0;
        for field in self.raw_fields() {
            match changes.iter().find(|(name, _)| field.is(name)) {
                Some((name, value)) => (replaced, ()) = (replaced + 1, builder.push(name, *value)),
                None => builder.copy(field),
            }
        }
        let is_new = |name: &str| replaced == 0 || (replaced < changes.len() && self.raw(name).is_none());
        changes.iter().filter(|(name, _)| is_new(name)).for_each(|(name, value)| builder.push(name, *value));
        builder.finish()
    }

    /// Its own fields, then those of `other` that it lacks.
    pub fn completed_by(&self, other: &Record) -> Record {
        let mut builder = RecordBuilder::new(self.0.len() + other.0.len());
        self.raw_fields().for_each(|field| builder.copy(field));
        let is_new = |field: &RawField| self.raw_fields().all(|own| own.name != field.name);
        other.raw_fields().filter(is_new).for_each(|field| builder.copy(field));
        builder.finish()
    }

    pub fn json(&self) -> String {
        let mut text = Vec::with_capacity(2 * self.0.len());
        self.write_json(&mut text);
        String::from_utf8(text).unwrap_or_default()
    }

    pub fn write_json(&self, out: &mut Vec<u8>) {
        out.push(b'{');
        for (index, (name, value)) in self.fields().enumerate() {
            if index > 0 {
                out.push(b',');
            }
            Value::Text(name).write_json(out);
            out.push(b':');
            value.write_json(out);
        }
        out.push(b'}');
    }
}

impl<'a> Value<'a> {
    /// A number in decimal notation. Whole numbers too long for an `i64` are not read, since a
    /// float would change their digits.
    pub fn parse_number(text: &str) -> Option<Value<'static>> {
        if text.contains(['.', 'e', 'E']) {
            text.parse().ok().filter(|number: &f64| number.is_finite()).map(Value::Float)
        } else {
            text.parse().ok().map(Value::Integer)
        }
    }

    pub fn number(self) -> Option<f64> {
        match self {
            Value::Integer(number) => Some(number as f64),
            Value::Float(number) => Some(number),
            Value::Json(text) => text.parse().ok().filter(|number: &f64| number.is_finite()),
            _ => None,
        }
    }

    /// The value as a key: `7`, `7.0` and `"7"` are the same sensor.
    pub fn key(self) -> Cow<'a, str> {
        match self {
            Value::Text(text) | Value::Json(text) => text.into(),
            Value::Integer(number) => number.to_string().into(),
            Value::Float(number) => number.to_string().into(),
            Value::Bool(value) => value.to_string().into(),
            Value::Null => "null".into(),
        }
    }

    /// As the reading called `name`.
    pub fn reading(self, name: &str) -> Result<Option<f64>, String> {
        match self.number() {
            None if self != Value::Null => Err(format!("the field `{name}` is not a number")),
            reading => Ok(reading),
        }
    }

    /// Null for what is not finite.
    pub fn float(number: f64) -> Value<'static> {
        if number.is_finite() { Value::Float(number) } else { Value::Null }
    }

    /// From [`RawField::value`].
    pub fn decode(raw: &'a [u8]) -> Option<Value<'a>> {
        let mut decoder = Decoder::new(raw);
        match decoder.datatype().ok()? {
            Type::Null => decoder.null().ok().map(|()| Value::Null),
            Type::Bool => decoder.bool().ok().map(Value::Bool),
            Type::F64 => decoder.f64().ok().map(Value::Float),
            Type::String => decoder.str().ok().map(Value::Text),
            Type::Tag => {
                decoder.tag().ok()?;
                std::str::from_utf8(decoder.bytes().ok()?).ok().map(Value::Json)
            }
            _ => decoder.i64().ok().map(Value::Integer),
        }
    }

    pub fn write_json(self, out: &mut Vec<u8>) {
        // Writing to a vector cannot fail.
        let _ = match self {
            Value::Null => serde_json::to_writer(out, &()),
            Value::Bool(value) => serde_json::to_writer(out, &value),
            Value::Integer(number) => serde_json::to_writer(out, &number),
            Value::Float(number) => serde_json::to_writer(out, &number),
            Value::Text(text) => serde_json::to_writer(out, text),
            Value::Json(text) => out.write_all(text.as_bytes()).map_err(serde_json::Error::io),
        };
    }
}

// Encoding into a vector cannot fail.
impl RecordBuilder {
    pub fn new(capacity: usize) -> RecordBuilder {
        let mut encoder = Encoder::new(Vec::with_capacity(capacity));
        let _ = encoder.begin_map();
        RecordBuilder(encoder)
    }

    /// The caller sees to it that names differ.
    pub fn push(&mut self, name: &str, value: Value) {
        let _ = self.0.str(name).and_then(|encoder| match value {
            Value::Null => encoder.null(),
            Value::Bool(value) => encoder.bool(value),
            Value::Integer(number) => encoder.i64(number),
            Value::Float(number) => encoder.f64(number),
            Value::Text(text) => encoder.str(text),
            Value::Json(text) => encoder.tag(EMBEDDED_JSON)?.bytes(text.as_bytes()),
        });
    }

    pub fn len(&self) -> usize {
        self.0.writer().len()
    }

    /// Another with the same fields so far, and room for `more` bytes.
    pub fn fork(&self, more: usize) -> RecordBuilder {
        let mut bytes = Vec::with_capacity(self.len() + more);
        bytes.extend_from_slice(self.0.writer());
        RecordBuilder(Encoder::new(bytes))
    }

    pub fn copy(&mut self, field: RawField) {
        self.0.writer_mut().extend_from_slice(field.whole);
    }

    /// `value` is a [`RawField::value`].
    pub fn push_raw(&mut self, name: &str, value: &[u8]) {
        let _ = self.0.str(name);
        self.0.writer_mut().extend_from_slice(value);
    }

    pub fn finish(mut self) -> Record {
        let _ = self.0.end();
        Record(self.0.into_writer().into())
    }
}

impl<'a> FromIterator<(&'a str, Value<'a>)> for Record {
    fn from_iter<I: IntoIterator<Item = (&'a str, Value<'a>)>>(fields: I) -> Record {
        let mut builder = RecordBuilder::new(160);
        fields.into_iter().for_each(|(name, value)| builder.push(name, value));
        builder.finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn fields_come_back_whatever_their_length(
            name in ".{0,300}", text in ".{0,30}", repeats in 0..3000usize, integer: i64, shift in 0..64u32, float in -1e300..1e300
        ) {
            let (text, flag) = (text.repeat(repeats), Value::Bool(integer > 0));
            let values = [Value::Text(&text), Value::Json(&text), Value::Integer(integer >> shift), Value::Float(float), flag, Value::Null];
            let fields: Vec<_> = values.into_iter().map(|value| (name.as_str(), value)).collect();
            let record: Record = fields.iter().copied().collect();
            prop_assert_eq!(record.fields().collect::<Vec<_>>(), fields);
        }

        #[test]
        fn damaged_bytes_give_no_more_fields_than_they_could_hold(bytes: Vec<u8>) {
            prop_assert!(Record(bytes.clone().into()).raw_fields().count() <= bytes.len() / 2);
        }
    }
}
