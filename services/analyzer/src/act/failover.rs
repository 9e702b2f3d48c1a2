//! Watches for lost nodes, replaces their operators where a pipeline asks for it, and sees those restored.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tonic::Status;
use tracing::Instrument;
use weir_control::{
    failover::{Replacement, Replacements, lost, relocation, replace, replacements_from},
    membership::liveness::{Liveness, suspicion},
    state::{Deployment, Ownership, Recovery, State, Tag},
};
use weir_model::ids::{Epoch, NodeName, OperatorName, PipelineName};
use weir_proto::v1::{self as pb, relocation_inputs::Cause};

use crate::{
    act::executor::Executor,
    cluster::{
        Cluster,
        agents::{Statuses, operator_status},
        clock::uptime,
    },
};

const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// This is several times the longest that an agent waits before it calls, or dials, again.
const PATIENCE_SECONDS: f64 = 20.0;
/// A look at all nodes is followed by a rest this many times as long, in which only moves are seen to.
const REST: u32 = 100;
const MOST_ROUNDS_OF_CHECKS: usize = 16;

/// Watches for lost nodes, and never returns. A change that the store refuses is tried again.
pub async fn watch(executor: &Arc<Executor>, lost_after: Duration) {
    let (mut liveness, mut unlinked) = (Liveness::default(), HashMap::new());
    let mut next_look = Instant::now();
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        let state = executor.desired.state();
        for deployment in state.deployments_with(&Tag::Unsettled) {
            let _ = end_recoveries(executor.cluster(), &state, deployment);
            super::unattended::advance(executor, deployment);
        }
        let started = Instant::now();
        if started < next_look {
            continue;
        }
        for node in liveness.newly_lost(&executor.desired.state(), uptime(), lost_after.as_secs_f64()) {
            let _ =
                mark_lost(executor.cluster(), &node, false).inspect(|()| tracing::warn!("{node} is lost"));
        }
        let state = executor.desired.state();
        for (name, node) in &state.nodes {
            if node.refusal.as_ref().is_some_and(|(_, at)| uptime() - at > PATIENCE_SECONDS) {
                executor.desired.note(name, |node| node.refusal = None);
            }
        }
        executor.unfit.lock().retain(|_, at| at.elapsed().as_secs_f64() < PATIENCE_SECONDS);
        replace_unreachable_holders(executor.cluster(), &state, &mut unlinked);
        let suspects_itself = suspicion(&state).is_some();
        let lost: Vec<_> = state.nodes.iter().filter(|(_, node)| node.lost && !suspects_itself).collect();
        next_look = started + (REST * started.elapsed()).min(Duration::from_secs(3));
        for (node, _) in lost {
            for deployment in state.deployments_at(node) {
                if deployment.pipeline.failover && deployment.hosts().contains(node) {
                    let _ = replace_operators(executor, &deployment.name, node, false).await;
                }
            }
        }
    }
}

/// Marks the copy holders that a node cannot reach, as when two gateways are both behind NAT. `unlinked`
/// holds the time since which each pair has had no link.
fn replace_unreachable_holders(
    cluster: Cluster<'_>,
    state: &State,
    unlinked: &mut HashMap<(NodeName, NodeName), f64>,
) {
    let (now, statuses) = (uptime(), cluster.agents.statuses());
    let pairs = state.deployments.values().flat_map(|deployment| &deployment.copy_holders);
    let lacks_link = |(node, holder): &(&NodeName, &NodeName)| {
        state.is_connected(holder)
            && statuses.get(*node).is_some_and(|status| status.linked.iter().all(|peer| peer != *holder))
    };
    let pairs = pairs.filter(lacks_link).map(|(node, holder)| (node.clone(), holder.clone()));
    *unlinked = pairs.map(|pair| (pair.clone(), unlinked.get(&pair).copied().unwrap_or(now))).collect();
    drop(statuses);
    for ((node, holder), _) in unlinked.iter().filter(|(_, since)| now - **since > PATIENCE_SECONDS) {
        if state.nodes.get(node).is_some_and(|node| !node.out_of_reach.contains(holder)) {
            let _ = cluster.desired.commit(|state| {
                Ok(state.node_mut(node).map(|node| node.out_of_reach.insert(holder.clone())))
            });
        }
    }
}

pub fn mark_lost(cluster: Cluster<'_>, name: &NodeName, for_good: bool) -> Result<(), Status> {
    cluster.desired.commit(|state| {
        let node = state.node_mut(name).filter(|node| !node.connected);
        let fix = "leave out --lost, and its operators move with all that they have";
        let node = node.ok_or_else(|| Status::failed_precondition(format!("{name} is connected; {fix}")))?;
        (node.lost, node.drained) = (true, node.drained || for_good);
        Ok(())
    })
}

pub fn plan(
    executor: &Executor,
    state: &State,
    statuses: &Statuses,
    deployment: &Deployment,
    node: &NodeName,
    forced: bool,
) -> Replacements {
    replacements_from(state, deployment, &what_is_known(executor, statuses, deployment, node, forced))
}

fn what_is_known(
    executor: &Executor,
    statuses: &Statuses,
    deployment: &Deployment,
    node: &NodeName,
    forced: bool,
) -> pb::LostNode {
    let recoveries = deployment.operators.values().flat_map(|owner| &owner.recovery);
    let holders = deployment.copy_holders.values().chain(recoveries.map(|recovery| &recovery.holder));
    let held = |holder: &NodeName| {
        let copies = statuses.get(holder)?.copies.iter().filter(|copy| copy.uid == deployment.uid);
        Some((holder.to_string(), pb::HeldCopies { copies: copies.cloned().collect() }))
    };
    let unfit = executor.unfit.lock();
    let unfit = unfit
        .keys()
        .filter(|(uid, ..)| *uid == deployment.uid)
        .map(|(_, operator, to)| format!("{operator}/{to}"));
    pb::LostNode {
        node: node.to_string(),
        forced,
        copies: holders.filter_map(held).collect(),
        unfit: unfit.collect(),
    }
}

/// Asks each target whether it could run what it is to get, and notes those that could not.
async fn all_fit(executor: &Executor, deployment: &Deployment, found: &Replacements) -> bool {
    let mut all_fit = true;
    for operator in &deployment.pipeline.operators {
        let Some(Ok(Replacement { to, .. })) = found.get(&operator.name) else { continue };
        let (state, from) =
            (executor.desired.state(), deployment.operators.get(&operator.name).map_or(to, |own| &own.node));
        if executor.agents.refusal(&state, &deployment.pipeline.team, operator, [from, to]).await.is_some() {
            executor
                .unfit
                .lock()
                .insert((deployment.uid.clone(), operator.name.as_str().into(), to.clone()), Instant::now());
            all_fit = false;
        }
    }
    all_fit
}

/// Replaces a lost node's operators. A user's request is `forced`, and does not wait for the move budget.
pub async fn replace_operators(
    executor: &Executor,
    pipeline: &PipelineName,
    node: &NodeName,
    forced: bool,
) -> Result<(Replacements, Vec<pb::Migration>), Status> {
    let look = |state: &State| {
        let deployment = state.deployments.get(pipeline).filter(|_| state.is_lost(node));
        deployment
            .map(|deployment| plan(executor, state, &executor.agents.statuses(), deployment, node, forced))
            .unwrap_or_default()
    };
    for _ in 0..MOST_ROUNDS_OF_CHECKS {
        let (deployment, found) = (executor.desired.deployment(pipeline)?, look(&executor.desired.state()));
        let moves = found.values().flatten().count();
        if moves == 0 || !(forced || executor.budget.lock().allows(moves, uptime())) {
            return Ok((found, Vec::new()));
        }
        let attempt = async {
            if !all_fit(executor, &deployment, &found).await {
                return Ok(None);
            }
            let (decision, ids) = executor.desired.commit_decided(|state, drafts| {
                let Some(old) = state.deployments.get(pipeline).cloned() else { return Ok(None) };
                let known = what_is_known(executor, &executor.agents.statuses(), &old, node, forced);
                let is_current = state.is_lost(node) && replacements_from(state, &old, &known) == found;
                let (inputs, epoch) =
                    (relocation::inputs(state, &old, Cause::Lost(known)), Epoch(state.generation));
                let deployment = state.deployment_mut(pipeline).filter(|_| is_current);
                Ok(deployment
                    .and_then(|deployment| replace(deployment, &found, epoch, &lost(node)))
                    .inspect(|decision| drafts.push(decision.clone()))
                    .zip(Some(inputs)))
            })?;
            let record = |((decision, inputs), id)| {
                let mut decision = pb::Decision { id, ..decision };
                let _ = executor.journal.record(&mut decision, Some(&inputs));
                decision
            };
            Ok::<_, Status>(decision.into_iter().zip(ids).map(record).next())
        };
        if let Some(decision) =
            attempt.instrument(tracing::info_span!(parent: None, "failover", pipeline = pipeline.as_str(), node = node.as_str())).await?
        {
            executor.budget.lock().spend(moves, uptime());
            return Ok((found, decision.migrations));
        }
    }
    Err(Status::unavailable(format!(
        "no node has been found yet for the operators of `{pipeline}`; try again"
    )))
}

/// An operator needs its old copy until it has a checkpoint of its own, or can no longer hope for that copy.
fn end_recoveries(cluster: Cluster<'_>, state: &State, deployment: &Deployment) -> Result<(), Status> {
    let is_over = |(name, owner): &(&OperatorName, &Ownership)| {
        let Some(recovery) = &owner.recovery else { return false };
        let statuses = cluster.agents.statuses();
        let status = operator_status(&statuses, &owner.node, &deployment.uid, name);
        status.is_some_and(|status| {
            Epoch(status.checkpoint_generation) >= owner.epoch
                || (recovery.optional && state.is_lost(&recovery.holder))
        })
    };
    let over: Vec<_> = deployment.operators.iter().filter(is_over).collect();
    if over.is_empty() {
        return Ok(());
    }
    cluster.desired.commit(|state| {
        let owners =
            state.deployment_mut(&deployment.name).into_iter().flat_map(|current| &mut current.operators);
        for (name, owner) in owners {
            owner
                .recovery
                .take_if(|_| over.iter().any(|(done, seen)| *done == name && seen.epoch == owner.epoch));
        }
        Ok(())
    })
}

/// Lets the operators that wait for a copy of `node`, or one on it, start without it.
pub fn give_up_copies(cluster: Cluster<'_>, node: &NodeName) -> Result<(), Status> {
    cluster.desired.commit(|state| {
        let (epoch, statuses) = (Epoch(state.generation), cluster.agents.statuses());
        let is_recovering =
            |own: &&mut Arc<Deployment>| own.operators.values().any(|owner| owner.recovery.is_some());
        for Deployment { uid, operators, .. } in
            state.deployments_mut().filter(is_recovering).map(Arc::make_mut)
        {
            for (name, owner) in operators {
                let status = operator_status(&statuses, &owner.node, uid, name);
                let is_waiting = status.is_some_and(|status| status.state() != pb::OperatorState::Running);
                let is_about_it =
                    |recovery: &&mut Recovery| recovery.from == *node || recovery.holder == *node;
                if let Some(recovery) = owner.recovery.as_mut().filter(is_about_it).filter(|_| is_waiting) {
                    (recovery.optional, owner.epoch) = (true, epoch);
                }
            }
        }
        Ok(())
    })
}
