//! A discrete-event simulator. Queues, CPU quotas and links are modelled; the monitor, analyzer,
//! planner and tuner, and the agents' lending, are the code that production runs.

mod bucket;
mod control;
mod event_queue;
mod hindsight;
mod load;
mod outcome;
mod report;
mod route;
mod setup;
mod station;
#[cfg(test)]
mod tests;
mod world;

use std::collections::BTreeMap;

pub use outcome::{Outcome, PipelineOutcome, Point, Totals};
pub use setup::Simulation;
use weir_model::{pipeline::priority::RANKS, trace::Trace};
use weir_proto::v1 as pb;

/// What the scenario leaves open. Times are in seconds.
#[derive(Clone, Debug)]
pub struct Settings {
    pub duration: f64,
    pub interval: f64,
    /// For the sinks that have no objective of their own.
    pub slo: f64,
    pub seed: u64,
    /// By source, or under the empty name for all the others. Each is scaled so that its mean is the source's rate.
    pub traces: BTreeMap<String, Trace>,
    /// Where in the traces to start.
    pub skip: f64,
    pub steps: bool,
    /// How many events arrive together, at random times. 0 is evenly spaced, as from a file.
    pub clump: u32,
    /// By operator: what its cost per event has been multiplied by at the end.
    pub drifts: BTreeMap<String, f64>,
    /// The share of events of each priority.
    pub mix: [f64; RANKS],
    pub scheduling: pb::Scheduling,
    pub shedding: bool,
    pub reflex: bool,
    pub moves: bool,
    /// Call `Tune` with its required fields alone, and follow it to the letter.
    pub tuner_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    Tuner(pb::Tuning),
    /// The least limits that keep each interval on time, found by living it again and again.
    Hindsight,
}

impl Simulation {
    /// The same settings give the same events to every strategy, and the same outcome every time.
    pub fn run(&self, strategy: Strategy) -> Result<Outcome, weir_model::Problems> {
        match strategy {
            Strategy::Tuner(tuning) => control::run(self, tuning),
            Strategy::Hindsight => hindsight::run(self),
        }
    }
}
