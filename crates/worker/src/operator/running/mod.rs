//! An operator with its streams: everything that moves when it does.

mod saving;

pub use saving::{Burden, Clearance, Marks};

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
    sync::Arc,
};

use weir_model::{
    catalog::Role,
    pipeline::{
        priority::{HIGH, NAMES, RANKS, Ration},
        replicas::{Division, operator_of},
        template::split_far_name,
    },
};
use weir_operators::api::{
    BuiltOperator, Out,
    clock::{MILLISECOND, Nanos},
    delivered::Delivered,
};
use weir_proto::v1::{self as pb, frame::Body};

use super::{
    health::{self, Health},
    inputs::Inputs,
    meter::Activity,
    order_log::OrderLog,
    ordering::Ordering,
    outputs::Outputs,
    partition::HotKey,
    poison::PoisonDetector,
    progress_tracker::ProgressTracker,
    redrive::Redriven,
    rescaling::Rescaling,
    slice::{Slice, WorkBudget},
    slot::OperatorSlot,
};
use crate::{
    plan::{Neighbour, Plan},
    stream::{
        inbox::Inbox,
        liveness::LiveInterval,
        outbox::Outbox,
        packed::{Packed, Payload},
        spool::{self, Spool},
    },
};

pub const SNAPSHOT_FORMAT: u32 = 3;
/// A blocked source still wakes this often, to count the load that it is not taking. So does a blocked timer.
const BLOCKED_TICK: Nanos = 50 * MILLISECOND;

pub struct RunningOperator {
    name: String,
    pub slot: OperatorSlot,
    pub(super) inputs: Inputs,
    pub(super) outputs: Outputs,
    pub(super) totals: pb::OperatorTotals,
    pub(super) progress_tracker: ProgressTracker,
    pub ordering: Ordering,
    pub rescaling: Rescaling,
    pub redriven: Redriven,
    /// It is a source that a user holds.
    is_paused: bool,
    delivered: Delivered,
    hot_key: HotKey,
    /// This counts the turns in which a timer has changed something.
    timers_fired: u64,
    /// It has committed the move with this id, as its old owner or as its new one.
    pub committed_move: u64,
    /// The logic keeps this much of its store at hand, and the store has more to do at this time.
    cached_bytes: u64,
    merge_at: Option<Nanos>,
    series: u64,
    health: Health,
    poison: Option<PoisonDetector>,
    /// This is when a source's last read was scheduled, so that one late turn does not delay the next.
    read_at: Nanos,
    spools: Arc<Path>,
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
        order_log: Arc<OrderLog>,
        cut_at: Nanos,
    ) -> RunningOperator {
        let mut running = RunningOperator {
            ordering: Ordering::new(plan, order_log, snapshot.taken, std::mem::take(&mut snapshot.replay)),
            rescaling: Rescaling::new(&snapshot),
            redriven: Redriven::new(&mut snapshot),
            is_paused: false,
            delivered: Delivered::default(),
            hot_key: HotKey::default(),
            committed_move: snapshot.committed_move,
            cached_bytes: 0,
            timers_fired: 0,
            merge_at: None,
            series: 0,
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
        running.delivered.add(std::mem::take(&mut snapshot.delivered));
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
        // An instance or a replica that has left was told that its events are safe here, so they must still be handled.
        let is_replaced =
            |name: &str| plan.inputs.keys().any(|other| operator_of(other) == operator_of(name));
        let is_left = |name: &String| {
            !plan.inputs.contains_key(name) && (split_far_name(name).is_some() || is_replaced(name))
        };
        self.inputs.reconnect(|inboxes| {
            for (name, saved) in saved.inputs.extract_if(.., |name, _| is_left(name)) {
                inboxes.insert(name, Inbox::new(Neighbour::default(), saved, cut_at));
            }
            let has_left = |(name, _): &(&String, &Inbox)| is_left(name) && is_replaced(name);
            let earlier: Vec<_> = inboxes
                .iter()
                .filter(has_left)
                .map(|(name, inbox)| (name.clone(), inbox.fingerprints()))
                .collect();
            inboxes.retain(|name, inbox| {
                if is_left(name) {
                    inbox.sender.node.clear();
                }
                plan.inputs.contains_key(name) || (is_left(name) && inbox.queued_events() > 0)
            });
            for (name, sender) in &plan.inputs {
                let open =
                    || Inbox::new(sender.clone(), saved.inputs.remove(name).unwrap_or_default(), cut_at);
                let inbox = inboxes.entry(name.clone()).or_insert_with(open);
                inbox.configure(sender);
                let is_its = |(other, _): &&(String, _)| {
                    operator_of(other) == operator_of(name) && !inbox.has_inherited
                };
                earlier
                    .iter()
                    .filter(is_its)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|(_, fingerprints)| inbox.expect(fingerprints));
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
            // A new replica gets nothing before the switch. Whatever is there was for an earlier one of that name, which had it all.
            let is_unused = output.side == Some(crate::plan::Side::New)
                && plan.rescale.as_ref().is_some_and(|own| own.id != self.rescaling.steps.switched_in);
            if is_unused && outbox.pushed() != [0; RANKS] {
                outbox = Outbox::new(output.receiver.clone(), Default::default(), &self.spools, cut_at);
            }
            outbox.configure(output);
            self.outputs.streams.push((name.clone(), outbox));
        }
        self.outputs.divide(plan);
        self.end_rescale(plan);
    }

    /// Stops for a move. The operator's clock stands still until it works again.
    pub fn freeze(&mut self, now: Nanos) {
        self.progress_tracker.pause(now);
        self.count_casualties(&mut Activity::default());
        if let Some(operator) = self.slot.operator() {
            operator.on_ownership(None);
            operator.compact();
        }
    }

    /// A sink may have been built since the last turn.
    fn take_receipts(&mut self) {
        if let Some(sink) = self.slot.operator().and_then(|operator| operator.transactional()) {
            self.delivered.add(sink.take_receipts());
        }
    }

    /// Returns whether nearly all its events lack the key by which they are divided.
    pub fn lacks_keys(&self) -> bool {
        self.hot_key.found.0.is_empty() && self.hot_key.found.1 > 0.9
    }

    pub fn has_made_a_rare_survey(&self) -> bool {
        self.inputs.survey.is_rare
    }

    /// Returns whether a sender in another worker may be keeping events until the next checkpoint here.
    pub fn has_remote_inputs(&self) -> bool {
        self.inputs.iter().any(|(_, inbox)| inbox.sender.is_remote)
    }

    /// Resumes the streams of an operator that was restored from a checkpoint.
    pub fn recover(&mut self, is_safe: bool) {
        self.outputs.outboxes_mut().for_each(|outbox| outbox.recover(is_safe));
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
        if matches!(body, Some(Body::Batch(_))) {
            self.inputs.inherit_fingerprints(&from);
        }
        if let Some(inbox) = self.inputs.get_mut(&from) {
            if inbox.sender.follow(node, epoch) {
                inbox.announce(true);
            }
            match body {
                Some(Body::End(end)) => inbox.on_end(end),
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
            && self.redriven.pending.is_empty()
            && self.inputs.queued_events() == 0
            && self.outputs.outboxes().all(Outbox::is_empty)
    }

    /// Returns the senders whose less urgent events are waiting here.
    pub fn behind(&self) -> impl Iterator<Item = &str> {
        let waiting = |inbox: &Inbox| (HIGH + 1..RANKS).any(|lane| inbox.has(lane));
        self.inputs.active().filter(move |(_, inbox)| waiting(inbox)).map(|(name, _)| name.as_str())
    }

    /// Returns each operator at the other end of a stream.
    pub fn neighbours(&self) -> impl Iterator<Item = (&String, &Neighbour)> {
        let receivers = self.outputs.streams.iter().map(|(name, outbox)| (name, &outbox.receiver));
        self.inputs.iter().map(|(name, inbox)| (name, &inbox.sender)).chain(receivers)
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
    /// Timers wait until the operator `is_owner` for certain, since another would not fire them between the same events.
    pub fn work(
        &mut self,
        plan: &Plan,
        is_owner: bool,
        now: Nanos,
        allowance: WorkBudget,
        activity: &mut Activity,
    ) -> bool {
        let is_sink = plan.spec.config.role() == Role::Sink;
        let store = self.slot.store.clone();
        let had_room = store.lock().has_room();
        let is_stopped = plan.is_held || self.rescaling.is_stopped(plan) || !had_room;
        self.ordering.begin_turn(plan, is_stopped, now);
        let fires_timers = is_owner && !plan.quiesced && !is_stopped && !self.rescaling.has_ended;
        let allowance =
            if is_stopped { WorkBudget { ration: Ration::Nothing, ..allowance } } else { allowance };
        let downstream = self.outputs.outboxes().filter_map(|outbox| outbox.progress_interval).min();
        self.poison.take_if(|poison| poison.until < now);
        let (tick, mut out) = (self.outputs.service.source_tick, Out::default());
        self.slot.retry(now, &mut out);
        self.is_paused = plan.is_paused;
        let redrives = is_owner && self.redriven.is_ready();
        self.take_receipts();
        let RunningOperator {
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
        } = self;
        let (name, hot_key) = match &plan.division {
            Some(Division::ByKey(fields)) => (operator_of(name), Some((&fields[..], &mut self.hot_key))),
            Some(Division::Evenly) => (operator_of(name), None),
            None => (name.as_str(), None),
        };
        outputs.begin_turn(activity);
        let (read_before, emitted_before) = (activity.events_in, activity.events_out);
        let id_field = Some(plan.written.id_field.as_str()).filter(|field| !field.is_empty());
        let mut slice = Slice {
            name,
            now,
            time: 0,
            marks_branches: plan.marks_branches,
            sees_replicas: plan.spec.config.uses_event_time(),
            store: &store,
            ordering: &mut self.ordering,
            delivered: &mut self.delivered,
            hot_key,
            series: &mut self.series,
            health,
            poison: poison.as_ref(),
            is_sink,
            is_last: plan.is_last,
            id_field,
            paths: &plan.paths,
            allowance,
            outputs,
            totals,
            activity,
        };
        let outcome = match slot.logic_mut() {
            Some(BuiltOperator::Source(source)) => {
                let is_shut = plan.quiesced || plan.is_held || plan.is_paused;
                source.quiesce(is_shut);
                let letters_left =
                    redrives && slice.read_again(plan.spec.config.decoding(), &mut self.redriven);
                let due = source.next_due(now).unwrap_or(now);
                let outcome = slice.read(source.as_mut());
                if slice.activity.events_in > read_before {
                    *read_at = due.max(*read_at + tick).min(now);
                }
                progress_tracker.probe(source.as_ref(), downstream.filter(|_| !is_shut), now);
                if let Some((events, reason)) = source.take_loss() {
                    note_loss(name, slice.totals, events, &reason);
                }
                outcome.map(|more| more || letters_left)
            }
            Some(BuiltOperator::Operator(operator)) => {
                operator.on_ownership(is_owner.then_some(plan.epoch));
                let has_timers = plan.spec.config.timeout_seconds().is_some();
                if has_timers {
                    slice.time = progress_tracker.read(operator.as_mut(), inputs, plan, now).now;
                }
                let letters_left = redrives && slice.redrive(operator.as_mut(), &mut self.redriven, &mut out);
                let outcome = slice.process(operator.as_mut(), inputs, &mut out);
                progress_tracker.has_closed &= slice.activity.events_in == read_before;
                // The reports that waited behind this slice's events count now.
                let time = (has_timers || downstream.is_some())
                    .then(|| progress_tracker.read(operator.as_mut(), inputs, plan, now));
                // Before the crash, no timer had fired between the events that are being replayed.
                let time = time.filter(|_| fires_timers && slice.ordering.replay.is_empty());
                let mut timers_left =
                    time.is_some_and(|time| slice.fire_timers(operator.as_mut(), time.vouched, &mut out));
                let closes =
                    time.is_some() && has_timers && slice.sees_replicas && !progress_tracker.has_closed;
                if closes && progress_tracker.stretch.is_some_and(|own| own.has_ended) {
                    let left = slice.close_windows(operator.as_mut(), &mut out);
                    progress_tracker.has_closed = left.is_none();
                    timers_left |= left == Some(true);
                }
                progress_tracker.ask(operator.as_ref(), inputs, plan, downstream, now);
                self.cached_bytes = operator.tend();
                outcome.map(|more| more || timers_left || letters_left)
            }
            None => {
                (progress_tracker.stretch, progress_tracker.probe_at) = (None, None);
                progress_tracker.want(None, inputs, now);
                Ok(false)
            }
        };
        totals.events_out += activity.events_out - emitted_before;
        self.ordering.is_timed |= self.outputs.release_if_due(now, activity);
        self.timers_fired += u64::from(self.ordering.is_timed);
        self.ordering.end_turn(plan, now);
        let (failure, has_room) = {
            let mut store = store.lock();
            self.merge_at = store.tend(now);
            (store.failure.take(), !had_room && store.has_room())
        };
        let outcome = failure.map_or(outcome, |failure| Err(anyhow::anyhow!(failure)));
        outcome.inspect_err(|error| self.slot.fail(error, now)).unwrap_or(false) || has_room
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
        plan: &Plan,
        now: Nanos,
        activity: &mut Activity,
        mut send: impl FnMut(&str, &Neighbour, Payload),
    ) {
        self.ordering.release(plan, &mut self.outputs, now);
        self.follow_rescale(plan, now, &mut send);
        self.count_casualties(activity);
        self.health.age(&mut self.totals, now);
        // Events that are held for a micro-batch have no numbers yet.
        let held_since = self.outputs.held.first().map_or(now, |(_, event)| event.born);
        let stretch = self.progress_tracker.stretch.map(|own| LiveInterval {
            until: own.until.min(held_since),
            has_ended: own.has_ended && self.outputs.held.is_empty(),
            ..own
        });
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
            Some(BuiltOperator::Source(source)) if self.is_paused && source.is_drained() => None,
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
                self.ordering.wake_at(),
                self.rescaling.wake_at(),
                self.merge_at,
                self.redriven.is_ready().then_some(now + BLOCKED_TICK),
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
        let store = self.slot.store.lock();
        let levels = pb::OperatorLevels {
            backlog_events,
            state_bytes: state_bytes + store.bytes(),
            keyed_state_bytes: store.bytes(),
            cached_state_bytes: self.cached_bytes + store.memory_bytes(),
            hot_key: self.hot_key.found.0.clone(),
            hot_key_share: self.hot_key.found.1,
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
