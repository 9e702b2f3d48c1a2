//! Waits that double up to a ceiling.

use std::time::Duration;

#[derive(Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Default for Backoff {
    /// For reconnecting: a peer that returns is found within two seconds.
    fn default() -> Self {
        Backoff::new(Duration::from_millis(50), Duration::from_secs(2))
    }
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Backoff { first, longest, next: first }
    }

    /// Jittered, so that a fleet does not come back in step.
    pub fn next_wait(&mut self) -> Duration {
        let wait = self.next.mul_f64(rand::random_range(0.5..=1.0));
        self.next = (self.next * 2).min(self.longest);
        wait
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_grow_to_the_ceiling_and_start_over() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(8));
        for most in [2.0, 4.0, 8.0, 8.0] {
            assert!((most / 2.0..=most).contains(&backoff.next_wait().as_secs_f64()));
        }
        backoff.reset();
        assert!(backoff.next_wait() <= Duration::from_secs(2));
    }
}
