//! What an operator's records go through on their way out: they get a priority, and then a lane.

use std::{ops::Range, sync::Arc};

use weir_model::pipeline::{
    priority::{self, Classifier, HIGH, LONGEST_BATCH_WAIT_SECONDS, RANKS, Rank, Scheduler},
    replicas::{self, Division},
};
use weir_operators::{
    api::{
        Cause, MAIN, Port, REJECTED,
        clock::{self, Nanos},
    },
    transforms::expression,
};
use weir_proto::v1 as pb;
use weir_record::{Record, Value};

use super::{meter::Activity, partition};
use crate::{
    plan::{Plan, ServiceLevel, Side},
    stream::{
        event::{Event, derive_origin, origin_of},
        outbox::Outbox,
    },
};

/// This says which of its ports' events a stream takes.
struct Share {
    /// The receiver has these groups of that one of the divisions.
    keys: Option<(usize, Range<u32>)>,
    side: Option<Side>,
}

pub struct Outputs {
    origin: u64,
    pub service: ServiceLevel,
    /// The streams are sorted by receiver.
    pub streams: Vec<(String, Outbox)>,
    port_names: Vec<Arc<str>>,
    /// There is one share for each stream.
    shares: Vec<Share>,
    /// Each division comes with the group of the event at hand.
    divisions: Vec<(Division, u32)>,
    /// During a rescale, the streams to this side take nothing.
    closed_side: Side,
    key: Vec<u8>,
    /// In this turn, the main output's records go to this stream alone, and nobody holds or watches them.
    sole_stream: Option<usize>,
    /// This is the total weight of the events that it has given to its streams.
    pub pushed_weight: u64,
    /// `held` is the micro-batch that is filling. It is sent at `release_at` even if it is not full.
    pub held: Vec<(Port, Event)>,
    pub release_at: Option<Nanos>,
}

impl Outputs {
    /// The ages in `held` are as of `cut_at`.
    pub fn new(plan: &Plan, held: Vec<pb::Event>, cut_at: Nanos) -> Outputs {
        let port = |event: &pb::Event| {
            plan.port_names.iter().position(|name| **name == event.output).unwrap_or(MAIN)
        };
        Outputs {
            origin: derive_origin(
                origin_of(replicas::operator_of(&plan.spec.name)),
                origin_of(&plan.spec.uid),
            ),
            service: plan.service.clone(),
            streams: Vec::new(),
            shares: Vec::new(),
            divisions: Vec::new(),
            closed_side: Side::New,
            key: Vec::new(),
            port_names: plan.port_names.clone(),
            held: held.into_iter().map(|event| (port(&event), Event::from_message(event, cut_at))).collect(),
            release_at: None,
            sole_stream: None,
            pushed_weight: 0,
        }
    }

    /// Applies a new plan. It must run before the streams change, since it may flush the micro-batch.
    pub fn reconfigure(&mut self, plan: &Plan) {
        if self.port_names != plan.port_names {
            self.release(&mut Activity::default());
        }
        (self.service, self.port_names) = (plan.service.clone(), plan.port_names.clone());
    }

    /// Notes which events each stream takes. It must run after the streams have changed.
    pub fn divide(&mut self, plan: &Plan) {
        self.divisions.clear();
        let mut index_of = |division: &Division| {
            self.divisions.iter().position(|(known, _)| known == division).unwrap_or_else(|| {
                self.divisions.push((division.clone(), 0));
                self.divisions.len() - 1
            })
        };
        let shares = plan.outputs.iter().map(|(receiver, output)| Share {
            keys: output.division.as_ref().map(|division| (index_of(division), replicas::groups(receiver))),
            side: output.side,
        });
        self.shares = shares.collect();
    }

    pub fn switch(&mut self, has_switched: bool) {
        self.closed_side = if has_switched { Side::Old } else { Side::New };
    }

    pub fn held_messages(&self, now: Nanos) -> Vec<pb::Event> {
        let output =
            |port: Port| if port == MAIN { String::new() } else { self.port_names[port].to_string() };
        self.held
            .iter()
            .map(|(port, event)| pb::Event { output: output(*port), ..event.to_message(now) })
            .collect()
    }

    pub fn outboxes(&self) -> impl Iterator<Item = &Outbox> {
        self.streams.iter().map(|(_, outbox)| outbox)
    }

    pub fn outboxes_mut(&mut self) -> impl Iterator<Item = &mut Outbox> {
        self.streams.iter_mut().map(|(_, outbox)| outbox)
    }

    fn index_of(&self, receiver: &str) -> Option<usize> {
        self.streams.binary_search_by(|(name, _)| name.as_str().cmp(receiver)).ok()
    }

    pub fn get(&self, receiver: &str) -> Option<&Outbox> {
        Some(&self.streams[self.index_of(receiver)?].1)
    }

    pub fn get_mut(&mut self, receiver: &str) -> Option<&mut Outbox> {
        self.index_of(receiver).map(|index| &mut self.streams[index].1)
    }

    /// Returns the lanes from which input can be taken. An event that is about to be classified may need
    /// room in any lane.
    pub fn open_lanes(&self) -> [bool; RANKS] {
        let room = self.room();
        std::array::from_fn(|lane| {
            if lane != HIGH && self.sorts_into_lanes() { room == [true; RANKS] } else { room[lane] }
        })
    }

    /// Returns, for each lane, whether every stream has room in it.
    pub fn room(&self) -> [bool; RANKS] {
        let both = |a: [bool; RANKS], b: [bool; RANKS]| std::array::from_fn(|lane| a[lane] && b[lane]);
        self.outboxes().map(Outbox::room).fold([true; RANKS], both)
    }

    /// While events are only added, every lane has room until `pushed_weight` reaches this.
    pub fn roomy_until(&self) -> u64 {
        let free = self.outboxes().map(Outbox::free_bytes).min().unwrap_or(u64::MAX);
        self.pushed_weight.saturating_add(free)
    }

    /// Returns a record's priority, or `inherited` if the rule gives none. An error says why the rule failed.
    #[inline(always)]
    pub fn classify(&self, record: &Record, inherited: Rank) -> Result<Rank, String> {
        match &self.service.classifier {
            None => Ok(inherited),
            Some(rule) => classify(rule, record, inherited),
        }
    }
    /// Returns whether an output event can take a different lane from its input.
    pub fn sorts_into_lanes(&self) -> bool {
        self.service.scheduler == Scheduler::Priority && self.service.classifier.is_some()
    }

    /// Returns the lane that all of a source's rows take, if that is known before they are read.
    pub fn only_lane(&self) -> Option<Rank> {
        match self.service.classifier {
            Some(Classifier::Fixed(priority)) => Some(self.service.scheduler.lane(priority)),
            _ => (!self.sorts_into_lanes()).then_some(priority::MEDIUM),
        }
    }

    pub fn begin_turn(&mut self, activity: &mut Activity) {
        activity.stream_events.resize(self.streams.len(), 0);
        let mut takers = self.outboxes().enumerate().filter(|(_, outbox)| outbox.ports.contains(&MAIN));
        let sole = takers.next().filter(|_| takers.next().is_none()).map(|(index, _)| index);
        drop(takers);
        let is_batching = matches!(self.service.scheduler, Scheduler::MicroBatch(_));
        self.sole_stream =
            sole.filter(|_| activity.watched.is_empty() && !is_batching && self.divisions.is_empty());
    }

    /// `index` tells the records of one cause apart.
    #[inline(always)]
    pub fn emit(&mut self, cause: Cause, index: usize, port: Port, record: Record, activity: &mut Activity) {
        let origin = derive_origin(derive_origin(cause.origin, self.origin), index as u64);
        let Cause { offset, born, priority, branch, .. } = cause;
        let event = Event { origin, offset, born, priority, branch, record };
        let Some(stream) = self.sole_stream.filter(|_| port == MAIN) else {
            return self.distribute(port, event, activity);
        };
        activity.count_output(&event);
        activity.stream_events[stream] += 1;
        self.pushed_weight += event.weight();
        self.streams[stream].1.push(self.service.scheduler.lane(priority), event);
    }

    #[inline(never)]
    fn distribute(&mut self, port: Port, event: Event, activity: &mut Activity) {
        self.tap(port, &event, activity);
        if port == REJECTED {
            return self.push(port, event, activity);
        }
        activity.count_output(&event);
        match self.service.scheduler {
            Scheduler::MicroBatch(size) if self.service.classifier.is_some() => {
                self.held.push((port, event));
                if self.held.len() >= size {
                    self.release(activity);
                }
            }
            _ => self.push(port, event, activity),
        }
    }

    #[inline]
    pub fn tap(&self, port: Port, event: &Event, activity: &mut Activity) {
        if port == REJECTED || activity.watched.iter().any(|watched| **watched == *self.port_names[port]) {
            activity.tapped.push((self.port_names[port].clone(), event.clone()));
        }
    }

    /// Returns whether a micro-batch has gone before it was full.
    pub fn release_if_due(&mut self, now: Nanos, activity: &mut Activity) -> bool {
        let is_due = !self.held.is_empty()
            && *self.release_at.get_or_insert(now + clock::nanos(LONGEST_BATCH_WAIT_SECONDS)) <= now;
        if is_due {
            self.release(activity);
        }
        is_due
    }

    fn release(&mut self, activity: &mut Activity) {
        let mut batch = std::mem::take(&mut self.held);
        batch.sort_by_key(|(_, event)| event.priority);
        batch.into_iter().for_each(|(port, event)| self.push(port, event, activity));
        self.release_at = None;
    }

    #[inline]
    fn push(&mut self, port: Port, event: Event, activity: &mut Activity) {
        let lane = self.service.scheduler.lane(event.priority);
        self.pushed_weight += event.weight();
        activity.stream_events.resize(self.streams.len(), 0);
        for (division, group) in &mut self.divisions {
            *group = partition::group_of(division, &event, &mut self.key);
        }
        let takes = |Share { keys, side }: &Share| {
            *side != Some(self.closed_side)
                && keys
                    .as_ref()
                    .is_none_or(|(division, groups)| groups.contains(&self.divisions[*division].1))
        };
        let all = self
            .streams
            .iter_mut()
            .map(|(_, outbox)| outbox)
            .zip(&mut activity.stream_events)
            .zip(&self.shares);
        let takers = all
            .filter(|((outbox, _), share)| outbox.ports.contains(&port) && takes(share))
            .map(|(taker, _)| taker);
        // The last stream gets the event itself, which saves a clone.
        let mut last: Option<&mut Outbox> = None;
        for (outbox, events) in takers {
            *events += 1;
            last.replace(outbox).into_iter().for_each(|earlier| earlier.push(lane, event.clone()));
        }
        if let Some(last) = last {
            last.push(lane, event);
        }
    }
}

fn classify(rule: &Classifier, record: &Record, inherited: Rank) -> Result<Rank, String> {
    let named =
        |name: &str| priority::named(name).ok_or_else(|| format!("`{name}` is not high, medium or low"));
    match rule {
        Classifier::Fixed(priority) => Ok(*priority),
        Classifier::Field(name) => {
            match record.revealing(std::slice::from_ref(name)).as_ref().unwrap_or(record).get(name) {
                None | Some(Value::Null) => Ok(inherited),
                Some(Value::Bool(urgent)) => Ok(if urgent { HIGH } else { inherited }),
                Some(value) => named(&value.key()),
            }
        }
        Classifier::Expression(rule) => match expression::evaluate(rule, record)? {
            expression::Value::Null => Ok(inherited),
            expression::Value::Bool(urgent) => Ok(if urgent { HIGH } else { inherited }),
            expression::Value::String(name) => named(&name),
            other => Err(format!("the expression gave {}, not a priority", other.type_of())),
        },
    }
}
