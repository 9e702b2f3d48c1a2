//! Settings of the operators that clean, enrich, estimate and score.

use super::{
    Config, Decoding, Format, Keys, Otherwise,
    formats::decoding,
    settings::{
        DEFAULT_MAX_KEYS, count_or, distinct_names, keys, number, optional_text, required_text, text_or,
    },
    transforms::otherwise,
};
use crate::{basics::units::NUMBER, reader::Fields};

/// This default is lower than for other keys, because each sketch takes kilobytes.
const DEFAULT_MAX_SKETCHES: u64 = 10_000;
const LONGEST_HISTORY: u64 = 10_000;

/// A series names one field of each key's records, and the field that takes the result.
#[derive(Clone, Debug, PartialEq)]
pub struct Series {
    pub keys: Keys,
    pub field: String,
    pub into: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BloomFilter {
    pub field: String,
    pub members: String,
    /// This text ends a member on lines that hold more columns.
    pub key_separator: Option<String>,
    pub false_positive_rate: f64,
    pub otherwise: Otherwise,
    /// `otherwise: clear` sets this field to null.
    pub clear: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Annotate {
    pub key: String,
    pub table: String,
    pub table_key: String,
    pub decoding: Decoding,
    /// This separator follows the first column, if that differs from the other separators.
    pub key_separator: Option<String>,
    pub otherwise: Otherwise,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Interpolate {
    pub keys: Keys,
    pub fields: Vec<String>,
    pub history: usize,
    /// This value fills a gap that has no readings before it.
    pub default: Option<f64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Kalman {
    pub series: Series,
    pub process_noise: f64,
    pub sensor_noise: f64,
    pub initial_error: f64,
    /// If this is not set, a key's first reading is the initial estimate.
    pub initial_estimate: Option<f64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SlidingRegression {
    pub series: Series,
    pub size: usize,
    pub horizon: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DistinctCount {
    pub series: Series,
    /// A sketch has `2^precision` registers.
    pub precision: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Scoring {
    pub model: String,
    pub into: String,
}

impl Series {
    pub(super) fn continues(&self, old: &Series) -> bool {
        (&self.keys.fields, &self.field) == (&old.keys.fields, &old.field)
    }
}

fn series(fields: &Fields, default_into: &str, default_max_keys: u64) -> Option<Series> {
    let (keys, into) = (keys(fields, default_max_keys), text_or(fields, "into", default_into));
    Some(Series { keys, field: required_text(fields, "field", "temperature")?, into })
}

pub(super) fn bloom_filter(fields: &Fields) -> Option<Config> {
    let (field, members) =
        (required_text(fields, "field", "sensor"), required_text(fields, "members", "ids.txt"));
    let false_positive_rate = number(fields, "false_positive_rate", 1e-9..=0.5).unwrap_or(0.01);
    let (otherwise, clear) = (otherwise(fields, Otherwise::Drop), optional_text(fields, "clear"));
    if otherwise != Otherwise::Clear {
        fields.refuse("clear", "nothing is cleared", "add `otherwise: clear`");
    }
    let key_separator = optional_text(fields, "key_separator");
    let clear = clear.or(field.clone())?;
    Some(Config::BloomFilter(BloomFilter {
        field: field?,
        members: members?,
        key_separator,
        false_positive_rate,
        otherwise,
        clear,
    }))
}

pub(super) fn annotate(fields: &Fields) -> Option<Config> {
    let (key, table) =
        (required_text(fields, "key", "sensor"), required_text(fields, "table", "sensors.csv"));
    let is_json = table.as_ref().is_some_and(|name| name.to_lowercase().contains("json"));
    let decoding = decoding(fields, if is_json { Format::Jsonl } else { Format::Csv });
    let (key_separator, otherwise) =
        (optional_text(fields, "key_separator"), otherwise(fields, Otherwise::Clear));
    let table_key = optional_text(fields, "table_key").or(key.clone())?;
    Some(Config::Annotate(Annotate {
        key: key?,
        table: table?,
        table_key,
        decoding,
        key_separator,
        otherwise,
    }))
}

pub(super) fn interpolate(fields: &Fields) -> Option<Config> {
    let (keys, default) = (keys(fields, DEFAULT_MAX_KEYS), fields.quantity("default", &NUMBER));
    let history = count_or(fields, "history", 1..=LONGEST_HISTORY, 5) as usize;
    let filled = fields.require("fields", "[temperature]").and_then(distinct_names)?;
    Some(Config::Interpolate(Interpolate { keys, fields: filled, history, default }))
}

pub(super) fn kalman(fields: &Fields) -> Option<Config> {
    let process_noise = number(fields, "process_noise", 0.0..=1e18).unwrap_or(0.125);
    let sensor_noise = number(fields, "sensor_noise", 1e-18..=1e18).unwrap_or(0.32);
    let initial_error = number(fields, "initial_error", 0.0..=1e18).unwrap_or(30.0);
    let initial_estimate = fields.quantity("initial_estimate", &NUMBER);
    let series = series(fields, "estimate", DEFAULT_MAX_KEYS)?;
    Some(Config::Kalman(Kalman { series, process_noise, sensor_noise, initial_error, initial_estimate }))
}

pub(super) fn sliding_regression(fields: &Fields) -> Option<Config> {
    let size = count_or(fields, "size", 2..=LONGEST_HISTORY, 10) as usize;
    let horizon = count_or(fields, "horizon", 1..=1000, 10) as usize;
    let series = series(fields, "forecast", DEFAULT_MAX_KEYS)?;
    Some(Config::SlidingRegression(SlidingRegression { series, size, horizon }))
}

pub(super) fn distinct_count(fields: &Fields) -> Option<Config> {
    let precision = count_or(fields, "precision", 7..=16, 12) as u32;
    let series = series(fields, "distinct", DEFAULT_MAX_SKETCHES)?;
    Some(Config::DistinctCount(DistinctCount { series, precision }))
}

fn scoring(fields: &Fields, default_into: &str) -> Option<Scoring> {
    let into = text_or(fields, "into", default_into);
    Some(Scoring { model: required_text(fields, "model", "model.json")?, into })
}

pub(super) fn decision_tree(fields: &Fields) -> Option<Config> {
    scoring(fields, "class").map(Config::DecisionTree)
}

pub(super) fn linear_regression(fields: &Fields) -> Option<Config> {
    scoring(fields, "prediction").map(Config::LinearRegression)
}
