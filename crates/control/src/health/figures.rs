//! Computes the few figures by which decisions are compared and a pipeline's history is drawn.

use weir_model::pipeline::{
    priority::{PRIORITIES, RANKS},
    slo,
    template::{crossings, receiver, site_of},
};
use weir_proto::v1 as pb;

use super::{assess, workers};
use crate::state::{Deployment, State};

/// Returns `None` while a measurement is missing.
pub fn measure(state: &State, deployment: &Deployment, snapshot: &pb::Snapshot) -> Option<pb::Figures> {
    let health = assess(deployment, snapshot).ok()?;
    let total =
        |figure: fn(&pb::WorkerMetrics) -> f64| Some(workers(deployment, health.metrics).map(figure).sum());
    Some(pb::Figures {
        p95_seconds: health.worst.as_ref().map(|(_, p95)| *p95),
        objective_seconds: Some(
            health.worst.as_ref().map_or(health.loosest_seconds, |(worst, _)| worst.seconds),
        ),
        late: Some(health.late),
        offered_per_second: Some(health.metrics.offered_per_second),
        backlog_events: Some(health.backlog_events as f64),
        wan_bytes_per_second: Some(wan_bytes_per_second(state, deployment, health.metrics)),
        limit_millicores: total(|worker| worker.limit_millicores.into()),
        used_millicores: total(|worker| worker.used_millicores),
        chance_late: None,
    })
}

fn wan_bytes_per_second(state: &State, deployment: &Deployment, metrics: &pb::PipelineMetrics) -> f64 {
    let pipeline = &*deployment.pipeline;
    let site = |operator: &String| {
        let owner = deployment
            .operators
            .get(operator)
            .or_else(|| deployment.partners.values().next()?.operators.get(operator));
        Some(&state.nodes.get(&owner?.node)?.agent.site)
    };
    let sent = |stream: &pb::Stream| {
        let from = metrics.operators.iter().find(|operator| operator.name == stream.from)?;
        let share = from.output_shares.get(&receiver(pipeline, stream)).unwrap_or(&1.0);
        Some(from.processed_per_second * from.selectivity? * share * from.output_size_bytes?)
    };
    let leaving =
        crossings(pipeline).iter().filter(|stream| site_of(pipeline).is_some() && site(&stream.to).is_some());
    let crossing =
        pipeline.streams.iter().chain(leaving).filter(|stream| site(&stream.from) != site(&stream.to));
    crossing.filter_map(sent).fold(0.0, |total, bytes| total + bytes)
}

/// Returns the p95 latency and the objective for each sink and priority at which an event arrived.
pub fn by_priority(deployment: &Deployment, metrics: &pb::PipelineMetrics) -> Vec<pb::PriorityPoint> {
    let objectives = slo::objectives(&deployment.pipeline);
    let point = |(sink, rank): (&pb::OperatorMetrics, usize)| {
        let is_it = |name: &str, other| (name, other) == (&sink.name, rank);
        Some(pb::PriorityPoint {
            priority: PRIORITIES[rank].into(),
            p95_seconds: slo::latencies(metrics, is_it).quantile_seconds(0.95)?,
            objective_seconds: slo::range(&objectives, is_it).0,
            sink: sink.name.clone(),
        })
    };
    let is_sink = |operator: &&pb::OperatorMetrics| {
        !operator.latencies.is_empty()
            && objectives.iter().any(|objective| objective.covers_sink(&operator.name))
    };
    let sinks = metrics.operators.iter().filter(is_sink);
    sinks.flat_map(|sink| (0..RANKS).map(move |rank| (sink, rank))).filter_map(point).collect()
}

/// Returns the point that is nearest to missing its objective, or furthest beyond it.
pub fn worst<'a>(points: impl Iterator<Item = &'a pb::PriorityPoint>) -> Option<&'a pb::PriorityPoint> {
    points.max_by(|a, b| {
        (a.p95_seconds / a.objective_seconds).total_cmp(&(b.p95_seconds / b.objective_seconds))
    })
}
