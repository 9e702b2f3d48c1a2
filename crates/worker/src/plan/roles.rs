//! An operator's part in a move or a rescale.

use std::collections::BTreeMap;

use weir_model::pipeline::replicas;
use weir_proto::v1::{self as pb, MovePhase};

use super::Neighbour;

#[derive(Clone, Debug, PartialEq)]
pub enum MoveRole {
    Run,
    /// An update on trial has removed the operator, which keeps its state and does nothing.
    Parked,
    /// This node is the move's old owner, or its target.
    Leave(pb::Move),
    Arrive(pb::Move),
}

impl MoveRole {
    pub fn of(ownership: &pb::Ownership, node: &str) -> Option<MoveRole> {
        match &ownership.r#move {
            None => (ownership.node == node).then_some(MoveRole::Run),
            Some(pending) if pending.to == node => Some(MoveRole::Arrive(pending.clone())),
            Some(pending) => (pending.from == node).then(|| MoveRole::Leave(pending.clone())),
        }
    }

    pub fn pending(&self) -> Option<&pb::Move> {
        if let MoveRole::Leave(pending) | MoveRole::Arrive(pending) = self { Some(pending) } else { None }
    }

    /// Returns whether the two ends of the move may have begun to hand over.
    pub fn is_under_way(&self) -> bool {
        self.pending().is_some_and(|own| {
            matches!(own.phase(), MovePhase::Copy | MovePhase::Undo | MovePhase::Committed)
        })
    }
}

/// Every operator of a deployment knows of its rescale.
#[derive(Clone, Debug)]
pub struct Rescale {
    pub id: u64,
    pub switches: bool,
    operator: String,
    count: u32,
    /// This is the operator's side, if it is one of the replicas.
    pub side: Option<Side>,
    /// These replicas on the other side have keys in common with it.
    pub peers: BTreeMap<String, Neighbour>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Old,
    New,
}

impl Rescale {
    /// Returns the rescale as an operator that is none of the replicas sees it.
    pub fn of(pipeline: &pb::Pipeline) -> Option<Rescale> {
        let pb::Rescale { id, operator, count, switches } = replicas::rescale(pipeline)?.clone();
        Some(Rescale { id, switches, operator, count, side: None, peers: BTreeMap::new() })
    }

    pub fn side_of(&self, name: &str) -> Option<Side> {
        let (operator, _, count) = replicas::parse(name);
        (operator == self.operator).then_some(if count == self.count { Side::New } else { Side::Old })
    }

    pub fn seen_by(&self, name: &str, deployment: &pb::Deployment) -> Rescale {
        let side = self.side_of(name);
        let is_peer = |(other, _): &(&String, &pb::Ownership)| {
            side.zip(self.side_of(other)).is_some_and(|(own, other)| own != other)
                && !replicas::common(&replicas::groups(name), &replicas::groups(other)).is_empty()
        };
        let peers = deployment
            .operators
            .iter()
            .filter(is_peer)
            .map(|(name, owner)| (name.clone(), Neighbour::of(owner)));
        Rescale { side, peers: peers.collect(), ..self.clone() }
    }
}
