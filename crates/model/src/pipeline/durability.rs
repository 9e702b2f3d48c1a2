//! A pipeline's settings for surviving crashes, cut links and lost nodes.

use weir_proto::v1 as pb;

use crate::{
    basics::{labels, problem::Problems},
    catalog::Catalog,
};

const DEFAULT_CHECKPOINT_SECONDS: f64 = 1.0;
const DEFAULT_SPOOL_BYTES: f64 = (256 << 20) as f64;
/// A spool is bounded because a checkpoint names each of its files.
const LARGEST_SPOOL_BYTES: f64 = (16u64 << 30) as f64;

pub fn checkpoint_seconds(pipeline: &pb::Pipeline) -> f64 {
    pipeline.checkpoint_interval_seconds.unwrap_or(DEFAULT_CHECKPOINT_SECONDS)
}

pub fn spool_bytes(stream: &pb::Stream) -> u64 {
    stream.spool_bytes.unwrap_or(DEFAULT_SPOOL_BYTES) as u64
}

/// Returns why the operator can never leave its node, or `None` if it can.
pub fn anchor(operator: &pb::Operator, catalog: &dyn Catalog) -> Option<String> {
    if !operator.pin.is_empty() {
        let kind = if labels::is_selector(&operator.pin) { "a node with " } else { "" };
        return Some(format!("it is pinned to {kind}{}", operator.pin));
    }
    catalog.settings(operator)?.anchor()
}

pub(crate) fn check(pipeline: &pb::Pipeline, problems: &mut Problems) {
    if !(0.1..=3600.0).contains(&checkpoint_seconds(pipeline)) {
        let message = "a checkpoint interval must be from 100 ms to 1 h";
        problems.add("checkpoint_interval_seconds", message, "write it like 1s");
    }
    for (index, stream) in pipeline.streams.iter().enumerate() {
        if stream.spool_bytes.is_some_and(|bytes| !(0.0..=LARGEST_SPOOL_BYTES).contains(&bytes)) {
            let at = format!("streams[{index}].spool_bytes");
            problems.add(at, "a spool must be from 0 to 16 GiB", "write it like 256MiB");
        }
        if pb::WhenFull::try_from(stream.when_full).is_err() {
            let at = format!("streams[{index}].when_full");
            problems.add(at, "unknown policy", "use wait, drop-oldest or drop-newest");
        }
    }
}
