//! Tests readings against ranges.

use smallvec::SmallVec;
use weir_model::catalog::{self, Otherwise, Range};
use weir_record::{Record, Value};

use super::split::{FIELD, VALUE};
use crate::api::{Input, Operator, Out};

pub struct RangeFilter {
    ranges: Vec<(String, Range)>,
    parts: bool,
    otherwise: Otherwise,
}

impl RangeFilter {
    pub fn new(config: &catalog::RangeFilter) -> RangeFilter {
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
            (None, _) => out.push((*record).clone()),
            (Some(_), Otherwise::Clear) => out.push(record.with(&outside)),
            (Some(name), Otherwise::Reject) => return Err(format!("`{name}` is out of range")),
            (Some(_), Otherwise::Drop) => {}
        }
        Ok(())
    }
}
