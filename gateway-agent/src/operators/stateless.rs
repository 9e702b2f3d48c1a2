//! Operators that remember nothing.

use std::collections::BTreeMap;

use weir_model::{catalog::Range, priority::Rank};

use super::Operator;
use crate::{
    formats::senml,
    record::{Record, Value},
};

pub struct SenmlParse {
    pub field: String,
}

impl Operator for SenmlParse {
    fn process(&mut self, record: &Record, _: &mut Rank, out: &mut Vec<Record>) -> Result<(), String> {
        match record.require(&self.field)? {
            Value::Text(row) | Value::Json(row) => senml::parse(row, out),
            _ => Err(format!("the field `{}` is not text", self.field)),
        }
    }
}

pub struct RangeFilter {
    pub ranges: BTreeMap<String, Range>,
}

impl Operator for RangeFilter {
    fn process(&mut self, record: &Record, _: &mut Rank, out: &mut Vec<Record>) -> Result<(), String> {
        let mut inside = true;
        for (field, Range { min, max }) in &self.ranges {
            inside &= (*min..=*max).contains(&record.number(field)?);
        }
        out.extend(inside.then(|| record.clone()));
        Ok(())
    }
}
