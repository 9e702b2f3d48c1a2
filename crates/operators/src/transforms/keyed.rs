//! State for each key, with a bound on the number of keys and a timer on each.

use hashbrown::DefaultHashBuilder;
use indexmap::{IndexMap, map::Entry};
use prost::Message;
use weir_record::Record;

use crate::api::clock::{self, Nanos};

const LONGEST_KEY: usize = 1024;
/// Timers are found by sweeping all keys, so one may be late by its timeout divided by this.
const SWEEPS_PER_TIMEOUT: Nanos = 10;
/// Squares and sums of such readings stay finite.
const LARGEST_READING: f64 = 1e150;

pub struct Keyed<T> {
    /// Sensors mostly report in the same order each time, so the CPU can prefetch entries that lie in that order.
    entries: IndexMap<Vec<u8>, (T, Nanos), DefaultHashBuilder>,
    max_keys: u64,
    timeout: Option<Nanos>,
    swept_at: Nanos,
    sweep_at: Option<Nanos>,
    /// The last sweep found these keys silent. The one that has been silent longest comes last.
    silent: Vec<Vec<u8>>,
}

/// In the stored form, each key is one of these followed by its value. Both are length-delimited.
#[derive(Message)]
struct Stored {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(int64, tag = "2")]
    touched_at: Nanos,
}

/// Puts the key that `fields` give a record into `key`.
#[inline]
pub fn write_key(fields: &[String], record: &Record, key: &mut Vec<u8>) -> Result<(), String> {
    key.clear();
    for field in fields {
        key.extend_from_slice(&record.key(field)?);
        // This byte separates the fields, since it never occurs in UTF-8.
        key.push(0xff);
    }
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

impl<T: Message + Default> Keyed<T> {
    pub fn new(max_keys: u64, timeout_seconds: Option<f64>) -> Keyed<T> {
        let timeout = timeout_seconds.map(clock::nanos);
        Keyed {
            entries: IndexMap::default(),
            max_keys,
            timeout,
            swept_at: 0,
            sweep_at: None,
            silent: Vec::new(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.entries.len() as u64 >= self.max_keys
    }

    pub fn get(&self, key: &[u8]) -> Option<&T> {
        self.entries.get(key).map(|(value, _)| value)
    }

    /// The key's timer runs from `touched_at`, which may be in the past or the future.
    pub fn put(&mut self, key: Vec<u8>, value: T, touched_at: Nanos) {
        self.arm(touched_at);
        self.entries.insert(key, (value, touched_at));
    }

    /// Restarts the key's timer. Forgetting a key would give wrong results silently, so one beyond the
    /// bound is an error.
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
        self.arm(time);
        let index = match self.entries.get_full(key) {
            Some((index, _, (value, _))) => check(value).map(|()| index)?,
            None if self.is_full() => {
                return Err(format!("there are already {} keys; raise `max_keys`", self.max_keys));
            }
            None => self.entries.insert_full(key.into(), Default::default()).0,
        };
        let (value, touched_at) = &mut self.entries[index];
        *touched_at = time;
        Ok(value)
    }

    pub fn take(&mut self, key: &[u8]) -> Option<(Vec<u8>, T)> {
        self.entries.swap_remove_entry(key).map(|(key, (value, _))| (key, value))
    }

    fn arm(&mut self, touched_at: Nanos) {
        if let Some(timeout) = self.timeout {
            let due = touched_at.saturating_add(timeout).max(self.swept_at + timeout / SWEEPS_PER_TIMEOUT);
            self.sweep_at = Some(self.sweep_at.map_or(due, |at| at.min(due)));
        }
    }

    pub fn next_timer(&self) -> Option<Nanos> {
        if self.silent.is_empty() { self.sweep_at } else { Some(self.swept_at) }
    }

    /// Removes a key whose timer has run out by `time`.
    pub fn take_silent(&mut self, time: Nanos) -> Option<(Vec<u8>, T)> {
        let since = time - self.timeout?;
        if self.silent.is_empty() && self.sweep_at.take_if(|at| *at <= time).is_some() {
            let timers = || self.entries.iter().map(|(key, (_, touched_at))| (*touched_at, key));
            let mut silent: Vec<_> = timers().filter(|(at, _)| *at <= since).collect();
            silent.sort_unstable_by(|a, b| b.cmp(a));
            let next = timers().map(|(at, _)| at).filter(|at| *at > since).min();
            (self.silent, self.swept_at) = (silent.into_iter().map(|(_, key)| key.clone()).collect(), time);
            next.into_iter().for_each(|touched_at| self.arm(touched_at));
        }
        match self.entries.entry(self.silent.pop()?) {
            Entry::Occupied(entry) if entry.get().1 <= since => {
                let (key, (value, _)) = entry.swap_remove_entry();
                Some((key, value))
            }
            _ => None,
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.values().map(|(value, _)| value)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&Vec<u8>, &T)> {
        self.entries.iter().map(|(key, (value, _))| (key, value))
    }

    /// Returns the key's value without restarting its timer.
    pub fn get_mut(&mut self, key: &[u8]) -> Option<&mut T> {
        self.entries.get_mut(key).map(|(value, _)| value)
    }

    /// Applies `change` to each key's value in a stored state, and returns the new state.
    pub fn rewrite(state: &[u8], change: impl Fn(&mut T)) -> anyhow::Result<Vec<u8>> {
        let mut all = Keyed::new(u64::MAX, None);
        all.restore(state)?;
        all.entries.values_mut().for_each(|(value, _)| change(value));
        Ok(all.state())
    }

    pub fn state(&self) -> Vec<u8> {
        let (mut state, mut stored) = (Vec::with_capacity(self.state_bytes() as usize), Stored::default());
        for (key, (value, touched_at)) in &self.entries {
            stored.key.clear();
            stored.key.extend_from_slice(key);
            stored.touched_at = *touched_at;
            // Encoding into a vector cannot fail.
            let _ = stored.encode_length_delimited(&mut state).and(value.encode_length_delimited(&mut state));
        }
        state
    }

    pub fn restore(&mut self, mut state: &[u8]) -> anyhow::Result<()> {
        while !state.is_empty() {
            let Stored { key, touched_at } = Stored::decode_length_delimited(&mut state)?;
            self.put(key, T::decode_length_delimited(&mut state)?, touched_at);
        }
        Ok(())
    }

    /// Estimates the size of the state from a few of its keys.
    pub fn state_bytes(&self) -> u64 {
        let sample = self
            .entries
            .iter()
            .step_by(self.entries.len() / 8 + 1)
            .map(|(key, (value, _))| key.len() + value.encoded_len() + 12);
        let (count, bytes) = sample.fold((0, 0), |(count, total), bytes| (count + 1, total + bytes));
        (bytes * self.entries.len()).checked_div(count).unwrap_or(0) as u64
    }
}

/// Defines the methods of an operator whose state is all in one [`Keyed`].
macro_rules! state_is_in {
    ($keyed:ident) => {
        fn next_timer(&self) -> Option<crate::api::clock::Nanos> {
            self.$keyed.next_timer()
        }

        fn state(&mut self) -> Vec<u8> {
            self.$keyed.state()
        }

        fn restore(&mut self, state: &[u8]) -> anyhow::Result<()> {
            self.$keyed.restore(state)
        }

        fn state_bytes(&self) -> u64 {
            self.$keyed.state_bytes()
        }
    };
}
pub(super) use state_is_in;
