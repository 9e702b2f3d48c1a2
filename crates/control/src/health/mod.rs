//! Assesses how a pipeline is doing, from one interval's measurements.

pub mod figures;
pub mod symptoms;

use weir_model::{
    ids::NodeName,
    pipeline::slo::{self, Objective},
    units::{show_duration, show_number},
};
use weir_proto::v1 as pb;

use crate::state::Deployment;

pub const ON_LOAN: &str = "of CPU on loan";

#[derive(Clone, Debug)]
pub struct Health<'a> {
    pub metrics: &'a pb::PipelineMetrics,
    /// This is the objective that is nearest to being missed, or furthest exceeded, with its measured p95.
    pub worst: Option<(Objective, f64)>,
    pub loosest_seconds: f64,
    pub backlog_events: u64,
    /// More events are waiting than arrive within the loosest objective.
    pub behind: bool,
    /// The pipeline is behind, misses an objective, or sheds events.
    pub late: bool,
}

pub fn metrics_of<'a>(
    deployment: &Deployment,
    snapshot: &'a pb::Snapshot,
) -> Option<&'a pb::PipelineMetrics> {
    let name = &deployment.name;
    let from = &snapshot.pipelines[snapshot.pipelines.partition_point(|metrics| *metrics.name < **name)..];
    from.iter().take_while(|metrics| metrics.name == *name).find(|metrics| metrics.uid == deployment.uid)
}

/// Fails if any operator has not reported, since nothing should be decided on partial measurements.
pub fn assess<'a>(deployment: &Deployment, snapshot: &'a pb::Snapshot) -> Result<Health<'a>, String> {
    if deployment.paused {
        return Err("it is paused".to_owned());
    }
    let metrics = metrics_of(deployment, snapshot).ok_or("no worker has reported")?;
    for (name, ownership) in &deployment.operators {
        if !metrics.operators.iter().any(|operator| operator.name == *name && operator.node == ownership.node)
        {
            return Err(format!("{} has not reported on `{name}`", ownership.node));
        }
    }
    let objectives = slo::objectives(&deployment.pipeline);
    let loosest_seconds = slo::range(&objectives, |_, _| true).1;
    let measured = objectives
        .into_iter()
        .filter_map(|objective| objective.p95_seconds(metrics).map(|p95| (objective, p95)));
    let worst = measured.max_by(|a, b| (a.1 / a.0.seconds).total_cmp(&(b.1 / b.0.seconds)));
    let backlog_events =
        workers(deployment, metrics).map(|worker| worker.backlog_events).fold(0, u64::saturating_add);
    let behind = backlog_events as f64 > (metrics.offered_per_second * loosest_seconds).max(1.0);
    let missed = worst.as_ref().is_some_and(|(objective, p95)| *p95 > objective.seconds);
    let late = behind || missed || metrics.shed_per_second > 0.0;
    Ok(Health { metrics, worst, loosest_seconds, backlog_events, behind, late })
}

/// Returns the workers' metrics, without those of workers that have stopped since they reported.
pub fn workers<'a>(
    deployment: &'a Deployment,
    metrics: &'a pb::PipelineMetrics,
) -> impl Iterator<Item = &'a pb::WorkerMetrics> {
    let hosts = deployment.hosts();
    metrics.workers.iter().filter(move |worker| hosts.contains(NodeName::of(&worker.node)))
}

/// Returns how long an event keeps an operator busy, with its waits but not those for its CPU limit.
pub fn busy_seconds(metrics: &pb::PipelineMetrics, operator: &pb::OperatorMetrics) -> f64 {
    let throttled = metrics
        .workers
        .iter()
        .find(|worker| worker.node == operator.node)
        .map_or(0.0, |worker| worker.throttled_share);
    operator.timing.as_ref().map_or(0.0, |timing| timing.busy_seconds * (1.0 - throttled).max(0.0))
}

impl Health<'_> {
    pub fn trigger(&self) -> pb::Trigger {
        if self.late { pb::Trigger::Late } else { pb::Trigger::OnTime }
    }

    /// Returns whether the pipeline cannot handle all the load that is offered.
    pub fn overloaded(&self) -> bool {
        self.behind || self.metrics.shed_per_second > 0.0
    }

    /// Finds an operator that could not keep up with its load even if no limit held it back. Returns it with the time
    /// that each event takes it.
    pub fn outpaced(&self) -> Option<(&pb::OperatorMetrics, f64)> {
        let mut paces = self.metrics.operators.iter().map(|own| (own, busy_seconds(self.metrics, own)));
        paces.find(|(own, seconds)| own.offered_per_second() * seconds > 1.0)
    }

    pub fn summary(&self) -> String {
        let latency = self.worst.as_ref().map_or("p95 is unknown".to_owned(), |(objective, p95)| {
            format!(
                "{} is {} against {}",
                objective.name(),
                show_duration(*p95),
                show_duration(objective.seconds)
            )
        });
        let mut summary = format!("{latency} at {} events/s", show_number(self.metrics.offered_per_second));
        let lent: f64 = self.metrics.workers.iter().map(|worker| worker.lent_millicores).sum();
        let notes = [
            self.behind.then(|| format!("{} events waiting", self.backlog_events)),
            (self.metrics.shed_per_second > 0.0)
                .then(|| format!("{} events/s shed", show_number(self.metrics.shed_per_second))),
            (lent > 0.0).then(|| format!("{}m {ON_LOAN}", lent.ceil())),
        ];
        for (note, joint) in notes.into_iter().flatten().zip([", with ", " and ", " and "]) {
            summary.extend([joint, &note]);
        }
        summary
    }
}
