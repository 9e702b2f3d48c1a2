//! Keeps every pipeline's instances in line with its newest revision, and says how far they are.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::{task::block_in_place, time::Instant};
use tracing::Instrument;
use weir_control::{
    rollout::tracker::{FleetView, Pass, Task, TaskError, Tracker},
    state::{Definition, State, changes},
};
use weir_model::ids::{NodeName, PipelineName};
use weir_proto::v1 as pb;

use super::instance;
use crate::{
    act::executor::Executor,
    cluster::{clock::uptime, rollout_reports::Report, services::Services},
};

/// A pass looks at every instance, so the next comes only after this many times as long, or for a user's change.
/// In between, instances start as others end.
const REST: u32 = 30;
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
    let early_until = uptime() + RETURN_SECONDS;
    loop {
        let (state, passed_at) = (states.borrow_and_update().clone(), uptime());
        expected.retain(|node| passed_at < early_until && !state.is_connected(node));
        let (passes, took) = block_in_place(|| {
            let started = thread_time();
            (look(&state, &expected, &mut trackers, uptime()), thread_time() - started)
        });
        let rested = Instant::now() + REST * took;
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
        executor.rollouts.publish(Report {
            generation: state.generation,
            definitions: state.definitions.clone(),
            by_name,
        });
        let retries = trackers.values().filter_map(|tracker: &Tracker| tracker.next_retry(passed_at));
        let retries = retries.chain((!expected.is_empty()).then_some(early_until));
        let sleep = retries
            .map(|at| Duration::from_secs_f64((at - uptime()).max(0.0)))
            .fold(LONGEST_SLEEP, Duration::min);
        let mut next_pass = rested.max(Instant::now() + sleep);
        while Instant::now() < next_pass {
            let mut ended = tokio::select! {
                Some(ended) = running.next() => Some(ended),
                _ = states.changed() => None,
                () = tokio::time::sleep_until(next_pass) => None,
            };
            let mut finished = BTreeMap::<PipelineName, Vec<PipelineName>>::new();
            while let Some((task, outcome)) = ended.take().or_else(|| running.next().now_or_never().flatten())
            {
                if let Some(tracker) = trackers.get_mut(&task.name.applied_as()) {
                    tracker.finish(&task, outcome, uptime());
                    finished.entry(task.name.applied_as()).or_default().push(task.name);
                }
            }
            let now = states.borrow_and_update().clone();
            let round = |own: Option<&Arc<Definition>>| own.map(|own| own.round);
            let is_users =
                changes(&state.definitions, &now.definitions).any(|(_, old, new)| round(old) != round(new));
            next_pass = if is_users { rested - (REST - 1) * took } else { next_pass.min(rested) };
            // Only a pass can tell whether nodes that have come or gone should halt a rollout.
            for (name, ended) in
                finished.iter().filter(|_| now.nodes.ptr_eq(&state.nodes) && Instant::now() < next_pass)
            {
                let Some((tracker, definition)) = trackers.get_mut(name).zip(now.definitions.get(name))
                else {
                    continue;
                };
                let tasks = tracker.go_on(&FleetView::new(&now, &expected, uptime()), definition, ended);
                running.extend(tasks.into_iter().flatten().map(|task| begin(executor, services, task)));
            }
        }
    }
}

/// Time in which a busy machine ran something else is no reason for a longer rest.
fn thread_time() -> Duration {
    Duration::from_nanos(weir_operators::api::clock::thread_cpu().unsigned_abs())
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
