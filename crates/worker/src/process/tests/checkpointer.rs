//! Tests the thread that writes checkpoints.

use super::*;

fn rows_saved(checkpoint: &pb::Checkpoint) -> u64 {
    u64::from_le_bytes(checkpoint.operators["in"].state[..].try_into().unwrap())
}

#[test]
fn nothing_is_promised_on_a_checkpoint_that_was_not_written() {
    let worker = TestWorker::start(World { disk_fails: true.into(), ..World::default() }, |_| Ok(None));
    eventually(|| (worker.world.failed_writes.load(SeqCst) >= 2).then_some(()));
    let status = worker.status_when("out", |status| !status.checkpoint_error.is_empty());
    assert_eq!(status.checkpoint_error, "cannot write checkpoint: the disk is full");
    assert_eq!((status.checkpoint_generation, worker.world.confirmations.load(SeqCst)), (0, 0));

    worker.world.disk_fails.store(false, SeqCst);
    worker
        .status_when("out", |status| status.checkpoint_generation == 1 && status.checkpoint_error.is_empty());
    eventually(|| (worker.world.confirmations.load(SeqCst) > 0).then_some(()));
}

#[test]
fn a_new_generation_is_confirmed_only_by_a_checkpoint_that_has_it() {
    let worker = TestWorker::fresh();
    worker.status_when("in", |status| status.checkpoint_generation == 1);
    worker.assign(2, |_| {});
    worker.status_when("in", |status| status.checkpoint_generation == 2);
    let last = worker.world.checkpoints.lock().pop().unwrap();
    assert_eq!((last.deployment.unwrap().generation, last.operators.len()), (2, 2));
}

#[test]
fn the_last_checkpoint_lets_the_next_worker_carry_on_without_a_repeat() {
    let mut first = TestWorker::fresh();
    first.deliver(0..50);
    let last = first.stop(true).pop().unwrap();
    assert_eq!(rows_saved(&last), 50);

    let world = World { rows: 50.into(), ..World::default() };
    // The written operators are file connectors, whose state a fake would not take over.
    let saved =
        |name: &str| Ok(Some(pb::OperatorSnapshot { operator: None, ..last.operators[name].clone() }));
    TestWorker::start(world, saved).deliver(50..80);
}

#[test]
fn a_round_that_waits_for_a_retired_operator_is_given_up() {
    let mut worker = TestWorker::fresh();
    worker.status_when("in", |status| status.checkpoint_generation == 1);
    worker.runners.remove("out").unwrap().stop().wait_until_ended();
    worker.shared.checkpoints.ask(crate::task::CheckpointUrgency::Now);
    eventually(|| (worker.shared.checkpoints.round() > 0).then_some(()));

    let members = vec![("in".to_owned(), worker.runners["in"].handle.clone())];
    worker.shared.checkpoints.assign(pb::Deployment::default(), members);
    eventually(|| worker.world.checkpoints.lock().last().filter(|last| last.operators.len() == 1).map(drop));
    assert_eq!(*worker.shared.checkpoints.failure.read(), "");
}
