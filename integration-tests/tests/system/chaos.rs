//! Random faults during moves and rescales. `WEIR_CHAOS_SEED` and `WEIR_CHAOS_FAULTS` make another run, or a longer one.
//!
//! The seed fixes the faults and their timing, but not how processes are scheduled.

use std::{
    collections::{BTreeMap, VecDeque},
    io::Write,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread::{self, sleep},
    time::Duration,
};

use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{
    Workspace, eventually,
    fleet::{ANALYZERS, Fleet, NODES, SERVICES},
    free_port, ledger, machine, post, signal,
    wan::CONTROL,
};

/// Each with whether it has `failover`.
const PIPELINES: [(&str, bool); 3] = [("waits", false), ("replaces", true), ("scales", false)];
const BATCH: usize = 10;

fn pipeline(name: &str, failover: bool, port: u16) -> String {
    format!(
        "name: {name}
mode: advise
failover: {failover}
operators:
  - {{name: file, kind: file-source, pin: edge-1, priority: {{field: priority}}, config: {{path: in.jsonl, follow: true}}}}
  - {{name: http, kind: http-source, pin: edge-2, priority: {{field: priority}}, config: {{listen: '127.0.0.1:{port}'}}}}
  - {{name: count, kind: running-count, config: {{key: sensor, into: n}}}}
  - {{name: pass, kind: range-filter, config: {{ranges: {{n: {{min: 0}}}}}}}}
  - {{name: out, kind: file-sink, pin: cloud-1, id_field: id, config: {{path: {name}.jsonl}}}}
streams:
  - {{from: file, to: count, buffer: 16KiB}}
  - {{from: http, to: count}}
  - {{from: count, to: pass, buffer: 16KiB}}
  - {{from: pass, to: out}}"
    )
}

/// Half of the sensors are seen by both sources, at all priorities.
fn feed(source: &str, stop: &AtomicBool, mut send: impl FnMut(usize, &str)) -> Vec<Value> {
    let mut rows = Vec::new();
    while !stop.load(Relaxed) {
        let first = rows.len();
        rows.extend((first..first + BATCH).map(|row| {
            let priority = ["high", "medium", "low", "low", "medium"][row % 5];
            let sensor = if row % 2 == 0 { format!("shared-{}", row % 7) } else { format!("{source}-{priority}") };
            json!({"row": format!("{source}-{row}"), "sensor": sensor, "source": source, "priority": priority})
        }));
        send(first, &rows[first..].iter().map(|row| format!("{row}\n")).collect::<String>());
        sleep(Duration::from_millis(50));
    }
    rows
}

fn keep_moving(workspace: &Workspace, operator: &str, seed: u64, stop: &AtomicBool) {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    while !stop.load(Relaxed) {
        workspace.weir(&["migrate", operator, "--to", NODES.choose(&mut random).unwrap()]);
        sleep(Duration::from_millis(random.random_range(0..300)));
    }
}

fn keep_scaling(workspace: &Workspace, pipeline: &str, seed: u64, stop: &AtomicBool) {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    while !stop.load(Relaxed) {
        let count = random.random_range(1..=3);
        workspace.apply(&pipeline.replace("name: count,", &format!("name: count, replicas: {count},")));
        let replica = if count == 1 { "scales/count".to_owned() } else { format!("scales/count.1of{count}") };
        workspace.weir(&["migrate", &replica, "--to", NODES.choose(&mut random).unwrap()]);
        sleep(Duration::from_millis(random.random_range(0..300)));
    }
}

/// Kills or freezes the leader or PostgreSQL, for long enough or not quite for the lease to end, and mends that.
fn harm_control_plane(fleet: &mut Fleet, kind: u32, rest: Duration) -> &'static str {
    let leader = fleet.leader()[0];
    let (pid, postgres) = (fleet.pid(leader).into(), fleet.postgres.as_mut().unwrap());
    match kind {
        0 => (postgres.crash(), sleep(rest), postgres.restart(), "PostgreSQL killed").3,
        1 => {
            (postgres.signal(Signal::STOP), sleep(rest), postgres.signal(Signal::CONT), "PostgreSQL frozen").3
        }
        2 => (fleet.crash(leader), sleep(rest), fleet.start(leader), "leaders killed").3,
        _ => (signal(pid, Signal::STOP), sleep(rest), signal(pid, Signal::CONT), "leaders frozen").3,
    }
}

/// At most two are in force at a time, so that events flow between them. Returns how many of each kind.
fn wreak(fleet: &mut Fleet, seed: u64, faults: u64, in_moves: &AtomicUsize) -> BTreeMap<&'static str, u32> {
    let (mut random, mut tally) = (ChaCha8Rng::seed_from_u64(seed), BTreeMap::new());
    // Each with whether it has to be started again.
    let mut harmed: VecDeque<(&str, bool)> = VecDeque::new();
    for number in 0..faults {
        while harmed.len() > random.random_range(0..2)
            && let Some((name, is_down)) = harmed.pop_front()
        {
            if is_down { fleet.start(name) } else { fleet.wan.heal(Some(name)) }
        }
        // Now and then for long enough that connections time out, and nodes are lost.
        let rest = if random.random_bool(0.02) { 12_000 } else { random.random_range(200..1500) };
        let whole = |names: &[&'static str]| -> Vec<&str> {
            names.iter().copied().filter(|name| harmed.iter().all(|harmed| harmed.0 != *name)).collect()
        };
        let [node, other] = whole(&NODES).sample_array(&mut random).unwrap();
        // Of several analyzers, none is harmed here, so that there always is a leader to harm below.
        let services = [&SERVICES[..], &[CONTROL; 2]].concat();
        let services = Vec::from_iter(
            services.into_iter().filter(|own| fleet.postgres.is_none() || !ANALYZERS.contains(own)),
        );
        let service = *whole(&services).choose(&mut random).unwrap();
        if harmed.iter().all(|harmed| harmed.0 != CONTROL) {
            let is_moving = |_: &u8| fleet.weir(&["status"]).json.to_string().contains("\"moving_to\":\"");
            in_moves.fetch_add((0..20).find(is_moving).is_some().into(), Relaxed);
        }
        if fleet.postgres.is_some() && number % 2 == 0 {
            let rest = Duration::from_millis(random.random_range(500..8000));
            *tally.entry(harm_control_plane(fleet, (number / 2 % 4) as u32, rest)).or_default() += 1;
            continue;
        }
        let (kind, harm) = match random.random_range(0..8) {
            0 => ("workers killed", (fleet.kill_workers(node), None).1),
            1 => ("agents killed", (fleet.end(node, Signal::KILL), Some((node, true))).1),
            2 | 3 => ("nodes crashed", (fleet.crash(node), Some((node, true))).1),
            4 => ("services killed", (fleet.crash(service), Some((service, true))).1),
            5 => ("links cut", (fleet.wan.cut(&[node], &[other]), Some((node, false))).1),
            6 => ("control links cut", (fleet.wan.cut(&[node], &[CONTROL]), Some((node, false))).1),
            _ => (
                "nodes cut off",
                (fleet.wan.cut(&[node], &[&whole(&NODES)[..], &[CONTROL]].concat()), Some((node, false))).1,
            ),
        };
        harmed.extend(harm);
        *tally.entry(kind).or_default() += 1;
        sleep(Duration::from_millis(rest));
    }
    tally
}

struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn kills_and_cuts_during_moves_and_rescales_lose_and_repeat_nothing() {
    let _machine = machine();
    run(Fleet::new(), 40);
}

#[test]
fn nor_do_leaders_and_a_postgres_that_die_or_hang() {
    let (_machine, mut fleet) = (machine(), Fleet::new());
    if fleet.use_postgres() {
        run(fleet, 16);
    }
}

fn run(mut fleet: Fleet, usual_faults: u64) {
    let setting = |name, default| std::env::var(name).map_or(default, |value: String| value.parse().unwrap());
    let (seed, faults) = (setting("WEIR_CHAOS_SEED", 1), setting("WEIR_CHAOS_FAULTS", usual_faults));
    for analyzer in ANALYZERS.into_iter().take(if fleet.postgres.is_some() { 2 } else { 1 }) {
        fleet.add_flags(analyzer, "--lost-after 700ms --moves-per-minute 600");
    }
    fleet.start_all();
    let (workspace, stop, in_moves) =
        (&fleet.workspace.clone(), &AtomicBool::new(false), AtomicUsize::new(0));
    let (tally, appended, posted) = thread::scope(|scope| {
        let stop_when_dropped = Stop(stop);
        let appended = scope.spawn(|| feed("file", stop, |_, rows| workspace.append("in.jsonl", rows)));
        let posted = PIPELINES.map(|(name, failover)| {
            let port = free_port();
            workspace.apply(&pipeline(name, failover, port)).ok();
            if name == "scales" {
                scope.spawn(move || keep_scaling(workspace, &pipeline(name, failover, port), seed + 3, stop));
            }
            for (operator, seed) in
                [("count", seed + 1), ("pass", seed + 2)].into_iter().filter(|_| name != "scales")
            {
                scope.spawn(move || keep_moving(workspace, &format!("{name}/{operator}"), seed, stop));
            }
            let send = move |first, rows: &str| {
                let head = format!("POST / HTTP/1.1\r\nIdempotency-Key: {first}");
                eventually("rows are accepted", || {
                    post(&format!("127.0.0.1:{port}"), &head, rows).filter(|status| *status == 202)
                });
            };
            scope.spawn(move || feed("http", stop, send))
        });
        let tally = wreak(&mut fleet, seed, faults, &in_moves);
        drop(stop_when_dropped);
        fleet.wan.heal(None);
        fleet.start_all();
        (tally, appended.join().unwrap(), posted.map(|posted| posted.join().unwrap()))
    });

    let mut report = format!(
        "chaos, seed {seed}: {faults} faults, {in_moves:?} just after a move was seen under way: {tally:?}"
    );
    let decisions = fleet.weir(&["decisions", "--last", "100000"]).ok()["decisions"].clone();
    for ((name, _), posted) in PIPELINES.into_iter().zip(posted) {
        let input = [appended.clone(), posted].concat();
        eprintln!("checking {name}");
        ledger::settle_with(&input, name == "scales", || fleet.read(&format!("{name}.jsonl")));
        let status = eventually("it is at rest", || {
            Some(fleet.pipeline(name)).filter(|status| {
                status["state"] == "running"
                    && status["operators"].as_array().unwrap().last().unwrap()["events_in"] == input.len()
            })
        });
        assert!(
            status["operators"]
                .as_array()
                .unwrap()
                .iter()
                .all(|operator| operator["lost"].as_u64().unwrap_or_default() == 0),
            "{status}"
        );
        let count = |trigger: &str, outcome: &str| {
            let is_such = |decision: &&Value| {
                decision["pipeline"] == name
                    && decision["trigger"] == trigger
                    && decision["outcome"] == outcome
            };
            decisions.as_array().unwrap().iter().filter(is_such).count()
        };
        let [done, undone, replaced, rescales] = [
            count("manual", "done"),
            count("manual", "failed"),
            count("node-lost", "done"),
            count("apply", "done"),
        ];
        assert_eq!(rescales > 0, name == "scales");
        assert!(
            done + rescales > 0 && (name == "replaces" || replaced == 0),
            "{done} moves, {replaced} replacements"
        );
        report += &format!(
            "\n  {name}: {} events, none lost or repeated; {done} moves, {undone} undone, {replaced} replacements, {rescales} rescales",
            input.len()
        );
    }
    // The test runner would hide what is printed in the usual way.
    std::io::stderr().write_all((report + "\n").as_bytes()).unwrap();
}
