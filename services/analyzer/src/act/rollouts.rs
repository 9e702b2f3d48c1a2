//! Keeps every pipeline's instances in line with its newest revision, and says how far they are.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::task::block_in_place;
use tracing::Instrument;
use weir_control::{
    rollout::tracker::{FleetView, Pass, Task, TaskError, Tracker},
    state::State,
};
use weir_model::ids::{NodeName, PipelineName};
use weir_proto::v1 as pb;

use super::instance;
use crate::{
    act::executor::Executor,
    cluster::{clock::uptime, rollout_reports::Report, services::Services},
};

/// After a pass the loop rests this many times as long, so that it takes a large fleet's changes in batches.
const REST: u32 = 4;
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// After a start, a node that has not called in this time is offline.
const RETURN_SECONDS: f64 = 30.0;
/// Drives every rollout, and never returns.
pub async fn keep_rolling(executor: &Arc<Executor>, services: &Services) {
    let (mut states, mut trackers, mut running) =
        (executor.desired.watch_state(), BTreeMap::new(), FuturesUnordered::new());
    let mut expected: BTreeSet<NodeName> = executor
        .desired
        .state()
        .nodes
        .iter()
        .filter(|(_, node)| !node.lost)
        .map(|(name, _)| name.clone())
        .collect();
    loop {
        let (state, started) = (states.borrow_and_update().clone(), Instant::now());
        let is_early = uptime() < RETURN_SECONDS;
        expected.retain(|node| is_early && !state.is_connected(node));
        let passes = block_in_place(|| look(&state, &expected, &mut trackers, uptime()));
        let rest = REST * started.elapsed();
        if passes.iter().any(Pass::has_news) {
            let _ = executor.desired.commit(|current| {
                passes.iter().filter(|pass| pass.has_news()).for_each(|pass| pass.store(&state, current));
                Ok(())
            });
        }
        let (mut by_name, before) = (BTreeMap::new(), executor.rollouts.latest());
        for Pass { rollout, tasks, .. } in passes {
            running.extend(tasks.into_iter().map(|task| begin(executor, services, task)));
            announce(before.by_name.get(&rollout.name), &rollout);
            by_name.insert(PipelineName::from(rollout.name.clone()), rollout);
        }
        executor.rollouts.publish(Report { generation: state.generation, by_name });
        tokio::time::sleep(rest).await;

        let now = uptime();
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
                .get_mut(&task.name.applied_as())
                .into_iter()
                .for_each(|tracker| tracker.finish(&task, outcome.clone(), uptime()));
        }
    }
}

fn look(
    state: &State,
    expected: &BTreeSet<NodeName>,
    trackers: &mut BTreeMap<PipelineName, Tracker>,
    now: f64,
) -> Vec<Pass> {
    trackers.retain(|name, _| state.definitions.contains_key(name));
    let fleet_view = FleetView::new(state, expected, now);
    state
        .definitions
        .iter()
        .map(|(name, definition)| trackers.entry(name.clone()).or_default().pass(&fleet_view, definition))
        .collect()
}

fn begin(
    executor: &Arc<Executor>,
    services: &Services,
    task: Task,
) -> impl Future<Output = (Task, Result<(), TaskError>)> + use<> {
    let span = tracing::info_span!(parent: None, "rollout", pipeline = task.name.as_str());
    let (shared, services, own) = (executor.clone(), services.clone(), task.clone());
    let ended =
        executor.spawn(async move { Ok(instance::run(&shared, &services, &own).await) }.instrument(span));
    ended.map(|outcome| {
        (
            task,
            outcome.unwrap_or_else(|status| {
                Err(TaskError { reason: status.message().to_owned(), is_failure: true })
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
