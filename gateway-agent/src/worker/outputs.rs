//! What an operator's records go through on their way out: they get a priority, and then a lane.

use std::collections::BTreeMap;

use weir_model::priority::{self, Classifier, HIGH, LONGEST_BATCH_WAIT_SECONDS, RANKS, Rank, Scheduler};

use super::{
    event::{Event, derive_origin, origin_of},
    meter::Activity,
    outbox::Outbox,
    plan::ServiceLevel,
};
use crate::{
    clock::{self, Nanos},
    expression,
    record::{Record, Value},
};

pub struct Outputs {
    origin: u64,
    pub service: ServiceLevel,
    pub streams: BTreeMap<String, Outbox>,
    /// The micro-batch that is filling, and when it goes even if it is not full.
    pub held: Vec<Event>,
    pub release_at: Option<Nanos>,
}

/// What a record inherits from the event, or the row, that it was made from.
#[derive(Clone, Copy)]
pub struct Trigger {
    pub origin: u64,
    pub offset: u64,
    pub born: Nanos,
}

impl Outputs {
    pub fn new(name: &str, service: ServiceLevel, held: Vec<Event>) -> Outputs {
        Outputs { origin: origin_of(name), service, streams: BTreeMap::new(), held, release_at: None }
    }

    /// By lane.
    pub fn room(&self) -> [bool; RANKS] {
        let both = |a: [bool; RANKS], b: [bool; RANKS]| std::array::from_fn(|lane| a[lane] && b[lane]);
        self.streams.values().map(Outbox::room).fold([true; RANKS], both)
    }

    /// A record that the rule says nothing about keeps `inherited`. The error says why it could not say.
    pub fn classify(&self, record: &Record, inherited: Rank) -> Result<Rank, String> {
        let named =
            |name: &str| priority::named(name).ok_or_else(|| format!("`{name}` is not high, medium or low"));
        match &self.service.classifier {
            None => Ok(inherited),
            Some(Classifier::Fixed(priority)) => Ok(*priority),
            Some(Classifier::Field(name)) => match record.get(name) {
                None | Some(Value::Null) => Ok(inherited),
                Some(Value::Bool(urgent)) => Ok(if urgent { HIGH } else { inherited }),
                Some(value) => named(&value.key()),
            },
            Some(Classifier::Expression(rule)) => match expression::evaluate(rule, record)? {
                expression::Value::Null => Ok(inherited),
                expression::Value::Bool(urgent) => Ok(if urgent { HIGH } else { inherited }),
                expression::Value::String(name) => named(&name),
                other => Err(format!("the expression gave {}, not a priority", other.type_of())),
            },
        }
    }

    /// Whether its output can take other lanes than its input came in.
    pub fn sorts_into_lanes(&self) -> bool {
        self.service.scheduler == Scheduler::Priority && self.service.classifier.is_some()
    }

    /// The lane that all of a source's rows take, if that is known before they are read.
    pub fn only_lane(&self) -> Option<Rank> {
        match self.service.classifier {
            Some(Classifier::Fixed(priority)) => Some(self.service.scheduler.lane(priority)),
            _ => (!self.sorts_into_lanes()).then_some(priority::MEDIUM),
        }
    }

    /// `index` tells the records of one trigger apart.
    pub fn emit(
        &mut self,
        trigger: Trigger,
        index: usize,
        record: Record,
        priority: Rank,
        activity: &mut Activity,
    ) {
        let origin = derive_origin(derive_origin(trigger.origin, self.origin), index as u64);
        let event = Event { origin, offset: trigger.offset, born: trigger.born, priority, record };
        activity.events_out += 1;
        activity.bytes_out += event.wire_bytes();
        match self.service.scheduler {
            Scheduler::MicroBatch(size) if self.service.classifier.is_some() => {
                self.held.push(event);
                if self.held.len() >= size {
                    self.release();
                }
            }
            _ => self.push(event),
        }
    }

    pub fn release_if_due(&mut self, now: Nanos) {
        if !self.held.is_empty()
            && *self.release_at.get_or_insert(now + clock::nanos(LONGEST_BATCH_WAIT_SECONDS)) <= now
        {
            self.release();
        }
    }

    fn release(&mut self) {
        let mut batch = std::mem::take(&mut self.held);
        batch.sort_by_key(|event| event.priority);
        batch.into_iter().for_each(|event| self.push(event));
        self.release_at = None;
    }

    fn push(&mut self, event: Event) {
        let lane = self.service.scheduler.lane(event.priority);
        self.streams.values_mut().for_each(|outbox| outbox.push(lane, event.clone()));
    }
}
