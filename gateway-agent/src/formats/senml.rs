//! SenML: RIoTBench's rows, and the JSON packs of RFC 8428.

use std::{borrow::Cow, collections::HashMap};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::json::{Text, describe};
use crate::record::{Record, Value};

/// Times below this are relative to now, which a replayed file does not have.
const FIRST_ABSOLUTE_TIME: f64 = (1 << 28) as f64;

#[derive(Deserialize)]
struct Entry<'a> {
    #[serde(borrow)]
    n: Option<Text<'a>>,
    v: Option<&'a RawValue>,
    #[serde(alias = "sv", alias = "vd")]
    vs: Option<Text<'a>>,
    vb: Option<bool>,
    s: Option<f64>,
    t: Option<f64>,
    bn: Option<Text<'a>>,
    bt: Option<f64>,
    bv: Option<&'a RawValue>,
    bs: Option<f64>,
}

#[derive(Deserialize)]
struct RiotBenchRow<'a> {
    #[serde(borrow)]
    e: Vec<Entry<'a>>,
    /// In milliseconds.
    bt: Option<&'a RawValue>,
}

/// A RIoTBench row gives one record. A pack gives one for each base name and time in it.
pub fn parse(row: &str, out: &mut Vec<Record>) -> Result<(), String> {
    let not_senml = |error| format!("not SenML: {}", describe(&error));
    let row = row.trim();
    let (prefix, json) = row.split_once(',').filter(|_| !row.starts_with(['{', '['])).unwrap_or(("", row));
    if json.trim_start().starts_with('[') {
        return pack(&serde_json::from_str::<Vec<Entry>>(json).map_err(not_senml)?, out);
    }
    let RiotBenchRow { e: entries, bt } = serde_json::from_str(json).map_err(not_senml)?;
    let mut fields = Vec::with_capacity(entries.len() + 1);
    for entry in &entries {
        fields.push((entry.name(), entry.value(0.0, 0.0)?.unwrap_or(Value::Null)));
    }
    let time = bt.and_then(number).or_else(|| Value::parse_number(prefix));
    out.push(record(fields, [time.map(|time| ("timestamp", time))])?);
    Ok(())
}

/// RIoTBench writes numbers as strings.
fn number(raw: &RawValue) -> Option<Value<'static>> {
    Value::parse_number(raw.get().trim_matches(['"', ' ']))
}

impl Entry<'_> {
    fn name(&self) -> &str {
        self.n.as_ref().map_or("value", |name| &name.0)
    }

    fn value(&self, base_value: f64, base_sum: f64) -> Result<Option<Value<'_>>, String> {
        let invalid = || format!("the value of `{}` is not a number", self.name());
        let based = |value: f64, base: f64| {
            Some(value + base).filter(|sum| sum.is_finite()).map(Value::Float).ok_or_else(invalid)
        };
        Ok(Some(match self {
            Entry { v: Some(raw), .. } if base_value == 0.0 => number(raw).ok_or_else(invalid)?,
            Entry { v: Some(raw), .. } => {
                based(number(raw).and_then(Value::number).ok_or_else(invalid)?, base_value)?
            }
            Entry { vs: Some(text), .. } => Value::Text(&text.0),
            Entry { vb: Some(value), .. } => Value::Bool(*value),
            Entry { s: Some(sum), .. } => based(*sum, base_sum)?,
            _ => return Ok(None),
        }))
    }
}

type Fields<'a> = Vec<(&'a str, Value<'a>)>;

/// An entry wins over an extra field of the same name.
fn record<'a>(
    mut fields: Fields<'a>,
    extras: impl IntoIterator<Item = Option<(&'a str, Value<'a>)>>,
) -> Result<Record, String> {
    if let Some(name) = super::repeated_name(fields.iter().map(|(name, _)| *name)) {
        return Err(format!("the entry `{name}` appears twice"));
    }
    for extra in extras.into_iter().flatten() {
        if fields.iter().all(|(name, _)| *name != extra.0) {
            fields.push(extra);
        }
    }
    Ok(fields.into_iter().collect())
}

fn pack(entries: &[Entry], out: &mut Vec<Record>) -> Result<(), String> {
    let (mut base_name, mut base_time, mut base_value, mut base_sum) = (&Cow::Borrowed(""), 0.0, 0.0, 0.0);
    let mut groups: Vec<(&str, f64, Fields)> = Vec::new();
    let mut group_of = HashMap::new();
    for entry in entries {
        base_name = entry.bn.as_ref().map_or(base_name, |name| &name.0);
        base_time = entry.bt.unwrap_or(base_time);
        base_sum = entry.bs.unwrap_or(base_sum);
        if let Some(raw) = entry.bv {
            base_value = number(raw).and_then(Value::number).ok_or("the base value is not a number")?;
        }
        let Some(value) = entry.value(base_value, base_sum)? else { continue };
        let time = base_time + entry.t.unwrap_or_default();
        let mut index = *group_of.entry((base_name, time.to_bits())).or_insert(groups.len());
        // Without names, only the unit tells readings of one moment apart: each gets a record.
        if entry.n.is_none()
            && groups.get(index).is_some_and(|group| group.2.iter().any(|field| field.0 == "value"))
        {
            index = groups.len();
        }
        if index == groups.len() {
            groups.push((base_name, time, Vec::new()));
        }
        groups[index].2.push((entry.name(), value));
    }
    let to_record = |(base_name, time, fields): (_, f64, _)| {
        let time_field = if time >= FIRST_ABSOLUTE_TIME { "timestamp" } else { "time_offset" };
        let millis = (time != 0.0).then(|| (time_field, Value::Integer((time * 1e3).round() as i64)));
        record(fields, [(!str::is_empty(base_name)).then_some(("base_name", Value::Text(base_name))), millis])
    };
    out.extend(groups.into_iter().map(to_record).collect::<Result<Vec<_>, _>>()?);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(row: &str) -> Result<Vec<String>, String> {
        let mut records = Vec::new();
        parse(row, &mut records).map(|()| records.iter().map(Record::json).collect())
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
    fn a_bad_row_says_why() {
        assert!(parsed(r#"1,{"e":[{"n":"t","v":"warm"}]}"#).unwrap_err().contains("`t` is not a number"));
        assert!(parsed(r#"1,{"e":[{"n":"t","v":"1"},{"n":"t","v":"2"}]}"#).unwrap_err().contains("twice"));
        assert!(parsed("time,payload").unwrap_err().contains("not SenML"));
    }
}
