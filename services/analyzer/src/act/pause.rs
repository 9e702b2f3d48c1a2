//! Holds a pipeline's sources, or lets them go on.

use std::{collections::BTreeSet, sync::Arc};

use tonic::Status;
use weir_control::{assignment::pause, state::State};
use weir_model::ids::{NodeName, PipelineName};
use weir_proto::v1 as pb;

use super::executor::Executor;
use crate::cluster::agents::{ANSWER_WAIT, Statuses};

pub async fn set(
    executor: Arc<Executor>,
    request: pb::PausePipelineRequest,
) -> Result<pb::PausePipelineResponse, Status> {
    let (name, paused, known) =
        (PipelineName::of(&request.pipeline), !request.resume, executor.desired.state());
    if !known.definitions.contains_key(name) {
        executor.desired.deployment(name)?;
    }
    for part in known.parts(name).filter(|_| paused) {
        if part.has_engine() {
            return Err(Status::failed_precondition(format!(
                "the sources of `{name}` are in its engine, so pause them there"
            )));
        }
        if let Some(node) =
            part.hosts().into_iter().find(|node| known.nodes.get(*node).is_some_and(|own| own.is_outdated()))
        {
            return Err(Status::failed_precondition(format!(
                "the agent on {node} is too old for that; upgrade it"
            )));
        }
    }
    let changed = known.parts(name).any(|part| part.paused != paused);
    executor.desired.commit(|state| pause::set(state, name, paused).map_err(Status::failed_precondition))?;

    let state = executor.desired.state();
    let mut statuses = executor.agents.watch_statuses();
    let _ = tokio::time::timeout(
        ANSWER_WAIT,
        statuses.wait_for(|statuses| {
            pending(&state, name, statuses).iter().all(|node| !state.is_connected(node))
        }),
    )
    .await;
    let pending_nodes =
        pending(&state, name, &executor.agents.statuses()).iter().map(ToString::to_string).collect();
    Ok(pb::PausePipelineResponse { changed, pending_nodes })
}

/// Returns the nodes with an operator that has yet to act on its deployment as it is in `state`.
fn pending<'a>(state: &'a State, name: &PipelineName, statuses: &Statuses) -> BTreeSet<&'a NodeName> {
    let owners = state
        .parts(name)
        .flat_map(|part| part.operators.iter().map(move |(operator, owner)| (part, operator, &owner.node)));
    let behind = owners.filter(|(part, operator, node)| {
        let status =
            statuses.get(*node).and_then(|own| own.workers.get(&part.uid)?.operators.get(operator.as_str()));
        status.is_none_or(|status| status.generation < part.generation)
    });
    behind.map(|(.., node)| node).collect()
}
