//! Watches a pipeline after a decision was carried out, and takes back a move that made it clearly worse.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use weir_model::ids::{Epoch, NodeName, OperatorName, PipelineName};
use weir_proto::v1::{self as pb, EffectKind, Trigger, decision_inputs::Occasion};

use super::{
    PATIENCE,
    effect::{judge, unclear},
    pipeline_round::PipelineRound,
    round::Round,
};
use crate::{
    placement::alternatives::rejected,
    state::{Deployment, State},
};

/// A review waits this many intervals for a backlog or raises to end, and twice as many for measurements.
const LONGEST_RECOVERY: u32 = 20;
const AVOIDED_FOR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Reviews(Vec<Review>);

struct Review {
    decision: pb::Decision,
    /// This is the deployment's epoch when it was first seen with no move in progress.
    epoch: Option<Epoch>,
    waited: u32,
    /// This many intervals are skipped, since they began before the decision had its full effect.
    to_skip: u32,
    samples: Vec<pb::Figures>,
}

pub struct Reviewed {
    pub decision_id: u64,
    pub effect: pb::Effect,
    pub undo: Option<(pb::Decision, pb::DecisionInputs)>,
}

/// Returns whether the decision moves operators, or their keys.
pub fn moves_state(decision: &pb::Decision) -> bool {
    !decision.migrations.is_empty() || decision.replicas.is_some()
}

/// Returns whether the decision has an effect to measure.
pub fn changed_something(decision: &pb::Decision) -> bool {
    match decision.outcome() {
        pb::Outcome::Done => decision.dropped_state.is_empty(),
        pb::Outcome::Failed => decision.migrations.iter().any(|migration| migration.error.is_empty()),
        _ => false,
    }
}

impl Reviews {
    /// Starts to review a decision. It must have been carried out before the next measured interval ends.
    pub fn add(&mut self, decision: pb::Decision) {
        let began_on_the_tick = !moves_state(&decision) && decision.trigger() != Trigger::Approval;
        let epoch = (!moves_state(&decision)).then_some(Epoch(decision.epoch));
        self.0.push(Review {
            decision,
            epoch,
            waited: 0,
            to_skip: (!began_on_the_tick).into(),
            samples: Vec::new(),
        });
    }

    /// Advances every review, and returns those that have ended.
    /// Call it once in each round, after the limits.
    pub fn step(&mut self, round: &Round) -> Vec<Reviewed> {
        let mut finished = Vec::new();
        self.0.retain_mut(|review| {
            let case = round
                .case(PipelineName::of(&review.decision.pipeline))
                .filter(|case| case.deployment.uid == review.decision.uid);
            let Some(effect) =
                case.map_or(Some(unclear("the pipeline was deleted first")), |case| review.step(case))
            else {
                return true;
            };
            let undo = case
                .filter(|_| effect.kind() == EffectKind::Worse)
                .and_then(|case| review.undo(case.deployment));
            finished.push(Reviewed { decision_id: review.decision.id, effect, undo });
            false
        });
        finished
    }
}

impl Review {
    /// Returns whether the decision has moves that the planner chose.
    fn is_planned(&self) -> bool {
        !self.decision.migrations.is_empty()
            && matches!(self.decision.trigger(), Trigger::Late | Trigger::OnTime | Trigger::Approval)
    }

    fn step(&mut self, case: &PipelineRound) -> Option<pb::Effect> {
        let (moved, deployment) = (moves_state(&self.decision), case.deployment);
        let Some(before) = self.decision.observed else {
            return Some(unclear("nothing was measured before it"));
        };
        let is_at_rest = !deployment.is_moving();
        if deployment.revision != self.decision.revision {
            return Some(unclear("the pipeline was updated before it could be measured"));
        }
        if is_at_rest && *self.epoch.get_or_insert(deployment.epoch()) != deployment.epoch() {
            return Some(unclear("another move came before it could be measured"));
        }
        self.waited += 1;
        let is_settled = |figures: &pb::Figures| {
            !(moved && figures.late() && case.is_recovering() && self.waited < LONGEST_RECOVERY)
        };
        match case.figures.filter(|_| case.health.is_ok()) {
            Some(_) if self.to_skip > 0 => self.to_skip -= 1,
            Some(figures) if is_settled(&figures) => self.samples.push(figures),
            Some(_) => self.samples.clear(),
            None => {}
        }
        if self.samples.len() >= if moved { PATIENCE as usize } else { 1 } {
            let planned = self.decision.predicted.as_ref().filter(|_| self.is_planned());
            // The figures count loans too, so only the decision says whether it was a cut.
            let total = |end: fn(&pb::LimitChange) -> u32| {
                self.decision.limits.iter().map(end).fold(0, u32::saturating_add)
            };
            let freed =
                total(|change| change.from_millicores).saturating_sub(total(|change| change.to_millicores));
            return Some(judge(&before, planned, &self.samples, (moved, freed)));
        }
        (self.waited >= 2 * LONGEST_RECOVERY).then(|| unclear("its measurements did not come"))
    }

    fn undo(&self, deployment: &Deployment) -> Option<(pb::Decision, pb::DecisionInputs)> {
        // Other pipelines have taken the room that such a move has left.
        if !self.decision.planned_with.is_empty() {
            return None;
        }
        let made = self
            .decision
            .migrations
            .iter()
            .filter(|migration| self.is_planned() && migration.error.is_empty());
        let as_move = |migration: &pb::Migration| {
            let pb::Migration { operator, from, to, pause_seconds, .. } = migration.clone();
            pb::PlannedMove { operator, from, to, pause_seconds }
        };
        let inputs = pb::ReviewInputs {
            decision_id: self.decision.id,
            before: self.decision.observed,
            predicted: self.decision.predicted,
            after: self.samples.clone(),
            moves: made.map(as_move).collect(),
        };
        Some((undo(deployment, &inputs)?, deployment.decision_inputs(Occasion::Review(inputs))))
    }
}

/// Decides to take moves back. Returns `None` unless things are clearly worse and the control loop may still
/// move some of those operators.
pub fn undo(deployment: &Deployment, inputs: &pb::ReviewInputs) -> Option<pb::Decision> {
    let before = inputs.before?;
    let effect = judge(&before, inputs.predicted.as_ref(), &inputs.after, (true, 0));
    let back = |made: &pb::PlannedMove| {
        deployment.operators.get(&made.operator).filter(|owner| owner.node == made.to && !owner.held)?;
        let migration = deployment.migration(OperatorName::of(&made.operator), NodeName::of(&made.from));
        Some(pb::Migration { predicted_pause_seconds: made.pause_seconds, ..migration })
    };
    let migrations: Vec<_> = inputs.moves.iter().filter_map(back).collect();
    let pb::Figures { p95_seconds, wan_bytes_per_second, .. } = before;
    (effect.kind() == EffectKind::Worse && !migrations.is_empty()).then(|| pb::Decision {
        trigger: Trigger::Regression.into(),
        outcome: deployment.outcome_of_action().into(),
        reason: format!("after the move of decision {}, {}", inputs.decision_id, effect.summary),
        migrations,
        undoes: inputs.decision_id,
        observed: effect.measured,
        predicted: Some(pb::Figures { p95_seconds, wan_bytes_per_second, ..Default::default() }),
        alternatives: vec![rejected(
            "move nothing",
            &format!("it was worse in {} intervals in a row", inputs.after.len()),
        )],
        ..deployment.decision()
    })
}

/// If `decision` takes moves back, this keeps the loop from repeating them.
pub fn avoid(deployment: &mut Deployment, decision: &pb::Decision, now: SystemTime) {
    for pb::Migration { operator, from, .. } in decision.migrations.iter().filter(|_| decision.undoes > 0) {
        keep_off(deployment, operator, from, now);
    }
}

/// Keeps the loop from moving the operator to this node for a while.
pub fn keep_off(deployment: &mut Deployment, operator: &str, node: &str, now: SystemTime) {
    if let Some(owner) = deployment.operators.get_mut(operator) {
        owner.avoids.insert(node.into(), now + AVOIDED_FOR);
    }
}

/// Returns whether an operator of the deployment has avoided some node for long enough.
pub fn may_forgive(deployment: &Deployment, now: SystemTime) -> bool {
    deployment.operators.values().flat_map(|owner| owner.avoids.values()).any(|until| *until <= now)
}

pub fn forgive(state: &mut State, now: SystemTime) {
    for deployment in state.deployments_mut().filter(|deployment| may_forgive(deployment, now)) {
        let owners = Arc::make_mut(deployment).operators.values_mut();
        owners.for_each(|owner| owner.avoids.retain(|_, until| *until > now));
    }
}
