//! Gives one task its turns: it applies commands and frames, does a slice of work, and reports on it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use weir_mesh::Shutdown;
use weir_model::pipeline::priority::Ration;
use weir_operators::api::{
    OperatorContext,
    clock::{self, MILLISECOND, Nanos},
    state::MemoryStore,
};
use weir_proto::{
    v1 as pb,
    worker::{self as wire, from_worker},
};

use super::{
    Shared, bookkeeping::Bookkeeping, checkpointer::SnapshotRequest, pool::OperatorHandle,
    run_queue::Scheduled, turn_timer::TurnTimer,
};
use crate::{
    operator::{
        cut::Cut,
        meter::{Activity, Levels, Meter},
        slice::WorkBudget,
        tap::Taps,
    },
    plan::Plan,
    storage::round::Part,
    stream::outbox::SYNC_DELAY,
    task::{CheckpointAck, CheckpointUrgency, Envelope, Saved, SnapshotPart, Task, TaskContext},
};

const PROGRESS_REPORTS: Nanos = 200 * MILLISECOND;
/// An operator checks this often whether its files have arrived.
const FILE_POLL: Nanos = 10 * MILLISECOND;
/// A slice's length bounds how long an urgent event or a move waits for each operator.
const SLICE_CPU: Nanos = MILLISECOND;
const LONGEST_SLICE: Nanos = 100 * MILLISECOND;
const FEWEST_EVENTS: usize = 16;
const MOST_EVENTS: usize = 1024;
/// While urgent events take all of a worker's CPU, each operator still gets a slice this often.
const LONGEST_FAST: Nanos = 100 * MILLISECOND;
/// Saving more state than this takes longer than a slice.
const LARGE_STATE_BYTES: u64 = 256 << 10;
const LITTLE_MAIL_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct Commands {
    plan: Option<Box<Plan>>,
    stop: bool,
    /// The operator's last cut is on disk, in a checkpoint of this generation.
    pub written: Option<u64>,
    pub inspections: Vec<wire::Inspect>,
    pub receipts: Vec<CheckpointAck>,
    pub cut: Option<SnapshotRequest>,
}

/// The worker keeps one of these for each of its operators.
pub struct Member {
    pub incarnation: u64,
    pub handle: OperatorHandle,
    pub meter: Arc<Mutex<Meter>>,
    pub stopping: Shutdown,
}

impl Member {
    /// The operator waits for its first plan, so that it can be made known before it sends.
    pub fn start(name: &str, incarnation: u64, saved: Saved, shared: &Arc<Shared>) -> Member {
        let (meter, stopping) = (Arc::default(), Shutdown::new());
        let handle = shared.pool.add(|handle| {
            let woken = Arc::new(AtomicBool::new(false));
            let (is_woken, own_handle) = (woken.clone(), handle.clone());
            // One call is enough until the next turn, and more would contend for the pool's lock.
            let wake = move || {
                if !is_woken.swap(true, Ordering::AcqRel) {
                    handle.order(|_| {})
                }
            };
            Runner {
                context: TaskContext {
                    node: shared.node.clone(),
                    operator: OperatorContext {
                        is_standby: false,
                        host: shared.host.clone(),
                        wake: Arc::new(wake),
                        stopping: stopping.clone(),
                        // The operator's slot gives it its own.
                        store: MemoryStore::default().shared(),
                    },
                    files: shared.files.clone(),
                    order_log: shared.order_log.clone(),
                },
                handle: own_handle,
                woken,
                name: name.to_owned(),
                shared: shared.clone(),
                meter: Arc::clone(&meter),
                task: None,
                saved,
                next_plan: None,
                cut_round: 0,
                asked: CheckpointUrgency::None,
                sizer: SliceSizer { events: FEWEST_EVENTS, served_at: 0 },
                reported: (pb::OperatorStatus::default(), Nanos::MIN),
                taps: Taps::default(),
                redrive: None,
                bookkeeping: Bookkeeping::default(),

                fusable: Default::default(),
                stepped_at: 0,
                wake_at: None,
                may_block: true,
                has_large_state: false,
            }
        });
        Member { incarnation, handle, meter, stopping }
    }

    pub fn converge(&self, plan: Plan) {
        self.handle.order(|commands| commands.plan = Some(plan.into()));
    }

    pub fn stop(self) -> OperatorHandle {
        self.stopping.cancel();
        self.handle.order(|commands| commands.stop = true);
        self.handle
    }
}

struct SliceSizer {
    events: usize,
    served_at: Nanos,
}

impl SliceSizer {
    fn allowance(&mut self, now: Nanos, ration: Ration) -> WorkBudget {
        let ration = if ration == Ration::Urgent && now - self.served_at > LONGEST_FAST {
            Ration::All
        } else {
            ration
        };
        if ration == Ration::All {
            self.served_at = now;
        }
        WorkBudget { ration, events: self.events }
    }

    fn learn(&mut self, events: u64, cpu: Nanos) {
        if events >= FEWEST_EVENTS as u64 {
            self.events =
                ((events as Nanos * SLICE_CPU / cpu.max(1)) as usize).clamp(FEWEST_EVENTS, MOST_EVENTS);
        }
    }
}

pub struct Runner {
    name: String,
    shared: Arc<Shared>,
    context: TaskContext,
    handle: OperatorHandle,
    woken: Arc<AtomicBool>,
    meter: Arc<Mutex<Meter>>,
    task: Option<Task>,
    /// The saved snapshot waits here until there is a task to take it.
    saved: Saved,
    /// The old plan stays in force until this one's files are here.
    next_plan: Option<Box<Plan>>,
    /// These are the last round in which the operator was cut, and the need that it has reported since.
    cut_round: u64,
    asked: CheckpointUrgency,
    sizer: SliceSizer,
    reported: (pb::OperatorStatus, Nanos),
    taps: Taps,
    /// The question with this id is answered once its dead letters have been handled.
    redrive: Option<u64>,
    bookkeeping: Bookkeeping,

    /// The rest is what the run queue asks about. It may not call the logic, so each turn leaves the answers.
    fusable: Arc<[String]>,
    stepped_at: Nanos,
    wake_at: Option<Nanos>,
    may_block: bool,
    has_large_state: bool,
}

impl Scheduled for Runner {
    fn wake_at(&self) -> Option<Nanos> {
        // Events that a fused receiver does not take may have to be spooled.
        let retry_at = self.has_events_to_hand_over().then_some(self.stepped_at + SYNC_DELAY);
        self.wake_at.into_iter().chain(retry_at).chain(self.bookkeeping.wake_at()).min()
    }

    fn has_events_to_hand_over(&self) -> bool {
        self.task.as_ref().is_some_and(Task::has_events_to_hand_over)
    }

    fn may_block(&self, Commands { plan, stop, cut, .. }: &Commands) -> bool {
        let is_long_cut = cut.as_ref().is_some_and(|cut| cut.last || self.has_large_state);
        self.may_block || self.next_plan.is_some() || plan.is_some() || *stop || is_long_cut
    }

    fn fusable(&self) -> Arc<[String]> {
        self.fusable.clone()
    }

    fn hand_over(&mut self, receiver: &mut Runner, now: Nanos) -> [bool; 2] {
        let Some((from, to)) = self.task.as_mut().zip(receiver.task.as_mut()) else { return [false; 2] };
        // What crosses before the receiver's cut is in that cut, so copies are needed only from then on.
        let round = self.shared.checkpoints.round();
        let handed = from.hand_over(to, round > self.cut_round && round == receiver.cut_round);
        if handed.events > 0 {
            self.meter.lock().on_handed_on(handed.events, now);
            receiver.meter.lock().on_handed(&self.name, handed.events, now);
        }
        [handed.frees_sender, handed.events > 0]
    }
}

impl Runner {
    /// Returns false if the operator has ended.
    pub fn turn(
        &mut self,
        mail: Vec<Envelope>,
        commands: Commands,
        now: Nanos,
        timer: &mut TurnTimer,
    ) -> bool {
        let Commands { plan, stop, written, inspections, receipts, cut } = commands;
        let has_commands = plan.is_some()
            || !inspections.is_empty()
            || written.is_some()
            || !receipts.is_empty()
            || cut.is_some();
        let mail_bytes: usize = mail.iter().map(|envelope| envelope.events.bytes.len()).sum();
        self.woken.swap(false, Ordering::AcqRel);
        if plan.is_some() {
            self.next_plan = plan;
        }
        let fetching = self.next_plan.as_ref().and_then(|plan| self.fetching(plan));
        if let Some(plan) = self.next_plan.take_if(|_| fetching.is_none()) {
            self.converge(*plan);
        }
        if stop || cut.as_ref().is_some_and(|cut| cut.last) {
            self.shared.throttle.lock().set_behind(&self.name, std::iter::empty());
            self.cut(cut.filter(|_| !stop));
            self.shared.stir(|| {});
            return false;
        }
        if let Some(task) = &mut self.task {
            written.inspect(|generation| task.on_written(*generation, now));
            receipts.iter().for_each(|receipt| task.on_safe(receipt, now));
            for wire::Inspect { id, query, redrive } in inspections {
                match redrive.map(|letters| task.redrive(letters)) {
                    Some(Ok(())) => self.redrive = Some(id),
                    Some(Err(error)) => {
                        self.shared.answer(id, pb::ReplicaState { error, ..Default::default() })
                    }
                    None => self.shared.answer(id, task.inspect(&query.unwrap_or_default())),
                }
            }
            for envelope in mail {
                if envelope.events.count > 0 {
                    let transit = clock::age(envelope.sent_at, now);
                    self.meter.lock().on_batch(&envelope.frame.from, envelope.events.count as usize, transit);
                }
                task.on_frame(envelope, now);
            }
        }
        let activity = self.step();
        self.wake_at = self.wake_at.into_iter().chain(fetching.as_ref().map(|_| now + FILE_POLL)).min();
        let might_block =
            std::mem::replace(&mut self.may_block, self.task.as_ref().is_none_or(Task::may_block));
        let is_plain = !(might_block || self.may_block || has_commands || fetching.is_some());
        // Frames bring bytes that a sender keeps until the next checkpoint, so they must not go unnoticed for long.
        let is_routine =
            is_plain && mail_bytes < LITTLE_MAIL_BYTES && self.task.as_ref().is_some_and(Task::is_steady);
        let levels = if self.bookkeeping.is_due(is_routine, now) {
            self.cut(cut);
            self.keep_books(fetching)
        } else {
            Levels::Unchanged
        };
        let ended = clock::now();
        let cpu = timer.end_turn(is_plain.then_some(ended - now), ended, clock::thread_cpu);
        self.account(activity, cpu, levels);
        true
    }

    /// Reports the operator's status, which is `fetching` if that is given, and returns its levels.
    fn keep_books(&mut self, fetching: Option<pb::OperatorStatus>) -> Levels {
        let checkpoint_error = self.shared.checkpoints.failure.read().clone();
        let status = fetching
            .or_else(|| Some(pb::OperatorStatus { checkpoint_error, ..self.task.as_ref()?.status() }));
        status.into_iter().for_each(|status| self.report(status));
        let levels = self.task.as_ref().and_then(|task| task.levels(self.stepped_at));
        self.has_large_state = levels
            .as_ref()
            .is_some_and(|(own, _)| own.state_bytes - own.keyed_state_bytes > LARGE_STATE_BYTES);
        levels.map_or(Levels::Absent, |(own, overdue)| Levels::New(own, overdue))
    }

    /// Does a slice of work and sends the frames that are due.
    fn step(&mut self) -> Activity {
        let (shared, now) = (&self.shared, clock::now());
        (self.stepped_at, self.wake_at) = (now, None);
        let Some(task) = &mut self.task else { return Default::default() };
        // The round is read after the mail was taken, so no credit in the mail is from a round not yet seen.
        let holding = shared.checkpoints.round() > self.cut_round;
        let mut activity = Activity::watching(shared.watched(&self.name));
        let (ration, throttled_until) = shared.throttle.lock().ration(&self.name, now, clock::process_cpu);
        // Sources wait while checkpoints fail, or a crash would repeat more and more events.
        task.disk_fails = !shared.checkpoints.failure.read().is_empty();
        let waits = task.is_source() && task.disk_fails;
        let allowance = self.sizer.allowance(now, if waits { Ration::Nothing } else { ration });
        let mut frames = Vec::new();
        let wake_at = task.step(now, allowance, holding, &mut activity, &mut frames);
        let is_idle = !task.is_source() && activity.left_waiting == [0; 2];
        self.wake_at = match throttled_until {
            // Asking for CPU costs some, so under a low limit idle operators could keep their worker in debt for ever.
            Some(until) if ration == Ration::Nothing && is_idle => wake_at.map(|at| at.max(until)),
            _ => throttled_until.into_iter().chain(wake_at.filter(|_| ration != Ration::Nothing)).min(),
        };
        shared.throttle.lock().set_behind(&self.name, task.behind());
        if task.take_wants_sync() {
            shared.syncer.ask(&shared.order_log, self.handle.clone());
        }
        activity.elapsed = clock::now() - now;
        shared.send(frames);
        activity
    }

    /// Passes on what the turn has shown and cost.
    fn account(&mut self, mut activity: Activity, cpu: Nanos, levels: Levels) {
        let (shared, now) = (&self.shared, self.stepped_at);
        for tapped in self.taps.show(&self.name, &shared.node, std::mem::take(&mut activity.tapped), now) {
            shared.tell_agent(from_worker::Message::Tapped(tapped));
        }
        shared.hand_over(std::mem::take(&mut activity.dead_letters));
        if let Some(id) = self.redrive.take_if(|_| self.task.as_ref().is_some_and(Task::has_redriven)) {
            shared.answer(id, pb::ReplicaState::default());
        }
        shared.report_strain(now, activity.endangered);
        // A program's calls take little of this thread's CPU, and a move must not wait long for one.
        self.sizer.learn(activity.events_in, cpu.max(activity.elapsed / (LONGEST_SLICE / SLICE_CPU)));
        shared.stir(|| self.meter.lock().record(now, activity, cpu, levels));
    }

    /// Returns the status to report while some of a plan's files are missing.
    fn fetching(&self, plan: &Plan) -> Option<pb::OperatorStatus> {
        let (store, files) = (&self.shared.host.files, || plan.spec.files.values());
        files().any(|file| !store.has(file)).then(|| pb::OperatorStatus {
            state: pb::OperatorState::Fetching.into(),
            generation: plan.generation,
            transferred_bytes: files().map(|file| store.bytes_of(file)).sum(),
            ..Default::default()
        })
    }

    fn converge(&mut self, plan: Plan) {
        let fusable = plan.outputs.iter().filter(|(_, output)| output.receiver.shares_fate);
        self.fusable = fusable.map(|(name, _)| name.clone()).collect();
        let (inputs, outputs) =
            (plan.inputs.keys().cloned().collect(), plan.outputs.keys().cloned().collect());
        self.meter.lock().describe(&self.name, plan.epoch, inputs, outputs);
        match &mut self.task {
            Some(task) => task.converge(plan, clock::now()),
            None => {
                let saved = std::mem::replace(&mut self.saved, Ok(None));
                let task = self.task.insert(Task::new(plan, saved, self.context.clone(), clock::now()));
                // One operator reports the loss for the whole worker.
                self.shared.setback.lock().take().into_iter().for_each(|reason| task.note_loss(&reason));
            }
        }
    }

    /// Takes part in a round if it is told to, and asks for the next when it needs one.
    fn cut(&mut self, order: Option<SnapshotRequest>) {
        let mut task = self.task.as_mut();
        if let Some(SnapshotRequest { round, last, reply }) = order {
            let unused = || {
                let cut =
                    self.saved.clone().unwrap_or_default().map(|snapshot| Cut { snapshot, ..Cut::default() });
                SnapshotPart { part: Part { cut, ..Part::default() }, ..SnapshotPart::default() }
            };
            let _ = reply.try_send(task.as_mut().map_or_else(unused, |task| task.cut(clock::now(), last)));
            (self.cut_round, self.asked) = (round, CheckpointUrgency::None);
        }
        if let Some(need) = task.map(|task| task.need()).filter(|need| *need > self.asked) {
            self.asked = need;
            self.shared.checkpoints.ask(need);
        }
    }

    /// Reports a change of state at once, and the progress of a transfer only now and then.
    fn report(&mut self, status: pb::OperatorStatus) {
        let ((last, at), now) = (&mut self.reported, self.stepped_at);
        if status == *last {
            return;
        }
        let changed =
            pb::OperatorStatus { transferred_bytes: last.transferred_bytes, ..status.clone() } != *last;
        if changed || now >= *at + PROGRESS_REPORTS {
            if !status.error.is_empty() && status.error != last.error {
                tracing::warn!(operator = self.name, "{}", status.error);
            }
            self.shared.report(&self.name, status.clone());
            (*last, *at) = (status, now);
        }
    }
}
