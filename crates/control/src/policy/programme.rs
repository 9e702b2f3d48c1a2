//! Follows a plan for several pipelines through its stages. It is kept in memory only: after a restart, what is left
//! of it is planned again.

use std::collections::{BTreeMap, VecDeque};

use weir_model::units::show_duration;
use weir_proto::v1::{self as pb, joint_inputs::Outcome};

use crate::{
    placement::{joint::JointPlan, topology::Topology},
    state::State,
};

/// A step that has not begun this many intervals after it was decided has failed.
const LONGEST_START: u32 = 2;
/// A stage that is still not done after this many intervals, as when advice is not followed, is planned again.
const LONGEST_STAGE: u32 = 40;

/// A team's decisions name only its own pipelines.
const FOREIGN: &str = "another team's pipeline";

pub struct Programme {
    /// Each pipeline that was planned with it maps to its team.
    teams: BTreeMap<String, String>,
    /// These are the pipeline that it was made for and those that move.
    pipelines: Vec<String>,
    /// These were planned with it, and stay where they are.
    bystanders: Vec<String>,
    is_advice: bool,
    reason: String,
    stages: VecDeque<Vec<Step>>,
    intervals_in_stage: u32,
}

struct Step {
    pipeline: String,
    /// These are the deployment's uid and revision.
    made_for: (String, u64),
    moves: Vec<pb::PlannedMove>,
    intervals_since_decided: Option<u32>,
}

impl Programme {
    pub fn new(state: &State, members: &[String], plan: JointPlan, reason: String) -> Programme {
        let step = |(member, moves): (usize, _)| {
            let deployment = &state.deployments[&members[member]];
            let made_for = (deployment.uid.clone(), deployment.revision);
            Step { pipeline: members[member].clone(), made_for, moves, intervals_since_decided: None }
        };
        let stages: VecDeque<Vec<Step>> =
            plan.stages.into_iter().map(|stage| stage.into_iter().map(step).collect()).collect();
        let mut pipelines: Vec<_> =
            stages.iter().flatten().map(|step| &step.pipeline).chain(members.first()).cloned().collect();
        pipelines.sort();
        pipelines.dedup();
        let bystanders = members.iter().filter(|name| !pipelines.contains(name)).cloned().collect();
        let is_advice = members.iter().any(|name| state.deployments[name].advises());
        let teams =
            members.iter().map(|name| (name.clone(), state.deployments[name].team().to_owned())).collect();
        Programme { teams, pipelines, bystanders, is_advice, reason, stages, intervals_in_stage: 0 }
    }

    pub fn moves(&self, pipeline: &str) -> bool {
        self.moves_of(pipeline).next().is_some()
    }

    pub fn pipelines(&self) -> &[String] {
        &self.pipelines
    }

    /// Takes in an interval. Returns false if it has ended, or can no longer be followed.
    pub fn advance(&mut self, state: &State) -> bool {
        let deployment = |step: &Step| {
            state
                .deployments
                .get(&step.pipeline)
                .filter(|own| (&own.uid, own.revision) == (&step.made_for.0, step.made_for.1))
        };
        let all_are = |step: &Step, holds: &dyn Fn(&pb::PlannedMove, &crate::state::Ownership) -> bool| {
            deployment(step).is_some_and(|own| {
                step.moves
                    .iter()
                    .all(|one| own.operators.get(&one.operator).is_some_and(|owner| holds(one, owner)))
            })
        };
        let Some(stage) = self.stages.front_mut() else { return false };
        stage.retain(|step| !all_are(step, &|one, owner| owner.node == one.to && owner.moving.is_none()));
        stage
            .iter_mut()
            .flat_map(|step| &mut step.intervals_since_decided)
            .for_each(|intervals| *intervals += 1);
        let is_moving = stage.iter().filter_map(deployment).any(|own| own.is_moving());
        self.intervals_in_stage += u32::from(!is_moving);
        if self.stages.pop_front_if(|stage| stage.is_empty()).is_some() {
            self.intervals_in_stage = 0;
        }
        let stands = |step: &Step| {
            let may_yet_begin =
                step.intervals_since_decided.is_none_or(|intervals| intervals <= LONGEST_START);
            all_are(step, &|one, owner| !owner.held && (owner.node == one.from || owner.node == one.to))
                && (may_yet_begin || deployment(step).is_some_and(|own| own.is_moving() || own.advises()))
        };
        !self.stages.is_empty()
            && self.intervals_in_stage <= LONGEST_STAGE
            && self.stages.iter().flatten().all(stands)
    }

    /// Keeps other plans from the room that it will need. Advice may never be followed, so it keeps none.
    pub fn book(&self, topology: &mut Topology) {
        for pipeline in self.pipelines.iter().filter(|_| !self.is_advice) {
            topology
                .book(pipeline, self.moves_of(pipeline).map(|one| (one.operator.as_str(), one.to.as_str())));
        }
    }

    pub fn moves_of<'a>(&'a self, pipeline: &'a str) -> impl Iterator<Item = &'a pb::PlannedMove> {
        self.stages
            .iter()
            .flatten()
            .filter(move |step| step.pipeline == pipeline)
            .flat_map(|step| &step.moves)
    }

    /// Returns what one of its pipelines does in this interval.
    pub fn part_of(&self, pipeline: &str) -> Outcome {
        let stage = || self.stages.front().into_iter().flatten();
        let others = if self.pipelines.len() > 1 { &self.pipelines } else { &self.bystanders };
        let is_foreign = |other: &String| self.teams.get(other) != self.teams.get(pipeline);
        let shown = |other: &String, name: String| if is_foreign(other) { FOREIGN.to_owned() } else { name };
        match stage().find(|step| step.pipeline == pipeline) {
            Some(step) if step.intervals_since_decided.is_none() => Outcome::Step(pb::JointStep {
                moves: step.moves.clone(),
                reason: self.reason.clone(),
                others: others
                    .iter()
                    .filter(|other| *other != pipeline)
                    .map(|other| shown(other, other.clone()))
                    .collect(),
            }),
            Some(_) => Outcome::Waits(format!(
                "its step of a plan with others {}",
                if self.is_advice { "awaits approval" } else { "is about to begin" }
            )),
            None => {
                let names: Vec<_> =
                    stage().map(|step| shown(&step.pipeline, format!("`{}`", step.pipeline))).collect();
                Outcome::Waits(format!(
                    "it is planned together with others, and {} must move first",
                    names.join(" and ")
                ))
            }
        }
    }

    pub fn on_decided(&mut self, pipeline: &str) {
        let own = self.stages.front_mut().into_iter().flatten().filter(|step| step.pipeline == pipeline);
        own.for_each(|step| step.intervals_since_decided = Some(0));
    }
}

/// Tells a plan's moves in their order, with the longest pause. `members` says what to call each pipeline.
pub fn outline(members: &[String], plan: &JointPlan) -> String {
    let step = |(member, moves): &(usize, Vec<pb::PlannedMove>)| {
        let mut targets: Vec<&str> = moves.iter().map(|one| one.to.as_str()).collect();
        targets.sort_unstable();
        targets.dedup();
        format!("{} goes to {}", members[*member], targets.join(" and "))
    };
    let stages: Vec<_> =
        plan.stages.iter().map(|stage| stage.iter().map(step).collect::<Vec<_>>().join(", ")).collect();
    let pause = plan.after.metrics.unwrap_or_default().downtime_s();
    format!("{}, with pauses of up to {}", stages.join(", and then "), show_duration(pause))
}
