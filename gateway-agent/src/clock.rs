//! Clocks. The monotonic one is the machine's, so an agent and its workers read the same time.

use rustix::time::{ClockId, clock_gettime};

/// A moment on the monotonic clock, or a length of time.
pub type Nanos = i64;

pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000_000_000;

fn read(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    time.tv_sec * SECOND + time.tv_nsec as Nanos
}

pub fn now() -> Nanos {
    read(ClockId::Monotonic)
}

pub fn thread_cpu() -> Nanos {
    read(ClockId::ThreadCPUTime)
}

pub fn process_cpu() -> Nanos {
    read(ClockId::ProcessCPUTime)
}

pub fn seconds(nanos: Nanos) -> f64 {
    nanos as f64 / SECOND as f64
}

/// At most a century, so that it can be added to a moment.
pub fn nanos(seconds: f64) -> Nanos {
    (seconds.min(3e9) * SECOND as f64) as Nanos
}

/// Zero if `then` is still to come.
pub fn age(then: Nanos, now: Nanos) -> u64 {
    now.saturating_sub(then).max(0) as u64
}

/// The moment at which something that is `age` old at `now` began.
pub fn birth(age: u64, now: Nanos) -> Nanos {
    now.saturating_sub_unsigned(age)
}
