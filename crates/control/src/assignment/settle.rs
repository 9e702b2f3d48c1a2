//! Derives the CPU limits, copy holders and partners that follow from a change of the desired state.

use std::{collections::BTreeSet, sync::Arc};

use weir_model::ids::{NodeName, PipelineName};

use super::{copies, partners};
use crate::{
    limits,
    membership::roster,
    state::{State, changes},
};

/// These are the nodes and deployments in which two states differ. They decide who talks to whom.
pub struct Differences {
    pub nodes: BTreeSet<NodeName>,
    /// These deployments were added, removed or updated, or had an operator moved.
    pub deployments: BTreeSet<PipelineName>,
}

/// Updates the derived parts of `state`. `settled` is the last state that went through this function.
pub fn settle(settled: &State, state: &mut State) {
    super::pause::settle(settled, state);
    let nodes: BTreeSet<_> = changes(&settled.nodes, &state.nodes).map(|(name, ..)| name.clone()).collect();
    let (mut affected, mut deployments) = (nodes.clone(), BTreeSet::new());
    for (name, old, new) in changes(&settled.deployments, &state.deployments) {
        let [before, after] = [old, new].map(|own| own.map(|own| (&own.uid, own.revision, &own.operators)));
        deployments.extend((before != after).then(|| name.clone()));
        for deployment in old.into_iter().chain(new) {
            let limited = deployment.wanted_limits.keys().chain(deployment.limits.keys());
            affected.extend(deployment.hosts().into_iter().chain(limited).cloned());
        }
    }
    if !Arc::ptr_eq(&settled.access, &state.access) && settled.access.quotas != state.access.quotas {
        affected.extend(state.nodes.keys().cloned());
    }
    let differences = Differences { nodes, deployments };
    state.refresh_indexes();
    limits::settle_on(state, &affected);
    state.refresh_indexes();
    copies::settle(state, &differences);
    partners::settle(settled, state, &differences.deployments);
    state.refresh_indexes();
    roster::forget_removed(state);
}
