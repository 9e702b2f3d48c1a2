//! Empties a pipeline, so that streams can be removed without the events on them.

use std::time::Duration;

use tokio::time::Instant;
use tonic::Status;
use weir_control::state::{Deployment, State};
use weir_model::{
    ids::{OperatorName, PipelineName},
    pipeline::validate,
};

use crate::cluster::{
    Cluster,
    agents::{Statuses, operator_status},
    desired::DesiredState,
};

const EMPTY_WAIT: Duration = Duration::from_secs(120);

/// Stores the quiesce round, and returns the generation that has it.
fn set_round(desired: &DesiredState, pipeline: &PipelineName, round: u32) -> Result<u64, Status> {
    desired.commit(|state| {
        state.deployment_mut(pipeline).into_iter().for_each(|deployment| deployment.quiesce_round = round);
        Ok(state.generation)
    })
}

/// Pauses the sources and waits until nothing is on its way. Call [`resume`] whatever this returns.
///
/// An operator is idle for good only if it says so after all that feed it have, so each depth of
/// the graph is asked in a round of its own.
pub async fn empty(cluster: Cluster<'_>, deployment: &Deployment) -> Result<(), Status> {
    let (pipeline, deadline) = (&*deployment.pipeline, Instant::now() + EMPTY_WAIT);
    let graph = validate(pipeline, cluster.desired.state().catalog)?.graph;
    let mut depths = vec![0; graph.names.len()];
    for &operator in &graph.order {
        depths[operator] =
            1 + graph.upstream(operator).map(|upstream| depths[upstream]).max().unwrap_or_default();
    }
    for round in 1..=depths.iter().copied().max().unwrap_or_default() {
        let generation = set_round(cluster.desired, &deployment.name, round)?;
        let busy = |statuses: &Statuses| {
            let asked = graph.names.iter().zip(&depths).filter(|(_, depth)| **depth == round);
            asked.map(|(name, _)| OperatorName::of(name)).find(|name| {
                let status = deployment
                    .operators
                    .get(*name)
                    .and_then(|owner| operator_status(statuses, &owner.node, &deployment.uid, name));
                !status.is_some_and(|status| status.idle && status.generation >= generation)
            })
        };
        let idle = |_: &State, statuses: &Statuses| busy(statuses).is_none().then_some(());
        let wait = cluster.until(&deployment.name, deadline.saturating_duration_since(Instant::now()), idle);
        if cluster.shutdown.run_until_cancelled(wait).await.flatten().is_none() {
            let name = busy(&cluster.agents.statuses()).cloned().unwrap_or_default();
            let fix = "try again, or delete the pipeline and lose them";
            return Err(Status::failed_precondition(format!(
                "`{name}` still has events that this change would drop, so nothing was changed; {fix}"
            )));
        }
    }
    Ok(())
}

pub fn resume(cluster: Cluster<'_>, pipeline: &PipelineName) -> Result<(), Status> {
    let pipeline = pipeline.to_owned();
    cluster.desired.insist(move |desired| set_round(desired, &pipeline, 0)).map(drop)
}
