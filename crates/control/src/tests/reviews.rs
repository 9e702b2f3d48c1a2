//! Tests what becomes of a decision afterwards: its effect, its undoing, and advice going stale.

use std::time::{Duration, SystemTime};

use weir_model::ids::Epoch;
use weir_proto::v1::{self as pb, EffectKind::*};

use super::{PIPELINE, Topology, apply, fleet, plan, snapshot};
use crate::{
    placement::scenario,
    policy::{
        Policy,
        effect::judge,
        review::{self, Reviewed, Reviews},
        round::Memory,
        staleness,
    },
    state::{Ownership, State},
};

/// Returns figures with an objective of 200 ms.
fn figures(p95_ms: f64, load: f64, wan: f64) -> pb::Figures {
    pb::Figures {
        p95_seconds: Some(p95_ms / 1e3),
        objective_seconds: Some(0.2),
        late: Some(p95_ms > 200.0),
        offered_per_second: Some(load),
        wan_bytes_per_second: Some(wan),
        ..Default::default()
    }
}

#[test]
fn only_a_lasting_loss_that_the_load_and_the_plan_do_not_explain_is_worse() {
    let calm = figures(30.0, 1000.0, 1e5);
    let kind = |before, planned: Option<pb::Figures>, after: [(f64, f64, f64); 3]| {
        judge(&before, planned.as_ref(), &after.map(|(p95, load, wan)| figures(p95, load, wan)), (true, 0))
            .kind()
    };
    let thrice = |before, planned, after| kind(before, planned, [after; 3]);
    assert_eq!(thrice(calm, None, (300.0, 1000.0, 1e4)), Worse, "no saving makes up for lateness");
    assert_eq!(thrice(calm, None, (300.0, 2000.0, 1e4)), Unclear);
    assert_eq!(kind(calm, None, [(300.0, 1000.0, 1e5), (300.0, 1000.0, 1e5), (30.0, 1000.0, 1e5)]), Neutral);
    assert_eq!(thrice(calm, None, (120.0, 1000.0, 1e5)), Worse);
    assert_eq!(thrice(calm, None, (120.0, 1000.0, 1e4)), Helped, "that is a trade");
    assert_eq!(thrice(calm, Some(figures(110.0, 0.0, 1e5)), (120.0, 1000.0, 1e5)), Neutral);
    assert_eq!(thrice(figures(1.0, 1000.0, 0.0), None, (4.0, 1000.0, 0.0)), Neutral, "that is noise");
    assert_eq!(thrice(calm, None, (30.0, 1000.0, 5e5)), Worse);
    assert_eq!(thrice(calm, None, (30.0, 100.0, 1e4)), Neutral, "it sends as much for each event");

    let behind = pb::Figures { backlog_events: Some(9000.0), ..figures(2000.0, 1000.0, 1e5) };
    assert_eq!(thrice(behind, None, (9000.0, 1000.0, 1e5)), Neutral);
    assert_eq!(thrice(behind, None, (30.0, 1000.0, 5e5)), Helped);
    assert_eq!(thrice(behind, None, (30.0, 100.0, 1e4)), Unclear);
}

/// This holds a pipeline whose `count` has just been moved from the edge to the cloud.
struct AfterAMove(State, Memory, Reviews);

impl AfterAMove {
    fn new(settings: &str, trigger: pb::Trigger) -> AfterAMove {
        let (mut state, mut reviews) = (fleet(), Reviews::default());
        let before = apply(&mut state, &format!("{PIPELINE}{settings}"));
        reviews.add(pb::Decision {
            id: 7,
            trigger: trigger.into(),
            migrations: vec![before.migration(&"count".into(), &"cloud".into())],
            observed: Some(figures(30.0, 1000.0, 0.0)),
            ..before.decision()
        });
        let mut run = AfterAMove(state, Memory::default(), reviews);
        (run.count().node, run.count().epoch) = ("cloud".into(), Epoch(9));
        run
    }

    fn count(&mut self) -> &mut Ownership {
        self.0.deployment_mut(&"p".into()).unwrap().operators.get_mut("count").unwrap()
    }

    /// Each interval has a p95 in seconds and a backlog. Only the last may end the review.
    fn review(&mut self, intervals: &[(f64, u64)]) -> Option<Reviewed> {
        let AfterAMove(state, memory, reviews) = self;
        intervals.iter().fold(None, |earlier: Option<Reviewed>, &(p95, backlog)| {
            assert!(earlier.is_none());
            let snapshot = snapshot(&state.deployments["p"], p95, backlog);
            reviews
                .step(&memory.begin(state, (&state.fleet.checked, Default::default()), Ok(&snapshot), 0))
                .pop()
        })
    }
}

#[test]
fn a_planned_move_that_makes_it_late_is_undone_and_avoided_for_an_hour() {
    let mut run = AfterAMove::new("", pb::Trigger::OnTime);
    let (undo, _) = run.review(&[(0.5, 0); 4]).unwrap().undo.unwrap();
    assert_eq!((undo.undoes, undo.outcome(), &*undo.migrations[0].to), (7, pb::Outcome::InProgress, "edge"));

    let now = SystemTime::UNIX_EPOCH;
    review::avoid(run.0.deployment_mut(&"p".into()).unwrap(), &undo, now);
    run.count().node = "edge".into();
    let allowed = [3599, 3600].map(|seconds| {
        review::forgive(&mut run.0, now + Duration::from_secs(seconds));
        let (deployment, snapshot) = (&run.0.deployments["p"], snapshot(&run.0.deployments["p"], 0.03, 0));
        scenario::build(&Topology::of(&run.0, &snapshot, Default::default()), deployment).unwrap().operators
            [1]
        .allow
        .clone()
    });
    assert_eq!(allowed, [vec!["edge"], vec![]]);
}

#[test]
fn users_moves_and_undoings_are_judged_and_left_alone() {
    for trigger in [pb::Trigger::Manual, pb::Trigger::Drain, pb::Trigger::Regression] {
        let Reviewed { effect, undo, .. } = AfterAMove::new("", trigger).review(&[(0.5, 0); 4]).unwrap();
        assert!(effect.kind() == Worse && undo.is_none());
    }
    let mut held = AfterAMove::new("", pb::Trigger::OnTime);
    held.count().held = true;
    assert!(held.review(&[(0.5, 0); 4]).unwrap().undo.is_none());
    let approved = AfterAMove::new("mode: advise", pb::Trigger::Approval).review(&[(0.5, 0); 4]);
    assert_eq!(approved.unwrap().undo.unwrap().0.outcome(), pb::Outcome::Advised);
}

#[test]
fn the_backlog_of_a_move_is_waited_out_and_a_later_change_ends_its_review() {
    let draining = (1..=6).rev().map(|thousands| (2.0, 1000 * thousands));
    let intervals: Vec<_> = draining.chain([(0.03, 0); 3]).collect();
    assert_eq!(AfterAMove::new("", pb::Trigger::OnTime).review(&intervals).unwrap().effect.kind(), Neutral);

    let changes: [fn(&mut AfterAMove); 2] =
        [|run| run.count().epoch.0 += 1, |run| run.0.deployment_mut(&"p".into()).unwrap().revision += 1];
    for change in changes {
        let mut run = AfterAMove::new("", pb::Trigger::OnTime);
        assert!(run.review(&[(0.5, 0); 3]).is_none());
        change(&mut run);
        let Reviewed { effect, undo, .. } = run.review(&[(0.5, 0)]).unwrap();
        assert!(effect.kind() == Unclear && undo.is_none());
    }
}

#[test]
fn advice_is_given_once_and_again_for_a_new_revision() {
    let (mut state, mut memory) = (fleet(), Memory::default());
    let mut advice_given = |settings: &str| {
        let deployment = apply(&mut state, &format!("{PIPELINE}{settings}"));
        let calm = snapshot(&deployment, 0.05, 0);
        let interval = |seed| {
            let mut round = memory.begin(&state, (&state.fleet.checked, Default::default()), Ok(&calm), seed);
            let planned = round.plan_request(0).map(|request| (request, plan(0.3, 0.0)));
            round.conclude(0, planned)
        };
        (0..40).filter_map(interval).filter(|decision| decision.outcome() == pb::Outcome::Advised).count()
    };
    assert_eq!(["mode: advise", "mode: advise\npause_budget: 9s"].map(&mut advice_given), [1, 1]);
}

#[test]
fn advice_is_stale_once_its_grounds_are_gone() {
    let mut state = fleet();
    let deployment = apply(&mut state, &format!("{PIPELINE}placement: {{count: cloud}}"));
    let calm = snapshot(&deployment, 0.05, 0);
    let check = |advice: &pb::Decision, snapshot: &pb::Snapshot, millicores| {
        let limits = vec![pb::TunedLimit {
            pipeline: "p".into(),
            node: "edge".into(),
            millicores,
            ..Default::default()
        }];
        staleness::check(
            advice,
            &state,
            snapshot,
            (&pb::TuneResponse { limits, ..Default::default() }, Default::default()),
        )
        .err()
        .unwrap_or_default()
    };
    let moving = pb::Decision {
        migrations: vec![deployment.migration(&"count".into(), &"edge".into())],
        ..deployment.decision()
    };
    assert_eq!(check(&moving, &calm, 1000), "");
    let changed = |change: fn(&mut pb::OperatorMetrics)| {
        let mut changed = calm.clone();
        change(changed.pipelines[0].operators.iter_mut().find(|operator| operator.name == "count").unwrap());
        check(&moving, &changed, 1000)
    };
    assert!(changed(|count| count.output_size_bytes = Some(400.0)).contains("no longer worth it"));
    assert!(changed(|count| count.cpu_seconds_per_event = Some(1.0)).contains("by today's measurements"));
    assert!(changed(|count| count.name.clear()).contains("cannot be checked"));
    assert!(check(&pb::Decision { epoch: 0, ..moving.clone() }, &calm, 1000).contains("moved since"));
    assert!(check(&pb::Decision { uid: "old".into(), ..moving.clone() }, &calm, 1000).contains("is gone"));

    let cut = |from_millicores| pb::Decision {
        limits: vec![pb::LimitChange { node: "edge".into(), from_millicores, to_millicores: 400 }],
        ..deployment.decision()
    };
    assert_eq!([200, 450].map(|latest| check(&cut(1000), &calm, latest)), ["", ""]);
    assert!(check(&cut(1000), &calm, 800).contains("now asks for 800m"));
    assert!(check(&cut(900), &calm, 400).contains("no longer 900m"));
}

#[test]
fn a_limit_that_wavers_is_advised_again_only_when_the_old_advice_is_stale() {
    let deployment = apply(&mut fleet(), &format!("{PIPELINE}mode: advise"));
    let mut policy = Policy::default();
    let _ = policy.observe(&deployment, Err(String::new()));
    let mut is_new = |to_millicores| {
        policy.is_new_advice(&[pb::LimitChange { node: "edge".into(), from_millicores: 1000, to_millicores }])
    };
    assert_eq!([400, 425, 375, 475, 525, 500].map(&mut is_new), [true, false, false, false, true, false]);
}
