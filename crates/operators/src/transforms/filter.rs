//! Keeps the records for which an expression is true.

use weir_model::{
    catalog::{FieldUse, Settings, settings::expression},
    expression::Expression,
    reader::Fields,
};

use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out},
    transforms::expression::holds,
};

pub const KIND: Kind = Kind::new("filter", "Keeps the records for which a CEL expression is true", read)
    .stateless()
    .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Keeps the records for which an [expression](../expressions.md) is true, and drops the others. A \
        record is rejected if the expression fails, or gives neither true nor false.",
    example: "{expression: \"has(record.temperature) && sensor != 'test'\"}",
    settings: &[("expression", "The condition that a record must meet.")],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Filter(pub Expression);

fn read(fields: &Fields) -> Option<Config> {
    Some(Config::of(Filter(expression(&fields.require("expression", "\"temperature > 80\"")?)?)))
}

impl Settings for Filter {
    fn fields(&self) -> FieldUse {
        FieldUse::passing()
    }

    fn expressions(&self) -> Vec<(String, &Expression)> {
        vec![("expression".to_owned(), &self.0)]
    }
}

impl Build for Filter {
    fn build(&self, _: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(self.clone()))
    }
}

impl Operator for Filter {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        if holds(&self.0, record)? {
            out.pass();
        }
        Ok(())
    }
}
