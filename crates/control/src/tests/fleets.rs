//! Tests fleets of many sites: who joins, what may run where, and what each node is told.

use std::time::SystemTime;

use weir_model::ids::{NodeName, PipelineName};
use weir_operators::CATALOG;

use super::*;
use crate::{
    assignment::{Shares, probing, settle::settle},
    membership::{self, roster},
    placement::{
        joint::{Group, Standing},
        topology::Tenant,
    },
    policy::round::Memory,
    rollout::{declare, instances::ExpandedRevision, revise},
    state::Deployment,
};

pub const TEMPLATE: &str = "name: v
for_each: {kind: factory}
allow: {region: '${labels.region}'}
failover: true
operators:
  - {name: in, kind: file-source, pin: {role: plc}, config: {path: '${site}.jsonl'}}
  - {name: count, kind: running-count, config: {key: k}}
  - {name: total, kind: running-count, fleet_wide: true, allow: cloud-eu, config: {key: k}}
  - {name: out, kind: file-sink, fleet_wide: true, allow: cloud-eu, config: {path: out}}
streams: [{from: in, to: count}, {from: count, to: total}, {from: total, to: out}]
";

/// Builds factories `f00` and on, the even ones in the EU, each with a gateway `fNN-a`.
/// Each region has a cloud.
pub fn factories(count: usize) -> State {
    let site = |name: &str, kind: &str, region: &str| {
        format!(
            "- {{name: {name}, kind: {kind}, labels: {{region: {region}, kind: {}}}}}\n",
            kind.replace("edge", "factory")
        )
    };
    let (mut sites, mut nodes) = (String::new(), String::new());
    for region in ["eu", "us"] {
        sites += &site(&format!("cloud-{region}"), "cloud", region);
        nodes += &format!("- {{name: vm-{region}, site: cloud-{region}}}\n");
    }
    for index in 0..count {
        sites += &site(&format!("f{index:02}"), "edge", ["eu", "us"][index % 2]);
        nodes += &format!("- {{name: f{index:02}-a, site: f{index:02}, labels: {{role: plc}}}}\n");
    }
    let file =
        Document::parse("test", &format!("sites:\n{sites}nodes:\n{nodes}")).unwrap().fleet_message().unwrap();
    let mut state = State::new(CATALOG);
    declare::start(&mut state, Some(file)).unwrap();
    for node in state.nodes.iter_mut().map(|(_, node)| node).map(Arc::make_mut) {
        (node.connected, node.agent.id, node.agent.capacity_millicores) =
            (true, node.agent.name.clone(), 1000);
        node.agent.checkpoint_format = weir_proto::CHECKPOINT_FORMAT;
    }
    state
}

pub fn parse(text: &str) -> pb::Pipeline {
    Document::parse("test", text).unwrap().pipeline(CATALOG).unwrap()
}

pub fn declare(state: &mut State, request: pb::ApplyRequest) -> Result<pb::ApplyResponse, tonic::Status> {
    let mut changed = state.clone();
    declare::apply(&mut changed, &request, SystemTime::UNIX_EPOCH)
        .inspect(|_| *state = changed)
        .map_err(Into::into)
}

/// Deploys the pipeline as if its nodes had started it.
pub fn run(state: &mut State, pipeline: &pb::Pipeline, applied_revision: u64) {
    let (before, plan) = (state.clone(), revise::plan(state, pipeline).unwrap());
    state.generation += 1;
    let deployed =
        placement::deploy(plan.old.as_deref(), pipeline, &plan.shape, &plan.placement, state.generation);
    let deployed = Deployment { uid: pipeline.name.clone(), applied_revision, ..deployed };
    state.deployments.insert(pipeline.name.clone().into(), deployed.into());
    settle(&before, state);
}

fn running(count: usize) -> State {
    let mut state = factories(count);
    for part in ExpandedRevision::of(&parse(TEMPLATE), &roster::sites(&state), CATALOG).by_name.into_values()
    {
        run(&mut state, &part.unwrap(), 1);
    }
    state
}

#[test]
fn instances_and_their_copies_stay_in_their_regions_and_know_their_partners() {
    let state = running(6);
    let region = |node: &str| state.nodes[node].labels["region"].clone();
    for (index, instance) in state.parts(&"v".into()).skip(1).enumerate() {
        let gateway = format!("f{index:02}-a");
        assert_eq!(hosts(instance), [gateway.as_str()]);
        assert_eq!(instance.copy_holders[&gateway], format!("vm-{}", region(NodeName::of(&gateway))));
        assert_eq!(instance.partners["v"].operators["total"].node, "vm-eu");
    }
    assert_eq!(state.deployments["v"].partners.len(), 6);
    let peers =
        |node: &str| Shares::of(&state).assignment(&node.into()).peers.into_keys().collect::<Vec<_>>();
    assert_eq!(peers("f01-a"), ["vm-eu", "vm-us"]);
    assert_eq!(peers("vm-eu").len(), 7);
}

#[test]
fn a_selector_means_the_instance_s_own_site_and_a_pin_cannot_override_allow() {
    let mut state = factories(4);
    state.node_mut(&"f00-a".into()).unwrap().connected = false;
    let wait = |text: &str| {
        let instance = ExpandedRevision::of(&parse(text), &roster::sites(&state), CATALOG)
            .get(&"v@f00".into())
            .unwrap()
            .clone();
        revise::plan(&state, &instance)
            .map(|plan| plan.placement["in"].clone())
            .map_err(|refusal| tonic::Status::from(refusal).message().to_owned())
    };
    assert!(wait(TEMPLATE).unwrap_err().contains("it belongs at f00"));
    assert_eq!(wait(&TEMPLATE.replace("{role: plc}", "{site: f02}")).unwrap(), "f02-a");
    assert!(wait(&TEMPLATE.replace("{role: plc}", "vm-us")).unwrap_err().contains("`allow` is region=eu"));
}

#[test]
fn probes_and_the_planner_s_view_do_not_grow_with_the_fleet() {
    for count in [10, 100] {
        let state = running(count);
        let pairs = probing::pairs(&state);
        assert!(pairs.len() <= 2 * state.nodes.len(), "{} pairs", pairs.len());
        let capacity = Some(pb::Capacity { millicores: 1000, memory_bytes: 1 << 30, speed: 1.0 });
        let instance = &state.deployments["v@f03"];
        let snapshot = pb::Snapshot {
            nodes: state
                .nodes
                .keys()
                .map(|name| pb::NodeMetrics { name: name.to_string(), capacity })
                .collect(),
            links: pairs
                .iter()
                .map(|&(from, to)| pb::LinkLatency {
                    from: from.to_string(),
                    to: to.to_string(),
                    latency_seconds: 0.01,
                    ..Default::default()
                })
                .collect(),
            ..super::snapshot(instance, 0.01, 0)
        };
        let built = scenario::build(&Topology::of(&state, &snapshot, Default::default()), instance).unwrap();
        assert_eq!(
            built.nodes.iter().map(|node| &node.name).collect::<Vec<_>>(),
            ["f03-a", "vm-eu", "vm-us"]
        );
        let [_, count, total] = &built.operators[..] else { panic!("{:?}", built.operators) };
        assert_eq!((&count.allow[..], &*total.pin), (&["f03-a".to_owned(), "vm-us".to_owned()][..], "vm-eu"));
        Scenario::new(&built).unwrap();
    }
}

#[test]
fn instances_that_are_planned_together_stay_off_each_other_s_gateways() {
    let mut state = factories(2);
    let anywhere = TEMPLATE.replace("allow: {region: '${labels.region}'}", "placement: {count: vm-eu}");
    for part in ExpandedRevision::of(&parse(&anywhere), &roster::sites(&state), CATALOG).by_name.into_values()
    {
        run(&mut state, &part.unwrap(), 1);
    }
    let pairs = [("f00-a", "vm-eu", None), ("f01-a", "vm-eu", None)];
    let mut snapshot = super::planning::measure(&state, 1 << 30, &pairs);
    let counts =
        snapshot.pipelines.iter_mut().flat_map(|own| &mut own.operators).filter(|own| own.name == "count");
    counts.for_each(|count| count.cpu_seconds_per_event = Some(6e-4));
    let topology = Topology::of(&state, &snapshot, Default::default());
    let standing =
        |own: &Tenant| if own.deployment.name == "v" { Standing::Apart } else { Standing::Free(1.0) };
    let group = Group::gather(&topology, &topology.tenants["v@f00"], (true, 0.9), standing).unwrap();
    for site in ["f00", "f01"] {
        let count = group.request.operators.iter().find(|own| own.name == format!("v@{site}/count")).unwrap();
        assert_eq!(count.allow, [format!("{site}-a"), "vm-eu".to_owned()]);
    }
}

#[test]
fn a_change_that_would_empty_a_pipeline_or_break_a_site_is_refused_whole() {
    let mut state = running(2);
    let of = |text: &str| pb::ApplyRequest { pipelines: vec![parse(text)], ..Default::default() };
    declare(&mut state, of(TEMPLATE)).unwrap();
    let slip = of(&TEMPLATE.replace("kind: factory", "kind: factroy"));
    assert!(declare(&mut state, slip.clone()).unwrap_err().message().contains("remove every instance"));
    let mut fleet = state.fleet.message.clone();
    fleet.sites[2].labels.remove("region");
    let refusal =
        declare(&mut state, pb::ApplyRequest { fleet: Some(fleet), ..Default::default() }).unwrap_err();
    assert!(refusal.message().contains("f00 has no label `region`"), "{refusal}");
    assert_eq!(
        declare(&mut state, pb::ApplyRequest { prune: true, ..slip }).unwrap().pipelines[0].to_remove,
        ["v@f00", "v@f01"]
    );
}

#[test]
fn a_token_serves_one_key_until_it_expires_and_a_removed_key_never_again() {
    let mut state = factories(1);
    let invite = |state: &mut State, name: &str, site: &str, token: &str| {
        let request = pb::InviteNodeRequest { name: name.into(), site: site.into(), ..Default::default() };
        membership::invite(state, request, token.into(), 0)
            .map(|invitation| invitation.site)
            .map_err(|refusal| tonic::Status::from(refusal).code())
    };
    let enrol = |state: &mut State, token, key, now| {
        membership::enrol(state, token, key, (now, now + 100)).map(|(name, _)| name).ok()
    };
    assert_eq!(invite(&mut state, "f00-a", "", "t"), Err(tonic::Code::AlreadyExists));
    assert_eq!(invite(&mut state, "f00", "f01", "t"), Err(tonic::Code::InvalidArgument));
    invite(&mut state, "gw", "f00", "t").unwrap();
    assert_eq!(enrol(&mut state, Some("t"), "k1", 3600), None);
    assert_eq!(enrol(&mut state, Some("t"), "k1", 3599).unwrap(), "gw");
    assert_eq!(state.nodes["gw"].labels["region"], "eu");
    assert_eq!([Some("t"), None].map(|token| enrol(&mut state, token, "k2", 1)), [None, None]);
    assert_eq!(
        enrol(&mut state, None, "k1", 1_000_000).unwrap(),
        "gw",
        "even after its certificate has expired"
    );

    membership::revoke(&mut state, &"gw".into(), 1_000_000);
    roster::forget_removed(&mut state);
    assert_eq!(invite(&mut state, "gw", "", "u").unwrap(), "f00");
    assert_eq!([Some("u"), None].map(|token| enrol(&mut state, token, "k1", 1)), [None, None]);
    assert_eq!(enrol(&mut state, Some("u"), "k2", 1).unwrap(), "gw");
    let hello = pb::AgentHello { name: "gw".into(), ..Default::default() };
    let attaches = |key: &str| {
        membership::recognise(
            &mut state.clone(),
            &hello,
            Some(&membership::Certificate { key: key.into(), expires_at: 0, enrolled_at: None }),
        )
        .is_ok()
    };
    assert_eq!(["k1", "k2"].map(attaches), [false, true]);
}

#[test]
fn an_invitation_to_a_site_that_the_fleet_lacks_is_doubted() {
    let state = factories(1);
    assert_eq!(membership::doubt_site(&state, "f00"), None);
    assert!(membership::doubt_site(&state, "cloud-ue").unwrap().contains("no site `cloud-ue`"));
    assert_eq!(membership::doubt_site(&State::new(CATALOG), "anywhere"), None);
}

#[test]
fn in_a_large_fleet_content_instances_take_turns_with_the_planner_and_a_late_one_does_not() {
    let (state, mut memory, mut asked) = (running(200), Memory::default(), Vec::new());
    let stay = pb::PlanResponse { migrations: Vec::new(), ..plan(1.0, 0.0) };
    for seed in 0..6 {
        let metrics = |(name, own): (&PipelineName, &Arc<Deployment>)| {
            let shed_per_second = f64::from(*name == "v@f07");
            pb::PipelineMetrics { shed_per_second, ..super::snapshot(own, 0.01, 0).pipelines.remove(0) }
        };
        let pipelines = state.deployments.iter().map(metrics).collect();
        let snapshot = pb::Snapshot { pipelines, ..super::snapshot(&state.deployments["v"], 0.01, 0) };
        let mut round = memory.begin(&state, (&state.fleet.checked, Default::default()), Ok(&snapshot), seed);
        let due = round.due();
        due.iter().for_each(|&case| drop(round.conclude(case, Ok((Default::default(), stay.clone())))));
        let name = |&case: &usize| round.cases[case].deployment.name.to_string();
        asked.push(due.iter().map(name).collect::<Vec<_>>());
    }
    let [first, .., one, other] = &asked[..] else { unreachable!() };
    assert_eq!([first, one, other].map(Vec::len), [201, 129, 129]);
    assert!(one[0] == "v@f07" && other[0] == "v@f07");
    assert!(first.iter().all(|name| one.contains(name) || other.contains(name)));
}
