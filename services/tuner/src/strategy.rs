//! What every strategy is told and answers, and what each remembers of a pipeline.

use std::ops::RangeInclusive;

use weir_model::pipeline::millicore_bounds;
use weir_proto::v1::{self as pb, Strategy};

use crate::{baselines, capacity::Claim, safe::Safe, vrebalance::VRebalance};

/// With no event to judge by, a pipeline is kept ready for this many a second.
const IDLE_RATE: f64 = 100.0;

/// One pipeline in one interval.
pub(crate) struct Measured<'a> {
    pub pipeline: &'a pb::TunePipeline,
    pub seconds: f64,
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
        millicore_bounds(self.pipeline.min_millicores, self.pipeline.max_millicores)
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
    /// The evidence that the pipeline is late for another cause than CPU.
    pub not_cpu: Option<String>,
}

/// This and all that it holds are a stored format.
#[derive(Clone, prost::Message)]
pub(crate) struct Memory {
    #[prost(message, required, tag = "1")]
    pub tuning: pb::Tuning,
    /// The number of the call that last used it.
    #[prost(uint64, tag = "2")]
    pub call: u64,
    #[prost(message, optional, tag = "3")]
    safe: Option<Safe>,
    #[prost(message, optional, tag = "4")]
    vrebalance: Option<VRebalance>,
    #[prost(message, optional, tag = "5")]
    usage: Option<baselines::Usage>,
    /// For so many more intervals, limits are not cut, and raised only if it is late.
    #[prost(uint32, tag = "6")]
    holding: u32,
}

impl Memory {
    pub fn new(tuning: pb::Tuning, holding: u32) -> Memory {
        Memory { tuning, holding, ..Memory::default() }
    }

    pub fn portray(
        &self,
        measured: &Measured,
        demands: &[f64],
        limits: &[Vec<u32>],
        model: &mut pb::TunerModel,
    ) {
        let learns = self.tuning.strategy() != Strategy::Queueing;
        self.safe.iter().for_each(|safe| safe.portray(measured, demands, learns, limits, model));
    }

    pub fn propose(&mut self, measured: &Measured) -> Proposal {
        let plain = |claims| Proposal { claims, ..Proposal::default() };
        let pb::Tuning { millicores, .. } = self.tuning;
        let mut proposal = match self.tuning.strategy() {
            Strategy::Unspecified | Strategy::SafeBo => {
                self.safe.get_or_insert_default().propose(measured, true)
            }
            Strategy::Queueing => self.safe.get_or_insert_default().propose(measured, false),
            Strategy::Vrebalance => {
                plain(self.vrebalance.get_or_insert_default().propose(measured, self.tuning.acquisition()))
            }
            Strategy::Static => plain(baselines::fixed(measured, millicores)),
            Strategy::HillClimb => plain(baselines::hill_climb(measured, millicores)),
            Strategy::UsagePercentile => plain(self.usage.get_or_insert_default().propose(measured)),
        };
        if let Some(left) = self.holding.checked_sub(1) {
            self.holding = left;
            for (claim, worker) in proposal.claims.iter_mut().zip(&measured.pipeline.workers) {
                if claim.wanted < assigned(worker) || !measured.late() {
                    let reason = "the limit holds while a lost model is learned again".to_owned();
                    *claim = Claim::whole(measured.limit(assigned(worker).into()), reason);
                }
            }
        }
        proposal
    }
}
