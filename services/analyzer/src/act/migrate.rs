//! Carries out the moves of a decision, side by side, and records how they went.

use std::{sync::Arc, time::SystemTime};

use futures_util::{TryFutureExt, future::join_all};
use tonic::Status;
use tracing::{Instrument, field::Empty, info_span};
use weir_control::{
    assignment::check_room,
    failover::relocation,
    placement::{anchor, constraints, is_open_to, is_pinned_to, is_portable, permits},
    policy::review::keep_off,
    state::{Ownership, State},
};
use weir_model::{
    catalog::{Role, connectors},
    ids::{NodeName, OperatorName, PipelineName},
    pipeline::{engine, replicas},
};
use weir_proto::v1::{self as pb, relocation_inputs::Cause};

use super::{engines, transfer::Transfer};
use crate::{
    act::executor::Executor,
    cluster::{
        Cluster,
        desired::{no_such, no_such_deployment},
        locks::PipelineLock,
    },
};

/// Describes a move of an operator from wherever it is now. The error says why it may not be made.
pub fn propose(
    state: &State,
    pipeline: &PipelineName,
    operator: &OperatorName,
    to: &NodeName,
) -> Result<pb::Migration, Status> {
    let deployment = state.deployments.get(pipeline).ok_or_else(|| no_such_deployment(state, pipeline))?;
    let written = deployment.pipeline.operators.iter().find(|written| written.name == *operator);
    let Some((written, ownership)) = written.zip(deployment.operators.get(operator)) else {
        if let Some((first, _)) = deployment.replicas_of(operator).next() {
            let message = format!(
                "`{operator}` has several replicas, which move one by one; name one, such as `{first}`"
            );
            return Err(Status::failed_precondition(message));
        }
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
        _ if replicas::rescale(whole).is_some() => {
            Some("an operator's replicas are being changed".to_owned())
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
            .or_else(|| {
                let is_outdated = |node: &&NodeName| {
                    whole.engine.is_none() && state.nodes.get(*node).is_some_and(|node| node.is_outdated())
                };
                Some(format!(
                    "the agent on {} is too old for that; upgrade it",
                    [to, from].into_iter().find(is_outdated)?
                ))
            })
            .or_else(|| check_room(state, to, deployment).err()),
    };
    if let Some(reason) = refusal {
        return Err(Status::failed_precondition(format!(
            "{pipeline}/{operator} cannot move to {to}: {reason}"
        )));
    }
    Ok(deployment.migration(operator, to))
}

/// Returns why the target could not go on with the operator's server, if the operator has one.
async fn server_refusal(
    executor: &Executor,
    pipeline: &pb::Pipeline,
    migration: &pb::Migration,
) -> Option<String> {
    let pb::Migration { operator, from, to, .. } = migration;
    let written = pipeline.operators.iter().find(|written| written.name == *operator)?;
    let state = executor.desired.state();
    let role = state.catalog.settings(written)?.role();
    if role == Role::Transform && connectors::needed_by(written).next().is_none() {
        return None;
    }
    executor.agents.refusal(&state, &pipeline.team, written, [NodeName::of(from), NodeName::of(to)]).await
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
    let refusal = |migration| server_refusal(executor, &deployment.pipeline, migration);
    let refusals = join_all(decision.migrations.iter().map(refusal).collect::<Vec<_>>()).await;
    let begin = |(migration, refusal): (&pb::Migration, Option<String>)| {
        let pb::Migration { pipeline, operator, from, to, .. } = migration.clone();
        let span = info_span!("migration", pipeline, operator, from, to, otel.status_code = Empty);
        let transfer = Transfer::of(&deployment, &operator.into(), &from.into(), &to.into());
        let claim = executor.claim(&transfer.uid, &transfer.operator);
        let preparing = info_span!(parent: &span, "migration.prepare");
        let begun = preparing.in_scope(|| {
            executor.desired.commit(|state| {
                if propose(state, &transfer.pipeline, &transfer.operator, &transfer.to)?.from != transfer.from
                    || claim.is_none()
                {
                    return Err(Status::aborted("it was moved by someone else meanwhile"));
                }
                match (&refusal, state.deployment_mut(&transfer.pipeline)) {
                    (None, _) => transfer.begin(state, hold),
                    (Some(_), Some(own)) if !hold => {
                        keep_off(own, &transfer.operator, &transfer.to, SystemTime::now())
                    }
                    _ => {}
                }
                Ok(())
            })
        });
        let steps = async move {
            let _running = claim;
            begun.map_err(|status| status.message().to_owned())?;
            refusal.map_or(Ok(()), Err)?;
            transfer.run(executor.cluster(), preparing).await
        };
        steps.instrument(span.clone()).inspect_err(move |_| _ = span.record("otel.status_code", "ERROR"))
    };
    let transfers: Vec<_> = decision.migrations.iter().zip(refusals).map(begin).collect();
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
    // The next run of the analyzer sees how the moves end.
    if !(failed && executor.shutdown.is_cancelled()) {
        let _ = executor.journal.record(&mut decision, None);
    }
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
    relocation::annotate(&mut decision, &state, &snapshot, executor.ledger.overheads());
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

/// Holds or releases an operator, or all its replicas. Returns whether it was held, or was to be held after its move.
pub fn set_held(
    cluster: Cluster<'_>,
    pipeline: &PipelineName,
    operator: &OperatorName,
    held: bool,
) -> Result<bool, Status> {
    let known = cluster.desired.deployment(pipeline)?;
    cluster.desired.commit(|state| {
        let owners =
            state.deployment_mut(pipeline).into_iter().flat_map(|deployment| &mut deployment.operators);
        let set = |(_, owner): (_, &mut Ownership)| {
            let would_be =
                owner.moving.as_mut().is_some_and(|pending| std::mem::replace(&mut pending.holds, held));
            std::mem::replace(&mut owner.held, held) || would_be
        };
        let own =
            owners.filter(|(name, _)| *name == operator || replicas::operator_of(name) == operator.as_str());
        own.map(set)
            .max()
            .ok_or_else(|| no_such(&format!("operator of `{pipeline}`"), operator, known.operators.keys()))
    })
}
