//! The rows of a file mostly differ only in their values. A shape holds all the text between those, so that
//! reading another such row is a comparison and no search. A row that does not fit is left to the parsers.

use super::flat_json::{self, Cursor, Kind, Slot};
use crate::{Record, RecordBuilder, words};

/// Learning costs more than parsing, so a short message or a file of mixed rows seldom does it.
const MISSES_BEFORE_LEARNING: u32 = 16;
const LONGEST_ROW: usize = 4096;
/// The row that teaches a shape may be far longer than those that follow, and a builder can grow.
const LARGEST_GUESS: usize = 512;

#[derive(Default)]
pub struct Shape {
    steps: Vec<Step>,
    /// This text follows the last value.
    end: Box<[u8]>,
    /// Records are expected to be of this size.
    record_bytes: usize,
    misses: u32,
}

struct Step {
    /// This text comes before the value.
    before: Box<[u8]>,
    /// The name is encoded as in a record, and padded, so that it can be copied in whole words.
    name: Box<[u8]>,
    name_length: usize,
    kind: Kind,
}

/// A parser that says where it has found each value.
pub type Teacher = fn(&str, &mut Vec<Slot>) -> Option<Record>;

impl Shape {
    /// Notes a row that did not fit. Now and then the shape becomes that row's.
    pub fn miss(&mut self, row: &str, teacher: Teacher) {
        self.misses = (self.misses + 1) % MISSES_BEFORE_LEARNING;
        if self.misses == 0 && row.len() <= LONGEST_ROW {
            self.learn(row, teacher);
        }
    }

    /// Reads a row of the shape from the start of `text`, and also returns its length. It has no line break.
    pub fn fit(&self, text: &[u8]) -> Option<(Record, usize)> {
        self.steps.first()?;
        let text = &text[..text.len().min(LONGEST_ROW)];
        let (mut cursor, mut record) =
            (Cursor::new(text), RecordBuilder::new(self.record_bytes + 2 * words::WORD));
        for Step { before, name, name_length, kind } in &self.steps {
            cursor.take_slice(before)?;
            if *kind == Kind::Unused {
                cursor.number()?;
                continue;
            }
            record.put_bytes(name, *name_length);
            match kind {
                Kind::Number => record.put(cursor.number()?),
                Kind::Text => cursor.text()?.put(&mut record),
                _ => flat_json::scalar(&mut cursor, &mut record)?,
            }
        }
        cursor.take_slice(&self.end)?;
        let row = &text[..text.len() - cursor.left()];
        (row.is_ascii() || std::str::from_utf8(row).is_ok()).then(|| (record.finish(), row.len()))
    }

    #[cold]
    fn learn(&mut self, row: &str, teacher: Teacher) -> Option<()> {
        let (mut slots, mut rest) = (Vec::new(), row.as_bytes());
        let record = teacher(row, &mut slots)?;
        let mut names =
            record.raw_fields().map(|field| &field.whole[..field.whole.len() - field.value.len()]);
        let step = |Slot { left_before, left_after, kind }| {
            let before = rest[..rest.len() - left_before].into();
            rest = &rest[rest.len() - left_after..];
            let name = if kind == Kind::Unused { &[][..] } else { names.next()? };
            Some(Step {
                before,
                name: [name, &[0; 2 * words::WORD]].concat().into(),
                name_length: name.len(),
                kind,
            })
        };
        self.steps = slots.into_iter().map(step).collect::<Option<_>>()?;
        (self.end, self.record_bytes) = (rest.into(), record.size().min(LARGEST_GUESS));
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};

    use super::*;
    use crate::formats::{json, lines::Lines, rows::Rows, senml};

    const JSON: &str = r#"{"id": "é-1", "a name of more than 24 bytes":-0.25,"n":10,"on":true,"gap":null }"#;
    const RIOTBENCH: &str =
        r#"17,{"e":[{"u":"string","n":"id","sv":"a"},{"v":"-1.5","u":"far","n":"t"}],"bt":17}"#;

    fn taught(row: &str, teacher: Teacher) -> Shape {
        let mut shape = Shape::default();
        let fits_after_a_miss = |_: &u32| (shape.miss(row, teacher), shape.fit(row.as_bytes())).1.is_some();
        assert_eq!((0..MISSES_BEFORE_LEARNING).filter(fits_after_a_miss).count(), 1);
        shape
    }

    fn whole(shape: Shape, row: &str) -> Option<Record> {
        shape.fit(row.as_bytes()).filter(|(_, length)| *length == row.len()).map(|(record, _)| record)
    }

    #[test]
    fn a_file_of_one_shape_reads_as_its_lines_would_alone() {
        let odd: [&[u8]; 5] = [
            b"{\"a\":\"\xff\",\"n\":1}",
            b"{\"a\":\"x\",\"n\":1}}",
            b"{\"a\":\"x",
            b"{\"a\":\"\",\"n\":1} ",
            b"{\"a\":\"x\",\"n\":",
        ];
        let line = |index: usize| match index % 23 {
            22 => odd[index % 5].to_vec(),
            _ => format!(r#"{{"a":"é{}","n":{index}}}"#, "y".repeat(index % 40)).into_bytes(),
        };
        let ended = |index: usize| [&line(index), ["\n", "\r\n", "\r"][index % 3].as_bytes()].concat();
        let text = Vec::from_iter((0..500).flat_map(ended));
        for capacity in [64, 101, 4096] {
            let lines = Lines::with_capacity(capacity, std::io::Cursor::new(&text)).unwrap();
            let (mut rows, mut byte) = (Rows::of_file(lines, &Default::default()).unwrap(), 0);
            for index in 0..500 {
                let (mut records, alone) = (Vec::new(), String::from_utf8(line(index)).ok());
                let alone = alone.and_then(|line| json::parse_any(&line).ok());
                assert_eq!(
                    (rows.read(&mut records).unwrap().unwrap().is_ok(), records.pop()),
                    (alone.is_some(), alone)
                );
                byte += ended(index).len() as u64;
                assert_eq!((rows.lines.position.byte, rows.lines.position.line), (byte, index as u64 + 1));
            }
            assert!(rows.read(&mut Vec::new()).unwrap().is_none());
        }
    }

    #[test]
    fn rows_with_other_values_fit() {
        let row = JSON.replace("null", "\"x\"").replace("10", "7.5");
        assert_eq!(whole(taught(JSON, flat_json::teach), &row).unwrap(), json::parse_any(&row).unwrap());
        let record = whole(taught(RIOTBENCH, senml::teach), &RIOTBENCH.replace('1', "23")).unwrap();
        assert_eq!(record.json(), r#"{"id":"a","t":-23.5,"timestamp":237}"#);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]

        #[test]
        fn a_changed_row_that_still_fits_gives_what_the_parsers_give(
            place: Index, removed in 0..3usize, added in r#"[-0-9e."\\ ,:{}a]{0,2}"#
        ) {
            let changed = |row: &str| {
                let mut letters: Vec<char> = row.chars().collect();
                let start = place.index(letters.len());
                letters.splice(start..letters.len().min(start + removed), added.chars());
                String::from_iter(letters)
            };
            if let Some(record) = whole(taught(JSON, flat_json::teach), &changed(JSON)) {
                prop_assert_eq!(Ok(record), json::parse_any(&changed(JSON)));
            }
            if let Some(record) = whole(taught(RIOTBENCH, senml::teach), &changed(RIOTBENCH)) {
                let mut parsed = Vec::new();
                senml::parse(&changed(RIOTBENCH), Default::default(), &mut parsed).unwrap();
                prop_assert_eq!(vec![record], parsed);
            }
        }
    }
}
