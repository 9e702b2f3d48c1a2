//! Empties a node of the operators that can leave it.

use std::sync::Arc;

use tonic::Status;
use weir_control::{
    failover::relocation::evacuation,
    placement::tie,
    state::{self, hosts},
};
use weir_model::refusal;
use weir_proto::v1::{self as pb, relocation_inputs::Cause};

use super::{converge::claim_at_rest, failover, migrate};
use crate::cluster::{Cluster, no_such};

pub async fn drain(
    cluster: Arc<Cluster>,
    request: pb::DrainNodeRequest,
) -> Result<pb::DrainNodeResponse, Status> {
    let (node, known) = (&request.node, cluster.state());
    if request.lost && known.nodes.contains_key(node) {
        return if request.undo {
            Err(refusal::bad_field("undo", "`lost` cannot be undone"))
        } else {
            failover::mark_lost(&cluster, node, true)?;
            replace_all(&cluster, node).await
        };
    }
    cluster.commit(|state| {
        let found = state.node_mut(node).ok_or_else(|| no_such("node", node, known.nodes.keys()))?;
        found.drained = !request.undo || found.identity.removed;
        Ok(())
    })?;
    let mut response = pb::DrainNodeResponse::default();
    let known = cluster.state();
    for name in known
        .deployments
        .keys()
        .filter(|name| !request.undo && hosts(&known.deployments[*name]).contains(node.as_str()))
    {
        let claim = claim_at_rest(&cluster, name).await?;
        let state = cluster.state();
        let Some(deployment) = state.deployments.get(name) else { continue };
        for (operator, target) in evacuation(&state, deployment, node) {
            match (tie(state::pipeline(deployment), operator), target) {
                (Some(reason), _) => {
                    drop(response.staying.insert(format!("{name}/{}", operator.name), reason))
                }
                (None, Some(_)) => {}
                (None, None) => response.migrations.push(pb::Migration {
                    error: "no other node that it may run on is ready".into(),
                    ..state::migration(deployment, &operator.name, "")
                }),
            }
        }
        response
            .migrations
            .extend(migrate::relocate(&cluster, claim, name, Cause::Drain(node.clone())).await?);
    }
    Ok(response)
}

/// Gives up a node that will not return. Its operators start elsewhere, from their copies if they have any.
pub async fn replace_all(cluster: &Cluster, node: &str) -> Result<pb::DrainNodeResponse, Status> {
    failover::give_up_copies(cluster, node)?;
    let (mut response, known) = (pb::DrainNodeResponse::default(), cluster.state());
    for (name, deployment) in
        known.deployments.iter().filter(|(_, deployment)| hosts(deployment).contains(node))
    {
        let _claim = claim_at_rest(cluster, name).await?;
        let (found, migrations) = failover::replace_operators(cluster, name, node, true).await?;
        response.migrations.extend(migrations);
        for operator in &state::pipeline(deployment).operators {
            let Some(Err(error)) = found.get(&operator.name).cloned() else { continue };
            let (pipeline, from) = (name.clone(), node.to_owned());
            match tie(state::pipeline(deployment), operator) {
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
