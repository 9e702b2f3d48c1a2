//! A task's part in checkpoints: when it needs one, what it puts in, and what that lets it promise.

use std::fs::File;

use weir_operators::api::clock::Nanos;
use weir_proto::v1 as pb;

use super::Task;
use crate::{
    operator::{
        cut::Cut,
        running::{Burden, Marks, RunningOperator},
    },
    plan::MoveRole,
};

/// This is well below what a sender keeps before it waits.
const MOST_BURDEN_BYTES: u64 = 12 << 20;
/// Above this, the memory that a checkpoint frees is worth writing it ahead of its time.
const LARGE_BURDEN_BYTES: u64 = 1 << 20;

/// An acknowledgement comes back to the task once its checkpoint is safe.
#[derive(Clone, Debug)]
pub struct CheckpointAck {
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
    cut: Option<(u64, [u64; 4], Burden)>,
    /// These are the generation and version of the last safe checkpoint.
    pub safe_generation: u64,
    safe_version: Option<[u64; 4]>,
    /// The task was restored from disk during this move, so it may have sent a snapshot and forgotten it.
    pub doubtful_move: Option<u64>,
}

impl CheckpointStatus {
    pub fn covers(&self, running: &RunningOperator) -> bool {
        self.safe_version == Some(running.version())
    }
}

impl Task {
    pub fn need(&self) -> CheckpointUrgency {
        let Some(running) = self.running.as_ref().filter(|_| self.runs()) else {
            return CheckpointUrgency::None;
        };
        let Some((generation, version, burden)) = self.checkpointing.cut else {
            return CheckpointUrgency::Now;
        };
        let plan = &self.plan;
        let (is_behind, Burden { received_bytes, sent_bytes }) =
            (generation != plan.generation, running.burden());
        let received = received_bytes.saturating_sub(burden.received_bytes);
        match () {
            () if received + sent_bytes.saturating_sub(burden.sent_bytes) > MOST_BURDEN_BYTES => {
                CheckpointUrgency::Now
            }
            () if is_behind && (self.is_awaited() || running.slot.awaits_checkpoint()) => {
                CheckpointUrgency::Now
            }
            () if !is_behind && version == running.version() && !running.slot.awaits_checkpoint() => {
                CheckpointUrgency::None
            }
            () if plan.quiesced => CheckpointUrgency::Now,
            () if received > LARGE_BURDEN_BYTES => CheckpointUrgency::Early,
            () => CheckpointUrgency::Soon,
        }
    }

    /// Returns whether the analyzer is waiting for a checkpoint.
    pub(super) fn is_awaited(&self) -> bool {
        self.plan.quiesced || self.plan.move_id.is_some() || self.plan.recovery.is_some()
    }

    /// Takes the task's part of a checkpoint. With `last`, it closes the logic first. An operator that is
    /// still arriving gives nothing, since the sender keeps its state.
    pub fn cut(&mut self, now: Nanos, last: bool) -> SnapshotPart {
        let is_awaited = last || self.is_awaited() || self.checkpointing.cut.is_none();
        let Task { plan, checkpointing, .. } = self;
        let Some(running) = self.running.as_mut().filter(|_| !matches!(plan.role, MoveRole::Receive { .. }))
        else {
            return SnapshotPart::default();
        };
        let is_awaited = is_awaited || running.slot.awaits_checkpoint() || running.has_remote_inputs();
        if last {
            running.slot.close(now);
        }
        let (version, file) = (running.version(), running.slot.on_cut());
        checkpointing.cut = Some((plan.generation, version, running.burden()));
        let is_final =
            plan.role == MoveRole::Run && plan.recovery.is_none() && checkpointing.doubtful_move.is_none();
        let marks = is_final.then(|| running.marks());
        let mut cut = running.cut(plan, now);
        cut.snapshot.operator = Some(pb::Operator::clone(&plan.written));
        // The state from before the trial is saved, so the update can still go either way after a crash.
        if let Some(((_, state), written)) = running.slot.before.as_ref().zip(plan.written_before.as_ref()) {
            (cut.snapshot.state, cut.snapshot.operator) =
                (state.clone().into(), Some(pb::Operator::clone(written)));
        }
        SnapshotPart {
            cut: Some(cut),
            is_awaited,
            file,
            receipt: Some(CheckpointAck {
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
        self.running.iter_mut().for_each(|running| running.slot.on_written());
    }

    pub fn on_safe(&mut self, receipt: &CheckpointAck) {
        let Some(running) = self.running.as_mut().filter(|_| receipt.epoch == self.plan.epoch) else {
            return;
        };
        (self.checkpointing.safe_generation, self.checkpointing.safe_version) =
            (receipt.generation, Some(receipt.version));
        receipt.marks.iter().for_each(|marks| running.commit(marks));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CheckpointUrgency {
    #[default]
    None,
    Soon,
    Early,
    Now,
}

/// This is one operator's part of a checkpoint round.
#[derive(Default)]
pub struct SnapshotPart {
    pub cut: Option<Cut>,
    /// The analyzer, a source or a sender may wait for this checkpoint, so it must not wait for receivers in turn.
    pub is_awaited: bool,
    /// The snapshot counts this output file as written, so it must be synced first.
    pub file: Option<File>,
    pub receipt: Option<CheckpointAck>,
}
