//! Takes one move through its phases. The commit at the start of the last one transfers ownership.

use std::time::Duration;

use tonic::Status;
use tracing::{Instrument, Span, info_span};
use weir_control::state::{Deployment, Move, Ownership, State};
use weir_mesh::telemetry;
use weir_model::ids::{Epoch, NodeName, OperatorName, PipelineName};
use weir_proto::v1::{self as pb, MovePhase, OperatorState};

use crate::cluster::{
    Cluster,
    agents::{Statuses, operator_status},
    desired::DesiredState,
};

/// A phase that shows no progress for this long has failed.
const STALL: Duration = Duration::from_secs(10);
const LONGEST_STALL: Duration = Duration::from_secs(60);
const THAW_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Transfer {
    pub pipeline: PipelineName,
    pub uid: String,
    pub operator: OperatorName,
    pub from: NodeName,
    pub to: NodeName,
}

/// This is the status that the target reports once the operator runs there.
pub type Arrival = pb::OperatorStatus;

impl Transfer {
    /// Changes the operator's ownership, given the new generation, and returns that generation.
    fn commit(&self, cluster: Cluster<'_>, change: impl FnOnce(&mut Ownership, u64)) -> Result<u64, String> {
        self.store(cluster.desired, change).map_err(|status| status.message().to_owned())
    }

    /// Makes the commit that ends a move, and retries if the store fails, since the operator may be paused.
    fn conclude(&self, cluster: Cluster<'_>, change: fn(&mut Ownership, u64)) -> Result<u64, String> {
        let transfer = self.clone();
        cluster
            .desired
            .insist(move |desired| transfer.store(desired, change))
            .map_err(|status| status.message().to_owned())
    }

    fn store(&self, desired: &DesiredState, change: impl FnOnce(&mut Ownership, u64)) -> Result<u64, Status> {
        desired.commit(|state| {
            let generation = state.generation;
            let deployment =
                state.deployment_mut(&self.pipeline).filter(|deployment| deployment.uid == self.uid);
            let deleted = || Status::aborted("the pipeline was deleted");
            let deployment = deployment.ok_or_else(deleted)?;
            let ownership = deployment.operators.get_mut(&self.operator).ok_or_else(deleted)?;
            change(ownership, generation);
            if ownership.epoch == Epoch(generation) && ownership.node == self.to {
                weir_control::limits::make_room(deployment, &self.from, &self.to);
            }
            Ok(generation)
        })
    }

    /// Stores the move. The caller has checked that it may be made, and calls [`Transfer::run`] next.
    pub fn begin(&self, state: &mut State, holds: bool) {
        let pending = Move {
            id: state.generation,
            from: self.from.clone(),
            to: self.to.clone(),
            phase: MovePhase::Prepare,
            traceparent: telemetry::traceparent(),
            holds,
        };
        let ownership = state
            .deployment_mut(&self.pipeline)
            .and_then(|deployment| deployment.operators.get_mut(&self.operator));
        ownership
            .into_iter()
            .zip([pending])
            .for_each(|(ownership, pending)| ownership.moving = Some(pending));
    }

    /// Runs the move up to its commit, and returns the commit's generation. If it fails, the move has been
    /// undone. `preparing` is the span in which the move was begun.
    pub async fn run(&self, cluster: Cluster<'_>, begun: u64, preparing: Span) -> Result<u64, String> {
        let steps = async {
            self.wait_for(cluster, begun, OperatorState::Prepared).instrument(preparing).await?;
            let transfer = async {
                let generation =
                    self.commit(cluster, |ownership, _| enter(ownership, MovePhase::Transfer))?;
                self.wait_for(cluster, generation, OperatorState::Restored).await
            };
            transfer.instrument(info_span!("migration.transfer")).await?;
            info_span!("migration.commit").in_scope(|| {
                self.commit(cluster, |ownership, generation| {
                    (ownership.node, ownership.epoch) = (self.to.clone(), Epoch(generation));
                    enter(ownership, MovePhase::Committed);
                })
            })
        };
        let outcome = cluster
            .shutdown
            .run_until_cancelled(steps)
            .await
            .unwrap_or(Err("the analyzer is stopping".to_owned()));
        match outcome {
            Ok(generation) => Ok(generation),
            Err(cause) => Err(self.undo(cluster, cause).await),
        }
    }

    async fn wait_for(
        &self,
        cluster: Cluster<'_>,
        generation: u64,
        wanted: OperatorState,
    ) -> Result<(), String> {
        let (mut transferred, mut stalled) = (0, Duration::ZERO);
        loop {
            // This gives `Ok(None)` when the phase is done,
            // and `Ok(Some(bytes))` when more bytes have arrived.
            let look = |state: &State, statuses: &Statuses| {
                let deployment =
                    state.deployments.get(&self.pipeline).filter(|deployment| deployment.uid == self.uid);
                let Some(deployment) = deployment else {
                    return Some(Err("the pipeline was deleted".to_owned()));
                };
                if let Some(node) = [&self.from, &self.to].into_iter().find(|node| !state.is_connected(node))
                {
                    return Some(Err(format!("{node} is disconnected")));
                }
                let source = self.status(statuses, &self.from, generation);
                if wanted == OperatorState::Prepared && source.is_some_and(|source| source.spool_is_large) {
                    return Some(Err(
                        "more than 64 MiB of its output is spooled; wait until that has been sent".to_owned(),
                    ));
                }
                if let Some(unread) = source.filter(|source| has_unreadable_checkpoint(source)) {
                    return Some(Err(format!("on {}, {}", self.from, unread.error)));
                }
                let is_safe =
                    wanted != OperatorState::Prepared || self.source_remembers(statuses, generation);
                let target = self.status(statuses, &self.to, generation)?;
                match target.state() {
                    OperatorState::Failed => Some(Err(format!("on {}, {}", self.to, target.error))),
                    _ if !target.checkpoint_error.is_empty() => {
                        Some(Err(format!("on {}, {}", self.to, target.checkpoint_error)))
                    }
                    reached
                        if reached == wanted && is_safe && self.unlinked(deployment, statuses).is_none() =>
                    {
                        Some(Ok(None))
                    }
                    _ => {
                        (target.transferred_bytes > transferred).then_some(Ok(Some(target.transferred_bytes)))
                    }
                }
            };
            let outcome = cluster.until(STALL, look).await.transpose()?;
            // Making and reading a snapshot show no progress, and are slow on a starved worker.
            let encoding = match wanted {
                OperatorState::Restored => {
                    self.status(&cluster.agents.statuses(), &self.from, generation).is_none()
                }
                _ => !self.source_remembers(&cluster.agents.statuses(), generation),
            };
            // Starting a program or reading a large file shows no progress either.
            let target =
                self.status(&cluster.agents.statuses(), &self.to, generation).map(|target| target.state());
            let loading = matches!(target, None | Some(OperatorState::Fetching | OperatorState::Prepared))
                && self.has_much_to_load(cluster);
            let patience = if encoding || loading {
                LONGEST_STALL
            } else {
                LONGEST_STALL.min(Duration::from_micros(transferred.saturating_mul(4)))
            };
            match outcome {
                Some(Some(bytes)) => (transferred, stalled) = (bytes, Duration::ZERO),
                Some(None) => return Ok(()),
                None if stalled + STALL < patience => stalled += STALL,
                None => return Err(self.explain_stall(cluster, stalled + STALL)),
            }
        }
    }

    /// Returns whether the old owner would know of the move after a crash. An owner whose checkpoints fail
    /// also passes, since an operator must be able to leave a broken disk.
    fn source_remembers(&self, statuses: &Statuses, begun: u64) -> bool {
        self.status(statuses, &self.from, begun).is_some_and(|source| {
            source.checkpoint_generation >= begun || !source.checkpoint_error.is_empty()
        })
    }

    fn has_much_to_load(&self, cluster: Cluster<'_>) -> bool {
        let is_heavy = |operator: &pb::Operator| {
            !operator.files.is_empty()
                || cluster.desired.state().catalog.settings(operator).is_some_and(|own| own.is_program())
        };
        cluster.desired.deployment(&self.pipeline).is_ok_and(|deployment| {
            deployment
                .pipeline
                .operators
                .iter()
                .any(|operator| operator.name == self.operator && is_heavy(operator))
        })
    }

    fn status<'a>(
        &self,
        statuses: &'a Statuses,
        node: &NodeName,
        generation: u64,
    ) -> Option<&'a pb::OperatorStatus> {
        operator_status(statuses, node, &self.uid, &self.operator)
            .filter(|status| status.generation >= generation)
    }

    /// Finds a node that the target needs a link to and cannot reach.
    fn unlinked(&self, deployment: &Deployment, statuses: &Statuses) -> Option<NodeName> {
        let placement = deployment.placement();
        let neighbours =
            weir_control::placement::neighbours(&deployment.pipeline, &self.operator, &placement);
        let linked = |node: &NodeName| {
            *node == self.to
                || statuses.get(&self.to).is_some_and(|status| status.linked.iter().any(|peer| peer == node))
        };
        // A neighbour that is down holds events up wherever this operator is.
        let is_up = |node: &&NodeName| statuses.contains_key(*node);
        let own = std::iter::once(&self.from).chain(neighbours.filter(is_up));
        let partners = weir_control::assignment::partners::nodes(deployment, &self.operator).filter(is_up);
        own.filter(|node| deployment.hosts().contains(node))
            .chain(partners)
            .find(|node| !linked(node))
            .cloned()
    }

    fn explain_stall(&self, cluster: Cluster<'_>, stalled: Duration) -> String {
        let (deployment, statuses) =
            (cluster.desired.deployment(&self.pipeline).ok(), cluster.agents.statuses());
        let worker_error = statuses
            .get(&self.to)
            .and_then(|status| status.workers.get(&self.uid))
            .map(|worker| &worker.error);
        match (deployment.and_then(|deployment| self.unlinked(&deployment, &statuses)), worker_error) {
            (_, Some(error)) if !error.is_empty() => format!("the worker on {} failed: {error}", self.to),
            (Some(node), _) => format!("{} cannot reach {node}", self.to),
            _ => format!("the move to {} made no progress for {stalled:?}", self.to),
        }
    }

    /// Gives the operator back to its old owner, which still has its state. Returns what to report.
    async fn undo(&self, cluster: Cluster<'_>, cause: String) -> String {
        let undo = async {
            let generation = self.conclude(cluster, |ownership, generation| {
                if let Some(committed) =
                    ownership.moving.take().filter(|pending| pending.phase == MovePhase::Committed)
                {
                    (ownership.node, ownership.epoch) = (committed.from, Epoch(generation));
                }
            })?;
            let thawed = |state: &State, statuses: &Statuses| {
                (!state.is_connected(&self.from) || self.status(statuses, &self.from, generation).is_some())
                    .then_some(())
            };
            cluster.until(THAW_WAIT, thawed).await;
            Ok::<(), String>(())
        };
        match undo.instrument(info_span!("migration.undo")).await {
            Ok(()) => format!("{cause}; the move was undone, and `{}` stays on {}", self.operator, self.from),
            Err(_) if cluster.desired.deployment(&self.pipeline).is_err() => cause,
            Err(_) => format!("{cause}; the move is undone as soon as the analyzer's store works again"),
        }
    }

    /// Sees a committed move to its end, which is the target's first checkpoint. Until then nothing has
    /// been released to the target, so the old owner can take over again.
    #[tracing::instrument(name = "migration.resume", skip_all)]
    pub async fn finish(&self, cluster: Cluster<'_>, committed: u64) -> Result<Arrival, String> {
        let look = |state: &State, statuses: &Statuses| match state.deployments.get(&self.pipeline) {
            Some(deployment) if deployment.uid == self.uid && state.is_lost(&self.to) => {
                Some(Err(format!("{} is lost", self.to)))
            }
            Some(deployment) if deployment.uid == self.uid => {
                match self.status(statuses, &self.to, committed)? {
                    safe if safe.checkpoint_generation >= committed => Some(Ok(safe.clone())),
                    empty if empty.state() == OperatorState::Empty => {
                        Some(Err(format!("the worker on {} restarted and lost the snapshot", self.to)))
                    }
                    other => Some(&other.checkpoint_error)
                        .filter(|error| !error.is_empty())
                        .map(|error| Err(format!("on {}, {error}", self.to))),
                }
            }
            _ => Some(Err("the pipeline was deleted".to_owned())),
        };
        let arrival = loop {
            match cluster.until(Duration::from_secs(1), look).await {
                Some(Ok(arrival)) => break arrival,
                Some(Err(cause)) => return Err(self.undo(cluster, cause).await),
                None if cluster.shutdown.is_cancelled() => {
                    return Err("the analyzer stopped; it finishes the move when it starts again".to_owned());
                }
                None => {}
            }
        };
        // The operator has arrived, whether or not the store takes this write at once.
        let _ = self.conclude(cluster, |ownership, _| {
            ownership.held = ownership.moving.take().map_or(ownership.held, |pending| pending.holds)
        });
        Ok(arrival)
    }
}

/// An operator whose checkpoint cannot be read reports that one fault in both fields, and has no state to send.
fn has_unreadable_checkpoint(status: &pb::OperatorStatus) -> bool {
    !status.error.is_empty() && status.error == status.checkpoint_error
}

fn enter(ownership: &mut Ownership, phase: MovePhase) {
    if let Some(pending) = &mut ownership.moving {
        (pending.phase, pending.traceparent) = (phase, telemetry::traceparent());
    }
}

#[cfg(test)]
mod tests;
