//! A deployment is a pipeline, or one instance of it, as it should run now.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};

use weir_model::{
    ids::{Epoch, Millicores, NodeName, OperatorName, PipelineName},
    pipeline::{engine, replicas},
};
use weir_proto::v1::{self as pb, MovePhase};

pub type Placement = BTreeMap<OperatorName, NodeName>;
pub type Limits = BTreeMap<NodeName, Millicores>;

/// `weir.v1.Deployment` is this type on the wire and in the store, and describes the fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Deployment {
    pub name: PipelineName,
    pub uid: String,
    /// This stays the user's own document, since it is compared, hashed and passed on as it was written.
    pub pipeline: Arc<pb::Pipeline>,
    pub revision: u64,
    pub generation: u64,
    pub operators: BTreeMap<OperatorName, Ownership>,
    /// These limits are in force. A worker returns to its wanted limit when nothing lowers or lifts it.
    pub limits: Limits,
    pub wanted_limits: Limits,
    pub traceparent: String,
    pub quiesce_round: u32,
    pub shedding: bool,
    /// It follows from the pipeline's definition.
    pub paused: bool,
    pub copy_holders: BTreeMap<NodeName, NodeName>,
    pub withheld_from: Vec<NodeName>,
    pub replaced_at: BTreeMap<NodeName, Epoch>,
    /// The key is the partner's uid.
    pub partners: imbl::OrdMap<String, Partner>,
    pub applied_revision: u64,
    pub steered_at: u64,
    pub limited_nodes: Vec<NodeName>,
    pub previous: Option<Box<Deployment>>,
    /// Its team has this quota on these of its nodes.
    pub quotas: Limits,
}

/// No checked pipeline holds a NaN. With this, two `Arc`s of one deployment are equal without a look inside.
impl Eq for Deployment {}

/// This is as much of another deployment as it takes to exchange events with it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Partner {
    pub pipeline: PipelineName,
    pub operators: BTreeMap<OperatorName, Ownership>,
    pub crossings: Vec<pb::Stream>,
}

/// An ownership names the one node that may run an operator.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ownership {
    pub node: NodeName,
    pub epoch: Epoch,
    /// This is the generation in which the operator started afresh. State never goes to another incarnation.
    pub incarnation: u64,
    pub held: bool,
    pub moving: Option<Move>,
    pub copied: bool,
    pub recovery: Option<Recovery>,
    pub avoids: BTreeMap<NodeName, SystemTime>,
    /// It started on this node. `None` means that it has never left `node`.
    pub first_node: Option<NodeName>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Move {
    pub id: u64,
    pub from: NodeName,
    pub to: NodeName,
    pub phase: MovePhase,
    pub traceparent: String,
    pub holds: bool,
}

/// A recovery says where to find the state of an operator whose disk is gone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recovery {
    pub from: NodeName,
    pub holder: NodeName,
    pub optional: bool,
}

impl Move {
    /// Returns whether its agents may have handed the operator over, so that only they can tell how it ends.
    pub fn is_under_way(&self) -> bool {
        matches!(self.phase, MovePhase::Copy | MovePhase::Undo | MovePhase::Committed)
    }
}

impl Ownership {
    /// Returns the ownership of an operator that starts afresh in this generation.
    pub fn fresh(node: NodeName, generation: u64) -> Ownership {
        Ownership { node, epoch: Epoch(generation), incarnation: generation, ..Ownership::default() }
    }

    /// Makes another node the owner.
    pub fn go_to(&mut self, node: NodeName, epoch: Epoch) {
        self.first_node = Some(self.started_on().clone());
        (self.node, self.epoch) = (node, epoch);
    }

    pub fn started_on(&self) -> &NodeName {
        self.first_node.as_ref().unwrap_or(&self.node)
    }

    /// Returns the operator's node, and both ends of its move.
    pub fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        std::iter::once(&self.node).chain(self.moving.iter().flat_map(|pending| [&pending.from, &pending.to]))
    }

    /// Drops a move, unless its agents may have acted on it.
    pub fn drop_unbegun_move(&mut self) {
        self.moving.take_if(|pending| !pending.is_under_way());
    }

    /// Returns a value that rises with every step in the operator's history of owners.
    pub fn standing(&self) -> (Epoch, u8) {
        match self.moving.as_ref().map(|pending| (pending.phase, Epoch(pending.id))) {
            Some((MovePhase::Copy, id)) => (id, 0),
            Some((MovePhase::Undo, id)) => (id, 1),
            _ => (self.epoch, 2),
        }
    }
}

impl Deployment {
    /// Returns the nodes that have a worker for this deployment.
    pub fn hosts(&self) -> BTreeSet<&NodeName> {
        self.operators.values().flat_map(Ownership::nodes).collect()
    }

    /// Returns the hosts, the nodes that keep state for undoing an update, and the engine's driver.
    pub fn agents(&self) -> BTreeSet<&NodeName> {
        let earlier = self.previous.iter().flat_map(|previous| previous.hosts());
        self.hosts().into_iter().chain(earlier).chain(self.driver()).collect()
    }

    /// Returns the node that talks to the pipeline's engine, if it has one.
    pub fn driver(&self) -> Option<&NodeName> {
        Some(NodeName::of(&self.pipeline.steering.as_ref()?.driver))
    }

    /// Returns the revision number that users see. `revision` counts every change, even one taken back.
    pub fn applied_revision(&self) -> u64 {
        if self.applied_revision == 0 { self.revision } else { self.applied_revision }
    }

    /// Returns the moves in progress, each with its operator's name.
    pub fn moves(&self) -> impl Iterator<Item = (&OperatorName, &Move)> {
        self.operators.iter().filter_map(|(name, ownership)| Some((name, ownership.moving.as_ref()?)))
    }

    /// Returns whether an operator moves, or its keys do.
    pub fn is_moving(&self) -> bool {
        self.moves().next().is_some() || replicas::rescale(&self.pipeline).is_some()
    }

    /// Returns the replicas of an operator, or the one replica of that name.
    pub fn replicas_of<'a>(
        &'a self,
        name: &'a str,
    ) -> impl Iterator<Item = (&'a OperatorName, &'a Ownership)> + Clone {
        self.operators
            .iter()
            .filter(move |(own, _)| own.as_str() == name || replicas::operator_of(own) == name)
    }

    pub fn placement(&self) -> Placement {
        self.operators.iter().map(|(name, ownership)| (name.clone(), ownership.node.clone())).collect()
    }

    /// Returns the pipeline as it was applied, without its replicas and what its engine has added.
    pub fn applied(&self) -> &pb::Pipeline {
        engine::written(&self.pipeline)
    }

    pub fn has_engine(&self) -> bool {
        self.pipeline.engine.is_some()
    }

    /// Returns the newest epoch among the operators. It rises with every move, whoever asked for it.
    pub fn epoch(&self) -> Epoch {
        self.operators.values().map(|ownership| ownership.epoch).max().unwrap_or_default()
    }

    /// Returns whether the pipeline carries a file, and has an operator on the node or on its way there.
    pub fn needs_file_on(&self, node: &NodeName, sha256: &str) -> bool {
        let is_there = |owner: &Ownership| {
            owner.node == *node || owner.moving.as_ref().is_some_and(|pending| pending.to == *node)
        };
        let mut files = self.pipeline.operators.iter().flat_map(|operator| operator.files.values());
        self.operators.values().any(is_there) && files.any(|file| file.sha256 == sha256)
    }

    pub fn team(&self) -> &str {
        weir_model::pipeline::team(&self.pipeline)
    }

    pub fn advises(&self) -> bool {
        self.pipeline.mode() == pb::Mode::Advise
    }
}
