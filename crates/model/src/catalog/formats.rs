//! How sources read records, and how sinks write them.

use super::settings::{distinct_names, flag, names, optional_text, text_or};
pub use crate::basics::time::TimeUnit;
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
    /// This is InfluxDB's line protocol.
    Influx,
    /// Its messages are binary, and depend on earlier ones.
    Sparkplug,
}

pub fn time_unit(fields: &Fields) -> Option<TimeUnit> {
    fields.get("time_unit").and_then(|field| field.choice(&TimeUnit::NAMES))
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
    /// This is the unit of the line protocol's times. If unset, it is inferred from their size.
    pub time_unit: Option<TimeUnit>,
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
    Influx(LineProtocol),
}

/// This says how a record becomes a point of InfluxDB's line protocol.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LineProtocol {
    /// If unset, the record's field `measurement` has it.
    pub measurement: Option<String>,
    /// If unset, every text is a tag.
    pub tags: Option<Vec<String>>,
    /// Other numbers are written as floats, since JSON does not tell 21 from 21.0 and a field has one type.
    pub integers: Vec<String>,
    pub time: String,
    pub time_unit: Option<TimeUnit>,
}

impl Encoding {
    pub fn fields(&self) -> super::FieldUse {
        let read = super::FieldUse::default();
        match self {
            Encoding::Influx(LineProtocol { time, .. }) => {
                // A record without the usual field gets the present time.
                read.reading("tags", self.columns())
                    .reading("time", Some(time).filter(|time| *time != "timestamp"))
            }
            _ => read.reading("columns", self.columns()),
        }
    }

    /// Lists the fields that are written as CSV columns, or as tags.
    pub fn columns(&self) -> Vec<&str> {
        match self {
            Encoding::Csv(names) | Encoding::Influx(LineProtocol { tags: Some(names), .. }) => {
                names.iter().map(String::as_str).collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Decoding {
    /// Says which fields the records have, if the settings tell.
    pub fn fields(&self) -> super::FieldUse {
        let own = match self.format {
            Format::Csv if !self.columns.is_empty() => super::FieldUse::making(&self.columns),
            Format::Lines => super::FieldUse::making(["line"]),
            Format::Value => super::FieldUse::making(["value"]),
            _ => super::FieldUse::default(),
        };
        own.adding(&self.arrival_field)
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
    let decoding = any_decoding(fields, default);
    if decoding.format == Format::Sparkplug {
        fields.refuse("format", "only an `mqtt-source` reads Sparkplug", "use one, or another format");
    }
    decoding
}

fn any_decoding(fields: &Fields, default: Format) -> Decoding {
    use Format::*;
    let formats = [
        ("jsonl", Jsonl),
        ("json", Jsonl),
        ("csv", Csv),
        ("senml", Senml),
        ("lines", Lines),
        ("value", Value),
        ("influx", Influx),
        ("sparkplug", Sparkplug),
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
    if format != Influx {
        fields.refuse("time_unit", "only `influx` has `time_unit`", "remove it, or use `format: influx`");
    }
    Decoding {
        format,
        columns,
        text,
        separator,
        decimal,
        units,
        time_unit: time_unit(fields),
        arrival_field: None,
    }
}

pub fn mqtt_decoding(fields: &Fields) -> Decoding {
    Decoding { arrival_field: optional_text(fields, "arrival_field"), ..any_decoding(fields, Format::Jsonl) }
}

fn line_protocol(fields: &Fields) -> LineProtocol {
    // An empty list says that no text is a tag.
    let tags = |field: crate::reader::Field| match field.json().as_array().is_some_and(Vec::is_empty) {
        true => Some(Vec::new()),
        false => distinct_names(field),
    };
    LineProtocol {
        measurement: optional_text(fields, "measurement"),
        tags: fields.get("tags").and_then(tags),
        integers: names(fields, "integers"),
        time: text_or(fields, "time", "timestamp"),
        time_unit: time_unit(fields),
    }
}

pub fn message_decoding(fields: &Fields) -> Decoding {
    Decoding { arrival_field: optional_text(fields, "arrival_field"), ..decoding(fields, Format::Jsonl) }
}

pub fn encoding(fields: &Fields) -> Encoding {
    let formats = ["jsonl", "json", "csv", "senml", "riotbench", "influx"].map(|name| (name, name));
    let format = fields.get("format").and_then(|field| field.choice(&formats));
    let (columns, points) = (names(fields, "columns"), line_protocol(fields));
    for key in ["measurement", "tags", "integers", "time", "time_unit"] {
        if format != Some("influx") {
            fields.refuse(key, &format!("only `influx` has `{key}`"), "remove it, or use `format: influx`");
        }
    }
    let encoding = match format.unwrap_or(if columns.is_empty() { "jsonl" } else { "csv" }) {
        "csv" => {
            if columns.is_empty() {
                fields.require("columns", "[sensor, temperature]");
            }
            return Encoding::Csv(columns);
        }
        "senml" => Encoding::Senml,
        "riotbench" => Encoding::RiotBench,
        "influx" => Encoding::Influx(points),
        _ => Encoding::Jsonl,
    };
    fields.refuse("columns", "only CSV has `columns`", "remove it, or use `format: csv`");
    encoding
}
