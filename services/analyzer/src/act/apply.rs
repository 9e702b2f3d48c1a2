//! Handles the calls that say what should run: apply, rollback and delete.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, stream};
use tonic::{Code, Status};
use weir_control::{
    membership::roster,
    placement::{check_names, place, steering},
    rights::Rights,
    rollout::{
        declare::{self, within},
        instances::ExpandedRevision,
        revise,
    },
    state::{self, State, differences, to_message},
};
use weir_model::{
    Problems,
    ids::{OperatorName, PipelineName},
    pipeline::{check_files, rollout, template},
};
use weir_proto::v1::{self as pb, ApplyResult, InstanceState, RevisionState};

use super::converge::{self, lock_at_rest};
use crate::{
    act::executor::Executor,
    cluster::{Cluster, desired::no_such},
};

/// Agents that have only just started, or lost the analyzer, connect within this time.
const AGENTS_WAIT: Duration = Duration::from_secs(5);
const CHECKS_AT_ONCE: usize = 64;

/// A dry run changes nothing, so its files need not have been sent.
fn check(executor: &Executor, pipeline: &pb::Pipeline, dry_run: bool) -> Result<(), Problems> {
    let catalog = executor.desired.state().catalog;
    template::check(pipeline, catalog)?;
    check_files(&template::example(pipeline).0, catalog, |file| dry_run || executor.files.has(file))
}

/// Applies one pipeline, and returns once it runs.
pub async fn pipeline(
    executor: Arc<Executor>,
    rights: Rights,
    request: pb::ApplyPipelineRequest,
) -> Result<pb::ApplyPipelineResponse, Status> {
    let pb::ApplyPipelineRequest { pipeline, dry_run, drop_state } = request;
    let pipeline = pipeline.unwrap_or_default();
    check(&executor, &pipeline, dry_run)?;
    let state = executor.desired.state();
    if rollout::is_gradual(&pipeline)
        || state.parts(PipelineName::of(&pipeline.name)).any(|part| part.pipeline.part.is_some())
    {
        return gradually(&executor, &rights, pipeline, dry_run, drop_state).await;
    }
    executor.spawn(at_once(executor.clone(), rights, pipeline, dry_run, drop_state)).await
}

/// Applies a pipeline without a rollout. A revision that does not start leaves no trace.
async fn at_once(
    executor: Arc<Executor>,
    rights: Rights,
    pipeline: pb::Pipeline,
    dry_run: bool,
    drop_state: bool,
) -> Result<pb::ApplyPipelineResponse, Status> {
    let (name, lock) =
        (PipelineName::of(&pipeline.name), lock_at_rest(&executor, PipelineName::of(&pipeline.name)).await?);
    rights.may_apply(&executor.desired.state(), &pipeline)?;
    check_names(&executor.desired.state(), &pipeline)?;
    let shape = weir_model::pipeline::validate(&pipeline, executor.desired.state().catalog)?;
    let has_nodes = |state: &State| match pipeline.engine {
        Some(_) => steering::driver(state, &pipeline).is_ok(),
        None => place(state, &pipeline, &shape).is_ok(),
    };
    executor.cluster().until(name, AGENTS_WAIT, |state, _| has_nodes(state).then_some(())).await;
    let unchanged = |refusal: Status| match refusal.code() {
        Code::FailedPrecondition => {
            Status::failed_precondition(format!("{}; nothing was changed", refusal.message()))
        }
        _ => refusal,
    };
    let revised = converge::prepare(executor.cluster(), &executor.desired.state(), &pipeline)
        .await
        .map_err(unchanged)?;
    let before = executor.desired.state().definitions.get(name).cloned();
    let is_new = before.as_ref().is_none_or(|before| *before.pipeline() != pipeline);
    let mut response = pb::ApplyPipelineResponse {
        result: match revised.old {
            None => ApplyResult::Created,
            Some(_) if revised.is_unchanged && !is_new => ApplyResult::Unchanged,
            Some(_) => ApplyResult::Updated,
        }
        .into(),
        revision: before.as_ref().map_or(0, |before| before.number()) + u64::from(is_new),
        placement: to_message(&revised.placement, ToString::to_string),
        reset_operators: revised.update.reset_operators.clone(),
        differences: revised
            .old
            .iter()
            .flat_map(|old| differences("Pipeline", old.applied(), &pipeline))
            .collect(),
        ..Default::default()
    };
    let refusal = converge::unallowed(&revised.update.dropped).filter(|_| !drop_state);
    if dry_run {
        return Ok(pb::ApplyPipelineResponse { warnings: refusal.into_iter().collect(), ..response });
    }
    if let Some(why) = refusal {
        return Err(Status::failed_precondition(format!("nothing was changed, since {why}")));
    }
    if is_new || before.as_ref().is_some_and(|before| !before.failures.is_empty()) {
        let revision = pb::Revision {
            state: RevisionState::Good.into(),
            drops_state: drop_state,
            ..declare::new_revision(&pipeline, SystemTime::now())
        };
        response.revision = executor.desired.commit(|state| {
            rights.may_apply(state, &pipeline)?;
            let definition = Arc::make_mut(state.definitions.entry(name.clone()).or_default());
            if is_new {
                definition.add(revision)
            } else {
                definition.resume()
            }
            if is_new && pipeline.engine.is_none() {
                definition.watches.insert(name.to_string(), String::new());
            }
            Ok(definition.number())
        })?;
    }
    executor.files.sweep(&executor.desired.state());
    let deployment = match converge::start(&executor, &revised, response.revision).await {
        Ok(deployment) => deployment,
        Err(failure) => {
            let (name, number) = (name.clone(), response.revision);
            let forget = move |state: &mut State| {
                if let Some(round) = state
                    .definitions
                    .get(&name)
                    .filter(|ours| ours.number() == number)
                    .map(|ours| ours.round + 1)
                {
                    let restored =
                        before.as_deref().map(|before| state::Definition { round, ..before.clone() });
                    state.definitions.remove(&name);
                    state.definitions.extend(restored.map(|before| (name.clone(), Arc::new(before))));
                }
                Ok(())
            };
            executor.desired.insist(move |desired| desired.commit(&forget))?;
            return Err(failure);
        }
    };
    converge::take_places(&executor, lock, &deployment, &mut response).await?;
    Ok(response)
}

async fn gradually(
    executor: &Executor,
    rights: &Rights,
    pipeline: pb::Pipeline,
    dry_run: bool,
    drop_state: bool,
) -> Result<pb::ApplyPipelineResponse, Status> {
    let name = pipeline.name.clone();
    let applied = all(
        executor,
        rights,
        pb::ApplyRequest { pipelines: vec![pipeline], dry_run, drop_state, ..Default::default() },
    )
    .await;
    let from_inside = |status: Status| {
        let Some(mut problems) = Problems::from_status(&status) else { return status };
        problems
            .0
            .iter_mut()
            .for_each(|problem| problem.path = problem.path.replacen("pipelines[0].", "", 1));
        problems.into()
    };
    let pb::PipelineChange { result, revision, differences, reset_operators, problems, waiting, .. } =
        applied.map_err(from_inside)?.pipelines.pop().unwrap_or_default();
    let mut response =
        pb::ApplyPipelineResponse { result, revision, differences, reset_operators, ..Default::default() };
    let (mut failed, mut waiting) = (problems, waiting);
    if !dry_run {
        let ended = executor.rollouts.until_settled(executor.cluster(), PipelineName::of(&name)).await?;
        let reasons = |state| {
            ended
                .instances
                .iter()
                .filter(move |own| own.state() == state)
                .map(|own| (own.name.clone(), own.reason.clone()))
        };
        (failed, waiting) =
            (reasons(InstanceState::Failed).collect(), reasons(InstanceState::Waiting).collect());
        failed.extend(
            (failed.is_empty() && !ended.halt_reason.is_empty())
                .then(|| (name.clone(), ended.halt_reason.clone())),
        );
        response.placement = executor
            .desired
            .deployment(PipelineName::of(&name))
            .map(|own| to_message(&own.placement(), ToString::to_string))
            .unwrap_or_default();
    }
    if let Some((first, why)) = failed.first_key_value() {
        let more = if failed.len() > 1 { format!(" (and {} more)", failed.len() - 1) } else { String::new() };
        return Err(Status::new(
            if dry_run { Code::FailedPrecondition } else { Code::Aborted },
            format!("{first}: {why}{more}"),
        ));
    }
    response.warnings = waiting.iter().map(|(instance, why)| format!("{instance} waits: {why}")).collect();
    Ok(response)
}

/// Applies a fleet and its pipelines, and returns once they are stored.
pub async fn all(
    executor: &Executor,
    rights: &Rights,
    request: pb::ApplyRequest,
) -> Result<pb::ApplyResponse, Status> {
    let (mut problems, mut names) = (Problems::default(), HashSet::new());
    for (index, pipeline) in request.pipelines.iter().enumerate() {
        let mut found = check(executor, pipeline, request.dry_run).err().unwrap_or_default();
        if !names.insert(&pipeline.name) {
            found.add("name", format!("two pipelines are called `{:.63}`", pipeline.name), "rename one");
        }
        problems.0.extend(within(&format!("pipelines[{index}]"), found).0);
    }
    problems.or(())?;
    let change = |state: &mut State| {
        request.pipelines.iter().try_for_each(|pipeline| rights.may_apply(state, pipeline))?;
        let may_prune =
            |state: &State, name: &PipelineName| rights.over_pipeline(pb::Right::Admin, state, name);
        declare::apply_within(state, &request, SystemTime::now(), may_prune).map_err(Status::from)
    };
    if !request.dry_run {
        let allowed = |state: &mut State| {
            let mut response = change(state)?;
            response.pipelines.iter_mut().try_for_each(|change| {
                check_allowed(executor.cluster(), state, change, request.drop_state)
            })?;
            Ok(response)
        };
        return executor.desired.commit(allowed).inspect(|_| executor.files.sweep(&executor.desired.state()));
    }
    let mut state = State::clone(&executor.desired.state());
    let mut response = tokio::task::block_in_place(|| change(&mut state))?;
    for change in &mut response.pipelines {
        preview(executor.cluster(), &state, change).await;
    }
    Ok(response)
}

pub async fn roll_back(
    executor: &Executor,
    rights: &Rights,
    request: pb::RollbackRequest,
) -> Result<pb::RollbackResponse, Status> {
    if let Some((pipeline, _)) = request.name.split_once('@') {
        let why = format!("all instances share their revisions, so roll back `{pipeline:.63}`");
        return Err(weir_model::refusal::bad_field("name", why));
    }
    executor.desired.definition(PipelineName::of(&request.name))?;
    let change = |state: &mut State| {
        let before = state.clone();
        let response = declare::roll_back(state, &request, SystemTime::now())?;
        // The old revision may be another team's, or free to run at other sites.
        state
            .definitions
            .get(&request.name)
            .iter()
            .try_for_each(|own| rights.may_apply(&before, own.pipeline()))?;
        Ok::<_, Status>(response)
    };
    if !request.dry_run {
        return executor.desired.commit(|state| {
            let mut response = change(state)?;
            check_allowed(
                executor.cluster(),
                state,
                response.change.get_or_insert_default(),
                request.drop_state,
            )?;
            Ok(response)
        });
    }
    let mut state = State::clone(&executor.desired.state());
    let mut response = tokio::task::block_in_place(|| change(&mut state))?;
    preview(executor.cluster(), &state, response.change.get_or_insert_default()).await;
    Ok(response)
}

/// The rollout drops state only if the newest revision says that the user has allowed it.
fn check_allowed(
    cluster: Cluster<'_>,
    state: &mut State,
    change: &mut pb::PipelineChange,
    drop_state: bool,
) -> Result<(), Status> {
    let name = &change.name;
    change.reset_operators.retain(|operator| {
        converge::may_have_state(cluster, state.parts(PipelineName::of(name)), OperatorName::of(operator))
    });
    let was_allowed = state.definitions.get(name).is_some_and(|definition| definition.drops_state());
    if drop_state && !was_allowed && !change.to_update.is_empty() {
        state
            .definition_mut(PipelineName::of(name))
            .into_iter()
            .for_each(state::Definition::allow_dropping_state);
    }
    match converge::unallowed(&change.reset_operators).filter(|_| !drop_state) {
        Some(why) => {
            Err(Status::failed_precondition(format!("nothing was changed, since for `{name}` {why}")))
        }
        None => Ok(()),
    }
}

/// Fills in a dry run by asking the nodes of every instance that would change. `state` has the change in it.
async fn preview(cluster: Cluster<'_>, state: &State, change: &mut pb::PipelineChange) {
    let Some(definition) = state.definitions.get(&change.name) else { return };
    let (parts, mut reset) =
        (ExpandedRevision::of(definition.pipeline(), &roster::sites(state), state.catalog), BTreeSet::new());
    let changing = change
        .to_create
        .iter()
        .chain(&change.to_update)
        .filter_map(|name| parts.get(PipelineName::of(name)).cloned());
    let ask = |part: Arc<pb::Pipeline>| async move {
        (part.name.clone(), converge::prepare(cluster, state, &part).await)
    };
    let mut answers = stream::iter(changing.map(ask).collect::<Vec<_>>()).buffer_unordered(CHECKS_AT_ONCE);
    while let Some((name, answer)) = answers.next().await {
        match answer {
            Ok(revise::UpdatePlan { update, .. }) => {
                reset.extend(update.reset_operators.into_iter().chain(update.dropped))
            }
            Err(wait) if wait.code() == Code::FailedPrecondition => {
                _ = change.waiting.insert(name, wait.message().to_owned())
            }
            Err(refusal) => _ = change.problems.insert(name, converge::describe(&refusal)),
        }
    }
    reset.extend(change.reset_operators.drain(..));
    change.reset_operators = reset.into_iter().collect();
}

pub async fn delete(
    executor: Arc<Executor>,
    name: PipelineName,
    is_allowed: impl FnOnce(&State) -> Result<(), Status>,
) -> Result<pb::DeletePipelineResponse, Status> {
    let _lock = executor.lock(&name).await?;
    let removed = executor.desired.commit(|state| {
        is_allowed(state)?;
        let parts: Vec<_> = state.parts(&name).cloned().collect();
        if parts.is_empty() && !state.definitions.contains_key(&name) {
            return Err(no_such("pipeline", &name, state.names()));
        }
        declare::delete(state, &name);
        Ok(parts)
    })?;
    Ok(pb::DeletePipelineResponse {
        pending_nodes: converge::until_stopped(executor.cluster(), &removed).await,
    })
}
