//! Works out each node's part of the desired state, in one pass because each depends on its neighbours'.

pub mod copies;
pub mod partners;
pub mod probing;
pub mod settle;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use prost::Message;
use weir_model::ids::NodeName;
use weir_proto::v1 as pb;

use crate::state::{Access, Deployment, State};

/// One node's deployments may fill half a message, which leaves room for its peers and for the hello that sends it back.
const LARGEST_SHARE_BYTES: usize = weir_proto::MAX_MESSAGE_BYTES / 2;
const MOST_PROBED: usize = 8;

/// This is one node's assignment, in a form that is cheap to make and to compare.
#[derive(Default)]
pub struct NodeAssignment {
    deployments: Vec<Arc<Deployment>>,
    copies: Vec<pb::CopyDuty>,
    peers: BTreeMap<String, String>,
    access: Arc<Access>,
}

impl PartialEq for NodeAssignment {
    fn eq(&self, other: &NodeAssignment) -> bool {
        let stamp = |deployment: &Arc<Deployment>| (deployment.generation, deployment.uid.clone());
        self.deployments.iter().map(stamp).eq(other.deployments.iter().map(stamp))
            && (&self.copies, &self.peers) == (&other.copies, &other.peers)
            && (Arc::ptr_eq(&self.access, &other.access)
                || self.access.revocations == other.access.revocations)
    }
}

impl NodeAssignment {
    pub fn assignment(&self, state: &State) -> pb::Assignment {
        pb::Assignment {
            store_id: state.store_id.clone(),
            generation: state.generation,
            run: state.runs.last().map_or(0, |(id, _)| *id),
            deployments: self.deployments.iter().map(|deployment| deployment.to_message()).collect(),
            peers: self.peers.clone(),
            copies: self.copies.clone(),
            revoked_keys: self.access.revoked_keys(),
            deleted: Vec::new(),
        }
    }
}

fn workers(deployment: &Deployment) -> BTreeSet<&NodeName> {
    let mut nodes = deployment.agents();
    deployment.withheld_from.iter().for_each(|node| _ = nodes.remove(node));
    nodes
}

/// Returns the pairs of nodes that exchange the deployment's events or copies, or may do so later.
fn peers_within<'a>(
    deployment: &'a Deployment,
    nodes: &BTreeSet<&'a NodeName>,
) -> Vec<(&'a NodeName, &'a NodeName)> {
    let pipeline = &*deployment.pipeline;
    // Pods may be on hundreds of nodes, which have nothing to say to each other.
    if pipeline.engine.is_some() && pipeline.streams.is_empty() {
        return Vec::new();
    }
    // An engine may have workers where Weir's probes would not otherwise reach.
    let idle = || pipeline.steering.iter().flat_map(|own| &own.nodes).take(MOST_PROBED).map(NodeName::of);
    let pairs_of = |&node: &&'a NodeName| {
        let peers = nodes
            .range::<&NodeName, _>(..node)
            .copied()
            .chain(copies::holders(deployment, node))
            .chain(idle());
        peers.map(move |peer| (node, peer))
    };
    nodes.iter().flat_map(pairs_of).collect()
}

/// The key is the name of a connected node.
pub type NodeAssignments = HashMap<NodeName, Arc<NodeAssignment>>;

pub fn shares(state: &State) -> NodeAssignments {
    let connected = state.nodes.iter().filter(|(_, node)| node.connected);
    let empty = || NodeAssignment { access: state.access.clone(), ..NodeAssignment::default() };
    let mut shares: HashMap<&NodeName, NodeAssignment> = connected.map(|(name, _)| (name, empty())).collect();
    let mut pairs = probing::pairs(state);
    for deployment in state.deployments.values() {
        let nodes = workers(deployment);
        for &node in &nodes {
            shares.get_mut(node).into_iter().for_each(|share| share.deployments.push(deployment.clone()));
        }
        pairs.extend(peers_within(deployment, &nodes));
        // Only the sender's crossings count here,
        // since it has one partner and the receiver may have hundreds.
        for partner in deployment.partners.values() {
            for stream in &partner.crossings {
                let ends = deployment.operators.get(&stream.from).zip(partner.operators.get(&stream.to));
                for (from, to) in ends.into_iter() {
                    pairs.extend(from.nodes().flat_map(|from| to.nodes().map(move |to| (from, to))));
                }
            }
        }
        let recoveries = || deployment.operators.values().flat_map(|owner| &owner.recovery);
        let holders = deployment.copy_holders.values().chain(recoveries().map(|recovery| &recovery.holder));
        for holder in holders.collect::<BTreeSet<_>>() {
            shares
                .get_mut(holder)
                .into_iter()
                .for_each(|share| share.copies.extend(copies::duties(deployment, holder)));
        }
    }
    for (node, peer) in pairs.into_iter().filter(|(a, b)| a != b).flat_map(|(a, b)| [(a, b), (b, a)]) {
        let known = state.nodes.get(peer).filter(|peer| !peer.identity.removed);
        if let Some((share, known)) =
            shares.get_mut(node).filter(|share| !share.peers.contains_key(peer.as_str())).zip(known)
        {
            share.peers.insert(peer.to_string(), known.agent.address.clone());
        }
    }
    shares.into_iter().map(|(name, share)| (name.to_owned(), Arc::new(share))).collect()
}

/// Fails if the node's assignment would be too large with this deployment in it.
pub fn check_room(state: &State, node: &NodeName, deployment: &Deployment) -> Result<(), String> {
    let name = &deployment.name;
    let is_beside = |other: &&Deployment| other.limits.contains_key(node) && other.name != *name;
    let others = state.deployments.values().map(Arc::as_ref).filter(is_beside);
    match others.chain([deployment]).map(|own| own.to_message().encoded_len()).sum() {
        ..=LARGEST_SHARE_BYTES => Ok(()),
        _ => Err(format!("the pipelines on {node} would be more than 8 MiB of configuration")),
    }
}
