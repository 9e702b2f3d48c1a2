//! Starts a task's operator: afresh, from its checkpoint, or from the copy of that.

use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use weir_model::pipeline::replicas;
use weir_operators::api::{
    Config, OperatorContext,
    clock::{Nanos, SECOND},
    state::State,
};
use weir_proto::v1 as pb;

use super::{Task, fetch::Fetched};
use crate::{
    operator::{
        running::{RunningOperator, SNAPSHOT_FORMAT},
        slot::{Kept, OperatorSlot},
    },
    plan::Side,
    state::Store,
};

const RETRY: Nanos = 5 * SECOND;

/// This snapshot could not be opened, as when its files cannot be read. Checkpoints keep it as it is.
pub struct Unopened {
    pub snapshot: pb::OperatorSnapshot,
    is_safe: bool,
    pub retry_at: Nanos,
}

impl Task {
    fn slot(
        &self,
        (written, config): (Arc<pb::Operator>, Config),
        state: Vec<u8>,
        store: Arc<Mutex<Store>>,
        is_standby: bool,
        now: Nanos,
    ) -> OperatorSlot {
        OperatorSlot::new(
            &self.plan,
            Kept { written, config, state, store },
            OperatorContext { is_standby, ..self.context.operator.clone() },
            now,
        )
    }

    pub(super) fn fresh_slot(&self, is_standby: bool, now: Nanos) -> OperatorSlot {
        let store = Store::new(self.context.files.clone(), replicas::groups(&self.name));
        self.slot(
            (self.plan.written.clone(), self.plan.spec.config.clone()),
            Vec::new(),
            Arc::new(Mutex::new(store)),
            is_standby,
            now,
        )
    }

    pub(super) fn start_afresh(&mut self, now: Nanos) {
        (self.standby, self.fetch) = (None, None);
        let inherits = self.plan.rescale.as_ref().filter(|rescale| rescale.side == Some(Side::New));
        let snapshot = pb::OperatorSnapshot {
            awaits_keys_in: inherits.map_or(0, |rescale| rescale.id),
            ..Default::default()
        };
        self.running = Some(RunningOperator::new(
            &self.plan,
            self.fresh_slot(false, now),
            snapshot,
            self.context.order_log.clone(),
            now,
        ));
    }

    fn open(&self, snapshot: &pb::OperatorSnapshot, now: Nanos) -> anyhow::Result<OperatorSlot> {
        let format = snapshot.format_version;
        anyhow::ensure!(format <= SNAPSHOT_FORMAT, "its snapshot has format {format}; upgrade this agent");
        // The pipeline may have been updated since the checkpoint was made.
        let old =
            snapshot.operator.as_ref().and_then(|old| Some((Arc::new(old.clone()), Config::new(old).ok()?)));
        let old = old.unwrap_or_else(|| (self.plan.written.clone(), self.plan.spec.config.clone()));
        let store = Store::open(
            self.context.files.clone(),
            replicas::groups(&self.name),
            &snapshot.keyed.clone().unwrap_or_default(),
        );
        let store = Arc::new(Mutex::new(store.context("its state cannot be restored")?));
        let state = match format {
            ..SNAPSHOT_FORMAT => old
                .1
                .upgrade(&snapshot.state, &(store.clone() as State))
                .context("its state cannot be upgraded")?,
            _ => snapshot.state.to_vec(),
        };
        Ok(self.slot(old, state, store, false, now))
    }

    /// Goes back to a checkpoint. It `is_safe` if the operator will never go back further.
    pub(super) fn recover(&mut self, snapshot: pb::OperatorSnapshot, is_safe: bool, now: Nanos) {
        match self.open(&snapshot, now) {
            Ok(slot) => {
                let running =
                    RunningOperator::new(&self.plan, slot, snapshot, self.context.order_log.clone(), now);
                self.running.insert(running).recover(is_safe);
                (self.refusal, self.placed) = (None, (true, self.plan.epoch));
            }
            Err(error) => {
                self.refusal = Some(format!("{error:#}"));
                self.unopened = Some(Unopened { snapshot, is_safe, retry_at: now + RETRY });
            }
        }
    }

    pub(super) fn retry_opening(&mut self, now: Nanos) {
        if let Some(Unopened { snapshot, is_safe, .. }) = self.unopened.take_if(|own| own.retry_at <= now) {
            self.recover(snapshot, is_safe, now);
            self.follow_rescale(None);
        }
    }

    pub(super) fn on_copy(&mut self, copy: Fetched, now: Nanos) {
        let pb::Recovery { from, holder, optional } = self.plan.recovery.clone().unwrap_or_default();
        match copy {
            Ok(Some(snapshot)) => self.recover(snapshot, true, now),
            Ok(None) if optional => {
                tracing::warn!(
                    operator = &*self.name,
                    "it starts afresh, since {holder} has no copy of its state"
                );
                self.start_afresh(now);
            }
            failed => {
                let cause = failed.err().unwrap_or("it is not in it".to_owned());
                self.refusal =
                    Some(format!("cannot restore it from the copy of {from} on {holder}: {cause}"));
            }
        }
        self.fetch = None;
        self.follow_rescale(None);
    }
}
