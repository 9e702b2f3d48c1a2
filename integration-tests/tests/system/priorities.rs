//! Priorities and shedding, under loads that a link or a limit cannot carry.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::harness::{Cluster, eventually, machine, whole_machine};

const ROWS: usize = 1000;
const BY_FIELD: &str = "priority: {field: level}";

/// One row in twenty is urgent.
fn write_input(cluster: &Cluster) {
    let row = |row: usize| {
        let (level, heat) = if row % 20 == 7 { ("high", 90) } else { ("low", 20) };
        format!("{{\"row\":{row},\"level\":\"{level}\",\"heat\":{heat}}}\n")
    };
    cluster.write("in.jsonl", &(0..ROWS).map(row).collect::<String>());
}

/// Reads on edge-1, and on cloud-1 counts by level in each of `stages` operators.
fn pipeline(name: &str, settings: &str, (rule, source): (&str, &str), stages: usize) -> String {
    let names: Vec<String> = (0..stages).map(|stage| format!("count-{stage}")).collect();
    let counts: String = names
        .iter()
        .map(|name| {
            format!(
                "  - {{name: {name}, kind: running-count, pin: cloud-1, config: {{key: level, into: n}}}}\n"
            )
        })
        .collect();
    let chain = [&["in".to_owned()], &names[..], &["out".to_owned()]].concat();
    let streams: String = chain
        .windows(2)
        .map(|ends| format!("  - {{from: {}, to: {}, buffer: 32KiB}}\n", ends[0], ends[1]))
        .collect();
    format!(
        "name: {name}
{settings}
operators:
  - {{name: in, kind: file-source, pin: edge-1, {rule}, config: {{path: in.jsonl, loop: true, {source}}}}}
{counts}  - {{name: out, kind: file-sink, pin: cloud-1, config: {{path: {name}.jsonl}}}}
streams:
{streams}"
    )
}

/// The rows in an output, by level.
fn rows(cluster: &Cluster, name: &str) -> BTreeMap<String, Vec<u64>> {
    let mut rows: BTreeMap<String, Vec<u64>> = BTreeMap::new();
    for line in cluster.read(&format!("{name}.jsonl")).lines() {
        let record: Value = serde_json::from_str(line).unwrap();
        rows.entry(record["level"].as_str().unwrap().to_owned())
            .or_default()
            .push(record["row"].as_u64().unwrap());
    }
    rows
}

/// The p95 of high priority, at the first moment at which that of low is beyond four seconds.
fn urgent_ms_once_far_behind(cluster: &Cluster, name: &str) -> f64 {
    eventually("the pipeline is far behind", || {
        let p95 = &cluster.pipeline(name)["latency"]["p95_ms_by_priority"];
        p95["high"].as_f64().filter(|_| p95["low"].as_f64() > Some(4000.0))
    })
}

#[test]
fn urgent_events_pass_a_full_link_and_a_held_source_unless_the_scheduler_is_fifo() {
    let _machine = whole_machine();
    let cluster = Cluster::with_link("latency: 5ms, bandwidth: 300Kbps");
    write_input(&cluster);
    let source = ("priority: {expression: \"heat > 80 ? 'high' : 'low'\"}", "rate: 1500, limit: 20000");
    cluster.apply(&pipeline("lanes", "mode: advise", source, 1)).ok();
    assert!(urgent_ms_once_far_behind(&cluster, "lanes") < 2000.0);
    cluster.wait_for_lines("lanes.jsonl", 20_000);
    let due = |urgent: bool| {
        (0..20_000).filter(|row| (row % 20 == 7) == urgent).map(|row| row % ROWS as u64).collect::<Vec<_>>()
    };
    assert!(
        rows(&cluster, "lanes") == [("high".to_owned(), due(true)), ("low".to_owned(), due(false))].into()
    );

    cluster.apply(&pipeline("plain", "mode: advise\nscheduler: fifo", source, 1)).ok();
    assert!(urgent_ms_once_far_behind(&cluster, "plain") > 3000.0);
}

#[test]
fn under_half_the_cpu_it_needs_a_pipeline_serves_urgent_first_and_then_sheds_and_counts_and_says_why() {
    let _machine = whole_machine();
    let cluster = Cluster::with_link("latency: 1ms, bandwidth: 1Gbps");
    write_input(&cluster);
    let apply = |millicores: u64, more: &str, source: &str| {
        let settings = format!(
            "slo: {{p95: 2s, high: 1s}}\ncpu_limit: {{min: {millicores}m, max: {millicores}m}}\n{more}"
        );
        cluster.apply(&pipeline("p", &settings, (BY_FIELD, source), 12)).ok();
    };
    // Costs fall as batches grow, so the limit is lowered until the load is too much for it.
    let mut limit = 2000;
    apply(limit, "", "rate: 4000");
    eventually("it serves about half of its load", || {
        let status = cluster.pipeline("p");
        let worker = status["workers"].as_array()?.iter().find(|worker| worker["node"] == "cloud-1")?.clone();
        let served = status["operators"][13]["processed_per_second"].as_f64().filter(|rate| *rate > 0.0)?;
        worker["mean_limit_millicores"].as_f64().filter(|mean| (mean - limit as f64).abs() < 1.0)?;
        if served > 2800.0 {
            // An interval that it ran for only in part understates its use.
            limit = ((worker["used_millicores"].as_f64()? * 0.7) as u64).max(limit / 2);
            apply(limit, "", "rate: 4000");
        }
        let low_ms = status["latency"]["p95_ms_by_priority"]["low"].as_f64()?;
        (served <= 2800.0 && low_ms > 4000.0).then_some(())
    });
    assert!(urgent_ms_once_far_behind(&cluster, "p") < 2000.0);
    let finding =
        eventually("it says why", || Some(cluster.pipeline("p")["finding"].clone()).filter(Value::is_object));
    assert_eq!(finding["kind"], "limit-too-low", "{finding}");
    assert!(cluster.decisions().iter().all(|decision| decision["shedding"].is_null()));

    apply(limit, "shedding: true", "rate: 4000");
    let read = eventually("it sheds, and still serves more than the urgent events", || {
        let status = cluster.pipeline("p");
        let relieved = status["shed_per_second"].as_f64() > Some(0.0)
            && status["latency"]["p95_ms_by_priority"]["low"].as_f64()? < 3000.0
            && status["operators"][13]["processed_per_second"].as_f64()? > 400.0;
        status["operators"][0]["events_in"].as_u64().filter(|_| relieved)
    });
    let total = (read / 1000 + 20) * 1000;
    apply(limit, "shedding: true", &format!("rate: 4000, limit: {total}"));
    let status = eventually("it has ended", || {
        Some(cluster.pipeline("p"))
            .filter(|status| status["shedding"] == false && status["operators"][0]["finished"] == true)
    });
    let shed = |priority: &str| {
        status["operators"]
            .as_array()
            .unwrap()
            .iter()
            .map(|operator| operator["shed"][priority].as_u64().unwrap())
            .sum::<u64>()
    };
    let delivered = rows(&cluster, "p");
    assert_eq!((delivered["high"].len() as u64, shed("high")), (total / 20, 0));
    assert!(shed("low") > 0 && delivered["low"].len() as u64 + shed("low") == total / 20 * 19, "{status:#}");
    eventually("its finding has cleared", || cluster.pipeline("p")["finding"].is_null().then_some(()));
}

#[test]
fn a_micro_batch_is_sorted_and_the_last_is_not_held_for_ever() {
    let _machine = machine();
    let cluster = Cluster::start();
    write_input(&cluster);
    cluster.apply(&pipeline("p", "scheduler: micro-batch:10", (BY_FIELD, "limit: 28"), 1)).ok();
    cluster.wait_for_lines("p.jsonl", 28);
    let order: Vec<u64> = cluster
        .read("p.jsonl")
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["row"].as_u64().unwrap())
        .collect();
    assert_eq!(order, [7].into_iter().chain(0..7).chain(8..20).chain([27]).chain(20..27).collect::<Vec<_>>());
}

#[test]
fn a_window_is_as_urgent_as_its_most_urgent_reading_and_each_sink_reports_its_own_latency() {
    let _machine = machine();
    let cluster = Cluster::start();
    // The urgent reading comes first, and the one that closes the window is not.
    cluster.write("in.jsonl", "{\"k\":1,\"v\":1,\"level\":\"HIGH\"}\n{\"k\":1,\"v\":3,\"level\":\"odd\"}\n");
    let text = "name: p
slo: {p95: 1s}
operators:
  - {name: in, kind: file-source, pin: edge-1, priority: {field: level}, config: {path: in.jsonl, loop: true, rate: 20}}
  - {name: mean, kind: window-average, config: {key: k, fields: v, size: 2}}
  - {name: means, kind: file-sink, pin: cloud-1, slo: {high: 300ms}, config: {path: means}}
  - {name: raw, kind: file-sink, pin: edge-1, config: {path: raw}}
streams: [{from: in, to: mean}, {from: mean, to: means}, {from: in, to: raw}]";
    cluster.apply(text).ok();
    let (status, cells) = eventually("all have reported", || {
        let status = cluster.pipeline("p");
        let cell = |cell: &Value| {
            format!(
                "{} {} {}",
                cell["sink"].as_str().unwrap(),
                cell["priority"].as_str().unwrap(),
                cell["slo_p95_ms"]
            )
        };
        let cells: Vec<String> =
            status["latency"]["by_sink_and_priority"].as_array()?.iter().map(cell).collect();
        let has_counted = status["operators"][0]["unclassified"].as_u64() > Some(0);
        (cells.len() >= 3 && has_counted).then_some((status, cells))
    });
    assert_eq!(cells, ["means high 300.0", "raw high 1000.0", "raw medium 1000.0"]);
    assert_eq!(status["operators"][0]["rejected"], 0);

    cluster.apply(&text.replace("{field: level}", "{expression: 'v >'}")).fails(2, "pipeline.yaml:4:");
    cluster
        .apply(&text.replace("slo: {p95: 1s}", "scheduler: fifo\nshedding: true"))
        .fails(2, "only the `priority` scheduler");
}
