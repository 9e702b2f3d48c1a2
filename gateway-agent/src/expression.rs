//! Evaluates CEL over a record.

use std::{collections::HashMap, sync::Arc};

pub use weir_model::expression::Value;
use weir_model::expression::{Expression, WHOLE_RECORD};

use crate::record::{self, Record};

pub fn evaluate(expression: &Expression, record: &Record) -> Result<Value, String> {
    let whole =
        || record.fields().map(|(name, value)| (name, from_field(value))).collect::<HashMap<_, _>>().into();
    expression
        .evaluate(|name| if name == WHOLE_RECORD { Some(whole()) } else { record.get(name).map(from_field) })
}

fn from_field(value: record::Value) -> Value {
    match value {
        record::Value::Null => Value::Null,
        record::Value::Bool(value) => value.into(),
        record::Value::Integer(number) => number.into(),
        record::Value::Float(number) => number.into(),
        record::Value::Text(text) => text.into(),
        record::Value::Json(text) => serde_json::from_str(text).map_or(Value::Null, from_json),
    }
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
