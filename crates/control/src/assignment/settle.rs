//! Derives the CPU limits, copy holders and partners that follow from a change of the desired state.

use std::{collections::BTreeSet, sync::Arc};

use weir_model::ids::{NodeName, PipelineName};

use super::{copies, partners};
use crate::{limits, membership::roster, state::State};

/// These are the nodes and deployments in which two states differ. They decide who talks to whom.
pub struct Differences {
    pub nodes: BTreeSet<NodeName>,
    /// These deployments were added, removed or updated, or had an operator moved.
    pub deployments: BTreeSet<PipelineName>,
}

impl Differences {
    pub fn between(old: &State, new: &State) -> Differences {
        let is_same_node = |(name, node): &(&NodeName, &Arc<_>)| {
            old.nodes.get(*name).is_some_and(|was| Arc::ptr_eq(was, node))
        };
        let is_same = |name: &&PipelineName| {
            old.deployments.get(*name).zip(new.deployments.get(*name)).is_some_and(|(old, new)| {
                Arc::ptr_eq(old, new)
                    || (&old.uid, old.revision, &old.operators) == (&new.uid, new.revision, &new.operators)
            })
        };
        Differences {
            nodes: new
                .nodes
                .iter()
                .filter(|node| !is_same_node(node))
                .map(|(name, _)| name.clone())
                .collect(),
            deployments: old
                .deployments
                .keys()
                .chain(new.deployments.keys())
                .filter(|name| !is_same(name))
                .cloned()
                .collect(),
        }
    }
}

/// Updates the derived parts of `state`. `settled` is the last state that went through this function.
pub fn settle(settled: &State, state: &mut State) {
    let differences = Differences::between(settled, state);
    let mut affected: BTreeSet<NodeName> = differences.nodes.clone();
    for (one, other) in [(settled, &*state), (&*state, settled)] {
        let is_changed = |(name, own): &(&PipelineName, &Arc<_>)| {
            other.deployments.get(*name).is_none_or(|twin| !Arc::ptr_eq(own, twin))
        };
        for (_, deployment) in one.deployments.iter().filter(is_changed) {
            let limited = deployment.wanted_limits.keys().chain(deployment.limits.keys());
            affected.extend(deployment.hosts().into_iter().chain(limited).cloned());
        }
    }
    limits::settle_on(state, |node| affected.contains(node));
    copies::settle(state, &differences);
    let changed: BTreeSet<_> = differences.deployments.iter().map(PipelineName::applied_as).collect();
    partners::settle(state, &changed);
    roster::forget_removed(state);
}
