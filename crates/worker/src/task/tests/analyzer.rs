//! Steers the simulated cluster by the analyzer's rules, from reports that may be stale. Moves overlap, and moves and
//! rescales are undone at every step that allows it.

use rand::{RngExt, seq::IndexedRandom};
use weir_operators::api::clock::SECOND;
use weir_proto::v1::MoveOutcome;

use super::cluster::{Cluster, HOLDER, NODES};
use crate::task::*;

impl Cluster {
    fn reported(&self, node: &str, name: &str, since: u64) -> pb::OperatorStatus {
        self.machines[node]
            .reported
            .get(name)
            .filter(|own| own.generation >= since)
            .cloned()
            .unwrap_or_default()
    }

    fn commit(&mut self, name: &str, owner: pb::Ownership) {
        self.deployment.generation += 1;
        self.deployment.operators.insert(name.into(), owner);
    }

    fn movable(&self) -> Vec<pb::Operator> {
        self.deployment
            .pipeline
            .iter()
            .flat_map(|own| &own.operators)
            .filter(|own| !own.kind.starts_with("file-"))
            .cloned()
            .collect()
    }

    pub fn is_at_rest(&self) -> bool {
        self.deployment.operators.values().all(|owner| owner.r#move.is_none() && owner.recovery.is_none())
            && self.deployment.pipeline.iter().all(|own| replicas::rescale(own).is_none())
    }

    /// Takes the steps that are due, and perhaps begins something new.
    pub fn steer(&mut self, begins_more: bool) {
        if self.analyzer_down_until > self.now {
            return;
        }
        let movable = self.movable();
        // Rescales and replacements need a time without moves.
        let moves =
            begins_more && self.now % (4 * SECOND) < SECOND && replicas::rescale(self.pipeline()).is_none();
        movable.iter().for_each(|operator| self.steer_move(&operator.name, moves));
        let Some(operator) = movable.choose(&mut self.random) else { return };
        let (name, count) =
            (replicas::operator_of(&operator.name), self.random.random_range(replicas::bounds(operator)));
        if begins_more
            && self.is_at_rest()
            && count != replicas::count(self.pipeline(), name)
            && self.random.random_bool(0.04)
        {
            let (id, counts) = (self.deployment.generation + 1, replicas::counts(self.pipeline()));
            for name in replicas::names(name, count) {
                let node = NODES.choose(&mut self.random).unwrap().to_string();
                self.deployment.operators.insert(
                    name,
                    pb::Ownership { node, epoch: id, instance: id, copied: true, ..Default::default() },
                );
            }
            self.divide(counts, Some(pb::Rescale { id, operator: name.into(), count, switches: false }));
        }
        self.steer_rescale();
    }

    fn steer_move(&mut self, name: &str, begins_more: bool) {
        let (mut owner, generation) =
            (self.deployment.operators[name].clone(), self.deployment.generation + 1);
        let Some(pending) = owner.r#move.take() else {
            let to = NODES.choose(&mut self.random).unwrap().to_string();
            if owner.recovery.is_some()
                && self.reported(&owner.node, name, 0).checkpoint_generation >= owner.epoch
            {
                self.commit(name, pb::Ownership { recovery: None, ..owner });
            } else if begins_more && owner.recovery.is_none() && to != owner.node {
                let pending = pb::Move {
                    id: generation,
                    from: owner.node.clone(),
                    to,
                    phase: MovePhase::Prepare.into(),
                    ..Default::default()
                };
                self.commit(name, pb::Ownership { r#move: Some(pending), ..owner });
            }
            return;
        };
        let [source, target] = [&pending.from, &pending.to].map(|node| self.reported(node, name, pending.id));
        let says = |outcome| [&source, &target].map(|status| status.move_outcome() == outcome);
        let is_known = self
            .deployment
            .operators
            .iter()
            .all(|(name, owner)| self.reported(&owner.node, name, pending.id).generation > 0);
        let enter = |phase: MovePhase| Some(pb::Move { phase: phase.into(), ..pending.clone() });
        let gives_up = self.random.random_bool(0.01);
        match (pending.phase(), says(MoveOutcome::Committed), target.state()) {
            (MovePhase::Prepare, ..) if gives_up => {}
            (MovePhase::Prepare, _, OperatorState::Prepared) if is_known => {
                owner.r#move = enter(MovePhase::Copy)
            }
            (MovePhase::Copy, [true, _], _) | (MovePhase::Copy | MovePhase::Undo, [_, true], _) => {
                (owner.node, owner.epoch, owner.r#move) =
                    (pending.to.clone(), pending.id, enter(MovePhase::Committed))
            }
            (MovePhase::Copy | MovePhase::Undo, ..) if says(MoveOutcome::Undone).contains(&true) => {
                owner.epoch = generation;
                self.count("moves undone", 1);
            }
            (MovePhase::Copy, ..) if gives_up => owner.r#move = enter(MovePhase::Undo),
            (MovePhase::Committed, _, OperatorState::Empty) => {
                panic!("seed {}: `{name}` was committed and lost", self.seed)
            }
            (MovePhase::Committed, _, OperatorState::Running)
                if target.checkpoint_generation >= pending.id =>
            {
                self.count("moves", 1)
            }
            _ => return,
        }
        self.commit(name, owner);
    }

    fn divide(&mut self, counts: replicas::Counts, rescale: Option<pb::Rescale>) {
        let divided = replicas::divide(replicas::undivided(self.pipeline()), counts, rescale);
        self.deployment.operators.retain(|name, _| divided.operators.iter().any(|own| own.name == *name));
        (self.deployment.pipeline, self.deployment.generation) =
            (Some(divided), self.deployment.generation + 1);
    }

    fn steer_rescale(&mut self) {
        let (Some(rescale), mut counts) =
            (replicas::rescale(self.pipeline()).cloned(), replicas::counts(self.pipeline()))
        else {
            return;
        };
        let state =
            |name: &str| self.reported(&self.deployment.operators[name].node, name, rescale.id).state();
        let have =
            |reached| replicas::names(&rescale.operator, rescale.count).all(|name| state(&name) == reached);
        let is_known = self.deployment.operators.keys().all(|name| state(name) != OperatorState::Unspecified);
        if rescale.switches && have(OperatorState::Running) {
            counts.insert(rescale.operator, rescale.count);
            self.divide(counts, None);
            self.count("rescales", 1);
        } else if !rescale.switches && is_known && have(OperatorState::Restored) {
            self.divide(counts, Some(pb::Rescale { switches: true, ..rescale }));
        } else if !rescale.switches && self.random.random_bool(0.005) {
            self.divide(counts, None);
            self.count("rescales undone", 1);
        }
    }

    /// Restores a node's operators elsewhere from their copy, while it goes on for some time unaware.
    pub fn replace(&mut self, from: &str) {
        let (owners, epoch) = (self.deployment.operators.clone(), self.deployment.generation + 1);
        let lost: Vec<_> =
            self.movable().into_iter().map(|own| own.name).filter(|name| owners[name].node == from).collect();
        let is_copied = |name: &String| {
            self.copies.held().iter().any(|copy| copy.node == from && copy.epoch >= owners[name].epoch)
        };
        let is_calm = owners.values().all(|owner| owner.r#move.is_none() && owner.recovery.is_none());
        if !(is_calm && !lost.is_empty() && lost.iter().all(is_copied) && self.pipeline().failover) {
            return;
        }
        self.machines.get_mut(from).unwrap().deaf_until = self.now + 2 * SECOND;
        self.deployment.replaced_at.insert(from.into(), epoch);
        for (name, node) in lost.iter().zip(NODES.into_iter().filter(|node| *node != from).cycle()) {
            let recovery = Some(pb::Recovery { from: from.into(), holder: HOLDER.into(), optional: false });
            self.deployment.operators.insert(
                name.clone(),
                pb::Ownership { node: node.into(), epoch, recovery, ..owners[name].clone() },
            );
        }
        self.deployment.generation = epoch;
        self.count("nodes replaced", 1);
    }

    pub fn duties(&self) -> Vec<pb::CopyDuty> {
        let duty = |node: &str| {
            let owners = self
                .deployment
                .operators
                .values()
                .filter(|owner| owner.recovery.iter().any(|own| own.from == node));
            let readers: Vec<_> = owners.map(|owner| owner.node.clone()).collect();
            let replaced_at = self.deployment.replaced_at.get(node).copied().unwrap_or_default();
            pb::CopyDuty {
                uid: "u".into(),
                node: node.into(),
                replaced_at,
                frozen: !readers.is_empty(),
                readers,
            }
        };
        NODES.map(duty).into()
    }
}
