//! Takes one move through its phases.

mod steps;

use std::time::Duration;

use steps::{Standing, Step};
use tokio::time::Instant;
use tonic::Status;
use tracing::{Instrument, Span, info_span};
use weir_control::state::{Deployment, Move, State};
use weir_mesh::telemetry;
use weir_model::ids::{Epoch, NodeName, OperatorName, PipelineName};
use weir_proto::v1::{self as pb, MovePhase, OperatorState};

use crate::cluster::{
    Cluster,
    agents::{Statuses, operator_status},
};

/// A phase may show no progress for this long. Agents give a copy up sooner than this, if they run at all.
const STALL: Duration = Duration::from_secs(10);
const LONG_STALL: Duration = Duration::from_secs(60);
const COPY_STALL: Duration = Duration::from_secs(90);
const THAW_WAIT: Duration = Duration::from_secs(5);
const STORE_RETRY: Duration = Duration::from_millis(200);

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
    pub fn of(deployment: &Deployment, operator: &OperatorName, from: &NodeName, to: &NodeName) -> Transfer {
        let (pipeline, uid) = (deployment.name.clone(), deployment.uid.clone());
        Transfer { pipeline, uid, operator: operator.clone(), from: from.clone(), to: to.clone() }
    }

    /// Stores the move. The caller has checked that it may be made, and calls [`Transfer::run`] next.
    pub fn begin(&self, state: &mut State, holds: bool) {
        let (from, to, traceparent) = (self.from.clone(), self.to.clone(), telemetry::traceparent());
        let pending = Move { id: state.generation, from, to, phase: MovePhase::Prepare, traceparent, holds };
        if let Some(owner) =
            state.deployment_mut(&self.pipeline).and_then(|own| own.operators.get_mut(&self.operator))
        {
            owner.moving = Some(pending);
        }
    }

    fn standing<'a>(&'a self, state: &'a State, statuses: &'a Statuses) -> Option<Standing<'a>> {
        let deployment = state.deployments.get(&self.pipeline).filter(|own| own.uid == self.uid)?;
        let owner = deployment.operators.get(&self.operator)?;
        Some(Standing {
            state,
            statuses,
            deployment,
            operator: &self.operator,
            owner,
            pending: owner.moving.as_ref()?,
        })
    }

    fn look<T>(&self, cluster: Cluster<'_>, look: impl FnOnce(Standing) -> T) -> Option<T> {
        self.standing(&cluster.desired.state(), &cluster.agents.statuses()).map(look)
    }

    /// Stores a step, and returns its generation.
    fn take(&self, cluster: Cluster<'_>, step: &Step) -> Result<u64, Status> {
        cluster.desired.commit(|state| {
            let (generation, deleted) = (state.generation, || Status::aborted("the pipeline was deleted"));
            let deployment =
                state.deployment_mut(&self.pipeline).filter(|own| own.uid == self.uid).ok_or_else(deleted)?;
            let owner = deployment.operators.get_mut(&self.operator).ok_or_else(deleted)?;
            let pending = owner.moving.take().ok_or_else(deleted)?;
            let enter =
                |phase| Some(Move { phase, traceparent: telemetry::traceparent(), ..pending.clone() });
            match step {
                Step::Copy => owner.moving = enter(MovePhase::Copy),
                Step::Undo(_) => owner.moving = enter(MovePhase::Undo),
                Step::Commit => {
                    owner.go_to(self.to.clone(), Epoch(pending.id));
                    owner.moving = enter(MovePhase::Committed);
                    weir_control::limits::make_room(deployment, &self.from, &self.to);
                }
                // The new epoch fences the target, which may have started.
                Step::Drop(_) if pending.is_under_way() => {
                    (owner.node, owner.epoch) = (self.from.clone(), Epoch(generation))
                }
                Step::Drop(_) => {}
                Step::Finish => owner.held = pending.holds,
            }
            Ok(generation)
        })
    }

    /// Takes the next step of a move that nobody runs, if one is due.
    pub fn advance(&self, cluster: Cluster<'_>) {
        if let Some(step) = self.look(cluster, |standing| standing.next(true)).flatten() {
            let _ = self.take(cluster, &step);
        }
    }

    /// Runs the move to its end. If that is slow to come, or the analyzer stops, it leaves the move to
    /// [`Transfer::advance`]. `span` is the one in which the move was begun.
    pub async fn run(&self, cluster: Cluster<'_>, mut span: Span) -> Result<Arrival, String> {
        let mut cause = None;
        loop {
            let steps = async {
                let step = self.wait_for_step(cluster).await?;
                let arrival =
                    self.look(cluster, |own| own.status(&self.to).cloned()).flatten().unwrap_or_default();
                Ok::<_, String>((step, arrival))
            };
            let stopped =
                || Err("the analyzer is stopping; the agents finish the move or undo it".to_owned());
            let outcome =
                cluster.shutdown.run_until_cancelled(steps.instrument(span)).await.unwrap_or_else(stopped);
            let (step, arrival) =
                outcome.map_err(|why| cause.iter().chain([&why]).cloned().collect::<Vec<_>>().join("; "))?;
            span = match step {
                Step::Copy => info_span!("migration.transfer"),
                Step::Commit => info_span!("migration.commit"),
                Step::Undo(_) | Step::Drop(_) => info_span!("migration.undo"),
                Step::Finish => Span::current(),
            };
            let generation = self.insist(cluster, &step).instrument(span.clone()).await;
            match step {
                // The operator has arrived, whether or not the store takes this write at once.
                Step::Finish => return Ok(arrival),
                Step::Drop(why) => {
                    let generation = generation?;
                    let thawed = |state: &State, statuses: &Statuses| {
                        let status = operator_status(statuses, &self.from, &self.uid, &self.operator);
                        (!state.is_connected(&self.from)
                            || status.is_some_and(|own| own.generation >= generation))
                        .then_some(())
                    };
                    cluster.until(&self.pipeline, THAW_WAIT, thawed).instrument(span).await;
                    let why = cause
                        .or(Some(why).filter(|why| !why.is_empty()))
                        .unwrap_or(format!("{} gave up", self.from));
                    return Err(format!(
                        "{why}; the move was undone, and `{}` stays on {}",
                        self.operator, self.from
                    ));
                }
                Step::Undo(why) => cause = Some(why),
                Step::Commit => span = info_span!("migration.resume"),
                Step::Copy => {}
            }
            generation?;
        }
    }

    async fn insist(&self, cluster: Cluster<'_>, step: &Step) -> Result<u64, String> {
        let give_up = Instant::now() + STALL;
        loop {
            match self.take(cluster, step) {
                Ok(generation) => return Ok(generation),
                Err(status) if status.code() == tonic::Code::Aborted => {
                    return Err(status.message().to_owned());
                }
                Err(status) if Instant::now() >= give_up || cluster.shutdown.is_cancelled() => {
                    return Err(format!("{}; the move ends as soon as it works again", status.message()));
                }
                Err(_) => tokio::time::sleep(STORE_RETRY).await,
            }
        }
    }

    async fn wait_for_step(&self, cluster: Cluster<'_>) -> Result<Step, String> {
        let (mut transferred, mut stalled) = (0, Duration::ZERO);
        let deleted = || "the pipeline was deleted".to_owned();
        loop {
            // This gives `None` when more bytes have arrived.
            let look = |state: &State, statuses: &Statuses| {
                let Some(standing) = self.standing(state, statuses) else { return Some(Err(deleted())) };
                let bytes = standing.status(&self.to).map_or(0, |target| target.transferred_bytes);
                let has_grown = std::mem::replace(&mut transferred, bytes) < bytes;
                standing.next(false).map(Some).or(has_grown.then_some(None)).map(Ok)
            };
            match cluster.until(&self.pipeline, STALL, look).await.transpose()? {
                Some(Some(step)) => return Ok(step),
                Some(None) => stalled = Duration::ZERO,
                None => stalled += STALL,
            }
            if let Some(outcome) =
                self.look(cluster, |standing| on_stall(&standing, stalled)).ok_or_else(deleted)?
            {
                return outcome;
            }
        }
    }
}

/// Decides what to do about a phase that has shown no progress for this long. `None` means to wait on.
fn on_stall(standing: &Standing, stalled: Duration) -> Option<Result<Step, String>> {
    let Standing { state, statuses, deployment, operator, pending: Move { from, to, phase, .. }, .. } =
        standing;
    let is_heavy = |own: &pb::Operator| {
        own.name == **operator
            && (!own.files.is_empty() || state.catalog.settings(own).is_some_and(|own| own.is_program()))
    };
    // Starting a program or reading a large file shows no progress, and neither does a starved worker.
    let is_loading = standing
        .status(to)
        .is_none_or(|own| matches!(own.state(), OperatorState::Fetching | OperatorState::Prepared))
        && deployment.pipeline.operators.iter().any(is_heavy);
    let away = [to, from].into_iter().find(|node| !state.is_connected(node));
    let patience = match phase {
        MovePhase::Copy => COPY_STALL,
        MovePhase::Undo | MovePhase::Committed if away.is_none() => LONG_STALL,
        MovePhase::Prepare if is_loading || standing.status(from).is_none() => LONG_STALL,
        _ => STALL,
    };
    if stalled < patience {
        return None;
    }
    let worker = statuses.get(to).and_then(|status| status.workers.get(&deployment.uid));
    let why = match (standing.unlinked(), worker.map(|worker| &worker.error), away) {
        (_, _, Some(node)) => format!("{node} is disconnected"),
        (_, Some(error), _) if !error.is_empty() => format!("the worker on {to} failed: {error}"),
        (Some(node), ..) => format!("{to} cannot reach {node}"),
        _ => format!("the move to {to} made no progress for {stalled:?}"),
    };
    Some(match phase {
        MovePhase::Copy => Ok(Step::Undo(why)),
        MovePhase::Undo | MovePhase::Committed => Err(format!(
            "it is not known yet whether `{operator}` has arrived, since {why}; the move ends when {to} says so, \
             or is given up with `weir drain {to} --lost`"
        )),
        _ => Ok(Step::Drop(why)),
    })
}

#[cfg(test)]
mod tests;
