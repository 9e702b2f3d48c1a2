//! Carries out moves against agents and a store that fail on request.

use std::sync::Arc;

use OperatorState::{Empty, Failed, Paused, Prepared, Restored, Running};
use parking_lot::Mutex;
use weir_control::state::{Deployment, Node};
use weir_mesh::Shutdown;

use super::*;
use crate::cluster::{agents::Agents, database::StateStore};

/// The store refuses to save the states for which this function holds.
struct FakeStore(Mutex<fn(&Ownership) -> bool>);

impl StateStore for FakeStore {
    fn save(&self, _: &State, new: &State, _: &mut [pb::Decision]) -> anyhow::Result<()> {
        let mut owners = new.deployments.values().flat_map(|deployment| deployment.operators.values());
        anyhow::ensure!(!owners.any(*self.0.lock()), "the disk is full");
        Ok(())
    }
}

/// In this fleet `count` is to move from `a` to `b`.
struct Fleet {
    store: Arc<FakeStore>,
    desired: DesiredState,
    agents: Agents,
    shutdown: Shutdown,
}

fn phase(owner: &Ownership) -> Option<MovePhase> {
    Some(owner.moving.as_ref()?.phase)
}

impl Fleet {
    fn new() -> Fleet {
        let node = |name: &str| (name.into(), Arc::new(Node { connected: true, ..Node::default() }));
        let operators = [("count".into(), Ownership::fresh("a".into(), 1))].into();
        let deployment = Deployment { name: "p".into(), uid: "u".into(), operators, ..Default::default() };
        let state = State {
            generation: 1,
            nodes: ["a", "b"].map(node).into(),
            deployments: [("p".into(), deployment.into())].into(),
            ..State::new(weir_operators::CATALOG)
        };
        let store = Arc::new(FakeStore(Mutex::new(|_| false)));
        let desired = DesiredState::new(state, store.clone());
        Fleet { store, desired, agents: Agents::default(), shutdown: Shutdown::new() }
    }

    fn owner(&self) -> Ownership {
        self.desired.state().deployments["p"].operators["count"].clone()
    }

    /// Answers each change as agents do. `mishap` sees the phase, and may spoil what `a` and `b` report.
    async fn follow(&self, mishap: impl Fn(MovePhase, &mut [pb::OperatorStatus; 2])) {
        let mut states = self.desired.watch_state();
        states.mark_changed();
        while states.changed().await.is_ok() {
            let Some(deployment) = states.borrow_and_update().deployments.get("p").cloned() else { continue };
            let (generation, phase) = (deployment.generation, phase(&deployment.operators["count"]));
            let reached = match phase {
                Some(MovePhase::Prepare) => [Running, Prepared],
                Some(MovePhase::Transfer) => [Paused, Restored],
                Some(_) => [Paused, Running],
                None => [Running, Empty],
            };
            let mut statuses = reached.map(|state| pb::OperatorStatus {
                state: state.into(),
                generation,
                checkpoint_generation: generation,
                ..Default::default()
            });
            phase.into_iter().for_each(|phase| mishap(phase, &mut statuses));
            for ((node, peer), status) in [("a", "b"), ("b", "a")].into_iter().zip(statuses) {
                let worker =
                    pb::WorkerStatus { operators: [("count".into(), status)].into(), ..Default::default() };
                let (workers, linked) = ([("u".into(), worker)].into(), vec![peer.into()]);
                self.agents.report(&node.into(), pb::AgentStatus { workers, linked, ..Default::default() });
            }
        }
    }

    async fn migrate(&self, mishap: impl Fn(MovePhase, &mut [pb::OperatorStatus; 2])) -> Result<(), String> {
        let cluster = Cluster { desired: &self.desired, agents: &self.agents, shutdown: &self.shutdown };
        let (from, to) = ("a".into(), "b".into());
        let transfer = Transfer { pipeline: "p".into(), uid: "u".into(), operator: "count".into(), from, to };
        let begun = self.desired.commit(|state| {
            transfer.begin(state, true);
            Ok(state.generation)
        });
        let steps = async {
            let committed = transfer.run(cluster, begun.unwrap(), Span::none()).await?;
            transfer.finish(cluster, committed).await.map(drop)
        };
        tokio::select! {
            outcome = steps => outcome,
            () = self.follow(mishap) => unreachable!(),
        }
    }

    #[track_caller]
    fn assert_undone(&self, outcome: Result<(), String>, cause: &str) {
        assert_eq!(outcome.unwrap_err(), format!("{cause}; the move was undone, and `count` stays on a"));
        let owner = self.owner();
        assert_eq!((owner.node.as_str(), owner.moving, owner.held), ("a", None, false));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_move_goes_through_its_phases_and_raises_the_epoch() {
    let (fleet, phases) = (Fleet::new(), Mutex::new(Vec::new()));
    fleet.migrate(|phase, _| phases.lock().push(phase)).await.unwrap();
    assert_eq!(*phases.lock(), [MovePhase::Prepare, MovePhase::Transfer, MovePhase::Committed]);
    assert_eq!(fleet.owner(), Ownership { epoch: Epoch(4), held: true, ..Ownership::fresh("b".into(), 1) });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_target_that_fails_or_leaves_before_the_commit_changes_no_owner() {
    for at in [MovePhase::Prepare, MovePhase::Transfer] {
        let fleet = Fleet::new();
        let fail = |phase, [_, target]: &mut [pb::OperatorStatus; 2]| {
            if phase == at {
                (target.state, target.error) = (Failed.into(), "it has no room".into());
            }
        };
        fleet.assert_undone(fleet.migrate(fail).await, "on b, it has no room");
        assert_eq!(fleet.owner().epoch, Epoch(1));

        let fleet = Fleet::new();
        let leave = |phase, _: &mut _| {
            if phase == at && fleet.desired.state().is_connected(&"b".into()) {
                fleet.desired.note(&"b".into(), |node| node.connected = false);
            }
        };
        fleet.assert_undone(fleet.migrate(leave).await, "b is disconnected");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_target_that_loses_the_snapshot_after_the_commit_is_fenced() {
    let fleet = Fleet::new();
    let restart = |phase, [_, target]: &mut [pb::OperatorStatus; 2]| {
        if phase == MovePhase::Committed {
            (target.state, target.checkpoint_generation) = (Empty.into(), 0);
        }
    };
    fleet.assert_undone(fleet.migrate(restart).await, "the worker on b restarted and lost the snapshot");
    assert_eq!(fleet.owner().epoch, Epoch(5));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_leaves_a_disk_that_cannot_be_written_but_not_one_that_cannot_be_read() {
    let broken = |error: &'static str| {
        move |_, [source, _]: &mut [pb::OperatorStatus; 2]| {
            (source.state, source.checkpoint_generation) = (Failed.into(), 0);
            (source.error, source.checkpoint_error) = (error.into(), "the disk fails".into());
        }
    };
    assert_eq!(Fleet::new().migrate(broken("its program has died")).await, Ok(()));
    let fleet = Fleet::new();
    fleet.assert_undone(fleet.migrate(broken("the disk fails")).await, "on a, the disk fails");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_the_store_refuses_undoes_the_move() {
    let fleet = Fleet::new();
    *fleet.store.0.lock() = |owner| phase(owner) == Some(MovePhase::Committed);
    fleet.assert_undone(fleet.migrate(|_, _| {}).await, "the analyzer's store failed: the disk is full");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_paused_operator_is_resumed_once_the_store_works_again() {
    let fleet = Fleet::new();
    *fleet.store.0.lock() = |owner| matches!(phase(owner), None | Some(MovePhase::Committed));
    assert!(
        fleet.migrate(|_, _| {}).await.unwrap_err().ends_with("as soon as the analyzer's store works again")
    );
    fleet.desired.retry_writes();
    assert_eq!(phase(&fleet.owner()), Some(MovePhase::Transfer));

    *fleet.store.0.lock() = |_| false;
    fleet.desired.retry_writes();
    assert_eq!(fleet.owner(), Ownership::fresh("a".into(), 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_analyzer_that_stops_undoes_a_move_that_is_not_committed() {
    let fleet = Fleet::new();
    let stop = |phase, [_, target]: &mut [pb::OperatorStatus; 2]| {
        if phase == MovePhase::Transfer {
            target.set_state(Prepared);
            fleet.shutdown.cancel();
        }
    };
    fleet.assert_undone(fleet.migrate(stop).await, "the analyzer is stopping");
}
