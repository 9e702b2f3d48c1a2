//! Reads the clocks, which deciding code is only told of.

use std::{sync::LazyLock, time::Instant};

/// Returns the seconds since the first call, which the analyzer makes as it starts.
pub fn uptime() -> f64 {
    static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
    STARTED.elapsed().as_secs_f64()
}

pub fn unix_time() -> i64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64
}
