//! Parses the SenML text in a field.

use weir_record::{Value, formats::senml};

use crate::api::{Input, Operator, Out};

pub struct SenmlParse {
    pub field: String,
}

impl Operator for SenmlParse {
    fn process(&mut self, input: &Input, out: &mut Out) -> Result<(), String> {
        let (Value::Text(row) | Value::Json(row)) = input.record.require(&self.field)? else {
            return Err(format!("the field `{}` is not text", self.field));
        };
        let mut records = Vec::new();
        senml::parse(row, senml::Options::default(), &mut records)?;
        records.into_iter().for_each(|record| out.push(record));
        Ok(())
    }
}
