//! The sending end of a stream. It keeps each event until that is safe with the receiver.

use std::{collections::VecDeque, path::Path, sync::Arc};

use weir_model::pipeline::priority::{PRIORITIES, RANKS, Rank};
use weir_operators::api::{
    Port,
    clock::{self, MILLISECOND, Nanos},
};
use weir_proto::v1::{self as pb, frame::Body};

use super::{
    event::Event,
    inbox::Inbox,
    liveness::{self, LiveInterval},
    packed::Payload,
    retained::Unreleased,
    send_lane::Lane,
    spool::Spool,
};
use crate::plan::{Neighbour, Output, order::Hold};

/// A silence this long, with events waiting, may mean that a frame was lost.
pub const SYNC_DELAY: Nanos = 500 * MILLISECOND;
/// Events that have arrived are released by the receiver's next checkpoint, which usually comes well within this.
const RELEASE_WAIT: Nanos = 3000 * MILLISECOND;
/// An operator may overfill one lane by this much with what it makes from the input of another.
const OVERFLOW_BYTES: i64 = 2 << 20;

const MOST_NOTED: usize = 256;

pub struct Outbox {
    pub receiver: Neighbour,
    pub ports: Vec<Port>,
    /// Its events may go only once they can no longer change, in this sense.
    pub hold: Option<Hold>,
    /// Each entry has a position in the order log, and the events that depend on nothing later.
    noted: VecDeque<(u64, [u64; RANKS])>,
    /// The receiver is a new replica, and a crash could still undo the switch to it.
    pub is_gated: bool,
    /// The receiver is a replica that is being replaced, and has said that another sender has switched.
    pub hears_of_switch: bool,
    hears_of_recovery: bool,
    shared_fate: bool,
    series: u64,
    run: u64,
    /// Until the receiver has this run safe, it may have to go back to where the run began, so nothing settles.
    confirmed: bool,
    lanes: [Lane; RANKS],
    paused: bool,
    /// Events go straight into the receiver's queue, so there are no batches and credit says nothing of them.
    is_fused: bool,
    sync_at: Option<Nanos>,
    /// These are how often the receiver wants progress reports, and the end of the last live interval reported.
    pub progress_interval: Option<Nanos>,
    vouched_until: Nanos,
    has_told_of_end: bool,
}

/// A mark says which events a checkpoint settles, once the checkpoint is safe.
#[derive(Clone, Debug)]
pub struct Mark {
    /// A copy may be safe only after a rescale has replaced the stream by another to the same name.
    series: u64,
    run: u64,
    never_sent: [u64; RANKS],
}

#[derive(Default)]
pub struct HandOver {
    pub events: u64,
    /// The sender has room again, or has to go back to frames.
    pub frees_sender: bool,
}

impl Outbox {
    pub fn new(
        mut receiver: Neighbour,
        snapshot: pb::StreamSnapshot,
        spools: &Arc<Path>,
        cut_at: Nanos,
    ) -> Outbox {
        receiver.recall(&snapshot.heard_from, snapshot.heard_epoch);
        let mut saved = snapshot.lanes.into_iter();
        Outbox {
            receiver,
            ports: Vec::new(),
            hold: None,
            noted: VecDeque::new(),
            is_gated: false,
            hears_of_switch: false,
            hears_of_recovery: false,
            shared_fate: snapshot.shared_fate,
            series: if snapshot.series == 0 { crate::id::fresh().max(1) } else { snapshot.series },
            run: snapshot.run,
            confirmed: !snapshot.unconfirmed,
            lanes: std::array::from_fn(|_| {
                Lane::new(saved.next().unwrap_or_default(), spools.clone(), cut_at)
            }),
            paused: false,
            is_fused: false,
            sync_at: Some(Nanos::MIN),
            progress_interval: None,
            vouched_until: Nanos::MIN,
            has_told_of_end: false,
        }
    }

    pub fn configure(&mut self, Output { receiver, ports, limits, hold, .. }: &Output) {
        self.unfuse();
        if std::mem::replace(&mut self.hold, *hold).is_some() != hold.is_some() {
            self.noted.clear();
            self.lanes.iter_mut().for_each(|lane| lane.cleared = if hold.is_some() { 0 } else { u64::MAX });
        }
        self.ports.clone_from(ports);
        self.lanes.iter_mut().for_each(Lane::stop_noting_releases);
        self.lanes.iter_mut().zip(limits).for_each(|(lane, limits)| lane.limits = *limits);
        if self.receiver.update(receiver) {
            self.on_new_owner();
        }
    }

    pub fn unreleased(&self, now: Nanos) -> [Unreleased; RANKS] {
        self.lanes.each_ref().map(|lane| lane.unreleased(self.receiver.is_remote, now))
    }

    /// The snapshot lacks the events that are [`Outbox::unreleased`].
    pub fn snapshot(&self, now: Nanos) -> pb::StreamSnapshot {
        let lanes = self.lanes.iter().map(|lane| lane.snapshot(now)).collect();
        let (heard_from, heard_epoch) = self.receiver.heard();
        pb::StreamSnapshot {
            heard_from,
            heard_epoch,
            series: self.series,
            run: self.run,
            unconfirmed: !self.confirmed,
            lanes,
            live_nanos: 0,
            shared_fate: self.receiver.shares_fate,
        }
    }

    pub fn mark(&self) -> Option<Mark> {
        self.confirmed.then(|| Mark {
            series: self.series,
            run: self.run,
            never_sent: self.lanes.each_ref().map(|lane| lane.never_sent),
        })
    }

    pub fn settle(&mut self, mark: &Mark) {
        for (lane, never_sent) in self
            .lanes
            .iter_mut()
            .zip(mark.never_sent)
            .filter(|_| (mark.series, mark.run) == (self.series, self.run))
        {
            lane.settled = lane.settled.max(never_sent);
        }
    }

    pub fn series(&self) -> u64 {
        self.series
    }

    pub fn pushed(&self) -> [u64; RANKS] {
        self.lanes.each_ref().map(Lane::pushed)
    }

    /// Returns the most urgent lane that holds events back.
    pub fn held_back(&self) -> Option<Rank> {
        self.hold.and_then(|_| self.lanes.iter().position(Lane::holds_back))
    }

    /// Lets the events before these numbers go. Returns whether any had been held back.
    pub fn clear(&mut self, ends: [u64; RANKS]) -> bool {
        let raise = |(lane, end): (&mut Lane, u64)| {
            lane.holds_back() & (std::mem::replace(&mut lane.cleared, end) < end)
        };
        let ends = std::array::from_fn::<_, RANKS, _>(|lane| ends[lane].max(self.lanes[lane].cleared));
        self.lanes.iter_mut().zip(ends).map(raise).fold(false, |any, raised| any | raised)
    }

    /// Notes that its events depend on the order log up to `last`, and clears those that need it only up to `safe`.
    pub fn clear_by_log(&mut self, last: u64, safe: u64) -> bool {
        let pushed = self.pushed();
        if self.noted.back().is_none_or(|(_, noted)| *noted != pushed) {
            self.noted.truncate(MOST_NOTED - 1);
            self.noted.push_back((last, pushed));
        }
        let ends = std::iter::from_fn(|| self.noted.pop_front_if(|(needed, _)| *needed <= safe)).last();
        ends.is_some_and(|(_, ends)| self.clear(ends))
    }

    /// Returns whether the receiver, or an operator behind it, may be waiting for events that a crash has undone.
    pub fn is_recovering(&self) -> bool {
        self.hears_of_recovery || !self.confirmed
    }

    /// Returns the frame that tells a replica that no more events will come, once all have their numbers.
    pub fn end(&self) -> Option<Body> {
        let (series, run, ends) = (self.series, self.run, self.pushed().into());
        self.spools().all(Spool::is_empty).then_some(Body::End(pb::End { series, run, ends }))
    }

    /// Starts a new run after a restore, since an earlier run may have gone beyond the checkpoint. Unless that `is_safe`,
    /// the operator may yet go back further on another node.
    pub fn recover(&mut self, is_safe: bool) {
        self.mark().filter(|_| is_safe || self.shared_fate).inspect(|mark| self.settle(mark));
        self.rerun();
    }

    /// Starts a new run, in which events from `settled` on may differ from those that the receiver has.
    pub fn rerun(&mut self) {
        // The step is random because two runs from one checkpoint must differ too.
        self.run = (self.run | 0xffff_ffff).saturating_add((crate::id::fresh() >> 32).max(1));
        (self.confirmed, self.is_fused) = (false, false);
        for lane in &mut self.lanes {
            lane.receiver = pb::ReceiverPosition { received: lane.first(), ..Default::default() };
            lane.rewind();
        }
        self.resync();
    }

    /// Goes back to frames. Returns true if it was fused.
    fn unfuse(&mut self) -> bool {
        let was_fused = std::mem::take(&mut self.is_fused);
        if was_fused {
            self.resync();
        }
        was_fused
    }

    /// Passes the receiver's inbox the events that it has room for. Without an inbox, or with one that has yet
    /// to agree on the numbers, the stream uses frames.
    pub fn hand_over(&mut self, inbox: Option<&mut Inbox>, keep: bool) -> HandOver {
        let agrees = |positions: &[pb::ReceiverPosition; RANKS]| {
            self.lanes
                .iter()
                .zip(positions)
                .all(|(lane, own)| (lane.first()..=lane.end()).contains(&own.received))
        };
        let positions =
            inbox.as_ref().and_then(|inbox| inbox.positions((self.series, self.run))).filter(agrees);
        let Some((inbox, positions)) = inbox.zip(positions) else {
            return HandOver { events: 0, frees_sender: self.unfuse() };
        };
        let was_held_up = self.room() != [true; RANKS] || !self.spools().all(Spool::is_empty);
        let lanes =
            self.lanes.iter_mut().zip(positions).enumerate().filter(|(_, (lane, _))| !lane.is_empty());
        let events = lanes.map(|(rank, (lane, position))| lane.hand_over(inbox, rank, position, keep)).sum();
        self.is_fused = true;
        HandOver { events, frees_sender: was_held_up && events > 0 }
    }

    pub fn is_fused_and_empty(&self) -> bool {
        self.is_fused && self.is_empty()
    }

    pub fn has_events_to_hand_over(&self) -> bool {
        self.is_fused && !self.is_empty()
    }

    #[inline(always)]
    pub fn push(&mut self, lane: Rank, event: Event) {
        self.lanes[lane].push(event);
    }

    /// Returns, for each lane, whether it has room.
    pub fn room(&self) -> [bool; RANKS] {
        let free = self.lanes.each_ref().map(Lane::free_bytes);
        if free.iter().any(|free| *free <= -OVERFLOW_BYTES) {
            [false; RANKS]
        } else {
            free.map(|free| free > 0)
        }
    }

    /// Returns how much its fullest lane could still take.
    pub fn free_bytes(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.free_bytes().max(0) as u64).min().unwrap_or_default()
    }

    pub fn shed(&mut self, lane: Rank, stale_after: Nanos, now: Nanos) -> u64 {
        self.lanes[lane].shed(stale_after, now)
    }

    /// Returns how many events a lane has dropped by policy and lost with files since the last call.
    pub fn take_casualties(&mut self, lane: Rank) -> (u64, u64) {
        let lane = &mut self.lanes[lane];
        (std::mem::take(&mut lane.dropped), std::mem::take(&mut lane.spool.lost))
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.iter().all(Lane::is_empty)
    }

    pub fn unsent_events(&self) -> u64 {
        let unsent = |lane: &Lane| lane.end() - lane.sent() + lane.spool.events;
        self.lanes.iter().map(unsent).sum()
    }

    pub fn spools(&self) -> impl Iterator<Item = &Spool> {
        self.lanes.iter().map(|lane| &lane.spool)
    }

    /// Returns how many events it has ever sent.
    pub fn sent_events(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.never_sent).sum()
    }

    /// Returns a value that rises whenever a new checkpoint would record this stream differently.
    pub fn version(&self) -> u64 {
        self.sent_events()
            + self.lanes.iter().map(|lane| lane.first()).sum::<u64>()
            + u64::from(self.confirmed)
    }

    pub fn follow(&mut self, node: &str, epoch: u64) {
        if self.receiver.follow(node, epoch) {
            self.on_new_owner();
        }
    }

    /// Sends the new owner what the old one may have missed. The credit moved with the snapshot.
    fn on_new_owner(&mut self) {
        self.lanes.iter_mut().for_each(Lane::stop_noting_releases);
        self.lanes.iter_mut().for_each(Lane::rewind);
        (self.paused, self.is_fused) = (false, false);
        self.resync();
    }

    /// Asks the receiver where it stands, at the next chance.
    pub fn resync(&mut self) {
        self.sync_at = Some(Nanos::MIN);
    }

    pub fn on_pause(&mut self) {
        self.paused = true;
    }

    pub fn on_credit(&mut self, credit: &pb::Credit) {
        self.hears_of_switch |= credit.switch;
        // The receiver has heard from a run that no checkpoint here knows of, and ignores lower ones.
        if credit.series == self.series && credit.run > self.run {
            self.run = credit.run;
            return self.rerun();
        }
        if (credit.series, credit.run) != (self.series, self.run) {
            return self.resync();
        }
        let wanted =
            Some(credit.progress_interval_nanos.min(1 << 61) as Nanos).filter(|interval| *interval > 0);
        self.progress_interval = wanted.map(liveness::bounded);
        (self.paused, self.confirmed) = (false, self.confirmed || credit.run_is_safe);
        self.hears_of_recovery = credit.is_recovering;
        for (lane, position) in self.lanes.iter_mut().zip(&credit.lanes).filter(|_| !self.is_fused) {
            // Only progress puts the next sync off: credit alone does not show that nothing was lost.
            let progress = lane.on_position(*position);
            self.sync_at.take_if(|at| *at != Nanos::MIN && progress);
            // The receiver has lost events that it had released, and a sync lets it count them.
            if position.received < lane.first() {
                self.sync_at = Some(Nanos::MIN);
            }
            if credit.rewind || lane.sent() < position.received {
                lane.rewind();
            }
        }
    }

    /// Forgets what has been released, unless it is `holding` that for a checkpoint, and makes room.
    pub fn tend(&mut self, now: Nanos, holding: bool) {
        for lane in self.lanes.iter_mut().filter(|lane| !lane.is_at_rest()) {
            if !holding {
                lane.drop_released();
            }
            lane.tend(now);
        }
    }

    /// Sends all that credit allows. A batch is whatever has gathered, so nothing waits for one to fill.
    pub fn flush(&mut self, now: Nanos, mut send: impl FnMut(&Neighbour, Payload)) {
        let (series, run) = (self.series, self.run);
        if self.sync_at.take_if(|at| *at <= now).is_some() {
            let position = |lane: &Lane| pb::SenderPosition {
                retained: lane.first(),
                sent: lane.sent(),
                settled: lane.settled,
                never_sent: lane.never_sent,
            };
            send(
                &self.receiver,
                Body::Sync(pb::Sync { series, run, lanes: self.lanes.iter().map(position).collect() }).into(),
            );
        }
        for (lane, priority) in
            self.lanes.iter_mut().zip(PRIORITIES).filter(|_| !self.paused && !self.is_fused && !self.is_gated)
        {
            while let Some((first_sequence, events)) = lane.next_batch(now) {
                let (settled, lane) = (lane.settled, priority.into());
                let batch = pb::Batch { series, run, lane, first_sequence, settled, events: Vec::new() };
                send(&self.receiver, Payload(Body::Batch(batch), events));
            }
        }
        let delay = match () {
            () if self.confirmed && (self.is_fused || self.is_empty()) => return self.sync_at = None,
            () if self.confirmed && self.lanes.iter().all(Lane::has_delivered_all) => RELEASE_WAIT,
            () => SYNC_DELAY,
        };
        self.sync_at = Some(self.sync_at.unwrap_or(Nanos::MAX).min(now + delay));
    }

    /// Returns the progress report that is due. There is none while events are spooled, since those have no
    /// numbers yet.
    pub fn vouch(
        &mut self,
        LiveInterval { since, until, has_ended }: LiveInterval,
        now: Nanos,
    ) -> Option<Body> {
        let is_due = until >= self.vouched_until.saturating_add(self.progress_interval? / 2)
            || (has_ended && !self.has_told_of_end);
        (is_due && self.spools().all(Spool::is_empty)).then(|| {
            (self.vouched_until, self.has_told_of_end) = (until, has_ended);
            Body::Progress(pb::Progress {
                series: self.series,
                run: self.run,
                since_nanos: clock::age(since, now),
                until_nanos: clock::age(until, now),
                ends: self.lanes.iter().map(Lane::end).collect(),
                has_ended,
            })
        })
    }

    pub fn wake_at(&self) -> Option<Nanos> {
        self.sync_at
    }
}

#[cfg(test)]
mod tests {
    use weir_model::pipeline::priority::MEDIUM;
    use weir_record::Record;

    use super::*;
    use crate::plan::Limits;

    /// Returns how many of ten events a checkpoint keeps, if all are released after its cut and after `change`.
    fn kept_after(change: impl FnOnce(&mut Outbox)) -> usize {
        let receiver = Neighbour { is_remote: true, node: "far".into(), ..Neighbour::default() };
        let mut outbox = Outbox::new(receiver, Default::default(), &Path::new("").into(), 0);
        let credit = |outbox: &mut Outbox, released| {
            let lanes = (0..RANKS).map(|lane| if lane == MEDIUM { released } else { 0 });
            let position =
                |released| pb::ReceiverPosition { received: released, released, free_bytes: 1 << 20 };
            let lanes = lanes.map(position).collect();
            outbox.on_credit(&pb::Credit { series: outbox.series, lanes, ..Default::default() });
        };
        credit(&mut outbox, 0);
        for offset in 0..10 {
            let record = Record::from_iter([]);
            outbox.push(MEDIUM, Event { origin: 1, offset, born: 0, priority: MEDIUM, branch: 0, record });
        }
        outbox.flush(0, |_, _| {});
        let ([_, mut unreleased, _], mut saved) = (outbox.unreleased(0), pb::LaneSnapshot::default());
        change(&mut outbox);
        credit(&mut outbox, 10);
        unreleased.catch_up();
        unreleased.add_to(&mut saved);
        saved.events.len()
    }

    #[test]
    fn a_restart_on_an_old_assignment_listens_to_no_owner_that_was_replaced() {
        let speakers = vec!["a".into(), "c".into()];
        let assigned = Neighbour { node: "c".into(), epoch: 5, speakers, ..Neighbour::default() };
        let open = |snapshot| Outbox::new(assigned.clone(), snapshot, &Path::new("").into(), 0);
        let (mut outbox, mut inbox) =
            (open(Default::default()), Inbox::new(assigned.clone(), Default::default(), 0));
        outbox.follow("a", 7);
        inbox.sender.follow("a", 7);
        for other in
            [open(outbox.snapshot(0)).receiver, Inbox::new(assigned.clone(), inbox.snapshot(0), 0).sender]
        {
            assert!(other.may_speak("a", 7) && !other.may_speak("c", 5) && !other.may_speak("c", 6));
        }
    }

    #[test]
    fn a_mark_settles_nothing_of_a_later_stream_to_the_same_name() {
        let open = || Outbox::new(Neighbour::default(), Default::default(), &Path::new("").into(), 0);
        let (mut earlier, mut later) = (open(), open());
        earlier.lanes[MEDIUM].never_sent = 9;
        let mark = earlier.mark().unwrap();
        [&mut earlier, &mut later].into_iter().for_each(|outbox| outbox.settle(&mark));
        assert_eq!([earlier, later].map(|outbox| outbox.lanes[MEDIUM].settled), [9, 0]);
    }

    #[test]
    fn a_checkpoint_leaves_out_only_what_the_receiver_of_its_cut_has_released() {
        assert_eq!(kept_after(|_| {}), 0);
        assert_eq!(kept_after(|outbox| outbox.follow("here", 1)), 10);
        let receiver = Neighbour { node: "far".into(), shares_fate: true, ..Neighbour::default() };
        let output = Output {
            receiver,
            ports: Vec::new(),
            limits: [Limits::default(); RANKS],
            hold: None,
            division: None,
            side: None,
        };
        assert_eq!(kept_after(|outbox| outbox.configure(&output)), 10);
    }
}
