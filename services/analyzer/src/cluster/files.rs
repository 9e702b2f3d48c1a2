//! Holds the files that pipelines carry: in the data directory, and with PostgreSQL in the store too.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming};
use weir_control::state::State;
use weir_mesh::file_store::{FileServer, FileStore};
use weir_proto::v1::{self as pb, file_service_server::FileService};

use super::{database::Database, desired::DesiredState};
use crate::store::backup::carried;

#[derive(Clone)]
pub struct Files {
    pub local: FileStore,
    /// It has a connection of its own, so that a large file holds no commit up.
    pub shared: Option<Arc<Database>>,
}

impl Files {
    fn fetch(&self, sha256: &str) -> Result<(), Status> {
        self.shared.iter().try_for_each(|shared| shared.with(|store| store.fetch_file(sha256, &self.local)))
    }

    pub fn has(&self, file: &pb::CarriedFile) -> bool {
        self.local.has(file) || (self.fetch(&file.sha256).is_ok() && self.local.has(file))
    }

    /// Removes what has long not been in use.
    pub fn sweep(&self, state: &State) {
        self.local.sweep(state.pipelines());
        self.shared.iter().for_each(|shared| _ = shared.with(|store| store.use_files(carried(state), true)));
    }
}

pub struct Service {
    pub files: Files,
    pub desired: Arc<DesiredState>,
}

impl Service {
    fn local(&self) -> FileServer<impl Fn(&str, &str) -> bool + use<>> {
        let state = self.desired.state();
        let may_fetch = move |node: &str, sha256: &str| {
            state.deployments_at(&node.into()).iter().any(|own| own.needs_file_on(&node.into(), sha256))
        };
        FileServer { files: self.files.local.clone(), may_fetch }
    }
}

#[tonic::async_trait]
impl FileService for Service {
    type GetFileStream = BoxStream<'static, Result<pb::GetFileResponse, Status>>;

    async fn find_missing_files(
        &self,
        request: Request<pb::FindMissingFilesRequest>,
    ) -> Result<Response<pb::FindMissingFilesResponse>, Status> {
        let Some(shared) = &self.files.shared else { return self.local().find_missing_files(request).await };
        let mut sha256 = request.into_inner().sha256;
        let stored = shared.with(|store| store.use_files(&sha256, false))?;
        sha256.retain(|sha256| !stored.contains(sha256));
        Ok(Response::new(pb::FindMissingFilesResponse { sha256 }))
    }

    async fn put_file(
        &self,
        request: Request<Streaming<pb::PutFileRequest>>,
    ) -> Result<Response<pb::PutFileResponse>, Status> {
        let response = self.local().put_file(request).await?;
        let sha256 = &response.get_ref().sha256;
        if let Some((shared, path)) = self.files.shared.as_ref().zip(self.files.local.path(sha256)) {
            // A file that only this analyzer has must not pass for stored.
            shared
                .with(|store| store.add_file(sha256, &path))
                .inspect_err(|_| _ = std::fs::remove_file(&path))?;
        }
        Ok(response)
    }

    async fn get_file(
        &self,
        request: Request<pb::GetFileRequest>,
    ) -> Result<Response<Self::GetFileStream>, Status> {
        self.files.fetch(&request.get_ref().sha256)?;
        self.local().get_file(request).await
    }
}
