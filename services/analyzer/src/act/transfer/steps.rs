//! Decides a move's next step from what its agents report. Once the copy has begun they settle the outcome between
//! them, and the analyzer may only ask for an undo and write down what they have done.

use weir_control::state::{Deployment, Move, Ownership, State};
use weir_model::ids::{Epoch, NodeName, OperatorName};
use weir_proto::v1::{self as pb, MoveOutcome, MovePhase, OperatorState};

use crate::cluster::agents::{Statuses, operator_status};

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Copy,
    /// The agents are asked to undo the move, for this reason.
    Undo(String),
    Commit,
    /// The operator stays with its old owner, for this reason.
    Drop(String),
    Finish,
}

/// This is one move, with all that is known of it.
pub struct Standing<'a> {
    pub state: &'a State,
    pub statuses: &'a Statuses,
    pub deployment: &'a Deployment,
    pub operator: &'a OperatorName,
    pub owner: &'a Ownership,
    pub pending: &'a Move,
}

impl Standing<'_> {
    pub fn status(&self, node: &NodeName) -> Option<&pb::OperatorStatus> {
        operator_status(self.statuses, node, &self.deployment.uid, self.operator)
            .filter(|own| own.generation >= self.pending.id)
    }

    /// A move that `is_patient` goes on while a node is disconnected, as all are when the analyzer has just started.
    pub fn next(&self, is_patient: bool) -> Option<Step> {
        let Move { from, to, phase, .. } = self.pending;
        let [source, target] = [from, to].map(|node| self.status(node));
        let says = |status: Option<&pb::OperatorStatus>, outcome| {
            status.is_some_and(|own| own.move_outcome() == outcome)
        };
        let undone = || match (source.filter(|_| says(source, MoveOutcome::Undone)), target) {
            (_, Some(target)) if !target.move_error.is_empty() => {
                Some(format!("on {to}, {}", target.move_error))
            }
            (Some(source), _) => Some(source.move_error.clone()),
            // The old owner has the reason, and is about to give it.
            (None, _) => (says(target, MoveOutcome::Undone)
                && (*phase == MovePhase::Undo || source.is_none()))
            .then(String::new),
        };
        match phase {
            MovePhase::Copy
                if says(source, MoveOutcome::Committed) || says(target, MoveOutcome::Committed) =>
            {
                Some(Step::Commit)
            }
            MovePhase::Copy => undone().map(Step::Drop).or_else(|| self.fault(is_patient).map(Step::Undo)),
            // A target that has heard of the undo first has given the operator up, whatever the old owner says.
            MovePhase::Undo if says(target, MoveOutcome::Committed) => Some(Step::Commit),
            MovePhase::Undo => undone().map(Step::Drop).or_else(|| {
                let is_known = says(source, MoveOutcome::Committed) || self.state.is_given_up(to);
                self.without_target(Step::Commit).filter(|_| is_known)
            }),
            MovePhase::Committed => match target {
                Some(own) if own.state() == OperatorState::Empty => {
                    Some(Step::Drop(format!("the worker on {to} restarted and lost the snapshot")))
                }
                Some(own) if matches!(own.state(), OperatorState::Running | OperatorState::Failed) => {
                    let is_safe = Epoch(own.checkpoint_generation) >= self.owner.epoch;
                    (is_safe || says(target, MoveOutcome::Committed) && !own.checkpoint_error.is_empty())
                        .then_some(Step::Finish)
                }
                _ => self.without_target(Step::Finish),
            },
            _ if is_patient => Some(Step::Drop("the analyzer restarted".to_owned())),
            _ => self.fault(false).map(Step::Drop).or_else(|| self.is_prepared().then_some(Step::Copy)),
        }
    }

    fn fault(&self, is_patient: bool) -> Option<String> {
        let Move { from, to, .. } = self.pending;
        let is_away = |node: &&NodeName| {
            if is_patient { self.state.is_lost(node) } else { !self.state.is_connected(node) }
        };
        if let Some(node) = [from, to].into_iter().find(is_away) {
            return Some(format!("{node} is disconnected"));
        }
        // An operator whose checkpoint cannot be read reports that one fault in both fields, and has no state to send.
        if let Some(source) =
            self.status(from).filter(|own| !own.error.is_empty() && own.error == own.checkpoint_error)
        {
            return Some(format!("on {from}, {}", source.error));
        }
        let target = self.status(to)?;
        let error =
            if target.state() == OperatorState::Failed { &target.error } else { &target.checkpoint_error };
        (!error.is_empty()).then(|| format!("on {to}, {error}"))
    }

    /// The neighbours must know of the move too, since they follow it without the analyzer.
    fn is_prepared(&self) -> bool {
        let knows = |node: &NodeName| {
            self.statuses.get(node).is_none_or(|status| status.generation >= self.pending.id)
        };
        self.status(&self.pending.to).is_some_and(|target| target.state() == OperatorState::Prepared)
            && self.status(&self.pending.from).is_some()
            && self.unlinked().is_none()
            && self.neighbours().iter().all(knows)
    }

    /// A neighbour that is down is left out, since it holds events up wherever this operator is.
    fn neighbours(&self) -> Vec<NodeName> {
        let (deployment, placement) = (self.deployment, self.deployment.placement());
        let own = weir_control::placement::neighbours(&deployment.pipeline, self.operator, &placement);
        let partners = weir_control::assignment::partners::nodes(deployment, self.operator);
        own.chain(partners).filter(|node| self.statuses.contains_key(*node)).cloned().collect()
    }

    /// Finds a node that the target needs a link to and cannot reach.
    pub fn unlinked(&self) -> Option<NodeName> {
        let Move { from, to, .. } = self.pending;
        let linked = self.statuses.get(to).map_or(&[][..], |status| &status.linked);
        [from.clone()]
            .into_iter()
            .chain(self.neighbours())
            .find(|node| node != to && linked.iter().all(|peer| peer != node))
    }

    /// Decides for a target that is lost. It may only be cut off, and may release input at any moment, so the old owner
    /// takes over again only if a user has given the target up and there is no copy.
    fn without_target(&self, if_copied: Step) -> Option<Step> {
        let (Move { id, to, .. }, Deployment { uid, pipeline, copy_holders, .. }) =
            (self.pending, self.deployment);
        let is_given_up = self.state.is_given_up(to);
        if !(is_given_up || pipeline.failover && self.state.is_lost(to)) {
            return None;
        }
        // A higher epoch is another operator's, and does not show that the copy has this one.
        let is_it = |copy: &pb::HeldCopy| copy.uid == *uid && copy.node == *to && copy.epoch == *id;
        let has_copy = match copy_holders.get(to).filter(|_| self.owner.copied) {
            Some(holder) if !(is_given_up && self.state.is_lost(holder)) => {
                self.statuses.get(holder)?.copies.iter().any(is_it)
            }
            _ => false,
        };
        if has_copy { Some(if_copied) } else { is_given_up.then(|| Step::Drop(format!("{to} is lost"))) }
    }
}
