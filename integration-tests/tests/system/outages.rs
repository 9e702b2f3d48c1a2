//! Cut links, full spools and full disks.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{
    counts_pipeline, eventually, fleet::Fleet, ledger, machine, readings, skip, wan::CONTROL, with_ids,
};

/// One row in ten is urgent.
fn rows(range: std::ops::Range<usize>) -> String {
    let row = |row: usize| {
        let priority = if row.is_multiple_of(10) { "high" } else { "low" };
        format!("{}\n", json!({"row": row, "sensor": priority, "priority": priority, "pad": "x".repeat(200)}))
    };
    range.map(row).collect()
}

/// Counts on edge-1, and writes `local.jsonl` there and `p.jsonl` in the cloud.
fn branches(stream: &str) -> String {
    format!(
        "name: p
mode: advise
operators:
  - {{name: in, kind: file-source, pin: edge-1, priority: {{field: priority}}, config: {{path: in.jsonl, follow: true}}}}
  - {{name: count, kind: running-count, pin: edge-1, config: {{key: sensor, into: n}}}}
  - {{name: local, kind: file-sink, pin: edge-1, id_field: id, config: {{path: local.jsonl}}}}
  - {{name: out, kind: file-sink, pin: cloud-1, id_field: id, config: {{path: p.jsonl}}}}
streams: [{{from: in, to: count}}, {{from: count, to: local}}, {{from: count, to: out, buffer: 64KiB, {stream}}}]"
    )
}

#[test]
fn a_site_whose_wan_falls_silent_works_on_spools_and_catches_up_urgent_first() {
    let _machine = machine();
    let mut fleet = Fleet::running("");
    fleet.write("in.jsonl", &rows(0..100));
    fleet.apply(&branches("")).ok();
    fleet.wait_for_lines("p.jsonl", 100);
    let descriptors = |fleet: &Fleet, name| {
        std::fs::read_dir(format!("/proc/{}/fd", fleet.pid(name))).map_or(0, Iterator::count)
    };
    let before = ["edge-2", "cloud-1", CONTROL].map(|name| (name, descriptors(&fleet, name)));

    fleet.wan.cut(&["edge-1", "edge-2"], &["cloud-1", "cloud-2", CONTROL]);
    fleet.append("in.jsonl", &rows(100..40_000));
    fleet.wait_for_lines("local.jsonl", 40_000);
    fleet.operator_when("p", "count", "it has spooled", |count| {
        count["spooled_bytes"].as_u64() > Some(8 << 20)
    });
    // Both ends notice by themselves.
    fleet.wait_for_state("edge-1", "disconnected");
    eventually("the link is gone", || {
        let links = fleet.weir(&["status"]).ok()["links"].clone();
        links
            .as_array()?
            .iter()
            .all(|link| link["from"].as_str().unwrap()[..4] == link["to"].as_str().unwrap()[..4])
            .then_some(())
    });
    fleet.crash("edge-1");
    fleet.start("edge-1");
    assert_eq!(fleet.lines_of("p.jsonl"), 100);

    fleet.wan.heal(None);
    ledger::settle(&ledger::parse(&rows(0..40_000)), || fleet.read("p.jsonl"));
    let last_urgent =
        ledger::parse(&fleet.read("p.jsonl")).iter().rposition(|row| row["priority"] == "high").unwrap();
    assert!(last_urgent < 15_000, "the last urgent event was line {last_urgent}");
    fleet.wait_for_problem("p", None);
    eventually("the spool's files and the dead connections are gone", || {
        let worker = fleet.own("edge-1/snapshots").read_dir().unwrap().next()?.unwrap().path();
        let is_tidy = before.iter().all(|(name, before)| descriptors(&fleet, name) <= before + 2);
        (is_tidy && worker.join("spool").read_dir().unwrap().count() == 0).then_some(())
    });
}

#[test]
fn a_full_spool_holds_the_source_back_or_drops_what_its_policy_says_and_counts_it() {
    let _machine = machine();
    let fleet = Fleet::running("");
    for policy in ["wait", "drop-oldest", "drop-newest"] {
        ["in.jsonl", "local.jsonl", "p.jsonl"]
            .into_iter()
            .for_each(|name| drop(std::fs::remove_file(fleet.path(name))));
        fleet.apply(&branches(&format!("spool: 1MiB, when_full: {policy}"))).ok();
        fleet.wan.cut(&["edge-1"], &["cloud-1"]);
        fleet.append("in.jsonl", &rows(0..20_000));
        let count = fleet.operator_when("p", "count", "its spool is full", |count| {
            count["spooled_bytes"].as_u64() > Some(700_000)
                && (policy == "wait" || count["events_in"] == 20_000)
        });
        assert!(
            count["spooled_bytes"].as_u64() < Some(3 << 20)
                && (policy != "wait" || fleet.lines_of("local.jsonl") < 10_000),
            "{count}"
        );
        fleet.wan.heal(None);
        let shed = count["shed"]["low"].as_u64().unwrap() as usize;
        let output = fleet.records("p.jsonl", 20_000 - shed);
        let has = |row: usize| output.iter().any(|found| found["row"] == row);
        assert_eq!(
            (output.len() + shed, shed > 0, &count["shed"]["high"]),
            (20_000, policy != "wait", &json!(0))
        );
        assert_eq!([has(1501), has(19_999)], [policy != "drop-oldest", policy != "drop-newest"], "{policy}");
        fleet.weir(&["delete", "p"]).ok();
    }
}

#[test]
fn with_tiny_queues_a_slow_sink_a_burst_and_moves_all_that_goes_in_comes_out_or_is_counted() {
    let _machine = machine();
    let fleet = Fleet::running("");
    let pipeline = counts_pipeline("p", "follow: true").replace("to: count}", "to: count, buffer: 300}");
    fleet
        .apply(&pipeline.replace("to: out}", "to: out, buffer: 1, spool: 20KB, when_full: drop-oldest}"))
        .ok();
    for (burst, target) in ["edge-2", "cloud-2", "edge-1"].into_iter().enumerate() {
        fleet.append("in.jsonl", &readings(2000, 10));
        fleet.weir(&["migrate", "p/count", "--to", target]).ok();
        fleet.operator_when("p", "count", "the burst is through", |count| {
            count["events_in"] == 2000 * (burst + 1)
        });
    }
    let is_all = |count: &Value| {
        count["shed"]["medium"]
            .as_u64()
            .is_some_and(|shed| shed > 0 && shed as usize + fleet.lines_of("p.jsonl") == 6000)
    };
    fleet.operator_when("p", "count", "all are written or counted", is_all);
    assert_eq!(fleet.records("p.jsonl", 1).last().unwrap()["n"], 600);
}

struct Mount(std::path::PathBuf);

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
fn a_full_disk_holds_the_source_back_says_so_and_loses_nothing() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    std::fs::create_dir(fleet.own("edge-1")).unwrap();
    let mount = Command::new("mount")
        .args(["-t", "tmpfs", "-o", "size=4m", "weir"])
        .arg(fleet.own("edge-1"))
        .output();
    if !mount.is_ok_and(|mount| mount.status.success()) {
        return skip("it needs root, to mount a small disk");
    }
    let _mount = Mount(fleet.own("edge-1"));
    fleet.start_all();
    fleet
        .apply(
            &with_ids(&counts_pipeline("p", "follow: true")).replace("to: out}", "to: out, buffer: 64KiB}"),
        )
        .ok();
    fleet.wan.cut(&["edge-1"], &["cloud-1"]);
    fleet.append("in.jsonl", &rows(0..25_000));
    fleet.wait_for_problem("p", Some("the disk is nearly full"));
    // Someone else takes the rest.
    assert!(std::fs::write(fleet.own("edge-1/filler"), vec![0; 4 << 20]).is_err());
    fleet.wan.heal(None);
    // The spool gives room back as it drains, so that is taken too, and events keep coming until a checkpoint needs some.
    let (mut filler, mut total) =
        (std::fs::File::options().append(true).open(fleet.own("edge-1/filler")).unwrap(), 25_000);
    crate::harness::eventually("it says that it has no checkpoints", || {
        assert!(std::io::Write::write_all(&mut filler, &vec![0; 4 << 20]).is_err());
        fleet.append("in.jsonl", &rows(total..total + 100));
        total += 100;
        fleet.pipeline("p")["problems"]
            .to_string()
            .contains("has no checkpoints, so its sources wait")
            .then_some(())
    });
    drop(filler);
    fleet.kill_workers("edge-1");
    std::fs::remove_file(fleet.own("edge-1/filler")).unwrap();
    ledger::settle(&ledger::parse(&rows(0..total)), || fleet.read("p.jsonl"));
    fleet.wait_for_problem("p", None);
}
