//! Plans how to make one deployment run a pipeline, as far as that is possible without asking its nodes.

use std::sync::Arc;

use weir_model::{
    catalog::Settings,
    ids::NodeName,
    pipeline::{CheckedPipeline, engine, replicas, template::crossings, validate},
    refusal::Refusal,
};
use weir_proto::v1 as pb;

use super::update::Update;
use crate::{
    assignment::check_room,
    placement::{constraints, deploy, permits, place, steering},
    state::{Deployment, Placement, State, Tag},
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
    let old = state.deployments.get(&pipeline.name);
    let counts = first_counts(state, old.map(Arc::as_ref), pipeline, &validate(pipeline, state.catalog)?);
    let crosses =
        |name: &String| crossings(pipeline).iter().any(|stream| stream.from == *name || stream.to == *name);
    if let Some((name, _)) = counts.iter().find(|(name, count)| **count > 1 && crosses(name)) {
        return Err(Refusal::Failed(format!(
            "`{name}` still has several replicas, and would be at one end of a stream between instances and fleet-wide \
         operators; first apply `replicas: 1` alone"
        )));
    }
    // A rescale that cannot be undone may be waiting for this very update, as for the mending of a receiver.
    let rescale = old.and_then(|old| replicas::rescale(&old.pipeline)).filter(|own| own.switches).cloned();
    let pipeline = &replicas::divide(pipeline, counts, rescale);
    let shape = validate(pipeline, state.catalog)?;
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
    let is_outdated = |node: &&NodeName| {
        pipeline.replication.is_some() && state.nodes.get(*node).is_some_and(|node| node.is_outdated())
    };
    if let Some(node) = placement.values().find(is_outdated) {
        return Err(Refusal::NotReady(format!("the agent on {node} is too old for replicas; upgrade it")));
    }
    let new = deploy(old.map(Arc::as_ref), pipeline, &shape, &placement, u64::MAX);
    new.hosts()
        .into_iter()
        .try_for_each(|node| check_room(state, node, &new))
        .map_err(Refusal::LimitReached)?;
    let update = old
        .map(|old| Update::between(old, &new, state.catalog, |node| state.is_given_up(node)))
        .unwrap_or_default();
    if replicas::rescale(pipeline).is_some() && update.needs_emptying {
        return Err(Refusal::NotReady(
            "its replicas are being changed, and this change needs the pipeline empty".to_owned(),
        ));
    }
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

/// An operator keeps its replicas for as long as they can go on with their keys. A rescale then brings their number
/// within its bounds.
fn first_counts(
    state: &State,
    old: Option<&Deployment>,
    written: &pb::Pipeline,
    shape: &CheckedPipeline,
) -> replicas::Counts {
    let count = |(operator, config): (&pb::Operator, &Arc<dyn Settings>)| {
        let kept = old.and_then(|old| {
            let before = state
                .catalog
                .settings(old.applied().operators.iter().find(|own| own.name == operator.name)?)?;
            let goes_on = if before.has_state() { config.continues(&*before) } else { !config.has_state() };
            (goes_on && config.role() == before.role())
                .then(|| replicas::count(&old.pipeline, &operator.name))
        });
        (operator.name.clone(), kept.unwrap_or(*replicas::bounds(operator).start()))
    };
    written.operators.iter().zip(&shape.configs).map(count).collect()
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
        let own_id =
            pipeline.operators.iter().find(|operator| operator.name == *name).and_then(Tag::client_id);
        let others = own_id.iter().flat_map(|id| state.deployments_with(id));
        for deployment in others.filter(|other| other.name != pipeline.name) {
            let is_rival = |operator: &&pb::Operator| {
                let on_one_node =
                    deployment.operators.get(&operator.name).map(|owner| &owner.node) == placement.get(name);
                Tag::client_id(operator) == own_id
                    && state.catalog.settings(operator).is_some_and(|config| {
                        config.broker().is_some_and(|theirs| broker.shares_session(theirs, on_one_node))
                    })
            };
            if let Some(rival) = deployment.pipeline.operators.iter().find(is_rival) {
                let other = match deployment.pipeline.team == pipeline.team {
                    true => format!("{}/{}", deployment.name, rival.name),
                    false => "another team's operator".to_owned(),
                };
                return Err(format!(
                    "`{name}` has the `client_id` of {other}, and the broker allows one client for each; give it another"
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
    if pipeline.part.is_none() || old.applied() == engine::written(pipeline) || !is_whole {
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
