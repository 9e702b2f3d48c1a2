//! `init`.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::Context;
use serde_json::json;
use weir_model::{
    catalog::TimeUnit,
    time::{likely_unit, parse},
};
use weir_operators::offline::sample::{Sample, TIME_FIELDS};
use weir_record::{Record, Value};

use super::{
    cases::{Case, EXTENSION},
    run::{Site, Trial},
    test,
};
use crate::common::output::{Failure, Outcome, Report};

const MOST_RECORDS: usize = 10_000;
const MOST_MEANS: usize = 8;
const DEEPEST: usize = 4;
const KEY_FIELDS: [&str; 7] = ["sensor", "device", "machine", "meter", "source", "id", "name"];

#[derive(clap::Args)]
pub struct Args {
    /// A file of readings, in JSON lines, CSV or SenML
    sample: PathBuf,
    /// The pipeline's file, which must not exist [default: the sample's name with .yaml, in this directory]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// This is what a sample shows of its records.
struct Shape {
    fields: Vec<String>,
    key: Option<String>,
    numbers: Vec<String>,
    /// These are the field with the time, its unit if that has to be named, and how many milliseconds the sample spans.
    time: Option<(String, Option<&'static str>, i64)>,
}

fn time_of(value: Value) -> Option<(i64, TimeUnit)> {
    match (value, value.number()) {
        (Value::Text(text), _) => {
            Some((parse(text, None, &jiff::tz::TimeZone::UTC)?[0].as_millisecond(), TimeUnit::Millis))
        }
        (_, Some(number @ 1e9..)) => {
            Some(((number * likely_unit(number) as i64 as f64 / 1e6) as i64, likely_unit(number)))
        }
        _ => None,
    }
}

fn shape_of<'a>(records: &'a [Record]) -> Shape {
    let mut seen = BTreeSet::new();
    let fields: Vec<&str> = records
        .iter()
        .flat_map(Record::fields)
        .map(|(name, _)| name)
        .filter(|name| seen.insert(*name))
        .take(1000)
        .collect();
    let values = |name| {
        records
            .iter()
            .filter_map(move |record: &Record| record.get(name))
            .filter(|value| *value != Value::Null)
    };
    // A few bad rows must not decide what a column is.
    let mostly = |name, holds: fn(Value) -> bool| {
        10 * values(name).filter(|value| holds(*value)).count() > 8 * values(name).count()
    };
    let is_called = |name: &str, words: &[&str]| {
        name.to_lowercase().split(|c: char| !c.is_alphanumeric()).any(|word| words.contains(&word))
    };
    let is_time = |name: &&'a str| {
        mostly(*name, |value| time_of(value).is_some())
            && (is_called(name, &TIME_FIELDS) || mostly(*name, |value| value.number().is_none()))
    };
    let time = fields.iter().copied().find(is_time);
    let repeats = |name: &&'a str| {
        let distinct = values(*name).map(Value::key).collect::<BTreeSet<_>>().len();
        Some(*name) != time && 10 * values(*name).count() > 9 * records.len() && 2 * distinct <= records.len()
    };
    let keys = || fields.iter().copied().filter(repeats);
    let key = keys()
        .find(|name| is_called(name, &KEY_FIELDS))
        .or_else(|| keys().find(|name| mostly(*name, |value| matches!(value, Value::Text(_)))));
    let is_reading = |name: &&'a str| {
        ![time, key].contains(&Some(*name))
            && name.trim() == *name
            && mostly(*name, |value| value.number().is_some())
    };
    let spanned = |name| {
        let (times, units): (BTreeSet<i64>, Vec<_>) = values(name).filter_map(time_of).unzip();
        let unit = TimeUnit::NAMES
            .into_iter()
            .find(|(_, unit)| *unit != TimeUnit::Millis && units.first() == Some(unit));
        // Bare dates tell no hours apart.
        let are_dates = times.iter().all(|time| time % 86_400_000 == 0);
        let span = if are_dates { i64::MAX } else { times.last()?.saturating_sub(*times.first()?) };
        Some((name.to_owned(), unit.map(|(name, _)| name), span))
    };
    Shape {
        key: key.map(str::to_owned),
        numbers: fields.iter().copied().filter(is_reading).take(MOST_MEANS).map(str::to_owned).collect(),
        time: time.and_then(spanned),
        fields: fields.iter().map(|name| (*name).to_owned()).collect(),
    }
}

/// Quotes a text unless YAML surely reads it as that text.
fn quoted(text: &str) -> String {
    let is_word = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.()".contains(c));
    let is_special = ["true", "false", "null", "yes", "no", "on", "off", "nan", "inf"]
        .contains(&text.to_lowercase().as_str());
    if is_word && !is_special { text.to_owned() } else { json!(text).to_string() }
}

fn pipeline(name: &str, sample: &str, Shape { fields, key, numbers, time }: &Shape) -> String {
    let (kind, mut settings) = match time {
        Some((field, unit, span)) => {
            let sizes = [("1d", 7 * 86_400_000), ("1h", 6 * 3_600_000), ("1min", 120_000)];
            let size = sizes.into_iter().find(|(_, least)| span >= least).map_or("10s", |(size, _)| size);
            let unit = unit.map(|unit| format!("time_unit: {unit}"));
            (
                "time-window",
                [format!("time: {}", quoted(field))]
                    .into_iter()
                    .chain(unit)
                    .chain([format!("size: {size}")])
                    .collect(),
            )
        }
        None => ("count-window", vec!["size: 10".to_owned()]),
    };
    settings.splice(..0, key.iter().map(|key| format!("key: {}", quoted(key))));
    settings.extend([
        "aggregates:".to_owned(),
        format!("  {}: count", if key.as_deref() == Some("records") { "count" } else { "records" }),
    ]);
    settings.extend(
        numbers.iter().map(|name| {
            format!("  {}: {}", quoted(&format!("mean_{name}")), quoted(&format!("mean({name})")))
        }),
    );
    let (settings, fields) =
        (settings.join("\n      "), fields.iter().map(|name| quoted(name)).collect::<Vec<_>>().join(", "));
    let (sample, output, name) = (quoted(sample), quoted(&format!("{name}.out.jsonl")), quoted(name));
    format!(
        "name: {name}
slo: {{p95: 1s}}
operators:
  - name: in
    kind: file-source
    pin: edge-1
    config:
      path: {sample}
      # With this list, `weir validate` names any field that is misspelt below.
      fields: [{fields}]
  - name: summary
    kind: {kind}
    config:
      {settings}
  - name: out
    kind: file-sink
    pin: cloud-1
    config: {{path: {output}}}
streams:
  - {{from: in, to: summary}}
  - {{from: summary, to: out}}
"
    )
}

/// Gives each field inside an object its path for a name.
fn flattened(record: &Record, depth: usize) -> Record {
    let mut flat = weir_record::RecordBuilder::new(record.size());
    for (name, value) in record.fields() {
        let object = if let (Value::Json(text), 1..) = (value, depth) {
            weir_record::formats::json::parse(text).ok()
        } else {
            None
        };
        match object.map(|object| flattened(&object, depth - 1)) {
            Some(object) => {
                object.fields().for_each(|(member, value)| flat.push(&format!("{name}.{member}"), value))
            }
            None => flat.push(name, value),
        }
    }
    flat.finish()
}

fn read(path: &Path) -> anyhow::Result<Vec<Record>> {
    let (mut sample, mut records, mut fault) = (Sample::open(path, None)?, Vec::new(), None);
    while let Some(row) =
        sample.peek()?.and_then(|_| sample.take()).filter(|row| row.number < MOST_RECORDS as u64)
    {
        fault = fault.or(row
            .rejection
            .map(|bad| format!(" ({}); the name of a CSV file must end in .csv", bad.reason)));
        records.extend(row.records.iter().map(|record| flattened(record, DEEPEST)));
    }
    anyhow::ensure!(
        records.iter().any(|record| record.fields().next().is_some()),
        "{} has no records{}",
        path.display(),
        fault.unwrap_or_default()
    );
    Ok(records)
}

impl Args {
    pub fn run(self) -> Outcome {
        let records = read(&self.sample).map_err(|error| Failure::BadInput(format!("{error:#}")))?;
        let sample = self.sample.file_name().unwrap_or_default().to_string_lossy();
        let stem = self
            .output
            .as_deref()
            .unwrap_or(&self.sample)
            .file_prefix()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        let words: Vec<&str> =
            stem.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let name = if words.is_empty() {
            "readings".to_owned()
        } else {
            format!("{:.40}", words.join("-")).trim_end_matches('-').to_owned()
        };
        let file = self.output.clone().unwrap_or_else(|| format!("{name}.yaml").into());
        let tests = file.with_extension(EXTENSION);
        if let Some(taken) = [&file, &tests].into_iter().find(|path| path.symlink_metadata().is_ok()) {
            return Err(Failure::BadInput(format!(
                "{} exists; name another file with --output",
                taken.display()
            )));
        }
        let extension = self.sample.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let (case, senml) =
            (tests.join("sample"), if sample.to_lowercase().contains(".senml.") { "senml." } else { "" });
        let shape = shape_of(&records);
        let write = || {
            std::fs::create_dir_all(&case)?;
            std::fs::copy(
                &self.sample,
                case.join(format!("in.{senml}{}", if extension.is_empty() { "jsonl" } else { &extension })),
            )?;
            std::fs::write(&file, pipeline(&name, &sample, &shape))
        };
        write().with_context(|| format!("cannot write {}", file.display()))?;
        let case = Case::open(case)?;
        let (outcome, _) = Trial::open(&file, &Site::default())?.run(&case.inputs)?;
        let (made, rejected) =
            (outcome.outputs.iter().map(|(_, own)| own.len()).sum::<usize>(), outcome.rejected.len());
        test::update(&case, outcome)?;
        let (file, test) = (file.display().to_string(), case.directory.display().to_string());
        let mut text = format!(
            "{file} is written. Its test in {test} expects {made} out and {rejected} rejected, and `weir test` runs it."
        );
        if shape.time.is_none() {
            text += "\nNo field has a time that can mean only one moment, so its windows count records. For dates such as \
                03/04/2026, use a `time-window` with `time_format`.";
        }
        Report::done(
            text,
            json!({"name": name, "file": file, "test": test, "records": made, "rejected": rejected}),
        )
    }
}
