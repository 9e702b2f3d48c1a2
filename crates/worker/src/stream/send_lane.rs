//! One priority of a stream at its sender: numbered events in memory, and behind them a spool.

use std::{collections::VecDeque, path::Path, sync::Arc};

use weir_model::pipeline::priority::Rank;
use weir_operators::api::clock::{Nanos, SECOND};
use weir_proto::v1::{self as pb, WhenFull};

use super::{
    event::Event,
    inbox::Inbox,
    spool::{FILE_WEIGHT, Spool},
};
use crate::plan::Limits;

/// This limit keeps one stream from holding a shared link for long.
const LARGEST_BATCH_BYTES: u64 = 512 << 10;
/// At most this much is sent and not yet released. The receiver makes a checkpoint well before that.
const MOST_UNSAFE_BYTES: u64 = 32 << 20;
/// An elastic stream has this much ready for when credit comes.
const READY_BYTES: u64 = 512 << 10;
/// A receiver that takes nothing for this long is not merely slow.
const STALL: Nanos = SECOND;

pub struct Lane {
    pub limits: Limits,
    retained: VecDeque<Event>,
    /// For each retained event, this has the total weight of the events before it.
    starts: VecDeque<u64>,
    total_weight: u64,
    /// These are the sequence numbers of the first retained event and of the first unsent one.
    pub first: u64,
    pub sent: u64,
    /// This is the number of the first event that was never sent. A rewind does not lower it.
    pub never_sent: u64,
    pub settled: u64,
    pub receiver: pb::ReceiverPosition,
    pub spool: Spool,
    /// The spool may hold this much for now.
    ceiling: u64,
    /// Events have waited since this time, and the receiver has taken none.
    waiting_since: Option<Nanos>,
    stalled: bool,
    /// The last events went straight to the receiver, so none are in flight. They left this many in its queue.
    fused_queue: Option<usize>,
    /// This counts the events that the lane's policy dropped, until they are reported.
    pub dropped: u64,
}

impl Lane {
    pub fn new(saved: pb::LaneSnapshot, directory: Arc<Path>, cut_at: Nanos) -> Lane {
        let spool = Spool::new(directory, saved.spool_files, saved.spooled, cut_at);
        let mut lane = Lane {
            limits: Limits::default(),
            retained: VecDeque::new(),
            starts: VecDeque::new(),
            total_weight: 0,
            first: saved.first_sequence,
            sent: 0,
            never_sent: 0,
            settled: saved.settled,
            receiver: saved.receiver.unwrap_or_default(),
            ceiling: spool.weight,
            spool,
            waiting_since: None,
            stalled: false,
            fused_queue: None,
            dropped: 0,
        };
        saved.events.into_iter().for_each(|event| lane.retain(Event::from_message(event, cut_at)));
        lane.never_sent = lane.end().saturating_sub(saved.unsent).max(lane.first);
        lane.rewind();
        lane
    }

    pub fn snapshot(&self, now: Nanos) -> pb::LaneSnapshot {
        let (spool_files, spooled) = self.spool.snapshot(now);
        pb::LaneSnapshot {
            first_sequence: self.first,
            events: self.retained.iter().map(|event| event.to_message(now)).collect(),
            receiver: Some(self.receiver),
            settled: self.settled,
            unsent: self.end().saturating_sub(self.never_sent),
            spool_files,
            spooled,
            ..Default::default()
        }
    }

    pub fn end(&self) -> u64 {
        self.first + self.retained.len() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.retained.is_empty() && self.spool.is_empty()
    }

    pub fn has_delivered_all(&self) -> bool {
        self.receiver.received >= self.end() && self.spool.is_empty()
    }

    /// Returns whether [`Lane::tend`] would have nothing to do.
    pub fn is_at_rest(&self) -> bool {
        self.is_empty() && self.waiting_since.is_none() && !self.stalled && self.spool.failure.is_none()
    }

    fn weight_before(&self, sequence: u64) -> u64 {
        self.starts.get(sequence.saturating_sub(self.first) as usize).copied().unwrap_or(self.total_weight)
    }

    /// Returns the weight of the events in memory that the receiver does not have yet.
    fn waiting_weight(&self) -> u64 {
        self.total_weight - self.weight_before(self.receiver.received)
    }

    #[inline(always)]
    fn retain(&mut self, event: Event) {
        self.starts.push_back(self.total_weight);
        self.total_weight += event.weight();
        self.retained.push_back(event);
    }

    fn policy(&self) -> WhenFull {
        match self.limits.when_full {
            WhenFull::Unspecified if self.limits.sheddable && self.stalled => WhenFull::DropOldest,
            WhenFull::Unspecified => WhenFull::Wait,
            chosen => chosen,
        }
    }

    /// Returns how much may be in flight, and may wait for credit.
    fn capacity(&self) -> u64 {
        match self.limits {
            Limits { buffer_bytes, .. } if self.fused_queue.is_some() => buffer_bytes,
            Limits { is_elastic: true, .. } => {
                self.receiver.free_bytes.min(self.limits.buffer_bytes) + READY_BYTES
            }
            Limits { buffer_bytes, .. } => 2 * buffer_bytes,
        }
    }

    /// Returns the room left, which is negative if the lane is overfull.
    pub fn free_bytes(&self) -> i64 {
        if self.policy() != WhenFull::Wait {
            i64::MAX
        } else if self.spool.failure.is_some() {
            0.min(FILE_WEIGHT as i64 - self.spool.unwritten_weight() as i64)
        } else if self.is_spooling() {
            self.ceiling as i64 - self.spool.weight as i64
        } else {
            self.capacity() as i64 - self.waiting_weight() as i64
        }
    }

    fn is_spooling(&self) -> bool {
        !self.spool.is_empty() || (self.stalled && self.limits.spool_bytes > 0)
    }

    #[inline(always)]
    pub fn push(&mut self, event: Event) {
        let waits = matches!(self.limits.when_full, WhenFull::Unspecified | WhenFull::Wait);
        if waits && !self.stalled && self.spool.is_empty() {
            self.retain(event)
        } else {
            self.push_by_policy(event)
        }
    }

    #[inline(never)]
    fn push_by_policy(&mut self, event: Event) {
        let policy = self.policy();
        let drops = policy != WhenFull::Wait;
        if !self.is_spooling() && (!drops || self.waiting_weight() < 2 * self.limits.buffer_bytes) {
            return self.retain(event);
        }
        let is_full = |spool: &Spool| {
            let has_no_disk = spool.failure.is_some() && spool.unwritten_weight() >= FILE_WEIGHT;
            !spool.is_empty() && (has_no_disk || spool.weight >= self.limits.spool_bytes)
        };
        if policy == WhenFull::DropNewest && is_full(&self.spool) {
            self.dropped += 1;
            return;
        }
        while policy == WhenFull::DropOldest && is_full(&self.spool) {
            self.dropped += self.spool.drop_oldest();
        }
        self.spool.push(event);
    }

    pub fn on_position(&mut self, position: pb::ReceiverPosition) -> bool {
        let progress = position.received > self.receiver.received;
        self.receiver = position;
        self.waiting_since.take_if(|_| progress);
        progress
    }

    /// Moves events between memory and the spool, as the receiver's pace asks.
    pub fn tend(&mut self, now: Nanos) {
        let waits = self.waiting_weight() > 0;
        self.waiting_since = waits.then(|| self.waiting_since.unwrap_or(now));
        let stalled = self.waiting_since.is_some_and(|since| now - since >= STALL);
        let (was_stalled, before) = (std::mem::replace(&mut self.stalled, stalled), self.spool.weight);
        let Limits { buffer_bytes, spool_bytes, .. } = self.limits;
        let mut taken = Vec::new();
        while !stalled
            && self.waiting_weight() < 2 * buffer_bytes
            && self.spool.take(now, |event| taken.push(event))
        {
            taken.drain(..).for_each(|event| self.retain(event));
        }
        // While it catches up, a little less may come in than goes out. A source that reads as fast as
        // it can would otherwise keep the spool full for ever.
        self.ceiling = match () {
            () if stalled => spool_bytes,
            () if was_stalled => spool_bytes.min(before + 2 * buffer_bytes),
            () => self.ceiling.saturating_sub((before - self.spool.weight) / 8).min(spool_bytes),
        };
        if spool_bytes > 0 {
            self.spool.spill(now);
        }
    }

    pub fn drop_released(&mut self) {
        let released = self.receiver.released.saturating_sub(self.first).min(self.retained.len() as u64);
        self.retained.drain(..released as usize);
        self.starts.drain(..released as usize);
        self.first += released;
        if self.retained.capacity() > 16 * self.retained.len().max(1024) {
            self.retained.shrink_to(8 * self.retained.len());
            self.starts.shrink_to(8 * self.starts.len());
        }
    }

    pub fn rewind(&mut self) {
        self.sent = self.receiver.received.clamp(self.first, self.end());
    }

    /// An event goes while any credit is left, so one larger than the buffer still gets through.
    pub fn next_batch(&mut self, now: Nanos) -> Option<(u64, Vec<pb::Event>)> {
        self.fused_queue = None;
        let first = self.sent.max(self.first);
        let credit_end = self.weight_before(self.receiver.received).saturating_add(self.receiver.free_bytes);
        let end = credit_end
            .min(self.weight_before(first) + LARGEST_BATCH_BYTES)
            .min(self.weight_before(self.first) + MOST_UNSAFE_BYTES);
        let start = ((first - self.first) as usize).min(self.retained.len());
        let stop = self.starts.partition_point(|before| *before < end).max(start);
        let events: Vec<_> = self.retained.range(start..stop).map(|event| event.to_message(now)).collect();
        self.sent = first + events.len() as u64;
        self.never_sent = self.never_sent.max(self.sent);
        (!events.is_empty()).then_some((first, events))
    }

    /// Gives a fused receiver the events that fit its `position`, and returns how many. With `keep`, the lane
    /// retains copies until they are dropped as released.
    pub fn hand_over(
        &mut self,
        inbox: &mut Inbox,
        rank: Rank,
        position: pb::ReceiverPosition,
        keep: bool,
    ) -> u64 {
        let start = (position.received - self.first) as usize;
        // A receiver that works off an overfull queue has no room yet, but has not stalled.
        self.waiting_since.take_if(|_| self.fused_queue.is_some_and(|queued| inbox.queued_in(rank) < queued));
        let before = self.weight_before(position.received);
        // A turn ends a little over the limit, and an empty queue takes that too, so that the two can be swapped.
        let room = position.free_bytes.saturating_mul(if inbox.has(rank) { 1 } else { 2 });
        let stop = self.starts.partition_point(|start| *start < before.saturating_add(room)).max(start);
        let weight = self.weight_before(self.first + stop as u64) - before;
        let position = if keep {
            inbox.take_fused(
                rank,
                self.settled,
                &mut self.retained.range(start..stop).cloned().collect(),
                weight,
            )
        } else {
            let mut some;
            let leaving = if stop == self.retained.len() {
                &mut self.retained
            } else {
                some = self.retained.drain(..stop).collect();
                &mut some
            };
            leaving.drain(..start);
            let position = inbox.take_fused(rank, self.settled, leaving, weight);
            self.starts.drain(..stop);
            self.first += stop as u64;
            position
        };
        self.fused_queue = Some(inbox.queued_in(rank));
        (self.sent, self.never_sent) = (position.received, self.never_sent.max(position.received));
        self.on_position(position);
        (stop - start) as u64
    }

    /// Drops the stale events that have never been sent, and counts them. Later ones take their numbers.
    pub fn shed(&mut self, stale_after: Nanos, now: Nanos) -> u64 {
        let start =
            (self.never_sent.max(self.sent).saturating_sub(self.first) as usize).min(self.retained.len());
        let ages = || self.retained.range(start..).map(|event| now.saturating_sub(event.born));
        // Closing the gap takes time, so it is done for many at once.
        if ages().next().is_none_or(|oldest| oldest <= stale_after + stale_after / 10) {
            return 0;
        }
        let stale = ages().take_while(|age| *age > stale_after).count();
        let weight: u64 = self.retained.drain(start..start + stale).map(|event| event.weight()).sum();
        self.starts.drain(start..start + stale);
        self.starts.range_mut(..start).for_each(|before| *before += weight);
        stale as u64
    }
}
