//! Sizes a program's batches by the time that they take. Its results and its CPU time count only when a call ends, so a
//! long call would delay its events and leave whole intervals without measurements.

use crate::api::clock::{MILLISECOND, Nanos};

/// A call should take this long, or this many times the shortest, since a program may have a large cost for each call.
const CALL_TIME: Nanos = 100 * MILLISECOND;
const TIMES_THE_SHORTEST: Nanos = 4;

pub struct Pace {
    pub most_records: usize,
    shortest: Nanos,
}

impl Default for Pace {
    fn default() -> Pace {
        Pace { most_records: usize::MAX, shortest: Nanos::MAX }
    }
}

impl Pace {
    pub fn on_call(&mut self, records: usize, took: Nanos) {
        // The shortest call is a guess until the program has had a single record.
        self.shortest = match records {
            1 => took,
            _ if self.shortest == Nanos::MAX => took / records.max(1) as Nanos,
            _ => self.shortest.min(took),
        };
        let aim = CALL_TIME.max(self.shortest.saturating_mul(TIMES_THE_SHORTEST));
        if took > aim || records >= self.most_records {
            self.most_records = ((records as f64 * aim as f64 / took.max(1) as f64) as usize).max(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_records_come_in_small_batches_and_slow_calls_in_large_ones() {
        let settled = |call_ms: Nanos, record_micros: Nanos| {
            let mut pace = Pace::default();
            for _ in 0..100 {
                let records = pace.most_records.min(1000);
                pace.on_call(records, call_ms * MILLISECOND + records as Nanos * record_micros * 1000);
            }
            pace.most_records.min(1000)
        };
        assert_eq!([settled(0, 20_000), settled(0, 10), settled(300, 10)], [5, 1000, 1000]);
    }
}
