//! The decoded values of the keys in use. Changes reach the store at a checkpoint, or when a key makes way.

use std::collections::VecDeque;

use hashbrown::DefaultHashBuilder;
use indexmap::IndexMap;

use super::{Kept, Key};
use crate::api::{
    clock::Nanos,
    state::{Entry, State},
};

/// Beyond this many changed keys, the oldest are saved between checkpoints, so that no cut takes long.
const MOST_CHANGED: usize = 1 << 17;
/// Values can grow unnoticed, so each turn measures a few again.
const MEASURED_EACH_TURN: usize = 2;

pub struct Slot<T> {
    pub value: T,
    pub touched_at: Nanos,
    bytes: u32,
    is_changed: bool,
    is_stored: bool,
    is_used: bool,
}

pub struct Cache<T> {
    store: State,
    table: usize,
    /// Sensors mostly report in the same order each time, so the CPU can prefetch slots that lie in that order.
    slots: IndexMap<Key, Slot<T>, DefaultHashBuilder>,
    /// Every changed slot has its index here. Others may too.
    changed: VecDeque<u32>,
    /// This counts the keys that only the store has.
    absent: u64,
    bytes: u64,
    most_bytes: u64,
    /// These go round the slots, to find one that has not been used of late and to measure them.
    hands: [usize; 2],
    encoded: Vec<u8>,
}

impl<T: Kept> Cache<T> {
    pub fn new(store: State, table: usize) -> Cache<T> {
        let (slots, changed, hands, encoded) = Default::default();
        let (absent, most_bytes) = {
            let store = store.lock();
            (store.keys(table), store.cache_bytes())
        };
        Cache { store, table, slots, changed, absent, bytes: 0, most_bytes, hands, encoded }
    }

    pub fn reload(&mut self) {
        *self = Cache::new(self.store.clone(), self.table);
    }

    pub fn keys(&self) -> u64 {
        self.absent + self.slots.len() as u64
    }

    /// Returns all keys, if the store has no others.
    pub fn all(&self) -> Option<impl Iterator<Item = (&Key, &Slot<T>)>> {
        (self.absent == 0).then(|| self.slots.iter())
    }

    /// Visits a slice of the table as the store has it.
    pub fn scan(&mut self, from: u64, mut visit: impl FnMut(Entry)) -> Result<Option<u64>, String> {
        self.store.lock().scan(from, &mut |entry| {
            if entry.table == self.table {
                visit(entry)
            }
        })
    }

    /// Returns the index of a key's slot. It holds until the next key is found, added or removed.
    #[inline(always)]
    pub fn find(&mut self, key: &[u8]) -> Result<Option<usize>, String> {
        match self.slots.get_index_of(key) {
            None if self.absent > 0 => self.load(key),
            index => Ok(index),
        }
    }

    #[inline(never)]
    fn load(&mut self, key: &[u8]) -> Result<Option<usize>, String> {
        let mut found = None;
        self.store
            .lock()
            .get(self.table, key, &mut |entry| found = Some((T::decode(entry.value), entry.touched_at)))?;
        let Some((value, touched_at)) = found else { return Ok(None) };
        let value = value.map_err(|error| format!("the state of its key cannot be read: {error}"))?;
        self.absent -= 1;
        Ok(Some(self.insert(key, value, touched_at, true)))
    }

    #[inline(always)]
    pub fn slot(&self, index: usize) -> &Slot<T> {
        &self.slots[index]
    }

    #[inline(always)]
    pub fn change(&mut self, index: usize) -> &mut Slot<T> {
        let slot = &mut self.slots[index];
        slot.is_used = true;
        if !std::mem::replace(&mut slot.is_changed, true) {
            self.changed.push_back(index as u32);
        }
        slot
    }

    pub fn add(&mut self, key: &[u8], value: T, touched_at: Nanos) -> usize {
        let index = self.insert(key, value, touched_at, false);
        self.change(index);
        index
    }

    fn insert(&mut self, key: &[u8], value: T, touched_at: Nanos, is_stored: bool) -> usize {
        // The newest value has been filled in by now.
        self.slots.len().checked_sub(1).inspect(|newest| self.measure(*newest));
        self.evict();
        let slot = Slot { value, touched_at, bytes: 0, is_changed: false, is_stored, is_used: false };
        self.slots.insert_full(key.into(), slot).0
    }

    pub fn remove(&mut self, index: usize) -> T {
        let Some((key, slot)) = self.take_out(index) else { return T::default() };
        if slot.is_stored {
            self.store.lock().remove(self.table, &key);
        }
        slot.value
    }

    fn take_out(&mut self, index: usize) -> Option<(Key, Slot<T>)> {
        let (key, slot) = self.slots.swap_remove_index(index)?;
        self.bytes -= u64::from(slot.bytes);
        if self.slots.get_index(index).is_some_and(|(_, moved)| moved.is_changed) {
            self.changed.push_back(index as u32);
        }
        if self.changed.len() > 2 * self.slots.len() + 64 {
            let changed = self.slots.values().zip(0..).filter(|(slot, _)| slot.is_changed);
            self.changed = changed.map(|(_, index)| index).collect();
        }
        Some((key, slot))
    }

    /// A table may have twice the room that it uses, and a decoded value takes about thrice its stored size.
    fn measure(&mut self, index: usize) {
        let Some((key, slot)) = self.slots.get_index_mut(index) else { return };
        let on_heap = if key.spilled() { key.len() + 16 } else { 0 } + 3 * slot.value.encoded_len();
        let bytes = (2 * (size_of::<(u64, Key, Slot<T>)>() + 12) + on_heap).min(u32::MAX as usize) as u32;
        self.bytes = self.bytes + u64::from(bytes) - u64::from(std::mem::replace(&mut slot.bytes, bytes));
    }

    fn evict(&mut self) {
        while self.bytes > self.most_bytes && !self.slots.is_empty() {
            let index = self.hands[0] % self.slots.len();
            self.hands[0] = index + 1;
            if !std::mem::take(&mut self.slots[index].is_used) {
                self.save(index);
                self.take_out(index);
                self.absent += 1;
            }
        }
    }

    fn save(&mut self, index: usize) {
        let Some((key, slot)) = self.slots.get_index_mut(index).filter(|(_, slot)| slot.is_changed) else {
            return;
        };
        self.encoded.clear();
        slot.value.encode_raw(&mut self.encoded);
        let (touched_at, alarm) = (slot.touched_at, slot.value.alarm());
        let entry = Entry { table: self.table, key, touched_at, alarm, value: &self.encoded };
        self.store.lock().put(entry, !slot.is_stored);
        (slot.is_changed, slot.is_stored) = (false, true);
    }

    /// Saves changed keys, the oldest first, until at most `left` remain.
    pub fn write_back(&mut self, left: usize) {
        while self.changed.len() > left
            && let Some(index) = self.changed.pop_front()
        {
            self.save(index as usize);
            self.measure(index as usize);
        }
    }

    pub fn tend(&mut self) -> u64 {
        self.most_bytes = self.store.lock().cache_bytes();
        for _ in 0..MEASURED_EACH_TURN.min(self.slots.len()) {
            self.hands[1] = (self.hands[1] + 1) % self.slots.len();
            self.measure(self.hands[1]);
        }
        self.evict();
        if self.changed.len() > 1024 {
            // Saving them takes memory of its own, until the store has written it out.
            let mean_bytes = self.bytes / self.slots.len().max(1) as u64 + 1;
            self.write_back(
                MOST_CHANGED.min((self.most_bytes / 2 / mean_bytes).min(u32::MAX.into()) as usize),
            );
        }
        if self.slots.capacity() > 4 * self.slots.len().max(1024) {
            self.slots.shrink_to(2 * self.slots.len());
        }
        self.bytes
    }
}
