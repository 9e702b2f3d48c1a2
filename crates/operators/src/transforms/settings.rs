//! Settings that several transforms share.

use weir_model::{
    catalog::{
        FieldUse,
        settings::{count, duration, names, required_text, text_or},
    },
    reader::Fields,
};

/// These settings say how an operator groups records, and how it bounds the groups.
#[derive(Clone, Debug, PartialEq)]
pub struct Keys {
    /// If there are no fields, all records form one group.
    pub fields: Vec<String>,
    pub max: u64,
    /// A key that is silent this long is forgotten.
    pub forget_after_seconds: Option<f64>,
}

pub fn keys(fields: &Fields) -> Keys {
    let forget_after_seconds = fields.get("forget_after").and_then(duration);
    Keys { fields: names(fields, "key"), max: max_keys(fields), forget_after_seconds }
}

pub fn max_keys(fields: &Fields) -> u64 {
    fields.get("max_keys").and_then(count).unwrap_or(u64::MAX)
}

pub const LONGEST_HISTORY: u64 = 10_000;

/// A series names one field of each key's records, and the field that takes the result.
#[derive(Clone, Debug, PartialEq)]
pub struct Series {
    pub keys: Keys,
    pub field: String,
    pub into: String,
}

impl Series {
    pub fn fields(&self) -> FieldUse {
        FieldUse::passing()
            .reading("key", &self.keys.fields)
            .reading("field", [&self.field])
            .adding([&self.into])
    }

    pub fn continues(&self, old: &Series) -> bool {
        (&self.keys.fields, &self.field) == (&old.keys.fields, &old.field)
    }
}

pub fn series(fields: &Fields, default_into: &str) -> Option<Series> {
    let (keys, into) = (keys(fields), text_or(fields, "into", default_into));
    Some(Series { keys, field: required_text(fields, "field", "temperature")?, into })
}

/// This says what happens to a record that fails a test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Otherwise {
    Drop,
    /// The record goes on, with null in the field that failed.
    Clear,
    Reject,
}

pub fn otherwise(fields: &Fields, default: Otherwise) -> Otherwise {
    let choices = [("drop", Otherwise::Drop), ("clear", Otherwise::Clear), ("reject", Otherwise::Reject)];
    fields.get("otherwise").and_then(|field| field.choice(&choices)).unwrap_or(default)
}
