//! What a deployment asks of each operator on one node.

pub mod partners;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use weir_model::{
    Problems,
    pipeline::{
        self, DEFAULT_BUFFER_BYTES, durability, lending,
        priority::{self, Classifier, RANKS, Scheduler},
        shedding, slo, streams,
    },
};
use weir_operators::{
    CATALOG,
    api::{
        Config, OperatorSpec, Port,
        clock::{self, Nanos},
    },
};
use weir_proto::v1::{self as pb, MovePhase};

/// Waking every operator costs more than most events do, so a source spends this share of the
/// tightest objective, within these bounds, on letting rows gather.
const TICK_SHARE: f64 = 0.04;
const TICK_SECONDS: (f64, f64) = (0.002, 0.008);
/// Within a node there is no round trip to cover, and events that wait in short queues are still in the
/// CPU's cache when their turn comes. Priorities and shedding need long ones, to have something to choose from.
const LOCAL_BUFFER_BYTES: f64 = (256 << 10) as f64;
/// A fused stream does not even wait for credit.
const FUSED_BUFFER_BYTES: f64 = (64 << 10) as f64;

#[derive(Clone, Debug)]
pub struct Plan {
    pub generation: u64,
    pub incarnation: u64,
    pub epoch: u64,
    pub written: Arc<pb::Operator>,
    pub spec: OperatorSpec,
    /// The key of both maps is the operator at the other end.
    pub inputs: BTreeMap<String, Neighbour>,
    pub outputs: BTreeMap<String, Output>,
    pub port_names: Vec<Arc<str>>,
    pub role: MoveRole,
    /// This identifies the move that the operator is in, whatever its phase.
    pub move_id: Option<u64>,
    pub recovery: Option<pb::Recovery>,
    /// The operator could be restored from its copy, so its checkpoint is safe only once it is copied.
    pub guarded: bool,
    /// Sources read nothing, and timers wait.
    pub quiesced: bool,
    /// This is a hash of the pipeline.
    pub definition: u64,
    /// An update is on trial until it is known to start. Meanwhile an operator that it changes is held and
    /// handles nothing, and one that it removes is parked with its state.
    pub is_on_trial: bool,
    pub is_held: bool,
    pub is_parked: bool,
    pub written_before: Option<Arc<pb::Operator>>,
    /// It merges streams, and a time window may need to tell them apart.
    pub marks_branches: bool,
    /// These refer to this deployment only. An instance's latency ends where its events leave for fleet-wide
    /// operators.
    pub is_first: bool,
    pub is_last: bool,
    pub service: ServiceLevel,
}

#[derive(Clone, Debug)]
pub struct ServiceLevel {
    pub scheduler: Scheduler,
    pub classifier: Option<Classifier>,
    /// For each priority, this is the age from which an event's objective is in danger.
    pub endangered_after: [Nanos; RANKS],
    /// While the pipeline sheds, this says for each priority when an event is stale.
    pub staleness: [Option<Staleness>; RANKS],
    /// A fast source wakes no more often than this, and sends what has fallen due together.
    pub source_tick: Nanos,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Staleness {
    pub age: Nanos,
    /// An event is shed from an operator's input only after it has waited there this long.
    pub wait: Nanos,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Neighbour {
    pub node: String,
    pub epoch: u64,
    pub incarnation: u64,
    /// These nodes may send frames in its name: its owner, or both ends of its move.
    pub speakers: Vec<String>,
    /// Whatever happens, both ends go back to the same checkpoint.
    pub shares_fate: bool,
    /// It is in another worker, whose checkpoints are its own.
    pub is_remote: bool,
    pub buffer_bytes: u64,
    /// A slow receiver uses less than the buffer. Priorities and shedding need all of it, to have a choice.
    pub is_elastic: bool,
}

#[derive(Clone, Debug)]
pub struct Output {
    pub receiver: Neighbour,
    /// The stream takes the events of these ports.
    pub ports: Vec<Port>,
    pub limits: [Limits; RANKS],
}

#[derive(Clone, Debug, PartialEq)]
pub enum MoveRole {
    Run,
    /// The operator stops and sends a snapshot.
    Send {
        move_id: u64,
        to: String,
    },
    /// The operator stays stopped: the move is committed, but could still have to be undone.
    Keep,
    Receive {
        move_id: u64,
        from: String,
    },
    /// The operator runs from the snapshot. It releases no input, so the old owner could take over again.
    TakeOver,
}

impl MoveRole {
    pub fn of(ownership: &pb::Ownership, node: &str) -> Option<MoveRole> {
        let Some(pending) = &ownership.r#move else {
            return (ownership.node == node).then_some(MoveRole::Run);
        };
        let move_id = pending.id;
        Some(match pending.phase() {
            MovePhase::Committed if pending.to == node => MoveRole::TakeOver,
            _ if pending.to == node => MoveRole::Receive { move_id, from: pending.from.clone() },
            _ if pending.from != node => return None,
            MovePhase::Committed => MoveRole::Keep,
            MovePhase::Transfer => MoveRole::Send { move_id, to: pending.to.clone() },
            MovePhase::Prepare | MovePhase::Unspecified => MoveRole::Run,
        })
    }
}

impl Neighbour {
    pub fn of(pb::Ownership { node, epoch, instance, r#move, .. }: &pb::Ownership) -> Neighbour {
        let ends = |pending: &pb::Move| vec![pending.from.clone(), pending.to.clone()];
        let speakers = r#move.as_ref().map_or_else(|| vec![node.clone()], ends);
        Neighbour {
            node: node.clone(),
            epoch: *epoch,
            incarnation: *instance,
            speakers,
            ..Neighbour::default()
        }
    }

    /// Follows the operator to a newer owner. Returns true if the epoch is newer than the known one.
    pub fn follow(&mut self, node: &str, epoch: u64) -> bool {
        let newer = epoch > self.epoch;
        if newer {
            (self.node, self.epoch) = (node.to_owned(), epoch);
        }
        newer
    }

    /// Adopts what an assignment says, unless a frame has already shown how its move ended. Returns true if
    /// the owner changes.
    pub fn update(&mut self, assigned: &Neighbour) -> bool {
        let known = std::mem::replace(self, assigned.clone());
        if assigned.speakers.len() > 1 && assigned.speakers.contains(&known.node) {
            self.follow(&known.node, known.epoch);
        }
        (&self.node, self.epoch) != (&known.node, known.epoch)
    }

    pub fn may_speak(&self, node: &str, epoch: u64) -> bool {
        let is_new_owner = epoch > self.epoch && self.speakers.iter().any(|speaker| speaker == node);
        is_new_owner || (epoch == self.epoch && node == self.node)
    }
}

/// Returns a plan for each operator that has a role on `node`, each before those that feed it.
pub fn plans(deployment: &pb::Deployment, node: &str) -> Result<Vec<(String, Plan)>, Problems> {
    let mut plans = own_plans(deployment, node)?;
    let Some(previous) = deployment.previous.as_deref() else { return Ok(plans) };
    let mut before: BTreeMap<String, Plan> = own_plans(previous, node)?.into_iter().collect();
    let ports = |plan: &Plan| {
        plan.outputs.iter().map(|(to, output)| (to.clone(), output.ports.clone())).collect::<Vec<_>>()
    };
    for (name, plan) in &mut plans {
        let old = before.remove(name);
        let is_same =
            |old: &Plan| (&old.written, &old.spec, ports(old)) == (&plan.written, &plan.spec, ports(plan));
        (plan.is_on_trial, plan.is_held) = (true, !old.as_ref().is_some_and(is_same));
        plan.written_before = old.map(|old| old.written);
    }
    let generation = deployment.generation;
    let park = |(name, old)| {
        (name, Plan { generation, role: MoveRole::Keep, is_on_trial: true, is_parked: true, ..old })
    };
    Ok(before.into_iter().map(park).chain(plans).collect())
}

fn own_plans(deployment: &pb::Deployment, node: &str) -> Result<Vec<(String, Plan)>, Problems> {
    let pipeline = deployment.pipeline.clone().unwrap_or_default();
    let shape = pipeline::validate(&pipeline, CATALOG)?;
    let configs = pipeline.operators.iter().filter(|_| pipeline.engine.is_none()).map(Config::new);
    let configs = configs.collect::<Result<Vec<_>, _>>()?;
    let sorts_or_sheds = priority::uses_lanes(&pipeline) || pipeline.shedding.is_some();
    let guarded: BTreeSet<&String> = (pipeline.operators.iter())
        .filter(|operator| pipeline.failover && durability::anchor(operator, CATALOG).is_none())
        .map(|operator| &operator.name)
        .filter(|name| deployment.operators.get(*name).is_some_and(|owner| owner.copied))
        .collect();
    let neighbour = |stream: &pb::Stream, name: &String| {
        let [from, to, own] = [&stream.from, &stream.to, name].map(|name| deployment.operators.get(name));
        let (from, to) = (from?, to?);
        let is_short = from.node == to.node && !sorts_or_sheds;
        let at_rest = [from, to].iter().all(|end| end.r#move.is_none() && end.recovery.is_none());
        let shares_fate =
            from.node == to.node && at_rest && guarded.contains(&stream.from) == guarded.contains(&stream.to);
        let default = match (is_short, shares_fate) {
            (true, true) => FUSED_BUFFER_BYTES,
            (true, false) => LOCAL_BUFFER_BYTES,
            (false, _) => DEFAULT_BUFFER_BYTES,
        };
        let neighbour = Neighbour {
            shares_fate,
            is_remote: from.node != to.node,
            is_elastic: stream.buffer_bytes.is_none() && from.node != to.node && !sorts_or_sheds,
            buffer_bytes: stream.buffer_bytes.unwrap_or(default) as u64,
            ..Neighbour::of(own?)
        };
        Some((name.clone(), neighbour))
    };
    let definition = pipeline::fingerprint(&pipeline);
    // An instance does not know what the fleet-wide operators are.
    let may_have_windows = pipeline.part.is_some() || configs.iter().any(|config| config.uses_event_time());
    let stale_after = shedding::stale_after(&pipeline);
    let objectives = slo::objectives(&pipeline);
    let tightest = |priority| slo::range(&objectives, |_, rank| rank == priority).0;
    let service = ServiceLevel {
        scheduler: Scheduler::of(&pipeline),
        classifier: None,
        source_tick: clock::nanos(
            (TICK_SHARE * slo::range(&objectives, |_, _| true).0).clamp(TICK_SECONDS.0, TICK_SECONDS.1),
        ),
        endangered_after: std::array::from_fn(|priority| clock::nanos(lending::DANGER * tightest(priority))),
        staleness: stale_after.map(|seconds| {
            let age = clock::nanos(seconds.filter(|_| deployment.shedding)?);
            // An event can wait up to twice `wait` at each input, so all inputs together add about `age`.
            Some(Staleness { age, wait: age / (2 * pipeline.operators.len().max(1)) as Nanos })
        }),
    };
    let plan = |((name, config), classifier): ((String, Config), Option<Classifier>)| {
        let ownership = deployment.operators.get(&name)?;
        let streams = || pipeline.streams.iter();
        let port_names: Vec<Arc<str>> = [weir_model::catalog::MAIN, weir_model::catalog::REJECTED]
            .into_iter()
            .chain(config.routes())
            .map(Arc::from)
            .collect();
        let output = |(stream, name, receiver): (&pb::Stream, String, Neighbour)| {
            let is_taken = |port: &Port| streams::outputs(stream).any(|output| *output == *port_names[*port]);
            let limits = stale_after.map(|stale_after| Limits {
                buffer_bytes: receiver.buffer_bytes,
                is_elastic: receiver.is_elastic,
                spool_bytes: durability::spool_bytes(stream),
                when_full: stream.when_full(),
                sheddable: stale_after.is_some() && pipeline.mode() != pb::Mode::Advise,
            });
            (name, Output { receiver, ports: (0..port_names.len()).filter(is_taken).collect(), limits })
        };
        let receivers = streams().filter(|stream| stream.from == name).filter_map(|stream| {
            neighbour(stream, &stream.to).map(|(name, receiver)| (stream, name, receiver))
        });
        let tells_senders_apart = config.tells_senders_apart();
        let senders = streams().filter(|stream| stream.to == name && tells_senders_apart);
        let written = pipeline.operators.iter().find(|operator| operator.name == name)?;
        let spec = OperatorSpec {
            name: name.clone(),
            uid: deployment.uid.clone(),
            files: written.files.clone(),
            senders: senders.map(|stream| stream.from.clone()).collect(),
            config,
        };
        let inputs: BTreeMap<String, Neighbour> = streams()
            .filter(|stream| stream.to == name)
            .filter_map(|stream| neighbour(stream, &stream.from))
            .chain(partners::senders(deployment, &name))
            .collect();
        // A fleet-wide operator marks from its first instance on, so that no mark changes when a second joins.
        let merges = inputs.len() > 1 || inputs.keys().any(|sender| sender.contains('/'));
        let plan = Plan {
            definition,
            is_on_trial: false,
            is_held: false,
            is_parked: false,
            written_before: None,
            marks_branches: may_have_windows && merges && !spec.config.uses_event_time(),
            role: MoveRole::of(ownership, node)?,
            move_id: ownership.r#move.as_ref().map(|pending| pending.id),
            recovery: ownership.recovery.clone(),
            guarded: guarded.contains(&name),
            written: Arc::new(written.clone()),
            generation: deployment.generation,
            quiesced: deployment.quiesce_round > 0,
            incarnation: ownership.instance,
            epoch: ownership.epoch,
            spec,
            service: ServiceLevel { classifier, ..service.clone() },
            inputs,
            outputs: receivers.chain(partners::receivers(deployment, &name)).map(output).collect(),
            is_first: streams::is_source(&pipeline, &name),
            is_last: streams::is_sink(&pipeline, &name),
            port_names,
        };
        Some((name, plan))
    };
    let mut plans: Vec<_> =
        shape.graph.names.into_iter().zip(configs).zip(shape.classifiers).map(plan).collect();
    Ok(shape.graph.order.iter().rev().filter_map(|index| plans[*index].take()).collect())
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub buffer_bytes: u64,
    pub is_elastic: bool,
    pub spool_bytes: u64,
    pub when_full: pb::WhenFull,
    /// The pipeline's `shedding` covers this lane.
    pub sheddable: bool,
}

/// Returns the agent's memory limit for a worker, or the pipeline's if that is lower.
pub fn memory_limit(most: u64, deployment: &pb::Deployment) -> u64 {
    let asked = deployment.pipeline.as_ref().and_then(|pipeline| pipeline.memory_limit_bytes);
    asked.map_or(most, |asked| most.min(asked as u64))
}
