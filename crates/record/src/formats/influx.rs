//! InfluxDB's line protocol: `measurement,tag=a field=1.5,count=2i 1700000000000000000`.

use std::{borrow::Cow, io::Write};

use jiff::tz::TimeZone;
use weir_model::catalog::{LineProtocol, TimeUnit};

use super::{repeated_name, time};
use crate::{Record, Value};

const MEASUREMENT: &str = "measurement";
/// The reason for rejecting a line ends with this if the point may go on in the next line.
pub const UNCLOSED: &str = "has no closing quote";
const TIMESTAMP: &str = "timestamp";
/// These end a measurement, and a tag or a field's name, unless a backslash comes first.
const ENDS_MEASUREMENT: &[u8] = b", ";
const ENDS_NAME: &[u8] = b", =";
/// A float holds every whole number up to this one.
const LARGEST_EXACT: u64 = 1 << 53;

/// Takes the text up to the first of `ends` that is not escaped. Any other backslash stands for itself.
fn take<'a>(rest: &mut &'a str, ends: &[u8], escaped: &[u8]) -> Cow<'a, str> {
    let (bytes, mut text, mut start, mut at) = (rest.as_bytes(), Cow::Borrowed(""), 0, 0);
    while at < bytes.len() && !ends.contains(&bytes[at]) {
        if bytes[at] == b'\\' && bytes.get(at + 1).is_some_and(|next| escaped.contains(next)) {
            text += &rest[start..at];
            (start, at) = (at + 1, at + 1);
        }
        at += 1;
    }
    text += &rest[start..at];
    *rest = &rest[at..];
    text
}

fn skip(rest: &mut &str, mark: char) -> bool {
    rest.strip_prefix(mark).map(|after| *rest = after).is_some()
}

fn take_name<'a>(rest: &mut &'a str, what: &str) -> Result<Cow<'a, str>, String> {
    let name = take(rest, ENDS_NAME, ENDS_NAME);
    if !name.is_empty() && skip(rest, '=') { Ok(name) } else { Err(format!("a {what} is not NAME=VALUE")) }
}

enum Cell<'a> {
    Text(Cow<'a, str>),
    Other(Value<'a>),
}

fn take_value<'a>(rest: &mut &'a str, name: &str) -> Result<Cell<'a>, String> {
    if skip(rest, '"') {
        let text = take(rest, b"\"", b"\"\\");
        return skip(rest, '"').then_some(Cell::Text(text)).ok_or(format!("the text of `{name}` {UNCLOSED}"));
    }
    let word;
    (word, *rest) = rest.split_at(rest.find([',', ' ']).unwrap_or(rest.len()));
    let value = match (word, word.strip_suffix(['i', 'u'])) {
        ("t" | "T" | "true" | "True" | "TRUE", _) => Some(Value::Bool(true)),
        ("f" | "F" | "false" | "False" | "FALSE", _) => Some(Value::Bool(false)),
        (_, Some(digits)) => digits.parse().ok().map(Value::Integer).or_else(|| {
            digits.parse::<u64>().ok().map(|_| Value::Json(digits.trim_start_matches(['+', '0'])))
        }),
        _ => word.parse().ok().map(Value::float),
    };
    value.map(Cell::Other).ok_or_else(|| format!("`{name}` is not a number, a boolean or a text in quotes"))
}

/// Returns `None` for a comment. A point without a time gets `now_millis`, if that is known.
pub fn parse(line: &str, unit: Option<TimeUnit>, now_millis: Option<i64>) -> Result<Option<Record>, String> {
    let rest = &mut line.trim();
    if rest.starts_with('#') {
        return Ok(None);
    }
    let measurement = take(rest, ENDS_MEASUREMENT, ENDS_MEASUREMENT);
    if measurement.is_empty() {
        return Err("the point has no measurement".to_owned());
    }
    let mut cells = vec![(Cow::from(MEASUREMENT), Cell::Text(measurement))];
    while skip(rest, ',') {
        cells.push((take_name(rest, "tag")?, Cell::Text(take(rest, ENDS_MEASUREMENT, ENDS_NAME))));
    }
    let tags_end = cells.len();
    *rest = rest.trim_start();
    while cells.len() == tags_end || skip(rest, ',') {
        let name = take_name(rest, "field")?;
        let value = take_value(rest, &name)?;
        cells.push((name, value));
    }
    let timestamp = match rest.trim_start() {
        "" => now_millis.map(Value::Integer),
        text => {
            let read = |number: i64| {
                // Nanoseconds are the protocol's own unit, so only a time that fits another is read as one.
                let unit = unit.or((number.unsigned_abs() < 1_000_000_000).then_some(TimeUnit::Nanos));
                time::of_value(Value::Integer(number), unit, &TimeZone::UTC)
            };
            let moment = text.parse().ok().and_then(read);
            Some(time::to_value(moment.ok_or("what follows the fields is not a time")?))
        }
    };

    // The protocol keeps tags, fields and the time apart, so they may share a name.
    let mut fields = Vec::from_iter(cells[tags_end..].iter().map(|(name, _)| name.clone()));
    fields.sort_unstable();
    for (index, (name, _)) in cells.iter_mut().enumerate().skip(1) {
        let is_tag = index < tags_end;
        if [MEASUREMENT, TIMESTAMP].contains(&&**name) || (is_tag && fields.binary_search(name).is_ok()) {
            *name += if is_tag { "_tag" } else { "_field" };
        }
    }
    if let Some(name) = repeated_name(cells.iter().map(|(name, _)| &**name)) {
        return Err(format!("the point has `{name}` twice"));
    }
    let values = cells.iter().map(|(name, cell)| match cell {
        Cell::Text(text) => (&**name, Value::Text(text)),
        Cell::Other(value) => (&**name, *value),
    });
    Ok(Some(values.chain(timestamp.map(|time| (TIMESTAMP, time))).collect()))
}

/// The protocol has no way to write a line break here, or a backslash that could be taken for an escape.
fn write_name(text: &str, ends: &[u8], out: &mut Vec<u8>) -> Result<(), String> {
    let bytes = text.as_bytes();
    for (at, byte) in bytes.iter().enumerate() {
        let looks_like_escape =
            *byte == b'\\' && bytes.get(at + 1).is_none_or(|next| b", =\"".contains(next));
        if looks_like_escape || byte.is_ascii_control() {
            return Err(format!("the line protocol cannot hold {text:.100?} as a name or a tag"));
        }
        out.extend(ends.contains(byte).then_some(b'\\').into_iter().chain([*byte]));
    }
    if text.is_empty() { Err("the line protocol cannot hold an empty name".to_owned()) } else { Ok(()) }
}

fn write_value(name: &str, value: Value, is_integer: bool, out: &mut Vec<u8>) -> Result<(), String> {
    match value {
        Value::Integer(number) if is_integer || number.unsigned_abs() > LARGEST_EXACT => {
            _ = write!(out, "{number}i")
        }
        Value::Float(number)
            if is_integer && number.fract() == 0.0 && number.abs() <= LARGEST_EXACT as f64 =>
        {
            _ = write!(out, "{}i", number as i64)
        }
        _ if is_integer => return Err(format!("`{name}` is among the `integers`, but is not one")),
        Value::Text(text) | Value::Json(text) => {
            // Many servers would take what follows a line break for another point.
            let text =
                text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n").replace('\r', "\\r");
            _ = write!(out, "\"{text}\"");
        }
        other => other.write_json(out),
    }
    Ok(())
}

fn write_point(settings: &LineProtocol, record: &Record, out: &mut Vec<u8>) -> Result<(), String> {
    let own = record.get(MEASUREMENT).filter(|name| *name != Value::Null).map(Value::key);
    let measurement = settings.measurement.as_deref().or(own.as_deref());
    let measurement = measurement.ok_or("the record has no field `measurement`; set `measurement`")?;
    if measurement.starts_with('#') {
        return Err("a measurement that starts with `#` would be a comment".to_owned());
    }
    write_name(measurement, ENDS_MEASUREMENT, out)?;
    let is_data = |(name, value): &(&str, Value)| {
        *value != Value::Null
            && *name != settings.time
            && (*name != MEASUREMENT || settings.measurement.is_some())
    };
    let is_tag = |(name, value): &(&str, Value)| match &settings.tags {
        Some(tags) => tags.iter().any(|tag| tag == name),
        None => matches!(value, Value::Text(_)),
    };
    let (mut tags, fields): (Vec<_>, Vec<_>) = record.fields().filter(is_data).partition(is_tag);
    let is_nested = |tag: &&String| crate::is_path(tag) && record.fields().all(|(name, _)| name != *tag);
    let nested = settings.tags.iter().flatten().filter(is_nested);
    tags.extend(nested.filter_map(|tag| Some((tag.as_str(), record.get(tag)?))).filter(is_data));
    tags.sort_unstable_by_key(|(name, _)| *name);
    for (name, value) in tags.into_iter().filter(|(_, value)| *value != Value::Text("")) {
        out.push(b',');
        write_name(name, ENDS_NAME, out)?;
        out.push(b'=');
        write_name(&value.key(), ENDS_NAME, out)?;
    }
    if fields.is_empty() {
        return Err("a point needs a field that is not null and not among the `tags`".to_owned());
    }
    for (index, (name, value)) in fields.into_iter().enumerate() {
        out.push(if index == 0 { b' ' } else { b',' });
        write_name(name, ENDS_NAME, out)?;
        out.push(b'=');
        write_value(name, value, settings.integers.iter().any(|own| own == name), out)?;
    }
    let nanos = match record.get(&settings.time) {
        None | Some(Value::Null) => time::unique_now().as_nanosecond() as i64,
        Some(value) => time::of_value(value, settings.time_unit, &TimeZone::UTC)
            .and_then(|moment| moment.as_nanosecond().try_into().ok())
            .ok_or_else(|| format!("`{}` is not a time between the years 1678 and 2262", settings.time))?,
    };
    _ = write!(out, " {nanos}");
    Ok(())
}

/// If it fails, it appends nothing.
pub fn write(settings: &LineProtocol, record: &Record, out: &mut Vec<u8>) -> Result<(), String> {
    let start = out.len();
    write_point(settings, record, out).inspect_err(|_| out.truncate(start))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::formats::json;

    fn read(line: &str) -> String {
        parse(line, None, Some(5)).map_or_else(|reason| reason, |record| record.unwrap().json())
    }

    fn written(settings: LineProtocol, record: &Record) -> Result<String, String> {
        let mut out = Vec::new();
        let outcome = write(&LineProtocol { time: TIMESTAMP.into(), ..settings }, record, &mut out);
        assert_eq!(outcome.is_err(), out.is_empty());
        outcome.map(|()| String::from_utf8(out).unwrap())
    }

    #[test]
    fn a_point_becomes_a_record() {
        assert_eq!(
            read(
                r#"my\ m,a\=b=c\,d,p=C:\x f=1,n=-2i,u=18446744073709551615u,on=T,s="a \"b\", c\\" 1700000000250000000"#
            ),
            r#"{"measurement":"my m","a=b":"c,d","p":"C:\\x","f":1.0,"n":-2,"u":18446744073709551615,"on":true,"s":"a \"b\", c\\","timestamp":1700000000250}"#
        );
        assert_eq!(
            read("m,v=a v=1i,timestamp=2i"),
            r#"{"measurement":"m","v_tag":"a","v":1,"timestamp_field":2,"timestamp":5}"#
        );
        for time in ["1700000000", "1700000000000", "1700000000000000", "1700000000000000000"] {
            assert!(read(&format!("m v=1i {time}")).ends_with(":1700000000000}"), "{time}");
        }
        assert_eq!(parse("# DML", None, None), Ok(None));
        for (line, cause) in [
            ("m", "a field is not"),
            ("m,a v=1", "a tag is not"),
            ("m v=x", "`v` is not"),
            ("m v=\"x", "closing quote"),
            ("m v=1,v=2", "twice"),
            ("m v=1 noon", "not a time"),
        ] {
            assert!(read(line).contains(cause), "{line}");
        }
    }

    #[test]
    fn a_line_break_in_a_text_starts_no_point_and_a_broken_line_costs_no_other() {
        use weir_model::catalog::{Decoding, Format};
        let text = "log s=\"x\ncpu v=1i\n\" 5\nlog s=\"torn\ncpu v=2i 6";
        let decoding =
            Decoding { format: Format::Influx, time_unit: Some(TimeUnit::Millis), ..Default::default() };
        let (mut message, mut records) =
            (crate::formats::message::Message::of_file(text.into(), &decoding), Vec::new());
        let rows = Vec::from_iter(std::iter::from_fn(|| message.next(&mut records)).map(|row| row.is_ok()));
        assert_eq!(rows, [true, false, true]);
        assert_eq!(records[0].get("s"), Some(Value::Text("x\ncpu v=1i\n")));
        assert_eq!(records[1].json(), r#"{"measurement":"cpu","v":2,"timestamp":6}"#);
    }

    #[test]
    fn a_field_keeps_one_type_and_text_starts_no_other_point() {
        let of = |settings, line| written(settings, &json::parse(line).unwrap());
        let named = LineProtocol { measurement: Some("m".into()), ..Default::default() };
        let line = r#"{"z":"a b","a":"x=y","t":21,"n":3,"gap":null,"timestamp":1700000000250}"#;
        assert_eq!(
            of(LineProtocol { integers: vec!["n".into()], ..named.clone() }, line).unwrap(),
            r"m,a=x\=y,z=a\ b t=21,n=3i 1700000000250000000"
        );
        let line = r#"{"s":"x\"\nm v=1","v":1,"timestamp":"2026-03-01T00:00:00Z"}"#;
        assert!(of(named.clone(), line).unwrap_err().contains("cannot hold"));
        assert_eq!(
            of(LineProtocol { tags: Some(Vec::new()), ..named.clone() }, line).unwrap(),
            r#"m s="x\"\nm v=1",v=1 1772323200000000000"#
        );
        assert_ne!(of(named.clone(), r#"{"v":1}"#), of(named, r#"{"v":1}"#));
    }

    proptest! {
        #[test]
        fn what_is_written_is_read_back_as_it_was(texts in prop::array::uniform4("[aé\\\\ ,=\"]{1,6}")) {
            let [measurement, tag, name, text] = texts.each_ref().map(String::as_str);
            let record = Record::from_iter([
                (MEASUREMENT, Value::Text(measurement)), ("tag", Value::Text(tag)), (name, Value::Text(text)), (TIMESTAMP, Value::Integer(1_700_000_000_000)),
            ]);
            if let Ok(line) = written(LineProtocol { tags: Some(vec!["tag".into()]), ..Default::default() }, &record) {
                prop_assert_eq!(parse(&line, None, None), Ok(Some(record)));
            }
        }

        #[test]
        fn no_line_panics(line in "[aé\\\\ ,=\"1iu-]{0,20}") {
            prop_assert!(!matches!(parse(&line, None, None), Ok(None)));
        }
    }
}
