//! The receiving end of a stream. It takes each event once and in order, whatever the link does.

use std::collections::VecDeque;

use weir_model::priority::{PRIORITIES, RANKS, Rank};
use weir_proto::v1::{self as pb, frame::Body};

use super::{
    event::Event,
    plan::{Neighbour, Staleness},
};
use crate::clock::{MILLISECOND, Nanos};

/// Credit for a trickle of events waits this long, so that one message answers many.
const CREDIT_DELAY: Nanos = 100 * MILLISECOND;
/// Beyond the largest buffer and a batch: only a sender that ignores its credit gets here.
const MOST_QUEUED_BYTES: u64 = 48 << 20;
/// An operator that only waits for its next CPU quota or two is not behind.
const LONGEST_LULL: Nanos = 200 * MILLISECOND;

pub struct Inbox {
    pub sender: Neighbour,
    /// 0 until the sender names one.
    series: u64,
    lanes: [Lane; RANKS],
    /// Bytes taken in or handed on since the last credit.
    untold_bytes: u64,
    credit_at: Option<Nanos>,
    rewind: bool,
}

#[derive(Default)]
struct Lane {
    queue: VecDeque<Event>,
    bytes: u64,
    received: u64,
    released: u64,
    /// The gap that has been asked for. Every batch behind it would otherwise ask again.
    asked_from: Option<u64>,
    /// While shedding: since when the operator has not got to the end of the queue.
    behind_since: Option<Nanos>,
    /// When it last looked for stale events, and what it had received by then.
    looked: (Nanos, u64),
}

impl Lane {
    fn push(&mut self, event: Event) {
        self.bytes += event.weight();
        self.received = self.received.wrapping_add(1);
        self.queue.push_back(event);
    }
}

impl Inbox {
    pub fn new(sender: Neighbour, snapshot: pb::StreamSnapshot, cut_at: Nanos) -> Inbox {
        let mut lanes: [Lane; RANKS] = Default::default();
        for (lane, saved) in lanes.iter_mut().zip(snapshot.lanes) {
            lane.received = saved.first_sequence;
            saved.events.into_iter().for_each(|event| lane.push(Event::from_message(event, cut_at)));
            lane.released = lane.received;
        }
        Inbox {
            sender,
            series: snapshot.series,
            lanes,
            untold_bytes: 0,
            credit_at: Some(Nanos::MIN),
            rewind: false,
        }
    }

    pub fn snapshot(&self, now: Nanos) -> pb::StreamSnapshot {
        let lane = |lane: &Lane| pb::LaneSnapshot {
            // The queue can hold events from before a new series began at 0.
            first_sequence: lane.received.wrapping_sub(lane.queue.len() as u64),
            events: lane.queue.iter().map(|event| event.to_message(now)).collect(),
            receiver: None,
        };
        pb::StreamSnapshot { series: self.series, lanes: self.lanes.iter().map(lane).collect() }
    }

    pub fn on_batch(&mut self, batch: pb::Batch, sent_at: Nanos) {
        if batch.series != self.series {
            return self.announce(false);
        }
        let Some(index) = PRIORITIES.iter().position(|priority| *priority == batch.lane()) else { return };
        let lane = &mut self.lanes[index];
        match lane.received.checked_sub(batch.first_sequence) {
            Some(repeats) if lane.bytes < MOST_QUEUED_BYTES => {
                let before = lane.bytes;
                let fresh = batch.events.into_iter().skip(repeats as usize);
                fresh.for_each(|event| lane.push(Event::from_message(event, sent_at)));
                self.untold_bytes += (lane.bytes - before).max(1);
            }
            None if lane.asked_from.replace(lane.received) != Some(lane.received) => self.announce(true),
            _ => {}
        }
    }

    pub fn on_sync(&mut self, sync: &pb::Sync) {
        let new_series = std::mem::replace(&mut self.series, sync.series) != sync.series;
        let mut missing = false;
        for (lane, position) in self.lanes.iter_mut().zip(&sync.lanes) {
            if new_series || lane.received < position.retained {
                (lane.received, lane.released) = (position.retained, position.retained);
            }
            missing |= lane.received < position.sent;
        }
        self.announce(missing);
    }

    /// Sends credit at the next chance. With `rewind`, it asks again for all that it lacks.
    pub fn announce(&mut self, rewind: bool) {
        self.credit_at = Some(Nanos::MIN);
        self.rewind |= rewind;
    }

    pub fn has(&self, lane: Rank) -> bool {
        !self.lanes[lane].queue.is_empty()
    }

    pub fn pop(&mut self, lane: Rank) -> Option<Event> {
        let lane = &mut self.lanes[lane];
        let event = lane.queue.pop_front()?;
        lane.bytes -= event.weight();
        self.untold_bytes += event.weight();
        if lane.queue.is_empty() {
            lane.behind_since = None;
        }
        Some(event)
    }

    /// Drops a lane's stale events, and counts them. Those that only came a long way are spared:
    /// behind an operator that sheds all events are nearly stale, and none would ever arrive.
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

    /// When the event was due that has waited longest.
    pub fn oldest(&self) -> Option<Nanos> {
        self.lanes.iter().filter_map(|lane| Some(lane.queue.front()?.born)).min()
    }

    pub fn queued_events(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.queue.len() as u64).sum()
    }

    /// The credit that is due, if any. Without `release`, the sender keeps what it has sent.
    pub fn credit(&mut self, now: Nanos, release: bool) -> Option<Body> {
        if self.untold_bytes > 0 {
            self.credit_at.get_or_insert(now + CREDIT_DELAY);
        }
        self.credit_at.take_if(|at| *at <= now || self.untold_bytes >= self.sender.buffer_bytes / 4)?;
        self.untold_bytes = 0;
        let position = |lane: &mut Lane| {
            if release {
                lane.released = lane.received;
            }
            let free_bytes = self.sender.buffer_bytes.saturating_sub(lane.bytes);
            pb::ReceiverPosition { received: lane.received, released: lane.released, free_bytes }
        };
        let lanes = self.lanes.iter_mut().map(position).collect();
        Some(Body::Credit(pb::Credit {
            series: self.series,
            lanes,
            rewind: std::mem::take(&mut self.rewind),
        }))
    }

    pub fn wake_at(&self) -> Option<Nanos> {
        self.credit_at
    }
}

#[cfg(test)]
mod tests {
    use weir_model::priority::LOW;

    use super::*;

    #[test]
    fn an_overloaded_operator_stays_busy_though_all_events_arrive_stale() {
        let sender = Neighbour { node: "a".into(), epoch: 1, buffer_bytes: 1 << 20 };
        let mut inbox = Inbox::new(sender, Default::default(), 0);
        let staleness = Staleness { age: 100 * MILLISECOND, wait: 10 * MILLISECOND };
        let (mut served, mut shed) = (0, 0);
        for now in (1000..2000).map(|tick| tick * MILLISECOND) {
            (0..2).for_each(|_| inbox.lanes[LOW].push(Event::from_message(Default::default(), 0)));
            shed += inbox.shed(LOW, staleness, now);
            served += u64::from(inbox.pop(LOW).is_some());
        }
        assert_eq!((served, shed + inbox.queued_events()), (1000, 1000));
        assert!(inbox.queued_events() <= 40);
    }
}
