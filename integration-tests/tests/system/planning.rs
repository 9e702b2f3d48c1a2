//! The control loop on a fleet whose pipelines compete, and whose links are not as declared.

use serde_json::Value;

use crate::harness::{
    Cluster, Workspace, chain, eventually, machine, misplaced_pipeline, readings, whole_machine,
};

const CROWDED: &str = "sites:
  - {name: plant, kind: edge, lan: {latency: 0ms, bandwidth: 10Gbps}}
  - {name: cloud, kind: cloud, lan: {latency: 0ms, bandwidth: 10Gbps}}
links: [{between: [plant, cloud], latency: 20ms, bandwidth: 4Mbps}]
nodes:
  - {name: gw-1, site: plant, cores: 0.45, memory: 1GiB}
  - {name: gw-2, site: plant, cores: 0.45, memory: 1GiB}
  - {name: vm, site: cloud, cores: 1, memory: 1GiB}";

/// Two pipelines overfill gw-1, and a third fills gw-2. Each needs a quarter of a core and a little more.
fn crowd(third_may_use: &str, third_team: &str) -> Cluster {
    let workspace = Workspace::new();
    let fleet = workspace.write("fleet.yaml", CROWDED);
    let cluster = Cluster::with_program(workspace, |up| _ = up.arg(fleet));
    cluster.write("in.jsonl", &readings(100, 10));
    std::fs::create_dir_all(cluster.path("teams/a")).unwrap();
    cluster.write("teams/a/in.jsonl", &readings(100, 10));
    for (name, team, slo, node, allowed) in [
        ("relaxed", third_team, "5s", "gw-2", third_may_use),
        ("pinned", "default", "500ms", "gw-1", "gw-1"),
        ("stuck", "default", "500ms", "gw-1", "plant"),
    ] {
        let operators: [&str; 3] = [
            &format!("in, kind: file-source, pin: {node}, config: {{path: in.jsonl, loop: true, rate: 5}}"),
            &format!(
                "work, kind: external, allow: [{allowed}], config: {{command: [test-operator], files: [data], key: sensor, settings: {{spin: 0.05}}}}"
            ),
            &format!("out, kind: file-sink, pin: {node}, config: {{path: {name}.jsonl}}"),
        ];
        cluster
            .apply(
                &chain(name, &format!("team: {team}\nslo: {{p95: {slo}}}"), &operators)
                    .replace("mode: advise", ""),
            )
            .ok();
    }
    cluster
}

fn bandwidth(cluster: &Cluster, from: &str, to: &str) -> Option<f64> {
    let status = cluster.weir(&["status"]).ok();
    status["links"].as_array()?.iter().find(|link| link["from"] == from && link["to"] == to)?["bandwidth_bps"]
        .as_f64()
}

fn moves(cluster: &Cluster) -> Vec<String> {
    let made = cluster.decisions().into_iter().filter(|decision| decision["migrations"][0].is_object());
    made.map(|own| format!("{} to {}", own["pipeline"], own["migrations"][0]["to"]).replace('"', ""))
        .collect()
}

#[test]
fn a_third_pipeline_makes_room_for_one_that_overfills_its_gateway() {
    let _machine = whole_machine();
    // An older kernel runs no team's programs.
    let has_teams = crate::teams::has_landlock();
    let cluster = crowd("plant, cloud", if has_teams { "a" } else { "default" });
    assert_eq!(bandwidth(&cluster, "gw-1", "vm"), None, "nothing relies on it yet");
    eventually("both have moved", || (moves(&cluster).len() >= 2).then_some(()));
    let is_on_time = |name| cluster.pipeline(name)["late"] == false;
    eventually("all three are on time", || {
        ["pinned", "stuck", "relaxed"].into_iter().all(is_on_time).then_some(())
    });
    assert_eq!(moves(&cluster), ["relaxed to vm", "stuck to gw-2"]);
    let names_it = |own: &Value| own["pipeline"] != "relaxed" && own.to_string().contains("relaxed");
    assert_eq!(cluster.decisions().iter().any(names_it), !has_teams);
    assert!(cluster.decisions().iter().all(|own| own["finding"]["kind"] != "fleet-too-small"));
    let probed = ["gw-1", "gw-2"].into_iter().find_map(|node| bandwidth(&cluster, node, "vm")).unwrap();
    assert!((1.5e6..6e6).contains(&probed), "{probed}");
    cluster.assert_replayed();
}

#[test]
fn a_fleet_with_no_joint_plan_says_what_it_lacks() {
    let _machine = whole_machine();
    let cluster = crowd("plant", "default");
    let finding = eventually("there is a finding", || {
        Some(cluster.pipeline("stuck")["finding"].clone()).filter(Value::is_object)
    });
    let message = finding["message"].as_str().unwrap();
    assert!(
        finding["kind"] == "fleet-too-small"
            && message.contains("with 2 neighbours")
            && message.contains("m of CPU"),
        "{finding}"
    );
    assert_eq!(moves(&cluster), [""; 0]);
    cluster.assert_replayed();
}

#[test]
fn a_link_that_carries_less_than_is_declared_is_measured_and_relieved() {
    let _machine = whole_machine();
    let cluster = Cluster::with_link("latency: 20ms, bandwidth: 4Mbps");
    // The emulator keeps the link that it started with.
    cluster
        .weir(&["apply", &cluster.write("claim.yaml", &cluster.read("fleet.yaml").replace("4Mbps", "1Gbps"))])
        .ok();
    cluster
        .write("in.jsonl", &readings(100, 10).replace('}', &format!(",\"note\":\"{}\"}}", "x".repeat(1500))));
    // By latency alone, the two places are as good as each other.
    let pipeline = misplaced_pipeline("slo: {p95: 500ms}\nobjective: {latency: 1}");
    cluster.apply(&pipeline.replace("rate: 1000", "rate: 500")).ok();
    let moved = cluster
        .decision_when("it has moved", |own| own["migrations"][0].is_object() && own["outcome"] == "done");
    assert!(moved["reason"].as_str().unwrap().contains("of its bandwidth"), "{moved}");
    assert!(moved["migrations"][0]["to"].as_str().unwrap().starts_with("edge"), "{moved}");
    let measured = bandwidth(&cluster, "edge-1", "cloud-1").unwrap();
    assert!((3.2e6..4.8e6).contains(&measured), "{measured}");
    eventually("it is on time", || (cluster.pipeline("p")["late"] == false).then_some(()));
}

#[test]
fn an_analyzer_plans_with_the_algorithm_that_it_is_given() {
    let _machine = machine();
    let cluster = Cluster::start_in(Workspace::new(), |up| _ = up.args(["--planner-algorithm", "mcts-uct"]));
    cluster.write("in.jsonl", &readings(1000, 10));
    cluster.apply(&misplaced_pipeline("")).ok();
    let moved = cluster
        .decision_when("it has moved", |own| own["migrations"][0].is_object() && own["outcome"] == "done");
    // The default algorithm is given 60 for a pipeline of this size.
    assert!(moved["iterations"].as_u64() > Some(100), "{moved}");
    cluster.assert_replayed();
}
