//! What a running operator puts into a checkpoint, and what it may do once that is safe.

use std::collections::BTreeMap;

use weir_model::pipeline::priority::RANKS;
use weir_operators::api::{BuiltOperator, clock::Nanos};
use weir_proto::v1 as pb;

use super::{RunningOperator, SNAPSHOT_FORMAT};
use crate::{
    operator::{cut::Cut, rescaling::Steps, slot::Saved},
    plan::Plan,
    stream::{
        inbox,
        outbox::{self, Outbox},
    },
};

/// Marks say where an operator's streams stood at a checkpoint. The key is the operator at the other end.
#[derive(Clone, Debug, Default)]
pub struct Marks {
    inputs: BTreeMap<String, inbox::Mark>,
    outputs: BTreeMap<String, outbox::Mark>,
}

/// This is what a checkpoint lets an operator do once it is safe, wherever the operator will run.
#[derive(Clone, Debug)]
pub struct Clearance {
    /// The key is the receiver of a stream that holds events back. The series tells it from a later stream to that name.
    ends: BTreeMap<String, (u64, [u64; RANKS])>,
    steps: Steps,
    /// A sink's output had got this far.
    position: u64,
    /// It had been given dead letters this often.
    redrives: u64,
}

/// These running totals grow with what must be kept until an operator's next checkpoint.
#[derive(Clone, Copy)]
pub struct Burden {
    /// Its senders keep these events in memory.
    pub received_bytes: u64,
    /// Its receivers keep fingerprints of these, spool files that have been sent stay on disk, and what its store has
    /// written stays in the page cache.
    pub sent_bytes: u64,
}

impl RunningOperator {
    pub fn cut(&mut self, plan: &Plan, now: Nanos) -> Cut {
        self.take_receipts();
        let Saved { written, state, keyed } = self.slot.save(now);
        let Steps { switched_in, retired_in, awaits_keys_in } = self.rescaling.steps;
        let (inputs, outputs) = (self.inputs.iter(), self.outputs.streams.iter());
        let unreleased =
            outputs.clone().map(|(name, outbox)| (name.clone(), outbox.unreleased(now))).collect();
        let snapshot = pb::OperatorSnapshot {
            format_version: SNAPSHOT_FORMAT,
            instance: plan.incarnation,
            epoch: plan.epoch,
            operator: Some(pb::Operator::clone(&written)),
            state: state.into(),
            keyed,
            taken: self.ordering.taken,
            replay: self.ordering.replay.iter().copied().collect(),
            delivered: self.delivered.snapshot(),
            committed_move: self.committed_move,
            switched_in,
            retired_in,
            awaits_keys_in,
            inputs: inputs.map(|(name, inbox)| (name.clone(), inbox.snapshot(now))).collect(),
            outputs: outputs.map(|(name, outbox)| (name.clone(), outbox.snapshot(now))).collect(),
            totals: Some(self.totals.clone()),
            held: self.outputs.held_messages(now),
            running_nanos: self.progress_tracker.time(now) as u64,
            seen_fields: self.health.seen.clone(),
            to_redrive: self.redriven.pending.iter().cloned().collect(),
            redriven: self.redriven.ids.clone(),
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

    pub fn clearance(&self) -> Clearance {
        let held = self.outputs.streams.iter().filter(|(_, outbox)| outbox.hold.is_some());
        Clearance {
            ends: held.map(|(name, outbox)| (name.clone(), (outbox.series(), outbox.pushed()))).collect(),
            steps: self.rescaling.steps,
            redrives: self.redriven.given,
            position: match self.slot.logic() {
                Some(BuiltOperator::Operator(operator)) => operator.saved_position(),
                _ => 0,
            },
        }
    }

    pub fn clear(&mut self, Clearance { ends, steps, position, redrives }: &Clearance, now: Nanos) {
        self.redriven.safe = self.redriven.given.min(*redrives);
        self.slot.operator().into_iter().for_each(|operator| operator.on_safe(*position));
        self.rescaling.safe = Some(*steps);
        for (name, (series, ends)) in ends {
            if self
                .outputs
                .get_mut(name)
                .is_some_and(|outbox| outbox.series() == *series && outbox.clear(*ends))
            {
                self.ordering.on_cleared(now);
            }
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
        let store = self.slot.store.lock();
        [
            self.counted()
                .wrapping_add(store.version)
                .wrapping_add(self.timers_fired)
                .wrapping_add(self.redriven.given),
            self.inputs.version(),
            self.outputs.outboxes().map(Outbox::version).fold(0, u64::wrapping_add),
            self.slot.logic().is_some_and(BuiltOperator::is_drained).into(),
        ]
    }

    pub fn burden(&self) -> Burden {
        let outputs = self.outputs.outboxes().filter(|outbox| !outbox.receiver.shares_fate);
        let retired =
            self.spools().map(|spool| spool.retired_weight).chain([self.slot.store.lock().written_bytes]);
        Burden {
            received_bytes: self.inputs.burden_bytes(),
            sent_bytes: retired.chain(outputs.map(|outbox| 64 * outbox.sent_events())).sum(),
        }
    }
}
