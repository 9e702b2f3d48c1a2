//! Tests the turns that the pool gives an operator.

use pb::OperatorState::{Failed, Fetching, Running};

use super::*;

#[test]
fn an_operator_that_cannot_start_says_why_and_gets_its_events_once_it_can() {
    let world = World { sink_fails_to_start: true.into(), rows: 20.into(), ..World::default() };
    let worker = TestWorker::start(world, |_| Ok(None));
    assert_eq!(worker.status_when("out", |status| status.state() == Failed).error, "it was told to fail");
    eventually(|| (worker.world.read.load(SeqCst) == 20).then_some(()));

    worker.world.sink_fails_to_start.store(false, SeqCst);
    worker.deliver(0..20);
    assert_eq!(worker.status_when("out", |status| status.state() == Running).error, "");
}

#[test]
fn a_source_waits_while_checkpoints_fail() {
    let worker = TestWorker::start(World { disk_fails: true.into(), ..World::default() }, |_| Ok(None));
    worker.status_when("in", |status| !status.checkpoint_error.is_empty());
    worker.world.rows.store(10, SeqCst);
    let polls = worker.world.polls.load(SeqCst);
    eventually(|| {
        worker.runners["in"].handle.order(|_| {});
        (worker.world.polls.load(SeqCst) > polls + 10).then_some(())
    });
    assert_eq!(worker.world.read.load(SeqCst), 0);

    worker.world.disk_fails.store(false, SeqCst);
    worker.deliver(0..10);
}

#[test]
fn the_old_plan_stays_in_force_until_the_files_of_the_new_one_are_there() {
    let worker = TestWorker::fresh();
    worker.deliver(0..5);
    let file = pb::CarriedFile { sha256: "a".repeat(64), size_bytes: 3, ..Default::default() };
    worker.assign(2, |plan| drop(plan.spec.files.insert("table".into(), file.clone())));
    worker.status_when("out", |status| (status.state(), status.generation) == (Fetching, 2));
    worker.deliver(0..10);

    std::fs::write(worker.shared.host.files.path(&file.sha256).unwrap(), "a,b").unwrap();
    worker.status_when("out", |status| (status.state(), status.generation) == (Running, 2));
}

#[test]
fn an_operator_whose_state_cannot_be_read_does_not_start_afresh() {
    let world = World { rows: 10.into(), ..World::default() };
    let worker = TestWorker::start(world, |_| Err("it is damaged".to_owned()));
    assert_eq!(worker.status_when("in", |status| status.state() == Failed).error, "it is damaged");
    assert_eq!(worker.world.read.load(SeqCst), 0);
}

#[test]
fn the_others_go_on_while_an_operator_is_stuck_in_its_turn() {
    let worker = TestWorker::fresh();
    worker.deliver(0..5);
    worker.world.sink_hangs.store(true, SeqCst);
    worker.deliver(0..6);
    worker.world.rows.store(20, SeqCst);
    eventually(|| (worker.world.read.load(SeqCst) == 20).then_some(()));

    worker.world.sink_hangs.store(false, SeqCst);
    worker.deliver(0..20);
}

#[test]
fn events_keep_their_order_on_two_cores() {
    let worker = TestWorker::fresh();
    worker.shared.pool.set_cores(2);
    worker.deliver(0..200_000);
}
