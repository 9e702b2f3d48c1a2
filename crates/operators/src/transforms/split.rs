//! Splits a record into parts, and puts them together again.

use bytes::Bytes;
use prost::Message;
use serde_json::value::RawValue;
use smallvec::SmallVec;
use weir_model::catalog::{JoinTimeout, Split};
use weir_record::{RawField, Record, RecordBuilder, Value, formats::json};
use xxhash_rust::xxh3::xxh3_64;

use super::keyed::{Keyed, state_is_in};
use crate::api::{Input, Operator, Out, clock::Nanos, stored_rank};

pub const FIELD: &str = "field";
pub const VALUE: &str = "value";
/// These fields hold the id that a record's parts share, their number, and an item's index in its list.
const ID: &str = "_split";
const PARTS: &str = "_parts";
const ITEM: &str = "_item";
/// The total is bounded because each part repeats the rest of its record.
const MOST_BYTES_OF_PARTS: usize = 16 << 20;

fn is_of_a_part(field: &RawField) -> bool {
    [FIELD, VALUE, ID, PARTS, ITEM].iter().any(|name| field.is(name))
}

/// Returns the fields that all parts of `record` have in common.
fn stem(record: &Record, taken: &[String], parts: usize, out: &Out) -> Result<Record, String> {
    let mut stem = RecordBuilder::new(record.0.len() + 32);
    // The id has 53 bits, so that it passes through any language's JSON unchanged.
    let id = (out.cause.origin ^ out.cause.offset.wrapping_mul(0x9e37_79b9_7f4a_7c15)) >> 11;
    stem.push(ID, Value::Integer(id as i64));
    stem.push(PARTS, Value::Integer(parts as i64));
    for field in record.raw_fields().filter(|field| !field.is_among(taken)) {
        if is_of_a_part(&field) {
            let name = String::from_utf8_lossy(field.name);
            return Err(format!("its field `{name}` would be overwritten; rename it first"));
        }
        stem.copy(field);
    }
    let stem = stem.finish();
    if (stem.0.len() + 128) * parts > MOST_BYTES_OF_PARTS {
        return Err("its parts would take more than 16 MiB".to_owned());
    }
    Ok(stem)
}

impl Operator for Split {
    fn process(&mut self, Input { record, .. }: &Input, out: &mut Out) -> Result<(), String> {
        match &*self {
            Split::Fields(names) => {
                let mut values: SmallVec<[_; 8]> = smallvec::smallvec![None; names.len()];
                for field in record.raw_fields() {
                    names
                        .iter()
                        .position(|name| field.is(name))
                        .into_iter()
                        .for_each(|index| values[index] = Some(field.value));
                }
                if values.iter().all(Option::is_none) {
                    return Err("the record has none of the `fields`".to_owned());
                }
                let stem = stem(record, names, names.len(), out)?;
                for (name, value) in names.iter().zip(values) {
                    let mut part = RecordBuilder::new(stem.0.len() + 64);
                    part.push(FIELD, Value::Text(name));
                    match value {
                        Some(value) => part.push_raw(VALUE, value),
                        None => part.push(VALUE, Value::Null),
                    }
                    part.copy_all(&stem);
                    out.push(part.finish());
                }
            }
            Split::List(name) => {
                let not_a_list = || format!("the field `{name}` is not a list");
                let Value::Json(list) = record.require(name)? else { return Err(not_a_list()) };
                let items: Vec<&RawValue> = serde_json::from_str(list).map_err(|_| not_a_list())?;
                let stem = stem(record, std::slice::from_ref(name), items.len(), out)?;
                let part = |(index, item): (usize, &RawValue)| {
                    let mut part = RecordBuilder::new(stem.0.len() + 64);
                    part.push(FIELD, Value::Text(name));
                    json::push(&mut part, VALUE, item).map_err(|_| not_a_list())?;
                    part.push(ITEM, Value::Integer(index as i64));
                    part.copy_all(&stem);
                    Ok::<_, String>(part.finish())
                };
                let parts: Vec<Record> = items.into_iter().enumerate().map(part).collect::<Result<_, _>>()?;
                parts.into_iter().for_each(|part| out.push(part));
            }
        }
        Ok(())
    }
}

#[derive(Message)]
struct Gathered {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    parts: Vec<Bytes>,
    #[prost(uint32, tag = "2")]
    priority: u32,
}

pub struct Rejoin {
    emit_incomplete: bool,
    waiting: Keyed<Gathered>,
}

impl Rejoin {
    pub fn new(patience: &JoinTimeout) -> Rejoin {
        Rejoin {
            emit_incomplete: patience.emit_incomplete,
            waiting: Keyed::new(patience.max_keys, Some(patience.within_seconds)),
        }
    }
}

impl Gathered {
    /// Puts the parts together. Fields that were not split come from the part that arrived first.
    fn merge(self) -> Record {
        let parts: SmallVec<[Record; 8]> = self.parts.into_iter().map(Record).collect();
        let Some(first) = parts.first() else { return Record::from_iter([]) };
        let (mut values, is_list) = (SmallVec::<[_; 8]>::new(), first.raw(ITEM).is_some());
        for part in &parts {
            let ([name, value], item) =
                (part.raw_values([FIELD, VALUE]), is_list.then(|| part.get(ITEM)).flatten());
            let (Some(Value::Text(name)), Some(value)) = (name.and_then(Value::decode), value) else {
                continue;
            };
            values.push((name, value, item.and_then(Value::number)));
        }
        let mut whole = RecordBuilder::new(first.0.len() + 32 * parts.len());
        let stays =
            |field: &RawField| !is_of_a_part(field) && values.iter().all(|(name, ..)| !field.is(name));
        first.raw_fields().filter(stays).for_each(|field| whole.copy(field));
        if let Some(&(name, _, Some(_))) = values.first() {
            values.sort_by_key(|(.., item)| item.map(|item| item as i64));
            let mut list = vec![b'['];
            for item in values.iter().filter_map(|(_, value, _)| Value::decode(value)) {
                list.extend((list.len() > 1).then_some(b','));
                item.write_json(&mut list);
            }
            whole.push(name, Value::Json(&format!("{}]", String::from_utf8_lossy(&list))));
        } else {
            let is_first =
                |index: &usize| values[..*index].iter().all(|(name, ..)| *name != values[*index].0);
            (0..values.len())
                .filter(is_first)
                .for_each(|index| whole.push_raw(values[index].0, values[index].1));
        }
        whole.finish()
    }
}

impl Operator for Rejoin {
    fn process(&mut self, Input { record, time, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let (id, parts) = match record.raw_values([ID, PARTS, FIELD, VALUE]) {
            [Some(id), Some(parts), Some(_), Some(_)] => (id, Value::decode(parts).and_then(Value::number)),
            _ => (&[][..], None),
        };
        let parts = parts.ok_or("it is not a part from a `split`; to join streams, set `key`")?;
        let gathered = self.waiting.touch(id, *time)?;
        let priority = out.cause.priority as u32;
        gathered.priority =
            if gathered.parts.is_empty() { priority } else { gathered.priority.min(priority) };
        if gathered.parts.len() as f64 + 1.0 < parts.min(MOST_BYTES_OF_PARTS as f64 / 128.0) {
            gathered.parts.reserve_exact((parts as usize).min(16).saturating_sub(gathered.parts.len()));
            gathered.parts.push(record.detached());
        } else if let Some((_, mut gathered)) = self.waiting.take(id) {
            gathered.parts.push(record.0.clone());
            out.push_as(stored_rank(gathered.priority), gathered.merge());
        }
        Ok(())
    }

    fn on_timer(&mut self, time: Nanos, out: &mut Out) {
        let Some((id, gathered)) = self.waiting.take_silent(time) else { return };
        let parts = gathered.parts.iter().fold(0, |all, part| all ^ xxh3_64(part));
        out.given_up_on((xxh3_64(&id) ^ parts, gathered.parts.len() as u64));
        match self.emit_incomplete {
            true => out.push_as(stored_rank(gathered.priority), gathered.merge()),
            false => out.reject("its other parts did not come in time".to_owned(), gathered.merge()),
        }
    }

    state_is_in!(waiting);
}
