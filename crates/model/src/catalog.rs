//! The built-in operators and their settings.

use std::collections::BTreeMap;

use weir_proto::v1 as pb;

use crate::{
    Problems,
    files::{
        reader::{self, Field, Fields},
        tree::Tree,
    },
    suggest,
    units::NUMBER,
};

const DEFAULT_MAX_KEYS: u64 = 1_000_000;

#[derive(Clone, Debug, PartialEq)]
pub enum Config {
    FileSource(FileSource),
    FileSink { path: String },
    SenmlParse { field: String },
    RangeFilter { ranges: BTreeMap<String, Range> },
    WindowAverage(WindowAverage),
    RunningCount(RunningCount),
}

#[derive(Clone, Debug, PartialEq)]
pub struct FileSource {
    pub path: String,
    pub format: Format,
    /// Rows per second; without it, as fast as the pipeline takes them.
    pub rate: Option<f64>,
    pub looped: bool,
    /// The most rows to read, over all loops.
    pub limit: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Jsonl,
    Csv,
    Senml,
    /// Each line becomes the field `line`.
    Lines,
}

/// Both ends are inside it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    pub min: f64,
    pub max: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WindowAverage {
    pub key: String,
    pub fields: Vec<String>,
    pub size: u64,
    pub max_keys: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RunningCount {
    pub key: String,
    pub into: String,
    pub max_keys: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Source,
    Transform,
    Sink,
}

type ReadConfig = fn(&Fields) -> Option<Config>;

const KINDS: [(&str, ReadConfig); 6] = [
    ("file-source", file_source),
    ("file-sink", |fields| Some(Config::FileSink { path: required_text(fields, "path", "out.jsonl")? })),
    ("senml-parse", |fields| Some(Config::SenmlParse { field: text_or(fields, "field", "line") })),
    ("range-filter", range_filter),
    ("window-average", window_average),
    ("running-count", running_count),
];

impl Config {
    /// Reads an operator's `kind` and `config`. Paths of problems start with `at`.
    pub fn new(at: &str, operator: &pb::Operator) -> Result<Config, Problems> {
        let kind = &operator.kind;
        let Some((_, read)) = KINDS.iter().find(|(name, _)| name == kind) else {
            let mut problems = Problems::default();
            let message =
                if kind.is_empty() { "`kind` is missing".into() } else { format!("unknown kind `{kind}`") };
            problems.add(format!("{at}.kind"), message, suggest(kind, KINDS.map(|(name, _)| name)));
            return Err(problems);
        };
        let tree = Tree::from_struct(&operator.config.clone().unwrap_or_default());
        match reader::read(&tree, &format!("{at}.config"), read) {
            (Some(config), problems) => problems.or(config),
            (None, problems) => Err(problems),
        }
    }

    pub fn role(&self) -> Role {
        match self {
            Config::FileSource(_) => Role::Source,
            Config::FileSink { .. } => Role::Sink,
            _ => Role::Transform,
        }
    }

    /// The file that it uses. A file is on one node, so such an operator cannot move.
    pub fn path(&self) -> Option<&str> {
        match self {
            Config::FileSource(FileSource { path, .. }) | Config::FileSink { path } => Some(path),
            _ => None,
        }
    }

    pub fn has_state(&self) -> bool {
        matches!(self, Config::FileSource(_) | Config::RunningCount(_) | Config::WindowAverage(_))
    }

    /// Whether state built up under `old` means the same under this.
    pub fn continues(&self, old: &Config) -> bool {
        match (self, old) {
            (Config::FileSource(new), Config::FileSource(old)) => {
                (&new.path, new.format) == (&old.path, old.format)
            }
            (Config::RunningCount(new), Config::RunningCount(old)) => new.key == old.key,
            (Config::WindowAverage(new), Config::WindowAverage(old)) => {
                (&new.key, &new.fields, new.size) == (&old.key, &old.fields, old.size)
            }
            _ => self == old,
        }
    }
}

fn required_text(fields: &Fields, key: &'static str, example: &str) -> Option<String> {
    let field = fields.require(key, example)?;
    let text = field.text()?;
    if text.is_empty() {
        field.fail(format!("`{key}` is empty"), format!("write `{key}: {example}`"))
    } else {
        Some(text)
    }
}

fn text_or(fields: &Fields, key: &'static str, default: &str) -> String {
    fields.get(key).and_then(|field| field.text()).unwrap_or_else(|| default.to_owned())
}

fn count(field: Field) -> Option<u64> {
    match field.quantity(&NUMBER)? {
        number if number >= 1.0 && number.fract() == 0.0 => Some(number as u64),
        number => field.fail(format!("{number} is not a count"), "use a whole number from 1 up"),
    }
}

fn max_keys(fields: &Fields) -> u64 {
    fields.get("max_keys").and_then(count).unwrap_or(DEFAULT_MAX_KEYS)
}

fn file_source(fields: &Fields) -> Option<Config> {
    let formats =
        [("jsonl", Format::Jsonl), ("csv", Format::Csv), ("senml", Format::Senml), ("lines", Format::Lines)];
    let path = required_text(fields, "path", "in.jsonl");
    let format = fields.get("format").and_then(|field| field.choice(&formats));
    let rate = fields.get("rate").and_then(|field| match field.quantity(&NUMBER)? {
        rate if (1e-6..=1e9).contains(&rate) => Some(rate),
        rate => {
            field.fail(format!("{rate} is not a rate"), "use rows per second, from 1e-6 to 1e9, or remove it")
        }
    });
    let looped = fields.get("loop").and_then(|field| field.flag()).unwrap_or(false);
    let limit = fields.get("limit").and_then(count);
    let path = path?;
    let format = format.unwrap_or_else(|| match path.to_lowercase() {
        name if name.contains(".senml") => Format::Senml,
        name if name.ends_with(".csv") || name.ends_with(".tsv") => Format::Csv,
        _ => Format::Jsonl,
    });
    Some(Config::FileSource(FileSource { path, format, rate, looped, limit }))
}

fn range_filter(fields: &Fields) -> Option<Config> {
    let range = |field: &Field| match field
        .mapping(|ends| (ends.quantity("min", &NUMBER), ends.quantity("max", &NUMBER)))?
    {
        (Some(min), Some(max)) if min > max => {
            field.fail(format!("min {min} is above max {max}"), "swap them")
        }
        (min, max) => {
            Some(Range { min: min.unwrap_or(f64::NEG_INFINITY), max: max.unwrap_or(f64::INFINITY) })
        }
    };
    let ranges = fields.require("ranges", "{temperature: {min: -20, max: 60}}")?.table(range)?;
    Some(Config::RangeFilter { ranges })
}

fn window_average(fields: &Fields) -> Option<Config> {
    let key = required_text(fields, "key", "sensor");
    let averaged = fields.require("fields", "[temperature]").and_then(|field| field.names());
    let size = fields.require("size", "10").and_then(count);
    let max_keys = max_keys(fields);
    Some(Config::WindowAverage(WindowAverage { key: key?, fields: averaged?, size: size?, max_keys }))
}

fn running_count(fields: &Fields) -> Option<Config> {
    let (key, into, max_keys) =
        (required_text(fields, "key", "sensor"), text_or(fields, "into", "count"), max_keys(fields));
    Some(Config::RunningCount(RunningCount { key: key?, into, max_keys }))
}
