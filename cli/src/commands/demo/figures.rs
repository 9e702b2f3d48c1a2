//! The demo's measured figures, for a stretch of its run.

use serde_json::{Value, json};
use weir_model::{
    latency::LatencyHistogram,
    units::{show_bytes, show_duration, show_number},
};
use weir_proto::v1 as pb;

use crate::common::output::{header, shown, table};

/// The monitor's view of one interval, and what crossed the emulated WAN in it.
pub struct Sample {
    pub metrics: pb::PipelineMetrics,
    pub wan_bytes_per_second: f64,
}

/// Each is `None` for a stretch without samples.
pub struct Figures {
    load: Option<f64>,
    p95_seconds: Option<f64>,
    wan_bytes_per_second: Option<f64>,
    limit_millicores: Option<f64>,
    used_millicores: Option<f64>,
}

impl Figures {
    /// Over the last three samples, when the loop has had the most time to act.
    pub fn at_end_of(samples: &[Sample]) -> Figures {
        let samples = &samples[samples.len().saturating_sub(3)..];
        let mean = |of: fn(&Sample) -> f64| {
            (!samples.is_empty()).then(|| samples.iter().map(of).sum::<f64>() / samples.len() as f64)
        };
        let mut latency = LatencyHistogram::default();
        samples
            .iter()
            .flat_map(|sample| &sample.metrics.latency)
            .for_each(|histogram| latency.merge(histogram));
        Figures {
            load: mean(|sample| sample.metrics.offered_per_second),
            p95_seconds: latency.quantile_seconds(0.95),
            wan_bytes_per_second: mean(|sample| sample.wan_bytes_per_second),
            limit_millicores: mean(|sample| {
                sample.metrics.workers.iter().map(|worker| f64::from(worker.limit_millicores)).sum()
            }),
            used_millicores: mean(|sample| {
                sample.metrics.workers.iter().map(|worker| worker.used_millicores).sum()
            }),
        }
    }

    pub fn json(&self) -> Value {
        json!({
            "events_per_second": self.load,
            "p95_ms": self.p95_seconds.map(|seconds| seconds * 1e3),
            "wan_bytes_per_s": self.wan_bytes_per_second,
            "limit_millicores": self.limit_millicores,
            "used_millicores": self.used_millicores,
        })
    }
}

pub fn compare(stretches: &[Figures; 3]) -> String {
    let row = |name: &str, cell: fn(&Figures) -> String| {
        std::iter::once(name.to_owned()).chain(stretches.iter().map(cell)).collect()
    };
    table(
        "  ",
        [
            header(&["", "BEFORE", "AFTER THE MOVE", "UNDER THE SURGE"]),
            row("load", |figures| shown(figures.load, |load| show_number(load) + " events/s")),
            row("p95 latency", |figures| shown(figures.p95_seconds, show_duration)),
            row("WAN traffic", |figures| shown(figures.wan_bytes_per_second, |rate| show_bytes(rate) + "/s")),
            row("CPU limits", |figures| shown(figures.limit_millicores, |cpu| format!("{cpu:.0}m"))),
            row("CPU used", |figures| shown(figures.used_millicores, |cpu| format!("{cpu:.0}m"))),
        ],
    )
}
