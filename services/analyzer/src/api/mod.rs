//! Serves the analyzer's gRPC services, its dashboard and its metrics.

mod access;
mod actor;
pub mod agents;
pub mod audit;
mod changes;
pub mod dashboard;
mod dead_letters;
pub mod decisions;
pub mod enrolment;
mod fleet;
pub mod metrics;
mod paging;
pub mod provider;
pub mod sign_in;
mod state;
pub mod status;
pub mod tail;

use std::sync::Arc;

use actor::Actor;
use futures_util::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use tonic::{Request, Response, Status};
use weir_mesh::{Shutdown, file_store::pieces};
use weir_model::{files::Document, ids::PipelineName, refusal};
use weir_proto::v1::{self as pb, Right, analyzer_service_server::AnalyzerService};

use crate::{
    act::executor::Executor,
    api::{decisions::DecisionLog, tail::TailSessions},
    cluster::services::Services,
    lead::Setting,
    store::backup,
};

/// It answers for one term.
#[derive(Clone)]
pub struct Api {
    pub executor: Arc<Executor>,
    pub services: Services,
    pub decisions: DecisionLog,
    pub tails: Arc<TailSessions>,
    pub setting: Arc<Setting>,
    /// It is cancelled when the term is over, and `trouble` then says why no other has begun.
    pub lost: Shutdown,
    pub trouble: Arc<Mutex<String>>,
}

impl Api {
    pub fn is_retired(&self) -> bool {
        self.lost.is_cancelled()
    }

    fn leader(&self) -> String {
        if self.is_retired() { String::new() } else { self.setting.address.clone() }
    }

    /// Checks that the caller may see the pipeline that a request names.
    fn viewer<T>(&self, request: &Request<T>, field: &str, name: &str) -> Result<Actor, Status> {
        require([(field, name)])?;
        let actor = Actor::of(request);
        actor.reach(Right::Viewer, &self.executor.desired.state(), &name.into()).map(|()| actor)
    }

    /// Ends a stream once its pipeline is no longer the caller's to see.
    fn while_visible(
        &self,
        actor: Actor,
        name: String,
        shown: tail::Shown,
    ) -> BoxStream<'static, Result<pb::ShowRequest, Status>> {
        let desired = self.executor.desired.clone();
        shown
            .map(move |next| actor.reach(Right::Viewer, &desired.state(), PipelineName::of(&name)).and(next))
            .boxed()
    }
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
        let setting = self.setting.clone();
        let made =
            tokio::task::spawn_blocking(move || backup::make(&setting.data_dir, setting.server.as_ref()))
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
        changes::apply_pipeline(self, Actor::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn apply(&self, request: Request<pb::ApplyRequest>) -> Reply<pb::ApplyResponse> {
        changes::apply(self, Actor::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn get_rollout(&self, request: Request<pb::GetRolloutRequest>) -> Reply<pb::GetRolloutResponse> {
        let actor = self.viewer(&request, "name", &request.get_ref().name)?;
        fleet::rollout(&self.executor, &actor, PipelineName::of(&request.get_ref().name))
            .await
            .map(Response::new)
    }

    async fn rollback(&self, request: Request<pb::RollbackRequest>) -> Reply<pb::RollbackResponse> {
        require([("name", &request.get_ref().name)])?;
        changes::roll_back(self, Actor::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn invite_node(&self, request: Request<pb::InviteNodeRequest>) -> Reply<pb::InviteNodeResponse> {
        changes::invite(self, Actor::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn remove_node(&self, request: Request<pb::RemoveNodeRequest>) -> Reply<pb::RemoveNodeResponse> {
        require([("name", &request.get_ref().name)])?;
        changes::remove(self, Actor::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn delete_pipeline(
        &self,
        request: Request<pb::DeletePipelineRequest>,
    ) -> Reply<pb::DeletePipelineResponse> {
        require([("name", &request.get_ref().name)])?;
        changes::delete(self, Actor::of(&request), request.into_inner().name).await.map(Response::new)
    }

    async fn get_status(&self, request: Request<pb::GetStatusRequest>) -> Reply<pb::GetStatusResponse> {
        fleet::status(self, &Actor::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn list_nodes(&self, request: Request<pb::ListNodesRequest>) -> Reply<pb::ListNodesResponse> {
        fleet::nodes(self, &Actor::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn list_pipelines(
        &self,
        request: Request<pb::ListPipelinesRequest>,
    ) -> Reply<pb::ListPipelinesResponse> {
        fleet::pipelines(self, &Actor::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn explain_pipeline(
        &self,
        request: Request<pb::ExplainPipelineRequest>,
    ) -> Reply<pb::ExplainPipelineResponse> {
        self.viewer(&request, "pipeline", &request.get_ref().pipeline)?;
        fleet::explain(self, request.into_inner().pipeline).await.map(Response::new)
    }

    async fn get_history(&self, request: Request<pb::GetHistoryRequest>) -> Reply<pb::GetHistoryResponse> {
        self.viewer(&request, "pipeline", &request.get_ref().pipeline)?;
        fleet::history(self, request.into_inner()).map(Response::new)
    }

    async fn get_savings(&self, request: Request<pb::GetSavingsRequest>) -> Reply<pb::GetSavingsResponse> {
        fleet::savings(self, &Actor::of(&request), request.into_inner()).map(Response::new)
    }

    async fn get_scenario(&self, request: Request<pb::GetScenarioRequest>) -> Reply<pb::GetScenarioResponse> {
        fleet::scenario(self, &Actor::of(&request), PipelineName::of(&request.get_ref().pipeline))
            .await
            .map(Response::new)
    }

    async fn migrate_operator(
        &self,
        request: Request<pb::MigrateOperatorRequest>,
    ) -> Reply<pb::MigrateOperatorResponse> {
        let pb::MigrateOperatorRequest { pipeline, operator, to } = request.get_ref();
        require([("pipeline", pipeline), ("operator", operator), ("to", to)])?;
        let migration = changes::migrate(self, Actor::of(&request), request.into_inner()).await?;
        Ok(Response::new(pb::MigrateOperatorResponse { migration: Some(migration) }))
    }

    async fn release_operator(
        &self,
        request: Request<pb::ReleaseOperatorRequest>,
    ) -> Reply<pb::ReleaseOperatorResponse> {
        require([("pipeline", &request.get_ref().pipeline), ("operator", &request.get_ref().operator)])?;
        let was_held = changes::release(self, Actor::of(&request), request.into_inner()).await?;
        Ok(Response::new(pb::ReleaseOperatorResponse { was_held }))
    }

    async fn drain_node(&self, request: Request<pb::DrainNodeRequest>) -> Reply<pb::DrainNodeResponse> {
        require([("node", &request.get_ref().node)])?;
        changes::drain(self, Actor::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn tail_events(&self, request: Request<pb::TailEventsRequest>) -> Reply<Self::TailEventsStream> {
        let (actor, request) =
            (self.viewer(&request, "pipeline", &request.get_ref().pipeline)?, request.into_inner());
        let shown = self.while_visible(
            actor,
            request.pipeline.clone(),
            tail::events(&self.executor, &self.tails, request)?,
        );
        Ok(Response::new(shown.map(|shown| Ok(pb::TailEventsResponse { events: shown?.events })).boxed()))
    }

    async fn get_logs(&self, request: Request<pb::GetLogsRequest>) -> Reply<Self::GetLogsStream> {
        let (actor, request) =
            (self.viewer(&request, "pipeline", &request.get_ref().pipeline)?, request.into_inner());
        let shown = self.while_visible(
            actor,
            request.pipeline.clone(),
            tail::logs(&self.executor, &self.tails, request)?,
        );
        Ok(Response::new(shown.map(|shown| Ok(pb::GetLogsResponse { lines: shown?.lines })).boxed()))
    }

    async fn get_state(&self, request: Request<pb::GetStateRequest>) -> Reply<pb::GetStateResponse> {
        let pb::GetStateRequest { pipeline, query } = request.get_ref();
        self.viewer(&request, "pipeline", pipeline)?;
        require([("query.operator", &query.clone().unwrap_or_default().operator)])?;
        state::get(self, request.into_inner()).await.map(Response::new)
    }

    async fn list_dead_letters(
        &self,
        request: Request<pb::ListDeadLettersRequest>,
    ) -> Reply<pb::ListDeadLettersResponse> {
        self.viewer(&request, "pipeline", &request.get_ref().pipeline)?;
        dead_letters::list(self, request.into_inner()).await.map(Response::new)
    }

    async fn redrive_dead_letters(
        &self,
        request: Request<pb::RedriveDeadLettersRequest>,
    ) -> Reply<pb::RedriveDeadLettersResponse> {
        require([("pipeline", &request.get_ref().pipeline)])?;
        changes::redrive(self, Actor::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn pause_pipeline(
        &self,
        request: Request<pb::PausePipelineRequest>,
    ) -> Reply<pb::PausePipelineResponse> {
        require([("pipeline", &request.get_ref().pipeline)])?;
        changes::pause(self, Actor::of(&request), request.into_inner()).await.map(Response::new)
    }

    async fn read_pipeline(
        &self,
        request: Request<pb::ReadPipelineRequest>,
    ) -> Reply<pb::ReadPipelineResponse> {
        let (pb::ReadPipelineRequest { file_name, contents }, catalog) =
            (request.into_inner(), self.executor.desired.state().catalog);
        let read = || Document::decode(&format!("{file_name:.200}"), &contents)?.pipeline(catalog);
        // A status travels in a header, which holds a few kilobytes.
        let pipeline = tokio::task::block_in_place(read)
            .map_err(|error| refusal::bad_field("contents", format!("{:.1000}", error.to_string())))?;
        Ok(Response::new(pb::ReadPipelineResponse { pipeline: Some(pipeline) }))
    }

    async fn list_decisions(
        &self,
        request: Request<pb::ListDecisionsRequest>,
    ) -> Reply<pb::ListDecisionsResponse> {
        decisions::list(&self.decisions, &Actor::of(&request), request.into_inner()).map(Response::new)
    }

    async fn get_decision(&self, request: Request<pb::GetDecisionRequest>) -> Reply<pb::GetDecisionResponse> {
        decisions::get(&self.decisions, &Actor::of(&request), request.into_inner()).map(Response::new)
    }

    async fn watch_decisions(
        &self,
        request: Request<pb::WatchDecisionsRequest>,
    ) -> Reply<Self::WatchDecisionsStream> {
        decisions::watch(self.decisions.clone(), Actor::of(&request), request.into_inner()).map(Response::new)
    }

    async fn approve_decision(
        &self,
        request: Request<pb::ApproveDecisionRequest>,
    ) -> Reply<pb::ApproveDecisionResponse> {
        let decision =
            decisions::brief(changes::approve(self, Actor::of(&request), request.get_ref().id).await?);
        Ok(Response::new(pb::ApproveDecisionResponse { decision: Some(decision) }))
    }
}
