//! Moves of running operators.

use std::thread;

use rustix::process::Signal;

use crate::harness::{Answer, Cluster, counts_pipeline, eventually, machine, readings, signal};

#[test]
fn fifty_moves_under_load_give_the_output_of_an_unmoved_run() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(5000, 300));
    // The source goes on until the moves are over, however long they take.
    cluster.apply(&counts_pipeline("moved", "loop: true, rate: 4000")).ok();
    for target in ["cloud-1", "edge-2", "edge-1"].iter().cycle().take(50) {
        cluster.wait_for_lines("moved.jsonl", cluster.lines_of("moved.jsonl") + 1);
        let moved = cluster.weir(&["migrate", "moved/count", "--to", target]).ok();
        assert!(moved["from"] != *target && moved["pause_ms"].as_f64().unwrap() > 0.0, "{moved}");
    }
    assert_eq!(cluster.pipeline("moved")["placement"]["count"], "edge-2");

    let rows = cluster.lines_of("moved.jsonl") + 40_000;
    for name in ["moved", "unmoved"] {
        cluster.apply(&counts_pipeline(name, &format!("loop: true, limit: {rows}"))).ok();
        cluster.assert_counted(name, rows);
    }
    assert!(cluster.read("moved.jsonl") == cluster.read("unmoved.jsonl"));
}

#[test]
fn neighbours_move_at_once_with_open_windows_and_full_queues() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(60_000, 50));
    let pipeline = |name| {
        let mean = "  - {name: mean, kind: window-average, config: {key: sensor, fields: [value], size: 100}}\nstreams:\n  - {from: mean, to: out}";
        let pipeline = counts_pipeline(name, "")
            .replace("to: out}", "to: mean, buffer: 2MiB}")
            .replace("streams:", mean);
        pipeline.replace("to: out}", "to: out, buffer: 1, spool: 0}") + "cpu_limit: {max: 100m}\n"
    };
    let move_both = |targets: [&str; 2]| {
        thread::scope(|scope| {
            let moves =
                [("moved/count", targets[0]), ("moved/mean", targets[1])].map(|(operator, target)| {
                    let workspace = &cluster.workspace;
                    scope.spawn(move || workspace.weir(&["migrate", operator, "--to", target]).ok())
                });
            moves.map(|moved| moved.join().unwrap()["transferred_bytes"].as_u64().unwrap())
        })
    };
    cluster.apply(&pipeline("moved")).ok();
    // While the sink stands still, the queues before it fill.
    let sink = cluster.pipeline("moved")["workers"][0]["pid"].as_u64().unwrap();
    signal(sink, Signal::STOP);
    eventually("there is a queue", || {
        (cluster.pipeline("moved")["operators"][3]["backlog_events"].as_u64() > Some(5000)).then_some(())
    });
    let [_, carried] = move_both(["edge-2", "edge-2"]);
    signal(sink, Signal::CONT);
    assert!(carried > 200_000, "{carried} bytes is no queue");
    move_both(["cloud-1", "edge-1"]);
    move_both(["edge-1", "cloud-1"]);
    for name in ["moved", "unmoved"] {
        cluster.apply(&pipeline(name).replace("{max: 100m}", "{min: 500m}")).ok();
        cluster.wait_for_lines(&format!("{name}.jsonl"), 600);
    }
    assert!(cluster.read("moved.jsonl") == cluster.read("unmoved.jsonl"));
}

#[test]
fn a_window_that_moves_at_its_57th_event_closes_at_its_100th() {
    let _machine = machine();
    let cluster = Cluster::start();
    let rows = |range: std::ops::Range<u32>| {
        range.map(|value| format!("{{\"value\":{value}}}\n")).collect::<String>()
    };
    cluster.write("in.jsonl", &rows(0..57));
    let window = "count-window, config: {size: 100, aggregates: {n: count, sum: sum(value)}}";
    cluster
        .apply(
            &counts_pipeline("p", "follow: true")
                .replace("running-count, config: {key: sensor, into: n}", window),
        )
        .ok();
    cluster.operator_when("p", "count", "it has 57 events", |window| window["events_in"] == 57);
    cluster.weir(&["migrate", "p/count", "--to", "cloud-1"]).ok();
    cluster.append("in.jsonl", &rows(57..150));
    assert_eq!(cluster.records("p.jsonl", 1), [serde_json::json!({"n": 100, "sum": 4950})]);
}

#[test]
fn state_above_the_largest_message_moves_whole() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(2000, 2000).replace(":\"s", &format!(":\"{}", "s".repeat(34_000))));
    cluster.apply(&counts_pipeline("big", "")).ok();
    cluster.wait_for_lines("big.jsonl", 2000);
    let moved = cluster.weir(&["migrate", "big/count", "--to", "cloud-1"]).ok();
    assert!(moved["transferred_bytes"].as_u64().unwrap() > 64 << 20);
    cluster.apply(&counts_pipeline("big", "loop: true, limit: 4000")).ok();
    cluster.assert_counted("big", 4000);
}

/// Starts a move to cloud-2 that takes seconds, does `harm` while the operator is paused, and
/// checks that the pipeline then runs on where it was, with nothing missing.
fn interrupt_a_move(harm: impl FnOnce(&Cluster)) -> Answer {
    let _machine = machine();
    let cluster = Cluster::with_link("latency: 5ms, bandwidth: 800Kbps");
    let local = |settings| counts_pipeline("p", settings).replace("cloud-1", "edge-2");
    cluster.write("in.jsonl", &readings(60_000, 60_000));
    cluster.apply(&local("")).ok();
    cluster.wait_for_lines("p.jsonl", 60_000);
    cluster.apply(&local("loop: true, rate: 2000, limit: 70000")).ok();

    let answer = thread::scope(|scope| {
        let workspace = &cluster.workspace;
        let migrate = scope.spawn(|| workspace.weir(&["migrate", "p/count", "--to", "cloud-2"]));
        eventually("the operator is paused", || {
            (cluster.pipeline("p")["operators"][1]["state"] == "paused").then_some(())
        });
        harm(&cluster);
        migrate.join().unwrap()
    });
    cluster.assert_counted("p", 70_000);
    let count = &cluster.pipeline("p")["operators"][1];
    assert!(count["node"] == "edge-1" && count["moving_to"].is_null(), "{count}");
    assert!(
        cluster
            .decisions()
            .iter()
            .any(|decision| decision["trigger"] == "manual" && decision["outcome"] == "failed")
    );
    answer
}

#[test]
fn a_move_whose_target_dies_is_undone() {
    interrupt_a_move(|cluster| signal(cluster.pid("cloud-2"), Signal::KILL)).fails(1, "was undone");
}

#[test]
fn a_move_whose_source_agent_dies_is_undone() {
    interrupt_a_move(|cluster| signal(cluster.pid("edge-1"), Signal::KILL)).fails(1, "was undone");
}

#[test]
fn a_move_whose_analyzer_dies_is_undone_when_it_returns() {
    assert_eq!(interrupt_a_move(|cluster| signal(cluster.pid("analyzer"), Signal::KILL)).code, 1);
}

#[test]
fn an_analyzer_that_is_stopped_undoes_its_move_first() {
    interrupt_a_move(|cluster| signal(cluster.pid("analyzer"), Signal::TERM)).fails(1, "was undone");
}

#[test]
fn drain_moves_what_can_go_and_refusals_say_why() {
    let _machine = machine();
    let cluster = Cluster::start();
    cluster.write("in.jsonl", &readings(6000, 10));
    cluster.apply(&counts_pipeline("p", "rate: 2000")).ok();
    cluster.weir(&["migrate", "p/in", "--to", "edge-2"]).fails(1, "pinned to edge-1");
    cluster.weir(&["migrate", "p/cuont", "--to", "edge-2"]).fails(2, "did you mean `count`");
    cluster.weir(&["migrate", "p/count", "--to", "edge2"]).fails(2, "did you mean `edge-2`");

    let drained = cluster.weir(&["drain", "edge-1"]).ok();
    assert!(
        drained["migrations"][0]["operator"] == "count" && drained["staying"]["p/in"].is_string(),
        "{drained}"
    );
    assert_ne!(cluster.pipeline("p")["placement"]["count"], "edge-1");
    cluster.weir(&["migrate", "p/count", "--to", "edge-1"]).fails(1, "drained");
    cluster.weir(&["drain", "edge-1", "--undo"]).ok();
    cluster.weir(&["migrate", "p/count", "--to", "edge-1"]).ok();
    // A new `allow` moves it too, with its state.
    cluster
        .apply(&counts_pipeline("p", "rate: 2000").replace("name: count,", "name: count, allow: [cloud],"))
        .ok();
    assert_eq!(cluster.pipeline("p")["placement"]["count"], "cloud-1");
    cluster.assert_counted("p", 6000);
}
