//! What a deployment asks of each operator on one node.

pub mod order;
pub mod partners;
mod roles;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use order::{Hold, Order};
pub use roles::{MoveRole, Rescale, Side};
use weir_model::{
    Problems,
    catalog::Role,
    pipeline::{
        self, DEFAULT_BUFFER_BYTES, durability, lending,
        priority::{self, Classifier, RANKS, Scheduler},
        replicas::{self, Division},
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
use weir_proto::v1 as pb;

/// Within a node there is no round trip to cover, and events that wait in short queues are still in the
/// CPU's cache when their turn comes. Priorities and shedding need long ones, to have something to choose from.
const LOCAL_BUFFER_BYTES: f64 = (256 << 10) as f64;
/// A fused stream does not even wait for credit.
const FUSED_BUFFER_BYTES: f64 = (64 << 10) as f64;
/// Output that is held back waits for a sync or a checkpoint, and those are this share of its objective apart, within
/// these bounds. More of them would wear the disk, but while an operator changes owners they decide the pause.
const HOLD_SHARE: f64 = 0.1;
const HOLD_SECONDS: (f64, f64) = (0.002, 0.1);
const HOLD_SECONDS_IN_A_MOVE: f64 = 0.02;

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
    pub is_moved_live: bool,
    pub rescale: Option<Rescale>,
    /// If it may have several replicas, this says how its events are divided among them.
    pub division: Option<Division>,
    pub order: Order,
    pub recovery: Option<pb::Recovery>,
    /// The operator could be restored from its copy, so its checkpoint is safe only once it is copied.
    pub guarded: bool,
    /// Sources read nothing, and timers wait.
    pub quiesced: bool,
    /// A user holds the sources, and all else goes on.
    pub is_paused: bool,
    /// These are the nested fields that the operator reads.
    pub paths: Vec<String>,
    /// This is a hash of the pipeline.
    pub definition: u64,
    /// An update is on trial until it is known to start. Meanwhile an operator that it changes is held and
    /// handles nothing, and one that it removes is parked with its state.
    pub is_on_trial: bool,
    pub is_held: bool,
    pub is_parked: bool,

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
    /// For each lane, this is how often a sync may be made to let its held events go.
    pub hold_interval: [Nanos; RANKS],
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
    pub hold: Option<Hold>,
    /// The receiver is one of several replicas, and takes only its own keys.
    pub division: Option<Division>,
    pub side: Option<Side>,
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
        self.recall(&known.node, known.epoch);
        (&self.node, self.epoch) != (&known.node, known.epoch)
    }

    /// Goes back to what frames have shown of a move that the assignment still has as under way.
    pub fn recall(&mut self, node: &str, epoch: u64) {
        if self.speakers.len() > 1 && self.speakers.iter().any(|speaker| speaker == node) {
            self.follow(node, epoch);
        }
    }

    /// Returns what a checkpoint must keep for [`Neighbour::recall`]. Without it, a restart on an old assignment would
    /// listen to an owner that has been replaced.
    pub fn heard(&self) -> (String, u64) {
        if self.speakers.len() > 1 { (self.node.clone(), self.epoch) } else { Default::default() }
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
    }
    let generation = deployment.generation;
    let park = |(name, old)| {
        (name, Plan { generation, role: MoveRole::Parked, is_on_trial: true, is_parked: true, ..old })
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
    let rescale = Rescale::of(&pipeline);
    let side_of = |name: &str| rescale.as_ref()?.side_of(name);
    let neighbour = |stream: &pb::Stream, name: &String| {
        let [from, to, own] = [&stream.from, &stream.to, name].map(|name| deployment.operators.get(name));
        let (from, to) = (from?, to?);
        let is_short = from.node == to.node && !sorts_or_sheds;
        let at_rest = [from, to].iter().all(|end| end.r#move.is_none() && end.recovery.is_none())
            && [&stream.from, &stream.to].iter().all(|end| side_of(end).is_none());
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
    let is_here =
        |name: &str| deployment.operators.get(name).is_some_and(|own| MoveRole::of(own, node).is_some());
    let orders = order::rules(&pipeline, &shape, is_here);
    let divisions = divisions(&pipeline, &shape);
    let is_changing = replicas::rescale(&pipeline).is_some()
        || deployment.operators.values().any(|owner| owner.r#move.is_some());
    let longest_hold = if is_changing { HOLD_SECONDS_IN_A_MOVE } else { HOLD_SECONDS.1 };
    let lane_objective = |lane| {
        if priority::uses_lanes(&pipeline) { tightest(lane) } else { slo::range(&objectives, |_, _| true).0 }
    };
    let service = ServiceLevel {
        hold_interval: std::array::from_fn(|lane| {
            clock::nanos((HOLD_SHARE * lane_objective(lane)).clamp(HOLD_SECONDS.0, longest_hold))
        }),
        scheduler: Scheduler::of(&pipeline),
        classifier: None,
        source_tick: clock::nanos(slo::gather_seconds(&objectives)),
        endangered_after: std::array::from_fn(|priority| clock::nanos(lending::DANGER * tightest(priority))),
        staleness: stale_after.map(|seconds| {
            let age = clock::nanos(seconds.filter(|_| deployment.shedding)?);
            // An event can wait up to twice `wait` at each input, so all inputs together add about `age`.
            Some(Staleness { age, wait: age / (2 * pipeline.operators.len().max(1)) as Nanos })
        }),
    };
    let plan = |((name, config), classifier): ((String, Config), Option<Classifier>)| {
        let (ownership, order) = (deployment.operators.get(&name)?, orders[shape.graph.find(&name)?]);
        let role = MoveRole::of(ownership, node)?;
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
            let settings =
                shape.graph.find(&name).map(|index| &shape.configs[index]).filter(|_| receiver.shares_fate);
            let hold = match settings {
                Some(settings) if settings.is_transactional() => Some(Hold::Written),
                Some(settings) if settings.role() != Role::Sink => None,
                _ => Some(Hold::Synced),
            };
            let (hold, side) = (hold.filter(|_| order.is_uncertain), side_of(&name));
            let (operator, _, count) = replicas::parse(&name);
            let division = divisions.get(operator).filter(|_| count > 1).cloned();
            let ports = (0..port_names.len()).filter(is_taken).collect();
            (name, Output { receiver, ports, limits, hold, division, side })
        };
        let receivers = streams().filter(|stream| stream.from == name).filter_map(|stream| {
            neighbour(stream, &stream.to).map(|(name, receiver)| (stream, name, receiver))
        });
        let tells_senders_apart = config.tells_senders_apart();
        let (operator, undivided) = (replicas::operator_of(&name), replicas::undivided(&pipeline));
        let senders = undivided.streams.iter().filter(|stream| stream.to == operator && tells_senders_apart);
        let written = pipeline.operators.iter().find(|operator| operator.name == name)?;
        let spec = OperatorSpec {
            name: name.clone(),
            pipeline: pipeline.name.clone(),
            uid: deployment.uid.clone(),
            incarnation: ownership.instance,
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

            marks_branches: may_have_windows && merges && !spec.config.uses_event_time(),
            role,
            is_moved_live: pipeline.move_mode() != pb::MoveMode::Paused,
            rescale: rescale.as_ref().map(|rescale| rescale.seen_by(&name, deployment)),
            division: divisions.get(operator).cloned(),
            order,
            recovery: ownership.recovery.clone(),
            guarded: guarded.contains(&name),
            written: Arc::new(written.clone()),
            generation: deployment.generation,
            quiesced: deployment.quiesce_round > 0,
            is_paused: deployment.paused,
            paths: spec.config.settings().paths(),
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
    let mut plans: Vec<_> = shape
        .graph
        .names
        .iter()
        .cloned()
        .zip(configs)
        .zip(shape.classifiers.iter().cloned())
        .map(plan)
        .collect();
    Ok(shape.graph.order.iter().rev().filter_map(|index| plans[*index].take()).collect())
}

/// Returns the division of each operator that may have several replicas, or has.
fn divisions(pipeline: &pb::Pipeline, shape: &pipeline::CheckedPipeline) -> BTreeMap<String, Division> {
    let mut divisions = BTreeMap::new();
    for (index, operator) in pipeline.operators.iter().enumerate().take(shape.configs.len()) {
        let (name, _, count) = replicas::parse(&operator.name);
        if count > 1 || *replicas::bounds(operator).end() > 1 {
            divisions.entry(name.to_owned()).or_insert_with(|| replicas::division(pipeline, shape, index));
        }
    }
    divisions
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
