//! Agents of the first release work beside this one's, since fleets upgrade a few gateways at a time.
//!
//! `WEIR_TEST_RELEASED` names that release's `weir-agent`, which `integration-tests/released/build` makes.

use rustix::process::Signal;

use crate::{
    fusion::check_generated_pipelines,
    harness::{counts_pipeline, fleet::Fleet, machine, readings},
};

fn with_released_agents(nodes: &[&str]) -> Fleet {
    let mut fleet = Fleet::new();
    let agent = std::env::var("WEIR_TEST_RELEASED").expect("WEIR_TEST_RELEASED is not set");
    fleet.other_agents = nodes.iter().map(|node| (node.to_string(), agent.clone().into())).collect();
    fleet.start_all();
    fleet
}

#[test]
#[ignore = "it needs the first release"]
fn generated_pipelines_give_the_same_on_released_agents_and_on_a_mix() {
    let _machine = machine();
    for nodes in [&["edge-1", "edge-2", "cloud-1"][..], &["edge-2"], &["edge-1"]] {
        check_generated_pipelines(&with_released_agents(nodes));
    }
}

#[test]
#[ignore = "it needs the first release"]
fn events_cross_between_releases_and_state_survives_an_upgrade_in_place() {
    let _machine = machine();
    let mut fleet = with_released_agents(&["edge-1", "cloud-1"]);
    fleet.write("in.jsonl", "");
    let pipeline = counts_pipeline("p", "follow: true");
    fleet.apply(&pipeline.replace("mode: advise", "mode: advise\nplacement: {count: cloud-1}")).ok();
    let rows = readings(6000, 50);
    let rows: Vec<&str> = rows.split_inclusive('\n').collect();
    for (step, part) in rows.chunks(1000).enumerate() {
        fleet.append("in.jsonl", &part.concat());
        match step {
            0 => fleet
                .weir(&["migrate", "p/count", "--to", "edge-2"])
                .fails(1, "the agent on cloud-1 is too old"),
            2 => drop(fleet.weir(&["migrate", "p/count", "--to", "edge-2"]).ok()),
            1 | 3 => {
                let node = ["cloud-1", "edge-1"][step / 2];
                fleet.end(node, Signal::TERM);
                fleet.other_agents.remove(node);
                fleet.start(node);
            }
            _ => {}
        }
        fleet.wait_for_lines("p.jsonl", 1000 * (step + 1));
    }
    fleet.assert_counted("p", rows.len());
}
