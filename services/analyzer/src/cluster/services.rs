//! Makes the analyzer's calls to the monitor, the planner and the tuner.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tonic::{Response, Status};
use weir_control::{policy::NoMoveReason, state::Access};
use weir_mesh::{Channel, MAX_MESSAGE_BYTES, tls::Credentials};
use weir_model::ids::NodeName;
use weir_proto::v1::{
    self as pb, monitor_service_client::MonitorServiceClient, planner_service_client::PlannerServiceClient,
    tuner_service_client::TunerServiceClient,
};

use super::revocations::RevocationList;

const LONGEST_CALL: Duration = Duration::from_secs(10);
const LARGEST_SNAPSHOT: usize = 16 * MAX_MESSAGE_BYTES;
/// A call that only adds detail to an answer gets this long,
/// so that a hung service cannot hold the answer up.
pub const BRIEF_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Services {
    pub monitor: Channel,
    pub planner: Channel,
    pub tuner: Channel,
    pub interval: Duration,
    pub tls: Option<Arc<Credentials>>,
    pub revocation_list: Option<RevocationList>,
    pub warnings: Warnings,
}

/// The key is the service that a warning is about.
#[derive(Clone, Default)]
pub struct Warnings(Arc<Mutex<BTreeMap<&'static str, String>>>);

impl Warnings {
    pub fn current(&self) -> BTreeMap<&'static str, String> {
        self.0.lock().clone()
    }

    /// Keeps a warning up for as long as a service fails. The error is that warning.
    fn note<T>(&self, service: &'static str, outcome: Result<Response<T>, Status>) -> Result<T, String> {
        let mut warnings = self.0.lock();
        let outcome = outcome
            .map(Response::into_inner)
            .map_err(|status| format!("the {service} gave no answer: {}", weir_mesh::describe(&status)));
        match &outcome {
            Ok(_) => drop(warnings.remove(service)),
            Err(warning) if warnings.insert(service, warning.clone()).is_none() => {
                tracing::warn!("{warning}")
            }
            Err(_) => {}
        }
        outcome
    }
}

impl Services {
    pub fn deadline(&self) -> Duration {
        self.interval.clamp(Duration::from_secs(1), LONGEST_CALL)
    }

    pub async fn snapshot(&self, deadline: Duration) -> Result<pb::Snapshot, String> {
        self.snapshot_of([], deadline).await
    }

    /// Fetches the measurements of `nodes`, or of all nodes if it names none.
    pub async fn snapshot_of(
        &self,

        nodes: impl IntoIterator<Item = &NodeName>,
        deadline: Duration,
    ) -> Result<pb::Snapshot, String> {
        let mut monitor = MonitorServiceClient::new(self.monitor.with_deadline(deadline))
            .max_decoding_message_size(LARGEST_SNAPSHOT);
        let nodes = nodes.into_iter().map(ToString::to_string).collect();
        let outcome = monitor
            .get_snapshot(pb::GetSnapshotRequest { window_seconds: self.interval.as_secs_f64(), nodes })
            .await;
        Ok(self.warnings.note("monitor", outcome)?.snapshot.unwrap_or_default())
    }

    /// Tells the analyzer's listener and the monitor which keys to refuse. Agents get them in assignments.
    pub async fn revoke(&self, access: &Access) {
        let Some(own) = &self.tls else { return };
        let keys = access.revoked_keys();
        own.revoke(keys.clone());
        self.revocation_list.iter().for_each(|list| list.update(access));
        if !keys.is_empty() {
            let _ = MonitorServiceClient::new(self.monitor.with_deadline(BRIEF_WAIT))
                .set_revoked_keys(pb::SetRevokedKeysRequest { keys })
                .await;
        }
    }

    pub async fn tune(&self, request: pb::TuneRequest) -> pb::TuneResponse {
        let mut tuner = TunerServiceClient::new(self.tuner.with_deadline(self.deadline()))
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let tuned = self.warnings.note("tuner", tuner.tune(request).await).unwrap_or_default();
        if !tuned.warnings.is_empty() {
            self.warnings.0.lock().insert("tuner", tuned.warnings.join("; "));
        }
        tuned
    }

    pub async fn model(&self, request: pb::GetModelRequest) -> Result<pb::TunerModel, Status> {
        let mut tuner = TunerServiceClient::new(self.tuner.with_deadline(BRIEF_WAIT));
        Ok(tuner.get_model(request).await?.into_inner().model.unwrap_or_default())
    }

    pub async fn plan(
        &self,

        request: pb::PlanRequest,
        failure: &mut Option<String>,
    ) -> Result<pb::PlanResponse, NoMoveReason> {
        let request =
            pb::PlanRequest { time_limit_seconds: Some(self.deadline().as_secs_f64() / 4.0), ..request };
        match PlannerServiceClient::new(self.planner.with_deadline(self.deadline())).plan(request).await {
            Err(refusal) if refusal.code() == tonic::Code::InvalidArgument => Err(NoMoveReason::Unavailable(
                format!("the planner refused its scenario: {}", refusal.message()),
            )),
            outcome => self
                .warnings
                .note("planner", outcome)
                .map_err(|warning| NoMoveReason::Unavailable(failure.insert(warning).clone())),
        }
    }
}
