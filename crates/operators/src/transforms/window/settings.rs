//! The settings of windows.

use jiff::tz::TimeZone;
use weir_model::{
    reader::{Field, Fields},
    suggest,
};

use crate::transforms::settings::Keys;

/// A window is merged from at most this many panes.
const MOST_PANES: u64 = 10_000;

pub const WINDOW_BOUNDS: [&str; 2] = ["window_start", "window_end"];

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

    pub fn continues(&self, old: &Window) -> bool {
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

pub fn window(
    fields: &Fields,
    keys: Keys,
    example: &str,
    length: fn(Field) -> Option<u64>,
) -> Option<Window> {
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
