//! Tasks on three simulated nodes. Assignments arrive late or are skipped, frames are lost,
//! repeated and overtaken, and moves overlap and are undone at every phase. Nodes crash in the
//! middle of checkpoints, and are replaced while they still run.

use std::collections::{BTreeMap, VecDeque};

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use weir_model::{files::Document, pipeline::priority::Ration};
use weir_operators::{
    CATALOG,
    api::{clock::MILLISECOND, host::Host, paths::PathPolicy},
};
use weir_proto::v1::MovePhase;

use crate::{
    operator::cut::Cut,
    plan::plans,
    task::{CheckpointUrgency, *},
};

const NODES: [&str; 3] = ["a", "b", "c"];
pub const ROWS: usize = 2000;

/// A round has the operators still to be cut, the cuts so far, and their receipts.
type Round = (VecDeque<String>, Vec<(String, Cut)>, Vec<(String, CheckpointAck)>);

#[derive(Default)]
struct Machine {
    /// Each operator comes before those that feed it.
    members: Vec<String>,
    round: Option<Round>,
    disk: pb::Checkpoint,
    copy: pb::Checkpoint,
    /// The machine gets no assignment before this time.
    deaf_until: Nanos,
    replaced_at: u64,
}

pub struct Cluster {
    seed: u64,
    random: ChaCha8Rng,
    pub now: Nanos,
    context: OperatorContext,
    pub deployment: pb::Deployment,
    /// Machines are keyed by node, and tasks by node and operator.
    machines: BTreeMap<String, Machine>,
    pub tasks: BTreeMap<(String, String), Task>,
    /// The key is the sending node and the receiving node.
    links: BTreeMap<(String, String), VecDeque<Envelope>>,
    faults: f64,
    /// These are the chances, in each tick, of a crash and of the replacement of a node.
    pub harm: [f64; 2],
    pub handed_over: u64,
    pub moves: usize,
    pub undone: usize,
    pub crashes: usize,
    pub restored: usize,
}

impl Cluster {
    pub fn new(directory: &std::path::Path, seed: u64, buffer: &str, faults: f64) -> Cluster {
        let rows: String =
            (0..ROWS).map(|i| format!("{{\"i\":{i},\"k\":{},\"v\":{}}}\n", i % 7, i * 31 % 101)).collect();
        std::fs::write(directory.join("in.jsonl"), rows).unwrap();
        let text = format!(
            "name: p
operators:
  - {{name: in, kind: file-source, config: {{path: in.jsonl, rate: 200}}}}
  - {{name: count, kind: running-count, config: {{key: k}}}}
  - {{name: mean, kind: window-average, config: {{key: k, fields: v, size: 3}}}}
  - {{name: counts, kind: file-sink, config: {{path: counts-{seed}}}}}
  - {{name: means, kind: file-sink, config: {{path: means-{seed}}}}}
streams:
  - {{from: in, to: count, buffer: {buffer}}}
  - {{from: count, to: mean, buffer: {buffer}}}
  - {{from: count, to: counts, buffer: {buffer}}}
  - {{from: mean, to: means, buffer: {buffer}}}"
        );
        let pipeline = Document::parse("test", &text).unwrap().pipeline(CATALOG).unwrap();
        let owner = |(operator, node): (&pb::Operator, &&str)| {
            (
                operator.name.clone(),
                pb::Ownership { node: (*node).into(), epoch: 1, instance: 1, ..Default::default() },
            )
        };
        let operators = pipeline.operators.iter().zip(NODES.iter().cycle()).map(owner).collect();
        Cluster {
            random: ChaCha8Rng::seed_from_u64(seed),
            seed,
            now: 0,
            context: OperatorContext::alone(Host {
                paths: PathPolicy { allowed: vec![directory.canonicalize().unwrap()], denied: vec![] },
                scratch: directory.join(format!("scratch-{seed}")),
                ..Host::default()
            }),
            deployment: pb::Deployment {
                pipeline: Some(pipeline),
                operators,
                generation: 1,
                ..Default::default()
            },
            machines: NODES.map(|node| (node.to_owned(), Machine::default())).into(),
            harm: [0.0; 2],
            crashes: 0,
            restored: 0,
            tasks: BTreeMap::new(),
            links: BTreeMap::new(),
            faults,
            handed_over: 0,
            moves: 0,
            undone: 0,
        }
    }

    pub fn assign(&mut self, node: &str) {
        let plans = plans(&self.deployment, node).unwrap();
        self.tasks.retain(|(host, name), _| host != node || plans.iter().any(|(planned, _)| planned == name));
        let (machine, members) =
            (self.machines.get_mut(node).unwrap(), plans.iter().map(|(name, _)| name.clone()).collect());
        if std::mem::replace(&mut machine.members, members) != machine.members {
            machine.round = None;
        }
        let is_starting = self.tasks.keys().all(|(host, _)| host != node);
        for (name, plan) in plans {
            let saved = machine.disk.operators.get(&name).filter(|_| is_starting).cloned();
            match self.tasks.get_mut(&(node.into(), name.clone())) {
                Some(task) => task.converge(plan, self.now),
                None => drop(self.tasks.insert(
                    (node.into(), name.clone()),
                    Task::new(plan, Ok(saved), self.context.clone(), self.now),
                )),
            }
        }
    }

    /// Takes the next step of a move, as the analyzer would, or undoes it.
    pub fn steer(&mut self, name: &str, start_more: bool) {
        let mut ownership = self.deployment.operators[name].clone();
        let generation = self.deployment.generation + 1;
        let Some(mut pending) = ownership.r#move.take() else {
            let to = NODES[self.random.random_range(0..NODES.len())].to_owned();
            let status = self.tasks.get(&(ownership.node.clone(), name.to_owned())).map(Task::status);
            if ownership.recovery.is_some() {
                if status.is_some_and(|status| status.checkpoint_generation >= ownership.epoch) {
                    self.restored += 1;
                    self.commit(name, pb::Ownership { recovery: None, ..ownership });
                }
            } else if start_more && to != ownership.node {
                let (from, phase) = (ownership.node.clone(), MovePhase::Prepare.into());
                ownership.r#move = Some(pb::Move { id: generation, from, to, phase, ..Default::default() });
                self.commit(name, ownership);
            }
            return;
        };
        let target = (pending.to.clone(), name.to_owned());
        let status =
            self.tasks.get(&target).map(Task::status).filter(|status| status.generation >= pending.id);
        let is_safe = |node: &String, generation| {
            let task = self.tasks.get(&(node.clone(), name.to_owned()));
            task.is_some_and(|task| task.status().checkpoint_generation >= generation)
        };
        let (source_remembers, has_arrived) =
            (is_safe(&pending.from, pending.id), is_safe(&pending.to, ownership.epoch));
        match (pending.phase(), status.map(|status| status.state())) {
            (MovePhase::Prepare | MovePhase::Transfer, _) if self.random.random_bool(0.02) => {
                self.undone += 1
            }
            (MovePhase::Prepare, Some(OperatorState::Prepared)) if source_remembers => {
                pending.set_phase(MovePhase::Transfer);
                ownership.r#move = Some(pending);
            }
            (MovePhase::Transfer, Some(OperatorState::Restored)) => {
                pending.set_phase(MovePhase::Committed);
                (ownership.node, ownership.epoch, ownership.r#move) =
                    (pending.to.clone(), generation, Some(pending));
            }
            // The target has lost the snapshot, or is given up though it runs. What it has sent by
            // then may be shed by the old owner, and would count twice.
            (MovePhase::Committed, Some(state))
                if state == OperatorState::Empty
                    || (!self.deployment.shedding && self.random.random_bool(0.02)) =>
            {
                (ownership.node, ownership.epoch) = (pending.from, generation);
                self.undone += 1;
            }
            (MovePhase::Committed, Some(OperatorState::Running)) if has_arrived => self.moves += 1,
            _ => return,
        }
        self.commit(name, ownership);
    }

    fn commit(&mut self, name: &str, ownership: pb::Ownership) {
        self.deployment.generation += 1;
        self.deployment.operators.insert(name.into(), ownership);
    }

    /// Takes one step of a round: it begins the round, cuts an operator, or writes the checkpoint.
    fn checkpoint(&mut self, node: &str) {
        let machine = self.machines.get_mut(node).unwrap();
        let key = |name: &str| (node.to_owned(), name.to_owned());
        let Some((uncut, cuts, receipts)) = &mut machine.round else {
            let need =
                self.tasks.iter().filter(|((host, _), _)| host == node).map(|(_, task)| task.need()).max();
            if need == Some(CheckpointUrgency::Now)
                || (need >= Some(CheckpointUrgency::Soon) && self.random.random_bool(0.05))
            {
                machine.round = Some((machine.members.clone().into(), Default::default(), Vec::new()));
            }
            return;
        };
        if let Some(name) = uncut.pop_front() {
            let cut = self.tasks.get_mut(&key(&name)).unwrap().cut(self.now, false);
            cuts.extend(cut.cut.map(|cut| (name.clone(), cut)));
            return receipts.extend(cut.receipt.map(|receipt| (name, receipt)));
        }
        // Now and then a checkpoint waits for receivers to release what it would otherwise hold.
        if cuts.iter_mut().map(|(_, cut)| cut.catch_up()).sum::<u64>() > 0 && self.random.random_bool(0.7) {
            return;
        }
        let (_, cuts, mut receipts) = machine.round.take().unwrap();
        let operators = cuts.into_iter().map(|(name, cut)| (name, cut.into_snapshot())).collect();
        let checkpoint = pb::Checkpoint { operators, ..Default::default() };
        let oldest = receipts.iter().map(|(_, receipt)| receipt.generation).min();
        let mut recoveries = self.deployment.operators.values().flat_map(|owner| &owner.recovery);
        if recoveries.any(|recovery| recovery.from == node) || oldest < Some(machine.replaced_at) {
            receipts.retain(|(_, receipt)| !receipt.guarded);
        } else {
            machine.copy = checkpoint.clone();
        }
        machine.disk = checkpoint;
        for (name, mut receipt) in receipts {
            receipt.generation = oldest.unwrap();
            self.tasks.get_mut(&key(&name)).unwrap().on_safe(&receipt);
        }
    }

    fn crash(&mut self, node: &str) {
        self.tasks.retain(|(host, _), _| host != node);
        self.links.remove(&(node.into(), node.into()));
        let machine = self.machines.get_mut(node).unwrap();
        (machine.round, machine.members) = (None, Vec::new());
        self.crashes += 1;
    }

    /// Restores a node's operators elsewhere, while it goes on for some time unaware.
    fn replace(&mut self, from: &str) {
        let (owners, machine) = (self.deployment.operators.clone(), self.machines.get_mut(from).unwrap());
        let lost: Vec<&str> =
            ["count", "mean"].into_iter().filter(|name| owners[*name].node == from).collect();
        let is_copied = |name: &&str| {
            machine.copy.operators.get(*name).is_some_and(|copy| copy.epoch == owners[*name].epoch)
        };
        let is_at_rest = owners.values().all(|owner| owner.r#move.is_none() && owner.recovery.is_none());
        if is_at_rest && !lost.is_empty() && lost.iter().all(is_copied) {
            machine.deaf_until = self.now + 2000 * MILLISECOND;
            let (epoch, others) =
                (self.deployment.generation + 1, NODES.into_iter().filter(|node| *node != from));
            machine.replaced_at = epoch;
            for (name, node) in lost.into_iter().zip(others) {
                let recovery =
                    Some(pb::Recovery { from: from.into(), holder: "holder".into(), optional: false });
                self.commit(
                    name,
                    pb::Ownership { node: node.into(), epoch, recovery, ..owners[name].clone() },
                );
            }
        }
    }

    pub fn tick(&mut self) {
        self.now += 10 * MILLISECOND;
        for node in NODES {
            if self.random.random_bool(self.harm[0]) {
                self.crash(node);
            }
            if self.random.random_bool(0.3) && self.machines[node].deaf_until <= self.now {
                self.assign(node);
            }
            self.checkpoint(node);
        }
        if self.random.random_bool(self.harm[1]) {
            let node = NODES[self.random.random_range(0..NODES.len())];
            self.replace(node);
        }
        for ((node, name), task) in &mut self.tasks {
            let mut out = Vec::new();
            let ration = [Ration::Nothing, Ration::Urgent, Ration::All, Ration::All, Ration::All]
                [self.random.random_range(0..5)];
            let holding = self.machines[node].round.as_ref().is_some_and(|(uncut, ..)| uncut.contains(name));
            task.step(
                self.now,
                WorkBudget { ration, events: 256 },
                holding,
                &mut Activity::default(),
                &mut out,
            );
            for Envelope { node: to, frame, events, sent_at, for_copies } in out {
                if for_copies {
                    let data = self.machines[&frame.to].copy.encode_to_vec();
                    let (crc32, total_bytes) = (crc32fast::hash(&data), data.len() as u64);
                    let chunk = pb::Chunk {
                        data: data.into(),
                        crc32,
                        total_bytes,
                        total_crc32: crc32,
                        ..Default::default()
                    };
                    let frame = pb::Frame { body: Some(Body::Chunk(chunk)), ..Default::default() };
                    task.on_frame(Envelope { node: to, frame, events, sent_at, for_copies }, self.now);
                    continue;
                }
                let link = self.links.entry((node.clone(), to)).or_default();
                let copies =
                    if self.random.random_bool(self.faults) { self.random.random_range(0..2) * 2 } else { 1 };
                for _ in 0..copies {
                    let place = if self.random.random_bool(self.faults) { 0 } else { link.len() };
                    link.insert(
                        place,
                        Envelope {
                            node: node.clone(),
                            frame: frame.clone(),
                            events: events.clone(),
                            sent_at,
                            for_copies,
                        },
                    );
                }
            }
        }
        self.hand_over();
        for ((_, to), link) in &mut self.links {
            for arrived in link.drain(..self.random.random_range(0..=link.len())) {
                self.tasks
                    .get_mut(&(to.clone(), arrived.frame.to.clone()))
                    .into_iter()
                    .zip([arrived])
                    .for_each(|(task, arrived)| task.on_frame(arrived, self.now));
            }
        }
    }

    /// Fuses neighbours on one node, but only now and then, as when one of them is having its turn.
    fn hand_over(&mut self) {
        let streams = self.deployment.pipeline.iter().flat_map(|pipeline| &pipeline.streams);
        for (stream, node) in streams.flat_map(|stream| NODES.map(|node| (stream, node))) {
            let [from, to] = [&stream.from, &stream.to].map(|name| (node.to_owned(), name.clone()));
            let Some(mut sender) = self.random.random_bool(0.6).then(|| self.tasks.remove(&from)).flatten()
            else {
                continue;
            };
            let holding =
                self.machines[node].round.as_ref().is_some_and(|(uncut, ..)| uncut.contains(&from.1));
            self.handed_over +=
                self.tasks.get_mut(&to).map_or(0, |receiver| sender.hand_over(receiver, holding).events);
            self.tasks.insert(from, sender);
        }
    }

    pub fn written(&self, sink: &str) -> usize {
        let task = self.tasks.iter().find(|((_, name), _)| name == sink);
        task.and_then(|(_, task)| task.levels(self.now)?.0.totals)
            .map_or(0, |totals| totals.events_in as usize)
    }

    pub fn run(&mut self, moving: bool) {
        for tick in 0..20_000 {
            self.harm = self.harm.map(|chance| if tick < 2000 { chance } else { 0.0 });
            self.tick();
            // Nodes are replaced only between moves.
            let moves_now = moving && tick < 2000 && (self.harm[1] == 0.0 || tick % 200 < 20);
            ["count", "mean"].into_iter().for_each(|name| self.steer(name, moves_now));
            if self.written("counts") >= ROWS && self.written("means") >= ROWS / 21 * 7 {
                return;
            }
        }
        let describe =
            |(key, task): (_, &Task)| format!("{key:?}: {:?}, {:?}\n", task.status(), task.levels(self.now));
        panic!("seed {} stalled:\n{}", self.seed, self.tasks.iter().map(describe).collect::<String>());
    }
}
