//! Settings that many kinds share.

use std::{
    ops::RangeInclusive,
    path::{Component, Path},
};

use crate::{
    basics::units::{DURATION, NUMBER, show_duration},
    expression::Expression,
    reader::{Field, Fields},
};

const DURATION_SECONDS: RangeInclusive<f64> = 0.001..=366.0 * 86_400.0;

pub fn filled_text(field: Field) -> Option<String> {
    match field.text()? {
        text if text.is_empty() => field.fail("this is empty", "fill it in"),
        text => Some(text),
    }
}

pub fn required_text(fields: &Fields, key: &'static str, example: &str) -> Option<String> {
    filled_text(fields.require(key, example)?)
}

pub fn optional_text(fields: &Fields, key: &'static str) -> Option<String> {
    fields.get(key).and_then(filled_text)
}

pub fn text_or(fields: &Fields, key: &'static str, default: &str) -> String {
    optional_text(fields, key).unwrap_or_else(|| default.to_owned())
}

/// Reads names that must differ, since they become the names of a record's fields.
pub fn distinct_names(field: Field) -> Option<Vec<String>> {
    let (names, mut seen) = (field.names()?, std::collections::HashSet::new());
    match names.iter().find(|name| !seen.insert(*name)) {
        Some(name) => field.fail(format!("`{name}` is listed twice"), "remove one"),
        None => Some(names),
    }
}

pub fn names(fields: &Fields, key: &'static str) -> Vec<String> {
    fields.get(key).and_then(distinct_names).unwrap_or_default()
}

pub fn flag(fields: &Fields, key: &'static str) -> bool {
    fields.get(key).and_then(|field| field.flag()).unwrap_or(false)
}

pub fn count(field: Field) -> Option<u64> {
    match field.quantity(&NUMBER)? {
        number if number >= 1.0 && number.fract() == 0.0 => Some(number as u64),
        number => field.fail(format!("{number} is not a count"), "use a whole number from 1 up"),
    }
}

pub fn count_or(fields: &Fields, key: &'static str, range: RangeInclusive<u64>, default: u64) -> u64 {
    let read = |field: Field| match field.quantity(&NUMBER)? {
        number if number.fract() == 0.0 && number >= 0.0 && range.contains(&(number as u64)) => {
            Some(number as u64)
        }
        number => field.fail(
            format!("`{key}` cannot be {number}"),
            format!("use a whole number from {} to {}", range.start(), range.end()),
        ),
    };
    fields.get(key).and_then(read).unwrap_or(default)
}

pub fn number(fields: &Fields, key: &'static str, range: RangeInclusive<f64>) -> Option<f64> {
    let field = fields.get(key)?;
    match field.quantity(&NUMBER)? {
        number if range.contains(&number) => Some(number),
        number => field.fail(
            format!("`{key}` cannot be {number}"),
            format!("use a number from {:?} to {:?}", range.start(), range.end()),
        ),
    }
}

/// Reads a duration and returns it in seconds.
pub fn duration(field: Field) -> Option<f64> {
    match field.quantity(&DURATION)? {
        seconds if DURATION_SECONDS.contains(&seconds) => Some(seconds),
        seconds => field.fail(format!("{} is out of range", show_duration(seconds)), "use 1ms to a year"),
    }
}

pub fn expression(field: &Field) -> Option<Expression> {
    Expression::compile(&field.code()?).map_or_else(
        |cause| field.fail(cause, "write CEL in quotes, such as \"temperature > 80 && unit == 'C'\""),
        Some,
    )
}

/// Returns whether a path stays below the directory that it starts in.
pub fn stays_inside(path: &str) -> bool {
    Path::new(path).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
