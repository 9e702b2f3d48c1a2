//! The keyed state store: a log of the latest changes, above a stack of older logs and sorted runs.
//!
//! A checkpoint names the layers, so it costs what has changed. The same files go to the holder of the copy, to the
//! target of a move and to new replicas. The store has no thread or clock, and only the checkpoint syncs its files.

mod entry;
pub mod files;
mod layer;
mod log;
mod merging;
mod run;
pub mod shipping;

use std::{io, ops::Range, sync::Arc};

use files::{Files, LARGEST_TWIN};
use layer::{Body, Layer};
use log::Log;
use merging::Merging;
use weir_model::pipeline::replicas::{KEY_GROUPS, common};
use weir_operators::api::state::{Entry, StateStore, TABLES, key_group, key_hash};
use weir_proto::v1 as pb;

/// A slice of a scan covers about this much.
const SCAN_BYTES: u64 = 128 << 10;
/// Beyond this, a cache gains little, and its table would take long to grow.
const LARGEST_CACHE_BYTES: u64 = 512 << 20;

pub struct Store {
    files: Arc<Files>,
    groups: Range<u32>,
    /// The oldest comes first.
    layers: Vec<Layer>,
    log: Log,
    /// This counts the keys by table and by group. It is empty until there are any.
    keys: Vec<u64>,
    merging: Merging,
    /// This changes whenever a checkpoint would name other layers.
    pub version: u64,
    /// This running total estimates what it has written for checkpoints to sync.
    pub written_bytes: u64,
    /// This says why it could not be read, until that is reported.
    pub failure: Option<String>,
    bucket: Vec<u8>,
}

impl Store {
    pub fn new(files: Arc<Files>, groups: Range<u32>) -> Store {
        let (layers, keys, merging, failure, bucket) = Default::default();
        let log = Log::new(crate::id::fresh());
        Store { files, groups, layers, log, keys, merging, version: 0, written_bytes: 0, failure, bucket }
    }

    /// Makes an empty store for the same keys.
    pub fn sibling(&self) -> Store {
        Store::new(self.files.clone(), self.groups.clone())
    }

    /// Becomes the state that `saved` describes, as far as its groups go. It reads only what it does not have yet.
    /// It must then be adopted before it is used.
    pub fn follow(&mut self, saved: &pb::KeyedState) -> io::Result<()> {
        let mut known = std::mem::take(&mut self.layers);
        for message in &saved.layers {
            let visible = common(&run::groups_of(message.visible)?, &self.groups);
            if !visible.is_empty() {
                let same =
                    known.iter().position(|layer| layer.id() == message.id && layer.visible == visible);
                let layer = Layer::open(message, same.map(|index| known.swap_remove(index)), &self.files)?;
                self.layers.push(Layer { visible, ..layer });
            }
        }
        let own =
            |(index, keys): (u32, &u64)| if self.groups.contains(&(index % KEY_GROUPS)) { *keys } else { 0 };
        self.keys = (0..TABLES as u32 * KEY_GROUPS).zip(&saved.keys).map(own).collect();
        Ok(())
    }

    /// Takes over the keys of a store that has followed some state. None of its groups may have keys here.
    pub fn adopt(&mut self, mut other: Store) {
        // A log never grows in a second life, since a copy of its file may have more than the checkpoint knew of.
        if let Some(Layer { body: Body::Log(log), visible, .. }) =
            other.layers.pop_if(|last| matches!(&last.body, Body::Log(log) if !log.has_file()))
        {
            log.each(&run::hashes_of(&visible), |hash, stored| {
                self.log.put(stored.entry, stored.is_removed, hash)
            });
        }
        self.layers.append(&mut other.layers);
        // The order of layers with different keys is free, and logs are merged from the top.
        self.layers.sort_by_key(Layer::is_log);
        self.keys.resize(self.keys.len().max(other.keys.len()), 0);
        self.keys.iter_mut().zip(other.keys).for_each(|(own, more)| *own = own.saturating_add(more));
        self.version += 1;
    }

    pub fn open(files: Arc<Files>, groups: Range<u32>, saved: &pb::KeyedState) -> io::Result<Store> {
        let mut store = Store::new(files, groups);
        let mut found = store.sibling();
        found.follow(saved)?;
        store.adopt(found);
        Ok(store)
    }

    fn save_log(&mut self) {
        if self.log.is_worth_rewriting() {
            let old = std::mem::replace(&mut self.log, Log::new(crate::id::fresh()));
            let is_needed = |stored: &entry::Stored| !stored.is_removed || !self.layers.is_empty();
            old.each(&(0..=u64::MAX), |hash, stored| {
                if is_needed(&stored) {
                    self.log.put(stored.entry, stored.is_removed, hash)
                }
            });
        }
        self.log.save(&self.files, self.bytes() <= LARGEST_TWIN);
    }

    /// Describes the state as it is now. Its files must be synced before anything relies on that.
    pub fn save(&mut self) -> Option<pb::KeyedState> {
        self.save_log();
        let newest = (self.log.len() > 0)
            .then(|| pb::Layer { visible: run::to_message(&self.groups), ..self.log.to_message() });
        let layers: Vec<_> = self.layers.iter().map(Layer::to_message).chain(newest).collect();
        let used = self.keys.iter().rposition(|keys| *keys > 0).map_or(0, |last| last + 1);
        (!layers.is_empty()).then(|| pb::KeyedState { layers, keys: self.keys[..used].to_vec() })
    }

    /// Estimates the size of its files.
    pub fn bytes(&self) -> u64 {
        self.layers.iter().map(Layer::bytes).sum::<u64>() + self.log.live_bytes
    }

    pub fn memory_bytes(&self) -> u64 {
        let of_layer = |layer: &Layer| if let Body::Log(log) = &layer.body { log.memory_bytes() } else { 0 };
        self.layers.iter().map(of_layer).sum::<u64>() + self.log.memory_bytes()
    }

    fn change(&mut self, entry: Entry, is_removed: bool, more_keys: i64) {
        let (hash, before) = (key_hash(entry.key), self.log.len());
        self.log.put(entry, is_removed, hash);
        self.merging.paid_bytes += self.log.len() - before;
        self.written_bytes += self.log.len() - before;
        if more_keys != 0 {
            self.keys.resize(TABLES * KEY_GROUPS as usize, 0);
            let keys = &mut self.keys[entry.table * KEY_GROUPS as usize + key_group(hash) as usize];
            *keys = keys.saturating_add_signed(more_keys);
        }
    }

    fn fail(&mut self, error: io::Error) -> String {
        self.failure.insert(error.to_string()).clone()
    }
}

impl StateStore for Store {
    fn get(&mut self, table: usize, key: &[u8], found: &mut dyn FnMut(Entry)) -> Result<(), String> {
        let hash = key_hash(key);
        let mut show = |stored: entry::Stored| {
            if !stored.is_removed {
                found(stored.entry);
            }
            Ok(())
        };
        if let Some(stored) = self.log.get(table, key, hash) {
            return show(stored);
        }
        for layer in self.layers.iter().rev().filter(|layer| layer.visible.contains(&key_group(hash))) {
            let stored = match &layer.body {
                Body::Log(log) => log.get(table, key, hash),
                Body::Run(run) => match run.read_bucket(hash, &mut self.bucket) {
                    Ok(()) => entry::all(&self.bucket).find(|stored| stored.is(table, key)),
                    Err(error) => return Err(self.fail(error)),
                },
            };
            if let Some(stored) = stored {
                return show(stored);
            }
        }
        Ok(())
    }

    fn put(&mut self, entry: Entry, is_new: bool) {
        self.change(entry, false, is_new.into());
    }

    fn remove(&mut self, table: usize, key: &[u8]) {
        self.change(Entry { table, key, ..Entry::default() }, true, -1);
    }

    fn scan(&mut self, from: u64, visit: &mut dyn FnMut(Entry)) -> Result<Option<u64>, String> {
        let (first, last) = run::hashes_of(&self.groups).into_inner();
        let from = from.clamp(first, last);
        let until = last.min(from.saturating_add((last - first) / (self.bytes() / SCAN_BYTES + 1)));
        let each = |entries: &[(u64, &[u8])]| {
            entries
                .iter()
                .filter_map(|(_, bytes)| entry::read(&mut &**bytes))
                .for_each(|stored| visit(stored.entry))
        };
        layer::read(&self.layers, Some(&self.log), &(from..=until), false, each)
            .map_err(|(_, error)| self.fail(error))?;
        Ok((until < last).then(|| until + 1))
    }

    fn make_room(&mut self) -> Result<(), String> {
        self.merge_now()
    }

    fn keys(&self, table: usize) -> u64 {
        self.keys.chunks(KEY_GROUPS as usize).nth(table).map_or(0, |groups| groups.iter().sum())
    }

    fn cache_bytes(&self) -> u64 {
        (self.files.memory_bytes() / 2).min(LARGEST_CACHE_BYTES)
    }
}

/// Returns the part of a state that is in these groups.
pub fn restrict(saved: &pb::KeyedState, groups: &Range<u32>) -> pb::KeyedState {
    let is_needed =
        |layer: &&pb::Layer| run::groups_of(layer.visible).is_ok_and(|own| !common(&own, groups).is_empty());
    pb::KeyedState {
        layers: saved.layers.iter().filter(is_needed).cloned().collect(),
        keys: saved.keys.clone(),
    }
}

#[cfg(test)]
mod tests;
