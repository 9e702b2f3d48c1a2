//! One interval of the control loop, as questions for the tuner and the planner and decisions
//! from their answers. Whoever drives it does the asking and the acting.

use std::collections::{BTreeSet, HashMap, HashSet};

use weir_model::fleet::Fleet;
use weir_proto::v1 as pb;

use super::{
    health::{Health, assess},
    last_resort::{LastResort, Step},
    limits,
    policy::{Hold, Policy},
    scenario,
};
use crate::state::{self, State};

const ITERATIONS_PER_OPERATOR: u64 = 20;

/// What the loop remembers between intervals, by deployment uid.
#[derive(Default)]
pub struct Memory(HashMap<String, (Policy, LastResort)>);

pub struct Round<'a> {
    state: &'a State,
    fleet: Option<&'a Fleet>,
    snapshot: Option<&'a pb::Snapshot>,
    seed: u64,
    /// Worked out once, from the tuner's answer.
    crowded: Option<BTreeSet<String>>,
    pub cases: Vec<Case<'a>>,
}

/// One pipeline's part in a round.
pub struct Case<'a> {
    pub deployment: &'a pb::Deployment,
    health: Result<Health<'a>, Hold>,
    diagnosis: pb::Diagnosis,
    policy: &'a mut Policy,
    last_resort: &'a mut LastResort,
}

impl Memory {
    /// By deployment uid.
    pub fn findings(&self) -> HashMap<String, pb::Finding> {
        self.0
            .iter()
            .filter_map(|(uid, (_, last_resort))| Some((uid.clone(), last_resort.finding.clone()?)))
            .collect()
    }

    /// The error in `snapshot` says why there is none.
    pub fn begin<'a>(
        &'a mut self,
        state: &'a State,
        fleet: Option<&'a Fleet>,
        snapshot: Result<&'a pb::Snapshot, &String>,
        seed: u64,
    ) -> Round<'a> {
        let by_uid: HashMap<&String, &pb::Deployment> =
            state.deployments.values().map(|deployment| (&deployment.uid, &**deployment)).collect();
        self.0 = by_uid.keys().map(|&uid| (uid.clone(), self.0.remove(uid).unwrap_or_default())).collect();
        let case = |(uid, (policy, last_resort)): (&String, &'a mut (Policy, LastResort))| {
            let deployment = *by_uid.get(uid)?;
            let health = snapshot.map_err(String::clone).and_then(|snapshot| assess(deployment, snapshot));
            Some(Case {
                deployment,
                health: policy.observe(deployment, health),
                diagnosis: Default::default(),
                policy,
                last_resort,
            })
        };
        let mut cases: Vec<Case> = self.0.iter_mut().filter_map(case).collect();
        cases.sort_by_key(|case| &state::pipeline(case.deployment).name);
        Round { state, fleet, snapshot: snapshot.ok(), seed, crowded: None, cases }
    }
}

impl Round<'_> {
    /// `None` if nothing is known of any pipeline.
    pub fn tune_request(&self, interval_seconds: f64) -> Option<pb::TuneRequest> {
        let known: Vec<_> = self
            .cases
            .iter()
            .filter_map(|case| Some((case.deployment, case.health.as_ref().ok()?)))
            .collect();
        (!known.is_empty()).then(|| limits::tune_request(self.state, &known, interval_seconds))
    }

    /// The first step for a case: what to do about the tuner's answer.
    pub fn limits(&mut self, case: usize, tuned: &pb::TuneResponse) -> Option<pb::Decision> {
        let case = &mut self.cases[case];
        let (pipeline, health) = (state::pipeline(case.deployment), case.health.as_ref().ok()?);
        case.diagnosis = tuned
            .diagnoses
            .iter()
            .find(|diagnosis| diagnosis.pipeline == pipeline.name)
            .cloned()
            .unwrap_or_default();
        let own = tuned.limits.iter().filter(|limit| limit.pipeline == pipeline.name);
        let crowded = self.crowded.get_or_insert_with(|| limits::crowded(self.state, tuned));
        let changes = case.policy.limits(case.deployment, health, own, &case.diagnosis, crowded);
        // The workers of a pipeline share most of their reason, which is said once.
        let reasons: Vec<String> =
            changes.iter().map(|(change, reason)| format!("on {} {reason}", change.node)).collect();
        let mut said = HashSet::new();
        let reasons: Vec<&str> =
            reasons.iter().flat_map(|reason| reason.split("; ")).filter(|part| said.insert(*part)).collect();
        let limits: Vec<_> = changes.into_iter().map(|(change, _)| change).collect();
        let is_news =
            !limits.is_empty() && (pipeline.mode() != pb::Mode::Advise || case.policy.is_new_advice(&limits));
        is_news.then(|| pb::Decision { limits, ..case.action(&reasons.join("; ")) })
    }

    /// The second: what to ask the planner, or why not to.
    pub fn plan_request(&mut self, case: usize) -> Result<pb::PlanRequest, Hold> {
        let Case { deployment, health, policy, .. } = &mut self.cases[case];
        let health = health.as_ref().map_err(Hold::clone)?;
        policy.may_plan(deployment, health)?;
        let snapshot = self.snapshot.ok_or(Hold::Unknown("nothing was measured".to_owned()))?;
        let scenario = scenario::build(self.state, self.fleet, snapshot, deployment, health.metrics)
            .map_err(Hold::Unknown)?;
        Ok(pb::PlanRequest {
            iterations: Some(ITERATIONS_PER_OPERATOR * scenario.operators.len() as u64),
            scenario: Some(scenario),
            seed: self.seed,
            ..Default::default()
        })
    }

    /// The last: what to do about the plan, or about having none.
    pub fn conclude(
        &mut self,
        case: usize,
        planned: Result<(pb::PlanRequest, pb::PlanResponse), Hold>,
    ) -> Option<pb::Decision> {
        let case = &mut self.cases[case];
        let plan = planned.as_ref().map(|(_, plan)| plan).map_err(Hold::clone);
        let verdict =
            case.health.as_ref().map_err(Hold::clone).and_then(|health| case.policy.judge(health, plan));
        let is_news = case.policy.is_news(verdict.as_ref().err());
        let remedies = (verdict.as_ref().err(), case.policy.is_recovering());
        let step = case
            .health
            .as_ref()
            .ok()
            .and_then(|health| case.last_resort.step(case.deployment, health, &case.diagnosis, remedies));
        let decision = match (verdict, planned) {
            (Ok(reason), Ok((request, plan))) => Some(case.moves(&reason, request, plan)),
            (Err(hold), _) if step.is_none() => {
                is_news.then(|| case.decision(pb::Outcome::NoAction, &hold.explain()))
            }
            _ => None,
        };
        let Some(Step { shedding, reason }) = step else { return decision };
        let alone = || {
            if shedding.is_some() {
                case.action(&reason)
            } else {
                case.decision(pb::Outcome::NoAction, &reason)
            }
        };
        Some(pb::Decision {
            shedding,
            finding: case.last_resort.finding.clone(),
            ..decision.unwrap_or_else(alone)
        })
    }
}

impl Case<'_> {
    fn decision(&self, outcome: pb::Outcome, reason: &str) -> pb::Decision {
        let health = self.health.as_ref().ok();
        pb::Decision {
            pipeline: state::pipeline(self.deployment).name.clone(),
            trigger: health.map_or(pb::Trigger::Unknown, Health::trigger).into(),
            reason: health.map_or(reason.to_owned(), |health| format!("{}; {reason}", health.summary())),
            outcome: outcome.into(),
            ..Default::default()
        }
    }

    /// One that is in progress is for the driver to carry out.
    fn action(&self, reason: &str) -> pb::Decision {
        let advises = state::pipeline(self.deployment).mode() == pb::Mode::Advise;
        self.decision(if advises { pb::Outcome::Advised } else { pb::Outcome::InProgress }, reason)
    }

    fn moves(&self, reason: &str, request: pb::PlanRequest, plan: pb::PlanResponse) -> pb::Decision {
        let pb::PlanResponse { before, after, migrations, iterations, .. } = plan;
        let migration = |pb::PlannedMove { operator, from, to, pause_seconds }| {
            let pipeline = state::pipeline(self.deployment).name.clone();
            pb::Migration {
                pipeline,
                operator,
                from,
                to,
                predicted_pause_seconds: pause_seconds,
                ..Default::default()
            }
        };
        pb::Decision {
            migrations: migrations.into_iter().map(migration).collect(),
            plan: Some(pb::PlanRecord {
                scenario: request.scenario,
                seed: request.seed,
                iterations,
                before,
                after,
            }),
            ..self.action(reason)
        }
    }
}

/// Makes the part of a decision that is only a change of desired state: all but its moves.
pub fn enact(deployment: &mut pb::Deployment, decision: &pb::Decision) {
    deployment
        .wanted_millicores
        .extend(decision.limits.iter().map(|change| (change.node.clone(), change.to_millicores)));
    deployment.shedding = decision.shedding.unwrap_or(deployment.shedding);
}
