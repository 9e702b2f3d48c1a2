//! Sees to the moves and rescales that nobody runs: those that an earlier run of the analyzer began, that a restored
//! store has learned of, or that took too long for their caller.

use std::{sync::Arc, time::Duration};

use tonic::Status;
use weir_control::{
    rollout::update,
    state::{Deployment, Ownership, State},
};
use weir_model::{
    ids::{NodeName, PipelineName},
    pipeline::replicas,
};
use weir_proto::v1 as pb;

use super::{engines, executor::Executor, rescale, transfer::Transfer};
use crate::cluster::agents::Statuses;

/// A decision whose moves have not ended after this long is recorded as failed. The moves go on.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

pub fn advance(executor: &Executor, deployment: &Deployment) {
    for (operator, pending) in deployment.moves().filter(|_| !deployment.has_engine()) {
        if let Some(_running) = executor.claim(&deployment.uid, operator) {
            Transfer::of(deployment, operator, &pending.from, &pending.to).advance(executor.cluster());
        }
    }
    if replicas::rescale(&deployment.pipeline).is_some()
        && let Some(_running) = executor.claim(&deployment.uid, "")
    {
        rescale::advance(executor.cluster(), &deployment.name);
    }
}

/// Runs at start. It resumes paused sources, and undoes the updates that were not confirmed and the moves that had not
/// begun. The decisions behind the others are recorded as those end.
pub fn recover(executor: &Arc<Executor>) -> Result<(), Status> {
    executor.desired.commit(|state| {
        for deployment in state.deployments_mut().filter(|own| !own.has_engine()).map(Arc::make_mut) {
            deployment.quiesce_round = 0;
            update::take_back(deployment);
            deployment.operators.values_mut().for_each(Ownership::drop_unbegun_move);
        }
        Ok(())
    })?;
    let state = executor.desired.state();
    for mut decision in executor.journal.read(|store| store.decisions_in_progress())? {
        let shared = executor.clone();
        match state.deployments.get(&decision.pipeline).filter(|own| own.is_moving()).cloned() {
            Some(asked) if asked.has_engine() => {
                drop(executor.tasks.spawn(async move { engines::finish(&shared, Ok(asked), decision).await }))
            }
            Some(_) => drop(executor.tasks.spawn(async move {
                let at_rest = |state: &State, _: &Statuses| {
                    state.deployments.get(&decision.pipeline).is_none_or(|own| !own.is_moving()).then_some(())
                };
                shared
                    .shutdown
                    .run_until_cancelled(shared.cluster().until(
                        PipelineName::of(&decision.pipeline),
                        LONGEST_WAIT,
                        at_rest,
                    ))
                    .await?;
                conclude(&shared.desired.state(), &mut decision);
                shared.journal.record(&mut decision, None).ok()
            })),
            None => {
                conclude(&state, &mut decision);
                executor.journal.record(&mut decision, None)?;
            }
        }
    }
    Ok(())
}

fn conclude(state: &State, decision: &mut pb::Decision) {
    let deployment = state.deployments.get(&decision.pipeline);
    let owners = deployment.map(|own| own.placement()).unwrap_or_default();
    let unmoved =
        decision.migrations.iter_mut().filter(|own| owners.get(&own.operator) != Some(NodeName::of(&own.to)));
    let unscaled = decision.replicas.iter_mut().filter(|change| {
        deployment
            .is_none_or(|own| replicas::count(&own.pipeline, &change.operator) as usize != change.nodes.len())
    });
    decision.outcome = pb::Outcome::Done.into();
    for error in unmoved.map(|own| &mut own.error).chain(unscaled.map(|own| &mut own.error)) {
        *error = "the analyzer restarted; the move was undone".to_owned();
        decision.outcome = pb::Outcome::Failed.into();
    }
}
