//! Writes records as text.

use weir_model::catalog::Encoding;

use super::{csv::looks_like_formula, senml};
use crate::{Record, Value};

/// Appends one row, without a line break. If it fails, it appends nothing.
pub fn write_row(encoding: &Encoding, record: &Record, out: &mut Vec<u8>) -> Result<(), String> {
    match encoding {
        Encoding::Jsonl => record.write_json(out),
        Encoding::Csv(columns) if columns.iter().all(|name| record.raw(name).is_none()) => {
            return Err("the record has none of the `columns`".to_owned());
        }
        Encoding::Csv(columns) => write_cells(columns.iter().map(|name| record.get(name)), out),
        Encoding::Senml => senml::write_pack(record, out)?,
        Encoding::RiotBench => senml::write_riotbench(record, out)?,
        #[cfg(feature = "influx")]
        Encoding::Influx(settings) => super::influx::write(settings, record, out)?,
        #[cfg(not(feature = "influx"))]
        Encoding::Influx(_) => return Err(super::LEFT_OUT.to_owned()),
    }
    Ok(())
}

/// Returns the record with the present time, if it lacks a time and the encoding would give it one.
pub fn stamped(encoding: &Encoding, record: &Record) -> Option<Record> {
    let Encoding::Influx(settings) = encoding else { return None };
    let lacks_time = matches!(record.get(&settings.time), None | Some(Value::Null));
    lacks_time.then(|| record.with(&[(&settings.time, Value::Text(&super::time::unique_now().to_string()))]))
}

/// Returns the header that a file or a request starts with. Only CSV has one.
pub fn header(encoding: &Encoding) -> Vec<u8> {
    let mut header = Vec::new();
    if let Encoding::Csv(columns) = encoding {
        write_cells(columns.iter().map(|name| Some(Value::Text(name))), &mut header);
        header.push(b'\n');
    }
    header
}

/// Every separator is quoted, since a reader may take any of them for the file's.
fn write_text(text: &str, out: &mut Vec<u8>) {
    if text.contains([',', ';', '|', '\t', '"', '\n', '\r']) {
        out.extend(format!("\"{}\"", text.replace('"', "\"\"")).bytes())
    } else {
        out.extend(text.bytes())
    }
}

fn write_cells<'a>(cells: impl Iterator<Item = Option<Value<'a>>>, out: &mut Vec<u8>) {
    for (index, cell) in cells.enumerate() {
        out.extend((index > 0).then_some(b','));
        match cell {
            None | Some(Value::Null) => {}
            Some(Value::Text(text)) if looks_like_formula(text.trim_start_matches('\'')) => {
                write_text(&format!("'{text}"), out)
            }
            Some(Value::Text(text) | Value::Json(text)) => write_text(text, out),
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
            Message::of_file(text.into(), &Decoding { format, ..Default::default() })
                .next(&mut records)
                .unwrap()
                .unwrap();
            assert_eq!(records[0].json(), line, "{encoding:?}");
        }
    }

    fn written(encoding: &Encoding, record: &Record) -> Result<String, String> {
        let mut text = header(encoding);
        write_row(encoding, record, &mut text).map(|()| String::from_utf8(text).unwrap())
    }

    fn first_record(text: &str, format: Format) -> Record {
        let (decoding, mut records) = (Decoding { format, units: true, ..Default::default() }, Vec::new());
        Message::of_file(text.to_owned().into(), &decoding).next(&mut records).unwrap().unwrap();
        records.remove(0)
    }

    #[test]
    fn text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers() {
        let line = r#"{"=a":"=1+1","b":"+49 30","c":"-5","d":"@x;=y","e":"'=z","f":-5,"g":-1.5,"h":"it's"}"#;
        let record = json::parse(line).unwrap();
        let text =
            written(&Encoding::Csv(record.fields().map(|(name, _)| name.into()).collect()), &record).unwrap();
        assert_eq!(text, "'=a,b,c,d,e,f,g,h\n'=1+1,'+49 30,'-5,\"'@x;=y\",''=z,-5,-1.5,it's");
        assert_eq!(first_record(&text, Format::Csv).json(), line);
    }

    #[test]
    fn a_senml_pack_has_legal_names_and_the_same_sensor_and_unit() {
        for pack in [
            r#"[{"bn":"urn:dev:1","u":"Cel","v":23.1}]"#,
            r#"[{"bn":"pump/","n":"flow","u":"l/s","v":3.5,"s":9.5}]"#,
        ] {
            assert_eq!(written(&Encoding::Senml, &first_record(pack, Format::Senml)).unwrap(), pack);
        }
        let of = |line: &str| written(&Encoding::Senml, &json::parse(line).unwrap());
        assert_eq!(
            of(r#"{"flow rate":1,"_x":2,"°C":3}"#).unwrap(),
            r#"[{"n":"flow_rate","v":1},{"n":"x_x","v":2},{"n":"x_C2_B0C","v":3}]"#
        );
        assert!(of(r#"{"a b":1,"a_b":2}"#).unwrap_err().contains("`a_b`"));
        assert!(of(r#"{"a":null}"#).unwrap_err().contains("no value"));
        let id = r#"[{"n":"iccid","v":89014103211118510720}]"#;
        assert_eq!(first_record(id, Format::Senml).json(), r#"{"iccid":89014103211118510720}"#);
    }
}
