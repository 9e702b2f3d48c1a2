//! Writes a value as the text that PostgreSQL reads for a column's type.

use std::io::Write;

use jiff::tz::TimeZone;
use serde_json::value::RawValue;
use tokio_postgres::types::{Kind, Type};
use weir_model::catalog::TimeUnit;
use weir_record::{
    RecordBuilder, Value,
    formats::{json, time},
};

/// PostgreSQL's arrays have at most this many.
const MOST_DIMENSIONS: usize = 6;

/// Types differ here only where PostgreSQL would not read the value's own text, or would read it wrongly.
#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    Instant,
    /// This is a date, or a time stamp without a zone.
    Local,
    Integer,
    Json,
    Bytes,
    Array(Box<Shape>),
    Other,
}

impl Shape {
    pub fn of(own: &Type) -> Shape {
        match (own, own.kind()) {
            (_, Kind::Domain(base)) => Shape::of(base),
            (_, Kind::Array(element)) => Shape::Array(Box::new(Shape::of(element))),
            (&Type::TIMESTAMPTZ, _) => Shape::Instant,
            (&Type::TIMESTAMP | &Type::DATE, _) => Shape::Local,
            (&Type::INT2 | &Type::INT4 | &Type::INT8, _) => Shape::Integer,
            (&Type::JSON | &Type::JSONB, _) => Shape::Json,
            (&Type::BYTEA, _) => Shape::Bytes,
            _ => Shape::Other,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Times<'a> {
    pub unit: Option<TimeUnit>,
    pub zone: &'a TimeZone,
}

/// The value is not null. The error completes a sentence about its field.
pub fn write(shape: &Shape, value: Value, times: Times, out: &mut Vec<u8>) -> Result<(), &'static str> {
    match (shape, value) {
        (Shape::Instant | Shape::Local, _) => {
            let moment = time::of_value(value, times.unit, times.zone).ok_or("is not a time")?;
            let printer = jiff::fmt::temporal::DateTimePrinter::new();
            let _ = match shape {
                Shape::Instant => printer.print_timestamp(&moment, out),
                _ => printer.print_datetime(&times.zone.to_datetime(moment), out),
            };
        }
        (Shape::Json, _) => value.write_json(out),
        (Shape::Integer, Value::Float(number)) if number.fract() == 0.0 => _ = write!(out, "{number}"),
        (Shape::Bytes, _) => {
            out.extend(b"\\x");
            value.key().bytes().for_each(|byte| _ = write!(out, "{byte:02x}"));
        }
        (Shape::Array(element), Value::Json(list)) => write_array(element, list, 1, times, out)?,
        (Shape::Array(_), _) => return Err("is not a list"),
        (_, Value::Text(text)) if memchr::memchr(0, text.as_bytes()).is_some() => {
            return Err("has a NUL, which PostgreSQL cannot store");
        }
        (_, Value::Text(text)) => out.extend_from_slice(text.as_bytes()),
        _ => value.write_json(out),
    }
    Ok(())
}

fn write_array(
    element: &Shape,
    list: &str,
    depth: usize,
    times: Times,
    out: &mut Vec<u8>,
) -> Result<(), &'static str> {
    let items: Vec<&RawValue> = serde_json::from_str(list).map_err(|_| "is not a list")?;
    if depth > MOST_DIMENSIONS {
        return Err("is nested more deeply than an array can be");
    }
    out.push(b'{');
    for (index, item) in items.into_iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        let mut alone = RecordBuilder::new(item.get().len());
        json::push(&mut alone, "", item).map_err(|_| "has a text that is not valid")?;
        match alone.finish().get("").unwrap_or(Value::Null) {
            Value::Null => out.extend(b"NULL"),
            Value::Json(inner) if inner.starts_with('[') && *element != Shape::Json => {
                write_array(element, inner, depth + 1, times, out)?
            }
            value => {
                let mut text = Vec::new();
                write(element, value, times, &mut text)?;
                let escaped = text
                    .into_iter()
                    .flat_map(|byte| b"\"\\".contains(&byte).then_some(b'\\').into_iter().chain([byte]));
                out.extend([b'"'].into_iter().chain(escaped).chain([b'"']));
            }
        }
    }
    out.push(b'}');
    Ok(())
}

/// Appends a cell in the text format of COPY.
pub fn write_for_copy(cell: Option<&[u8]>, out: &mut Vec<u8>) {
    let Some(mut rest) = cell else { return out.extend(b"\\N") };
    while let Some(at) = rest.iter().position(|byte| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r')) {
        let letter = match rest[at] {
            b'\t' => b't',
            b'\n' => b'n',
            b'\r' => b'r',
            backslash => backslash,
        };
        out.extend_from_slice(&rest[..at]);
        out.extend([b'\\', letter]);
        rest = &rest[at + 1..];
    }
    out.extend_from_slice(rest);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(own: &Type, value: &str) -> String {
        let (record, mut out) = (json::parse(&format!("{{\"v\":{value}}}")).unwrap(), Vec::new());
        let times = Times { unit: None, zone: &TimeZone::get("Europe/Berlin").unwrap() };
        write(&Shape::of(own), record.get("v").unwrap(), times, &mut out)
            .map_or_else(String::from, |()| String::from_utf8(out).unwrap())
    }

    #[test]
    fn a_value_takes_the_type_of_its_column() {
        for time in [
            "1772371800",
            "1772371800000",
            "1772371800000000",
            r#""01.03.2026 14:30""#,
            r#""2026-03-01T08:30:00-05:00""#,
        ] {
            assert_eq!(text(&Type::TIMESTAMPTZ, time), "2026-03-01T13:30:00Z");
            assert_eq!(text(&Type::TIMESTAMP, time), "2026-03-01T14:30:00");
        }
        for (own, value, expected) in [
            (Type::TIMESTAMPTZ, "1772371800250.5", "2026-03-01T13:30:00.2505Z"),
            (Type::DATE, r#""now""#, "is not a time"),
            (Type::DATE, "1e300", "is not a time"),
            (Type::INT4, "21.0", "21"),
            (Type::JSONB, r#""a\"b""#, r#""a\"b""#),
            (Type::BYTEA, r#""\\x""#, r"\x5c78"),
            (Type::TEXT, r#""a\u0000""#, "has a NUL, which PostgreSQL cannot store"),
            (Type::TEXT_ARRAY, r#"["a\"},{\\",null,"NULL"]"#, r#"{"a\"},{\\",NULL,"NULL"}"#),
            (Type::INT4_ARRAY, "[[1.0,2],[3,4]]", r#"{{"1","2"},{"3","4"}}"#),
            (Type::INT4_ARRAY, r#""{1}""#, "is not a list"),
            (Type::JSONB_ARRAY, r#"[[1],"a"]"#, r#"{"[1]","\"a\""}"#),
        ] {
            assert_eq!(text(&own, value), expected, "{value} as {own}");
        }
    }
}
