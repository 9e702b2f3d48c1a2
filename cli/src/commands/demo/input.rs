//! The demo's input, and the pipeline that suits it.

use std::{collections::HashMap, fmt::Write, io::Read, path::Path};

use anyhow::Context;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use weir_mesh::Usage;
use weir_model::{
    catalog::{Decoding, Format},
    files::Document,
};
use weir_operators::{CATALOG, api::Config, connectors::file::settings::FileSource, dry_run};
use weir_proto::v1 as pb;

pub const PIPELINE: &str = "sensors";
pub const OUTPUT_FILE: &str = "averages.jsonl";
pub const COUNT_FIELD: &str = "reading_number";
pub const WINDOW: u64 = 5;
const INPUT_FILE: &str = "readings";
/// The check holds every row in memory.
const MOST_ROWS: u64 = 2_000_000;

pub struct Input {
    format: Format,
    pub key: String,
    pub field: String,
    /// The filter's range.
    pub min: f64,
    pub max: f64,
    /// The distinct keys, each with its number.
    pub keys: HashMap<String, usize>,
    pub rows: Vec<Vec<Reading>>,
}

/// A record, as far as the demo's pipeline looks at it.
#[derive(Clone, Copy)]
pub struct Reading {
    pub key: Option<usize>,
    pub value: Option<f64>,
}

/// As `running-count` tells keys apart.
pub fn key_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}

/// Rows in RIoTBench's dialect of SenML, from forty made-up sensors that now and then read nonsense.
fn generate() -> String {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    (0..2000u64).fold(String::new(), |mut rows, row| {
        let (sensor, time) = (random.random_range(0..40), 1_700_000_000_000 + row * 25);
        let temperature = if random.random_bool(0.02) {
            -99.0
        } else {
            12.0 + f64::from(sensor) / 4.0 + random.random_range(0.0..3.0)
        };
        let numbers = [
            ("temperature", "Cel", temperature),
            ("humidity", "%RH", random.random_range(30.0..70.0)),
            ("pressure", "hPa", random.random_range(990.0..1030.0)),
            ("vibration", "mm/s", random.random_range(0.1..4.0)),
            ("battery", "V", random.random_range(3.1..3.6)),
        ];
        let entries =
            numbers.map(|(name, unit, value)| json!({"v": format!("{value:.2}"), "u": unit, "n": name}));
        let id =
            json!({"u": "string", "n": "sensor", "sv": format!("hall-{}-probe-{sensor:02}", sensor / 10)});
        let _ = writeln!(
            rows,
            "{time},{}",
            json!({"e": std::iter::once(id).chain(entries).collect::<Value>(), "bt": time})
        );
        rows
    })
}

fn detect_format(path: &Path) -> std::io::Result<Format> {
    let mut start = Vec::new();
    std::fs::File::open(path)?.take(1 << 16).read_to_end(&mut start)?;
    let (Ok(text) | Err(text)) = weir_model::text::decode(&start);
    let lines: Vec<String> = text.lines().take(20).map(|line| line.replace(' ', "")).collect();
    Ok(match () {
        () if lines.iter().any(|line| line.contains("\"e\":[{") || line.starts_with("[{")) => Format::Senml,
        () if lines.iter().any(|line| line.starts_with('{')) => Format::Jsonl,
        () => Format::Csv,
    })
}

/// The key is the first text, and the reading is `temperature` or else the first number.
fn choose_fields(record: &Value) -> Option<(String, String)> {
    let fields = || record.as_object().into_iter().flatten().filter(|(name, _)| *name != COUNT_FIELD);
    let numbers = || fields().filter(|(_, value)| value.is_number()).map(|(name, _)| name);
    let key = fields().find(|(_, value)| value.is_string()).or_else(|| fields().next())?.0;
    let field = numbers()
        .find(|name| *name == "temperature" && *name != key)
        .or_else(|| numbers().find(|name| *name != key))?;
    Some((key.clone(), field.clone()))
}

impl Input {
    /// Puts the input into `directory` and reads it.
    pub fn prepare(file: Option<&Path>, directory: &Path) -> anyhow::Result<Input> {
        let copy = directory.join(INPUT_FILE);
        let Some(file) = file else {
            std::fs::write(&copy, generate()).context("cannot write the demo's input")?;
            return Input::read(directory);
        };
        let copied = std::fs::copy(file, &copy).map_err(anyhow::Error::from);
        let cause =
            |error: anyhow::Error| error.root_cause().to_string().replace(&format!("{INPUT_FILE}:"), "line ");
        copied
            .and_then(|_| Input::read(directory))
            .map_err(|error| Usage(format!("cannot use {}: {}", file.display(), cause(error))).into())
    }

    fn read(directory: &Path) -> anyhow::Result<Input> {
        let format = detect_format(&directory.join(INPUT_FILE))?;
        let source = Config::of(FileSource {
            path: INPUT_FILE.into(),
            decoding: Decoding { format, ..Default::default() },
            limit: Some(MOST_ROWS + 1),
            ..Default::default()
        });
        let (mut fields, mut first_rejection) = (None, None);
        dry_run::read(&source, directory, |row| match row {
            Ok(records) => fields = fields.take().or_else(|| records.iter().find_map(choose_fields)),
            Err(reason) => drop(first_rejection.get_or_insert(reason)),
        })?;
        let needs = "the demo needs SenML, JSON lines or CSV, with a key and a number in a record";
        let (key, field) = fields.with_context(|| {
            first_rejection.map_or(needs.to_owned(), |reason| format!("{reason}; {needs}"))
        })?;

        let (mut keys, mut rows) = (HashMap::new(), Vec::new());
        dry_run::read(&source, directory, |row| {
            let reading = |record: Value| {
                let next = keys.len();
                Reading {
                    key: record.get(&key).map(|key| *keys.entry(key_text(key)).or_insert(next)),
                    value: record[&field].as_f64(),
                }
            };
            rows.push(row.unwrap_or_default().into_iter().map(reading).collect::<Vec<_>>());
        })?;
        anyhow::ensure!(
            rows.len() as u64 <= MOST_ROWS,
            "it has more than {MOST_ROWS} rows; give the demo a part of it"
        );
        let mut values: Vec<f64> = rows.iter().flatten().filter_map(|reading| reading.value).collect();
        values.sort_by(f64::total_cmp);
        // The outer twentieth at each end counts as faulty.
        let (min, max) = (values[values.len() / 20], values[values.len() - 1 - values.len() / 20]);
        Ok(Input { format, key, field, min, max, keys, rows })
    }

    /// It starts with all that can move in the cloud.
    pub fn pipeline(&self, rate: f64, limit: Option<u64>) -> anyhow::Result<pb::Pipeline> {
        let Input { key, field, min, max, .. } = self;
        let format = match self.format {
            Format::Jsonl => "jsonl",
            Format::Csv => "csv",
            Format::Senml | Format::Lines | Format::Value | Format::Influx | Format::Sparkplug => "lines",
        };
        let source =
            json!({"path": INPUT_FILE, "format": format, "loop": true, "rate": rate, "limit": limit});
        let mut operators = vec![
            json!({"name": "read", "kind": "file-source", "pin": "edge-1", "config": source}),
            json!({"name": "parse", "kind": "senml-parse"}),
            json!({"name": "filter", "kind": "range-filter", "config": {"ranges": {field: {"min": min, "max": max}}}}),
            json!({"name": "count", "kind": "running-count", "config": {"key": key, "into": COUNT_FIELD}}),
            json!({"name": "average", "kind": "window-average", "config": {"key": key, "fields": [field], "size": WINDOW}}),
            json!({"name": "store", "kind": "file-sink", "pin": "cloud-1", "config": {"path": OUTPUT_FILE}}),
        ];
        operators.retain(|operator| format == "lines" || operator["name"] != "parse");
        let streams: Value = operators
            .windows(2)
            .map(|pair| json!({"from": pair[0]["name"], "to": pair[1]["name"]}))
            .collect();
        let movable = operators.iter().filter(|operator| operator["pin"].is_null());
        let placement: Value = movable.map(|operator| (key_text(&operator["name"]), "cloud-1")).collect();
        let file = json!({"name": PIPELINE, "slo": {"p95": "200ms"}, "operators": operators, "streams": streams, "placement": placement});
        Ok(Document::parse("the demo's pipeline", &file.to_string())?.pipeline(CATALOG)?)
    }

    /// The CPU time that this machine needs for a row, so that the same story fits a fast and a slow one.
    pub fn seconds_per_row(&self, directory: &Path) -> anyhow::Result<f64> {
        const ROWS: u64 = 10_000;
        let operators = self.pipeline(1.0, Some(ROWS))?.operators;
        let mut chain = operators.iter().map(Config::new).collect::<Result<Vec<_>, _>>()?;
        chain.pop();
        Ok(dry_run::cpu_time(&chain, directory)?.as_secs_f64().max(1e-4) / ROWS as f64)
    }
}

#[cfg(test)]
impl Input {
    pub fn of(text: &str) -> Input {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(INPUT_FILE), text).unwrap();
        Input::read(directory.path()).unwrap()
    }
}
