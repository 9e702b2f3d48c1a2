//! Random faults during moves. `WEIR_CHAOS_SEED` and `WEIR_CHAOS_FAULTS` make another run, or a longer one.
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
    fleet::{Fleet, NODES, SERVICES},
    free_port, ledger, machine, post,
    wan::CONTROL,
};

/// Each with whether it has `failover`.
const PIPELINES: [(&str, bool); 2] = [("waits", false), ("replaces", true)];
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

/// At most two are in force at a time, so that events flow between them. Returns how many of each kind.
fn wreak(fleet: &mut Fleet, seed: u64, faults: u64, in_moves: &AtomicUsize) -> BTreeMap<&'static str, u32> {
    let (mut random, mut tally) = (ChaCha8Rng::seed_from_u64(seed), BTreeMap::new());
    // Each with whether it has to be started again.
    let mut harmed: VecDeque<(&str, bool)> = VecDeque::new();
    for _ in 0..faults {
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
        let service = *whole(&[&SERVICES[..], &[CONTROL; 2]].concat()).choose(&mut random).unwrap();
        if harmed.iter().all(|harmed| harmed.0 != CONTROL) {
            let is_moving = |_: &u8| fleet.weir(&["status"]).json.to_string().contains("\"moving_to\":\"");
            in_moves.fetch_add((0..20).find(is_moving).is_some().into(), Relaxed);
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
fn kills_and_cuts_during_moves_lose_nothing() {
    let _machine = machine();
    let setting = |name, default| std::env::var(name).map_or(default, |value: String| value.parse().unwrap());
    let (seed, faults) = (setting("WEIR_CHAOS_SEED", 1), setting("WEIR_CHAOS_FAULTS", 40));
    let mut fleet = Fleet::running("--lost-after 700ms --moves-per-minute 600");
    let (workspace, stop, in_moves) =
        (&fleet.workspace.clone(), &AtomicBool::new(false), AtomicUsize::new(0));
    let (tally, appended, posted) = thread::scope(|scope| {
        let stop_when_dropped = Stop(stop);
        let appended = scope.spawn(|| feed("file", stop, |_, rows| workspace.append("in.jsonl", rows)));
        let posted = PIPELINES.map(|(name, failover)| {
            let port = free_port();
            workspace.apply(&pipeline(name, failover, port)).ok();
            for (operator, seed) in [("count", seed + 1), ("pass", seed + 2)] {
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
        let repeats = ledger::settle(&input, || fleet.read(&format!("{name}.jsonl")));
        let status = eventually("it is at rest", || {
            Some(fleet.pipeline(name)).filter(|status| {
                status["state"] == "running" && status["operators"][2]["events_in"] == input.len()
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
        let [done, undone, replaced] =
            [count("manual", "done"), count("manual", "failed"), count("node-lost", "done")];
        assert!(done > 0 && (name == "replaces" || replaced == 0), "{done} moves, {replaced} replacements");
        report += &format!(
            "\n  {name}: {} events, none lost, {repeats} repeated; {done} moves, {undone} undone, {replaced} replacements",
            input.len()
        );
    }
    writeln!(std::io::stderr(), "{report}").unwrap();
}
