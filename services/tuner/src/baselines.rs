//! Rules to compare the optimisers with.

use std::collections::BTreeMap;

use weir_proto::v1 as pb;

use crate::proposal::{Measured, assigned, capacity::Claim};

const DEFAULT_STEP_MILLICORES: u32 = 50;
/// These four are the defaults of the Kubernetes Vertical Pod Autoscaler for CPU.
const PERCENTILE: f64 = 0.9;
const MARGIN: f64 = 1.15;
const HALF_LIFE_SECONDS: f64 = 86_400.0;
const BUCKET_GROWTH: f64 = 1.05;

pub(crate) fn fixed(measured: &Measured, millicores: Option<u32>) -> Vec<Claim> {
    let claim = |worker| {
        Claim::whole(
            measured.limit(millicores.unwrap_or(assigned(worker)).into()),
            "the limit is static".to_owned(),
        )
    };
    measured.pipeline.workers.iter().map(claim).collect()
}

/// A step up when late. A step down when well on time, unless that would go below what is used.
pub(crate) fn hill_climb(measured: &Measured, step: Option<u32>) -> Vec<Claim> {
    let step = f64::from(step.unwrap_or(DEFAULT_STEP_MILLICORES));
    let relaxed = measured.p95_ms().unwrap_or_default() < measured.pipeline.slo_p95_ms / 2.0;
    let claim = |worker: &pb::TuneWorker| {
        let limit = f64::from(assigned(worker));
        let (next, reason) = match () {
            () if measured.late() => (limit + step, "it is late, so the limit climbs a step"),
            () if relaxed && limit - step > worker.used_millicores => {
                (limit - step, "it has a step to spare")
            }
            () => (limit, "it has no step to spare"),
        };
        Claim::whole(measured.limit(next), reason.to_owned())
    };
    measured.pipeline.workers.iter().map(claim).collect()
}

#[derive(Clone, prost::Message)]
pub(crate) struct Usage {
    #[prost(btree_map = "string, message", tag = "1")]
    by_node: BTreeMap<String, Histogram>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Histogram {
    /// Decayed seconds, by the power of the growth that is the bucket's upper bound.
    #[prost(btree_map = "int32, double", tag = "1")]
    buckets: BTreeMap<i32, f64>,
}

impl Usage {
    pub fn propose(&mut self, measured: &Measured) -> Vec<Claim> {
        let mut known = std::mem::take(&mut self.by_node);
        let claim = |worker: &pb::TuneWorker| {
            let Histogram { mut buckets } = known.remove(&worker.node).unwrap_or_default();
            let decay = 0.5f64.powf(measured.seconds / HALF_LIFE_SECONDS);
            buckets.values_mut().for_each(|seconds| *seconds *= decay);
            *buckets.entry(worker.used_millicores.max(1.0).log(BUCKET_GROWTH).ceil() as i32).or_default() +=
                measured.seconds;
            let mut below = PERCENTILE * buckets.values().sum::<f64>();
            let reached = buckets.iter().find(|(_, seconds)| {
                below -= **seconds;
                below <= 0.0
            });
            let usual = reached.map_or(worker.used_millicores, |(power, _)| BUCKET_GROWTH.powi(*power));
            self.by_node.insert(worker.node.clone(), Histogram { buckets });
            Claim::whole(
                measured.limit(usual * MARGIN),
                format!("it uses up to {usual:.0}m for 90% of the time"),
            )
        };
        measured.pipeline.workers.iter().map(claim).collect()
    }
}
