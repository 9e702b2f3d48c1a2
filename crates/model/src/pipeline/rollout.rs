//! How fast a revision may spread.

use weir_proto::v1 as pb;

use crate::basics::problem::Problems;

const DEFAULT_BATCH: u32 = 3;
const LARGEST_BATCH: u32 = 1000;
/// This covers two reports of an agent at its default interval.
const DEFAULT_SOAK_SECONDS: f64 = 10.0;
const LONGEST_SOAK_SECONDS: f64 = 86_400.0;

/// Returns whether the pipeline's instances are watched after an update. Other pipelines only have to start.
pub fn is_gradual(pipeline: &pb::Pipeline) -> bool {
    pipeline.for_each.is_some() || pipeline.rollout.is_some()
}

/// Returns whether nothing more will happen until a node returns, a retry is due, or a user acts.
pub fn is_settled(rollout: &pb::Rollout) -> bool {
    !rollout
        .instances
        .iter()
        .any(|own| matches!(own.state(), pb::InstanceState::Queued | pb::InstanceState::Updating))
}

pub fn batch(pipeline: &pb::Pipeline) -> usize {
    pipeline.rollout.and_then(|policy| policy.batch).unwrap_or(DEFAULT_BATCH) as usize
}

pub fn soak_seconds(pipeline: &pb::Pipeline) -> f64 {
    pipeline.rollout.and_then(|policy| policy.soak_seconds).unwrap_or(DEFAULT_SOAK_SECONDS)
}

pub(crate) fn check(pipeline: &pb::Pipeline, problems: &mut Problems) {
    if !(1..=LARGEST_BATCH as usize).contains(&batch(pipeline)) {
        problems.add("rollout.batch", "a batch is from 1 to 1,000 instances", "write it like 3");
    }
    if !(0.0..=LONGEST_SOAK_SECONDS).contains(&soak_seconds(pipeline)) {
        problems.add("rollout.soak_seconds", "a soak is from 0 to a day", "write it like 30s");
    }
}
