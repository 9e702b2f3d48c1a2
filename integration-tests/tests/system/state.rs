//! Keyed state: what an operator shows of it, and how it fares when memory or the disk is short.

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, Workspace, chain, counts_pipeline, fleet::Fleet, machine, readings, skip};

fn long_keys(rows: usize, sensors: usize, bytes: usize) -> String {
    readings(rows, sensors).replace(":\"s", &format!(":\"{}", "s".repeat(bytes)))
}

#[test]
fn state_shows_the_keys_of_a_running_operator() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(300, 100));
    cluster
        .apply(&counts_pipeline("p", "follow: true").replace("name: count,", "name: count, replicas: 2,"))
        .ok();
    cluster.wait_for_lines("p.jsonl", 300);
    let all = cluster.weir(&["state", "p/count"]).ok();
    assert_eq!((&all["keys"], all["entries"].as_array().unwrap().len()), (&json!(100), 20));
    let one = cluster.weir(&["state", "p/count", "--key", "s42"]).ok()["entries"].clone();
    assert_eq!(
        (one.as_array().unwrap().len(), &one[0]["key"], &one[0]["value"]),
        (1, &json!(["s42"]), &json!({"count": 3}))
    );
    assert_eq!(cluster.weir(&["state", "p/count", "--key", "none"]).ok()["entries"], json!([]));
    assert_eq!(cluster.weir(&["state", "p/out"]).ok()["keys"], 0);
    cluster.weir(&["state", "p/cuont"]).fails(2, "did you mean `count`");
    cluster.weir(&["state", "p/count", "--key", "a", "--key", "b"]).fails(2, "these fields: sensor");
}

#[test]
fn state_several_times_the_memory_limit_survives_a_crash_and_a_move() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    ["edge-1", "edge-2"].into_iter().for_each(|node| fleet.add_flags(node, "--worker-memory 64MiB"));
    fleet.start_all();
    fleet.write("in.jsonl", &long_keys(25_000, 25_000, 8000));
    let pipeline = |settings| {
        let (source, sink) = (
            format!("in, kind: file-source, pin: edge-1, config: {{path: in.jsonl, {settings}}}"),
            "out, kind: file-sink, pin: edge-1, config: {path: out.csv, columns: [row, n]}",
        );
        chain("p", "", &[&source, "count, kind: running-count, config: {key: sensor, into: n}", sink])
    };
    fleet.apply(&pipeline("")).ok();
    fleet.wait_for_lines("out.csv", 15_000);
    fleet.crash("edge-1");
    fleet.start("edge-1");
    fleet.wait_for_lines("out.csv", 25_001);
    assert!(
        fleet.weir(&["migrate", "p/count", "--to", "edge-2"]).ok()["transferred_bytes"].as_u64()
            > Some(190 << 20)
    );
    fleet.apply(&pipeline("loop: true, limit: 27000")).ok();
    fleet.wait_for_lines("out.csv", 27_001);
    assert!(fleet.read("out.csv").lines().skip(1).eq((0..27_000).map(|row| format!(
        "{},{}",
        row % 25_000,
        row / 25_000 + 1
    ))));
    assert!(fleet.pipeline("p")["workers"].as_array().unwrap().iter().all(|worker| worker["restarts"] == 0));
}

#[test]
fn a_full_disk_holds_events_back_with_a_plain_message_until_there_is_room() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    if !Command::new("unshare").args(["--mount", "true"]).status().is_ok_and(|status| status.success()) {
        return skip("it needs to make a mount namespace");
    }
    let disk = fleet.own("edge-2");
    let script = format!(
        "mkdir -p {0} && mount -t tmpfs -o size=24m,mode=755 none {0} && exec \"$@\"",
        disk.display()
    );
    fleet.commands.get_mut("edge-2").unwrap().0 =
        ["unshare", "--mount", "sh", "-c", &script, "sh"].map(str::to_owned).into();
    fleet.add_flags("edge-2", "--worker-memory 96MiB");
    fleet.start_all();
    fleet.write("in.jsonl", &long_keys(12_000, 12_000, 4000));
    fleet.apply(&(counts_pipeline("p", "") + "placement: {count: edge-2}")).ok();
    fleet.wait_for_problem("p", Some("so events wait"));
    assert!(fleet.lines_of("p.jsonl") < 12_000);
    let grow = [
        "--mount",
        "--target",
        &fleet.pid("edge-2").to_string(),
        "mount",
        "-o",
        "remount,size=2g",
        disk.to_str().unwrap(),
    ];
    assert!(Command::new("nsenter").args(grow).status().unwrap().success());
    fleet.assert_counted("p", 12_000);
    fleet.wait_for_problem("p", None);
}

#[test]
fn a_program_s_keys_and_timers_are_held_by_weir_through_a_crash_a_move_and_a_rescale() {
    let _machine = machine();
    let cluster = Cluster::with_program(Workspace::new(), |_| {});
    let pipeline = |replicas: u32| {
        let program = format!(
            "count, kind: external, replicas: {replicas}, config: {{command: [test-operator], files: [data], key: sensor, settings: {{silence: 20}}}}"
        );
        let source = "in, kind: file-source, pin: edge-1, config: {path: in.jsonl, follow: true}";
        chain("p", "", &[source, &program, "out, kind: file-sink, pin: cloud-1, config: {path: out.jsonl}"])
    };
    let round = |number: usize| {
        cluster.append("in.jsonl", &readings(20, 20));
        assert!(
            cluster.records("out.jsonl", 20 * number)[20 * (number - 1)..]
                .iter()
                .all(|record| record["n"] == number)
        );
    };
    cluster.write("in.jsonl", "");
    cluster.apply(&pipeline(1)).ok();
    round(1);
    let workers = cluster.pipeline("p")["workers"].clone();
    crate::harness::signal(workers[1]["pid"].as_u64().unwrap(), Signal::KILL);
    round(2);
    cluster.weir(&["migrate", "p/count", "--to", "edge-2"]).ok();
    round(3);
    cluster.apply(&pipeline(3)).ok();
    assert_eq!(cluster.weir(&["state", "p/count", "--key", "s7"]).ok()["entries"][0]["value"]["value"], 3);
    let mut silent: Vec<_> = cluster.records("out.jsonl", 80).split_off(60);
    assert!(silent.iter().all(|record| record["after"] == 3), "{silent:?}");
    silent.sort_by_key(ToString::to_string);
    silent.dedup();
    assert_eq!((silent.len(), &cluster.weir(&["state", "p/count"]).ok()["keys"]), (20, &json!(0)));
}
