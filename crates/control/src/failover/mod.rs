//! Decides what becomes of the operators of a node whose disk is gone or out of reach.

pub mod rejoin;
pub mod relocation;

use std::collections::BTreeMap;

use weir_model::ids::{Epoch, NodeName, OperatorName};
use weir_proto::v1::{self as pb, relocation_inputs::Cause};

use crate::{
    placement::{alternatives::rejected, anchor, candidates, is_pinned_to, is_portable, neighbours},
    state::{Deployment, Ownership, Recovery, State},
};

/// A replacement says where an operator of a lost node goes, and what it starts from.
#[derive(Clone, Debug, PartialEq)]
pub struct Replacement {
    pub to: NodeName,
    /// If this is `None`, the operator starts with empty state.
    pub recovery: Option<Recovery>,
}

/// Each operator of the lost node maps to its replacement, or to the reason why it waits.
pub type Replacements = BTreeMap<OperatorName, Result<Replacement, String>>;

/// Plans a replacement for each operator on the lost `node`. `held` gives the copies that a connected node
/// holds, and `is_unfit` says whether an operator cannot run on a node. With `forced`, state that has no copy
/// is given up.
pub fn replacements<'a>(
    state: &State,
    held: impl Fn(&NodeName) -> Option<&'a [pb::HeldCopy]>,
    is_unfit: impl Fn(&OperatorName, &NodeName) -> bool,
    deployment: &Deployment,
    node: &NodeName,
    forced: bool,
) -> Replacements {
    let (pipeline, mut placement) = (&*deployment.pipeline, deployment.placement());
    let mut replacements = Replacements::new();
    for operator in &pipeline.operators {
        let name = OperatorName::of(&operator.name);
        let Some(owner) = deployment.operators.get(name).filter(|owner| owner.node == *node) else {
            continue;
        };
        if deployment.has_engine() {
            replacements.insert(name.clone(), Err("only its engine can recover it".to_owned()));
            continue;
        }
        let has_copy = |recovery: &Recovery| {
            // An operator that was still being restored here has all its state in the copy that it came from.
            let is_recent =
                |copy: &pb::HeldCopy| owner.recovery.is_some() || Epoch(copy.epoch) >= owner.epoch;
            let is_it = |copy: &pb::HeldCopy| {
                copy.uid == deployment.uid && copy.node == recovery.from && is_recent(copy)
            };
            held(&recovery.holder).map(|copies| copies.iter().any(is_it))
        };
        let recovery = match copy_of(deployment, owner) {
            Some(recovery) if has_copy(&recovery) == Some(true) => {
                Ok(Some(Recovery { optional: forced, ..recovery }))
            }
            Some(recovery)
                if has_copy(&recovery).is_none() && !(forced && state.is_lost(&recovery.holder)) =>
            {
                let holder = recovery.holder;
                Err(format!(
                    "its copy is on {holder}, which is not connected; if both are gone, run `weir drain {holder} --lost` and then `weir drain {node} --lost`"
                ))
            }
            _ if forced => Ok(None),
            _ => Err(format!("there is no copy of its state; `weir drain {node} --lost` starts it afresh")),
        };
        let preferred = neighbours(pipeline, name, &placement).chain(deployment.hosts());
        let holder = deployment.copy_holders.get(node);
        let to = candidates(state, pipeline, operator, preferred.chain(holder))
            .find(|to| !is_unfit(name, to) && state.can_read(to, node))
            .cloned();
        // Once a user gives the node up, another that the same selector picks will do.
        let has_other_match = forced && to.is_some() && is_portable(operator, state.catalog);
        let is_pinned_here =
            state.nodes.get(node).is_some_and(|lost| is_pinned_to(operator, lost)) && !has_other_match;
        let replacement =
            match anchor(operator, state.catalog).filter(|_| operator.pin.is_empty() || is_pinned_here) {
                Some(reason) => Err(reason),
                None if owner.moving.is_some() => Err("its move has yet to end".to_owned()),
                None => recovery.and_then(|recovery| {
                    Ok(Replacement {
                        to: to.ok_or("no other node that it may run on is ready, and allows its program")?,
                        recovery,
                    })
                }),
            };
        placement.extend(replacement.iter().map(|replacement| (name.clone(), replacement.to.clone())));
        replacements.insert(name.clone(), replacement);
    }
    // Events between copied operators are safe only if all of them go back to the same copy.
    let is_guarded = |operator: &&pb::Operator| {
        anchor(operator, state.catalog).is_none()
            && deployment.operators.get(&operator.name).is_some_and(|owner| owner.copied)
    };
    let mut guarded = pipeline.operators.iter().filter(is_guarded).map(|operator| &operator.name);
    if let Some(stuck) = guarded.find(|name| !forced && replacements.get(*name).is_some_and(Result::is_err)) {
        let ready = replacements.values_mut().filter(|replacement| replacement.is_ok());
        ready.for_each(|replacement| *replacement = Err(format!("it goes only together with `{stuck}`")));
    }
    replacements
}

/// Calls [`replacements`] with the inputs that a decision records.
pub fn replacements_from(state: &State, deployment: &Deployment, lost: &pb::LostNode) -> Replacements {
    let held = |holder: &NodeName| Some(&lost.copies.get(holder.as_str())?.copies[..]);
    let is_unfit =
        |operator: &OperatorName, node: &NodeName| lost.unfit.contains(&format!("{operator}/{node}"));
    replacements(state, held, is_unfit, deployment, NodeName::of(&lost.node), lost.forced)
}

pub fn lost(node: &NodeName) -> String {
    format!("{node} is lost")
}

fn copy_of(deployment: &Deployment, owner: &Ownership) -> Option<Recovery> {
    let holder = deployment.copy_holders.get(&owner.node).filter(|_| owner.copied);
    let own =
        holder.map(|holder| Recovery { from: owner.node.clone(), holder: holder.clone(), optional: false });
    owner.recovery.clone().or(own)
}

/// Gives operators to their replacements under a new epoch, which fences the old owner. Returns the decision
/// to record, if anything was replaced.
pub fn replace(
    deployment: &mut Deployment,
    replacements: &Replacements,
    epoch: Epoch,
    cause: &str,
) -> Option<pb::Decision> {
    let (decision, mut migrations, mut sources) = (deployment.decision(), Vec::new(), Vec::new());
    for (name, owner) in &mut deployment.operators {
        let Some(Ok(Replacement { to, recovery })) = replacements.get(name) else { continue };
        let from = owner.node.clone();
        owner.go_to(to.clone(), epoch);
        deployment.replaced_at.insert(from.clone(), epoch);
        (owner.recovery, owner.held) = (recovery.clone(), owner.held && from == *to);
        migrations.push(pb::Migration {
            pipeline: decision.pipeline.clone(),
            operator: name.to_string(),
            from: from.into(),
            to: to.to_string(),
            ..Default::default()
        });
        sources.push(match recovery {
            Some(Recovery { holder, optional: true, .. }) => {
                format!("`{name}` starts from its copy if {holder} has one, and else afresh")
            }
            Some(recovery) => format!("`{name}` is restored from its copy on {}", recovery.holder),
            None => format!("`{name}` starts afresh, and its state is lost"),
        });
    }
    (!migrations.is_empty()).then(|| pb::Decision {
        trigger: pb::Trigger::NodeLost.into(),
        outcome: pb::Outcome::Done.into(),
        reason: format!("{cause}; {}; events that only the old disk had may be lost", sources.join("; ")),
        migrations,
        alternatives: vec![rejected(
            "wait for the old disk",
            "it is gone, or the pipeline's `failover` says not to wait",
        )],
        ..decision
    })
}

/// Restores the operators of a node whose agent was replaced. They stay there, and start from their copies.
pub fn restore_in_place(state: &mut State, node: &NodeName) -> Vec<(pb::Decision, pb::DecisionInputs)> {
    let (epoch, mut decisions) = (Epoch(state.generation), Vec::new());
    for name in state.deployments_at(node).into_iter().map(|own| own.name.clone()).collect::<Vec<_>>() {
        let Some(deployment) = state.deployments.get_mut(&name) else { continue };
        if deployment.copy_holders.values().any(|holder| holder == node) {
            // A new generation makes the deployment's workers send new copies.
            std::sync::Arc::make_mut(deployment).generation = epoch.0;
        }
        if deployment.hosts().contains(node) && !deployment.has_engine() {
            let inputs =
                relocation::inputs(&State::new(state.catalog), deployment, Cause::NewDisk(node.to_string()));
            decisions.extend(restore(std::sync::Arc::make_mut(deployment), node, epoch).zip(Some(inputs)));
        }
    }
    decisions
}

pub fn restore(deployment: &mut Deployment, node: &NodeName, epoch: Epoch) -> Option<pb::Decision> {
    let own = deployment.operators.iter().filter(|(_, owner)| owner.node == *node && owner.moving.is_none());
    let replacement = |(name, owner): (&OperatorName, &Ownership)| {
        let recovery = copy_of(deployment, owner).map(|recovery| Recovery { optional: true, ..recovery });
        (name.clone(), Ok(Replacement { to: node.to_owned(), recovery }))
    };
    let replacements: Replacements = own.map(replacement).collect();
    replace(deployment, &replacements, epoch, &format!("{node} has a new agent, without the old one's disk"))
}
