//! The monitor's gRPC face, and its only clock.

use std::time::Instant;

use tonic::{Request, Response, Status};
use weir_mesh::{Caller, metrics::Readings};
use weir_proto::v1::{self as pb, monitor_service_server::MonitorService};

use crate::History;

pub(crate) struct Monitor {
    history: History,
    started: Instant,
}

impl Monitor {
    pub fn new() -> Monitor {
        Monitor { history: History::default(), started: Instant::now() }
    }

    pub fn read(&self, readings: &mut Readings) {
        let nodes = self.history.nodes(self.started.elapsed().as_secs_f64());
        readings.add("weir_monitor_nodes", "Nodes whose reports are arriving", &[], nodes as f64);
    }
}

#[tonic::async_trait]
impl MonitorService for Monitor {
    async fn report(
        &self,
        request: Request<pb::ReportRequest>,
    ) -> Result<Response<pb::ReportResponse>, Status> {
        Caller::speaks_for(Caller::of(&request), &request.get_ref().node)?;
        self.history.record(self.started.elapsed().as_secs_f64(), request.into_inner())?;
        Ok(Response::new(pb::ReportResponse {}))
    }

    async fn get_snapshot(
        &self,
        request: Request<pb::GetSnapshotRequest>,
    ) -> Result<Response<pb::GetSnapshotResponse>, Status> {
        let snapshot =
            self.history.snapshot(self.started.elapsed().as_secs_f64(), request.get_ref().window_seconds)?;
        Ok(Response::new(pb::GetSnapshotResponse { snapshot: Some(snapshot) }))
    }
}
