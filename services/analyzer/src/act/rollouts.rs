//! Keeps every pipeline's instances in line with its newest revision, and says how far they are.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::{sync::watch, task::block_in_place};
use tonic::Status;
use tracing::Instrument;
use weir_model::rollout::is_settled;
use weir_proto::v1 as pb;

use super::instance;
use crate::{
    cluster::{Cluster, no_such},
    decide::rollout::{Outlook, Pass, Setback, Task, Tracker},
    services::Services,
    state::{self, State},
};

/// After a pass it rests so many times as long, so that a large fleet's changes are taken several at once.
const REST: u32 = 4;
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// After a start, a node that has not called in this time is offline.
const RETURN_SECONDS: f64 = 30.0;
const REPORT_WAIT: Duration = Duration::from_secs(30);
const LONGEST_WAIT: Duration = Duration::from_secs(3000);

#[derive(Default)]
pub struct Report {
    /// Of the state that it was made from.
    generation: u64,
    pub by_name: BTreeMap<String, pb::Rollout>,
}

#[derive(Default)]
pub struct Rollouts(watch::Sender<Arc<Report>>);

impl Rollouts {
    pub fn latest(&self) -> Arc<Report> {
        self.0.borrow().clone()
    }

    async fn first(
        &self,
        cluster: &Cluster,
        wait: Duration,
        is_wanted: impl Fn(&Report) -> bool,
    ) -> Option<Arc<Report>> {
        let (generation, mut reports) = (cluster.state().generation, self.0.subscribe());
        let found = tokio::time::timeout(
            wait,
            reports.wait_for(|report| report.generation >= generation && is_wanted(report)),
        );
        Some(cluster.shutdown.run_until_cancelled(found).await?.ok()?.ok()?.clone())
    }

    /// One that has seen all that is stored by now, or else the latest.
    pub async fn fresh(&self, cluster: &Cluster) -> Arc<Report> {
        self.first(cluster, REPORT_WAIT, |_| true).await.unwrap_or_else(|| self.latest())
    }

    pub async fn until_settled(&self, cluster: &Cluster, name: &str) -> Result<pb::Rollout, Status> {
        let report =
            self.first(cluster, LONGEST_WAIT, |report| report.by_name.get(name).is_none_or(is_settled)).await;
        let report = report.ok_or_else(|| Status::unavailable("it is stored, and its rollout goes on"))?;
        report.by_name.get(name).cloned().ok_or_else(|| no_such("pipeline", name, report.by_name.keys()))
    }
}

/// Never returns.
pub async fn keep_rolling(cluster: &Arc<Cluster>, services: &Services) {
    let (mut states, mut trackers, mut running) =
        (cluster.watch_state(), BTreeMap::new(), FuturesUnordered::new());
    let mut expected: BTreeSet<String> =
        cluster.state().nodes.iter().filter(|(_, node)| !node.lost).map(|(name, _)| name.clone()).collect();
    loop {
        let (state, started) = (states.borrow_and_update().clone(), Instant::now());
        let is_early = cluster.uptime() < RETURN_SECONDS;
        expected.retain(|node| is_early && !state.is_connected(node));
        let passes = block_in_place(|| look(&state, &expected, &mut trackers, cluster.uptime()));
        let rest = REST * started.elapsed();
        if passes.iter().any(Pass::has_news) {
            let _ = cluster.commit(|current| {
                passes.iter().filter(|pass| pass.has_news()).for_each(|pass| pass.store(&state, current));
                Ok(())
            });
        }
        let (mut by_name, before) = (BTreeMap::new(), cluster.rollouts.latest());
        for Pass { rollout, tasks, .. } in passes {
            running.extend(tasks.into_iter().map(|task| begin(cluster, services, task)));
            announce(before.by_name.get(&rollout.name), &rollout);
            by_name.insert(rollout.name.clone(), rollout);
        }
        cluster.rollouts.0.send_replace(Arc::new(Report { generation: state.generation, by_name }));
        tokio::time::sleep(rest).await;

        let now = cluster.uptime();
        let retries = trackers
            .values()
            .filter_map(|tracker: &Tracker| tracker.next_retry(now - started.elapsed().as_secs_f64()))
            .chain((!expected.is_empty()).then_some(RETURN_SECONDS));
        let sleep =
            retries.map(|at| Duration::from_secs_f64((at - now).max(0.0))).fold(LONGEST_SLEEP, Duration::min);
        let mut ended = tokio::select! {
            Some(ended) = running.next() => Some(ended),
            _ = states.changed() => None,
            () = tokio::time::sleep(sleep) => None,
        };
        while let Some((task, outcome)) = ended.take().or_else(|| running.next().now_or_never().flatten()) {
            trackers
                .get_mut(state::applied_as(&task.name))
                .into_iter()
                .for_each(|tracker| tracker.finish(&task, outcome.clone(), cluster.uptime()));
        }
    }
}

fn look(
    state: &State,
    expected: &BTreeSet<String>,
    trackers: &mut BTreeMap<String, Tracker>,
    now: f64,
) -> Vec<Pass> {
    trackers.retain(|name, _| state.definitions.contains_key(name));
    let outlook = Outlook::new(state, expected, now);
    state
        .definitions
        .iter()
        .map(|(name, definition)| trackers.entry(name.clone()).or_default().pass(&outlook, definition))
        .collect()
}

fn begin(
    cluster: &Arc<Cluster>,
    services: &Services,
    task: Task,
) -> impl Future<Output = (Task, Result<(), Setback>)> + use<> {
    let span = tracing::info_span!(parent: None, "rollout", pipeline = task.name);
    let (shared, services, own) = (cluster.clone(), services.clone(), task.clone());
    let ended =
        cluster.begin(async move { Ok(instance::run(&shared, &services, &own).await) }.instrument(span));
    ended.map(|outcome| {
        (
            task,
            outcome.unwrap_or_else(|status| {
                Err(Setback { reason: status.message().to_owned(), is_failure: true })
            }),
        )
    })
}

fn announce(before: Option<&pb::Rollout>, now: &pb::Rollout) {
    let pb::Rollout { name, revision, halt_reason, .. } = now;
    if !halt_reason.is_empty() && before.is_none_or(|before| before.halt_reason.is_empty()) {
        tracing::warn!(
            pipeline = name,
            "the rollout of revision {revision} of {name} has halted: {halt_reason}"
        );
    }
}
