//! Makes a recorded decision again, from its inputs alone.

use anyhow::{Context, anyhow};
use prost::Message;
use weir_model::{catalog::Catalog, ids::NodeName};
use weir_proto::v1::{self as pb, decision_inputs::Occasion, interval_inputs::Planning};

use super::{
    NoMoveReason,
    pipeline_round::{PipelineMemory, PipelineRound},
    review,
};
use crate::{failover::relocation, state::Deployment};

/// These are the kinds of operators and the tuner's and the planner's logic, which this crate does not link.
pub struct ReplayBackends<'a> {
    pub catalog: &'static dyn Catalog,
    /// This function takes the `replay` bytes of a tuner model.
    pub tune: &'a dyn Fn(&[u8]) -> anyhow::Result<pb::TuneResponse>,
    pub plan: &'a dyn Fn(&pb::PlanRequest) -> anyhow::Result<pb::PlanResponse>,
}

/// Makes the decision again. Returns `None` if this time there is nothing to record.
pub fn replay(
    inputs: &pb::DecisionInputs,
    backends: &ReplayBackends,
) -> anyhow::Result<Option<pb::Decision>> {
    let unknown = "its inputs are of a kind that this release does not know; upgrade Weir";
    let deployment = &Deployment::from(inputs.deployment.clone().context(unknown)?);
    match inputs.occasion.as_ref().context(unknown)? {
        Occasion::Interval(interval) => replay_interval(deployment, interval, backends),
        Occasion::Review(review) => Ok(review::undo(deployment, review)),
        Occasion::Relocation(inputs) => {
            let state = relocation::recall(inputs, deployment, backends.catalog);
            Ok(relocation::decide(&state, deployment, inputs.cause.as_ref().context(unknown)?))
        }
    }
}

fn replay_interval(
    deployment: &Deployment,
    inputs: &pb::IntervalInputs,
    backends: &ReplayBackends,
) -> anyhow::Result<Option<pb::Decision>> {
    let mut memory = PipelineMemory::decode(inputs.memory.clone()).context("the loop's memory is damaged")?;
    let snapshot = pb::Snapshot { pipelines: inputs.metrics.iter().cloned().collect(), ..Default::default() };
    let snapshot = if inputs.monitor_error.is_empty() { Ok(&snapshot) } else { Err(&inputs.monitor_error) };
    let mut case = PipelineRound::open(deployment, snapshot, &mut memory);
    let tuned = match &*inputs.tuner_replay {
        [] => inputs.tuned.clone().unwrap_or_default(),
        recorded => (backends.tune)(recorded).context("the tuner's part cannot be replayed")?,
    };
    let on_limits = case.limits(&tuned, &inputs.crowded.iter().map(NodeName::of).cloned().collect());
    if !inputs.concluded {
        return Ok(on_limits);
    }
    case.inputs.rooms.clone_from(&inputs.rooms);
    (case.inputs.unprobed, case.inputs.joint) = (inputs.unprobed.clone(), inputs.joint.clone());
    let planned = match (case.may_plan(backends.catalog), inputs.planning.clone()) {
        (_, Some(Planning::Unavailable(why))) => Err(NoMoveReason::Unavailable(why)),
        (Err(hold), _) => Err(hold),
        (Ok(_), Some(Planning::Unmeasured(what))) => Err(NoMoveReason::Unknown(what)),

        (Ok(_), Some(Planning::PlanRequest(request))) => {
            let plan = (backends.plan)(&request).context("the planner's part cannot be replayed")?;
            Ok((request, plan))
        }
        (Ok(_), None) if inputs.joint.is_some() => Err(NoMoveReason::Watching),
        (Ok(_), None) => {
            return Err(anyhow!("this release would ask the planner, and no scenario was recorded"));
        }
    };
    Ok(case.conclude(planned))
}

/// Returns what was decided, without how it went, what it was compared with, or where it is stored.
pub fn answer(decision: &pb::Decision) -> pb::Decision {
    let pb::Decision {
        pipeline, trigger, reason, limits, migrations, plan, shedding, finding, undoes, ..
    } = decision.clone();
    let chosen = |pb::Migration { pipeline, operator, from, to, .. }| pb::Migration {
        pipeline,
        operator,
        from,
        to,
        ..Default::default()
    };
    pb::Decision {
        pipeline,
        trigger,
        reason,
        limits,
        migrations: migrations.into_iter().map(chosen).collect(),
        replicas: decision
            .replicas
            .clone()
            .map(|change| pb::ReplicaChange { error: String::new(), ..change }),
        plan: plan.map(|plan| pb::PlanRecord { scenario: None, ..plan }),
        shedding,
        finding,
        undoes,
        ..Default::default()
    }
}
