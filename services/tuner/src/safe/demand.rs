//! The CPU that the offered load would take, whether or not it was served.

use std::collections::BTreeMap;

use weir_model::pipeline::tuning::LARGEST_GROWTH;
use weir_proto::v1 as pb;

use crate::proposal::{Measured, saturated};

/// For a worker that is full and late with no backlog to tell by how much, as when it drops events.
const BLIND_GROWTH: f64 = 1.5;
const FULL: f64 = 0.99;

#[derive(Clone, prost::Message)]
pub(super) struct Demand {
    /// At the end of the last interval.
    #[prost(double, optional, tag = "1")]
    pub backlog_events: Option<f64>,
    /// By node: millicores for each event per second, when it last kept up.
    #[prost(btree_map = "string, double", tag = "2")]
    costs: BTreeMap<String, f64>,
}

impl Demand {
    /// Whether these are other workers than last time.
    pub fn has_moved(&self, workers: &[pb::TuneWorker]) -> bool {
        self.costs.len() != workers.len()
            || workers.iter().any(|worker| !self.costs.contains_key(&worker.node))
    }

    /// In millicores, for each worker.
    pub fn measure(&mut self, measured: &Measured) -> Vec<f64> {
        let (backlog, offered) = (measured.backlog_events(), measured.pipeline.events_per_second);
        let inherited = self.backlog_events.replace(backlog);
        // A first backlog may be old, unless someone was too busy to take the load.
        let unexplained = if measured.pipeline.workers.iter().any(saturated) { 0.0 } else { backlog };
        let (before, after) =
            (measured.excess_events(inherited.unwrap_or(unexplained)), measured.excess_events(backlog));
        let served =
            measured.pipeline.processed_per_second.unwrap_or(offered - (after - before) / measured.seconds);
        let growth = if offered == served { 1.0 } else { (offered / served.max(1e-9)).min(LARGEST_GROWTH) };

        let mut costs = std::mem::take(&mut self.costs);
        let demand = |worker: &pb::TuneWorker| {
            let (used, cost) = (worker.used_millicores, costs.remove(&worker.node));
            let usual = cost.map(|cost| cost * offered);
            let full = used >= FULL * f64::from(worker.limit_millicores);
            let demand = worker.demand_millicores.unwrap_or(match usual {
                _ if full && measured.late() && backlog + before == 0.0 && growth == 1.0 => {
                    usual.filter(|usual| *usual > used / FULL).unwrap_or(used * BLIND_GROWTH)
                }
                // It may be before the bottleneck, and have served all, or behind it.
                Some(usual) if !saturated(worker) && measured.pipeline.workers.len() > 1 => {
                    usual.clamp(used.min(used * growth), used.max(used * growth))
                }
                _ => used * growth,
            });
            let cost = if offered > 0.0 { demand / offered } else { cost.unwrap_or_default() };
            self.costs.insert(worker.node.clone(), cost.min(f64::MAX));
            demand
        };
        measured.pipeline.workers.iter().map(demand).collect()
    }

    /// The millicores that would clear the excess backlog on one worker in one second.
    pub fn debt(&self, measured: &Measured, worker: &pb::TuneWorker) -> f64 {
        let offered = measured.pipeline.events_per_second;
        let cost = match self.costs.get(&worker.node) {
            Some(&cost) if cost > 0.0 && offered > 0.0 => cost,
            _ => {
                let served = measured.pipeline.processed_per_second.filter(|served| *served > 0.0);
                served.map_or(self.costs.get(&worker.node).copied().unwrap_or_default(), |served| {
                    worker.used_millicores / served
                })
            }
        };
        cost * measured.excess_events(measured.backlog_events())
    }
}
