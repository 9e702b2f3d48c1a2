//! Chooses the node that holds the copy of each worker's checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use weir_model::ids::{NodeName, OperatorName};
use weir_proto::v1 as pb;

use super::settle::Differences;
use crate::{
    placement::allows,
    state::{Deployment, Node, State},
};

/// Gives every worker a copy holder if one is available, and marks the operators that the holder may hold.
pub fn settle(state: &mut State, differences: &Differences) {
    let mut changes = Vec::new();
    for (name, deployment) in &state.deployments {
        let is_changed = differences.deployments.contains(name);
        if deployment.has_engine() || (!is_changed && differences.nodes.is_empty()) {
            continue;
        }
        let holder = |node: &NodeName| {
            let current = deployment.copy_holders.get(node);
            let is_open = is_changed
                || differences.nodes.contains(node)
                || current.is_some_and(|holder| differences.nodes.contains(holder));
            // If nothing of this worker's has changed,
            // only a changed node can be better than the last choice.
            let pool: Box<dyn Iterator<Item = &NodeName>> = if is_open {
                Box::new(state.nodes.keys())
            } else {
                Box::new(differences.nodes.iter().chain(current))
            };
            Some((node.to_owned(), choose(state, deployment, node, pool)?.to_owned()))
        };
        let holders: BTreeMap<NodeName, NodeName> =
            deployment.hosts().into_iter().filter_map(holder).collect();
        let flips = |operator: &&pb::Operator| {
            deployment.operators.get(&operator.name).is_some_and(|owner| {
                let holder = holders.get(&owner.node).and_then(|holder| state.nodes.get(holder));
                owner.copied != holder.is_some_and(|holder| allows(&deployment.pipeline, operator, holder))
            })
        };
        let operators = deployment.pipeline.operators.iter();
        let flipped: BTreeSet<OperatorName> =
            operators.filter(flips).map(|operator| operator.name.clone().into()).collect();
        if holders != deployment.copy_holders || !flipped.is_empty() {
            changes.push((name.clone(), holders, flipped));
        }
    }
    for (name, holders, flipped) in changes {
        let Some(deployment) = state.deployment_mut(&name) else { continue };
        deployment.copy_holders = holders;
        deployment.operators.iter_mut().for_each(|(name, owner)| owner.copied ^= flipped.contains(name));
    }
}

fn choose<'a>(
    state: &'a State,
    deployment: &'a Deployment,
    node: &NodeName,
    pool: impl Iterator<Item = &'a NodeName>,
) -> Option<&'a NodeName> {
    let current = deployment.copy_holders.get(node);
    // A node that is away cannot make another copy.
    let Some(own) = state.nodes.get(node).filter(|own| own.connected) else { return current };
    let is_here = |operator: &&pb::Operator| {
        let owner = deployment.operators.get(&operator.name);
        owner.is_some_and(|owner| {
            owner.node == *node || owner.moving.as_ref().is_some_and(|pending| pending.to == *node)
        })
    };
    let operators: Vec<&pb::Operator> = deployment.pipeline.operators.iter().filter(is_here).collect();
    let allowed = |holder: &Node| {
        operators.iter().filter(|operator| allows(&deployment.pipeline, operator, holder)).count()
    };
    let is_ideal = |holder: &Node| {
        !holder.lost
            && !holder.drained
            && !own.out_of_reach.contains(&holder.agent.name)
            && allowed(holder) == operators.len()
    };
    if current.and_then(|holder| state.nodes.get(holder)).is_some_and(|holder| is_ideal(holder)) {
        return current;
    }
    let hosts = deployment.hosts();
    let is_eligible = |(name, holder): &(&NodeName, &Node)| {
        let is_usable = holder.connected || (current == Some(*name) && !holder.lost);
        *name != node && is_usable && allowed(holder) > 0
    };
    // At the same site, copies cost no WAN traffic and go on while the WAN is cut.
    let rank = |&(name, holder): &(&'a NodeName, &Node)| {
        let (stays, is_near) = (current == Some(name), holder.agent.site == own.agent.site);
        (
            !own.out_of_reach.contains(name),
            allowed(holder),
            !holder.drained,
            stays,
            is_near,
            hosts.contains(name),
            holder.is_in_cloud(),
            std::cmp::Reverse(name),
        )
    };
    pool.filter_map(|name| Some((name, &**state.nodes.get(name)?)))
        .filter(is_eligible)
        .max_by_key(rank)
        .map(|(name, _)| name)
}

/// Lists the copies that `holder` must keep. A copy that an operator is being restored from is kept, even if
/// the node that made it has no worker any more.
pub fn duties(deployment: &Deployment, holder: &NodeName) -> Vec<pb::CopyDuty> {
    let duty = |node: &NodeName| pb::CopyDuty {
        uid: deployment.uid.clone(),
        node: node.to_string(),
        replaced_at: deployment.replaced_at.get(node).map_or(0, |epoch| epoch.0),
        ..Default::default()
    };
    let held = deployment.copy_holders.iter().filter(|(_, chosen)| *chosen == holder);
    let mut duties: BTreeMap<&NodeName, pb::CopyDuty> = held.map(|(node, _)| (node, duty(node))).collect();
    for owner in deployment.operators.values() {
        let Some(recovery) = owner.recovery.as_ref().filter(|recovery| recovery.holder == *holder) else {
            continue;
        };
        let duty = duties.entry(&recovery.from).or_insert_with(|| duty(&recovery.from));
        duty.frozen |= owner.node != recovery.from;
        if duty.readers.iter().all(|reader| *reader != owner.node) {
            duty.readers.push(owner.node.to_string());
        }
    }
    duties.into_values().collect()
}

/// Returns the nodes that a worker sends its copy to, or fetches a copy from.
pub fn holders<'a>(deployment: &'a Deployment, node: &'a NodeName) -> impl Iterator<Item = &'a NodeName> {
    let own = deployment.operators.values().filter(move |owner| owner.node == *node);
    let restored_from = own.filter_map(|owner| Some(&owner.recovery.as_ref()?.holder));
    restored_from.chain(deployment.copy_holders.get(node))
}
