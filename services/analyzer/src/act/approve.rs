//! Carries out advice, if it still holds.

use std::sync::Arc;

use tonic::Status;
use weir_control::{
    health::figures,
    policy::{review::changed_something, staleness},
};
use weir_model::{ids::PipelineName, refusal::not_now};
use weir_proto::v1::{self as pb, Outcome};

use super::enact;
use crate::{act::executor::Executor, cluster::services::Services};

pub async fn approve(executor: Arc<Executor>, services: Services, id: u64) -> Result<pb::Decision, Status> {
    let lock = executor.lock(PipelineName::of(&executor.journal.decision(id)?.pipeline)).await?;
    // The decision is read again, since another approval may have had the lock first.
    let advice = executor.journal.decision(id)?;
    let refuse = |kind, why: String| {
        not_now(kind, &id.to_string(), format!("decision {id} {why}; nothing was changed"))
    };
    if advice.outcome() != Outcome::Advised {
        return Err(refuse("NOT_ADVICE", "is not advice".to_owned()));
    }
    if advice.approved_by > 0 {
        return Err(refuse(
            "APPROVED",
            format!("has been carried out already, as decision {}", advice.approved_by),
        ));
    }
    let snapshot = services.snapshot(services.deadline()).await;
    let snapshot = snapshot
        .map_err(|why| Status::unavailable(format!("decision {id} cannot be checked, since {why}")))?;
    let (state, tuned) = (executor.desired.state(), executor.observations.tuned());
    staleness::check(&advice, &state, &snapshot, (&tuned, executor.ledger.overheads()))
        .map_err(|why| refuse("STALE", format!("is stale: {why}")))?;

    let mut decision = pb::Decision {
        id: 0,
        time: None,
        trigger: pb::Trigger::Approval.into(),
        outcome: Outcome::InProgress.into(),
        reason: format!("a user approved decision {id}; {}", advice.reason),
        approves: id,
        observed: figures::measure(
            &state,
            &*executor.desired.deployment(PipelineName::of(&advice.pipeline))?,
            &snapshot,
        ),
        ..advice
    };
    enact::settings(&executor, [(&mut decision, &tracing::Span::current())]);
    if decision.outcome() == Outcome::InProgress {
        decision = enact::moves(&executor, lock, decision, None).await?;
    } else {
        executor.journal.record(&mut decision, None)?;
    }
    if changed_something(&decision) {
        executor.journal.amend(id, |advice| advice.approved_by = decision.id)?;
    }
    let errors = decision
        .migrations
        .iter()
        .map(|own| &own.error)
        .chain(decision.replicas.iter().map(|own| &own.error));
    match errors.into_iter().find(|error| !error.is_empty()) {
        Some(error) => Err(Status::aborted(error.clone())),
        None if decision.outcome() == Outcome::Failed => {
            Err(Status::aborted("the change could not be stored"))
        }
        None => Ok(decision),
    }
}
