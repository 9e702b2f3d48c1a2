//! Autothrottle (Wang et al., NSDI 2024), as a baseline. A captain keeps each worker's throttling at a target, and the
//! tower picks the target that has cost least at this load. Both act once an interval, on the interval's means.

use std::collections::BTreeMap;

use weir_proto::v1 as pb;

use crate::proposal::{Measured, assigned, capacity::Claim};

/// These are the paper's targets, its α, and its bounds on one cut.
const TARGETS: [f64; 9] = [0.0, 0.02, 0.04, 0.06, 0.10, 0.15, 0.20, 0.25, 0.30];
const ALPHA: f64 = 3.0;
const CUT: (f64, f64) = (0.5, 0.9);
const USES_KEPT: usize = 5;
/// The tower takes a step after this many intervals, and tries a neighbouring target in one of so many steps.
const STEP_INTERVALS: u32 = 4;
const STEPS_PER_TRIAL: u32 = 5;

/// This and all that it holds are a stored format.
#[derive(Clone, prost::Message)]
pub(crate) struct Autothrottle {
    /// The key is the node's name.
    #[prost(btree_map = "string, message", tag = "1")]
    captains: BTreeMap<String, Captain>,
    /// This is an index into the targets.
    #[prost(uint32, tag = "2")]
    target: u32,
    #[prost(uint32, tag = "3")]
    intervals: u32,
    #[prost(double, tag = "4")]
    step_cost: f64,
    /// The key is the load's power of two times the number of targets, plus the target.
    #[prost(btree_map = "sint32, double", tag = "5")]
    costs: BTreeMap<i32, f64>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Captain {
    #[prost(double, tag = "1")]
    margin: f64,
    #[prost(double, repeated, tag = "2")]
    uses: Vec<f64>,
    /// This is the limit that it had, if its last step was a cut.
    #[prost(double, optional, tag = "3")]
    cut_from: Option<f64>,
}

impl Autothrottle {
    pub fn propose(&mut self, measured: &Measured) -> Vec<Claim> {
        self.steer(measured);
        let (target, mut known) =
            (TARGETS[self.target as usize % TARGETS.len()], std::mem::take(&mut self.captains));
        let claim = |worker: &pb::TuneWorker| {
            let mut captain = known.remove(&worker.node).unwrap_or_default();
            let limit = captain.step(worker, target);
            self.captains.insert(worker.node.clone(), captain);
            let [throttled, target] = [worker.throttled_share(), target].map(|share| 100.0 * share);
            Claim::whole(
                measured.limit(limit),
                format!("it is throttled for {throttled:.0}% of the time, with a target of {target:.0}%"),
            )
        };
        measured.pipeline.workers.iter().map(claim).collect()
    }

    /// A step costs its CPU, from 0 to 1, if it was on time. Otherwise it costs its latency, from 2 to 3.
    fn steer(&mut self, measured: &Measured) {
        let pb::TunePipeline { workers, slo_p95_ms, events_per_second, .. } = measured.pipeline;
        let cpu = workers.iter().map(|worker| f64::from(assigned(worker))).sum::<f64>();
        let cost = match measured.late() {
            true => 3.0 - measured.p95_ms().map_or(0.0, |p95| slo_p95_ms / p95),
            false => cpu / (f64::from(*measured.bounds().end()) * workers.len().max(1) as f64),
        };
        (self.step_cost, self.intervals) = (self.step_cost.max(cost), self.intervals.wrapping_add(1));
        if !self.intervals.is_multiple_of(STEP_INTERVALS) {
            return;
        }
        let (count, cost) = (TARGETS.len() as i32, std::mem::take(&mut self.step_cost));
        let first = count * events_per_second.clamp(1.0, 1e12).log2() as i32;
        self.costs
            .entry(first + self.target as i32 % count)
            .and_modify(|mean| *mean = mean.midpoint(cost))
            .or_insert(cost);
        let best = self
            .costs
            .range(first..first + count)
            .min_by(|a, b| a.1.total_cmp(b.1))
            .map_or(0, |(key, _)| key - first);
        let trial = match (self.intervals / STEP_INTERVALS) % (2 * STEPS_PER_TRIAL) {
            0 => -1,
            STEPS_PER_TRIAL => 1,
            _ => 0,
        };
        self.target = (best + trial).clamp(0, count - 1) as u32;
    }
}

impl Captain {
    fn step(&mut self, worker: &pb::TuneWorker, target: f64) -> f64 {
        let (limit, throttled) = (f64::from(assigned(worker)), worker.throttled_share().min(1.0));
        self.uses.push(worker.used_millicores);
        self.uses.drain(..self.uses.len().saturating_sub(USES_KEPT));
        self.margin = (self.margin + throttled - target).max(0.0);
        let cut_from = self.cut_from.take();
        if throttled > ALPHA * target {
            // A cut that has gone too far is taken back twice over.
            return cut_from
                .map_or(limit * (1.0 + throttled - ALPHA * target), |before| 2.0 * before - limit);
        }
        let mean = self.uses.iter().sum::<f64>() / self.uses.len() as f64;
        let deviation =
            (self.uses.iter().map(|own| (own - mean).powi(2)).sum::<f64>() / self.uses.len() as f64).sqrt();
        let proposed = self.uses.iter().copied().fold(0.0, f64::max) + self.margin * deviation;
        self.cut_from = (proposed <= CUT.1 * limit).then_some(limit);
        self.cut_from.map_or(limit, |_| proposed.max(CUT.0 * limit))
    }
}
