//! Writes a record as SenML, an entry for each field. SenML has no null, so such fields are left out.

use std::{borrow::Cow, collections::HashMap};

use super::pack::FIRST_ABSOLUTE_TIME;
use crate::{Record, Value, formats::repeated_name, write_text};

/// RFC 8428 allows letters, digits and these in a name, and only a letter or a digit at its start.
const PUNCTUATION: [char; 5] = ['-', ':', '.', '/', '_'];

/// Other characters become their bytes in hex, so that two sensors do not come to share a name.
fn legal_name(name: &str, is_start: bool) -> Cow<'_, str> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || PUNCTUATION.contains(&c);
    let needs_letter = is_start && !name.starts_with(|c: char| c.is_ascii_alphanumeric());
    if !needs_letter && name.chars().all(is_legal) {
        return name.into();
    }
    let piece = |byte: u8| match char::from(byte) {
        ' ' => "_".to_owned(),
        legal if is_legal(legal) => legal.to_string(),
        _ => format!("_{byte:02X}"),
    };
    needs_letter.then(|| "x".to_owned()).into_iter().chain(name.bytes().map(piece)).collect::<String>().into()
}

/// Writes a label, its value and a comma. A nested value becomes text.
fn write_label(label: &str, value: Value, out: &mut Vec<u8>) {
    write_text(label.as_bytes(), out);
    out.push(b':');
    match value {
        Value::Json(text) => write_text(text.as_bytes(), out),
        other => other.write_json(out),
    }
    out.push(b',');
}

/// Puts `end` in place of the last comma, if there is one.
fn close(end: &[u8], out: &mut Vec<u8>) {
    out.pop_if(|last| *last == b',');
    out.extend_from_slice(end);
}

/// Reverses the reading of a pack: `base_name` and `timestamp` become the base name and time, and
/// `NAME_unit`, `NAME_sum` and the `unit` of `value` join their entries.
pub fn write_pack(record: &Record, out: &mut Vec<u8>) -> Result<(), String> {
    let start = out.len();
    if write_plain_pack(record, out).is_some() {
        return Ok(());
    }
    out.truncate(start);
    write_any_pack(record, out)
}

fn is_absolute(time: &Value) -> bool {
    time.number().is_some_and(|millis| millis / 1e3 >= FIRST_ABSOLUTE_TIME)
}

/// This is a fast path for a record whose names are all legal, and which has no base name, unit or sum.
fn write_plain_pack(record: &Record, out: &mut Vec<u8>) -> Option<()> {
    let time = record.get("timestamp").filter(is_absolute).and_then(Value::number);
    out.extend_from_slice(b"[{");
    time.into_iter().for_each(|millis| write_label("bt", Value::Float(millis / 1e3), out));
    let first_entry = out.len();
    for field in record.raw_fields().filter(|field| time.is_none() || !field.is("timestamp")) {
        let name = field.name;
        let is_legal = |byte: &u8| matches!(byte, b'-'..=b':' | b'A'..=b'Z' | b'_' | b'a'..=b'z');
        let is_special = name.ends_with(b"unit") || name.ends_with(b"_sum") || name == b"base_name";
        (name.first()?.is_ascii_alphanumeric() && name.iter().all(is_legal) && !is_special).then_some(())?;
        let entry = out.len();
        out.extend_from_slice(b"\"n\":\"");
        out.extend_from_slice(name);
        if let Some(text) = field.text() {
            out.extend_from_slice(b"\",\"vs\":");
            write_text(text, out);
        } else {
            match Value::decode(field.value)? {
                Value::Null => {
                    out.truncate(entry);
                    continue;
                }
                number @ (Value::Integer(_) | Value::Float(_)) => {
                    out.extend_from_slice(b"\",\"v\":");
                    number.write_json(out);
                }
                _ => return None,
            }
        }
        out.extend_from_slice(b"},{");
    }
    (out.len() > first_entry).then(|| {
        out.truncate(out.len() - 2);
        out.push(b']');
    })
}

fn write_any_pack(record: &Record, out: &mut Vec<u8>) -> Result<(), String> {
    let present = || record.fields().filter(|(_, value)| *value != Value::Null);
    let mut fields: HashMap<&str, Value> = present().collect();
    let mut take = |name: &str, fits: fn(&Value) -> bool| {
        fields.get(name).copied().filter(fits).inspect(|_| _ = fields.remove(name))
    };
    let is_text = |value: &Value| matches!(value, Value::Text(text) if !text.is_empty());
    let base = take("base_name", is_text).map(Value::key);
    let base = base.as_deref().map(|name| legal_name(name, true));
    let time = take("timestamp", is_absolute);
    let mut entries = Vec::new();
    for (name, value) in present().filter(|(name, _)| !name.ends_with("unit") && !name.ends_with("_sum")) {
        if take(name, |_| true).is_some() {
            let unit = take(&format!("{name}_unit"), is_text);
            let unit = unit.or_else(|| (name == "value").then(|| take("unit", is_text))?);
            entries.push((
                name,
                value,
                unit,
                take(&format!("{name}_sum"), |sum| matches!(sum, Value::Float(_))),
            ));
        }
    }
    entries.extend(
        present()
            .filter(|(name, _)| fields.contains_key(name))
            .map(|(name, value)| (name, value, None, None)),
    );
    let is_whole_name = base.as_ref().is_some_and(|base| !base.ends_with(PUNCTUATION));
    let name_of =
        |name| if name == "value" && is_whole_name { "".into() } else { legal_name(name, base.is_none()) };
    let names: Vec<Cow<str>> = entries.iter().map(|(name, ..)| name_of(*name)).collect();
    if let Some(name) = repeated_name(names.iter().map(AsRef::as_ref)) {
        return Err(format!("two fields would be `{name}` in SenML; rename one"));
    }
    if entries.is_empty() {
        return Err("the record has no value for a SenML pack".to_owned());
    }
    let mut bases = [
        base.as_deref().map(Value::Text),
        time.and_then(Value::number).map(|millis| Value::Float(millis / 1e3)),
    ];
    out.push(b'[');
    for (name, (_, value, unit, sum)) in names.iter().zip(entries) {
        let label = match value {
            Value::Text(_) | Value::Json(_) => "vs",
            Value::Bool(_) => "vb",
            _ => "v",
        };
        let ([base, time], name) =
            (std::mem::take(&mut bases), (!name.is_empty()).then_some(Value::Text(name)));
        out.push(b'{');
        for (label, value) in
            [("bn", base), ("bt", time), ("n", name), ("u", unit), (label, Some(value)), ("s", sum)]
        {
            value.into_iter().for_each(|value| write_label(label, value, out));
        }
        close(b"},", out);
    }
    close(b"]", out);
    Ok(())
}

pub fn write_riotbench(record: &Record, out: &mut Vec<u8>) -> Result<(), String> {
    let time = Value::Integer(record.number("timestamp")? as i64);
    time.write_json(out);
    out.extend_from_slice(b",{\"e\":[");
    for field in record.raw_fields().filter(|field| !field.is("timestamp")) {
        let Some(value) = Value::decode(field.value).filter(|value| *value != Value::Null) else { continue };
        out.extend_from_slice(b"{\"n\":");
        write_text(field.name, out);
        out.push(b',');
        match value {
            Value::Text(_) | Value::Json(_) => write_label("sv", value, out),
            Value::Bool(_) => write_label("vb", value, out),
            number => {
                out.extend_from_slice(b"\"v\":\"");
                number.write_json(out);
                out.push(b'"');
            }
        }
        close(b"},", out);
    }
    close(b"],\"bt\":", out);
    time.write_json(out);
    out.push(b'}');
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fast_path_writes_what_the_general_one_does() {
        let names = ["a", "value", "timestamp", "base_name", "a_unit", "unit", "a_sum", "_a", "a b", "é", ""];
        let values = [
            Value::Null,
            Value::Integer(1_700_000_000_123),
            Value::Float(0.5),
            Value::Text("\"x"),
            Value::Bool(true),
        ];
        let fields = || names.iter().flat_map(|name| values.map(|value| (*name, value)));
        let mut plain = 0;
        for (first, second) in
            fields().flat_map(|first| fields().map(move |second| (first, second))).filter(|(a, b)| a.0 != b.0)
        {
            let (record, mut fast, mut general) =
                (Record::from_iter([first, second]), Vec::new(), Vec::new());
            assert_eq!(write_pack(&record, &mut fast), write_any_pack(&record, &mut general));
            assert_eq!(String::from_utf8(fast), String::from_utf8(general));
            plain += usize::from(write_plain_pack(&record, &mut Vec::new()).is_some());
        }
        assert!(plain > 50, "{plain}");
    }
}
