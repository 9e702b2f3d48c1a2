//! Applying, deleting, stopping and starting again.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{
    Cluster, counts_pipeline, cpu_cgroup, eventually, is_running, machine, readings, signal,
};

#[test]
fn a_refused_apply_names_the_line_and_changes_nothing() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(100, 10));
    let good = counts_pipeline("p", "");
    assert_eq!(
        cluster.weir(&["apply", "--dry-run", &cluster.write("p.yaml", &good)]).ok()["result"],
        "created"
    );
    assert!(cluster.pipeline("p").is_null() && !cluster.path("p.jsonl").exists());

    cluster.apply(&good).ok();
    for (from, to, words) in [
        ("pin: cloud-1", "pin: cloud1", "pipeline.yaml:6:34: no node is called `cloud1`"),
        ("in.jsonl", "absent.jsonl", "pipeline.yaml:4:57: on edge-1: cannot read"),
        ("p.jsonl", "../outside.jsonl", "outside the paths that the agent allows"),
        ("p.jsonl", ".weir/analyzer/weir.db", "Weir's own files"),
        ("p.jsonl", "in.jsonl", "would feed on itself"),
        ("running-count", "tally", "pipeline.yaml:5:19: unknown kind"),
    ] {
        cluster.apply(&good.replace(from, to).replace("p.jsonl", "other.jsonl")).fails(2, words);
    }
    assert!(cluster.pipeline("p")["revision"] == 1 && !cluster.path("other.jsonl").exists());
    assert_eq!(cluster.apply(&good).ok()["result"], "unchanged");
    cluster.assert_counted("p", 100);

    let worker = cluster.pipeline("p")["workers"][0]["pid"].as_u64().unwrap();
    cluster.weir(&["delete", "p"]).ok();
    assert!(cluster.pipeline("p").is_null() && !is_running(worker));
    cluster.weir(&["delete", "p"]).fails(2, "no pipeline is called `p`");
}

#[test]
fn formats_fan_in_and_a_bad_row_is_counted_with_its_line() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("a.csv", "\u{feff}Week 9\r\nid;t\r\ncsv;1,5\r\ncsv;99\r\n");
    cluster.write(
        "b.txt",
        "1000,{\"e\":[{\"n\":\"id\",\"sv\":\"senml\"},{\"n\":\"t\",\"v\":\"2\"}],\"bt\":1000}\n\nbroken\n",
    );
    let pipeline = "name: p
operators:
  - {name: a, kind: file-source, pin: edge-1, config: {path: a.csv, format: csv}}
  - {name: b, kind: file-source, pin: edge-2, config: {path: b.txt, format: senml}}
  - {name: valid, kind: range-filter, config: {ranges: {t: {max: 50}}}}
  - {name: out, kind: file-sink, pin: cloud-1, config: {path: deep/out.jsonl}}
streams: [{from: a, to: valid}, {from: b, to: valid}, {from: valid, to: out}]";
    cluster.apply(pipeline).ok();
    let status = eventually("all rows are through", || {
        Some(cluster.pipeline("p"))
            .filter(|p| p["operators"][1]["rejected"] == 1 && p["operators"][2]["events_in"] == 3)
    });
    assert!(status["operators"][1]["last_rejection"].as_str().unwrap().starts_with("b.txt:3: not SenML"));
    cluster.wait_for_lines("deep/out.jsonl", 2);
    let mut output: Vec<String> = cluster.read("deep/out.jsonl").lines().map(str::to_owned).collect();
    output.sort();
    assert_eq!(output, [r#"{"id":"csv","t":1.5}"#, r#"{"id":"senml","t":2,"timestamp":1000}"#]);
}

#[test]
fn up_leaves_nothing_behind_and_carries_on_where_it_stopped() {
    let _machine = machine();
    let mut cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(1000, 10));
    cluster.apply(&counts_pipeline("p", "loop: true, rate: 1000")).ok();
    for signal in [Signal::TERM, Signal::KILL] {
        cluster.wait_for_lines("p.jsonl", cluster.lines_of("p.jsonl") + 500);
        let pids = |list: &Value| {
            list.as_array().unwrap().iter().map(|item| item["pid"].as_u64().unwrap()).collect::<Vec<_>>()
        };
        let workers = pids(&cluster.pipeline("p")["workers"]);
        let groups: Vec<_> =
            workers.iter().filter(|_| cluster.has_cgroups()).map(|pid| cpu_cgroup(*pid)).collect();
        let all = [workers, pids(&cluster.started["processes"])].concat();
        assert_eq!(all.len(), 9);

        let gone = || {
            !all.iter().any(|pid| is_running(*pid))
                && !groups.iter().any(|group| group.parent().unwrap().exists())
        };
        let status = cluster.up.end(signal);
        assert!(signal == Signal::KILL || (status.success() && gone()));
        eventually("everything has stopped", || gone().then_some(()));
        cluster = Cluster::start_in(cluster.workspace.clone(), |_| {});
    }
    let rows = cluster.lines_of("p.jsonl") + 10_000;
    cluster.apply(&counts_pipeline("p", &format!("loop: true, limit: {rows}"))).ok();
    cluster.assert_counted("p", rows);
}

#[test]
fn the_monitor_measures_and_advice_changes_nothing() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(100, 10));
    let filter = "kind: range-filter, config: {ranges: {row: {max: 9}}}";
    let pipeline = counts_pipeline("p", "loop: true, rate: 1000")
        .replace("kind: running-count, config: {key: sensor, into: n}", filter);
    cluster.apply(&(pipeline + "placement: {count: cloud-1}")).ok();
    let advised = |kind: &str| {
        cluster
            .decisions()
            .into_iter()
            .find(|decision| decision["outcome"] == "advised" && decision[kind] != json!([]))
    };
    let advice = eventually("a move is advised", || advised("migrations"));
    eventually("a limit is advised", || advised("limits"));
    assert_eq!(advice["migrations"][0]["from"], "cloud-1");

    let near = |value: &Value, expected: f64| {
        value.as_f64().is_some_and(|value| (value / expected - 1.0).abs() < 0.15)
    };
    let status = eventually("the measurements are right", || {
        Some(cluster.pipeline("p")).filter(|p| {
            near(&p["operators"][1]["selectivity"], 0.1)
                && near(&p["operators"][2]["offered_per_second"], 100.0)
        })
    });
    assert!(
        status["placement"]["count"] == "cloud-1" && status["workers"][0]["limit_millicores"] == 1000,
        "{status}"
    );
    // The emulated link takes 20 ms, less half a tick of its timer.
    assert!(status["p95_ms"].as_f64().unwrap() > 19.0);
    let links = cluster.weir(&["status"]).ok()["links"].clone();
    let across = links
        .as_array()
        .unwrap()
        .iter()
        .find(|link| link["from"] == "edge-1" && link["to"] == "cloud-1")
        .unwrap();
    assert!(across["latency_ms"].as_f64().unwrap() > 19.0);
}

#[test]
fn a_signalled_worker_and_an_analyzer_without_its_store_cost_no_event() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(8000, 10));
    cluster.apply(&counts_pipeline("p", "rate: 1000")).ok();
    for worker in cluster.pipeline("p")["workers"].as_array().unwrap() {
        signal(worker["pid"].as_u64().unwrap(), Signal::TERM);
    }
    std::fs::remove_dir_all(cluster.path(".weir/analyzer")).unwrap();
    signal(cluster.pid("analyzer"), Signal::KILL);
    eventually("the idle agent has joined the new store", || {
        let nodes = cluster.weir(&["status"]).json["nodes"].clone();
        (nodes[1]["state"] == "disconnected" && nodes[2]["state"] == "ready").then_some(())
    });
    cluster.assert_counted("p", 8000);
}

#[test]
fn rewiring_a_pipeline_with_full_queues_loses_nothing() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(1000, 10));
    let plain = counts_pipeline("p", "loop: true") + "cpu_limit: {max: 200m}\n";
    let pass = "  - {name: pass, kind: range-filter, pin: edge-2, config: {ranges: {row: {min: 0}}}}\nstreams:\n  - {from: pass, to: count}";
    let longer = plain.replace("to: count}", "to: pass}").replace("streams:", pass);
    let repinned = plain.replace("pin: cloud-1", "pin: edge-2");
    for pipeline in [&plain, &longer, &plain, &repinned] {
        assert_eq!(cluster.apply(pipeline).ok()["reset_operators"], json!([]));
        cluster.wait_for_lines("p.jsonl", cluster.lines_of("p.jsonl") + 1000);
    }
    let rekeyed = cluster.write("rekeyed.yaml", &repinned.replace("key: sensor", "key: row"));
    assert_eq!(cluster.weir(&["apply", "--dry-run", &rekeyed]).ok()["reset_operators"], json!(["count"]));

    // More than all queues hold, so that the source has not passed it.
    let rows = cluster.lines_of("p.jsonl") + 150_000;
    cluster.apply(&counts_pipeline("p", &format!("loop: true, limit: {rows}"))).ok();
    cluster.assert_counted("p", rows);
}
