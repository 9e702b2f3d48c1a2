//! Watches for lost nodes, replaces their operators where a pipeline asks for it, and sees those restored.

use std::{sync::Arc, time::Duration};

use tonic::Status;
use weir_proto::v1 as pb;

use crate::{
    cluster::{Cluster, Statuses, operator_status},
    decide::{
        failover::{Replacements, replace, replacements},
        liveness::{Liveness, suspicion},
    },
    state::{self, State, hosts},
};

const LOOK_INTERVAL: Duration = Duration::from_millis(200);

/// Never returns. What the store refuses is tried again.
pub async fn watch(cluster: &Arc<Cluster>, lost_after: Duration) {
    let mut liveness = Liveness::default();
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        for node in liveness.newly_lost(&cluster.state(), cluster.uptime(), lost_after.as_secs_f64()) {
            let _ = mark_lost(cluster, &node).inspect(|()| tracing::warn!("{node} is lost"));
        }
        let state = cluster.state();
        let suspects_itself = suspicion(&state).is_some();
        for (name, deployment) in &state.deployments {
            let _ = end_recoveries(cluster, &state, deployment);
            if state::pipeline(deployment).failover && !suspects_itself {
                for node in hosts(deployment).into_iter().filter(|node| state.is_lost(node)) {
                    let _ = replace_operators(cluster, name, node, false);
                }
            }
        }
    }
}

pub fn mark_lost(cluster: &Cluster, name: &str) -> Result<(), Status> {
    cluster.commit(|state| {
        let node = state.nodes.get_mut(name).filter(|node| !node.connected);
        let fix = "leave out --lost, and its operators move with all that they have";
        node.ok_or_else(|| Status::failed_precondition(format!("{name} is connected; {fix}")))?.lost = true;
        Ok(())
    })
}

pub fn plan(
    state: &State,
    statuses: &Statuses,
    deployment: &pb::Deployment,
    node: &str,
    forced: bool,
) -> Replacements {
    replacements(state, |holder| Some(&statuses.get(holder)?.copies[..]), deployment, node, forced)
}

/// A user's word is `forced`, and does not wait for the fleet's budget of moves.
pub fn replace_operators(
    cluster: &Cluster,
    pipeline: &str,
    node: &str,
    forced: bool,
) -> Result<(Replacements, Vec<pb::Migration>), Status> {
    let look = |state: &State| {
        let deployment = state.deployments.get(pipeline).filter(|_| state.is_lost(node));
        deployment
            .map(|deployment| plan(state, &cluster.statuses.borrow(), deployment, node, forced))
            .unwrap_or_default()
    };
    let found = look(&cluster.state());
    let moves = found.values().flatten().count();
    if moves == 0 || !(forced || cluster.budget.lock().allows(moves, cluster.uptime())) {
        return Ok((found, Vec::new()));
    }
    let _span = tracing::info_span!(parent: None, "failover", pipeline, node).entered();
    let (found, decision) = cluster.commit(|state| {
        let (found, epoch) = (look(state), state.generation);
        let decision = state
            .deployment_mut(pipeline)
            .and_then(|deployment| replace(deployment, &found, epoch, &format!("{node} is lost")));
        Ok((found, decision))
    })?;
    let Some(mut decision) = decision else { return Ok((found, Vec::new())) };
    tracing::warn!(pipeline, "{}", decision.reason);
    cluster.budget.lock().spend(moves, cluster.uptime());
    cluster.record(&mut decision)?;
    Ok((found, decision.migrations))
}

/// An operator needs its old copy until it has a checkpoint of its own, or can no longer hope for that copy.
fn end_recoveries(cluster: &Cluster, state: &State, deployment: &pb::Deployment) -> Result<(), Status> {
    let is_over = |(name, owner): &(&String, &pb::Ownership)| {
        let Some(recovery) = &owner.recovery else { return false };
        let statuses = cluster.statuses.borrow();
        let status = operator_status(&statuses, &owner.node, &deployment.uid, name);
        status.is_some_and(|status| {
            status.checkpoint_generation >= owner.epoch
                || (recovery.optional && state.is_lost(&recovery.holder))
        })
    };
    let over: Vec<_> = deployment.operators.iter().filter(is_over).collect();
    if over.is_empty() {
        return Ok(());
    }
    cluster.commit(|state| {
        let owners = state
            .deployment_mut(&state::pipeline(deployment).name)
            .into_iter()
            .flat_map(|current| &mut current.operators);
        for (name, owner) in owners {
            owner
                .recovery
                .take_if(|_| over.iter().any(|(done, seen)| *done == name && seen.epoch == owner.epoch));
        }
        Ok(())
    })
}

/// Lets the operators that wait for a copy of `node`, or one on it, start without it.
pub fn give_up_copies(cluster: &Cluster, node: &str) -> Result<(), Status> {
    cluster.commit(|state| {
        let (epoch, statuses) = (state.generation, cluster.statuses.borrow());
        for pb::Deployment { uid, operators, .. } in state.deployments.values_mut().map(Arc::make_mut) {
            for (name, owner) in operators {
                let status = operator_status(&statuses, &owner.node, uid, name);
                let is_waiting = status.is_some_and(|status| status.state() != pb::OperatorState::Running);
                let is_about_it =
                    |recovery: &&mut pb::Recovery| recovery.from == node || recovery.holder == node;
                if let Some(recovery) = owner.recovery.as_mut().filter(is_about_it).filter(|_| is_waiting) {
                    (recovery.optional, owner.epoch) = (true, epoch);
                }
            }
        }
        Ok(())
    })
}
