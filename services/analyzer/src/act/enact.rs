//! Carries out a decision of the control loop's, or advice that was approved.

use std::time::SystemTime;

use tonic::Status;
use tracing::Span;
use weir_control::policy::{review, round};
use weir_mesh::telemetry;
use weir_model::ids::PipelineName;
use weir_proto::v1::{self as pb, Outcome};

use super::migrate;
use crate::{act::executor::Executor, cluster::locks::PipelineLock};

/// Stores the limits and shedding of these decisions in one commit. Each comes with its span, and stays in
/// progress only if it has moves to make.
pub fn settings<'a>(
    executor: &Executor,
    decisions: impl IntoIterator<Item = (&'a mut pb::Decision, &'a Span)>,
) {
    let has_settings = |(decision, _): &(&mut pb::Decision, &Span)| {
        decision.outcome() == Outcome::InProgress
            && !(decision.limits.is_empty() && decision.shedding.is_none())
    };
    let decisions: Vec<_> = decisions.into_iter().filter(has_settings).collect();
    if decisions.is_empty() {
        return;
    }
    let stored = executor.desired.commit_decided(|state, drafts| {
        let store = |(decision, span): &(&mut pb::Decision, &Span)| {
            let current = state
                .deployment_mut(PipelineName::of(&decision.pipeline))
                .filter(|current| current.uid == decision.uid)?;
            round::enact(current, decision);
            current.traceparent = span.in_scope(telemetry::traceparent);
            drafts.push(pb::Decision {
                outcome: Outcome::Done.into(),
                migrations: Vec::new(),
                replicas: None,
                ..pb::Decision::clone(decision)
            });
            Some(drafts.len() - 1)
        };
        Ok(decisions.iter().map(store).collect::<Vec<_>>())
    });
    for (index, (decision, _)) in decisions.into_iter().enumerate() {
        let id = stored.as_ref().ok().and_then(|(drafts, ids)| Some(ids[drafts[index]?]));
        let is_stored = id.inspect(|id| decision.id = *id).is_some();
        if !is_stored || !review::moves_state(decision) {
            decision.set_outcome(if is_stored { Outcome::Done } else { Outcome::Failed });
        }
    }
}

/// Makes a decision's moves, records it, and returns it with their outcomes.
pub async fn moves(
    executor: &Executor,
    lock: PipelineLock<'_>,
    decision: pb::Decision,
    inputs: Option<pb::DecisionInputs>,
) -> Result<pb::Decision, Status> {
    if decision.replicas.is_some() {
        return super::rescale::carry_out(executor, lock, decision, inputs).await;
    }
    if decision.undoes > 0 {
        executor.desired.commit(|state| {
            let deployment = state.deployment_mut(PipelineName::of(&decision.pipeline));
            Ok(deployment.map(|deployment| review::avoid(deployment, &decision, SystemTime::now())))
        })?;
    }
    let decision = migrate::carry_out(executor, lock, decision, inputs).await?;
    if decision.undoes > 0 && review::changed_something(&decision) {
        executor.journal.amend(decision.undoes, |undone| undone.undone_by = decision.id)?;
    }
    Ok(decision)
}
