//! What the CLI shows of a running system: where latency goes, snapshots, and status.

use std::io::{BufRead, BufReader};

use serde_json::Value;

use crate::harness::{
    Cluster, Process, counts_pipeline, eventually, machine, misplaced_pipeline, program, readings, weir,
    whole_machine,
};

/// Waits until one kind of delay is most of the whole.
#[track_caller]
fn latency_spent_on(cluster: &Cluster, kind: &str) -> Value {
    eventually(&format!("most of the time goes to {kind}"), || {
        let latency = cluster.weir(&["explain", "p"]).ok()["latency"].clone();
        let whole: f64 = latency["total"].as_object()?.values().filter_map(Value::as_f64).sum();
        let adds_up = (0.7..1.4).contains(&(whole / latency["mean_ms"].as_f64()?));
        (adds_up && latency["total"][kind].as_f64()? > 0.6 * whole).then_some(latency)
    })
}

#[test]
fn latency_is_put_down_to_a_long_link_a_low_limit_or_a_queue_and_adds_up() {
    let _machine = whole_machine();
    let cluster = Cluster::with_link("latency: 80ms, bandwidth: 1Gbps");
    cluster.write("in.jsonl", &readings(100, 10));
    cluster.apply(&counts_pipeline("p", "loop: true, rate: 200")).ok();
    let latency = latency_spent_on(&cluster, "links_ms");
    assert!(latency["summary"].as_str().unwrap().contains("from edge-1 to cloud-1"), "{latency:#}");
    assert!(latency["stages"][2]["delays"]["links_ms"].as_f64() > Some(75.0), "{latency:#}");

    let local = |source: &str, settings: &str| {
        cluster.weir(&["delete", "p"]).ok();
        cluster.apply(&(counts_pipeline("p", source).replace("cloud-1", "edge-1") + settings)).ok();
    };
    local("loop: true, rate: 1000000", "cpu_limit: {min: 50m, max: 50m}");
    latency_spent_on(&cluster, "throttling_ms");
    // Rows wait for a micro-batch to fill.
    local("loop: true, rate: 20}, priority: {field: urgent", "scheduler: micro-batch:1000");
    latency_spent_on(&cluster, "queues_ms");
    cluster.weir(&["explain", "q"]).fails(2, "did you mean `p`");
}

#[test]
fn a_snapshot_plans_like_the_live_system_and_status_can_be_watched() {
    let _machine = machine();
    let cluster = Cluster::start();
    let file = cluster.path("now.yaml").display().to_string();
    eventually("an empty fleet can be written", || {
        cluster.weir(&["snapshot", "-o", &file]).ok()["nodes"].get(2).cloned()
    });
    assert_eq!(weir(&["validate", &file]).ok()["files"][0]["kind"], "fleet");

    let mut watcher = Process::spawn(program("weir").args([
        "status",
        "--watch",
        "--every",
        "200ms",
        "--server",
        &cluster.server,
    ]));
    let mut lines = BufReader::new(watcher.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "Nodes: 3 ready. Pipelines: none.");
    cluster.write("in.jsonl", &readings(100, 10));
    cluster.apply(&misplaced_pipeline("mode: advise")).ok();
    cluster
        .apply(
            &(counts_pipeline("7", "loop: true, rate: 50").replace("name: 7", "name: '7'")
                + "slo: {p95: 1ms}"),
        )
        .ok();
    assert!(lines.take(5000).any(|line| line == "Nodes: 3 ready. Pipelines: 1 LATE (7), 1 on time."));
    cluster.weir(&["status", "--watch"]).fails(2, "one document");
    assert_eq!(cluster.weir(&["status", "7"]).ok()["pipelines"].as_array().unwrap().len(), 1);
    assert_eq!(cluster.weir(&["explain", "--pipeline", "7"]).ok()["pipeline"], "7");

    eventually("both are measured", || {
        let operators = cluster.weir(&["snapshot", "-o", &file]).ok()["operators"].clone();
        (operators.get(5).is_some() && operators[4]["selectivity"].as_f64()? > 0.0).then_some(())
    });
    let plan = weir(&["plan", &file, "--iterations", "200"]).json;
    assert_eq!(plan["blockers"][0]["subject"], "7/out", "{plan:#}");
    let what_if = cluster
        .write("what-if.yaml", &cluster.read("now.yaml").replace("max_latency: 1ms", "max_latency: 1s"));
    assert_eq!(weir(&["plan", &what_if, "--iterations", "200"]).ok()["placement"]["p/count"], "edge-1");

    let alone = cluster.write("p.json", &cluster.weir(&["snapshot", "p"]).ok().to_string());
    let rate = weir(&["evaluate", &alone]).ok()["metrics"]["wan_bytes_per_s"].as_f64().unwrap();
    let measured = cluster.weir(&["explain", "p"]).ok()["figures"]["wan_bytes_per_s"].as_f64().unwrap();
    assert!((0.5..2.0).contains(&(rate / measured)), "{rate} against {measured}");
    weir(&["simulate", &alone, "--duration", "5min"]).ok();
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, weir(&["completions", "bash"]).ok()["script"].as_str().unwrap()).unwrap();
    let script = format!("source {}", script.path().display());
    for (typed, completed) in [("weir expl", "explain"), ("weir status --wa", "--watch")] {
        let ask = format!(
            "COMP_WORDS=({typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _weir weir ${{COMP_WORDS[COMP_CWORD]}} x; echo $COMPREPLY"
        );
        let output =
            std::process::Command::new("bash").args(["-c", &format!("{script}\n{ask}")]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), completed);
    }
    assert!(weir(&["completions", "zsh"]).ok()["script"].as_str().unwrap().starts_with("#compdef weir"));
}
