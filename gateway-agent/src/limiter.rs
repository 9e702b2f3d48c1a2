//! One worker's CPU limit: it sets what is assigned and lent, and keeps account of what was in force.

use weir_model::pipeline::LEAST_MILLICORES;
use weir_operators::api::clock::{self, Nanos};
use weir_proto::{v1 as pb, worker::Limit};

use crate::cpu::Group;

#[derive(Default)]
pub struct Limiter {
    group: Option<Group>,
    asked: Option<(u32, u32)>,
    in_force: Limit,
    /// These are the nanoseconds since the last sample, and their products with the limit and with the loan.
    sums: [f64; 3],
    summed_at: Option<Nanos>,
    /// These are the kernel's counts of throttled seconds at the last sample and at the last check.
    sampled_throttling: f64,
    seen_throttling: f64,
    start_throttling: f64,
}

impl Limiter {
    pub fn new(group: Option<Group>) -> Limiter {
        Limiter { group, ..Limiter::default() }
    }

    pub fn is_at(&self, assigned: u32, lent: u32) -> bool {
        self.asked == Some((assigned, lent))
    }

    /// Sets the limit, and returns what the worker is to be told.
    pub fn set(&mut self, assigned: u32, lent: u32, status: &mut pb::WorkerStatus) -> Limit {
        self.asked = Some((assigned, lent));
        let millicores = assigned.max(LEAST_MILLICORES).saturating_add(lent);
        let _entered = tracing::info_span!("agent.set_limit", millicores, lent).entered();
        self.sum_up(clock::now());
        let outcome = self.group.as_ref().map(|group| group.limit(Some(millicores)));
        let read_back = outcome.as_ref().and_then(|outcome| *outcome.as_ref().ok()?);
        let is_new_loan = lent > 0 && self.in_force.lent_millicores == 0;
        let millicores = read_back.unwrap_or(millicores);
        self.in_force =
            Limit { millicores, lent_millicores: lent.min(millicores), enforced: read_back.is_some() };
        (status.limit_millicores, status.lent_millicores) = (millicores, lent);
        status.loans = status.loans.saturating_add(is_new_loan.into());
        if let Some(outcome) = &outcome {
            status.error = outcome
                .as_ref()
                .err()
                .map(|error| format!("it throttles itself: {error:#}"))
                .unwrap_or_default();
        }
        self.in_force
    }

    pub fn limits_memory(&self) -> bool {
        self.group.as_ref().is_some_and(Group::has_memory)
    }

    pub fn limit_memory(&self, bytes: u64) {
        if let Some(Err(error)) =
            self.group.as_ref().filter(|group| group.has_memory()).map(|group| group.limit_memory(bytes))
        {
            tracing::warn!("a worker's memory is not limited: {error:#}");
        }
    }

    /// Kills the programs that a killed worker has left in its cgroup.
    pub fn end_stragglers(&self) {
        self.group.iter().for_each(Group::kill_all);
    }

    pub fn lift(&self) {
        self.group.iter().for_each(|group| drop(group.limit(None)));
    }

    /// Returns whether the kernel has throttled the worker since the last check or sample.
    pub fn was_throttled(&mut self) -> bool {
        let throttling =
            self.group.as_ref().and_then(Group::throttled_seconds).unwrap_or(self.seen_throttling);
        std::mem::replace(&mut self.seen_throttling, throttling) < throttling
    }

    /// Works like [`Limiter::was_throttled`], without taking the news from its callers.
    pub fn was_throttled_at_start(&mut self) -> bool {
        let throttling =
            self.group.as_ref().and_then(Group::throttled_seconds).unwrap_or(self.start_throttling);
        std::mem::replace(&mut self.start_throttling, throttling) < throttling
    }

    fn sum_up(&mut self, now: Nanos) {
        let elapsed = self.summed_at.replace(now).map_or(0.0, |then| (now - then) as f64);
        let rates = [1.0, self.in_force.millicores.into(), self.in_force.lent_millicores.into()];
        self.sums.iter_mut().zip(rates).for_each(|(sum, rate)| *sum += rate * elapsed);
    }

    /// Adds to a sample what only the agent knows: the kernel's throttling, the limit and the loan.
    pub fn complete(&mut self, sample: &mut pb::WorkerSample) {
        self.was_throttled();
        sample.throttled_seconds += (self.seen_throttling
            - std::mem::replace(&mut self.sampled_throttling, self.seen_throttling))
        .max(0.0);
        self.sum_up(clock::now());
        let [elapsed, granted, lent] = std::mem::take(&mut self.sums);
        [sample.granted_cpu_seconds, sample.lent_cpu_seconds] =
            [granted, lent].map(|sum| sum / elapsed.max(1.0) / 1000.0 * sample.seconds);
        sample.limit_millicores = self.in_force.millicores;
    }
}
