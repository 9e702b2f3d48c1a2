//! Takes a node out of the fleet for good.

use std::{sync::Arc, time::Duration};

use tonic::Status;
use weir_control::{failover::relocation::evacuation, membership, placement::tie};
use weir_model::ids::NodeName;
use weir_proto::v1 as pb;

use super::drain;
use crate::{
    act::executor::Executor,
    cluster::{clock::unix_time, desired::no_such, services::Services},
};

const DETACH_WAIT: Duration = Duration::from_secs(5);

pub async fn remove(
    executor: Arc<Executor>,
    services: Services,
    request: pb::RemoveNodeRequest,
) -> Result<pb::RemoveNodeResponse, Status> {
    let (name, state) = (NodeName::of(&request.name), executor.desired.state());
    let is_invited = state.access.invitations.contains_key(name.as_str());
    match state.nodes.get(name) {
        None if !is_invited => return Err(no_such("node", name, state.nodes.keys())),
        Some(node) if !is_invited && !node.is_member() && !node.identity.removed => {
            return Err(Status::failed_precondition(format!(
                "{name} has never joined, and is only declared; take it out of the fleet's files, and apply them with --prune"
            )));
        }
        _ => {}
    }
    let mut migrations =
        if state.is_connected(name) && !request.force { empty(&executor, name).await? } else { Vec::new() };
    executor.desired.commit(|state| {
        membership::revoke(state, name, unix_time());
        Ok(())
    })?;
    tracing::info!("{name} is removed");
    executor.agents.dismiss(name);
    services.revoke(&executor.desired.state().access).await;
    executor
        .cluster()
        .until(&Default::default(), DETACH_WAIT, |state, _| (!state.is_connected(name)).then_some(()))
        .await;
    let replaced = drain::replace_all(&executor, name).await?;
    migrations.extend(replaced.migrations);
    Ok(pb::RemoveNodeResponse { migrations, staying: replaced.staying })
}

async fn empty(executor: &Arc<Executor>, name: &NodeName) -> Result<Vec<pb::Migration>, Status> {
    let refuse = |operator: String, why: String| {
        Status::failed_precondition(format!(
            "{name} is connected, and {operator} cannot leave it: {why}; change that pipeline, or pass --force to go on from its last copy"
        ))
    };
    let state = executor.desired.state();
    for (pipeline, deployment) in &state.deployments {
        if let Some((operator, why)) = evacuation(&state, deployment, name)
            .into_iter()
            .find_map(|(operator, _)| Some((operator, tie(&deployment.pipeline, operator, state.catalog)?)))
        {
            return Err(refuse(format!("{pipeline}/{}", operator.name), why));
        }
    }
    let drained =
        drain::drain(executor.clone(), pb::DrainNodeRequest { node: name.to_string(), ..Default::default() })
            .await?;
    let failed = drained.migrations.iter().find(|migration| !migration.error.is_empty());
    let failed =
        failed.map(|failed| (format!("{}/{}", failed.pipeline, failed.operator), failed.error.clone()));
    failed.or(drained.staying.into_iter().next()).map_or(Ok(drained.migrations), |(operator, why)| {
        Err(refuse(operator, format!("{why} (the node stays drained)")))
    })
}
