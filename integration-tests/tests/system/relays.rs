//! Gateways that cannot reach each other, and links that die without a word.

use rustix::process::Signal;

use crate::harness::{counts_pipeline, eventually, fleet::Fleet, machine, readings, wan::CONTROL};

#[test]
fn two_gateways_that_cannot_dial_each_other_stream_move_and_copy_through_a_relay_and_then_another() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    fleet.variables.remove("WEIR_NO_RELAY");
    fleet.use_tls();
    fleet.wan.cut(&["edge-1"], &["edge-2"]);
    // At first only one of the clouds can be the relay.
    fleet.wan.cut(&["edge-1"], &["cloud-2"]);
    fleet.start_all();
    fleet.write("in.jsonl", &readings(1000, 10));
    // With `failover`, nothing flows unless each gateway's copy reaches the other.
    let pipeline =
        |source| counts_pipeline("p", source).replace("cloud-1", "edge-2") + "allow: edge\nfailover: true";
    fleet.apply(&pipeline("loop: true, rate: 500")).ok();
    fleet.wait_for_lines("p.jsonl", 500);
    fleet.weir(&["migrate", "p/count", "--to", "edge-2"]).ok();
    assert!(fleet.log("edge-1").contains("edge-2 cannot be dialled, and is reached through cloud-1"));

    fleet.end("cloud-1", Signal::KILL);
    fleet.wan.heal(Some("cloud-2"));
    let rows = fleet.lines_of("p.jsonl") + 8000;
    fleet.wait_for_lines("p.jsonl", rows - 7000);
    fleet.apply(&pipeline(&format!("loop: true, limit: {}", rows + 60_000))).ok();
    fleet.assert_counted("p", rows + 60_000);
}

#[test]
fn while_events_flow_a_silent_cut_is_found_without_the_transport_s_keepalive() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    fleet.variables.insert("WEIR_KEEPALIVE", "1h");
    fleet.start_all();
    fleet.write("in.jsonl", &readings(1000, 10));
    fleet.apply(&counts_pipeline("p", "loop: true, rate: 100")).ok();
    fleet.wait_for_lines("p.jsonl", 200);
    fleet.wan.cut(&["edge-1"], &[CONTROL, "cloud-1"]);
    fleet.wait_for_state("edge-1", "disconnected");
    eventually("the agent knows too", || {
        fleet.log("edge-1").contains("it has stopped answering").then_some(())
    });
    eventually("the link is given up", || {
        let links = fleet.weir(&["status"]).ok()["links"].as_array()?.clone();
        links.iter().all(|link| link["from"] != "edge-1" || link["to"] != "cloud-1").then_some(())
    });
    fleet.wan.heal(None);
    fleet.wait_for_state("edge-1", "ready");
    fleet.wait_for_lines("p.jsonl", fleet.lines_of("p.jsonl") + 200);
}
