//! Resolves the entries of an RFC 8428 pack, and gathers those of one device and moment.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
};

use super::{
    Options,
    entry::{Entry, number},
};
use crate::{Record, RecordBuilder, Value};

/// Times below this are relative to now.
pub const FIRST_ABSOLUTE_TIME: f64 = (1 << 28) as f64;
const LAST_TIME: f64 = 1e15;
/// A base name or unit is bounded, because each record of a pack gets a copy.
const LONGEST_BASE: usize = 256;

struct Group<'a> {
    base_name: &'a str,
    time: f64,
    names: HashSet<Cow<'a, str>>,
    record: RecordBuilder,
}

impl<'a> Group<'a> {
    /// An entry wins over a later extra field of the same name.
    fn add(&mut self, name: Cow<'a, str>, value: Value) {
        if !self.names.contains(&name) {
            self.record.push(&name, value);
            self.names.insert(name);
        }
    }

    fn finish(mut self, now_millis: Option<i64>) -> Record {
        if !self.base_name.is_empty() {
            self.add("base_name".into(), Value::Text(self.base_name));
        }
        let millis = (self.time * 1e3).round() as i64;
        match now_millis {
            _ if self.time >= FIRST_ABSOLUTE_TIME => self.add("timestamp".into(), Value::Integer(millis)),
            Some(now) => self.add("timestamp".into(), Value::Integer(now + millis)),
            None if millis != 0 => self.add("time_offset".into(), Value::Integer(millis)),
            None => {}
        }
        self.record.finish()
    }
}

pub fn read(entries: &[Entry], options: Options, out: &mut Vec<Record>) -> Result<(), String> {
    let (mut base_name, mut base_unit, mut base_time, mut base_value, mut base_sum) =
        ("", None, 0.0, 0.0, 0.0);
    let (mut groups, mut group_of) = (Vec::<Group>::new(), HashMap::new());
    for entry in entries {
        if let Some(bases) = &entry.bases {
            base_name = bases.name.as_ref().map_or(base_name, |name| &name.0);
            base_unit = bases.unit.as_ref().or(base_unit);
            if base_name.len().max(base_unit.map_or(0, |unit| unit.0.len())) > LONGEST_BASE {
                return Err(format!("a base name or unit is longer than {LONGEST_BASE} bytes"));
            }
            (base_time, base_sum) = (bases.time.unwrap_or(base_time), bases.sum.unwrap_or(base_sum));
            if let Some(raw) = bases.value {
                base_value = number(raw).and_then(Value::number).ok_or("the base value is not a number")?;
            }
        }
        let (name, time) = (entry.name(), base_time + entry.t.unwrap_or_default());
        let (value, sum) = match (entry.value(base_value)?, entry.sum(base_sum)?) {
            (Some(value), sum) => (value, sum),
            (None, Some(sum)) => (sum, None),
            (None, None) => continue,
        };
        if time.abs() > LAST_TIME {
            return Err(format!("the time of `{name}` is out of range"));
        }
        // A name that comes again at one moment starts another record.
        let index = group_of.entry((base_name, time.to_bits())).or_insert(groups.len());
        if groups.get(*index).is_none_or(|group| group.names.contains(name)) {
            *index = groups.len();
            groups.push(Group { base_name, time, names: HashSet::new(), record: RecordBuilder::new(96) });
        }
        let group = &mut groups[*index];
        group.add(name.into(), value);
        sum.into_iter().for_each(|sum| group.add(format!("{name}_sum").into(), sum));
        match entry.u.as_ref().or(base_unit) {
            // Without a name, only its unit says what a reading is.
            Some(unit) if entry.n.is_none() => group.add("unit".into(), Value::Text(&unit.0)),
            Some(unit) if options.units => group.add(format!("{name}_unit").into(), Value::Text(&unit.0)),
            _ => {}
        }
    }
    if groups.is_empty() && !entries.is_empty() {
        return Err("the pack has no value".to_owned());
    }
    out.extend(groups.into_iter().map(|group| group.finish(options.now_millis)));
    Ok(())
}
