//! Tests checkpoint copies, failover, the move budget, and rejoining a restored store.
use weir_model::ids::Epoch;
use weir_operators::CATALOG;

use super::*;
use crate::{
    assignment::{Shares, settle::settle},
    failover::{self, rejoin},
    membership::liveness::Liveness,
    policy::budget::MoveBudget,
    state::{Deployment, Restored},
};

/// Builds a fleet in which `count` and `more` run on `edge`, and `spare` is at the same site.
fn three_nodes(more: &str) -> State {
    let mut state = fleet();
    let agent = pb::AgentHello { name: "spare".into(), ..state.nodes["edge"].agent.clone() };
    state.nodes.insert("spare".into(), Node { agent, connected: true, ..Node::default() }.into());
    state.nodes.iter_mut().map(|(_, node)| node).for_each(|node| Arc::make_mut(node).agent.id = "id".into());
    let more = format!(
        "  - {{name: more, kind: running-count, config: {{key: k}}, {more}}}\nstreams: [{{from: more, to: out}}, "
    );
    apply(&mut state, &PIPELINE.replace("to: out", "to: more").replace("streams: [", &more));
    settle(&State::new(CATALOG), &mut state);
    state
}

fn set(state: &mut State, node: &str, connected: bool, lost: bool) {
    let before = state.clone();
    let node = state.node_mut(&node.into()).unwrap();
    (node.connected, node.lost) = (connected, lost);
    settle(&before, state);
}

#[test]
fn a_copy_that_may_not_leave_its_site_gets_a_holder_when_a_node_there_attaches() {
    let mut state = three_nodes("");
    set(&mut state, "spare", false, true);
    let text =
        PIPELINE.replace("name: p", "name: q").replace("pin: cloud", "pin: edge") + "\nallow: edge-site";
    let before = state.clone();
    apply(&mut state, &text);
    settle(&before, &mut state);
    assert!(state.deployments["q"].copy_holders.is_empty());
    set(&mut state, "spare", true, false);
    assert_eq!(state.deployments["q"].copy_holders["edge"], "spare");
}

#[test]
fn a_copy_goes_only_where_it_is_allowed_and_stays_while_its_node_is_away() {
    let holder = |state: &State| {
        (state.deployments["p"].copy_holders["edge"].clone(), state.deployments["p"].operators["more"].copied)
    };
    assert_eq!(holder(&three_nodes("allow: [edge, cloud]")), ("cloud".into(), true));
    assert_eq!(holder(&three_nodes("allow: [edge]")), ("spare".into(), false));
    let mut state = three_nodes("");
    for (node, connected, lost, expected) in [
        ("spare", false, false, "spare"),
        ("edge", false, false, "spare"),
        ("spare", false, true, "spare"),
        ("edge", true, false, "cloud"),
        ("spare", true, false, "cloud"),
    ] {
        set(&mut state, node, connected, lost);
        assert_eq!(holder(&state), (expected.into(), true));
    }
}

#[test]
fn a_node_s_operators_are_replaced_together_and_only_from_a_copy_that_has_them() {
    let plan = |more, epoch, forced| {
        let mut state = three_nodes(more);
        state.node_mut(&"spare".into()).unwrap().unschedulable = true;
        set(&mut state, "edge", false, true);
        let held = [pb::HeldCopy { uid: "p".into(), node: "edge".into(), epoch }];
        let found = failover::replacements(
            &state,
            |_| Some(&held[..]),
            |_, _| false,
            &state.deployments["p"],
            &"edge".into(),
            forced,
        );
        assert!(found["in"].is_err());
        found["count"].clone().map(|replacement| (replacement.to, replacement.recovery.is_some()))
    };
    assert_eq!(plan("", 2, false), Ok(("cloud".into(), true)));
    assert!(plan("", 1, false).unwrap_err().contains("no copy"));
    assert_eq!(plan("", 1, true), Ok(("cloud".into(), false)));
    assert!(plan("allow: [edge-site]", 2, false).unwrap_err().contains("together with `more`"));
}

#[test]
fn time_under_suspicion_does_not_count_toward_a_loss() {
    let (mut state, mut liveness) = (three_nodes(""), Liveness::default());
    for (now, node, connected, lost) in [
        (0.0, "edge", false, 0),
        (50.0, "cloud", false, 0),
        (500.0, "cloud", true, 0),
        (559.0, "cloud", true, 0),
        (560.0, "cloud", true, 1),
    ] {
        set(&mut state, node, connected, false);
        assert_eq!(liveness.newly_lost(&state, now, 60.0).len(), lost, "at {now}");
    }
}

#[test]
fn a_decision_beyond_the_budget_of_moves_is_paid_off_before_the_next() {
    let mut budget = MoveBudget::new(6);
    assert!(budget.allows(12, 0.0));
    budget.spend(12, 0.0);
    assert_eq!([69.0, 70.0].map(|now| budget.allows(1, now)), [false, true]);
    assert_eq!([119.0, 120.0].map(|now| budget.allows(12, now)), [false, true]);
}

#[test]
fn after_a_restore_the_newest_owner_wins_in_any_order_and_only_once() {
    let mut backup = three_nodes("");
    let view = |generation, node: &str| {
        let mut deployment = Deployment { generation, ..Deployment::clone(&backup.deployments["p"]) };
        for owner in deployment.operators.values_mut() {
            (owner.node, owner.epoch) = (node.into(), Epoch(generation));
        }
        pb::Assignment { generation, deployments: vec![deployment.to_message()], ..Default::default() }
    };
    let views = [("edge", view(5, "spare")), ("cloud", view(7, "cloud"))];
    assert!(
        rejoin::catch_up(&mut backup.clone(), &"edge".into(), views[0].1.clone())
            .unwrap_err()
            .contains("later state")
    );
    (backup.generation, backup.restored) =
        (1000, Some(Restored { backup_generation: 2, resumed_generation: 1000, trusts_agents: false }));
    for (order, awaited, expected) in
        [([0, 1], true, "cloud"), ([1, 0], true, "cloud"), ([0, 1], false, "edge")]
    {
        let mut state = backup.clone();
        state.nodes.iter_mut().map(|(_, node)| node).for_each(|node| Arc::make_mut(node).awaited = awaited);
        order.into_iter().for_each(|index| {
            rejoin::catch_up(&mut state, &views[index].0.into(), views[index].1.clone()).unwrap()
        });
        let owners = &state.deployments["p"].operators;
        assert_eq!([&*owners["count"].node, &*owners["in"].node], [expected, "edge"]);
    }
}

#[test]
fn a_store_that_was_put_back_refuses_what_it_never_gave_out_however_far_it_gets() {
    let state = State { generation: 500, runs: vec![(11, 0), (22, 8)].into(), ..three_nodes("") };
    for (run, generation, is_taken) in [(11, 8, true), (11, 9, false), (33, 9, false), (22, 499, true)] {
        let running = pb::Assignment { run, generation, ..Shares::of(&state).assignment(&"edge".into()) };
        assert_eq!(
            rejoin::catch_up(&mut state.clone(), &"edge".into(), running).is_ok(),
            is_taken,
            "{run}, {generation}"
        );
    }
}
