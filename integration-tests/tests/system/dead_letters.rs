//! Dead letters that are kept and sent again, and pipelines that are paused.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::{Workspace, chain, counts_pipeline, eventually, fleet::Fleet, machine, readings};

const SOURCE: &str = "in, kind: file-source, pin: edge-1, config: {path: in.jsonl, follow: true}";
const SINK: &str = "out, kind: file-sink, pin: cloud-1, config: {path: out.jsonl}";

#[track_caller]
fn letters(workspace: &Workspace, target: &str, count: u64) -> Vec<Value> {
    let listed = eventually(&format!("{target} has {count} dead letters"), || {
        Some(workspace.weir(&["dead-letters", target]).ok()).filter(|listed| listed["count"] == count)
    });
    listed["letters"].as_array().unwrap().clone()
}

#[test]
fn dead_letters_outlast_a_move_a_crash_and_an_update_and_go_through_again_once_each() {
    const ROWS: usize = 12_000;
    let _machine = machine();
    let mut fleet = Fleet::running("");
    let pipeline = |key: &str, more: &str| {
        let count = format!("count, kind: running-count, {more} config: {{key: {key}, into: n}}");
        chain("p", "placement: {count: cloud-2}", &[SOURCE, &count, SINK])
    };
    fleet.write("in.jsonl", &(readings(ROWS, 7) + "{oops\n"));
    fleet.apply(&pipeline("sensr", "")).ok();
    let last = letters(&fleet, "p/count", ROWS as u64).pop().unwrap();
    assert_eq!(
        (&last["record"]["row"], &last["revision"], &last["node"]),
        (&json!(ROWS - 1), &json!(1), &json!("cloud-2"))
    );
    assert!(last["site"] == "cloud" && last["reason"].as_str().unwrap().contains("`sensr`"), "{last}");
    let unread = letters(&fleet, "p/in", 1).remove(0);
    assert_eq!(unread["text"], "{oops");

    fleet.weir(&["migrate", "p/count", "--to", "cloud-1"]).ok();
    fleet.crash("cloud-2");
    fleet.start("cloud-2");
    fleet.wait_for_state("cloud-2", "ready");
    letters(&fleet, "p", ROWS as u64 + 1);
    fleet.apply_dropping_state(&pipeline("sensor", "replicas: 2,")).ok();

    // The workers die in the middle of it, and whatever that cuts short is done by the next.
    std::thread::scope(|scope| {
        scope.spawn(|| fleet.weir(&["redrive", "p"]));
        fleet.wait_for_lines("out.jsonl", 1);
        fleet.kill_workers("cloud-1");
    });
    eventually("all has gone through", || {
        Some(fleet.weir(&["redrive", "p"])).filter(|answer| answer.code == 0 && answer.json["remaining"] == 1)
    });
    fleet.append("in.jsonl", "{\"row\":-1,\"sensor\":\"last\"}\n");
    eventually("the last row has come", || fleet.read("out.jsonl").contains("last").then_some(()));
    let records = fleet.records("out.jsonl", ROWS + 1);
    let distinct = |fields: [&str; 2]| {
        records
            .iter()
            .map(|record| fields.map(|field| record[field].to_string()))
            .collect::<BTreeSet<_>>()
            .len()
    };
    assert_eq!([records.len(), distinct(["row", "sensor"]), distinct(["sensor", "n"])], [ROWS + 1; 3]);

    let again = letters(&fleet, "p", 1).remove(0);
    assert_eq!((&again["text"], &again["revision"]), (&unread["text"], &json!(2)));
    assert_eq!(again["time"].as_str().unwrap()[..19], unread["time"].as_str().unwrap()[..19]);
    fleet.weir(&["redrive", "p/cuont"]).fails(2, "`count`");
    fleet.weir(&["delete", "p"]).ok();
    eventually("they are gone", || {
        (fleet.own("edge-1").join("dead-letters").read_dir().unwrap().count() == 0).then_some(())
    });
}

#[test]
fn a_pause_holds_the_sources_through_an_update_and_restarts_and_loses_no_state() {
    let _machine = machine();
    let mut fleet = Fleet::running("");
    let (rows, pipeline) = (readings(300, 5), counts_pipeline("p", "follow: true"));
    let (first, rest) = rows.split_at(rows.match_indices('\n').nth(99).unwrap().0 + 1);
    fleet.write("in.jsonl", first);
    fleet.apply(&pipeline).ok();
    fleet.wait_for_lines("p.jsonl", 100);
    assert_eq!(fleet.weir(&["pause", "p"]).ok()["changed"], true);
    eventually("every node has heard", || {
        (fleet.weir(&["pause", "p"]).ok()["pending_nodes"] == json!([])).then_some(())
    });
    fleet.append("in.jsonl", rest);
    fleet.weir(&["redrive", "p"]).fails(1, "is paused");
    fleet.apply(&pipeline.replace("mode: advise", "mode: advise\nslo: {p95: 2s}")).ok();
    for name in ["analyzer", "edge-1"] {
        fleet.crash(name);
        fleet.start(name);
    }
    fleet.wait_for_state("edge-1", "ready");
    fleet.operator_when("p", "in", "the source runs", |source| source["state"] == "running");
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!((&fleet.pipeline("p")["paused"], fleet.lines_of("p.jsonl")), (&json!(true), 100));
    fleet.weir(&["resume", "p"]).ok();
    fleet.wait_for_lines("p.jsonl", 300);
    fleet.assert_counted("p", 300);
    assert_eq!(fleet.weir(&["resume", "p"]).ok()["changed"], false);
    fleet.weir(&["pause", "q"]).fails(2, "`q`");
}
