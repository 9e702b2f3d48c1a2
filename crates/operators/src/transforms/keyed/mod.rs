//! An operator's value for each key, with a timer on each. The keys in use stay decoded in a cache, and the
//! others are in the worker's store.

mod cache;
pub mod convert;
mod timers;

use anyhow::anyhow;
use cache::{Cache, Slot};
use prost::Message;
use timers::Timers;
use weir_proto::v1 as pb;
use weir_record::Record;

use crate::api::{
    clock::{self, Nanos},
    state::{self, State},
};

const LONGEST_KEY: usize = 1024;
/// Squares and sums of such readings stay finite.
const LARGEST_READING: f64 = 1e150;

pub type Key = smallvec::SmallVec<[u8; 16]>;

/// This is what a key can hold.
pub trait Kept: Message + Default {
    /// Returns when the key needs attention, whether or not it is silent.
    fn alarm(&self) -> Option<Nanos> {
        None
    }
}

pub enum Due {
    Silence,
    Alarm,
}

pub struct Keyed<T> {
    cache: Cache<T>,
    timers: Timers,
    max_keys: u64,
    /// In a walk over all keys, these come next, and then those from this hash on.
    walk: Option<(Vec<Key>, Option<u64>)>,
}

/// Puts the key that `fields` give a record into `key`.
#[inline]
pub fn write_key(fields: &[String], record: &Record, key: &mut Vec<u8>) -> Result<(), String> {
    state::write_key(fields, record, key)?;
    if key.len() > LONGEST_KEY { Err(format!("its key is longer than {LONGEST_KEY} bytes")) } else { Ok(()) }
}

/// Returns a field's reading, or an error if it is too large to add up safely.
#[inline]
pub fn bounded_reading(record: &Record, field: &str) -> Result<Option<f64>, String> {
    bounded(record.reading(field)?, field)
}

#[inline]
pub fn bounded(reading: Option<f64>, field: &str) -> Result<Option<f64>, String> {
    match reading {
        Some(reading) if reading.abs() > LARGEST_READING => Err(format!("`{field}` is too large to add up")),
        reading => Ok(reading),
    }
}

impl<T: Kept> Keyed<T> {
    pub fn new(store: &State, table: usize, max_keys: u64, timeout_seconds: Option<f64>) -> Keyed<T> {
        let timers = Timers::new(timeout_seconds.map(clock::nanos));
        Keyed { cache: Cache::new(store.clone(), table), timers, max_keys, walk: None }
    }

    /// Starts over from what the store holds. With `has_alarms`, its values may have some.
    pub fn reload(&mut self, has_alarms: bool) {
        self.cache.reload();
        self.walk = None;
        self.timers = Timers::new(self.timers.timeout);
        if self.len() > 0 && (has_alarms || self.timers.timeout.is_some()) {
            self.timers.sweep_soon();
        }
    }

    /// Gives the store all that has changed.
    pub fn save(&mut self) {
        self.cache.write_back(0);
    }

    /// Keeps the cache within its bounds, and returns the memory that it takes.
    pub fn tend(&mut self) -> u64 {
        self.cache.tend()
    }

    pub fn len(&self) -> u64 {
        self.cache.keys()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= self.max_keys
    }

    #[inline]
    pub fn get(&mut self, key: &[u8]) -> Result<Option<&T>, String> {
        Ok(self.cache.find(key)?.map(|index| &self.cache.slot(index).value))
    }

    /// Returns the key's value without restarting its timer.
    pub fn get_mut(&mut self, key: &[u8]) -> Result<Option<&mut T>, String> {
        Ok(self.cache.find(key)?.map(|index| &mut self.cache.change(index).value))
    }

    /// Adds a key that has no value. Its timer runs from `touched_at`, which may be in the past or the future.
    pub fn put(&mut self, key: &[u8], value: T, touched_at: Nanos) {
        self.timers.arm(touched_at);
        self.cache.add(key, value, touched_at);
    }

    /// Restarts the key's timer. Forgetting a key would give wrong results silently, so one beyond the
    /// bound is an error.
    #[inline]
    pub fn touch(&mut self, key: &[u8], time: Nanos) -> Result<&mut T, String> {
        self.touch_if(key, time, |_| Ok(()))
    }

    /// Works like [`Keyed::touch`], but leaves a known key as it is if `check` refuses its value.
    #[inline]
    pub fn touch_if(
        &mut self,
        key: &[u8],
        time: Nanos,
        check: impl FnOnce(&T) -> Result<(), String>,
    ) -> Result<&mut T, String> {
        self.timers.arm(time);
        let index = match self.cache.find(key)? {
            Some(index) => check(&self.cache.slot(index).value).map(|()| index)?,
            None if self.is_full() => {
                return Err(format!("there are already {} keys; raise `max_keys`", self.max_keys));
            }
            None => self.cache.add(key, T::default(), time),
        };
        let slot = self.cache.change(index);
        slot.touched_at = time;
        Ok(&mut slot.value)
    }

    pub fn take(&mut self, key: &[u8]) -> Result<Option<T>, String> {
        Ok(self.cache.find(key)?.map(|index| self.cache.remove(index)))
    }

    /// Notes that a key's [`Kept::alarm`] has changed.
    pub fn move_alarm(&mut self, key: &[u8], from: Option<Nanos>, to: Option<Nanos>) {
        if from != to {
            self.timers.move_alarm(key, from, to);
        }
    }

    pub fn next_timer(&self) -> Option<Nanos> {
        self.timers.next()
    }

    /// Does a little to find a key that needs attention by `time`. The caller must see to the key that it returns.
    pub fn next_due(&mut self, time: Nanos) -> Option<(Key, Due)> {
        let key = match self.timers.pop(time) {
            Some(key) => key,
            None => self.timers.sweep(&mut self.cache, time).and_then(|()| self.timers.pop(time))?,
        };
        let index = self.cache.find(&key).ok()??;
        let Slot { value, touched_at, .. } = self.cache.slot(index);
        let is_silent = self.timers.timeout.is_some_and(|timeout| touched_at.saturating_add(timeout) <= time);
        if value.alarm().is_some_and(|alarm| alarm <= time) {
            self.timers.arm(*touched_at);
            Some((key, Due::Alarm))
        } else {
            is_silent.then_some((key, Due::Silence))
        }
    }

    /// Removes a key whose timer has run out by `time`.
    pub fn take_silent(&mut self, time: Nanos) -> Option<(Key, T)> {
        let (key, _) = self.next_due(time)?;
        self.take(&key).ok()?.map(|value| (key, value))
    }

    /// Returns each key in turn, and then `None`, after which it starts over. The key may have gone meanwhile.
    pub fn next_of_all(&mut self) -> Option<Key> {
        let (mut keys, mut from) = self.walk.take().unwrap_or((Vec::new(), Some(0)));
        while keys.is_empty() {
            self.cache.write_back(0);
            from = self.cache.scan(from?, |entry| keys.push(entry.key.into())).ok()?;
            keys.reverse();
        }
        let key = keys.pop();
        self.walk = Some((keys, from));
        key
    }

    /// Answers a query, with `describe` for the values.
    pub fn show(
        &mut self,
        query: &pb::StateQuery,
        describe: impl Fn(&T) -> serde_json::Value,
    ) -> anyhow::Result<Vec<pb::StateEntry>> {
        let entry = |key: &[u8], value: &T| pb::StateEntry {
            key: state::texts_of(key),
            value: describe(value).to_string(),
        };
        if !query.key.is_empty() {
            let key = state::key_of(&query.key);
            return Ok(Vec::from_iter(
                self.get(&key).map_err(|error| anyhow!(error))?.map(|value| entry(&key, value)),
            ));
        }
        self.save();
        let (mut entries, mut next, limit) = (Vec::new(), Some(0), query.limit as usize);
        while let Some(from) = next.filter(|_| entries.len() < limit && (entries.len() as u64) < self.len()) {
            let scanned = self.cache.scan(from, |found| {
                if entries.len() < limit {
                    entries.extend(T::decode(found.value).map(|value| entry(found.key, &value)));
                }
            });
            next = scanned.map_err(|error| anyhow!(error))?;
        }
        Ok(entries)
    }
}

/// Defines the methods of an operator whose state is all in one [`Keyed`].
macro_rules! state_is_in {
    ($keyed:ident) => {
        state_is_in!($keyed, false);
    };
    ($keyed:ident, with_alarms) => {
        state_is_in!($keyed, true);
    };
    ($keyed:ident, $has_alarms:literal) => {
        fn next_timer(&self) -> Option<crate::api::clock::Nanos> {
            self.$keyed.next_timer()
        }

        fn state(&mut self) -> Vec<u8> {
            self.$keyed.save();
            Vec::new()
        }

        fn restore(&mut self, _: &[u8]) -> anyhow::Result<()> {
            self.$keyed.reload($has_alarms);
            Ok(())
        }

        fn tend(&mut self) -> u64 {
            self.$keyed.tend()
        }
    };
}
pub(super) use state_is_in;

#[cfg(test)]
mod tests;
