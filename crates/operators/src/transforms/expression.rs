//! Evaluates CEL over a record.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

pub use weir_model::expression::Value;
use weir_model::expression::{Expression, Scalar, WHOLE_RECORD};
use weir_record::{Record, RecordBuilder, formats::json::replace_bare_words};

/// Each object that is gathered from dotted names takes a pass over the record.
const MOST_GATHERED: usize = 256;

/// Returns the expression's value if the compiled form can tell it.
#[inline]
fn scalar<'a>(expression: &'a Expression, record: &'a Record) -> Option<weir_record::Value<'a>> {
    use weir_record::Value as Field;
    let field = |name: &str| {
        Some(match record.get(name)? {
            Field::Null => Scalar::Null,
            Field::Bool(value) => Scalar::Bool(value),
            Field::Integer(number) => Scalar::Int(number),
            Field::Float(number) => Scalar::Float(number),
            Field::Text(text) => Scalar::Text(text),
            Field::Json(_) => Scalar::Nested,
        })
    };
    Some(match expression.evaluate_scalar(field)? {
        Scalar::Null => Field::Null,
        Scalar::Bool(value) => Field::Bool(value),
        Scalar::Int(number) => Field::Integer(number),
        Scalar::Float(number) => Field::Float(number),
        Scalar::Text(text) => Field::Text(text),
        Scalar::Nested => return None,
    })
}

/// Adds a field whose value is that of the expression over `record`.
pub fn set(
    built: &mut RecordBuilder,
    name: &str,
    expression: &Expression,
    record: &Record,
) -> Result<(), String> {
    match scalar(expression, record) {
        Some(value) => built.push(name, value),
        None => push(built, name, &interpret(expression, record)?)?,
    }
    Ok(())
}

pub fn evaluate(expression: &Expression, record: &Record) -> Result<Value, String> {
    scalar(expression, record).and_then(from_field).map_or_else(|| interpret(expression, record), Ok)
}

fn interpret(expression: &Expression, record: &Record) -> Result<Value, String> {
    let too_deep = Cell::new(false);
    let read = |value| from_field(value).unwrap_or_else(|| (too_deep.set(true), Value::Null).1);
    let whole = || record.fields().map(|(name, value)| (name, read(value))).collect::<HashMap<_, _>>().into();
    let outcome = expression.evaluate(|name| {
        if name == WHOLE_RECORD {
            Some(whole())
        } else {
            record.get(name).map(read).or_else(|| gathered(record, name, &read))
        }
    });
    if too_deep.get() {
        Err("a field is nested more than 127 deep, or has a number out of range".to_owned())
    } else {
        outcome
    }
}

/// Makes a map of the fields whose names start with `parent` and a dot, so that an expression names them as a setting does.
fn gathered<'a>(
    record: &'a Record,
    parent: &str,
    read: &impl Fn(weir_record::Value<'a>) -> Value,
) -> Option<Value> {
    let mut members = HashMap::new();
    for (name, value) in record.fields().filter(|(name, _)| weir_record::is_path(name)) {
        let Some(rest) = name.strip_prefix(parent).and_then(|rest| rest.strip_prefix('.')) else { continue };
        match rest.split_once('.') {
            None => _ = members.insert(rest, read(value)),
            Some((member, _)) if members.contains_key(member) || members.len() >= MOST_GATHERED => {}
            Some((member, _)) => members
                .extend(gathered(record, &format!("{parent}.{member}"), read).map(|inner| (member, inner))),
        }
    }
    (!members.is_empty()).then(|| members.into())
}

fn from_field(value: weir_record::Value) -> Option<Value> {
    Some(match value {
        weir_record::Value::Null => Value::Null,
        weir_record::Value::Bool(value) => value.into(),
        weir_record::Value::Integer(number) => number.into(),
        weir_record::Value::Float(number) => number.into(),
        weir_record::Value::Text(text) => text.into(),
        weir_record::Value::Json(text) => {
            // An id too long for an integer would lose digits as a double, so it is text.
            let is_long = |word: &str| {
                let digits = word.strip_prefix('-').unwrap_or(word);
                digits.len() > 18
                    && digits.bytes().all(|byte| byte.is_ascii_digit())
                    && word.parse::<i64>().is_err()
            };
            let text = replace_bare_words(text, |word| is_long(word).then(|| format!("\"{word}\"")));
            from_json(serde_json::from_str(&text).ok()?)
        }
    })
}

fn from_json(value: serde_json::Value) -> Value {
    use serde_json::Value as Json;
    match value {
        Json::Null => Value::Null,
        Json::Bool(value) => value.into(),
        Json::Number(number) => {
            number.as_i64().map(Value::Int).or(number.as_f64().map(Value::Float)).unwrap_or(Value::Null)
        }
        Json::String(text) => text.into(),
        Json::Array(items) => Value::List(Arc::new(items.into_iter().map(from_json).collect())),
        Json::Object(fields) => {
            fields.into_iter().map(|(name, value)| (name, from_json(value))).collect::<HashMap<_, _>>().into()
        }
    }
}

pub fn holds(expression: &Expression, record: &Record) -> Result<bool, String> {
    if let Some(weir_record::Value::Bool(holds)) = scalar(expression, record) {
        return Ok(holds);
    }
    match interpret(expression, record)? {
        Value::Bool(holds) => Ok(holds),
        other => Err(format!("the expression gave {}, not true or false", other.type_of())),
    }
}

pub fn push(record: &mut RecordBuilder, name: &str, value: &Value) -> Result<(), String> {
    match value {
        Value::Null => record.push(name, weir_record::Value::Null),
        Value::Bool(value) => record.push(name, weir_record::Value::Bool(*value)),
        Value::Int(number) => record.push(name, weir_record::Value::Integer(*number)),
        Value::Float(number) if number.is_finite() => record.push(name, weir_record::Value::Float(*number)),
        Value::String(text) => record.push(name, weir_record::Value::Text(text)),
        other => {
            let text = to_json(other)?.to_string();
            record.push(
                name,
                weir_record::Value::parse_number(&text).unwrap_or(weir_record::Value::Json(&text)),
            )
        }
    }
    Ok(())
}

pub fn to_json(value: &Value) -> Result<serde_json::Value, String> {
    Ok(match value {
        Value::Null => ().into(),
        Value::Bool(value) => (*value).into(),
        Value::Int(number) => (*number).into(),
        Value::UInt(number) => (*number).into(),
        Value::Float(number) if number.is_finite() => (*number).into(),
        Value::Float(number) => return Err(format!("the expression gave {number}")),
        Value::String(text) => text.as_str().into(),
        Value::List(items) => items.iter().map(to_json).collect::<Result<_, _>>()?,
        // Keys are sorted, so that the same input gives the same text.
        Value::Map(map) => {
            let entries = map.map.iter().map(|(key, value)| Ok((key.to_string(), to_json(value)?)));
            entries.collect::<Result<BTreeMap<_, _>, String>>()?.into_iter().collect()
        }
        other => return Err(format!("the expression gave {}, which a record cannot hold", other.type_of())),
    })
}
