//! One operator's life on one node: it runs, or it is on its way in or out.
//!
//! A task has no thread, socket or clock of its own, so tests can drive many through any order
//! of assignments and any loss of frames.

mod arrival;
mod checkpointing;
mod departure;
mod fetch;
mod fusion;
mod intake;
mod moving;
mod offering;
mod overlap;
mod rescale;
mod restoring;

use std::sync::Arc;

use checkpointing::CheckpointStatus;
pub use checkpointing::{CheckpointAck, CheckpointUrgency, SnapshotPart};
use fetch::Fetch;
use moving::Moving;
use rescale::Exchange;
use restoring::Unopened;
use weir_model::pipeline::{
    priority::Ration,
    replicas::{self, Division},
    template::split_far_name,
};
use weir_operators::api::{
    BuiltOperator, Condition, OperatorContext,
    clock::{MILLISECOND, Nanos},
    state::{StateStore, TABLES},
};
use weir_proto::v1::{self as pb, MovePhase, OperatorState, frame::Body};

use crate::{
    operator::{
        meter::Activity, order_log::OrderLog, running::RunningOperator, slice::WorkBudget, slot::OperatorSlot,
    },
    plan::{MoveRole, Plan, Side},
    state::files::Files,
    stream::packed::{Packed, Payload},
};

const MOST_FENCES: usize = 16;
/// An operator that is slowed down for its move takes its events in steps this far apart.
const PACED_TICK: Nanos = 5 * MILLISECOND;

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

#[derive(Clone)]
pub struct TaskContext {
    pub node: String,
    pub operator: OperatorContext,
    pub files: Arc<Files>,
    pub order_log: Arc<OrderLog>,
}

/// Gathers the frames of one step.
struct Sender<'a> {
    from: Arc<str>,
    now: Nanos,
    for_copies: bool,
    out: &'a mut Vec<Envelope>,
}

impl Sender<'_> {
    fn send(&mut self, epoch: u64, to: &str, node: &str, Payload(body, events): Payload) {
        let frame = pb::Frame { from: self.from.to_string(), to: to.to_owned(), epoch, body: Some(body) };
        self.out.push(Envelope {
            node: node.to_owned(),
            frame,
            events,
            sent_at: self.now,
            for_copies: self.for_copies,
        });
    }
}

pub struct Task {
    name: Arc<str>,
    context: TaskContext,
    /// Its epoch is the one that the task runs under, which a move can raise before the analyzer knows.
    plan: Plan,
    /// An arriving operator is absent until its snapshot is here.
    running: Option<RunningOperator>,
    /// This is built before the snapshot arrives, so that its files and program add nothing to the pause.
    standby: Option<OperatorSlot>,
    moving: Moving,
    /// This is whether it was to run here, and under which epoch, when that was last looked at.
    placed: (bool, u64),
    /// This is when it next tells its neighbours where it runs, and how long it then waits.
    presence: Option<(Nanos, Nanos)>,
    exchange: Exchange,
    fetch: Option<Fetch>,
    unopened: Option<Unopened>,
    /// This says why a snapshot could not be used.
    refusal: Option<String>,
    checkpointing: CheckpointStatus,
    /// The worker's last checkpoint could not be written.
    pub disk_fails: bool,
    /// A neighbour has said that this operator was replaced.
    fenced: bool,
    /// These replaced neighbours must be told so. Each entry has an operator, its old node and its new epoch.
    fences: Vec<(String, String, u64)>,
}

impl Task {
    pub fn new(plan: Plan, saved: Saved, context: TaskContext, now: Nanos) -> Task {
        let mut task = Task {
            name: plan.spec.name.as_str().into(),
            context,
            placed: (false, plan.epoch),
            plan: plan.clone(),
            running: None,
            standby: None,
            moving: Moving::No,
            presence: None,
            exchange: Exchange::default(),
            fetch: None,
            unopened: None,
            refusal: None,
            checkpointing: CheckpointStatus::default(),
            disk_fails: false,
            fenced: false,
            fences: Vec::new(),
        };
        // An arriving operator must not take the state that an earlier stay has left here.
        let arrival = if let MoveRole::Arrive(pending) = &plan.role { Some(pending.id) } else { None };
        let epoch = arrival.map(|id| id.max(plan.epoch)).or(plan.recovery.as_ref().map(|_| plan.epoch));
        let is_own = |saved: &pb::OperatorSnapshot| {
            saved.instance == plan.incarnation && epoch.is_none_or(|own| saved.epoch == own)
        };
        match saved.map(|saved| saved.filter(is_own)) {
            Ok(Some(saved)) => {
                let is_safe = !plan.guarded && arrival.is_none_or(|id| saved.committed_move == id);
                task.recover(saved, is_safe, now);
            }
            Ok(None) => {}
            Err(cause) => task.refusal = Some(cause),
        }
        task.placed.0 = false;
        task.remember_move(now);
        task.converge(plan, now);
        task
    }

    pub fn converge(&mut self, plan: Plan, now: Nanos) {
        let before = std::mem::replace(&mut self.plan, plan);
        self.fenced = false;
        self.follow_move(now);
        let is_blank = self.running.is_none() && self.refusal.is_none();
        match &self.plan.role {
            MoveRole::Arrive(_) | MoveRole::Parked => {}
            _ if self.plan.recovery.is_some()
                && (self.plan.epoch != before.epoch || is_blank && self.fetch.is_none()) =>
            {
                self.forget();
                self.fetch = Some(Fetch::new(self.context.files.clone()));
            }
            MoveRole::Leave(pending) if pending.phase() == MovePhase::Committed => {}
            _ if self.plan.recovery.is_none() && is_blank => self.start_afresh(now),
            _ => {}
        }
        self.running.iter_mut().for_each(|running| running.reconfigure(&self.plan, now));
        self.settle_move(now);
        self.follow_rescale(before.rescale.as_ref());
    }

    fn forget(&mut self) {
        (self.running, self.standby, self.refusal, self.unopened, self.fetch) =
            (None, None, None, None, None);
        (self.checkpointing, self.exchange) = Default::default();
    }

    fn runs(&self) -> bool {
        !self.fenced && self.is_placed()
    }

    pub fn on_frame(&mut self, Envelope { node, frame, events, sent_at, .. }: Envelope, now: Nanos) {
        match &frame.body {
            Some(
                body @ (Body::Chunk(_)
                | Body::ChunkAck(_)
                | Body::FileRequest(_)
                | Body::FilePiece(_)
                | Body::Handover(_)),
            ) => {
                if *frame.from == *self.name {
                    self.on_move_frame(&node, body, sent_at, now);
                } else if !frame.from.is_empty() {
                    self.on_rescale_frame(&node, &frame.from, body, sent_at, now);
                } else if let Some(fetch) = &mut self.fetch
                    && self.plan.recovery.as_ref().is_some_and(|recovery| recovery.holder == node)
                    && let Some(copy) =
                        fetch.on_frame(body, (&self.name, self.plan.incarnation), sent_at, now)
                {
                    self.on_copy(copy, now);
                }
            }
            // The state of a stopped operator must stay what its snapshot says. A target that waits for the commit
            // queues what comes.
            _ if self.is_placed() || matches!(self.moving, Moving::In(_)) => {
                self.on_stream_frame(node, frame, &events, sent_at)
            }
            _ => {}
        }
    }

    fn on_stream_frame(&mut self, node: String, frame: pb::Frame, events: &Packed, sent_at: Nanos) {
        let Some(running) = &mut self.running else { return };
        let Some(neighbour) = running.neighbour(&frame.from) else { return };
        match (&frame.body, neighbour.may_speak(&node, frame.epoch)) {
            (Some(Body::Fence(fence)), may_speak) => {
                self.fenced |= may_speak && fence.epoch > self.plan.epoch;
                running
                    .slot
                    .operator()
                    .filter(|_| self.fenced)
                    .into_iter()
                    .for_each(|own| own.on_ownership(None))
            }
            // A quiesce stops instances' batches as it stops sources. The instances will send them again.
            (Some(Body::Batch(_)), _) if self.plan.quiesced && split_far_name(&frame.from).is_some() => {}
            (body, true) => {
                // An old replica can retire only when its events are in a checkpoint here.
                let is_old =
                    self.plan.rescale.as_ref().is_some_and(|own| own.side_of(&frame.from) == Some(Side::Old));
                self.checkpointing.is_asked |= is_old
                    && matches!(body, Some(Body::Sync(sync)) if sync.lanes.iter().any(|lane| lane.sent > lane.retained));
                running.on_frame(&node, frame, events, sent_at)
            }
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
        let out = &mut Sender { from: self.name.clone(), now, for_copies: false, out };
        for (to, node, epoch) in self.fences.drain(..) {
            out.send(self.plan.epoch, &to, &node, Body::Fence(pb::Fence { epoch }).into());
        }
        if let Some((fetch, recovery)) = self.fetch.as_mut().zip(self.plan.recovery.as_ref()) {
            out.for_copies = true;
            return fetch.flush(now, |request| {
                out.send(self.plan.epoch, &recovery.from, &recovery.holder, request.into())
            });
        }
        self.retry_opening(now);
        let working = if self.runs() { self.work(now, allowance, holding, activity, out) } else { None };
        let (ran, moving) = (self.runs(), self.step_move(now, out));
        let rescaling = if self.runs() { self.step_rescale(now, out) } else { None };
        let resuming = (self.runs() && !ran).then_some(now);
        [working, moving, rescaling, resuming, self.unopened.as_ref().map(|own| own.retry_at)]
            .into_iter()
            .flatten()
            .min()
    }

    fn work(
        &mut self,
        now: Nanos,
        mut allowance: WorkBudget,
        holding: bool,
        activity: &mut Activity,
        out: &mut Sender,
    ) -> Option<Nanos> {
        // Shedding waits until the move is final, since the old owner would not drop the same events.
        let (is_owner, plan, running) = (self.is_owner(), &self.plan, self.running.as_mut()?);
        let mut paced_at = None;
        if let Moving::Out(departure) = &self.moving {
            allowance.events = allowance
                .events
                .min(departure.allowance(running.ordering.taken, now).try_into().unwrap_or(usize::MAX));
            if allowance.events == 0 {
                (allowance, paced_at) =
                    (WorkBudget { ration: Ration::Nothing, events: 1 }, Some(now + PACED_TICK));
            }
        }
        running.tend(now, holding);
        if is_owner {
            running.shed(now, activity);
        }
        let more = running.work(plan, is_owner, now, allowance, activity);
        // A source that is behind reads rows that are stale already.
        if is_owner && plan.inputs.is_empty() {
            running.shed(now, activity);
        }
        running.flush(plan, now, activity, |to, neighbour, body| {
            out.send(plan.epoch, to, &neighbour.node, body)
        });
        if more { Some(now) } else { running.wake_at(now).into_iter().chain(paced_at).min() }
    }

    /// Returns, once, that its output is waiting for the order log to be synced.
    pub fn take_wants_sync(&mut self) -> bool {
        self.running.as_mut().is_some_and(|running| std::mem::take(&mut running.ordering.wants_sync))
    }

    pub fn status(&self) -> pb::OperatorStatus {
        let slot = self.running.as_ref().map(|running| &running.slot).or(self.standby.as_ref());
        let failure = slot.and_then(|slot| slot.failure.as_ref());
        let Condition { trouble, address, mut warning, stateless, is_indivisible } =
            slot.and_then(OperatorSlot::logic).map(BuiltOperator::condition).unwrap_or_default();
        if is_indivisible
            && replicas::parse(&self.name).2 > 1
            && !self.plan.written.config.iter().any(|own| own.fields.contains_key("key"))
        {
            warning =
                "each of its replicas has state of its own, and sees only some events; set `config.key`"
                    .to_owned();
        }
        if let Some(Division::ByKey(fields)) =
            self.plan.division.as_ref().filter(|_| replicas::parse(&self.name).2 > 1)
            && self.running.as_ref().is_some_and(RunningOperator::lacks_keys)
        {
            warning = match fields.join("`, `") {
                none if none.is_empty() => {
                    "the state behind it has no key, so one replica gets all events; set `config.key`"
                        .to_owned()
                }
                key => format!(
                    "its events lack `{key}`, so one replica gets them all; set `config.key` to a field that they have"
                ),
            };
        }
        let fenced = self.fenced.then(|| "it has been replaced on another node".to_owned());
        let error = self.refusal.as_ref().or(fenced.as_ref()).or(failure.map(|(error, _)| error));
        let mut spools = self.running.iter().flat_map(RunningOperator::spools);
        let of_store = || slot?.store.lock().trouble().map(str::to_owned);
        let trouble =
            spools.find_map(|spool| Some(spool.failure.clone()?.0)).or_else(of_store).unwrap_or(trouble);
        let is_committed = self.plan.role.pending().is_some_and(|own| own.phase() == MovePhase::Committed);
        let state = match (&self.moving, self.running.is_some()) {
            _ if error.is_some() => OperatorState::Failed,
            _ if self.fetch.is_some() => OperatorState::Fetching,
            _ if self.awaits_keys() && self.exchange.has_caught_up() => OperatorState::Restored,
            _ if self.awaits_keys() => OperatorState::Prepared,
            _ if self.is_placed() => OperatorState::Running,
            (Moving::In(_), true) => OperatorState::Restored,
            (Moving::In(_), false) if !is_committed => OperatorState::Prepared,
            (_, true) => OperatorState::Paused,
            (_, false) => OperatorState::Empty,
        };
        let fetched = self.fetch.iter().map(Fetch::received_bytes);
        let mut status = pb::OperatorStatus {
            state: state.into(),
            generation: self.plan.generation,
            error: error.cloned().unwrap_or(trouble),
            address,
            transferred_bytes: fetched
                .chain(self.exchange.intakes().map(|intake| intake.received_bytes()))
                .sum(),
            idle: self.plan.quiesced
                && self
                    .running
                    .as_ref()
                    .is_some_and(|running| running.is_idle() && self.checkpointing.covers(running)),
            checkpoint_generation: self.checkpointing.safe_generation,
            warning,
            stateless,
            move_error: self.exchange.error.clone(),
            ..Default::default()
        };
        if self.plan.role.pending().is_some() {
            self.report_move(&mut status);
        }
        status
    }

    /// Takes dead letters as input. The error says why it cannot now.
    pub fn redrive(&mut self, request: pb::Redrive) -> Result<(), String> {
        let is_owner = self.is_owner();
        let running = self.running.as_mut().filter(|_| is_owner).ok_or("it does not run there now")?;
        if !running.redriven.pending.is_empty() {
            return Err("it has yet to handle the letters that it was given before".to_owned());
        }
        running.redriven.accept(request, self.plan.division.as_ref());
        self.checkpointing.is_asked = true;
        Ok(())
    }

    pub fn has_redriven(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.redriven.is_done())
    }

    /// Describes what the operator holds.
    pub fn inspect(&mut self, query: &pb::StateQuery) -> pb::ReplicaState {
        let mut state = pb::ReplicaState {
            operator: self.name.to_string(),
            node: self.context.node.clone(),
            ..Default::default()
        };
        let Some(slot) = self.running.as_mut().map(|running| &mut running.slot) else {
            return pb::ReplicaState { error: "it does not run there now".to_owned(), ..state };
        };
        match slot.operator().map(|operator| operator.show(query)) {
            Some(Ok(entries)) => state.entries = entries,
            Some(Err(error)) => state.error = format!("{error:#}"),
            None => state.error = slot.failure.clone().unwrap_or_default().0,
        }
        let own_bytes = slot.operator().map_or(0, |operator| (operator.state(), operator.state_bytes()).1);
        let mut store = slot.store.lock();
        // A key that cannot be read for show must not stop the operator.
        store.failure = None;
        pb::ReplicaState {
            keys: (0..TABLES).map(|table| store.keys(table)).sum(),
            bytes: own_bytes + store.bytes(),
            ..state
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
        let is_pressed =
            |running: &RunningOperator| running.has_made_a_rare_survey() || running.ordering.wants_checkpoint;
        self.runs() && !self.is_awaited() && !self.running.as_ref().is_some_and(is_pressed)
    }

    pub fn is_source(&self) -> bool {
        self.plan.inputs.is_empty()
    }
}

#[cfg(test)]
mod tests;
