//! One answer for one pipeline, with all that it came from, so that it can be explained and made again.

use anyhow::ensure;
use prost::{Message, bytes::Bytes};
use weir_proto::v1 as pb;

use crate::{
    memory::Memory,
    proposal::{
        Measured, Proposal, assigned,
        capacity::{self, Claim},
    },
    tuner::answer,
};

const FORMAT: u32 = 1;
/// The limits that are forecast beside the answer, as factors of it.
const VARIANTS: [f64; 2] = [0.75, 1.25];

/// This and all that it holds are a stored format.
#[derive(Clone, Message)]
pub(crate) struct Step {
    #[prost(uint32, tag = "1")]
    format_version: u32,
    #[prost(message, required, tag = "2")]
    before: Memory,
    #[prost(message, required, tag = "3")]
    pipeline: pb::TunePipeline,
    #[prost(double, tag = "4")]
    seconds: f64,
    /// For each worker.
    #[prost(message, repeated, tag = "5")]
    pub seats: Vec<NodeShare>,
}

/// A worker's place among those on its node.
#[derive(Clone, Message)]
pub(crate) struct NodeShare {
    /// A [`Contention`]. Encoded, so that all on the node share one copy.
    #[prost(bytes = "bytes", tag = "1")]
    pub contest: Bytes,
    #[prost(uint32, tag = "2")]
    pub index: u32,
}

#[derive(Message)]
pub(crate) struct Contention {
    #[prost(uint32, tag = "1")]
    pub capacity_millicores: u32,
    #[prost(message, repeated, tag = "2")]
    pub claims: Vec<Claim>,
}

impl Step {
    pub fn new(before: Memory, &Measured { pipeline, seconds, .. }: &Measured) -> Step {
        let seats = vec![NodeShare::default(); pipeline.workers.len()];
        Step { format_version: FORMAT, before, pipeline: pipeline.clone(), seconds, seats }
    }

    fn measured(&self) -> Measured<'_> {
        Measured { pipeline: &self.pipeline, seconds: self.seconds, strategy: self.before.tuning.strategy() }
    }

    /// The memory after it, what that asks for, and what each worker gets.
    fn take(&self) -> (Memory, Proposal, Vec<u32>) {
        let mut memory = self.before.clone();
        let proposal = memory.propose(&self.measured());
        let grant = |(own, seat): (&Claim, &NodeShare)| {
            let (contest, index) =
                (Contention::decode(seat.contest.clone()).unwrap_or_default(), seat.index as usize);
            let claims =
                contest.claims.iter().enumerate().map(|(at, rival)| if at == index { own } else { rival });
            let granted = capacity::share_out(&claims.collect::<Vec<_>>(), contest.capacity_millicores);
            granted.get(index).copied().unwrap_or_default()
        };
        let granted = proposal.claims.iter().zip(&self.seats).map(grant).collect();
        (memory, proposal, granted)
    }

    pub fn model(&self, request: &pb::GetModelRequest) -> pb::TunerModel {
        let ((memory, proposal, granted), measured) = (self.take(), self.measured());
        let workers = &self.pipeline.workers;
        let mut model = pb::TunerModel {
            strategy: memory.tuning.strategy,
            slo_p95_ms: self.pipeline.slo_p95_ms,
            replay: self.encode_to_vec().into(),
            ..Default::default()
        };
        let demands = proposal.demands.iter().zip(workers).zip(&granted);
        let Some(((demand, busiest), limit)) = demands.max_by(|a, b| a.0.0.total_cmp(b.0.0)) else {
            return model;
        };
        (model.node, model.demand_millicores, model.limit_millicores) =
            (busiest.node.clone(), *demand, *limit);

        let asked = |worker: &pb::TuneWorker| {
            request.limits_millicores.get(&worker.node).copied().unwrap_or(assigned(worker))
        };
        let first: Vec<u32> =
            if request.limits_millicores.is_empty() { granted } else { workers.iter().map(asked).collect() };
        let scaled = VARIANTS
            .map(|factor| first.iter().map(|limit| measured.limit(f64::from(*limit) * factor)).collect());
        let mut candidates = vec![first];
        for other in [workers.iter().map(assigned).collect()].into_iter().chain(scaled) {
            if !candidates.contains(&other) {
                candidates.push(other);
            }
        }
        memory.portray(&measured, &proposal.demands, &candidates, &mut model);
        model
    }
}

/// The answer for one pipeline, worked out again from a model's `replay`.
pub fn replay(recorded: &[u8]) -> anyhow::Result<pb::TuneResponse> {
    let step = Step::decode(recorded)?;
    ensure!(step.format_version <= FORMAT, "it was recorded by a newer tuner; upgrade Weir");
    let ((_, proposal, granted), mut response) = (step.take(), pb::TuneResponse::default());
    answer(&step.measured(), &proposal, &granted, &mut response);
    Ok(response)
}
