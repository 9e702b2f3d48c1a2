//! Settings of windows and counts.

use jiff::tz::TimeZone;

use super::{
    Config, Keys,
    settings::{
        DEFAULT_MAX_KEYS, count, distinct_names, duration, keys, max_keys, names, optional_text,
        required_text, text_or,
    },
};
use crate::{
    basics::{problem::suggest, units::DURATION},
    reader::{Field, Fields},
};

/// `window-average` and `running-count` keep only a few numbers for a key, so they allow more keys.
const DEFAULT_MAX_TALLIES: u64 = 1_000_000;
/// A window is merged from at most this many panes.
const MOST_PANES: u64 = 10_000;
const LEAST_DEFAULT_IDLE_SECONDS: f64 = 5.0;
pub const WINDOW_BOUNDS: [&str; 2] = ["window_start", "window_end"];

#[derive(Clone, Debug, PartialEq)]
pub struct WindowAverage {
    pub key: String,
    pub fields: Vec<String>,
    pub size: u64,
    pub max_keys: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RunningCount {
    pub key: String,
    pub into: String,
    pub max_keys: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Count,
    Sum,
    Mean,
    Min,
    Max,
    Variance,
    Stddev,
    First,
    Last,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Aggregate {
    pub into: String,
    pub function: Function,
    /// Only `count` needs no field.
    pub field: Option<String>,
}

/// `size` and `slide` are in records, or in milliseconds.
#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    pub keys: Keys,
    pub size: u64,
    pub slide: u64,
    pub aggregates: Vec<Aggregate>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CountWindow {
    pub window: Window,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TimeWindow {
    pub window: Window,
    pub time: String,
    /// One unit of `time` is this many milliseconds, if the user set a unit.
    pub time_unit: Option<f64>,
    /// A `time` that is text has this `strftime` format, and is in `time_zone` unless it has an offset.
    pub time_format: Option<String>,
    pub time_zone: TimeZone,
    pub lateness_millis: u64,
    pub idle_seconds: f64,
}

impl Function {
    pub fn needs_numbers(self) -> bool {
        !matches!(self, Function::Count | Function::First | Function::Last)
    }
}

impl Window {
    /// Returns the length of a pane, which is the greatest common divisor of `size` and `slide`.
    pub fn pane(&self) -> u64 {
        let (mut a, mut b) = (self.size, self.slide);
        while b > 0 {
            (a, b) = (b, a % b);
        }
        a
    }

    /// Returns the aggregated fields, sorted by name, each with whether it must be a number.
    pub fn inputs(&self) -> Vec<(&str, bool)> {
        let mut inputs = std::collections::BTreeMap::new();
        for Aggregate { function, field, .. } in &self.aggregates {
            let numeric = function.needs_numbers();
            field.iter().for_each(|field| *inputs.entry(field.as_str()).or_default() |= numeric);
        }
        inputs.into_iter().collect()
    }

    pub(super) fn continues(&self, old: &Window) -> bool {
        (&self.keys.fields, self.size, self.slide) == (&old.keys.fields, old.size, old.slide)
    }
}

fn aggregate(into: &str, field: &Field) -> Option<Aggregate> {
    use Function::*;
    let functions = [
        ("count", Count),
        ("sum", Sum),
        ("mean", Mean),
        ("avg", Mean),
        ("min", Min),
        ("max", Max),
        ("variance", Variance),
        ("stddev", Stddev),
        ("first", First),
        ("last", Last),
    ];
    let text = field.text()?;
    let call = text.trim().strip_suffix(')').and_then(|call| call.split_once('('));
    let (name, argument) = call.map_or((text.trim(), ""), |(name, argument)| (name.trim(), argument.trim()));
    match (functions.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)), argument) {
        (None, _) => {
            field.fail(format!("`{name}` is not an aggregate"), suggest(name, functions.map(|f| f.0)))
        }
        (Some((_, Count)), "" | "*") => Some(Aggregate { into: into.into(), function: Count, field: None }),
        (Some(_), "") => {
            field.fail(format!("`{name}` of what?"), format!("write it like {name}(temperature)"))
        }
        (Some(&(_, function)), _) => {
            Some(Aggregate { into: into.into(), function, field: Some(argument.into()) })
        }
    }
}

fn window(fields: &Fields, keys: Keys, example: &str, length: fn(Field) -> Option<u64>) -> Option<Window> {
    let (size, slide) =
        (fields.require("size", example).and_then(length), fields.get("slide").and_then(length));
    let unless_taken = |into: &str, field: &Field| {
        if keys.fields.iter().any(|key| key == into) || WINDOW_BOUNDS.contains(&into) {
            return field.fail(format!("the output already has a field `{into}`"), "use another name");
        }
        aggregate(into, field)
    };
    let aggregates = fields.require("aggregates", "{n: count, heat: mean(temperature)}")?;
    let aggregates = aggregates.named_table(unless_taken)?.into_values().collect();
    let window = Window { size: size?, slide: slide.or(size)?, keys, aggregates };
    if window.slide > window.size {
        fields.refuse("slide", "records between two windows would be lost", "make it at most `size`");
    } else if window.size / window.pane() > MOST_PANES {
        let fix = format!("use a `slide` that goes into `size` evenly, at most {MOST_PANES} times");
        fields.refuse("slide", "a window would be made of too many pieces", &fix);
    }
    Some(window)
}

pub(super) fn by_count(fields: &Fields) -> Option<Config> {
    Some(Config::CountWindow(CountWindow {
        window: window(fields, keys(fields, DEFAULT_MAX_KEYS), "10", count)?,
    }))
}

fn millis(field: Field) -> Option<u64> {
    duration(field).map(|seconds| (seconds * 1e3).round() as u64)
}

pub(super) fn by_time(fields: &Fields) -> Option<Config> {
    let keys = Keys {
        fields: names(fields, "key"),
        max: max_keys(fields, DEFAULT_MAX_KEYS),
        forget_after_seconds: None,
    };
    let (window, time) = (window(fields, keys, "1min", millis), text_or(fields, "time", "timestamp"));
    let units = [("s", 1e3), ("ms", 1.0), ("us", 1e-3), ("ns", 1e-6)];
    let time_unit = fields.get("time_unit").and_then(|field| field.choice(&units));
    let (time_format, time_zone) = (time_format(fields), fields.get("time_zone").and_then(time_zone));
    let lateness =
        fields.get("allowed_lateness").filter(|field| field.quantity(&DURATION).is_some_and(|s| s != 0.0));
    let (lateness_millis, idle) =
        (lateness.and_then(millis).unwrap_or(0), fields.get("idle_timeout").and_then(duration));
    let window = window?;
    // With live data, this default idle timeout never cuts a window short.
    let whole = ((window.size + lateness_millis) as f64 / 1e3).max(LEAST_DEFAULT_IDLE_SECONDS);
    let idle_seconds = idle.unwrap_or(whole);
    let time_zone = time_zone.unwrap_or(TimeZone::UTC);
    Some(Config::TimeWindow(TimeWindow {
        window,
        time,
        time_unit,
        time_format,
        time_zone,
        lateness_millis,
        idle_seconds,
    }))
}

fn time_zone(field: Field) -> Option<TimeZone> {
    let name = field.text()?;
    let unknown = || field.fail(format!("there is no time zone `{name}`"), "write it like Europe/Berlin");
    TimeZone::get(&name).ok().or_else(unknown)
}

/// A format is of use only if a date that is written in it can be read back.
fn time_format(fields: &Fields) -> Option<String> {
    let format = optional_text(fields, "time_format")?;
    let written =
        jiff::fmt::strtime::format(&format, &jiff::Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC));
    let read = written.and_then(|text| jiff::fmt::strtime::parse(&format, text));
    if !read.is_ok_and(|time| time.to_datetime().is_ok() || time.to_timestamp().is_ok()) {
        fields.refuse("time_format", "this does not describe a date", "write it like \"%d.%m.%Y %H:%M:%S\"");
    }
    Some(format)
}

pub(super) fn average(fields: &Fields) -> Option<Config> {
    let key = required_text(fields, "key", "sensor");
    let averaged = fields.require("fields", "[temperature]").and_then(distinct_names);
    let size = fields.require("size", "10").and_then(count);
    let max_keys = max_keys(fields, DEFAULT_MAX_TALLIES);
    Some(Config::WindowAverage(WindowAverage { key: key?, fields: averaged?, size: size?, max_keys }))
}

pub(super) fn running_count(fields: &Fields) -> Option<Config> {
    let (key, into) = (required_text(fields, "key", "sensor"), text_or(fields, "into", "count"));
    let max_keys = max_keys(fields, DEFAULT_MAX_TALLIES);
    Some(Config::RunningCount(RunningCount { key: key?, into, max_keys }))
}
