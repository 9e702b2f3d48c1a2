//! Empties a node of the operators that can leave it.

use std::sync::Arc;

use tonic::Status;
use weir_control::{failover::relocation::evacuation, placement::tie};
use weir_model::{
    ids::{NodeName, OperatorName},
    refusal,
};
use weir_proto::v1::{self as pb, relocation_inputs::Cause};

use super::{converge::lock_at_rest, failover, migrate};
use crate::{act::executor::Executor, cluster::desired::no_such};

pub async fn drain(
    executor: Arc<Executor>,
    request: pb::DrainNodeRequest,
) -> Result<pb::DrainNodeResponse, Status> {
    let (node, known) = (NodeName::of(&request.node), executor.desired.state());
    if request.lost && known.nodes.contains_key(node) {
        return if request.undo {
            Err(refusal::bad_field("undo", "`lost` cannot be undone"))
        } else {
            disconnect_if_silent(&executor, node).await;
            failover::mark_lost(executor.cluster(), node, true)?;
            replace_all(&executor, node).await
        };
    }
    executor.desired.commit(|state| {
        let found = state.node_mut(node).ok_or_else(|| no_such("node", node, known.nodes.keys()))?;
        found.drained = !request.undo || found.identity.removed;
        Ok(())
    })?;
    let mut response = pb::DrainNodeResponse::default();
    let known = executor.desired.state();
    for name in known
        .deployments
        .keys()
        .filter(|name| !request.undo && known.deployments[*name].hosts().contains(node))
    {
        let lock = lock_at_rest(&executor, name).await?;
        let state = executor.desired.state();
        let Some(deployment) = state.deployments.get(name) else { continue };
        for (operator, target) in evacuation(&state, deployment, node) {
            match (tie(&deployment.pipeline, operator, known.catalog), target) {
                (Some(reason), _) => {
                    drop(response.staying.insert(format!("{name}/{}", operator.name), reason))
                }
                (None, Some(_)) => {}
                (None, None) => response.migrations.push(pb::Migration {
                    error: "no other node that it may run on is ready".into(),
                    ..deployment.migration(OperatorName::of(&operator.name), &NodeName::default())
                }),
            }
        }
        response
            .migrations
            .extend(migrate::relocate(&executor, lock, name, Cause::Drain(node.to_string())).await?);
    }
    Ok(response)
}

/// A node that has died counts as connected until its heartbeat is overdue, which can take minutes.
async fn disconnect_if_silent(executor: &Executor, node: &NodeName) {
    let is_connected = || executor.desired.state().nodes.get(node).is_some_and(|own| own.connected);
    if is_connected() && !executor.agents.verify(node).await {
        let mut states = executor.desired.watch_state();
        let disconnected = async { while is_connected() && states.changed().await.is_ok() {} };
        let _ = tokio::time::timeout(weir_mesh::KEEPALIVE, disconnected).await;
    }
}

/// Gives up a node that will not return. Its operators start elsewhere, from their copies if they have any.
pub async fn replace_all(executor: &Executor, node: &NodeName) -> Result<pb::DrainNodeResponse, Status> {
    failover::give_up_copies(executor.cluster(), node)?;
    let (mut response, known) = (pb::DrainNodeResponse::default(), executor.desired.state());
    for (name, deployment) in
        known.deployments.iter().filter(|(_, deployment)| deployment.hosts().contains(node))
    {
        let _lock = lock_at_rest(executor, name).await?;
        let (found, migrations) = failover::replace_operators(executor, name, node, true).await?;
        response.migrations.extend(migrations);
        for operator in &deployment.pipeline.operators {
            let Some(Err(error)) = found.get(&operator.name).cloned() else { continue };
            let (pipeline, from) = (name.to_string(), node.to_string());
            match tie(&deployment.pipeline, operator, known.catalog) {
                Some(_) => drop(response.staying.insert(format!("{name}/{}", operator.name), error)),
                None => response.migrations.push(pb::Migration {
                    pipeline,
                    operator: operator.name.clone(),
                    from,
                    error,
                    ..Default::default()
                }),
            }
        }
    }
    Ok(response)
}
