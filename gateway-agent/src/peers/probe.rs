//! What round trips say about a link's latency and the other machine's clock.

use std::collections::VecDeque;

use weir_operators::api::clock::Nanos;

const ROUND_TRIPS_KEPT: usize = 8;
/// Two quartz clocks drift apart by less than one part in this many.
const DRIFT: Nanos = 10_000;

#[derive(Default)]
pub struct Probe {
    round_trips: VecDeque<Nanos>,
    best: Option<Offset>,
}

#[derive(Clone, Copy)]
struct Offset {
    /// This is the peer's clock minus ours, give or take `error`.
    ahead: Nanos,
    error: Nanos,
    measured_at: Nanos,
}

impl Probe {
    pub fn observe(&mut self, sent_at: Nanos, answered_at: Nanos, now: Nanos) {
        let Some(round_trip) = now.checked_sub(sent_at).filter(|nanos| *nanos >= 0) else { return };
        self.round_trips.push_front(round_trip);
        self.round_trips.truncate(ROUND_TRIPS_KEPT);
        let new = Offset {
            ahead: answered_at.saturating_sub(sent_at + round_trip / 2),
            error: round_trip / 2,
            measured_at: now,
        };
        // A probe that queued behind events says less than an older one that did not.
        let still_better = |best: &Offset| {
            let error = best.error + (now - best.measured_at) / DRIFT;
            error < new.error && best.ahead.abs_diff(new.ahead) <= error.saturating_add(new.error) as u64
        };
        self.best = self.best.filter(still_better).or(Some(new));
    }

    /// Returns the one-way latency without queueing.
    pub fn latency(&self) -> Option<Nanos> {
        self.round_trips.iter().min().map(|round_trip| round_trip / 2)
    }

    /// Converts a past moment from the peer's clock to ours. Before the first probe, it returns `now`.
    pub fn to_local(&self, theirs: Nanos, now: Nanos) -> Nanos {
        self.best.map_or(now, |best| theirs.saturating_sub(best.ahead).min(now))
    }
}

#[cfg(test)]
mod tests {
    use weir_operators::api::clock::{MILLISECOND as MS, SECOND};

    use super::*;

    #[test]
    fn a_clock_that_is_off_or_steps_does_not_change_transit_time() {
        let mut probe = Probe::default();
        for (round, ahead) in [5 * SECOND, -5 * SECOND, 0].into_iter().enumerate() {
            let start = round as Nanos * 10 * SECOND;
            probe.observe(start, start + 20 * MS + ahead, start + 40 * MS);
            // This one waited 300 ms in a queue on the way out.
            probe.observe(start + SECOND, start + SECOND + 320 * MS + ahead, start + SECOND + 340 * MS);
            assert_eq!(probe.to_local(start + 2 * SECOND + ahead, start + 3 * SECOND), start + 2 * SECOND);
            assert_eq!(probe.latency(), Some(20 * MS));
        }
    }
}
