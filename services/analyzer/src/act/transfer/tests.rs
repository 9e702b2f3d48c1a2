//! Carries out moves against agents and a store that fail on request.

use std::sync::Arc;

use OperatorState::{Empty, Failed, Paused, Prepared, Running};
use parking_lot::Mutex;
use weir_control::state::{Node, Ownership};
use weir_mesh::Shutdown;
use weir_proto::v1::MoveOutcome;

use super::*;
use crate::cluster::{agents::Agents, database::StateStore, desired::DesiredState};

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
        let node = |name: &str| (NodeName::from(name), Arc::new(Node { connected: true, ..Node::default() }));
        let operators = [("count".into(), Ownership::fresh("a".into(), 1))].into();
        let deployment = Deployment { name: "p".into(), uid: "u".into(), operators, ..Default::default() };
        let state = State {
            generation: 1,
            nodes: ["a", "b"].map(node).into_iter().collect(),
            deployments: weir_control::state::Table::unit("p".into(), deployment.into()),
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
                Some(MovePhase::Prepare) => ([Running, Prepared], MoveOutcome::Unspecified),
                Some(MovePhase::Undo) => ([Running, Prepared], MoveOutcome::Undone),
                Some(_) => ([Paused, Running], MoveOutcome::Committed),
                None => ([Running, Empty], MoveOutcome::Unspecified),
            };
            let mut statuses = reached.0.map(|state| pb::OperatorStatus {
                move_outcome: reached.1.into(),
                state: state.into(),
                generation,
                checkpoint_generation: generation,
                ..Default::default()
            });
            // The target's checkpoint is safe only a little after the commit.
            statuses[1].checkpoint_generation *= u64::from(phase != Some(MovePhase::Copy));
            phase.into_iter().for_each(|phase| mishap(phase, &mut statuses));
            for ((node, peer), status) in [("a", "b"), ("b", "a")].into_iter().zip(statuses) {
                let worker =
                    pb::WorkerStatus { operators: [("count".into(), status)].into(), ..Default::default() };
                let (workers, linked) = ([("u".into(), worker)].into(), vec![peer.into()]);
                self.agents.report(
                    &node.into(),
                    pb::AgentStatus { generation, workers, linked, ..Default::default() },
                );
            }
        }
    }

    fn cluster(&self) -> Cluster<'_> {
        Cluster { desired: &self.desired, agents: &self.agents, shutdown: &self.shutdown }
    }

    fn transfer(&self) -> Transfer {
        Transfer::of(&self.desired.state().deployments["p"], &"count".into(), &"a".into(), &"b".into())
    }

    async fn migrate(&self, mishap: impl Fn(MovePhase, &mut [pb::OperatorStatus; 2])) -> Result<(), String> {
        let transfer = self.transfer();
        let begin = |state: &mut State| {
            transfer.begin(state, true);
            Ok(())
        };
        self.desired.commit(begin).unwrap();
        let steps = async { transfer.run(self.cluster(), Span::none()).await.map(drop) };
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
    assert_eq!(*phases.lock(), [MovePhase::Prepare, MovePhase::Copy, MovePhase::Committed]);
    assert_eq!(
        fleet.owner(),
        Ownership {
            epoch: Epoch(2),
            held: true,
            first_node: Some("a".into()),
            ..Ownership::fresh("b".into(), 1)
        }
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_target_that_fails_or_leaves_before_the_commit_changes_no_owner() {
    for (at, epoch) in [(MovePhase::Prepare, 1), (MovePhase::Copy, 5)] {
        let fleet = Fleet::new();
        let fail = |phase, [source, target]: &mut [pb::OperatorStatus; 2]| {
            if phase == at {
                (source.move_outcome, target.move_outcome) = (0, 0);
                (target.state, target.error) = (Failed.into(), "it has no room".into());
            }
        };
        fleet.assert_undone(fleet.migrate(fail).await, "on b, it has no room");
        assert_eq!(fleet.owner().epoch, Epoch(epoch));

        let fleet = Fleet::new();
        let leave = |phase, statuses: &mut [pb::OperatorStatus; 2]| {
            statuses.iter_mut().filter(|_| phase == at).for_each(|status| status.move_outcome = 0);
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
async fn a_commit_that_the_store_refuses_or_a_stop_prevents_is_made_later() {
    let fleet = Fleet::new();
    *fleet.store.0.lock() = |owner| phase(owner) == Some(MovePhase::Committed);
    let stop = |phase, _: &mut _| {
        if phase == MovePhase::Copy {
            fleet.shutdown.cancel();
        }
    };
    assert!(!fleet.migrate(stop).await.unwrap_err().contains("was undone"));
    fleet.transfer().advance(fleet.cluster());
    assert_eq!(phase(&fleet.owner()), Some(MovePhase::Copy));

    *fleet.store.0.lock() = |_| false;
    fleet.transfer().advance(fleet.cluster());
    assert_eq!((fleet.owner().node.as_str(), phase(&fleet.owner())), ("b", Some(MovePhase::Committed)));
}

#[tokio::test(flavor = "multi_thread")]
async fn once_an_undo_is_asked_for_only_the_target_can_say_that_it_came_too_late() {
    for (target_says, owner) in [(MoveOutcome::Committed, "b"), (MoveOutcome::Undone, "a")] {
        let fleet = Fleet::new();
        let race = |phase, [source, target]: &mut [pb::OperatorStatus; 2]| match phase {
            MovePhase::Copy => {
                (source.move_outcome, target.move_outcome, target.checkpoint_error) = (0, 0, "slow".into())
            }
            MovePhase::Undo => {
                (source.move_outcome, target.move_outcome) =
                    (MoveOutcome::Committed.into(), target_says.into())
            }
            _ => {}
        };
        assert_eq!(fleet.migrate(race).await.is_ok(), owner == "b");
        assert_eq!((fleet.owner().node.as_str(), fleet.owner().moving), (owner, None));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_target_that_may_have_released_input_keeps_the_operator_until_it_is_given_up() {
    let fleet = Fleet::new();
    let vanish = |phase, [_, target]: &mut [pb::OperatorStatus; 2]| {
        if phase == MovePhase::Committed {
            *target = pb::OperatorStatus::default();
            fleet.shutdown.cancel();
        }
    };
    let _ = fleet.migrate(vanish).await;
    let fail_over = |state: &mut State| {
        Arc::make_mut(&mut state.deployment_mut(&"p".into()).unwrap().pipeline).failover = true;
        Ok(())
    };
    fleet.desired.commit(fail_over).unwrap();
    for (is_given_up, owner) in [(false, "b"), (true, "a")] {
        fleet
            .desired
            .note(&"b".into(), |node| (node.connected, node.lost, node.drained) = (false, true, is_given_up));
        fleet.transfer().advance(fleet.cluster());
        assert_eq!((fleet.owner().node.as_str(), fleet.owner().moving.is_none()), (owner, is_given_up));
    }
}
