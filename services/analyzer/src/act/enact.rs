//! Carries out a decision of the control loop's, or advice that was approved.

use std::time::SystemTime;

use tonic::Status;
use weir_proto::v1::{self as pb, Outcome};

use super::migrate;
use crate::{
    cluster::{Claim, Cluster},
    decide::{review, round},
};

/// Stores all but its moves. It stays in progress only if it has those to make.
pub fn settings(cluster: &Cluster, decision: &mut pb::Decision) {
    if decision.outcome() != Outcome::InProgress
        || (decision.limits.is_empty() && decision.shedding.is_none())
    {
        return;
    }
    let stored = cluster.commit(|state| {
        let current = state.deployment_mut(&decision.pipeline).filter(|current| current.uid == decision.uid);
        current
            .map(|current| round::enact(current, decision))
            .ok_or_else(|| Status::aborted("the pipeline was deleted"))
    });
    if stored.is_err() || decision.migrations.is_empty() {
        decision.set_outcome(if stored.is_ok() { Outcome::Done } else { Outcome::Failed });
    }
}

/// Makes its moves, records it, and returns it with their outcomes.
pub async fn moves(
    cluster: &Cluster,
    claim: Claim<'_>,
    decision: pb::Decision,
    inputs: Option<pb::DecisionInputs>,
) -> Result<pb::Decision, Status> {
    if decision.undoes > 0 {
        cluster.commit(|state| {
            let deployment = state.deployment_mut(&decision.pipeline);
            Ok(deployment.map(|deployment| review::avoid(deployment, &decision, SystemTime::now())))
        })?;
    }
    let decision = migrate::carry_out(cluster, claim, decision, inputs).await?;
    if decision.undoes > 0 && review::changed_something(&decision) {
        cluster.amend(decision.undoes, |undone| undone.undone_by = decision.id)?;
    }
    Ok(decision)
}
