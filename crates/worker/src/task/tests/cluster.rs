//! Workers on three simulated nodes, and a fourth that holds their copies. Assignments arrive late or are skipped, and
//! frames are lost, repeated and overtaken. Workers are killed, nodes lose their power or their links, and some are
//! replaced while they still run.

use std::{
    collections::{BTreeMap, VecDeque},
    path::PathBuf,
};

use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use weir_model::files::Document;
use weir_operators::{
    CATALOG,
    api::{
        clock::SECOND,
        host::{Boot, Host},
        paths::PathPolicy,
    },
};

use super::{disk::SimulatedDisk, worker::Worker};
use crate::{CopyStore, task::*};

pub const NODES: [&str; 3] = ["a", "b", "c"];
pub const HOLDER: &str = "holder";

pub struct Machine {
    directory: PathBuf,
    disk: SimulatedDisk,
    boots: u32,
    worker: Option<Worker>,
    assigned: Option<pb::Deployment>,
    /// This is what the analyzer has last heard of its operators.
    pub reported: BTreeMap<String, pb::OperatorStatus>,
    /// It gets no assignment before the first time, and no frame before the second.
    pub deaf_until: Nanos,
    pub cut_until: Nanos,
}

pub struct Cluster {
    pub seed: u64,
    pub random: ChaCha8Rng,
    pub now: Nanos,
    directory: tempfile::TempDir,
    pub deployment: pb::Deployment,
    pub machines: BTreeMap<&'static str, Machine>,
    pub copies: CopyStore,
    /// The key is the sending node and the receiving node.
    links: BTreeMap<(String, String), VecDeque<Envelope>>,
    /// These are the chance that a frame goes astray, and that of a fault on each node in a tick.
    pub frame_faults: f64,
    pub harm: f64,
    /// So little memory makes a store merge all the time.
    pub memory_bytes: u64,
    pub analyzer_down_until: Nanos,
    pub tally: BTreeMap<&'static str, u64>,
}

impl Cluster {
    /// Every node has the files in `inputs`. Operators are dealt out to the nodes in turn.
    pub fn new(seed: u64, pipeline: &str, inputs: &[(&str, String)]) -> Cluster {
        crate::id::seed(seed);
        let directory = tempfile::tempdir().unwrap();
        let machine = |(node, number): (&'static str, u64)| {
            let directory = directory.path().canonicalize().unwrap().join(node);
            ["worker", "data"].iter().for_each(|own| std::fs::create_dir_all(directory.join(own)).unwrap());
            inputs
                .iter()
                .for_each(|(name, text)| std::fs::write(directory.join("data").join(name), text).unwrap());
            let disk = SimulatedDisk::new(&directory, 4 * seed + number);
            let (worker, assigned, reported) = Default::default();
            (
                node,
                Machine {
                    directory,
                    disk,
                    boots: 0,
                    worker,
                    assigned,
                    reported,
                    deaf_until: 0,
                    cut_until: 0,
                },
            )
        };
        let machines: BTreeMap<_, _> = NODES.into_iter().chain([HOLDER]).zip(0..).map(machine).collect();
        let pipeline = Document::parse("test", pipeline).unwrap().pipeline(CATALOG).unwrap();
        let owner = |(operator, node): (&pb::Operator, &&str)| {
            (
                operator.name.clone(),
                pb::Ownership {
                    node: (*node).into(),
                    epoch: 1,
                    instance: 1,
                    copied: true,
                    ..Default::default()
                },
            )
        };
        let deployment = pb::Deployment {
            uid: "u".into(),
            operators: pipeline.operators.iter().zip(NODES.iter().cycle()).map(owner).collect(),
            pipeline: Some(pipeline),
            copy_holders: NODES.map(|node| (node.into(), HOLDER.into())).into(),
            generation: 1,
            ..Default::default()
        };
        Cluster {
            seed,
            random: ChaCha8Rng::seed_from_u64(seed),
            now: 0,
            directory,
            deployment,
            copies: machines[HOLDER].copy_store(),
            machines,
            links: BTreeMap::new(),
            frame_faults: 0.0,
            harm: 0.0,
            memory_bytes: u64::MAX,
            analyzer_down_until: 0,
            tally: BTreeMap::new(),
        }
    }

    pub fn count(&mut self, what: &'static str, times: u64) {
        *self.tally.entry(what).or_default() += times;
    }

    pub fn pipeline(&mut self) -> &mut pb::Pipeline {
        self.deployment.pipeline.as_mut().unwrap()
    }

    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.machines.values().flat_map(|machine| &machine.worker).flat_map(|worker| worker.tasks.values())
    }

    pub fn task(&mut self, name: &str) -> &mut Task {
        let machine = self.machines.get_mut(self.deployment.operators[name].node.as_str()).unwrap();
        machine.worker.as_mut().unwrap().tasks.get_mut(name).unwrap()
    }

    pub fn totals(&self) -> impl Iterator<Item = pb::OperatorTotals> {
        self.tasks().filter_map(|task| task.levels(self.now)?.0.totals)
    }

    /// Reads the file that has the sink's name.
    pub fn output(&self, sink: &str) -> String {
        let path = self.directory.path().join(&self.deployment.operators[sink].node).join("data").join(sink);
        String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into()
    }

    pub fn assign(&mut self, node: &str) {
        let machine = self.machines.get_mut(node).unwrap();
        machine.assigned = Some(self.deployment.clone());
        machine.converge(node, self.memory_bytes, self.now);
    }

    fn harm(&mut self, node: &'static str) {
        let (machine, later) =
            (self.machines.get_mut(node).unwrap(), self.now + self.random.random_range(0..7 * SECOND));
        let kind = match self.random.random_range(0..20) {
            0..6 if node != HOLDER => ("workers killed", machine.worker = None, machine.reported.clear()).0,
            6 => ("nodes cut off", machine.cut_until = later).0,
            7 => ("analyzer outages", self.analyzer_down_until = later).0,
            8..11 => return self.replace(node),
            _ => return machine.disk.cut_power(*[0, 0, 1, 1, 2, 3, 5].choose(&mut self.random).unwrap()),
        };
        self.count(kind, 1);
    }

    fn reboot(&mut self, node: &'static str) {
        let machine = self.machines.get_mut(node).unwrap();
        if machine.disk.has_failed() {
            (machine.worker, machine.reported, machine.boots) = (None, BTreeMap::new(), machine.boots + 1);
            machine.disk.power_on();
            if node == HOLDER {
                self.copies = machine.copy_store();
            }
            self.count("power cuts", 1);
        }
    }

    pub fn tick(&mut self) {
        self.now += 10 * MILLISECOND;
        for node in NODES.into_iter().chain([HOLDER]) {
            if self.random.random_bool(self.harm) {
                self.harm(node);
            }
            self.reboot(node);
        }
        self.copies.assign(self.duties());
        for node in NODES {
            let machine = self.machines.get_mut(node).unwrap();
            let is_heard =
                machine.deaf_until.max(machine.cut_until).max(self.analyzer_down_until) <= self.now;
            if machine.worker.is_none() {
                self.links.remove(&(node.into(), node.into()));
            }
            if is_heard && machine.assigned.as_ref() != Some(&self.deployment) && self.random.random_bool(0.3)
            {
                machine.assigned = Some(self.deployment.clone());
                machine.converge(node, self.memory_bytes, self.now);
            } else if machine.worker.is_none() && self.random.random_bool(0.3) {
                machine.converge(node, self.memory_bytes, self.now);
            }
            let Some(worker) = &mut machine.worker else { continue };
            let (out, handed_over) = worker.step(self.now, &mut self.random);
            if is_heard && !machine.disk.has_failed() && self.random.random_bool(0.5) {
                machine.reported =
                    worker.tasks.iter().map(|(name, task)| (name.clone(), task.status())).collect();
            }
            out.into_iter().for_each(|envelope| self.send(node, envelope));
            self.count("fused events", handed_over);
        }
        let mut arrived = Vec::new();
        for ((_, to), link) in &mut self.links {
            arrived.extend(
                link.drain(..self.random.random_range(0..=link.len())).map(|envelope| (to.clone(), envelope)),
            );
        }
        for (to, envelope) in arrived {
            match self.machines.get_mut(to.as_str()) {
                Some(_) if envelope.for_copies => self.answer(envelope),
                Some(Machine { worker: Some(worker), .. }) => worker.deliver(envelope, self.now),
                _ => {}
            }
        }
    }

    fn answer(&mut self, Envelope { node, frame, .. }: Envelope) {
        let to = frame.from.clone();
        for body in self.copies.answer("u", &node, frame, self.now).unwrap_or_default() {
            let frame = pb::Frame { to: to.clone(), body: Some(body), ..Default::default() };
            self.send(
                HOLDER,
                Envelope { node: node.clone(), frame, sent_at: self.now, ..Default::default() },
            );
        }
    }

    fn send(&mut self, from: &str, mut envelope: Envelope) {
        let to = std::mem::replace(&mut envelope.node, from.into());
        let is_cut = |node: &str| self.machines.get(node).is_none_or(|machine| machine.cut_until > self.now);
        if self.machines[from].disk.has_failed() || (from != to && (is_cut(from) || is_cut(&to))) {
            return;
        }
        let link = self.links.entry((from.into(), to)).or_default();
        let copies =
            if self.random.random_bool(self.frame_faults) { self.random.random_range(0..2) * 2 } else { 1 };
        for _ in 0..copies {
            let place = if self.random.random_bool(self.frame_faults) { 0 } else { link.len() };
            link.insert(place, envelope.clone());
        }
    }

    /// Runs with faults and changes for a while, and then until every event has been handled.
    pub fn run(&mut self, ticks: u32) {
        for tick in 0..ticks + 30_000 {
            self.harm = if tick < ticks { self.harm } else { 0.0 };
            self.tick();
            self.steer(tick < ticks);
            if tick >= ticks && tick % 50 == 0 && self.is_done() {
                return assert!(
                    self.totals().all(|totals| totals.lost == 0),
                    "seed {} lost events",
                    self.seed
                );
            }
        }
        let describe = |task: &Task| {
            let levels = task
                .levels(self.now)
                .map(|(own, _)| (own.backlog_events, own.totals.map(|totals| totals.events_in)));
            format!("{} on {}: {:?}, {levels:?}\n", task.name, task.context.node, task.status())
        };
        panic!(
            "seed {} stalled:\n{}{:?}",
            self.seed,
            self.tasks().map(describe).collect::<String>(),
            self.deployment.operators
        );
    }

    fn is_done(&mut self) -> bool {
        let is_empty = |task: &Task| {
            let is_finished =
                task.levels(self.now).is_some_and(|(levels, _)| levels.finished || !task.is_source());
            is_finished
                && task.plan.generation == self.deployment.generation
                && task.running.as_ref().is_some_and(RunningOperator::is_idle)
        };
        let is_up = self.machines.values().all(|machine| !machine.disk.has_failed());
        is_up
            && self.tasks().filter(|task| is_empty(task)).count() == self.deployment.operators.len()
            && self.is_at_rest()
    }
}

impl Machine {
    fn copy_store(&self) -> CopyStore {
        CopyStore::new(self.directory.join("copies"), self.disk.disk())
    }

    fn converge(&mut self, node: &str, memory_bytes: u64, now: Nanos) {
        let Some(assigned) = &self.assigned else { return };
        let host = Host {
            paths: PathPolicy { allowed: vec![self.directory.join("data")], denied: vec![] },
            scratch: self.directory.join("worker"),
            disk: self.disk.disk(),
            boot: Boot { id: self.boots.to_string(), time: None },
            ..Host::default()
        };
        self.worker.get_or_insert_with(|| Worker::start(node, host, memory_bytes)).assign(assigned, now);
    }
}
