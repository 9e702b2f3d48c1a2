//! What every strategy is told, and what it answers.

pub mod capacity;
pub mod gaussian_process;

use std::ops::RangeInclusive;

use weir_model::pipeline::millicore_bounds;
use weir_proto::v1 as pb;

use capacity::Claim;

/// With no event to judge by, a pipeline is kept ready for this many a second.
const IDLE_RATE: f64 = 100.0;
/// A worker needs this much to wake up and ask for a loan in time.
const WAKING_MILLICORES: u32 = 20;

/// One pipeline in one interval.
pub(crate) struct Measured<'a> {
    pub pipeline: &'a pb::TunePipeline,
    pub seconds: f64,
    pub strategy: pb::Strategy,
}

impl Measured<'_> {
    pub fn p95_ms(&self) -> Option<f64> {
        self.pipeline.p95_ms.filter(|p95| *p95 > 0.0)
    }

    /// The rate by which to reckon queueing. Where events are few, most CPU is overhead and not
    /// their cost, which cannot be more than their latency.
    pub fn queueing_rate(&self, demand_millicores: f64) -> f64 {
        let offered = self.pipeline.events_per_second;
        match self.p95_ms() {
            Some(p95_ms) => offered.max(demand_millicores / p95_ms),
            None if self.late() => offered,
            None => offered.max(IDLE_RATE),
        }
    }

    pub fn backlog_events(&self) -> f64 {
        self.pipeline.workers.iter().map(|worker| worker.backlog_events).sum()
    }

    /// What arrives within the objective may be in flight without anything being late.
    pub fn excess_events(&self, backlog_events: f64) -> f64 {
        (backlog_events - (self.pipeline.events_per_second * self.pipeline.slo_p95_ms / 1e3).max(1.0))
            .max(0.0)
    }

    /// If nothing finished, what waits decides.
    pub fn late(&self) -> bool {
        self.p95_ms()
            .map_or(self.excess_events(self.backlog_events()) > 0.0, |p95| p95 > self.pipeline.slo_p95_ms)
    }

    pub fn bounds(&self) -> RangeInclusive<u32> {
        let floor = match self.strategy {
            pb::Strategy::Unspecified | pb::Strategy::SafeBo | pb::Strategy::Queueing => WAKING_MILLICORES,
            pb::Strategy::Autothrottle => weir_model::pipeline::LEAST_MILLICORES,
            _ => weir_model::pipeline::PLAIN_FLOOR_MILLICORES,
        };
        let pb::TunePipeline { min_millicores, max_millicores, .. } = *self.pipeline;
        millicore_bounds(min_millicores.or(Some(floor.min(max_millicores.unwrap_or(floor)))), max_millicores)
    }

    /// Rounded up, and within the bounds.
    pub fn limit(&self, millicores: f64) -> u32 {
        let bounds = self.bounds();
        (millicores.ceil() as u32).clamp(*bounds.start(), *bounds.end())
    }
}

pub(crate) fn assigned(worker: &pb::TuneWorker) -> u32 {
    worker.assigned_millicores.unwrap_or(worker.limit_millicores)
}

pub(crate) fn utilisation(worker: &pb::TuneWorker) -> f64 {
    worker.used_millicores / f64::from(worker.limit_millicores.max(1))
}

/// Whether it was held back by its limit for most of the interval.
pub(crate) fn saturated(worker: &pb::TuneWorker) -> bool {
    utilisation(worker) >= 0.9
}

#[derive(Default)]
pub(crate) struct Proposal {
    /// In the order of the pipeline's workers.
    pub claims: Vec<Claim>,
    /// Likewise, from the strategies that work it out: the millicores that the load needs.
    pub demands: Vec<f64>,
    pub counts_on_loans: bool,
    /// The evidence that the pipeline is late for another cause than CPU.
    pub not_cpu: Option<String>,
}
