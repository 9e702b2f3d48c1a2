//! The operator library, routes, dead letters and watching, through a running cluster.

use std::{
    io::{BufRead, BufReader},
    thread,
};

use serde_json::{Value, json};

use crate::harness::{Cluster, Process, counts_pipeline, eventually, machine, program, readings};

/// Each takes the source's rows, and has a sink of its own.
const STATEFUL: [(&str, &str); 7] = [
    (
        "count-window",
        "{key: sensor, size: 100, slide: 20, aggregates: {m: mean(value), s: stddev(value), l: last(row)}}",
    ),
    (
        "time-window",
        "{key: sensor, time: row, size: 500ms, slide: 100ms, allowed_lateness: 30ms, idle_timeout: 1h, aggregates: {n: count, top: max(value)}}",
    ),
    ("interpolate", "{key: sensor, fields: [gappy]}"),
    ("kalman", "{key: sensor, field: value}"),
    ("sliding-regression", "{key: sensor, field: value, horizon: 1}"),
    ("distinct-count", "{field: row}"),
    ("join", "{key: row, within: 1h}"),
];

fn all_stateful(name: &str, source: &str) -> String {
    let mut operators = format!(
        "  - {{name: in, kind: file-source, pin: edge-1, config: {{path: in.jsonl, {source}}}}}
  - {{name: gaps, kind: map, config: {{set: {{gappy: 'row % 3 == 0 ? null : value'}}}}}}
  - {{name: twice, kind: map, pin: cloud-1, config: {{set: {{twice: value * 2}}}}}}\n"
    );
    let mut streams =
        "  - {from: in, to: gaps}\n  - {from: in, to: twice}\n  - {from: twice, to: join}\n".to_owned();
    for (kind, config) in STATEFUL {
        operators += &format!("  - {{name: {kind}, kind: {kind}, config: {config}}}\n");
        operators += &format!(
            "  - {{name: {kind}-out, kind: file-sink, pin: edge-1, config: {{path: {name}/{kind}}}}}\n"
        );
        streams += &format!("  - {{from: gaps, to: {kind}}}\n  - {{from: {kind}, to: {kind}-out}}\n");
    }
    format!(
        "name: {name}\nmode: advise\ncpu_limit: {{min: 500m}}\noperators:\n{operators}streams:\n{streams}"
    )
}

#[test]
fn every_stateful_operator_gives_the_output_of_an_unmoved_run() {
    let _machine = machine();
    let cluster = Cluster::start();
    let rows = readings(4000, 5);
    cluster.write("in.jsonl", "");
    cluster.apply(&all_stateful("moved", "follow: true")).ok();
    let rows: Vec<&str> = rows.split_inclusive('\n').collect();
    for (some, node) in rows.chunks(857).zip(["cloud-1", "edge-2", "edge-1", "edge-2", "cloud-1"]) {
        cluster.append("in.jsonl", &some.concat());
        thread::scope(|scope| {
            for (kind, _) in STATEFUL {
                let cluster = &cluster;
                scope.spawn(move || cluster.weir(&["migrate", &format!("moved/{kind}"), "--to", node]).ok());
            }
        });
    }
    cluster.apply(&all_stateful("unmoved", "")).ok();
    for ((kind, _), lines) in STATEFUL.into_iter().zip([180, 195, 4000, 4000, 3955, 4000, 4000]) {
        let [moved, unmoved] =
            ["moved", "unmoved"].map(|name| cluster.records(&format!("{name}/{kind}"), lines));
        assert!(moved == unmoved && moved.len() == lines, "{kind}: {} and {}", moved.len(), unmoved.len());
    }
}

#[test]
fn timers_move_and_a_new_revision_keeps_what_did_not_change() {
    let _machine = machine();
    let cluster = Cluster::start();
    let pipeline = |limit: u32, idle: &str| {
        format!(
            "name: p
mode: advise
operators:
  - {{name: in, kind: file-source, pin: edge-1, config: {{path: in.csv, follow: true}}}}
  - {{name: sort, kind: route, config: {{routes: {{hot: t > {limit}}}}}}}
  - {{name: window, kind: time-window, config: {{size: 1h, idle_timeout: {idle}, aggregates: {{total: sum(t)}}}}}}
  - {{name: hot, kind: file-sink, pin: edge-1, config: {{path: hot.csv, columns: [t]}}}}
  - {{name: totals, kind: file-sink, pin: cloud-1, config: {{path: totals}}}}
  - {{name: bad, kind: file-sink, pin: cloud-1, config: {{path: bad}}}}
dead_letters: bad
streams: [{{from: in, to: sort}}, {{from: sort, to: hot, output: hot}}, {{from: sort, to: window}}, {{from: window, to: totals}}]"
        )
    };
    assert!(
        cluster.apply(&pipeline(50, "1h")).ok()["warnings"][0]
            .as_str()
            .unwrap()
            .contains("does not exist yet")
    );
    cluster.append("in.csv", "timestamp;t\n0;1,5\n0;60\n0;warm\n0;1;2\n");
    let letters = cluster.records("bad", 2);
    assert!(letters.contains(&json!({"operator": "in", "reason": "in.csv:5: the row has 3 cells and the header 2, with ';' as the `separator`", "text": "0;1;2"})));
    assert!(letters.iter().any(
        |letter| letter["operator"] == "sort" && letter["record"] == json!({"timestamp": 0, "t": "warm"})
    ));
    cluster.weir(&["migrate", "p/window", "--to", "edge-2"]).ok();

    let updated = cluster.apply(&pipeline(70, "1h")).ok();
    assert!(
        updated["placement"]["window"] == "edge-2" && updated["reset_operators"] == json!([]),
        "{updated}"
    );
    cluster.append("in.csv", "0;60\n0;80\n");
    cluster.wait_for_lines("hot.csv", 3);
    assert_eq!((cluster.read("hot.csv").as_str(), cluster.read("totals").as_str()), ("t\n60\n80\n", ""));
    let status = eventually("shares are measured", || {
        Some(cluster.pipeline("p")).filter(|status| status["operators"][2]["events_in"] == 2)
    });
    assert_eq!(status["operators"][1]["rejected"], 1);

    // No event comes after this move: only a timer that came along can close the window.
    cluster.apply(&pipeline(70, "8s")).ok();
    cluster.weir(&["migrate", "p/window", "--to", "cloud-1"]).ok();
    assert_eq!(
        cluster.records("totals", 1),
        [json!({"window_start": 0, "window_end": 3_600_000, "total": 61.5})]
    );
}

#[test]
fn the_loop_moves_a_route_by_what_each_stream_carries_and_leaves_dead_letters_out() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(997, 10));
    let pipeline = "name: p
objective: {wan: 1}
operators:
  - {name: in, kind: file-source, pin: edge-1, config: {path: in.jsonl, loop: true, rate: 1000}}
  - {name: sort, kind: route, config: {routes: {rare: value < 20}}}
  - {name: far, kind: file-sink, pin: cloud-1, config: {path: far}}
  - {name: bad, kind: file-sink, pin: cloud-1, config: {path: bad}}
dead_letters: bad
placement: {sort: cloud-1}
streams: [{from: in, to: sort}, {from: sort, to: far, output: rare}]";
    cluster.apply(pipeline).ok();
    let status = eventually("the route is at the edge", || {
        Some(cluster.pipeline("p")).filter(|status| {
            status["placement"]["sort"] != "cloud-1"
                && status["operators"][2]["offered_per_second"].is_number()
        })
    });
    assert!(status["operators"][2]["offered_per_second"].as_f64().unwrap() < 100.0, "{status:#}");
}

#[test]
fn tail_follows_an_operator_through_a_move_and_ends_with_the_pipeline() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(1000, 1));
    cluster.apply(&counts_pipeline("p", "loop: true, rate: 200")).ok();
    cluster.weir(&["tail", "p/cont"]).fails(2, "did you mean `count`");
    cluster.weir(&["tail", "p/count", "--output", "hot"]).fails(2, "no output of `count`");
    let shown = cluster.weir(&["tail", "p/out", "-n", "2"]).ok();
    assert!(
        shown["events"][1]["node"] == "cloud-1" && shown["events"][1]["record"]["sensor"] == "s0",
        "{shown}"
    );

    let mut tail = Process::spawn(program("weir").args(["tail", "p/count", "--server", &cluster.server]));
    let lines = BufReader::new(tail.0.stdout.take().unwrap()).lines();
    let mut counts =
        lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap()["n"].as_u64().unwrap());
    counts.next().unwrap();
    cluster.weir(&["migrate", "p/count", "--to", "edge-2"]).ok();
    let later = cluster.lines_of("p.jsonl") as u64 + 100;
    assert!(counts.any(|count| count > later));
    cluster.weir(&["delete", "p"]).ok();
    counts.for_each(drop);
    assert!(tail.0.wait().unwrap().success());

    cluster.apply(&(counts_pipeline("fast", "loop: true, rate: 5000") + "cpu_limit: {min: 500m}")).ok();
    let shown = cluster.weir(&["tail", "fast/count", "-n", "2500"]).ok();
    let [first, last] = [0, 2499].map(|index| shown["events"][index]["record"]["n"].as_u64().unwrap());
    assert!(
        shown["skipped"].as_u64().unwrap() > 0 && last - first == 2499 + shown["skipped"].as_u64().unwrap()
    );
}
