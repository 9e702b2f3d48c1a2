//! What status and rollouts say of a pipeline that runs and yet does not do its job.

use serde_json::{Value, json};

use crate::harness::{
    Cluster, Workspace, chain, counts_pipeline, eventually, fleet::Fleet, machine, program, readings,
    whole_machine,
};

const SOURCE: &str = "in, kind: file-source, config: {path: '${site}.jsonl', follow: true}";
const ALARM: &str = "alarm, kind: filter, config: {expression: 'value > 5'}";
const SINK: &str = "out, kind: file-sink, fleet_wide: true, pin: cloud-1, config: {path: out.jsonl}";
const EACH: &str = "for_each: {kind: shop}\nrollout: {soak: 2s}";

fn revision_states(fleet: &Fleet) -> Vec<Value> {
    let revisions = fleet.weir(&["revisions", "t"]).ok();
    revisions["revisions"].as_array().unwrap().iter().map(|revision| revision["state"].clone()).collect()
}

fn text(fleet: &Fleet, arguments: &[&str]) -> String {
    String::from_utf8(
        program("weir").args(arguments).env("WEIR_SERVER", &fleet.server).output().unwrap().stdout,
    )
    .unwrap()
}

#[test]
fn a_site_that_rejects_its_readings_is_degraded_until_that_is_mended() {
    let _machine = machine();
    let fleet = Fleet::running("");
    fleet.declare_shops();
    for (alarm, operator) in [(ALARM.to_owned(), "alarm"), (format!("{ALARM}, fleet_wide: true"), "t/alarm")]
    {
        fleet.apply(&chain("t", EACH, &[SOURCE, &alarm, SINK])).ok();
        fleet.append("a.jsonl", &readings(500, 3));
        fleet.append(
            "b.jsonl",
            &("{\"value\":\"high\"}\n".to_owned() + &readings(20, 3).replace("value", "Value")),
        );
        fleet.wait_for_problem(
            "t@b",
            Some(&format!("`{operator}` rejects most of its records (21, the last at 20")),
        );
        let status = fleet.pipeline("t@b");
        assert_eq!((&status["state"], &status["rejections"]["share"]), (&json!("degraded"), &json!(1.0)));
        assert!(status["rejections"]["reason"].as_str().unwrap().contains("`value`"), "{status}");
        assert_eq!(fleet.pipeline("t@a")["problems"], json!([]));
        eventually("the revision is not good", || (revision_states(&fleet) == ["on-trial"]).then_some(()));
        let shown = text(&fleet, &["status"]);
        let row = shown.lines().find(|line| line.trim_start().starts_with("t@b")).unwrap();
        assert!(
            shown.contains("is INCOMPLETE")
                && ["DEGRADED", "FAILED", "`value`"].iter().all(|word| row.contains(word)),
            "{shown}"
        );

        let origin = if operator == "alarm" { "t@b" } else { "t" };
        let letters = fleet.weir(&["tail", "t", "--rejected", "--count", "3", "--duration", "60s"]).ok();
        assert_eq!(letters["events"][2]["pipeline"], origin);
        let logs = fleet.weir(&["logs", "t"]).ok();
        assert!(logs["lines"].as_array().unwrap().iter().any(|line| line["pipeline"] == origin), "{logs}");

        fleet.append("b.jsonl", &readings(20, 3));
        fleet.wait_for_problem("t@b", None);
        eventually("the revision is good", || (revision_states(&fleet) == ["good"]).then_some(()));
        if operator == "alarm" {
            assert!(text(&fleet, &["tail", "t", "--rejected", "--count", "1"]).starts_with("t@b | {"));
            fleet.wait_for_warning("t@b", None);
        }
        fleet.weir(&["delete", "t"]).ok();
        ["a.jsonl", "b.jsonl"].into_iter().for_each(|name| _ = fleet.write(name, ""));
    }
}

#[test]
fn a_soak_that_saw_no_event_is_followed_by_more_watching() {
    let _machine = machine();
    let fleet = Fleet::running("");
    fleet.declare_shops();
    let good = chain("t", EACH, &[SOURCE, ALARM, SINK]);
    fleet.apply(&good).ok();
    eventually("the first is good", || (revision_states(&fleet) == ["good"]).then_some(()));
    fleet.apply(&good.replace("value > 5", "valeu > 6")).ok();
    assert_eq!(revision_states(&fleet), ["good", "on-trial"]);
    assert!(text(&fleet, &["status"]).contains("still watched"));
    fleet.append("b.jsonl", &readings(10, 3));
    eventually("the site has gone back", || (fleet.pipeline("t@b")["revision"] == 1).then_some(()));
    assert_eq!(revision_states(&fleet), ["good", "halted"]);

    fleet.apply(&good.replace("value > 5", "value > 6")).ok();
    assert_eq!(revision_states(&fleet)[2], "on-trial");
    fleet.append("a.jsonl", &readings(10, 3));
    eventually("the third is good", || (revision_states(&fleet)[2] == "good").then_some(()));

    // A misspelt aggregate rejects nothing.
    let window = "window, kind: count-window, config: {size: 2, aggregates: {value: max(valeu)}}";
    fleet.apply(&chain("t", EACH, &[SOURCE, ALARM, window, SINK])).ok();
    fleet.append("a.jsonl", &readings(100, 3));
    eventually("the fourth has halted", || (revision_states(&fleet)[3] == "halted").then_some(()));
    assert!(text(&fleet, &["status"]).contains("`window` names the field `valeu`, which none of its"));
}

#[test]
fn a_named_field_that_never_comes_is_reported_and_never_invented() {
    let _machine = machine();
    let cluster = Cluster::start();
    let pipeline = chain(
        "p",
        "",
        &[
            "in, kind: file-source, pin: edge-1, config: {path: in.jsonl, follow: true}",
            "fill, kind: interpolate, config: {fields: valeu, default: 0}",
            "trim, kind: map, config: {keep: [row, vlaue, rare, sensro]}",
            "out, kind: file-sink, pin: edge-1, config: {path: out.csv, columns: [row, vlaue, rare]}",
        ],
    );
    cluster.write("in.jsonl", &readings(5, 1));
    cluster.apply(&pipeline).ok();
    for words in [
        "`trim` names the field `sensro`",
        "`fill` names the field `valeu`",
        "`out` names the column `vlaue`",
        "`rare`",
    ] {
        cluster.wait_for_warning("p", Some(words));
    }
    cluster.append("in.jsonl", "{\"row\":5,\"rare\":1}\n");
    eventually("it has come", || {
        (!cluster.pipeline("p")["warnings"].to_string().contains("`rare`")).then_some(())
    });
}

#[test]
fn a_pipeline_that_its_own_limit_starves_is_told_so() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(1000, 10));
    let pipeline = counts_pipeline("p", "loop: true, rate: 3000");
    cluster.apply(&pipeline.replace("mode: advise", "cpu_limit: {min: 10m, max: 10m}")).ok();
    eventually("it has a finding", || {
        (cluster.pipeline("p")["finding"]["kind"] == "limit-too-low").then_some(())
    });
}

#[test]
fn idle_pipelines_leave_their_cpu_to_a_busy_one() {
    let _machine = whole_machine();
    let workspace = Workspace::new();
    let fleet = workspace.write(
        "fleet.yaml",
        "sites: [{name: edge, kind: edge, lan: {latency: 0ms, bandwidth: 1Gbps}}]\nnodes: [{name: edge-1, site: edge, cores: 1, memory: 1GiB}]",
    );
    let cluster = Cluster::start_in(workspace, |up| _ = up.arg(fleet));
    cluster.write("in.jsonl", &readings(1000, 10));
    cluster.write("idle.jsonl", "");
    let pipeline = |name: &str, source: &str| {
        let source = format!("in, kind: file-source, config: {{{source}}}");
        let operators = [
            &source,
            "none, kind: filter, config: {expression: 'row < 0'}",
            "out, kind: file-sink, config: {path: NAME.out}",
        ];
        chain(name, "", &operators).replace("NAME", name).replace("mode: advise", "")
    };
    (0..5).for_each(|index| {
        _ = cluster.apply(&pipeline(&format!("idle-{index}"), "path: idle.jsonl, follow: true")).ok()
    });
    cluster.apply(&pipeline("busy", "path: in.jsonl, loop: true, rate: 1000000")).ok();
    // The floors of the other five would leave it 250m.
    eventually("it has more than the others' floors leave", || {
        (cluster.pipeline("busy")["workers"][0]["mean_limit_millicores"].as_f64() > Some(700.0)).then_some(())
    });
}

#[test]
fn a_changed_branch_is_watched_until_events_reach_it_and_going_back_keeps_the_days_total() {
    let _machine = machine();
    let fleet = Fleet::running("");
    fleet.declare_shops();
    let day = "day, kind: time-window, config: {size: 1d, aggregates: {total: sum(value)}}";
    let good = chain("t", EACH, &[SOURCE, ALARM, day, SINK]);
    let send = |hours: std::ops::Range<u64>, value: u32| {
        hours.for_each(|hour| {
            fleet.append(
                "a.jsonl",
                &format!("{}\n", json!({"timestamp": 1_699_920_000_000 + hour * 600_000, "value": value})),
            )
        })
    };
    fleet.apply(&good).ok();
    send(0..6, 10);
    fleet.wait_for_events("t@a", "day", 6);
    fleet.apply(&good.replace("sum(value)", "sum(valeu)")).ok();
    send(6..20, 0);
    fleet.wait_for_events("t@a", "alarm", 20);
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert_eq!(revision_states(&fleet), ["good", "on-trial"]);
    send(20..80, 10);
    eventually("the site has gone back", || (fleet.pipeline("t@a")["revision"] == 1).then_some(()));
    send(144..145, 10);
    assert_eq!(fleet.records("out.jsonl", 1)[0]["total"], 660);
}
