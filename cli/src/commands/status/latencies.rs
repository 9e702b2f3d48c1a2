//! A pipeline's latencies by sink and priority, beside their objectives.

use serde_json::{Map, Value, json};
use weir_model::{
    latency::LatencyHistogram,
    pipeline::{
        priority::{self, MEDIUM, NAMES, RANKS, Rank},
        slo::{self, Objective},
    },
    units::show_duration,
};
use weir_proto::v1 as pb;

use crate::common::output::{header, shown, table};

pub struct Latencies<'a> {
    metrics: &'a pb::PipelineMetrics,
    objectives: Vec<Objective>,
    /// Each sink and priority at which an event arrived.
    seen: Vec<(&'a str, Rank)>,
}

impl<'a> Latencies<'a> {
    pub fn new(pipeline: &pb::Pipeline, metrics: &'a pb::PipelineMetrics) -> Self {
        let lanes = |sink: &'a pb::OperatorMetrics| {
            sink.latencies.iter().map(|lane| (sink.name.as_str(), priority::rank(lane.priority())))
        };
        Latencies {
            metrics,
            objectives: slo::objectives(pipeline),
            seen: metrics.operators.iter().flat_map(lanes).collect(),
        }
    }

    fn of(&self, wanted: (&str, Rank)) -> (LatencyHistogram, f64) {
        let is_it = |sink: &str, rank| (sink, rank) == wanted;
        (slo::latencies(self.metrics, is_it), slo::range(&self.objectives, is_it).0)
    }

    /// Empty where the pipeline's one p95 says it all.
    pub fn text(&self) -> String {
        if matches!(self.seen[..], [] | [(_, MEDIUM)]) && self.objectives.len() == 1 {
            return String::new();
        }
        let row = |&(sink, rank): &(&str, Rank)| {
            let (latencies, objective) = self.of((sink, rank));
            let [p50, p95] =
                [0.5, 0.95].map(|quantile| shown(latencies.quantile_seconds(quantile), show_duration));
            vec![
                sink.to_owned(),
                NAMES[rank].to_owned(),
                latencies.events().to_string(),
                p50,
                p95,
                show_duration(objective),
            ]
        };
        table(
            "  ",
            [header(&["SINK", "PRIORITY", "EVENTS", "P50", "P95", "OBJECTIVE"])]
                .into_iter()
                .chain(self.seen.iter().map(row)),
        )
    }

    pub fn json(&self) -> Value {
        let millis = |latencies: &LatencyHistogram, quantile| {
            latencies.quantile_seconds(quantile).map(|seconds| seconds * 1e3)
        };
        let cell = |&(sink, rank): &(&str, Rank)| {
            let (latencies, objective) = self.of((sink, rank));
            json!({
                "sink": sink,
                "priority": NAMES[rank],
                "events": latencies.events(),
                "p50_ms": millis(&latencies, 0.5),
                "p95_ms": millis(&latencies, 0.95),
                "slo_p95_ms": objective * 1e3,
            })
        };
        let of_priority = |wanted: Rank| {
            (
                NAMES[wanted].to_owned(),
                json!(millis(&slo::latencies(self.metrics, |_, rank| rank == wanted), 0.95)),
            )
        };
        let of_sink = |&(wanted, _): &(&str, Rank)| {
            (wanted.to_owned(), json!(millis(&slo::latencies(self.metrics, |sink, _| sink == wanted), 0.95)))
        };
        json!({
            "p95_ms_by_priority": (0..RANKS).map(of_priority).collect::<Map<_, _>>(),
            "p95_ms_by_sink": self.seen.iter().map(of_sink).collect::<Map<_, _>>(),
            "by_sink_and_priority": self.seen.iter().map(cell).collect::<Value>(),
        })
    }
}
