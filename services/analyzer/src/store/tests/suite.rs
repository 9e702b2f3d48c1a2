//! What a store does, whichever database it is in.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use prost::Message;
use weir_control::{
    savings::Entry,
    state::{Definition, Deployment, FleetSpec, Identity, Node, State},
};
use weir_operators::CATALOG;
use weir_proto::v1 as pb;

use super::Open;
use crate::store::{
    Selection, Store,
    history::{STEPS, timestamp},
    sql::{Value, values},
};

const HOUR: i64 = 3600;

fn full(empty: &State) -> State {
    let mut state = State { generation: 7, ..empty.clone() };
    let identity = Identity { enrolled_key: "k".into(), ..Default::default() };
    state.nodes.insert("gw".into(), Node { drained: true, lost: true, identity, ..Node::default() }.into());
    let mut definition = Definition { halt: Some("why".into()), round: 3, ..Default::default() };
    definition.failures.insert("p@a".into(), "it fell".into());
    definition.trials.insert("p@a".into(), Default::default());
    definition.watches.insert("p".into(), String::new());
    state.definitions.insert("p".into(), definition.into());
    Arc::make_mut(&mut state.access).quotas.insert("team".into(), 500);
    let site = pb::Site { name: "lyon".into(), kind: pb::SiteKind::Edge.into(), ..Default::default() };
    state.fleet =
        FleetSpec::default().with_file(pb::Fleet { sites: vec![site], ..Default::default() }).unwrap().into();
    state
        .deployments
        .insert("p".into(), Arc::new(Deployment { generation: 7, revision: 2, ..Default::default() }));
    state
}

/// This is an entry of one second.
fn one_second() -> Entry {
    Entry::decode(&[&[0x09][..], &1f64.to_le_bytes()].concat()[..]).unwrap()
}

fn inputs() -> pb::DecisionInputs {
    pb::DecisionInputs { release: "r".repeat(100), ..Default::default() }
}

/// Puts something in every table.
pub fn fill(store: &mut Store) {
    let empty = store.load(CATALOG).unwrap();
    store.save(&empty, &full(&empty), &mut []).unwrap();
    store.record(&mut pb::Decision::default(), Some(&inputs())).unwrap();
    store.add_savings(0, &[("p".into(), one_second())].into(), HOUR).unwrap();
    store.add_history(1, &[("u".into(), vec![Default::default()])].into()).unwrap();
    store.audit(&mut [pb::AuditEntry::default()], &[]).unwrap();
}

fn ids(store: &Store) -> Vec<u64> {
    store.decisions(&Selection::default(), i64::MAX, 99).unwrap().iter().map(|decision| decision.id).collect()
}

pub fn what_is_saved_is_loaded_again(open: Open) {
    open().begin_run().unwrap();
    let empty = open().load(CATALOG).unwrap();
    let (state, mut mended) = (full(&empty), full(&empty));
    mended.definition_mut(&"p".into()).unwrap().failures.clear();
    for (old, new) in [(&empty, &state), (&state, &mended), (&mended, &empty)] {
        open().save(old, new, &mut []).unwrap();
        assert_eq!(open().load(CATALOG).unwrap(), *new);
    }
    assert_eq!(empty.runs.len(), 2);
}

pub fn a_write_that_fails_leaves_nothing(open: Open) {
    let store = open();
    let statements = ["UPDATE store SET generation = 5", "INSERT INTO runs VALUES (1, 0, 0)"];
    assert!(store.0.write(|| statements.iter().try_for_each(|own| store.0.execute(own, values![]))).is_err());
    store.begin_run().unwrap();
    assert_eq!(store.load(CATALOG).unwrap().generation, 0);
}

pub fn a_definition_that_was_stored_whole_is_split_up(open: Open) {
    let mut store = open();
    let definition = full(&State::new(CATALOG)).definitions["p"].clone();
    // Messages that follow each other read as one.
    let parts =
        [definition.stored_head(), definition.stored_instance("p@a"), definition.stored_instance("p")];
    let whole = Value::Blob(parts.map(|part| part.encode_to_vec()).concat());
    store.0.write(|| store.0.execute("INSERT INTO definitions VALUES ('p', ?1)", vec![whole])).unwrap();
    store.begin_run().unwrap();
    let old = store.load(CATALOG).unwrap();
    assert_eq!(old.definitions["p"], definition);
    let mut new = old.clone();
    new.definition_mut(&"p".into()).unwrap().trials.clear();
    store.save(&old, &new, &mut []).unwrap();
    assert_eq!(store.load(CATALOG).unwrap(), new);
}

pub fn decisions_are_found_by_pipeline_team_and_change(open: Open) {
    let mut all = [("p", ""), ("pq", "a"), ("p", ""), ("p@x", "b")].map(|(name, team)| pb::Decision {
        pipeline: name.into(),
        team: team.into(),
        ..Default::default()
    });
    all.iter_mut().for_each(|decision| open().record(decision, None).unwrap());
    all[0].reason = "rewritten".into();
    open().record(&mut all[0], None).unwrap();
    let of_p = Selection { pipeline: "p".into(), ..Selection::default() };
    assert_eq!(open().changed_since(&of_p, 1, 9).unwrap(), [(all[2].clone(), 3), (all[0].clone(), 5)]);
    let found = |wanted: Selection, before| {
        Vec::from_iter(open().decisions(&wanted, before, 9).unwrap().iter().map(|own| own.id))
    };
    let of = |teams: &[&str]| Selection {
        teams: Some(teams.iter().map(ToString::to_string).collect()),
        ..Default::default()
    };
    assert_eq!(found(Selection { with_instances: true, ..of_p.clone() }, 9), [4, 3, 1]);
    assert_eq!(
        [found(of_p, 3), found(of(&["default", "a"]), 9), found(of(&[]), 9)],
        [vec![1], vec![3, 2, 1], vec![]]
    );
    assert!(found(Selection { pipeline: "p\0'?1".into(), ..Default::default() }, 9).is_empty());
}

pub fn only_old_decisions_that_have_ended_are_pruned(open: Open) {
    let mut store = open();
    for (days, outcome) in [(4, pb::Outcome::Done), (4, pb::Outcome::InProgress), (1, pb::Outcome::Done)] {
        let time = Some((SystemTime::now() - Duration::from_secs(days * 86_400)).into());
        store
            .record(&mut pb::Decision { time, outcome: outcome.into(), ..Default::default() }, None)
            .unwrap();
    }
    store.prune(Duration::from_secs(2 * 86_400)).unwrap();
    assert_eq!((ids(&store), store.decisions_in_progress().unwrap().len()), (vec![3, 2], 1));
}

pub fn routine_decisions_push_out_no_move_and_the_oldest_inputs_go_first(open: Open) {
    let mut store = open();
    let moved = pb::Decision { migrations: vec![Default::default()], ..Default::default() };
    let raised = pb::Decision { limits: vec![Default::default()], ..Default::default() };
    for mut decision in [vec![moved], vec![raised; 5], vec![pb::Decision::default(); 20]].concat() {
        store.record(&mut decision, Some(&inputs())).unwrap();
    }
    store.record_spans(vec![(26, vec![pb::Span::default()])]).unwrap();
    store.prune_to(2, 150).unwrap();
    assert_eq!(ids(&store), [26, 25, 6, 5, 1]);
    assert_eq!(
        [26, 25, 6, 5, 1].map(|id| store.inputs(id).unwrap() == Some(inputs())),
        [true, false, true, false, true]
    );
    assert_eq!(store.spans(26).unwrap().len(), 1);
}

pub fn a_draft_is_listed_once_its_record_has_come_or_is_given_up_on(open: Open) {
    let mut store = open();
    let (state, raised) = (
        store.load(CATALOG).unwrap(),
        pb::Decision { limits: vec![Default::default()], ..Default::default() },
    );
    let mut drafts = [raised.clone(), raised];
    store.save(&state, &state, &mut drafts).unwrap();
    store.record(&mut drafts[1], None).unwrap();
    store.prune(Duration::from_secs(86_400)).unwrap();
    assert_eq!(ids(&store), [2]);
    store.show_drafts(Duration::ZERO).unwrap();
    let actions = Selection { filter: pb::DecisionFilter::Actions, ..Selection::default() };
    assert_eq!(store.decisions(&actions, i64::MAX, 9).unwrap().len(), 2);
}

pub fn savings_are_summed_by_the_minute_or_the_hour_and_old_ones_are_forgotten(open: Open) {
    let mut store = open();
    let entries = BTreeMap::from(["p", "p@lyon", "pq"].map(|name| (name.to_owned(), one_second())));
    for time in [0, 30 * HOUR, 40 * HOUR, 40 * HOUR + 61, 40 * HOUR + 62] {
        store.add_savings(time, &entries, 24 * HOUR).unwrap();
    }
    let seconds = |since| {
        let (start, sums) = store.savings("p", since, 40 * HOUR + 90).unwrap();
        (
            start,
            Vec::from_iter(sums.iter().map(|(name, sum)| format!("{name} {}", sum.savings(name).seconds))),
        )
    };
    assert_eq!(seconds(40 * HOUR + 70), (40 * HOUR + 60, vec!["p 2".to_owned(), "p@lyon 2".to_owned()]));
    assert_eq!(seconds(30 * HOUR + 70), (30 * HOUR, vec!["p 4".to_owned(), "p@lyon 4".to_owned()]));
    assert_eq!(seconds(0).1, ["p 4", "p@lyon 4"]);
}

pub fn history_is_kept_for_thirty_days_at_coarser_steps(open: Open) {
    let (store, hour) = (open(), HOUR * 1000);
    // There are two points in each of 32 days' tenth hours, and the second is late.
    for (day, minute, p95) in (0..32).flat_map(|day| [(day, 1, 0.1), (day, 7, 2.0)]) {
        let now = (24 * day + 10) * hour + minute * 60_000;
        store.sum_history_up(now, hour).unwrap();
        let figures = Some(pb::Figures { p95_seconds: Some(p95), ..Default::default() });
        let point = pb::HistoryPoint { time: Some(timestamp(now)), figures, ..Default::default() };
        store.add_history(now, &[("u".into(), vec![point])].into()).unwrap();
    }
    let p95s = |step| {
        store
            .history("u", step, 0)
            .unwrap()
            .map(|own| Vec::from_iter(own.iter().map(|point| point.figures.unwrap().p95_seconds())))
    };
    assert_eq!(p95s(0), [vec![0.1, 2.0], vec![]]);
    assert_eq!(p95s(STEPS[0].0), [vec![2.0, 0.1, 2.0, 0.1], vec![2.0]]);
    assert_eq!(p95s(STEPS[1].0), [vec![2.0; 30], vec![0.1, 2.0]]);
}

pub fn audit_entries_are_found_by_caller_subject_and_team(open: Open) {
    let (store, time) = (open(), Some(SystemTime::now().into()));
    let mut all = [("x", "p", "a"), ("y", "p@lyon", "a"), ("x", "pq", "b"), ("x", "gone", "")].map(
        |(caller, subject, team)| pb::AuditEntry {
            time,
            caller: caller.into(),
            subject: subject.into(),
            team: team.into(),
            ..Default::default()
        },
    );
    store.audit(&mut all, &[]).unwrap();
    all[0].time = None;
    store.audit(&mut all[..1], &[4]).unwrap();
    let found = |caller: &str, subject: &str, teams: Option<&[String]>| {
        let wanted =
            pb::ListAuditRequest { caller: caller.into(), subject: subject.into(), ..Default::default() };
        Vec::from_iter(store.audit_entries(&wanted, teams, (i64::MAX, 9)).unwrap().iter().map(|own| own.id))
    };
    assert_eq!(
        [found("x", "", None), found("", "p", None), found("", "", Some(&["b".into()]))],
        [vec![3, 1], vec![2, 1], vec![3]]
    );
    store.prune_audit(Duration::from_secs(60)).unwrap();
    assert_eq!(found("", "", None), [3, 2]);
}
