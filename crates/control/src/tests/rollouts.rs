//! Tests rollouts, with tasks that end when and how a test says.

use std::{collections::BTreeSet, time::SystemTime};

use weir_model::ids::NodeName;

use super::{
    fleets::{TEMPLATE, declare, factories, parse, run},
    *,
};
use crate::{
    membership::roster,
    rollout::{
        declare::{remove_part, roll_back},
        instances::ExpandedRevision,
        revise,
        tracker::{FleetView, Target, Task, TaskError, Tracker},
    },
    state::Fallback,
};

struct Bench {
    state: State,
    tracker: Tracker,
    running: Vec<Task>,
    expected: BTreeSet<NodeName>,
    now: f64,
}

impl Bench {
    /// Returns a bench on which every site runs the first revision.
    fn new(sites: usize) -> Bench {
        let mut bench = Bench {
            state: factories(sites),
            tracker: Tracker::default(),
            running: Vec::new(),
            expected: BTreeSet::new(),
            now: 0.0,
        };
        bench.apply(TEMPLATE, false);
        assert_eq!(bench.finish_all(), "1".repeat(sites + 1));
        bench
    }

    fn apply(&mut self, text: &str, retry: bool) {
        declare(
            &mut self.state,
            pb::ApplyRequest { pipelines: vec![parse(text)], retry, ..Default::default() },
        )
        .unwrap();
    }

    /// Runs a pass. The result has a character for the fleet-wide part and for each site: its revision if it
    /// is current, or else its state's first letter.
    fn look(&mut self) -> String {
        let seen = self.state.clone();
        let pass =
            self.tracker.pass(&FleetView::new(&seen, &self.expected, self.now), &seen.definitions["v"]);
        pass.store(&seen, &mut self.state);
        for Task { name, target, .. } in &pass.tasks {
            if let (Target::Try { soak_seconds: 1.0.., .. }, Some(old)) = (target, seen.deployments.get(name))
            {
                let back = Fallback {
                    pipeline: (*old.pipeline).clone(),
                    revision: old.applied_revision,
                    ..Fallback::default()
                };
                self.state
                    .definition_mut(&"v".into())
                    .unwrap()
                    .trials
                    .entry(name.to_string())
                    .or_insert(Arc::new(back));
            }
        }
        self.running.extend(pass.tasks);
        let letter = |own: &pb::InstanceStatus| match own.state() {
            pb::InstanceState::Current => own.revision.to_string(),
            other => other.as_str_name()["INSTANCE_STATE_".len()..][..1].to_owned(),
        };
        pass.rollout.instances.iter().map(letter).collect()
    }

    fn finish(&mut self, name: &str, fails: bool) -> String {
        let task = self.running.remove(self.running.iter().position(|task| task.name == name).unwrap());
        match &task.target {
            Target::Try { pipeline, revision, .. } | Target::Run { pipeline, revision } => {
                run(&mut self.state, pipeline, *revision)
            }
            Target::Remove => remove_part(&mut self.state, &name.into()),
        }
        let definition = self.state.definition_mut(&"v".into()).unwrap();
        if fails {
            definition.failures.insert(name.into(), "it broke".into());
        } else {
            definition.trials.remove(name);
        }
        self.tracker.finish(&task, Ok(()), self.now);
        self.look()
    }

    fn finish_all(&mut self) -> String {
        let mut last = self.look();
        while let Some(next) = self.running.first().map(|task| task.name.clone()) {
            last = self.finish(&next, false);
        }
        last
    }

    fn connect(&mut self, site: usize, connected: bool) -> String {
        self.state.node_mut(&format!("f{site:02}-a").into()).unwrap().connected = connected;
        self.expected.remove(&format!("f{site:02}-a"));
        self.look()
    }

    fn revisions(&self) -> Vec<&'static str> {
        self.state.definitions["v"]
            .revisions
            .iter()
            .map(|own| &own.state().as_str_name()["REVISION_STATE_".len()..])
            .collect()
    }
}

fn second() -> String {
    TEMPLATE
        .replace("count, kind: running-count, config: {key: k", "count, kind: running-count, config: {key: j")
        + "rollout: {batch: 2}"
}

#[test]
fn a_revision_goes_a_batch_at_a_time_around_a_site_that_is_away_and_then_reaches_it() {
    let mut bench = Bench::new(5);
    bench.connect(0, false);
    bench.apply(&second(), false);
    assert_eq!(bench.look(), "2WUUQQ");
    assert_eq!(bench.finish("v@f02", false), "2WU2UQ");
    assert_eq!((bench.finish_all().as_str(), bench.revisions()), ("2W2222", vec!["GOOD", "GOOD"]));
    assert_eq!(bench.connect(0, true), "2U2222");
    assert_eq!(bench.finish_all(), "222222");
}

#[test]
fn a_failure_halts_the_rollout_and_goes_back_and_a_rollback_brings_the_rest() {
    let mut bench = Bench::new(5);
    bench.apply(&second(), false);
    bench.look();
    assert_eq!(bench.finish("v@f00", false), "22UUQQ");
    assert_eq!(bench.finish("v@f01", true), "22UUHH");
    assert_eq!(bench.finish_all(), "22F2HH");
    assert_eq!(
        (bench.state.deployments["v@f01"].applied_revision, bench.revisions()),
        (1, vec!["GOOD", "HALTED"])
    );

    remove_part(&mut bench.state, &"v@f04".into());
    assert_eq!(bench.finish_all(), "22F2HH");
    assert_eq!(bench.state.deployments["v@f04"].applied_revision, 1, "a new site gets the last good one");
    bench.apply(&second(), false);
    assert_eq!(bench.look(), "22F2HH", "the same file again changes nothing");

    let back = roll_back(
        &mut bench.state,
        &pb::RollbackRequest { name: "v".into(), ..Default::default() },
        SystemTime::UNIX_EPOCH,
    )
    .unwrap();
    assert_eq!(
        (back.restores, back.change.unwrap().to_update),
        (1, vec!["v@f00".to_owned(), "v@f02".to_owned()])
    );
    assert_eq!(bench.finish_all(), "333333");
    assert!(
        roll_back(
            &mut bench.state,
            &pb::RollbackRequest { name: "v".into(), ..Default::default() },
            SystemTime::UNIX_EPOCH
        )
        .is_err()
    );
}

#[test]
fn failures_within_the_allowance_do_not_halt_and_a_retry_tries_them_again() {
    let mut bench = Bench::new(3);
    let lenient = second().replace("batch: 2", "batch: 1, max_failures: 1");
    bench.apply(&lenient, false);
    bench.look();
    bench.finish("v@f00", true);
    assert_eq!(bench.finish_all(), "2F22");
    bench.apply(&lenient, true);
    assert_eq!(bench.finish_all(), "2222");
}

#[test]
fn a_revision_that_takes_its_gateways_down_halts_after_little_more_than_a_batch() {
    let mut bench = Bench::new(8);
    bench.apply(&second(), false);
    assert_eq!(bench.look(), "2UUQQQQQQ");
    bench.connect(0, false);
    assert_eq!(bench.connect(1, false), "2WWUUQQQQ");
    bench.connect(2, false);
    assert_eq!(bench.look(), "2HHHUHHHH");
}

#[test]
fn fleet_wide_operators_come_before_those_that_will_feed_them_and_go_after() {
    let mut bench = Bench::new(2);
    let with_more = TEMPLATE.replace("streams: [", "  - {name: raw, kind: file-sink, fleet_wide: true, allow: cloud-eu, config: {path: raw}}\nstreams: [{from: in, to: raw}, ");
    bench.apply(&with_more, false);
    assert_eq!([bench.look(), bench.finish("v", false), bench.finish_all()], ["UQQ", "2UU", "222"]);
    bench.apply(TEMPLATE, false);
    assert_eq!(
        [bench.look(), bench.finish("v@f00", false), bench.finish("v@f01", false)],
        ["QUU", "Q3U", "U33"]
    );
}

#[test]
fn a_site_that_cannot_start_its_instance_is_tried_again_ever_more_seldom_and_halts_nothing() {
    let mut bench = Bench::new(2);
    remove_part(&mut bench.state, &"v@f00".into());
    let mut attempts = Vec::new();
    for second in 0..40 {
        bench.now = f64::from(second);
        assert_eq!(bench.look(), if second == 0 { "1U1" } else { "1F1" });
        for task in bench.running.drain(..) {
            attempts.push(second);
            bench.tracker.finish(
                &task,
                Err(TaskError { reason: "no such file".into(), is_failure: true }),
                bench.now,
            );
        }
    }
    assert_eq!((attempts, &bench.state.definitions["v"].halt), (vec![0, 2, 6, 14, 30], &None));
}

#[test]
fn after_a_restart_the_rollout_waits_for_its_nodes_and_takes_up_the_open_trial_first() {
    let mut bench = Bench::new(3);
    bench.apply(&second().replace("batch: 2", "batch: 1"), false);
    bench.look();
    assert_eq!(bench.finish("v@f00", false), "22UQ");

    (bench.tracker, bench.running) = Default::default();
    bench.expected = (0..3).map(|site| format!("f{site:02}-a").into()).collect();
    bench.expected.iter().for_each(|node| bench.state.node_mut(node).unwrap().connected = false);
    assert_eq!((bench.look().as_str(), bench.revisions()), ("22QQ", vec!["GOOD", "ON_TRIAL"]));
    assert_eq!([2, 1].map(|site| bench.connect(site, true)), ["22QQ", "22UQ"]);
    bench.finish("v@f01", true);
    assert_eq!((bench.finish_all().as_str(), bench.revisions()), ("22FH", vec!["GOOD", "HALTED"]));
}

#[test]
fn a_revision_is_not_good_while_more_instances_are_offline_than_run_it() {
    let mut bench = Bench::new(4);
    (1..4).for_each(|site| drop(bench.connect(site, false)));
    bench.apply(&second(), false);
    assert_eq!((bench.finish_all().as_str(), bench.revisions()), ("22WWW", vec!["GOOD", "ON_TRIAL"]));
    bench.connect(1, true);
    assert_eq!((bench.finish_all().as_str(), bench.revisions()), ("222WW", vec!["GOOD", "GOOD"]));
}

#[test]
fn a_fleet_wide_operator_that_instances_feed_is_replaced_in_two_revisions() {
    let mut bench = Bench::new(2);
    let renamed = TEMPLATE.replace("total", "sum");
    let request = pb::ApplyRequest { pipelines: vec![parse(&renamed)], ..Default::default() };
    let refusal = declare(&mut bench.state, request).unwrap_err();
    assert!(refusal.message().contains("`sum` would replace `total`"), "{refusal}");

    let both = renamed.replace("streams: [", "  - {name: total, kind: running-count, fleet_wide: true, allow: cloud-eu, config: {key: k}}\nstreams: [{from: count, to: total}, {from: total, to: out}, ");
    for (text, end) in [(both, "222"), (renamed, "333")] {
        bench.apply(&text, false);
        assert_eq!(bench.finish_all(), end);
    }
    let back = pb::RollbackRequest { name: "v".into(), to_revision: 1, ..Default::default() };
    let refusal =
        tonic::Status::from(roll_back(&mut bench.state, &back, SystemTime::UNIX_EPOCH).unwrap_err());
    assert!(refusal.message().contains("`total` would replace `sum`"), "{refusal}");
}

#[test]
fn a_revision_that_fits_no_node_fails_where_the_instance_is_whole_and_otherwise_waits() {
    let mut bench = Bench::new(2);
    bench.connect(1, false);
    let parts = ExpandedRevision::of(
        &parse(&TEMPLATE.replace("role: plc", "role: pcl")),
        &roster::sites(&bench.state),
        CATALOG,
    );
    let refusal = |name: &str| {
        tonic::Status::from(revise::plan(&bench.state, parts.get(&name.into()).unwrap()).err().unwrap())
            .code()
    };
    assert_eq!(["v@f00", "v@f01"].map(refusal), [tonic::Code::Aborted, tonic::Code::FailedPrecondition]);
}
