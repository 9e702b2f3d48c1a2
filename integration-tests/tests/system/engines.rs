//! The seam, with a simulated engine that Weir knows nothing about. Flink, Storm and Kubernetes have tests of their own.

use rustix::process::Signal;
use serde_json::{Value, json};
use weir_proto::v1 as pb;

use crate::harness::{
    Cluster, Workspace, counts_pipeline,
    engine::{Engine, Job},
    eventually,
    fleet::{Fleet, NODES},
    machine, quota_of, readings,
};

/// No other run's processes have this name.
fn name() -> String {
    format!("job{}", std::process::id())
}

fn pipeline(settings: &str) -> String {
    format!(
        "name: {}
slo: {{p95: 500ms}}
engine: {{kind: external, pin: edge-2, config: {{resume_timeout: 5s}}}}
operators: [{{name: read, pin: edge-1}}]
placement: {{parse: cloud-1, shrink: cloud-1, store: cloud-1}}
{settings}",
        name()
    )
}

fn restarting_in(restart_seconds: f64) -> Job {
    Job { abilities: pb::EngineAbilities { restart_seconds, ..Default::default() }, ..Job::default() }
}

fn moves(decision: &Value) -> bool {
    decision["migrations"][0].is_object()
}

#[test]
fn the_loop_prices_moves_by_what_the_engine_says_and_makes_them_together() {
    let (_machine, name) = (machine(), name());
    let sockets = tempfile::tempdir().unwrap();
    let cluster =
        Cluster::start_in(Workspace::new(), |up| _ = up.arg("--engine-sockets").arg(sockets.path()));
    let engine = Engine::start(&name, sockets.path(), restarting_in(3.0));
    let worker = engine.workers["cloud-1"].0.id();
    let cgroups = || std::fs::read_to_string(format!("/proc/{worker}/cgroup")).unwrap();
    let home = cgroups();

    cluster.apply(&pipeline("").replace("name: read", "name: reed")).fails(2, "no operator called `reed`");
    cluster.apply(&pipeline("pause_budget: 2s")).ok();
    let is_declined = |decision: &Value| decision["reason"].as_str().unwrap().contains("worth a pause");
    cluster.decision_when("a restart is found too long", is_declined);
    assert_eq!((engine.job().restarts, cluster.decisions().iter().any(moves)), (1, false));

    engine.job().abilities.restart_seconds = 0.5;
    let moved = cluster
        .decision_when("the loop has moved it", |decision| moves(decision) && decision["outcome"] == "done");
    assert_eq!(
        (moved["migrations"].as_array().unwrap().len(), &moved["migrations"][0]["pause_ms"]),
        (2, &json!(500.0))
    );
    let job = cluster.pipeline(&name);
    assert_eq!(engine.job().restarts, 2);
    assert_eq!(job["placement"], json!(engine.job().placement));
    assert_eq!(
        (&job["placement"]["shrink"], &job["placement"]["store"]),
        (&json!("edge-1"), &json!("cloud-1"))
    );
    assert_eq!(cluster.apply(&pipeline("pause_budget: 2s")).ok()["result"], "unchanged");
    assert_eq!(engine.job().restarts, 2);
    cluster.assert_replayed();
    eventually("the snapshot has the job", || {
        cluster.weir(&["snapshot"]).ok().to_string().contains("\"restart\":\"500ms\"").then_some(())
    });

    if cluster.has_cgroups() {
        eventually("an idle worker is cut to the floor", || {
            (quota_of(worker.into()) == 15_000).then_some(())
        });
    }
    cluster.weir(&["delete", &name]).ok();
    assert_eq!((cgroups(), engine.job().restarts), (home, 2));
}

#[test]
fn a_move_that_fails_is_taken_back_and_one_under_way_outlives_the_analyzer() {
    let (_machine, name) = (machine(), name());
    let mut fleet = Fleet::new();
    NODES.into_iter().for_each(|node| fleet.add_flags(node, &format!("--engine-socket {node}.sock")));
    fleet.start_all();
    let engine =
        Engine::start(&name, &fleet.own(""), Job { broken_node: Some("edge-2"), ..restarting_in(1.0) });
    fleet.apply(&pipeline("mode: advise")).ok();
    let (shrink, before) = (format!("{name}/shrink"), fleet.pipeline(&name)["placement"].clone());
    fleet.wait_for_problem(&name, Some("no CPU limit"));

    fleet
        .weir(&["migrate", &shrink, "--to", "cloud-2"])
        .fails(1, "its engine has workers on cloud-1, edge-1, edge-2");
    fleet.weir(&["migrate", &shrink, "--to", "edge-2"]).fails(1, "no disk on edge-2; it runs where it was");
    assert_eq!(
        [fleet.pipeline(&name)["placement"].clone(), json!(engine.job().placement.clone())],
        [before.clone(), before]
    );
    fleet.write("in.jsonl", &readings(1, 1));
    fleet.apply(&counts_pipeline(&name, "")).fails(2, "another engine");

    fleet.apply(&pipeline("mode: advise").replace("5s", "100s")).ok();
    engine.job().is_stalled = true;
    let client = fleet.workspace.clone();
    let asking = std::thread::spawn(move || client.weir(&["migrate", &shrink, "--to", "edge-1"]));
    eventually("the engine has the plan", || (engine.job().placement["shrink"] == "edge-1").then_some(()));
    fleet
        .weir(&["migrate", &format!("{name}/parse"), "--to", "edge-1"])
        .fails(1, "restarted for another move");
    for program in ["analyzer", "edge-2"] {
        fleet.end(program, Signal::KILL);
        fleet.start(program);
    }
    assert_eq!(asking.join().unwrap().code, 1);
    engine.job().is_stalled = false;
    fleet.decision_when("the move is recorded as done", |decision| {
        moves(decision) && decision["outcome"] == "done"
    });
    let operator =
        fleet.operator_when(&name, "shrink", "it has arrived", |operator| operator["node"] == "edge-1");
    assert_eq!(operator["held"], true);
    assert!(
        fleet.decisions().iter().all(|decision| decision["limits"] == json!([])),
        "limits that hold nowhere are not tuned"
    );

    engine.job().abilities.cannot_move = "its state is in memory".into();
    eventually("it has learned that", || fleet.pipeline(&name)["engine"]["cannot_move"].as_str().map(drop));
    fleet.weir(&["migrate", &format!("{name}/parse"), "--to", "edge-1"]).fails(1, "its state is in memory");
    let drained = fleet.weir(&["drain", "cloud-1"]).json;
    assert!(drained["staying"][format!("{name}/parse")].is_string(), "{drained:#}");
}

#[test]
fn a_file_with_an_engine_is_checked_without_one() {
    let workspace = Workspace::new();
    let validate = |text: &str| workspace.weir(&["validate", &workspace.write("job.yaml", text)]);
    let process = "name: api\nengine: {kind: process, pin: gw, config: {unit: api.service, metrics: 'http://localhost:1/m', histogram: h}}\n";
    validate(process).ok();
    validate(&format!(
        "{}for_each: {{kind: plant}}",
        process.replace("pin: gw", "pin: {role: api}").replace("api.service", "'api@${site}.service'")
    ))
    .ok();
    for (from, to, words) in [
        ("process", "proces", "unknown kind `proces`"),
        ("pin: gw, ", "", "`pin` is missing"),
        ("api.service", "'--all'", "not a unit's whole name"),
        ("unit: api.service, ", "", "nothing to adopt"),
        ("localhost", "me:secret@localhost", "credentials in a URL"),
        ("name: api", "name: api\nfailover: true", "the engine's own business"),
        ("name: api", "name: api\noperators: [{name: a, kind: map}]", "the engine's own business"),
    ] {
        validate(&process.replace(from, to)).fails(2, words);
    }
}
