//! A CPU limit that a worker keeps by itself, where no cgroup can: a token bucket, like the kernel's.

use crate::clock::{MILLISECOND, Nanos};

/// The bucket holds the CPU time that the limit grants in this long.
const PERIOD: Nanos = 100 * MILLISECOND;

#[derive(Default)]
pub struct Throttle {
    /// `None` while a cgroup enforces the limit.
    cores: Option<f64>,
    balance: f64,
    /// The clock and the process's CPU time when the balance was last worked out.
    settled: (Nanos, Nanos),
    held_back: Nanos,
}

impl Throttle {
    pub fn set(&mut self, millicores: Option<u32>, now: Nanos, cpu: Nanos) {
        self.settle(now, cpu);
        self.cores = millicores.map(|millicores| f64::from(millicores.max(1)) / 1000.0);
    }

    fn settle(&mut self, now: Nanos, cpu: Nanos) {
        let (elapsed, used) = ((now - self.settled.0).max(0), cpu - self.settled.1);
        self.settled = (now.max(self.settled.0), cpu);
        let Some(cores) = self.cores else { return self.balance = 0.0 };
        self.held_back += elapsed.min((-self.balance / cores).max(0.0) as Nanos);
        self.balance = (self.balance + elapsed as f64 * cores - used as f64).min(PERIOD as f64 * cores);
    }

    /// When work may go on, if not now.
    pub fn wait_until(&mut self, now: Nanos, cpu: impl FnOnce() -> Nanos) -> Option<Nanos> {
        let cores = self.cores?;
        self.settle(now, cpu());
        // Waking costs CPU too, so it is not done for scraps; and a raised limit is seen soon.
        (self.balance < 0.0).then(|| now + ((-self.balance / cores) as Nanos).clamp(5 * MILLISECOND, PERIOD))
    }

    pub fn take_held_back(&mut self) -> Nanos {
        std::mem::take(&mut self.held_back)
    }
}
