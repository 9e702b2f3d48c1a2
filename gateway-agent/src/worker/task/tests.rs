//! Tasks on three simulated nodes. Assignments arrive late or are skipped, frames are lost,
//! repeated and overtaken, and moves overlap and are undone at every phase.

use std::collections::{BTreeMap, VecDeque};

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use weir_model::{
    files::Document,
    priority::{NAMES, Ration},
};
use weir_proto::v1::MovePhase;

use super::*;
use crate::{clock::MILLISECOND, host::Host, paths::PathPolicy, worker::plan::plans};

const NODES: [&str; 3] = ["a", "b", "c"];
const ROWS: usize = 2000;

struct Cluster {
    random: ChaCha8Rng,
    now: Nanos,
    around: Surroundings,
    deployment: pb::Deployment,
    /// By node and operator.
    tasks: BTreeMap<(String, String), Task>,
    /// By sender and receiver.
    links: BTreeMap<(String, String), VecDeque<Addressed>>,
    faults: f64,
    moves: usize,
    undone: usize,
}

impl Cluster {
    fn new(directory: &std::path::Path, seed: u64, buffer: &str, faults: f64) -> Cluster {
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
        let pipeline = Document::parse("test", &text).unwrap().pipeline().unwrap();
        let owner = |(operator, node): (&pb::Operator, &&str)| {
            (
                operator.name.clone(),
                pb::Ownership { node: (*node).into(), epoch: 1, instance: 1, ..Default::default() },
            )
        };
        let operators = pipeline.operators.iter().zip(NODES.iter().cycle()).map(owner).collect();
        Cluster {
            random: ChaCha8Rng::seed_from_u64(seed),
            now: 0,
            around: Surroundings::alone(Host {
                paths: PathPolicy { allowed: vec![directory.canonicalize().unwrap()], denied: vec![] },
                ..Host::default()
            }),
            deployment: pb::Deployment {
                pipeline: Some(pipeline),
                operators,
                generation: 1,
                ..Default::default()
            },
            tasks: BTreeMap::new(),
            links: BTreeMap::new(),
            faults,
            moves: 0,
            undone: 0,
        }
    }

    fn assign(&mut self, node: &str) {
        let plans = plans(&self.deployment, node).unwrap();
        self.tasks.retain(|(host, name), _| host != node || plans.contains_key(name));
        for (name, plan) in plans {
            match self.tasks.get_mut(&(node.into(), name.clone())) {
                Some(task) => task.converge(plan, self.now),
                None => drop(self.tasks.insert(
                    (node.into(), name.clone()),
                    Task::new(plan, None, self.around.clone(), self.now),
                )),
            }
        }
    }

    /// Takes the next step of a move, as the analyzer would, or undoes it.
    fn steer(&mut self, name: &str, start_more: bool) {
        let mut ownership = self.deployment.operators[name].clone();
        let generation = self.deployment.generation + 1;
        let Some(mut pending) = ownership.r#move.take() else {
            let to = NODES[self.random.random_range(0..NODES.len())].to_owned();
            if start_more && to != ownership.node {
                let (from, phase) = (ownership.node.clone(), MovePhase::Prepare.into());
                ownership.r#move = Some(pb::Move { id: generation, from, to, phase, ..Default::default() });
                self.commit(name, ownership);
            }
            return;
        };
        let target = (pending.to.clone(), name.to_owned());
        let status =
            self.tasks.get(&target).map(Task::status).filter(|status| status.generation >= pending.id);
        match (pending.phase(), status.map(|status| status.state())) {
            (MovePhase::Prepare | MovePhase::Transfer, _) if self.random.random_bool(0.02) => {
                self.undone += 1
            }
            (MovePhase::Prepare, Some(OperatorState::Prepared)) => {
                pending.set_phase(MovePhase::Transfer);
                ownership.r#move = Some(pending);
            }
            (MovePhase::Transfer, Some(OperatorState::Restored)) => {
                pending.set_phase(MovePhase::Committed);
                (ownership.node, ownership.epoch, ownership.r#move) =
                    (pending.to.clone(), generation, Some(pending));
            }
            // The target's worker dies, before or after it started.
            (MovePhase::Committed, Some(OperatorState::Restored | OperatorState::Running))
                if self.random.random_bool(0.05) =>
            {
                return drop(self.tasks.remove(&target));
            }
            (MovePhase::Committed, Some(OperatorState::Empty)) => {
                (ownership.node, ownership.epoch) = (pending.from, generation);
                self.undone += 1;
            }
            (MovePhase::Committed, Some(OperatorState::Running)) => self.moves += 1,
            _ => return,
        }
        self.commit(name, ownership);
    }

    fn commit(&mut self, name: &str, ownership: pb::Ownership) {
        self.deployment.generation += 1;
        self.deployment.operators.insert(name.into(), ownership);
    }

    fn tick(&mut self) {
        self.now += 10 * MILLISECOND;
        for node in NODES {
            if self.random.random_bool(0.3) {
                self.assign(node);
            }
        }
        for ((node, _), task) in &mut self.tasks {
            let mut out = Vec::new();
            let ration = [Ration::Nothing, Ration::Urgent, Ration::All, Ration::All, Ration::All]
                [self.random.random_range(0..5)];
            task.step(self.now, Allowance { ration, events: 256 }, &mut Activity::default(), &mut out);
            for Addressed { node: to, frame, sent_at } in out {
                let link = self.links.entry((node.clone(), to)).or_default();
                let copies =
                    if self.random.random_bool(self.faults) { self.random.random_range(0..2) * 2 } else { 1 };
                for _ in 0..copies {
                    let place = if self.random.random_bool(self.faults) { 0 } else { link.len() };
                    link.insert(place, Addressed { node: node.clone(), frame: frame.clone(), sent_at });
                }
            }
        }
        for ((_, to), link) in &mut self.links {
            for arrived in link.drain(..self.random.random_range(0..=link.len())) {
                self.tasks
                    .get_mut(&(to.clone(), arrived.frame.to.clone()))
                    .into_iter()
                    .zip([arrived])
                    .for_each(|(task, arrived)| task.on_frame(arrived));
            }
        }
    }

    fn written(&self, sink: &str) -> usize {
        let task = self.tasks.iter().find(|((_, name), _)| name == sink);
        task.and_then(|(_, task)| task.levels(self.now)?.0.totals)
            .map_or(0, |totals| totals.events_in as usize)
    }

    fn run(&mut self, moving: bool) {
        for tick in 0..100_000 {
            self.tick();
            ["count", "mean"].into_iter().for_each(|name| self.steer(name, moving && tick < 2000));
            if self.written("counts") >= ROWS && self.written("means") >= ROWS / 21 * 7 {
                return;
            }
        }
        let describe =
            |(key, task): (_, &Task)| format!("{key:?}: {:?}, {:?}\n", task.status(), task.levels(self.now));
        panic!("the pipeline stalled:\n{}", self.tasks.iter().map(describe).collect::<String>());
    }
}

#[test]
fn no_order_of_moves_and_faults_changes_the_output() {
    let directory = tempfile::tempdir().unwrap();
    let output = |seed| {
        ["counts", "means"]
            .map(|sink| std::fs::read_to_string(directory.path().join(format!("{sink}-{seed}"))).unwrap())
    };
    Cluster::new(directory.path(), 0, "2MiB", 0.0).run(false);
    assert_eq!(output(0)[0].lines().last(), Some(r#"{"i":1999,"k":4,"v":56,"count":286}"#));

    let (mut moves, mut undone) = (0, 0);
    for seed in 1..=24 {
        let buffer = ["2MiB", "2KB", "1"][seed as usize % 3];
        let mut cluster = Cluster::new(directory.path(), seed, buffer, [0.0, 0.02][seed as usize % 2]);
        cluster.run(true);
        assert!(output(seed) == output(0), "seed {seed}");
        (moves, undone) = (moves + cluster.moves, undone + cluster.undone);
    }
    assert!(moves > 500 && undone > 100, "{moves} moves and {undone} undone");
}

#[test]
fn with_priorities_moves_and_faults_keep_each_lane_whole_and_in_order() {
    let directory = tempfile::tempdir().unwrap();
    for seed in 1..=12 {
        let mut cluster = Cluster::new(directory.path(), seed, ["2KB", "1"][seed as usize % 2], 0.02);
        let rule = Some(pb::priority_rule::Rule::Field("p".into()));
        cluster.deployment.pipeline.as_mut().unwrap().operators[0].priority = Some(pb::PriorityRule { rule });
        // A key has one priority, so its counts do not depend on how lanes interleave.
        let row =
            |i: usize| format!("{{\"i\":{i},\"k\":{},\"v\":1,\"p\":\"{}\"}}", i % 7, NAMES[(i % 7).min(2)]);
        std::fs::write(
            directory.path().join("in.jsonl"),
            (0..ROWS).map(|i| row(i) + "\n").collect::<String>(),
        )
        .unwrap();
        cluster.run(true);
        let output = std::fs::read_to_string(directory.path().join(format!("counts-{seed}"))).unwrap();
        let expected: Vec<String> =
            (0..ROWS).map(|i| row(i).replace('}', &format!(",\"count\":{}}}", i / 7 + 1))).collect();
        for name in NAMES {
            assert!(
                output
                    .lines()
                    .filter(|line| line.contains(name))
                    .eq(expected.iter().filter(|line| line.contains(name))),
                "seed {seed}, {name}"
            );
        }
        assert!(cluster.moves > 5 && !output.lines().eq(&expected), "seed {seed} tested nothing");
    }
}

#[test]
fn what_is_not_delivered_under_shedding_is_counted_whatever_moves() {
    let directory = tempfile::tempdir().unwrap();
    for seed in 1..=12 {
        let mut cluster = Cluster::new(directory.path(), seed, ["2KB", "1"][seed as usize % 2], 0.02);
        let pipeline = cluster.deployment.pipeline.as_mut().unwrap();
        pipeline.shedding =
            Some(pb::Shedding { up_to: pb::Priority::Medium.into(), older_than_seconds: Some(0.1) });
        pipeline.operators.retain(|operator| !operator.name.starts_with("mean"));
        pipeline.streams.retain(|stream| !stream.to.starts_with("mean"));
        cluster.deployment.shedding = true;
        let is_empty = |cluster: &Cluster| {
            let levels: Vec<_> = cluster.tasks.values().filter_map(|task| task.levels(cluster.now)).collect();
            levels.iter().any(|(levels, _)| levels.finished)
                && cluster.tasks.values().all(|task| task.instance.as_ref().is_some_and(Instance::is_idle))
        };
        for tick in 0..100_000 {
            cluster.tick();
            cluster.steer("count", tick < 2000);
            if tick > 3000 && is_empty(&cluster) {
                break;
            }
        }
        let totals = cluster.tasks.values().filter_map(|task| task.levels(cluster.now)?.0.totals);
        let shed = totals.flat_map(|totals| totals.shed).sum::<u64>() as usize;
        assert!(
            shed > 0 && shed + cluster.written("counts") == ROWS,
            "seed {seed}: {shed} and {}",
            cluster.written("counts")
        );
    }
}

#[test]
fn a_key_is_not_idle_while_the_sources_are_paused() {
    let directory = tempfile::tempdir().unwrap();
    let mut cluster = Cluster::new(directory.path(), 0, "2MiB", 0.0);
    let text = "name: p
operators:
  - {name: in, kind: file-source, config: {path: in.jsonl, rate: 200}}
  - {name: count, kind: time-window, config: {size: 1h, time: i, idle_timeout: 1s, aggregates: {n: count}}}
  - {name: counts, kind: file-sink, config: {path: out}}
streams: [{from: in, to: count}, {from: count, to: counts}]";
    cluster.deployment.pipeline = Some(Document::parse("test", text).unwrap().pipeline().unwrap());
    for (round, ticks) in [(0, 200), (1, 500), (0, 1200)] {
        cluster.deployment.quiesce_round = round;
        (0..ticks).for_each(|_| cluster.tick());
        // The window hears of the change first.
        cluster.deployment.quiesce_round = 0;
        cluster.assign("b");
        let window = cluster.tasks.get_mut(&("b".into(), "count".into())).unwrap();
        window.step(
            cluster.now,
            Allowance { ration: Ration::All, events: 9 },
            &mut Activity::default(),
            &mut Vec::new(),
        );
    }
    let output = std::fs::read_to_string(directory.path().join("out")).unwrap();
    assert_eq!(output, "{\"window_start\":0,\"window_end\":3600000,\"n\":2000}\n");
}

#[test]
fn a_stalled_sink_holds_the_source_back() {
    let directory = tempfile::tempdir().unwrap();
    let mut cluster = Cluster::new(directory.path(), 0, "1KB", 0.0);
    cluster.deployment.operators.get_mut("counts").unwrap().node = "nowhere".into();
    (0..500).for_each(|_| cluster.tick());
    let (levels, overdue) = cluster.tasks[&("a".into(), "in".into())].levels(cluster.now).unwrap();
    // Five buffers of about a dozen events each lie between the source and the sink.
    assert!((1..80).contains(&levels.totals.unwrap().events_in));
    assert!(overdue.unwrap() > 900);
}
