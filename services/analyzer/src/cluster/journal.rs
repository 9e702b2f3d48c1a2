//! Records decisions, and tells all who follow them: logs, counters, watchers and the loop's reviews.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::Status;
use weir_control::{explain::headline, policy::review::changed_something};
use weir_mesh::telemetry;
use weir_model::refusal;
use weir_proto::v1::{self as pb, Outcome};

use super::{counters, database::Database, retries::Retries, traces::Traces};
use crate::store::Store;

const PRUNE_INTERVAL: Duration = Duration::from_secs(600);
const GATHER_INTERVAL: Duration = Duration::from_secs(1);

pub struct Journal {
    database: Arc<Database>,
    traces: Traces,
    changed: watch::Sender<()>,
    /// These decisions have been carried out, and the control loop has yet to take them up for review.
    to_review: Mutex<Vec<pb::Decision>>,
    retries: Retries<Journal>,
}

pub fn no_such_decision(id: u64) -> Status {
    refusal::not_found(
        "decision",
        &id.to_string(),
        format!("there is no decision {id}; `weir decisions` lists those that are kept"),
    )
}

impl Journal {
    pub fn open(database: Arc<Database>) -> Result<Journal, Status> {
        Ok(Journal {
            to_review: Mutex::new(database.with(|store| store.decisions_pending())?),
            database,
            traces: Traces::default(),
            changed: watch::Sender::default(),
            retries: Retries::default(),
        })
    }

    /// Lends the store for reading decisions.
    pub fn read<T>(&self, query: impl FnOnce(&Store) -> anyhow::Result<T>) -> Result<T, Status> {
        self.database.with(|store| query(store))
    }

    /// The receiver wakes when a decision is stored or amended.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn take_for_review(&self) -> Vec<pb::Decision> {
        std::mem::take(&mut self.to_review.lock())
    }

    pub fn retry_writes(&self) {
        self.retries.run(self)
    }

    /// Stores the spans that have ended in the traces of recent decisions.
    pub fn gather_spans(&self) -> Result<(), Status> {
        // This runs under the store's lock, so that older spans are never written over newer ones.
        self.database.with(|store| self.traces.gather(store))
    }

    /// Gathers spans at intervals, and never returns.
    pub async fn keep_gathering(&self) {
        loop {
            tokio::time::sleep(GATHER_INTERVAL).await;
            let _ = self.gather_spans();
        }
    }

    /// Adds entries to the audit log or completes them, and removes those in `void`.
    pub fn audit(&self, entries: &mut [pb::AuditEntry], void: &[u64]) -> Result<(), Status> {
        self.database.with(|store| store.audit(entries, void))
    }

    /// Removes the decisions and the audit entries that are older than they are kept, and never returns.
    pub async fn keep_pruning(&self, kept: Duration, audit_kept: Duration) {
        loop {
            let _ =
                self.database.with(|store| store.prune(kept).and_then(|()| store.prune_audit(audit_kept)));
            tokio::time::sleep(PRUNE_INTERVAL.min(kept).max(Duration::from_secs(1))).await;
        }
    }
    /// Stores a new decision, stamped with the time and the current trace, or one that was in progress.
    /// If it has been acted on and the store fails, it is tried again.
    pub fn record(
        &self,
        decision: &mut pb::Decision,
        inputs: Option<&pb::DecisionInputs>,
    ) -> Result<(), Status> {
        let is_new = decision.time.is_none();
        if is_new {
            (decision.time, decision.trace_id) = (Some(SystemTime::now().into()), telemetry::trace_id());
        }
        let outcome = self.try_to_record(decision, inputs, is_new);
        if outcome.is_err() && decision.id > 0 && decision.outcome() != Outcome::InProgress {
            let (mut decision, inputs) = (decision.clone(), inputs.cloned());
            return self
                .retries
                .insist(self, move |journal| journal.try_to_record(&mut decision, inputs.as_ref(), is_new));
        }
        outcome
    }

    fn try_to_record(
        &self,
        decision: &mut pb::Decision,
        inputs: Option<&pb::DecisionInputs>,
        is_new: bool,
    ) -> Result<(), Status> {
        let is_to_be_reviewed = changed_something(decision);
        decision.effect = is_to_be_reviewed
            .then(|| pb::Effect { kind: pb::EffectKind::Pending.into(), ..Default::default() });
        self.database.with(|store| store.record(decision, inputs))?;
        self.changed.send_replace(());
        tracing::Span::current().record("decision", decision.id);
        if is_to_be_reviewed {
            self.to_review.lock().push(decision.clone());
        }
        self.traces.follow(decision, is_new);
        let pb::Decision { id, pipeline, reason, .. } = &*decision;
        match decision.outcome() {
            Outcome::InProgress => return Ok(()),
            Outcome::NoAction if decision.finding.is_none() => {
                tracing::debug!(decision = id, pipeline, reason, "{}", headline(decision))
            }
            _ => tracing::info!(decision = id, pipeline, reason, "{}", headline(decision)),
        }
        counters::count_decision(decision);
        Ok(())
    }

    /// Adds what has since become known of a decision. It does nothing if the decision has been pruned.
    pub fn amend(&self, id: u64, change: impl FnOnce(&mut pb::Decision)) -> Result<(), Status> {
        self.database.with(|store| {
            let Some(mut decision) = store.decision(id)? else { return Ok(()) };
            change(&mut decision);
            store.record(&mut decision, None)
        })?;
        self.changed.send_replace(());
        Ok(())
    }

    pub fn decision(&self, id: u64) -> Result<pb::Decision, Status> {
        if id == 0 {
            return Err(refusal::bad_field("id", "there is no decision 0; the first is 1"));
        }
        self.database.with(|store| store.decision(id))?.ok_or_else(|| no_such_decision(id))
    }
}
