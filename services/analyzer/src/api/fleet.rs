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
    Api, paging,
    status::{self, Scope, View},
};
use crate::{
    act::executor::Executor,
    cluster::{desired::no_such, services::BRIEF_WAIT},
};

async fn measure(api: &Api) -> Result<pb::Snapshot, String> {
    api.services.snapshot(BRIEF_WAIT).await
}

pub async fn status(api: &Api, request: pb::GetStatusRequest) -> Result<pb::GetStatusResponse, Status> {
    let (executor, name) = (&api.executor, PipelineName::of(&request.pipeline));
    let (rollouts, state) = (executor.rollouts.fresh(executor.cluster()).await, executor.desired.state());
    let is_awaited = rollouts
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
    Ok(View::new(api, &snapshot).describe(&scope))
}

pub async fn rollout(executor: &Executor, name: &PipelineName) -> Result<pb::GetRolloutResponse, Status> {
    executor.desired.definition(name)?;
    let rollout = executor.rollouts.fresh(executor.cluster()).await.by_name.get(name).cloned();
    let rollout = rollout.ok_or_else(|| {
        Status::unavailable(format!("`{name}` has only just been applied or deleted; try again"))
    })?;
    Ok(pb::GetRolloutResponse {
        rollout: Some(rollout),
        revisions: executor.desired.definition(name)?.revisions.clone(),
    })
}

pub async fn nodes(api: &Api, request: pb::ListNodesRequest) -> Result<pb::ListNodesResponse, Status> {
    let snapshot = measure(api).await.unwrap_or_default();
    let view = View::new(api, &snapshot);
    let (nodes, next_page_token) =
        paging::by_name(&view.state.nodes, request.page_size, &request.page_token, |name, node| {
            view.node(name, node)
        })?;
    Ok(pb::ListNodesResponse { nodes, next_page_token })
}

pub async fn pipelines(
    api: &Api,
    request: pb::ListPipelinesRequest,
) -> Result<pb::ListPipelinesResponse, Status> {
    let snapshot = measure(api).await.unwrap_or_default();
    let view = View::new(api, &snapshot);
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

pub fn history(api: &Api, pipeline: &PipelineName) -> Result<pb::GetHistoryResponse, Status> {
    let deployment = api.executor.desired.deployment(pipeline)?;
    let points = api.executor.observations.points(&deployment.uid);
    Ok(pb::GetHistoryResponse { points, interval_seconds: api.services.interval.as_secs_f64() })
}

pub async fn scenario(api: &Api, pipeline: &PipelineName) -> Result<pb::GetScenarioResponse, Status> {
    let only = (!pipeline.is_empty()).then(|| api.executor.desired.deployment(pipeline)).transpose()?;
    let snapshot = api.services.snapshot(api.services.deadline()).await.map_err(Status::unavailable)?;
    let state = api.executor.desired.state();
    let (scenario, warnings) = match only {
        None => scenario::whole(&state, &snapshot),
        Some(deployment) => assess(&deployment, &snapshot)
            .and_then(|health| scenario::build(&Topology::of(&state, &snapshot), &deployment, health.metrics))
            .map(|scenario| (scenario, Vec::new()))
            .map_err(|why| Status::failed_precondition(format!("`{pipeline}` is not measured: {why}")))?,
    };
    Ok(pb::GetScenarioResponse { scenario: Some(scenario), warnings })
}
