//! An event's fields: a flat CBOR map, the same in memory as on the wire, so that crossing
//! between nodes costs no parsing.

mod buffers;
mod builder;
pub mod formats;
mod json_text;
mod nested;
mod raw;
mod words;

use std::{borrow::Cow, io::Write};

use bytes::Bytes;
use minicbor::{Decoder, data::Type};
use smallvec::SmallVec;

pub use builder::RecordBuilder;
pub use json_text::write_text;
use json_text::write_text_at;
pub use nested::is_path;
use raw::RawFields;
pub use raw::{RawField, text_of};

pub struct Record {
    /// The buffer is never empty, and what lies behind the record in it means nothing.
    buffer: Box<[u8]>,
    length: usize,
}

impl Drop for Record {
    #[inline]
    fn drop(&mut self) {
        buffers::give_back(std::mem::take(&mut self.buffer));
    }
}

impl Clone for Record {
    #[inline]
    fn clone(&self) -> Record {
        Record::from_bytes(self.bytes())
    }
}

impl PartialEq for Record {
    fn eq(&self, other: &Record) -> bool {
        self.bytes() == other.bytes()
    }
}

impl std::fmt::Debug for Record {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.fields()).finish()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    /// The number is always finite.
    Float(f64),
    Text(&'a str),
    /// This is JSON text for a list, an object, or a number that would not survive as `i64` or `f64`.
    Json(&'a str),
}

impl Record {
    /// The bytes need no checking, since damaged ones only end the record's fields early.
    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Record {
        let mut buffer = buffers::take(bytes.len());
        buffer[..bytes.len()].copy_from_slice(bytes);
        Record { buffer, length: bytes.len() }
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.length]
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.length
    }

    /// Returns a copy of the bytes, for a stored form.
    pub fn to_shared(&self) -> Bytes {
        Bytes::copy_from_slice(self.bytes())
    }

    #[inline]
    pub fn raw_fields(&self) -> RawFields<'_> {
        RawFields(self.buffer.get(1..self.length).unwrap_or_default())
    }

    pub fn fields(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.raw_fields()
            .map_while(|field| Some((std::str::from_utf8(field.name).ok()?, Value::decode(field.value)?)))
    }

    // With `find`, the walk is not inlined, and this is what operators spend most of their time on.
    #[allow(clippy::manual_find)]
    #[inline(always)]
    pub fn raw(&self, name: &str) -> Option<RawField<'_>> {
        let mut fields = self.raw_fields();
        for field in fields.by_ref() {
            if field.is(name) {
                return Some(field);
            }
        }
        if fields.0.len() > 1 { Record::revealed(fields.0, name) } else { None }
    }

    /// Returns a field's [`RawField::value`], which unlike the whole field fits in registers.
    pub fn raw_value(&self, name: &str) -> Option<&[u8]> {
        self.raw(name).map(|field| field.value)
    }

    /// Returns the [`Value::key`] of a field that the record must have.
    #[inline(always)]
    pub fn key(&self, name: &str) -> Result<Cow<'_, [u8]>, String> {
        self.raw_value(name).and_then(text_of).map_or_else(|| self.key_of_any(name), |text| Ok(text.into()))
    }

    fn key_of_any(&self, name: &str) -> Result<Cow<'_, [u8]>, String> {
        Ok(self.require(name)?.key().into_owned().into_bytes().into())
    }

    /// Finds the [`RawField::value`]s of several fields in one pass.
    #[inline(always)]
    pub fn raw_values<const N: usize>(&self, names: [&str; N]) -> [Option<&[u8]>; N] {
        let (mut values, mut missing) = ([None; N], N);
        for field in self.raw_fields() {
            let Some(index) = names.iter().position(|name| field.is(name)) else { continue };
            missing -= usize::from(values[index].replace(field.value).is_none());
            if missing == 0 {
                break;
            }
        }
        values
    }

    #[inline(always)]
    pub fn get(&self, name: &str) -> Option<Value<'_>> {
        Value::decode(self.raw_value(name)?)
    }

    /// The error says why the record is rejected.
    #[inline(always)]
    pub fn require(&self, name: &str) -> Result<Value<'_>, String> {
        self.get(name).ok_or_else(|| format!("the record has no field `{name}`"))
    }

    pub fn number(&self, name: &str) -> Result<f64, String> {
        self.require(name)?.number().ok_or_else(|| format!("the field `{name}` is not a number"))
    }

    /// Null and a missing field are gaps. Anything else that is not a number is an error.
    #[inline(always)]
    pub fn reading(&self, name: &str) -> Result<Option<f64>, String> {
        match self.get(name) {
            None => Ok(None),
            Some(value) => value.reading(name),
        }
    }

    /// Returns a copy in which these fields replace those of the same name, or come last. A path leads into an
    /// object that the record has.
    #[inline]
    pub fn with(&self, changes: &[(&str, Value)]) -> Record {
        if changes.iter().any(|(name, _)| is_path(name)) {
            self.with_nested(changes)
        } else {
            self.with_flat(changes)
        }
    }

    fn with_flat(&self, changes: &[(&str, Value)]) -> Record {
        let mut builder = RecordBuilder::new(self.length + 32 * changes.len());
        let mut replaced = 0;
        let change_of = |field: &RawField| changes.iter().find(|(name, _)| field.is(name));
        let Ok(()) = builder.copy_except(self, change_of, |builder, (name, value)| {
            builder.push(name, *value);
            replaced += 1;
            Ok::<_, std::convert::Infallible>(())
        });
        let is_new = |name: &str| replaced == 0 || (replaced < changes.len() && self.raw(name).is_none());
        changes.iter().filter(|(name, _)| is_new(name)).for_each(|(name, value)| builder.push(name, *value));
        builder.finish()
    }

    /// Returns this record's fields, followed by those of `other` that it lacks.
    pub fn completed_by(&self, other: &Record) -> Record {
        let mut builder = RecordBuilder::new(self.length + other.length);
        builder.copy_all(self);
        let mut own: SmallVec<[&[u8]; 24]> = SmallVec::new();
        for field in self.raw_fields() {
            own.push(field.name);
        }
        for field in other.raw_fields() {
            if !own.iter().any(|name| words::are_equal(name, field.name)) {
                builder.copy(field);
            }
        }
        builder.finish()
    }

    pub fn json(&self) -> String {
        let mut text = Vec::with_capacity(2 * self.length);
        self.write_json(&mut text);
        String::from_utf8(text).unwrap_or_default()
    }

    pub fn write_json(&self, out: &mut Vec<u8>) {
        out.push(b'{');
        let mut end = 1;
        for field in self.raw_fields() {
            if end > 1 {
                out.push(b',');
            }
            end += field.whole.len();
            // Each text is passed with the bytes behind it, which lets it be copied by whole words.
            write_text_at(&self.buffer[end - field.value.len() - field.name.len()..], field.name.len(), out);
            out.push(b':');
            match field.text() {
                Some(text) => write_text_at(&self.buffer[end - text.len()..], text.len(), out),
                None => Value::decode(field.value).unwrap_or(Value::Null).write_json(out),
            }
        }
        out.push(b'}');
    }
}

impl<'a> Value<'a> {
    /// Parses a number in decimal notation. Whole numbers too long for an `i64` are not read, since a float
    /// would change their digits.
    pub fn parse_number(text: &str) -> Option<Value<'static>> {
        if text.bytes().any(|byte| matches!(byte, b'.' | b'e' | b'E')) {
            text.parse().ok().filter(|number: &f64| number.is_finite()).map(Value::Float)
        } else {
            text.parse().ok().map(Value::Integer)
        }
    }

    #[inline]
    pub fn number(self) -> Option<f64> {
        match self {
            Value::Integer(number) => Some(number as f64),
            Value::Float(number) => Some(number),
            Value::Json(text) => text.parse().ok().filter(|number: &f64| number.is_finite()),
            _ => None,
        }
    }

    /// Returns the value as a key, so that `7`, `7.0` and `"7"` are the same sensor.
    pub fn key(self) -> Cow<'a, str> {
        match self {
            Value::Text(text) | Value::Json(text) => text.into(),
            Value::Integer(number) => number.to_string().into(),
            Value::Float(number) => number.to_string().into(),
            Value::Bool(value) => value.to_string().into(),
            Value::Null => "null".into(),
        }
    }

    /// Returns a text that is equal for equal values, however their numbers are written and their objects ordered.
    pub fn canonical(self) -> String {
        let Value::Json(text) = self else {
            return format!("{}{}", if matches!(self, Value::Text(_)) { "\"" } else { "" }, self.key());
        };
        // As texts, numbers keep all their digits.
        let quoted = |word: &str| {
            Some(format!("\"\\u0000{}\"", Value::parse_number(word).map_or(word.into(), Value::key)))
        };
        let Ok(mut value) =
            serde_json::from_str::<serde_json::Value>(&formats::json::replace_bare_words(text, quoted))
        else {
            return text.to_owned();
        };
        value.sort_all_objects();
        value.to_string()
    }

    /// Returns the number, or `None` for null. Any other value is an error about the field `name`.
    #[inline(always)]
    pub fn reading(self, name: &str) -> Result<Option<f64>, String> {
        match self.number() {
            None if self != Value::Null => Err(format!("the field `{name}` is not a number")),
            reading => Ok(reading),
        }
    }

    /// Makes a float, or null if the number is not finite.
    pub fn float(number: f64) -> Value<'static> {
        if number.is_finite() { Value::Float(number) } else { Value::Null }
    }

    /// Decodes a [`RawField::value`].
    #[inline(always)]
    pub fn decode(raw: &'a [u8]) -> Option<Value<'a>> {
        match *raw {
            [0xfb, ref bits @ ..] => Some(Value::Float(f64::from_be_bytes(bits.try_into().ok()?))),
            [small @ ..24] | [0x18, small] => Some(Value::Integer(small.into())),
            [0x19, high, low] => Some(Value::Integer(u16::from_be_bytes([high, low]).into())),
            [0x1b, ref bits @ ..] => {
                u64::from_be_bytes(bits.try_into().ok()?).try_into().ok().map(Value::Integer)
            }
            [0x60..=0x77, ref text @ ..] => std::str::from_utf8(text).ok().map(Value::Text),
            [truth @ (0xf4 | 0xf5)] => Some(Value::Bool(truth == 0xf5)),
            [0xf6] => Some(Value::Null),
            _ => Value::decode_any(raw),
        }
    }

    fn decode_any(raw: &'a [u8]) -> Option<Value<'a>> {
        let mut decoder = Decoder::new(raw);
        match decoder.datatype().ok()? {
            Type::Null => decoder.null().ok().map(|()| Value::Null),
            Type::Bool => decoder.bool().ok().map(Value::Bool),
            Type::String => decoder.str().ok().map(Value::Text),
            Type::Tag => {
                decoder.tag().ok()?;
                std::str::from_utf8(decoder.bytes().ok()?).ok().map(Value::Json)
            }
            _ => decoder.i64().ok().map(Value::Integer),
        }
    }

    #[inline(always)]
    pub fn write_json(self, out: &mut Vec<u8>) {
        // Writing to a vector cannot fail.
        let _ = match self {
            Value::Null => serde_json::to_writer(out, &()),
            Value::Bool(value) => serde_json::to_writer(out, &value),
            Value::Integer(number) => serde_json::to_writer(out, &number),
            Value::Float(number) => return json_text::write_float(number, out),
            Value::Text(text) => return write_text(text.as_bytes(), out),
            Value::Json(text) => out.write_all(text.as_bytes()).map_err(serde_json::Error::io),
        };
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
            prop_assert!(Record::from_bytes(&bytes).raw_fields().count() <= bytes.len() / 2);
        }
    }
}
