//! A fast path for a RIoTBench row as the benchmark writes it. Whatever it does not recognise, right or
//! wrong, is left to the general parser.

use smallvec::SmallVec;

use crate::{
    Record, RecordBuilder, Value,
    formats::flat_json::{Cursor, plain_number},
};

const MOST_ENTRIES: usize = 32;

fn entry<'a>(cursor: &mut Cursor<'a>) -> Option<(&'a str, Value<'a>)> {
    let (mut name, mut value) = (None, None);
    cursor.skip(b'{')?;
    loop {
        let (label, text) = cursor
            .0
            .split_at_checked(4)
            .filter(|(label, _)| label.ends_with(':'))
            .or_else(|| cursor.0.split_at_checked(5))?;
        cursor.0 = text;
        match (label, cursor.text()?) {
            ("\"n\":", text) => name = Some(text),
            ("\"u\":", _) => {}
            ("\"v\":", text) if value.is_none() => value = Some(plain_number(text)?),
            ("\"sv\":", text) if value.is_none() => value = Some(Value::Text(text)),
            _ => return None,
        }
        if cursor.skip(b',').is_none() {
            return cursor.skip(b'}').and(name.zip(value));
        }
    }
}

pub fn parse(json: &str) -> Option<Record> {
    let mut cursor = Cursor(json.strip_prefix("{\"e\":[")?);
    let (mut record, mut names) = (RecordBuilder::new(json.len()), SmallVec::<[&str; MOST_ENTRIES]>::new());
    names.push("timestamp");
    while names.len() < MOST_ENTRIES {
        let (name, value) = entry(&mut cursor).filter(|(name, _)| !names.contains(name))?;
        record.push(name, value);
        names.push(name);
        if cursor.skip(b',').is_none() {
            record.push("timestamp", plain_number(cursor.0.strip_prefix("],\"bt\":")?.strip_suffix('}')?)?);
            return Some(record.finish());
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn it_takes_the_usual_row() {
        let row = r#"{"e":[{"u":"string","n":"id","sv":"a"},{"v":"-1.5","u":"far","n":"t"}],"bt":17}"#;
        assert_eq!(parse(row).unwrap().json(), r#"{"id":"a","t":-1.5,"timestamp":17}"#);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(3000))]

        #[test]
        fn what_it_takes_the_general_parser_reads_the_same(
            row in r#"\{"e":\[(\{"n":"(a|b|timestamp)",("(v|sv|u|n|vs|x_)":"(1|0\.5|07|é|\\t)",?){1,2}\},?){1,2}\],"bt":(17|"17"|x)\}"#
        ) {
            if let Some(record) = parse(&row) {
                prop_assert_eq!(Ok(record), crate::formats::senml::parse_any_row("", &row, false));
            }
        }
    }
}
