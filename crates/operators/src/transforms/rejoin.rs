//! Puts the parts of a split together again, which is what a `join` without a key does.

use bytes::Bytes;
use prost::Message;
use smallvec::SmallVec;
use weir_model::catalog::Settings;
use weir_record::{RawField, Record, RecordBuilder, Value};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    api::{Build, BuildArgs, BuiltOperator, Input, Operator, Out, clock::Nanos, stored_rank},
    transforms::{
        keyed::{Keyed, state_is_in},
        split::{FIELD, ID, ITEM, MOST_BYTES_OF_PARTS, PARTS, VALUE, is_of_a_part},
    },
};

/// These settings say how long records wait for their partners, and what happens to them after that.
#[derive(Clone, Debug, PartialEq)]
pub struct JoinTimeout {
    pub within_seconds: f64,
    pub max_keys: u64,
    /// If this is set, incomplete records are emitted instead of becoming dead letters.
    pub emit_incomplete: bool,
}

impl Settings for JoinTimeout {
    fn has_state(&self) -> bool {
        true
    }

    fn timeout_seconds(&self) -> Option<f64> {
        Some(self.within_seconds)
    }

    fn takes_instances(&self) -> bool {
        false
    }
}

impl Build for JoinTimeout {
    fn build(&self, _: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(Rejoin::new(self)))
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
