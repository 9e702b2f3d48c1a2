//! What a run came to.

use weir_control::{health::assess, state, state::Deployment};
use weir_model::pipeline::{priority::RANKS, slo};
use weir_proto::v1 as pb;

use crate::Simulation;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub pipelines: Vec<PipelineOutcome>,
    pub wan_bytes_per_second: f64,
    /// Those that did something or found something, each with its time.
    pub decisions: Vec<(f64, pb::Decision)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PipelineOutcome {
    pub name: String,
    /// One for each interval.
    pub points: Vec<Point>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Point {
    pub offered_per_second: f64,
    pub shed_per_second: f64,
    /// Over all its workers. The limit includes loans.
    pub limit_millicores: f64,
    pub used_millicores: f64,
    /// The p95 that is nearest to its objective or furthest beyond, and that objective.
    pub p95_and_objective: Option<(f64, f64)>,
    /// An objective was missed, or nothing finished while events piled up.
    pub late: bool,
    pub late_by_priority: [bool; RANKS],
    pub behind: bool,
}

/// Shares of intervals, and means over time of sums over pipelines.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub late: f64,
    pub late_by_priority: [f64; RANKS],
    pub limit_millicores: f64,
    pub used_millicores: f64,
    pub shed_share: f64,
}

impl Totals {
    pub fn of(pipelines: &[PipelineOutcome]) -> Totals {
        let points = || pipelines.iter().flat_map(|pipeline| &pipeline.points);
        let mean =
            |value: &dyn Fn(&Point) -> f64| points().map(value).sum::<f64>() / points().count().max(1) as f64;
        Totals {
            late: mean(&|point| point.late.into()),
            late_by_priority: std::array::from_fn(|rank| mean(&|point| point.late_by_priority[rank].into())),
            limit_millicores: mean(&|point| point.limit_millicores) * pipelines.len() as f64,
            used_millicores: mean(&|point| point.used_millicores) * pipelines.len() as f64,
            shed_share: mean(&|point| point.shed_per_second)
                / mean(&|point| point.offered_per_second).max(1e-12),
        }
    }
}

impl Outcome {
    pub(crate) fn new(simulation: &Simulation) -> Outcome {
        let pipeline =
            |index| PipelineOutcome { name: simulation.pipeline_name(index).clone(), points: Vec::new() };
        Outcome { pipelines: (0..simulation.members.len()).map(pipeline).collect(), ..Outcome::default() }
    }

    pub(crate) fn record(&mut self, simulation: &Simulation, state: &state::State, snapshot: &pb::Snapshot) {
        for pipeline in &mut self.pipelines {
            pipeline.points.push(point(simulation, &state.deployments[&pipeline.name], snapshot));
        }
    }
}

pub(crate) fn point(simulation: &Simulation, deployment: &Deployment, snapshot: &pb::Snapshot) -> Point {
    let Ok(health) = assess(deployment, snapshot) else { return Point::default() };
    let (metrics, objectives) = (health.metrics, slo::objectives(&deployment.pipeline));
    let is_late = |wanted: usize| {
        let judge = |sink: &pb::OperatorMetrics| {
            let is_it = |name: &str, rank| (name, rank) == (&sink.name, wanted);
            Some(slo::latencies(metrics, is_it).quantile_seconds(0.95)? > slo::range(&objectives, is_it).0)
        };
        let sinks = metrics.operators.iter().filter(|operator| !operator.latencies.is_empty());
        simulation.settings.mix[wanted] > 0.0 && sinks.filter_map(judge).max().unwrap_or(health.behind)
    };
    let p95_and_objective = health.worst.as_ref().map(|(objective, p95)| (*p95, objective.seconds));
    Point {
        offered_per_second: metrics.offered_per_second,
        shed_per_second: metrics.shed_per_second,
        limit_millicores: metrics.workers.iter().map(|worker| worker.mean_limit_millicores).sum(),
        used_millicores: metrics.workers.iter().map(|worker| worker.used_millicores).sum(),
        p95_and_objective,
        late: p95_and_objective.map_or(health.behind, |(p95, objective)| p95 > objective),
        late_by_priority: std::array::from_fn(is_late),
        behind: health.behind,
    }
}
