//! The jobs of a gateway, on a running fleet.

use std::sync::{Arc, Mutex};

use axum::Router;
use serde_json::{Value, json};

use crate::harness::{Cluster, Workspace, chain, eventually, machine};

#[test]
fn the_end_of_a_file_closes_windows_across_nodes_with_the_results_of_an_offline_run() {
    let _machine = machine();
    let cluster = Cluster::start();
    let row = |n: u64| {
        format!(
            "{}\n",
            json!({"at": {"ms": 1_700_000_000_000 + 60_000 * n}, "device": {"id": n % 3, "v": n}})
        )
    };
    cluster.write("in.jsonl", &(0..600).map(row).collect::<String>());
    let pipeline = chain(
        "p",
        "",
        &[
            "in, kind: file-source, pin: edge-1, config: {path: in.jsonl}",
            "hours, kind: time-window, replicas: 2, config: {key: device.id, time: at.ms, size: 1h, aggregates: {v: p50(device.v)}}",
            "all, kind: session-window, pin: cloud-1, config: {key: device.id, time: window_start, gap: 1d, aggregates: {n: count, v: sum(v)}}",
            "out, kind: file-sink, pin: cloud-1, config: {path: out.csv, format: csv, columns: [device.id, n, v]}",
        ],
    );
    cluster.apply(&pipeline).ok();
    cluster.wait_for_lines("out.csv", 4);
    let mut live: Vec<String> = cluster.read("out.csv").lines().skip(1).map(String::from).collect();
    live.sort();
    let [pipeline, input] =
        ["pipeline.yaml", "in.jsonl"].map(|name| cluster.path(name).display().to_string());
    let offline = cluster.weir(&["run", &pipeline, "--input", &format!("in={input}")]).ok();
    let cells = |record: &Value| format!("{},{},{}", record["device"]["id"], record["n"], record["v"]);
    assert_eq!(live, offline["outputs"]["out"].as_array().unwrap().iter().map(cells).collect::<Vec<_>>());
    assert!(live.iter().all(|row| row.contains(",11,")), "{live:?}");
}

#[test]
fn programs_that_fail_are_started_again_as_a_source_and_as_a_sink() {
    let _machine = machine();
    let cluster = Cluster::start_in(Workspace::new(), |up| _ = up.args(["--allow-program", "sh"]));
    let (marks, source) = (
        tempfile::tempdir().unwrap(),
        "[ -e ran ] || { touch ran; echo 1; echo no device >&2; exit 3; }; seq 2 6",
    );
    let stored = marks.path().join("stored");
    cluster.write("source.sh", source);
    cluster.write(
        "sink.sh",
        &format!(
            "while read -r line; do case $line in
            *3*) echo reject it is three; continue;;
            *5*) [ -e failed ] || {{ touch failed; exit 1; }};;
        esac; echo \"$line\" >>{}; echo ok; done",
            stored.display()
        ),
    );
    let pipeline = chain(
        "p",
        "",
        &[
            "in, kind: program-source, pin: edge-1, config: {command: [sh, source.sh], files: [source.sh], format: value}",
            "out, kind: program-sink, pin: edge-2, config: {command: [sh, sink.sh], files: [sink.sh]}",
        ],
    );
    cluster.apply(&pipeline.replace("[sh, source.sh]", "[bash, source.sh]")).fails(2, "--allow-program bash");
    cluster.apply(&pipeline).ok();
    let text = eventually("all are stored", || {
        std::fs::read_to_string(&stored).ok().filter(|text| text.contains("6}"))
    });
    assert_eq!(text, [1, 2, 4, 5, 6].map(|n| format!("{{\"value\":{n}}}\n")).concat());
    let letter =
        eventually("one is kept", || cluster.weir(&["dead-letters", "p"]).ok()["letters"].get(0).cloned());
    assert_eq!((&letter["reason"], &letter["record"]), (&json!("it is three"), &json!({"value": 3})));
    assert!(cluster.weir(&["logs", "p"]).ok().to_string().contains("no device"));
}

#[test]
fn an_http_sink_shapes_its_body_and_text_stays_text() {
    let _machine = machine();
    let (cluster, runtime, bodies) =
        (Cluster::start(), tokio::runtime::Runtime::new().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (listener, seen) =
        (runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap(), bodies.clone());
    let url = format!("http://{}", listener.local_addr().unwrap());
    runtime.spawn(
        axum::serve(
            listener,
            Router::new().fallback(async move |body: String| seen.lock().unwrap().push(body)),
        )
        .into_future(),
    );
    cluster.write("in.jsonl", "{\"s\":\"a\\\"},{\"}\n{}\n{\"s\":\"b\"}\n");
    let sink = format!(
        "out, kind: http-sink, pin: edge-1, config: {{url: '{url}', batch: 9, list: alerts, body: \"{{'text': s + '!'}}\"}}"
    );
    cluster
        .apply(&chain("p", "", &["in, kind: file-source, pin: edge-1, config: {path: in.jsonl}", &sink]))
        .ok();
    let alerts = eventually("both have come", || {
        let listed = |body: &String| {
            serde_json::from_str::<Value>(body).unwrap()["alerts"].as_array().unwrap().clone()
        };
        Some(bodies.lock().unwrap().iter().flat_map(listed).collect::<Vec<_>>())
            .filter(|alerts| alerts.len() >= 2)
    });
    assert_eq!(alerts, [json!({"text": "a\"},{!"}), json!({"text": "b!"})]);
    assert!(cluster.reasons("p", 1)[0].contains("cannot make the `body`"));
}
