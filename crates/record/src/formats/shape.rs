//! The rows of a file mostly differ only in their values. A shape holds all the text between those, so that
//! reading another such row is a comparison and no search. A row that does not fit is left to the parsers.

use super::flat_json::{self, Cursor, Kind, Slot};
use crate::{Record, RecordBuilder, words};

/// Learning costs more than parsing, so a short message or a file of mixed rows seldom does it.
const MISSES_BEFORE_LEARNING: u32 = 16;
const LONGEST_ROW: usize = 4096;

#[derive(Default)]
pub struct Shape {
    steps: Vec<Step>,
    /// This text follows the last value.
    end: Box<[u8]>,
    misses: u32,
}

struct Step {
    /// This text comes before the value.
    before: Box<[u8]>,
    /// The name is padded, so that it can be copied as a whole word.
    name: Box<[u8]>,
    name_length: usize,
    kind: Kind,
}

/// A parser that says where it has found each value.
pub type Teacher = fn(&str, &mut Vec<Slot>) -> Option<Record>;

impl Shape {
    /// Reads a row that has the shape. Now and then it takes on the shape of one that does not.
    #[inline]
    pub fn read(&mut self, row: &str, teacher: Teacher) -> Option<Record> {
        if row.len() > LONGEST_ROW {
            return None;
        }
        self.fit(row).or_else(|| {
            self.misses = (self.misses + 1) % MISSES_BEFORE_LEARNING;
            (self.misses == 0).then(|| self.learn(row, teacher))?
        })
    }

    fn fit(&self, row: &str) -> Option<Record> {
        self.steps.first()?;
        let (mut cursor, mut record) = (Cursor::new(row), RecordBuilder::new(row.len() + 64));
        for Step { before, name, name_length, kind } in &self.steps {
            cursor.take_slice(before)?;
            if *kind == Kind::Unused {
                cursor.number()?;
                continue;
            }
            record.put_text(name, *name_length);
            match kind {
                Kind::Number => record.put(cursor.number()?),
                Kind::Text => cursor.text()?.put(&mut record),
                _ => flat_json::scalar(&mut cursor, &mut record)?,
            }
        }
        cursor.take_slice(&self.end)?;
        (cursor.left() == 0).then(|| record.finish())
    }

    #[cold]
    fn learn(&mut self, row: &str, teacher: Teacher) -> Option<Record> {
        let (mut slots, mut rest) = (Vec::new(), row.as_bytes());
        let record = teacher(row, &mut slots)?;
        let mut names = record.raw_fields().map(|field| field.name);
        let step = |Slot { left_before, left_after, kind }| {
            let before = rest[..rest.len() - left_before].into();
            rest = &rest[rest.len() - left_after..];
            let name = if kind == Kind::Unused { &[][..] } else { names.next()? };
            Some(Step {
                before,
                name: [name, &[0; words::WORD]].concat().into(),
                name_length: name.len(),
                kind,
            })
        };
        self.steps = slots.into_iter().map(step).collect::<Option<_>>()?;
        self.end = rest.into();
        Some(record)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};

    use super::*;
    use crate::formats::{json, senml};

    const JSON: &str = r#"{"id": "é-1", "a name of more than 24 bytes":-0.25,"n":10,"on":true,"gap":null }"#;
    const RIOTBENCH: &str =
        r#"17,{"e":[{"u":"string","n":"id","sv":"a"},{"v":"-1.5","u":"far","n":"t"}],"bt":17}"#;

    fn taught(row: &str, teacher: Teacher) -> Shape {
        let mut shape = Shape::default();
        assert_eq!((0..MISSES_BEFORE_LEARNING).filter_map(|_| shape.read(row, teacher)).count(), 1);
        shape
    }

    #[test]
    fn rows_with_other_values_fit() {
        let row = JSON.replace("null", "\"x\"").replace("10", "7.5");
        assert_eq!(taught(JSON, flat_json::teach).fit(&row).unwrap(), json::parse_any(&row).unwrap());
        let record = taught(RIOTBENCH, senml::teach).fit(&RIOTBENCH.replace('1', "23")).unwrap();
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
            if let Some(record) = taught(JSON, flat_json::teach).fit(&changed(JSON)) {
                prop_assert_eq!(Ok(record), json::parse_any(&changed(JSON)));
            }
            if let Some(record) = taught(RIOTBENCH, senml::teach).fit(&changed(RIOTBENCH)) {
                let mut parsed = Vec::new();
                senml::parse(&changed(RIOTBENCH), Default::default(), &mut parsed).unwrap();
                prop_assert_eq!(vec![record], parsed);
            }
        }
    }
}
