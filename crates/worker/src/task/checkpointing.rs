//! A task's part in checkpoints: when it needs one, what it puts in, and what that lets it promise.

use std::fs::File;

use weir_operators::api::clock::Nanos;
use weir_proto::v1 as pb;

use super::Task;
use crate::{
    operator::running::{Marks, RunningOperator},
    plan::Duty,
};

/// This is well below what a sender keeps before it waits.
const MOST_BURDEN_BYTES: u64 = 12 << 20;

/// A receipt comes back to the task once its checkpoint is safe.
#[derive(Clone, Debug)]
pub struct Receipt {
    pub generation: u64,
    /// The checkpoint is safe only once it has been copied.
    pub guarded: bool,
    epoch: u64,
    version: [u64; 4],
    /// There are no marks while another node might still take over from an earlier state.
    marks: Option<Marks>,
}

#[derive(Default)]
pub struct CheckpointStatus {
    /// These are the generation, version and burden at the last cut.
    cut: Option<(u64, [u64; 4], u64)>,
    /// These are the generation and version of the last safe checkpoint.
    pub safe_generation: u64,
    safe_version: Option<[u64; 4]>,
    /// The task was restored from disk during this move, so it may have sent a snapshot and forgotten it.
    pub doubtful_move: Option<u64>,
}

impl CheckpointStatus {
    pub fn covers(&self, instance: &RunningOperator) -> bool {
        self.safe_version == Some(instance.version())
    }
}

impl Task {
    pub fn need(&self) -> CheckpointUrgency {
        let Some(instance) = self.instance.as_ref().filter(|_| self.runs()) else {
            return CheckpointUrgency::None;
        };
        let Some((generation, version, burden)) = self.checkpointing.cut else {
            return CheckpointUrgency::Now;
        };
        let plan = &self.plan;
        // The analyzer is waiting for a checkpoint in these cases.
        let is_awaited = plan.quiesced || plan.move_id.is_some() || plan.recovery.is_some();
        let is_behind = generation != plan.generation;
        match () {
            () if instance.burden_bytes().saturating_sub(burden) > MOST_BURDEN_BYTES => {
                CheckpointUrgency::Now
            }
            () if is_behind && (is_awaited || instance.executor.awaits_checkpoint()) => {
                CheckpointUrgency::Now
            }
            () if !is_behind && version == instance.version() && !instance.executor.awaits_checkpoint() => {
                CheckpointUrgency::None
            }
            () if plan.quiesced => CheckpointUrgency::Now,
            () => CheckpointUrgency::Soon,
        }
    }

    /// Takes the task's part of a checkpoint. With `last`, it closes the logic first. An operator that is
    /// still arriving gives nothing, since the sender keeps its state.
    pub fn cut(&mut self, now: Nanos, last: bool) -> Cut {
        let Task { plan, checkpointing, .. } = self;
        let Some(instance) = self.instance.as_mut().filter(|_| !matches!(plan.duty, Duty::Receive { .. }))
        else {
            return Cut::default();
        };
        if last {
            instance.executor.close(now);
        }
        let (version, file) = (instance.version(), instance.executor.on_cut());
        checkpointing.cut = Some((plan.generation, version, instance.burden_bytes()));
        let is_final =
            plan.duty == Duty::Run && plan.recovery.is_none() && checkpointing.doubtful_move.is_none();
        let marks = is_final.then(|| instance.marks());
        let mut snapshot = pb::OperatorSnapshot {
            operator: Some(pb::Operator::clone(&plan.written)),
            ..instance.snapshot(plan, now)
        };
        // The state from before the trial is saved, so the update can still go either way after a crash.
        if let Some(((_, state), written)) =
            instance.executor.before.as_ref().zip(plan.written_before.as_ref())
        {
            (snapshot.state, snapshot.operator) = (state.clone().into(), Some(pb::Operator::clone(written)));
        }
        Cut {
            snapshot: Some(snapshot),
            file,
            receipt: Some(Receipt {
                generation: plan.generation,
                guarded: plan.guarded,
                epoch: plan.epoch,
                version,
                marks,
            }),
        }
    }

    /// Tells the logic that its last cut is on this node's disk.
    pub fn on_written(&mut self) {
        self.instance.iter_mut().for_each(|instance| instance.executor.on_written());
    }

    pub fn on_safe(&mut self, receipt: &Receipt) {
        let Some(instance) = self.instance.as_mut().filter(|_| receipt.epoch == self.plan.epoch) else {
            return;
        };
        (self.checkpointing.safe_generation, self.checkpointing.safe_version) =
            (receipt.generation, Some(receipt.version));
        receipt.marks.iter().for_each(|marks| instance.commit(marks));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CheckpointUrgency {
    #[default]
    None,
    Soon,
    Now,
}

/// A cut is one operator's part of a checkpoint round.
#[derive(Default)]
pub struct Cut {
    pub snapshot: Option<pb::OperatorSnapshot>,
    /// The snapshot counts this output file as written, so it must be synced first.
    pub file: Option<File>,
    pub receipt: Option<Receipt>,
}
