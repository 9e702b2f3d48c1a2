//! Carries out the moves of a decision, side by side, and records how they went.

use std::sync::Arc;

use futures_util::{TryFutureExt, future::join_all};
use tonic::Status;
use tracing::{Instrument, field::Empty, info_span};
use weir_control::{
    assignment::check_room,
    failover::relocation,
    placement::{anchor, constraints, is_open_to, is_pinned_to, is_portable, permits},
    rollout::update,
    state::{Deployment, Move, Ownership, State},
};
use weir_model::{
    ids::{NodeName, OperatorName, PipelineName},
    pipeline::engine,
};
use weir_proto::v1::{self as pb, relocation_inputs::Cause};

use super::{engines, transfer::Transfer};
use crate::{
    act::executor::Executor,
    cluster::{Cluster, desired::no_such, locks::PipelineLock},
};

/// Describes a move of an operator from wherever it is now. The error says why it may not be made.
pub fn propose(
    state: &State,
    pipeline: &PipelineName,
    operator: &OperatorName,
    to: &NodeName,
) -> Result<pb::Migration, Status> {
    let deployment = state
        .deployments
        .get(pipeline)
        .ok_or_else(|| no_such("pipeline", pipeline, state.deployments.keys()))?;
    let written = deployment.pipeline.operators.iter().find(|written| written.name == *operator);
    let Some((written, ownership)) = written.zip(deployment.operators.get(operator)) else {
        return Err(no_such(&format!("operator of `{pipeline}`"), operator, deployment.operators.keys()));
    };
    let target = state.nodes.get(to).ok_or_else(|| no_such("node", to, state.nodes.keys()))?;
    let (from, whole) = (&ownership.node, &*deployment.pipeline);
    let refusal = match anchor(written, state.catalog) {
        _ if ownership.moving.is_some() => Some("it is moving already".to_owned()),
        _ if from == to => None,
        _ if engine::cannot_move(whole).is_some() => engine::cannot_move(whole).map(str::to_owned),
        _ if whole.engine.is_some() && deployment.is_moving() => {
            Some("its job is being restarted for another move".to_owned())
        }
        _ if ownership.recovery.is_some() => Some("it is being restored from its copy".to_owned()),
        Some(reason) if !(is_pinned_to(written, target) && is_portable(written, state.catalog)) => {
            Some(reason)
        }
        _ if !permits(whole, written, target) => Some(constraints(whole, written)),
        _ if !is_open_to(written, target) => Some(format!("{to} is drained or not schedulable")),
        _ => [to, from]
            .into_iter()
            .chain(deployment.driver())
            .find(|node| !state.is_connected(node))
            .map(|node| format!("{node} is disconnected"))
            .or_else(|| check_room(state, to, deployment).err()),
    };
    if let Some(reason) = refusal {
        return Err(Status::failed_precondition(format!(
            "{pipeline}/{operator} cannot move to {to}: {reason}"
        )));
    }
    Ok(deployment.migration(operator, to))
}

/// Records the decision, makes its moves, and returns it with their outcomes. The lock on its
/// pipeline is given up once they are stored, so that others can start beside them.
pub async fn carry_out(
    executor: &Executor,
    lock: PipelineLock<'_>,
    mut decision: pb::Decision,
    inputs: Option<pb::DecisionInputs>,
) -> Result<pb::Decision, Status> {
    let deployment = executor.desired.deployment(PipelineName::of(&decision.pipeline))?;
    decision.set_outcome(pb::Outcome::InProgress);
    executor.journal.record(&mut decision, inputs.as_ref())?;
    if deployment.has_engine() {
        let span = info_span!("migration", pipeline = decision.pipeline, otel.status_code = Empty);
        let asked = span.in_scope(|| engines::begin(executor.cluster(), &decision));
        drop(lock);
        return engines::finish(executor, asked, decision).instrument(span).await;
    }
    let hold = decision.trigger() == pb::Trigger::Manual;
    let begin = |migration: &pb::Migration| {
        let pb::Migration { pipeline, operator, from, to, .. } = migration.clone();
        let span = info_span!("migration", pipeline, operator, from, to, otel.status_code = Empty);
        let transfer = Transfer {
            pipeline: pipeline.into(),
            uid: deployment.uid.clone(),
            operator: operator.into(),
            from: from.into(),
            to: to.into(),
        };
        let preparing = info_span!(parent: &span, "migration.prepare");
        let begun = preparing.in_scope(|| {
            executor.desired.commit(|state| {
                if propose(state, &transfer.pipeline, &transfer.operator, &transfer.to)?.from != transfer.from
                {
                    return Err(Status::aborted("it was moved by someone else meanwhile"));
                }
                transfer.begin(state, hold);
                Ok(state.generation)
            })
        });
        let steps = async move {
            let committed = transfer
                .run(executor.cluster(), begun.map_err(|status| status.message().to_owned())?, preparing)
                .await?;
            transfer.finish(executor.cluster(), committed).await
        };
        steps.instrument(span.clone()).inspect_err(move |_| _ = span.record("otel.status_code", "ERROR"))
    };
    let transfers: Vec<_> = decision.migrations.iter().map(begin).collect();
    drop(lock);

    let budget = deployment.pipeline.pause_budget_seconds;
    for (migration, outcome) in decision.migrations.iter_mut().zip(join_all(transfers).await) {
        match outcome {
            Ok(arrival) => {
                (migration.pause_seconds, migration.transferred_bytes) =
                    (arrival.pause_seconds, arrival.transferred_bytes);
                migration.over_budget = budget.is_some_and(|budget| arrival.pause_seconds() > budget);
            }
            Err(error) => {
                tracing::warn!(
                    "could not move {}/{} to {}: {error}",
                    migration.pipeline,
                    migration.operator,
                    migration.to
                );
                migration.error = error;
            }
        }
    }
    let failed = decision.migrations.iter().any(|migration| !migration.error.is_empty());
    decision.set_outcome(if failed { pb::Outcome::Failed } else { pb::Outcome::Done });
    let _ = executor.journal.record(&mut decision, None);
    Ok(decision)
}

/// Makes the moves that `cause` calls for, and returns how they went.
pub async fn relocate(
    executor: &Executor,
    lock: PipelineLock<'_>,
    pipeline: &PipelineName,
    cause: Cause,
) -> Result<Vec<pb::Migration>, Status> {
    let (state, deployment) = (executor.desired.state(), executor.desired.deployment(pipeline)?);
    let Some(mut decision) = relocation::decide(&state, &deployment, &cause) else { return Ok(Vec::new()) };
    let snapshot = executor.observations.snapshot();
    relocation::annotate(&mut decision, &state, &snapshot);
    let inputs = relocation::inputs(&state, &deployment, cause);
    Ok(carry_out(executor, lock, decision, Some(inputs)).await?.migrations)
}

pub async fn by_hand(
    executor: Arc<Executor>,
    request: pb::MigrateOperatorRequest,
) -> Result<pb::Migration, Status> {
    let (pipeline, operator) = (PipelineName::of(&request.pipeline), OperatorName::of(&request.operator));
    let lock = executor.lock(pipeline).await?;
    let migration = propose(&executor.desired.state(), pipeline, operator, NodeName::of(&request.to))?;
    if migration.from == migration.to {
        set_held(executor.cluster(), pipeline, operator, true)?;
        return Ok(pb::Migration { pause_seconds: Some(0.0), ..migration });
    }
    let asked = pb::PlannedMove { operator: request.operator, to: request.to, ..Default::default() };
    let migration =
        relocate(&executor, lock, pipeline, Cause::Manual(asked)).await?.pop().unwrap_or_default();
    if migration.error.is_empty() { Ok(migration) } else { Err(Status::aborted(migration.error)) }
}

/// Holds or releases an operator. Returns whether it was held, or was to be held after its move.
pub fn set_held(
    cluster: Cluster<'_>,
    pipeline: &PipelineName,
    operator: &OperatorName,
    held: bool,
) -> Result<bool, Status> {
    let known = cluster.desired.deployment(pipeline)?;
    cluster.desired.commit(|state| {
        let ownership =
            state.deployment_mut(pipeline).and_then(|deployment| deployment.operators.get_mut(operator));
        let ownership = ownership
            .ok_or_else(|| no_such(&format!("operator of `{pipeline}`"), operator, known.operators.keys()))?;
        let would_be =
            ownership.moving.as_mut().is_some_and(|pending| std::mem::replace(&mut pending.holds, held));
        Ok(std::mem::replace(&mut ownership.held, held) || would_be)
    })
}

/// Runs at start. It resumes paused sources, undoes the updates and moves that an earlier run had not
/// committed, and finishes those that it had. An engine goes on with its moves, so they are waited for.
pub fn recover(executor: &Arc<Executor>) -> Result<(), Status> {
    executor.desired.commit(|state| {
        for deployment in state.deployments.values_mut().filter(|own| !own.has_engine()).map(Arc::make_mut) {
            deployment.quiesce_round = 0;
            update::take_back(deployment);
            deployment.operators.values_mut().for_each(Ownership::drop_uncommitted_move);
        }
        Ok(())
    })?;
    finish_committed(executor, &State::new(executor.desired.state().catalog));
    let state = executor.desired.state();
    for mut decision in executor.journal.read(|store| store.decisions_in_progress())? {
        let is_restarting = |own: &&Arc<Deployment>| own.has_engine() && own.is_moving();
        if let Some(asked) = state.deployments.get(&decision.pipeline).filter(is_restarting).cloned() {
            let shared = executor.clone();
            executor.tasks.spawn(async move { engines::finish(&shared, Ok(asked), decision).await });
            continue;
        }
        let owners = state
            .deployments
            .get(&decision.pipeline)
            .map(|deployment| deployment.placement())
            .unwrap_or_default();
        decision.outcome = pb::Outcome::Done.into();
        for migration in decision
            .migrations
            .iter_mut()
            .filter(|migration| owners.get(&migration.operator) != Some(NodeName::of(&migration.to)))
        {
            migration.error = "the analyzer restarted; the move was undone".to_owned();
            decision.outcome = pb::Outcome::Failed.into();
        }
        executor.journal.record(&mut decision, None)?;
    }
    Ok(())
}

/// Finishes the committed moves that this run of the analyzer did not begin: those that `known` lacks.
pub fn finish_committed(executor: &Arc<Executor>, known: &State) {
    for (pipeline, deployment) in &executor.desired.state().deployments {
        for (operator, pending @ Move { id, from, to, .. }) in deployment.moves() {
            let is_known = |known: &Arc<Deployment>| known.moves().any(|(_, other)| other.id == *id);
            if pending.phase != pb::MovePhase::Committed
                || known.deployments.get(pipeline).is_some_and(is_known)
            {
                continue;
            }
            let (uid, committed) = (deployment.uid.clone(), deployment.operators[operator].epoch.0);
            let transfer = Transfer {
                pipeline: pipeline.clone(),
                uid,
                operator: operator.clone(),
                from: from.clone(),
                to: to.clone(),
            };
            let shared = executor.clone();
            executor.tasks.spawn(async move { transfer.finish(shared.cluster(), committed).await });
        }
    }
}
