//! Asks engines for what is wanted, and keeps deployments in line with what they say.

use std::{sync::Arc, time::Duration};

use tonic::Status;
use weir_control::{
    placement::steering,
    state::{Deployment, Move, State, Tag},
};
use weir_mesh::telemetry;
use weir_model::{
    Problems,
    ids::{Epoch, NodeName, OperatorName, PipelineName},
};
use weir_proto::v1 as pb;

use super::migrate;
use crate::{
    act::executor::Executor,
    cluster::{Cluster, agents::Statuses},
};

/// This is longer than an engine may take to stop a job, resume it, and go back if that fails.
const RESTART_WAIT: Duration = Duration::from_secs(45 * 60);
const REPORT_WAIT: Duration = Duration::from_secs(15);
/// The follower rests this long between looks, since the statuses of a large fleet change all the time.
const REST: Duration = Duration::from_millis(20);

/// Returns the pipeline with its engine's graph in it. A pipeline without an engine is returned as it is.
pub async fn complete(
    cluster: Cluster<'_>,
    state: &State,
    pipeline: &pb::Pipeline,
) -> Result<pb::Pipeline, Status> {
    if pipeline.engine.is_none() {
        return Ok(pipeline.clone());
    }
    let driver = steering::driver(state, pipeline).map_err(Status::failed_precondition)?;
    let answer = cluster.agents.describe(&driver, pipeline).await?;
    let Some(view) = &answer.view else {
        let why =
            answer.problems.into_values().next().unwrap_or("this agent is too old for engines".to_owned());
        let mut problems = Problems::default();
        problems.add("engine", format!("on {driver}: {why}"), "correct the setting, or the engine");
        return Err(problems.into());
    };
    Ok(steering::adopt(state, pipeline, &driver, view)?)
}

pub fn driver_status<'a>(deployment: &Deployment, statuses: &'a Statuses) -> Option<&'a pb::WorkerStatus> {
    statuses.get(deployment.driver()?)?.workers.get(&deployment.uid)
}

fn answer<'a>(deployment: &Deployment, statuses: &'a Statuses) -> Option<&'a pb::EngineStatus> {
    steering::answer(deployment, driver_status(deployment, statuses)?)
}

/// Keeps deployments in line with what their engines report, and never returns.
pub async fn keep_following(cluster: Cluster<'_>) {
    let mut statuses = cluster.agents.watch_statuses();
    loop {
        statuses.mark_unchanged();
        catch_up(cluster);
        tokio::time::sleep(REST).await;
        let _ = tokio::time::timeout(Duration::from_secs(5), statuses.changed()).await;
    }
}

fn catch_up(cluster: Cluster<'_>) {
    let changes = |state: &State, epoch: Epoch| -> Vec<(PipelineName, Arc<Deployment>)> {
        let statuses = cluster.agents.statuses();
        let change = |own: &Arc<Deployment>| {
            let next = steering::follow(state, own, answer(own, &statuses)?, epoch);
            (next != **own).then(|| (own.name.clone(), Arc::new(next)))
        };
        state.deployments_with(&Tag::HasEngine).into_iter().filter_map(change).collect()
    };
    if !changes(&cluster.desired.state(), Epoch(0)).is_empty() {
        let _ = cluster.desired.commit(|state| {
            let changes = changes(state, Epoch(state.generation));
            state.deployments.extend(changes);
            Ok(())
        });
    }
}

/// Waits until the engine has answered the request in `asked`. Returns `None` if the analyzer stops first.
async fn outcome(cluster: Cluster<'_>, asked: &Deployment) -> Option<pb::EngineOutcome> {
    let (name, driver) = (&asked.name, &asked.driver().cloned().unwrap_or_default());
    let failure = |error: String| pb::EngineOutcome { error, ..Default::default() };
    let look = |state: &State, statuses: &Statuses| match state.deployments.get(name) {
        Some(now) if now.uid == asked.uid && state.is_lost(driver) => {
            Some(failure(format!("{driver}, which talks to its engine, is lost")))
        }
        Some(now) if now.uid == asked.uid => answer(asked, statuses)?.outcome.clone(),
        _ => Some(failure("the pipeline was deleted".to_owned())),
    };
    let answered = cluster.shutdown.run_until_cancelled(cluster.until(name, RESTART_WAIT, look)).await?;
    Some(answered.unwrap_or_else(|| failure("its engine did not finish in time".to_owned())))
}

/// Waits until the job runs as the deployment says, and its agents have found it or given up for now.
pub async fn until_running(cluster: Cluster<'_>, deployment: &Deployment) -> Result<(), String> {
    // If the analyzer stops, the agent goes on alone, so nothing is taken back.
    let Some(outcome) = outcome(cluster, deployment).await else { return Ok(()) };
    if !outcome.error.is_empty() {
        return Err(outcome.error);
    }
    let has_news = |worker: &pb::WorkerStatus| !worker.operators.is_empty() || !worker.error.is_empty();
    let have_looked = |_: &State, statuses: &Statuses| {
        let worker = |node: &NodeName| statuses.get(node)?.workers.get(&deployment.uid);
        deployment.hosts().into_iter().all(|node| worker(node).is_some_and(has_news)).then_some(())
    };
    cluster.until(&deployment.name, REPORT_WAIT, have_looked).await;
    Ok(())
}

pub fn ask_again(cluster: Cluster<'_>, name: &PipelineName) -> Result<Arc<Deployment>, Status> {
    cluster.desired.commit(|state| {
        let generation = state.generation;
        state.deployment_mut(name).into_iter().for_each(|deployment| deployment.steered_at = generation);
        Ok(())
    })?;
    cluster.desired.deployment(name)
}

/// Stores all the moves of a decision at once, since the engine restarts the job for any number of them.
pub fn begin(cluster: Cluster<'_>, decision: &pb::Decision) -> Result<Arc<Deployment>, Status> {
    cluster.desired.commit(|state| {
        for pb::Migration { pipeline, operator, from, to, .. } in &decision.migrations {
            if migrate::propose(
                state,
                PipelineName::of(pipeline),
                OperatorName::of(operator),
                NodeName::of(to),
            )?
            .from
                != *from
            {
                return Err(Status::aborted("it was moved by someone else meanwhile"));
            }
        }
        let id = state.generation;
        let deployment = state
            .deployment_mut(PipelineName::of(&decision.pipeline))
            .ok_or_else(|| Status::aborted("the pipeline was deleted"))?;
        deployment.steered_at = id;
        for pb::Migration { operator, from, to, .. } in decision.migrations.iter().cloned() {
            deployment.operators.entry(operator.into()).or_default().moving = Some(Move {
                id,
                from: from.into(),
                to: to.into(),
                phase: pb::MovePhase::Transfer,
                traceparent: telemetry::traceparent(),
                holds: decision.trigger() == pb::Trigger::Manual,
            });
        }
        Ok(())
    })?;
    cluster.desired.deployment(PipelineName::of(&decision.pipeline))
}

/// Waits for the moves that were begun in `asked`, and records how they went. If the analyzer stops
/// first, the decision stays in progress for its next run.
pub async fn finish(
    executor: &Executor,
    asked: Result<Arc<Deployment>, Status>,
    mut decision: pb::Decision,
) -> Result<pb::Decision, Status> {
    let stopping = || Status::unavailable("the analyzer is stopping; the engine goes on with the move");
    let outcome = match &asked {
        Ok(asked) => outcome(executor.cluster(), asked).await.ok_or_else(stopping)?,
        Err(refusal) => pb::EngineOutcome { error: refusal.message().to_owned(), ..Default::default() },
    };
    if let Ok(asked) = &asked {
        catch_up(executor.cluster());
        give_up(executor.cluster(), asked)?;
    }
    let budget = asked.ok().and_then(|asked| asked.pipeline.pause_budget_seconds);
    for migration in &mut decision.migrations {
        (migration.error, migration.pause_seconds) = (outcome.error.clone(), outcome.pause_seconds);
        migration.over_budget = budget.is_some_and(|budget| outcome.pause_seconds() > budget);
    }
    if !outcome.error.is_empty() {
        tracing::warn!("could not move operators of {}: {}", decision.pipeline, outcome.error);
        tracing::Span::current().record("otel.status_code", "ERROR");
    }
    decision.set_outcome(if outcome.error.is_empty() { pb::Outcome::Done } else { pb::Outcome::Failed });
    executor.journal.record(&mut decision, None)?;
    Ok(decision)
}

/// Forgets moves that got no answer. If one comes after all, the deployment follows it.
fn give_up(cluster: Cluster<'_>, asked: &Deployment) -> Result<(), Status> {
    let name = &asked.name;
    let is_open = |now: &Deployment| now.steered_at == asked.steered_at && now.is_moving();
    if !cluster.desired.deployment(name).is_ok_and(|now| is_open(&now)) {
        return Ok(());
    }
    cluster.desired.commit(|state| {
        if let Some(now) = state.deployment_mut(name).filter(|now| is_open(now)) {
            now.operators.values_mut().for_each(|owner| owner.moving = None);
        }
        Ok(())
    })
}
