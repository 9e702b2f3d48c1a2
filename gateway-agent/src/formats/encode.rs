//! From records to text.

use weir_model::catalog::Encoding;

use super::senml;
use crate::record::{Record, Value};

/// Appends one row, without a line break. If it fails, it appends nothing.
pub fn write_row(encoding: &Encoding, record: &Record, out: &mut Vec<u8>) -> Result<(), String> {
    match encoding {
        Encoding::Jsonl => record.write_json(out),
        Encoding::Csv(columns) if columns.iter().all(|name| record.raw(name).is_none()) => {
            return Err("the record has none of the `columns`".to_owned());
        }
        Encoding::Csv(columns) => write_cells(columns.iter().map(|name| record.get(name)), out),
        Encoding::Senml => senml::write_pack(record, out),
        Encoding::RiotBench => senml::write_riotbench(record, out)?,
    }
    Ok(())
}

/// What a file or a request starts with.
pub fn header(encoding: &Encoding) -> Vec<u8> {
    let mut header = Vec::new();
    if let Encoding::Csv(columns) = encoding {
        write_cells(columns.iter().map(|name| Some(Value::Text(name))), &mut header);
        header.push(b'\n');
    }
    header
}

fn write_cells<'a>(cells: impl Iterator<Item = Option<Value<'a>>>, out: &mut Vec<u8>) {
    for (index, cell) in cells.enumerate() {
        out.extend((index > 0).then_some(b','));
        match cell {
            None | Some(Value::Null) => {}
            Some(Value::Text(text) | Value::Json(text)) if text.contains([',', '"', '\n', '\r']) => {
                out.extend(format!("\"{}\"", text.replace('"', "\"\"")).bytes())
            }
            Some(Value::Text(text)) => out.extend(text.bytes()),
            Some(other) => other.write_json(out),
        }
    }
}

#[cfg(test)]
mod tests {
    use weir_model::catalog::{Decoding, Format};

    use super::*;
    use crate::formats::{json, message::Message};

    #[test]
    fn what_a_sink_writes_a_source_reads_back() {
        let line = r#"{"id":"a, \"b\"\nc","t":-1.5,"n":7,"on":true,"timestamp":1700000000250}"#;
        let columns = ["id", "t", "n", "on", "timestamp"].map(String::from).into();
        let pairs = [
            (Encoding::Csv(columns), Format::Csv),
            (Encoding::Senml, Format::Senml),
            (Encoding::RiotBench, Format::Senml),
        ];
        for (encoding, format) in pairs {
            let (mut text, mut records) = (header(&encoding), Vec::new());
            write_row(&encoding, &json::parse(line).unwrap(), &mut text).unwrap();
            Message::new(text.into(), &Decoding { format, ..Default::default() }, None)
                .next(&mut records)
                .unwrap()
                .unwrap();
            assert_eq!(records[0].json(), line, "{encoding:?}");
        }
    }
}
