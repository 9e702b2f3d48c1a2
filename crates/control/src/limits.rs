//! Builds the tuner's request, and enforces the rules that every stored CPU limit obeys.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::RangeInclusive,
};

use weir_model::{
    ids::{Millicores, NodeName, PipelineName},
    pipeline::{self, LEAST_MILLICORES, fit_to_capacity, tuning::LARGEST_GROWTH},
};
use weir_proto::v1 as pb;

use crate::{
    health::{Health, workers},
    state::{Deployment, Limits, Ownership, State},
};

/// Nothing is known of a new worker, so it starts with room and the tuner takes back what is spare.
const STARTING_LIMIT: Millicores = Millicores(1000);
/// On a full node a new worker starts with this, at the cost of its neighbours.
const CROWDED_STARTING_LIMIT: Millicores = Millicores(500);
/// A move raises a limit by at most one core, since one thread makes or reads a snapshot.
const MOVE_LIFT: Millicores = Millicores(1000);

fn bounds(deployment: &Deployment) -> RangeInclusive<Millicores> {
    let (least, most) = pipeline::bounds(&deployment.pipeline).into_inner();
    Millicores(least)..=Millicores(most)
}

fn capacity(state: &State, node: &NodeName) -> Millicores {
    Millicores(state.nodes.get(node).map_or(0, |node| node.agent.capacity_millicores))
}

/// Returns a function that gives the CPU of a node that no limit has taken.
fn unassigned(state: &State) -> impl Fn(&NodeName) -> Millicores {
    let mut assigned: HashMap<&NodeName, Millicores> = HashMap::new();
    for (node, limit) in state.deployments.values().flat_map(|deployment| &deployment.limits) {
        let total = assigned.entry(node).or_default();
        *total = *total + *limit;
    }
    move |node| capacity(state, node) - assigned.get(node).copied().unwrap_or_default()
}

/// Returns the nodes on which the tuner's raises fit only together with its cuts.
pub fn crowded(state: &State, tuned: &pb::TuneResponse) -> BTreeSet<NodeName> {
    let unassigned = unassigned(state);
    let mut raises: BTreeMap<&NodeName, Millicores> = BTreeMap::new();
    for pb::TunedLimit { pipeline, node, millicores, .. } in &tuned.limits {
        let in_force = state.deployments.get(pipeline).and_then(|deployment| deployment.limits.get(node));
        let total = raises.entry(NodeName::of(node)).or_default();
        *total = *total + in_force.map(|limit| Millicores(*millicores) - *limit).unwrap_or_default();
    }
    raises
        .into_iter()
        .filter(|(node, raise)| *raise > unassigned(node))
        .map(|(node, _)| node.clone())
        .collect()
}

/// Works out the limits in force from the wanted ones: within each pipeline's bounds, fitted to
/// each node's capacity, and lifted at both ends of a move, whose pause is mostly CPU time.
pub fn settle(state: &mut State) {
    settle_on(state, |_| true);
}

/// Does what [`settle`] does, on the nodes that `is_affected` picks.
/// They must include every node that a worker has left.
pub fn settle_on(state: &mut State, is_affected: impl Fn(&NodeName) -> bool) {
    let mut by_node: BTreeMap<&NodeName, Vec<(&PipelineName, &Deployment)>> = BTreeMap::new();
    // Each pipeline maps to its wanted limits and its limits in force.
    let mut settled: BTreeMap<PipelineName, [Limits; 2]> = BTreeMap::new();
    for (name, deployment) in &state.deployments {
        let mut nodes = deployment.operators.values().flat_map(Ownership::nodes);
        if nodes.any(&is_affected) || deployment.limits.keys().any(&is_affected) {
            let mut limits = [&deployment.wanted_limits, &deployment.limits].map(Clone::clone);
            limits.iter_mut().for_each(|limits| limits.retain(|node, _| !is_affected(node)));
            settled.insert(name.clone(), limits);
            deployment
                .hosts()
                .into_iter()
                .filter(|node| is_affected(node))
                .for_each(|node| by_node.entry(node).or_default().push((name, deployment)));
        }
    }
    for (node, workers) in by_node {
        let in_force = workers.iter().filter_map(|(_, deployment)| deployment.limits.get(node));
        let left = in_force.fold(capacity(state, node), |left, limit| left - *limit);
        let starting = left.clamp(CROWDED_STARTING_LIMIT, STARTING_LIMIT);
        let wanted = |deployment: &Deployment| {
            // What an engine runs may be at work already, and must not be squeezed.
            let adopted = deployment.pipeline.steering.as_ref();
            let found = adopted.map(|own| {
                own.found_millicores
                    .get(node.as_str())
                    .copied()
                    .map(Millicores)
                    .unwrap_or(left.max(starting).min(*bounds(deployment).end()))
            });
            deployment.wanted_limits.get(node).copied().or(found).unwrap_or(starting)
        };
        let bounded =
            workers.iter().map(|(_, own)| wanted(own).clamp(*bounds(own).start(), *bounds(own).end()).0);
        let fitted = fit_to_capacity(&bounded.collect::<Vec<_>>(), capacity(state, node).0);
        let fitted: Vec<_> = fitted.into_iter().map(Millicores).collect();
        let mut spare = capacity(state, node) - fitted.iter().copied().sum();
        for ((name, deployment), limit) in workers.into_iter().zip(fitted) {
            let restarts_all = deployment.has_engine();
            let moving = deployment
                .moves()
                .any(|(_, pending)| restarts_all || pending.from == *node || pending.to == *node);
            let headroom = if moving { *bounds(deployment).end() - limit } else { Millicores(0) };
            let lift = spare.min(MOVE_LIFT).min(headroom);
            spare = spare - lift;
            let [all_wanted, in_force] = settled.entry(name.clone()).or_default();
            all_wanted.insert(node.to_owned(), wanted(deployment));
            in_force.insert(node.to_owned(), (limit + lift).max(Millicores(LEAST_MILLICORES)));
        }
    }
    for (name, [wanted, in_force]) in settled {
        let old = &state.deployments[&name];
        if (&old.wanted_limits, &old.limits) != (&wanted, &in_force)
            && let Some(deployment) = state.deployment_mut(&name)
        {
            (deployment.wanted_limits, deployment.limits) = (wanted, in_force);
        }
    }
}

/// Raises the target's wanted limit when a move commits, since it was tuned for less work. The target keeps
/// its lift for the move, up to the sender's wanted limit.
pub fn make_room(deployment: &mut Deployment, from: &NodeName, to: &NodeName) {
    let arriving = deployment.wanted_limits.get(from).copied().unwrap_or_default();
    let lifted = deployment.limits.get(to).copied().unwrap_or_default();
    if deployment.pipeline.mode() != pb::Mode::Advise
        && let Some(wanted) = deployment.wanted_limits.get_mut(to)
    {
        *wanted = lifted.clamp(*wanted, *wanted + arriving);
    }
}

/// Returns false if an engine has a worker that takes no limit.
pub fn are_enforced(deployment: &Deployment, health: &Health) -> bool {
    !deployment.has_engine() || workers(deployment, health.metrics).all(|worker| worker.limit_millicores > 0)
}

/// Scales a worker's CPU use by the work offered to its operators over the work that they did. Returns `None`
/// if too few events got through to tell.
fn demand(metrics: &pb::PipelineMetrics, worker: &pb::WorkerMetrics) -> Option<f64> {
    let (mut offered, mut done) = (0.0, 0.0);
    for operator in metrics.operators.iter().filter(|operator| operator.node == worker.node) {
        let load = operator.offered_per_second?;
        let cost = operator.cpu_seconds_per_event.or((load == 0.0).then_some(0.0))?;
        (offered, done) = (offered + load * cost, done + operator.processed_per_second * cost);
    }
    Some(worker.used_millicores * if done > 0.0 { (offered / done).min(LARGEST_GROWTH) } else { 1.0 })
}

/// Builds the tuner's request. Other pipelines keep their limits, so their CPU is not offered to the tuner.
pub fn tune_request(
    state: &State,
    tuned: &[(&Deployment, &Health)],
    interval_seconds: f64,
) -> pb::TuneRequest {
    let unassigned = unassigned(state);
    let mut capacities: BTreeMap<&NodeName, Millicores> = BTreeMap::new();
    for (node, limit) in tuned.iter().flat_map(|(deployment, _)| &deployment.limits) {
        let total = capacities.entry(node).or_insert_with(|| unassigned(node));
        *total = *total + *limit;
    }
    let pipeline = |(deployment, health): &(&Deployment, &Health)| {
        let worker = |worker: &pb::WorkerMetrics| pb::TuneWorker {
            node: worker.node.clone(),
            limit_millicores: Some(worker.mean_limit_millicores.round() as u32)
                .filter(|mean| *mean > 0)
                .unwrap_or(worker.limit_millicores),
            assigned_millicores: deployment.limits.get(&worker.node).map(|limit| limit.0),
            lent_millicores: Some(worker.lent_millicores),
            throttled_share: Some(worker.throttled_share),
            demand_millicores: demand(health.metrics, worker),
            used_millicores: worker.used_millicores,
            backlog_events: worker.backlog_events as f64,
        };
        pb::TunePipeline {
            name: deployment.name.to_string(),
            // The tuner knows one objective, so the worst is scaled to the loosest.
            slo_p95_ms: health.loosest_seconds * 1e3,
            p95_ms: health
                .worst
                .as_ref()
                .map(|(objective, p95)| p95 / objective.seconds * health.loosest_seconds * 1e3),
            tuning: deployment.pipeline.tuning,
            events_per_second: health.metrics.offered_per_second,
            processed_per_second: Some(health.metrics.processed_per_second),
            min_millicores: Some(bounds(deployment).start().0),
            max_millicores: Some(bounds(deployment).end().0),
            workers: workers(deployment, health.metrics).map(worker).collect(),
        }
    };
    let node = |(name, Millicores(capacity_millicores)): (&NodeName, Millicores)| pb::TuneNode {
        name: name.to_string(),
        capacity_millicores,
    };
    pb::TuneRequest {
        interval_seconds,
        nodes: capacities.into_iter().map(node).collect(),
        pipelines: tuned.iter().map(pipeline).collect(),
    }
}
