//! Gathers what it takes to carry a change out.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;
use tonic::Status;
use tracing::Instrument;
use weir_control::policy::budget::MoveBudget;
use weir_mesh::Shutdown;
use weir_model::ids::{NodeName, OperatorName, PipelineName};

use crate::cluster::{
    Cluster,
    agents::Agents,
    desired::DesiredState,
    files::Files,
    history::History,
    journal::Journal,
    ledger::Ledger,
    locks::{PipelineLock, PipelineLocks},
    observations::Observations,
    rollout_reports::Rollouts,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// The key is a deployment's uid, an operator and a node, which said at that time that it could not run it.
pub type Unfit = Mutex<HashMap<(String, OperatorName, NodeName), Instant>>;

/// Only a change that spans several parts gets the executor. Its steps get a [`Cluster`], or a single part.
pub struct Executor {
    pub desired: Arc<DesiredState>,
    pub agents: Agents,
    pub journal: Arc<Journal>,
    pub ledger: Ledger,
    pub history: History,
    pub observations: Observations,
    pub rollouts: Rollouts,
    pub shutdown: Shutdown,
    pub files: Files,
    pub(super) budget: Mutex<MoveBudget>,
    pub(super) unfit: Unfit,
    pub(super) tasks: TaskTracker,
    locks: PipelineLocks,
    claims: Claims,
}

/// The key is a deployment's uid and the operator that moves, or nothing for a rescale.
type Claims = Mutex<HashSet<(String, String)>>;

/// Only the holder of a claim takes a move or a rescale through its steps.
pub struct Claim<'a>(&'a Claims, (String, String));

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

impl Executor {
    pub fn new(
        desired: Arc<DesiredState>,
        journal: Arc<Journal>,
        ledger: Ledger,
        history: History,
        files: Files,
        budget: MoveBudget,
        shutdown: Shutdown,
    ) -> Executor {
        Executor {
            desired,
            agents: Agents::default(),
            journal,
            ledger,
            history,
            observations: Observations::default(),
            rollouts: Rollouts::default(),
            shutdown,
            files,
            budget: Mutex::new(budget),
            unfit: Unfit::default(),
            tasks: TaskTracker::new(),
            locks: PipelineLocks::default(),
            claims: Claims::default(),
        }
    }

    pub fn cluster(&self) -> Cluster<'_> {
        Cluster { desired: &self.desired, agents: &self.agents, shutdown: &self.shutdown }
    }

    pub(super) async fn lock(&self, pipeline: &PipelineName) -> Result<PipelineLock<'_>, Status> {
        let lock = self.locks.lock(pipeline).await?;
        // What is left of the last change must not land in the middle of the next.
        self.retry_writes();
        Ok(lock)
    }

    pub(super) fn claim(&self, uid: &str, operator: &str) -> Option<Claim<'_>> {
        let key = (uid.to_owned(), operator.to_owned());
        let is_free = self.claims.lock().insert(key.clone());
        is_free.then(|| Claim(&self.claims, key))
    }

    fn retry_writes(&self) {
        self.desired.retry_writes();
        self.journal.retry_writes();
    }

    /// Retries the writes that the store has refused, and never returns.
    pub async fn keep_retrying(&self) {
        loop {
            tokio::time::sleep(RETRY_INTERVAL).await;
            self.retry_writes();
        }
    }

    /// Starts a change that is finished or undone whether or not anyone waits for it.
    pub fn spawn<T, F>(&self, change: F) -> impl Future<Output = Result<T, Status>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Status>> + Send + 'static,
    {
        let task = self.tasks.spawn(change.in_current_span());
        async { task.await.map_err(|error| Status::internal(error.to_string()))? }
    }

    /// Waits until the changes in progress are finished or undone.
    pub async fn wait_for_changes(&self) {
        self.tasks.close();
        self.tasks.wait().await
    }
}
