//! Empties a node of the operators that can leave it.

use std::sync::Arc;

use tonic::Status;
use weir_proto::v1 as pb;

use super::{apply::claim_at_rest, failover, migrate};
use crate::{
    cluster::{Cluster, no_such},
    decide::placement::{anchor, candidates, neighbours},
    state::{self, hosts},
};

/// Each operator goes beside a neighbour if it can. The control loop improves on that later.
pub async fn drain(
    cluster: Arc<Cluster>,
    request: pb::DrainNodeRequest,
) -> Result<pb::DrainNodeResponse, Status> {
    let (node, known) = (&request.node, cluster.state());
    if request.lost && known.nodes.contains_key(node) {
        return if request.undo {
            Err(Status::invalid_argument("`lost` cannot be undone"))
        } else {
            write_off(&cluster, node).await
        };
    }
    cluster.commit(|state| {
        state.nodes.get_mut(node).ok_or_else(|| no_such("node", node, known.nodes.keys()))?.drained =
            !request.undo;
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
        let (pipeline, placement) = (state::pipeline(deployment), state::placement(deployment));
        let mut migrations = Vec::new();
        for operator in
            pipeline.operators.iter().filter(|operator| placement.get(&operator.name) == Some(node))
        {
            let target = candidates(
                &state,
                operator,
                neighbours(pipeline, &operator.name, &placement).chain(hosts(deployment)),
            )
            .next();
            let stays = pb::Migration {
                pipeline: name.clone(),
                operator: operator.name.clone(),
                from: node.clone(),
                ..Default::default()
            };
            match (anchor(operator), target) {
                (Some(reason), _) => {
                    drop(response.staying.insert(format!("{name}/{}", operator.name), reason))
                }
                (None, Some(to)) => migrations.push(pb::Migration { to: to.to_owned(), ..stays }),
                (None, None) => response.migrations.push(pb::Migration {
                    error: "no other node that it may run on is ready".into(),
                    ..stays
                }),
            }
        }
        if !migrations.is_empty() {
            let (trigger, reason) = (pb::Trigger::Drain.into(), format!("{node} is being drained"));
            let decision =
                pb::Decision { pipeline: name.clone(), trigger, reason, migrations, ..Default::default() };
            response.migrations.extend(migrate::carry_out(&cluster, claim, decision).await?.migrations);
        }
    }
    Ok(response)
}

/// For a node that will not return: its operators start elsewhere, from their copies if they have any.
async fn write_off(cluster: &Cluster, node: &str) -> Result<pb::DrainNodeResponse, Status> {
    failover::mark_lost(cluster, node, true)?;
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
            match anchor(operator) {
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
