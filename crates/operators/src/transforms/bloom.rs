//! Tests an id against a list that is too long to hold.

use std::{fs::File, path::Path};

use anyhow::{Context, bail, ensure};
use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{number, optional_text, required_text},
    },
    reader::Fields,
};
use weir_record::{
    Value,
    formats::{csv::lone_value, lines::Lines},
};
use xxhash_rust::xxh3::xxh3_64;

use super::settings::otherwise;
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out},
    transforms::settings::Otherwise,
};

pub const KIND: Kind = Kind::new("bloom-filter", "Drops or clears records whose id is not listed", read)
    .stateless()
    .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Passes the records whose `field` is in a list of members. It holds the list as a Bloom filter, \
        so it also passes a small share of other values.",
    example: "{field: sensor, members: sensors.txt, otherwise: reject}",
    settings: &[
        ("field", "The field to test."),
        ("members", "A [carried file](../pipelines.md#carried-files) with one member on each line."),
        (
            "false_positive_rate",
            "The share of other values that pass, from 1e-9 to 0.5. The default is 0.01.",
        ),
        (
            "otherwise",
            "What to do with a record that fails the test: `drop` it, `reject` it, or `clear` a field to \
            null and pass it on. The default is `drop`.",
        ),
        (
            "clear",
            "The field that `otherwise: clear` sets to null. The default is the one that `field` names.",
        ),
        (
            "key_separator",
            "The text that ends the member on each line, such as `:` for `id:block-0,optical`. A list \
            with several columns needs it.",
        ),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct BloomFilterSettings {
    pub field: String,
    pub members: String,
    /// This text ends a member on lines that hold more columns.
    pub key_separator: Option<String>,
    pub false_positive_rate: f64,
    pub otherwise: Otherwise,
    /// `otherwise: clear` sets this field to null.
    pub clear: String,
}

fn read(fields: &Fields) -> Option<Config> {
    let (field, members) =
        (required_text(fields, "field", "sensor"), required_text(fields, "members", "ids.txt"));
    let false_positive_rate = number(fields, "false_positive_rate", 1e-9..=0.5).unwrap_or(0.01);
    let (otherwise, clear) = (otherwise(fields, Otherwise::Drop), optional_text(fields, "clear"));
    if otherwise != Otherwise::Clear {
        fields.refuse("clear", "nothing is cleared", "add `otherwise: clear`");
    }
    let key_separator = optional_text(fields, "key_separator");
    let clear = clear.or(field.clone())?;
    Some(Config::of(BloomFilterSettings {
        field: field?,
        members: members?,
        key_separator,
        false_positive_rate,
        otherwise,
        clear,
    }))
}

impl Settings for BloomFilterSettings {
    fn fields(&self) -> FieldUse {
        FieldUse::passing().reading("field", [&self.field]).adding([&self.clear])
    }

    fn carried_files(&self) -> Vec<(&'static str, &str)> {
        vec![("members", &self.members)]
    }
}

impl Build for BloomFilterSettings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(BloomFilter::load(self, &args.file(&self.members)?)?))
    }
}

pub struct BloomFilter {
    config: BloomFilterSettings,
    /// The filter is given hashes that every node agrees on, so a move changes no answer.
    filter: fastbloom::BloomFilter,
}

fn each_member(path: &Path, separator: Option<&str>, mut each: impl FnMut(&str)) -> anyhow::Result<()> {
    let (mut lines, mut line) = (Lines::new(File::open(path)?)?, Vec::new());
    while lines.read(&mut line)? {
        let member = std::str::from_utf8(&line)
            .with_context(|| format!("line {} is not UTF-8", lines.position.line))?;
        let member = separator.and_then(|separator| member.split(separator).next()).unwrap_or(member);
        // A spreadsheet may have quoted the member.
        let member = member.trim().trim_matches('"');
        if !member.is_empty() {
            each(member);
        }
        // A record holds the id 7.0 as a number, whose key is `7`, so that key is a member too.
        if let number @ Value::Float(_) = lone_value(member)
            && number.key() != member
        {
            each(&number.key());
        }
        line.clear();
    }
    Ok(())
}

impl BloomFilter {
    pub fn load(config: &BloomFilterSettings, path: &Path) -> anyhow::Result<BloomFilter> {
        let load = || {
            let (mut members, mut in_all, separator) =
                (0, vec![",", ";", "\t"], config.key_separator.as_deref());
            each_member(path, separator, |member| {
                members += 1;
                in_all.retain(|separator| member.contains(separator));
            })?;
            ensure!(members > 0, "it is empty");
            if let (Some(found), None) = (in_all.first(), separator) {
                bail!("it has several columns; to use the first, set `key_separator: {found:?}`");
            }
            let filter = fastbloom::BloomFilter::with_false_pos(config.false_positive_rate);
            let mut filter = filter.seed(&0).expected_items(members);
            each_member(path, separator, |member| _ = filter.insert_hash(xxh3_64(member.as_bytes())))?;
            Ok(BloomFilter { config: config.clone(), filter })
        };
        load().with_context(|| format!("cannot use {} as a list of members", config.members))
    }
}

impl Operator for BloomFilter {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let BloomFilterSettings { field, otherwise, clear, members, .. } = &self.config;
        match (self.filter.contains_hash(xxh3_64(&record.key(field)?)), otherwise) {
            (true, _) => out.pass(),
            (false, Otherwise::Clear) => out.push(record.with(&[(clear, Value::Null)])),
            (false, Otherwise::Reject) => return Err(format!("its `{field}` is not in {members}")),
            (false, Otherwise::Drop) => {}
        }
        Ok(())
    }
}
