//! How a pipeline is doing, by one interval's measurements.

use weir_model::units::{show_duration, show_number};
use weir_proto::v1 as pb;

use crate::state::{self, hosts};

/// A pipeline without an objective is only kept from falling behind.
const DEFAULT_SLO_SECONDS: f64 = 1.0;

#[derive(Clone, Debug)]
pub struct Health<'a> {
    pub metrics: &'a pb::PipelineMetrics,
    pub slo_seconds: f64,
    pub backlog_events: u64,
    /// More is waiting than arrives within the objective.
    pub behind: bool,
    pub late: bool,
}

/// The error says what is unknown. Nothing is decided on part of a picture.
pub fn assess<'a>(deployment: &pb::Deployment, snapshot: &'a pb::Snapshot) -> Result<Health<'a>, String> {
    let metrics = snapshot
        .pipelines
        .iter()
        .find(|metrics| metrics.uid == deployment.uid)
        .ok_or("no worker has reported")?;
    for (name, ownership) in &deployment.operators {
        if !metrics.operators.iter().any(|operator| operator.name == *name && operator.node == ownership.node)
        {
            return Err(format!("{} has not reported on `{name}`", ownership.node));
        }
    }
    let slo_seconds = state::pipeline(deployment).slo.map_or(DEFAULT_SLO_SECONDS, |slo| slo.p95_seconds);
    let backlog_events =
        workers(deployment, metrics).map(|worker| worker.backlog_events).fold(0, u64::saturating_add);
    let behind = backlog_events as f64 > (metrics.offered_per_second * slo_seconds).max(1.0);
    let late = behind || metrics.p95_seconds.is_some_and(|p95| p95 > slo_seconds);
    Ok(Health { metrics, slo_seconds, backlog_events, behind, late })
}

/// Without those that have stopped since they reported.
pub fn workers<'a>(
    deployment: &'a pb::Deployment,
    metrics: &'a pb::PipelineMetrics,
) -> impl Iterator<Item = &'a pb::WorkerMetrics> {
    let hosts = hosts(deployment);
    metrics.workers.iter().filter(move |worker| hosts.contains(worker.node.as_str()))
}

impl Health<'_> {
    pub fn trigger(&self) -> pb::Trigger {
        if self.late { pb::Trigger::Late } else { pb::Trigger::OnTime }
    }

    pub fn summary(&self) -> String {
        let (load, objective) =
            (show_number(self.metrics.offered_per_second), show_duration(self.slo_seconds));
        let latency = self.metrics.p95_seconds.map_or("unknown".to_owned(), show_duration);
        let backlog = if self.behind {
            format!(", with {} events waiting", self.backlog_events)
        } else {
            String::new()
        };
        format!("p95 is {latency} against {objective} at {load} events/s{backlog}")
    }
}
