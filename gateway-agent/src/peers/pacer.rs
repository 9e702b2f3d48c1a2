//! Keeps what waits for a slow link in the agent's queue, where urgent events can pass it, and out
//! of the buffers of sockets and routers, where they cannot.
//!
//! It bounds the bytes in flight by a window, which it sizes so that a round trip takes only a
//! little longer than on an idle link.

use std::collections::VecDeque;

use weir_model::pipeline::priority::Ration;
use weir_operators::api::clock::{MILLISECOND, Nanos, SECOND};

use super::fragments::PIECE_BYTES;

/// The pacer aims to keep the queueing delay under this.
const TARGET: Nanos = 15 * MILLISECOND;
const FIRST_WINDOW: f64 = 32_768.0;
const LEAST_WINDOW: f64 = 2.0 * PIECE_BYTES as f64;
/// Marks are at most this many bytes apart, since rarer answers would open the window in bursts.
const WIDEST_MARK_GAP: f64 = 32_768.0;
/// Urgent events may have this much in flight beyond twice the window.
const URGENT_BYTES: f64 = 65_536.0;
/// A route can change, so the idle round trip is the least seen in the last two periods of this length.
const PERIOD: Nanos = 30 * SECOND;

pub struct Pacer {
    window: f64,
    congested_once: bool,
    /// These are running totals of bytes. A mark's number is the total at which it was sent.
    sent: u64,
    arrived: u64,
    marks: VecDeque<Mark>,
    least_round_trips: [Nanos; 2],
    period_ends: Nanos,
}

struct Mark {
    number: u64,
    sent_at: Nanos,
    in_flight: f64,
}

impl Default for Pacer {
    fn default() -> Pacer {
        Pacer {
            window: FIRST_WINDOW,
            congested_once: false,
            sent: 0,
            arrived: 0,
            marks: VecDeque::new(),
            least_round_trips: [Nanos::MAX; 2],
            period_ends: Nanos::MIN,
        }
    }
}

impl Pacer {
    fn in_flight(&self) -> f64 {
        (self.sent - self.arrived) as f64
    }

    pub fn ration(&self) -> Ration {
        match self.in_flight() {
            // With no mark out, no answer would come to open the window again.
            bytes if bytes < self.window || self.marks.is_empty() => Ration::All,
            bytes if bytes < 2.0 * self.window + URGENT_BYTES => Ration::Urgent,
            _ => Ration::Nothing,
        }
    }

    /// Returns the number of a mark to send behind these bytes, if one is due.
    pub fn on_sent(&mut self, bytes: usize, now: Nanos) -> Option<u64> {
        self.sent += bytes as u64;
        let marked = self.marks.back().map_or(self.arrived, |mark| mark.number);
        ((self.sent - marked) as f64 >= WIDEST_MARK_GAP.min(self.window / 8.0)).then(|| {
            self.marks.push_back(Mark { number: self.sent, sent_at: now, in_flight: self.in_flight() });
            self.sent
        })
    }

    pub fn on_answer(&mut self, number: u64, now: Nanos) {
        let answered = std::iter::from_fn(|| self.marks.pop_front_if(|mark| mark.number <= number));
        let Some(Mark { number, sent_at, mut in_flight }) = answered.last() else { return };
        self.arrived = number;
        if now >= self.period_ends {
            // The window shrinks to drain the queue, or queueing would come to count as part of the route.
            (self.least_round_trips, self.period_ends) =
                ([self.least_round_trips[1], Nanos::MAX], now + PERIOD);
            (self.window, in_flight) = (self.window / 4.0, in_flight / 4.0);
            self.marks.iter_mut().for_each(|mark| mark.in_flight /= 4.0);
        }
        let round_trip = (now - sent_at).max(1);
        self.least_round_trips[1] = self.least_round_trips[1].min(round_trip);
        let idle = self.least_round_trips[0].min(self.least_round_trips[1]);
        if round_trip < idle + TARGET / 2 {
            self.window = self.window.max(in_flight * if self.congested_once { 1.25 } else { 2.0 });
        } else if in_flight >= self.window / 2.0 {
            self.congested_once = true;
            self.window = in_flight * (idle + TARGET) as f64 / round_trip as f64;
        }
        self.window = self.window.max(LEAST_WINDOW);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends all that it may over a made-up link for three minutes. Returns the share of the link that
    /// it used, and the longest queue after the first seconds, in milliseconds.
    fn saturate(bytes_per_second: f64, round_trip: Nanos) -> (f64, Nanos) {
        let (mut pacer, mut answers) = (Pacer::default(), VecDeque::new());
        let (mut busy_until, mut longest) = (0, 0);
        for now in (0..180 * SECOND).step_by(MILLISECOND as usize) {
            while let Some((_, number)) = answers.pop_front_if(|(at, _)| *at <= now) {
                pacer.on_answer(number, now);
            }
            while pacer.ration() == Ration::All {
                busy_until = busy_until.max(now) + (PIECE_BYTES as f64 / bytes_per_second * 1e9) as Nanos;
                answers
                    .extend(pacer.on_sent(PIECE_BYTES, now).map(|number| (busy_until + round_trip, number)));
            }
            longest = if now < 5 * SECOND { 0 } else { longest.max(busy_until - now) };
        }
        (pacer.sent as f64 / bytes_per_second / 180.0, longest / MILLISECOND)
    }

    #[test]
    fn it_fills_a_link_and_keeps_its_queue_short() {
        for (megabits, round_trip, most_millis) in
            [(1.0, 100, 100), (10.0, 40, 40), (100.0, 2, 30), (400.0, 150, 70)]
        {
            let (used, queue_millis) = saturate(megabits * 125_000.0, round_trip * MILLISECOND);
            assert!(
                used > 0.9 && queue_millis <= most_millis,
                "{megabits} Mbit/s: {used:.2} and {queue_millis} ms"
            );
        }
    }
}
