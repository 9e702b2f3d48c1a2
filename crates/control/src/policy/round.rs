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
    calibration::Overheads,
    health::figures,
    limits,
    placement::{scenario, topology::Topology},
    state::{Deployment, State},
};

use super::programme::Programme;
use crate::placement::pricing::Pricing;
use std::collections::HashSet;

const ITERATIONS_PER_OPERATOR: u64 = 20;
/// The placement paper gives its algorithms this many.
const PUBLISHED_ITERATIONS: u64 = 10_000;
/// A late pipeline goes before the others, unless they have waited this many rounds longer.
const LEAD_OF_THE_LATE: u64 = 3;
/// At most this many content pipelines are planned in a round, so that plans do not delay the next limits.
const MOST_ROUTINE_PLANS: usize = 128;

/// This is a request for a plan and the answer, or the reason why there is none.
pub type Planned = Result<(pb::PlanRequest, pb::PlanResponse), NoMoveReason>;

/// This is what the loop remembers between intervals. The keys are the deployments' uids.
#[derive(Default)]
pub struct Memory {
    pub algorithm: pb::Algorithm,
    pipelines: HashMap<String, PipelineMemory>,
    notes: HashMap<String, Notes>,
    programmes: Vec<Programme>,
}

/// These say when a pipeline is planned, and play no part in a replay.
#[derive(Default)]
pub(super) struct Notes {
    /// It has been concluded in this many rounds, of which the last had this seed.
    pub turns: u64,
    last_turn: u64,
    /// A plan with its neighbours has been good this many times in a row. `watched` holds that while it is planned.
    pub joint_intervals: u32,
    pub watched: u32,
}

pub struct Round<'a> {
    pub(super) state: &'a State,
    pub topology: Option<Topology<'a>>,
    seed: u64,
    algorithm: pb::Algorithm,
    pub(super) notes: &'a mut HashMap<String, Notes>,
    pub(super) programmes: &'a mut Vec<Programme>,
    /// These pipelines have been planned together with others in this round.
    pub(super) grouped: HashSet<String>,
    /// The agent of each first node is to probe its link to the second.
    pub probes: BTreeSet<(&'a str, &'a str)>,
    /// The crowded nodes and each pipeline's part of the tuner's answer are worked out once, and kept here.
    tuned: Option<(BTreeSet<NodeName>, HashMap<String, pb::TuneResponse>)>,
    /// These are sorted by pipeline name.
    pub cases: Vec<PipelineRound<'a>>,
}

impl Memory {
    /// Returns each deployment's finding, keyed by its uid.
    pub fn findings(&self) -> HashMap<String, pb::Finding> {
        self.pipelines
            .iter()
            .filter_map(|(uid, own)| Some((uid.clone(), own.last_resort.finding.clone()?)))
            .collect()
    }

    /// Begins a round. An error in `snapshot` says why there are no measurements.
    pub fn begin<'a>(
        &'a mut self,
        state: &'a State,
        (fleet, overheads): (&'a Fleet, Overheads),
        snapshot: Result<&'a pb::Snapshot, &String>,
        seed: u64,
    ) -> Round<'a> {
        let by_uid: HashMap<&String, &Deployment> =
            state.deployments.values().map(|deployment| (&deployment.uid, &**deployment)).collect();
        self.pipelines =
            by_uid.keys().map(|&uid| (uid.clone(), self.pipelines.remove(uid).unwrap_or_default())).collect();
        self.notes.retain(|uid, _| by_uid.contains_key(uid));
        self.programmes.retain_mut(|programme| programme.advance(state));
        let case = |(uid, memory): (&String, &'a mut PipelineMemory)| {
            let deployment = *by_uid.get(uid)?;
            let mut case = PipelineRound::open(deployment, snapshot, memory);
            case.figures = snapshot.ok().and_then(|snapshot| figures::measure(state, deployment, snapshot));
            Some(case)
        };
        let mut cases: Vec<PipelineRound> = self.pipelines.iter_mut().filter_map(case).collect();
        cases.sort_by_key(|case| &case.deployment.name);
        let mut round = Round {
            state,
            topology: snapshot.ok().map(|snapshot| Topology::new(state, fleet, snapshot, overheads)),
            seed,
            algorithm: self.algorithm,
            notes: &mut self.notes,
            programmes: &mut self.programmes,
            grouped: HashSet::new(),
            probes: BTreeSet::new(),
            tuned: None,
            cases,
        };
        (0..round.programmes.len()).for_each(|programme| round.follow(programme));
        round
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

    /// Returns the indices of the pipelines that take the other steps. In a large fleet, content ones take turns. A
    /// caller that runs out of time stops early, so those that are late or have waited longest come first.
    pub fn due(&self) -> Vec<usize> {
        let notes = |case: &PipelineRound| self.notes.get(&case.deployment.uid);
        let is_routine = |case: &PipelineRound| {
            case.is_content()
                && case.inputs.joint.is_none()
                && notes(case).is_none_or(|own| own.joint_intervals == 0)
        };
        let (mut routine, mut due): (Vec<usize>, Vec<usize>) =
            (0..self.cases.len()).partition(|&index| is_routine(&self.cases[index]));
        let last_turn = |index: &usize| notes(&self.cases[*index]).map_or(0, |own| own.last_turn);
        routine.sort_by_cached_key(last_turn);
        due.extend(routine.into_iter().take(MOST_ROUTINE_PLANS));
        let is_pressing = |case: &PipelineRound| {
            case.step().is_some() || case.health.as_ref().is_ok_and(|health| health.late)
        };
        due.sort_by_cached_key(|index| {
            last_turn(index) + if is_pressing(&self.cases[*index]) { 0 } else { LEAD_OF_THE_LATE }
        });
        due
    }

    /// Returns what to ask the planner, or why not to ask. This is a pipeline's second step.
    pub fn plan_request(&mut self, case: usize) -> Result<pb::PlanRequest, NoMoveReason> {
        let case = &mut self.cases[case];
        if let Some((topology, metrics)) = self.topology.as_ref().zip(case.metrics) {
            case.inputs.rooms = super::scaling::rooms(topology, case.deployment, metrics);
        }
        if case.inputs.joint.is_some() {
            return Err(NoMoveReason::Watching);
        }
        case.may_plan(self.state.catalog)?;
        let topology =
            self.topology.as_ref().ok_or(NoMoveReason::Unknown("nothing was measured".to_owned()))?;
        let scenario = scenario::build(topology, case.deployment).map_err(NoMoveReason::Unknown)?;
        Ok(self.request_for(scenario))
    }

    pub(super) fn request_for(&self, scenario: pb::Scenario) -> pb::PlanRequest {
        let anneals = matches!(
            self.algorithm,
            pb::Algorithm::Unspecified | pb::Algorithm::Auto | pb::Algorithm::Annealing
        );
        pb::PlanRequest {
            iterations: Some(if anneals {
                ITERATIONS_PER_OPERATOR * scenario.operators.len() as u64
            } else {
                PUBLISHED_ITERATIONS
            }),
            scenario: Some(scenario),
            algorithm: self.algorithm.into(),
            seed: self.seed,
            ..Default::default()
        }
    }

    /// Decides what to do about the plan, or about having none. This is a pipeline's last step.
    pub fn conclude(&mut self, index: usize, planned: Planned) -> Option<pb::Decision> {
        planned.iter().for_each(|(_, plan)| self.check_links(index, plan));
        let (deployment, case) = (self.cases[index].deployment, &mut self.cases[index]);
        let notes = self.notes.entry(deployment.uid.clone()).or_default();
        (notes.turns, notes.last_turn) = (notes.turns + 1, self.seed.saturating_add(1));
        let mut decision = case.conclude(planned)?;
        if !decision.planned_with.is_empty() {
            self.programmes.iter_mut().for_each(|programme| programme.on_decided(&deployment.name));
            let scenario = scenario::build(self.topology.as_ref()?, deployment).unwrap_or_default();
            Pricing::new(&scenario, deployment).inspect(|pricing| pricing.predict(&mut decision));
        }
        if let Some(topology) =
            self.topology.as_mut().filter(|_| decision.outcome() == pb::Outcome::InProgress)
        {
            topology.book(
                &deployment.name,
                decision.migrations.iter().map(|one| (one.operator.as_str(), one.to.as_str())),
            );
        }
        Some(decision)
    }

    /// Yields the moves that a pipeline in advise mode has been told of, alone or with its neighbours.
    pub fn advised_moves<'b>(&'b self, case: &'b PipelineRound) -> impl Iterator<Item = (&'b str, &'b str)> {
        let together = self.programmes.iter().flat_map(|programme| programme.moves_of(&case.deployment.name));
        case.advised_moves().chain(together.map(|one| (one.operator.as_str(), one.to.as_str())))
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
