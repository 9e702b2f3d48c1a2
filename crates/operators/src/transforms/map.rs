//! Sets fields by expressions, and keeps or drops others.

use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{expression, names},
    },
    expression::Expression,
    reader::Fields,
};
use weir_record::{RawField, Record, RecordBuilder, formats::lines::LONGEST_ROW, is_path};

use crate::api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out};

pub const KIND: Kind = Kind::new("map", "Sets fields by CEL expressions, and keeps or drops others", read)
    .with_expression_tables()
    .stateless()
    .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Sets fields by [expressions](../expressions.md), and keeps or drops others. Every expression \
        sees the input record, and not what another one has set. A record is rejected if an expression \
        fails or the result is over 2 MiB.\n\n\
        The settings of other operators name only fields at the top of a record, so use a `map` to lift \
        a nested value.",
    example: "set: {fahrenheit: \"temperature * 1.8 + 32\", site: \"'plant'\"}\n\
        drop: humidity",
    settings: &[
        ("set", "A mapping from each field to set to the expression that gives its value."),
        (
            "keep",
            "The input's fields to keep; all its others are dropped. It cannot be combined with `drop`.",
        ),
        ("drop", "The input's fields to drop."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Map {
    pub set: Vec<(String, Expression)>,
    /// If this is not empty, only these fields of the input stay.
    pub keep: Vec<String>,
    pub drop: Vec<String>,
    /// Some of its names may be those of nested fields.
    has_paths: bool,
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
    let set: Vec<(String, Expression)> = set.into_iter().flatten().collect();
    let has_paths = set.iter().map(|(name, _)| name).chain(&keep).chain(&drop).any(|name| is_path(name));
    Some(Config::of(Map { set, keep, drop, has_paths }))
}

impl Settings for Map {
    fn fields(&self) -> FieldUse {
        let is_read = |name: &&String| self.set.iter().all(|(set, _)| set != *name);
        let kept = if self.keep.is_empty() { FieldUse::passing() } else { FieldUse::making(&self.keep) };
        let read = kept
            .reading("keep", self.keep.iter().filter(is_read))
            .reading("drop", self.drop.iter().filter(is_read));
        read.dropping(&self.drop).adding(self.set.iter().map(|(name, _)| name))
    }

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

fn set(
    built: &mut RecordBuilder,
    (name, rule): &(String, Expression),
    record: &Record,
) -> Result<(), String> {
    super::expression::set(built, name, rule, record).map_err(|cause| format!("cannot set `{name}`: {cause}"))
}

impl Map {
    fn map_nested(&self, record: &Record) -> Result<Record, String> {
        let mut values = RecordBuilder::new(32 * self.set.len());
        self.set.iter().try_for_each(|addition| set(&mut values, addition, record))?;
        let values = values.finish();
        let changed = record.with(&values.fields().collect::<Vec<_>>());
        let is_set = |name: &&String| values.raw(name).is_some();
        let rest =
            self.drop.iter().filter(|name| !is_set(name)).fold(changed, |rest, path| rest.without(path));
        if self.keep.is_empty() {
            return Ok(rest);
        }
        // Fields stay in the order of the input.
        let place = |path: &&String| {
            rest.fields().position(|(name, _)| {
                path.strip_prefix(name).is_some_and(|end| end.is_empty() || end.starts_with('.'))
            })
        };
        let mut kept: Vec<&String> = self.keep.iter().filter(|name| !is_set(name)).collect();
        kept.extend(self.set.iter().map(|(name, _)| name));
        kept.sort_by_cached_key(place);
        Ok(rest.only(&kept))
    }

    #[inline]
    fn map_flat(&self, record: &Record) -> Result<Record, String> {
        let set = |built: &mut RecordBuilder, addition| set(built, addition, record);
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
        Ok(built.finish())
    }
}

impl Operator for Map {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        match if self.has_paths { self.map_nested(record)? } else { self.map_flat(record)? } {
            built if built.size() > 2 * LONGEST_ROW => {
                return Err("the result is larger than 2 MiB".to_owned());
            }
            built => out.push(built),
        }
        Ok(())
    }
}
