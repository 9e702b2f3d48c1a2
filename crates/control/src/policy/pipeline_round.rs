//! Runs one pipeline's part of a round. It records all its inputs, so that it can be replayed alone.

use std::collections::{BTreeSet, HashSet};

use prost::Message;
use weir_model::{
    catalog::Catalog,
    ids::{NodeName, OperatorName},
};
use weir_proto::v1::{self as pb, decision_inputs::Occasion, interval_inputs::Planning};

use super::{
    NoMoveReason, Policy,
    last_resort::{LastResort, Step},
    scaling::{Scaling, Verdict},
};
use crate::{
    health::{Health, assess, metrics_of},
    placement::{alternatives::rejected, pricing::Pricing},
    state::Deployment,
};

use weir_proto::v1::joint_inputs::Outcome;

/// This type and all that it holds are a stored format.
#[derive(Clone, Message)]
pub struct PipelineMemory {
    #[prost(message, required, tag = "1")]
    pub policy: Policy,
    #[prost(message, required, tag = "2")]
    pub last_resort: LastResort,
    #[prost(message, required, tag = "3")]
    scaling: Scaling,
}

pub struct PipelineRound<'a> {
    pub deployment: &'a Deployment,
    pub health: Result<Health<'a>, NoMoveReason>,
    /// The figures are present even while a move keeps the pipeline from being judged.
    pub figures: Option<pb::Figures>,
    pub metrics: Option<&'a pb::PipelineMetrics>,
    pub(super) diagnosis: pb::Diagnosis,
    memory: &'a mut PipelineMemory,
    /// These inputs lack the metrics, which are copied only when a decision is recorded.
    pub inputs: pb::IntervalInputs,
}

impl<'a> PipelineRound<'a> {
    /// Opens the pipeline's round. An error in `snapshot` says why there are no measurements.
    pub fn open(
        deployment: &'a Deployment,
        snapshot: Result<&'a pb::Snapshot, &String>,
        memory: &'a mut PipelineMemory,
    ) -> PipelineRound<'a> {
        let inputs = pb::IntervalInputs {
            memory: memory.encode_to_vec().into(),
            monitor_error: snapshot.err().cloned().unwrap_or_default(),
            ..Default::default()
        };
        let metrics = snapshot.ok().and_then(|snapshot| metrics_of(deployment, snapshot));
        let health = snapshot.map_err(String::clone).and_then(|snapshot| assess(deployment, snapshot));
        let health = memory.policy.observe(deployment, health);
        PipelineRound {
            deployment,
            health,
            figures: None,
            metrics,
            diagnosis: Default::default(),
            memory,
            inputs,
        }
    }

    /// Returns the inputs of the decision that was just made.
    pub fn recorded_inputs(&self) -> pb::DecisionInputs {
        let interval = pb::IntervalInputs { metrics: self.metrics.cloned(), ..self.inputs.clone() };
        self.deployment.decision_inputs(Occasion::Interval(interval))
    }

    /// Returns whether CPU that was just given, or a shrinking backlog, may yet put the pipeline right.
    pub fn is_recovering(&self) -> bool {
        let policy = &self.memory.policy;
        if self.deployment.advises() { policy.draining } else { policy.is_recovering() }
    }

    /// Returns whether the pipeline is on time, has nothing under way, and had no move in its last plan.
    pub fn is_content(&self) -> bool {
        let PipelineMemory { policy, last_resort, .. } = &*self.memory;
        let is_well = self.health.as_ref().is_ok_and(|health| !health.late);
        is_well && !self.deployment.shedding && policy.found_no_move() && last_resort.is_at_rest()
    }

    pub(super) fn is_settled(&self) -> bool {
        self.health
            .as_ref()
            .is_ok_and(|health| self.memory.policy.is_settled(self.deployment, health).is_ok())
    }

    pub(crate) fn is_cooling_down(&self) -> bool {
        self.memory.policy.cooldown > 0
    }

    pub(super) fn gainful_intervals(&self) -> u32 {
        self.memory.policy.gainful_intervals
    }

    pub fn advised_moves(&self) -> impl Iterator<Item = (&str, &str)> {
        self.memory.policy.advised_moves()
    }

    /// Returns the step of a plan for several pipelines that it is due to take.
    pub fn step(&self) -> Option<&pb::JointStep> {
        match self.inputs.joint.as_ref()?.outcome.as_ref()? {
            Outcome::Step(step) => self.health.is_ok().then_some(step),
            _ => None,
        }
    }

    /// Puts that step off until the next interval.
    pub fn postpone(&mut self, why: String) {
        self.inputs.joint = Some(pb::JointInputs { outcome: Some(Outcome::Waits(why)) });
    }

    pub fn limits(&mut self, tuned: &pb::TuneResponse, crowded: &BTreeSet<NodeName>) -> Option<pb::Decision> {
        let (name, health) = (&self.deployment.name, self.health.as_ref().ok()?);
        let own = self.inputs.tuned.insert(pb::TuneResponse {
            limits: tuned.limits.iter().filter(|limit| limit.pipeline == *name).cloned().collect(),
            diagnoses: tuned
                .diagnoses
                .iter()
                .filter(|diagnosis| diagnosis.pipeline == *name)
                .cloned()
                .collect(),
            ..Default::default()
        });
        self.inputs.crowded =
            own.limits.iter().filter_map(|limit| crowded.get(&limit.node).map(ToString::to_string)).collect();
        self.diagnosis = own.diagnoses.first().cloned().unwrap_or_default();
        let policy = &mut self.memory.policy;
        let changes = policy.limits(self.deployment, health, own.limits.iter(), &self.diagnosis, crowded);
        // The workers of a pipeline share most of their reason, which is said once.
        let reasons: Vec<String> =
            changes.iter().map(|(change, reason)| format!("on {} {reason}", change.node)).collect();
        let mut said = HashSet::new();
        let reasons: Vec<&str> =
            reasons.iter().flat_map(|reason| reason.split("; ")).filter(|part| said.insert(*part)).collect();
        let limits: Vec<_> = changes.into_iter().map(|(change, _)| change).collect();
        let is_news = !limits.is_empty() && policy.is_new_advice(&limits);
        is_news.then(|| pb::Decision { limits, ..self.action(&reasons.join("; ")) })
    }

    /// Returns the metrics to plan with, or the reason not to plan.
    pub fn may_plan(&mut self, catalog: &dyn Catalog) -> Result<&'a pb::PipelineMetrics, NoMoveReason> {
        let health = self.health.as_ref().map_err(NoMoveReason::clone)?;
        self.memory.policy.may_plan(self.deployment, health, catalog).map(|()| health.metrics)
    }

    pub fn conclude(
        &mut self,
        planned: Result<(pb::PlanRequest, pb::PlanResponse), NoMoveReason>,
    ) -> Option<pb::Decision> {
        let joint_step = self.step().cloned();
        let PipelineMemory { policy, last_resort, scaling } = &mut *self.memory;
        let Verdict { change, is_watching, obstacle } =
            scaling.step(self.deployment, self.health.as_ref().ok(), &self.inputs.rooms);
        let (health, plan) =
            (self.health.as_ref(), planned.as_ref().map(|(_, plan)| plan).map_err(NoMoveReason::clone));
        let judge = |health| match self.inputs.joint.as_ref().and_then(|joint| joint.outcome.as_ref()) {
            None => policy.judge(self.deployment, health, plan.clone(), &self.inputs.unprobed),
            Some(Outcome::Step(step)) => Ok(step.reason.clone()),
            Some(Outcome::Waits(why)) => Err(NoMoveReason::Neighbours(why.clone())),
            Some(Outcome::Shortage(what)) => Err(NoMoveReason::Shortage(what.clone())),
        };
        let verdict = health.map_err(NoMoveReason::clone).and_then(judge);
        let is_news = policy.is_news(verdict.as_ref().err());
        // It is planned with its neighbours only once it has settled, and until then nothing is known to be short.
        let unsettled = health
            .is_ok_and(|health| policy.is_settled(self.deployment, health).is_err())
            .then(|| NoMoveReason::Unavailable(String::new()))
            .filter(|_| verdict == Err(NoMoveReason::NothingMovable));
        let remedies = (unsettled.as_ref().or(verdict.as_ref().err()), policy.is_recovering() || is_watching);
        let step = health.ok().and_then(|health| {
            last_resort.step(self.deployment, health, &self.diagnosis, remedies, obstacle)
        });
        let mut decision = match (&verdict, plan, &step) {
            _ if let Some(pb::JointStep { moves, reason, others }) = joint_step => {
                pb::Decision { planned_with: others, ..self.moves(&reason, &moves) }
            }
            _ if let Some((change, reason)) = change => {
                pb::Decision { replicas: Some(change), ..self.action(&reason) }
            }
            (Ok(reason), Ok(plan), _) if policy.is_new_move(&plan.migrations) => {
                self.moves(reason, &plan.migrations)
            }
            (_, _, Some(Step { shedding: Some(_), reason })) => self.action(reason),
            (_, _, Some(Step { reason, .. })) => self.decision(pb::Outcome::NoAction, reason),
            (Err(hold), _, None) if is_news => self.decision(pb::Outcome::NoAction, &hold.explain()),
            _ => return None,
        };
        if let Some(step) = step {
            (decision.shedding, decision.finding) = (step.shedding, self.memory.last_resort.finding.clone());
            let more_cpu = Some(&self.diagnosis.message).filter(|obstacle| !obstacle.is_empty());
            decision.alternatives.extend(more_cpu.map(|obstacle| rejected("give it more CPU", obstacle)));
        }
        self.inputs.concluded = true;
        self.inputs.planning = match planned {
            Ok(_) if !decision.planned_with.is_empty() => None,
            Ok((request, plan)) => {
                Some(Planning::PlanRequest(self.weigh(&mut decision, request, plan, verdict.err())))
            }
            Err(NoMoveReason::Unknown(what)) => Some(Planning::Unmeasured(what)),
            Err(NoMoveReason::Unavailable(why)) => Some(Planning::Unavailable(why)),
            Err(_) => None,
        };
        Some(decision)
    }

    /// Adds what the search found. Returns the request that gives the same plan again.
    fn weigh(
        &self,
        decision: &mut pb::Decision,
        request: pb::PlanRequest,
        plan: pb::PlanResponse,
        hold: Option<NoMoveReason>,
    ) -> pb::PlanRequest {
        if let Some(pricing) =
            request.scenario.as_ref().and_then(|scenario| Pricing::new(scenario, self.deployment))
        {
            let declined = hold.filter(|_| !plan.migrations.is_empty());
            decision.alternatives.extend(declined.map(|hold| pricing.declined(&plan, &hold.explain())));
            pricing.annotate(decision);
        }
        let pb::PlanResponse { before, after, iterations, .. } = plan;
        decision.plan =
            Some(pb::PlanRecord { scenario: None, seed: request.seed, iterations, before, after });
        pb::PlanRequest { iterations: Some(iterations), time_limit_seconds: None, ..request }
    }

    fn decision(&self, outcome: pb::Outcome, reason: &str) -> pb::Decision {
        let health = self.health.as_ref().ok();
        pb::Decision {
            trigger: health.map_or(pb::Trigger::Unknown, Health::trigger).into(),
            reason: health.map_or(reason.to_owned(), |health| format!("{}; {reason}", health.summary())),
            outcome: outcome.into(),
            observed: self.figures,
            ..self.deployment.decision()
        }
    }

    fn action(&self, reason: &str) -> pb::Decision {
        self.decision(self.deployment.outcome_of_action(), reason)
    }

    fn moves(&self, reason: &str, moves: &[pb::PlannedMove]) -> pb::Decision {
        let migration = |planned: &pb::PlannedMove| pb::Migration {
            predicted_pause_seconds: planned.pause_seconds,
            ..self.deployment.migration(OperatorName::of(&planned.operator), NodeName::of(&planned.to))
        };
        pb::Decision { migrations: moves.iter().map(migration).collect(), ..self.action(reason) }
    }
}
