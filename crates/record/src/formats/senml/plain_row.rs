//! A fast path for a RIoTBench row as the benchmark writes it. Whatever it does not recognise, right or
//! wrong, is left to the general parser.

use crate::{
    Record,
    formats::flat_json::{Cursor, Fields, Kind, Slot, Text},
};

#[inline(always)]
fn entry(cursor: &mut Cursor, fields: &mut Fields, note: &mut impl FnMut(Slot)) -> Option<()> {
    let (mut name, mut number, mut text) = (None, None, None);
    cursor.skip(b'{')?;
    loop {
        if cursor.take(b"\"n\":") {
            name.replace(cursor.text()?).is_none().then_some(())?;
        } else if cursor.take(b"\"u\":") {
            cursor.text()?;
        } else if number.is_none() && cursor.take(b"\"v\":\"") {
            number = Some(cursor.noting(Kind::Number, note, Cursor::number).filter(|_| cursor.take(b"\""))?);
        } else if text.is_none() && cursor.take(b"\"sv\":") {
            text = Some(cursor.noting(Kind::Text, note, Cursor::text)?);
        } else {
            return None;
        }
        if cursor.skip(b',').is_none() {
            break;
        }
    }
    fields.name(name?)?;
    match (number, text) {
        (Some(number), None) => fields.value(number),
        (None, Some(text)) => fields.text(text),
        _ => return None,
    }
    cursor.skip(b'}')
}

pub fn parse(json: &str) -> Option<Record> {
    parse_noting(json, &mut |_| {})
}

/// Reads a whole row, which starts with its time and a comma.
pub fn teach(row: &str, slots: &mut Vec<Slot>) -> Option<Record> {
    let (mut cursor, note) = (Cursor::new(row), &mut |slot| slots.push(slot));
    cursor.noting(Kind::Unused, note, Cursor::number)?;
    parse_noting(row[row.len() - cursor.left()..].strip_prefix(',')?, note)
}

fn parse_noting(json: &str, note: &mut impl FnMut(Slot)) -> Option<Record> {
    let (mut cursor, mut fields) = (Cursor::new(json.strip_prefix("{\"e\":[")?), Fields::new(json.len()));
    entry(&mut cursor, &mut fields, note)?;
    while cursor.skip(b',').is_some() {
        entry(&mut cursor, &mut fields, note)?;
    }
    cursor.take(b"],\"bt\":").then_some(())?;
    fields.name(Text::of("timestamp"))?;
    fields.value(cursor.noting(Kind::Number, note, Cursor::number)?);
    (cursor.take(b"}") && cursor.peek().is_none()).then(|| fields.finish())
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
