//! Parses the SenML text in a field.

use weir_model::{
    catalog::{Settings, settings::text_or},
    reader::Fields,
};
use weir_record::{Value, formats::senml};

use crate::api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Operator, Out};

pub const KIND: Kind = Kind::new("senml-parse", "Parses the SenML text in a field", read).stateless();

#[derive(Clone, Debug, PartialEq)]
struct SenmlParse {
    field: String,
}

fn read(fields: &Fields) -> Option<Config> {
    Some(Config::of(SenmlParse { field: text_or(fields, "field", "line") }))
}

impl Settings for SenmlParse {}

impl Build for SenmlParse {
    fn build(&self, _: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(self.clone()))
    }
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
