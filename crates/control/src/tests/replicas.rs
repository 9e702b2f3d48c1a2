//! Tests how many replicas an operator gets, and what updates do to them.

use weir_model::pipeline::replicas;

use super::*;
use crate::{
    placement::rescale,
    policy::scaling::{Scaling, Verdict},
    rollout::{revise, trial},
    state::Fallback,
};

fn plan_update(state: &State, replicas: &str, key: &str) -> revise::UpdatePlan {
    let text = PIPELINE.replace("config: {key: k}", &format!("replicas: {replicas}, config: {{key: {key}}}"));
    revise::plan(state, &Document::parse("test", &text).unwrap().pipeline(CATALOG).unwrap()).unwrap()
}

/// Returns a fleet in which `count` has this many replicas, and may have from 1 to 8.
fn with_replicas(count: usize) -> State {
    let mut state = fleet();
    for bounds in [&count.to_string(), "{min: 1, max: 8}"] {
        let revise::UpdatePlan { pipeline, shape, placement, old, .. } = plan_update(&state, bounds, "k");
        let deployment = placement::deploy(old.as_deref(), &pipeline, &shape, &placement, 1);
        state.deployments.insert("p".into(), deployment.into());
    }
    state
}

/// Runs `intervals` with the same load, in which an event takes 1 ms, on nodes with these cores.
fn judge(count: usize, offered: f64, hot_share: f64, cores: &[f64], intervals: usize) -> Verdict {
    let (deployment, mut scaling) = (with_replicas(count).deployments["p"].clone(), Scaling::default());
    let mut snapshot = snapshot(&deployment, if offered > 900.0 * count as f64 { 9.0 } else { 0.05 }, 0);
    for replica in snapshot.pipelines[0].operators.iter_mut().filter(|own| own.name.starts_with("count")) {
        (replica.offered_per_second, replica.processed_per_second) = (Some(offered / count as f64), 10.0);
        replica.cpu_seconds_per_event = Some(0.001);
        replica.levels = Some(pb::OperatorLevels {
            hot_key: "boiler".into(),
            hot_key_share: hot_share,
            ..Default::default()
        });
    }
    let room = |(cores, index): (&f64, u8)| pb::Room { node: index.to_string(), cores: *cores, speed: 1.0 };
    let rooms = [("count".to_owned(), pb::Rooms { rooms: cores.iter().zip(0..).map(room).collect() })].into();
    let health = assess(&deployment, &snapshot).unwrap();
    (0..intervals).map(|_| scaling.step(&deployment, Some(&health), &rooms)).last().unwrap()
}

fn nodes(verdict: Verdict) -> String {
    verdict.change.map(|(change, _)| change.nodes.concat()).unwrap_or_default()
}

#[test]
fn the_number_follows_from_the_work_in_one_step_and_fills_the_nearest_nodes() {
    assert!(judge(1, 2500.0, 0.0, &[2.0, 4.0], 2).is_watching);
    for (count, offered, cores, intervals, expected) in [
        (1, 2500.0, &[2.0, 4.0][..], 2, ""),
        (1, 2500.0, &[2.0, 4.0], 3, "0011"),
        (1, 1200.0, &[0.5, 0.5, 0.5, 0.5], 3, "0123"),
        // One faster node would do, which is for the planner to find. More replicas on one core gain nothing.
        (1, 890.0, &[0.5, 1.0], 3, ""),
        (1, 2500.0, &[1.0], 3, ""),
        (4, 1000.0, &[2.0, 4.0], 5, ""),
        (4, 1000.0, &[2.0, 4.0], 6, "00"),
        (4, 2700.0, &[2.0, 4.0], 6, ""),
        (4, 0.0, &[2.0, 4.0], 6, "0"),
    ] {
        assert_eq!(
            nodes(judge(count, offered, 0.0, cores, intervals)),
            expected,
            "{count} at {offered} on {cores:?}"
        );
    }
}

#[test]
fn what_replicas_cannot_help_with_is_named() {
    let hot = judge(1, 2500.0, 0.5, &[8.0], 3);
    assert!(
        hot.change.is_none() && hot.obstacle.unwrap().message.contains("1250 events/s have the key `boiler`")
    );
    assert_eq!(judge(8, 9000.0, 0.0, &[16.0], 3).obstacle.unwrap().kind(), pb::FindingKind::TooFewReplicas);
}

#[test]
fn an_update_keeps_the_replicas_unless_their_keys_change() {
    let state = with_replicas(3);
    let more = plan_update(&state, "5", "k");
    assert_eq!(
        (replicas::count(&more.pipeline, "count"), more.update.needs_emptying, more.update.dropped),
        (3, false, vec![])
    );
    let other = plan_update(&state, "5", "j");
    assert_eq!((replicas::count(&other.pipeline, "count"), other.update.needs_emptying), (5, true));
    assert_eq!(other.update.dropped, ["count"]);
}

#[test]
fn a_trial_compares_an_operator_with_itself_however_many_replicas_it_has() {
    let record = |count: usize, events_in: u64| {
        let state = with_replicas(count);
        let (deployment, mut snapshot) =
            (&state.deployments["p"], snapshot(&state.deployments["p"], 0.05, 0));
        for own in &mut snapshot.pipelines[0].operators {
            let totals = pb::OperatorTotals { events_in, rejected: events_in * 2 / 5, ..Default::default() };
            own.levels = Some(pb::OperatorLevels { totals: Some(totals), ..Default::default() });
        }
        (deployment.clone(), trial::record(&state, deployment, &Default::default(), &snapshot))
    };
    let ((old, before), (new, after)) = (record(1, 100), record(2, 200));
    let back = Fallback { pipeline: old.applied().clone(), revision: 1, record: before };
    assert_eq!(after.totals["count"].events_in, 400);
    assert!(!matches!(trial::judge(&new.pipeline, Some(&back), &after, CATALOG), trial::Verdict::Worse(_)));
}

#[test]
fn a_rescale_ends_with_the_new_set_only_after_the_switch() {
    let state = State { generation: 9, ..with_replicas(2) };
    let change = pb::ReplicaChange {
        operator: "count".into(),
        from: 2,
        nodes: vec!["cloud".into()],
        error: String::new(),
    };
    let begun = rescale::begin(&state, &state.deployments["p"], &change).unwrap();
    assert!(begun.is_moving() && rescale::begin(&state, &begun, &change).is_err());
    for (switches, names) in [(false, "count.1of2 count.2of2 in out"), (true, "count in out")] {
        let mut ended = begun.clone();
        switches.then(|| rescale::switch(&mut ended));
        rescale::end(&mut ended);
        assert_eq!(
            (
                ended.operators.keys().map(|name| name.as_str()).collect::<Vec<_>>().join(" "),
                ended.is_moving()
            ),
            (names.into(), false)
        );
    }
}
