//! Checks whether advice still holds. Its age says nothing, so it is compared with the present.

use weir_model::ids::{Epoch, Millicores};
use weir_proto::v1 as pb;

use super::worth::worth_it;
use crate::{
    calibration::Overheads,
    health::assess,
    placement::{pricing::Pricing, scenario, topology::Topology},
    state::{Deployment, State},
};

/// A limit holds while the tuner's latest answer is within this factor of it.
const SAME_LIMIT: f64 = 1.25;

pub(super) fn is_same_limit(advised: u32, latest: u32) -> bool {
    (1.0 / SAME_LIMIT..=SAME_LIMIT).contains(&(f64::from(latest) / f64::from(advised)))
}

/// Checks the advice against `tuned`, the tuner's latest answer. The error says what has changed.
pub fn check(
    advice: &pb::Decision,
    state: &State,
    snapshot: &pb::Snapshot,
    (tuned, overheads): (&pb::TuneResponse, Overheads),
) -> Result<(), String> {
    let deployment =
        state.deployments.get(&advice.pipeline).filter(|deployment| deployment.uid == advice.uid);
    let deployment = deployment.ok_or("the pipeline that it was for is gone")?;
    if deployment.revision != advice.revision {
        return Err(format!(
            "the pipeline was updated since, and revision {} runs now",
            deployment.applied_revision()
        ));
    }
    if deployment.epoch() != Epoch(advice.epoch) || deployment.is_moving() {
        return Err("operators have moved since".to_owned());
    }
    let health =
        assess(deployment, snapshot).map_err(|what| format!("it cannot be checked, since {what}"))?;
    advice.limits.iter().try_for_each(|change| check_limit(change, deployment, tuned))?;
    match advice.shedding {
        Some(true) if !health.overloaded() => return Err("the pipeline keeps up now".to_owned()),
        Some(false) if health.late => return Err("the pipeline is late again".to_owned()),
        _ => {}
    }
    match advice.replicas.as_ref().map(|change| change.nodes.len() > change.from as usize) {
        Some(true) if !health.late => return Err("the pipeline is on time now".to_owned()),
        Some(false) if health.late => return Err("the pipeline is late now".to_owned()),
        _ => {}
    }
    let mut replicas = advice.replicas.iter().flat_map(|change| deployment.replicas_of(&change.operator));
    if let Some((name, _)) = replicas.find(|(_, owner)| owner.held) {
        return Err(format!("a user holds `{name}` where it is"));
    }
    let is_held = |migration: &&pb::Migration| {
        deployment.operators.get(&migration.operator).is_some_and(|owner| owner.held)
    };
    if let Some(held) = advice.migrations.iter().find(is_held) {
        return Err(format!("a user holds `{}` where it is", held.operator));
    }
    // Advice to undo a move rests on measurements, so the model that got the move wrong is not asked.
    if advice.migrations.is_empty() || advice.undoes > 0 {
        return Ok(());
    }
    let scenario = scenario::build(&Topology::of(state, snapshot, overheads), deployment)?;
    let plan = Pricing::new(&scenario, deployment).and_then(|pricing| pricing.as_plan(&advice.migrations));
    let plan = plan.ok_or("a node that it names is not connected")?;
    // A step of a plan for several does not pay alone, and may leave faults for later steps to mend.
    if !advice.planned_with.is_empty() {
        let before = plan.before.iter().flat_map(|before| &before.violations);
        let is_new = |new: &&pb::Violation| {
            before.clone().all(|old| (old.kind, &old.subject) != (new.kind, &new.subject))
        };
        return plan
            .blockers
            .iter()
            .find(is_new)
            .map_or(Ok(()), |new| Err(format!("by today's measurements, {}", new.message)));
    }
    match (worth_it(deployment, &health, &plan), plan.blockers.first()) {
        (Ok(_), _) => Ok(()),
        (Err(_), Some(blocker)) => Err(format!("by today's measurements, {}", blocker.message)),
        (Err(_), None) => Err("by today's measurements the move is no longer worth it".to_owned()),
    }
}

fn check_limit(
    change: &pb::LimitChange,
    deployment: &Deployment,
    tuned: &pb::TuneResponse,
) -> Result<(), String> {
    let pb::LimitChange { node, from_millicores, to_millicores } = change;
    if deployment.limits.get(node) != Some(&Millicores(*from_millicores)) {
        return Err(format!("the limit on {node} is no longer {from_millicores}m"));
    }
    let name = &deployment.name;
    let latest = tuned.limits.iter().find(|limit| limit.pipeline == *name && limit.node == *node);
    let latest =
        latest.ok_or("it cannot be checked, since the tuner did not answer in the last interval")?.millicores;
    // A cut that is milder than the tuner's latest does no harm.
    let is_mild_cut = to_millicores < from_millicores && latest < *to_millicores;
    if !is_same_limit(*to_millicores, latest) && !is_mild_cut {
        return Err(format!("the tuner now asks for {latest}m on {node}, not {to_millicores}m"));
    }
    Ok(())
}
