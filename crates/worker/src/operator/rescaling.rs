//! What a running operator does with its streams during a rescale.
//!
//! Senders switch from the old replicas to the new ones at one event, and say so once a crash cannot undo that. An old
//! replica retires when all its senders have, and all its output is safe with its receivers. A new replica handles
//! nothing until it has the keys of the old ones. Receivers take the old replicas' events first.
//!
//! After a crash, a sender may give a new replica an event that an old one has had. So fingerprints of recent events
//! go with the keys, and a sender does not switch while an operator behind it is replaying its order.

use weir_operators::api::clock::{MILLISECOND, Nanos};
use weir_proto::v1 as pb;

use super::running::RunningOperator;
use crate::{
    plan::{Neighbour, Plan, Side},
    state::Store,
    stream::{inbox::Inbox, liveness::LiveClock, packed::Payload},
};

const REPEAT_END: Nanos = 200 * MILLISECOND;
const REPEAT_SYNC: Nanos = 50 * MILLISECOND;

/// These are the ids of rescales, as in a snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Steps {
    pub switched_in: u64,
    pub retired_in: u64,
    pub awaits_keys_in: u64,
}

#[derive(Default)]
pub struct Rescaling {
    pub steps: Steps,
    /// These steps are in a safe checkpoint.
    pub safe: Option<Steps>,
    /// This is when a sender next says that it has switched, or an old replica asks its receivers for a checkpoint.
    end_at: Option<Nanos>,
    /// This is when it next asks whether its receivers have recovered.
    ask_at: Option<Nanos>,
    /// All senders have switched, and their events are handled.
    pub has_ended: bool,
}

impl Rescaling {
    pub fn new(snapshot: &pb::OperatorSnapshot) -> Rescaling {
        let pb::OperatorSnapshot { switched_in, retired_in, awaits_keys_in, .. } = *snapshot;
        Rescaling { steps: Steps { switched_in, retired_in, awaits_keys_in }, ..Rescaling::default() }
    }

    /// Returns whether the operator must handle neither events nor timers.
    pub fn is_stopped(&self, plan: &Plan) -> bool {
        self.steps.awaits_keys_in > 0
            || plan.rescale.as_ref().is_some_and(|own| own.id == self.steps.retired_in)
    }

    pub fn wake_at(&self) -> Option<Nanos> {
        self.end_at.into_iter().chain(self.ask_at).min()
    }
}

impl RunningOperator {
    /// Takes the steps that are due, and points its output at the replicas that get it now.
    pub(super) fn follow_rescale(
        &mut self,
        plan: &Plan,
        now: Nanos,
        send: &mut impl FnMut(&str, &Neighbour, Payload),
    ) {
        let Some(rescale) = &plan.rescale else { return };
        let is_recovering = self.follow_recovery(plan, now);
        let Rescaling { steps, safe, end_at, has_ended, .. } = &mut self.rescaling;
        let side_of = |receiver: &String| rescale.side_of(receiver);
        let is_sender = plan.outputs.values().any(|output| output.side.is_some());
        if is_sender
            && !is_recovering
            && (rescale.switches || self.outputs.outboxes().any(|outbox| outbox.hears_of_switch))
        {
            steps.switched_in = rescale.id;
        }
        let is_safe = safe.is_some_and(|safe| safe.switched_in == rescale.id);
        let repeats = is_safe && end_at.is_none_or(|at| at <= now);
        *end_at = if repeats { Some(now + REPEAT_END) } else { *end_at };
        for (receiver, outbox) in &mut self.outputs.streams {
            outbox.is_gated = side_of(receiver) == Some(Side::New) && !is_safe;
            if repeats && side_of(receiver) == Some(Side::Old) {
                outbox.end().into_iter().for_each(|end| send(receiver, &outbox.receiver, end.into()));
            }
        }
        self.outputs.switch(steps.switched_in == rescale.id);
        if rescale.side != Some(Side::Old) || steps.retired_in == rescale.id {
            return;
        }
        // The analyzer may be gone before all senders have heard from it.
        if self.inputs.iter().any(|(_, inbox)| inbox.has_switched()) {
            for (_, inbox) in self.inputs.iter_mut().filter(|(_, inbox)| !inbox.tells_of_switch) {
                inbox.tells_of_switch = true;
                inbox.announce(false);
            }
        }
        *has_ended = self.inputs.iter().all(|(_, inbox)| inbox.has_ended());
        if !*has_ended {
            *end_at = None;
        } else if self.is_idle() {
            (self.rescaling.steps.retired_in, self.rescaling.end_at) = (rescale.id, None);
        } else if self.rescaling.end_at.is_none_or(|at| at <= now) {
            // A sync makes its receivers write a checkpoint at once.
            self.outputs.outboxes_mut().for_each(|outbox| outbox.resync());
            self.rescaling.end_at = Some(now + REPEAT_SYNC);
        }
    }

    /// Returns whether an operator behind it is recovering, and tells its senders if that one or this one is.
    fn follow_recovery(&mut self, plan: &Plan, now: Nanos) -> bool {
        let is_in_use = |receiver: &String| {
            plan.outputs.get(receiver).is_some_and(|output| output.side != Some(Side::New))
        };
        let (asks, mut is_recovering) = (self.rescaling.ask_at.is_none_or(|at| at <= now), false);
        for (_, outbox) in self
            .outputs
            .streams
            .iter_mut()
            .filter(|(receiver, outbox)| is_in_use(receiver) && outbox.is_recovering())
        {
            is_recovering = true;
            asks.then(|| outbox.resync());
        }
        self.rescaling.ask_at =
            is_recovering.then(|| self.rescaling.ask_at.filter(|_| !asks).unwrap_or(now + REPEAT_END));
        let tells = is_recovering || !self.ordering.replay.is_empty();
        if self.inputs.iter().any(|(_, inbox)| inbox.tells_of_recovery != tells) {
            for (_, inbox) in self.inputs.iter_mut() {
                inbox.tells_of_recovery = tells;
                inbox.announce(false);
            }
        }
        is_recovering
    }

    /// Drops what an earlier rescale has left.
    pub(super) fn end_rescale(&mut self, plan: &Plan) {
        let id = plan.rescale.as_ref().map(|rescale| rescale.id);
        self.outputs.switch(id == Some(self.rescaling.steps.switched_in));
        for (receiver, outbox) in &mut self.outputs.streams {
            outbox.is_gated = plan.outputs.get(receiver).is_some_and(|output| output.side == Some(Side::New));
            outbox.hears_of_switch = false;
        }
        (self.rescaling.end_at, self.rescaling.ask_at, self.rescaling.has_ended) = (None, None, false);
        if self.rescaling.steps.awaits_keys_in > 0 && id != Some(self.rescaling.steps.awaits_keys_in) {
            self.rescaling.steps.awaits_keys_in = 0;
            self.note_loss("the replicas that had its keys are gone, so it starts without them");
        }
    }

    /// Returns what a new replica needs of this one, apart from the ranges of its keys.
    pub fn bequest(&mut self, now: Nanos) -> pb::OperatorSnapshot {
        let clock = |(sender, inbox): (&String, &Inbox)| {
            let lane = |repeatable| pb::LaneSnapshot { repeatable, ..Default::default() };
            let lanes = if self.rescaling.steps.retired_in > 0 {
                inbox.fingerprints().map(lane).into()
            } else {
                Vec::new()
            };
            (
                sender.clone(),
                pb::StreamSnapshot { live_nanos: inbox.clock.vouched as u64, lanes, ..Default::default() },
            )
        };
        pb::OperatorSnapshot {
            keyed: self.slot.save(now).keyed,
            inputs: self.inputs.iter().map(clock).collect(),
            totals: Some(self.totals.clone()),
            running_nanos: self.progress_tracker.time(now) as u64,

            ..Default::default()
        }
    }

    /// Starts a new replica with the keys of the old ones. Each comes with whether its totals go on here.
    pub fn inherit(&mut self, bequests: Vec<(pb::OperatorSnapshot, Store, bool)>, now: Nanos) {
        // On the slowest of their clocks, no timer runs out early. A replica without keys takes over a clock too, since it
        // may later be merged with one that has some.
        let has_keys = bequests.iter().any(|(_, store, _)| store.bytes() > 0);
        let timed = || {
            bequests
                .iter()
                .filter(|(_, store, _)| store.bytes() > 0 || !has_keys)
                .map(|(snapshot, ..)| snapshot)
        };
        if let Some(slowest) = timed().map(|snapshot| snapshot.running_nanos).min() {
            self.progress_tracker.set(slowest, now);
        }
        for (sender, inbox) in self.inputs.iter_mut() {
            let slowest = timed().filter_map(|snapshot| Some(snapshot.inputs.get(sender)?.live_nanos)).min();
            slowest.inspect(|slowest| inbox.clock = LiveClock::new(*slowest, now));
            let streams = bequests.iter().filter_map(|(snapshot, ..)| snapshot.inputs.get(sender));
            streams.for_each(|stream| inbox.expect(stream.lanes.iter().map(|lane| &lane.repeatable)));
        }
        for (snapshot, store, counts) in bequests {
            self.slot.store.lock().adopt(store);
            if let Some(theirs) = snapshot.totals.filter(|_| counts) {
                let own = &mut self.totals;
                own.shed.resize(own.shed.len().max(theirs.shed.len()), 0);
                let sums = [&mut own.events_in, &mut own.events_out, &mut own.rejected, &mut own.lost];
                let more = [theirs.events_in, theirs.events_out, theirs.rejected, theirs.lost];
                sums.into_iter().chain(&mut own.shed).zip(more.into_iter().chain(theirs.shed)).for_each(
                    |(sum, more)| {
                        *sum = sum.saturating_add(more);
                    },
                );
                own.revised_at_event = own.events_in;
            }
        }
        self.slot.restore(&[], now);
        self.rescaling.steps.awaits_keys_in = 0;
    }
}
