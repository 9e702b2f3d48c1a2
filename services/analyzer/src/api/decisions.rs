//! Handles the calls that read the record of decisions.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use tonic::Status;
use weir_control::explain;
use weir_mesh::Shutdown;
use weir_model::refusal;
use weir_proto::v1::{self as pb, decision_inputs::Occasion, interval_inputs::Planning};

use super::{actor::Actor, paging};
use crate::{
    cluster::{
        desired::DesiredState,
        journal::{Journal, no_such_decision},
    },
    store::Selection,
};

const CHANGES_AT_ONCE: u32 = 100;
const CHANGE: &str = "change:";

/// These parts are all that the calls about decisions need.
#[derive(Clone)]
pub struct DecisionLog {
    pub journal: Arc<Journal>,
    pub desired: Arc<DesiredState>,
    pub shutdown: Shutdown,
}

/// Returns a decision as lists show it, with a headline and without its scenario.
pub fn brief(mut decision: pb::Decision) -> pb::Decision {
    decision.plan.iter_mut().for_each(|plan| plan.scenario = None);
    pb::Decision { headline: explain::headline(&decision), ..decision }
}

fn is_visible(log: &DecisionLog, actor: &Actor, decision: &pb::Decision) -> bool {
    actor.rights.over_record(&log.desired.state(), &decision.team, &decision.pipeline.as_str().into())
}

/// A decision that the caller may not see is refused as if there were none.
pub fn find(log: &DecisionLog, actor: &Actor, id: u64) -> Result<pb::Decision, Status> {
    Some(log.journal.decision(id)?)
        .filter(|own| is_visible(log, actor, own))
        .ok_or_else(|| no_such_decision(id))
}

fn selection(log: &DecisionLog, actor: &Actor, pipeline: String, filter: i32) -> Result<Selection, Status> {
    let filter = filter
        .try_into()
        .map_err(|_| refusal::bad_field("filter", "this release does not have that `filter`"))?;
    let with_instances = log
        .desired
        .state()
        .definitions
        .get(&pipeline)
        .is_some_and(|found| found.pipeline().for_each.is_some());
    Ok(Selection { pipeline, with_instances, filter, teams: actor.rights.teams() })
}

pub fn list(
    log: &DecisionLog,
    actor: &Actor,
    request: pb::ListDecisionsRequest,
) -> Result<pb::ListDecisionsResponse, Status> {
    let pb::ListDecisionsRequest { pipeline, page_size, page_token, filter } = request;
    let before = if page_token.is_empty() { Ok(i64::MAX) } else { page_token.parse() };
    let (before, wanted) =
        (before.map_err(|_| paging::bad_token("page_token"))?, selection(log, actor, pipeline, filter)?);
    let size = paging::size(page_size);
    let (mut decisions, change) =
        log.journal.read(|store| Ok((store.decisions(&wanted, before, size + 1)?, store.last_change()?)))?;
    let more = decisions.len() > size as usize;
    decisions.truncate(size as usize);
    Ok(pb::ListDecisionsResponse {
        next_page_token: decisions
            .last()
            .filter(|_| more)
            .map(|last| last.id.to_string())
            .unwrap_or_default(),
        decisions: decisions.into_iter().filter(|own| is_visible(log, actor, own)).map(brief).collect(),
        resume_token: format!("{CHANGE}{change}"),
    })
}

pub fn get(
    log: &DecisionLog,
    actor: &Actor,
    pb::GetDecisionRequest { id, with_inputs }: pb::GetDecisionRequest,
) -> Result<pb::GetDecisionResponse, Status> {
    let stored = find(log, actor, id)?;
    if with_inputs && actor.is_limited() {
        let why =
            "a decision's inputs may describe other teams' pipelines, so a limited role may not read them";
        return Err(Status::permission_denied(why));
    }
    // A store that cannot be written may still be read.
    let _ = log.journal.gather_spans();
    let (spans, inputs) = log
        .journal
        .read(|store| Ok((store.spans(id)?, if with_inputs { store.inputs(id)? } else { None })))?;
    let scenario = match inputs.as_ref().and_then(|inputs| inputs.occasion.as_ref()) {
        Some(Occasion::Interval(pb::IntervalInputs {
            planning: Some(Planning::PlanRequest(request)),
            ..
        })) => request.scenario.clone(),
        _ => stored.plan.as_ref().filter(|_| with_inputs).and_then(|plan| plan.scenario.clone()),
    };
    let mut decision = brief(stored);
    decision.plan = decision.plan.map(|plan| pb::PlanRecord { scenario, ..plan });
    Ok(pb::GetDecisionResponse {
        explanation: Some(explain::tell(&decision)),
        decision: Some(decision),
        spans,
        inputs,
    })
}

/// Streams decisions as they change. It reads from the store, so a slow caller needs no queue.
pub fn watch(
    log: DecisionLog,
    actor: Actor,
    request: pb::WatchDecisionsRequest,
) -> Result<stream::BoxStream<'static, Result<pb::WatchDecisionsResponse, Status>>, Status> {
    let (wanted, latest) = (
        selection(&log, &actor, request.pipeline, request.filter)?,
        log.journal.read(|store| store.last_change())?,
    );
    let seen = match request.resume_token.as_str() {
        "" => Some(latest),
        token => token
            .strip_prefix(CHANGE)
            .and_then(|number| number.parse().ok())
            .filter(|seen| (0..=latest).contains(seen)),
    };
    let seen = seen.ok_or_else(|| paging::bad_token("resume_token"))?;
    let next = |(log, wanted, mut seen): (DecisionLog, Selection, i64)| async move {
        let mut changes = log.journal.watch();
        loop {
            let (changed, latest) = log.journal.read(|store| {
                Ok((store.changed_since(&wanted, seen, CHANGES_AT_ONCE)?, store.last_change()?))
            })?;
            if let Some(&(_, last)) = changed.last() {
                return Ok::<_, Status>(Some((changed, (log, wanted, last))));
            }
            seen = latest;
            let woken = log.shutdown.run_until_cancelled(changes.changed()).await;
            woken.and_then(Result::ok).ok_or_else(|| Status::unavailable("the analyzer is stopping"))?;
        }
    };
    let response = |(decision, change)| {
        Ok(pb::WatchDecisionsResponse {
            decision: Some(brief(decision)),
            resume_token: format!("{CHANGE}{change}"),
        })
    };
    let batches = stream::try_unfold((log.clone(), wanted, seen), next).map_ok(move |mut changed| {
        changed.retain(|(decision, _)| is_visible(&log, &actor, decision));
        changed
    });
    Ok(batches.map_ok(move |changed| stream::iter(changed).map(response)).try_flatten().boxed())
}
