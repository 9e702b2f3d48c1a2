//! An operator with its streams: everything that moves when it does.

use weir_model::priority::{HIGH, RANKS};
use weir_proto::v1::{self as pb, frame::Body};

use super::{
    engine::Engine,
    event::Event,
    inbox::Inbox,
    meter::Activity,
    outbox::Outbox,
    outputs::Outputs,
    plan::{Neighbour, Plan},
    slice::{Allowance, Inputs, Slice},
};
use crate::{
    clock::{MILLISECOND, Nanos},
    operators::Logic,
    paths::PathPolicy,
};

pub const SNAPSHOT_FORMAT: u32 = 1;
/// A source that is held back still wakes, to count the load that it is not taking.
const BLOCKED_SOURCE_TICK: Nanos = 50 * MILLISECOND;

pub struct Instance {
    name: String,
    pub engine: Engine,
    inputs: Inputs,
    outputs: Outputs,
    totals: pb::OperatorTotals,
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
        let held =
            std::mem::take(&mut snapshot.held).into_iter().map(|event| Event::from_message(event, cut_at));
        let mut instance = Instance {
            name: name.to_owned(),
            engine: Engine::new(
                plan.config.clone(),
                std::mem::take(&mut snapshot.state).into(),
                paths,
                cut_at,
            ),
            inputs: Inputs::default(),
            outputs: Outputs::new(name, plan.service.clone(), held.collect()),
            totals: snapshot.totals.take().unwrap_or_default(),
        };
        instance.connect(plan, snapshot, cut_at);
        instance
    }

    pub fn reconfigure(&mut self, plan: &Plan, paths: &PathPolicy, now: Nanos) {
        self.engine.reconfigure(&plan.config, paths, now);
        self.outputs.service = plan.service.clone();
        self.connect(plan, pb::OperatorSnapshot::default(), now);
    }

    fn connect(&mut self, plan: &Plan, mut saved: pb::OperatorSnapshot, cut_at: Nanos) {
        self.inputs.streams.retain(|name, _| plan.inputs.contains_key(name));
        for (name, sender) in &plan.inputs {
            let open = || Inbox::new(sender.clone(), saved.inputs.remove(name).unwrap_or_default(), cut_at);
            let inbox = self.inputs.streams.entry(name.clone()).or_insert_with(open);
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
            inputs: self
                .inputs
                .streams
                .iter()
                .map(|(name, inbox)| (name.clone(), inbox.snapshot(now)))
                .collect(),
            outputs: self
                .outputs
                .streams
                .iter()
                .map(|(name, outbox)| (name.clone(), outbox.snapshot(now)))
                .collect(),
            totals: Some(self.totals.clone()),
            held: self.outputs.held.iter().map(|event| event.to_message(now)).collect(),
        }
    }

    /// A frame from a newer owner is proof of its move, even before the assignment says so. One
    /// from an older owner is ignored.
    pub fn on_frame(&mut self, node: &str, frame: pb::Frame, sent_at: Nanos) {
        let pb::Frame { from, epoch, body, .. } = frame;
        if let Some(inbox) = self.inputs.streams.get_mut(&from).filter(|inbox| epoch >= inbox.sender.epoch) {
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
            && self.outputs.held.is_empty()
            && self.inputs.streams.values().all(|inbox| inbox.queued_events() == 0)
            && self.outputs.streams.values().all(Outbox::is_empty)
    }

    /// The senders from which events wait that are not urgent.
    pub fn behind(&self) -> impl Iterator<Item = &str> {
        let waiting = |inbox: &Inbox| (HIGH + 1..RANKS).any(|lane| inbox.has(lane));
        self.inputs.streams.iter().filter(move |(_, inbox)| waiting(inbox)).map(|(name, _)| name.as_str())
    }

    pub fn pause_inputs(&self, mut send: impl FnMut(&str, &Neighbour, Body)) {
        self.inputs
            .streams
            .iter()
            .for_each(|(name, inbox)| send(name, &inbox.sender, Body::Pause(pb::Pause {})));
    }

    /// Asks again for whatever was ignored while it was stopped.
    pub fn thaw(&mut self) {
        self.inputs.streams.values_mut().for_each(|inbox| inbox.announce(true));
        self.outputs.streams.values_mut().for_each(Outbox::resync);
    }

    /// Handles one slice of events. True if it was a full one.
    pub fn work(
        &mut self,
        paths: &PathPolicy,
        now: Nanos,
        allowance: Allowance,
        activity: &mut Activity,
    ) -> bool {
        let Instance { name, engine, inputs, outputs, totals } = self;
        let emitted_before = activity.events_out;
        let mut slice = Slice { name, now, allowance, outputs, totals, activity };
        let outcome = match engine.ready(paths, now) {
            Some(Logic::Source(source)) => slice.read(source),
            Some(Logic::Operator(operator)) => slice.process(operator.as_mut(), inputs),
            None => Ok(false),
        };
        totals.events_out += activity.events_out - emitted_before;
        outcome.inspect_err(|error| engine.fail(error, now)).unwrap_or(false)
    }

    /// Drops the waiting events that are stale, if the plan says to, and with them all that are less urgent.
    pub fn shed(&mut self, now: Nanos, activity: &mut Activity) {
        let mut gives_way = false;
        for (lane, staleness) in self.outputs.service.staleness.into_iter().enumerate() {
            let Some(staleness) = staleness.map(|own| if gives_way { Default::default() } else { own })
            else {
                continue;
            };
            let queued = self.inputs.streams.values_mut().map(|inbox| inbox.shed(lane, staleness, now));
            let unsent =
                self.outputs.streams.values_mut().map(|outbox| outbox.shed(lane, staleness.age, now));
            let shed: u64 = queued.chain(unsent).sum();
            self.totals.shed.resize(RANKS, 0);
            self.totals.shed[lane] += shed;
            activity.shed_events += shed;
            gives_way |= shed > 0;
        }
    }

    pub fn flush(&mut self, now: Nanos, release: bool, mut send: impl FnMut(&str, &Neighbour, Body)) {
        self.outputs.release_if_due(now);
        for (name, outbox) in &mut self.outputs.streams {
            outbox.flush(now, |receiver, body| send(name, receiver, body));
        }
        for (name, inbox) in &mut self.inputs.streams {
            inbox.credit(now, release).into_iter().for_each(|credit| send(name, &inbox.sender, credit));
        }
    }

    /// When there will be something to do even if no frame comes.
    pub fn wake_at(&self, now: Nanos) -> Option<Nanos> {
        let room = self.outputs.room();
        let reads = room == [true; RANKS] || (room[HIGH] && self.outputs.only_lane().is_none());
        let tick = if reads { self.outputs.service.source_tick } else { BLOCKED_SOURCE_TICK };
        let next_row = match self.engine.logic() {
            Some(Logic::Source(source)) => source.reader().next_due(now).map(|due| due.max(now + tick)),
            _ => None,
        };
        let streams = self
            .inputs
            .streams
            .values()
            .map(Inbox::wake_at)
            .chain(self.outputs.streams.values().map(Outbox::wake_at));
        let retry_at = self.engine.failure.as_ref().map(|(_, retry_at)| *retry_at);
        streams.chain([next_row, retry_at, self.outputs.release_at]).flatten().min()
    }

    /// With a source's overdue rows.
    pub fn levels(&self, now: Nanos) -> (pb::OperatorLevels, Option<u64>) {
        let (state_bytes, finished, overdue) = match self.engine.logic() {
            Some(Logic::Source(source)) => {
                (0, source.reader().finished(), Some(source.reader().overdue_rows(now)))
            }
            Some(Logic::Operator(operator)) => (operator.state_bytes(), false, None),
            None => (0, false, None),
        };
        let queued: u64 = self.inputs.streams.values().map(Inbox::queued_events).sum();
        let unsent: u64 = self.outputs.streams.values().map(Outbox::unsent_events).sum();
        let backlog_events = (queued + unsent).saturating_add(overdue.unwrap_or_default());
        (
            pb::OperatorLevels { backlog_events, state_bytes, finished, totals: Some(self.totals.clone()) },
            overdue,
        )
    }
}
