//! How sources read records, and how sinks write them.

use super::settings::{flag, names, optional_text};
use crate::reader::Fields;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Jsonl,
    Csv,
    Senml,
    /// Each line becomes the field `line`.
    Lines,
    /// Each line becomes the field `value`, typed like a CSV cell.
    Value,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decoding {
    pub format: Format,
    /// These name the columns of CSV that has no header.
    pub columns: Vec<String>,
    /// These CSV columns stay text, even where they look like numbers.
    pub text: Vec<String>,
    /// These are the CSV separator and decimal mark. If unset, they are inferred from the text.
    pub separator: Option<u8>,
    pub decimal: Option<Decimal>,
    /// If this is set, SenML's units are kept.
    pub units: bool,
    /// A network source puts each message's arrival time in this field.
    pub arrival_field: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decimal {
    Point,
    Comma,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Encoding {
    Jsonl,
    Csv(Vec<String>),
    Senml,
    RiotBench,
}

impl Encoding {
    /// Lists the fields that are written as CSV columns.
    pub fn columns(&self) -> Vec<&str> {
        let Encoding::Csv(columns) = self else { return Vec::new() };
        columns.iter().map(String::as_str).collect()
    }
}

impl Format {
    pub fn of_file(name: &str) -> Format {
        match name.to_lowercase() {
            name if name.contains(".senml") => Format::Senml,
            name if name.ends_with(".csv") || name.ends_with(".tsv") => Format::Csv,
            _ => Format::Jsonl,
        }
    }
}

pub fn decoding(fields: &Fields, default: Format) -> Decoding {
    use Format::*;
    let formats = [
        ("jsonl", Jsonl),
        ("json", Jsonl),
        ("csv", Csv),
        ("senml", Senml),
        ("lines", Lines),
        ("value", Value),
    ];
    let format = fields.get("format").and_then(|field| field.choice(&formats));
    let (columns, text, units) = (names(fields, "columns"), names(fields, "text"), flag(fields, "units"));
    let separators = [(",", b','), (";", b';'), ("|", b'|'), ("tab", b'\t')];
    let separator = fields.get("separator").and_then(|field| field.choice(&separators));
    let marks = [("point", Decimal::Point), ("comma", Decimal::Comma)];
    let decimal = fields.get("decimal").and_then(|field| field.choice(&marks));
    let format = format.unwrap_or(if columns.is_empty() && separator.is_none() { default } else { Csv });
    if ![Csv, Value].contains(&format) {
        fields.refuse("decimal", "only `csv` and `value` have `decimal`", "remove it, or use `format: csv`");
    }
    if format != Csv {
        fields.refuse("columns", "only CSV has `columns`", "remove it, or use `format: csv`");
        fields.refuse("separator", "only CSV has `separator`", "remove it, or use `format: csv`");
        fields.refuse("text", "only CSV has `text`", "remove it, or use `format: csv`");
    }
    if format != Senml {
        fields.refuse("units", "only SenML has `units`", "remove it, or use `format: senml`");
    }
    Decoding { format, columns, text, separator, decimal, units, arrival_field: None }
}

pub fn message_decoding(fields: &Fields) -> Decoding {
    Decoding { arrival_field: optional_text(fields, "arrival_field"), ..decoding(fields, Format::Jsonl) }
}

pub fn encoding(fields: &Fields) -> Encoding {
    let formats = ["jsonl", "json", "csv", "senml", "riotbench"].map(|name| (name, name));
    let format = fields.get("format").and_then(|field| field.choice(&formats));
    let columns = names(fields, "columns");
    let encoding = match format.unwrap_or(if columns.is_empty() { "jsonl" } else { "csv" }) {
        "csv" => {
            if columns.is_empty() {
                fields.require("columns", "[sensor, temperature]");
            }
            return Encoding::Csv(columns);
        }
        "senml" => Encoding::Senml,
        "riotbench" => Encoding::RiotBench,
        _ => Encoding::Jsonl,
    };
    fields.refuse("columns", "only CSV has `columns`", "remove it, or use `format: csv`");
    encoding
}
