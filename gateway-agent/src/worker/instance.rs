//! An operator with its streams: everything that moves when it does.

use std::collections::BTreeMap;

use weir_proto::v1::{self as pb, frame::Body};

use super::{
    engine::{Engine, count_rejection},
    event::{DEFAULT_LANE, Event, LANES, derive_origin, origin_of},
    inbox::Inbox,
    meter::Activity,
    outbox::Outbox,
    plan::{Neighbour, Plan},
};
use crate::{
    clock::{self, MILLISECOND, Nanos},
    operators::Logic,
    paths::PathPolicy,
    record::Record,
};

pub const SNAPSHOT_FORMAT: u32 = 1;
/// Events handled before mail is read again. It bounds how long a move waits for its cut.
const SLICE_EVENTS: usize = 256;
/// A fast source wakes no more often than this, and sends what has fallen due together.
const SOURCE_TICK: Nanos = 2 * MILLISECOND;
/// A source that is held back still wakes, to count the load that it is not taking.
const BLOCKED_SOURCE_TICK: Nanos = 50 * MILLISECOND;

pub struct Instance {
    name: String,
    pub engine: Engine,
    inputs: BTreeMap<String, Inbox>,
    outputs: Outputs,
    totals: pb::OperatorTotals,
    /// Inputs take turns.
    next_input: usize,
}

struct Outputs {
    origin: u64,
    streams: BTreeMap<String, Outbox>,
}

impl Outputs {
    fn have_room(&self) -> bool {
        self.streams.values().all(Outbox::has_room)
    }

    /// Each record inherits the id and the age of the event that triggered it.
    fn emit(
        &mut self,
        lane: usize,
        (origin, offset, born): (u64, u64, Nanos),
        records: &mut Vec<Record>,
        activity: &mut Activity,
    ) {
        for (index, record) in records.drain(..).enumerate() {
            let event = Event {
                origin: derive_origin(derive_origin(origin, self.origin), index as u64),
                offset,
                born,
                record,
            };
            activity.events_out += 1;
            activity.bytes_out += event.wire_bytes();
            self.streams.values_mut().for_each(|outbox| outbox.push(lane, event.clone()));
        }
    }
}

impl Instance {
    /// `snapshot` was cut at `cut_at`. An empty one starts the operator afresh.
    pub fn new(
        name: &str,
        plan: &Plan,
        mut snapshot: pb::OperatorSnapshot,
        cut_at: Nanos,
        paths: &PathPolicy,
    ) -> Instance {
        let mut instance = Instance {
            name: name.to_owned(),
            engine: Engine::new(
                plan.config.clone(),
                std::mem::take(&mut snapshot.state).into(),
                paths,
                cut_at,
            ),
            inputs: BTreeMap::new(),
            outputs: Outputs { origin: origin_of(name), streams: BTreeMap::new() },
            totals: snapshot.totals.take().unwrap_or_default(),
            next_input: 0,
        };
        instance.connect(plan, snapshot, cut_at);
        instance
    }

    pub fn reconfigure(&mut self, plan: &Plan, paths: &PathPolicy, now: Nanos) {
        self.engine.reconfigure(&plan.config, paths, now);
        self.connect(plan, pb::OperatorSnapshot::default(), now);
    }

    fn connect(&mut self, plan: &Plan, mut saved: pb::OperatorSnapshot, cut_at: Nanos) {
        self.inputs.retain(|name, _| plan.inputs.contains_key(name));
        for (name, sender) in &plan.inputs {
            let open = || Inbox::new(sender.clone(), saved.inputs.remove(name).unwrap_or_default(), cut_at);
            let inbox = self.inputs.entry(name.clone()).or_insert_with(open);
            inbox.sender.buffer_bytes = sender.buffer_bytes;
            inbox.sender.follow(&sender.node, sender.epoch);
            inbox.announce(false);
        }
        self.outputs.streams.retain(|name, _| plan.outputs.contains_key(name));
        for (name, receiver) in &plan.outputs {
            let open =
                || Outbox::new(receiver.clone(), saved.outputs.remove(name).unwrap_or_default(), cut_at);
            let outbox = self.outputs.streams.entry(name.clone()).or_insert_with(open);
            outbox.receiver.buffer_bytes = receiver.buffer_bytes;
            outbox.follow(&receiver.node, receiver.epoch);
        }
    }

    pub fn snapshot(&self, instance: u64, now: Nanos) -> pb::OperatorSnapshot {
        pb::OperatorSnapshot {
            format_version: SNAPSHOT_FORMAT,
            instance,
            state: self.engine.state(now).into(),
            inputs: self.inputs.iter().map(|(name, inbox)| (name.clone(), inbox.snapshot(now))).collect(),
            outputs: self
                .outputs
                .streams
                .iter()
                .map(|(name, outbox)| (name.clone(), outbox.snapshot(now)))
                .collect(),
            totals: Some(self.totals.clone()),
        }
    }

    /// A frame from a newer owner is proof of its move, even before the assignment says so. One
    /// from an older owner is ignored.
    pub fn on_frame(&mut self, node: &str, frame: pb::Frame, sent_at: Nanos) {
        let pb::Frame { from, epoch, body, .. } = frame;
        if let Some(inbox) = self.inputs.get_mut(&from).filter(|inbox| epoch >= inbox.sender.epoch) {
            inbox.sender.follow(node, epoch);
            match body {
                Some(Body::Batch(batch)) => inbox.on_batch(batch, sent_at),
                Some(Body::Sync(sync)) => inbox.on_sync(&sync),
                _ => {}
            }
        } else if let Some(outbox) =
            self.outputs.streams.get_mut(&from).filter(|outbox| epoch >= outbox.receiver.epoch)
        {
            outbox.follow(node, epoch);
            match body {
                Some(Body::Credit(credit)) => outbox.on_credit(&credit),
                Some(Body::Pause(_)) => outbox.on_pause(),
                _ => {}
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.engine.failure.is_none()
            && self.inputs.values().all(|inbox| inbox.queued_events() == 0)
            && self.outputs.streams.values().all(Outbox::is_empty)
    }

    pub fn pause_inputs(&self, mut send: impl FnMut(&str, &Neighbour, Body)) {
        self.inputs.iter().for_each(|(name, inbox)| send(name, &inbox.sender, Body::Pause(pb::Pause {})));
    }

    /// Asks again for whatever was ignored while it was stopped.
    pub fn thaw(&mut self) {
        self.inputs.values_mut().for_each(|inbox| inbox.announce(true));
        self.outputs.streams.values_mut().for_each(Outbox::resync);
    }

    /// Handles one slice of events. True if it was a full one.
    pub fn work(&mut self, paths: &PathPolicy, now: Nanos, activity: &mut Activity) -> bool {
        let Instance { name, engine, inputs, outputs, totals, next_input } = self;
        let Some(logic) = engine.ready(paths, now) else { return false };
        let (mut records, mut handled, emitted_before) = (Vec::new(), 0, activity.events_out);
        let mut slice = || -> anyhow::Result<()> {
            while handled < SLICE_EVENTS && outputs.have_room() {
                let (lane, trigger, bytes, rejection) = match logic {
                    Logic::Source(source) => {
                        let Some(row) = source.next(now, &mut records)? else { break };
                        (DEFAULT_LANE, (0, row.number, row.due), row.bytes, row.rejection)
                    }
                    Logic::Operator(operator) => {
                        let Some((lane, event)) = next_event(inputs, next_input) else { break };
                        if outputs.streams.is_empty() {
                            activity.latencies.push((lane, clock::age(event.born, now)));
                        }
                        let rejection = operator.process(&event.record, &mut records).err();
                        (lane, (event.origin, event.offset, event.born), event.wire_bytes(), rejection)
                    }
                };
                handled += 1;
                activity.bytes_in += bytes;
                outputs.emit(lane, trigger, &mut records, activity);
                rejection.into_iter().for_each(|reason| count_rejection(totals, name, reason));
            }
            if let Logic::Operator(operator) = logic { operator.flush() } else { Ok(()) }
        };
        if let Err(error) = slice() {
            engine.fail(&error, now);
        }
        activity.events_in += handled as u64;
        totals.events_in += handled as u64;
        totals.events_out += activity.events_out - emitted_before;
        handled == SLICE_EVENTS
    }

    pub fn flush(&mut self, now: Nanos, release: bool, mut send: impl FnMut(&str, &Neighbour, Body)) {
        for (name, outbox) in &mut self.outputs.streams {
            outbox.flush(now, |receiver, body| send(name, receiver, body));
        }
        for (name, inbox) in &mut self.inputs {
            inbox.credit(now, release).into_iter().for_each(|credit| send(name, &inbox.sender, credit));
        }
    }

    /// When there will be something to do even if no frame comes.
    pub fn wake_at(&self, now: Nanos) -> Option<Nanos> {
        let tick = if self.outputs.have_room() { SOURCE_TICK } else { BLOCKED_SOURCE_TICK };
        let next_row = match self.engine.logic() {
            Some(Logic::Source(source)) => source.next_due(now).map(|due| due.max(now + tick)),
            _ => None,
        };
        let streams = self
            .inputs
            .values()
            .map(Inbox::wake_at)
            .chain(self.outputs.streams.values().map(Outbox::wake_at));
        streams.chain([next_row, self.engine.failure.as_ref().map(|(_, retry_at)| *retry_at)]).flatten().min()
    }

    /// With a source's overdue rows.
    pub fn levels(&self, now: Nanos) -> (pb::OperatorLevels, Option<u64>) {
        let (state_bytes, finished, overdue) = match self.engine.logic() {
            Some(Logic::Source(source)) => (0, source.finished(), Some(source.overdue_rows(now))),
            Some(Logic::Operator(operator)) => (operator.state_bytes(), false, None),
            None => (0, false, None),
        };
        let queued: u64 = self.inputs.values().map(Inbox::queued_events).sum();
        let unsent: u64 = self.outputs.streams.values().map(Outbox::unsent_events).sum();
        let backlog_events = (queued + unsent).saturating_add(overdue.unwrap_or_default());
        (
            pb::OperatorLevels { backlog_events, state_bytes, finished, totals: Some(self.totals.clone()) },
            overdue,
        )
    }
}

fn next_event(inputs: &mut BTreeMap<String, Inbox>, turn: &mut usize) -> Option<(usize, Event)> {
    *turn = (*turn + 1).checked_rem(inputs.len())?;
    (0..LANES.len()).find_map(|lane| {
        let from_turn = inputs.values_mut().skip(*turn).find_map(|inbox| inbox.pop(lane));
        Some((lane, from_turn.or_else(|| inputs.values_mut().take(*turn).find_map(|inbox| inbox.pop(lane)))?))
    })
}
