//! What an update keeps, when it succeeds and when it fails.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, Workspace, chain, eventually, fleet::Fleet, machine, signal};

const MIDNIGHT: u64 = 1_699_920_000_000;
const SOURCE: &str = "in, kind: file-source, pin: edge-1, config: {path: in.jsonl, follow: true}";
const DAY: &str =
    "day, kind: time-window, pin: edge-2, config: {key: sensor, size: 1d, aggregates: {kwh: sum(kwh)}}";
const SINK: &str = "out, kind: file-sink, pin: cloud-1, config: {path: out.jsonl}";
const PROGRAM: &str =
    "program, kind: external, pin: cloud-1, config: {command: [test-operator], files: [data]}";

/// One kWh in each hour.
fn hours(hours: std::ops::Range<u64>) -> String {
    hours.map(|hour| format!("{}\n", json!({"sensor": "a", "timestamp": MIDNIGHT + hour * 3_600_000, "kwh": 1, "volts": 200 + hour}))).collect()
}

fn with_peak(pipeline: &str) -> String {
    pipeline.replace("kwh: sum(kwh)", "kwh: sum(kwh), peak: max(volts)")
}

fn totals(days: &[Value]) -> Value {
    days.iter().map(|day| json!([day["kwh"], day["peak"]])).collect()
}

#[test]
fn an_update_that_fails_changes_nothing() {
    let _machine = machine();
    let cluster = Cluster::with_program(Workspace::new(), |_| {});
    cluster.write("in.jsonl", &hours(0..5));
    cluster.apply(&chain("p", "", &[SOURCE, DAY, SINK])).ok();
    cluster.wait_for_events("p", "day", 5);
    std::fs::rename(cluster.path("data/greeting"), cluster.path("data/other")).unwrap();
    let failing = chain("p", "", &[SOURCE, DAY, PROGRAM, SINK]);
    for (hour, revision) in (5..).zip([
        with_peak(&failing),
        failing.replace("size: 1d", "size: 1h"),
        failing.replace("day", "daily"),
        failing.replace("pin: edge-1", "pin: edge-2"),
        chain("p", "", &[SOURCE, PROGRAM, SINK]),
    ]) {
        cluster.append("in.jsonl", &hours(hour..hour + 1));
        let answer = cluster.apply_dropping_state(&revision);
        answer.fails(1, "there is no greeting; the previous revision was applied again");
    }

    // The analyzer dies while it waits for a program to start.
    cluster.write("data/greeting", "slow");
    let file = cluster.write("pipeline.yaml", &failing.replace("size: 1d", "size: 1h"));
    std::thread::scope(|scope| {
        scope.spawn(|| cluster.weir(&["apply", "--drop-state", &file]));
        eventually("the program is starting", || {
            cluster.weir(&["logs", "p"]).json.to_string().contains("slow with").then_some(())
        });
        cluster.append("in.jsonl", &hours(10..12));
        signal(cluster.pid("analyzer"), Signal::KILL);
    });
    cluster.append("in.jsonl", &hours(12..25));
    assert_eq!(totals(&cluster.records("out.jsonl", 1)[..1]), json!([[24, null]]));
    assert!(cluster.decisions().iter().all(|decision| decision["dropped_state"] == json!([])));
}

#[test]
fn an_update_keeps_what_it_can_and_drops_the_rest_only_when_told_to() {
    let _machine = machine();
    let fleet = Fleet::running("");
    fleet.declare_shops();
    let plain = chain("p", "", &[SOURCE, DAY, SINK]);
    let each = plain
        .replace("name: p", "name: t\nfor_each: {kind: shop}\nrollout: {soak: 0s}")
        .replace("out.jsonl", "'${site}.out'");
    let each = each.replace("pin: edge-1, ", "").replace("pin: edge-2, ", "");
    fleet.write("in.jsonl", &hours(0..7));
    for pipeline in [&plain, &each] {
        fleet.apply(pipeline).ok();
    }
    ["p", "t@a", "t@b"].into_iter().for_each(|name| fleet.wait_for_events(name, "day", 7));
    for pipeline in [&plain, &each] {
        for change in [("size: 1d", "size: 1h"), ("key: sensor", "key: volts"), ("day", "daily")] {
            let refused = fleet.apply(&pipeline.replace(change.0, change.1));
            refused.fails(1, "cannot keep the state of `day`; pass --drop-state");
        }
        fleet.apply(&with_peak(pipeline)).ok();
    }
    fleet.append("in.jsonl", &hours(7..49));
    for output in ["out.jsonl", "a.out", "b.out"] {
        assert_eq!(totals(&fleet.records(output, 2)), json!([[24, null], [24, 247]]), "{output}");
    }

    for pipeline in [&plain, &each] {
        fleet
            .weir(&[
                "apply",
                "--drop-state",
                &fleet.write("pipeline.yaml", &pipeline.replace("size: 1d", "size: 1h")),
            ])
            .ok();
    }
    let dropping =
        fleet.decisions().into_iter().filter(|decision| decision["dropped_state"] == json!(["day"]));
    let mut names: Vec<String> =
        dropping.map(|decision| decision["pipeline"].as_str().unwrap().into()).collect();
    names.sort();
    assert_eq!(names, ["p", "t@a", "t@b"]);
    fleet.weir(&["rollback", "t", "--to", "1"]).fails(1, "--drop-state");
    fleet.weir(&["rollback", "t", "--to", "1", "--drop-state"]).ok();
}

#[test]
fn a_fleet_wide_operator_stays_until_offline_sites_have_handed_it_their_events() {
    let _machine = machine();
    let fleet = Fleet::running("");
    fleet.declare_shops();
    let (settings, source) = (
        "for_each: {kind: shop}\nrollout: {soak: 0s}",
        "in, kind: file-source, config: {path: '${site}.jsonl', follow: true}",
    );
    fleet.apply(&chain("t", settings, &[source, &format!("{SINK}, fleet_wide: true")])).ok();
    fleet.wan.cut(&["edge-2"], &["cloud-1", "cloud-2", "analyzer"]);
    fleet.append("b.jsonl", &hours(0..100));
    fleet.wait_for_state("edge-2", "disconnected");
    fleet
        .apply(&chain("t", settings, &[source, "local, kind: file-sink, config: {path: '${site}.out'}"]))
        .ok();
    let instances = fleet.weir(&["status", "t"]).ok()["rollouts"][0]["instances"].clone();
    assert_eq!(instances[0]["reason"], "t@b still feeds `out`, and may have events spooled for it");
    fleet.wan.heal(None);
    eventually("the fleet-wide part has gone", || fleet.pipeline("t").is_null().then_some(()));
    assert_eq!(fleet.lines_of("out.jsonl"), 100);
}
