//! Makes one deployment run a pipeline. It checks all that it can before it stores anything.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::try_join_all;
use tonic::Status;
use weir_control::{
    placement::deploy,
    rollout::{
        revise::{self, UpdatePlan},
        update,
    },
    state::{Deployment, Ownership, Placement, State, to_message},
};
use weir_model::{
    Problems,
    ids::{NodeName, OperatorName, PipelineName},
    pipeline::{replicas, streams, validate},
};
use weir_proto::v1::{self as pb, OperatorState};

use super::{engines, failover, migrate, quiesce, rescale};
use crate::{
    act::executor::Executor,
    cluster::{
        Cluster,
        agents::{Statuses, operator_status},
        locks::PipelineLock,
    },
};

const MOVES_WAIT: Duration = Duration::from_secs(30);
const START_WAIT: Duration = Duration::from_secs(30);
const MOST_START_WAITS: u32 = 25;
/// A worker that has failed this often since a revision was stored will not start.
const MOST_RESTARTS: u32 = 3;
const STOP_WAIT: Duration = Duration::from_secs(10);

/// Locks a pipeline, and waits until no move is in progress in it.
pub async fn lock_at_rest<'a>(
    executor: &'a Executor,
    name: &PipelineName,
) -> Result<PipelineLock<'a>, Status> {
    let lock = executor.lock(name).await?;
    let at_rest = |state: &State, _: &Statuses| {
        state.deployments.get(name).is_none_or(|deployment| !deployment.is_moving()).then_some(())
    };
    let moving = || {
        Status::failed_precondition(format!(
            "`{name}` is in the middle of a move; try again when it has ended"
        ))
    };
    executor.cluster().until(name, MOVES_WAIT, at_rest).await;
    // A rescale that cannot be undone may be waiting for an update, or for a lost node to be given up.
    let may_change = |own: &Deployment| {
        !own.is_moving() || replicas::rescale(&own.pipeline).is_some_and(|own| own.switches)
    };
    executor
        .desired
        .state()
        .deployments
        .get(name)
        .is_none_or(|own| may_change(own))
        .then_some(lock)
        .ok_or_else(moving)
}

/// Words a refusal for a reader who has the pipeline's name, and not its file.
pub fn describe(refusal: &Status) -> String {
    let first = Problems::from_status(refusal).and_then(|problems| problems.0.into_iter().next());
    first.map_or(refusal.message().to_owned(), |problem| format!("{}; {}", problem.message, problem.fix))
}

/// Returns false only if the operator's workers report that it is stateless, which only they can tell.
pub fn may_have_state<'a>(
    cluster: Cluster<'_>,
    deployments: impl Iterator<Item = &'a Arc<Deployment>>,
    operator: &OperatorName,
) -> bool {
    let statuses = cluster.agents.statuses();
    let is_stateless = |deployment: &Arc<Deployment>| {
        let status =
            |(name, owner): (_, &Ownership)| operator_status(&statuses, &owner.node, &deployment.uid, name);
        deployment.replicas_of(operator).filter_map(status).map(|status| status.stateless).min()
    };
    deployments.filter_map(is_stateless).min() != Some(true)
}

/// Says why an update is refused if it drops the state of these operators without the user's consent.
pub fn unallowed(dropped: &[String]) -> Option<String> {
    let names =
        dropped.iter().map(|name| format!("`{name}`")).reduce(|all, name| format!("{all}, {name}"))?;
    Some(format!("this update cannot keep the state of {names}; pass --drop-state to go on without it"))
}

/// Plans and checks a change, without making it.
pub async fn prepare(
    cluster: Cluster<'_>,
    state: &State,
    pipeline: &pb::Pipeline,
) -> Result<UpdatePlan, Status> {
    let mut revised = revise::plan(state, &engines::complete(cluster, state, pipeline).await?)?;
    revised
        .update
        .dropped
        .retain(|operator| may_have_state(cluster, revised.old.iter(), OperatorName::of(operator)));
    if pipeline.engine.is_none() {
        check_on_nodes(cluster, &revised).await?;
    }
    Ok(revised)
}

/// Deploys a revision, and returns once it runs. If it does not start, what was there before is put back.
pub async fn start(
    executor: &Executor,
    revised: &UpdatePlan,
    revision: u64,
) -> Result<Arc<Deployment>, Status> {
    match &revised.old {
        // Only the engine can say whether it runs, and asking again costs nothing if it does.
        Some(unchanged) if revised.is_unchanged && unchanged.has_engine() => {
            let asked = engines::ask_again(executor.cluster(), PipelineName::of(&revised.pipeline.name))?;
            until_running(executor.cluster(), &asked).await.map_err(Status::failed_precondition)?;
            Ok(asked)
        }
        Some(unchanged) if revised.is_unchanged => {
            until_running(executor.cluster(), unchanged).await.map_err(Status::failed_precondition)?;
            Ok(unchanged.clone())
        }
        Some(old) if revised.update.needs_emptying => {
            let replace = async {
                quiesce::empty(executor.cluster(), old).await?;
                try_out(executor, revised, revision).await
            };
            let outcome = replace.await;
            quiesce::resume(executor.cluster(), PipelineName::of(&revised.pipeline.name)).and(outcome)
        }
        _ => try_out(executor, revised, revision).await,
    }
}

/// Gets the operators that kept their state to the nodes in `response`, and adds how they fare there.
pub async fn take_places(
    executor: &Executor,
    lock: PipelineLock<'_>,
    deployment: &Deployment,
    response: &mut pb::ApplyPipelineResponse,
) -> Result<(), Status> {
    let (state, mut wanted) = (
        executor.desired.state(),
        response
            .placement
            .iter()
            .map(|(name, node)| (name.as_str().into(), node.as_str().into()))
            .collect::<Placement>(),
    );
    for node in deployment.hosts().into_iter().filter(|node| state.is_given_up(node)) {
        let (found, replaced) = failover::replace_operators(executor, &deployment.name, node, true).await?;
        wanted.retain(|name, _| !found.contains_key(name));
        response.placement.extend(replaced.into_iter().map(|migration| (migration.operator, migration.to)));
        response.warnings.extend(
            found
                .into_iter()
                .filter_map(|(name, plan)| Some(format!("`{name}` waits for {node}: {}", plan.err()?))),
        );
    }
    relocate(executor, lock, deployment, &wanted).await?;
    if rescale::into_bounds(executor, &deployment.name).await? {
        response.placement =
            to_message(&executor.desired.deployment(&deployment.name)?.placement(), ToString::to_string);
    }
    for (name, node) in &response.placement {
        let status = operator_status(
            &executor.agents.statuses(),
            NodeName::of(node),
            &deployment.uid,
            OperatorName::of(name),
        )
        .cloned();
        let pb::OperatorStatus { address, error, .. } = status.unwrap_or_default();
        response.addresses.extend((!address.is_empty()).then(|| (name.clone(), address)));
        response.warnings.extend((!error.is_empty()).then(|| format!("`{name}` on {node}: {error}")));
    }
    Ok(())
}

/// Stores a revision, and takes it back if it does not start. Until an update is confirmed, the operators
/// that it changes handle nothing.
async fn try_out(
    executor: &Executor,
    revised: &UpdatePlan,
    revision: u64,
) -> Result<Arc<Deployment>, Status> {
    let deployment = store(executor.cluster(), &revised.pipeline, &revised.placement, revision)?;
    let cause = match until_running(executor.cluster(), &deployment).await {
        Ok(()) if deployment.previous.is_none() => return Ok(deployment),
        Ok(()) => match confirm(executor, revised) {
            Ok(confirmed) => {
                let _ = until_running(executor.cluster(), &confirmed).await;
                return Ok(confirmed);
            }
            Err(failure) => failure.message().to_owned(),
        },
        Err(cause) => cause,
    };
    let name = PipelineName::from(revised.pipeline.name.clone());
    let restored = match &revised.old {
        None => {
            executor
                .desired
                .insist(move |desired| desired.commit(|state| Ok(state.deployments.remove(&name))))?;
            until_stopped(executor.cluster(), &[deployment]).await;
            return Err(Status::aborted(format!("{cause}; the pipeline was removed")));
        }
        Some(old) if old.has_engine() => {
            store(executor.cluster(), &old.pipeline, &old.placement(), old.applied_revision())?
        }
        Some(_) => {
            executor.desired.insist(move |desired| {
                desired.commit(|state| Ok(state.deployment_mut(&name).map(update::take_back)))
            })?;
            executor.desired.deployment(PipelineName::of(&revised.pipeline.name))?
        }
    };
    let _ = until_running(executor.cluster(), &restored).await;
    Err(Status::aborted(format!("{cause}; the previous revision was applied again")))
}

fn confirm(executor: &Executor, revised: &UpdatePlan) -> Result<Arc<Deployment>, Status> {
    let (name, dropped) = (PipelineName::of(&revised.pipeline.name), &revised.update.dropped);
    let (decision, ids) = executor.desired.commit_decided(|state, drafts| {
        let deployment =
            state.deployment_mut(name).ok_or_else(|| Status::aborted("the pipeline was deleted"))?;
        deployment.previous = None;
        drafts.extend((!dropped.is_empty()).then(|| update::decision(deployment, dropped.clone())));
        Ok(drafts.first().cloned())
    })?;
    for (decision, id) in decision.into_iter().zip(ids) {
        let _ = executor.journal.record(&mut pb::Decision { id, ..decision }, None);
    }
    executor.desired.deployment(name)
}

async fn check_on_nodes(
    cluster: Cluster<'_>,
    UpdatePlan { pipeline, shape, placement, .. }: &UpdatePlan,
) -> Result<(), Status> {
    let nodes: BTreeSet<&NodeName> =
        placement.values().filter(|node| !cluster.desired.state().is_given_up(node)).collect();
    let ask = |node: &&NodeName| {
        let hosted = pipeline.operators.iter().filter(|operator| placement.get(&operator.name) == Some(node));
        let (node, operators) = (NodeName::clone(node), hosted.cloned().collect());
        async move { cluster.agents.check(&node, &pipeline.team, operators).await }
    };
    let mut found = pb::CheckResult::default();
    for result in try_join_all(nodes.iter().map(ask).collect::<Vec<_>>()).await? {
        found.problems.extend(result.problems);
        found.files.extend(result.files);
    }
    let is_source = |name: &String| {
        streams::is_source(pipeline, name)
            && pipeline.part.iter().flat_map(|part| &part.crossings).all(|stream| stream.to != *name)
    };
    for (sink, file) in found.files.iter().filter(|(name, _)| !is_source(name)) {
        if let Some((source, _)) = found.files.iter().find(|(name, other)| is_source(name) && *other == file)
        {
            found.problems.insert(
                sink.clone(),
                format!("`{source}` reads this file, so the pipeline would feed on itself"),
            );
        }
    }
    let (mut problems, mut said) = (Problems::default(), BTreeSet::new());
    for (index, operator) in pipeline.operators.iter().enumerate() {
        if let Some((problem, node)) = found.problems.get(&operator.name).zip(placement.get(&operator.name)) {
            let (setting, fix) = match shape.configs[index].path() {
                Some(_) => ("config.path", format!("correct the path, or the file on {node}")),
                None => ("config", format!("correct the setting, or provide for it on {node}")),
            };
            let mut written = replicas::undivided(pipeline).operators.iter();
            let index =
                written.position(|own| own.name == replicas::operator_of(&operator.name)).unwrap_or(index);
            let (at, message) = (format!("operators[{index}].{setting}"), format!("on {node}: {problem}"));
            if said.insert((at.clone(), message.clone())) {
                problems.add(at, message, fix);
            }
        }
    }
    Ok(problems.or(())?)
}

fn store(
    cluster: Cluster<'_>,
    pipeline: &pb::Pipeline,
    placement: &Placement,
    applied_revision: u64,
) -> Result<Arc<Deployment>, Status> {
    let shape = validate(pipeline, cluster.desired.state().catalog)?;
    cluster.desired.commit(|state| {
        if !state.definitions.contains_key(&PipelineName::of(&pipeline.name).applied_as()) {
            return Err(Status::aborted("the pipeline was deleted"));
        }
        let old = state.deployments.get(&pipeline.name).map(Arc::as_ref);
        if old.and_then(|old| replicas::rescale(&old.pipeline)) != replicas::rescale(pipeline) {
            return Err(Status::unavailable("its replicas have changed meanwhile; try again"));
        }
        let uid = old.map_or_else(|| format!("{:012x}", rand::random::<u64>() >> 16), |old| old.uid.clone());
        let deployment = Deployment {
            uid,
            applied_revision,
            previous: old.filter(|old| !old.has_engine()).cloned().map(Box::new),
            ..deploy(old, pipeline, &shape, placement, state.generation)
        };
        state.deployments.insert(pipeline.name.clone().into(), Arc::new(deployment));
        Ok(())
    })?;
    cluster.desired.deployment(PipelineName::of(&pipeline.name))
}

/// Waits until every operator runs and every stream between two nodes has a link.
async fn until_running(cluster: Cluster<'_>, deployment: &Deployment) -> Result<(), String> {
    if deployment.has_engine() {
        return engines::until_running(cluster, deployment).await;
    }
    let worker = |statuses: &Statuses, node: &NodeName| {
        Some(statuses.get(node)?.workers.get(&deployment.uid)?.restarts)
    };
    let restarts: BTreeMap<&NodeName, u32> = deployment
        .hosts()
        .into_iter()
        .map(|node| (node, worker(&cluster.agents.statuses(), node).unwrap_or_default()))
        .collect();
    let known = cluster.desired.state();
    let is_there = |owner: &Ownership| !known.is_given_up(&owner.node);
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
        for (name, Ownership { node, .. }) in deployment.operators.iter().filter(|(_, owner)| is_there(owner))
        {
            let status = operator_status(statuses, node, &deployment.uid, name)
                .filter(|status| status.generation >= deployment.generation);
            match status.map(|status| (status.state(), &status.error)) {
                Some((OperatorState::Running, _)) => {}
                // A new replica may wait for its keys until an update has been confirmed.
                Some((OperatorState::Restored | OperatorState::Prepared, _))
                    if replicas::rescale(&deployment.pipeline).is_some() => {}
                Some((OperatorState::Failed, error)) => {
                    return Err((format!("`{name}` failed on {node}: {error}"), true));
                }
                Some((OperatorState::Fetching, _)) => {
                    missing = Some(format!("the files of `{name}` did not reach {node}"))
                }
                _ => missing = Some(format!("`{name}` did not start on {node}")),
            }
        }
        for stream in &deployment.pipeline.streams {
            let [from, to] = [&stream.from, &stream.to].map(|name| {
                deployment.operators.get(name).filter(|owner| is_there(owner)).map(|owner| &owner.node)
            });
            let Some((from, to)) = from.zip(to).filter(|(from, to)| from != to) else { continue };
            if statuses.get(from).is_none_or(|status| status.linked.iter().all(|peer| peer != to)) {
                missing.get_or_insert_with(|| format!("{from} cannot reach {to}"));
            }
        }
        missing.map_or(Ok(()), |missing| Err((missing, false)))
    };
    let fetched = || -> u64 {
        let statuses = cluster.agents.statuses();
        let status = |(name, owner): (&OperatorName, &Ownership)| {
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
    // The wait is extended while the transfer of files makes progress.
    let mut before = 0;
    for _ in 0..MOST_START_WAITS {
        if cluster.until(&deployment.name, START_WAIT, settled).await.is_some()
            || std::mem::replace(&mut before, fetched()) == before
        {
            break;
        }
    }
    check(&cluster.agents.statuses()).map_err(|(cause, _)| cause)
}

/// Moves the operators whose new `pin` or `allow` rules out where they run.
async fn relocate(
    executor: &Executor,
    lock: PipelineLock<'_>,
    deployment: &Deployment,
    placement: &Placement,
) -> Result<(), Status> {
    let (state, name) = (executor.desired.state(), &deployment.name);
    let applied_but = |why: &str| {
        Status::unavailable(format!("the pipeline was updated, but {why}; apply it again to retry"))
    };
    let misplaced = placement.iter().filter(|(operator, node)| {
        deployment.operators.get(*operator).is_some_and(|owner| owner.node != **node)
    });
    for (operator, node) in misplaced {
        migrate::propose(&state, name, operator, node).map_err(|status| applied_but(status.message()))?;
    }
    migrate::relocate(executor, lock, name, pb::relocation_inputs::Cause::Apply(true))
        .await?
        .iter()
        .find(|migration| !migration.error.is_empty())
        .map_or(Ok(()), |failed| Err(applied_but(&failed.error)))
}

/// Waits for the workers of removed deployments to stop. Returns the nodes that have not stopped theirs.
pub async fn until_stopped(cluster: Cluster<'_>, removed: &[Arc<Deployment>]) -> Vec<String> {
    let mut workers: Vec<(&NodeName, &String)> =
        removed.iter().flat_map(|own| own.agents().into_iter().map(|node| (node, &own.uid))).collect();
    let has_stopped = |_: &State, statuses: &Statuses| {
        workers
            .retain(|(node, uid)| statuses.get(*node).is_none_or(|status| status.workers.contains_key(*uid)));
        workers.iter().all(|(node, _)| !statuses.contains_key(*node)).then_some(())
    };
    cluster.until(&PipelineName::default(), STOP_WAIT, has_stopped).await;
    workers.into_iter().map(|(node, _)| node.to_string()).collect::<BTreeSet<_>>().into_iter().collect()
}
