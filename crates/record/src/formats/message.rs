//! Reads the rows of a text that is whole in memory. JSON may then be indented, or a list.

use std::io::Cursor;

use bytes::Bytes;
use weir_model::{
    catalog::{Decoding, Format},
    text,
};

use super::{
    BadRow,
    csv::Table,
    json,
    lines::{LONGEST_ROW, Lines},
    rows::Rows,
    senml,
};
use crate::Record;

pub enum Message {
    One(Option<Result<Vec<Record>, BadRow>>),

    Rows(Box<Rows<Cursor<Bytes>>>),
}

impl Message {
    /// Opens one message of a stream. `separator` is the CSV separator that the stream has used so far.
    pub fn new(
        payload: Bytes,
        decoding: &Decoding,
        now_millis: Option<i64>,
        separator: &mut Option<u8>,
    ) -> Message {
        Message::open(payload, decoding, now_millis, |lines| Table::of_message(lines, decoding, separator))
    }

    pub fn of_file(contents: Bytes, decoding: &Decoding) -> Message {
        Message::open(contents, decoding, None, |lines| Table::of_file(lines, decoding))
    }

    fn open(
        payload: Bytes,
        decoding: &Decoding,
        now_millis: Option<i64>,
        table: impl FnOnce(&mut Lines<Cursor<Bytes>>) -> std::io::Result<Table>,
    ) -> Message {
        let as_document = |text: std::borrow::Cow<str>| {
            Message::of_document(&payload, text.trim_end_matches('\0').trim_start(), decoding, now_millis)
        };
        if let Some(whole) = text::decode(&payload).ok().and_then(as_document) {
            return whole;
        }
        let open = || {
            let mut lines = Lines::with_capacity(payload.len().clamp(4, 8192), Cursor::new(payload.clone()))?;
            let table = (decoding.format == Format::Csv).then(|| table(&mut lines)).transpose()?;
            Rows::new(lines, decoding, table, now_millis)
        };
        match open() {
            Ok(rows) => Message::Rows(Box::new(rows)),
            Err(error) => Message::One(Some(Err(BadRow::new(error.to_string(), &payload)))),
        }
    }

    /// Returns `None` unless the text is one JSON object or one SenML pack.
    fn of_document(
        payload: &Bytes,
        text: &str,
        decoding: &Decoding,
        now_millis: Option<i64>,
    ) -> Option<Message> {
        let parsed = match decoding.format {
            _ if text.len() > LONGEST_ROW => return None,
            Format::Jsonl => Ok(vec![json::parse(text).ok()?]),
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

            Message::Rows(rows) => {
                let before = out.len();
                // Reading from memory cannot fail.
                std::iter::from_fn(|| Some((rows.read(out).ok()??, out.len())))
                    .find(|(row, after)| row.is_err() || *after > before)
                    .map(|(row, _)| row)
            }
        }
    }

    /// Returns the number of the last line read, if the message is read by lines.
    pub fn line(&self) -> Option<u64> {
        if let Message::Rows(rows) = self { Some(rows.lines.position.line) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(payload: &'static str, format: Format, columns: &[&str]) -> Vec<String> {
        let columns = columns.iter().map(|name| name.to_string()).collect();
        let mut message = Message::new(
            payload.into(),
            &Decoding { format, columns, ..Default::default() },
            None,
            &mut None,
        );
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
            [r#"{"a":null}"#, r#"{"a":1}"#]
        );
        assert_eq!(read(r#"[{"a":"}\"]"},{"a":["#, Format::Jsonl, &[]), [r#"{"a":"}\"]"}"#, r#"bad {"a":["#]);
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

    #[test]
    fn padding_and_failed_readings_never_reach_a_value() {
        assert_eq!(read("{\"bar\":4.25}\0", Format::Jsonl, &[]), [r#"{"bar":4.25}"#]);
        assert_eq!(read("[{\"bar\":4.25}]\n\0\0", Format::Jsonl, &[]), [r#"{"bar":4.25}"#]);
        assert_eq!(read("4.25\0\nnan\0\0", Format::Value, &[]), [r#"{"value":4.25}"#, r#"{"value":null}"#]);
        assert_eq!(read("ab\0\0,4.25\0", Format::Csv, &["id", "bar"]), [r#"{"id":"ab","bar":4.25}"#]);
        assert_eq!(read("4\0.\x002\x005", Format::Value, &[]), ["bad 4\0.\x002\x005"]);
        assert_eq!(
            read(r#"{"t":nan,"n":"nan \" inf","l":[-inf],"battery":80}"#, Format::Jsonl, &[]),
            [r#"{"t":null,"n":"nan \" inf","l":[null],"battery":80}"#]
        );
    }

    /// Returns each message's first record, or the reason for rejecting it.
    fn stream(decoding: Decoding, payloads: &[&'static str]) -> Vec<String> {
        let (columns, mut separator) = (vec!["a".to_owned(), "b".to_owned()], None);
        let decoding = Decoding { format: Format::Csv, columns, ..decoding };
        let first = |payload: &&'static str| {
            let mut records = Vec::new();
            let row = Message::new((*payload).into(), &decoding, None, &mut separator).next(&mut records);
            row.unwrap().map_or_else(|bad| bad.reason, |()| records[0].json())
        };
        payloads.iter().map(first).collect()
    }

    #[test]
    fn a_stream_has_one_separator_and_a_number_one_meaning() {
        use weir_model::catalog::Decimal;
        let payloads = ["21,5;1.013", "21;1.013", "21,5;40"];
        let guessed = stream(Decoding::default(), &payloads);
        assert!(
            guessed[..2].iter().all(|reason| reason.contains("`1.013`") && reason.contains("set `decimal`"))
        );
        assert_eq!(guessed[2], r#"{"a":21.5,"b":40}"#);
        let stated = |mark| stream(Decoding { decimal: Some(mark), ..Default::default() }, &payloads[1..2]);
        assert_eq!(stated(Decimal::Point), [r#"{"a":21,"b":1.013}"#]);
        assert_eq!(stated(Decimal::Comma), [r#"{"a":21,"b":1013}"#]);
        let with_commas = Decoding { decimal: Some(Decimal::Comma), ..Default::default() };
        assert_eq!(stream(with_commas, &["1,5;1.5"]), [r#"{"a":1.5,"b":"1.5"}"#]);

        let read = stream(Decoding::default(), &["a;b,c", "1|2,7", "1;2,7", "x;y"]);
        assert_eq!(read[..3], [r#"{"a":"a;b","b":"c"}"#, r#"{"a":"1|2","b":7}"#, r#"{"a":"1;2","b":7}"#]);
        assert!(read[3].contains("1 cells") && read[3].contains("','"), "{read:?}");
        assert_eq!(
            stream(Decoding { separator: Some(b';'), ..Default::default() }, &["a;b,c"]),
            [r#"{"a":"a","b":"b,c"}"#]
        );
    }
}
