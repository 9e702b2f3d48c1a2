//! One priority of a stream at its sender: numbered events in memory, and behind them a spool.

use std::{
    collections::VecDeque,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use weir_model::pipeline::priority::Rank;
use weir_operators::api::clock::{Nanos, SECOND};
use weir_proto::v1::{self as pb, WhenFull};

use super::{
    event::Event,
    inbox::Inbox,
    packed::Packed,
    retained::{Retained, Unreleased},
    spool::{FILE_WEIGHT, Spool},
};
use crate::plan::Limits;

/// This limit keeps one stream from holding a shared link for long.
const LARGEST_BATCH_BYTES: u64 = 512 << 10;
/// At most this much is sent and not yet released. The receiver makes a checkpoint well before that.
const MOST_UNSAFE_BYTES: u64 = 32 << 20;
/// An elastic stream has this much ready for when credit comes.
const READY_BYTES: u64 = 512 << 10;
/// A lane has this much more room while it holds events back, so that its operator works on during a sync.
const HELD_BYTES: u64 = 4 << 20;
/// A receiver that takes nothing for this long is not merely slow.
const STALL: Nanos = SECOND;

pub struct Lane {
    pub limits: Limits,
    retained: Retained,
    /// These events follow the retained ones.
    unsent: VecDeque<Event>,
    unsent_weight: u64,
    /// A checkpoint that is under way reads here how far the receiver has released.
    released: Arc<AtomicU64>,
    /// This is the number of the first event that was never sent. A rewind does not lower it.
    pub never_sent: u64,
    pub settled: u64,
    /// Events from this number on are held back, since a crash could still change them.
    pub cleared: u64,
    pub receiver: pb::ReceiverPosition,
    pub spool: Spool,
    /// The spool may hold this much for now.
    ceiling: u64,
    /// Events have waited since this time, and the receiver has taken none.
    waiting_since: Option<Nanos>,
    stalled: bool,
    /// At the start of this turn, the next event to send was held back.
    is_held_up: bool,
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
            retained: Retained::starting_at(saved.first_sequence),
            unsent: VecDeque::new(),
            unsent_weight: 0,
            released: Arc::default(),
            never_sent: 0,
            settled: saved.settled,
            cleared: u64::MAX,
            receiver: saved.receiver.unwrap_or_default(),
            ceiling: spool.weight,
            spool,
            waiting_since: None,
            stalled: false,
            is_held_up: false,
            fused_queue: None,
            dropped: 0,
        };
        saved.events.into_iter().for_each(|event| lane.enqueue(Event::from_message(event, cut_at)));
        lane.never_sent = lane.end().saturating_sub(saved.unsent).max(lane.first());
        lane.rewind();
        lane
    }

    /// The snapshot lacks the events that have been sent, which are [`Lane::unreleased`].
    pub fn snapshot(&self, now: Nanos) -> pb::LaneSnapshot {
        let (spool_files, spooled) = self.spool.snapshot(now);
        pb::LaneSnapshot {
            first_sequence: self.sent(),
            events: self.unsent.iter().map(|event| event.to_message(now)).collect(),
            receiver: Some(self.receiver),
            settled: self.settled,
            unsent: self.end().saturating_sub(self.never_sent),
            spool_files,
            spooled,
            ..Default::default()
        }
    }

    /// Only a receiver in another worker releases nothing but what is safe.
    pub fn unreleased(&self, is_remote: bool, now: Nanos) -> Unreleased {
        self.released.store(self.receiver.released, Ordering::Relaxed);
        Unreleased {
            retained: self.retained.clone(),
            cut_at: now,
            released: is_remote.then(|| self.released.clone()),
        }
    }

    /// Keeps a checkpoint that is under way from hearing of further releases. They may come from a receiver that
    /// has joined this worker, and are then safe only with that very checkpoint.
    pub fn stop_noting_releases(&mut self) {
        self.released = Arc::default();
    }

    /// Returns the sequence number of the first event that it could send again.
    pub fn first(&self) -> u64 {
        self.retained.first
    }

    /// Returns the sequence number of the first unsent event.
    pub fn sent(&self) -> u64 {
        self.retained.end
    }

    pub fn end(&self) -> u64 {
        self.sent() + self.unsent.len() as u64
    }

    /// Returns the number that the next event will get, once those in the spool have theirs.
    pub fn pushed(&self) -> u64 {
        self.end() + self.spool.events
    }

    pub fn holds_back(&self) -> bool {
        self.cleared.max(self.never_sent) < self.pushed()
    }

    /// Counts the unsent events that may go.
    fn sendable(&self) -> usize {
        self.cleared.max(self.never_sent).saturating_sub(self.sent()).try_into().unwrap_or(usize::MAX)
    }

    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty() && self.retained.is_empty() && self.spool.is_empty()
    }

    pub fn has_delivered_all(&self) -> bool {
        self.receiver.received >= self.end() && self.spool.is_empty()
    }

    /// Returns whether [`Lane::tend`] would have nothing to do.
    pub fn is_at_rest(&self) -> bool {
        self.is_empty()
            && self.waiting_since.is_none()
            && !self.stalled
            && !self.is_held_up
            && self.spool.failure.is_none()
    }

    /// Returns the weight of the events in memory that the receiver does not have yet.
    fn waiting_weight(&self) -> u64 {
        self.unsent_weight + self.retained.weight_from(self.receiver.received)
    }

    #[inline(always)]
    fn enqueue(&mut self, event: Event) {
        self.unsent_weight += event.weight();
        self.unsent.push_back(event);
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
            let extra = if self.is_held_up { HELD_BYTES } else { 0 };
            (self.capacity() + extra) as i64 - self.waiting_weight() as i64
        }
    }

    fn is_spooling(&self) -> bool {
        !self.spool.is_empty() || (self.stalled && self.limits.spool_bytes > 0)
    }

    #[inline(always)]
    pub fn push(&mut self, event: Event) {
        let waits = matches!(self.limits.when_full, WhenFull::Unspecified | WhenFull::Wait);
        if waits && !self.stalled && self.spool.is_empty() {
            self.enqueue(event)
        } else {
            self.push_by_policy(event)
        }
    }

    #[inline(never)]
    fn push_by_policy(&mut self, event: Event) {
        let policy = self.policy();
        let drops = policy != WhenFull::Wait;
        if !self.is_spooling() && (!drops || self.waiting_weight() < 2 * self.limits.buffer_bytes) {
            return self.enqueue(event);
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
        self.released.store(position.released, Ordering::Relaxed);
        self.waiting_since.take_if(|_| progress);
        progress
    }

    /// Moves events between memory and the spool, as the receiver's pace asks.
    pub fn tend(&mut self, now: Nanos) {
        let waits = self.waiting_weight() > 0;
        self.is_held_up = !self.unsent.is_empty() && self.sendable() == 0;
        self.waiting_since = waits.then(|| self.waiting_since.unwrap_or(now));
        let stalled = self.waiting_since.is_some_and(|since| now - since >= STALL);
        let (was_stalled, before) = (std::mem::replace(&mut self.stalled, stalled), self.spool.weight);
        let Limits { buffer_bytes, spool_bytes, .. } = self.limits;
        let mut taken = Vec::new();
        while !stalled
            && self.waiting_weight() < 2 * buffer_bytes
            && self.spool.take(now, |event| taken.push(event))
        {
            taken.drain(..).for_each(|event| self.enqueue(event));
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
        self.retained.drop_before(self.receiver.released);
        if self.unsent.capacity() > 16 * self.unsent.len().max(1024) {
            self.unsent.shrink_to(8 * self.unsent.len());
        }
    }

    /// Goes on from the first event that the receiver lacks.
    pub fn rewind(&mut self) {
        let next = self.receiver.received.clamp(self.first(), self.end());
        while self.sent() > next {
            for event in self.retained.pop_last().into_iter().rev() {
                self.unsent_weight += event.weight();
                self.unsent.push_front(event);
            }
        }
        while let left @ 1.. = (next - self.sent()) as usize {
            let (count, weight) = self.leading(left, LARGEST_BATCH_BYTES);
            self.retain_copies(count, weight, self.latest_birth(count));
            self.remove_unsent(count, weight);
        }
    }

    /// Counts the first unsent events, up to `most` and until they weigh `room`. It also returns their weight.
    fn leading(&self, most: usize, room: u64) -> (usize, u64) {
        if most >= self.unsent.len() && self.unsent_weight <= room {
            return (self.unsent.len(), self.unsent_weight);
        }
        let mut weight = 0;
        let fits = |event: &&Event| (weight < room).then(|| weight += event.weight()).is_some();
        (self.unsent.iter().take(most).take_while(fits).count(), weight)
    }

    /// None of the first `count` unsent events has a negative age at this moment.
    fn latest_birth(&self, count: usize) -> Nanos {
        self.unsent.range(..count).map(|event| event.born).max().unwrap_or_default()
    }

    /// Retains the first `count` unsent events as a batch. The caller must then remove them.
    fn retain_copies(&mut self, count: usize, weight: u64, aged_at: Nanos) -> Packed {
        let packed = Packed::of(self.unsent.range(..count), weight, aged_at);
        self.retained.push(packed.clone(), weight, aged_at);
        packed
    }

    fn remove_unsent(&mut self, count: usize, weight: u64) {
        self.unsent.drain(..count);
        self.unsent_weight -= weight;
    }

    /// An event goes while any credit is left, so one larger than the buffer still gets through.
    pub fn next_batch(&mut self, now: Nanos) -> Option<(u64, Packed)> {
        self.fused_queue = None;
        self.unsent.front()?;
        let credit =
            self.receiver.free_bytes.saturating_sub(self.retained.weight_from(self.receiver.received));
        let room =
            credit.min(LARGEST_BATCH_BYTES).min(MOST_UNSAFE_BYTES.saturating_sub(self.retained.weight()));
        let (first, (count @ 1.., weight)) = (self.sent(), self.leading(self.sendable(), room)) else {
            return None;
        };
        let packed = self.retain_copies(count, weight, now);
        self.remove_unsent(count, weight);
        self.never_sent = self.never_sent.max(self.sent());
        Some((first, packed))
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
        if position.received != self.sent() {
            self.on_position(position);
            self.rewind();
        }
        // A receiver that works off an overfull queue has no room yet, but has not stalled.
        self.waiting_since.take_if(|_| self.fused_queue.is_some_and(|queued| inbox.queued_in(rank) < queued));
        let room = match inbox.has(rank) {
            // A turn ends a little over the limit, and an empty queue takes that too.
            false => position.free_bytes.saturating_mul(2),
            // Whole queues are swapped, so waiting is cheaper than topping up. But shedding needs a full queue.
            true if self.unsent_weight > position.free_bytes && !self.limits.sheddable => 0,
            true => position.free_bytes,
        };
        let (count, weight) = self.leading(self.sendable(), room);
        if !keep {
            self.retained = Retained::starting_at(self.sent() + count as u64);
        } else if count > 0 {
            self.retain_copies(count, weight, self.latest_birth(count));
        }
        let mut some;
        let leaving = if count == self.unsent.len() {
            &mut self.unsent
        } else {
            some = self.unsent.drain(..count).collect();
            &mut some
        };
        let position = inbox.take_fused(rank, self.settled, leaving, weight);
        self.unsent_weight -= weight;
        (self.fused_queue, self.never_sent) = (Some(inbox.queued_in(rank)), self.never_sent.max(self.sent()));
        self.on_position(position);
        count as u64
    }

    /// Drops the stale events that have never been sent, and counts them. Later ones take their numbers.
    pub fn shed(&mut self, stale_after: Nanos, now: Nanos) -> u64 {
        let start = (self.never_sent.saturating_sub(self.sent()) as usize).min(self.unsent.len());
        let ages = || self.unsent.range(start..).map(|event| now.saturating_sub(event.born));
        // Closing the gap takes time, so it is done for many at once.
        if ages().next().is_none_or(|oldest| oldest <= stale_after + stale_after / 10) {
            return 0;
        }
        let stale = ages().take_while(|age| *age > stale_after).count();
        self.unsent_weight -=
            self.unsent.drain(start..start + stale).map(|event| event.weight()).sum::<u64>();
        stale as u64
    }
}
