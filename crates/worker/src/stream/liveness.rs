//! Tells silence from an outage. Sources vouch for the time in which they were reachable and had read all
//! that there was, operators pass that on behind their events, and timers count only such time.

use weir_operators::api::{
    LiveTime,
    clock::{MILLISECOND, Nanos, SECOND},
};

/// An input that is further behind than this is not caught up.
const LONGEST_LAG: Nanos = 3 * SECOND;
/// A source that is silent for this much longer than it should be was frozen or cut off.
const LONGEST_HICCUP: Nanos = SECOND;
const REPORTS_PER_TIMEOUT: Nanos = 10;
const INTERVALS: (Nanos, Nanos) = (20 * MILLISECOND, 60 * SECOND);

/// Returns how often timers of that length need to hear from their inputs.
pub fn interval_for(timeout: Nanos) -> Nanos {
    bounded(timeout / REPORTS_PER_TIMEOUT)
}

pub fn bounded(interval: Nanos) -> Nanos {
    interval.clamp(INTERVALS.0, INTERVALS.1)
}

/// Reports that are further apart than this have an outage between them.
pub fn longest_gap(interval: Nanos) -> Nanos {
    LONGEST_LAG + 3 * interval
}

/// A live interval is a span of time without an outage, on this machine's clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LiveInterval {
    pub since: Nanos,
    pub until: Nanos,
    /// No event will follow, since every source has come to the end of its input.
    pub has_ended: bool,
}

impl LiveInterval {
    pub fn at(moment: Nanos) -> LiveInterval {
        LiveInterval { since: moment, until: moment, has_ended: false }
    }

    /// Extends the live interval of a source that is probed once in each `interval`. A longer gap restarts it.
    pub fn extend(&mut self, until: Nanos, interval: Nanos) {
        if until - self.until > interval + LONGEST_HICCUP {
            self.since = until;
        }
        self.until = self.until.max(until);
    }

    /// Returns the time that all the stretches cover, or `None` if any is missing.
    pub fn common(mut all: impl Iterator<Item = Option<LiveInterval>>, now: Nanos) -> Option<LiveInterval> {
        let always = LiveInterval { since: now - longest_gap(INTERVALS.1), until: now, has_ended: true };
        all.try_fold(always, |common, own| {
            own.map(|own| LiveInterval {
                since: common.since.max(own.since),
                until: common.until.min(own.until),
                has_ended: common.has_ended && own.has_ended,
            })
        })
    }
}

/// This clock runs only through time that is vouched for.
#[derive(Clone, Copy)]
pub struct LiveClock {
    pub vouched: Nanos,
    /// Time up to this moment has been counted or skipped.
    until: Nanos,
}

impl LiveClock {
    pub fn new(stored: u64, now: Nanos) -> LiveClock {
        LiveClock { vouched: stored.min(1 << 61) as Nanos, until: now }
    }

    /// While no timer is set, nobody reports. The clock runs all the same, so that replicas' clocks stay close.
    pub fn run_freely(&mut self, now: Nanos) {
        self.vouched += (now - std::mem::replace(&mut self.until, now)).max(0);
    }

    /// Without an `interval`, nothing is counted.
    pub fn read(&mut self, stretch: Option<LiveInterval>, interval: Option<Nanos>, now: Nanos) -> LiveTime {
        let gap = interval.map_or(0, longest_gap);
        match stretch.filter(|stretch| stretch.until > self.until) {
            _ if interval.is_none() => self.until = now,
            Some(LiveInterval { since, until, .. }) => {
                if now - until <= LONGEST_LAG && until - self.until <= gap {
                    self.vouched += (until - self.until.max(since)).max(0);
                }
                self.until = until;
            }
            None => {}
        }
        LiveTime {
            vouched: self.vouched,
            now: self.vouched + (now - self.until).clamp(0, gap),
            is_stalled: now - self.until > gap,
        }
    }

    pub fn is_stalled(&self, interval: Nanos, now: Nanos) -> bool {
        now - self.until > longest_gap(interval)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freeze_a_cut_and_a_backlog_do_not_count_as_silence() {
        let (mut source, mut clock) = (LiveInterval::at(0), LiveClock::new(0, 0));
        // The source is asked at the first time, and its report is read at the second.
        let mut report = |asked: Nanos, read: Option<Nanos>| {
            source.extend(asked * SECOND, SECOND);
            read.map(|at| clock.read(Some(source), Some(SECOND), at * SECOND).vouched / SECOND)
        };
        assert_eq!([1, 2].map(|at| report(at, Some(at))), [Some(1), Some(2)]);
        assert_eq!([7, 8].map(|at| report(at, Some(at))), [Some(2), Some(3)], "it was frozen");
        (9..600).for_each(|at| _ = report(at, None));
        assert_eq!([600, 601].map(|at| report(at, Some(at))), [Some(3), Some(4)], "its link was cut");
        assert_eq!([602, 603].map(|at| report(at, Some(at + 10))), [Some(4), Some(4)], "it is behind");
    }
}
