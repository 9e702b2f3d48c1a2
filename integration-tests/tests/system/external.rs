//! Operators that are other programs.

use std::{path::Path, process::Command};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{
    Cluster, Workspace, binary, counts_pipeline, cpu_cgroup, eventually, is_running, machine, readings,
    repository, signal, skip,
};

/// The pipeline and its files are where no agent may look.
struct Project {
    cluster: Cluster,
    files: Workspace,
}

fn allowing(workspace: Workspace) -> Cluster {
    Cluster::start_in(workspace, |up| _ = up.args(["--allow-program", "./count"]).env("WEIR_SECRET_A", "b"))
}

impl Project {
    fn new() -> Project {
        let (cluster, mut files) = (allowing(Workspace::new()), Workspace::new());
        files.server = cluster.server.clone();
        files.write(
            "count",
            &format!(
                "#!/bin/sh\nsleep 100 &\necho $! >> {}\nexec {}\n",
                files.path("children").display(),
                binary("test-operator").display()
            ),
        );
        std::fs::set_permissions(files.path("count"), std::os::unix::fs::PermissionsExt::from_mode(0o755))
            .unwrap();
        std::fs::create_dir(files.path("data")).unwrap();
        files.write("data/greeting", "hello");
        Project { cluster, files }
    }

    fn pipeline(source: &str) -> String {
        let external =
            "external, config: {command: [./count], files: [count, data], settings: {k: [1]}, timeout: 2s}";
        counts_pipeline("p", source).replace("running-count, config: {key: sensor, into: n}", external)
    }

    /// Of the program that last started on a node, once it has said `greeting`.
    fn pid(&self, node: &str, greeting: &str) -> u64 {
        eventually("the program has started", || {
            let logs = self.cluster.weir(&["logs", "p", "--node", node]).ok();
            let mut lines = logs["lines"].as_array()?.iter().rev().filter_map(|line| line["text"].as_str());
            let start = format!("count: {greeting} with {{\"k\":[1]}} and 0 secrets, as pid ");
            lines.find_map(|line| line.strip_prefix(&start))?.parse().ok().filter(|pid| is_running(*pid))
        })
    }

    fn stored_on(&self, node: &str) -> usize {
        self.cluster.path(&format!(".weir/agents/{node}/files")).read_dir().map_or(0, Iterator::count)
    }
}

#[test]
fn a_program_keeps_count_through_moves_kills_a_new_version_and_a_restart() {
    let _machine = machine();
    let mut project = Project::new();
    let Project { cluster, files } = &project;
    cluster.write("in.jsonl", &readings(1000, 40));
    let flowing = || cluster.wait_for_lines("p.jsonl", cluster.lines_of("p.jsonl") + 200);
    files.apply(&Project::pipeline("loop: true, rate: 1000")).ok();
    assert_eq!(["edge-1", "edge-2", "cloud-1"].map(|node| project.stored_on(node)), [2, 0, 0]);
    let first = project.pid("edge-1", "hello");
    if cluster.has_cgroups() {
        let status = cluster.pipeline("p");
        let worker =
            status["workers"].as_array().unwrap().iter().find(|worker| worker["node"] == "edge-1").unwrap();
        assert_eq!(cpu_cgroup(first), cpu_cgroup(worker["pid"].as_u64().unwrap()));
    }

    // With the analyzer's copies gone, only the node that it leaves can supply them.
    std::fs::remove_dir_all(cluster.path(".weir/analyzer/files")).unwrap();
    for node in ["edge-2", "cloud-1", "edge-1", "edge-2"] {
        flowing();
        cluster.weir(&["migrate", "p/count", "--to", node]).ok();
        flowing();
        signal(project.pid(node, "hello"), Signal::KILL);
    }
    assert!(!is_running(first) && project.stored_on("cloud-1") == 2);

    files.write("data/greeting", "again");
    let applied = files.apply(&Project::pipeline("loop: true, rate: 1000")).ok();
    assert!(applied["result"] == "updated" && applied["placement"]["count"] == "edge-2", "{applied}");
    std::fs::rename(files.path("data/greeting"), files.path("data/other")).unwrap();
    files
        .apply(&Project::pipeline("loop: true, rate: 1000"))
        .fails(1, "there is no greeting; the previous revision was applied again");
    std::fs::rename(files.path("data/other"), files.path("data/greeting")).unwrap();
    flowing();

    let last = project.pid("edge-2", "again");
    assert!(project.cluster.up.end(Signal::TERM).success() && !is_running(last));
    project.cluster = allowing(project.cluster.workspace.clone());
    project.files.server = project.cluster.server.clone();
    let rows = project.cluster.lines_of("p.jsonl") + 30_000;
    project.files.apply(&Project::pipeline(&format!("loop: true, limit: {rows}"))).ok();
    project.cluster.assert_counted("p", rows);

    let children =
        || project.files.read("children").lines().filter(|pid| is_running(pid.parse().unwrap())).count();
    assert_eq!(children(), 1);
    let (program, status) = (project.pid("edge-2", "again"), project.cluster.pipeline("p"));
    let worker =
        status["workers"].as_array().unwrap().iter().find(|worker| worker["node"] == "edge-2").unwrap();
    signal(worker["pid"].as_u64().unwrap(), Signal::KILL);
    eventually("the program has gone with its worker", || (!is_running(program)).then_some(()));
    if project.cluster.has_cgroups() {
        project.cluster.weir(&["delete", "p"]).ok();
        assert_eq!(children(), 0);
    }
}

#[test]
fn a_record_that_a_program_dies_or_hangs_on_costs_only_itself() {
    let _machine = machine();
    let Project { cluster, files } = Project::new();
    let acts = ["crash", "reject", "hang", "babble"];
    cluster.write(
        "in.jsonl",
        &acts.map(|act| format!("{}{{\"sensor\":\"x\",\"act\":\"{act}\"}}\n", readings(50, 1))).concat(),
    );
    let pipeline = Project::pipeline("");
    files.apply(&pipeline.replace("[./count]", "[sh, count]")).fails(2, "start it with --allow-program sh");
    files.apply(&pipeline.replace("data]", "absent]")).fails(2, "pipeline.yaml:5:64: cannot read");
    files.apply(&pipeline).ok();

    let counts: Vec<Value> =
        cluster.records("p.jsonl", 200).iter().map(|record| record["n"].clone()).collect();
    assert_eq!(counts, (1..=200).map(Value::from).collect::<Vec<_>>());
    let letters = cluster.weir(&["tail", "p", "--rejected", "--count", "4", "--duration", "60s"]).ok();
    let reasons =
        ["ended (exit status: 3)", "as asked", "did not answer Process within 2s", "not a JSON object"];
    for (index, (act, reason)) in acts.iter().zip(reasons).enumerate() {
        let letter = &letters["events"][index]["record"];
        assert!(
            letter["record"]["act"] == *act && letter["reason"].as_str().unwrap().contains(reason),
            "{letter}"
        );
    }
}

/// Returns `None` after saying that the test is skipped.
fn with_python() -> Option<Cluster> {
    let python = std::env::var("WEIR_TEST_PYTHON").unwrap_or_default();
    if !Command::new(&python).args(["-c", "import weir"]).status().is_ok_and(|status| status.success()) {
        skip("it needs WEIR_TEST_PYTHON to name a python3 that has clients/python installed");
        return None;
    }
    let path =
        format!("{}:{}", Path::new(&python).parent().unwrap().display(), std::env::var("PATH").unwrap());
    Some(Cluster::start_in(Workspace::new(), |up| {
        _ = up.args(["--allow-program", "python3"]).env("PATH", path)
    }))
}

#[test]
fn the_keyed_python_example_reports_each_sensor_that_falls_silent() {
    let _machine = machine();
    let Some(cluster) = with_python() else { return };
    cluster.write("readings.jsonl", &readings(6, 3));
    cluster.weir(&["apply", repository().join("examples/python/silence.yaml").to_str().unwrap()]).ok();
    cluster.weir(&["migrate", "silences/silence", "--to", "edge-2"]).ok();
    let mut silent = cluster.records("silences.jsonl", 9);
    silent.retain(|record| record["silent"] == true);
    silent.sort_by_key(Value::to_string);
    assert_eq!(
        silent,
        ["s0", "s1", "s2"].map(|sensor| serde_json::json!({"sensor": sensor, "silent": true, "n": 2}))
    );
}

#[test]
fn the_python_example_is_ten_lines_and_moves_with_its_state() {
    let _machine = machine();
    let Some(cluster) = with_python() else { return };
    let example = repository().join("examples/python");
    assert!(std::fs::read_to_string(example.join("peak.py")).unwrap().lines().count() <= 10);
    // Only the state knows of the first reading.
    cluster.write(
        "readings.jsonl",
        &format!(
            "{{\"sensor\":\"a\",\"temperature\":9}}\n{}",
            "{\"sensor\":\"a\",\"temperature\":1}\n".repeat(50_000)
        ),
    );
    cluster.weir(&["apply", example.join("peak.yaml").to_str().unwrap()]).ok();
    cluster.wait_for_lines("peaks.jsonl", 10);
    cluster.weir(&["migrate", "peaks/peak", "--to", "edge-2"]).ok();
    let records = cluster.records("peaks.jsonl", cluster.lines_of("peaks.jsonl") + 100);
    assert!(records.iter().all(|record| record["peak"] == 9));
}
