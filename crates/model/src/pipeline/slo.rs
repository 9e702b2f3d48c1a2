//! Which latency objective holds for which events.

use weir_proto::v1 as pb;

use super::{
    priority::{NAMES, RANKS, Rank, rank},
    streams,
};
use crate::basics::{latency::LatencyHistogram, problem::Problems};

/// Events without an objective get this loose one, which only keeps them from falling behind.
pub const DEFAULT_SECONDS: f64 = 1.0;
const LONGEST_SECONDS: f64 = 30.0 * 86_400.0;
/// Gathering takes this share of the tightest objective, within these bounds.
const GATHER_SHARE: f64 = 0.04;
const GATHER_SECONDS: (f64, f64) = (0.002, 0.008);

/// An objective bounds the 95th percentile of the latency of some events.
#[derive(Clone, Debug, PartialEq)]
pub struct Objective {
    /// These say where it was written. `None` means the whole pipeline, or all remaining priorities.
    pub sink: Option<String>,
    pub priority: Option<Rank>,
    pub seconds: f64,
    covers: Vec<(String, Rank)>,
}

fn by_priority(slo: &pb::Slo) -> [Option<f64>; RANKS] {
    [slo.high_p95_seconds, slo.medium_p95_seconds, slo.low_p95_seconds]
}

/// Lists the objectives. Each pair of a sink and a priority falls under the first that exists of these: the
/// sink's for that priority, the sink's `p95`, the pipeline's for that priority, the pipeline's `p95`.
pub fn objectives(pipeline: &pb::Pipeline) -> Vec<Objective> {
    let mut objectives: Vec<Objective> = Vec::new();
    // A sink that takes only dead letters has no objective, unless it sets one itself.
    let flow = streams::main_flow(pipeline);
    let is_sink = |operator: &&pb::Operator| {
        streams::is_sink(pipeline, &operator.name)
            && (flow.contains(operator.name.as_str()) || operator.slo.is_some())
    };
    for operator in pipeline.operators.iter().filter(is_sink) {
        for rank in 0..RANKS {
            let written = |sink: Option<&String>, slo: Option<pb::Slo>| {
                let own = by_priority(&slo?)[rank].map(|seconds| (sink.cloned(), Some(rank), seconds));
                own.or_else(|| Some((sink.cloned(), None, slo?.p95_seconds?)))
            };
            let (sink, priority, seconds) = written(Some(&operator.name), operator.slo)
                .or_else(|| written(None, pipeline.slo))
                .unwrap_or((None, None, DEFAULT_SECONDS));
            let covered = (operator.name.clone(), rank);
            match objectives.iter_mut().find(|known| (&known.sink, known.priority) == (&sink, priority)) {
                Some(known) => known.covers.push(covered),
                None => objectives.push(Objective { sink, priority, seconds, covers: vec![covered] }),
            }
        }
    }
    objectives
}

/// Returns the tightest and the loosest objective that covers a sink and priority for which `wanted` holds.
pub fn range(objectives: &[Objective], wanted: impl Fn(&str, Rank) -> bool) -> (f64, f64) {
    let covering =
        objectives.iter().filter(|objective| objective.covers.iter().any(|(sink, rank)| wanted(sink, *rank)));
    let bounds = covering.map(|objective| (objective.seconds, objective.seconds));
    bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((DEFAULT_SECONDS, DEFAULT_SECONDS))
}

/// Returns how long a source lets rows gather, since waking every operator costs more than most events do.
pub fn gather_seconds(objectives: &[Objective]) -> f64 {
    (GATHER_SHARE * range(objectives, |_, _| true).0).clamp(GATHER_SECONDS.0, GATHER_SECONDS.1)
}

/// Merges the latencies of the sinks and priorities for which `wanted` holds.
pub fn latencies(metrics: &pb::PipelineMetrics, wanted: impl Fn(&str, Rank) -> bool) -> LatencyHistogram {
    let mut merged = LatencyHistogram::default();
    for sink in &metrics.operators {
        let lanes = sink.latencies.iter().filter(|lane| wanted(&sink.name, rank(lane.priority())));
        lanes.flat_map(|lane| &lane.histogram).for_each(|histogram| merged.merge(histogram));
    }
    merged
}

impl Objective {
    /// Returns the measured p95, or `None` if none of the objective's events finished.
    pub fn p95_seconds(&self, metrics: &pb::PipelineMetrics) -> Option<f64> {
        let covered =
            |sink: &str, rank| self.covers.iter().any(|own| (own.0.as_str(), own.1) == (sink, rank));
        latencies(metrics, covered).quantile_seconds(0.95)
    }

    pub fn covers_sink(&self, name: &str) -> bool {
        self.covers.iter().any(|(sink, _)| sink == name)
    }

    /// Returns a name for users, such as "p95 of high priority at `alarms`".
    pub fn name(&self) -> String {
        let priority = self.priority.map(|rank| format!(" of {} priority", NAMES[rank]));
        let sink = self.sink.as_ref().map(|sink| format!(" at `{sink}`"));
        format!("p95{}{}", priority.unwrap_or_default(), sink.unwrap_or_default())
    }
}

pub(crate) fn check(at: &str, slo: &pb::Slo, problems: &mut Problems) {
    if *slo == pb::Slo::default() {
        problems.add(at, "the objective has no bound", "add one, as in `p95: 200ms` or `high: 50ms`");
    }
    let lanes = NAMES.into_iter().map(|name| format!("{name}_p95_seconds")).zip(by_priority(slo));
    for (field, seconds) in lanes.chain([("p95_seconds".to_owned(), slo.p95_seconds)]) {
        match seconds {
            Some(seconds) if seconds > LONGEST_SECONDS => problems.add(
                format!("{at}.{field}"),
                "an objective is at most 30 days",
                "write it like 200ms",
            ),
            seconds => seconds.into_iter().for_each(|seconds| _ = problems.positive(at, &field, seconds)),
        }
    }
}
