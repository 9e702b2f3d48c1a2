//! Operators that run as several replicas.

use serde_json::{Value, json};

use crate::harness::{
    Cluster, Workspace, chain, counts_pipeline, eventually, ledger, machine, readings, whole_machine,
    with_ids,
};

#[test]
fn changing_the_number_under_load_keeps_each_key_in_order_and_its_count() {
    let _machine = machine();
    let cluster = Cluster::start();
    let input = readings(40_000, 3000);

    let pipeline = |replicas: &str| {
        with_ids(&counts_pipeline("p", "rate: 3000"))
            .replace("name: count,", &format!("name: count, {replicas}"))
    };
    cluster.write("in.jsonl", &input);
    let steps = [
        ("replicas: 2,", 2),
        ("replicas: 5,", 5),
        ("replicas: {min: 1, max: 3},", 3),
        ("", 1),
        ("replicas: 4,", 4),
    ];
    for (replicas, count) in steps {
        let applied = cluster.apply(&pipeline(replicas)).ok();
        assert_eq!(
            cluster.pipeline("p")["replicas"],
            json!({"in": 1, "count": count, "out": 1}),
            "{applied}"
        );
        cluster.wait_for_lines("p.jsonl", 40_000.min(cluster.lines_of("p.jsonl") + 2000));
    }
    cluster.weir(&["migrate", "p/count", "--to", "cloud-1"]).fails(1, "such as `count.1of4`");
    cluster.weir(&["migrate", "p/count.2of4", "--to", "cloud-1"]).ok();
    assert_eq!(cluster.weir(&["release", "p/count"]).ok()["was_held"], true);
    ledger::settle_with(&ledger::parse(&input), true, || cluster.read("p.jsonl"));
    assert_eq!(cluster.weir(&["state", "p/count"]).ok()["keys"], 3000);
    cluster.assert_replayed();
    cluster
        .apply(&pipeline("replicas: 4,").replace("key: sensor", "key: value"))
        .fails(1, "cannot keep the state of `count`;");
}

/// Its program takes 10 ms for each record, and so handles 100 a second.
fn slow_pipeline(rate: u32, key: &str) -> String {
    let operators: [&str; 3] = [
        &format!("in, kind: file-source, pin: edge-1, config: {{path: in.jsonl, loop: true, rate: {rate}}}"),
        &format!(
            "slow, kind: external, replicas: {{min: 1, max: 6}}, allow: [edge], \
             config: {{command: [test-operator], files: [data], {key} settings: {{sleep: 0.01}}}}"
        ),
        "out, kind: file-sink, pin: edge-1, config: {path: out.jsonl}",
    ];
    chain("p", "slo: {p95: 500ms}", &operators).replace("mode: advise", "")
}

#[test]
fn the_loop_adds_replicas_in_one_step_and_removes_them_when_load_falls() {
    let _machine = whole_machine();
    let cluster = Cluster::with_program(Workspace::new(), |_| {});
    cluster.write("in.jsonl", &readings(500, 500));
    let has_scaled = |decision: &Value| decision["outcome"] == "done" && decision["replicas"].is_object();
    cluster.apply(&slow_pipeline(220, "key: sensor,")).ok();
    let up = cluster.decision_when("it has more replicas", has_scaled)["replicas"].clone();
    assert!(up["from"] == 1 && (4..=5).contains(&up["to"].as_u64().unwrap()), "{up}");
    eventually("it is on time", || (cluster.pipeline("p")["late"] == false).then_some(()));
    cluster.apply(&slow_pipeline(20, "key: sensor,")).ok();
    cluster.decision_when("it has one again", |decision| {
        has_scaled(decision) && decision["replicas"]["to"] == 1
    });
    let mut counts = std::collections::HashMap::new();
    for record in cluster.records("out.jsonl", 1) {
        assert_eq!(
            record["n"],
            *counts.entry(record["sensor"].to_string()).and_modify(|n| *n += 1).or_insert(1)
        );
    }
    cluster.assert_replayed();
}

#[test]
fn one_hot_key_is_named_as_the_reason_why_replicas_cannot_help() {
    let _machine = whole_machine();
    let cluster = Cluster::with_program(Workspace::new(), |_| {});
    cluster.write("in.jsonl", &(readings(1, 1).replace("s0", "boiler").repeat(9) + &readings(1, 1)));
    cluster.apply(&slow_pipeline(150, "key: sensor,")).ok();
    let finding = eventually("there is a finding", || {
        Some(cluster.pipeline("p")["finding"].clone()).filter(Value::is_object)
    });
    assert!(
        finding["kind"] == "hot-key" && finding["message"].as_str().unwrap().contains("`boiler`"),
        "{finding}"
    );
    assert_eq!(cluster.pipeline("p")["replicas"]["slow"], 1);
}

#[test]
fn an_update_cannot_leave_replicas_at_a_stream_to_fleet_wide_operators() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(10, 5));
    let source = "in, kind: file-source, config: {path: in.jsonl, follow: true}";
    let sink = "out, kind: file-sink, fleet_wide: true, pin: cloud-1, config: {path: out.jsonl}";
    let pipeline = |middle: &[&str]| {
        chain("p", "for_each: {site: edge}\nrollout: {soak: 0s}", &[&[source], middle, &[sink]].concat())
    };
    let count = "count, kind: running-count, config: {key: sensor}";
    cluster
        .apply(&pipeline(&[
            &format!("{count}, replicas: 2"),
            "pass, kind: filter, config: {expression: 'true'}",
        ]))
        .ok();
    let refused = cluster.apply(&pipeline(&[count]));
    assert!(
        refused.code == 1
            && (refused.json.to_string() + &refused.stderr).contains("first apply `replicas: 1`"),
        "{}",
        refused.json
    );
}

#[test]
fn a_program_with_state_of_its_own_is_not_divided() {
    let _machine = machine();
    let cluster = Cluster::with_program(Workspace::new(), |_| {});
    cluster.write("in.jsonl", &readings(500, 5));
    cluster.apply(&slow_pipeline(20, "")).ok();
    cluster.wait_for_lines("out.jsonl", 10);
    cluster.apply(&slow_pipeline(20, "").replace("min: 1", "min: 2")).fails(1, "keeps state of its own");
    cluster.wait_for_lines("out.jsonl", cluster.lines_of("out.jsonl") + 10);
    assert_eq!(cluster.pipeline("p")["replicas"]["slow"], 1);
}
