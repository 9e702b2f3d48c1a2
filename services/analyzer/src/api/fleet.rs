//! The calls that read the fleet and its pipelines.

use tonic::Status;
use weir_proto::v1 as pb;

use super::{Api, paging};
use crate::{
    decide::{figures, health::assess, scenario},
    explain,
    services::BRIEF_WAIT,
    status::View,
};

async fn measure(api: &Api) -> Result<pb::Snapshot, String> {
    api.services.snapshot(&api.cluster, BRIEF_WAIT).await
}

pub async fn status(
    api: &Api,
    pb::GetStatusRequest { pipeline }: pb::GetStatusRequest,
) -> Result<pb::GetStatusResponse, Status> {
    if !pipeline.is_empty() {
        api.cluster.deployment(&pipeline)?;
    }
    let snapshot = measure(api).await.unwrap_or_default();
    Ok(View::new(&api.cluster, &snapshot).describe(&pipeline))
}

pub async fn nodes(api: &Api, request: pb::ListNodesRequest) -> Result<pb::ListNodesResponse, Status> {
    let snapshot = measure(api).await.unwrap_or_default();
    let view = View::new(&api.cluster, &snapshot);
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
    let view = View::new(&api.cluster, &snapshot);
    let (pipelines, next_page_token) =
        paging::by_name(&view.state.deployments, request.page_size, &request.page_token, |_, deployment| {
            view.pipeline(deployment)
        })?;
    Ok(pb::ListPipelinesResponse { pipelines, next_page_token })
}

pub async fn explain(api: &Api, pipeline: String) -> Result<pb::ExplainPipelineResponse, Status> {
    let deployment = api.cluster.deployment(&pipeline)?;
    let (snapshot, model) = tokio::join!(
        measure(api),
        api.services.model(pb::GetModelRequest { pipeline, ..Default::default() })
    );
    let mut response = pb::ExplainPipelineResponse::default();
    let breakdown = snapshot.and_then(|snapshot| {
        response.figures = figures::measure(&api.cluster.state(), &deployment, &snapshot);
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

pub fn history(api: &Api, pipeline: &str) -> Result<pb::GetHistoryResponse, Status> {
    let deployment = api.cluster.deployment(pipeline)?;
    let points = api.cluster.history.lock().points(&deployment.uid);
    Ok(pb::GetHistoryResponse { points, interval_seconds: api.services.interval.as_secs_f64() })
}

pub async fn scenario(api: &Api, pipeline: &str) -> Result<pb::GetScenarioResponse, Status> {
    let only = (!pipeline.is_empty()).then(|| api.cluster.deployment(pipeline)).transpose()?;
    let snapshot =
        api.services.snapshot(&api.cluster, api.services.deadline()).await.map_err(Status::unavailable)?;
    let (state, fleet) = (api.cluster.state(), api.cluster.fleet.as_ref());
    let (scenario, warnings) = match only {
        None => scenario::whole(&state, fleet, &snapshot),
        Some(deployment) => assess(&deployment, &snapshot)
            .and_then(|health| scenario::build(&state, fleet, &snapshot, &deployment, health.metrics))
            .map(|scenario| (scenario, Vec::new()))
            .map_err(|why| Status::failed_precondition(format!("`{pipeline}` is not measured: {why}")))?,
    };
    Ok(pb::GetScenarioResponse { scenario: Some(scenario), warnings })
}
