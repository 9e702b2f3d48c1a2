//! The sending end of a stream. It keeps each event until the receiver releases it.

use std::collections::VecDeque;

use weir_model::priority::{PRIORITIES, RANKS, Rank};
use weir_proto::v1::{self as pb, frame::Body};

use super::{event::Event, plan::Neighbour};
use crate::{
    clock::{MILLISECOND, Nanos},
    logic::Port,
};

/// Silence this long, with events waiting, may mean a lost frame.
const SYNC_DELAY: Nanos = 500 * MILLISECOND;
/// Keeps one stream from holding a shared link for long.
const LARGEST_BATCH_BYTES: u64 = 512 << 10;
/// How far an operator may overfill one lane with what it makes from the input of another.
const OVERFLOW_BYTES: u64 = 2 << 20;

pub struct Outbox {
    pub receiver: Neighbour,
    pub ports: Vec<Port>,
    /// The operator's count of inputs at the last push, and by how many the inputs lead twice the pushes of late.
    sparseness: (u64, u64),
    series: u64,
    lanes: [Lane; RANKS],
    paused: bool,
    sync_at: Option<Nanos>,
}

#[derive(Default)]
struct Lane {
    /// Each with the weight of all events before it.
    retained: VecDeque<(u64, Event)>,
    total_weight: u64,
    /// The sequence number of the first retained event, and of the first not sent.
    first: u64,
    sent: u64,
    /// The first that has never left, whatever was rewound since.
    never_sent: u64,
    receiver: pb::ReceiverPosition,
}

impl Lane {
    fn end(&self) -> u64 {
        self.first + self.retained.len() as u64
    }

    fn weight_before(&self, sequence: u64) -> u64 {
        self.retained
            .get(sequence.saturating_sub(self.first) as usize)
            .map_or(self.total_weight, |(before, _)| *before)
    }

    fn push(&mut self, event: Event) {
        let weight = event.weight();
        self.retained.push_back((self.total_weight, event));
        self.total_weight += weight;
        // After an undone move, the receiver may already have what is made again here.
        self.drop_released();
    }

    fn drop_released(&mut self) {
        while self.first < self.receiver.released && self.retained.pop_front().is_some() {
            self.first += 1;
        }
    }

    fn rewind(&mut self) {
        self.sent = self.receiver.received.max(self.first);
    }

    /// An event goes while any credit is left, so one larger than the buffer still gets through.
    fn next_batch(&mut self, now: Nanos) -> Option<(u64, Vec<pb::Event>)> {
        let first = self.sent.max(self.first);
        let credit_end = self.weight_before(self.receiver.received).saturating_add(self.receiver.free_bytes);
        let end = credit_end.min(self.weight_before(first) + LARGEST_BATCH_BYTES);
        let start = ((first - self.first) as usize).min(self.retained.len());
        let stop = self.retained.partition_point(|(before, _)| *before < end).max(start);
        let events: Vec<_> =
            self.retained.range(start..stop).map(|(_, event)| event.to_message(now)).collect();
        self.sent = first + events.len() as u64;
        self.never_sent = self.never_sent.max(self.sent);
        (!events.is_empty()).then_some((first, events))
    }
}

impl Outbox {
    pub fn new(receiver: Neighbour, snapshot: pb::StreamSnapshot, cut_at: Nanos) -> Outbox {
        let mut lanes: [Lane; RANKS] = Default::default();
        for (lane, saved) in lanes.iter_mut().zip(snapshot.lanes) {
            (lane.first, lane.receiver) = (saved.first_sequence, saved.receiver.unwrap_or_default());
            saved.events.into_iter().for_each(|event| lane.push(Event::from_message(event, cut_at)));
            lane.never_sent = lane.end();
            lane.rewind();
        }
        let series = if snapshot.series == 0 { rand::random_range(1..=u64::MAX) } else { snapshot.series };
        Outbox {
            receiver,
            ports: Vec::new(),
            sparseness: (0, 0),
            series,
            lanes,
            paused: false,
            sync_at: Some(Nanos::MIN),
        }
    }

    pub fn snapshot(&self, now: Nanos) -> pb::StreamSnapshot {
        let lane = |lane: &Lane| pb::LaneSnapshot {
            first_sequence: lane.first,
            events: lane.retained.iter().map(|(_, event)| event.to_message(now)).collect(),
            receiver: Some(lane.receiver),
        };
        pb::StreamSnapshot { series: self.series, lanes: self.lanes.iter().map(lane).collect() }
    }

    /// `inputs` counts what its operator has handled.
    pub fn push(&mut self, lane: Rank, mut event: Event, inputs: u64) {
        // A record keeps its neighbours' memory alive. Where most of those are dropped, a queue would
        // hold many times its weight.
        let (before, lead) = self.sparseness;
        self.sparseness = (inputs, (lead + inputs.saturating_sub(before)).saturating_sub(2).min(1024));
        if self.sparseness.1 > 0 {
            event.record.0 = event.record.detached();
        }
        self.lanes[lane].push(event);
    }

    /// By lane. One buffer's worth may be in flight, and one more may wait.
    pub fn room(&self) -> [bool; RANKS] {
        let held = self
            .lanes
            .each_ref()
            .map(|lane| lane.retained.front().map_or(0, |(before, _)| lane.total_weight - before));
        let full = 2 * self.receiver.buffer_bytes;
        if held.iter().any(|held| *held >= full + OVERFLOW_BYTES) {
            [false; RANKS]
        } else {
            held.map(|held| held < full)
        }
    }

    /// Drops a lane's stale events that have never been sent, and counts them. Later ones take their numbers.
    pub fn shed(&mut self, lane: Rank, stale_after: Nanos, now: Nanos) -> u64 {
        let lane = &mut self.lanes[lane];
        let start =
            (lane.never_sent.max(lane.sent).saturating_sub(lane.first) as usize).min(lane.retained.len());
        let ages = || lane.retained.range(start..).map(|(_, event)| now.saturating_sub(event.born));
        // Closing the gap takes time, so it is done for many at once.
        if ages().next().is_none_or(|oldest| oldest <= stale_after + stale_after / 10) {
            return 0;
        }
        let stale = ages().take_while(|age| *age > stale_after).count();
        let weight: u64 = lane.retained.drain(start..start + stale).map(|(_, event)| event.weight()).sum();
        lane.retained.range_mut(..start).for_each(|(before, _)| *before += weight);
        stale as u64
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.iter().all(|lane| lane.retained.is_empty())
    }

    pub fn unsent_events(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.end().saturating_sub(lane.sent.max(lane.first))).sum()
    }

    /// Sends to a newer owner what the old one may not have had. Its credit came with the snapshot.
    pub fn follow(&mut self, node: &str, epoch: u64) {
        if self.receiver.follow(node, epoch) {
            self.lanes.iter_mut().for_each(Lane::rewind);
            self.paused = false;
            self.resync();
        }
    }

    /// Asks the receiver where it stands, at the next chance.
    pub fn resync(&mut self) {
        self.sync_at = Some(Nanos::MIN);
    }

    pub fn on_pause(&mut self) {
        self.paused = true;
    }

    pub fn on_credit(&mut self, credit: &pb::Credit) {
        if credit.series != self.series {
            return self.resync();
        }
        self.paused = false;
        for (lane, position) in self.lanes.iter_mut().zip(&credit.lanes) {
            // Only progress puts the next sync off: credit alone does not show that nothing was lost.
            self.sync_at.take_if(|at| *at != Nanos::MIN && position.received > lane.receiver.received);
            lane.receiver = *position;
            lane.drop_released();
            if credit.rewind || lane.sent < position.received {
                lane.rewind();
            }
        }
    }

    /// Sends all that credit allows. A batch is whatever has gathered, so nothing waits for one to fill.
    pub fn flush(&mut self, now: Nanos, mut send: impl FnMut(&Neighbour, Body)) {
        if self.sync_at.take_if(|at| *at <= now).is_some() {
            let lanes = self
                .lanes
                .iter()
                .map(|lane| pb::SenderPosition { retained: lane.first, sent: lane.sent })
                .collect();
            send(&self.receiver, Body::Sync(pb::Sync { series: self.series, lanes }));
        }
        for (lane, priority) in self.lanes.iter_mut().zip(PRIORITIES).filter(|_| !self.paused) {
            while let Some((first_sequence, events)) = lane.next_batch(now) {
                let batch = pb::Batch { series: self.series, lane: priority.into(), first_sequence, events };
                send(&self.receiver, Body::Batch(batch));
            }
        }
        if !self.is_empty() {
            self.sync_at.get_or_insert(now + SYNC_DELAY);
        }
    }

    pub fn wake_at(&self) -> Option<Nanos> {
        self.sync_at
    }
}
