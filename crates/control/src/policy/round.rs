//! A round is one interval of the control loop. It makes requests for the tuner and the planner, and
//! decisions from their answers. The caller makes the calls and carries the decisions out.

use std::collections::{BTreeSet, HashMap};

use weir_model::{
    ids::{Millicores, NodeName, PipelineName},
    scenario::fleet::Fleet,
};
use weir_proto::v1 as pb;

use super::{
    NoMoveReason,
    pipeline_round::{PipelineMemory, PipelineRound},
};
use crate::{
    health::figures,
    limits,
    placement::{scenario, topology::Topology},
    state::{Deployment, State},
};

const ITERATIONS_PER_OPERATOR: u64 = 20;
/// About this many content pipelines are planned in a round, so that plans do not delay the next limits.
const MOST_ROUTINE_PLANS: usize = 128;

/// This is what the loop remembers between intervals. The key is the deployment's uid.
#[derive(Default)]
pub struct Memory(HashMap<String, PipelineMemory>);

pub struct Round<'a> {
    state: &'a State,
    topology: Option<Topology<'a>>,
    seed: u64,
    /// The crowded nodes and each pipeline's part of the tuner's answer are worked out once, and kept here.
    tuned: Option<(BTreeSet<NodeName>, HashMap<String, pb::TuneResponse>)>,
    /// These are sorted by pipeline name.
    pub cases: Vec<PipelineRound<'a>>,
}

impl Memory {
    /// Returns each deployment's finding, keyed by its uid.
    pub fn findings(&self) -> HashMap<String, pb::Finding> {
        self.0.iter().filter_map(|(uid, own)| Some((uid.clone(), own.last_resort.finding.clone()?))).collect()
    }

    /// Begins a round. An error in `snapshot` says why there are no measurements.
    pub fn begin<'a>(
        &'a mut self,
        state: &'a State,
        fleet: &'a Fleet,
        snapshot: Result<&'a pb::Snapshot, &String>,
        seed: u64,
    ) -> Round<'a> {
        let by_uid: HashMap<&String, &Deployment> =
            state.deployments.values().map(|deployment| (&deployment.uid, &**deployment)).collect();
        self.0 = by_uid.keys().map(|&uid| (uid.clone(), self.0.remove(uid).unwrap_or_default())).collect();
        let case = |(uid, memory): (&String, &'a mut PipelineMemory)| {
            let deployment = *by_uid.get(uid)?;
            let mut case = PipelineRound::open(deployment, snapshot, memory);
            case.figures = snapshot.ok().and_then(|snapshot| figures::measure(state, deployment, snapshot));
            Some(case)
        };
        let mut cases: Vec<PipelineRound> = self.0.iter_mut().filter_map(case).collect();
        cases.sort_by_key(|case| &case.deployment.name);
        Round {
            state,
            topology: snapshot.ok().map(|snapshot| Topology::new(state, fleet, snapshot)),
            seed,
            tuned: None,
            cases,
        }
    }
}

impl<'a> Round<'a> {
    pub fn case(&self, pipeline: &PipelineName) -> Option<&PipelineRound<'a>> {
        let index = self.cases.binary_search_by_key(&pipeline, |case| &case.deployment.name);
        self.cases.get(index.ok()?)
    }

    /// Returns `None` if no pipeline is both measured and subject to CPU limits.
    pub fn tune_request(&self, interval_seconds: f64) -> Option<pb::TuneRequest> {
        let known: Vec<_> = self
            .cases
            .iter()
            .filter_map(|case| Some((case.deployment, case.health.as_ref().ok()?)))
            .filter(|(deployment, health)| limits::are_enforced(deployment, health))
            .collect();
        (!known.is_empty()).then(|| limits::tune_request(self.state, &known, interval_seconds))
    }

    /// Decides what to do about the tuner's answer. This is a pipeline's first step.
    pub fn limits(&mut self, case: usize, tuned: &pb::TuneResponse) -> Option<pb::Decision> {
        let (crowded, parts) =
            self.tuned.get_or_insert_with(|| (limits::crowded(self.state, tuned), by_pipeline(tuned)));
        let case = &mut self.cases[case];
        case.limits(&parts.remove(case.deployment.name.as_str()).unwrap_or_default(), crowded)
    }

    /// Returns the indices of the pipelines that take the other steps.
    /// In a large fleet, content ones take turns.
    pub fn due(&self) -> Vec<usize> {
        let turns = self.cases.iter().filter(|case| case.is_content()).count().div_ceil(MOST_ROUTINE_PLANS);
        let has_turn = |index: usize| (index as u64).wrapping_add(self.seed).is_multiple_of(turns as u64);
        (0..self.cases.len()).filter(|&index| !self.cases[index].is_content() || has_turn(index)).collect()
    }

    /// Returns what to ask the planner, or why not to ask. This is a pipeline's second step.
    pub fn plan_request(&mut self, case: usize) -> Result<pb::PlanRequest, NoMoveReason> {
        let case = &mut self.cases[case];
        let metrics = case.may_plan(self.state.catalog)?;
        let topology =
            self.topology.as_ref().ok_or(NoMoveReason::Unknown("nothing was measured".to_owned()))?;
        let scenario = scenario::build(topology, case.deployment, metrics).map_err(NoMoveReason::Unknown)?;
        Ok(pb::PlanRequest {
            iterations: Some(ITERATIONS_PER_OPERATOR * scenario.operators.len() as u64),
            scenario: Some(scenario),
            seed: self.seed,
            ..Default::default()
        })
    }

    /// Decides what to do about the plan, or about having none. This is a pipeline's last step.
    pub fn conclude(
        &mut self,
        case: usize,
        planned: Result<(pb::PlanRequest, pb::PlanResponse), NoMoveReason>,
    ) -> Option<pb::Decision> {
        self.cases[case].conclude(planned)
    }
}

fn by_pipeline(tuned: &pb::TuneResponse) -> HashMap<String, pb::TuneResponse> {
    let mut parts: HashMap<String, pb::TuneResponse> = HashMap::new();
    tuned
        .limits
        .iter()
        .for_each(|limit| parts.entry(limit.pipeline.clone()).or_default().limits.push(limit.clone()));
    for diagnosis in &tuned.diagnoses {
        parts.entry(diagnosis.pipeline.clone()).or_default().diagnoses.push(diagnosis.clone());
    }
    parts
}

/// Writes a decision's limits and shedding into the deployment. Its moves are carried out elsewhere.
pub fn enact(deployment: &mut Deployment, decision: &pb::Decision) {
    deployment.wanted_limits.extend(
        decision.limits.iter().map(|change| (change.node.as_str().into(), Millicores(change.to_millicores))),
    );
    if deployment.has_engine() {
        deployment.limited_nodes.extend(decision.limits.iter().map(|change| change.node.as_str().into()));
        deployment.limited_nodes.sort();
        deployment.limited_nodes.dedup();
    }
    deployment.shedding = decision.shedding.unwrap_or(deployment.shedding);
}
