//! Writes a record as SenML, an entry for each field. SenML has no null, so such fields are left out.

use super::pack::FIRST_ABSOLUTE_TIME;
use crate::record::{Record, Value};

fn write_entry(name: &str, value: Value, riotbench: bool, out: &mut Vec<u8>) {
    out.extend(b"\"n\":");
    Value::Text(name).write_json(out);
    let (label, value, end): (&[u8], _, &[u8]) = match value {
        Value::Text(text) | Value::Json(text) => {
            (if riotbench { b",\"sv\":" } else { b",\"vs\":" }, Value::Text(text), b"}")
        }
        Value::Bool(_) => (b",\"vb\":", value, b"}"),
        _ if riotbench => (b",\"v\":\"", value, b"\"}"),
        _ => (b",\"v\":", value, b"}"),
    };
    out.extend(label);
    value.write_json(out);
    out.extend(end);
}

/// `base_name` and `timestamp` become the pack's base name and time.
pub fn write_pack(record: &Record, out: &mut Vec<u8>) {
    let base_name = record.get("base_name").filter(|name| matches!(name, Value::Text(_)));
    let seconds = record.get("timestamp").and_then(Value::number).map(|millis| millis / 1e3);
    let base_time = seconds.filter(|seconds| *seconds >= FIRST_ABSOLUTE_TIME).map(Value::Float);
    let is_base =
        |name| (name == "base_name" && base_name.is_some()) || (name == "timestamp" && base_time.is_some());
    out.push(b'[');
    for (index, (name, value)) in
        record.fields().filter(|(name, value)| *value != Value::Null && !is_base(*name)).enumerate()
    {
        out.extend(if index == 0 { &b"{"[..] } else { b",{" });
        for (label, base) in [(b"\"bn\":", base_name), (b"\"bt\":", base_time)] {
            if let Some(base) = base.filter(|_| index == 0) {
                out.extend(label);
                base.write_json(out);
                out.push(b',');
            }
        }
        write_entry(name, value, false, out);
    }
    out.push(b']');
}

pub fn write_riotbench(record: &Record, out: &mut Vec<u8>) -> Result<(), String> {
    let time = Value::Integer(record.number("timestamp")? as i64);
    time.write_json(out);
    out.extend(b",{\"e\":[");
    for (index, (name, value)) in
        record.fields().filter(|(name, value)| *value != Value::Null && *name != "timestamp").enumerate()
    {
        out.extend(if index == 0 { &b"{"[..] } else { b",{" });
        write_entry(name, value, true, out);
    }
    out.extend(b"],\"bt\":");
    time.write_json(out);
    out.push(b'}');
    Ok(())
}
