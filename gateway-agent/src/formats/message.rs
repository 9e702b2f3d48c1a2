//! Reads the rows of a text that is whole in memory. JSON may then be indented, or a list.

use std::io::Cursor;

use bytes::Bytes;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use weir_model::catalog::{Decoding, Format};

use super::{
    BadRow, json,
    lines::{LONGEST_ROW, Lines, TOO_LONG},
    rows::Rows,
    senml,
};
use crate::record::Record;

pub enum Message {
    One(Option<Result<Vec<Record>, BadRow>>),
    Objects(std::vec::IntoIter<Bytes>),
    Rows(Box<Rows<Cursor<Bytes>>>),
}

impl Message {
    pub fn new(payload: Bytes, decoding: &Decoding, now_millis: Option<i64>) -> Message {
        let text = std::str::from_utf8(&payload).map(|text| text.trim_start_matches('\u{feff}').trim_start());
        if let Some(whole) =
            text.ok().and_then(|text| Message::of_document(&payload, text, decoding, now_millis))
        {
            return whole;
        }
        let lines = Lines::with_capacity(payload.len().clamp(4, 8192), Cursor::new(payload.clone()));
        match lines.and_then(|lines| Rows::new(lines, decoding, now_millis)) {
            Ok(rows) => Message::Rows(Box::new(rows)),
            Err(error) => Message::One(Some(Err(BadRow::new(error.to_string(), &payload)))),
        }
    }

    /// `None` unless it is one JSON document.
    fn of_document(
        payload: &Bytes,
        text: &str,
        decoding: &Decoding,
        now_millis: Option<i64>,
    ) -> Option<Message> {
        let parsed = match decoding.format {
            Format::Jsonl if text.starts_with('[') => {
                let objects =
                    match Vec::<&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(text)) {
                        // What follows a list that is whole makes it a line among others.
                        Ok(objects) => serde_json::from_str::<IgnoredAny>(text).ok().map(|_| objects)?,
                        Err(error) => {
                            let reason = format!("not a JSON list: {}", json::describe(&error));
                            return Some(Message::One(Some(Err(BadRow::new(reason, payload)))));
                        }
                    };
                let objects: Vec<_> =
                    objects.iter().map(|raw| payload.slice_ref(raw.get().as_bytes())).collect();
                return Some(Message::Objects(objects.into_iter()));
            }
            _ if text.len() > LONGEST_ROW => return None,
            Format::Jsonl => json::parse(text).map(|record| vec![record]),
            Format::Senml => {
                let (options, mut records) =
                    (senml::Options { units: decoding.units, now_millis }, Vec::new());
                senml::parse(text, options, &mut records).map(|()| records)
            }
            _ => return None,
        };
        let is_indented = || text.lines().next().is_some_and(|first| ["{", "["].contains(&first.trim_end()));
        (parsed.is_ok() || is_indented())
            .then(|| Message::One(Some(parsed.map_err(|reason| BadRow::new(reason, payload)))))
    }

    /// Appends the records of the next row that is not empty.
    pub fn next(&mut self, out: &mut Vec<Record>) -> Option<Result<(), BadRow>> {
        match self {
            Message::One(row) => Some(row.take()?.map(|records| out.extend(records))),
            Message::Objects(objects) => {
                let object = objects.next()?;
                let record = match object.len() {
                    ..=LONGEST_ROW => json::parse(&String::from_utf8_lossy(&object)),
                    _ => Err(TOO_LONG.into()),
                };
                Some(record.map(|record| out.push(record)).map_err(|reason| BadRow::new(reason, &object)))
            }
            Message::Rows(rows) => {
                let before = out.len();
                // Reading from memory cannot fail.
                std::iter::from_fn(|| Some((rows.read(out).ok()??, out.len())))
                    .find(|(row, after)| row.is_err() || *after > before)
                    .map(|(row, _)| row)
            }
        }
    }

    /// The line that was read last, if it is read by lines.
    pub fn line(&self) -> Option<u64> {
        if let Message::Rows(rows) = self { Some(rows.lines.position.line) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(payload: &'static str, format: Format, columns: &[&str]) -> Vec<String> {
        let columns = columns.iter().map(|name| name.to_string()).collect();
        let mut message =
            Message::new(payload.into(), &Decoding { format, columns, ..Default::default() }, None);
        let (mut seen, mut records) = (Vec::new(), Vec::new());
        while let Some(row) = message.next(&mut records) {
            seen.extend(
                records
                    .drain(..)
                    .map(|record| record.json())
                    .chain(row.err().map(|bad| format!("bad {}", bad.text))),
            );
        }
        seen
    }

    #[test]
    fn json_may_be_an_object_a_list_or_lines_and_a_bad_row_costs_only_itself() {
        assert_eq!(read("\u{feff}{\n \"a\": 1\n}\n", Format::Jsonl, &[]), [r#"{"a":1}"#]);
        assert_eq!(read("{\n \"a\": ?\n}", Format::Jsonl, &[]), ["bad {\n \"a\": ?\n}"]);
        for payload in ["[{\"a\":1},\n 7, {\"a\":2}]", "{\"a\":1}\r\n\r\n7\r\n{\"a\":2}"] {
            assert_eq!(read(payload, Format::Jsonl, &[]), [r#"{"a":1}"#, "bad 7", r#"{"a":2}"#]);
        }
        assert_eq!(
            read("[\n{\"a\":NaN},\n{\"a\":1}\n]", Format::Jsonl, &[]),
            ["bad [\n{\"a\":NaN},\n{\"a\":1}\n]"]
        );
        assert!(read("", Format::Jsonl, &[]).is_empty());
    }

    #[test]
    fn csv_has_a_header_or_named_columns() {
        for (payload, columns) in [
            ("t,h\n21.5,40.5", &[][..]),
            ("21.5,40.5", &["t", "h"]),
            ("21,5;40,5\r\n", &["t", "h"]),
            ("t;h\n21,5;40,5", &["t", "h"]),
        ] {
            assert_eq!(read(payload, Format::Csv, columns), [r#"{"t":21.5,"h":40.5}"#], "{payload}");
        }
        assert_eq!(read("21.5,40", Format::Csv, &[]), ["bad 21.5,40"]);
        assert_eq!(read(" 21.5\nON", Format::Value, &[]), [r#"{"value":21.5}"#, r#"{"value":"ON"}"#]);
    }
}
