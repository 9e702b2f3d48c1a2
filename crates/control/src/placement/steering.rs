//! Steers pipelines that another engine runs. The engine has the last word on what runs where.

use std::sync::Arc;

use weir_model::{
    ids::{Epoch, NodeName},
    pipeline::{engine, validate},
    refusal::Refusal,
};
use weir_proto::v1 as pb;

use super::{candidates, is_pinned_to, permits};
use crate::{
    limits,
    state::{Deployment, Ownership, State},
};

/// Chooses the driver, which is the node that talks to the engine. The current driver stays if it may.
pub fn driver(state: &State, pipeline: &pb::Pipeline) -> Result<NodeName, String> {
    let pin = pipeline.engine.as_ref().map(|engine| engine.pin.clone()).unwrap_or_default();
    // The driver handles no events, so `allow` does not bind it.
    let unbound = pb::Pipeline { part: pipeline.part.clone(), ..Default::default() };
    let task = pb::Operator { pin, ..Default::default() };
    let current = state.deployments.get(&pipeline.name).and_then(|own| own.driver());
    let may_stay = |name: &&NodeName| {
        state.nodes.get(*name).is_some_and(|node| !node.is_given_up() && permits(&unbound, &task, node))
    };
    // Only the current driver knows how far a restart has got, so Weir waits for it.
    match current.filter(may_stay).or_else(|| candidates(state, &unbound, &task, std::iter::empty()).next()) {
        Some(node) if state.is_connected(node) => Ok(node.to_owned()),
        Some(node) => Err(format!("{node} talks to its engine, and is not connected")),
        None => Err(format!("no node that `engine.pin` ({}) selects is ready", task.pin)),
    }
}

/// Returns whether the driver has been given up or no longer fits the pin, and another node is ready.
pub fn needs_another_driver(state: &State, deployment: &Deployment) -> bool {
    deployment
        .driver()
        .is_some_and(|current| driver(state, deployment.applied()).is_ok_and(|next| next != *current))
}

/// Leaves out an operator that is on a node without an agent and in no stream, such as pods on a closed node.
fn within_reach(state: &State, view: &pb::EngineView) -> pb::EngineView {
    let has_agent = |name: &String| {
        state.nodes.get(name).is_some_and(|node| node.connected || (node.is_member() && !node.is_given_up()))
    };
    let has_stream = |name: &String| view.streams.iter().any(|own| own.from == *name || own.to == *name);
    let is_kept = |name: &String| view.placement.get(name).is_none_or(has_agent) || has_stream(name);
    let mut kept = view.clone();
    kept.operators.retain(is_kept);
    kept.placement.retain(|name, _| is_kept(name));
    kept.limits_millicores.retain(|node, _| has_agent(node));
    kept
}

/// Builds the pipeline to deploy from the user's file and the engine's view of the job.
pub fn adopt(
    state: &State,
    written: &pb::Pipeline,
    driver: &NodeName,
    view: &pb::EngineView,
) -> Result<pb::Pipeline, Refusal> {
    engine::check_names(written, view)?;
    let whole = engine::complete(written, driver, &within_reach(state, view));
    if let Some(node) = view.placement.values().next().filter(|_| whole.operators.is_empty()) {
        return Err(Refusal::NotReady(format!("it runs only where there is no agent, as on {node}")));
    }
    validate(&whole, state.catalog)
        .map_err(|problems| Refusal::Invalid(format!("Weir cannot steer this job: {problems}")))?;
    let Some(why) = engine::cannot_move(&whole) else { return Ok(whole) };
    for operator in written.operators.iter().filter(|operator| !operator.pin.is_empty()) {
        let Some(node) = view.placement.get(&operator.name) else { continue };
        if !state.nodes.get(node).is_some_and(|node| is_pinned_to(operator, node)) {
            let name = &operator.name;
            return Err(Refusal::Invalid(format!(
                "`{name}` is on {node}, and cannot go to its `pin`: {why}"
            )));
        }
    }
    Ok(whole)
}

/// Returns the engine's status, once the engine has dealt with the last request.
pub fn answer<'a>(deployment: &Deployment, worker: &'a pb::WorkerStatus) -> Option<&'a pb::EngineStatus> {
    let is_answer = |outcome: &pb::EngineOutcome| outcome.steered_at == deployment.steered_at;
    worker.engine.as_ref().filter(|status| status.outcome.as_ref().is_some_and(is_answer))
}

/// Returns the deployment as the engine reports it, with no move left. `status` is an [`answer`].
pub fn follow(state: &State, deployment: &Deployment, status: &pb::EngineStatus, epoch: Epoch) -> Deployment {
    let (mut next, old) = (deployment.clone(), &*deployment.pipeline);
    let has_succeeded = status.outcome.as_ref().is_some_and(|outcome| outcome.error.is_empty());
    for owner in next.operators.values_mut() {
        if let Some(pending) = owner.moving.take().filter(|_| has_succeeded) {
            owner.go_to(pending.to, epoch);
            owner.held = pending.holds;
        }
    }
    for (_, moved) in deployment.moves().filter(|_| has_succeeded) {
        limits::make_room(&mut next, &moved.from, &moved.to);
    }
    let is_whole = |view: &&pb::EngineView| {
        view.running && view.operators.iter().all(|name| view.placement.contains_key(name))
    };
    let Some((view, before)) = status.view.as_ref().filter(is_whole).zip(old.steering.as_ref()) else {
        return next;
    };
    let view = &within_reach(state, view);
    let mut whole = engine::complete(engine::written(old), &before.driver, view);
    if let Some(steering) = &mut whole.steering {
        // On known nodes the engine now reports Weir's own limits, so the ones first found are kept.
        steering.found_millicores.retain(|node, _| !before.nodes.contains(node));
        let kept = before.found_millicores.iter().filter(|(node, _)| steering.nodes.contains(node));
        steering.found_millicores.extend(kept.map(|(node, limit)| (node.clone(), *limit)));
    }
    if whole != *old && validate(&whole, state.catalog).is_err() {
        return next;
    }
    let mut known = std::mem::take(&mut next.operators);
    for (name, node) in view.placement.iter().filter(|(name, _)| view.operators.contains(name)) {
        let found = Ownership::fresh(node.as_str().into(), epoch.0);
        next.operators.insert(
            name.clone().into(),
            known.remove(name).filter(|owner| owner.node == *node).unwrap_or(found),
        );
    }
    Deployment { pipeline: Arc::new(whole), ..next }
}

/// Describes what is wrong with the deployment's engine, if anything. `worker` is the driver's status.
pub fn problems(state: &State, deployment: &Deployment, worker: Option<&pb::WorkerStatus>) -> Option<String> {
    let driver = deployment.driver()?;
    if !state.is_connected(driver) {
        return Some(format!("{driver}, which talks to its engine, is disconnected"));
    }
    let status = worker?.engine.as_ref()?;
    let Some(view) = &status.view else {
        return (!status.error.is_empty()).then(|| format!("its engine: {}", status.error));
    };
    // A job that is being restarted is expected to stand still.
    let outcome = answer(deployment, worker?)?.outcome.as_ref()?;
    // An apply takes such a revision back, unless the analyzer stops first.
    if view.running && !outcome.error.is_empty() && !outcome.of_moves {
        return Some(format!("its engine has not taken this revision; apply it again: {}", outcome.error));
    }
    let causes: Vec<&str> =
        [&view.error, &outcome.error].into_iter().filter(|why| !why.is_empty()).map(String::as_str).collect();
    (!view.running && !causes.is_empty()).then(|| format!("its engine: {}", causes.join("; ")))
}
