//! A task's part in checkpoints: when it needs one, what it puts in, and what that lets it promise.

use weir_operators::api::clock::Nanos;

use super::{Moving, Task, arrival, intake::Intake};
use crate::{
    operator::{
        cut::Cut,
        rescaling::Steps,
        running::{Burden, Clearance, Marks, RunningOperator},
    },
    state::files::FileId,
    storage::round::Part,
};

/// This is well below what a sender keeps before it waits.
const MOST_BURDEN_BYTES: u64 = 12 << 20;
/// Above this, the memory that a checkpoint frees is worth writing it ahead of its time.
const LARGE_BURDEN_BYTES: u64 = 1 << 20;
const LARGEST_UNSYNCED_BYTES: u64 = 4 << 20;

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
    clearance: Clearance,
}

#[derive(Default)]
pub struct CheckpointStatus {
    /// These are the generation, version and burden at the last cut.
    cut: Option<(u64, [u64; 4], Burden)>,
    /// These are the generation and version of the last safe checkpoint.
    pub safe_generation: u64,
    safe_version: Option<[u64; 4]>,
    /// This is the generation of the last checkpoint on this node's disk.
    pub written_generation: u64,
    /// The last cut had the operator, with this move committed.
    cut_move: Option<u64>,
    cut_steps: Steps,
    /// This much of its state had arrived by the last cut.
    received_bytes: u64,
    /// A neighbour waits for the next checkpoint.
    pub is_asked: bool,
}

impl CheckpointStatus {
    pub fn covers(&self, running: &RunningOperator) -> bool {
        self.safe_version == Some(running.version())
    }
}

impl Task {
    fn intakes(&self) -> impl Iterator<Item = &Intake> {
        let arriving = if let Moving::In(arrival) = &self.moving { Some(&arrival.intake) } else { None };
        arriving.into_iter().chain(self.exchange.intakes())
    }

    pub fn need(&self) -> CheckpointUrgency {
        // What arrives is synced as it comes, so that the first checkpoint with it is quick.
        let received: u64 = self.intakes().map(Intake::received_bytes).sum();
        if received.saturating_sub(self.checkpointing.received_bytes) > LARGEST_UNSYNCED_BYTES {
            return CheckpointUrgency::Now;
        }
        let Some(running) = self.running.as_ref().filter(|_| !self.fenced) else {
            return CheckpointUrgency::None;
        };
        let Some((generation, version, burden)) = self.checkpointing.cut else {
            return CheckpointUrgency::Now;
        };
        if self.checkpointing.is_asked
            || running.ordering.wants_checkpoint
            || self.checkpointing.cut_move != Some(running.committed_move)
            || self.checkpointing.cut_steps != running.rescaling.steps
        {
            return CheckpointUrgency::Now;
        }
        if !self.is_placed() {
            return CheckpointUrgency::None;
        }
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
        self.plan.quiesced
            || self.plan.role.pending().is_some()
            || self.plan.rescale.is_some()
            || self.plan.recovery.is_some()
    }

    /// Takes the task's part of a checkpoint. With `last`, it closes the logic first. An operator that is
    /// still arriving gives nothing, since the sender keeps its state.
    pub fn cut(&mut self, now: Nanos, last: bool) -> SnapshotPart {
        let is_awaited = last || self.is_awaited() || self.checkpointing.cut.is_none();
        let is_final = self.is_owner() && self.plan.recovery.is_none();
        let mut unfinished: Vec<FileId> = self.intakes().flat_map(Intake::unfinished_files).collect();
        self.checkpointing.received_bytes = self.intakes().map(Intake::received_bytes).sum();
        let Task { plan, checkpointing, .. } = self;
        checkpointing.cut_move = self.running.as_ref().map(|running| running.committed_move);
        let Some(running) = &mut self.running else {
            let cut =
                self.unopened.as_ref().map(|own| Cut { snapshot: own.snapshot.clone(), ..Cut::default() });
            return SnapshotPart { part: Part { cut, file: None, unfinished }, ..SnapshotPart::default() };
        };
        let is_awaited = is_awaited
            | running.slot.awaits_checkpoint()
            | running.has_remote_inputs()
            | std::mem::take(&mut running.ordering.wants_checkpoint);
        (checkpointing.is_asked, checkpointing.cut_steps) = (false, running.rescaling.steps);
        if last {
            running.slot.close(now);
        }
        let (file, cut) = (running.slot.on_cut(), running.cut(plan, now));
        let (version, marks) = (running.version(), is_final.then(|| running.marks()));
        checkpointing.cut = Some((plan.generation, version, running.burden()));
        unfinished.extend(running.slot.store.lock().unfinished_files());
        SnapshotPart {
            part: Part { cut: Some(cut), file, unfinished },
            is_awaited,
            receipt: Some(CheckpointAck {
                generation: plan.generation,
                guarded: plan.guarded,
                epoch: plan.epoch,
                version,
                marks,
                clearance: running.clearance(),
            }),
        }
    }

    /// Notes that its last cut is on this node's disk, in a checkpoint whose operators all knew of this generation.
    pub fn on_written(&mut self, generation: u64, now: Nanos) {
        let Some((running, committed)) = self.running.as_mut().zip(self.checkpointing.cut_move) else {
            return;
        };
        running.slot.on_written();
        self.checkpointing.written_generation = generation;
        match &mut self.moving {
            Moving::Out(departure) if committed == departure.id => departure.on_commit_written(),
            Moving::In(arrival) if arrival.stage == arrival::Stage::Restored => {
                arrival.enter(arrival::Stage::Written)
            }
            _ => {}
        }
        self.settle_move(now);
    }

    pub fn on_safe(&mut self, receipt: &CheckpointAck, now: Nanos) {
        let Some(running) = self.running.as_mut().filter(|_| receipt.epoch == self.plan.epoch) else {
            return;
        };
        (self.checkpointing.safe_generation, self.checkpointing.safe_version) =
            (receipt.generation, Some(receipt.version));
        receipt.marks.iter().for_each(|marks| running.commit(marks));
        running.clear(&receipt.clearance, now);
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
    pub part: Part,
    /// The analyzer, a source or a sender may wait for this checkpoint, so it must not wait for receivers in turn.
    pub is_awaited: bool,

    pub receipt: Option<CheckpointAck>,
}
