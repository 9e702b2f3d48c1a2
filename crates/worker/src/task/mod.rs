//! One operator's life on one node: it runs, or it is on its way in or out.
//!
//! A task has no thread, socket or clock of its own, so tests can drive many through any order
//! of assignments and any loss of frames.

mod checkpointing;
mod fetch;
mod fusion;

use checkpointing::CheckpointStatus;
pub use checkpointing::{CheckpointAck, CheckpointUrgency, SnapshotPart};
use fetch::Fetch;
use prost::Message;
use weir_model::pipeline::template::split_far_name;
use weir_operators::api::{
    BuiltOperator, Condition, Config, OperatorContext,
    clock::{self, Nanos},
};
use weir_proto::v1::{self as pb, OperatorState, frame::Body};

use crate::{
    operator::{
        meter::Activity,
        running::{RunningOperator, SNAPSHOT_FORMAT},
        slice::WorkBudget,
        slot::OperatorSlot,
    },
    plan::{MoveRole, Plan},
    stream::{
        packed::{Packed, Payload},
        transfer::{Download, Upload, WINDOW_BYTES},
    },
};

/// Spools above this size are reported as large, since a move holds them in memory.
const LARGEST_MOVING_SPOOL: u64 = 64 << 20;
const MOST_FENCES: usize = 16;

/// This is a frame with the node that it goes to or came from.
#[derive(Clone, Default)]
pub struct Envelope {
    pub node: String,
    pub frame: pb::Frame,
    /// A batch has its events here, and none in the frame.
    pub events: Packed,
    /// The ages in the frame were measured at this time.
    pub sent_at: Nanos,
    /// The frame is for the node's agent, as the holder of a copy.
    pub for_copies: bool,
}

/// This is an operator's part of the checkpoint on disk, or why that cannot be read.
pub type Saved = Result<Option<pb::OperatorSnapshot>, String>;

pub struct Task {
    name: String,
    context: OperatorContext,
    plan: Plan,
    /// An arriving operator is absent until its snapshot is here.
    running: Option<RunningOperator>,
    /// This is built before the snapshot arrives, so that its files and program add nothing to the pause.
    standby: Option<OperatorSlot>,
    upload: Option<Upload>,
    download: Option<Download>,
    fetch: Option<Fetch>,
    /// This says why a snapshot could not be used.
    refusal: Option<String>,
    pause: Option<Nanos>,
    pause_inputs: bool,
    checkpointing: CheckpointStatus,
    /// A neighbour has said that this operator was replaced.
    fenced: bool,
    /// These replaced neighbours must be told so. Each entry has an operator, its old node and its new epoch.
    fences: Vec<(String, String, u64)>,
}

impl Task {
    pub fn new(plan: Plan, saved: Saved, context: OperatorContext, now: Nanos) -> Task {
        let mut task = Task {
            name: plan.spec.name.clone(),
            context,
            plan: plan.clone(),
            running: None,
            standby: None,
            upload: None,
            download: None,
            fetch: None,
            refusal: None,
            pause: None,
            pause_inputs: false,
            checkpointing: CheckpointStatus::default(),
            fenced: false,
            fences: Vec::new(),
        };
        // An arriving operator must not take the state that an earlier stay has left here.
        let is_arriving =
            plan.recovery.is_some() || matches!(plan.role, MoveRole::Receive { .. } | MoveRole::TakeOver);
        let is_own = |saved: &pb::OperatorSnapshot| {
            saved.instance == plan.incarnation && (!is_arriving || saved.epoch == plan.epoch)
        };
        if let Some(saved) = saved.map(|saved| saved.filter(is_own)).transpose() {
            task.recover(saved, now);
            task.checkpointing.doubtful_move = plan.move_id;
        }
        task.converge(plan, now);
        task
    }

    pub fn converge(&mut self, plan: Plan, now: Nanos) {
        let (was_running, is_new_epoch) = (self.runs(), plan.epoch != self.plan.epoch);
        self.checkpointing.doubtful_move.take_if(|id| plan.move_id != Some(*id));
        (self.plan, self.fenced) = (plan, false);
        if let MoveRole::Receive { move_id, .. } = self.plan.role {
            if self.download.as_ref().is_none_or(|download| download.move_id != move_id) {
                self.forget();
                (self.download, self.standby) =
                    (Some(Download::new(move_id)), Some(self.slot(Vec::new(), now)));
            }
        } else if self.plan.recovery.is_some() && (is_new_epoch || self.is_blank()) {
            self.forget();
            self.fetch = Some(Fetch::new());
        } else if self.plan.recovery.is_none()
            && self.running.is_none()
            && self.refusal.is_none()
            && matches!(self.plan.role, MoveRole::Run | MoveRole::Send { .. })
        {
            self.start_afresh(now);
        }
        let Some(running) = &mut self.running else { return };
        running.reconfigure(&self.plan, now);
        if is_new_epoch && self.download.is_none() {
            running.rerun();
        }
        match &self.plan.role {
            MoveRole::Send { move_id, .. }
                if self.upload.as_ref().is_some_and(|upload| upload.move_id == *move_id) => {}
            MoveRole::Send { move_id, .. } => {
                let snapshot = running.freeze(&self.plan, now).encode_to_vec().into();
                (self.upload, self.pause_inputs) =
                    (Some(Upload::new(*move_id, snapshot, WINDOW_BYTES, now)), true);
            }
            MoveRole::TakeOver if !was_running => {
                self.pause =
                    self.download.as_ref().map(|download| clock::age(download.stopped_at, now) as Nanos);
            }
            MoveRole::Run => {
                if !was_running {
                    running.thaw();
                }
                (self.upload, self.download) = (None, None);
            }
            MoveRole::Keep => self.upload = None,
            MoveRole::TakeOver | MoveRole::Receive { .. } => {}
        }
    }

    fn is_blank(&self) -> bool {
        self.running.is_none() && self.refusal.is_none() && self.fetch.is_none()
    }

    fn forget(&mut self) {
        (self.running, self.standby, self.refusal, self.pause) = (None, None, None, None);
        (self.upload, self.download, self.fetch, self.checkpointing) =
            (None, None, None, CheckpointStatus::default());
    }

    fn start_afresh(&mut self, now: Nanos) {
        (self.standby, self.fetch) = (None, None);
        self.running =
            Some(RunningOperator::new(&self.plan, self.slot(Vec::new(), now), Default::default(), now));
    }

    fn slot(&self, state: Vec<u8>, now: Nanos) -> OperatorSlot {
        OperatorSlot::new(self.plan.spec.clone(), state, self.context.clone(), now)
    }

    fn runs(&self) -> bool {
        self.running.is_some() && !self.fenced && matches!(self.plan.role, MoveRole::Run | MoveRole::TakeOver)
    }

    /// Goes back to a checkpoint.
    fn recover(&mut self, saved: Result<pb::OperatorSnapshot, String>, now: Nanos) {
        self.restore(saved, now);
        self.running.iter_mut().for_each(RunningOperator::recover);
    }

    fn restore(&mut self, snapshot: Result<pb::OperatorSnapshot, String>, cut_at: Nanos) {
        match snapshot {
            Ok(snapshot) if snapshot.format_version > SNAPSHOT_FORMAT => {
                self.refusal =
                    Some(format!("its snapshot has format {}; upgrade this agent", snapshot.format_version));
            }
            Ok(snapshot) if snapshot.instance != self.plan.incarnation => {
                self.refusal = Some("the snapshot is of another operator".to_owned());
            }
            Ok(mut snapshot) => {
                let state = std::mem::take(&mut snapshot.state);
                // The pipeline may have been updated since a checkpoint was made.
                let old = snapshot.operator.as_ref().and_then(|old| Config::new(old).ok());
                let slot = match (self.standby.take(), old) {
                    (Some(mut slot), _) => (slot.restore(state, cut_at), slot).1,
                    (None, Some(old)) => OperatorSlot::carrying_over(
                        &self.plan,
                        (old, state.into()),
                        self.context.clone(),
                        cut_at,
                    ),
                    (None, None) => self.slot(state.into(), cut_at),
                };
                self.running = Some(RunningOperator::new(&self.plan, slot, snapshot, cut_at))
            }
            Err(reason) => self.refusal = Some(reason),
        }
    }

    fn on_copy(&mut self, copy: Result<pb::Checkpoint, String>, now: Nanos) {
        let pb::Recovery { from, holder, optional } = self.plan.recovery.clone().unwrap_or_default();
        let own = copy.map(|mut copy| {
            copy.operators.remove(&self.name).filter(|own| own.instance == self.plan.incarnation)
        });
        self.fetch = None;
        match own.transpose() {
            None if optional => {
                tracing::warn!(
                    operator = self.name,
                    "it starts afresh, since {holder} has no copy of its state"
                );
                self.start_afresh(now);
            }
            own => {
                let own = own.unwrap_or(Err("it is not in it".to_owned()));
                self.recover(
                    own.map_err(|cause| {
                        format!("cannot restore it from the copy of {from} on {holder}: {cause}")
                    }),
                    now,
                )
            }
        }
    }

    pub fn on_frame(&mut self, Envelope { node, frame, events, sent_at, .. }: Envelope, now: Nanos) {
        match (&frame.body, &self.plan.role) {
            (Some(Body::Chunk(chunk)), MoveRole::Receive { from, .. }) if node == *from => {
                let Some(download) = &mut self.download else { return };
                if let Some(whole) = download.on_chunk(chunk, sent_at).transpose() {
                    let decode = |bytes| {
                        pb::OperatorSnapshot::decode(bytes)
                            .map_err(|error| format!("its snapshot cannot be read: {error}"))
                    };
                    let stopped_at = download.stopped_at;
                    self.restore(whole.and_then(decode), stopped_at);
                }
            }
            (Some(Body::Chunk(chunk)), _)
                if self.plan.recovery.as_ref().is_some_and(|at| at.holder == node) =>
            {
                if let Some(copy) = self.fetch.as_mut().and_then(|fetch| fetch.on_chunk(chunk, sent_at)) {
                    self.on_copy(copy, now);
                }
            }
            (Some(Body::ChunkAck(ack)), MoveRole::Send { to, .. }) if node == *to => {
                self.upload.iter_mut().for_each(|upload| upload.on_ack(ack))
            }
            // Frames are ignored, since the state must stay what the snapshot says.
            (_, MoveRole::Send { .. } | MoveRole::Keep) => {}
            // A restored target queues the frames of neighbours that heard of the commit first.
            _ => self.on_stream_frame(node, frame, &events, sent_at),
        }
    }

    fn on_stream_frame(&mut self, node: String, frame: pb::Frame, events: &Packed, sent_at: Nanos) {
        let Some(running) = &mut self.running else { return };
        let Some(neighbour) = running.neighbour(&frame.from) else { return };
        match (&frame.body, neighbour.may_speak(&node, frame.epoch)) {
            (Some(Body::Fence(fence)), may_speak) => {
                self.fenced |= may_speak && fence.epoch > self.plan.epoch
            }
            // A quiesce stops instances' batches as it stops sources. The instances will send them again.
            (Some(Body::Batch(_)), _) if self.plan.quiesced && split_far_name(&frame.from).is_some() => {}
            (_, true) => running.on_frame(&node, frame, events, sent_at),
            _ if frame.epoch < neighbour.epoch
                && node != neighbour.node
                && self.fences.len() < MOST_FENCES =>
            {
                self.fences.push((frame.from, node, neighbour.epoch))
            }
            _ => {}
        }
    }

    /// Does a slice of work, and appends the frames that are due. Returns when it next has something to
    /// do, frames aside. While it is `holding`, it forgets nothing that it has sent.
    pub fn step(
        &mut self,
        now: Nanos,
        allowance: WorkBudget,
        holding: bool,
        activity: &mut Activity,
        out: &mut Vec<Envelope>,
    ) -> Option<Nanos> {
        let for_copies = self.fetch.is_some();
        let Task { name, plan, .. } = self;
        let mut send = |to: &str, node: &str, Payload(body, events)| {
            let frame =
                pb::Frame { from: name.clone(), to: to.to_owned(), epoch: plan.epoch, body: Some(body) };
            out.push(Envelope { node: node.to_owned(), frame, events, sent_at: now, for_copies });
        };
        self.fences
            .drain(..)
            .for_each(|(to, node, epoch)| send(&to, &node, Body::Fence(pb::Fence { epoch }).into()));
        if let Some((fetch, recovery)) = self.fetch.as_mut().zip(plan.recovery.as_ref()) {
            fetch
                .request(now)
                .into_iter()
                .for_each(|request| send(&recovery.from, &recovery.holder, request.into()));
            return Some(fetch.ask_at);
        }
        match (&plan.role, &mut self.running) {
            (MoveRole::Run | MoveRole::TakeOver, Some(running)) if !self.fenced => {
                running.tend(now, holding);
                // Shedding waits until the move is final, since the old owner would not drop the same events.
                if plan.role == MoveRole::Run {
                    running.shed(now, activity);
                }
                let more = running.work(plan, now, allowance, activity);
                // A source that is behind reads rows that are stale already.
                if plan.role == MoveRole::Run && plan.inputs.is_empty() {
                    running.shed(now, activity);
                }
                running.flush(now, activity, |to, neighbour, body| send(to, &neighbour.node, body));
                if more { Some(now) } else { running.wake_at(now) }
            }
            (MoveRole::Send { to, .. }, Some(running)) => {
                if std::mem::take(&mut self.pause_inputs) {
                    running.pause_inputs(|to, neighbour, body| send(to, &neighbour.node, body));
                }
                let upload = self.upload.as_mut()?;
                upload.flush(now, |chunk| send(name, to, Body::Chunk(chunk).into()));
                upload.wake_at()
            }
            (MoveRole::Receive { from, .. }, _) => {
                send(name, from, Body::ChunkAck(self.download.as_mut()?.take_ack()?).into());
                None
            }
            _ => None,
        }
    }

    pub fn status(&self) -> pb::OperatorStatus {
        let slot = self.running.as_ref().map(|running| &running.slot).or(self.standby.as_ref());
        let failure = slot.and_then(|slot| slot.failure.as_ref());
        let Condition { trouble, address, warning, stateless } =
            slot.and_then(OperatorSlot::logic).map(BuiltOperator::condition).unwrap_or_default();
        let fenced = self.fenced.then(|| "it has been replaced on another node".to_owned());
        let error = self.refusal.as_ref().or(fenced.as_ref()).or(failure.map(|(error, _)| error));
        let spools = || self.running.iter().flat_map(RunningOperator::spools);
        let trouble = spools().find_map(|spool| Some(spool.failure.clone()?.0)).unwrap_or(trouble);
        let state = match (&self.plan.role, self.running.is_some()) {
            _ if error.is_some() => OperatorState::Failed,
            _ if self.fetch.is_some() => OperatorState::Fetching,
            (MoveRole::Receive { .. }, false) => OperatorState::Prepared,
            (MoveRole::Receive { .. }, true) => OperatorState::Restored,
            (MoveRole::Run | MoveRole::TakeOver, true) => OperatorState::Running,
            (MoveRole::Send { .. } | MoveRole::Keep, true) => OperatorState::Paused,
            (_, false) => OperatorState::Empty,
        };
        let download = self.download.as_ref().or(self.fetch.as_ref().map(|fetch| &fetch.download));
        let received = download.map(|download| download.received);
        pb::OperatorStatus {
            state: state.into(),
            generation: self.plan.generation,
            error: error.cloned().unwrap_or(trouble),
            address,
            transferred_bytes: received
                .or(self.upload.as_ref().map(|upload| upload.acknowledged))
                .unwrap_or_default(),
            idle: self.plan.quiesced
                && self
                    .running
                    .as_ref()
                    .is_some_and(|running| running.is_idle() && self.checkpointing.covers(running)),
            checkpoint_generation: self.checkpointing.safe_generation,
            checkpoint_error: String::new(),
            warning,
            stateless,
            spool_is_large: spools().map(|spool| spool.weight).sum::<u64>() > LARGEST_MOVING_SPOOL,
            pause_seconds: self.pause.map(clock::seconds),
        }
    }

    /// Returns the operator's levels, or `None` while it does not run.
    pub fn levels(&self, now: Nanos) -> Option<(pb::OperatorLevels, Option<u64>)> {
        self.running.as_ref().filter(|_| self.runs()).map(|running| running.levels(&self.plan, now))
    }

    pub fn behind(&self) -> impl Iterator<Item = &str> {
        self.running.iter().filter(|_| self.runs()).flat_map(RunningOperator::behind)
    }

    pub fn note_loss(&mut self, reason: &str) {
        self.running.iter_mut().for_each(|running| running.note_loss(reason));
    }

    /// Returns whether its next turn may take long, because it builds its logic, moves or waits for a program.
    pub fn may_block(&self) -> bool {
        let logic = self.running.as_ref().and_then(|running| running.slot.logic());
        self.plan.role != MoveRole::Run
            || logic.is_none_or(|logic| matches!(logic, BuiltOperator::Operator(own) if own.may_block()))
    }

    /// Returns whether its status and levels can wait for a later turn.
    pub fn is_steady(&self) -> bool {
        self.runs()
            && !self.is_awaited()
            && !self.running.as_ref().is_some_and(RunningOperator::has_made_a_rare_survey)
    }

    pub fn is_source(&self) -> bool {
        self.plan.inputs.is_empty()
    }
}

#[cfg(test)]
mod tests;
