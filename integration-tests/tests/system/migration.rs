//! Moves of running operators.

use std::thread;

use rustix::process::Signal;

use crate::harness::{
    Answer, Cluster, counts_pipeline, eventually, fleet::Fleet, machine, readings, signal, wan::CONTROL,
};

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

/// Starts a move to cloud-2 that takes seconds, does `harm` while the state is on its way, and checks that the
/// pipeline runs on with nothing missing. Returns the answer, and whether the operator has moved.
fn interrupt_a_move(mode: &str, harm: impl FnOnce(&Cluster)) -> (Answer, bool) {
    let _machine = machine();
    let cluster = Cluster::with_link("latency: 5ms, bandwidth: 1600Kbps");
    let local =
        |settings| counts_pipeline("p", settings).replace("cloud-1", "edge-2") + &format!("moves: {mode}");
    cluster.write("in.jsonl", &readings(60_000, 60_000));
    cluster.apply(&local("")).ok();
    cluster.wait_for_lines("p.jsonl", 60_000);
    cluster.apply(&local("loop: true, rate: 1000, limit: 70000")).ok();

    let answer = thread::scope(|scope| {
        let workspace = &cluster.workspace;
        let migrate = scope.spawn(|| workspace.weir(&["migrate", "p/count", "--to", "cloud-2"]));
        eventually("some state has arrived", || {
            let arrived = cluster.files_in(".weir/agents/cloud-2");
            arrived.iter().any(|path| path.parent().unwrap().ends_with("state")).then_some(())
        });
        assert_eq!(
            cluster.pipeline("p")["operators"][1]["state"],
            if mode == "live" { "running" } else { "paused" }
        );
        harm(&cluster);
        migrate.join().unwrap()
    });
    cluster.assert_counted("p", 70_000);
    let decision = eventually("the move has ended", || {
        let decisions = cluster.weir(&["decisions", "--only", "moves"]).json;
        decisions["decisions"]
            .as_array()?
            .iter()
            .find(|own| own["trigger"] == "manual" && own["outcome"] != "in-progress")
            .cloned()
    });
    let count = cluster.operator_when("p", "count", "it is at rest", |count| count["moving_to"].is_null());
    assert_eq!(count["node"], if decision["outcome"] == "done" { "cloud-2" } else { "edge-1" });
    (answer, decision["outcome"] == "done")
}

#[test]
fn a_move_whose_target_dies_is_undone() {
    interrupt_a_move("live", |cluster| signal(cluster.pid("cloud-2"), Signal::KILL)).0.fails(1, "was undone");
}

#[test]
fn a_move_whose_source_agent_dies_is_undone() {
    interrupt_a_move("paused", |cluster| signal(cluster.pid("edge-1"), Signal::KILL))
        .0
        .fails(1, "was undone");
}

#[test]
fn a_move_outlives_an_analyzer_that_is_killed_or_stopped() {
    for (mode, with) in [("paused", Signal::KILL), ("live", Signal::TERM)] {
        let (answer, has_moved) = interrupt_a_move(mode, |cluster| signal(cluster.pid("analyzer"), with));
        assert_eq!((answer.code, has_moved), (1, true));
    }
}

#[test]
fn while_the_analyzer_is_down_the_agents_finish_a_move_or_undo_it() {
    let _machine = machine();
    let mut fleet = Fleet::running("");
    fleet.write("in.jsonl", &readings(1000, 10));
    // A live move with much unacknowledged output sends a round first, and never pauses while its link is held.
    let settings = "placement: {count: edge-2}\nmoves: paused";
    fleet.apply(&(counts_pipeline("p", "loop: true, rate: 500") + settings)).ok();
    let workspace = &fleet.workspace.clone();
    for (from, to, finishes) in [("edge-2", "cloud-2", true), ("cloud-2", "edge-2", false)] {
        fleet.wan.hold(to, CONTROL);
        thread::scope(|scope| {
            scope.spawn(|| workspace.weir(&["migrate", "p/count", "--to", to]));
            eventually("the target has a worker", || fleet.workers(to).pop());
            // For the link between the two, which nobody reports while the target is held.
            thread::sleep(std::time::Duration::from_secs(1));
            fleet.wan.mend(to, CONTROL, (from, to));
            workspace.operator_when("p", "count", "it is paused", |count| count["state"] == "paused");
            fleet.crash(CONTROL);
        });
        if finishes {
            fleet.wan.heal(None);
        }
        fleet.wait_for_lines("p.jsonl", fleet.lines_of("p.jsonl") + 2000);
        fleet.wan.heal(None);
        fleet.start_all();
        let count = fleet.operator_when("p", "count", "it is at rest", |count| count["moving_to"].is_null());
        assert_eq!(count["node"], "cloud-2");
    }
    let rows = fleet.lines_of("p.jsonl") + 5000;
    fleet.apply(&counts_pipeline("p", &format!("loop: true, limit: {rows}"))).ok();
    fleet.assert_counted("p", rows);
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
