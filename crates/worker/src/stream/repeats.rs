//! Recognizes an event that its sender makes a second time after going back to a checkpoint.
//!
//! Sequence numbers cannot tell: with several inputs or priorities, a sender may make its events in another
//! order. An event with the same id but other contents is no repeat, and passes.

use std::collections::VecDeque;

use hashbrown::HashSet;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::event::{Event, derive_origin};

/// A sender makes far fewer between two checkpoints. Forgetting one lets a repeat through, and loses nothing.
const MOST_FINGERPRINTS: usize = 1 << 20;

/// A source that reads several partitions may give this many events of the others before it repeats one.
const MOST_MISSES: usize = 1 << 24;

#[derive(Default)]
pub struct Deduplicator {
    /// These are the fingerprints of the last events received, without a gap.
    recent: VecDeque<u64>,
    /// These are the fingerprints of events that an earlier run delivered and this one has not.
    repeatable: HashSet<u64>,
    /// This counts the new events since the last repeat.
    misses: usize,
}

impl Deduplicator {
    pub fn new(recent: Vec<u64>, repeatable: Vec<u64>) -> Deduplicator {
        Deduplicator { recent: recent.into(), repeatable: repeatable.into_iter().collect(), misses: 0 }
    }

    pub fn snapshot(&self) -> (Vec<u64>, Vec<u64>) {
        (self.recent.iter().copied().collect(), self.repeatable.iter().copied().collect())
    }

    /// Returns how many of the last events it would recognize.
    pub fn remembered(&self) -> u64 {
        self.recent.len() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.repeatable.is_empty()
    }

    /// Returns whether the event is a repeat. It must be called once for each event, in order.
    #[inline]
    pub fn is_repeat(&mut self, event: &Event, remember: bool) -> bool {
        if !remember && self.repeatable.is_empty() {
            return false;
        }
        let fingerprint = xxh3_64_with_seed(event.record.bytes(), derive_origin(event.origin, event.offset));
        if remember {
            self.recent.push_back(fingerprint);
        }
        if self.repeatable.is_empty() {
            return false;
        }
        let is_repeat = self.repeatable.remove(&fingerprint);
        self.misses = if is_repeat { 0 } else { self.misses + 1 };
        // What has not come again by now never will.
        if self.misses > MOST_MISSES || self.repeatable.is_empty() {
            self.repeatable = HashSet::new();
        }
        is_repeat
    }

    /// Expects events that have come by another way.
    pub fn expect(&mut self, fingerprints: &[u64]) {
        self.repeatable
            .extend(fingerprints.iter().take(MOST_FINGERPRINTS.saturating_sub(self.repeatable.len())));
        self.misses = 0;
    }

    pub fn keep_last(&mut self, count: u64) {
        self.recent.drain(..self.recent.len().saturating_sub((count as usize).min(MOST_FINGERPRINTS)));
    }

    /// The last `count` events may come again, in any order.
    pub fn expect_again(&mut self, count: u64) {
        let room = MOST_FINGERPRINTS.saturating_sub(self.repeatable.len());
        self.repeatable
            .extend(self.recent.drain(self.recent.len().saturating_sub(count as usize)..).take(room));
        self.misses = 0;
    }
}
