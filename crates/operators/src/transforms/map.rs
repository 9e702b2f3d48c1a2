//! Sets fields by expressions, and keeps or drops others.

use weir_model::{
    catalog::{
        Settings,
        settings::{expression, names},
    },
    expression::Expression,
    reader::Fields,
};
use weir_record::{RawField, RecordBuilder, formats::lines::LONGEST_ROW};

use crate::api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Operator, Out};

pub const KIND: Kind = Kind::new("map", "Sets fields by CEL expressions, and keeps or drops others", read)
    .with_expression_tables()
    .stateless();

#[derive(Clone, Debug, PartialEq)]
pub struct Map {
    pub set: Vec<(String, Expression)>,
    /// If this is not empty, only these fields of the input stay.
    pub keep: Vec<String>,
    pub drop: Vec<String>,
}

fn read(fields: &Fields) -> Option<Config> {
    let set = fields.get("set").map(|field| field.table(expression).unwrap_or_default());
    let (keep, drop) = (names(fields, "keep"), names(fields, "drop"));
    if set.is_none() && keep.is_empty() && drop.is_empty() {
        fields.require("set", "{fahrenheit: \"celsius * 1.8 + 32\"}");
    }
    if !keep.is_empty() {
        fields.refuse("drop", "`keep` already drops all other fields", "use `keep` or `drop`");
    }
    Some(Config::of(Map { set: set.into_iter().flatten().collect(), keep, drop }))
}

impl Settings for Map {
    fn expressions(&self) -> Vec<(String, &Expression)> {
        self.set.iter().map(|(name, rule)| (format!("set.{name}"), rule)).collect()
    }

    fn optional_fields(&self) -> Vec<&str> {
        let is_read = |name: &&String| self.set.iter().all(|(set, _)| set != *name);
        self.keep.iter().chain(&self.drop).filter(is_read).map(String::as_str).collect()
    }
}

impl Build for Map {
    fn build(&self, _: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(self.clone()))
    }
}

impl Operator for Map {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let set = |built: &mut RecordBuilder, (name, rule): &(String, _)| {
            let pushed = super::expression::set(built, name, rule, record);
            pushed.map_err(|cause| format!("cannot set `{name}`: {cause}"))
        };
        let mut built = RecordBuilder::new(record.size() + 32 * self.set.len());
        let mut replaced = 0;
        // A field is replaced by its rule, dropped without one, or left alone.
        let change_of = |field: &RawField| match self.set.iter().find(|(name, _)| field.is(name)) {
            None if !field.is_among(&self.drop) && (self.keep.is_empty() || field.is_among(&self.keep)) => {
                None
            }
            rule => Some(rule),
        };
        built.copy_except(record, change_of, |built, rule| {
            replaced += usize::from(rule.is_some());
            rule.map_or(Ok(()), |rule| set(built, rule))
        })?;
        let mut new = self.set.iter().filter(|(name, _)| replaced == 0 || record.raw(name).is_none());
        new.try_for_each(|addition| set(&mut built, addition))?;
        match built.finish() {
            built if built.size() > 2 * LONGEST_ROW => {
                return Err("the result is larger than 2 MiB".to_owned());
            }
            built => out.push(built),
        }
        Ok(())
    }
}
