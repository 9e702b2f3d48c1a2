//! Judges whether a plan is worth its moves, and says in units what it changes.

use weir_proto::v1 as pb;

use super::NoMoveReason;
use crate::{health::Health, placement::pricing::differences, state::Deployment};

/// A move must save this share of the cost, and this much of it, with its pause priced in.
const LEAST_GAIN: (f64, f64) = (0.05, 0.002);
/// A saving may use latency up to this share of the objective. Below it, a pipeline is well within its objective.
pub const LATENCY_HEADROOM: f64 = 0.8;
/// Traffic or money that differs by less than this share is the same.
const SAME: f64 = 0.01;

pub fn worth_it(
    deployment: &Deployment,
    health: &Health,
    plan: &pb::PlanResponse,
) -> Result<String, NoMoveReason> {
    let [before, after] =
        [&plan.before, &plan.after].map(|evaluation| evaluation.clone().unwrap_or_default());
    let first = |violations: &[pb::Violation]| {
        violations.first().map(|first| first.message.clone()).unwrap_or_default()
    };
    match (before.cost, after.cost) {
        (_, None) => return Err(NoMoveReason::NothingFits(first(&plan.blockers))),
        _ if plan.migrations.is_empty() => return Err(NoMoveReason::NoBetterPlacement),
        (None, Some(_)) => return Ok(format!("where it runs now, {}", first(&before.violations))),
        (Some(_), Some(_)) => {}
    }
    let [old, new] = [&before, &after].map(|evaluation| evaluation.metrics.unwrap_or_default().latency_s());
    let (objective, p95) = health
        .worst
        .as_ref()
        .map_or((health.loosest_seconds, old), |(objective, p95)| (objective.seconds, *p95));
    let reason =
        saving(deployment, !health.late && p95 <= LATENCY_HEADROOM * objective, [&before, &after], 1.0)?;
    // The model sums over all paths, so no single path gains more latency than this.
    if new - old > (LATENCY_HEADROOM * objective - p95).max(LEAST_GAIN.0 * p95.min(objective)) {
        return Err(NoMoveReason::WouldBeLate);
    }
    Ok(reason)
}

/// Says what a feasible plan saves, if that is enough for the `share` of the pipelines in it that move.
pub fn saving(
    deployment: &Deployment,
    is_well_on_time: bool,
    [before, after]: [&pb::Evaluation; 2],
    share: f64,
) -> Result<String, NoMoveReason> {
    let (was, is) = before.cost.zip(after.cost).ok_or(NoMoveReason::NoBetterPlacement)?;
    if was - is < share * (LEAST_GAIN.0 * was).max(LEAST_GAIN.1) {
        return Err(NoMoveReason::NoBetterPlacement);
    }
    let [old, new] = [before, after].map(|evaluation| evaluation.metrics.unwrap_or_default());
    let bills =
        [pb::Metrics::wan_bytes_per_s, pb::Metrics::usd_per_month].map(|figure| (figure(&old), figure(&new)));
    let is_dearer = bills.iter().any(|(old, new)| *new > (1.0 + SAME) * old)
        && bills.iter().all(|(old, new)| *new >= (1.0 - SAME) * old);
    // Users who have written an `objective` have said what speed is worth to them.
    if is_dearer && is_well_on_time && deployment.pipeline.objective.is_none() {
        return Err(NoMoveReason::OnlyFaster);
    }
    let changes: Vec<_> = differences(&old, &pb::Metrics { downtime_s: old.downtime_s, ..new })
        .map(|(what, old, new)| format!("{what} from {old} to {new}"))
        .collect();
    Ok(format!(
        "the plan takes {}",
        if changes.is_empty() { "a little less".to_owned() } else { changes.join(", and ") }
    ))
}
