//! Empties a node of the operators that can leave it.

use std::sync::Arc;

use tonic::Status;
use weir_proto::v1 as pb;

use super::{apply::claim_at_rest, migrate};
use crate::{
    cluster::{Cluster, no_such},
    decide::placement::{anchor, choose, neighbours},
    state::{self, hosts},
};

/// Each operator goes beside a neighbour if it can. The control loop improves on that later.
pub async fn drain(
    cluster: Arc<Cluster>,
    request: pb::DrainNodeRequest,
) -> Result<pb::DrainNodeResponse, Status> {
    let (node, known) = (&request.node, cluster.state());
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
            let target = choose(
                &state,
                operator,
                neighbours(pipeline, &operator.name, &placement).chain(hosts(deployment)),
            );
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
