//! Makes the analyzer's calls to the monitor, the planner and the tuner.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tonic::{Response, Status};
use weir_control::{policy::NoMoveReason, state::Access};
use weir_mesh::{Channel, MAX_MESSAGE_BYTES, tls::Credentials};
use weir_model::ids::NodeName;
use weir_proto::v1::{
    self as pb, monitor_service_client::MonitorServiceClient, planner_service_client::PlannerServiceClient,
    revocation_service_client::RevocationServiceClient, tuner_service_client::TunerServiceClient,
};

use super::{revocations::RevocationList, tuners::Tuners};

const LONGEST_CALL: Duration = Duration::from_secs(10);
const LARGEST_SNAPSHOT: usize = 16 * MAX_MESSAGE_BYTES;
/// A call that only adds detail to an answer gets this long,
/// so that a hung service cannot hold the answer up.
pub const BRIEF_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Services {
    pub monitor: Channel,
    pub planner: Channel,
    pub tuners: Tuners,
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
        self.snapshot_for(nodes, Vec::new(), deadline).await
    }

    /// Does what [`Services::snapshot_of`] does, but only for these pipelines if it names any.
    pub async fn snapshot_for(
        &self,
        nodes: impl IntoIterator<Item = &NodeName>,
        pipelines: Vec<String>,
        deadline: Duration,
    ) -> Result<pb::Snapshot, String> {
        let nodes = nodes.into_iter().map(ToString::to_string).collect();
        let request =
            &pb::GetSnapshotRequest { window_seconds: self.interval.as_secs_f64(), nodes, pipelines };
        let ask = |monitor| async move {
            MonitorServiceClient::new(monitor)
                .max_decoding_message_size(LARGEST_SNAPSHOT)
                .get_snapshot(request.clone())
                .await
        };
        let outcome = self.monitor.with_deadline(deadline).until_answered(ask).await;
        Ok(self.warnings.note("monitor", outcome)?.snapshot.unwrap_or_default())
    }

    /// Tells the analyzer's listener and the other services which keys to refuse. Agents get them in assignments.
    pub async fn revoke(&self, access: &Access) {
        let Some(own) = &self.tls else { return };
        let keys = access.revoked_keys();
        own.revoke(keys.clone());
        self.revocation_list.iter().for_each(|list| list.update(access));
        if keys.is_empty() {
            return;
        }
        let mut calls = tokio::task::JoinSet::new();
        for monitor in self.monitor.with_deadline(BRIEF_WAIT).replicas() {
            let request = pb::SetRevokedKeysRequest { keys: keys.clone() };
            calls.spawn(
                async move { drop(MonitorServiceClient::new(monitor).set_revoked_keys(request).await) },
            );
        }
        for other in [&self.planner, self.tuners.channel()]
            .map(|own| own.with_deadline(BRIEF_WAIT).replicas())
            .concat()
        {
            let request = pb::ReplaceRevokedKeysRequest { keys: keys.clone() };
            calls.spawn(async move {
                drop(RevocationServiceClient::new(other).replace_revoked_keys(request).await)
            });
        }
        calls.join_all().await;
    }

    pub async fn tune(&self, request: pb::TuneRequest) -> pb::TuneResponse {
        let tuned =
            self.warnings.note("tuner", self.tuners.tune(request, self.deadline()).await).unwrap_or_default();
        if !tuned.warnings.is_empty() {
            self.warnings.0.lock().insert("tuner", tuned.warnings.join("; "));
        }
        tuned
    }

    pub async fn model(&self, request: pb::GetModelRequest) -> Result<pb::TunerModel, Status> {
        let mut tuner = TunerServiceClient::new(self.tuners.channel().with_deadline(BRIEF_WAIT));
        Ok(tuner.get_model(request).await?.into_inner().model.unwrap_or_default())
    }

    pub async fn plan(
        &self,

        request: pb::PlanRequest,
        failure: &mut Option<String>,
    ) -> Result<pb::PlanResponse, NoMoveReason> {
        failure.clone().map_or(Ok(()), |why| Err(NoMoveReason::Unavailable(why)))?;
        let request =
            pb::PlanRequest { time_limit_seconds: Some(self.deadline().as_secs_f64() / 8.0), ..request };
        let request = &request;
        let ask = |planner| async move { PlannerServiceClient::new(planner).plan(request.clone()).await };
        match self.planner.with_deadline(self.deadline()).until_answered(ask).await {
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
