//! The analyzer's gRPC face.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use tonic::{Request, Response, Status};
use weir_mesh::file_store::pieces;
use weir_proto::v1::{self as pb, analyzer_service_server::AnalyzerService};

use crate::{
    act::{apply, drain, migrate},
    backup,
    cluster::Cluster,
    control_loop::Services,
    status, watch,
};

/// Status must not hang on a monitor that does.
const MONITOR_WAIT: Duration = Duration::from_secs(1);
const DEFAULT_PAGE: u32 = 50;
const LARGEST_PAGE: u32 = 500;

pub struct Api {
    pub cluster: Arc<Cluster>,
    pub services: Services,
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl AnalyzerService for Api {
    type TailEventsStream = BoxStream<'static, Result<pb::TailEventsResponse, Status>>;
    type GetLogsStream = BoxStream<'static, Result<pb::GetLogsResponse, Status>>;
    type GetBackupStream = BoxStream<'static, Result<pb::GetBackupResponse, Status>>;

    async fn get_backup(&self, _: Request<pb::GetBackupRequest>) -> Reply<Self::GetBackupStream> {
        let data_dir = self.cluster.data_dir.clone();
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
        self.cluster.begin(apply::apply(self.cluster.clone(), request.into_inner())).await.map(Response::new)
    }

    async fn delete_pipeline(
        &self,
        request: Request<pb::DeletePipelineRequest>,
    ) -> Reply<pb::DeletePipelineResponse> {
        self.cluster
            .begin(apply::delete(self.cluster.clone(), request.into_inner().name))
            .await
            .map(Response::new)
    }

    async fn get_status(&self, _: Request<pb::GetStatusRequest>) -> Reply<pb::GetStatusResponse> {
        let snapshot = self.services.snapshot(&self.cluster, MONITOR_WAIT).await.unwrap_or_default();
        Ok(Response::new(status::describe(&self.cluster, snapshot)))
    }

    async fn migrate_operator(
        &self,
        request: Request<pb::MigrateOperatorRequest>,
    ) -> Reply<pb::MigrateOperatorResponse> {
        let migration =
            self.cluster.begin(migrate::by_hand(self.cluster.clone(), request.into_inner())).await?;
        Ok(Response::new(pb::MigrateOperatorResponse { migration: Some(migration) }))
    }

    async fn release_operator(
        &self,
        request: Request<pb::ReleaseOperatorRequest>,
    ) -> Reply<pb::ReleaseOperatorResponse> {
        migrate::set_held(&self.cluster, &request.get_ref().pipeline, &request.get_ref().operator, false)?;
        Ok(Response::new(pb::ReleaseOperatorResponse {}))
    }

    async fn drain_node(&self, request: Request<pb::DrainNodeRequest>) -> Reply<pb::DrainNodeResponse> {
        self.cluster.begin(drain::drain(self.cluster.clone(), request.into_inner())).await.map(Response::new)
    }

    async fn tail_events(&self, request: Request<pb::TailEventsRequest>) -> Reply<Self::TailEventsStream> {
        let shown = watch::tail(&self.cluster, request.into_inner())?;
        Ok(Response::new(shown.map(|shown| Ok(pb::TailEventsResponse { events: shown?.events })).boxed()))
    }

    async fn get_logs(&self, request: Request<pb::GetLogsRequest>) -> Reply<Self::GetLogsStream> {
        let shown = watch::logs(&self.cluster, request.into_inner())?;
        Ok(Response::new(shown.map(|shown| Ok(pb::GetLogsResponse { lines: shown?.lines })).boxed()))
    }

    async fn list_decisions(
        &self,
        request: Request<pb::ListDecisionsRequest>,
    ) -> Reply<pb::ListDecisionsResponse> {
        let pb::ListDecisionsRequest { pipeline, page_size, page_token } = request.into_inner();
        let before = if page_token.is_empty() { Ok(i64::MAX) } else { page_token.parse() };
        let before = before
            .map_err(|_| Status::invalid_argument("page_token is not one that this service gave out"))?;
        let size = if page_size == 0 { DEFAULT_PAGE } else { page_size.min(LARGEST_PAGE) };
        let mut decisions = self.cluster.with_store(|store| store.decisions(&pipeline, before, size + 1))?;
        let more = decisions.len() > size as usize;
        decisions.truncate(size as usize);
        decisions.iter_mut().flat_map(|decision| &mut decision.plan).for_each(|plan| plan.scenario = None);
        let next_page_token =
            decisions.last().filter(|_| more).map(|last| last.id.to_string()).unwrap_or_default();
        Ok(Response::new(pb::ListDecisionsResponse { decisions, next_page_token }))
    }
}
