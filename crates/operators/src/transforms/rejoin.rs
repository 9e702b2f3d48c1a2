//! Puts the parts of a split together again, which is what a `join` without a key does.

use bytes::Bytes;
use prost::Message;
use smallvec::SmallVec;
use weir_model::catalog::Settings;
use weir_proto::v1 as pb;
use weir_record::{Record, RecordBuilder, Value, text_of};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    api::{Build, BuildArgs, BuiltOperator, Input, Operator, Out, clock::Nanos, state::State, stored_rank},
    transforms::{
        keyed::{Kept, Keyed, convert},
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
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(Rejoin::new(self, &args.context.store)))
    }

    fn upgrade(&self, state: &[u8], store: &State) -> anyhow::Result<Vec<u8>> {
        convert::upgrade::<Gathered>(state, store, 0, |_| {}).map(|()| Vec::new())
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
    /// A record's parts mostly come in a row, so they gather here, and wait in the table only if the row breaks.
    latest: Latest,
}

#[derive(Default)]
struct Latest {
    id: Vec<u8>,
    parts: Vec<Record>,
    priority: u32,
    time: Nanos,
}

impl Rejoin {
    fn new(patience: &JoinTimeout, store: &State) -> Rejoin {
        Rejoin {
            emit_incomplete: patience.emit_incomplete,
            waiting: Keyed::new(store, 0, patience.max_keys, Some(patience.within_seconds)),
            latest: Latest::default(),
        }
    }

    fn put_latest_away(&mut self) {
        let Latest { id, parts, priority, time } = &mut self.latest;
        if !parts.is_empty() {
            let parts = parts.drain(..).map(|part| part.to_shared()).collect();
            self.waiting.put(id, Gathered { parts, priority: *priority }, *time);
        }
    }
}

impl Kept for Gathered {}

impl Gathered {
    fn merge(&self) -> Record {
        merge(&self.parts.iter().map(|part| Record::from_bytes(part)).collect::<SmallVec<[_; 8]>>())
    }
}

/// Puts the parts together. Fields that were not split come from the part that arrived first.
fn merge(parts: &[Record]) -> Record {
    let Some(first) = parts.first() else { return Record::from_iter([]) };
    let (mut values, is_list) = (SmallVec::<[_; 8]>::new(), first.raw_value(ITEM).is_some());
    for part in parts {
        let ([name, value], item) =
            (part.raw_values([FIELD, VALUE]), is_list.then(|| part.get(ITEM)).flatten());
        let (Some(name), Some(value)) = (name.and_then(text_of), value) else { continue };
        values.push((name, value, item.and_then(Value::number)));
    }
    let (mut whole, values) = (RecordBuilder::new(first.size() + 32 * parts.len()), values.as_mut_slice());
    for field in first.raw_fields() {
        if !is_of_a_part(&field) && values.iter().all(|(name, ..)| *name != field.name) {
            whole.copy(field);
        }
    }
    if let Some(&(name, _, Some(_))) = values.first() {
        values.sort_by_key(|(.., item)| item.map(|item| item as i64));
        let mut list = vec![b'['];
        for item in values.iter().filter_map(|(_, value, _)| Value::decode(value)) {
            list.extend((list.len() > 1).then_some(b','));
            item.write_json(&mut list);
        }
        let list = format!("{}]", String::from_utf8_lossy(&list));
        whole.push(&String::from_utf8_lossy(name), Value::Json(&list));
    } else {
        let is_first = |index: &usize| values[..*index].iter().all(|(name, ..)| *name != values[*index].0);
        (0..values.len()).filter(is_first).for_each(|index| whole.push_raw(values[index].0, values[index].1));
    }
    // A nested field goes back into the object that it was taken from.
    let paths = values.iter().filter(|(name, ..)| name.contains(&b'.'));
    paths.filter_map(|(name, ..)| std::str::from_utf8(name).ok()).fold(whole.finish(), |whole, path| {
        let is_own = |field: &weir_record::RawField| field.is(path);
        let value = whole.raw_fields().find(is_own).and_then(|field| Value::decode(field.value));
        value.map(|value| whole.without(path).with(&[(path, value)])).unwrap_or(whole)
    })
}

impl Operator for Rejoin {
    fn process(&mut self, Input { record, time, .. }: &Input, out: &mut Out) -> Result<(), String> {
        let (id, parts) = match record.raw_values([ID, PARTS, FIELD, VALUE]) {
            [Some(id), Some(parts), Some(_), Some(_)] => (id, Value::decode(parts).and_then(Value::number)),
            _ => (&[][..], None),
        };
        let parts = parts.ok_or("it is not a part from a `split`; to join streams, set `key`")?;
        let (parts, priority) = (parts.min(MOST_BYTES_OF_PARTS as f64 / 128.0), out.cause.priority as u32);
        if self.latest.parts.is_empty() || self.latest.id != id {
            self.put_latest_away();
            self.latest.priority = priority;
            id.clone_into(&mut self.latest.id);
        }
        if !self.latest.parts.is_empty() || (!self.waiting.is_full() && self.waiting.get(id)?.is_none()) {
            let latest = &mut self.latest;
            (latest.priority, latest.time) = (latest.priority.min(priority), *time);
            latest.parts.push((*record).clone());
            if latest.parts.len() as f64 >= parts {
                out.push_as(stored_rank(latest.priority), merge(&latest.parts));
                latest.parts.clear();
            }
            return Ok(());
        }
        let gathered = self.waiting.touch(id, *time)?;
        gathered.priority =
            if gathered.parts.is_empty() { priority } else { gathered.priority.min(priority) };
        if gathered.parts.len() as f64 + 1.0 < parts {
            gathered.parts.push(record.to_shared());
        } else if let Some(mut gathered) = self.waiting.take(id)? {
            gathered.parts.push(record.to_shared());
            out.push_as(stored_rank(gathered.priority), gathered.merge());
        }
        Ok(())
    }

    fn on_timer(&mut self, time: Nanos, out: &mut Out) -> bool {
        let Some((id, gathered)) = self.waiting.take_silent(time) else { return false };
        let parts = gathered.parts.iter().fold(0, |all, part| all ^ xxh3_64(part));
        out.given_up_on((xxh3_64(&id) ^ parts, gathered.parts.len() as u64));
        match self.emit_incomplete {
            true => out.push_as(stored_rank(gathered.priority), gathered.merge()),
            false => out.reject("its other parts did not come in time".to_owned(), gathered.merge()),
        }
        true
    }

    fn flush(&mut self, _: &mut Out) -> anyhow::Result<()> {
        self.put_latest_away();
        Ok(())
    }

    fn next_timer(&self) -> Option<Nanos> {
        self.waiting.next_timer()
    }

    fn state(&mut self) -> Vec<u8> {
        self.put_latest_away();
        self.waiting.save();
        Vec::new()
    }

    fn restore(&mut self, _: &[u8]) -> anyhow::Result<()> {
        self.waiting.reload(false);
        Ok(())
    }

    fn tend(&mut self) -> u64 {
        self.waiting.tend()
    }

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        self.waiting.show(query, |gathered| {
            let so_far = serde_json::from_str::<serde_json::Value>(&gathered.merge().json()).ok();
            serde_json::json!({"parts": gathered.parts.len(), "record": so_far})
        })
    }
}
