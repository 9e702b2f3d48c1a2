//! Settings of the operators that look at one record at a time.

use std::collections::BTreeMap;

use super::{
    Config, MAIN, REJECTED,
    settings::{expression, flag, names, text_or},
};
use crate::{
    basics::units::NUMBER,
    expression::Expression,
    reader::{Field, Fields},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Filter(pub Expression);

#[derive(Clone, Debug, PartialEq)]
pub struct Map {
    pub set: Vec<(String, Expression)>,
    /// If this is not empty, only these fields of the input stay.
    pub keep: Vec<String>,
    pub drop: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub routes: Vec<(String, Expression)>,
}

/// The range includes both ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    pub min: f64,
    pub max: f64,
}

/// This says what happens to a record that fails a test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Otherwise {
    Drop,
    /// The record goes on, with null in the field that failed.
    Clear,
    Reject,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RangeFilter {
    pub ranges: BTreeMap<String, Range>,
    /// If this is set, the records are the parts that `split` makes.
    pub parts: bool,
    pub otherwise: Otherwise,
}

pub(super) fn otherwise(fields: &Fields, default: Otherwise) -> Otherwise {
    let choices = [("drop", Otherwise::Drop), ("clear", Otherwise::Clear), ("reject", Otherwise::Reject)];
    fields.get("otherwise").and_then(|field| field.choice(&choices)).unwrap_or(default)
}

pub(super) fn senml_parse(fields: &Fields) -> Option<Config> {
    Some(Config::SenmlParse { field: text_or(fields, "field", "line") })
}

pub(super) fn filter(fields: &Fields) -> Option<Config> {
    Some(Config::Filter(Filter(expression(&fields.require("expression", "\"temperature > 80\"")?)?)))
}

pub(super) fn map(fields: &Fields) -> Option<Config> {
    let set = fields.get("set").map(|field| field.table(expression).unwrap_or_default());
    let (keep, drop) = (names(fields, "keep"), names(fields, "drop"));
    if set.is_none() && keep.is_empty() && drop.is_empty() {
        fields.require("set", "{fahrenheit: \"celsius * 1.8 + 32\"}");
    }
    if !keep.is_empty() {
        fields.refuse("drop", "`keep` already drops all other fields", "use `keep` or `drop`");
    }
    Some(Config::Map(Map { set: set.into_iter().flatten().collect(), keep, drop }))
}

pub(super) fn route(fields: &Fields) -> Option<Config> {
    let route = |name: &str, field: &Field| match name {
        MAIN | REJECTED | "" => field.fail(format!("a route cannot be called `{name}`"), "rename it"),
        _ => expression(field),
    };
    let routes = fields.require("routes", "{hot: \"temperature > 80\"}")?.named_table(route)?;
    Some(Config::Route(Route { routes: routes.into_iter().collect() }))
}

pub(super) fn range_filter(fields: &Fields) -> Option<Config> {
    let range = |field: &Field| match field
        .mapping(|ends| (ends.quantity("min", &NUMBER), ends.quantity("max", &NUMBER)))?
    {
        (Some(min), Some(max)) if min > max => {
            field.fail(format!("min {min} is above max {max}"), "swap them")
        }
        (min, max) => {
            Some(Range { min: min.unwrap_or(f64::NEG_INFINITY), max: max.unwrap_or(f64::INFINITY) })
        }
    };
    let (parts, otherwise) = (flag(fields, "parts"), otherwise(fields, Otherwise::Drop));
    let ranges = fields.require("ranges", "{temperature: {min: -20, max: 60}}")?.table(range)?;
    Some(Config::RangeFilter(RangeFilter { ranges, parts, otherwise }))
}
