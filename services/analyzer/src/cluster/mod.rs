//! Holds the analyzer's shared state: the desired state, which is stored, and what agents report.

pub mod calls;
pub mod counters;
pub mod history;
pub mod journal;
pub mod revocations;
pub mod rollout_reports;
pub mod services;
pub mod tail;
pub mod traces;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::watch, task::block_in_place};
use tokio_util::task::TaskTracker;
use tonic::Status;
use tracing::Instrument;
use weir_control::{
    assignment::{NodeAssignment, NodeAssignments, settle::settle, shares},
    policy::budget::MoveBudget,
    state::{Definition, Node, State},
};
use weir_mesh::{Shutdown, file_store::FileStore, telemetry};
use weir_model::{refusal, suggest};
use weir_proto::v1 as pb;

use crate::store::Store;
use calls::AgentConnections;
use history::History;
use journal::Journal;
use rollout_reports::Rollouts;
use tail::TailSessions;
use traces::Traces;

const CLAIM_WAIT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// The key is the node's name. A node that is not connected is absent.
pub type Statuses = HashMap<String, pb::AgentStatus>;

type Write = Box<dyn FnMut(&Cluster) -> Result<(), Status> + Send>;

pub struct Cluster {
    pub rollouts: Rollouts,
    pub statuses: watch::Sender<Statuses>,
    pub calls: AgentConnections,
    pub watches: TailSessions,
    pub journal: Journal,
    pub traces: Traces,
    pub history: Mutex<History>,
    pub data_dir: PathBuf,
    pub files: FileStore,
    pub budget: Mutex<MoveBudget>,
    /// This holds when a node last said that it could not run an operator. The key is uid, operator and node.
    pub unfit: Mutex<HashMap<[String; 3], Instant>>,
    started: Instant,
    /// The key is the service that the warning is about.
    pub warnings: Mutex<BTreeMap<&'static str, String>>,
    /// The key is the deployment's uid.
    pub findings: Mutex<HashMap<String, pb::Finding>>,
    pub shutdown: Shutdown,
    pub changes: TaskTracker,
    state: watch::Sender<Arc<State>>,
    /// The store's lock also puts commits in order.
    store: Mutex<Store>,
    /// This is the state as it was last stored, without what [`Cluster::note`] has changed since.
    committed: Mutex<Arc<State>>,
    shares: Mutex<(Arc<State>, NodeAssignments)>,
    claimed: watch::Sender<HashSet<String>>,
    /// The store has refused these writes, oldest first. Each ends a change that was begun, so there are few.
    owed: Mutex<Vec<Write>>,
}

/// A claim is the exclusive right to apply or delete a pipeline, or to begin moves in it.
pub struct PipelineLock<'a>(&'a Cluster, String);

impl Drop for PipelineLock<'_> {
    fn drop(&mut self) {
        self.0.claimed.send_modify(|claimed| _ = claimed.remove(&self.1));
    }
}

fn is_store_failure(status: &Status) -> bool {
    status.code() == tonic::Code::Internal
}

fn store_failure(error: anyhow::Error) -> Status {
    tracing::error!("the store failed: {error:#}");
    Status::internal(format!("the analyzer's store failed: {error:#}"))
}

/// Builds a not-found error that suggests a `known` name. The first word of `what` is the kind of thing.
pub fn no_such(what: &str, name: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> Status {
    let known: Vec<_> = known.into_iter().collect();
    let fix = suggest(name, known.iter().map(AsRef::as_ref));
    refusal::not_found(
        what.split(' ').next().unwrap_or(what),
        name,
        format!("no {what} is called `{name:.63}`; {fix}"),
    )
}

pub fn operator_status<'a>(
    statuses: &'a Statuses,
    node: &str,
    uid: &str,
    operator: &str,
) -> Option<&'a pb::OperatorStatus> {
    statuses.get(node)?.workers.get(uid)?.operators.get(operator)
}

impl Cluster {
    pub fn new(
        mut store: Store,
        data_dir: PathBuf,
        budget: MoveBudget,
        shutdown: Shutdown,
    ) -> anyhow::Result<Cluster> {
        store.begin_run()?;
        store.show_drafts(Duration::ZERO)?;
        let state = Arc::new(store.load()?);
        Ok(Cluster {
            rollouts: Rollouts::default(),
            committed: Mutex::new(state.clone()),
            shares: Mutex::default(),
            statuses: watch::Sender::default(),
            calls: AgentConnections::default(),
            watches: TailSessions::default(),
            journal: Journal { to_review: Mutex::new(store.decisions_pending()?), ..Journal::default() },
            traces: Traces::default(),
            history: Mutex::default(),
            files: crate::store::files(&data_dir).open()?,
            data_dir,
            budget: Mutex::new(budget),
            unfit: Mutex::default(),
            started: Instant::now(),
            warnings: Mutex::default(),
            findings: Mutex::default(),
            shutdown,
            changes: TaskTracker::new(),
            state: watch::Sender::new(state),
            store: Mutex::new(store),
            claimed: watch::Sender::default(),
            owed: Mutex::default(),
        })
    }

    /// Returns the seconds since the analyzer started.
    pub fn uptime(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    pub fn state(&self) -> Arc<State> {
        self.state.borrow().clone()
    }

    pub fn watch_state(&self) -> watch::Receiver<Arc<State>> {
        self.state.subscribe()
    }

    pub fn deployment(&self, name: &str) -> Result<Arc<pb::Deployment>, Status> {
        let state = self.state();
        state.deployments.get(name).cloned().ok_or_else(|| {
            match (state.definitions.get(name), state.parts(name).next()) {
                (_, Some(instance)) => {
                    let example = &weir_control::state::pipeline(instance).name;
                    refusal::not_found(
                        "pipeline",
                        name,
                        format!("`{name}` runs as instances; name one, such as `{example}`"),
                    )
                }
                (Some(_), None) => refusal::not_found(
                    "pipeline",
                    name,
                    format!("`{name}` does not run yet; `weir status {name}` says why"),
                ),
                (None, None) => no_such("pipeline", name, state.deployments.keys()),
            }
        })
    }

    pub fn definition(&self, name: &str) -> Result<Arc<Definition>, Status> {
        let state = self.state();
        state
            .definitions
            .get(name)
            .cloned()
            .ok_or_else(|| no_such("pipeline", name, state.definitions.keys()))
    }

    /// Returns the newest state, and the node's share of it if the node is connected.
    pub fn share(&self, node: &str) -> (Arc<State>, Option<Arc<NodeAssignment>>) {
        let (mut cached, state) = (self.shares.lock(), self.state());
        if !Arc::ptr_eq(&cached.0, &state) {
            *cached = (state.clone(), shares(&state));
        }
        (state, cached.1.get(node).cloned())
    }

    /// Stores a change and only then lets agents see it. `change` finds the new generation in the
    /// state. If it fails, or the store does, nothing changes.
    pub fn commit<T>(&self, change: impl FnOnce(&mut State) -> Result<T, Status>) -> Result<T, Status> {
        self.commit_decided(|state, _| change(state)).map(|(value, _)| value)
    }

    /// Does what [`Cluster::commit`] does, for a change that adds drafts of the decisions behind it. Returns
    /// the ids under which the caller is to record those.
    pub fn commit_decided<T>(
        &self,
        change: impl FnOnce(&mut State, &mut Vec<pb::Decision>) -> Result<T, Status>,
    ) -> Result<(T, Vec<u64>), Status> {
        block_in_place(|| {
            let (mut store, mut drafts) = (self.store.lock(), Vec::new());
            let old = self.state();
            let mut new = State { generation: old.generation + 1, ..State::clone(&old) };
            let value = change(&mut new, &mut drafts)?;
            let mut committed = self.committed.lock();
            settle(&committed, &mut new);
            for (name, deployment) in &mut new.deployments {
                let old = old.deployments.get(name);
                if old.is_none_or(|old| !Arc::ptr_eq(old, deployment) && old != deployment) {
                    let deployment = Arc::make_mut(deployment);
                    deployment.generation = new.generation;
                    // A change may have named a span of its own.
                    if old.is_none_or(|old| old.traceparent == deployment.traceparent) {
                        deployment.traceparent = telemetry::traceparent();
                    }
                }
            }
            store.save(&old, &new, &mut drafts).map_err(store_failure)?;
            *committed = Arc::new(new);
            self.state.send_replace(committed.clone());
            Ok((value, drafts.iter().map(|draft| draft.id).collect()))
        })
    }

    /// Makes a write that ends a change, and so may not be given up.
    /// If the store fails, it is tried again later.
    pub fn insist<T>(
        &self,
        mut write: impl FnMut(&Cluster) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let outcome = write(self);
        if outcome.as_ref().is_err_and(is_store_failure) {
            self.owed.lock().push(Box::new(move |cluster| write(cluster).map(drop)));
        }
        outcome
    }

    fn retry_writes(&self) {
        let mut store_works = true;
        block_in_place(|| {
            self.owed.lock().retain_mut(|write| {
                store_works = store_works && !write(self).is_err_and(|status| is_store_failure(&status));
                !store_works
            })
        });
    }

    /// Retries the writes that the store has refused, and never returns.
    pub async fn keep_retrying(&self) {
        loop {
            tokio::time::sleep(RETRY_INTERVAL).await;
            self.retry_writes();
        }
    }

    /// Changes a node's fields that are not stored, so a failing store cannot prevent it.
    pub fn note(&self, name: &str, change: impl FnOnce(&mut Node)) {
        block_in_place(|| {
            let _in_order = self.store.lock();
            self.state.send_modify(|state| _ = Arc::make_mut(state).node_mut(name).map(change));
        });
    }

    pub fn disconnect(&self, name: &str) {
        self.statuses.send_modify(|statuses| drop(statuses.remove(name)));
        self.note(name, |node| node.connected = false);
    }

    pub fn with_store<T>(&self, work: impl FnOnce(&mut Store) -> anyhow::Result<T>) -> Result<T, Status> {
        block_in_place(|| work(&mut self.store.lock())).map_err(store_failure)
    }

    /// Returns the first answer that `look` gives within `wait`. It looks again at every change.
    pub async fn until<T>(
        &self,
        wait: Duration,
        mut look: impl FnMut(&State, &Statuses) -> Option<T>,
    ) -> Option<T> {
        let (mut state, mut statuses) = (self.state.subscribe(), self.statuses.subscribe());
        let watch = async {
            loop {
                let current = state.borrow_and_update().clone();
                if let Some(answer) = look(&current, &statuses.borrow_and_update()) {
                    return answer;
                }
                tokio::select! {
                    _ = state.changed() => {}
                    _ = statuses.changed() => {}
                }
            }
        };
        tokio::time::timeout(wait, watch).await.ok()
    }

    pub async fn claim(&self, pipeline: &str) -> Result<PipelineLock<'_>, Status> {
        let mut released = self.claimed.subscribe();
        let take = async {
            while !self.claimed.send_if_modified(|claimed| claimed.insert(pipeline.to_owned())) {
                let _ = released.changed().await;
            }
            // What is left of the last change must not land in the middle of the next.
            self.retry_writes();
            PipelineLock(self, pipeline.to_owned())
        };
        let busy =
            |_| Status::unavailable(format!("another change to `{pipeline}` is still going on; try again"));
        tokio::time::timeout(CLAIM_WAIT, take).await.map_err(busy)
    }

    /// Starts a change that is finished or undone whether or not anyone waits for it.
    pub fn begin<T, F>(&self, change: F) -> impl Future<Output = Result<T, Status>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Status>> + Send + 'static,
    {
        let task = self.changes.spawn(change.in_current_span());
        async { task.await.map_err(|error| Status::internal(error.to_string()))? }
    }
}

pub fn unix_time() -> i64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64
}
