//! Finds out whether CPU is why a pipeline is late, by doubling it and looking.

use crate::proposal::{Measured, saturated, utilisation};

/// One late interval may be a burst that has passed.
const LATE_BEFORE_A_TRIAL: u32 = 2;
/// Doubled limits that leave more of the latency than this have not helped.
const UNHELPED: f64 = 0.85;
/// After this many intervals the trial is made again.
const VERDICT_INTERVALS: u32 = 120;
/// A worker that uses less than this share of its limit needs no trial.
const IDLE: f64 = 0.02;
/// Less throttling than this cannot touch a twentieth of the events.
const UNTHROTTLED: f64 = 0.01;

#[derive(Clone, prost::Message)]
pub(super) struct CpuProbe {
    /// Late intervals in a row that no full worker explains.
    #[prost(uint32, tag = "1")]
    late: u32,
    /// While a trial runs: the latency before it, and the utilisation of the busiest worker.
    #[prost(double, optional, tag = "2")]
    trial_ms: Option<f64>,
    #[prost(double, tag = "4")]
    trial_utilisation: f64,
    #[prost(string, optional, tag = "3")]
    evidence: Option<String>,
}

pub(super) enum Verdict {
    None,
    Trial,
    NotCpu(String),
}

impl CpuProbe {
    /// Whether it has been late for too long to be a hiccup.
    pub fn has_lasted(&self) -> bool {
        self.late > LATE_BEFORE_A_TRIAL
    }

    /// Whether more CPU has been found not to help.
    pub fn has_verdict(&self) -> bool {
        self.evidence.is_some()
    }

    /// `recovering`: the interval worked off a backlog, which explains its latency.
    pub fn observe(&mut self, measured: &Measured, recovering: bool) -> Verdict {
        let workers = &measured.pipeline.workers;
        // The limits under a verdict are lean, so only a backlog shows that they are too lean.
        let starved = workers.iter().any(saturated)
            && (self.evidence.is_none()
                || measured.excess_events(measured.backlog_events()) > measured.pipeline.events_per_second);
        if !measured.late()
            || starved
            || (recovering && self.evidence.is_none())
            || self.late > VERDICT_INTERVALS
        {
            *self = CpuProbe::default();
            return Verdict::None;
        }
        self.late += 1;
        let p95_ms = measured.p95_ms().unwrap_or(f64::MAX);
        let busiest = workers.iter().map(utilisation).fold(0.0, f64::max);
        // A full node may not have granted the trial.
        let doubled = busiest <= 0.6 * self.trial_utilisation;
        let unhelped = self.trial_ms.take_if(|_| doubled).is_some_and(|before| p95_ms > UNHELPED * before);
        if unhelped || busiest < IDLE {
            self.evidence.get_or_insert_with(|| "it is no faster with CPU to spare".to_owned());
        } else if workers.iter().all(|worker| worker.throttled_share.is_some_and(|share| share < UNTHROTTLED))
        {
            self.evidence.get_or_insert_with(|| "no limit holds it back".to_owned());
        }
        match &self.evidence {
            Some(evidence) => Verdict::NotCpu(evidence.clone()),
            None if self.late < LATE_BEFORE_A_TRIAL => Verdict::None,
            None => {
                if self.trial_ms.is_none() {
                    (self.trial_ms, self.trial_utilisation) = (Some(p95_ms), busiest);
                }
                Verdict::Trial
            }
        }
    }
}
