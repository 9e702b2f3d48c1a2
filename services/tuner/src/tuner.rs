//! Remembers each pipeline, and shares nodes out among them.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering},
};

use dashmap::DashMap;
use prost::{Message, bytes::Bytes};
use weir_model::Problems;
use weir_proto::v1::{self as pb, Obstacle, Strategy};

use crate::{
    memory::Memory,
    proposal::{
        Measured, Proposal,
        capacity::{self, Claim},
        saturated,
    },
    request,
    step::{Contention, NodeShare, Step},
};

/// Beyond this, the pipelines that were tuned longest ago are forgotten.
pub(crate) const MOST_PIPELINES: usize = 20_000;
/// After saved models were lost: for how many calls that is said, and for how many intervals a
/// pipeline that turns up meanwhile keeps its limits.
const CALLS_AFTER_DAMAGE: u64 = 20;
const INTERVALS_HELD: u32 = 10;

#[derive(Default)]
pub struct Tuner {
    default: pb::Tuning,
    pub(crate) memories: DashMap<String, Memory>,
    /// The last answer for each pipeline. They are not saved.
    steps: DashMap<String, Step>,
    pub(crate) calls: AtomicU64,
    pub(crate) damage: Option<String>,
}

impl Tuner {
    /// `default` is for the pipelines that name no strategy.
    pub fn new(default: pb::Tuning) -> Tuner {
        Tuner { default, ..Tuner::default() }
    }

    pub fn tune(&self, request: &pb::TuneRequest) -> Result<pb::TuneResponse, Problems> {
        request::validate(request)?;
        let request = &*request::with_limits(request);
        let call = self.calls.fetch_add(1, Ordering::Relaxed);
        let damage = self.damage.as_ref().filter(|_| call < CALLS_AFTER_DAMAGE);
        let propose = |pipeline: &pb::TunePipeline| {
            let tuning = self.tuning_of(pipeline);
            let fresh = || Memory::new(tuning, if damage.is_some() { INTERVALS_HELD } else { 0 });
            let mut memory = self.memories.entry(pipeline.name.clone()).or_insert_with(fresh);
            if memory.tuning != tuning {
                *memory = fresh();
            }
            memory.call = call;
            let measured =
                Measured { pipeline, seconds: request.interval_seconds, strategy: tuning.strategy() };
            (Step::new(memory.clone(), &measured), memory.propose(&measured))
        };
        let (mut steps, proposals): (Vec<Step>, Vec<Proposal>) =
            request.pipelines.iter().map(propose).unzip();

        let mut response = pb::TuneResponse {
            warnings: damage.cloned().into_iter().collect(),
            calls: call + 1,
            ..Default::default()
        };
        let grants = grant(request, &proposals, &mut steps);
        for ((pipeline, proposal), granted) in request.pipelines.iter().zip(&proposals).zip(grants) {
            let measured = Measured {
                pipeline,
                seconds: request.interval_seconds,
                strategy: self.tuning_of(pipeline).strategy(),
            };
            answer(&measured, proposal, &granted, &mut response);
        }
        for (pipeline, step) in request.pipelines.iter().zip(steps) {
            self.steps.insert(pipeline.name.clone(), step);
        }
        self.forget_oldest(call);
        Ok(response)
    }

    /// `None` for a pipeline that it has not answered for.
    pub fn model(&self, request: &pb::GetModelRequest) -> Option<pb::TunerModel> {
        let step = self.steps.get(&request.pipeline)?.clone();
        Some(step.model(request))
    }

    pub(crate) fn export(&self, pipeline: &str) -> Option<Bytes> {
        Some(self.memories.get(pipeline)?.encode_to_vec().into())
    }

    /// Returns the number of calls that the model's own tuner had had.
    pub(crate) fn import(&self, pipeline: String, model: Bytes) -> Result<u64, prost::DecodeError> {
        let memory = Memory::decode(model)?;
        let call = memory.call.min(u64::MAX / 2);
        self.memories.insert(pipeline, memory);
        self.forget_oldest(call);
        Ok(call + 1)
    }

    fn tuning_of(&self, pipeline: &pb::TunePipeline) -> pb::Tuning {
        let named = [pipeline.tuning, Some(self.default)]
            .into_iter()
            .flatten()
            .find(|tuning| tuning.strategy() != Strategy::Unspecified);
        named.unwrap_or(pb::Tuning { strategy: Strategy::SafeBo.into(), ..Default::default() })
    }

    fn forget_oldest(&self, call: u64) {
        if self.memories.len() > MOST_PIPELINES {
            let mut used: Vec<u64> = self.memories.iter().map(|memory| memory.call).collect();
            used.sort_unstable();
            let Some(&newest_forgotten) = used.iter().rev().nth(MOST_PIPELINES) else { return };
            self.memories.retain(|_, memory| memory.call > newest_forgotten || memory.call == call);
            self.steps.retain(|name, _| self.memories.contains_key(name));
        }
    }
}

/// Adds one pipeline's part to a response.
pub(crate) fn answer(
    measured: &Measured,
    proposal: &Proposal,
    granted: &[u32],
    response: &mut pb::TuneResponse,
) {
    let pb::TunePipeline { name, workers, .. } = measured.pipeline;
    let strategy = measured.strategy;
    let (obstacle, message) = diagnose(measured, strategy, proposal, granted).unwrap_or_default();
    response.diagnoses.push(pb::Diagnosis {
        pipeline: name.clone(),
        strategy: strategy.into(),
        obstacle: obstacle.into(),
        message,
        counts_on_loans: proposal.counts_on_loans,
    });
    for ((pb::TuneWorker { node, .. }, claim), &millicores) in
        workers.iter().zip(&proposal.claims).zip(granted)
    {
        let mut reason = claim.reason.clone();
        if millicores < claim.wanted {
            reason += &format!("; {node} is full, so it gets less than {}m", claim.wanted);
        }
        response.limits.push(pb::TunedLimit {
            pipeline: name.clone(),
            node: node.clone(),
            millicores,
            reason,
        });
    }
}

/// By pipeline and worker. Each step learns who else wanted its nodes.
fn grant(request: &pb::TuneRequest, proposals: &[Proposal], steps: &mut [Step]) -> Vec<Vec<u32>> {
    let mut by_node: HashMap<&str, Vec<(usize, usize)>> = HashMap::new();
    for (pipeline, pb::TunePipeline { workers, .. }) in request.pipelines.iter().enumerate() {
        for (index, worker) in workers.iter().enumerate() {
            by_node.entry(&worker.node).or_default().push((pipeline, index));
        }
    }
    let mut grants: Vec<Vec<u32>> = proposals.iter().map(|proposal| vec![0; proposal.claims.len()]).collect();
    for node in &request.nodes {
        let workers = by_node.remove(node.name.as_str()).unwrap_or_default();
        let claims: Vec<&Claim> =
            workers.iter().map(|&(pipeline, index)| &proposals[pipeline].claims[index]).collect();
        let amounts = claims.iter().map(|claim| Claim { reason: String::new(), ..**claim }).collect();
        let contest = Bytes::from(
            Contention { capacity_millicores: node.capacity_millicores, claims: amounts }.encode_to_vec(),
        );
        let shares = capacity::share_out(&claims, node.capacity_millicores);
        for (((pipeline, worker), granted), index) in workers.into_iter().zip(shares).zip(0..) {
            grants[pipeline][worker] = granted;
            steps[pipeline].seats[worker] = NodeShare { contest: contest.clone(), index };
        }
    }
    grants
}

/// A shortage is a worker that is full, in a pipeline that is behind, and that gets hardly more.
fn diagnose(
    measured: &Measured,
    strategy: Strategy,
    proposal: &Proposal,
    granted: &[u32],
) -> Option<(Obstacle, String)> {
    if let Some(evidence) = &proposal.not_cpu {
        return Some((Obstacle::NotCpu, evidence.clone()));
    }
    let behind = measured.late() || measured.excess_events(measured.backlog_events()) > 0.0;
    let shortage = |((worker, claim), &granted): ((&pb::TuneWorker, &Claim), &u32)| {
        let needed = worker.demand_millicores.filter(|demand| *demand > f64::from(granted));
        let stuck = saturated(worker)
            && (needed.is_some() || (behind && f64::from(granted) < 1.1 * worker.used_millicores));
        let needs = needed.map_or("more".to_owned(), |demand| format!("{demand:.0}m"));
        let (obstacle, bound) = match () {
            () if !stuck => return None,
            () if granted < claim.wanted => (Obstacle::NodeFull, "the node has only"),
            () if granted == *measured.bounds().end() => {
                (Obstacle::MaxMillicores, "its limit may be at most")
            }
            () if strategy == Strategy::Static => (Obstacle::MaxMillicores, "`static` holds it at"),
            () => return None,
        };
        Some((obstacle, format!("the load needs {needs} on {}, where {bound} {granted}m", worker.node)))
    };
    measured.pipeline.workers.iter().zip(&proposal.claims).zip(granted).find_map(shortage)
}
