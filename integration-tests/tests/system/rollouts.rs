//! Directories, labels, instances and the streams between them.

use std::{collections::HashSet, fs};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Answer, counts_pipeline, eventually, fleet::Fleet, machine, readings, weir};

const SITES: &str = "sites:
  - {name: a, kind: edge, labels: {kind: plant, zone: north}}
  - {name: b, kind: edge, labels: {kind: plant, zone: north}}
  - {name: hub, kind: cloud, labels: {zone: north}}
nodes: [{name: edge-1, site: a}, {name: edge-2, site: b}, {name: cloud-1, site: hub}, {name: cloud-2, site: hub}]
";
const TEMPLATE: &str = "name: t
for_each: {kind: plant}
mode: advise
rollout: {batch: 1, soak: 0s}
operators:
  - {name: in, kind: file-source, config: {path: in.jsonl, rate: 250}}
  - {name: tag, kind: map, config: {set: {site: \"'${site}'\"}}}
  - {name: total, kind: running-count, fleet_wide: true, allow: hub, config: {key: site, into: n}}
  - {name: out, kind: file-sink, fleet_wide: true, pin: cloud-1, id_field: id, config: {path: t.jsonl}}
streams: [{from: in, to: tag}, {from: tag, to: total}, {from: total, to: out}]
";

/// Makes these the directory's only files.
fn apply(fleet: &Fleet, files: &[(&str, &str)], flags: &[&str]) -> Answer {
    let _ = fs::remove_dir_all(fleet.path("git"));
    fs::create_dir_all(fleet.path("git/sites")).unwrap();
    files.iter().for_each(|(name, text)| _ = fleet.write(&format!("git/{name}"), text));
    fleet.weir(&[&["apply", fleet.path("git").to_str().unwrap()], flags].concat())
}

fn names(fleet: &Fleet) -> Vec<Value> {
    fleet.weir(&["status"]).ok()["pipelines"]
        .as_array()
        .unwrap()
        .iter()
        .map(|own| own["name"].clone())
        .collect()
}

#[test]
fn every_instance_s_events_are_counted_once_through_moves_updates_and_crashes() {
    let _machine = machine();
    let (mut fleet, rows) = (Fleet::running(""), 8000);
    fleet.write("in.jsonl", &readings(rows, 7));
    apply(&fleet, &[("sites/all.yaml", SITES), ("t.yaml", TEMPLATE)], &[]).ok();
    // On a slow machine, the files end before the last step.
    let flows =
        |fleet: &Fleet| _ = fleet.records("t.jsonl", (fleet.records("t.jsonl", 0).len() + 300).min(2 * rows));
    for (operator, to) in
        [("t/total", "cloud-2"), ("t@a/tag", "cloud-2"), ("t@a/tag", "edge-1"), ("t/total", "cloud-1")]
    {
        flows(&fleet);
        fleet.weir(&["migrate", operator, "--to", to]).ok();
    }
    // The crossing gets another sender, and then another receiver.
    let renamed = TEMPLATE.replace("tag", "mark");
    let behind_a_map = renamed
        .replace("{from: mark, to: total}", "{from: mark, to: door}, {from: door, to: total}")
        .replace(
            "streams:",
            "  - {name: door, kind: map, fleet_wide: true, allow: hub, config: {drop: value}}\nstreams:",
        );
    for revision in [&renamed, &behind_a_map, &renamed] {
        flows(&fleet);
        fleet.apply(revision).ok();
    }
    for name in ["cloud-1", "edge-2", "analyzer"] {
        flows(&fleet);
        fleet.crash(name);
        fleet.start(name);
    }
    let last = eventually("both sites' last rows have come", || {
        let last: Vec<Value> =
            fleet.records("t.jsonl", 0).into_iter().filter(|record| record["row"] == rows - 1).collect();
        (last.iter().map(|record| &record["site"]).collect::<HashSet<_>>().len() == 2).then_some(last)
    });
    assert!(last.iter().all(|record| record["n"] == rows), "{last:?}");
    let records = fleet.records("t.jsonl", 0);
    let distinct = |key: fn(&Value) -> String| records.iter().map(key).collect::<HashSet<_>>().len();
    assert_eq!(
        [
            distinct(|record| format!("{} {}", record["site"], record["row"])),
            distinct(|record| record["id"].to_string())
        ],
        [2 * rows; 2]
    );
    assert!(fleet.pipeline("t@a")["operators"][0]["events_in"].is_u64());
}

#[test]
fn a_directory_is_applied_whole_or_not_at_all_and_only_prune_deletes() {
    let _machine = machine();
    let fleet = Fleet::running("");
    fleet.write("in.jsonl", &readings(100, 7));
    let plain = counts_pipeline("p", "loop: true, rate: 50");
    let all = [
        ("sites/all.yaml", SITES),
        ("t.yaml", TEMPLATE),
        ("p.yml", &plain),
        ("notes.json", "{\"owner\": \"ops\"}"),
    ];
    let with = |name: &'static str, text: &'static str| [&all[..], &[(name, text)]].concat();
    apply(&fleet, &with("broken.yaml", "name: ["), &["--prune"]).fails(2, "broken.yaml:1");
    apply(&fleet, &with("sites/more.yaml", "\nnodes:\n- {name: x, site: c}"), &[]).fails(2, "more.yaml:3");
    apply(&fleet, &with("sites/more.yaml", "sites: [{name: a, kind: edge}]"), &[]).fails(2, "used twice");
    apply(&fleet, &with("again.yaml", TEMPLATE), &[]).fails(2, "has a pipeline `t` too");
    let stray = format!("{TEMPLATE}nodes: [edge-1]\n");
    apply(&fleet, &[all[0], ("t.yaml", &stray)], &["--prune"]).fails(2, "t.yaml:11");
    let stray = format!("{SITES}operators: []\n");
    apply(&fleet, &[("all.yaml", &stray), all[1]], &["--prune"]).fails(2, "all.yaml:");
    let unlabelled = TEMPLATE.replace("${site}", "${labels.line}");
    apply(&fleet, &[all[0], ("t.yaml", &unlabelled)], &[]).fails(2, "t.yaml:7");
    weir(&["validate", fleet.path("git").to_str().unwrap()]).fails(2, "a has no label `line`");
    apply(&fleet, &[], &["--prune"]).fails(2, "no pipeline or fleet file");
    let preview = apply(&fleet, &all, &["--dry-run"]).ok();
    assert_eq!(
        (&preview["pipelines"][1]["to_create"], names(&fleet).len()),
        (&json!(["t", "t@a", "t@b"]), 0)
    );
    assert_eq!(fleet.weir(&["node", "list", "zone=north"]).ok()["nodes"], json!([]));

    assert!(apply(&fleet, &all, &["--no-wait"]).ok()["pipelines"][0]["rollout"].is_null());
    let again = apply(&fleet, &all, &[]).ok();
    assert_eq!(
        (&again["pipelines"][1]["result"], &again["fleet"]["differences"]),
        (&"unchanged".into(), &json!([]))
    );
    assert_eq!(names(&fleet), ["p", "t", "t@a", "t@b"]);
    let missing = TEMPLATE.replace("in.jsonl", "gone.jsonl");
    let preview = apply(&fleet, &[("t.yaml", &missing)], &["--dry-run"]);
    let change = &preview.json["pipelines"][0];
    assert_eq!(
        change["differences"],
        json!([{"path": "operators[in].config.path", "old": "in.jsonl", "new": "gone.jsonl"}])
    );
    assert!(preview.code == 1 && change["problems"]["t@b"].as_str().unwrap().contains("gone.jsonl"));

    // A rollout that has halted stays so until it is told otherwise.
    apply(&fleet, &[("t.yaml", &missing)], &[]).fails(1, "t@a failed");
    fleet.write("gone.jsonl", &readings(10, 1));
    apply(&fleet, &[("t.yaml", &missing)], &[]).fails(1, "HALTED");
    apply(&fleet, &[("t.yaml", &missing)], &["--retry"]).ok();

    let one_plant =
        SITES.replace("b, kind: edge, labels: {kind: plant", "b, kind: edge, labels: {kind: depot");
    apply(&fleet, &[("sites/all.yaml", &one_plant)], &[]).ok();
    assert_eq!(names(&fleet), ["p", "t", "t@a"]);
    apply(&fleet, &[all[2]], &["--prune"]).ok();
    assert_eq!(names(&fleet), ["p"]);
    assert_eq!(fleet.weir(&["node", "list", "kind=depot"]).ok()["nodes"][0]["name"], "edge-2");

    assert_eq!(fleet.apply(&plain.replace("rate: 50", "rate: 60")).ok()["revision"], 2);
    fleet.weir(&["rollback", "p"]).ok();
    assert_eq!(
        (fleet.apply(&plain).ok()["result"].clone(), fleet.pipeline("p")["revision"].clone()),
        ("unchanged".into(), 3.into())
    );
}

#[test]
fn operators_and_copies_leave_a_node_whose_labels_rule_it_out_and_a_trial_outlives_the_analyzer() {
    let _machine = machine();
    let mut fleet = Fleet::running("");
    fleet.write("in.jsonl", &readings(100, 7));
    let plain = counts_pipeline("p", "loop: true, rate: 50")
        + "allow: {zone: north}\nplacement: {count: edge-2}\nrollout: {soak: 6s}\n";
    apply(&fleet, &[("sites/all.yaml", SITES), ("p.yaml", &plain)], &[]).ok();
    assert_eq!(fleet.pipeline("p")["placement"]["count"], "edge-2");
    let south = SITES
        .replace("edge-2, site: b", "edge-2, site: b, labels: {zone: south}")
        .replace("cloud-2, site: hub", "cloud-2, site: hub, labels: {zone: south}");
    apply(&fleet, &[("sites/all.yaml", &south)], &[]).ok();
    eventually("nothing of it is in the south", || {
        let workers = fleet.pipeline("p")["workers"].to_string();
        (!workers.contains("edge-2") && !workers.contains("cloud-2")).then_some(())
    });

    apply(
        &fleet,
        &[("p.yaml", &plain.replace("key: sensor", "key: nothing").replace("placement", "#"))],
        &["--no-wait", "--drop-state"],
    )
    .ok();
    eventually("the bad revision runs", || (fleet.pipeline("p")["revision"] == 2).then_some(()));
    fleet.end("analyzer", Signal::KILL);
    fleet.start("analyzer");
    eventually("it has gone back", || (fleet.pipeline("p")["revision"] == 1).then_some(()));
    eventually("it has halted", || {
        (fleet.weir(&["status"]).ok()["rollouts"][0]["state"] == "halted").then_some(())
    });
}

/// Runs a good revision, and applies one after which `total` rejects the records of site b.
fn break_site_b(fleet: &Fleet, batch: u32, flags: &[&str]) -> Answer {
    fleet.write("in.jsonl", &readings(100, 7));
    let good = TEMPLATE
        .replace("rate: 250", "rate: 50, loop: true")
        .replace("1, soak: 0s", &format!("{batch}, soak: 4s"));
    apply(fleet, &[("sites/all.yaml", SITES), ("t.yaml", &good)], &[]).ok();
    fleet.records("t.jsonl", 50);
    let drop_key_at_b =
        "  - {name: trim, kind: map, config: {drop: '${labels.spare}'}}\nstreams: [{from: tag, to: trim}, ";
    let bad = good
        .replace("{from: tag, to: total}", "{from: trim, to: total}")
        .replace("streams: [", drop_key_at_b);
    let sites = SITES
        .replacen("plant,", "plant, spare: value,", 1)
        .replace("plant, zone", "plant, spare: site, zone");
    apply(fleet, &[("sites/all.yaml", &sites), ("t.yaml", &bad)], flags)
}

#[test]
fn a_trial_fails_at_the_site_whose_records_the_fleet_wide_operator_can_no_longer_use() {
    let _machine = machine();
    let answer = break_site_b(&Fleet::running(""), 2, &[]);
    let failed = |own: &&Value| own["state"] == "failed";
    let instances = answer.json["pipelines"][0]["rollout"]["instances"].as_array().unwrap();
    let [failure] = instances.iter().filter(failed).collect::<Vec<_>>()[..] else { panic!("{instances:?}") };
    assert_eq!((answer.code, &failure["name"]), (1, &json!("t@b")));
    assert!(failure["reason"].as_str().unwrap().contains("`t/total` rejects"), "{failure}");
}

#[test]
fn a_restart_between_a_site_that_passed_and_one_that_will_fail_does_not_make_the_revision_good() {
    let _machine = machine();
    let mut fleet = Fleet::running("");
    break_site_b(&fleet, 1, &["--no-wait"]).ok();
    eventually("b is on trial", || (fleet.pipeline("t@b")["revision"] == 2).then_some(()));
    fleet.end("analyzer", Signal::KILL);
    fleet.start("analyzer");
    let end = eventually("the rollout has ended", || {
        Some(fleet.weir(&["status"]).ok()["rollouts"][0]["state"].clone())
            .filter(|state| state != "progressing")
    });
    assert_eq!(end, "halted");
    let revisions = fleet.weir(&["revisions", "t"]).ok()["revisions"].clone();
    assert_eq!([&revisions[0]["state"], &revisions[1]["state"]], ["good", "halted"]);
}

#[test]
fn a_fed_operator_is_not_renamed_in_one_step_and_a_pin_that_fits_no_node_fails() {
    let _machine = machine();
    let fleet = Fleet::running("");
    fleet.write("in.jsonl", &readings(100, 7));
    apply(&fleet, &[("sites/all.yaml", SITES), ("t.yaml", TEMPLATE)], &[]).ok();
    apply(&fleet, &[("t.yaml", &TEMPLATE.replace("total", "sum"))], &[])
        .fails(2, "`sum` would replace `total`");
    let mistyped = TEMPLATE.replace("file-source,", "file-source, pin: {zone: nroth},");
    let answer = apply(&fleet, &[("t.yaml", &mistyped)], &[]);
    let rollout = &answer.json["pipelines"][0]["rollout"];
    assert_eq!((answer.code, &rollout["state"]), (1, &json!("halted")));
    assert!(rollout["instances"].to_string().contains("has no node that `in` may run on"), "{rollout}");
}
