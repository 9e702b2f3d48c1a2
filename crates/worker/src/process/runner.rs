//! The thread that drives one task. A thread each keeps CPU time apart, and lets operators block on files.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Receiver, SyncSender},
    },
    thread::JoinHandle,
    time::Duration,
};

use parking_lot::Mutex;
use weir_mesh::Shutdown;
use weir_model::pipeline::priority::Ration;
use weir_operators::api::{
    OperatorContext,
    clock::{self, MILLISECOND, Nanos},
};
use weir_proto::{v1 as pb, worker::from_worker};

use super::{Shared, checkpointer::SnapshotRequest};
use crate::{
    operator::{
        meter::{Activity, Meter},
        slice::WorkBudget,
        tap::Taps,
    },
    plan::Plan,
    task::{CheckpointAck, CheckpointUrgency, Envelope, Saved, SnapshotPart, Task},
};

/// A frame that finds the mailbox full is dropped, and sent again like any lost one.
const MAILBOX_FRAMES: usize = 4096;
const PROGRESS_REPORTS: Nanos = 200 * MILLISECOND;
/// An operator checks this often whether its files have arrived.
const FILE_POLL: Nanos = 10 * MILLISECOND;
/// A slice's length bounds how long an urgent event or a move waits for the operator to notice it.
const SLICE_CPU: Nanos = MILLISECOND;
const FEWEST_EVENTS: usize = 16;
const MOST_EVENTS: usize = 1024;
/// While urgent events take all of a worker's CPU, each operator still gets a slice this often.
const LONGEST_FAST: Nanos = 100 * MILLISECOND;

/// `None` only wakes the thread.
pub type Mailbox = SyncSender<Option<Box<Envelope>>>;

/// Commands are kept apart from the mailbox, so that they are never dropped and never wait.
#[derive(Default)]
pub struct Commands {
    plan: Option<Plan>,
    stop: bool,
    /// The operator's last cut is on disk.
    pub written: bool,
    pub receipts: Vec<CheckpointAck>,
    pub cut: Option<SnapshotRequest>,
}

/// Other threads reach an operator's thread through this.
#[derive(Clone)]
pub struct OperatorHandle {
    pub mailbox: Mailbox,
    orders: Arc<Mutex<Commands>>,
}

impl OperatorHandle {
    pub fn order(&self, change: impl FnOnce(&mut Commands)) {
        change(&mut self.orders.lock());
        let _ = self.mailbox.try_send(None);
    }
}

impl PartialEq for OperatorHandle {
    fn eq(&self, other: &OperatorHandle) -> bool {
        Arc::ptr_eq(&self.orders, &other.orders)
    }
}

pub struct Runner {
    pub incarnation: u64,
    pub remote: OperatorHandle,
    pub meter: Arc<Mutex<Meter>>,
    pub stopping: Shutdown,
    thread: JoinHandle<()>,
}

impl Runner {
    /// The thread waits for its first plan, so that its mailbox can be made known before it sends.
    pub fn spawn(name: &str, incarnation: u64, saved: Saved, shared: Arc<Shared>) -> std::io::Result<Runner> {
        let (mailbox, mail) = mpsc::sync_channel(MAILBOX_FRAMES);
        let (meter, orders) = (Arc::default(), Arc::default());
        let (woken, waker, stopping) = (Arc::new(AtomicBool::new(false)), mailbox.clone(), Shutdown::new());
        let is_woken = woken.clone();
        // One wake-up is enough, and more would crowd frames out of the mailbox.
        let wake = move || _ = is_woken.swap(true, Ordering::AcqRel) || waker.try_send(None).is_ok();
        let driver = Driver {
            context: OperatorContext {
                host: shared.host.clone(),
                wake: Arc::new(wake),
                stopping: stopping.clone(),
            },
            woken,
            name: name.to_owned(),
            shared,
            mail,
            meter: Arc::clone(&meter),
            orders: Arc::clone(&orders),
            saved,
            cut_round: 0,
            asked: CheckpointUrgency::None,
        };
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(move || driver.run())?;
        Ok(Runner { incarnation, remote: OperatorHandle { mailbox, orders }, meter, stopping, thread })
    }

    pub fn converge(&self, plan: Plan) {
        self.remote.order(|orders| orders.plan = Some(plan));
    }

    pub fn stop(self) -> JoinHandle<()> {
        self.stopping.cancel();
        self.remote.order(|orders| orders.stop = true);
        self.thread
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

struct Driver {
    name: String,
    shared: Arc<Shared>,
    context: OperatorContext,
    woken: Arc<AtomicBool>,
    mail: Receiver<Option<Box<Envelope>>>,
    meter: Arc<Mutex<Meter>>,
    orders: Arc<Mutex<Commands>>,
    /// The saved snapshot waits here until there is a task to take it.
    saved: Saved,
    /// These are the last round in which the operator was cut, and the need that it has reported since.
    cut_round: u64,
    asked: CheckpointUrgency,
}

impl Driver {
    fn run(mut self) {
        let (mut task, mut pace): (Option<Task>, _) =
            (None, SliceSizer { events: FEWEST_EVENTS, served_at: 0 });
        let mut reported = (pb::OperatorStatus::default(), Nanos::MIN);
        let (mut wake_at, mut cpu_before, mut frames) = (None, clock::thread_cpu(), Vec::new());
        let (mut next_plan, mut taps) = (None, Taps::default());
        loop {
            let wait = wake_at
                .map_or(Duration::from_secs(3600), |at| Duration::from_nanos(clock::age(clock::now(), at)));
            let first = self.mail.recv_timeout(wait).ok();
            let mail: Vec<_> =
                first.into_iter().chain(self.mail.try_iter().take(MAILBOX_FRAMES)).flatten().collect();
            // The round is read after the mail, so no credit in the mail is from a round not yet seen.
            let round = self.shared.checkpoints.round();
            let Commands { plan, stop, written, receipts, cut } = std::mem::take(&mut *self.orders.lock());
            self.woken.swap(false, Ordering::AcqRel);
            // The old plan stays in force until the new one's files are here.
            next_plan = plan.or(next_plan);
            let fetching = next_plan.as_ref().and_then(|plan| self.fetching(plan));
            if let Some(plan) = next_plan.take_if(|_| fetching.is_none()) {
                self.converge(&mut task, plan);
            }
            if stop || cut.as_ref().is_some_and(|cut| cut.last) {
                self.shared.throttle.lock().set_behind(&self.name, std::iter::empty());
                return self.cut(cut.filter(|_| !stop), task.as_mut());
            }
            let poll_at = fetching.as_ref().map(|_| clock::now() + FILE_POLL);
            let Some(task) = &mut task else {
                fetching.into_iter().for_each(|status| self.report(status, &mut reported, clock::now()));
                self.cut(cut, None);
                wake_at = poll_at;
                continue;
            };
            if written {
                task.on_written();
            }
            receipts.iter().for_each(|receipt| task.on_safe(receipt));
            let arrived_at = clock::now();
            for addressed in mail {
                if let Some(pb::frame::Body::Batch(batch)) = &addressed.frame.body {
                    let transit = clock::age(addressed.sent_at, arrived_at);
                    self.meter.lock().on_batch(&addressed.frame.from, batch.events.len(), transit);
                }
                task.on_frame(*addressed, arrived_at);
            }

            let (now, mut activity) =
                (clock::now(), Activity { watched: self.shared.watched(&self.name), ..Activity::default() });
            let (ration, throttled_until) =
                self.shared.throttle.lock().ration(&self.name, now, clock::process_cpu);
            let checkpoint_error = self.shared.checkpoints.failure.read().clone();
            // Sources wait while checkpoints fail, or a crash would repeat more and more events.
            let waits = task.is_source() && !checkpoint_error.is_empty();
            let allowance = pace.allowance(now, if waits { Ration::Nothing } else { ration });
            wake_at = task.step(now, allowance, round > self.cut_round, &mut activity, &mut frames);
            wake_at = throttled_until
                .into_iter()
                .chain(wake_at.filter(|_| ration != Ration::Nothing))
                .chain(poll_at)
                .min();
            self.shared.throttle.lock().set_behind(&self.name, task.behind());
            activity.elapsed = clock::now() - now;
            frames.drain(..).for_each(|frame| self.shared.send(frame));
            self.cut(cut, Some(task));

            for tapped in taps.show(&self.name, &self.shared.node, std::mem::take(&mut activity.tapped), now)
            {
                self.shared.tell_agent(from_worker::Message::Tapped(tapped));
            }
            let status = fetching.unwrap_or_else(|| pb::OperatorStatus { checkpoint_error, ..task.status() });
            self.report(status, &mut reported, now);
            self.shared.report_strain(now, activity.endangered);
            let cpu = clock::thread_cpu();
            let used = cpu - std::mem::replace(&mut cpu_before, cpu);
            pace.learn(activity.events_in, used);
            self.meter.lock().record(now, activity, used, task.levels(now));
        }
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

    fn converge(&mut self, task: &mut Option<Task>, plan: Plan) {
        let (inputs, outputs) =
            (plan.inputs.keys().cloned().collect(), plan.outputs.keys().cloned().collect());
        self.meter.lock().describe(&self.name, plan.epoch, inputs, outputs);
        match task {
            Some(task) => task.converge(plan, clock::now()),
            None => {
                let saved = std::mem::replace(&mut self.saved, Ok(None));
                let task = task.insert(Task::new(plan, saved, self.context.clone(), clock::now()));
                // One operator reports the loss for the whole worker.
                self.shared.setback.lock().take().into_iter().for_each(|reason| task.note_loss(&reason));
            }
        }
    }

    /// Takes part in a round if it is told to, and asks for the next when it needs one.
    fn cut(&mut self, order: Option<SnapshotRequest>, mut task: Option<&mut Task>) {
        if let Some(SnapshotRequest { round, last, reply }) = order {
            let unused = || SnapshotPart {
                snapshot: self.saved.clone().unwrap_or_default(),
                ..SnapshotPart::default()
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
    fn report(&self, status: pb::OperatorStatus, (last, at): &mut (pb::OperatorStatus, Nanos), now: Nanos) {
        let changed =
            pb::OperatorStatus { transferred_bytes: last.transferred_bytes, ..status.clone() } != *last;
        if changed || (status != *last && now >= *at + PROGRESS_REPORTS) {
            if !status.error.is_empty() && status.error != last.error {
                tracing::warn!(operator = self.name, "{}", status.error);
            }
            self.shared.report(&self.name, status.clone());
            (*last, *at) = (status, now);
        }
    }
}
