//! Divides events among replicas, and finds the key that has too many of them for that to help.

use hashbrown::HashMap;
use weir_model::pipeline::replicas::Division;
use weir_operators::api::state::{key_group, key_hash, texts_of, write_key};

use crate::stream::event::Event;

/// This many events tell a key's share to within a tenth.
const SAMPLES: u32 = 256;
/// One event in this many is sampled, unless events are slow to handle.
const SAMPLE_EVERY: u64 = 32;

fn scatter(event: &Event) -> u64 {
    key_hash(&event.cause().receipt().to_le_bytes())
}

fn key_of(fields: &[String], event: &Event, key: &mut Vec<u8>) -> Result<(), String> {
    write_key(fields, &event.record, key)
        .or_else(|reason| write_key(fields, &event.record.revealing(fields).ok_or(reason)?, key))
}

/// Events that lack the key all go to one replica, which keeps their order or rejects them. `key` is only a buffer.
pub fn group_of(division: &Division, event: &Event, key: &mut Vec<u8>) -> u32 {
    match division {
        Division::ByKey(fields) => key_of(fields, event, key).map_or(0, |()| key_group(key_hash(key))),
        Division::Evenly => key_group(scatter(event)),
    }
}

#[derive(Default)]
pub struct HotKey {
    counts: HashMap<Vec<u8>, u32>,
    samples: u32,
    /// This is the commonest key of the last samples, with its share. It is empty for events that lack the key.
    pub found: (String, f64),
}

impl HotKey {
    pub fn sample(&mut self, fields: &[String], event: &Event, is_slow: bool) {
        if !is_slow && !scatter(event).is_multiple_of(SAMPLE_EVERY) {
            return;
        }
        let mut key = Vec::new();
        key_of(fields, event, &mut key).unwrap_or_else(|_| key.clear());
        key.truncate(200);
        *self.counts.entry(key).or_default() += 1;
        self.samples += 1;
        if self.samples == SAMPLES {
            let (key, count) = self.counts.drain().max_by_key(|(_, count)| *count).unwrap_or_default();
            (self.found, self.samples) =
                ((texts_of(&key).join(", "), f64::from(count) / f64::from(SAMPLES)), 0);
        }
    }
}
