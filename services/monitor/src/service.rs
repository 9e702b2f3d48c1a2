//! The monitor's gRPC face, and its only clock.

use std::{sync::Arc, time::Instant};

use tonic::{Request, Response, Status};
use weir_mesh::{Caller, telemetry::metrics::Readings, tls::Credentials};
use weir_proto::v1::{self as pb, monitor_service_server::MonitorService};

use crate::History;

pub(crate) struct Monitor {
    history: History,
    started: Instant,
    tls: Option<Arc<Credentials>>,
}

impl Monitor {
    pub fn new(tls: Option<Arc<Credentials>>) -> Monitor {
        Monitor { history: History::default(), started: Instant::now(), tls }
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
        let (now, report) = (self.started.elapsed().as_secs_f64(), request.into_inner());
        let unknown = || Status::failed_precondition("the monitor has no earlier report; send a whole one");
        let report = if report.unchanged {
            self.history.repeat(now, &report.node).ok_or_else(unknown)?
        } else {
            report
        };
        self.history.record(now, report)?;
        Ok(Response::new(pb::ReportResponse {}))
    }

    async fn get_snapshot(
        &self,
        request: Request<pb::GetSnapshotRequest>,
    ) -> Result<Response<pb::GetSnapshotResponse>, Status> {
        let pb::GetSnapshotRequest { window_seconds, nodes, pipelines } = request.into_inner();
        let now = self.started.elapsed().as_secs_f64();
        let snapshot = self.history.snapshot_of(
            now,
            window_seconds,
            [nodes, pipelines].map(|names| names.into_iter().collect()),
        )?;
        Ok(Response::new(pb::GetSnapshotResponse { snapshot: Some(snapshot) }))
    }

    async fn set_revoked_keys(
        &self,
        request: Request<pb::SetRevokedKeysRequest>,
    ) -> Result<Response<pb::SetRevokedKeysResponse>, Status> {
        if let Some(tls) = &self.tls {
            tls.revoke(request.into_inner().keys);
        }
        Ok(Response::new(pb::SetRevokedKeysResponse {}))
    }
}
