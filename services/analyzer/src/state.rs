//! The desired state of the fleet, and each node's part of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use prost::Message;
use weir_proto::v1 as pb;

use crate::decide::copies;

/// Half the largest message, so that there is room for peers, and for an assignment to come back in a hello.
const LARGEST_SHARE_BYTES: usize = weir_mesh::MAX_MESSAGE_BYTES / 2;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub store_id: String,
    /// Rises with every change. Epochs, instances and move ids are drawn from it.
    pub generation: u64,
    /// By pipeline name. Shared, so that a copy of the state is cheap.
    pub deployments: BTreeMap<String, Arc<pb::Deployment>>,
    pub nodes: BTreeMap<String, Node>,
    pub restored: Option<Restored>,
    /// The recent starts of the analyzer, oldest first: an id, and the generation that it found.
    pub runs: Arc<Vec<(u64, u64)>>,
}

/// Of a store that was made from a backup.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Restored {
    pub backup_generation: u64,
    /// The generation that it went on from.
    pub resumed_generation: u64,
    /// It takes newer revisions of pipelines from the agents that run them.
    pub trusts_agents: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub agent: pb::AgentHello,
    pub drained: bool,
    pub lost: bool,
    /// It has not called since the store was restored.
    pub awaited: bool,
    /// The rest are not stored. This one comes from the fleet file.
    pub unschedulable: bool,
    pub connected: bool,
    /// Why its agent was last turned away, and when, in seconds of the analyzer's uptime.
    pub refusal: Option<(String, f64)>,
    /// The holders that it has had no link to, though both were connected.
    pub out_of_reach: BTreeSet<String>,
}

impl Node {
    /// False for one that only the fleet file names.
    pub fn has_attached(&self) -> bool {
        !self.agent.id.is_empty()
    }

    /// A user has said that it will not return.
    pub fn is_given_up(&self) -> bool {
        self.lost && self.drained
    }

    pub fn is_silent(&self) -> bool {
        self.has_attached() && !self.connected && !self.lost && self.refusal.is_none()
    }

    /// Whether operators that are not pinned to it may arrive.
    pub fn is_open(&self) -> bool {
        !self.drained && !self.unschedulable
    }
}

/// The nodes that have a worker for a deployment.
pub fn hosts(deployment: &pb::Deployment) -> BTreeSet<&str> {
    let owners = deployment.operators.values().map(|ownership| &ownership.node);
    owners
        .chain(moves(deployment).flat_map(|(_, pending)| [&pending.from, &pending.to]))
        .map(String::as_str)
        .collect()
}

/// The moves in progress, by operator.
pub fn moves(deployment: &pb::Deployment) -> impl Iterator<Item = (&String, &pb::Move)> {
    deployment.operators.iter().filter_map(|(name, ownership)| Some((name, ownership.r#move.as_ref()?)))
}

pub fn drop_uncommitted_move(ownership: &mut pb::Ownership) {
    ownership.r#move.take_if(|pending| pending.phase() != pb::MovePhase::Committed);
}

pub fn placement(deployment: &pb::Deployment) -> BTreeMap<String, String> {
    deployment.operators.iter().map(|(name, ownership)| (name.clone(), ownership.node.clone())).collect()
}

pub fn pipeline(deployment: &pb::Deployment) -> &pb::Pipeline {
    static EMPTY: std::sync::LazyLock<pb::Pipeline> = std::sync::LazyLock::new(pb::Pipeline::default);
    deployment.pipeline.as_ref().unwrap_or(&EMPTY)
}

/// The newest among its operators. It rises with every move, whoever asked for it.
pub fn epoch(deployment: &pb::Deployment) -> u64 {
    deployment.operators.values().map(|ownership| ownership.epoch).max().unwrap_or_default()
}

pub fn advises(deployment: &pb::Deployment) -> bool {
    pipeline(deployment).mode() == pb::Mode::Advise
}

/// Of one that the loop wants. One that is in progress is for the loop's driver to carry out.
pub fn outcome_of_action(deployment: &pb::Deployment) -> pb::Outcome {
    if advises(deployment) { pb::Outcome::Advised } else { pb::Outcome::InProgress }
}

/// An empty one.
pub fn decision_about(deployment: &pb::Deployment) -> pb::Decision {
    pb::Decision {
        pipeline: pipeline(deployment).name.clone(),
        uid: deployment.uid.clone(),
        revision: deployment.revision,
        epoch: epoch(deployment),
        ..Default::default()
    }
}

/// From wherever the operator is now.
pub fn migration(deployment: &pb::Deployment, operator: &str, to: &str) -> pb::Migration {
    pb::Migration {
        pipeline: pipeline(deployment).name.clone(),
        operator: operator.to_owned(),
        from: deployment.operators.get(operator).map(|owner| owner.node.clone()).unwrap_or_default(),
        to: to.to_owned(),
        ..Default::default()
    }
}

impl State {
    pub fn deployment_mut(&mut self, name: &str) -> Option<&mut pb::Deployment> {
        self.deployments.get_mut(name).map(Arc::make_mut)
    }

    pub fn is_connected(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.connected)
    }

    pub fn is_lost(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.lost)
    }

    pub fn is_given_up(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(Node::is_given_up)
    }

    fn hosted_by(&self, node: &str) -> impl Iterator<Item = &pb::Deployment> {
        let all = self.deployments.values().map(Arc::as_ref);
        all.filter(move |deployment| {
            hosts(deployment).contains(node) && deployment.withheld_from.iter().all(|other| other != node)
        })
    }

    /// The error says that a node's assignment would be too large with this deployment in it.
    pub fn check_room(&self, node: &str, deployment: &pb::Deployment) -> Result<(), String> {
        let name = &pipeline(deployment).name;
        let others = self.hosted_by(node).filter(|other| pipeline(other).name != *name);
        match others.chain([deployment]).map(Message::encoded_len).sum() {
            ..=LARGEST_SHARE_BYTES => Ok(()),
            _ => Err(format!("the pipelines on {node} would be more than 8 MiB of configuration")),
        }
    }

    pub fn assignment(&self, node: &str) -> pb::Assignment {
        let deployments: Vec<pb::Deployment> = self.hosted_by(node).cloned().collect();
        let copies: Vec<_> =
            self.deployments.values().flat_map(|deployment| copies::duties(deployment, node)).collect();
        let partners =
            copies.iter().flat_map(|duty| duty.readers.iter().chain([&duty.node])).map(String::as_str);
        let holders = deployments.iter().flat_map(|deployment| copies::holders(deployment, node));
        let peers =
            deployments.iter().flat_map(hosts).chain(partners).chain(holders).chain(self.probed_by(node));
        let peers = peers
            .filter(|peer| *peer != node)
            .filter_map(|peer| Some((peer.to_owned(), self.nodes.get(peer)?.agent.address.clone())))
            .collect();
        pb::Assignment {
            store_id: self.store_id.clone(),
            generation: self.generation,
            run: self.runs.last().map_or(0, |(id, _)| *id),
            deployments,
            peers,
            copies,
        }
    }

    /// One node speaks for each site: it probes the others there, and the other sites' speakers.
    fn probed_by(&self, node: &str) -> Vec<&str> {
        let connected = || {
            self.nodes
                .iter()
                .filter(|(_, node)| node.connected)
                .map(|(name, node)| (&node.agent.site, name.as_str()))
        };
        let speakers: BTreeMap<&String, &str> =
            connected().rev().fold(BTreeMap::new(), |mut speakers, (site, name)| {
                speakers.insert(site, name);
                speakers
            });
        let Some(site) = self.nodes.get(node).map(|node| &node.agent.site) else { return Vec::new() };
        match speakers.get(site) {
            Some(&speaker) if speaker == node => connected()
                .filter(|(other, _)| *other == site)
                .map(|(_, name)| name)
                .chain(speakers.into_values())
                .collect(),
            speaker => speaker.copied().into_iter().collect(),
        }
    }
}
