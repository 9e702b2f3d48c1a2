//! Sizes the credit that a receiver gives. An operator that cannot keep up gains nothing from a long queue, which
//! only takes memory and fills every checkpoint. So it gets about a second's work, and its sender holds the rest back.

use weir_operators::api::clock::{MILLISECOND, Nanos, SECOND};

/// This spans several periods of a CPU quota, so waiting for the next does not look like being slow.
const PERIOD: Nanos = 500 * MILLISECOND;
const LEAST_BYTES: u64 = 128 << 10;

pub struct Window {
    pub bytes: u64,
    /// The window shrinks towards this by half of what is taken. If credit stopped, the sender would spool.
    target_bytes: u64,
    since: Nanos,
    taken_bytes: u64,
    has_run_dry: bool,
}

impl Default for Window {
    fn default() -> Window {
        Window { bytes: u64::MAX, target_bytes: u64::MAX, since: 0, taken_bytes: 0, has_run_dry: true }
    }
}

impl Window {
    #[inline(always)]
    pub fn on_taken(&mut self, bytes: u64, was_last: bool) {
        self.taken_bytes += bytes;
        self.bytes = self.bytes.saturating_sub(bytes / 2).max(self.target_bytes);
        self.has_run_dry |= was_last;
    }

    /// A queue that has run dry may have been held back by its credit, as on a long link, so that is lifted at once.
    pub fn adapt(&mut self, queued_bytes: u64, buffer_bytes: u64, now: Nanos) {
        if self.has_run_dry {
            (self.bytes, self.target_bytes) = (u64::MAX, u64::MAX);
        }
        let elapsed = now - self.since;
        if elapsed >= PERIOD {
            let per_second = (self.taken_bytes as f64 * SECOND as f64 / elapsed as f64) as u64;
            if !self.has_run_dry {
                self.target_bytes = per_second.max(LEAST_BYTES);
                self.bytes = self.bytes.min(buffer_bytes).max(self.target_bytes);
            }
            (self.since, self.taken_bytes, self.has_run_dry) = (now, 0, queued_bytes == 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_queue_that_never_runs_dry_is_cut_to_a_second_s_work() {
        let mut window = Window::default();
        let mut after = |taken, was_last, millis: Nanos| {
            window.on_taken(taken, was_last);
            window.adapt(1, 1_000_000, millis * MILLISECOND);
            window.bytes
        };
        assert_eq!([after(9, false, 500), after(100_000, false, 900)], [u64::MAX; 2]);
        assert_eq!([after(50_000, false, 1000), after(200_000, false, 1100)], [1_000_000, 900_000]);
        assert_eq!([after(2_000_000, false, 1200), after(9, true, 1201)], [300_000, u64::MAX]);
    }
}
