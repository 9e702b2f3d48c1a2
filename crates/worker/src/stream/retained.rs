//! The events of a lane that have been sent, and are kept until the receiver has them safe.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use weir_operators::api::clock::Nanos;
use weir_proto::v1 as pb;

use super::{event::Event, packed::Packed};

#[derive(Clone, Default)]
pub struct Retained {
    /// These are the sequence numbers of the first event and of the one after the last.
    pub first: u64,
    pub end: u64,
    batches: VecDeque<Batch>,
    /// This is the weight of all that was ever retained.
    total_weight: u64,
}

#[derive(Clone)]
struct Batch {
    end: u64,
    weight_before: u64,
    events: Packed,
    aged_at: Nanos,
}

impl Retained {
    pub fn starting_at(first: u64) -> Retained {
        Retained { first, end: first, ..Retained::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub fn weight(&self) -> u64 {
        self.weight_from(self.first)
    }

    /// Returns the weight of the batches that have an event from `sequence` on.
    pub fn weight_from(&self, sequence: u64) -> u64 {
        let batch = self.batches.get(self.batches.partition_point(|batch| batch.end <= sequence));
        batch.map_or(0, |batch| self.total_weight - batch.weight_before)
    }

    pub fn push(&mut self, events: Packed, weight: u64, aged_at: Nanos) {
        self.end += events.count;
        self.batches.push_back(Batch { end: self.end, weight_before: self.total_weight, events, aged_at });
        self.total_weight += weight;
    }

    /// Takes back the events of the last batch.
    pub fn pop_last(&mut self) -> Vec<Event> {
        let Some(Batch { weight_before, events, aged_at, .. }) = self.batches.pop_back() else {
            return Vec::new();
        };
        (self.end, self.total_weight) = (self.end - events.count, weight_before);
        events.events(aged_at).collect()
    }

    /// Forgets the batches that have no event from `sequence` on.
    pub fn drop_before(&mut self, sequence: u64) {
        while let Some(batch) = self.batches.pop_front_if(|batch| batch.end <= sequence) {
            self.first = batch.end;
        }
        if self.batches.capacity() > 16 * self.batches.len().max(64) {
            self.batches.shrink_to(8 * self.batches.len());
        }
    }
}

/// These are the events that a lane had retained at a cut. A checkpoint needs only those that the receiver has
/// not released by the time that it is written, which on a busy stream is few or none.
pub struct Unreleased {
    pub retained: Retained,
    pub cut_at: Nanos,
    /// If the receiver is in another worker, the lane goes on noting here how far that has its events safe.
    pub released: Option<Arc<AtomicU64>>,
}

impl Unreleased {
    /// Forgets what has been released since the cut, and returns the weight that may still be.
    pub fn catch_up(&mut self) -> u64 {
        let Some(released) = &self.released else { return 0 };
        self.retained.drop_before(released.load(Ordering::Relaxed));
        self.retained.weight()
    }

    /// Puts the events before those that the lane's snapshot has.
    pub fn add_to(self, snapshot: &mut pb::LaneSnapshot) {
        let events = self.retained.batches.iter().flat_map(|batch| batch.events.events(batch.aged_at));
        snapshot.events.splice(..0, events.map(|event| event.to_message(self.cut_at)));
        snapshot.first_sequence = self.retained.first;
    }
}
