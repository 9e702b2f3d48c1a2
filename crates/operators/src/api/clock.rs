//! Clocks. The monotonic one is the machine's, so an agent and its workers read the same time.

use std::{
    cell::Cell,
    sync::atomic::{AtomicI64, Ordering},
};

use rustix::time::{ClockId, clock_gettime};

/// This is a moment on the monotonic clock, or a length of time.
pub type Nanos = i64;

pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000_000_000;

static CHARGED_TO_PROCESS: AtomicI64 = AtomicI64::new(0);
thread_local!(static CHARGED_TO_THREAD: Cell<Nanos> = const { Cell::new(0) });

thread_local!(static SIMULATED_MILLIS: Cell<Option<i64>> = const { Cell::new(None) });

fn read(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    time.tv_sec * SECOND + time.tv_nsec as Nanos
}

pub fn now() -> Nanos {
    read(ClockId::Monotonic)
}

/// Returns the time of day in Unix milliseconds.
pub fn wall_millis() -> i64 {
    SIMULATED_MILLIS.get().unwrap_or_else(|| jiff::Timestamp::now().as_millisecond())
}

/// Sets the time of day for the operators that run on this thread, or gives them the real one again.
pub fn simulate(millis: Option<i64>) {
    SIMULATED_MILLIS.set(millis);
}

pub fn thread_cpu() -> Nanos {
    read(ClockId::ThreadCPUTime) + CHARGED_TO_THREAD.get()
}

pub fn process_cpu() -> Nanos {
    read(ClockId::ProcessCPUTime) + CHARGED_TO_PROCESS.load(Ordering::Relaxed)
}

/// Counts CPU time that another process spent for this thread as the thread's own.
pub fn charge(cpu: Nanos) {
    CHARGED_TO_THREAD.set(CHARGED_TO_THREAD.get() + cpu);
    CHARGED_TO_PROCESS.fetch_add(cpu, Ordering::Relaxed);
}

pub fn seconds(nanos: Nanos) -> f64 {
    nanos as f64 / SECOND as f64
}

/// Converts seconds, capped at about a century so that the result can be added to a moment.
pub fn nanos(seconds: f64) -> Nanos {
    (seconds.min(3e9) * SECOND as f64) as Nanos
}

/// Returns the time since `then`, or zero if `then` is still to come.
pub fn age(then: Nanos, now: Nanos) -> u64 {
    now.saturating_sub(then).max(0) as u64
}

/// Returns the moment at which something that is `age` old at `now` began.
pub fn birth(age: u64, now: Nanos) -> Nanos {
    now.saturating_sub_unsigned(age)
}
