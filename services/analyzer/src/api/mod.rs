//! Serves the analyzer's gRPC services, its dashboard and its metrics.

pub mod agents;
pub mod dashboard;
pub mod decisions;
pub mod enrolment;
mod fleet;
pub mod metrics;
mod paging;
pub mod status;
pub mod tail;

use std::{path::PathBuf, sync::Arc};

use enrolment::CertificateIssuer;
use futures_util::{StreamExt, stream::BoxStream};
use tonic::{Request, Response, Status};
use weir_mesh::file_store::pieces;
use weir_model::{
    ids::{OperatorName, PipelineName},
    refusal,
};
use weir_proto::v1::{self as pb, analyzer_service_server::AnalyzerService};

use crate::{
    act::{apply, approve, drain, executor::Executor, migrate, remove},
    api::{decisions::DecisionLog, tail::TailSessions},
    cluster::services::Services,
    store::backup,
};

#[derive(Clone)]
pub struct Api {
    pub executor: Arc<Executor>,
    pub services: Services,
    pub decisions: DecisionLog,
    pub tails: Arc<TailSessions>,
    pub data_dir: PathBuf,
    pub issuer: Option<Arc<CertificateIssuer>>,
}

/// Refuses a request with an empty field. Each pair is a field's name and its value.
fn require<const N: usize>(fields: [(&str, &str); N]) -> Result<(), Status> {
    let missing = fields.into_iter().find(|(_, value)| value.is_empty());
    missing.map_or(Ok(()), |(field, _)| Err(refusal::bad_field(field, format!("`{field}` is missing"))))
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl AnalyzerService for Api {
    type TailEventsStream = BoxStream<'static, Result<pb::TailEventsResponse, Status>>;
    type GetLogsStream = BoxStream<'static, Result<pb::GetLogsResponse, Status>>;
    type GetBackupStream = BoxStream<'static, Result<pb::GetBackupResponse, Status>>;
    type WatchDecisionsStream = BoxStream<'static, Result<pb::WatchDecisionsResponse, Status>>;

    async fn get_backup(&self, _: Request<pb::GetBackupRequest>) -> Reply<Self::GetBackupStream> {
        let data_dir = self.data_dir.clone();
        let made = tokio::task::spawn_blocking(move || backup::make(&data_dir))
            .await
            .unwrap_or_else(|error| Err(error.into()));
        let file =
            made.map_err(|error| Status::internal(format!("the analyzer cannot make a backup: {error:#}")))?;
        Ok(Response::new(pieces(file.into()).map(|data| Ok(pb::GetBackupResponse { data: data? })).boxed()))
    }

    async fn apply_pipeline(
        &self,
        request: Request<pb::ApplyPipelineRequest>,
    ) -> Reply<pb::ApplyPipelineResponse> {
        apply::pipeline(self.executor.clone(), request.into_inner()).await.map(Response::new)
    }

    async fn apply(&self, request: Request<pb::ApplyRequest>) -> Reply<pb::ApplyResponse> {
        apply::all(&self.executor, request.into_inner()).await.map(Response::new)
    }

    async fn get_rollout(&self, request: Request<pb::GetRolloutRequest>) -> Reply<pb::GetRolloutResponse> {
        require([("name", &request.get_ref().name)])?;
        fleet::rollout(&self.executor, PipelineName::of(&request.get_ref().name)).await.map(Response::new)
    }

    async fn rollback(&self, request: Request<pb::RollbackRequest>) -> Reply<pb::RollbackResponse> {
        require([("name", &request.get_ref().name)])?;
        apply::roll_back(&self.executor, request.into_inner()).await.map(Response::new)
    }

    async fn invite_node(&self, request: Request<pb::InviteNodeRequest>) -> Reply<pb::InviteNodeResponse> {
        let issuer = self.issuer.as_ref().ok_or_else(enrolment::without_authority)?;
        issuer.invite(&self.executor.desired, request.into_inner()).map(Response::new)
    }

    async fn remove_node(&self, request: Request<pb::RemoveNodeRequest>) -> Reply<pb::RemoveNodeResponse> {
        require([("name", &request.get_ref().name)])?;
        let removal = remove::remove(self.executor.clone(), self.services.clone(), request.into_inner());
        self.executor.spawn(removal).await.map(Response::new)
    }

    async fn delete_pipeline(
        &self,
        request: Request<pb::DeletePipelineRequest>,
    ) -> Reply<pb::DeletePipelineResponse> {
        require([("name", &request.get_ref().name)])?;
        self.executor
            .spawn(apply::delete(self.executor.clone(), request.into_inner().name.into()))
            .await
            .map(Response::new)
    }

    async fn get_status(&self, request: Request<pb::GetStatusRequest>) -> Reply<pb::GetStatusResponse> {
        fleet::status(self, request.into_inner()).await.map(Response::new)
    }

    async fn list_nodes(&self, request: Request<pb::ListNodesRequest>) -> Reply<pb::ListNodesResponse> {
        fleet::nodes(self, request.into_inner()).await.map(Response::new)
    }

    async fn list_pipelines(
        &self,
        request: Request<pb::ListPipelinesRequest>,
    ) -> Reply<pb::ListPipelinesResponse> {
        fleet::pipelines(self, request.into_inner()).await.map(Response::new)
    }

    async fn explain_pipeline(
        &self,
        request: Request<pb::ExplainPipelineRequest>,
    ) -> Reply<pb::ExplainPipelineResponse> {
        require([("pipeline", &request.get_ref().pipeline)])?;
        fleet::explain(self, request.into_inner().pipeline).await.map(Response::new)
    }

    async fn get_history(&self, request: Request<pb::GetHistoryRequest>) -> Reply<pb::GetHistoryResponse> {
        require([("pipeline", &request.get_ref().pipeline)])?;
        fleet::history(self, PipelineName::of(&request.get_ref().pipeline)).map(Response::new)
    }

    async fn get_scenario(&self, request: Request<pb::GetScenarioRequest>) -> Reply<pb::GetScenarioResponse> {
        fleet::scenario(self, PipelineName::of(&request.get_ref().pipeline)).await.map(Response::new)
    }

    async fn migrate_operator(
        &self,
        request: Request<pb::MigrateOperatorRequest>,
    ) -> Reply<pb::MigrateOperatorResponse> {
        let pb::MigrateOperatorRequest { pipeline, operator, to } = request.get_ref();
        require([("pipeline", pipeline), ("operator", operator), ("to", to)])?;
        let migration =
            self.executor.spawn(migrate::by_hand(self.executor.clone(), request.into_inner())).await?;
        Ok(Response::new(pb::MigrateOperatorResponse { migration: Some(migration) }))
    }

    async fn release_operator(
        &self,
        request: Request<pb::ReleaseOperatorRequest>,
    ) -> Reply<pb::ReleaseOperatorResponse> {
        let pb::ReleaseOperatorRequest { pipeline, operator } = request.get_ref();
        require([("pipeline", pipeline), ("operator", operator)])?;
        let was_held = migrate::set_held(
            self.executor.cluster(),
            PipelineName::of(pipeline),
            OperatorName::of(operator),
            false,
        )?;
        Ok(Response::new(pb::ReleaseOperatorResponse { was_held }))
    }

    async fn drain_node(&self, request: Request<pb::DrainNodeRequest>) -> Reply<pb::DrainNodeResponse> {
        require([("node", &request.get_ref().node)])?;
        self.executor
            .spawn(drain::drain(self.executor.clone(), request.into_inner()))
            .await
            .map(Response::new)
    }

    async fn tail_events(&self, request: Request<pb::TailEventsRequest>) -> Reply<Self::TailEventsStream> {
        require([("pipeline", &request.get_ref().pipeline)])?;
        let shown = tail::events(&self.executor, &self.tails, request.into_inner())?;
        Ok(Response::new(shown.map(|shown| Ok(pb::TailEventsResponse { events: shown?.events })).boxed()))
    }

    async fn get_logs(&self, request: Request<pb::GetLogsRequest>) -> Reply<Self::GetLogsStream> {
        require([("pipeline", &request.get_ref().pipeline)])?;
        let shown = tail::logs(&self.executor, &self.tails, request.into_inner())?;
        Ok(Response::new(shown.map(|shown| Ok(pb::GetLogsResponse { lines: shown?.lines })).boxed()))
    }

    async fn list_decisions(
        &self,
        request: Request<pb::ListDecisionsRequest>,
    ) -> Reply<pb::ListDecisionsResponse> {
        decisions::list(&self.decisions, request.into_inner()).map(Response::new)
    }

    async fn get_decision(&self, request: Request<pb::GetDecisionRequest>) -> Reply<pb::GetDecisionResponse> {
        decisions::get(&self.decisions, request.into_inner()).map(Response::new)
    }

    async fn watch_decisions(
        &self,
        request: Request<pb::WatchDecisionsRequest>,
    ) -> Reply<Self::WatchDecisionsStream> {
        decisions::watch(self.decisions.clone(), request.into_inner()).map(Response::new)
    }

    async fn approve_decision(
        &self,
        request: Request<pb::ApproveDecisionRequest>,
    ) -> Reply<pb::ApproveDecisionResponse> {
        let approval = approve::approve(self.executor.clone(), self.services.clone(), request.get_ref().id);
        let decision = decisions::brief(self.executor.spawn(approval).await?);
        Ok(Response::new(pb::ApproveDecisionResponse { decision: Some(decision) }))
    }
}
