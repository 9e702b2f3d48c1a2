//! Which events a pipeline lets Weir drop.

use weir_proto::v1 as pb;

use super::{
    priority::{LOW, RANKS, Rank, Scheduler, rank},
    slo,
};
use crate::basics::problem::Problems;

/// Events are shed at a third of their objective, since those kept need at least as long again to finish.
const DEFAULT_SHARE_OF_OBJECTIVE: f64 = 1.0 / 3.0;

fn most_urgent(shedding: &pb::Shedding) -> Rank {
    if shedding.up_to() == pb::Priority::Unspecified { LOW } else { rank(shedding.up_to()) }
}

/// Returns, for each priority, the age in seconds from which a waiting event may be dropped, if ever.
pub fn stale_after(pipeline: &pb::Pipeline) -> [Option<f64>; RANKS] {
    let objectives = slo::objectives(pipeline);
    std::array::from_fn(|priority| {
        let shedding = pipeline.shedding.filter(|shedding| priority >= most_urgent(shedding))?;
        let loosest = slo::range(&objectives, |_, rank| rank == priority).1;
        Some(shedding.older_than_seconds.unwrap_or(DEFAULT_SHARE_OF_OBJECTIVE * loosest))
    })
}

pub(crate) fn check(pipeline: &pb::Pipeline, problems: &mut Problems) {
    let Some(shedding) = pipeline.shedding else { return };
    shedding
        .older_than_seconds
        .into_iter()
        .for_each(|age| _ = problems.positive("shedding", "older_than_seconds", age));
    if pb::Priority::try_from(shedding.up_to).is_err() {
        problems.add("shedding.up_to", "unknown priority", "use low, medium or high");
    } else if Scheduler::of(pipeline) != Scheduler::Priority {
        let message = "only the `priority` scheduler can shed the lowest priority first";
        problems.add("shedding", message, "remove `scheduler` or `shedding`");
    } else if most_urgent(&shedding) == LOW
        && pipeline.operators.iter().all(|operator| operator.priority.is_none())
    {
        let fix = "give an operator a `priority`, or write `shedding: {up_to: medium}`";
        problems.add("shedding", "all events are of medium priority, so none could be shed", fix);
    }
}
