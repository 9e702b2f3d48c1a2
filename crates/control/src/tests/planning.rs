//! Tests what a pipeline sees of the links and nodes that it Shares, and the order of moves.

use super::*;
use crate::{
    placement::{
        joint::{Group, Standing},
        topology::Resource,
    },
    policy::round::Memory,
    state::FleetSpec,
};

/// Returns a snapshot of all pipelines on nodes with this much memory, with a link for each pair.
pub fn measure(state: &State, memory_bytes: u64, pairs: &[(&str, &str, Option<f64>)]) -> pb::Snapshot {
    let capacity = Some(pb::Capacity { millicores: 1000, memory_bytes, speed: 1.0 });
    let link = |&(from, to, bps): &(&str, &str, Option<f64>)| pb::LinkLatency {
        from: from.into(),
        to: to.into(),
        latency_seconds: 0.04,
        bandwidth: bps.map(|bps| pb::Bandwidth { bps, ..Default::default() }),
        sent_bps: 0.0,
    };
    pb::Snapshot {
        nodes: state.nodes.keys().map(|name| pb::NodeMetrics { name: name.to_string(), capacity }).collect(),
        links: pairs.iter().map(link).collect(),
        pipelines: state.deployments.values().flat_map(|own| snapshot(own, 0.05, 0).pipelines).collect(),
        ..Default::default()
    }
}

fn add_node(state: &mut State, name: &str, site: &str) {
    let mut node = Node::clone(&state.nodes["edge"]);
    (node.agent.name, node.agent.site) = (name.into(), site.into());
    state.nodes.insert(name.into(), node.into());
}

#[test]
fn a_connector_is_planned_within_its_site_or_its_allow_and_only_where_an_agent_has_it() {
    let mut state = fleet();
    add_node(&mut state, "spare", "cloud-site");
    add_node(&mut state, "small", "cloud-site");
    for name in ["edge", "cloud", "spare", "small"] {
        let mut node = Node::clone(&state.nodes[name]);
        (node.agent.id, node.agent.loopback_id) = (name.into(), name.into());
        node.agent.connectors.extend((name != "small").then(|| "kafka".into()));
        state.nodes.insert(name.into(), node.into());
    }
    let text = PIPELINE
        .replace("file-source, pin: edge, config: {path: in}", "kafka-source, config: {brokers: k, topic: a}")
        .replace("file-sink, pin: cloud, config: {path: out}", "kafka-sink, config: {brokers: k, topic: b}")
        + "placement: {in: edge, out: cloud}";
    let mut allowed = |text: &str| {
        let deployment = apply(&mut state, text);
        let snapshot = measure(&state, 1 << 30, &[("edge", "cloud", None), ("edge", "spare", None)]);
        let built =
            scenario::build(&Topology::of(&state, &snapshot, Default::default()), &deployment).unwrap();
        Scenario::new(&built).unwrap();
        assert!(built.operators.iter().all(|operator| operator.pin.is_empty()));
        [0, 2].map(|index| built.operators[index].allow.join(" "))
    };
    assert_eq!(allowed(&text), ["edge", "cloud spare"]);
    assert_eq!(allowed(&text.replace("brokers: k", "brokers: localhost")), ["edge", "cloud"]);
    assert_eq!(
        allowed(&text.replace("name: out,", "name: out, allow: [edge, cloud-site],"))[1],
        "cloud edge spare"
    );
}

#[test]
fn a_link_that_two_sites_share_carries_the_traffic_of_both_and_is_as_wide_as_measured() {
    let mut state = fleet();
    add_node(&mut state, "other", "other-site");
    let declared = "sites: [{name: edge-site, kind: edge}, {name: other-site, kind: edge}, {name: hub, kind: edge}, {name: cloud-site, kind: cloud}]
links:
  - {between: [edge-site, hub], latency: 1ms, bandwidth: 1Gbps}
  - {between: [other-site, hub], latency: 1ms, bandwidth: 1Gbps}
  - {between: [hub, cloud-site], latency: 3ms, bandwidth: 100Mbps}";
    let file = Document::parse("test", declared).unwrap().fleet_message().unwrap();
    state.fleet = FleetSpec::default().with_file(file).unwrap().into();
    let deployment = apply(&mut state, PIPELINE);
    apply(&mut state, &PIPELINE.replace("name: p", "name: q").replace("pin: edge", "pin: other"));
    let mut snapshot = measure(&state, 1 << 30, &[("edge", "cloud", Some(4e6)), ("other", "cloud", None)]);
    let uplink = |snapshot: &pb::Snapshot| {
        let topology = Topology::of(&state, snapshot, Default::default());
        assert_eq!(topology.load(Resource::Wan("hub", "cloud-site")), 1.6e6);
        let built = scenario::build(&topology, &deployment).unwrap();
        let link = built.links.into_iter().find(|link| link.between == ["cloud-site", "hub"]).unwrap();
        assert!((link.latency_seconds - 0.03).abs() < 1e-6);
        (link.reverse_bandwidth_bps.unwrap() / 1e5).round() / 10.0
    };
    assert_eq!(uplink(&snapshot), 3.1);
    snapshot.links[0].bandwidth.as_mut().unwrap().age_seconds = 1000.0;
    assert_eq!(uplink(&snapshot), 99.1, "it may have recovered, and is probed before a plan relies on that");
}

#[test]
fn an_old_fast_measurement_does_not_hide_a_link_that_has_degraded() {
    let mut state = fleet();
    ["a", "b"].into_iter().for_each(|name| add_node(&mut state, name, "edge-site"));
    let mut snapshot = measure(&state, 1 << 30, &[("edge", "a", Some(1e9)), ("edge", "b", Some(4e6))]);
    snapshot.links[0].bandwidth.as_mut().unwrap().age_seconds = 86_400.0;
    assert_eq!(Topology::of(&state, &snapshot, Default::default()).capacity(Resource::Uplink("edge")), 4e6);
}

#[test]
fn the_one_node_with_room_is_seen_among_hundreds() {
    let mut state = fleet();
    (0..300).for_each(|index| add_node(&mut state, &format!("n{index:03}"), &format!("s{}", index / 30)));
    let deployment = apply(&mut state, PIPELINE);
    let speakers: Vec<_> = (0..10).map(|site| format!("n{:03}", 30 * site)).chain(["edge".into()]).collect();
    let mut snapshot =
        measure(&state, 1 << 30, &Vec::from_iter(speakers.iter().map(|name| (name.as_str(), "cloud", None))));
    let full = |name: &weir_model::ids::NodeName| pb::WorkerMetrics {
        node: name.to_string(),
        used_millicores: 950.0,
        ..Default::default()
    };
    let workers = state.nodes.keys().filter(|name| name.as_str() != "n287").map(full).collect();
    snapshot.pipelines.push(pb::PipelineMetrics { name: "z".into(), workers, ..Default::default() });
    let built = scenario::build(&Topology::of(&state, &snapshot, Default::default()), &deployment).unwrap();
    assert!(
        built.nodes.len() < 30 && built.nodes.iter().any(|node| node.name == "n287"),
        "{}",
        built.nodes.len()
    );
    let scenario = Scenario::new(&built).unwrap();
    assert!(scenario.pause_seconds(1, scenario.fleet.node("n287").unwrap()).is_finite());
}

#[test]
fn moves_that_need_each_other_s_memory_wait_their_turn_or_are_not_made() {
    let mut state = fleet();
    add_node(&mut state, "spare", "edge-site");
    apply(&mut state, PIPELINE);
    apply(&mut state, &format!("{}placement: {{count: cloud}}", PIPELINE.replace("name: p", "name: q")));
    let mut snapshot = measure(&state, 1000, &[("edge", "cloud", None), ("edge", "spare", None)]);
    for count in
        snapshot.pipelines.iter_mut().flat_map(|own| &mut own.operators).filter(|own| own.name == "count")
    {
        count.levels = Some(pb::OperatorLevels { state_bytes: 600, ..Default::default() });
    }
    let topology = Topology::of(&state, &snapshot, Default::default());
    let group =
        Group::gather(&topology, &topology.tenants["q"], (false, 0.9), |_| Standing::Free(1.0)).unwrap();
    let order = |p_goes_to: &str| {
        let planned = |(operator, to): (&str, &str)| pb::PlannedMove {
            operator: operator.into(),
            to: to.into(),
            ..Default::default()
        };
        let migrations = [("q/count", "edge"), ("p/count", p_goes_to)].map(planned).into();
        let stages = group.settle(&topology, &pb::PlanResponse { migrations, ..Default::default() })?.stages;
        Some(Vec::from_iter(stages.iter().map(|stage| group.members[stage[0].0].as_str())))
    };
    assert_eq!([order("spare"), order("cloud")], [Some(vec!["p", "q"]), None]);
}

#[test]
fn a_move_that_needs_an_unknown_link_waits_for_its_probe() {
    let mut state = fleet();

    apply(&mut state, PIPELINE);
    let to_cloud = pb::PlannedMove { operator: "count".into(), to: "cloud".into(), ..Default::default() };
    let better = pb::PlanResponse { migrations: vec![to_cloud], ..plan(0.1, 0.0) };
    let intervals_until_it_moves = |bps| {
        let (mut snapshot, mut memory, mut probes) =
            (measure(&state, 1 << 30, &[("edge", "cloud", bps)]), Memory::default(), 0);
        snapshot.pipelines[0].operators[0].output_size_bytes = Some(10.0);
        let moves = |&seed: &u64| {
            let mut round =
                memory.begin(&state, (&state.fleet.checked, Default::default()), Ok(&snapshot), seed);

            let decision = round.conclude(0, Ok((Default::default(), better.clone())));
            probes += round.probes.iter().filter(|pair| **pair == ("edge", "cloud")).count();
            decision.is_some_and(|decision| !decision.migrations.is_empty())
        };
        ((1..20).find(moves), probes)
    };
    assert_eq!([Some(1e8), None].map(intervals_until_it_moves), [(Some(3), 0), (Some(6), 6)]);
}
