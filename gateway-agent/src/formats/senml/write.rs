//! Writes a record as SenML, an entry for each field. SenML has no null, so such fields are left out.

use super::pack::FIRST_ABSOLUTE_TIME;
use crate::record::{RawField, Record, Value, write_text};

/// `first` is written into the first entry.
fn write_entries<'a>(
    fields: impl Iterator<Item = RawField<'a>>,
    riotbench: bool,
    first: impl FnOnce(&mut Vec<u8>),
    out: &mut Vec<u8>,
) {
    let mut first = Some(first);
    out.push(b'[');
    for field in fields {
        let (text, value) = match field.text() {
            Some(text) => (Some(text), Value::Null),
            None => match Value::decode(field.value) {
                Some(Value::Json(text)) => (Some(text.as_bytes()), Value::Null),
                None | Some(Value::Null) => continue,
                Some(value) => (None, value),
            },
        };
        out.extend_from_slice(if first.is_some() { b"{" } else { b",{" });
        first.take().into_iter().for_each(|first| first(out));
        out.extend_from_slice(b"\"n\":");
        write_text(field.name, out);
        let (label, end): (&[u8], &[u8]) = match (text, value) {
            (Some(_), _) => (if riotbench { b",\"sv\":" } else { b",\"vs\":" }, b"}"),
            (_, Value::Bool(_)) => (b",\"vb\":", b"}"),
            _ if riotbench => (b",\"v\":\"", b"\"}"),
            _ => (b",\"v\":", b"}"),
        };
        out.extend_from_slice(label);
        match text {
            Some(text) => write_text(text, out),
            None => value.write_json(out),
        }
        out.extend_from_slice(end);
    }
    out.push(b']');
}

/// `base_name` and `timestamp` become the pack's base name and time.
pub fn write_pack(record: &Record, out: &mut Vec<u8>) {
    let [name, millis] = record.raw_values(["base_name", "timestamp"]).map(|raw| raw.and_then(Value::decode));
    let name = name.filter(|name| matches!(name, Value::Text(_)));
    let seconds = millis.and_then(Value::number).map(|millis| millis / 1e3);
    let time = seconds.filter(|seconds| *seconds >= FIRST_ABSOLUTE_TIME).map(Value::Float);
    let is_base = |field: &RawField| {
        (name.is_some() && field.is("base_name")) || (time.is_some() && field.is("timestamp"))
    };
    let bases = |out: &mut Vec<u8>| {
        for (label, base) in [(b"\"bn\":", name), (b"\"bt\":", time)] {
            let Some(base) = base else { continue };
            out.extend_from_slice(label);
            base.write_json(out);
            out.push(b',');
        }
    };
    write_entries(record.raw_fields().filter(|field| !is_base(field)), false, bases, out);
}

pub fn write_riotbench(record: &Record, out: &mut Vec<u8>) -> Result<(), String> {
    let time = Value::Integer(record.number("timestamp")? as i64);
    time.write_json(out);
    out.extend_from_slice(b",{\"e\":");
    write_entries(record.raw_fields().filter(|field| !field.is("timestamp")), true, |_| {}, out);
    out.extend_from_slice(b",\"bt\":");
    time.write_json(out);
    out.push(b'}');
    Ok(())
}
