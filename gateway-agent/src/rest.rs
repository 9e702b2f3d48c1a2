//! Answers for a worker that is at rest, so that an idle pipeline is not woken just to say that it is idle.

use weir_operators::api::clock::{self, Nanos};
use weir_proto::v1 as pb;

#[derive(Default)]
pub struct Rest {
    /// The worker has said that this sample holds until further notice. It was last repeated at this time.
    standing: Option<(pb::WorkerSample, Nanos)>,
    /// The worker's next sample covers this much time that has been reported already.
    repeated_seconds: f64,
    /// The worker was last told of this share of the node's memory.
    memory_share_bytes: u64,
}

impl Rest {
    /// Takes a sample from the worker, and removes from it the time that repeats have covered.
    pub fn on_sample(&mut self, sample: &mut pb::WorkerSample, is_at_rest: bool, now: Nanos) {
        let (repeated, whole) = (std::mem::take(&mut self.repeated_seconds), sample.seconds);
        if repeated > 0.0 {
            let remaining = |seconds: f64| (seconds - repeated).max(1e-3);
            sample.seconds = remaining(whole);
            sample.operators.iter_mut().for_each(|operator| operator.seconds = remaining(operator.seconds));
            // The operators worked only after the rest, but keep-alives were spread over all of it.
            let worked: f64 = sample.operators.iter().map(|operator| operator.cpu_seconds).sum();
            sample.cpu_seconds = worked + (sample.cpu_seconds - worked).max(0.0) * sample.seconds / whole;
        }
        self.standing = is_at_rest.then(|| (sample.clone(), now));
    }

    pub fn end(&mut self) {
        self.standing = None;
    }

    /// Returns the sample that the worker would give, or `None` if it has to be asked.
    pub fn repeat(
        &mut self,
        memory_share_bytes: u64,
        is_asleep: impl FnOnce() -> bool,
        now: Nanos,
    ) -> Option<pb::WorkerSample> {
        let is_same_share = memory_share_bytes.abs_diff(self.memory_share_bytes) <= memory_share_bytes / 16;
        let Some((sample, since)) = self.standing.as_mut().filter(|_| is_same_share && is_asleep()) else {
            (self.standing, self.memory_share_bytes) = (None, memory_share_bytes);
            return None;
        };
        let seconds = clock::seconds((now - std::mem::replace(since, now)).max(1));
        self.repeated_seconds += seconds;
        (sample.seconds, sample.cpu_seconds, sample.throttled_seconds) = (seconds, 0.0, 0.0);
        sample.operators.iter_mut().for_each(|operator| operator.seconds = seconds);
        Some(sample.clone())
    }
}

/// Returns whether a process is waiting for input. One that is stopped or frozen must not pass for idle.
pub fn is_asleep(pid: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    status.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('S'))
}

#[cfg(test)]
mod tests {
    use clock::SECOND;

    use super::*;

    fn sample(seconds: f64, cpu_seconds: f64, worked: f64) -> pb::WorkerSample {
        let operators = vec![pb::OperatorSample { seconds, cpu_seconds: worked, ..Default::default() }];
        pb::WorkerSample { seconds, cpu_seconds, operators, ..Default::default() }
    }

    fn resting() -> Rest {
        let mut rest = Rest::default();
        assert_eq!(rest.repeat(1600, || true, 0), None);
        rest.on_sample(&mut sample(5.0, 0.25, 0.0), true, 0);
        rest
    }

    #[test]
    fn each_second_is_reported_once() {
        let mut rest = resting();
        assert_eq!(rest.repeat(1600, || true, 5 * SECOND), Some(sample(5.0, 0.0, 0.0)));
        assert_eq!(rest.repeat(1650, || true, 15 * SECOND), Some(sample(10.0, 0.0, 0.0)));
        rest.end();
        assert_eq!(rest.repeat(1600, || true, 20 * SECOND), None);
        let mut awake = sample(20.0, 3.0, 2.0);
        rest.on_sample(&mut awake, false, 20 * SECOND);
        assert_eq!(awake, sample(5.0, 2.25, 2.0));
    }

    #[test]
    fn a_worker_is_asked_if_it_is_frozen_or_its_memory_has_to_change() {
        assert_eq!(resting().repeat(1600, || false, SECOND), None);
        assert_eq!(resting().repeat(1400, || true, SECOND), None);
    }
}
