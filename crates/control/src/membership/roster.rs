//! Keeps the list of nodes and sites, and applies the declared fleet to each.

use std::{collections::BTreeMap, sync::Arc};

use weir_model::{
    Problems,
    ids::NodeName,
    labels::{self, Labels},
};

use crate::state::{Node, State, Tag};

/// Works out a node's site and labels. What is declared comes first, then its enrolment, then its hello.
pub fn refresh(state: &mut State, name: &NodeName) {
    let (fleet, declared) = (&state.fleet, state.fleet.node(name));
    let mut node = state.nodes.get(name).map(|node| Node::clone(node)).unwrap_or_default();
    let enrolled = Some(&node.identity.site).filter(|site| !site.is_empty());
    let site =
        declared.map(|own| &fleet.checked.sites[own.site].name).or(enrolled).unwrap_or(&node.agent.site);
    (node.agent.name, node.agent.site) = (name.to_string(), site.clone());
    let site = fleet.site(&node.agent.site);
    node.agent.site_kind = site.map_or(node.agent.site_kind, |site| site.kind.into());
    node.unschedulable = declared.is_some_and(|own| !own.schedulable);
    let layers =
        [site.map(|site| &site.labels), Some(&node.identity.labels), declared.map(|own| &own.labels)];
    node.labels = labels::layered(&node.agent.site, layers.into_iter().flatten());
    if state.nodes.get(name).is_none_or(|old| **old != node) {
        state.nodes.insert(name.to_owned(), Arc::new(node));
    }
}

/// Refreshes every node, after the declared fleet has changed or been loaded.
pub fn refresh_all(state: &mut State) {
    let fleet = state.fleet.clone();
    let is_known = |(name, node): &(NodeName, Arc<Node>)| {
        node.has_attached() || node.is_member() || fleet.node(name).is_some()
    };
    state.nodes = std::mem::take(&mut state.nodes).into_iter().filter(is_known).collect();
    let names = state.nodes.keys().chain(fleet.message.nodes.iter().map(|node| NodeName::of(&node.name)));
    names.cloned().collect::<Vec<_>>().iter().for_each(|name| refresh(state, name));
}

/// Forgets the removed nodes that nothing refers to any more.
pub fn forget_removed(state: &mut State) {
    let is_unneeded = |node: &&Arc<Node>| {
        !node.connected
            && state.fleet.node(node.name()).is_none()
            && state.deployments_at(node.name()).is_empty()
    };
    let unneeded =
        state.nodes_with(&Tag::Removed).into_iter().filter(is_unneeded).map(|node| node.name().clone());
    unneeded.collect::<Vec<_>>().iter().for_each(|name| _ = state.nodes.remove(name));
}

/// Returns the sites that are declared or have a node, each with its labels.
pub fn sites(state: &State) -> BTreeMap<String, Labels> {
    let declared = state.fleet.message.sites.iter().map(|site| &site.name);
    let names: std::collections::BTreeSet<&String> =
        declared.chain(state.nodes.values().map(|node| &node.agent.site)).collect();
    names.into_iter().map(|name| (name.clone(), state.fleet.site_labels(name))).collect()
}

/// Checks that no node shares a name with a site, since `allow` takes the names of both.
pub fn check_apart(state: &State, node: &NodeName, site: &str, fix: &str, problems: &mut Problems) {
    let is_a_site = state.fleet.site(node).is_some() || !state.nodes_at(node).is_empty();
    if *node == site || is_a_site || state.nodes.contains_key(site) {
        problems.add("name", "a node and a site would have the same name", fix);
    }
}
