//! The steps by which an operator's replicas are replaced by another number of them.

use std::sync::Arc;

use weir_model::{
    ids::NodeName,
    pipeline::replicas::{self, bounds, count, counts, divide},
};
use weir_proto::v1 as pb;

use super::{candidates, is_open_to, permits, spread};
use crate::{
    assignment::check_room,
    limits::make_room,
    state::{Deployment, Ownership, State},
};

/// Returns the operator's present replicas, in the order of their keys.
pub fn present<'a>(deployment: &'a Deployment, operator: &str) -> impl Iterator<Item = &'a Ownership> {
    replicas::names(operator, count(&deployment.pipeline, operator))
        .filter_map(|name| deployment.operators.get(&name))
}

/// Finds an operator whose number of replicas its `replicas` no longer allows, and decides the nearest that it does.
/// Each new replica goes where its keys are, if there is a core for it.
pub fn into_bounds(state: &State, deployment: &Deployment) -> Option<pb::Decision> {
    let written = replicas::undivided(&deployment.pipeline);
    let now = |operator: &pb::Operator| count(&deployment.pipeline, &operator.name);
    let operator = written.operators.iter().find(|operator| !bounds(operator).contains(&now(operator)))?;
    let to = now(operator).min(*bounds(operator).end()).max(*bounds(operator).start()) as usize;
    let (old, mut nodes): (Vec<_>, _) = (present(deployment, &operator.name).collect(), Vec::new());
    for index in 0..to {
        let home = &old.get(index * old.len() / to)?.node;
        nodes.push(
            spread(state, candidates(state, written, operator, [home].into_iter()), &nodes).unwrap_or(home),
        );
    }
    let nodes = nodes.into_iter().map(ToString::to_string).collect();
    Some(pb::Decision {
        trigger: pb::Trigger::Apply.into(),
        reason: format!("revision {} rules out the old number of replicas", deployment.applied_revision()),
        replicas: Some(pb::ReplicaChange {
            operator: operator.name.clone(),
            from: now(operator),
            nodes,
            error: String::new(),
        }),
        ..deployment.decision()
    })
}

/// Returns the deployment with the new replicas beside the old ones. The error says why that may not be.
pub fn begin(
    state: &State,
    deployment: &Deployment,
    change: &pb::ReplicaChange,
) -> Result<Deployment, String> {
    let (written, name, to) =
        (replicas::undivided(&deployment.pipeline), &change.operator, change.nodes.len() as u32);
    let operator = written.operators.iter().find(|operator| operator.name == *name);
    let operator =
        operator.filter(|own| bounds(own).contains(&to) && count(&deployment.pipeline, name) == change.from);
    let operator = operator.filter(|_| to != change.from).ok_or("the pipeline has changed meanwhile")?;
    if deployment.is_moving() || deployment.operators.values().any(|owner| owner.recovery.is_some()) {
        return Err("an operator is being moved or restored".to_owned());
    }
    let targets = || change.nodes.iter().map(NodeName::of);
    for node in targets().chain(deployment.hosts()) {
        let known =
            state.nodes.get(node).filter(|node| node.connected).ok_or(format!("{node} is disconnected"))?;
        if known.is_outdated() {
            return Err(format!("the agent on {node} is too old for that; upgrade it"));
        }
        if targets().any(|target| target == node)
            && !(permits(written, operator, known) && is_open_to(operator, known))
        {
            return Err(format!("{node} is not open to it"));
        }
    }
    let rescale = pb::Rescale { id: state.generation, operator: name.clone(), count: to, switches: false };
    let pipeline = Arc::new(divide(written, counts(&deployment.pipeline), Some(rescale)));
    let mut begun = Deployment { pipeline, ..deployment.clone() };
    let first_node = present(deployment, name).next().map(|owner| owner.started_on().clone());
    let owners = targets().map(|node| Ownership {
        first_node: first_node.clone(),
        ..Ownership::fresh(node.clone(), state.generation)
    });
    begun.operators.extend(replicas::names(name, to).map(Into::into).zip(owners));
    targets().try_for_each(|node| check_room(state, node, &begun))?;
    Ok(begun)
}

/// Lets the senders switch to the new replicas, after which the rescale cannot be undone.
pub fn switch(deployment: &mut Deployment) {
    let pipeline = &deployment.pipeline;
    let rescale =
        replicas::rescale(pipeline).map(|rescale| pb::Rescale { switches: true, ..rescale.clone() });
    deployment.pipeline = Arc::new(divide(replicas::undivided(pipeline), counts(pipeline), rescale));
}

/// Removes the old replicas if the senders have switched, and otherwise the new ones.
pub fn end(deployment: &mut Deployment) {
    let (pipeline, mut counts) = (deployment.pipeline.clone(), counts(&deployment.pipeline));
    if let Some(pb::Rescale { operator, count, switches: true, .. }) = replicas::rescale(&pipeline) {
        let old: Vec<_> = present(deployment, operator).map(|owner| owner.node.clone()).collect();
        for (index, name) in replicas::names(operator, *count).enumerate() {
            let to = deployment.operators.get(&name).map(|owner| owner.node.clone());
            if let Some((from, to)) = old.get(index * old.len() / *count as usize).zip(to) {
                make_room(deployment, from, &to);
            }
        }
        counts.insert(operator.clone(), *count);
    }
    let ended = divide(replicas::undivided(&pipeline), counts, None);
    deployment.operators.retain(|name, _| ended.operators.iter().any(|operator| operator.name == *name));
    deployment.pipeline = Arc::new(ended);
}
