//! Tests saving, loading and pruning the store.
use std::time::Duration;

use weir_control::state::Deployment;
use weir_operators::CATALOG;
use weir_proto::v1 as pb;

use super::*;

#[test]
fn what_is_saved_is_loaded_again() {
    let directory = tempfile::tempdir().unwrap();
    let open = || Store::open(&directory.path().join("db")).unwrap();
    let empty = open().load(CATALOG).unwrap();
    let mut state = State { generation: 7, ..empty.clone() };
    let identity = weir_control::state::Identity { enrolled_key: "k".into(), ..Default::default() };
    state.nodes.insert("gw".into(), Node { drained: true, lost: true, identity, ..Node::default() }.into());
    state.definitions.insert(
        "p".into(),
        weir_control::state::Definition { halt: Some("why".into()), ..Default::default() }.into(),
    );
    Arc::make_mut(&mut state.access).invitations.insert("next".into(), Default::default());
    let site = pb::Site { name: "lyon".into(), kind: pb::SiteKind::Edge.into(), ..Default::default() };
    state.fleet =
        FleetSpec::default().with_file(pb::Fleet { sites: vec![site], ..Default::default() }).unwrap().into();
    state
        .deployments
        .insert("p".into(), Arc::new(Deployment { generation: 7, revision: 2, ..Default::default() }));
    open().save(&empty, &state, &mut []).unwrap();
    assert_eq!(open().load(CATALOG).unwrap(), state);
    open().save(&state, &empty, &mut []).unwrap();
    assert_eq!(open().load(CATALOG).unwrap(), empty);

    let mut decisions =
        ["p", "q", "p"].map(|name| pb::Decision { pipeline: name.into(), ..Default::default() });
    decisions.iter_mut().for_each(|decision| open().record(decision, None).unwrap());
    decisions[0].reason = "rewritten".into();
    open().record(&mut decisions[0], None).unwrap();
    let of_p = Selection { pipeline: "p".into(), ..Selection::default() };
    let changed = open().changed_since(&of_p, 1, 9).unwrap();
    assert_eq!(changed, [(decisions[2].clone(), 3), (decisions[0].clone(), 4)]);
    assert_eq!(open().decisions(&of_p, i64::MAX, 9).unwrap(), [decisions[2].clone(), decisions[0].clone()]);
    assert_eq!(open().decisions(&Selection::default(), 3, 1).unwrap(), [decisions[1].clone()]);
}

#[test]
fn only_old_decisions_that_have_ended_are_pruned() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = Store::open(&directory.path().join("db")).unwrap();
    for (days, outcome) in [(4, pb::Outcome::Done), (4, pb::Outcome::InProgress), (1, pb::Outcome::Done)] {
        let time = Some((std::time::SystemTime::now() - Duration::from_secs(days * 86_400)).into());
        store
            .record(&mut pb::Decision { time, outcome: outcome.into(), ..Default::default() }, None)
            .unwrap();
    }
    store.prune(Duration::from_secs(2 * 86_400)).unwrap();
    assert_eq!(ids(&store), [3, 2]);
}

fn ids(store: &Store) -> Vec<u64> {
    store.decisions(&Selection::default(), i64::MAX, 99).unwrap().iter().map(|decision| decision.id).collect()
}

#[test]
fn routine_decisions_push_out_no_move_and_none_of_its_inputs() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = Store::open(&directory.path().join("db")).unwrap();
    let inputs = pb::DecisionInputs { release: "r".repeat(100), ..Default::default() };
    let moved = pb::Decision { migrations: vec![Default::default()], ..Default::default() };
    let raised = pb::Decision { limits: vec![Default::default()], ..Default::default() };
    for mut decision in [vec![moved], vec![raised; 5], vec![pb::Decision::default(); 20]].concat() {
        store.record(&mut decision, Some(&inputs)).unwrap();
    }
    store.prune_to(2, 150).unwrap();
    assert_eq!(ids(&store), [26, 25, 6, 5, 1]);
    assert_eq!(
        [26, 25, 6, 5, 1].map(|id| store.inputs(id).unwrap().is_some()),
        [true, false, true, false, true]
    );
}

#[test]
fn a_draft_is_listed_once_its_record_has_come_or_is_given_up_on() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = Store::open(&directory.path().join("db")).unwrap();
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

#[test]
fn the_oldest_inputs_go_first_and_their_decisions_stay() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = Store::open(&directory.path().join("db")).unwrap();
    let inputs = pb::DecisionInputs { release: "r".repeat(100), ..Default::default() };
    (0..3).for_each(|_| store.record(&mut pb::Decision::default(), Some(&inputs)).unwrap());
    store.record_spans(vec![(3, vec![pb::Span::default()])]).unwrap();
    store.prune_to(9, 250).unwrap();
    assert_eq!([1, 2, 3].map(|id| store.inputs(id).unwrap()), [None, Some(inputs.clone()), Some(inputs)]);
    assert!(store.decision(1).unwrap().is_some() && store.spans(3).unwrap().len() == 1);
}

#[test]
fn a_newer_schema_is_refused_untouched() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("db");
    Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
    let before = std::fs::read(&path).unwrap();
    assert!(format!("{:#}", Store::open(&path).err().unwrap()).contains("schema version 99"));
    assert_eq!(std::fs::read(&path).unwrap(), before);
}
