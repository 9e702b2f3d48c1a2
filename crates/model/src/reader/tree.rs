//! A YAML or JSON value that remembers where each part of it stands.

use std::fmt;

use prost_types::value::Kind;
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

/// Keys are bounded because the path of everything below a key repeats it.
const LONGEST_KEY: usize = 1024;

/// A position is a line and a column, counted from 1. Both are 0 for a value that came from no file.
pub(crate) type Position = (usize, usize);

#[derive(Debug)]
pub(crate) struct Tree {
    pub value: Value,
    /// For a value in a mapping, this is the position of its key.
    pub at: Position,
}

#[derive(Debug)]
pub(crate) enum Value {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    List(Vec<Tree>),
    Map(Vec<(String, Tree)>),
}

impl Value {
    pub fn describe(&self) -> String {
        match self {
            Value::Null => "nothing".to_owned(),
            Value::Bool(value) => format!("`{value}`"),
            Value::Integer(value) => format!("`{value}`"),
            Value::Float(value) => format!("`{value}`"),
            Value::Text(value) => format!("`{value:.80}`"),
            Value::List(_) => "a list".to_owned(),
            Value::Map(_) => "a mapping".to_owned(),
        }
    }
}

impl Tree {
    /// Returns the position of the field at `path`, or of its nearest parent that exists.
    pub fn locate(&self, path: &str) -> Position {
        let path = path.trim_start_matches(['.', ']']);
        let child = match &self.value {
            Value::List(items) => path
                .strip_prefix('[')
                .and_then(|path| path.split_once(']'))
                .and_then(|(index, rest)| Some((items.get(index.parse::<usize>().ok()?)?, rest))),
            // A message's field is the file's key, perhaps with a unit after it: `cpu_seconds`.
            Value::Map(entries) => entries
                .iter()
                .filter_map(|(key, child)| Some((child, path.strip_prefix(key.as_str())?)))
                .filter(|(_, rest)| rest.is_empty() || rest.starts_with(['.', '[', '_']))
                .min_by_key(|(_, rest)| rest.len()),
            _ => None,
        };
        child.map_or(self.at, |(child, rest)| child.locate(rest))
    }

    pub fn to_protobuf(&self) -> prost_types::Value {
        let kind = match &self.value {
            Value::Null => Kind::NullValue(0),
            Value::Bool(value) => Kind::BoolValue(*value),
            Value::Integer(value) => Kind::NumberValue(*value as f64),
            Value::Float(value) => Kind::NumberValue(*value),
            Value::Text(value) => Kind::StringValue(value.clone()),
            Value::List(items) => Kind::ListValue(prost_types::ListValue {
                values: items.iter().map(Tree::to_protobuf).collect(),
            }),
            Value::Map(entries) => Kind::StructValue(prost_types::Struct {
                fields: entries.iter().map(|(key, child)| (key.clone(), child.to_protobuf())).collect(),
            }),
        };
        prost_types::Value { kind: Some(kind) }
    }

    pub fn to_json(&self) -> serde_json::Value {
        match &self.value {
            Value::Null => ().into(),
            Value::Bool(value) => (*value).into(),
            Value::Integer(value) => i64::try_from(*value).map_or((*value as f64).into(), Into::into),
            Value::Float(value) => (*value).into(),
            Value::Text(value) => value.as_str().into(),
            Value::List(items) => items.iter().map(Tree::to_json).collect(),
            Value::Map(entries) => entries.iter().map(|(key, child)| (key, child.to_json())).collect(),
        }
    }

    pub fn from_struct(source: &prost_types::Struct) -> Tree {
        let entries = source.fields.iter().map(|(key, child)| (key.clone(), Tree::from_protobuf(child)));
        Tree { value: Value::Map(entries.collect()), at: (0, 0) }
    }

    fn from_protobuf(source: &prost_types::Value) -> Tree {
        const EXACT_INTEGERS: f64 = (1u64 << 53) as f64;
        let value = match &source.kind {
            None | Some(Kind::NullValue(_)) => Value::Null,
            Some(Kind::BoolValue(value)) => Value::Bool(*value),
            Some(Kind::NumberValue(n)) if n.fract() == 0.0 && n.abs() < EXACT_INTEGERS => {
                Value::Integer(*n as i128)
            }
            Some(Kind::NumberValue(value)) => Value::Float(*value),
            Some(Kind::StringValue(value)) => Value::Text(value.clone()),
            Some(Kind::ListValue(list)) => Value::List(list.values.iter().map(Tree::from_protobuf).collect()),
            Some(Kind::StructValue(fields)) => return Tree::from_struct(fields),
        };
        Tree { value, at: (0, 0) }
    }
}

fn position<T>(spanned: &Spanned<T>) -> Position {
    (spanned.referenced.line() as usize, spanned.referenced.column() as usize)
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned = Spanned::<Value>::deserialize(deserializer)?;
        Ok(Tree { at: position(&spanned), value: spanned.value })
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Integer(value.into()))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Value, E> {
        Ok(Value::Integer(value.into()))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Value, E> {
        Ok(Value::Float(value))
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<Value, E> {
        Ok(Value::Text(value.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| access.next_element().transpose()).collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = access.next_entry::<Spanned<String>, Value>()? {
            if key.value.len() > LONGEST_KEY {
                return Err(de::Error::custom(format!("a key is longer than {LONGEST_KEY} bytes")));
            }
            let at = position(&key);
            entries.push((key.value, Tree { value, at }));
        }
        Ok(Value::Map(entries))
    }
}
