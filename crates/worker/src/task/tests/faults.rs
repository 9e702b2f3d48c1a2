//! Whatever goes wrong, each sink's file has each event once, with the values that the other sinks have.
//!
//! `WEIR_TEST_SEEDS` sets how many runs there are of each pipeline, and `WEIR_TEST_SEED` picks one.

use std::{collections::BTreeMap, io::Write};

use serde_json::Value;
use weir_model::pipeline::priority::NAMES;

use super::cluster::Cluster;

const ROWS: u64 = 1500;

/// Some seeds have so many long keys that a move takes several rounds, and asks for files.
fn rows(seed: u64, source: &str) -> String {
    let (keys, width) = if seed % 4 == 3 { (499, 400) } else { (23, 1) };
    let row = |i: u64| {
        let priority = NAMES[(i % 5).min(2) as usize];
        format!(
            "{{\"from\":\"{source}\",\"i\":{i},\"k\":\"{:0width$}\",\"p\":\"{priority}\",\"t\":{}}}\n",
            i * 7 % keys,
            1_700_000_000_000 + 10 * i
        )
    };
    (0..ROWS).map(row).collect()
}

fn records(cluster: &Cluster, sink: &str) -> Vec<Value> {
    let parse = |line| {
        serde_json::from_str(line).unwrap_or_else(|_| panic!("seed {}: {sink} has {line:?}", cluster.seed))
    };
    cluster.output(sink).lines().map(parse).collect()
}

/// Runs the operators in `middle` between two sources and two sinks, and checks the records of the first sink.
fn survive(
    name: &str,
    middle: &str,
    streams: &str,
    check: impl Fn(&[Value]) -> Result<(), String>,
) -> BTreeMap<&'static str, u64> {
    let setting = |name| std::env::var(name).ok().map(|value: String| value.parse().unwrap());
    let seeds =
        setting("WEIR_TEST_SEED").map_or(1..=setting("WEIR_TEST_SEEDS").unwrap_or(12), |seed| seed..=seed);
    let mut tally = BTreeMap::new();
    // With this seed, a sender comes back from a checkpoint that has events for an earlier replica of the same name.
    let known = (name == "timers" && seeds == (1..=12)).then_some(68);
    for seed in seeds.chain(known) {
        let priority = if name == "fan-in" && seed % 5 < 3 { "priority: {field: p}, " } else { "" };
        let second = if streams.contains("from: two") {
            "- {name: two, kind: file-source, config: {path: two, format: jsonl, rate: 60}}"
        } else {
            ""
        };
        let streams =
            streams.replace('}', &format!(", buffer: {}}}", ["2MiB", "8KB", "1KB"][seed as usize % 3]));
        let pipeline = format!(
            "name: p\nfailover: {}\nmoves: {}\noperators:
- {{name: one, kind: file-source, {priority}config: {{path: one, format: jsonl, rate: 60}}}}\n{second}\n{middle}
- {{name: left, kind: file-sink, config: {{path: left}}}}
- {{name: right, kind: file-sink, config: {{path: right}}}}\nstreams: [{streams}]",
            seed % 8 < 3,
            if seed % 7 == 0 { "paused" } else { "live" },
        );
        let mut cluster =
            Cluster::new(seed, &pipeline, &["one", "two"].map(|source| (source, rows(seed, source))));
        (cluster.frame_faults, cluster.harm) = ([0.02, 0.0, 0.005][seed as usize / 2 % 3], 0.003);
        cluster.memory_bytes = [u64::MAX, 32 << 10, 4 << 10][seed as usize / 3 % 3];
        cluster.run(2500);
        // A timer is late by as much as some replica's clock has stood still.
        for _ in (0..20).take_while(|_| name == "timers") {
            if check(&records(&cluster, "left")).and(check(&records(&cluster, "right"))).is_err() {
                (0..300).for_each(|_| cluster.tick());
            }
        }
        let [mut left, mut right] = ["left", "right"].map(|sink| records(&cluster, sink));

        let lacks = |own: &[Value], other: &[Value]| {
            let known = std::collections::HashSet::<String>::from_iter(own.iter().map(Value::to_string));
            Vec::from_iter(
                other
                    .iter()
                    .filter(|row| !known.contains(&row.to_string()))
                    .take(5)
                    .map(|row| format!("{} {} {}", row["from"], row["i"], row["n"])),
            )
        };
        assert_eq!(
            [check(&left), check(&right)],
            [Ok(()), Ok(())],
            "seed {seed}: left has {} rows and lacks {:?}; right has {} and lacks {:?}; {:?}",
            left.len(),
            lacks(&left, &right),
            right.len(),
            lacks(&right, &left),
            cluster.tally
        );
        [&mut left, &mut right].into_iter().for_each(|records| records.sort_by_cached_key(Value::to_string));
        assert!(left == right, "seed {seed}: the sinks differ");
        cluster.tally.into_iter().for_each(|(what, times)| *tally.entry(what).or_default() += times);
    }
    let faults = ["workers killed", "power cuts", "nodes cut off", "analyzer outages", "nodes replaced"];
    let faults: u64 = faults.iter().filter_map(|what| tally.get(what)).sum();
    writeln!(std::io::stderr(), "simulation, {name}: {faults} faults, nothing lost or repeated: {tally:?}")
        .unwrap();
    tally
}

fn assert_tried(tally: &BTreeMap<&str, u64>) {
    let kinds = ["workers killed", "power cuts", "moves", "moves undone", "rescales", "fused events"];
    assert!(
        std::env::var("WEIR_TEST_SEED").is_ok() || kinds.iter().all(|what| tally.get(what) > Some(&3)),
        "{tally:?}"
    );
}

/// Each row must be there once, and each key's counts must go from 1 up with no gap. Rows that took the same way must
/// have been counted, and must have arrived, in their order.
fn check_counts(records: &[Value], sources: u64, has_lanes: bool) -> Result<(), String> {
    let (mut last, mut counts) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for record in records {
        let (key, place) = (record["k"].as_str(), (record["i"].as_u64(), record["n"].as_u64()));
        let way = (key, record["from"].as_str(), record["p"].as_str().filter(|_| has_lanes));
        if last.insert(way, place).is_some_and(|before| before.0 >= place.0 || before.1 >= place.1) {
            return Err(format!("{record} is repeated or out of order"));
        }
        counts.entry(key).or_default().extend(place.1);
    }
    counts.values_mut().for_each(|counts| counts.sort());
    match counts.iter().find(|(_, counts)| !counts.iter().copied().eq(1..=counts.len() as u64)) {
        Some((key, counts)) => Err(format!("{key:?} has the counts {counts:?}")),
        None if records.len() as u64 != sources * ROWS => Err(format!("there are {} records", records.len())),
        None => Ok(()),
    }
}

const COUNT_AND_PASS: &str =
    "- {name: count, kind: running-count, replicas: {min: 1, max: 3}, config: {key: k, into: n}}
- {name: pass, kind: range-filter, replicas: {min: 1, max: 2}, config: {ranges: {n: {min: 0}}}}";

#[test]
fn a_chain_counts_each_key_in_order() {
    let streams =
        "{from: one, to: count}, {from: count, to: pass}, {from: count, to: left}, {from: pass, to: right}";
    assert_tried(&survive("chain", COUNT_AND_PASS, streams, |records| check_counts(records, 1, false)));
}

#[test]
fn after_a_fan_in_with_mixed_priorities_no_event_comes_again_with_another_count() {
    let streams = "{from: one, to: count}, {from: two, to: count}, {from: count, to: pass}, {from: count, to: left}, {from: pass, to: right}";
    assert_tried(&survive("fan-in", COUNT_AND_PASS, streams, |records| check_counts(records, 2, true)));
}

#[test]
fn a_timer_that_has_closed_a_window_stays_fired() {
    let window = "- {name: window, kind: time-window, replicas: {min: 1, max: 2}, \
                  config: {key: k, size: 2s, time: t, idle_timeout: 400ms, aggregates: {n: count}}}";
    let outputs = "{from: window, to: left, output: [main, rejected]}, {from: window, to: right, output: [main, rejected]}";
    // A row that comes after the timer is rejected as late.
    let check = |records: &[Value]| match records.iter().map(|record| record["n"].as_u64().unwrap_or(1)).sum()
    {
        ROWS => Ok(()),
        rows => Err(format!("the windows have {rows} rows")),
    };
    assert_tried(&survive("timers", window, &format!("{{from: one, to: window}}, {outputs}"), check));
}
