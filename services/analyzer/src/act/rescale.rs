//! Replaces an operator's replicas by another number of them, while it runs.

use std::time::Duration;

use tonic::Status;
use tracing::{Instrument, info_span};
use weir_control::{
    failover::relocation,
    placement::rescale,
    state::{Deployment, State},
};
use weir_model::{
    ids::{NodeName, OperatorName, PipelineName},
    pipeline::replicas,
};
use weir_proto::v1::{self as pb, OperatorState, relocation_inputs::Cause};

use super::{converge::lock_at_rest, executor::Executor};
use crate::cluster::{
    Cluster,
    agents::{Statuses, operator_status},
    locks::PipelineLock,
};

/// The wait is long because old replicas first work off their queues, and a program may be slow to start.
const STALL: Duration = Duration::from_secs(90);

enum Step {
    Switch,
    Finish,
    /// The new replicas are dropped, for this reason.
    Undo(String),
}

/// Returns the step that is due, and else how many bytes have arrived. A rescale that `is_patient` goes on while a
/// node is disconnected.
fn next(state: &State, statuses: &Statuses, deployment: &Deployment, is_patient: bool) -> Result<Step, u64> {
    let pb::Rescale { id, operator, count, switches } =
        replicas::rescale(&deployment.pipeline).ok_or(0u64)?;
    let status = |name: &OperatorName| {
        let node = &deployment.operators.get(name)?.node;
        operator_status(statuses, node, &deployment.uid, name).filter(|own| own.generation >= *id)
    };
    let new: Vec<_> = replicas::names(operator, *count).map(|name| status(OperatorName::of(&name))).collect();
    let have = |reached| new.iter().all(|own| own.is_some_and(|own| own.state() == reached));
    let waiting = Err(new.iter().flatten().map(|own| own.transferred_bytes).sum());
    if *switches {
        return if have(OperatorState::Running) && deployment.previous.is_none() {
            Ok(Step::Finish)
        } else {
            waiting
        };
    }
    let is_away = |node: &&NodeName| if is_patient { state.is_lost(node) } else { !state.is_connected(node) };
    if let Some(node) = deployment.hosts().into_iter().find(is_away) {
        return Ok(Step::Undo(format!("{node} is disconnected")));
    }
    // Old replicas can retire only while events flow, so any operator's fault counts.
    for (name, owner) in &deployment.operators {
        let mut errors =
            status(name).into_iter().flat_map(|own| [&own.error, &own.move_error, &own.checkpoint_error]);
        if let Some(error) = errors.find(|error| !error.is_empty()) {
            return Ok(Step::Undo(format!("`{name}` on {}: {error}", owner.node)));
        }
    }
    let is_ready =
        have(OperatorState::Restored) && deployment.operators.keys().all(|name| status(name).is_some());
    if is_ready && unlinked(statuses, deployment).is_none() { Ok(Step::Switch) } else { waiting }
}

fn unlinked(statuses: &Statuses, deployment: &Deployment) -> Option<String> {
    deployment.pipeline.streams.iter().find_map(|stream| {
        let (from, to) =
            (&deployment.operators.get(&stream.from)?.node, &deployment.operators.get(&stream.to)?.node);
        (from != to && statuses.get(from)?.linked.iter().all(|peer| peer != to))
            .then(|| format!("{from} cannot reach {to}"))
    })
}

fn take(cluster: Cluster<'_>, known: &Deployment, step: &Step) -> Result<(), Status> {
    cluster.desired.commit(|state| {
        let deployment = state.deployment_mut(&known.name).filter(|own| own.uid == known.uid);
        let deployment = deployment.ok_or_else(|| Status::aborted("the pipeline was deleted"))?;
        match step {
            Step::Switch => rescale::switch(deployment),
            Step::Finish | Step::Undo(_) => rescale::end(deployment),
        }
        Ok(())
    })
}

/// Takes the next step of a rescale that nobody runs, if one is due.
pub fn advance(cluster: Cluster<'_>, name: &PipelineName) {
    let state = cluster.desired.state();
    let Some(deployment) = state.deployments.get(name) else { return };
    let step = next(&state, &cluster.agents.statuses(), deployment, true);
    let _ = step.map(|step| take(cluster, deployment, &step));
}

async fn run(cluster: Cluster<'_>, begun: &Deployment) -> Result<(), String> {
    let (mut transferred, mut has_switched) = (0, false);
    loop {
        // This gives `None` when more bytes have arrived.
        let look = |state: &State, statuses: &Statuses| {
            let Some(deployment) = state.deployments.get(&begun.name).filter(|own| own.uid == begun.uid)
            else {
                return Some(Some(Step::Undo(String::new())));
            };
            next(state, statuses, deployment, false).map(Some).map_or_else(
                |bytes| (std::mem::replace(&mut transferred, bytes) < bytes).then_some(None),
                Some,
            )
        };
        let step = match cluster.shutdown.run_until_cancelled(cluster.until(&begun.name, STALL, look)).await {
            None => {
                return Err("the analyzer is stopping, and goes on with this when it starts again".to_owned());
            }
            Some(None) if has_switched => {
                return Err("the old replicas have yet to hand over, and go on trying".to_owned());
            }
            Some(None) => Step::Undo(
                unlinked(&cluster.agents.statuses(), begun)
                    .unwrap_or(format!("nothing was copied for {STALL:?}")),
            ),
            Some(Some(None)) => continue,
            Some(Some(Some(step))) => step,
        };
        take(cluster, begun, &step).map_err(|status| status.message().to_owned())?;
        match step {
            Step::Switch => has_switched = true,
            Step::Finish => return Ok(()),
            Step::Undo(why) => return Err(format!("{why}; it keeps the replicas that it had")),
        }
    }
}

/// Records the decision, changes the replicas, and returns it with the outcome.
pub async fn carry_out(
    executor: &Executor,
    lock: PipelineLock<'_>,
    mut decision: pb::Decision,
    inputs: Option<pb::DecisionInputs>,
) -> Result<pb::Decision, Status> {
    let (name, change) =
        (PipelineName::from(decision.pipeline.clone()), decision.replicas.clone().unwrap_or_default());
    let deployment = executor.desired.deployment(&name)?;
    decision.set_outcome(pb::Outcome::InProgress);
    executor.journal.record(&mut decision, inputs.as_ref())?;
    let steps = async {
        let _running = executor.claim(&deployment.uid, "");
        let begun = executor.desired.commit(|state| {
            let current = state.deployments.get(&name).unwrap_or(&deployment);
            let begun = rescale::begin(state, current, &change).map_err(Status::failed_precondition)?;
            state.deployment_mut(&name).into_iter().for_each(|own| own.clone_from(&begun));
            Ok(begun)
        });
        drop(lock);
        run(executor.cluster(), &begun.map_err(|status| status.message().to_owned())?).await
    };
    let outcome =
        steps.instrument(info_span!("rescale", pipeline = name.as_str(), operator = change.operator)).await;
    let error =
        outcome.err().inspect(|error| tracing::warn!("could not scale {name}/{}: {error}", change.operator));
    decision.set_outcome(if error.is_some() { pb::Outcome::Failed } else { pb::Outcome::Done });
    decision.replicas = Some(pb::ReplicaChange { error: error.unwrap_or_default(), ..change });
    // The next run of the analyzer sees how it ends.
    if !executor.shutdown.is_cancelled() {
        let _ = executor.journal.record(&mut decision, None);
    }
    Ok(decision)
}

/// Gives each operator a number of replicas that its `replicas` allows. Returns whether that changed anything.
pub async fn into_bounds(executor: &Executor, name: &PipelineName) -> Result<bool, Status> {
    let decide = || {
        let (state, cause) = (executor.desired.state(), Cause::Replicas(true));
        let deployment = state.deployments.get(name)?;
        Some((relocation::decide(&state, deployment, &cause)?, relocation::inputs(&state, deployment, cause)))
    };
    let is_needed = decide().is_some();
    while decide().is_some() {
        let lock = lock_at_rest(executor, name).await?;
        let Some((decision, inputs)) = decide() else { break };
        let pb::ReplicaChange { operator, error, .. } =
            carry_out(executor, lock, decision, Some(inputs)).await?.replicas.unwrap_or_default();
        if !error.is_empty() {
            return Err(Status::unavailable(format!(
                "the pipeline was updated, but `{operator}` was not scaled: {error}"
            )));
        }
    }
    Ok(is_needed)
}
