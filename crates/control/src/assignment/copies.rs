//! Chooses the node that holds the copy of each worker's checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use weir_model::ids::{NodeName, OperatorName, PipelineName};
use weir_proto::v1 as pb;

use super::settle::Differences;
use crate::{
    placement::allows,
    state::{Deployment, Node, State, Tag},
};

/// A worker that waits for a better holder is listed under the site where one could appear, or else under this.
const ANYWHERE: &str = "";

/// Gives every worker a copy holder if one is available, and marks the operators that the holder may hold.
pub fn settle(state: &mut State, differences: &Differences) {
    let mut due: BTreeSet<PipelineName> = differences.deployments.clone();
    due.extend(
        differences.nodes.iter().flat_map(|node| state.deployments_at(node)).map(|own| own.name.clone()),
    );
    let (mut changes, mut wanting) = (Vec::new(), state.derived.wanting_holders.clone());
    let changed = differences.nodes.iter().filter_map(|node| state.nodes.get(node));
    let sites: BTreeSet<&str> = changed.flat_map(|node| [node.agent.site.as_str(), ANYWHERE]).collect();
    for site in sites {
        let from = (site.to_owned(), PipelineName::default());
        for entry in state.derived.wanting_holders.range(from..).take_while(|(own, _)| own == site) {
            wanting.remove(entry);
            due.insert(entry.1.clone());
        }
    }
    for name in &due {
        let Some(deployment) = state.deployments.get(name).filter(|own| !own.has_engine()) else { continue };
        let holder = |node: &NodeName| {
            let current = deployment.copy_holders.get(node);
            let is_open = differences.deployments.contains(name)
                || differences.nodes.contains(node)
                || current.is_some_and(|holder| differences.nodes.contains(holder));
            // If nothing of this worker's has changed, only a changed node can be better than the last choice.
            let (chosen, is_ideal) =
                choose(state, deployment, node, (!is_open).then_some(&differences.nodes));
            let site = || bound_site(state, deployment, node).unwrap_or(ANYWHERE).to_owned();
            wanting.extend((!is_ideal).then(|| (site(), name.clone())));
            Some((node.to_owned(), chosen?.to_owned()))
        };
        let holders: BTreeMap<NodeName, NodeName> =
            deployment.hosts().into_iter().filter_map(holder).collect();
        let flips = |operator: &&pb::Operator| {
            deployment.operators.get(&operator.name).is_some_and(|owner| {
                let may_hold = |node: &NodeName| {
                    let holder = holders.get(node).and_then(|holder| state.nodes.get(holder));
                    holder.is_some_and(|holder| allows(&deployment.pipeline, operator, holder))
                };
                // The target of a move has the operator before the analyzer says so.
                let target = owner.moving.iter().map(|pending| &pending.to);
                owner.copied != target.chain([&owner.node]).all(may_hold)
            })
        };
        let operators = deployment.pipeline.operators.iter();
        let flipped: BTreeSet<OperatorName> =
            operators.filter(flips).map(|operator| operator.name.clone().into()).collect();
        if holders != deployment.copy_holders || !flipped.is_empty() {
            changes.push((name.clone(), holders, flipped));
        }
    }
    state.derived.wanting_holders = wanting;
    for (name, holders, flipped) in changes {
        let Some(deployment) = state.deployment_mut(&name) else { continue };
        deployment.copy_holders = holders;
        deployment.operators.iter_mut().for_each(|(name, owner)| owner.copied ^= flipped.contains(name));
    }
}

fn operators_at<'a>(deployment: &'a Deployment, node: &NodeName) -> Vec<&'a pb::Operator> {
    let is_here = |operator: &&pb::Operator| {
        deployment.operators.get(&operator.name).is_some_and(|owner| {
            owner.node == *node || owner.moving.as_ref().is_some_and(|pending| pending.to == *node)
        })
    };
    deployment.pipeline.operators.iter().filter(is_here).collect()
}

/// Returns the node's site if none of its operators may leave it.
fn bound_site<'a>(state: &'a State, deployment: &Deployment, node: &NodeName) -> Option<&'a str> {
    let (site, pipeline) = (&state.nodes.get(node)?.agent.site, &deployment.pipeline);
    let binds =
        |allow: &[String]| !allow.is_empty() && allow.iter().all(|place| place == site || *place == *node);
    let is_bound = binds(&pipeline.allow)
        || pipeline.within.get("site") == Some(site)
        || operators_at(deployment, node).iter().all(|operator| binds(&operator.allow));
    is_bound.then_some(site)
}

/// Returns the best holder, if need be among `only` these nodes and the present one, and whether none could be better.
fn choose<'a>(
    state: &'a State,
    deployment: &'a Deployment,
    node: &NodeName,
    only: Option<&'a BTreeSet<NodeName>>,
) -> (Option<&'a NodeName>, bool) {
    let current = deployment.copy_holders.get(node);
    // A node that is away cannot make another copy.
    let Some(own) = state.nodes.get(node).filter(|own| own.connected) else { return (current, true) };
    let operators = operators_at(deployment, node);
    let allowed = |holder: &Node| {
        operators.iter().filter(|operator| allows(&deployment.pipeline, operator, holder)).count()
    };
    let is_ideal = |holder: &Node| {
        state.can_read(holder.name(), node)
            && !holder.lost
            && !holder.drained
            && !own.out_of_reach.contains(&holder.agent.name)
            && allowed(holder) == operators.len()
    };
    if current.and_then(|holder| state.nodes.get(holder)).is_some_and(|holder| is_ideal(holder)) {
        return (current, true);
    }
    let hosts = deployment.hosts();
    let is_eligible = |(name, holder): &(&NodeName, &Node)| {
        let is_usable = holder.connected || (current == Some(*name) && !holder.lost);
        *name != node && state.can_read(name, node) && is_usable && allowed(holder) > 0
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
    let best = |pool: &mut dyn Iterator<Item = &'a NodeName>| {
        let known = pool.chain(current).filter_map(|name| Some((name, &**state.nodes.get(name)?)));
        let best = known.filter(is_eligible).max_by_key(rank);
        (best.map(|(name, _)| name), best.is_some_and(|(_, holder)| is_ideal(holder)))
    };
    if let Some(only) = only {
        return best(&mut only.iter());
    }
    // The groups come in the order of their rank, so an ideal holder in one makes a look at the next needless.
    let names = |nodes: Vec<&'a std::sync::Arc<Node>>| nodes.into_iter().map(|node| node.name());
    Some(best(&mut names(state.nodes_at(&own.agent.site)).chain(hosts.iter().copied())))
        .filter(|found| found.1 || bound_site(state, deployment, node).is_some())
        .or_else(|| Some(best(&mut names(state.nodes_with(&Tag::InCloud)))).filter(|found| found.1))
        .unwrap_or_else(|| best(&mut state.nodes.keys()))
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
