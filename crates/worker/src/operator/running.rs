//! An operator with its streams: everything that moves when it does.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
    sync::Arc,
};

use weir_model::{
    catalog::Role,
    pipeline::{
        priority::{HIGH, NAMES, RANKS, Ration},
        template::split_far_name,
    },
};
use weir_operators::api::{
    BuiltOperator, Out,
    clock::{MILLISECOND, Nanos},
};
use weir_proto::v1::{self as pb, frame::Body};

use super::{
    cut::Cut,
    health::{self, Health},
    inputs::Inputs,
    meter::Activity,
    outputs::Outputs,
    poison::PoisonDetector,
    progress_tracker::ProgressTracker,
    slice::{Slice, WorkBudget},
    slot::OperatorSlot,
};
use crate::{
    plan::{MoveRole, Neighbour, Plan},
    stream::{
        inbox::{self, Inbox},
        liveness::LiveInterval,
        outbox::{self, Outbox},
        packed::{Packed, Payload},
        spool::{self, Spool},
    },
};

pub const SNAPSHOT_FORMAT: u32 = 2;
/// A blocked source still wakes this often, to count the load that it is not taking. So does a blocked timer.
const BLOCKED_TICK: Nanos = 50 * MILLISECOND;

pub struct RunningOperator {
    name: String,
    pub slot: OperatorSlot,
    inputs: Inputs,
    outputs: Outputs,
    totals: pb::OperatorTotals,
    progress_tracker: ProgressTracker,
    health: Health,
    poison: Option<PoisonDetector>,
    /// This is when a source's last read was scheduled, so that one late turn does not delay the next.
    read_at: Nanos,
    spools: Arc<Path>,
}

/// Marks say where an operator's streams stood at a checkpoint. The key is the operator at the other end.
#[derive(Clone, Debug, Default)]
pub struct Marks {
    inputs: BTreeMap<String, inbox::Mark>,
    outputs: BTreeMap<String, outbox::Mark>,
}

/// These running totals grow with what must be kept until an operator's next checkpoint.
#[derive(Clone, Copy)]
pub struct Burden {
    /// Its senders keep these events in memory.
    pub received_bytes: u64,
    /// Its receivers keep fingerprints of these, and spool files that have been sent stay on disk.
    pub sent_bytes: u64,
}

fn note_loss(operator: &str, totals: &mut pb::OperatorTotals, events: u64, reason: &str) {
    tracing::error!(operator, events, "events may have been lost: {reason}");
    totals.lost = totals.lost.saturating_add(events);
    health::note(totals, pb::FaultKind::Lost, events, reason);
}

fn note_shed(totals: &mut pb::OperatorTotals, lane: usize, events: u64, activity: &mut Activity) {
    if events > 0 {
        totals.shed.resize(RANKS, 0);
        totals.shed[lane] += events;
        activity.shed_events += events;
        health::note(totals, pb::FaultKind::Shed, events, NAMES[lane]);
    }
}

impl RunningOperator {
    /// `snapshot` was cut at `cut_at`, and `slot` has its state. An empty snapshot starts it afresh.
    pub fn new(
        plan: &Plan,
        slot: OperatorSlot,
        mut snapshot: pb::OperatorSnapshot,
        cut_at: Nanos,
    ) -> RunningOperator {
        let mut running = RunningOperator {
            name: plan.spec.name.clone(),
            spools: spool::directory(&slot.context.host.scratch).into(),
            poison: PoisonDetector::open(
                &slot.context.host.scratch,
                &plan.spec.name,
                slot.context.host.wary_until,
            ),
            health: Health::new(std::mem::take(&mut snapshot.seen_fields)),
            slot,
            inputs: Inputs::default(),
            outputs: Outputs::new(plan, std::mem::take(&mut snapshot.held), cut_at),
            totals: snapshot.totals.take().unwrap_or_default(),
            progress_tracker: ProgressTracker::new(snapshot.running_nanos, cut_at),
            read_at: cut_at,
        };
        running.connect(plan, snapshot, cut_at);
        running
    }

    pub fn reconfigure(&mut self, plan: &Plan, now: Nanos) {
        self.slot.reconfigure(plan, now);
        self.outputs.reconfigure(plan);
        self.connect(plan, pb::OperatorSnapshot::default(), now);
    }

    fn connect(&mut self, plan: &Plan, mut saved: pb::OperatorSnapshot, cut_at: Nanos) {
        self.health.configure(plan, &mut self.totals);
        // An instance that has left was told that its events are safe here, so they must still be handled.
        let is_left = |name: &String| split_far_name(name).is_some() && !plan.inputs.contains_key(name);
        self.inputs.reconnect(|inboxes| {
            for (name, saved) in saved.inputs.extract_if(.., |name, _| is_left(name)) {
                inboxes.insert(name, Inbox::new(Neighbour::default(), saved, cut_at));
            }
            inboxes.retain(|name, inbox| {
                plan.inputs.contains_key(name) || (is_left(name) && inbox.queued_events() > 0)
            });
            for (name, sender) in &plan.inputs {
                let open =
                    || Inbox::new(sender.clone(), saved.inputs.remove(name).unwrap_or_default(), cut_at);
                inboxes.entry(name.clone()).or_insert_with(open).configure(sender);
            }
        });
        let feeding: HashSet<&str> =
            plan.inputs.keys().filter_map(|name| Some(split_far_name(name)?.0)).collect();
        self.totals.from_instances.retain(|instance, _| feeding.contains(instance.as_str()));
        let mut known: BTreeMap<_, _> = self.outputs.streams.drain(..).collect();
        for (name, output) in &plan.outputs {
            let saved = saved.outputs.remove(name).unwrap_or_default();
            let open = || Outbox::new(output.receiver.clone(), saved, &self.spools, cut_at);
            let mut outbox = known.remove(name).unwrap_or_else(open);
            outbox.configure(output);
            self.outputs.streams.push((name.clone(), outbox));
        }
    }

    /// Takes the snapshot for a move. The operator's clock stands still until it works again.
    pub fn freeze(&mut self, plan: &Plan, now: Nanos) -> pb::OperatorSnapshot {
        self.progress_tracker.pause(now);
        self.outputs.outboxes_mut().for_each(|outbox| outbox.load_spools(now));
        self.count_casualties(&mut Activity::default());
        self.slot.compact();
        self.cut(plan, now).into_snapshot()
    }

    pub fn cut(&mut self, plan: &Plan, now: Nanos) -> Cut {
        let (inputs, outputs) = (self.inputs.iter(), self.outputs.streams.iter());
        let unreleased =
            outputs.clone().map(|(name, outbox)| (name.clone(), outbox.unreleased(now))).collect();
        let snapshot = pb::OperatorSnapshot {
            format_version: SNAPSHOT_FORMAT,
            instance: plan.incarnation,
            epoch: plan.epoch,
            operator: None,
            state: self.slot.as_arrived.take().unwrap_or_else(|| self.slot.state(now).into()),
            inputs: inputs.map(|(name, inbox)| (name.clone(), inbox.snapshot(now))).collect(),
            outputs: outputs.map(|(name, outbox)| (name.clone(), outbox.snapshot(now))).collect(),
            totals: Some(self.totals.clone()),
            held: self.outputs.held_messages(now),
            running_nanos: self.progress_tracker.time(now) as u64,
            seen_fields: self.health.seen.clone(),
        };
        Cut { snapshot, unreleased }
    }

    pub fn marks(&self) -> Marks {
        let (inputs, outputs) = (self.inputs.iter(), self.outputs.streams.iter());
        Marks {
            inputs: inputs
                .filter_map(|(name, inbox)| inbox.mark().map(|mark| (name.clone(), mark)))
                .collect(),
            outputs: outputs.filter_map(|(name, outbox)| Some((name.clone(), outbox.mark()?))).collect(),
        }
    }

    /// Lets the neighbours know that the operator will never go back before these marks.
    pub fn commit(&mut self, marks: &Marks) {
        for (name, mark) in &marks.inputs {
            if let Some(inbox) = self.inputs.get_mut(name)
                && inbox.release(mark)
            {
                inbox.announce(false);
            }
        }
        for (name, outbox) in &mut self.outputs.streams {
            marks.outputs.get(name).inspect(|mark| outbox.settle(mark));
        }
    }

    fn counted(&self) -> u64 {
        let pb::OperatorTotals { events_in, events_out, rejected, lost, shed, .. } = &self.totals;
        [events_in, events_out, rejected, lost].into_iter().chain(shed).fold(0, |sum, n| n.wrapping_add(sum))
    }

    /// Returns a value that changes whenever there is something new to put in a checkpoint.
    pub fn version(&self) -> [u64; 4] {
        [
            self.counted(),
            self.inputs.version(),
            self.outputs.outboxes().map(Outbox::version).fold(0, u64::wrapping_add),
            self.slot.logic().is_some_and(BuiltOperator::is_drained).into(),
        ]
    }

    pub fn burden(&self) -> Burden {
        let outputs = self.outputs.outboxes().filter(|outbox| !outbox.receiver.shares_fate);
        let retired = self.spools().map(|spool| spool.retired_weight);
        Burden {
            received_bytes: self.inputs.burden_bytes(),
            sent_bytes: retired.chain(outputs.map(|outbox| 64 * outbox.sent_events())).sum(),
        }
    }

    pub fn has_made_a_rare_survey(&self) -> bool {
        self.inputs.survey.is_rare
    }

    /// Returns whether a sender in another worker may be keeping events until the next checkpoint here.
    pub fn has_remote_inputs(&self) -> bool {
        self.inputs.iter().any(|(_, inbox)| inbox.sender.is_remote)
    }

    /// Resumes the streams of an operator that was restored from a checkpoint.
    pub fn recover(&mut self) {
        self.outputs.outboxes_mut().for_each(Outbox::recover);
        self.thaw();
    }

    /// Starts a new run on each output, since another owner may have sent events beyond this state.
    pub fn rerun(&mut self) {
        self.outputs.outboxes_mut().for_each(Outbox::rerun);
    }

    /// Returns the operator at the other end of a stream.
    pub fn neighbour(&self, name: &str) -> Option<&Neighbour> {
        let sender = self.inputs.get(name).map(|inbox| &inbox.sender);
        sender.or_else(|| self.outputs.get(name).map(|outbox| &outbox.receiver))
    }

    pub fn inbox(&mut self, sender: &str) -> Option<&mut Inbox> {
        self.inputs.get_mut(sender)
    }

    pub fn outbox(&mut self, receiver: &str) -> Option<&mut Outbox> {
        self.outputs.get_mut(receiver)
    }

    pub fn has_events_to_hand_over(&self) -> bool {
        self.outputs.outboxes().any(Outbox::has_events_to_hand_over)
    }

    /// Handles a frame whose node may speak for its sender. A frame from a newer owner proves that the sender
    /// has moved, even before the assignment says so.
    pub fn on_frame(&mut self, node: &str, frame: pb::Frame, events: &Packed, sent_at: Nanos) {
        let pb::Frame { from, epoch, body, .. } = frame;
        if let Some(inbox) = self.inputs.get_mut(&from) {
            inbox.sender.follow(node, epoch);
            match body {
                Some(Body::Batch(batch)) => inbox.on_batch(batch, events, sent_at),
                Some(Body::Sync(sync)) => inbox.on_sync(&sync),
                Some(Body::Progress(progress)) => inbox.on_progress(progress, sent_at),
                _ => {}
            }
        } else if let Some(outbox) = self.outputs.get_mut(&from) {
            outbox.follow(node, epoch);
            match body {
                Some(Body::Credit(credit)) => outbox.on_credit(&credit),
                Some(Body::Pause(_)) => outbox.on_pause(),
                _ => {}
            }
        }
    }

    pub fn spools(&self) -> impl Iterator<Item = &Spool> {
        self.outputs.outboxes().flat_map(Outbox::spools)
    }

    pub fn is_idle(&self) -> bool {
        self.slot.logic().is_some_and(BuiltOperator::is_drained)
            && self.outputs.held.is_empty()
            && self.inputs.queued_events() == 0
            && self.outputs.outboxes().all(Outbox::is_empty)
    }

    /// Returns the senders whose less urgent events are waiting here.
    pub fn behind(&self) -> impl Iterator<Item = &str> {
        let waiting = |inbox: &Inbox| (HIGH + 1..RANKS).any(|lane| inbox.has(lane));
        self.inputs.active().filter(move |(_, inbox)| waiting(inbox)).map(|(name, _)| name.as_str())
    }

    pub fn pause_inputs(&self, mut send: impl FnMut(&str, &Neighbour, Payload)) {
        self.inputs
            .iter()
            .for_each(|(name, inbox)| send(name, &inbox.sender, Body::Pause(pb::Pause {}).into()));
    }

    /// Asks again for whatever was ignored while it was stopped.
    pub fn thaw(&mut self) {
        self.inputs.iter_mut().for_each(|(_, inbox)| inbox.announce(true));
        self.outputs.outboxes_mut().for_each(Outbox::resync);
    }

    /// Handles one slice of events. Returns true if there may be more to do at once.
    pub fn work(&mut self, plan: &Plan, now: Nanos, allowance: WorkBudget, activity: &mut Activity) -> bool {
        let is_sink = plan.spec.config.role() == Role::Sink;
        // Timers wait until a move is final, since the old owner would not fire them between the same events.
        let fires_timers = plan.role == MoveRole::Run && !plan.quiesced && !plan.is_held;
        let allowance =
            if plan.is_held { WorkBudget { ration: Ration::Nothing, ..allowance } } else { allowance };
        let downstream = self.outputs.outboxes().filter_map(|outbox| outbox.progress_interval).min();
        self.poison.take_if(|poison| poison.until < now);
        let (counted_before, tick) = (self.counted(), self.outputs.service.source_tick);
        let (
            RunningOperator {
                name,
                slot,
                inputs,
                outputs,
                totals,
                read_at,
                progress_tracker,
                health,
                poison,
                ..
            },
            mut out,
        ) = (&mut *self, Out::default());
        outputs.begin_turn(activity);
        let (read_before, emitted_before) = (activity.events_in, activity.events_out);
        let id_field = Some(plan.written.id_field.as_str()).filter(|field| !field.is_empty());
        let mut slice = Slice {
            name,
            now,
            time: 0,
            marks_branches: plan.marks_branches,
            health,
            poison: poison.as_ref(),
            is_sink,
            is_last: plan.is_last,
            id_field,
            allowance,
            outputs,
            totals,
            activity,
        };
        let outcome = match slot.ready(now, &mut out) {
            Some(BuiltOperator::Source(source)) => {
                source.quiesce(plan.quiesced || plan.is_held);
                let due = source.next_due(now).unwrap_or(now);
                let outcome = slice.read(source.as_mut());
                if slice.activity.events_in > read_before {
                    *read_at = due.max(*read_at + tick).min(now);
                }
                progress_tracker.probe(
                    source.as_ref(),
                    downstream.filter(|_| !plan.quiesced && !plan.is_held),
                    now,
                );
                if let Some((events, reason)) = source.take_loss() {
                    note_loss(name, slice.totals, events, &reason);
                }
                outcome
            }
            Some(BuiltOperator::Operator(operator)) => {
                let has_timers = plan.spec.config.timeout_seconds().is_some();
                if has_timers {
                    slice.time = progress_tracker.read(operator.as_mut(), inputs, plan, now).now;
                }
                let outcome = slice.process(operator.as_mut(), inputs, &mut out);
                // The reports that waited behind this slice's events count now.
                let time = (has_timers || downstream.is_some())
                    .then(|| progress_tracker.read(operator.as_mut(), inputs, plan, now));
                let timers_left = time.is_some_and(|time| {
                    fires_timers && slice.fire_timers(operator.as_mut(), time.vouched, &mut out)
                });
                progress_tracker.ask(operator.as_ref(), inputs, plan, downstream, now);
                outcome.map(|more| more || timers_left)
            }
            None => {
                (progress_tracker.stretch, progress_tracker.probe_at) = (None, None);
                progress_tracker.want(None, inputs, now);
                Ok(false)
            }
        };
        totals.events_out += activity.events_out - emitted_before;
        if fires_timers || self.counted() != counted_before {
            self.slot.as_arrived = None;
        }
        outcome.inspect_err(|error| self.slot.fail(error, now)).unwrap_or(false)
    }

    /// Drops the stale waiting events if the plan says to. Once a lane sheds, less urgent ones drop all.
    pub fn shed(&mut self, now: Nanos, activity: &mut Activity) {
        let mut gives_way = false;
        for (lane, staleness) in self.outputs.service.staleness.into_iter().enumerate() {
            let Some(staleness) = staleness.map(|own| if gives_way { Default::default() } else { own })
            else {
                continue;
            };
            let mut shed =
                self.outputs.outboxes_mut().map(|outbox| outbox.shed(lane, staleness.age, now)).sum();
            self.inputs.for_each_active(|_, inbox| shed += inbox.shed(lane, staleness, now));
            note_shed(&mut self.totals, lane, shed, activity);
            gives_way |= shed > 0;
        }
    }

    fn count_casualties(&mut self, activity: &mut Activity) {
        let RunningOperator { name, inputs, outputs, totals, .. } = self;
        let mut lost = 0u64;
        inputs.for_each_active(|_, inbox| lost = lost.saturating_add(std::mem::take(&mut inbox.lost)));
        for outbox in outputs.outboxes_mut() {
            for lane in 0..RANKS {
                let (dropped, unreadable) = outbox.take_casualties(lane);
                lost = lost.saturating_add(unreadable);
                note_shed(totals, lane, dropped, activity);
            }
        }
        if lost > 0 {
            note_loss(name, totals, lost, "events on its streams have gone with a disk or a damaged file");
        }
    }

    pub fn note_loss(&mut self, reason: &str) {
        note_loss(&self.name, &mut self.totals, 0, reason);
    }

    pub fn tend(&mut self, now: Nanos, holding: bool) {
        self.inputs.tend(now);
        self.outputs.outboxes_mut().for_each(|outbox| outbox.tend(now, holding));
    }

    pub fn flush(
        &mut self,
        now: Nanos,
        activity: &mut Activity,
        mut send: impl FnMut(&str, &Neighbour, Payload),
    ) {
        self.outputs.release_if_due(now, activity);
        self.count_casualties(activity);
        self.health.age(&mut self.totals, now);
        // Events that are held for a micro-batch have no numbers yet.
        let held_since = self.outputs.held.first().map_or(now, |(_, event)| event.born);
        let stretch =
            self.progress_tracker.stretch.map(|own| LiveInterval { until: own.until.min(held_since), ..own });
        for (name, outbox) in &mut self.outputs.streams {
            outbox.flush(now, |receiver, body| send(name, receiver, body));
            stretch
                .and_then(|stretch| outbox.vouch(stretch, now))
                .into_iter()
                .for_each(|report| send(name, &outbox.receiver, report.into()));
        }
        self.inputs.for_each_active(|name, inbox| {
            inbox.credit(now).into_iter().for_each(|credit| send(name, &inbox.sender, credit.into()))
        });
        self.inputs.rest();
        let [queued, unsent] = self.waiting();
        activity.left_waiting = [queued, unsent + self.outputs.held.len() as u64];
    }

    /// Returns how many input events and how many output events are waiting.
    fn waiting(&self) -> [u64; 2] {
        [self.inputs.queued_events(), self.outputs.outboxes().map(Outbox::unsent_events).sum()]
    }

    /// Returns when there will be something to do even if no frame comes.
    pub fn wake_at(&self, now: Nanos) -> Option<Nanos> {
        let room = self.outputs.room();
        let reads = room == [true; RANKS] || (room[HIGH] && self.outputs.only_lane().is_none());
        let tick = if reads { self.outputs.service.source_tick } else { BLOCKED_TICK };
        let own = match self.slot.logic() {
            // A turn that read nothing, such as one that only took a credit, must not delay the next row.
            Some(BuiltOperator::Source(source)) => source
                .next_due(now)
                .map(|due| due.max(if due > now && reads { self.read_at } else { now } + tick)),
            Some(BuiltOperator::Operator(operator)) => {
                let timer = operator.next_timer().map(|due| due - self.progress_tracker.time(now));
                let timer = timer.filter(|wait| *wait <= 0 || self.progress_tracker.runs_by_itself());
                let timer = timer.map(|wait| now + if wait > 0 { wait } else { BLOCKED_TICK });
                timer.into_iter().chain(operator.flush_at()).min()
            }
            None => None,
        };
        let streams = self.outputs.outboxes().map(Outbox::wake_at).chain([self.inputs.wake_at()]);
        let retry_at = self.slot.failure.as_ref().map(|(_, retry_at)| *retry_at);
        streams
            .chain([
                own,
                retry_at,
                self.outputs.release_at,
                self.progress_tracker.probe_at,
                self.health.age_at,
            ])
            .flatten()
            .min()
    }

    /// Returns the levels and, if load enters the deployment here, how much input is waiting. After a turn
    /// without a survey, the levels lack the totals and the awaited input.
    pub fn levels(&self, plan: &Plan, now: Nanos) -> (pb::OperatorLevels, Option<u64>) {
        let (state_bytes, finished, overdue) = match self.slot.logic() {
            Some(BuiltOperator::Source(source)) => (0, source.finished(), Some(source.overdue_rows(now))),
            Some(BuiltOperator::Operator(operator)) => (operator.state_bytes(), false, None),
            None => (0, false, None),
        };
        let [queued, unsent] = self.waiting();
        let backlog_events = (queued + unsent).saturating_add(overdue.unwrap_or_default());
        let is_survey = !self.inputs.survey.is_skipped;
        let awaited_input = is_survey.then(|| self.progress_tracker.awaited_input(&self.inputs, now));
        let levels = pb::OperatorLevels {
            backlog_events,
            state_bytes,
            finished,
            totals: is_survey.then(|| self.totals.clone()),
            absent_fields: self.health.absent_fields(&self.totals),
            awaited_input: awaited_input.flatten().cloned().unwrap_or_default(),
            spooled_events: self.spools().map(|spool| spool.events).sum(),
            spooled_bytes: self.spools().map(|spool| spool.weight).sum(),
        };
        (levels, overdue.or(plan.is_first.then_some(queued)))
    }
}
