//! Handles the calls that read the fleet and its pipelines.

use tonic::Status;
use weir_control::{
    explain,
    health::{assess, figures},
    placement::{scenario, topology::Topology},
};
use weir_model::ids::PipelineName;
use weir_proto::v1 as pb;

use super::{
    Api,
    actor::Actor,
    paging,
    status::{self, Scope, View},
};
use crate::{
    act::executor::Executor,
    cluster::{desired::no_such, services::BRIEF_WAIT},
};

async fn measure(api: &Api) -> Result<pb::Snapshot, String> {
    api.services.snapshot(BRIEF_WAIT).await
}

pub async fn status(
    api: &Api,
    actor: &Actor,
    request: pb::GetStatusRequest,
) -> Result<pb::GetStatusResponse, Status> {
    let (executor, name) = (&api.executor, PipelineName::of(&request.pipeline));
    let rollouts = executor.rollouts.fresh(executor.cluster()).await;
    let state = actor.rights.narrow(&executor.desired.state());
    let is_awaited = state.definitions.contains_key(&name.applied_as())
        && rollouts
            .by_name
            .get(&name.applied_as())
            .is_some_and(|own| own.instances.iter().any(|part| part.name == *name));
    if !name.is_empty()
        && !state.definitions.contains_key(name)
        && !state.deployments.contains_key(name)
        && !is_awaited
    {
        return Err(no_such("pipeline", name, state.names()));
    }
    let nodes = request.nearby.then(|| status::nearby(&state, name));
    let snapshot = match request.brief {
        true => executor.observations.snapshot(),
        false => api
            .services
            .snapshot_of(nodes.iter().flatten().copied(), BRIEF_WAIT)
            .await
            .unwrap_or_default()
            .into(),
    };
    let scope = Scope { pipeline: name.clone(), nodes, brief: request.brief };
    Ok(tokio::task::block_in_place(|| View::new(api, state.clone(), &snapshot).describe(&scope)))
}

pub async fn rollout(
    executor: &Executor,
    actor: &Actor,
    name: &PipelineName,
) -> Result<pb::GetRolloutResponse, Status> {
    if name.contains('@') {
        return Err(no_such(
            "pipeline",
            name,
            actor.rights.narrow(&executor.desired.state()).definitions.keys(),
        ));
    }
    executor.desired.definition(name)?;
    let rollout = executor.rollouts.fresh(executor.cluster()).await.by_name.get(name).cloned();
    let rollout = rollout.ok_or_else(|| {
        Status::unavailable(format!("`{name}` has only just been applied or deleted; try again"))
    })?;
    let (mut revisions, state) =
        (executor.desired.definition(name)?.revisions.clone(), executor.desired.state());
    // Earlier revisions may have been another team's.
    revisions.retain(|own| actor.rights.over_record(&state, &weir_control::state::written(own).team, name));
    Ok(pb::GetRolloutResponse { rollout: Some(rollout), revisions })
}

pub async fn nodes(
    api: &Api,
    actor: &Actor,
    request: pb::ListNodesRequest,
) -> Result<pb::ListNodesResponse, Status> {
    let snapshot = measure(api).await.unwrap_or_default();
    let view = View::new(api, actor.rights.narrow(&api.executor.desired.state()), &snapshot);
    let (nodes, next_page_token) =
        paging::by_name(&view.state.nodes, request.page_size, &request.page_token, |name, node| {
            view.node(name, node)
        })?;
    Ok(pb::ListNodesResponse { nodes, next_page_token })
}

pub async fn pipelines(
    api: &Api,
    actor: &Actor,
    request: pb::ListPipelinesRequest,
) -> Result<pb::ListPipelinesResponse, Status> {
    let snapshot = measure(api).await.unwrap_or_default();
    let view = View::new(api, actor.rights.narrow(&api.executor.desired.state()), &snapshot);
    let (pipelines, next_page_token) =
        paging::by_name(&view.state.deployments, request.page_size, &request.page_token, |_, deployment| {
            view.pipeline(deployment)
        })?;
    Ok(pb::ListPipelinesResponse { pipelines, next_page_token })
}

pub async fn explain(api: &Api, pipeline: String) -> Result<pb::ExplainPipelineResponse, Status> {
    let deployment = api.executor.desired.deployment(PipelineName::of(&pipeline))?;
    let (snapshot, model) = tokio::join!(
        api.services.snapshot_of(deployment.hosts(), BRIEF_WAIT),
        api.services.model(pb::GetModelRequest { pipeline, ..Default::default() })
    );
    let mut response = pb::ExplainPipelineResponse::default();
    let breakdown = snapshot.and_then(|snapshot| {
        response.figures = figures::measure(&api.executor.desired.state(), &deployment, &snapshot);
        Ok(explain::breakdown(&deployment, &assess(&deployment, &snapshot)?, &snapshot.links))
    });
    match breakdown {
        Ok(breakdown) => response.latency = Some(breakdown),
        Err(why) => response.warnings.push(format!("its latency is unknown, since {why}")),
    }
    match model {
        Ok(model) => response.tuner = Some(pb::TunerModel { replay: Default::default(), ..model }),
        Err(status) => {
            response.warnings.push(format!("there is no tuner's model: {}", weir_mesh::describe(&status)))
        }
    }
    Ok(response)
}

fn period(seconds: f64) -> Result<std::time::Duration, Status> {
    let period = std::time::Duration::try_from_secs_f64(seconds).ok().filter(|own| !own.is_zero());
    period.ok_or_else(|| weir_model::refusal::bad_field("since_seconds", "the period must be above 0"))
}

pub fn history(api: &Api, request: pb::GetHistoryRequest) -> Result<pb::GetHistoryResponse, Status> {
    let deployment = api.executor.desired.deployment(PipelineName::of(&request.pipeline))?;
    api.executor.history.get(&deployment.uid, request.since_seconds.map(period).transpose()?)
}

pub fn savings(
    api: &Api,
    actor: &Actor,
    request: pb::GetSavingsRequest,
) -> Result<pb::GetSavingsResponse, Status> {
    let (name, state) =
        (PipelineName::of(&request.pipeline), actor.rights.narrow(&api.executor.desired.state()));
    let mut savings =
        api.executor.ledger.savings(name, period(request.since_seconds.unwrap_or(86_400.0))?)?;
    if actor.is_limited() {
        savings.pipelines.retain(|own| state.deployments.contains_key(&own.pipeline));
        savings.total = Some(weir_control::savings::total(&savings.pipelines));
    }
    match savings.pipelines.is_empty() && !name.is_empty() && !state.names().contains(name) {
        true => Err(no_such("pipeline", name, state.names())),
        false => Ok(savings),
    }
}

pub async fn scenario(
    api: &Api,
    actor: &Actor,
    pipeline: &PipelineName,
) -> Result<pb::GetScenarioResponse, Status> {
    if pipeline.is_empty() && actor.is_limited() {
        return Err(Status::permission_denied(
            "a role that is limited to teams or sites has to name a pipeline",
        ));
    }
    actor.reach(pb::Right::Viewer, &api.executor.desired.state(), pipeline)?;
    let only = (!pipeline.is_empty()).then(|| api.executor.desired.deployment(pipeline)).transpose()?;
    let snapshot = api.services.snapshot(api.services.deadline()).await.map_err(Status::unavailable)?;
    let state = api.executor.desired.state();
    let topology = Topology::of(&state, &snapshot, api.executor.ledger.overheads());
    let (scenario, warnings) = match only {
        None => scenario::whole(&topology, &snapshot),
        Some(deployment) => assess(&deployment, &snapshot)
            .and_then(|_| scenario::build(&topology, &deployment))
            .map(|scenario| (scenario, Vec::new()))
            .map_err(|why| Status::failed_precondition(format!("`{pipeline}` is not measured: {why}")))?,
    };
    Ok(pb::GetScenarioResponse { scenario: Some(scenario), warnings })
}
