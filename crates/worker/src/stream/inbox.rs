//! The receiving end of a stream. It takes each event once and in order, whatever the link does.

use std::collections::VecDeque;

use weir_model::pipeline::priority::{PRIORITIES, RANKS, Rank};
use weir_operators::api::clock::{self, MILLISECOND, Nanos};
use weir_proto::v1::{self as pb, frame::Body};

use super::{
    event::Event,
    liveness::{LiveClock, LiveInterval, longest_gap},
    packed::Packed,
    repeats::Deduplicator,
    window::Window,
};
use crate::plan::{Neighbour, Staleness};

/// Credit for a trickle of events waits for the next multiple of this, so that one message answers many events
/// and one turn answers many inputs.
const CREDIT_DELAY: Nanos = 100 * MILLISECOND;
/// This exceeds the largest buffer plus a batch, so only a sender that ignores its credit reaches it.
const MOST_QUEUED_BYTES: u64 = 48 << 20;
/// An operator that only waits for its next CPU quota or two is not behind.
const LONGEST_LULL: Nanos = 200 * MILLISECOND;

/// At most this many progress reports wait behind events.
const MOST_REPORTS: usize = 16;

pub struct Inbox {
    pub sender: Neighbour,
    /// The series is 0 until the sender names one.
    series: u64,
    run: u64,
    /// This is the series and run that the inbox would still follow after a crash.
    safe_run: Option<(u64, u64)>,
    lanes: [Lane; RANKS],
    /// This is the weight of all that the inbox has ever taken in.
    received_bytes: u64,
    /// This counts the events that the sender no longer had, until they are reported.
    pub lost: u64,
    /// This counts the bytes taken in or handed on since the last credit.
    untold_bytes: u64,
    credit_at: Option<Nanos>,
    rewind: bool,
    /// Events come straight from the sender's queue, which needs no credit.
    is_fused: bool,
    pub clock: LiveClock,
    /// `vouched` is the last report whose events are all handled. `reports` still wait behind events.
    vouched: Option<LiveInterval>,
    vouched_ends: Vec<u64>,
    reports: VecDeque<(Vec<u64>, LiveInterval)>,
    /// This is how often the inbox wants progress reports, and when to ask again if none comes.
    wanted: Option<(Nanos, Nanos)>,
    /// The sender has switched to other replicas, and its lanes end at these numbers.
    ends: Option<Vec<u64>>,
    /// Credit tells the sender that others have switched.
    pub tells_of_switch: bool,
    /// Credit tells the sender not to switch yet.
    pub tells_of_recovery: bool,
    /// It has been given the fingerprints of what the replicas before its sender had sent.
    pub has_inherited: bool,
}

#[derive(Default)]
struct Lane {
    queue: VecDeque<Event>,
    bytes: u64,
    window: Window,
    received: u64,
    released: u64,
    settled: u64,
    repeats: Deduplicator,
    /// This is what the lane had received when the sender came to share its checkpoints. Once that is
    /// settled, nothing can come twice.
    remember_before: u64,
    /// This is the gap that was last asked for. Every batch behind it would otherwise ask again.
    asked_from: Option<u64>,
    /// While shedding is on, the queue has not been empty since this time.
    behind_since: Option<Nanos>,
    /// This is when the lane last looked for stale events, and what it had received by then.
    looked: (Nanos, u64),
}

/// A mark says what a checkpoint lets the inbox release, once the checkpoint is safe.
#[derive(Clone, Debug)]
pub struct Mark {
    run: (u64, u64),
    received: [u64; RANKS],
}

impl Lane {
    fn new(saved: pb::LaneSnapshot, cut_at: Nanos) -> Lane {
        let received = saved.first_sequence.wrapping_add(saved.events.len() as u64);
        let mut lane = Lane {
            received,
            released: saved.receiver.map_or(0, |receiver| receiver.released),
            settled: saved.settled,
            remember_before: if saved.recent.is_empty() { 0 } else { received },
            repeats: Deduplicator::new(saved.recent, saved.repeatable),
            ..Lane::default()
        };
        saved.events.into_iter().for_each(|event| lane.push(Event::from_message(event, cut_at)));
        lane
    }

    fn snapshot(&self, now: Nanos) -> pb::LaneSnapshot {
        let (recent, repeatable) = self.repeats.snapshot();
        pb::LaneSnapshot {
            // The queue can hold events from before the numbers last went back.
            first_sequence: self.received.wrapping_sub(self.queue.len() as u64),
            events: self.queue.iter().map(|event| event.to_message(now)).collect(),
            receiver: Some(pb::ReceiverPosition { released: self.released, ..Default::default() }),
            settled: self.settled,
            recent,
            repeatable,
            ..Default::default()
        }
    }

    fn push(&mut self, event: Event) {
        self.bytes += event.weight();
        self.queue.push_back(event);
    }

    /// Returns the weight of the events, repeats included.
    fn take_in(&mut self, events: impl Iterator<Item = Event>, shares_fate: bool) -> u64 {
        let (remember, mut weight) = (!shares_fate || self.settled < self.remember_before, 0);
        for event in events {
            let is_repeat = self.repeats.is_repeat(&event, remember);
            (self.received, weight) = (self.received.wrapping_add(1), weight + event.weight());
            if !is_repeat {
                self.push(event);
            }
        }
        if !shares_fate {
            self.remember_before = self.received;
        }
        self.repeats.keep_last(if remember { self.received.saturating_sub(self.settled) } else { 0 });
        weight
    }

    /// Takes events again from `sequence` on, apart from those that it has.
    fn go_back(&mut self, sequence: u64) {
        self.repeats.expect_again(self.received.saturating_sub(sequence));
        self.received = self.received.min(sequence);
        (self.released, self.settled) = (self.released.min(sequence), self.settled.min(sequence));
        self.asked_from = None;
    }
}

impl Inbox {
    pub fn new(mut sender: Neighbour, snapshot: pb::StreamSnapshot, cut_at: Nanos) -> Inbox {
        sender.recall(&snapshot.heard_from, snapshot.heard_epoch);
        let mut saved = snapshot.lanes.into_iter();
        Inbox {
            sender,
            series: snapshot.series,
            run: snapshot.run,
            safe_run: None,
            lanes: std::array::from_fn(|_| Lane::new(saved.next().unwrap_or_default(), cut_at)),
            received_bytes: 0,
            lost: 0,
            untold_bytes: 0,
            credit_at: Some(Nanos::MIN),
            rewind: false,
            is_fused: false,
            clock: LiveClock::new(snapshot.live_nanos, cut_at),
            vouched: None,
            vouched_ends: Vec::new(),
            reports: VecDeque::new(),
            wanted: None,
            ends: None,
            tells_of_switch: false,
            tells_of_recovery: false,
            has_inherited: false,
        }
    }

    pub fn configure(&mut self, sender: &Neighbour) {
        // A new incarnation of the sender may make the same events on purpose, so they are no repeats.
        if sender.incarnation != self.sender.incarnation {
            self.lanes.iter_mut().for_each(|lane| lane.repeats = Deduplicator::default());
        }
        self.sender.update(sender);
        self.lanes.iter_mut().for_each(|lane| lane.window = Window::default());
        self.is_fused = false;
        self.announce(false);
    }

    pub fn snapshot(&self, now: Nanos) -> pb::StreamSnapshot {
        let lanes = self.lanes.iter().map(|lane| lane.snapshot(now)).collect();
        let (heard_from, heard_epoch) = self.sender.heard();
        pb::StreamSnapshot {
            heard_from,
            heard_epoch,
            series: self.series,
            run: self.run,
            unconfirmed: false,
            lanes,
            live_nanos: self.clock.vouched as u64,
            shared_fate: false,
        }
    }

    /// Returns `None` if a checkpoint would release nothing new.
    pub fn mark(&self) -> Option<Mark> {
        let run = (self.series, self.run);
        (self.safe_run != Some(run) || self.lanes.iter().any(|lane| lane.received > lane.released))
            .then(|| Mark { run, received: self.lanes.each_ref().map(|lane| lane.received) })
    }

    /// Lets the sender forget what came before the mark. Returns true if the sender needs to be told.
    pub fn release(&mut self, mark: &Mark) -> bool {
        let mut is_news = false;
        if mark.run == (self.series, self.run) {
            is_news = self.safe_run.replace(mark.run) != Some(mark.run);
            for (lane, received) in self.lanes.iter_mut().zip(mark.received) {
                is_news |= received > lane.released;
                lane.released = lane.released.max(received);
            }
        }
        is_news
    }

    /// Returns a value that changes whenever a new checkpoint would let the inbox release more.
    pub fn version(&self) -> u64 {
        self.lanes.iter().fold(self.series ^ self.run, |sum, lane| sum.wrapping_add(lane.received))
    }

    /// Returns what the sender has had to keep until this inbox's next checkpoint, as a running total.
    pub fn burden_bytes(&self) -> u64 {
        if self.sender.shares_fate { 0 } else { self.received_bytes }
    }

    /// Returns where each lane stands, if the inbox follows this series and run.
    pub fn positions(&self, run: (u64, u64)) -> Option<[pb::ReceiverPosition; RANKS]> {
        (run == (self.series, self.run)).then(|| self.lanes.each_ref().map(|lane| self.position(lane)))
    }

    fn position(&self, lane: &Lane) -> pb::ReceiverPosition {
        let free_bytes = self.sender.buffer_bytes.min(lane.window.bytes).saturating_sub(lane.bytes);
        pb::ReceiverPosition { received: lane.received, released: lane.released, free_bytes }
    }

    /// Takes a lane's next events from a fused sender, which may forget them at once. Returns the lane's position.
    pub fn take_fused(
        &mut self,
        lane: Rank,
        settled: u64,
        events: &mut VecDeque<Event>,
        weight: u64,
    ) -> pb::ReceiverPosition {
        let own = &mut self.lanes[lane];
        own.settled = own.settled.max(settled);
        self.received_bytes += weight;
        if own.repeats.is_empty() && own.settled >= own.remember_before {
            (own.received, own.bytes) = (own.received.wrapping_add(events.len() as u64), own.bytes + weight);
            if own.queue.is_empty() {
                std::mem::swap(&mut own.queue, events)
            } else {
                own.queue.append(events)
            }
        } else {
            own.take_in(events.drain(..), true);
        }
        (own.released, self.is_fused) = (own.received, true);
        self.position(&self.lanes[lane])
    }

    pub fn on_batch(&mut self, batch: pb::Batch, events: &Packed, sent_at: Nanos) {
        self.is_fused = false;
        if (batch.series, batch.run) != (self.series, self.run) {
            return self.announce(false);
        }
        let Some(index) = PRIORITIES.iter().position(|priority| *priority == batch.lane()) else { return };
        let lane = &mut self.lanes[index];
        lane.settled = lane.settled.max(batch.settled);
        match lane.received.checked_sub(batch.first_sequence) {
            Some(known) if lane.bytes < MOST_QUEUED_BYTES => {
                let weight =
                    lane.take_in(events.events(sent_at).skip(known as usize), self.sender.shares_fate);
                self.received_bytes += weight;
                self.untold_bytes += weight.max(1);
            }
            None if lane.asked_from.replace(lane.received) != Some(lane.received) => self.announce(true),
            _ => {}
        }
    }

    pub fn on_sync(&mut self, sync: &pb::Sync) {
        self.is_fused = false;
        let new_series = sync.series != self.series;
        if !new_series && sync.run < self.run {
            return self.announce(false);
        }
        let mut missing = false;
        for (lane, position) in self.lanes.iter_mut().zip(&sync.lanes) {
            if new_series {
                lane.go_back(0);
            } else {
                self.lost = self.lost.saturating_add(position.retained.saturating_sub(lane.received));
            }
            if sync.run != self.run {
                // A checkpoint cannot say what it has settled itself, but the run after it has told this inbox. Events
                // without fingerprints came while both ends shared their checkpoints, so they stand too.
                let settled = lane.settled.max(lane.received.saturating_sub(lane.repeats.remembered()));
                lane.go_back(position.settled.max(settled.min(position.never_sent)));
            }
            if lane.received < position.retained {
                lane.repeats.keep_last(0);
                lane.received = position.retained;
            }
            lane.settled = lane.settled.max(position.settled);
            lane.repeats.keep_last(lane.received.saturating_sub(lane.settled));
            missing |= lane.received < position.sent;
        }
        if (self.series, self.run) != (sync.series, sync.run) {
            self.reports.clear();
            self.ends = None;
        }
        (self.series, self.run) = (sync.series, sync.run);
        self.announce(missing);
    }

    pub fn on_end(&mut self, end: pb::End) {
        match (end.series, end.run) == (self.series, self.run) {
            true => self.ends = Some(end.ends),
            false => self.announce(false),
        }
    }

    pub fn has_switched(&self) -> bool {
        self.ends.is_some()
    }

    /// Returns whether the sender has switched, and all that it sent before has been handled.
    pub fn has_ended(&self) -> bool {
        let is_over = |(lane, end): (&Lane, &u64)| lane.queue.is_empty() && lane.received >= *end;
        self.ends.as_ref().is_some_and(|ends| self.lanes.iter().zip(ends).all(is_over))
    }

    /// Returns, for each lane, the fingerprints of the events that it has had and that a crash could bring again.
    pub fn fingerprints(&self) -> [Vec<u64>; RANKS] {
        self.lanes.each_ref().map(|lane| <[_; 2]>::from(lane.repeats.snapshot()).concat())
    }

    /// Drops the events with these fingerprints, whether they wait already or are yet to come.
    pub fn expect<'a>(&mut self, fingerprints: impl IntoIterator<Item = &'a Vec<u64>>) {
        for (lane, fingerprints) in self.lanes.iter_mut().zip(fingerprints).filter(|(_, own)| !own.is_empty())
        {
            let mut earlier = Deduplicator::new(Vec::new(), fingerprints.clone());
            lane.queue.retain(|event| !earlier.is_repeat(event, false));
            lane.bytes = lane.queue.iter().map(Event::weight).sum();
            lane.repeats.expect(fingerprints);
        }
    }

    /// Undoes [`Inbox::pop`], for an event that could not be handled.
    pub fn put_back(&mut self, lane: Rank, event: Event) {
        self.lanes[lane].bytes += event.weight();
        self.lanes[lane].queue.push_front(event);
    }

    pub fn on_progress(&mut self, progress: pb::Progress, sent_at: Nanos) {
        let is_current = (progress.series, progress.run) == (self.series, self.run);
        let Some((interval, ask_at)) = self.wanted.as_mut().filter(|_| is_current) else {
            return self.announce(false);
        };
        *ask_at = sent_at + longest_gap(*interval) / 2;
        let [since, until] =
            [progress.since_nanos, progress.until_nanos].map(|age| clock::birth(age, sent_at));
        self.reports.truncate(MOST_REPORTS - 1);
        self.reports.push_back((progress.ends, LiveInterval { since, until, has_ended: progress.has_ended }));
    }

    /// Asks the sender for reports at that interval, or for none.
    pub fn want_progress(&mut self, interval: Option<Nanos>, now: Nanos) {
        if self.wanted.map(|(interval, _)| interval) != interval
            || self.wanted.is_some_and(|(_, ask_at)| ask_at <= now)
        {
            self.wanted = interval.map(|interval| (interval, now + longest_gap(interval) / 2));
            self.announce(false);
        }
    }

    /// Returns the last reported live interval whose events have all left the queue.
    pub fn vouched(&mut self) -> Option<LiveInterval> {
        let has_passed = |(ends, _): &mut (Vec<u64>, LiveInterval)| {
            self.lanes
                .iter()
                .zip(ends)
                .all(|(lane, end)| lane.received.saturating_sub(lane.queue.len() as u64) >= *end)
        };
        while let Some((ends, stretch)) = self.reports.pop_front_if(has_passed) {
            (self.vouched, self.vouched_ends) = (Some(stretch), ends);
        }
        // An update can give a source more to read.
        let has_no_more =
            || self.lanes.iter().zip(&self.vouched_ends).all(|(lane, end)| lane.received == *end);
        self.vouched.map(|own| LiveInterval { has_ended: own.has_ended && has_no_more(), ..own })
    }

    /// Sends credit at the next chance. With `rewind`, it asks again for all that it lacks.
    pub fn announce(&mut self, rewind: bool) {
        self.credit_at = Some(Nanos::MIN);
        self.rewind |= rewind;
    }

    pub fn queued_in(&self, lane: Rank) -> usize {
        self.lanes[lane].queue.len()
    }

    pub fn has(&self, lane: Rank) -> bool {
        !self.lanes[lane].queue.is_empty()
    }

    #[inline(always)]
    pub fn pop(&mut self, lane: Rank) -> Option<Event> {
        let lane = &mut self.lanes[lane];
        let event = lane.queue.pop_front()?;
        lane.bytes -= event.weight();
        lane.window.on_taken(event.weight(), lane.queue.is_empty());
        self.untold_bytes += if self.is_fused { 0 } else { event.weight() };
        if lane.queue.is_empty() {
            lane.behind_since = None;
        }
        Some(event)
    }

    /// Drops a lane's stale events and counts them. It spares those that have not waited here: behind an
    /// operator that sheds, all events are nearly stale, so none would ever arrive.
    pub fn shed(&mut self, index: Rank, Staleness { age, wait }: Staleness, now: Nanos) -> u64 {
        let lane = &mut self.lanes[index];
        let Some(since) = lane.queue.front().map(|_| *lane.behind_since.get_or_insert(now)) else { return 0 };
        if now - since < LONGEST_LULL.min(age / 2) || now < lane.looked.0.saturating_add(wait) {
            return 0;
        }
        let (_, received_then) = std::mem::replace(&mut lane.looked, (now, lane.received));
        let newcomers = if wait > 0 { lane.received.wrapping_sub(received_then) } else { 0 };
        let waited = lane.queue.iter().take(lane.queue.len().saturating_sub(newcomers as usize));
        let stale = waited.take_while(|event| now.saturating_sub(event.born) > age).count();
        (0..stale).for_each(|_| drop(self.pop(index)));
        stale as u64
    }

    /// Returns when the oldest waiting event was due at its source.
    pub fn oldest(&self) -> Option<Nanos> {
        self.lanes.iter().filter_map(|lane| Some(lane.queue.front()?.born)).min()
    }

    pub fn queued_events(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.queue.len() as u64).sum()
    }

    /// Returns the credit that is due, if any.
    pub fn credit(&mut self, now: Nanos) -> Option<Body> {
        if self.untold_bytes > 0 {
            self.credit_at.get_or_insert((now / CREDIT_DELAY + 1) * CREDIT_DELAY);
        }
        self.credit_at.take_if(|at| *at <= now || self.untold_bytes >= self.sender.buffer_bytes / 4)?;
        self.untold_bytes = 0;
        for lane in self.lanes.iter_mut().filter(|_| self.sender.is_elastic) {
            lane.window.adapt(lane.bytes, self.sender.buffer_bytes, now);
            if lane.window.bytes < self.sender.buffer_bytes {
                lane.queue.shrink_to(4 * lane.queue.len());
            }
        }
        // A crash takes both ends back to the same moment, so there is nothing to wait for.
        if let Some(mark) = self.mark().filter(|_| self.sender.shares_fate) {
            self.release(&mark);
        }
        Some(Body::Credit(pb::Credit {
            series: self.series,
            run: self.run,
            run_is_safe: self.safe_run == Some((self.series, self.run)),
            lanes: self.lanes.iter().map(|lane| self.position(lane)).collect(),
            rewind: std::mem::take(&mut self.rewind),
            switch: self.tells_of_switch,
            is_recovering: self.tells_of_recovery,
            progress_interval_nanos: self.wanted.map_or(0, |(interval, _)| interval as u64),
        }))
    }

    pub fn wake_at(&self) -> Option<Nanos> {
        self.credit_at.into_iter().chain(self.wanted.map(|(_, ask_at)| ask_at)).min()
    }
}

#[cfg(test)]
mod tests {
    use weir_model::pipeline::priority::LOW;

    use super::*;

    #[test]
    fn an_overloaded_operator_stays_busy_though_all_events_arrive_stale() {
        let sender = Neighbour { buffer_bytes: 1 << 20, ..Neighbour::default() };
        let mut inbox = Inbox::new(sender, Default::default(), 0);
        let staleness = Staleness { age: 100 * MILLISECOND, wait: 10 * MILLISECOND };
        let (mut served, mut shed) = (0, 0);
        for now in (1000..2000).map(|tick| tick * MILLISECOND) {
            inbox.lanes[LOW].take_in((0..2).map(|_| Event::from_message(Default::default(), 0)), true);
            shed += inbox.shed(LOW, staleness, now);
            served += u64::from(inbox.pop(LOW).is_some());
        }
        assert_eq!((served, shed + inbox.queued_events()), (1000, 1000));
        assert!(inbox.queued_events() <= 40);
    }

    #[test]
    fn what_came_while_checkpoints_were_shared_does_not_come_again() {
        let event = |offset| Event::from_message(pb::Event { offset, ..Default::default() }, 0);
        let mut inbox = Inbox::new(Neighbour::default(), Default::default(), 0);
        inbox.lanes[LOW].take_in((0..2).map(event), true);
        inbox.lanes[LOW].take_in((2..3).map(event), false);
        let lanes = vec![pb::SenderPosition { never_sent: 3, ..Default::default() }; RANKS];
        inbox.on_sync(&pb::Sync { series: 0, run: 1, lanes });
        let next = inbox.lanes[LOW].received;
        inbox.lanes[LOW].take_in((next..4).map(event), false);
        assert_eq!(Vec::from_iter(inbox.lanes[LOW].queue.iter().map(|event| event.offset)), [0, 1, 2, 3]);
    }
}
