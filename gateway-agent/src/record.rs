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

impl Record {
    pub fn fields(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        let mut decoder = Decoder::new(&self.0);
        let is_map = decoder.map().is_ok();
        std::iter::from_fn(move || {
            if is_map { Some((decoder.str().ok()?, Value::decode(&mut decoder)?)) } else { None }
        })
    }

    pub fn get(&self, name: &str) -> Option<Value<'_>> {
        self.fields().find(|(field, _)| *field == name).map(|(_, value)| value)
    }

    /// The error says why the record is rejected.
    pub fn require(&self, name: &str) -> Result<Value<'_>, String> {
        self.get(name).ok_or_else(|| format!("the record has no field `{name}`"))
    }

    pub fn number(&self, name: &str) -> Result<f64, String> {
        self.require(name)?.number().ok_or_else(|| format!("the field `{name}` is not a number"))
    }

    /// A copy in which these fields replace those of the same name, or come last.
    pub fn with(&self, changes: &[(&str, Value)]) -> Record {
        let mut builder = RecordBuilder::new(self.0.len() + 32);
        let mut replaced = 0;
        for (name, value) in self.fields() {
            let change = changes.iter().find(|(changed, _)| *changed == name);
            replaced += usize::from(change.is_some());
            builder.push(name, change.map_or(value, |(_, value)| *value));
        }
        for (name, value) in changes.iter().filter(|(name, _)| replaced == 0 || self.get(name).is_none()) {
            builder.push(name, *value);
        }
        builder.finish()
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

    fn decode(decoder: &mut Decoder<'a>) -> Option<Value<'a>> {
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

    fn write_json(self, out: &mut Vec<u8>) {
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
impl Record {
    pub fn json(&self) -> String {
        let mut text = Vec::new();
        self.write_json(&mut text);
        String::from_utf8(text).unwrap()
    }
}
