use std::time::Duration;

use weir_proto::v1 as pb;

use super::*;

#[test]
fn what_is_saved_is_loaded_again() {
    let directory = tempfile::tempdir().unwrap();
    let open = || Store::open(&directory.path().join("db")).unwrap();
    let empty = open().load().unwrap();
    let mut state = State { generation: 7, ..empty.clone() };
    let identity = crate::state::Identity { enrolled_key: "k".into(), ..Default::default() };
    state.nodes.insert("gw".into(), Node { drained: true, lost: true, identity, ..Node::default() }.into());
    state.definitions.insert(
        "p".into(),
        crate::state::Definition { halt: Some("why".into()), ..Default::default() }.into(),
    );
    Arc::make_mut(&mut state.access).invitations.insert("next".into(), Default::default());
    let site = pb::Site { name: "lyon".into(), kind: pb::SiteKind::Edge.into(), ..Default::default() };
    state.fleet =
        Declared::default().with_file(pb::Fleet { sites: vec![site], ..Default::default() }).unwrap().into();
    state
        .deployments
        .insert("p".into(), Arc::new(pb::Deployment { generation: 7, revision: 2, ..Default::default() }));
    open().save(&empty, &state).unwrap();
    assert_eq!(open().load().unwrap(), state);
    open().save(&state, &empty).unwrap();
    assert_eq!(open().load().unwrap(), empty);

    let mut decisions =
        ["p", "q", "p"].map(|name| pb::Decision { pipeline: name.into(), ..Default::default() });
    decisions.iter_mut().for_each(|decision| _ = open().record(decision, None).unwrap());
    decisions[0].reason = "rewritten".into();
    open().record(&mut decisions[0], None).unwrap();
    let of_p = Selection { pipeline: "p".into(), ..Selection::default() };
    let changed = open().changed_since(&of_p, 1, 9).unwrap();
    assert_eq!(changed, [(decisions[2].clone(), 3), (decisions[0].clone(), 4)]);
    assert_eq!(open().decisions(&of_p, i64::MAX, 9).unwrap(), [decisions[2].clone(), decisions[0].clone()]);
    assert_eq!(open().decisions(&Selection::default(), 3, 1).unwrap(), [decisions[1].clone()]);
}

#[test]
fn a_store_of_the_first_version_opens_whole_and_only_old_decisions_are_pruned() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("db");
    let rows = "PRAGMA user_version = 1; UPDATE store SET generation = 9;
            INSERT INTO nodes VALUES ('gw', x'12026777', 1); INSERT INTO deployments VALUES ('p', x'1802');
            INSERT INTO decisions VALUES (4, 'p', 4, x'2a026f6b');";
    Connection::open(&path).unwrap().execute_batch(&format!("{}{rows}", MIGRATIONS[0])).unwrap();
    let mut store = Store::open(&path).unwrap();
    let State { generation, nodes, deployments, restored, .. } = store.load().unwrap();
    assert_eq!((generation, deployments["p"].revision, restored), (9, 2, None));
    assert!(nodes["gw"].drained && !nodes["gw"].lost && nodes["gw"].agent.name == "gw");

    for (days, outcome) in [(3, pb::Outcome::Done), (3, pb::Outcome::InProgress), (1, pb::Outcome::Done)] {
        let time = Some((std::time::SystemTime::now() - Duration::from_secs(days * 86_400)).into());
        store
            .record(&mut pb::Decision { time, outcome: outcome.into(), ..Default::default() }, None)
            .unwrap();
    }
    store.prune(Duration::from_secs(2 * 86_400)).unwrap();
    let kept = store.decisions(&Selection::default(), i64::MAX, 9).unwrap();
    assert_eq!((kept.iter().map(|decision| decision.id).collect(), &*kept[2].reason), (vec![7, 6, 4], "ok"));
}

#[test]
fn decisions_of_the_second_version_are_sorted_by_kind() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("db");
    // One has a reason alone, one a change of limits, and one a migration.
    let rows = "PRAGMA user_version = 2; INSERT INTO decisions VALUES
            (1, 'p', 1, x'2a026f6b', 5), (2, 'p', 4, x'4200', 5), (3, 'p', 4, x'4a00', 5);";
    Connection::open(&path).unwrap().execute_batch(&[MIGRATIONS[0], MIGRATIONS[1], rows].concat()).unwrap();
    let store = Store::open(&path).unwrap();
    let ids = |filter| {
        let found = store.decisions(&Selection { filter, ..Selection::default() }, i64::MAX, 9).unwrap();
        found.iter().map(|decision| decision.id).collect::<Vec<_>>()
    };
    use pb::DecisionFilter::{Actions, Moves, Unspecified};
    assert_eq!([Unspecified, Actions, Moves].map(ids), [vec![3, 2, 1], vec![3, 2], vec![3]]);
    assert_eq!((store.inputs(3).unwrap(), store.spans(3).unwrap()), (None, vec![]));
}

#[test]
fn the_oldest_inputs_go_first_and_their_decisions_stay() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = Store::open(&directory.path().join("db")).unwrap();
    let inputs = pb::DecisionInputs { release: "r".repeat(100), ..Default::default() };
    (0..3).for_each(|_| _ = store.record(&mut pb::Decision::default(), Some(&inputs)).unwrap());
    store.record_spans(vec![(3, vec![pb::Span::default()])]).unwrap();
    store.prune_details(250).unwrap();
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

#[test]
fn a_pipeline_of_the_third_version_becomes_its_own_first_revision() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("db");
    let pipeline = Some(pb::Pipeline { name: "p".into(), ..Default::default() });
    let connection = Connection::open(&path).unwrap();
    connection.execute_batch(&(MIGRATIONS[..3].concat() + "PRAGMA user_version = 3")).unwrap();
    let deployment = pb::Deployment { pipeline: pipeline.clone(), revision: 4, ..Default::default() };
    connection.execute("INSERT INTO deployments VALUES ('p', ?1)", [deployment.encode_to_vec()]).unwrap();
    let mut state = Store::open(&path).unwrap().load().unwrap();
    crate::decide::declare::start(&mut state, None).unwrap();
    assert_eq!(*state.deployments["p"], deployment);
    let good = state.definitions["p"].last_good().unwrap();
    assert_eq!((good.number, &good.pipeline), (4, &pipeline));
}
