//! Measures the CPU time of a thread's turns. Its CPU clock takes a system call, so short turns go by the wall
//! clock, and the next reading settles the difference.

use weir_operators::api::clock::{MILLISECOND, Nanos};

/// A turn that is shorter than this has hardly waited for anything.
const SHORT_TURN: Nanos = MILLISECOND / 5;
/// So the first turn after a sleep reads the clock, and its operator pays for the wake-up.
const READ_EVERY: Nanos = MILLISECOND;

pub struct TurnTimer {
    /// Turns have been charged with the thread's CPU time up to this reading.
    charged: Nanos,
    read_at: Nanos,
}

impl TurnTimer {
    pub fn new(thread_cpu: Nanos, now: Nanos) -> TurnTimer {
        TurnTimer { charged: thread_cpu, read_at: now }
    }

    /// Returns the cost of a turn that ends `now`. `elapsed` is `None` if it may have had another process work.
    pub fn end_turn(
        &mut self,
        elapsed: Option<Nanos>,
        now: Nanos,
        thread_cpu: impl FnOnce() -> Nanos,
    ) -> Nanos {
        let estimate = elapsed.filter(|elapsed| *elapsed < SHORT_TURN && now - self.read_at < READ_EVERY);
        let spent = estimate.unwrap_or_else(|| {
            self.read_at = now;
            (thread_cpu() - self.charged).max(0)
        });
        self.charged += spent;
        spent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_turns_add_up_to_the_thread_s_cpu_time() {
        let mut timer = TurnTimer::new(0, 0);
        let mut turn = |elapsed: Option<Nanos>, now: Nanos, cpu: Nanos| {
            timer.end_turn(elapsed.map(|micros| micros * 1000), now * 1000, || cpu * 1000) / 1000
        };
        assert_eq!(
            [turn(Some(10), 5000, 30), turn(Some(20), 5020, 48), turn(Some(5), 5025, 53)],
            [30, 20, 5]
        );
        assert_eq!([turn(Some(300), 5325, 100), turn(None, 5330, 900)], [45, 800]);
        assert_eq!(
            [turn(Some(150), 5480, 905), turn(None, 5490, 910), turn(None, 5990, 1400)],
            [150, 0, 350]
        );
    }
}
