//! Tests readings against ranges.

use std::collections::BTreeMap;

use smallvec::SmallVec;
use weir_model::{
    catalog::{FieldUse, Settings, settings::flag},
    reader::{Field, Fields},
    units::NUMBER,
};
use weir_record::{Record, Value};

use super::{
    settings::otherwise,
    split::{FIELD, VALUE},
};
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out},
    transforms::settings::Otherwise,
};

pub const KIND: Kind = Kind::new("range-filter", "Drops or clears readings that are out of range", read)
    .stateless()
    .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Keeps the records whose named fields all lie within their ranges. A null or missing value is \
        accepted only under `otherwise: clear`, and a record with any other value that is not a number \
        is rejected.",
    example: "ranges: {temperature: {min: -40, max: 40}}\n\
        otherwise: reject",
    settings: &[
        ("ranges", "A mapping from each field to its range."),
        ("ranges.min", "The lowest value that passes. By default there is no lower bound."),
        ("ranges.max", "The highest value that passes. By default there is no upper bound."),
        (
            "otherwise",
            "What to do with a record that is out of range: `drop` it, `reject` it, or `clear` the \
            failing fields to null and pass it on. The default is `drop`.",
        ),
        (
            "parts",
            "Whether the records are the parts of a [`split`](#split), whose `value` is tested by the \
            range for their `field`. The default is `false`.",
        ),
    ],
};

/// The range includes both ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    pub min: f64,
    pub max: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RangeFilterSettings {
    pub ranges: BTreeMap<String, Range>,
    /// If this is set, the records are the parts that `split` makes.
    pub parts: bool,
    pub otherwise: Otherwise,
}

fn read(fields: &Fields) -> Option<Config> {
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
    Some(Config::of(RangeFilterSettings { ranges, parts, otherwise }))
}

impl Settings for RangeFilterSettings {
    fn fields(&self) -> FieldUse {
        FieldUse::passing().reading("ranges", self.optional_fields())
    }

    fn optional_fields(&self) -> Vec<&str> {
        self.ranges.keys().filter(|_| !self.parts).map(String::as_str).collect()
    }
}

impl Build for RangeFilterSettings {
    fn build(&self, _: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(RangeFilter::new(self)))
    }
}

pub struct RangeFilter {
    ranges: Vec<(String, Range)>,
    parts: bool,
    otherwise: Otherwise,
}

impl RangeFilter {
    pub fn new(config: &RangeFilterSettings) -> RangeFilter {
        RangeFilter {
            ranges: config.ranges.clone().into_iter().collect(),
            parts: config.parts,
            otherwise: config.otherwise,
        }
    }

    fn is_outside(&self, record: &Record, field: &str, Range { min, max }: &Range) -> Result<bool, String> {
        // Clearing leaves gaps itself, so with `otherwise: clear` a gap is no error.
        let reading = if self.otherwise == Otherwise::Clear {
            record.reading(field)?
        } else {
            Some(record.number(field)?)
        };
        Ok(reading.is_some_and(|reading| !(*min..=*max).contains(&reading)))
    }
}

impl Operator for RangeFilter {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let (mut outside, mut first) = (SmallVec::<[_; 4]>::new(), None);
        let part = self.parts.then(|| record.key(FIELD)).transpose()?;
        for (name, range) in
            self.ranges.iter().filter(|(name, _)| part.as_ref().is_none_or(|part| **part == *name.as_bytes()))
        {
            let field = if self.parts { VALUE } else { name };
            if self.is_outside(record, field, range)? {
                outside.push((field, Value::Null));
                first.get_or_insert(name);
            }
        }
        match (first, self.otherwise) {
            (None, _) => out.pass(),
            (Some(_), Otherwise::Clear) => out.push(record.with(&outside)),
            (Some(name), Otherwise::Reject) => return Err(format!("`{name}` is out of range")),
            (Some(_), Otherwise::Drop) => {}
        }
        Ok(())
    }
}
