//! Adds to a record the columns of its row in a table.

use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use hashbrown::HashMap;
use weir_model::{
    catalog::{
        Decoding, FieldUse, Format, Settings,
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
    api::{Build, BuildArgs, BuiltOperator, Config, Input, Kind, Manual, Operator, Out},
    connectors::postgres::read_lookup,
    transforms::settings::Otherwise,
};

pub const KIND: Kind = Kind::new("annotate", "Adds the columns of a table's row", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "Looks up each record's `key` in a table, and adds the columns of that row which the record \
        lacks. The table comes from a file or from a PostgreSQL query. It cannot have two different rows \
        for one key, and rows without a key are skipped. A table can have 1,024 columns and take 256 MiB \
        of memory, and its file can have 32 MiB.\n\n\
        With `url`, the `query` runs in a read-only transaction for up to 60 s, and each node or replica \
        runs it for itself. Events wait for the first result. The last result is kept on the node's disk \
        and used while the database is away, also after a restart, and `weir status` warns of that.",
    example: "key: sensor\n\
        url: postgres://weir@db.example.com/plant\n\
        password: {file: db-password}\n\
        query: SELECT sensor, room, upper_limit FROM sensors\n\
        refresh: 5min",
    settings: &[
        (
            "key",
            "The record's field to look up. It also divides events among \
            [replicas](../pipelines.md#replicas).",
        ),
        (
            "table",
            "A [carried file](../pipelines.md#carried-files) that holds the table. Give either this or \
            `url`.",
        ),
        (
            "table_key",
            "The table's column to match. The default is the column with the name that `key` gives.",
        ),
        (
            "otherwise",
            "What to do with a record that has no row: `clear` adds the columns as null, `drop` drops it, \
            and `reject` rejects it. The default is `clear`.",
        ),
        (
            "format",
            "The [input format](../connectors.md#input-formats) of `table`. The default is `csv`, or \
            `jsonl` if the file's name contains `json`.",
        ),
        (
            "key_separator",
            "The text that ends the key on each line, if it differs from the other separators, such as \
            `:` for `id:block-0,optical`.",
        ),
        ("url", "The database to query, as `postgres://USER@HOST[:5432]/DATABASE`."),
        ("query", "The SQL query whose result is the table. It is required with `url`."),
        ("refresh", "How often the query runs again. The default is `1min`, and the least is `100ms`."),
        (
            "username",
            "The user to log in as, given as text or as a [secret](../connectors.md#secrets). It replaces \
            the user in the URL.",
        ),
        (
            "tls",
            "The [certificate files](../connectors.md#tls) for the database. By default the connection \
            uses verified TLS, unless the address is a loopback address or the URL has \
            `?sslmode=disable`.",
        ),
        (
            "time_unit",
            "The unit of numeric times under the format `influx`: `s`, `ms`, `us` or `ns`. By default it \
            is [inferred from the number's size](../connectors.md#times).",
        ),
    ],
};

/// This says how a record finds its row.
#[derive(Clone, Debug, PartialEq)]
pub struct Matching {
    pub key: String,
    pub table_key: String,
    pub otherwise: Otherwise,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AnnotateSettings {
    pub matching: Matching,
    pub table: String,
    pub decoding: Decoding,
    /// This separator follows the first column, if that differs from the other separators.
    pub key_separator: Option<String>,
}

fn read(fields: &Fields) -> Option<Config> {
    let (key, otherwise) = (required_text(fields, "key", "sensor"), otherwise(fields, Otherwise::Clear));
    let table_key = optional_text(fields, "table_key").or(key.clone());
    let matching = key.zip(table_key).map(|(key, table_key)| Matching { key, table_key, otherwise });
    let (lookup, table) = (read_lookup(fields, matching.clone()), optional_text(fields, "table"));
    if optional_text(fields, "url").is_some() {
        fields.refuse("table", "`table` names a file, and `url` a database", "name the table in the `query`");
        return lookup;
    }
    if fields.get("table").is_none() {
        fields.fail::<()>(
            "`table` is missing",
            "add `table: sensors.csv`, or a database's `url` and a `query`",
        );
    }
    let is_json = table.as_ref().is_some_and(|name| name.to_lowercase().contains("json"));
    let decoding = decoding(fields, if is_json { Format::Jsonl } else { Format::Csv });
    let key_separator = optional_text(fields, "key_separator");
    Some(Config::of(AnnotateSettings { matching: matching?, table: table?, decoding, key_separator }))
}

impl Settings for AnnotateSettings {
    fn fields(&self) -> FieldUse {
        FieldUse::default().reading("key", [&self.matching.key])
    }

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
pub const LARGEST_TABLE: u64 = 32 << 20;
/// Memory has its own bound, because each row repeats the names of the columns.
const LARGEST_IN_MEMORY: usize = 256 << 20;
const MOST_COLUMNS: usize = 1024;

pub struct Annotate {
    matching: Matching,
    /// Messages call the table this.
    name: String,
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
            text: [&config.decoding.text[..], std::slice::from_ref(&config.matching.table_key)].concat(),
            ..config.decoding.clone()
        };
        let (mut table, mut records) = (Message::of_file(text.into(), &decoding), Vec::new());
        let mut annotate = Annotate::empty(config.matching.clone(), config.table.clone());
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
        Ok(annotate.finish())
    }

    pub fn empty(matching: Matching, name: String) -> Annotate {
        Annotate { matching, name, rows: HashMap::default(), blank: Record::from_iter([]), bytes: 0 }
    }

    pub fn finish(mut self) -> Annotate {
        // A record holds the id 7.0 as a number, whose key is `7`, so the row gets that key too.
        let as_number = |(key, row): (&Vec<u8>, &Record)| {
            let number = Some(lone_value(std::str::from_utf8(key).ok()?))
                .filter(|value| matches!(value, Value::Float(_)))?;
            Some((number.key().as_bytes().to_vec(), row.clone()))
        };
        let mut numbers: Vec<_> = self.rows.iter().filter_map(as_number).collect();
        numbers.sort_by(|a, b| a.1.bytes().cmp(b.1.bytes()));
        numbers.into_iter().for_each(|(key, row)| _ = self.rows.entry(key).or_insert(row));
        self
    }

    /// A row whose key is null only shows which columns there are.
    pub fn add(&mut self, row: &Record) -> anyhow::Result<()> {
        let named = self.matching.table_key.as_str();
        let in_other_case =
            || row.fields().map(|(name, _)| name).find(|name| name.eq_ignore_ascii_case(named));
        let column = row.get(named).map_or_else(in_other_case, |_| None).unwrap_or(named);
        let key = row.get(column).with_context(|| {
            format!("there is no column `{column}`; name the one to match with `table_key`")
        })?;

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
        if key == Value::Null {
            return Ok(());
        }
        match self.rows.insert(key.key().as_bytes().into(), others.clone()) {
            Some(earlier) if earlier != others => bail!("`{}` has two different rows; remove one", key.key()),
            _ => Ok(()),
        }
    }
}

impl Operator for Annotate {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let (Matching { key, otherwise, .. }, table) = (&self.matching, &self.name);
        match (self.rows.get(&*record.key(key)?), otherwise) {
            (Some(row), _) => out.push(record.completed_by(row)),
            (None, Otherwise::Clear) => out.push(record.completed_by(&self.blank)),
            (None, Otherwise::Reject) => return Err(format!("its `{key}` is not in {table}")),
            (None, Otherwise::Drop) => {}
        }
        Ok(())
    }
}
