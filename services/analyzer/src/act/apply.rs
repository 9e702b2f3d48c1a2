//! Creates, updates and deletes pipelines. All that can be checked is, before anything is stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::try_join_all;
use tonic::Status;
use weir_model::{
    Problems,
    pipeline::{Shape, check_files, validate},
};
use weir_proto::v1::{self as pb, ApplyResult, OperatorState};

use super::{failover, migrate, quiesce};
use crate::{
    cluster::{Claim, Cluster, Statuses, operator_status},
    decide::{
        placement::{check_names, deploy, place},
        update::Update,
    },
    state::{self, State, hosts},
};

const MOVES_WAIT: Duration = Duration::from_secs(30);
/// Agents that have only just started, or lost the analyzer, are back within this.
const AGENTS_WAIT: Duration = Duration::from_secs(5);
const START_WAIT: Duration = Duration::from_secs(30);
const MOST_START_WAITS: u32 = 25;
const MOST_PIPELINES: usize = 10_000;
/// A worker that has failed this often since a revision was stored will not start.
const MOST_RESTARTS: u32 = 3;
const STOP_WAIT: Duration = Duration::from_secs(10);

type Placement = BTreeMap<String, String>;

/// A claim on a pipeline in which no move is in progress.
pub async fn claim_at_rest<'a>(cluster: &'a Cluster, name: &str) -> Result<Claim<'a>, Status> {
    let claim = cluster.claim(name).await?;
    let at_rest = |state: &State, _: &Statuses| {
        state
            .deployments
            .get(name)
            .is_none_or(|deployment| state::moves(deployment).next().is_none())
            .then_some(())
    };
    let moving = || {
        Status::failed_precondition(format!(
            "`{name}` is in the middle of a move; try again when it has ended"
        ))
    };
    cluster.until(MOVES_WAIT, at_rest).await.map(|()| claim).ok_or_else(moving)
}

pub async fn apply(
    cluster: Arc<Cluster>,
    request: pb::ApplyPipelineRequest,
) -> Result<pb::ApplyPipelineResponse, Status> {
    let pipeline = request.pipeline.unwrap_or_default();
    let shape = validate(&pipeline)?;
    // A dry run changes nothing, so its files need not have been sent.
    check_files(&pipeline, &shape, |file| request.dry_run || cluster.files.has(file))?;
    let claim = claim_at_rest(&cluster, &pipeline.name).await?;
    check_names(&cluster.state(), &pipeline)?;
    cluster.until(AGENTS_WAIT, |state, _| place(state, &pipeline, &shape).ok()).await;
    let state = cluster.state();
    let placement = place(&state, &pipeline, &shape)
        .map_err(|why| Status::failed_precondition(format!("{why}; nothing was changed")))?;
    let old = state.deployments.get(&pipeline.name);
    let (result, revision) = match old {
        None => (ApplyResult::Created, 1),
        Some(old) if *state::pipeline(old) == pipeline && old.withheld_from.is_empty() => {
            (ApplyResult::Unchanged, old.revision)
        }
        Some(old) => (ApplyResult::Updated, old.revision + 1),
    };
    check_on_nodes(&cluster, &pipeline, &shape, &placement).await?;
    let new = deploy(
        &State { generation: u64::MAX, ..State::clone(&state) },
        &pipeline,
        &shape,
        &placement,
        String::new(),
    );
    if old.is_none() && state.deployments.len() >= MOST_PIPELINES {
        return Err(Status::resource_exhausted(format!(
            "an analyzer takes at most {MOST_PIPELINES} pipelines"
        )));
    }
    hosts(&new)
        .into_iter()
        .try_for_each(|node| state.check_room(node, &new))
        .map_err(Status::resource_exhausted)?;
    let update =
        old.map(|old| Update::between(old, &new, |node| state.is_given_up(node))).unwrap_or_default();
    let is_needed =
        |node: &&str| update.needs_emptying || (hosts(&new).contains(node) && !state.is_given_up(node));
    if let Some(node) =
        old.iter().flat_map(|old| hosts(old)).filter(is_needed).find(|node| !state.is_connected(node))
    {
        let fix = match state.is_given_up(node) {
            true => {
                "this change needs the pipeline empty, so first only pin its operators elsewhere".to_owned()
            }
            false => format!("wait for it, or give it up with `weir drain {node} --lost`"),
        };
        return Err(Status::failed_precondition(format!(
            "`{}` runs on {node}, whose agent is not connected; {fix}",
            pipeline.name
        )));
    }
    let (placement_now, reset_operators) = (placement.clone(), update.reset_operators);
    let mut response = pb::ApplyPipelineResponse {
        result: result.into(),
        revision,
        placement: placement_now,
        reset_operators,
        ..Default::default()
    };
    if request.dry_run {
        return Ok(response);
    }

    cluster.files.sweep(state.deployments.values().map(Arc::as_ref).chain([&new]));
    let deployment = match old {
        Some(unchanged) if result == ApplyResult::Unchanged => {
            until_running(&cluster, unchanged).await.map_err(Status::failed_precondition)?;
            unchanged.clone()
        }
        Some(old) if update.needs_emptying => {
            let replace = async {
                quiesce::empty(&cluster, old).await?;
                start(&cluster, Some(old), &pipeline, &placement).await
            };
            let outcome = replace.await;
            quiesce::resume(&cluster, &pipeline.name)?;
            outcome?
        }
        _ => start(&cluster, old.map(Arc::as_ref), &pipeline, &placement).await?,
    };
    let mut wanted = placement.clone();
    for node in hosts(&deployment).into_iter().filter(|node| state.is_given_up(node)) {
        let (found, replaced) = failover::replace_operators(&cluster, &pipeline.name, node, true).await?;
        wanted.retain(|name, _| !found.contains_key(name));
        response.placement.extend(replaced.into_iter().map(|migration| (migration.operator, migration.to)));
        response.warnings.extend(
            found
                .into_iter()
                .filter_map(|(name, plan)| Some(format!("`{name}` waits for {node}: {}", plan.err()?))),
        );
    }
    relocate(&cluster, claim, &deployment, &wanted).await?;
    for (name, node) in &placement {
        let status = operator_status(&cluster.statuses.borrow(), node, &deployment.uid, name).cloned();
        let pb::OperatorStatus { address, error, .. } = status.unwrap_or_default();
        response.addresses.extend((!address.is_empty()).then(|| (name.clone(), address)));
        response.warnings.extend((!error.is_empty()).then(|| format!("`{name}` on {node}: {error}")));
    }
    Ok(response)
}

/// Stores a revision and waits until it runs. If it does not, what was there before is put back.
async fn start(
    cluster: &Cluster,
    old: Option<&pb::Deployment>,
    pipeline: &pb::Pipeline,
    placement: &Placement,
) -> Result<Arc<pb::Deployment>, Status> {
    let deployment = store(cluster, pipeline, placement)?;
    let Err(cause) = until_running(cluster, &deployment).await else { return Ok(deployment) };
    let Some(old) = old else {
        remove(cluster, &deployment).await?;
        return Err(Status::aborted(format!("{cause}; the pipeline was removed")));
    };
    let restored = store(cluster, state::pipeline(old), &state::placement(old))?;
    let _ = until_running(cluster, &restored).await;
    let reset = Update::between(old, &deployment, |_| false).reset_operators;
    let but =
        if reset.is_empty() { String::new() } else { format!(", without the state of {}", reset.join(", ")) };
    Err(Status::aborted(format!("{cause}; the previous revision was applied again{but}")))
}

async fn check_on_nodes(
    cluster: &Cluster,
    pipeline: &pb::Pipeline,
    shape: &Shape,
    placement: &Placement,
) -> Result<(), Status> {
    let nodes: BTreeSet<&String> =
        placement.values().filter(|node| !cluster.state().is_given_up(node)).collect();
    let ask = |node: &&String| {
        let hosted = pipeline.operators.iter().filter(|operator| placement.get(&operator.name) == Some(node));
        let (node, operators) = (String::clone(node), hosted.cloned().collect());
        async move { cluster.calls.check(&node, operators).await }
    };
    let mut found = pb::CheckResult::default();
    for result in try_join_all(nodes.iter().map(ask).collect::<Vec<_>>()).await? {
        found.problems.extend(result.problems);
        found.files.extend(result.files);
    }
    let is_source = |name: &String| pipeline.streams.iter().all(|stream| stream.to != *name);
    for (sink, file) in found.files.iter().filter(|(name, _)| !is_source(name)) {
        if let Some((source, _)) = found.files.iter().find(|(name, other)| is_source(name) && *other == file)
        {
            found.problems.insert(
                sink.clone(),
                format!("`{source}` reads this file, so the pipeline would feed on itself"),
            );
        }
    }
    let mut problems = Problems::default();
    for (index, operator) in pipeline.operators.iter().enumerate() {
        if let Some((problem, node)) = found.problems.get(&operator.name).zip(placement.get(&operator.name)) {
            let (setting, fix) = match shape.configs[index].path() {
                Some(_) => ("config.path", format!("correct the path, or the file on {node}")),
                None => ("config", format!("correct the setting, or provide for it on {node}")),
            };
            problems.add(format!("operators[{index}].{setting}"), format!("on {node}: {problem}"), fix);
        }
    }
    Ok(problems.or(())?)
}

fn store(
    cluster: &Cluster,
    pipeline: &pb::Pipeline,
    placement: &Placement,
) -> Result<Arc<pb::Deployment>, Status> {
    let shape = validate(pipeline)?;
    cluster.commit(|state| {
        let deployment =
            deploy(state, pipeline, &shape, placement, format!("{:012x}", rand::random::<u64>() >> 16));
        state.deployments.insert(pipeline.name.clone(), Arc::new(deployment));
        Ok(())
    })?;
    cluster.deployment(&pipeline.name)
}

/// Until every operator runs and every stream between two nodes has a link.
async fn until_running(cluster: &Cluster, deployment: &pb::Deployment) -> Result<(), String> {
    let worker =
        |statuses: &Statuses, node: &str| Some(statuses.get(node)?.workers.get(&deployment.uid)?.restarts);
    let restarts: BTreeMap<&str, u32> = hosts(deployment)
        .into_iter()
        .map(|node| (node, worker(&cluster.statuses.borrow(), node).unwrap_or_default()))
        .collect();
    let known = cluster.state();
    let is_there = |owner: &pb::Ownership| !known.is_given_up(&owner.node);
    // The error says what is still missing, and whether that is final.
    let check = |statuses: &Statuses| {
        let mut missing = None;
        for (node, before) in &restarts {
            let worker = statuses.get(*node).and_then(|status| status.workers.get(&deployment.uid));
            if let Some(worker) =
                worker.filter(|worker| worker.restarts >= before + MOST_RESTARTS && !worker.error.is_empty())
            {
                return Err((format!("the worker on {node} fails: {}", worker.error), true));
            }
        }
        for (name, pb::Ownership { node, .. }) in
            deployment.operators.iter().filter(|(_, owner)| is_there(owner))
        {
            let status = operator_status(statuses, node, &deployment.uid, name)
                .filter(|status| status.generation >= deployment.generation);
            match status.map(|status| (status.state(), &status.error)) {
                Some((OperatorState::Running, _)) => {}
                Some((OperatorState::Failed, error)) => {
                    return Err((format!("`{name}` failed on {node}: {error}"), true));
                }
                Some((OperatorState::Fetching, _)) => {
                    missing = Some(format!("the files of `{name}` did not reach {node}"))
                }
                _ => missing = Some(format!("`{name}` did not start on {node}")),
            }
        }
        for stream in &state::pipeline(deployment).streams {
            let [from, to] = [&stream.from, &stream.to].map(|name| {
                deployment.operators.get(name).filter(|owner| is_there(owner)).map(|owner| &owner.node)
            });
            let Some((from, to)) = from.zip(to).filter(|(from, to)| from != to) else { continue };
            if statuses.get(from).is_none_or(|status| !status.linked.contains(to)) {
                missing.get_or_insert_with(|| format!("{from} cannot reach {to}"));
            }
        }
        missing.map_or(Ok(()), |missing| Err((missing, false)))
    };
    let fetched = || -> u64 {
        let statuses = cluster.statuses.borrow();
        let status = |(name, owner): (&String, &pb::Ownership)| {
            operator_status(&statuses, &owner.node, &deployment.uid, name)
        };
        deployment
            .operators
            .iter()
            .filter_map(status)
            .filter(|status| status.state() == OperatorState::Fetching)
            .map(|status| status.transferred_bytes)
            .sum()
    };
    let settled =
        |_: &State, statuses: &Statuses| check(statuses).err().is_none_or(|(_, last)| last).then_some(());
    // Files take as long as they take, while they keep coming.
    let mut before = 0;
    for _ in 0..MOST_START_WAITS {
        if cluster.until(START_WAIT, settled).await.is_some()
            || std::mem::replace(&mut before, fetched()) == before
        {
            break;
        }
    }
    check(&cluster.statuses.borrow()).map_err(|(cause, _)| cause)
}

/// Moves the operators whose new `pin` or `allow` rules out where they run.
async fn relocate(
    cluster: &Cluster,
    claim: Claim<'_>,
    deployment: &pb::Deployment,
    placement: &Placement,
) -> Result<(), Status> {
    let (state, name) = (cluster.state(), &state::pipeline(deployment).name);
    let applied_but = |why: &str| {
        Status::unavailable(format!("the pipeline was updated, but {why}; apply it again to retry"))
    };
    let misplaced = placement.iter().filter(|(operator, node)| {
        deployment.operators.get(*operator).is_some_and(|owner| owner.node != **node)
    });
    for (operator, node) in misplaced {
        migrate::propose(&state, name, operator, node).map_err(|status| applied_but(status.message()))?;
    }
    migrate::relocate(cluster, claim, name, pb::relocation_inputs::Cause::Apply(true))
        .await?
        .iter()
        .find(|migration| !migration.error.is_empty())
        .map_or(Ok(()), |failed| Err(applied_but(&failed.error)))
}

pub async fn delete(cluster: Arc<Cluster>, name: String) -> Result<pb::DeletePipelineResponse, Status> {
    let _claim = cluster.claim(&name).await?;
    let deployment = cluster.deployment(&name)?;
    Ok(pb::DeletePipelineResponse { pending_nodes: remove(&cluster, &deployment).await? })
}

/// Returns the nodes that have not stopped their worker.
async fn remove(cluster: &Cluster, deployment: &pb::Deployment) -> Result<Vec<String>, Status> {
    cluster.commit(|state| Ok(state.deployments.remove(&state::pipeline(deployment).name)))?;
    let runs_it = |status: &pb::AgentStatus| status.workers.contains_key(&deployment.uid);
    cluster.until(STOP_WAIT, |_, statuses| (!statuses.values().any(runs_it)).then_some(())).await;
    let statuses = cluster.statuses.borrow();
    Ok(hosts(deployment)
        .into_iter()
        .filter(|node| statuses.get(*node).is_none_or(runs_it))
        .map(str::to_owned)
        .collect())
}
