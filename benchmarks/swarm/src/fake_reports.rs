//! What an agent would say, if it ran its assignment.

use std::hash::{DefaultHasher, Hash, Hasher};

use weir_model::{
    latency::LatencyHistogram,
    pipeline::{streams, template, validate},
};
use weir_operators::CATALOG;
use weir_proto::v1::{self as pb, MovePhase, OperatorState};

const MEAN_RATE: f64 = 1000.0;
const SWING_SECONDS: f64 = 240.0;
const CPU_SECONDS_PER_EVENT: f64 = 80e-6;
const EVENT_BYTES: f64 = 120.0;
const UNLOADED_LATENCY_MICROS: f64 = 8000.0;
/// About as many as a real sink's histogram has.
const LATENCY_BUCKETS: u32 = 100;

fn state_on(node: &str, owner: &pb::Ownership) -> Option<OperatorState> {
    let Some(pending) = &owner.r#move else { return (owner.node == node).then_some(OperatorState::Running) };
    match pending.phase() {
        MovePhase::Prepare if pending.to == node => Some(OperatorState::Prepared),
        MovePhase::Copy if pending.to == node => Some(OperatorState::Running),
        _ if owner.node == node && pending.phase() != MovePhase::Copy => Some(OperatorState::Running),
        _ => (pending.from == node).then_some(OperatorState::Paused),
    }
}

pub fn status(node: &str, assignment: &pb::Assignment) -> pb::AgentStatus {
    let worker = |deployment: &pb::Deployment| {
        let operator = |(name, owner): (&String, &pb::Ownership)| {
            let (state, generation) = (state_on(node, owner)?.into(), deployment.generation);
            let idle = deployment.quiesce_round > 0;
            let outcome = match owner.r#move.as_ref().map(pb::Move::phase) {
                Some(MovePhase::Copy | MovePhase::Committed) => pb::MoveOutcome::Committed,
                Some(MovePhase::Undo) => pb::MoveOutcome::Undone,
                _ => pb::MoveOutcome::Unspecified,
            };
            Some((
                name.clone(),
                pb::OperatorStatus {
                    state,
                    generation,
                    checkpoint_generation: generation,
                    move_outcome: outcome.into(),
                    idle,
                    ..Default::default()
                },
            ))
        };
        let (operators, limit_millicores) =
            (deployment.operators.iter().filter_map(operator).collect(), limit(node, deployment));
        (
            deployment.uid.clone(),
            pb::WorkerStatus { pid: 1, limit_millicores, operators, ..Default::default() },
        )
    };
    pb::AgentStatus {
        dead_letters: Vec::new(),
        generation: assignment.generation,
        workers: assignment.deployments.iter().map(worker).collect(),
        linked: assignment.peers.keys().cloned().collect(),
        copies: Vec::new(),
    }
}

fn limit(node: &str, deployment: &pb::Deployment) -> u32 {
    deployment.limits_millicores.get(node).copied().unwrap_or_default()
}

/// Peers whose names start with its site's are beside it.
pub fn report(node: &pb::Node, assignment: &pb::Assignment, now: f64, seconds: f64) -> pb::ReportRequest {
    let link = |peer: &String| pb::LinkLatency {
        from: node.name.clone(),
        to: peer.clone(),
        latency_seconds: if peer.starts_with(&node.site) { 0.0004 } else { 0.02 },
        bandwidth: Some(pb::Bandwidth { bps: 1e8, at_least: true, age_seconds: 0.0 }),
        sent_bps: 0.0,
    };
    pb::ReportRequest {
        node: node.name.clone(),
        links: assignment.peers.keys().map(link).collect(),
        workers: assignment
            .deployments
            .iter()
            .filter_map(|deployment| sample(&node.name, deployment, now, seconds))
            .collect(),
        interval_seconds: seconds,
        ..Default::default()
    }
}

/// Each pipeline's load swings by half, out of step with the others', so that limits keep changing.
fn load(name: &str, now: f64) -> f64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    let phase = now / SWING_SECONDS + hasher.finish() as f64 / u64::MAX as f64;
    MEAN_RATE * (1.0 + 0.5 * (std::f64::consts::TAU * phase).sin())
}

fn selectivity(operator: &pb::Operator) -> f64 {
    if operator.kind.contains("window") || operator.kind.contains("filter") { 0.05 } else { 1.0 }
}

fn sample(node: &str, deployment: &pb::Deployment, now: f64, seconds: f64) -> Option<pb::WorkerSample> {
    let pipeline = deployment.pipeline.as_ref()?;
    let (graph, mut rates) =
        (validate(pipeline, CATALOG).ok()?.graph, vec![load(&pipeline.name, now); pipeline.operators.len()]);
    for &index in graph.order.iter().filter(|index| !graph.inputs[**index].is_empty()) {
        rates[index] =
            graph.upstream(index).map(|from| rates[from] * selectivity(&pipeline.operators[from])).sum();
    }
    let own = || {
        pipeline
            .operators
            .iter()
            .zip(&rates)
            .filter(|(operator, _)| deployment.operators[&operator.name].node == node)
    };
    let (cores, limit_millicores) =
        (own().map(|(_, rate)| rate * CPU_SECONDS_PER_EVENT).sum::<f64>(), limit(node, deployment));
    let typical_micros =
        UNLOADED_LATENCY_MICROS / (1.0 - 1000.0 * cores / f64::from(limit_millicores)).max(0.02);
    let operator = |(operator, rate): (&pb::Operator, &f64)| {
        let (name, events_in) = (&operator.name, rate * seconds);
        let leaving = pipeline
            .streams
            .iter()
            .chain(template::crossings(pipeline))
            .filter(|stream| stream.from == *name);
        let (mut latencies, events_out) = (LatencyHistogram::default(), events_in * selectivity(operator));
        for bucket in (0..LATENCY_BUCKETS).filter(|_| streams::is_sink(pipeline, name)) {
            let micros = typical_micros * 1.012f64.powi(bucket as i32 - 60);
            latencies.record(micros as u64, (events_in / f64::from(LATENCY_BUCKETS)).ceil() as u64);
        }
        let latency = pb::PriorityLatency {
            priority: pb::Priority::Medium.into(),
            histogram: Some(latencies.to_message()),
        };
        pb::OperatorSample {
            name: name.clone(),
            epoch: deployment.operators[name].epoch,
            seconds,
            events_in: events_in as u64,
            bytes_in: (events_in * EVENT_BYTES) as u64,
            events_out: events_out as u64,
            bytes_out: (events_out * EVENT_BYTES) as u64,
            cpu_seconds: events_in * CPU_SECONDS_PER_EVENT,
            offered_events: streams::is_source(pipeline, name).then_some(events_in),
            outputs: leaving.map(|stream| template::receiver(pipeline, stream)).collect(),
            latencies: Vec::from_iter((latencies.events() > 0).then_some(latency)),
            levels: Some(pb::OperatorLevels { state_bytes: 4096, ..Default::default() }),
            ..Default::default()
        }
    };
    Some(pb::WorkerSample {
        pipeline: pipeline.name.clone(),
        uid: deployment.uid.clone(),
        seconds,
        cpu_seconds: cores * seconds,
        limit_millicores,
        granted_cpu_seconds: f64::from(limit_millicores) / 1000.0 * seconds,
        operators: own().map(operator).collect(),
        ..Default::default()
    })
}
