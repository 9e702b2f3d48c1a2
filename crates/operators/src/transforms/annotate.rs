//! Adds to a record the columns of its row in a table.

use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use hashbrown::HashMap;
use weir_model::{
    catalog::{
        Decoding, Format, Settings,
        formats::decoding,
        settings::{optional_text, required_text},
    },
    reader::Fields,
};
use weir_record::{
    Record, RecordBuilder, Value,
    formats::{csv::lone_value, message::Message},
};

use super::settings::otherwise;
use crate::{
    api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Operator, Out},
    transforms::settings::Otherwise,
};

pub const KIND: Kind = Kind::new("annotate", "Adds the columns of a table's row", read);

#[derive(Clone, Debug, PartialEq)]
pub struct AnnotateSettings {
    pub key: String,
    pub table: String,
    pub table_key: String,
    pub decoding: Decoding,
    /// This separator follows the first column, if that differs from the other separators.
    pub key_separator: Option<String>,
    pub otherwise: Otherwise,
}

fn read(fields: &Fields) -> Option<Config> {
    let (key, table) =
        (required_text(fields, "key", "sensor"), required_text(fields, "table", "sensors.csv"));
    let is_json = table.as_ref().is_some_and(|name| name.to_lowercase().contains("json"));
    let decoding = decoding(fields, if is_json { Format::Jsonl } else { Format::Csv });
    let (key_separator, otherwise) =
        (optional_text(fields, "key_separator"), otherwise(fields, Otherwise::Clear));
    let table_key = optional_text(fields, "table_key").or(key.clone())?;
    Some(Config::of(AnnotateSettings {
        key: key?,
        table: table?,
        table_key,
        decoding,
        key_separator,
        otherwise,
    }))
}

impl Settings for AnnotateSettings {
    fn carried_files(&self) -> Vec<(&'static str, &str)> {
        vec![("table", &self.table)]
    }
}

impl Build for AnnotateSettings {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(Annotate::load(self, &args.file(&self.table)?)?))
    }
}

/// The table is held in memory, where it takes a few times its size on disk.
const LARGEST_TABLE: u64 = 32 << 20;
/// Memory has its own bound, because each row repeats the names of the columns.
const LARGEST_IN_MEMORY: usize = 256 << 20;
const MOST_COLUMNS: usize = 1024;

pub struct Annotate {
    config: AnnotateSettings,
    rows: HashMap<Vec<u8>, Record>,
    /// This record has null in every column.
    blank: Record,
    bytes: usize,
}

impl Annotate {
    pub fn load(config: &AnnotateSettings, path: &Path) -> anyhow::Result<Annotate> {
        Annotate::read(config, path).with_context(|| format!("cannot use {} as a table", config.table))
    }

    fn read(config: &AnnotateSettings, path: &Path) -> anyhow::Result<Annotate> {
        ensure!(path.metadata()?.len() <= LARGEST_TABLE, "it is larger than 32 MiB");
        let text = match &config.key_separator {
            None => std::fs::read(path)?,
            Some(separator) => {
                let bytes = std::fs::read(path)?;
                let text = weir_model::text::decode(&bytes).map_err(|_| anyhow!("it is not UTF-8"))?;
                text.split_inclusive('\n')
                    .map(|line| line.replacen(separator, ",", 1))
                    .collect::<String>()
                    .into()
            }
        };
        // The key column is read as text, because as numbers the ids 1.1 and 1.10 would be the same.
        let decoding = Decoding {
            text: [&config.decoding.text[..], std::slice::from_ref(&config.table_key)].concat(),
            ..config.decoding.clone()
        };
        let (mut table, mut records) = (Message::of_file(text.into(), &decoding), Vec::new());
        let mut annotate = Annotate {
            config: config.clone(),
            rows: HashMap::default(),
            blank: Record::from_iter([]),
            bytes: 0,
        };
        while let Some(row) = table.next(&mut records) {
            let added = row
                .map_err(|bad| anyhow!(bad.reason))
                .and_then(|()| records.drain(..).try_for_each(|row| annotate.add(&row)));
            match (added, table.line()) {
                (Err(error), Some(line)) => return Err(error.context(format!("line {line}"))),
                (added, _) => added?,
            }
        }
        ensure!(!annotate.rows.is_empty(), "it has no rows with a key");
        // A record holds the id 7.0 as a number, whose key is `7`, so the row gets that key too.
        let as_number = |(key, row): (&Vec<u8>, &Record)| {
            let number = Some(lone_value(std::str::from_utf8(key).ok()?))
                .filter(|value| matches!(value, Value::Float(_)))?;
            Some((number.key().as_bytes().to_vec(), row.clone()))
        };
        let mut numbers: Vec<_> = annotate.rows.iter().filter_map(as_number).collect();
        numbers.sort_by(|a, b| a.1.bytes().cmp(b.1.bytes()));
        numbers.into_iter().for_each(|(key, row)| _ = annotate.rows.entry(key).or_insert(row));
        Ok(annotate)
    }

    fn add(&mut self, row: &Record) -> anyhow::Result<()> {
        let named = self.config.table_key.as_str();
        let in_other_case =
            || row.fields().map(|(name, _)| name).find(|name| name.eq_ignore_ascii_case(named));
        let column = row.get(named).map_or_else(in_other_case, |_| None).unwrap_or(named);
        let key = row.get(column).with_context(|| {
            format!("there is no column `{column}`; name the one to match with `table_key`")
        })?;
        if key == Value::Null {
            return Ok(());
        }
        let mut others = RecordBuilder::new(row.size());
        row.raw_fields().filter(|field| !field.is(column)).for_each(|field| others.copy(field));
        let others = others.finish();
        self.bytes += others.size();
        ensure!(
            self.bytes <= LARGEST_IN_MEMORY,
            "it takes more than 256 MiB in memory; shorten the names of its columns"
        );
        let columns = others.raw_fields().count().max(self.blank.raw_fields().count());
        ensure!(columns <= MOST_COLUMNS, "it has more than {MOST_COLUMNS} columns");
        if others.fields().any(|(name, _)| self.blank.raw(name).is_none()) {
            self.blank =
                self.blank.completed_by(&others.fields().map(|(name, _)| (name, Value::Null)).collect());
        }
        match self.rows.insert(key.key().as_bytes().into(), others.clone()) {
            Some(earlier) if earlier != others => bail!("`{}` has two different rows; remove one", key.key()),
            _ => Ok(()),
        }
    }
}

impl Operator for Annotate {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let AnnotateSettings { key, table, otherwise, .. } = &self.config;
        match (self.rows.get(&*record.key(key)?), otherwise) {
            (Some(row), _) => out.push(record.completed_by(row)),
            (None, Otherwise::Clear) => out.push(record.completed_by(&self.blank)),
            (None, Otherwise::Reject) => return Err(format!("its `{key}` is not in {table}")),
            (None, Otherwise::Drop) => {}
        }
        Ok(())
    }
}
