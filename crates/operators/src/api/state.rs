//! The store in which an operator keeps a value for each key. The worker owns it, and saves, moves and divides it.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use weir_record::Record;
use xxhash_rust::xxh3::xxh3_64;

use super::clock::Nanos;

/// A key's group is this many of the top bits of its hash. That is part of the stored format.
pub const GROUP_BITS: u32 = weir_model::pipeline::replicas::KEY_GROUPS.ilog2();
/// An operator may keep values of this many kinds apart.
pub const TABLES: usize = 2;
/// This byte ends each field of a key, since it never occurs in UTF-8.
pub const END_OF_FIELD: u8 = 0xff;

#[inline]
pub fn key_hash(key: &[u8]) -> u64 {
    xxh3_64(key)
}

#[inline]
pub fn key_group(hash: u64) -> u32 {
    (hash >> (u64::BITS - GROUP_BITS)) as u32
}

/// Puts the key that `fields` give a record into `key`.
#[inline]
pub fn write_key(fields: &[String], record: &Record, key: &mut Vec<u8>) -> Result<(), String> {
    key.clear();
    for field in fields {
        key.extend_from_slice(&record.key(field)?);
        key.push(END_OF_FIELD);
    }
    Ok(())
}

/// Returns the key whose fields have these texts.
pub fn key_of(texts: &[String]) -> Vec<u8> {
    texts.iter().flat_map(|text| text.bytes().chain([END_OF_FIELD])).collect()
}

pub fn texts_of(key: &[u8]) -> Vec<String> {
    let text =
        |field: &[u8]| String::from_utf8_lossy(field.strip_suffix(&[END_OF_FIELD]).unwrap_or(field)).into();
    key.split_inclusive(|byte| *byte == END_OF_FIELD).map(text).collect()
}

/// A key's timers lie beside its value, so that they can be found without decoding it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Entry<'a> {
    pub table: usize,
    pub key: &'a [u8],
    pub touched_at: Nanos,
    pub alarm: Option<Nanos>,
    pub value: &'a [u8],
}

pub type State = Arc<Mutex<dyn StateStore>>;

/// An error means that the store cannot be read. The worker then stops the operator, and keeps the event at hand.
pub trait StateStore: Send {
    /// Calls `found` if the key has an entry.
    fn get(&mut self, table: usize, key: &[u8], found: &mut dyn FnMut(Entry)) -> Result<(), String>;

    /// The caller knows whether the key is new, which spares the store a search.
    fn put(&mut self, entry: Entry, is_new: bool);

    /// The key must have an entry.
    fn remove(&mut self, table: usize, key: &[u8]);

    /// Visits the entries of a slice of the hashes that starts at `from`, and returns where the next one starts.
    fn scan(&mut self, from: u64, visit: &mut dyn FnMut(Entry)) -> Result<Option<u64>, String>;

    /// Waits until there is room for more changes. Only a caller that makes many in one go needs this.
    fn make_room(&mut self) -> Result<(), String>;

    fn keys(&self, table: usize) -> u64;

    /// Returns how much memory the operator may use for the values that it keeps at hand.
    fn cache_bytes(&self) -> u64;
}

/// This store serves an operator that runs outside a worker.
#[derive(Default)]
pub struct MemoryStore {
    tables: [BTreeMap<Vec<u8>, Stored>; TABLES],
    pub cache_bytes: Option<u64>,
}

type Stored = (Nanos, Option<Nanos>, Vec<u8>);

fn entry<'a>(table: usize, (key, (touched_at, alarm, value)): (&'a Vec<u8>, &'a Stored)) -> Entry<'a> {
    Entry { table, key, touched_at: *touched_at, alarm: *alarm, value }
}

impl MemoryStore {
    pub fn shared(self) -> State {
        Arc::new(Mutex::new(self))
    }
}

impl StateStore for MemoryStore {
    fn get(&mut self, table: usize, key: &[u8], found: &mut dyn FnMut(Entry)) -> Result<(), String> {
        self.tables[table].get_key_value(key).into_iter().for_each(|stored| found(entry(table, stored)));
        Ok(())
    }

    fn put(&mut self, Entry { table, key, touched_at, alarm, value }: Entry, is_new: bool) {
        let old = self.tables[table].insert(key.into(), (touched_at, alarm, value.into()));
        debug_assert_eq!(old.is_none(), is_new);
    }

    fn remove(&mut self, table: usize, key: &[u8]) {
        let old = self.tables[table].remove(key);
        debug_assert!(old.is_some());
    }

    fn scan(&mut self, _: u64, visit: &mut dyn FnMut(Entry)) -> Result<Option<u64>, String> {
        for (table, entries) in self.tables.iter().enumerate() {
            entries.iter().for_each(|stored| visit(entry(table, stored)));
        }
        Ok(None)
    }

    fn make_room(&mut self) -> Result<(), String> {
        Ok(())
    }

    fn keys(&self, table: usize) -> u64 {
        self.tables[table].len() as u64
    }

    fn cache_bytes(&self) -> u64 {
        self.cache_bytes.unwrap_or(u64::MAX)
    }
}
