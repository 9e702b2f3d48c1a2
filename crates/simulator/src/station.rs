//! A queue in front of a worker or a link.

use std::collections::VecDeque;

use weir_model::{
    graph::{OperatorIndex, StreamIndex},
    pipeline::priority::{LaneScheduler, RANKS, Rank, Ration},
};

/// Beyond this many batches in a lane, they are merged, so that a day's backlog fits in memory.
const FINE_PARCELS: usize = 4096;
const MERGE_REACH: usize = 32;

/// Events that travel together. Its times are those of the last of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Batch {
    pub bound_for: Stop,
    pub priority: Rank,
    pub events: f64,
    pub born: f64,
    /// When it is all here. Work on it starts when the first event is.
    pub whole_at: f64,
    /// It was made from this many batches.
    pub parts: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stop {
    Operator(OperatorIndex),
    Link(StreamIndex),
}

#[derive(Clone, Default)]
pub(crate) struct Station {
    lanes: [VecDeque<Batch>; RANKS],
    turns: LaneScheduler,
    pub free_at: f64,
    /// An event in the event queue will look at the queue again.
    pub attended: bool,
}

impl Station {
    pub fn is_empty(&self) -> bool {
        self.lanes.iter().all(VecDeque::is_empty)
    }

    pub fn push(&mut self, lane: Rank, batch: Batch) {
        let lane = &mut self.lanes[lane];
        let coarseness = (lane.len() / FINE_PARCELS) as u32;
        let is_twin =
            |other: &&mut Batch| (other.bound_for, other.priority) == (batch.bound_for, batch.priority);
        let twin = lane.iter_mut().rev().take(if coarseness > 0 { MERGE_REACH } else { 0 }).find(is_twin);
        match twin.filter(|twin| twin.parts < coarseness * coarseness) {
            Some(twin) => {
                *twin = Batch { events: twin.events + batch.events, parts: twin.parts + batch.parts, ..batch }
            }
            None => lane.push_back(batch),
        }
    }

    pub fn pop(&mut self) -> Option<Batch> {
        let waiting = self.lanes.each_ref().map(|lane| !lane.is_empty());
        let lane = self.turns.pick(waiting, Ration::All)?;
        self.lanes[lane].pop_front().inspect(|batch| self.turns.served(lane, batch.events, waiting))
    }

    pub fn pop_stale(&mut self, is_stale: impl Fn(&Batch) -> bool) -> Option<Batch> {
        self.lanes.iter_mut().rev().find_map(|lane| lane.pop_front_if(|batch| is_stale(batch)))
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Batch> {
        self.lanes.iter_mut().flat_map(|lane| lane.drain(..))
    }
}
