//! Finds the keys whose timers have run out. An event only notes when its key was touched, and sweeps over all keys
//! find the silent ones. So timers take no memory for each key, and can lie on disk with their keys.

use std::collections::BTreeSet;

use super::{Kept, Key, cache::Cache};
use crate::api::clock::{MILLISECOND, Nanos};

/// Silence may be noticed late by its timeout divided by this.
const SWEEPS_PER_TIMEOUT: Nanos = 10;
/// A sweep is also followed by this much rest for each key, which keeps sweeps to about a tenth of a core.
const REST_PER_KEY: Nanos = MILLISECOND / 1000;
const MOST_NEAR: usize = 1 << 15;

pub struct Timers {
    pub timeout: Option<Nanos>,
    /// These keys are due, or have an alarm. Each may have changed since.
    near: BTreeSet<(Nanos, Key)>,
    /// No other key needs attention before this, but for the rest between sweeps.
    sweep_at: Option<Nanos>,
    rested_at: Nanos,
    /// A sweep over the store is under way. It began at this time, and goes on from this hash.
    cursor: Option<(Nanos, u64)>,
}

impl Timers {
    pub fn new(timeout: Option<Nanos>) -> Timers {
        Timers { timeout, near: BTreeSet::new(), sweep_at: None, rested_at: 0, cursor: None }
    }

    pub fn sweep_soon(&mut self) {
        self.sweep_by(0);
    }

    #[inline(always)]
    fn sweep_by(&mut self, due: Nanos) {
        let due = due.max(self.rested_at);
        self.sweep_at = Some(self.sweep_at.map_or(due, |at| at.min(due)));
    }

    #[inline(always)]
    pub fn arm(&mut self, touched_at: Nanos) {
        if let Some(timeout) = self.timeout {
            self.sweep_by(touched_at.saturating_add(timeout));
        }
    }

    pub fn move_alarm(&mut self, key: &[u8], from: Option<Nanos>, to: Option<Nanos>) {
        from.inspect(|from| _ = self.near.remove(&(*from, key.into())));
        match to {
            Some(to) if self.near.len() < MOST_NEAR => _ = self.near.insert((to, key.into())),
            Some(to) => self.sweep_by(to),
            None => {}
        }
    }

    pub fn next(&self) -> Option<Nanos> {
        let sweep = self.cursor.map(|(began_at, _)| began_at).or(self.sweep_at);
        self.near.first().map(|(due, _)| *due).into_iter().chain(sweep).min()
    }

    pub fn pop(&mut self, time: Nanos) -> Option<Key> {
        self.near.first().filter(|(due, _)| *due <= time)?;
        self.near.pop_first().map(|(_, key)| key)
    }

    /// Sweeps all keys if the cache has them, and else the next slice of the store.
    pub fn sweep<T: Kept>(&mut self, cache: &mut Cache<T>, time: Nanos) -> Option<()> {
        if self.cursor.is_none() {
            self.sweep_at.take_if(|at| *at <= time)?;
            let rest = self.timeout.map_or(10 * MILLISECOND, |timeout| timeout / SWEEPS_PER_TIMEOUT);
            self.rested_at = time + rest.max(cache.keys() as Nanos * REST_PER_KEY);
            if let Some(all) = cache.all() {
                let most = self.near.len() + MOST_NEAR;
                for (key, slot) in all {
                    self.note(key, [self.silent_at(slot.touched_at), slot.value.alarm()], time);
                    if self.near.len() >= most {
                        self.sweep_at = Some(time);
                        break;
                    }
                }
                return Some(());
            }
            cache.write_back(0);
        }
        let (began_at, from) = self.cursor.take().unwrap_or((time, 0));
        let next = cache
            .scan(from, |entry| self.note(entry.key, [self.silent_at(entry.touched_at), entry.alarm], time));
        self.cursor = next.ok()?.map(|next| (began_at, next));
        Some(())
    }

    fn silent_at(&self, touched_at: Nanos) -> Option<Nanos> {
        self.timeout.map(|timeout| touched_at.saturating_add(timeout))
    }

    /// An alarm that comes before the next sweep could is kept at hand, so that it is on time.
    fn note(&mut self, key: &[u8], [silent_at, alarm]: [Option<Nanos>; 2], time: Nanos) {
        let ahead = if self.near.len() < MOST_NEAR { self.rested_at.max(time) } else { time };
        for (due, near_until) in [(silent_at, time), (alarm, ahead)] {
            match due {
                Some(due) if due <= near_until => _ = self.near.insert((due, key.into())),
                Some(due) => self.sweep_by(due),
                None => {}
            }
        }
    }
}
