//! Keeps each node's part of the desired state up to date, and says whose part a change has touched.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use weir_model::{
    ids::{NodeName, PipelineName},
    pipeline::template::site_of,
};
use weir_proto::v1 as pb;

use super::{copies, probing};
use crate::state::{Deployment, Node, State, changes};

const MOST_PROBED: usize = 8;

pub struct Shares {
    state: State,
    by_node: HashMap<NodeName, Share>,
    plan: probing::Plan,
}

#[derive(Default)]
struct Share {
    deployments: BTreeSet<PipelineName>,
    copies: BTreeMap<PipelineName, Vec<pb::CopyDuty>>,
    /// Each peer maps to the number of reasons for the link.
    peers: BTreeMap<NodeName, u32>,
}

/// This is what one deployment asks of nodes.
#[derive(Default)]
struct Demands<'a> {
    workers: BTreeSet<&'a NodeName>,
    copies: BTreeMap<&'a NodeName, Vec<pb::CopyDuty>>,
    /// These pairs exchange its events or copies, or may do so later.
    pairs: Vec<(&'a NodeName, &'a NodeName)>,
}

impl<'a> Demands<'a> {
    fn of(deployment: &'a Deployment) -> Demands<'a> {
        let (pipeline, mut workers, mut pairs) = (&*deployment.pipeline, deployment.agents(), Vec::new());
        deployment.withheld_from.iter().for_each(|node| _ = workers.remove(node));
        // An engine may have workers where Weir's probes would not otherwise reach.
        let idle = || pipeline.steering.iter().flat_map(|own| &own.nodes).take(MOST_PROBED).map(NodeName::of);
        // Pods may be on hundreds of nodes, which have nothing to say to each other.
        for &node in workers.iter().filter(|_| pipeline.engine.is_none() || !pipeline.streams.is_empty()) {
            let peers =
                workers.range::<&NodeName, _>(..node).copied().chain(copies::holders(deployment, node));
            pairs.extend(peers.chain(idle()).map(|peer| (node, peer)));
        }
        // Only the sender's crossings count, since it has one partner and the receiver may have thousands.
        for partner in site_of(pipeline).into_iter().flat_map(|_| deployment.partners.values()) {
            for stream in &partner.crossings {
                if let Some((from, to)) =
                    deployment.operators.get(&stream.from).zip(partner.operators.get(&stream.to))
                {
                    pairs.extend(from.nodes().flat_map(|from| to.nodes().map(move |to| (from, to))));
                }
            }
        }
        let recoveries = deployment.operators.values().flat_map(|owner| &owner.recovery);
        let holders = deployment.copy_holders.values().chain(recoveries.map(|recovery| &recovery.holder));
        let copies = holders.map(|holder| (holder, copies::duties(deployment, holder))).collect();
        Demands { workers, copies, pairs }
    }
}

fn address(node: &Node) -> Option<&String> {
    (!node.identity.removed).then_some(&node.agent.address)
}

impl Shares {
    pub fn of(state: &State) -> Shares {
        let mut shares =
            Shares { state: State::new(state.catalog), by_node: HashMap::new(), plan: Default::default() };
        shares.update(state);
        shares.follow(probing::Plan::of(state));
        shares
    }

    /// Returns the state that the shares are parts of.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Goes on to a newer state, and returns the nodes whose assignment that changes.
    pub fn update(&mut self, new: &State) -> BTreeSet<NodeName> {
        let (old, mut touched) = (std::mem::replace(&mut self.state, new.clone()), BTreeSet::new());
        for (name, before, after) in changes(&old.deployments, &new.deployments) {
            let [before, after] =
                [before, after].map(|own| own.map(|own| Demands::of(own)).unwrap_or_default());
            for &node in before.workers.union(&after.workers) {
                let own = &mut self.by_node.entry(node.clone()).or_default().deployments;
                if after.workers.contains(node) {
                    own.insert(name.clone())
                } else {
                    own.remove(name)
                };
                touched.insert(node.clone());
            }
            let holders = before.copies.keys().chain(after.copies.keys());
            for &holder in holders.filter(|holder| before.copies.get(*holder) != after.copies.get(*holder)) {
                let own = &mut self.by_node.entry(holder.clone()).or_default().copies;
                match after.copies.get(holder) {
                    Some(duties) => own.insert(name.clone(), duties.clone()),
                    None => own.remove(name),
                };
                touched.insert(holder.clone());
            }
            self.count_links(after.pairs, 1, &mut touched);
            self.count_links(before.pairs, -1, &mut touched);
        }
        for (name, before, after) in changes(&old.nodes, &new.nodes) {
            if before.and_then(|node| address(node)) != after.and_then(|node| address(node)) {
                let peers = self.by_node.get(name).into_iter().flat_map(|share| share.peers.keys());
                touched.extend(peers.chain([name]).cloned());
            }
        }
        if !std::sync::Arc::ptr_eq(&old.access, &new.access)
            && old.access.revocations != new.access.revocations
        {
            touched.extend(new.nodes.keys().cloned());
        }
        touched
    }

    /// Takes up another plan, and returns the nodes whose assignment that changes.
    pub fn follow(&mut self, plan: probing::Plan) -> BTreeSet<NodeName> {
        let (old, mut touched) = (std::mem::take(&mut self.plan), BTreeSet::new());
        self.count_links(plan.pairs.difference(&old.pairs).map(|(a, b)| (a, b)), 1, &mut touched);
        self.count_links(old.pairs.difference(&plan.pairs).map(|(a, b)| (a, b)), -1, &mut touched);
        if plan.relays != old.relays {
            touched.extend(self.state.nodes.keys().cloned());
        }
        self.plan = plan;
        touched
    }

    fn count_links<'a>(
        &mut self,
        pairs: impl IntoIterator<Item = (&'a NodeName, &'a NodeName)>,
        step: i32,
        touched: &mut BTreeSet<NodeName>,
    ) {
        for (node, peer) in pairs.into_iter().filter(|(a, b)| a != b).flat_map(|(a, b)| [(a, b), (b, a)]) {
            let peers = &mut self.by_node.entry(node.clone()).or_default().peers;
            let before = peers.remove(peer).unwrap_or_default();
            let after = before.saturating_add_signed(step);
            peers.extend((after > 0).then(|| (peer.clone(), after)));
            touched.extend((before == 0 || after == 0).then(|| node.clone()));
        }
    }

    pub fn assignment(&self, node: &NodeName) -> pb::Assignment {
        let (state, none) = (&self.state, Share::default());
        let Share { deployments, copies, peers } = self.by_node.get(node).unwrap_or(&none);
        let peer = |name: &NodeName| Some((name.to_string(), address(state.nodes.get(name)?)?.clone()));
        pb::Assignment {
            store_id: state.store_id.clone(),
            generation: state.generation,
            run: state.runs.last().map_or(0, |(id, _)| *id),
            deployments: deployments.iter().map(|name| state.deployments[name].to_message()).collect(),
            peers: peers.keys().filter_map(peer).collect(),
            relays: self.plan.relays.clone(),
            copies: copies.values().flatten().cloned().collect(),
            revoked_keys: state.access.revoked_keys(),
            deleted: Vec::new(),
        }
    }
}
