//! Nodes and services that die, and come back with their disks.

use std::thread;

use rustix::process::Signal;
use serde_json::{Value, json};
use weir_proto::v1::{self as pb, publish_service_client::PublishServiceClient};

use crate::harness::{
    broker::Broker,
    counts_pipeline, eventually,
    fleet::{Fleet, SERVICES},
    free_port, ledger, machine, post, quota_of, readings, skip,
    wan::CONTROL,
    with_ids,
};

#[test]
fn whoever_dies_at_whichever_step_of_a_move_there_is_one_owner_and_the_output_of_an_unmoved_run() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    // A node whose link is held must not pass for disconnected.
    fleet.variables.insert("WEIR_KEEPALIVE", "220s");
    fleet.start_all();
    fleet.write("in.jsonl", &readings(1000, 10));
    // A live move with much unacknowledged output sends a round first, and never pauses while its link is held.
    let settings = "placement: {count: edge-2}\nmoves: paused";
    fleet.apply(&(counts_pipeline("p", "loop: true, rate: 500") + settings)).ok();
    let workspace = &fleet.workspace.clone();
    let wait_until =
        |what, holds: &dyn Fn(&Value) -> bool| workspace.operator_when("p", "count", what, holds);
    for (step, victim) in ["prepare", "transfer", "committed"]
        .into_iter()
        .flat_map(|step| (0..3).map(move |victim| (step, victim)))
    {
        let at_rest =
            wait_until("it runs", &|count| count["state"] == "running" && count["moving_to"].is_null());
        let [from, to] =
            if at_rest["node"] == "edge-2" { ["edge-2", "cloud-2"] } else { ["cloud-2", "edge-2"] };
        fleet.wait_for_lines("p.jsonl", fleet.lines_of("p.jsonl") + 100);
        // Each step is held open by keeping from one party what it needs for the next.
        fleet.wan.hold(to, CONTROL);
        thread::scope(|scope| {
            scope.spawn(|| workspace.weir(&["migrate", "p/count", "--to", to]));
            eventually("the target has a worker", || fleet.workers(to).pop());
            if step != "prepare" {
                // The analyzer hears nothing of the target now, but the monitor does.
                thread::sleep(std::time::Duration::from_secs(1));
                eventually("the two have a link", || {
                    let links = workspace.weir(&["status"]).ok()["links"].as_array()?.clone();
                    let has =
                        |[a, b]: [&str; 2]| links.iter().any(|link| link["from"] == a && link["to"] == b);
                    (has([from, to]) && has([to, from])).then_some(())
                });
                fleet.wan.mend(to, CONTROL, (from, to));
                wait_until("it is paused", &|count| count["state"] == "paused");
            }
            if step == "committed" {
                fleet.wan.mend(from, to, (to, CONTROL));
                wait_until("it is committed", &|count| count["node"] == to && count["moving_to"] == to);
            }
            fleet.crash([CONTROL, from, to][victim]);
            fleet.wan.heal(None);
            fleet.start_all();
        });
        let after =
            wait_until("it is at rest", &|count| count["state"] == "running" && count["moving_to"].is_null());
        // Once the copy has begun, the agents may finish the move whoever has died.
        if step != "transfer" {
            assert_eq!(after["node"], if step == "committed" { to } else { from }, "{step}, {victim}");
        }
        let other = if after["node"] == to { from } else { to };
        eventually("the other end has no worker", || fleet.workers(other).is_empty().then_some(()));
    }
    let rows = fleet.lines_of("p.jsonl") + 10_000;
    fleet.apply(&counts_pipeline("p", &format!("loop: true, limit: {rows}"))).ok();
    fleet.assert_counted("p", rows);
}

#[test]
fn gateways_reboot_without_a_control_plane_and_repeat_nothing() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    fleet.add_flags("edge-2", "--enforcement auto");
    fleet.start_all();
    let input = readings(14_000, 10);
    fleet.write("in.jsonl", &input);
    let pipeline = with_ids(&counts_pipeline("p", "rate: 1000"))
        + "placement: {count: edge-2}\ncpu_limit: {min: 700m, max: 700m}";
    fleet.apply(&pipeline).ok();
    let has_cgroups = fleet.weir(&["status"]).ok()["nodes"][3]["enforcement"] != "cooperative";
    SERVICES.into_iter().for_each(|service| fleet.crash(service));
    for (lines, nodes) in
        [(1500, &["edge-1"][..]), (3500, &["edge-2"]), (10_500, &["edge-1", "edge-2", "cloud-1"])]
    {
        fleet.wait_for_lines("p.jsonl", lines);
        nodes.iter().for_each(|node| fleet.crash(node));
        if nodes.contains(&"cloud-1") {
            fleet.append("p.jsonl", "{\"row\":10");
        }
        nodes.iter().for_each(|node| fleet.start(node));
    }
    ledger::settle(&ledger::parse(&input), || fleet.read("p.jsonl"));
    match has_cgroups {
        true => assert_eq!(quota_of(fleet.workers("edge-2")[0]), 70_000),
        false => skip("the limit can be read back only from a cgroup"),
    }
}

#[test]
fn what_a_source_has_acknowledged_survives_a_crash_right_after() {
    let Some(mut broker) = Broker::find() else { return };
    let _machine = machine();
    broker.start("");
    let (mut fleet, runtime, peer) =
        (Fleet::running(""), tokio::runtime::Runtime::new().unwrap(), broker.peer("none"));
    let _entered = runtime.enter();
    let [http, grpc] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    // No checkpoint comes to their rescue.
    let pipeline = format!(
        "name: p
mode: advise
checkpoint_interval: 1h
operators:
  - {{name: http, kind: http-source, pin: edge-1, config: {{listen: '{http}'}}}}
  - {{name: grpc, kind: grpc-source, pin: edge-1, config: {{listen: '{grpc}'}}}}
  - {{name: mqtt, kind: mqtt-source, pin: edge-1, config: {{broker: 'mqtt://127.0.0.1:{}', topic: in}}}}
  - {{name: count, kind: running-count, pin: edge-1, config: {{key: sensor, into: n}}}}
  - {{name: out, kind: file-sink, pin: cloud-1, id_field: id, config: {{path: p.jsonl}}}}
streams: [{{from: http, to: count}}, {{from: grpc, to: count}}, {{from: mqtt, to: count}}, {{from: count, to: out}}]",
        broker.port
    );
    fleet.apply(&pipeline).ok();
    let mut input = Vec::new();
    for round in 0..4 {
        // Every other time, what was acknowledged has not left the node.
        fleet.wan.cut(&["edge-1"], if round % 2 == 0 { &["cloud-1"] } else { &[] });
        let mut rows = |source: &str| -> Vec<String> {
            let first = input.len();
            input.extend(
                (first..first + 200).map(|row| json!({"row": row, "sensor": source, "source": source})),
            );
            input[first..].iter().map(Value::to_string).collect()
        };
        let (posted, head) =
            (rows("http").join("\n"), format!("POST / HTTP/1.1\r\nIdempotency-Key: {round}"));
        let post =
            || eventually("it is accepted", || post(&http, &head, &posted).filter(|status| *status == 202));
        post();
        peer.publish("in", false, rows("mqtt"));
        let mut publisher = PublishServiceClient::new(weir_mesh::Dialer::default().channel(&grpc).unwrap());
        let request = pb::PublishRequest { messages: rows("grpc") };
        eventually("it is published", || runtime.block_on(publisher.publish(request.clone())).ok());
        fleet.crash("edge-1");
        fleet.wan.heal(None);
        fleet.start("edge-1");
        // As if the answer had been lost.
        post();
    }
    ledger::settle(&input, || fleet.read("p.jsonl"));
}

#[test]
fn each_service_is_missed_by_name_and_events_flow_without_it() {
    let _machine = machine();
    let mut fleet = Fleet::running("");
    fleet.write("in.jsonl", &readings(1000, 10));
    fleet.apply(&counts_pipeline("p", "loop: true, rate: 200")).ok();
    for (service, target) in [("planner", "cloud-2"), ("tuner", "edge-2"), ("monitor", "edge-1")] {
        let is_missed =
            |fleet: &Fleet| fleet.weir(&["status"]).ok()["warnings"].to_string().contains(service);
        fleet.end(service, Signal::KILL);
        eventually(&format!("the {service} is missed"), || is_missed(&fleet).then_some(()));
        fleet.wait_for_lines("p.jsonl", fleet.lines_of("p.jsonl") + 50);
        fleet.start(service);
        eventually(&format!("the {service} is back"), || (!is_missed(&fleet)).then_some(()));
        fleet.weir(&["migrate", "p/count", "--to", target]).ok();
    }
    let second = fleet.command("analyzer").output().unwrap();
    assert!(
        !second.status.success()
            && String::from_utf8_lossy(&second.stderr).contains("another analyzer is using")
    );
}
