//! Operators that share a thread and a queue give what they would give alone, and rest when they are idle.

use std::{collections::HashMap, fs, panic::AssertUnwindSafe, process::Command, time::Duration};

use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::harness::{Cluster, Workspace, chain, eventually, machine, readings, skip};

/// A step is an operator's settings, and a plain function that does the same and shares no code with Weir.
type Step = (String, Box<dyn FnMut(Value) -> Option<Value>>);

fn step(random: &mut ChaCha8Rng) -> Step {
    let [from, into] = [(); 2].map(|()| *["a", "b", "c"].choose(random).unwrap());
    let (constant, number) = (random.random_range(2..9), move |row: &Value| row[from].as_i64().unwrap());
    let set = move |mut row: Value, value: i64| {
        row[into] = value.into();
        Some(row)
    };
    match random.random_range(0..5) {
        0 => (
            format!(
                "kind: filter, config: {{expression: \"{from} % {constant} != 0 || key.endsWith('1')\"}}"
            ),
            Box::new(move |row| {
                (number(&row) % constant != 0 || row["key"].as_str().unwrap().ends_with('1')).then_some(row)
            }),
        ),
        1 => (
            format!("kind: map, config: {{set: {{{into}: '({from} * {constant} - row) % 1000'}}}}"),
            Box::new(move |row| {
                let value = (number(&row) * constant - row["row"].as_i64().unwrap()) % 1000;
                set(row, value)
            }),
        ),
        // A list is beyond compiled expressions, so this goes through the interpreter.
        2 => (
            format!("kind: map, config: {{set: {{{into}: '[{from}, {constant}][row % 2]'}}}}"),
            Box::new(move |row| {
                let value = if row["row"].as_i64().unwrap() % 2 == 0 { number(&row) } else { constant };
                set(row, value)
            }),
        ),
        3 => (
            format!("kind: range-filter, config: {{ranges: {{{from}: {{min: -{constant}00}}}}}}"),
            Box::new(move |row| (number(&row) >= -100 * constant).then_some(row)),
        ),
        _ => {
            let mut counts = HashMap::new();
            let count = move |row: Value| {
                let count =
                    *counts.entry(row["key"].to_string()).and_modify(|count| *count += 1).or_insert(1);
                set(row, count)
            };
            (format!("kind: running-count, config: {{key: key, into: {into}}}"), Box::new(count))
        }
    }
}

#[test]
fn generated_pipelines_give_what_a_plain_evaluator_gives() {
    let _machine = machine();
    check_generated_pipelines(&Cluster::start());
}

pub fn check_generated_pipelines(cluster: &Workspace) {
    for seed in 1..=std::env::var("WEIR_TEST_SEEDS").map_or(8, |seeds| seeds.parse().unwrap()) {
        let (mut random, name) = (ChaCha8Rng::seed_from_u64(seed), format!("p{seed}"));
        let row = |row: usize| {
            let [a, b, c] = [(); 3].map(|()| random.random_range(-999..999));
            let note = "é\"x".repeat(random.random_range(0..2) * random.random_range(0..12));
            json!({"row": row, "key": format!("k{}", random.random_range(0..40)), "a": a, "note": note, "b": b, "c": c})
        };
        let mut rows: Vec<Value> = (0..3000).map(row).collect();
        cluster.write(&format!("{name}.in"), &rows.iter().map(|row| format!("{row}\n")).collect::<String>());
        let (mut node, mut operators) =
            ("edge-1", vec![format!("in, pin: edge-1, kind: file-source, config: {{path: {name}.in}}")]);
        for index in 0..random.random_range(2..8) {
            let (settings, evaluate) = step(&mut random);
            node = [node, node, node, "edge-2", "cloud-1"].choose(&mut random).unwrap();
            operators.push(format!("step-{index}, pin: {node}, {settings}"));
            rows = rows.into_iter().filter_map(evaluate).collect();
        }
        operators.push(format!("out, pin: {node}, kind: file-sink, config: {{path: {name}.out}}"));
        let pipeline = chain(
            &name,
            "checkpoint_interval: 100ms",
            &operators.iter().map(String::as_str).collect::<Vec<_>>(),
        );
        let pipeline =
            pipeline.replace("to: step-1}", ["to: step-1}", "to: step-1, buffer: 1KB}"][seed as usize % 2]);
        cluster.apply(&pipeline).ok();
        assert!(rows.len() > 100, "seed {seed} tests too little");
        cluster.wait_for_lines(&format!("{name}.out"), rows.len());
        let expected: String = rows.iter().map(|row| format!("{row}\n")).collect();
        assert!(cluster.read(&format!("{name}.out")) == expected, "seed {seed}:\n{pipeline}");
        cluster.weir(&["delete", &name]).ok();
    }
}

#[test]
fn an_idle_worker_is_not_woken_and_still_notices_its_next_row() {
    let _machine = machine();
    if cfg!(not(target_os = "linux")) {
        return skip("it needs Linux");
    }
    let cluster = Cluster::start();
    fs::create_dir(cluster.path("days")).unwrap();
    cluster.write("in.jsonl", &readings(3, 2));
    cluster.write("days/1.jsonl", &readings(2, 2));
    let operators = [
        "in, pin: edge-1, kind: file-source, config: {path: in.jsonl, follow: true}",
        "more, pin: edge-1, kind: file-source, config: {path: 'days/*.jsonl', follow: true}",
        "count, pin: edge-1, kind: running-count, config: {key: sensor, into: n}",
        "out, pin: edge-1, kind: file-sink, config: {path: p.jsonl}",
    ];
    cluster.apply(&chain("p", "", &operators).replace("from: in, to: more", "from: in, to: count")).ok();
    cluster.wait_for_events("p", "out", 5);
    let pid = cluster.pipeline("p")["workers"][0]["pid"].as_u64().unwrap();
    let switches = || {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let statuses: String =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok()).collect();
        statuses.lines().filter(|line| line.contains("ctxt_switches")).collect::<String>()
    };
    // Agents report every second here, so this spans several reports.
    eventually("the worker sleeps on", || {
        let before = switches();
        std::thread::sleep(Duration::from_secs(4));
        (!before.is_empty() && switches() == before).then_some(())
    });
    assert_eq!(cluster.pipeline("p")["offered_per_second"], 0.0);
    cluster.append("in.jsonl", &readings(3, 2));
    cluster.wait_for_events("p", "out", 8);
    cluster.append("days/1.jsonl", &readings(1, 2));
    cluster.wait_for_events("p", "out", 9);
    std::thread::sleep(Duration::from_secs(1));
    cluster.write("days/2.jsonl", &readings(1, 2));
    cluster.wait_for_events("p", "out", 10);
}

#[test]
fn a_sleeping_source_notices_a_disk_that_is_mounted_over_its_file() {
    let _machine = machine();
    if cfg!(not(target_os = "linux")) || !rustix::process::geteuid().is_root() {
        return skip("it needs root on Linux, to mount a directory");
    }
    let cluster = Cluster::start();
    for (directory, rows) in [("data", 2), ("disk", 5)] {
        fs::create_dir(cluster.path(directory)).unwrap();
        cluster.write(&format!("{directory}/in.jsonl"), &readings(rows, rows));
    }
    let operators = [
        "in, pin: edge-1, kind: file-source, config: {path: data/in.jsonl, follow: true}",
        "out, pin: edge-1, kind: file-sink, config: {path: p.jsonl}",
    ];
    cluster.apply(&chain("p", "", &operators)).ok();
    cluster.wait_for_lines("p.jsonl", 2);
    // By then its last checkpoint is long done, and nothing else gives it a turn.
    std::thread::sleep(Duration::from_secs(5));
    let data = cluster.path("data");
    assert!(
        Command::new("mount").arg("--bind").args([&cluster.path("disk"), &data]).status().unwrap().success()
    );
    let read = std::panic::catch_unwind(AssertUnwindSafe(|| cluster.wait_for_lines("p.jsonl", 7)));
    Command::new("umount").arg("--lazy").arg(data).status().unwrap();
    read.unwrap();
}
