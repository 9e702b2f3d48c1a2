//! Plans how to make one deployment run a pipeline, as far as that is possible without asking its nodes.

use std::sync::Arc;

use weir_model::{
    ids::NodeName,
    pipeline::{CheckedPipeline, engine, validate},
    refusal::Refusal,
};
use weir_proto::v1 as pb;

use super::update::Update;
use crate::{
    assignment::check_room,
    placement::{constraints, deploy, permits, place, steering},
    state::{Deployment, Placement, State},
};

pub const MOST_DEPLOYMENTS: usize = 10_000;

pub struct UpdatePlan {
    pub pipeline: pb::Pipeline,
    pub shape: CheckedPipeline,
    pub old: Option<Arc<Deployment>>,
    pub placement: Placement,
    pub update: Update,
    /// Nothing need be stored, though operators may have to move.
    pub is_unchanged: bool,
}

/// Plans the change. A [`Refusal::NotReady`] says which node it has to wait for.
pub fn plan(state: &State, pipeline: &pb::Pipeline) -> Result<UpdatePlan, Refusal> {
    let (shape, old) = (validate(pipeline, state.catalog)?, state.deployments.get(&pipeline.name));
    if old.is_some_and(|old| kind(&old.pipeline) != kind(pipeline)) {
        return Err(Refusal::Invalid(
            "its state cannot go to another engine; delete it first, or give this one another name"
                .to_owned(),
        ));
    }
    if old.is_some_and(|old| changes_hands_and_job(&old.pipeline, pipeline)) {
        return Err(Refusal::Invalid(
            "another node would talk to its engine, and take the running job for this one; change `engine.pin` and `engine.config` one after the other".to_owned(),
        ));
    }
    let placement = place(state, pipeline, &shape).map_err(|why| {
        match old.and_then(|old| stranded(state, old, pipeline)) {
            Some(fault) => Refusal::Failed(fault),
            None => Refusal::NotReady(why),
        }
    })?;
    check_sessions(state, pipeline, &shape, &placement).map_err(Refusal::Invalid)?;
    if old.is_none() && state.deployments.len() >= MOST_DEPLOYMENTS {
        return Err(Refusal::LimitReached(format!(
            "an analyzer takes at most {MOST_DEPLOYMENTS} pipelines and instances"
        )));
    }
    let new = deploy(old.map(Arc::as_ref), pipeline, &shape, &placement, u64::MAX);
    new.hosts()
        .into_iter()
        .try_for_each(|node| check_room(state, node, &new))
        .map_err(Refusal::LimitReached)?;
    let update = old
        .map(|old| Update::between(old, &new, state.catalog, |node| state.is_given_up(node)))
        .unwrap_or_default();
    if let Some(old) = old {
        check_present(state, old, &new, &update).map_err(Refusal::NotReady)?;
    }
    let is_unchanged = old.is_some_and(|old| {
        old.applied() == engine::written(pipeline)
            && old.driver().map(NodeName::as_str) == engine::driver(pipeline)
            && old.withheld_from.is_empty()
            && old.operators == new.operators
    });
    Ok(UpdatePlan { pipeline: pipeline.clone(), shape, old: old.cloned(), placement, update, is_unchanged })
}

fn client_id(operator: &pb::Operator) -> Option<&prost_types::Value> {
    operator.config.as_ref()?.fields.get("client_id")
}

/// Refuses a `client_id` that is in use, since two clients with one id would evict each other at the broker.
fn check_sessions(
    state: &State,
    pipeline: &pb::Pipeline,
    shape: &CheckedPipeline,
    placement: &Placement,
) -> Result<(), String> {
    let brokers = shape
        .graph
        .names
        .iter()
        .zip(&shape.configs)
        .filter_map(|(name, config)| Some((name, config.broker()?)));
    for (name, broker) in brokers.filter(|(_, broker)| broker.client_id.is_some()) {
        let own_id = pipeline.operators.iter().find(|operator| operator.name == *name).and_then(client_id);
        for (other, deployment) in state.deployments.iter().filter(|(other, _)| **other != pipeline.name) {
            let is_rival = |operator: &&pb::Operator| {
                let on_one_node =
                    deployment.operators.get(&operator.name).map(|owner| &owner.node) == placement.get(name);
                client_id(operator) == own_id
                    && state.catalog.settings(operator).is_some_and(|config| {
                        config.broker().is_some_and(|theirs| broker.shares_session(theirs, on_one_node))
                    })
            };
            if let Some(rival) = deployment.pipeline.operators.iter().find(is_rival) {
                return Err(format!(
                    "`{name}` has the `client_id` of {other}/{}, and the broker allows one client for each; give it another",
                    rival.name
                ));
            }
        }
    }
    Ok(())
}

/// Says why a pipeline, as it was written, has to wait for a node.
pub fn obstacle(state: &State, pipeline: &pb::Pipeline) -> Option<String> {
    if pipeline.engine.is_some() {
        return steering::driver(state, pipeline).err();
    }
    let Err(Refusal::NotReady(why)) = plan(state, pipeline) else { return None };
    Some(why)
}

fn changes_hands_and_job(old: &pb::Pipeline, new: &pb::Pipeline) -> bool {
    let settings = old.engine.as_ref().zip(new.engine.as_ref());
    engine::driver(old) != engine::driver(new)
        && engine::cannot_move(new).is_none()
        && settings.is_some_and(|(old, new)| old.config != new.config)
}

fn kind(pipeline: &pb::Pipeline) -> Option<&String> {
    pipeline.engine.as_ref().map(|engine| &engine.kind)
}

/// Finds an operator that fits no node. If all the instance's nodes are connected, that is a fault of the new
/// revision, and waiting will not help.
fn stranded(state: &State, old: &Deployment, pipeline: &pb::Pipeline) -> Option<String> {
    let is_whole = old.hosts().iter().all(|node| state.is_connected(node));
    if pipeline.part.is_none() || &*old.pipeline == pipeline || !is_whole {
        return None;
    }
    let fits_none =
        |operator: &&pb::Operator| state.nodes.values().all(|node| !permits(pipeline, operator, node));
    let operator = pipeline.operators.iter().find(fits_none)?;
    Some(format!(
        "the fleet has no node that `{}` may run on ({})",
        operator.name,
        constraints(pipeline, operator)
    ))
}

fn check_present(state: &State, old: &Deployment, new: &Deployment, update: &Update) -> Result<(), String> {
    let name = &old.name;
    let is_needed =
        |node: &&NodeName| update.needs_emptying || (new.hosts().contains(node) && !state.is_given_up(node));
    if let Some(node) = old.hosts().into_iter().filter(is_needed).find(|node| !state.is_connected(node)) {
        let fix = match state.is_given_up(node) {
            true => {
                "this change needs the pipeline empty, so first only pin its operators elsewhere".to_owned()
            }
            false => format!("wait for it, or give it up with `weir drain {node} --lost`"),
        };
        return Err(format!("`{name}` runs on {node}, whose agent is not connected; {fix}"));
    }
    let is_instance = weir_model::pipeline::template::site_of(&old.pipeline).is_some();
    let mut receivers = old
        .partners
        .values()
        .filter(|_| is_instance && update.needs_emptying)
        .flat_map(|partner| partner.operators.values());
    receivers.find(|owner| !state.is_connected(&owner.node)).map_or(Ok(()), |owner| {
        Err(format!("`{name}` must first hand its events to {}, whose agent is not connected", owner.node))
    })
}
