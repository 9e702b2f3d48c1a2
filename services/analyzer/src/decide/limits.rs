//! CPU limits: what the tuner is asked, and the rules that every stored limit obeys.

use std::{collections::BTreeMap, ops::RangeInclusive};

use weir_model::pipeline::{LEAST_MILLICORES, fit_to_capacity, millicore_bounds};
use weir_proto::v1 as pb;

use super::health::{Health, workers};
use crate::state::{self, State, hosts};

/// Nothing is known of a new worker, so it starts with room and the tuner takes back what is spare.
const STARTING_MILLICORES: u32 = 1000;
/// On a full node it starts with this, at the cost of its neighbours.
const CROWDED_STARTING_MILLICORES: u32 = 500;

fn bounds(deployment: &pb::Deployment) -> RangeInclusive<u32> {
    let limit = state::pipeline(deployment).cpu_limit.unwrap_or_default();
    millicore_bounds(limit.min_millicores, limit.max_millicores)
}

fn capacity(state: &State, node: &str) -> u32 {
    state.nodes.get(node).map_or(0, |node| node.agent.capacity_millicores)
}

fn unassigned(state: &State, node: &str) -> u32 {
    let limits = state.deployments.values().filter_map(|deployment| deployment.limits_millicores.get(node));
    limits.fold(capacity(state, node), |left, limit| left.saturating_sub(*limit))
}

/// Gives every worker a limit within its pipeline's bounds, then fits each node's limits to its capacity.
pub fn settle(state: &mut State) {
    let mut wanted: BTreeMap<String, Vec<(String, u32)>> = BTreeMap::new();
    for (name, deployment) in &state.deployments {
        let bounds = bounds(deployment);
        for node in hosts(deployment) {
            let starting = || unassigned(state, node).clamp(CROWDED_STARTING_MILLICORES, STARTING_MILLICORES);
            let limit = deployment.limits_millicores.get(node).copied().unwrap_or_else(starting);
            wanted
                .entry(node.to_owned())
                .or_default()
                .push((name.clone(), limit.clamp(*bounds.start(), *bounds.end())));
        }
    }
    let mut settled: BTreeMap<String, BTreeMap<String, u32>> = BTreeMap::new();
    for (node, workers) in wanted {
        let (names, limits): (Vec<String>, Vec<u32>) = workers.into_iter().unzip();
        for (name, limit) in names.into_iter().zip(fit_to_capacity(&limits, capacity(state, &node))) {
            settled.entry(name).or_default().insert(node.clone(), limit.max(LEAST_MILLICORES));
        }
    }
    for (name, limits) in settled {
        if state.deployments[&name].limits_millicores != limits
            && let Some(deployment) = state.deployment_mut(&name)
        {
            deployment.limits_millicores = limits;
        }
    }
}

/// A worker that is tuned for less work than is about to arrive gets the sender's limit on top,
/// as far as its node has CPU to spare.
pub fn make_room(state: &mut State, pipeline: &str, from: &str, to: &str) {
    let spare = unassigned(state, to);
    let Some(deployment) = state.deployment_mut(pipeline) else { return };
    let arriving = deployment.limits_millicores.get(from).copied().unwrap_or_default();
    if state::pipeline(deployment).mode() != pb::Mode::Advise {
        deployment.limits_millicores.entry(to.to_owned()).and_modify(|limit| *limit += arriving.min(spare));
    }
}

/// Limits of pipelines that are not being tuned stay as they are, so they are not the tuner's to give.
pub fn tune_request(
    state: &State,
    tuned: &[(&pb::Deployment, &Health)],
    interval_seconds: f64,
) -> pb::TuneRequest {
    let mut capacities: BTreeMap<&str, u32> = BTreeMap::new();
    for (node, limit) in tuned.iter().flat_map(|(deployment, _)| &deployment.limits_millicores) {
        *capacities.entry(node).or_insert_with(|| unassigned(state, node)) += limit;
    }
    let pipeline = |(deployment, health): &(&pb::Deployment, &Health)| {
        let worker = |worker: &pb::WorkerMetrics| pb::TuneWorker {
            node: worker.node.clone(),
            limit_millicores: worker.limit_millicores,
            used_millicores: worker.used_millicores,
            backlog_events: worker.backlog_events as f64,
        };
        pb::TunePipeline {
            name: state::pipeline(deployment).name.clone(),
            slo_p95_ms: health.slo_seconds * 1e3,
            p95_ms: health.metrics.p95_seconds.map(|seconds| seconds * 1e3),
            events_per_second: health.metrics.offered_per_second,
            processed_per_second: Some(health.metrics.processed_per_second),
            min_millicores: Some(*bounds(deployment).start()),
            max_millicores: Some(*bounds(deployment).end()),
            workers: workers(deployment, health.metrics).map(worker).collect(),
        }
    };
    let node = |(name, capacity_millicores): (&str, u32)| pb::TuneNode {
        name: name.to_owned(),
        capacity_millicores,
    };
    pb::TuneRequest {
        interval_seconds,
        nodes: capacities.into_iter().map(node).collect(),
        pipelines: tuned.iter().map(pipeline).collect(),
    }
}
