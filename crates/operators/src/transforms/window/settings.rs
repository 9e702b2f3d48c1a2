//! The settings of windows.

use weir_model::{
    catalog::FieldUse,
    reader::{Field, Fields},
    suggest,
};

use super::calendar::Calendar;
use crate::{api::event_time::EventTime, transforms::settings::Keys};

/// A window is merged from at most this many panes.
const MOST_PANES: u64 = 10_000;

pub const WINDOW_BOUNDS: [&str; 2] = ["window_start", "window_end"];

#[derive(Clone, Copy, Debug, PartialEq)]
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
    Percentile(f64),
    /// Each reading counts for as long as it held.
    TimeMean,
    /// It says whether the readings cover only a part of the window.
    Partial,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Aggregate {
    pub into: String,
    pub function: Function,
    /// Only `count` and `partial` need no field.
    pub field: Option<String>,
}

/// `size` and `slide` are in records, or in milliseconds.
#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    pub keys: Keys,
    pub size: u64,
    pub slide: u64,
    pub aggregates: Vec<Aggregate>,
    /// With a calendar, `size` and `slide` are the length of its longest window.
    pub calendar: Option<Calendar>,
    /// A window with a longer stretch without readings is partial.
    pub max_gap: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TimeWindow {
    pub window: Window,
    pub time: EventTime,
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

    pub fn fields(&self) -> FieldUse {
        let made = FieldUse::making(&self.keys.fields).adding(self.aggregates.iter().map(|own| &own.into));
        made.reading("key", &self.keys.fields)
            .reading("aggregates", self.inputs().into_iter().map(|(name, _)| name))
    }

    pub fn uses(&self, function: Function) -> bool {
        self.aggregates.iter().any(|aggregate| aggregate.function == function)
    }

    pub fn continues(&self, old: &Window) -> bool {
        (&self.keys.fields, self.size, self.slide) == (&old.keys.fields, old.size, old.slide)
            && self.calendar == old.calendar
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
        ("median", Percentile(50.0)),
        ("p95", Percentile(95.0)),
        ("time_mean", TimeMean),
        ("partial", Partial),
    ];
    let text = field.text()?;
    let call = text.trim().strip_suffix(')').and_then(|call| call.split_once('('));
    let (name, argument) = call.map_or((text.trim(), ""), |(name, argument)| (name.trim(), argument.trim()));
    let percent = name.strip_prefix(['p', 'P']).and_then(|digits| digits.parse().ok());
    let percentile = percent.filter(|percent| (0.0..=100.0).contains(percent)).map(Percentile);
    let known = functions.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
    match (known.map(|(_, function)| *function).or(percentile), argument) {
        (None, _) => {
            field.fail(format!("`{name}` is not an aggregate"), suggest(name, functions.map(|f| f.0)))
        }
        (Some(function @ (Count | Partial)), "" | "*") => {
            Some(Aggregate { into: into.into(), function, field: None })
        }
        (Some(Partial), _) => field.fail("`partial` is about the whole window", "write just `partial`"),
        (Some(_), "") => {
            field.fail(format!("`{name}` of what?"), format!("write it like {name}(temperature)"))
        }
        (Some(function), _) => Some(Aggregate { into: into.into(), function, field: Some(argument.into()) }),
    }
}

pub fn aggregates(fields: &Fields, keys: &Keys) -> Option<Vec<Aggregate>> {
    let unless_taken = |into: &str, field: &Field| {
        if keys.fields.iter().any(|key| key == into) || WINDOW_BOUNDS.contains(&into) {
            return field.fail(format!("the output already has a field `{into}`"), "use another name");
        }
        aggregate(into, field)
    };
    let aggregates = fields.require("aggregates", "{n: count, heat: mean(temperature)}")?;
    Some(aggregates.named_table(unless_taken)?.into_values().collect())
}

pub fn window(fields: &Fields, keys: Keys, size: Option<u64>, slide: Option<u64>) -> Option<Window> {
    let aggregates = aggregates(fields, &keys)?;
    let window =
        Window { size: size?, slide: slide.or(size)?, keys, aggregates, calendar: None, max_gap: None };
    if window.slide > window.size {
        fields.refuse("slide", "records between two windows would be lost", "make it at most `size`");
    } else if window.size / window.pane() > MOST_PANES {
        let fix = format!("use a `slide` that goes into `size` evenly, at most {MOST_PANES} times");
        fields.refuse("slide", "a window would be made of too many pieces", &fix);
    }
    Some(window)
}
