//! Nodes that are lost, and stores that are.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{
    binary, counts_pipeline, eventually,
    fleet::{Fleet, NODES},
    ledger, machine, readings,
    wan::CONTROL,
    weir,
};

fn on(node: &str, name: &str, settings: &str) -> String {
    counts_pipeline(name, "loop: true, rate: 200") + &format!("placement: {{count: {node}}}\n{settings}")
}

/// Lets each run on for a while, and then to an end that can be checked.
fn assert_whole(fleet: &Fleet, names: &[&str]) {
    for name in names {
        let rows = fleet.lines_of(&format!("{name}.jsonl")) + 30_000;
        fleet.apply(&counts_pipeline(name, &format!("loop: true, limit: {rows}"))).ok();
        fleet.assert_counted(name, rows);
    }
}

fn wait_for_flow(fleet: &Fleet, name: &str) {
    let file = format!("{name}.jsonl");
    fleet.wait_for_lines(&file, fleet.lines_of(&file) + 300);
}

#[test]
fn a_cut_off_gateway_is_replaced_where_that_is_asked_for_and_its_old_copy_is_fenced() {
    let _machine = machine();
    let fleet = Fleet::running("--lost-after 1s");
    fleet.write("in.jsonl", &readings(1000, 10));
    fleet.apply(&on("edge-2", "p", "failover: true")).ok();
    fleet.apply(&on("edge-2", "q", "")).ok();
    wait_for_flow(&fleet, "q");

    fleet.wan.cut(&["edge-2"], &["edge-1", "cloud-1", "cloud-2", CONTROL]);
    fleet.wait_for_state("edge-2", "lost");
    fleet.operator_when("p", "count", "it is restored", |count| {
        count["node"] == "edge-1" && count["state"] == "running" && count["restoring_from"].is_null()
    });
    wait_for_flow(&fleet, "p");
    let decision = fleet.decisions().into_iter().find(|decision| decision["trigger"] == "node-lost").unwrap();
    assert!(
        decision["pipeline"] == "p"
            && decision["reason"].as_str().unwrap().contains("restored from its copy on edge-1"),
        "{decision}"
    );
    assert_eq!(fleet.pipeline("q")["placement"]["count"], "edge-2");

    // Its neighbours hear from it before the analyzer does.
    fleet.wan.heal(Some("cloud-1"));
    fleet.wan.heal(Some("edge-1"));
    eventually("the old copy has stopped", || {
        fleet.log("edge-2").contains("replaced on another node").then_some(())
    });
    wait_for_flow(&fleet, "q");
    fleet.wan.heal(None);
    fleet.wait_for_state("edge-2", "ready");
    eventually("its worker has ended", || (fleet.workers("edge-2").len() == 1).then_some(()));
    assert_whole(&fleet, &["p", "q"]);
    fleet.assert_replayed();
}

#[test]
fn when_many_fall_silent_nothing_moves_and_afterwards_only_so_fast() {
    let _machine = machine();
    let mut fleet = Fleet::running("--lost-after 500ms --moves-per-minute 1");
    fleet.write("in.jsonl", &readings(1000, 10));
    ["p", "q"].into_iter().for_each(|name| _ = fleet.apply(&on("edge-2", name, "failover: true")).ok());
    wait_for_flow(&fleet, "q");
    let nodes = |fleet: &Fleet| ["p", "q"].map(|name| fleet.pipeline(name)["placement"]["count"].clone());

    ["cloud-2", "edge-2"].into_iter().for_each(|node| fleet.crash(node));
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert!(
        fleet.weir(&["status"]).ok()["warnings"][0].as_str().unwrap().contains("2 of 4 nodes are silent")
    );
    assert_eq!(
        (fleet.state_of("edge-2"), nodes(&fleet)),
        ("disconnected".into(), ["edge-2"; 2].map(Value::from))
    );

    fleet.start("cloud-2");
    fleet.operator_when("p", "count", "it is replaced", |count| count["node"] == "edge-1");
    wait_for_flow(&fleet, "p");
    assert_eq!(nodes(&fleet), ["edge-1", "edge-2"]);
    fleet.weir(&["drain", "cloud-2", "--lost"]).fails(1, "is connected");
    assert_eq!(fleet.weir(&["drain", "edge-2", "--lost"]).ok()["migrations"][0]["pipeline"], "q");
    fleet.wait_for_problem("q", None);
    assert_whole(&fleet, &["p", "q"]);
}

#[test]
fn a_gateway_with_a_new_disk_starts_from_its_copy_and_reports_what_that_lacks() {
    let _machine = machine();
    let mut fleet = Fleet::running("");
    let pinned = counts_pipeline("p", "follow: true").replace("name: count,", "name: count, pin: edge-2,");
    fleet.write("in.jsonl", &readings(1000, 1));
    fleet.apply(&(pinned + "checkpoint_interval: 100ms")).ok();
    fleet.wait_for_lines("p.jsonl", 1000);
    // A worker that starts makes a copy at once, and the next much later.
    fleet.end("edge-2", Signal::TERM);
    fleet.start_all();
    std::thread::sleep(std::time::Duration::from_secs(2));
    fleet.append("in.jsonl", &readings(500, 1));
    fleet.wait_for_lines("p.jsonl", 1500);
    std::thread::sleep(std::time::Duration::from_secs(2));

    fleet.crash("edge-2");
    fs::remove_dir_all(fleet.own("edge-2")).unwrap();
    fleet.start_all();
    fleet.operator_when("p", "count", "it has counted its loss", |count| {
        count["lost"] == 500 && count["restoring_from"].is_null()
    });
    fleet.append("in.jsonl", "{\"row\":-1,\"sensor\":\"s0\"}\n");
    assert_eq!(
        ledger::parse(&(fleet.wait_for_lines("p.jsonl", 1501), fleet.read("p.jsonl")).1)[1500]["n"],
        1001
    );
}

#[test]
fn a_restored_analyzer_catches_up_with_its_agents_and_no_event_is_lost() {
    let _machine = machine();
    let mut fleet = Fleet::running("");
    fleet.write("in.jsonl", &readings(1000, 10));
    fleet.write("table.csv", "sensor,place\ns0,dock\n");
    let annotated = on("edge-1", "gone", "").replace(
        "running-count, config: {key: sensor, into: n}",
        "annotate, config: {key: sensor, table: table.csv}",
    );
    fleet.apply(&on("edge-2", "p", "")).ok();
    fleet.apply(&annotated).ok();
    let [backup, store] = ["backup", "store"].map(|name| fleet.own(name).display().to_string());
    fleet.weir(&["backup", &backup]).ok();
    fleet.weir(&["migrate", "p/count", "--to", "cloud-2"]).ok();
    fleet.weir(&["delete", "gone"]).ok();
    fleet.apply(&on("edge-1", "new", "")).ok();
    fleet.crash(CONTROL);

    let restore =
        |file: &str, flags: &[&str]| weir(&[&["restore", file, "--data-dir", &store], flags].concat());
    restore(&backup, &[]).fails(2, "has a store already");
    fs::remove_dir_all(&store).unwrap();
    let whole = fs::read(&backup).unwrap();
    // The store's version is at this offset of an SQLite file.
    let newer = [&whole[..63], &[99], &whole[64..]].concat();
    for (bytes, words) in
        [(&whole[..whole.len() / 2], "damaged"), (b"name: p", "damaged"), (&newer, "schema version 99")]
    {
        fs::write(fleet.own("bad"), bytes).unwrap();
        restore(fleet.own("bad").to_str().unwrap(), &[]).fails(2, words);
        assert!(!fleet.own("store/weir.db").exists());
    }

    assert_eq!(restore(&backup, &[]).ok()["pipelines"], serde_json::json!(["gone", "p"]));
    assert_eq!(fleet.own("store/files").read_dir().unwrap().count(), 1);
    fleet.start(CONTROL);
    eventually("agents with a newer pipeline are refused", || {
        fleet.weir(&["status"]).ok()["warnings"].to_string().contains("--trust-agents").then_some(())
    });
    wait_for_flow(&fleet, "new");
    fleet.crash(CONTROL);
    fs::remove_dir_all(&store).unwrap();
    restore(&backup, &["--trust-agents"]).ok();
    fleet.start_all();
    fleet.wait_for_problem("gone", Some("stopped it after the backup"));
    assert_eq!(fleet.pipeline("p")["placement"]["count"], "cloud-2");
    fleet.weir(&["migrate", "p/count", "--to", NODES[0]]).ok();
    assert_whole(&fleet, &["p", "new"]);
    fleet.apply(&annotated).ok();
    fleet.wait_for_problem("gone", None);
}

#[test]
fn a_program_fails_over_to_where_it_is_allowed_and_a_sink_on_a_dead_gateway_can_be_pinned_elsewhere() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    let (program, user) = (binary("test-operator").display(), rustix::process::geteuid().as_raw());
    ["edge-2", "cloud-2"]
        .into_iter()
        .for_each(|node| fleet.add_flags(node, &format!("--allow-program {program} --worker-user {user}")));
    fleet.add_flags(CONTROL, "--lost-after 500ms");
    fleet.start_all();
    fleet.write("in.jsonl", &readings(100, 1));
    fs::create_dir(fleet.path("data")).unwrap();
    fleet.write("data/greeting", "hello");
    let external = format!("external, config: {{command: [{program}], files: [data]}}");
    let pipeline = counts_pipeline("p", "follow: true")
        .replace("running-count, config: {key: sensor, into: n}", &external);
    let pipeline = pipeline + "placement: {count: edge-2}\nfailover: true";
    fleet.apply(&pipeline).ok();
    fleet.wait_for_lines("p.jsonl", 100);
    // For the checkpoints, and the copy.
    std::thread::sleep(std::time::Duration::from_secs(3));
    fleet.crash("edge-2");
    fleet.operator_when("p", "count", "it is restored", |count| {
        count["node"] == "cloud-2" && count["restoring_from"].is_null()
    });

    fleet.crash("cloud-1");
    fleet.append("in.jsonl", &readings(100, 1));
    fleet.wait_for_state("cloud-1", "lost");
    let repinned = pipeline.replace("pin: cloud-1", "pin: edge-1").replace("p.jsonl", "q.jsonl");
    fleet.apply(&repinned).fails(1, "weir drain cloud-1 --lost");
    assert!(fleet.weir(&["drain", "cloud-1", "--lost"]).ok()["staying"]["p/out"].is_string());
    fleet.apply(&repinned).ok();
    let counts: Vec<Value> = fleet.records("q.jsonl", 100).iter().map(|record| record["n"].clone()).collect();
    assert_eq!(counts, (101..=200).collect::<Vec<u64>>());
}

#[test]
fn a_copy_goes_elsewhere_if_its_holder_cannot_be_reached() {
    let _machine = machine();
    let fleet = Fleet::running("");
    fleet.wan.cut(&["edge-1"], &["edge-2"]);
    fleet.write("in.jsonl", &readings(10, 1));
    fleet.apply(&on("edge-1", "p", "failover: true")).ok();
    for holder in ["edge-2", "cloud-1"] {
        eventually(holder, || (fleet.pipeline("p")["workers"][1]["copy_holder"] == holder).then_some(()));
    }
}

#[test]
fn a_node_that_has_just_died_can_be_given_up_before_its_heartbeat_is_overdue() {
    let _machine = machine();
    let fleet = Fleet::running("");
    fleet.freeze("edge-2", || {
        assert_eq!(fleet.state_of("edge-2"), "ready");
        fleet.weir(&["drain", "edge-2", "--lost"]).ok();
        assert_eq!(fleet.state_of("edge-2"), "lost");
    });
}
