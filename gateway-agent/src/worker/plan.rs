//! What a deployment asks of each operator on one node.

use std::{collections::BTreeMap, sync::Arc};

use weir_model::{
    Problems,
    catalog::Config,
    lending,
    pipeline::{self, DEFAULT_BUFFER_BYTES},
    priority::{self, Classifier, RANKS, Scheduler},
    shedding, slo, streams,
};
use weir_proto::v1::{self as pb, MovePhase};

use crate::{
    clock::{self, Nanos},
    logic::{Blueprint, Port},
};

/// Waking every operator costs more than most events do, so a source spends this share of the
/// tightest objective, within these bounds, on letting rows gather.
const TICK_SHARE: f64 = 0.04;
const TICK_SECONDS: (f64, f64) = (0.002, 0.008);
/// Within a node there is no round trip to cover, and events that wait in short queues are still in the
/// CPU's cache when their turn comes. Priorities and shedding need long ones, to have something to choose from.
const LOCAL_BUFFER_BYTES: f64 = (256 << 10) as f64;

#[derive(Clone, Debug)]
pub struct Plan {
    pub generation: u64,
    pub instance: u64,
    pub epoch: u64,
    pub blueprint: Blueprint,
    /// By the operator at the other end.
    pub inputs: BTreeMap<String, Neighbour>,
    /// Each with the ports that it takes.
    pub outputs: BTreeMap<String, (Neighbour, Vec<Port>)>,
    pub port_names: Vec<Arc<str>>,
    pub duty: Duty,
    /// Sources read nothing, and timers wait.
    pub quiesced: bool,
    pub service: ServiceLevel,
}

#[derive(Clone, Debug)]
pub struct ServiceLevel {
    pub scheduler: Scheduler,
    pub classifier: Option<Classifier>,
    /// By priority: the age from which an event's objective is in danger.
    pub endangered_after: [Nanos; RANKS],
    /// By priority, while it sheds.
    pub staleness: [Option<Staleness>; RANKS],
    /// A fast source wakes no more often than this, and sends what has fallen due together.
    pub source_tick: Nanos,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Staleness {
    pub age: Nanos,
    /// How much of that it must have spent in an operator's input, to be shed there.
    pub wait: Nanos,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Neighbour {
    pub node: String,
    pub epoch: u64,
    pub buffer_bytes: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Duty {
    Run,
    /// Stop, and send a snapshot.
    Send {
        move_id: u64,
        to: String,
    },
    /// Stay stopped: the move is committed, but could still have to be undone.
    Keep,
    Receive {
        move_id: u64,
        from: String,
    },
    /// Run from the snapshot. Input is not released, so that the old owner could take over again.
    TakeOver,
}

impl Duty {
    pub fn of(ownership: &pb::Ownership, node: &str) -> Option<Duty> {
        let Some(pending) = &ownership.r#move else { return (ownership.node == node).then_some(Duty::Run) };
        let move_id = pending.id;
        Some(match pending.phase() {
            MovePhase::Committed if pending.to == node => Duty::TakeOver,
            _ if pending.to == node => Duty::Receive { move_id, from: pending.from.clone() },
            _ if pending.from != node => return None,
            MovePhase::Committed => Duty::Keep,
            MovePhase::Transfer => Duty::Send { move_id, to: pending.to.clone() },
            MovePhase::Prepare | MovePhase::Unspecified => Duty::Run,
        })
    }
}

impl Neighbour {
    /// Follows the operator to a newer owner. True if that is news.
    pub fn follow(&mut self, node: &str, epoch: u64) -> bool {
        let newer = epoch > self.epoch;
        if newer {
            (self.node, self.epoch) = (node.to_owned(), epoch);
        }
        newer
    }
}

/// A plan for each operator that has a duty on `node`.
pub fn plans(deployment: &pb::Deployment, node: &str) -> Result<BTreeMap<String, Plan>, Problems> {
    let pipeline = deployment.pipeline.clone().unwrap_or_default();
    let shape = pipeline::validate(&pipeline)?;
    let sorts_or_sheds = priority::uses_lanes(&pipeline) || pipeline.shedding.is_some();
    let neighbour = |stream: &pb::Stream, name: &String| {
        let pb::Ownership { node, epoch, .. } = deployment.operators.get(name)?;
        let node_of = |name: &String| deployment.operators.get(name).map(|owner| &owner.node);
        let is_short = node_of(&stream.from) == node_of(&stream.to) && !sorts_or_sheds;
        let buffer_bytes =
            stream.buffer_bytes.unwrap_or(if is_short { LOCAL_BUFFER_BYTES } else { DEFAULT_BUFFER_BYTES })
                as u64;
        Some((name.clone(), Neighbour { node: node.clone(), epoch: *epoch, buffer_bytes }))
    };
    let objectives = slo::objectives(&pipeline);
    let tightest = |priority| slo::range(&objectives, |_, rank| rank == priority).0;
    let service = ServiceLevel {
        scheduler: Scheduler::of(&pipeline),
        classifier: None,
        source_tick: clock::nanos(
            (TICK_SHARE * slo::range(&objectives, |_, _| true).0).clamp(TICK_SECONDS.0, TICK_SECONDS.1),
        ),
        endangered_after: std::array::from_fn(|priority| clock::nanos(lending::DANGER * tightest(priority))),
        staleness: shedding::stale_after(&pipeline).map(|seconds| {
            let age = clock::nanos(seconds.filter(|_| deployment.shedding)?);
            // Up to twice this passes at each input, so all of them together add about `age`.
            Some(Staleness { age, wait: age / (2 * pipeline.operators.len().max(1)) as Nanos })
        }),
    };
    let plan = |((name, config), classifier): ((String, Config), Option<Classifier>)| {
        let ownership = deployment.operators.get(&name)?;
        let streams = || pipeline.streams.iter();
        let port_names: Vec<Arc<str>> =
            [streams::MAIN, streams::REJECTED].into_iter().chain(config.routes()).map(Arc::from).collect();
        let output = |stream: &pb::Stream| {
            let is_taken = |port: &Port| streams::outputs(stream).any(|output| *output == *port_names[*port]);
            let (name, receiver) = neighbour(stream, &stream.to)?;
            Some((name, (receiver, (0..port_names.len()).filter(is_taken).collect())))
        };
        let senders = streams().filter(|stream| stream.to == name && matches!(config, Config::Join(_)));
        let blueprint = Blueprint {
            name: name.clone(),
            uid: deployment.uid.clone(),
            files: pipeline.operators.iter().find(|operator| operator.name == name)?.files.clone(),
            senders: senders.map(|stream| stream.from.clone()).collect(),
            config,
        };
        let plan = Plan {
            duty: Duty::of(ownership, node)?,
            generation: deployment.generation,
            quiesced: deployment.quiesce_round > 0,
            instance: ownership.instance,
            epoch: ownership.epoch,
            blueprint,
            service: ServiceLevel { classifier, ..service.clone() },
            inputs: streams()
                .filter(|stream| stream.to == name)
                .filter_map(|stream| neighbour(stream, &stream.from))
                .collect(),
            outputs: streams().filter(|stream| stream.from == name).filter_map(output).collect(),
            port_names,
        };
        Some((name, plan))
    };
    Ok(shape.graph.names.into_iter().zip(shape.configs).zip(shape.classifiers).filter_map(plan).collect())
}
