//! One slice of an operator's work: which events get their turn, and what becomes of them.

use parking_lot::Mutex;
use weir_model::{
    catalog::Decoding,
    faults,
    pipeline::priority::{HIGH, MEDIUM, RANKS, Rank, Ration},
};
use weir_operators::api::{
    Cause, Emitted, Input, Item, MAIN, Operator, Out, Port, REJECTED, Row, Source,
    clock::{self, Nanos},
    delivered::Delivered,
};
use weir_proto::v1 as pb;
use weir_record::{Record, Value, formats::BadRow};

use super::{
    dead_letter,
    health::{self, Health},
    inputs::{self, Inputs, SentBy},
    meter::Activity,
    ordering::Ordering,
    outputs::Outputs,
    partition::HotKey,
    poison::PoisonDetector,
    redrive::{self, Redriven},
};
use crate::{
    state::Store,
    stream::event::{Event, derive_origin, origin_of},
};

/// With the rest of its batch, a record has to fit in one message between two agents.
const LARGEST_RECORD: usize = 15 << 20;

/// A work budget says how much an operator may do before it reads its mailbox again.
#[derive(Clone, Copy)]
pub struct WorkBudget {
    pub ration: Ration,
    pub events: usize,
}

pub struct Slice<'a> {
    pub name: &'a str,
    pub now: Nanos,
    /// This is `now` on the operator's own clock.
    pub time: Nanos,
    /// If this is set, each output event is marked with the input that it came from.
    pub marks_branches: bool,
    /// The logic tells the replicas of a sender apart, since each has its own order and its own outages.
    pub sees_replicas: bool,
    pub store: &'a Mutex<Store>,
    pub ordering: &'a mut Ordering,
    pub delivered: &'a mut Delivered,
    /// These are the fields of its key, and what is known of the keys that they give.
    pub hot_key: Option<(&'a [String], &'a mut HotKey)>,
    /// This is the series of a source's last row.
    pub series: &'a mut u64,
    pub health: &'a mut Health,
    pub poison: Option<&'a PoisonDetector>,
    pub is_sink: bool,
    pub is_last: bool,
    pub id_field: Option<&'a str>,
    pub paths: &'a [String],

    pub allowance: WorkBudget,
    pub outputs: &'a mut Outputs,
    pub totals: &'a mut pb::OperatorTotals,
    pub activity: &'a mut Activity,
}

impl Slice<'_> {
    /// Handles waiting events. Like `read`, it returns whether there may be more to do at once.
    pub fn process(
        &mut self,
        operator: &mut dyn Operator,
        inputs: &mut Inputs,
        out: &mut Out,
    ) -> anyhow::Result<bool> {
        // Asking every lane before every event would take a twentieth of a light pipeline's CPU.
        let (mut handled, roomy_until) = (0, self.outputs.roomy_until());
        let (is_any_left_out, replays) = (inputs.line_up(), !self.ordering.replay.is_empty());
        let is_slow = operator.may_block();
        while handled < self.allowance.events && operator.has_room() {
            let open = if self.outputs.pushed_weight < roomy_until {
                [true; RANKS]
            } else {
                self.outputs.open_lanes()
            };
            debug_assert_eq!(open, self.outputs.open_lanes());
            let next = if replays {
                self.next_again(inputs, open)
            } else {
                inputs.next(open, self.allowance.ration)
            };
            let Some((input, lane, event)) = next else { break };
            if let Some((fields, hot_key)) = &mut self.hot_key {
                hot_key.sample(fields, &event, is_slow);
            }
            if let Some(event) = self.handle(operator, &input.sent_by(), event, out) {
                input.inbox.put_back(lane, event);
                break;
            }
            self.ordering.on_taken(input.hash, lane);
            handled += 1;
        }
        let has_changed = (is_any_left_out && handled > 0) || (replays && self.ordering.replay.is_empty());
        self.notice_waiting(inputs.active().filter_map(|(_, inbox)| inbox.oldest()).min());
        let was_full = !operator.has_room();
        let flushed = operator.flush(out);
        self.pass_on(out);
        self.ordering.is_timed |= out.take_is_timed();
        flushed.map(|()| has_changed || handled == self.allowance.events || (was_full && operator.has_room()))
    }

    /// Takes the event that was next before the crash, if it is here and may have its turn.
    #[cold]
    fn next_again<'i>(
        &mut self,
        inputs: &'i mut Inputs,
        open: [bool; RANKS],
    ) -> Option<(&'i mut inputs::Input, Rank, Event)> {
        let pb::Take { sender, lane, .. } = *self.ordering.replay.front()?;
        if !inputs.knows(sender) || lane as usize >= RANKS {
            self.ordering.give_up();
            return None;
        }
        let lane =
            Some(lane as Rank).filter(|lane| open[*lane] && self.allowance.ration != Ration::Nothing)?;
        inputs.next_of(sender, lane)
    }

    /// Gives the event back if the operator's store cannot be read.
    #[inline(always)]
    fn handle(
        &mut self,
        operator: &mut dyn Operator,
        from: &SentBy,
        mut event: Event,
        out: &mut Out,
    ) -> Option<Event> {
        if self.delivered.take(|| event.cause().receipt()) {
            self.count_input(event.wire_bytes());
            return None;
        }
        let (sender, branch) = (if self.sees_replicas { from.sender } else { from.operator }, event.branch);
        if let Some(field) = self.id_field {
            event.record = event.record.with(&[(field, Value::Text(&event.cause().id()))]);
        }
        if self.is_last {
            self.activity.note_latency(event.priority, clock::age(event.born, self.now));
        }
        if self.is_sink {
            self.outputs.tap(MAIN, &event, self.activity);
        }
        self.count_input(event.wire_bytes());
        self.notice(event.cause());
        let revealed = if self.paths.is_empty() { None } else { event.record.revealing(self.paths) };
        let record = revealed.as_ref().unwrap_or(&event.record);
        self.health.look_at(record);
        if self.marks_branches {
            event.branch = derive_origin(from.hash, event.branch.into()) as u32;
        }
        out.caused_by(event.cause());
        let (rejected_before, input) = (self.totals.rejected, Input { record, sender, time: self.time });
        let outcome = match self.poison {
            None => operator.process(&input, out),
            Some(poison) => poison.begin(&event).and_then(|()| operator.process(&input, out)),
        };
        let is_plain = |item: &mut Item| matches!(&item.made, Emitted::Record(MAIN, own) if own.size() <= LARGEST_RECORD);
        let passes = out.take_pass();
        // Most operators pass their input or make one record of it, and that is spared the general loop.
        if let Err(reason) = outcome {
            if self.store.lock().failure.is_some() {
                self.poison.inspect(|poison| poison.end());
                (self.totals.events_in, self.activity.events_in) =
                    (self.totals.events_in - 1, self.activity.events_in - 1);
                return Some(Event { branch, ..event });
            }
            self.reject_input(reason, event.record, sender, out);
        } else if passes && event.record.size() <= LARGEST_RECORD {
            self.emit(event.cause(), 0, MAIN, event.record);
        } else if passes {
            out.push(event.record);
            self.pass_on(out);
        } else if out.items.len() == 1
            && let Some(Item { cause, index, made: Emitted::Record(_, record) }) = out.items.pop_if(is_plain)
        {
            self.emit(cause, index, MAIN, record);
        } else if !out.items.is_empty() {
            self.pass_on(out);
        }
        self.poison.inspect(|poison| poison.end());
        if let Some(instance) = from.instance {
            // The lookup comes first, so that only an instance's first event copies its name.
            let own = match self.totals.from_instances.get_mut(instance) {
                Some(own) => own,
                None => self.totals.from_instances.entry(instance.to_owned()).or_default(),
            };
            own.events_in += 1;
            if let rejected @ 1.. = self.totals.rejected - rejected_before {
                own.rejected += rejected;
                let fault = own.rejections.get_or_insert_with(|| pb::Fault {
                    kind: pb::FaultKind::Rejected.into(),
                    ..Default::default()
                });
                faults::note(
                    fault,
                    rejected,
                    &self.totals.last_rejection,
                    own.events_in,
                    std::time::SystemTime::now(),
                );
            }
        }
        None
    }

    #[cold]
    fn reject_input(&mut self, reason: String, record: Record, sender: &str, out: &mut Out) {
        out.reject(reason, record);
        self.pass_on(out);
        self.activity
            .dead_letters
            .last_mut()
            .into_iter()
            .for_each(|letter| letter.sender = sender.to_owned());
    }

    /// Returns whether there is CPU and room for output that no event in a lane has caused.
    fn may_go_out_of_turn(&self) -> bool {
        self.allowance.ration == Ration::All
            && self.outputs.room() == [true; RANKS]
            && self.ordering.replay.is_empty()
    }

    /// Hands the operator dead letters that were sent again, and returns whether it could take more at once.
    pub fn redrive(&mut self, operator: &mut dyn Operator, redriven: &mut Redriven, out: &mut Out) -> bool {
        for _ in 0..self.allowance.events {
            let may = self.may_go_out_of_turn() && operator.has_room();
            let Some(letter) = redriven.pending.pop_front_if(|_| may) else { return false };
            self.ordering.is_timed = true;
            match redrive::event_of(&letter, self.now) {
                Ok(event) => {
                    if self.handle(operator, &SentBy::named(&letter.sender), event, out).is_some() {
                        redriven.pending.push_front(letter);
                        return false;
                    }
                }
                Err(bad) => self.reject_row(redrive::cause_of(&letter, self.now), 0, bad),
            }
        }
        true
    }

    /// Does for a source what [`Slice::redrive`] does for other operators.
    pub fn read_again(&mut self, decoding: Option<&Decoding>, redriven: &mut Redriven) -> bool {
        for _ in 0..self.allowance.events {
            let may = self.may_go_out_of_turn();
            let Some(letter) = redriven.pending.pop_front_if(|_| may) else { return false };
            let cause = redrive::cause_of(&letter, self.now);
            self.ordering.is_timed = true;
            self.count_input(0);
            for (index, row) in redrive::read(&letter, decoding).into_iter().enumerate() {
                match row {
                    Ok(record) => _ = self.emit(cause, index, MAIN, record),
                    Err(bad) => self.reject_row(cause, index, bad),
                }
            }
        }
        true
    }

    /// Closes windows at the end of the input. Returns whether more can be closed at once, or `None` if all are.
    pub fn close_windows(&mut self, operator: &mut dyn Operator, out: &mut Out) -> Option<bool> {
        for _ in 0..self.allowance.events {
            if !self.may_go_out_of_turn() {
                return Some(false);
            }
            out.caused_by(Cause { born: self.now, ..Out::default().cause });
            operator.on_end(out).then_some(())?;
            self.ordering.is_timed = true;
            self.pass_on(out);
        }
        Some(true)
    }

    /// Fires the timers that are due by `time`, and returns whether more may be due.
    pub fn fire_timers(&mut self, operator: &mut dyn Operator, time: Nanos, out: &mut Out) -> bool {
        for _ in 0..self.allowance.events {
            let may = self.allowance.ration == Ration::All && self.outputs.room() == [true; RANKS];
            if !may || !operator.has_room() || operator.next_timer().is_none_or(|due| due > time) {
                return false;
            }
            // A timer's output takes its ids from the events that timed out, so they are the same in any run.
            out.caused_by(Cause { born: self.now, ..Out::default().cause });
            self.ordering.is_timed |= operator.on_timer(time, out);
            self.pass_on(out);
        }
        true
    }

    fn pass_on(&mut self, out: &mut Out) {
        for Item { cause, index, made } in out.items.drain(..) {
            match made {
                Emitted::Record(_, record) if record.size() > LARGEST_RECORD => {
                    let reason = "the record that it has made is larger than 15 MiB".to_owned();
                    self.reject(cause, index, reason, Value::Json(&record.json()))
                }
                Emitted::Record(port, record) => _ = self.emit(cause, index, port, record),
                Emitted::Rejection(reason, record) => {
                    self.reject(cause, index, reason, Value::Json(&record.json()))
                }
            }
        }
    }

    pub fn read(&mut self, source: &mut dyn Source) -> anyhow::Result<bool> {
        let (mut records, WorkBudget { ration, events }) = (Vec::new(), self.allowance);
        let cause = |row: &Row, priority| Cause {
            origin: row.series,
            offset: row.number,
            born: row.due,
            priority,
            branch: 0,
        };
        let (mut scouted, mut read, mut urgent) = (0, 0, self.outputs.only_lane() == Some(HIGH));
        // Urgent rows do not wait in the file behind those that have no room.
        if let Some(file) =
            source.lookahead().filter(|file| self.outputs.only_lane().is_none() && file.can_scout())
        {
            while ration != Ration::Nothing && scouted < events {
                let room = self.outputs.room();
                if !room[HIGH] || (room == [true; RANKS] && !file.is_scouting()) {
                    break;
                }
                let Some(row) = file.scout(self.now, &mut records)? else { break };
                scouted += 1;
                for (index, record) in records.drain(..).enumerate() {
                    if self.outputs.classify(&record, MEDIUM) == Ok(HIGH) {
                        file.take_early(row.number, index);
                        self.outputs.emit(cause(&row, HIGH), index, MAIN, record, self.activity);
                    }
                }
            }
            urgent = !file.is_scouting();
        } else if source.lookahead().is_none() {
            // This source can tell whether a message is urgent only by reading it.
            urgent |= self.outputs.only_lane().is_none();
        }
        let may_read = ration == Ration::All || (ration == Ration::Urgent && urgent);
        let has_scouted = source.lookahead().is_some_and(|file| file.has_taken_early());
        let roomy_until = self.outputs.roomy_until();
        while may_read
            && read < events
            && (self.outputs.pushed_weight < roomy_until || self.outputs.room() == [true; RANKS])
        {
            let Some(row) = source.next(self.now, &mut records)? else { break };
            let cause = cause(&row, MEDIUM);
            read += 1;
            self.ordering.is_timed |= std::mem::replace(self.series, row.series) != row.series;
            self.count_input(row.bytes);
            self.activity.read_late_nanos += clock::age(row.due, self.now) as f64;
            if let Some(bad) = row.rejection {
                self.reject_row(cause, 0, bad);
            }
            for (index, record) in records.drain(..).enumerate() {
                if !has_scouted
                    || !source.lookahead().is_some_and(|file| file.was_taken_early(row.number, index))
                {
                    let priority = self.emit(cause, index, MAIN, record);
                    self.notice(Cause { priority, ..cause });
                    if self.is_last {
                        self.activity.note_latency(priority, clock::age(row.due, self.now));
                    }
                }
            }
        }
        self.ordering.is_timed |= read > 0 && source.interleaves();
        self.notice_waiting(source.next_due(self.now));
        Ok(scouted == events || read == events)
    }

    #[inline(always)]
    fn count_input(&mut self, bytes: u64) {
        self.totals.events_in += 1;
        self.activity.events_in += 1;
        self.activity.bytes_in += bytes;
    }

    #[inline(always)]
    fn notice(&mut self, cause: Cause) {
        self.activity.endangered |=
            self.now.saturating_sub(cause.born) > self.outputs.service.endangered_after[cause.priority];
    }

    /// Flags late events that are still waiting, since a worker with no CPU left needs a loan most.
    fn notice_waiting(&mut self, since: Option<Nanos>) {
        if let Some(born) = since.filter(|_| self.allowance.ration == Ration::Nothing) {
            self.notice(Cause { born, ..Out::default().cause });
        }
    }

    fn reject(&mut self, cause: Cause, index: usize, reason: String, evidence: Value) {
        let letter = dead_letter::write(self.totals, self.name, reason, evidence);
        let id = derive_origin(derive_origin(cause.receipt(), origin_of(self.name)), index as u64);
        self.activity.dead_letters.push(dead_letter::to_keep(&letter, id, cause));
        self.outputs.emit(cause, index, REJECTED, letter, self.activity);
    }

    #[cold]
    fn reject_row(&mut self, cause: Cause, index: usize, BadRow { reason, text, context }: BadRow) {
        self.reject(cause, index, reason, Value::Text(&text));
        if let Some((letter, context)) = self.activity.dead_letters.last_mut().zip(context) {
            (letter.columns, letter.added) =
                (context.columns, context.added.map(|added| added.json()).unwrap_or_default());
        }
    }

    #[cold]
    fn note_unclassified(&mut self, reason: String) {
        self.totals.unclassified += 1;
        let reason = dead_letter::shortened(reason);
        health::note(self.totals, pb::FaultKind::Unclassified, 1, &reason);
        self.totals.last_unclassified = reason;
    }

    /// Returns the priority that the record got.
    #[inline(always)]
    fn emit(&mut self, cause: Cause, index: usize, port: Port, record: Record) -> Rank {
        let priority = self.outputs.classify(&record, cause.priority).unwrap_or_else(|reason| {
            self.note_unclassified(reason);
            cause.priority
        });
        self.outputs.emit(Cause { priority, ..cause }, index, port, record, self.activity);
        priority
    }
}
