//! Tests the policy, placement and CPU limits, and holds the fixtures that the other tests share.
mod engines;
mod fleets;
mod planning;
mod replicas;
mod reviews;
mod rights;
mod rollouts;
mod survival;

use std::sync::Arc;

use weir_model::{
    files::Document,
    ids::{Millicores, OperatorName},
    pipeline::validate,
    scenario::Scenario,
};
use weir_operators::CATALOG;
use weir_proto::v1 as pb;

use crate::{
    health::assess,
    limits,
    placement::{self, scenario, topology::Topology},
    policy::{NoMoveReason, Policy},
    state::{Deployment, Move, Node, Ownership, State},
};

const PIPELINE: &str = "name: p
slo: {p95: 200ms}
operators:
  - {name: in, kind: file-source, pin: edge, config: {path: in}}
  - {name: count, kind: running-count, config: {key: k}}
  - {name: out, kind: file-sink, pin: cloud, config: {path: out}}
streams: [{from: in, to: count}, {from: count, to: out}]
";

fn hosts(deployment: &Deployment) -> Vec<&str> {
    deployment.hosts().into_iter().map(|node| node.as_str()).collect()
}

fn fleet() -> State {
    let node = |name: &str| {
        let agent = pb::AgentHello {
            checkpoint_format: weir_proto::CHECKPOINT_FORMAT,
            name: name.into(),
            site: format!("{name}-site"),
            capacity_millicores: 1000,
            ..Default::default()
        };
        (weir_model::ids::NodeName::from(name), Arc::new(Node { agent, connected: true, ..Node::default() }))
    };
    State { nodes: ["edge", "cloud"].map(node).into_iter().collect(), generation: 1, ..State::new(CATALOG) }
}

fn apply(state: &mut State, text: &str) -> Arc<Deployment> {
    let pipeline = Document::parse("test", text).unwrap().pipeline(CATALOG).unwrap();
    let shape = validate(&pipeline, CATALOG).unwrap();
    state.generation += 1;
    let placement = placement::place(state, &pipeline, &shape).unwrap();
    let deployment = placement::deploy(
        state.deployments.get(&pipeline.name).map(Arc::as_ref),
        &pipeline,
        &shape,
        &placement,
        state.generation,
    );
    let deployment = Deployment { uid: pipeline.name.clone(), ..deployment };
    state.deployments.insert(pipeline.name.clone().into(), Arc::new(deployment));
    limits::settle(state);
    state.deployments[&pipeline.name].clone()
}

fn snapshot(deployment: &Deployment, p95_seconds: f64, backlog_events: u64) -> pb::Snapshot {
    let operator = |(name, ownership): (&OperatorName, &Ownership)| pb::OperatorMetrics {
        name: name.to_string(),
        node: ownership.node.to_string(),
        offered_per_second: Some(1000.0),
        input_size_bytes: Some(200.0),
        output_size_bytes: Some(100.0),
        selectivity: Some(1.0),
        cpu_seconds_per_event: Some(1e-5),
        latencies: Vec::from_iter((*name == "out").then(|| pb::PriorityLatency {
            histogram: Some(pb::Histogram {
                upper_bounds_micros: vec![(p95_seconds * 1e6) as u64],
                counts: vec![1],
            }),
            ..Default::default()
        })),
        ..Default::default()
    };
    let capacity = Some(pb::Capacity { millicores: 1000, memory_bytes: 1 << 30, speed: 3.0 });
    pb::Snapshot {
        nodes: ["edge", "cloud"].map(|name| pb::NodeMetrics { name: name.into(), capacity }).into(),
        links: vec![pb::LinkLatency {
            from: "edge".into(),
            to: "cloud".into(),
            latency_seconds: 0.04,
            bandwidth: Some(pb::Bandwidth { bps: 1e8, ..Default::default() }),
            sent_bps: 0.0,
        }],
        pipelines: vec![pb::PipelineMetrics {
            name: deployment.name.to_string(),
            uid: deployment.uid.clone(),
            offered_per_second: 1000.0,
            p95_seconds: Some(p95_seconds),
            workers: vec![pb::WorkerMetrics { node: "edge".into(), backlog_events, ..Default::default() }],
            operators: deployment.operators.iter().map(operator).collect(),
            ..Default::default()
        }],
        ..Default::default()
    }
}

fn plan(cost_after: f64, added_latency: f64) -> pb::PlanResponse {
    let priced = |cost, latency| {
        let metrics = Some(pb::Metrics { latency_s: Some(latency), ..Default::default() });
        Some(pb::Evaluation { feasible: true, cost: Some(cost), metrics, ..Default::default() })
    };
    let migrations = vec![pb::PlannedMove::default()];
    pb::PlanResponse {
        before: priced(0.5, 0.04),
        after: priced(cost_after, 0.04 + added_latency),
        migrations,
        ..Default::default()
    }
}

struct Loop(Policy, Deployment);

impl Loop {
    /// Returns a loop that is past its warm-up.
    fn new() -> Loop {
        let mut run = Loop(Policy::default(), Deployment::clone(&apply(&mut fleet(), PIPELINE)));
        for _ in 0..3 {
            let calm = snapshot(&run.1, 0.05, 0);
            assert_eq!(run.interval(&calm, 1000, &plan(0.1, 0.0)), (None, Err(NoMoveReason::Cooldown)));
        }
        run
    }

    /// Runs an interval in which the tuner wants `millicores` on the edge. Returns the limit that was set,
    /// and the verdict on `plan`.
    fn interval(
        &mut self,
        snapshot: &pb::Snapshot,
        millicores: u32,
        plan: &pb::PlanResponse,
    ) -> (Option<u32>, Result<(), NoMoveReason>) {
        let Loop(policy, deployment) = self;
        let health = match policy.observe(deployment, assess(deployment, snapshot)) {
            Ok(health) => health,
            Err(hold) => return (None, Err(hold)),
        };
        let tuned = pb::TunedLimit { node: "edge".into(), millicores, ..Default::default() };
        let limit = policy
            .limits(deployment, &health, [&tuned].into_iter(), &Default::default(), &Default::default())
            .pop()
            .map(|(change, _)| change.to_millicores);
        deployment.limits.extend(limit.map(|limit| ("edge".into(), Millicores(limit))));
        (
            limit,
            policy
                .may_plan(deployment, &health, CATALOG)
                .and_then(|()| policy.judge(deployment, &health, Ok(plan), &[]))
                .map(drop),
        )
    }
}

#[test]
fn cuts_and_moves_wait_for_a_cause_that_lasts_and_raises_do_not() {
    let mut run = Loop::new();
    let (calm, better) = (snapshot(&run.1, 0.05, 0), plan(0.3, 0.0));
    assert_eq!(run.interval(&calm, 200, &better), (None, Err(NoMoveReason::Watching)));
    assert_eq!(run.interval(&calm, 300, &better), (None, Err(NoMoveReason::Watching)));
    assert_eq!(run.interval(&calm, 200, &better), (Some(300), Ok(())));
    assert_eq!(run.interval(&calm, 350, &better), (Some(350), Err(NoMoveReason::Cooldown)));
}

#[test]
fn a_slight_cut_waits_longer() {
    let mut run = Loop::new();
    run.1.limits.insert("edge".into(), Millicores(1000));
    let calm = snapshot(&run.1, 0.05, 0);
    let cuts: Vec<_> = (0..12).map(|_| run.interval(&calm, 850, &plan(0.5, 0.0)).0).collect();
    assert_eq!(cuts, [&[None; 11][..], &[Some(850)]].concat());
}

#[test]
fn noise_moves_nothing_and_limits_settle() {
    let mut run = Loop::new();
    let calm = snapshot(&run.1, 0.05, 0);
    let mut changes = 0;
    for interval in 0..200 {
        let noise = [0.9, 1.1, 1.0, 0.92, 1.08, 0.97, 1.03][interval % 7];
        let (limit, verdict) = run.interval(&calm, (500.0 * noise) as u32, &plan(0.5 * noise, 0.0));
        assert!(verdict.is_err());
        changes += usize::from(limit.is_some());
    }
    assert_eq!((changes, run.1.limits["edge"].0), (1, 550));
}

#[test]
fn a_silent_agent_stops_cuts_and_moves() {
    let mut run = Loop::new();
    let (calm, better) = (snapshot(&run.1, 0.05, 0), plan(0.3, 0.0));
    let mut partial = calm.clone();
    partial.pipelines[0].operators.retain(|operator| operator.node != "cloud");
    for snapshot in [&calm, &calm, &partial, &calm, &calm] {
        let (limit, verdict) = run.interval(snapshot, 150, &better);
        assert!(limit.is_none() && verdict.is_err());
    }
    assert!(run.interval(&partial, 150, &better).1.unwrap_err().explain().contains("unknown"));
}

#[test]
fn lateness_gets_cpu_first_and_a_shrinking_backlog_is_left_to_shrink() {
    let mut run = Loop::new();
    run.1.limits.insert("edge".into(), Millicores(300));
    let mut late =
        |backlog, millicores| run.interval(&snapshot(&run.1, 2.0, backlog), millicores, &plan(0.3, 0.0));
    assert_eq!(late(9000, 1000), (Some(1000), Err(NoMoveReason::MoreCpuFirst)));
    for backlog in [8000, 7000, 6000, 5000] {
        assert_eq!(late(backlog, 150), (None, Err(NoMoveReason::Draining)));
    }
    assert_eq!([6000, 7000, 8000].map(|backlog| late(backlog, 1000).1.is_ok()), [false, false, true]);
}

#[test]
fn no_saving_is_bought_with_lateness() {
    let mut run = Loop::new();
    assert_eq!(
        run.interval(&snapshot(&run.1, 0.05, 0), 1000, &plan(0.1, 0.15)).1,
        Err(NoMoveReason::WouldBeLate)
    );
}

#[test]
fn speed_is_bought_with_traffic_only_near_the_objective_or_where_a_user_has_said_so() {
    let mut faster = plan(0.1, -0.005);
    faster.after.as_mut().unwrap().metrics.as_mut().unwrap().wan_bytes_per_s = Some(5000.0);
    let verdict = |run: &mut Loop, p95| run.interval(&snapshot(&run.1, p95, 0), 1000, &faster).1;
    let mut run = Loop::new();
    assert_eq!(
        [0.05, 0.19].map(|p95| verdict(&mut run, p95)),
        [Err(NoMoveReason::OnlyFaster), Err(NoMoveReason::Watching)]
    );
    Arc::make_mut(&mut run.1.pipeline).objective = Some(pb::Objective { latency: 1.0, ..Default::default() });
    assert_eq!(verdict(&mut run, 0.05), Err(NoMoveReason::Watching));
}

#[test]
fn the_scenario_is_made_of_measurements() {
    let mut state = fleet();
    let deployment = apply(&mut state, &PIPELINE.replace("name: count,", "name: count, cpu: 1s,"));
    let mut snapshot = snapshot(&deployment, 0.05, 0);
    let neighbour = pb::WorkerMetrics { node: "edge".into(), used_millicores: 400.0, ..Default::default() };
    snapshot.pipelines.push(pb::PipelineMetrics { workers: vec![neighbour], ..Default::default() });
    let built = scenario::build(&Topology::of(&state, &snapshot, Default::default()), &deployment).unwrap();
    assert_eq!(
        ((1e3 * built.nodes[1].cores()).round(), built.nodes[1].speed(), built.links[0].latency_seconds),
        (556.0, 3.0, 0.04)
    );
    assert_eq!((built.operators[1].cpu_seconds, built.operators[2].max_latency_seconds), (1e-5, Some(0.2)));
    let scenario = Scenario::new(&built).unwrap();
    assert_eq!(scenario.evaluate(&scenario.current).metrics.unwrap().wan_bytes_per_s, Some(50_000.0));
}

#[test]
fn limits_never_add_up_to_more_than_a_node_has() {
    let mut state = fleet();
    for name in ["a", "b", "c", "d", "e", "f", "g", "h"] {
        apply(&mut state, &PIPELINE.replace("name: p", &format!("name: {name}")));
        let limits: Vec<u32> =
            state.deployments.values().map(|deployment| deployment.limits["edge"].0).collect();
        assert!(limits.iter().sum::<u32>() <= 1000 && limits.iter().all(|limit| *limit >= 125), "{limits:?}");
    }
}

#[test]
fn an_update_keeps_operators_where_they_are_unless_it_forbids_that() {
    let mut state = fleet();
    let first = apply(&mut state, PIPELINE);
    assert_eq!(first.operators["count"].node, "edge", "it starts beside what feeds it");
    let second = apply(
        &mut state,
        &format!("{}placement: {{count: cloud}}", PIPELINE.replace("pin: cloud", "pin: edge")),
    );
    assert_eq!((second.revision, &second.operators["count"]), (2, &first.operators["count"]));
    assert!(
        second.operators["out"].node == "edge"
            && second.operators["out"].incarnation > first.operators["out"].incarnation
    );
}

#[test]
fn a_limit_that_was_held_down_or_lifted_comes_back() {
    let mut state = fleet();
    let limit = |state: &mut State| {
        limits::settle(state);
        state.deployments["p"].limits["edge"].0
    };
    apply(&mut state, PIPELINE);
    apply(&mut state, &PIPELINE.replace("name: p", "name: neighbour"));
    assert_eq!(limit(&mut state), 500);
    state.deployments.remove("neighbour");
    assert_eq!(limit(&mut state), 1000);

    state.deployment_mut(&"p".into()).unwrap().wanted_limits.insert("edge".into(), Millicores(150));
    for (pending, expected) in
        [(Some(Move { from: "edge".into(), to: "cloud".into(), ..Default::default() }), 1000), (None, 150)]
    {
        state.deployment_mut(&"p".into()).unwrap().operators.get_mut("count").unwrap().moving = pending;
        assert_eq!(limit(&mut state), expected);
    }
}
