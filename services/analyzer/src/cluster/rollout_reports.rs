//! Publishes the latest report on every rollout, for callers to read and to wait on.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::sync::watch;
use tonic::Status;
use weir_control::state::{Definition, Table};
use weir_model::{ids::PipelineName, pipeline::rollout::is_settled, refusal};
use weir_proto::v1 as pb;

use crate::cluster::Cluster;

/// A large fleet's passes are far apart. After this time, a report will do that covers what users have applied.
const NEWEST_WAIT: Duration = Duration::from_secs(1);

const REPORT_WAIT: Duration = Duration::from_secs(30);

const LONGEST_WAIT: Duration = Duration::from_secs(3000);

#[derive(Default)]
pub struct Report {
    /// This is the generation of the state that the report was made from.
    pub generation: u64,
    pub definitions: Table<PipelineName, Definition>,
    pub by_name: BTreeMap<PipelineName, pb::Rollout>,
}

#[derive(Default)]
pub struct Rollouts(watch::Sender<Arc<Report>>);

impl Rollouts {
    pub fn publish(&self, report: Report) {
        self.0.send_replace(Arc::new(report));
    }

    pub fn latest(&self) -> Arc<Report> {
        self.0.borrow().clone()
    }

    async fn first(
        &self,
        cluster: Cluster<'_>,
        wait: Duration,
        is_wanted: impl Fn(&Report) -> bool,
    ) -> Option<Arc<Report>> {
        let (generation, mut reports) = (cluster.desired.state().generation, self.0.subscribe());
        let found = tokio::time::timeout(
            wait,
            reports.wait_for(|report| report.generation >= generation && is_wanted(report)),
        );
        Some(cluster.shutdown.run_until_cancelled(found).await?.ok()?.ok()?.clone())
    }

    /// Waits for a report that covers all that is stored by now. If none comes, it returns the latest.
    pub async fn fresh(&self, cluster: Cluster<'_>) -> Arc<Report> {
        let state = cluster.desired.state();
        if let Some(report) = self.first(cluster, NEWEST_WAIT, |_| true).await {
            return report;
        }
        let covers = |report: &Arc<Report>| {
            let round = |name| report.definitions.get(name).map(|own| own.round);
            report.generation >= state.generation
                || state.definitions.iter().all(|(name, own)| round(name) == Some(own.round))
        };
        let mut reports = self.0.subscribe();
        let covered = tokio::time::timeout(REPORT_WAIT, reports.wait_for(covers));
        drop(cluster.shutdown.run_until_cancelled(covered).await);
        self.latest()
    }

    pub async fn until_settled(
        &self,
        cluster: Cluster<'_>,
        name: &PipelineName,
    ) -> Result<pb::Rollout, Status> {
        let report =
            self.first(cluster, LONGEST_WAIT, |report| report.by_name.get(name).is_none_or(is_settled)).await;
        let report = report.ok_or_else(|| Status::unavailable("it is stored, and its rollout goes on"))?;
        report
            .by_name
            .get(name)
            .cloned()
            .ok_or_else(|| refusal::not_found("pipeline", name, format!("`{name}` has been deleted")))
    }
}
