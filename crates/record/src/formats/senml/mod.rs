//! SenML: RIoTBench's rows, and the JSON packs of RFC 8428.

mod entry;
mod pack;
mod plain_row;
mod write;

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::json::{describe, with_gaps};
use crate::{Record, RecordBuilder, Value};
use entry::{Entry, number};
pub(super) use plain_row::teach;
pub use write::{write_pack, write_riotbench};

/// An entry takes far more memory than the three bytes in which it can be written.
const MOST_ENTRIES: usize = 65_536;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// If this is set, each entry's unit is kept as `NAME_unit`.
    pub units: bool,
    /// Relative times count from this moment. A file that is replayed has none.
    pub now_millis: Option<i64>,
}

#[derive(Deserialize)]
struct RiotBenchRow<'a> {
    #[serde(borrow)]
    e: Vec<Entry<'a>>,
    /// The base time is in milliseconds.
    bt: Option<&'a RawValue>,
}

/// A RIoTBench row gives one record. A pack gives one for each base name and time in it.
pub fn parse(row: &str, options: Options, out: &mut Vec<Record>) -> Result<(), String> {
    parse_strictly(row, options, out).or_else(|reason| match with_gaps(row) {
        Cow::Owned(mended) => parse_strictly(&mended, options, out),
        Cow::Borrowed(_) => Err(reason),
    })
}

fn parse_strictly(row: &str, options: Options, out: &mut Vec<Record>) -> Result<(), String> {
    let row = row.trim();
    if row.len() > 3 * MOST_ENTRIES && memchr::memchr_iter(b'{', row.as_bytes()).count() > MOST_ENTRIES {
        return Err(format!("it has more than {MOST_ENTRIES} entries"));
    }
    let (prefix, json) = row.split_once(',').filter(|_| !row.starts_with(['{', '['])).unwrap_or(("", row));
    if json.trim_start().starts_with('[') {
        return pack::read(&serde_json::from_str::<Vec<Entry>>(json).map_err(not_senml)?, options, out);
    }
    let plain = if options.units { None } else { plain_row::parse(json) };
    out.push(plain.map_or_else(|| parse_any_row(prefix, json, options.units), Ok)?);
    Ok(())
}

fn not_senml(error: serde_json::Error) -> String {
    format!("not SenML: {}", describe(&error))
}

fn parse_any_row(prefix: &str, json: &str, units: bool) -> Result<Record, String> {
    let RiotBenchRow { e: entries, bt } = serde_json::from_str(json).map_err(not_senml)?;
    if let Some(name) = super::repeated_name(entries.iter().map(Entry::name)) {
        return Err(format!("the entry `{name}` appears twice"));
    }
    let is_taken = |name: &str| entries.iter().any(|entry| entry.name() == name);
    let mut record = RecordBuilder::new(json.len() / 2 + 32);
    for entry in &entries {
        record.push(entry.name(), entry.value(0.0)?.or(entry.sum(0.0)?).unwrap_or(Value::Null));
        if let Some(unit) = entry.u.as_ref().filter(|_| units) {
            let name = format!("{}_unit", entry.name());
            (!is_taken(&name)).then(|| record.push(&name, Value::Text(&unit.0)));
        }
    }
    let time = bt.and_then(number).or_else(|| Value::parse_number(prefix));
    time.filter(|_| !is_taken("timestamp")).into_iter().for_each(|time| record.push("timestamp", time));
    Ok(record.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed_with(row: &str, options: Options) -> Result<Vec<String>, String> {
        let mut records = Vec::new();
        parse(row, options, &mut records).map(|()| records.iter().map(Record::json).collect())
    }

    fn parsed(row: &str) -> Result<Vec<String>, String> {
        parsed_with(row, Options::default())
    }

    #[test]
    fn a_riotbench_row_has_a_field_per_entry_and_numbers_as_numbers() {
        let row = r#"1700000000000,{"e":[{"u":"string","n":"id","sv":"0042"},{"v":"21.5","n":"t"},{"v":"-1","n":"light"}],"bt":1700000000000}"#;
        assert_eq!(parsed(row).unwrap(), [r#"{"id":"0042","t":21.5,"light":-1,"timestamp":1700000000000}"#]);
    }

    #[test]
    fn base_fields_of_a_pack_carry_forward() {
        let pack = r#"[{"bn":"pump/","bt":1700000000,"bv":100,"n":"rpm","v":5},{"n":"on","vb":true},{"n":"rpm","t":1.5,"v":7}]"#;
        let expected = [
            r#"{"rpm":105.0,"on":true,"base_name":"pump/","timestamp":1700000000000}"#,
            r#"{"rpm":107.0,"base_name":"pump/","timestamp":1700000001500}"#,
        ];
        assert_eq!(parsed(pack).unwrap(), expected);
    }

    #[test]
    fn nothing_that_tells_readings_apart_is_dropped() {
        let pack = r#"[{"bn":"m","bu":"W","bs":10,"v":5,"s":2},{"u":"V","v":230},{"n":"a","v":1,"x":[]},{"n":"a","v":2}]"#;
        let expected = [
            r#"{"value":5,"value_sum":12.0,"unit":"W","base_name":"m"}"#,
            r#"{"value":230,"unit":"V","a":1,"base_name":"m"}"#,
            r#"{"a":2,"base_name":"m"}"#,
        ];
        assert_eq!(parsed(pack).unwrap(), expected);
    }

    #[test]
    fn a_relative_time_counts_from_arrival_where_there_is_one() {
        let pack = r#"[{"bu":"Cel","n":"t","t":-2,"v":1},{"n":"t","u":"K","v":2}]"#;
        assert_eq!(parsed(pack).unwrap(), [r#"{"t":1,"time_offset":-2000}"#, r#"{"t":2}"#]);
        assert_eq!(
            parsed_with(pack, Options { units: true, now_millis: Some(1_700_000_005_000) }).unwrap(),
            [
                r#"{"t":1,"t_unit":"Cel","timestamp":1700000003000}"#,
                r#"{"t":2,"t_unit":"K","timestamp":1700000005000}"#
            ]
        );
    }

    #[test]
    fn a_bad_row_says_why() {
        for (row, words) in [
            (r#"1,{"e":[{"n":"t","v":"warm"}]}"#, "`t` is not a number"),
            (r#"1,{"e":[{"n":"t","v":"1"},{"n":"t","v":"2"}]}"#, "twice"),
            ("time,payload", "not SenML"),
            (r#"[{"n":"t","v":1,"scale_":10}]"#, "`scale_` must be understood"),
            (r#"[{"bver":11,"n":"t","v":1}]"#, "version 11"),
            (r#"[{"n":"t","v":1,"vs":"a"}]"#, "more than one value"),
            (r#"[{"n":"t"}]"#, "no value"),
            (r#"[{"n":"t","v":1,"t":1e300}]"#, "time"),
        ] {
            assert!(parsed(row).unwrap_err().contains(words), "{row}: {:?}", parsed(row));
        }
    }
}
