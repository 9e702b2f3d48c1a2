//! Reads a file that stands in for a source, and finds the time of each row.

use std::{collections::VecDeque, fs::File, path::Path};

use anyhow::Context;
use jiff::tz::TimeZone;
use weir_model::{
    catalog::{Decoding, Format},
    pipeline::fields::FieldSet,
};
use weir_record::{
    Record, Value,
    formats::{BadRow, lines::Lines, rows::Rows, time},
};

use crate::api::event_time::{self, EventTime};

/// Where no operator names the field that has a record's time, it is the first of these.
pub const TIME_FIELDS: [&str; 6] = ["timestamp", "time", "ts", "datetime", "date", "t"];
/// A row that is this far ahead of the next ones has a wrong time, and must not set off every timer.
const GLITCH_MILLIS: i64 = 3_600_000;
const ROWS_AHEAD: usize = 3;
/// No record that an operator names fields of has more.
const MOST_FIELDS: usize = 10_000;

pub struct SampleRow {
    pub number: u64,
    pub records: Vec<Record>,
    pub rejection: Option<BadRow>,
    pub millis: Option<i64>,
    /// The source would have put the time of arrival into this field.
    pub arrival_field: Option<String>,
}

pub struct Sample {
    name: String,
    rows: Rows<File>,
    arrival_field: Option<String>,
    times: Vec<EventTime>,
    ahead: VecDeque<SampleRow>,
    count: u64,
    latest: Option<i64>,
    /// The rows so far have had these fields.
    pub fields: FieldSet,
}

/// A source's own format holds, unless the file's name says that it has whole records in another.
fn decoding_for(name: &str, own: Option<&Decoding>) -> Decoding {
    let named = Some(Format::of_file(name))
        .filter(|format| *format != Format::Jsonl || name.to_lowercase().ends_with(".jsonl"));
    match own.filter(|own| own.format != Format::Sparkplug) {
        Some(own) if named.is_none_or(|named| named == own.format) => own.clone(),
        Some(own) if [Format::Lines, Format::Senml, Format::Influx].contains(&own.format) => own.clone(),
        _ => Decoding { format: named.unwrap_or_default(), ..Decoding::default() },
    }
}

impl Sample {
    pub fn open(path: &Path, own: Option<&Decoding>) -> anyhow::Result<Sample> {
        let name = path.display().to_string();
        let open = || Rows::of_file(Lines::new(File::open(path)?)?, &decoding_for(&name, own));
        let rows = open().with_context(|| format!("cannot read {name}"))?;
        let (times, ahead, count, latest, fields) = Default::default();
        Ok(Sample {
            name,
            rows,
            arrival_field: own.and_then(|own| own.arrival_field.clone()),
            times,
            ahead,
            count,
            latest,
            fields,
        })
    }

    /// The operators behind the source read times in these ways, of which the first that fits a row counts.
    pub fn timed_by(self, times: Vec<EventTime>) -> Sample {
        Sample { times, ..self }
    }

    fn time_of(&self, record: &Record) -> Option<i64> {
        let of_operator = |time: &EventTime| {
            let revealed = record.revealing(std::slice::from_ref(&time.field));
            event_time::read(time, revealed.as_ref().unwrap_or(record), || self.latest).ok()
        };
        let named = |name: &str| {
            record.fields().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, value)| value)
        };
        // A small number under such a name is as likely a temperature.
        let is_time = |value: &Value| value.number().is_none_or(|number| number >= 1e9);
        let mut usual =
            self.arrival_field.as_deref().into_iter().chain(TIME_FIELDS).filter_map(named).filter(is_time);
        self.times.iter().find_map(of_operator).or_else(|| {
            Some(usual.find_map(|value| time::of_value(value, None, &TimeZone::UTC))?.as_millisecond())
        })
    }

    fn read(&mut self) -> anyhow::Result<Option<SampleRow>> {
        loop {
            let (line, mut records) = (self.rows.lines.position.line + 1, Vec::new());
            let Some(row) =
                self.rows.read(&mut records).with_context(|| format!("cannot read {}", self.name))?
            else {
                return Ok(None);
            };
            if row.is_ok() && records.is_empty() {
                continue;
            }
            for (name, _) in records.iter().flat_map(Record::fields) {
                if self.fields.len() < MOST_FIELDS && !self.fields.contains(name) {
                    self.fields.insert(name.to_owned());
                }
            }
            let millis = records.first().and_then(|record| self.time_of(record));
            (self.count, self.latest) = (self.count + 1, millis.or(self.latest));
            let file = Path::new(&self.name).file_name().unwrap_or_default().display();
            let rejection = row.err().map(|bad| bad.at(format_args!("{file}:{line}")));
            return Ok(Some(SampleRow {
                number: self.count - 1,
                records,
                rejection,
                millis,
                arrival_field: self.arrival_field.clone(),
            }));
        }
    }

    /// Returns the time and the number of the next row, by which the rows of several files are put in order.
    pub fn peek(&mut self) -> anyhow::Result<Option<(Option<i64>, u64)>> {
        while self.ahead.len() < ROWS_AHEAD
            && let Some(row) = self.read()?
        {
            self.ahead.push_back(row);
        }
        let next = || self.ahead.iter().skip(1).filter_map(|row| row.millis);
        let next = next().min().zip(next().max());
        Ok(self.ahead.front_mut().map(|row| {
            row.millis = row.millis.map(|own| {
                next.filter(|(_, last)| own - last > GLITCH_MILLIS).map_or(own, |(first, _)| first)
            });
            (row.millis, row.number)
        }))
    }

    /// Takes the row that [`Sample::peek`] has seen.
    pub fn take(&mut self) -> Option<SampleRow> {
        self.ahead.pop_front()
    }
}
