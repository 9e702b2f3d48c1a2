//! A CPU quota as the kernel keeps it: tokens that arrive once a period, with a burst of one quota.
//! Work runs at full speed while there are any, and not at all otherwise.

const PERIOD: f64 = 0.1;

#[derive(Clone, Debug)]
pub(crate) struct Bucket {
    /// CPU seconds.
    quota: f64,
    tokens: f64,
    next_refill: f64,
    pub throttled_seconds: f64,
}

impl Bucket {
    /// `phase` is from 0 to 1.
    pub fn new(phase: f64) -> Bucket {
        Bucket { quota: 0.0, tokens: 0.0, next_refill: phase * PERIOD, throttled_seconds: 0.0 }
    }

    /// As in the kernel, writing a quota also grants one.
    pub fn set_limit(&mut self, cores: f64) {
        if self.quota != cores * PERIOD {
            self.quota = cores * PERIOD;
            self.tokens = (self.tokens + self.quota).min(2.0 * self.quota);
        }
    }

    fn refill(&mut self, now: f64) {
        if now >= self.next_refill {
            let periods = ((now - self.next_refill) / PERIOD).floor() + 1.0;
            self.tokens = (self.tokens + periods * self.quota).min(2.0 * self.quota);
            self.next_refill += periods * PERIOD;
        }
    }

    /// Pays for work that was done out of turn.
    pub fn charge(&mut self, now: f64, work: f64) {
        self.refill(now);
        self.tokens -= work;
    }

    /// When `work`, in CPU seconds, is done, if it starts at `now` on this many cores.
    pub fn run(&mut self, mut now: f64, mut work: f64, cores: f64) -> f64 {
        loop {
            self.refill(now);
            let done = work.min(self.tokens).min((self.next_refill - now) * cores).max(0.0);
            (now, work, self.tokens) = (now + done / cores, work - done, self.tokens - done);
            if work <= 1e-12 {
                return now;
            }
            self.throttled_seconds += (self.next_refill - now).max(0.0);
            // Whole periods are all alike once the savings are gone, or while they cannot be spent.
            let per_period = self.quota.min(cores * PERIOD);
            if self.tokens <= 0.0 || per_period < self.quota {
                let owed = work - self.tokens.min(0.0);
                let periods = (owed / per_period - 1.0).floor().max(0.0);
                let repaid = (-self.tokens).clamp(0.0, periods * per_period);
                (work, self.tokens) = (work - (periods * per_period - repaid), self.tokens + repaid);
                self.throttled_seconds += periods * (PERIOD - per_period / cores);
                self.next_refill += periods * PERIOD;
            }
            // Far enough out, a period is below the precision of the clock.
            if self.next_refill + PERIOD / 1e3 <= self.next_refill {
                return self.next_refill;
            }
            now = self.next_refill;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quota_is_no_slower_cpu() {
        let mut bucket = Bucket::new(0.0);
        bucket.set_limit(0.15);
        let close = |a: f64, b: f64| (a - b).abs() < 1e-6;
        // Two quotas are saved up, and run at full speed. The rest waits for the next period.
        assert!(close(bucket.run(1.01, 0.03, 1.0), 1.04));
        assert!(close(bucket.run(1.04, 0.001, 1.0), 1.101) && close(bucket.throttled_seconds, 0.06));
        assert!(close(bucket.run(1.101, 15.0, 1.0), 101.101));
        bucket.charge(101.101, 0.044);
        assert!(close(bucket.run(101.101, 0.01, 1.0), 101.41));
        bucket.set_limit(4.0);
        assert!(close(bucket.run(200.0, 50.0, 2.0), 225.0));
    }
}
