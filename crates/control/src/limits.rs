//! Builds the tuner's request, and enforces the rules that every stored CPU limit obeys.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::RangeInclusive,
};

use weir_model::{
    ids::{Millicores, NodeName, PipelineName},
    pipeline::{self, LEAST_MILLICORES, fit_to_capacity, fit_to_quotas, slo, tuning::LARGEST_GROWTH},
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

/// Works out the limits in force from the wanted ones: within each pipeline's bounds and its team's quota, fitted to
/// each node's capacity, and lifted at both ends of a move, whose pause is mostly CPU time.
pub fn settle(state: &mut State) {
    let used = state.deployments.values().flat_map(|own| own.hosts().into_iter().chain(own.limits.keys()));
    let nodes = used.cloned().collect();
    state.refresh_indexes();
    settle_on(state, &nodes);
}

/// Does what [`settle`] does, on these nodes. They must include every node that a worker has left.
pub fn settle_on(state: &mut State, nodes: &BTreeSet<NodeName>) {
    // Each pipeline maps to its wanted limits, its limits in force and its team's quotas.
    let mut settled: BTreeMap<PipelineName, [Limits; 3]> = BTreeMap::new();
    for node in nodes {
        let mut workers: Vec<(&PipelineName, &Deployment)> = Vec::new();
        for deployment in state.deployments_at(node) {
            let is_host = deployment.operators.values().flat_map(Ownership::nodes).any(|own| own == node);
            if is_host || deployment.limits.contains_key(node) || deployment.wanted_limits.contains_key(node)
            {
                let present =
                    || [&deployment.wanted_limits, &deployment.limits, &deployment.quotas].map(Clone::clone);
                let own = settled.entry(deployment.name.clone()).or_insert_with(present);
                own.iter_mut().for_each(|limits| _ = limits.remove(node));
            }
            workers.extend(is_host.then_some((&deployment.name, &**deployment)));
        }
        let quota = |own: &Deployment| state.access.quota(own.team(), state.nodes.get(node)?);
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
        let teams: Vec<_> = workers.iter().map(|(_, own)| Some((own.team(), quota(own)?.0))).collect();
        let within_quotas = fit_to_quotas(bounded.collect(), &teams);
        let fitted = fit_to_capacity(&within_quotas, capacity(state, node).0);
        let mut quotas_left: BTreeMap<&str, Millicores> = BTreeMap::new();
        for ((team, quota), limit) in
            teams.iter().zip(&fitted).filter_map(|(team, limit)| Some(((*team)?, limit)))
        {
            let left = quotas_left.entry(team).or_insert(Millicores(quota));
            *left = *left - Millicores(*limit);
        }
        let fitted: Vec<_> = fitted.into_iter().map(Millicores).collect();
        let mut spare = capacity(state, node) - fitted.iter().copied().sum();
        for ((name, deployment), limit) in workers.into_iter().zip(fitted) {
            let restarts_all = deployment.has_engine();
            let moving = deployment
                .moves()
                .any(|(_, pending)| restarts_all || pending.from == *node || pending.to == *node)
                || is_rescaling_on(deployment, node);
            let headroom = if moving { *bounds(deployment).end() - limit } else { Millicores(0) };
            let mut lift = spare.min(MOVE_LIFT).min(headroom);
            if let Some(left) = quotas_left.get_mut(deployment.team()) {
                lift = lift.min(*left);
                *left = *left - lift;
            }
            spare = spare - lift;
            let [all_wanted, in_force, quotas] = settled.entry(name.clone()).or_default();
            quotas.extend(quota(deployment).map(|quota| (node.to_owned(), quota)));
            all_wanted.insert(node.to_owned(), wanted(deployment));
            in_force.insert(node.to_owned(), (limit + lift).max(Millicores(LEAST_MILLICORES)));
        }
    }
    for (name, [wanted, in_force, quotas]) in settled {
        let old = &state.deployments[&name];
        if (&old.wanted_limits, &old.limits, &old.quotas) != (&wanted, &in_force, &quotas)
            && let Some(deployment) = state.deployment_mut(&name)
        {
            (deployment.wanted_limits, deployment.limits, deployment.quotas) = (wanted, in_force, quotas);
        }
    }
}

fn is_rescaling_on(deployment: &Deployment, node: &NodeName) -> bool {
    let rescale = pipeline::replicas::rescale(&deployment.pipeline);
    rescale.is_some_and(|own| deployment.replicas_of(&own.operator).any(|(_, owner)| owner.node == *node))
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
pub fn demand(metrics: &pb::PipelineMetrics, worker: &pb::WorkerMetrics) -> Option<f64> {
    let (mut offered, mut done) = (0.0, 0.0);
    for operator in metrics.operators.iter().filter(|operator| operator.node == worker.node) {
        let load = operator.offered_per_second?;
        let cost = operator.cpu_seconds_per_event.or((load == 0.0).then_some(0.0))?;
        (offered, done) = (offered + load * cost, done + operator.processed_per_second * cost);
    }
    Some(worker.used_millicores * if done > 0.0 { (offered / done).min(LARGEST_GROWTH) } else { 1.0 })
}

/// Returns a worker's part of its node's `spare` CPU, if it may borrow. All workers may need theirs at once.
fn lendable(state: &State, deployment: &Deployment, node: &NodeName, spare: Millicores) -> Option<f64> {
    // The tuner sees one objective, and could not tell whether a loan comes in time for a tighter one.
    let (tightest, loosest) = slo::range(&slo::objectives(&deployment.pipeline), |_, _| true);
    let lends = state.nodes.get(node)?.agent.lends && pipeline::may_borrow(&deployment.pipeline);
    let (own, all) = (deployment.limits.get(node)?.0, (capacity(state, node) - spare).0.max(1));
    (lends && tightest == loosest && !deployment.quotas.contains_key(node))
        .then(|| f64::from(spare.0) * f64::from(own) / f64::from(all))
}

/// Returns the most that any of its workers can get. One on a node without a quota can get all of its `cpu_limit`.
fn most_for(deployment: &Deployment) -> Millicores {
    let most = *bounds(deployment).end();
    let on = |node: &NodeName| deployment.quotas.get(node).map_or(most, |quota| most.min(*quota));
    deployment.limits.keys().map(on).max().unwrap_or(most)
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
            lendable_millicores: {
                let node = NodeName::of(&worker.node);
                lendable(state, deployment, node, unassigned(node))
            },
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
            min_millicores: (deployment.pipeline.cpu_limit.and_then(|limit| limit.min_millicores))
                .or_else(|| deployment.has_engine().then(|| bounds(deployment).start().0))
                .map(|least| least.min(most_for(deployment).0)),
            max_millicores: Some(most_for(deployment).0),
            end_time: None,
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
