//! Tests the steering of pipelines that another engine runs.
use std::sync::Arc;

use weir_model::{
    files::Document,
    ids::{Epoch, Millicores},
    pipeline::{engine, validate},
};
use weir_operators::CATALOG;
use weir_proto::v1 as pb;

use super::fleet;
use crate::{
    failover::relocation,
    limits,
    placement::{self, steering},
    rollout::revise,
    state::{Deployment, Move, State},
    tests::hosts,
};

const JOB: &str = "name: job\nengine: {kind: external, pin: edge}\n";

/// Returns a view in which `in`, `count` and `out` run on these nodes.
fn view(nodes: [&str; 3]) -> pb::EngineView {
    let operators = ["in", "count", "out"].map(String::from);
    let stream =
        |pair: &[String]| pb::Stream { from: pair[0].clone(), to: pair[1].clone(), ..Default::default() };
    pb::EngineView {
        streams: operators.windows(2).map(stream).collect(),
        placement: operators.clone().into_iter().zip(nodes.map(String::from)).collect(),
        operators: operators.into(),
        running: true,
        nodes: vec!["cloud".into(), "edge".into()],
        ..Default::default()
    }
}

fn written(text: &str) -> pb::Pipeline {
    Document::parse("test", text).unwrap().pipeline(CATALOG).unwrap()
}

fn adopted(view: &pb::EngineView) -> (State, Deployment) {
    let mut state = fleet();
    let whole = steering::adopt(&state, &written(JOB), &"edge".into(), view).unwrap();
    let shape = validate(&whole, CATALOG).unwrap();
    let nodes = placement::place(&state, &whole, &shape).unwrap();
    state.deployments.insert("job".into(), Arc::new(placement::deploy(None, &whole, &shape, &nodes, 1)));
    limits::settle(&mut state);
    let deployment = Deployment::clone(&state.deployments["job"]);
    (state, deployment)
}

fn said(view: pb::EngineView, error: &str) -> pb::EngineStatus {
    let outcome = pb::EngineOutcome { steered_at: 1, error: error.into(), ..Default::default() };
    pb::EngineStatus { view: Some(view), outcome: Some(outcome), ..Default::default() }
}

fn moving_count_to_the_edge() -> Deployment {
    let (_, mut deployment) = adopted(&view(["edge", "cloud", "cloud"]));
    let pending = Move { from: "cloud".into(), to: "edge".into(), holds: true, ..Default::default() };
    deployment.operators.get_mut("count").unwrap().moving = Some(pending);
    deployment
}

fn count(deployment: &Deployment) -> (&str, bool, bool) {
    let owner = &deployment.operators["count"];
    (&owner.node, owner.held, owner.moving.is_some())
}

#[test]
fn a_job_is_taken_where_it_runs_and_with_the_limits_that_it_has() {
    let found = pb::EngineView {
        limits_millicores: [("cloud".into(), 700)].into(),
        ..view(["edge", "cloud", "cloud"])
    };
    let (_, deployment) = adopted(&found);
    assert_eq!(count(&deployment), ("cloud", false, false));
    assert_eq!(
        deployment.limits,
        [("cloud".into(), Millicores(700)), ("edge".into(), Millicores(1000))].into()
    );
    assert_eq!(steering::follow(&fleet(), &deployment, &said(found, ""), Epoch(9)), deployment);
}

#[test]
fn a_move_ends_where_the_engine_says() {
    let (before, after) = (view(["edge", "cloud", "cloud"]), view(["edge", "edge", "cloud"]));
    let follow =
        |view, error| steering::follow(&fleet(), &moving_count_to_the_edge(), &said(view, error), Epoch(9));
    assert_eq!(count(&follow(after.clone(), "")), ("edge", true, false));
    assert_eq!(count(&follow(before, "it did not resume")), ("cloud", false, false));
    assert_eq!(count(&follow(after, "it took too long")), ("edge", false, false));
}

#[test]
fn an_answer_to_an_earlier_request_is_no_answer() {
    let worker = pb::WorkerStatus { engine: Some(said(view(["edge"; 3]), "")), ..Default::default() };
    let asked_at = |steered_at| Deployment { steered_at, ..Default::default() };
    assert_eq!([1, 2].map(|at| steering::answer(&asked_at(at), &worker).is_some()), [true, false]);
}

#[test]
fn a_view_that_is_partial_or_makes_no_pipeline_changes_nothing() {
    let (_, deployment) = adopted(&view(["edge", "cloud", "cloud"]));
    let spoilers: [fn(&mut pb::EngineView); 4] = [
        |view| view.running = false,
        |view| _ = view.placement.remove("out"),
        |view| view.streams[1].to = "in".into(),
        |view| view.streams[1].to = "nobody".into(),
    ];
    for spoil in spoilers {
        let mut spoilt = view(["edge"; 3]);
        spoil(&mut spoilt);
        assert_eq!(steering::follow(&fleet(), &deployment, &said(spoilt, ""), Epoch(9)), deployment);
    }
}

#[test]
fn a_pause_that_is_no_time_is_not_planned_with() {
    let (_, deployment) = adopted(&view(["edge"; 3]));
    for (reported, kept) in [(2.5, 2.5), (-1.0, 0.0), (f64::NAN, 0.0), (f64::INFINITY, 0.0)] {
        let abilities = Some(pb::EngineAbilities { restart_seconds: reported, ..Default::default() });
        let next = steering::follow(
            &fleet(),
            &deployment,
            &said(pb::EngineView { abilities, ..view(["edge"; 3]) }, ""),
            Epoch(9),
        );
        assert_eq!(engine::abilities(&next.pipeline).unwrap().restart_seconds, kept);
    }
}

#[test]
fn a_pin_that_an_engine_cannot_honour_is_refused() {
    let abilities = Some(pb::EngineAbilities { cannot_move: "no savepoints".into(), ..Default::default() });
    let fixed = pb::EngineView { abilities, ..view(["edge", "cloud", "cloud"]) };
    let refusal = |pin: &str| {
        let pipeline = written(&format!("{JOB}operators: [{{name: count, pin: {pin}}}]"));
        steering::adopt(&fleet(), &pipeline, &"edge".into(), &fixed)
            .err()
            .map(|refusal| tonic::Status::from(refusal).message().to_owned())
    };
    assert_eq!(refusal("cloud"), None);
    assert_eq!(refusal("edge").unwrap(), "`count` is on cloud, and cannot go to its `pin`: no savepoints");
}

#[test]
fn the_node_that_talks_to_the_engine_is_waited_for() {
    let (mut state, _) = adopted(&view(["edge"; 3]));
    assert_eq!(steering::driver(&state, &written(JOB)).unwrap(), "edge");
    Arc::make_mut(state.nodes.get_mut("edge").unwrap()).connected = false;
    assert!(steering::driver(&state, &written(JOB)).unwrap_err().contains("is not connected"));
    assert_eq!(steering::driver(&state, &written(&JOB.replace("edge", "cloud"))).unwrap(), "cloud");
}

#[test]
fn what_runs_alone_on_a_node_without_an_agent_is_left_out() {
    let pods = |nodes: &[&str]| pb::EngineView {
        operators: nodes.iter().map(|node| node.to_string()).collect(),
        placement: nodes.iter().map(|node| (node.to_string(), node.to_string())).collect(),
        abilities: Some(pb::EngineAbilities { cannot_move: "they are pods".into(), ..Default::default() }),
        running: true,
        ..Default::default()
    };
    let (state, deployment) = adopted(&pods(&["closed", "edge"]));
    assert_eq!(hosts(&deployment), ["edge"]);
    let next = steering::follow(&state, &deployment, &said(pods(&["closed", "cloud", "edge"]), ""), Epoch(9));
    assert_eq!(hosts(&next), ["cloud", "edge"]);
    let refusal = steering::adopt(&state, &written(JOB), &"edge".into(), &pods(&["closed"])).unwrap_err();
    assert_eq!(tonic::Status::from(refusal).message(), "it runs only where there is no agent, as on closed");
}

#[test]
fn a_node_that_is_given_up_hands_the_engine_to_another() {
    let (mut state, mut deployment) = adopted(&view(["cloud"; 3]));
    let anywhere = written(&JOB.replace("pin: edge", "pin: {role: any}"));
    deployment.pipeline = Arc::new(engine::complete(&anywhere, "edge", &view(["cloud"; 3])));
    for node in state.nodes.iter_mut().map(|(_, node)| node) {
        Arc::make_mut(node).labels.insert("role".into(), "any".into());
    }
    let edge = Arc::make_mut(state.nodes.get_mut("edge").unwrap());
    (edge.connected, edge.lost) = (false, true);
    assert!(!steering::needs_another_driver(&state, &deployment));
    Arc::make_mut(state.nodes.get_mut("edge").unwrap()).drained = true;
    assert!(steering::needs_another_driver(&state, &deployment));
}

#[test]
fn a_job_and_the_node_that_talks_to_it_change_one_at_a_time() {
    let (state, _) = adopted(&view(["edge"; 3]));
    let is_taken = |driver: &str, config: &str| {
        let file = written(&JOB.replace("pin: edge", &format!("pin: {driver}{config}")));
        revise::plan(&state, &engine::complete(&file, driver, &view(["edge"; 3]))).is_ok()
    };
    let other = ", config: {resume_timeout: 9s}";
    assert_eq!(
        [is_taken("cloud", ""), is_taken("edge", other), is_taken("cloud", other)],
        [true, true, false]
    );
}

#[test]
fn a_drain_leaves_sources_and_sinks() {
    let (mut state, deployment) = adopted(&view(["edge"; 3]));
    Arc::make_mut(state.nodes.get_mut("edge").unwrap()).drained = true;
    let drained =
        relocation::decide(&state, &deployment, &pb::relocation_inputs::Cause::Drain("edge".into()));
    assert_eq!(drained.unwrap().migrations.iter().map(|own| &own.operator).collect::<Vec<_>>(), ["count"]);
}

#[test]
fn a_worker_keeps_room_for_what_has_moved_in() {
    let mut deployment = moving_count_to_the_edge();
    deployment.wanted_limits = [("cloud".into(), Millicores(600)), ("edge".into(), Millicores(150))].into();
    let next = steering::follow(&fleet(), &deployment, &said(view(["edge", "edge", "cloud"]), ""), Epoch(9));
    assert_eq!(next.wanted_limits["edge"].0, 750);
}

#[test]
fn a_revision_that_the_engine_took_back_is_a_problem_and_a_move_is_not() {
    let (state, deployment) = adopted(&view(["edge"; 3]));
    let problem = |of_moves: bool| {
        let mut status = said(view(["edge"; 3]), "it runs where it was");
        status.outcome.as_mut().unwrap().of_moves = of_moves;
        steering::problems(
            &state,
            &deployment,
            Some(&pb::WorkerStatus { engine: Some(status), ..Default::default() }),
        )
    };
    assert!(problem(false).unwrap().contains("has not taken this revision"));
    assert_eq!(problem(true), None);
}
