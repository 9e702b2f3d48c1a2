//! One slice of an operator's work: which events get their turn, and what becomes of them.

use std::collections::BTreeMap;

use weir_model::priority::{HIGH, MEDIUM, RANKS, Rank, Ration, Turns};
use weir_proto::v1 as pb;

use super::{
    engine::{count_rejection, count_unclassified},
    event::Event,
    inbox::Inbox,
    meter::Activity,
    outputs::{Outputs, Trigger},
};
use crate::{
    clock::{self, Nanos},
    operators::{Operator, Source},
    record::Record,
};

/// How much an operator may do before it reads its mail again.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub ration: Ration,
    pub events: usize,
}

#[derive(Default)]
pub struct Inputs {
    pub streams: BTreeMap<String, Inbox>,
    lanes: Turns,
    /// Within a lane, streams take turns.
    next_stream: [usize; RANKS],
}

pub struct Slice<'a> {
    pub name: &'a str,
    pub now: Nanos,
    pub allowance: Allowance,
    pub outputs: &'a mut Outputs,
    pub totals: &'a mut pb::OperatorTotals,
    pub activity: &'a mut Activity,
}

impl Slice<'_> {
    /// Both of these return whether there may be more to do at once.
    pub fn process(&mut self, operator: &mut dyn Operator, inputs: &mut Inputs) -> anyhow::Result<bool> {
        let (mut records, mut handled) = (Vec::new(), 0);
        while handled < self.allowance.events {
            let room = self.outputs.room();
            // What it is about to classify may need any lane.
            let fits = |lane: Rank| {
                if lane != HIGH && self.outputs.sorts_into_lanes() {
                    room == [true; RANKS]
                } else {
                    room[lane]
                }
            };
            let waiting = std::array::from_fn(|lane| {
                fits(lane) && inputs.streams.values().any(|inbox| inbox.has(lane))
            });
            let Some(lane) = inputs.lanes.pick(waiting, self.allowance.ration) else { break };
            inputs.lanes.served(lane, 1.0, waiting);
            let Some(event) = inputs.pop(lane) else { break };
            handled += 1;
            if self.outputs.streams.is_empty() {
                self.activity.latencies.push((event.priority, clock::age(event.born, self.now)));
            }
            let mut priority = event.priority;
            let rejection = operator.process(&event.record, &mut priority, &mut records).err();
            self.count_input(event.wire_bytes(), rejection);
            let trigger = Trigger { origin: event.origin, offset: event.offset, born: event.born };
            self.notice(trigger, event.priority);
            records
                .drain(..)
                .enumerate()
                .for_each(|(index, record)| _ = self.emit(trigger, index, record, priority));
        }
        operator.flush()?;
        Ok(handled == self.allowance.events)
    }

    pub fn read(&mut self, source: &mut Source) -> anyhow::Result<bool> {
        let (mut records, Allowance { ration, events }) = (Vec::new(), self.allowance);
        let scouts = self.outputs.only_lane().is_none() && source.reader().is_paced();
        let (mut scouted, mut read) = (0, 0);
        // Urgent rows do not wait in the file behind those that have no room.
        while scouts && ration != Ration::Nothing && scouted < events {
            let room = self.outputs.room();
            if !room[HIGH] || (room == [true; RANKS] && !source.is_scouting()) {
                break;
            }
            let Some(row) = source.scout(self.now, &mut records)? else { break };
            scouted += 1;
            let trigger = Trigger { origin: 0, offset: row.number, born: row.due };
            for (index, record) in records.drain(..).enumerate() {
                if self.outputs.classify(&record, MEDIUM) == Ok(HIGH) {
                    source.take_early(row.number, index);
                    self.outputs.emit(trigger, index, record, HIGH, self.activity);
                }
            }
        }
        let urgent = self.outputs.only_lane() == Some(HIGH) || (scouts && !source.is_scouting());
        let may_read = ration == Ration::All || (ration == Ration::Urgent && urgent);
        while may_read && read < events && self.outputs.room() == [true; RANKS] {
            let Some(row) = source.next(self.now, &mut records)? else { break };
            read += 1;
            self.count_input(row.bytes, row.rejection);
            let trigger = Trigger { origin: 0, offset: row.number, born: row.due };
            for (index, record) in records.drain(..).enumerate() {
                if !source.was_taken_early(row.number, index) {
                    let priority = self.emit(trigger, index, record, MEDIUM);
                    self.notice(trigger, priority);
                }
            }
        }
        Ok(scouted == events || read == events)
    }

    fn count_input(&mut self, bytes: u64, rejection: Option<String>) {
        self.totals.events_in += 1;
        self.activity.events_in += 1;
        self.activity.bytes_in += bytes;
        rejection.into_iter().for_each(|reason| count_rejection(self.totals, self.name, reason));
    }

    fn notice(&mut self, trigger: Trigger, priority: Rank) {
        self.activity.endangered |=
            self.now.saturating_sub(trigger.born) > self.outputs.service.endangered_after[priority];
    }

    /// Returns the priority that the record got.
    fn emit(&mut self, trigger: Trigger, index: usize, record: Record, inherited: Rank) -> Rank {
        let priority = self.outputs.classify(&record, inherited).unwrap_or_else(|reason| {
            count_unclassified(self.totals, reason);
            inherited
        });
        self.outputs.emit(trigger, index, record, priority, self.activity);
        priority
    }
}

impl Inputs {
    fn pop(&mut self, lane: Rank) -> Option<Event> {
        let streams = self.streams.values_mut().enumerate().filter(|(_, inbox)| inbox.has(lane));
        let (index, inbox) = streams.min_by_key(|(index, _)| *index < self.next_stream[lane])?;
        self.next_stream[lane] = index + 1;
        inbox.pop(lane)
    }
}
