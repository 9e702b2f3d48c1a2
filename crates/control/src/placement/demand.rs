//! What a pipeline asks of a fleet wherever it runs, from one interval's measurements.

use std::collections::{BTreeMap, BTreeSet};

use weir_model::pipeline::{
    slo,
    template::{crossings, receiver, site_of},
};
use weir_proto::v1 as pb;

use crate::{
    calibration::{Overheads, heavy_cores},
    state::{Deployment, Node, State},
};

/// However high the overheads are, this share of a worker's CPU is taken to grow with its events.
const LEAST_SHARE_OF_EVENTS: f64 = 0.05;
/// No worker's batches cost more than this multiple of the fleet's, so what is left is put down to its events.
const DEAREST_BATCH: f64 = 3.0;

/// Each operator maps to its node. It includes the fleet-wide operators that an instance sends to.
pub type Hosts<'a> = BTreeMap<&'a str, &'a Node>;

#[derive(Default)]
pub struct Demand<'a> {
    pub operators: BTreeMap<&'a str, OperatorDemand>,
    pub flows: Vec<Flow<'a>>,
    /// Each of these nodes has a worker that keeps this many of its cores busy for no operator that is known.
    pub unattributed: Vec<(&'a str, f64)>,
    pub overheads: pb::Overheads,
}

#[derive(Clone, Copy, Default)]
pub struct OperatorDemand {
    /// One event takes this on the reference core, with its share of what its worker uses beyond the overheads.
    pub cpu_seconds: Option<f64>,
    /// If these are known, they stand in place of the fleet's overheads.
    pub batch_cpu_seconds: Option<f64>,
    pub pause_seconds: Option<f64>,
    /// The offered load takes this many reference cores, with the cost of its batches.
    pub cores: f64,
    /// This is its state in memory, and its share of what else its worker holds.
    pub memory_bytes: f64,
}

/// A flow is what one stream carries each second.
pub struct Flow<'a> {
    pub from: &'a str,
    pub to: &'a str,
    pub offered: f64,
    pub served: f64,
    pub batches: f64,
    pub size_bytes: f64,
}

/// This is what one worker has done each second.
pub struct Work {
    pub reference_cores: f64,
    /// This is the part of that which was measured within its operators.
    pub handling_cores: f64,
    pub events: f64,
    pub batches: f64,
    pub crossing_batches: f64,
}

pub fn hosts<'a>(state: &'a State, deployment: &'a Deployment) -> Hosts<'a> {
    let partner = deployment.partners.values().next().filter(|_| site_of(&deployment.pipeline).is_some());
    let owners = partner.into_iter().flat_map(|partner| &partner.operators).chain(&deployment.operators);
    owners.filter_map(|(name, owner)| Some((name.as_str(), &**state.nodes.get(&owner.node)?))).collect()
}

/// Returns the hosts after these operators have gone to these nodes.
pub fn moved<'a, 'b>(
    state: &'a State,
    hosts: &Hosts<'a>,
    moves: impl IntoIterator<Item = (&'b str, &'b str)>,
) -> Hosts<'a> {
    let mut after = hosts.clone();
    for (operator, to) in moves {
        if let Some((host, to)) = after.get_mut(operator).zip(state.nodes.get(to)) {
            *host = to;
        }
    }
    after
}

fn state_in_memory(operator: &pb::OperatorMetrics) -> f64 {
    let in_memory = |own: &pb::OperatorLevels| {
        own.state_bytes.saturating_sub(own.keyed_state_bytes) as f64 + own.cached_state_bytes as f64
    };
    operator.levels.as_ref().map_or(0.0, in_memory)
}

fn most_batches(deployment: &Deployment, metrics: &pb::PipelineMetrics) -> f64 {
    metrics.offered_per_second.min(slo::gather_seconds(&slo::objectives(&deployment.pipeline)).recip())
}

fn flows<'a>(deployment: &'a Deployment, metrics: &pb::PipelineMetrics, most_batches: f64) -> Vec<Flow<'a>> {
    let pipeline = &*deployment.pipeline;
    let measured: BTreeMap<&str, _> = metrics.operators.iter().map(|own| (own.name.as_str(), own)).collect();
    let flow = |stream: &'a pb::Stream| {
        let from = measured.get(stream.from.as_str())?;
        let passed = from.selectivity? * from.output_shares.get(&receiver(pipeline, stream)).unwrap_or(&1.0);
        let offered = passed * from.offered_per_second.unwrap_or(from.processed_per_second);
        Some(Flow {
            from: &stream.from,
            to: &stream.to,
            offered,
            served: passed * from.processed_per_second,
            batches: offered.min(most_batches),
            size_bytes: from.output_size_bytes?,
        })
    };
    let leaving = crossings(pipeline).iter().filter(|_| site_of(pipeline).is_some());
    pipeline.streams.iter().chain(leaving).filter_map(flow).collect()
}

impl<'a> Demand<'a> {
    /// It also returns what each worker has done. `speed` gives that of a node's cores.
    pub fn measure(
        deployment: &'a Deployment,
        metrics: &'a pb::PipelineMetrics,
        learned: &Overheads,
        speed: impl Fn(&str) -> f64,
    ) -> (Demand<'a>, Vec<Work>) {
        let most_batches = most_batches(deployment, metrics);
        // The overheads are those of Weir's own workers.
        let learned = if deployment.has_engine() { &Overheads::default() } else { learned };
        let overheads = learned.fleet;
        let mut demand =
            Demand { flows: flows(deployment, metrics, most_batches), overheads, ..Demand::default() };
        let nodes: BTreeSet<&String> = metrics
            .operators
            .iter()
            .map(|own| &own.node)
            .chain(metrics.workers.iter().map(|own| &own.node))
            .collect();
        let work = nodes
            .into_iter()
            .filter_map(|node| demand.add_worker(deployment, metrics, node, speed(node), learned));
        let work = work.collect();
        for written in &deployment.pipeline.operators {
            let own = demand.operators.get_mut(written.name.as_str());
            own.into_iter().for_each(|own| own.pause_seconds = learned.pauses.get(&written.kind).copied());
        }
        (demand, work)
    }

    fn add_worker(
        &mut self,
        deployment: &Deployment,
        metrics: &'a pb::PipelineMetrics,
        node: &'a str,
        speed: f64,
        learned: &Overheads,
    ) -> Option<Work> {
        let most_batches = most_batches(deployment, metrics);
        let own: BTreeMap<&str, _> = metrics
            .operators
            .iter()
            .filter(|own| own.node == node)
            .map(|own| (own.name.as_str(), own))
            .collect();
        let worker = metrics.workers.iter().find(|worker| worker.node == node);
        let (used, held) =
            worker.map_or((0.0, 0.0), |own| (speed * own.used_millicores / 1e3, own.memory_bytes as f64));
        let sum =
            |figure: &dyn Fn(&pb::OperatorMetrics) -> f64| own.values().map(|own| figure(own)).sum::<f64>();
        let handling = sum(&|own| own.processed_per_second * own.cpu_seconds_per_event());
        let crossing =
            self.flows.iter().filter(|flow| own.contains_key(flow.from) != own.contains_key(flow.to));
        let work = Work {
            reference_cores: used.max(handling),
            handling_cores: handling,
            events: sum(&|own| own.processed_per_second),
            batches: sum(&|own| own.processed_per_second.min(most_batches)),
            crossing_batches: crossing.map(|flow| flow.served.min(most_batches)).sum(),
        };
        let pb::Overheads { worker_cores, batch_cpu_seconds, crossing_cpu_seconds, .. } = self.overheads;
        let (fixed, batching) =
            (worker_cores + crossing_cpu_seconds * work.crossing_batches, batch_cpu_seconds * work.batches);
        // What an engine uses beside its operators stays where it is when they move.
        let is_attributed = handling > 0.0 && !deployment.has_engine();
        // Where batches and events took more than expected, both did so alike. Put down to events alone, it would grow with the load.
        let expected =
            learned.event_cpu_seconds.map(|seconds| batching + seconds * work.events + heavy_cores(&work));
        let own_batch_seconds =
            expected.filter(|expected| is_attributed && *expected > 0.0).map(|expected| {
                batch_cpu_seconds * ((work.reference_cores - fixed) / expected).clamp(0.0, DEAREST_BATCH)
            });
        let batch_seconds = own_batch_seconds.unwrap_or(batch_cpu_seconds);
        let rest = work.reference_cores - fixed - batch_seconds * work.batches;
        let least = LEAST_SHARE_OF_EVENTS * work.reference_cores;
        let factor = if is_attributed { rest.max(least) / handling } else { 1.0 };
        self.unattributed
            .extend((!is_attributed).then(|| (node, (used - handling - fixed - batching).max(0.0) / speed)));
        let spare_bytes = (held - sum(&state_in_memory)).max(0.0) / own.len().max(1) as f64;
        for (name, measured) in own {
            let offered = measured.offered_per_second.unwrap_or(measured.processed_per_second);
            let cpu_seconds = measured.cpu_seconds_per_event.map(|seconds| factor * seconds);
            let cores = offered * cpu_seconds.unwrap_or_default() + offered.min(most_batches) * batch_seconds;
            let memory_bytes = state_in_memory(measured) + spare_bytes;
            self.operators.insert(
                name,
                OperatorDemand {
                    cpu_seconds,
                    batch_cpu_seconds: own_batch_seconds,
                    pause_seconds: None,
                    cores,
                    memory_bytes,
                },
            );
        }
        is_attributed.then_some(work)
    }

    /// Returns the flows between two nodes, each with the node of its sender and of its receiver.
    pub fn crossings<'b>(
        &'b self,
        hosts: &'b Hosts<'a>,
    ) -> impl Iterator<Item = (&'b Flow<'a>, &'a Node, &'a Node)> {
        let ends = |flow: &'b Flow<'a>| Some((flow, *hosts.get(flow.from)?, *hosts.get(flow.to)?));
        self.flows.iter().filter_map(ends).filter(|(_, from, to)| from.name() != to.name())
    }
}
