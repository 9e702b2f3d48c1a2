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
    state::{self, State},
};
use weir_model::pipeline::engine;
use weir_proto::v1::{self as pb, relocation_inputs::Cause};

use super::{engines, transfer::Transfer};
use crate::cluster::{Cluster, PipelineLock, no_such};

/// Describes a move of an operator from wherever it is now. The error says why it may not be made.
pub fn propose(state: &State, pipeline: &str, operator: &str, to: &str) -> Result<pb::Migration, Status> {
    let deployment = state
        .deployments
        .get(pipeline)
        .ok_or_else(|| no_such("pipeline", pipeline, state.deployments.keys()))?;
    let written = state::pipeline(deployment).operators.iter().find(|written| written.name == operator);
    let Some((written, ownership)) = written.zip(deployment.operators.get(operator)) else {
        return Err(no_such(&format!("operator of `{pipeline}`"), operator, deployment.operators.keys()));
    };
    let target = state.nodes.get(to).ok_or_else(|| no_such("node", to, state.nodes.keys()))?;
    let (from, whole) = (&ownership.node, state::pipeline(deployment));
    let refusal = match anchor(written) {
        _ if ownership.r#move.is_some() => Some("it is moving already".to_owned()),
        _ if from == to => None,
        _ if engine::cannot_move(whole).is_some() => engine::cannot_move(whole).map(str::to_owned),
        _ if whole.engine.is_some() && state::moves(deployment).next().is_some() => {
            Some("its job is being restarted for another move".to_owned())
        }
        _ if ownership.recovery.is_some() => Some("it is being restored from its copy".to_owned()),
        Some(reason) if !(is_pinned_to(written, target) && is_portable(written)) => Some(reason),
        _ if !permits(whole, written, target) => Some(constraints(whole, written)),
        _ if !is_open_to(written, target) => Some(format!("{to} is drained or not schedulable")),
        _ => [to, from]
            .into_iter()
            .chain(engine::driver(whole))
            .find(|node| !state.is_connected(node))
            .map(|node| format!("{node} is disconnected"))
            .or_else(|| check_room(state, to, deployment).err()),
    };
    if let Some(reason) = refusal {
        return Err(Status::failed_precondition(format!(
            "{pipeline}/{operator} cannot move to {to}: {reason}"
        )));
    }
    Ok(state::migration(deployment, operator, to))
}

/// Records the decision, makes its moves, and returns it with their outcomes. The claim on its
/// pipeline is given up once they are stored, so that others can start beside them.
pub async fn carry_out(
    cluster: &Cluster,
    claim: PipelineLock<'_>,
    mut decision: pb::Decision,
    inputs: Option<pb::DecisionInputs>,
) -> Result<pb::Decision, Status> {
    let deployment = cluster.deployment(&decision.pipeline)?;
    decision.set_outcome(pb::Outcome::InProgress);
    cluster.record(&mut decision, inputs.as_ref())?;
    if state::has_engine(&deployment) {
        let span = info_span!("migration", pipeline = decision.pipeline, otel.status_code = Empty);
        let asked = span.in_scope(|| engines::begin(cluster, &decision));
        drop(claim);
        return engines::finish(cluster, asked, decision).instrument(span).await;
    }
    let hold = decision.trigger() == pb::Trigger::Manual;
    let begin = |migration: &pb::Migration| {
        let pb::Migration { pipeline, operator, from, to, .. } = migration.clone();
        let span = info_span!("migration", pipeline, operator, from, to, otel.status_code = Empty);
        let transfer = Transfer { pipeline, uid: deployment.uid.clone(), operator, from, to };
        let preparing = info_span!(parent: &span, "migration.prepare");
        let begun = preparing.in_scope(|| {
            cluster.commit(|state| {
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
                .run(cluster, begun.map_err(|status| status.message().to_owned())?, preparing)
                .await?;
            transfer.finish(cluster, committed).await
        };
        steps.instrument(span.clone()).inspect_err(move |_| _ = span.record("otel.status_code", "ERROR"))
    };
    let transfers: Vec<_> = decision.migrations.iter().map(begin).collect();
    drop(claim);

    let budget = state::pipeline(&deployment).pause_budget_seconds;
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
    let _ = cluster.record(&mut decision, None);
    Ok(decision)
}

/// Makes the moves that `cause` calls for, and returns how they went.
pub async fn relocate(
    cluster: &Cluster,
    claim: PipelineLock<'_>,
    pipeline: &str,
    cause: Cause,
) -> Result<Vec<pb::Migration>, Status> {
    let (state, deployment) = (cluster.state(), cluster.deployment(pipeline)?);
    let Some(mut decision) = relocation::decide(&state, &deployment, &cause) else { return Ok(Vec::new()) };
    let snapshot = cluster.history.lock().snapshot.clone();
    relocation::annotate(&mut decision, &state, &snapshot);
    let inputs = relocation::inputs(&state, &deployment, cause);
    Ok(carry_out(cluster, claim, decision, Some(inputs)).await?.migrations)
}

pub async fn by_hand(
    cluster: Arc<Cluster>,
    request: pb::MigrateOperatorRequest,
) -> Result<pb::Migration, Status> {
    let claim = cluster.claim(&request.pipeline).await?;
    let migration = propose(&cluster.state(), &request.pipeline, &request.operator, &request.to)?;
    if migration.from == migration.to {
        set_held(&cluster, &request.pipeline, &request.operator, true)?;
        return Ok(pb::Migration { pause_seconds: Some(0.0), ..migration });
    }
    let asked = pb::PlannedMove { operator: request.operator, to: request.to, ..Default::default() };
    let migration =
        relocate(&cluster, claim, &request.pipeline, Cause::Manual(asked)).await?.pop().unwrap_or_default();
    if migration.error.is_empty() { Ok(migration) } else { Err(Status::aborted(migration.error)) }
}

/// Holds or releases an operator. Returns whether it was held, or was to be held after its move.
pub fn set_held(cluster: &Cluster, pipeline: &str, operator: &str, held: bool) -> Result<bool, Status> {
    let known = cluster.deployment(pipeline)?;
    cluster.commit(|state| {
        let ownership =
            state.deployment_mut(pipeline).and_then(|deployment| deployment.operators.get_mut(operator));
        let ownership = ownership
            .ok_or_else(|| no_such(&format!("operator of `{pipeline}`"), operator, known.operators.keys()))?;
        let would_be =
            ownership.r#move.as_mut().is_some_and(|pending| std::mem::replace(&mut pending.holds, held));
        Ok(std::mem::replace(&mut ownership.held, held) || would_be)
    })
}

/// Runs at start. It resumes paused sources, undoes the updates and moves that an earlier run had not
/// committed, and finishes those that it had. An engine goes on with its moves, so they are waited for.
pub fn recover(cluster: &Arc<Cluster>) -> Result<(), Status> {
    cluster.commit(|state| {
        for deployment in
            state.deployments.values_mut().filter(|own| !state::has_engine(own)).map(Arc::make_mut)
        {
            deployment.quiesce_round = 0;
            update::take_back(deployment);
            deployment.operators.values_mut().for_each(state::drop_uncommitted_move);
        }
        Ok(())
    })?;
    finish_committed(cluster, &State::default());
    let state = cluster.state();
    for mut decision in cluster.with_store(|store| store.decisions_in_progress())? {
        let is_restarting =
            |own: &&Arc<pb::Deployment>| state::has_engine(own) && state::moves(own).next().is_some();
        if let Some(asked) = state.deployments.get(&decision.pipeline).filter(is_restarting).cloned() {
            let shared = cluster.clone();
            cluster.changes.spawn(async move { engines::finish(&shared, Ok(asked), decision).await });
            continue;
        }
        let owners = state
            .deployments
            .get(&decision.pipeline)
            .map(|deployment| state::placement(deployment))
            .unwrap_or_default();
        decision.outcome = pb::Outcome::Done.into();
        for migration in decision
            .migrations
            .iter_mut()
            .filter(|migration| owners.get(&migration.operator) != Some(&migration.to))
        {
            migration.error = "the analyzer restarted; the move was undone".to_owned();
            decision.outcome = pb::Outcome::Failed.into();
        }
        cluster.record(&mut decision, None)?;
    }
    Ok(())
}

/// Finishes the committed moves that this run of the analyzer did not begin: those that `known` lacks.
pub fn finish_committed(cluster: &Arc<Cluster>, known: &State) {
    for (pipeline, deployment) in &cluster.state().deployments {
        for (operator, pending @ pb::Move { id, from, to, .. }) in state::moves(deployment) {
            let is_known =
                |known: &Arc<pb::Deployment>| state::moves(known).any(|(_, other)| other.id == *id);
            if pending.phase() != pb::MovePhase::Committed
                || known.deployments.get(pipeline).is_some_and(is_known)
            {
                continue;
            }
            let (uid, committed) = (deployment.uid.clone(), deployment.operators[operator].epoch);
            let transfer = Transfer {
                pipeline: pipeline.clone(),
                uid,
                operator: operator.clone(),
                from: from.clone(),
                to: to.clone(),
            };
            let shared = cluster.clone();
            cluster.changes.spawn(async move { transfer.finish(&shared, committed).await });
        }
    }
}
