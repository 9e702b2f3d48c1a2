//! A worker's own account of its CPU limit: a token bucket, like the kernel's.
//!
//! Where no cgroup enforces the limit, this does. Where one does, it stops a worker for the rest of
//! a period, urgent events and all; so with priorities, other work stops here just short of that.

use std::collections::BTreeMap;

use weir_model::pipeline::{
    lending::STRAIN_REPORT_SECONDS,
    priority::{Ration, SHORT_OF_THE_QUOTA},
};
use weir_operators::api::clock::{self, MILLISECOND, Nanos};
use weir_proto::worker::{Limit, Strain};

/// A bucket holds the CPU time that its limit grants in this long.
const PERIOD: Nanos = 100 * MILLISECOND;
/// Waking costs CPU too, so no wait is shorter than this.
const SHORTEST_WAIT: Nanos = 5 * MILLISECOND;

#[derive(Default)]
pub struct Throttle {
    limit: Limit,
    reserves: bool,
    /// These are the nanoseconds of CPU that are left, with the loan and without it.
    balance: f64,
    own_balance: f64,
    /// These are the clock and the process's CPU time when the balances were last updated.
    settled: (Nanos, Nanos),
    held_back: Nanos,
    /// This is the strain that is not yet reported, and the earliest time to report it.
    strain: Option<Strain>,
    tell_at: Nanos,
    overdrawn: bool,
    /// For each operator, this lists the senders whose less urgent events it has yet to handle.
    behind: BTreeMap<String, Vec<String>>,
}

impl Throttle {
    pub fn set(&mut self, limit: Limit, now: Nanos, cpu: Nanos) {
        self.settle(now, cpu);
        self.limit = limit;
    }

    /// Sets whether to keep CPU in reserve for urgent events.
    pub fn reserve(&mut self, reserves: bool, now: Nanos, cpu: Nanos) {
        self.settle(now, cpu);
        self.reserves = reserves;
    }

    fn paces(&self) -> bool {
        self.limit.millicores > 0 && (self.reserves || !self.limit.enforced)
    }

    fn cores(&self) -> f64 {
        f64::from(self.limit.millicores) / 1000.0 * if self.limit.enforced { SHORT_OF_THE_QUOTA } else { 1.0 }
    }

    fn settle(&mut self, now: Nanos, cpu: Nanos) {
        let (elapsed, used) = ((now - self.settled.0).max(0), cpu - self.settled.1);
        self.settled = (now.max(self.settled.0), cpu);
        // Urgent work may overdraw. Where the kernel enforces the limit, debt is capped at one bucket.
        let refill = |balance: f64, cores: f64, forgives: bool| {
            let depth = PERIOD as f64 * cores;
            (balance + elapsed as f64 * cores - used as f64)
                .clamp(if forgives { -depth } else { f64::MIN }, depth)
        };
        let own_cores = f64::from(self.limit.millicores - self.limit.lent_millicores) / 1000.0;
        self.own_balance =
            if self.limit.lent_millicores > 0 { refill(self.own_balance, own_cores, true) } else { 0.0 };
        if self.paces() {
            self.held_back += elapsed.min((-self.balance / self.cores()).max(0.0) as Nanos);
            self.balance = refill(self.balance, self.cores(), self.limit.enforced);
            self.overdrawn |= self.balance < 0.0;
        }
    }

    pub fn set_behind<'a>(&mut self, operator: &str, senders: impl Iterator<Item = &'a str>) {
        let senders: Vec<String> = senders.take_while(|_| self.reserves).map(str::to_owned).collect();
        if senders.is_empty() {
            self.behind.remove(operator);
        } else {
            self.behind.insert(operator.to_owned(), senders);
        }
    }

    /// Scarce CPU goes to finishing events. The first operators wake most often, and would
    /// otherwise spend it on events that then wait, or are shed.
    fn gives_way(&self, operator: &str) -> bool {
        self.balance < PERIOD as f64 * self.cores() / 2.0
            && self.behind.values().flatten().any(|sender| sender == operator)
    }

    /// Returns what an operator may do now and, if it is restricted, when to ask again.
    pub fn ration(
        &mut self,
        operator: &str,
        now: Nanos,
        cpu: impl FnOnce() -> Nanos,
    ) -> (Ration, Option<Nanos>) {
        if self.paces() || self.limit.lent_millicores > 0 {
            self.settle(now, cpu());
        }
        if !self.paces() || (self.balance >= 0.0 && !self.gives_way(operator)) {
            return (Ration::All, None);
        }
        let debt = (-self.balance / self.cores()) as Nanos;
        let urgent = self.reserves && (self.limit.enforced || debt < PERIOD);
        let wait = if self.reserves && !urgent { debt - PERIOD } else { debt };
        (if urgent { Ration::Urgent } else { Ration::Nothing }, Some(now + wait.clamp(SHORTEST_WAIT, PERIOD)))
    }

    /// Returns the strain to report to the agent now, if any.
    pub fn strain(&mut self, now: Nanos, endangered: bool) -> Option<Strain> {
        let borrowing = self.own_balance < 0.0;
        if endangered || borrowing {
            let strain = self.strain.get_or_insert_default();
            strain.endangered |= endangered;
            strain.borrowing |= borrowing;
        }
        if now < self.tell_at {
            return None;
        }
        let (strain, held_back) = (self.strain.take(), std::mem::take(&mut self.overdrawn));
        self.tell_at = now + clock::nanos(STRAIN_REPORT_SECONDS);
        strain.map(|strain| Strain { held_back, ..strain })
    }

    pub fn take_held_back(&mut self) -> Nanos {
        std::mem::take(&mut self.held_back)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_bucket_stops_all_work_or_all_but_the_urgent() {
        let after = |enforced, reserves, used_millis: Nanos| {
            let mut throttle = Throttle::default();
            throttle.reserve(reserves, 0, 0);
            throttle.set(Limit { millicores: 100, lent_millicores: 0, enforced }, 0, 0);
            throttle.ration("a", PERIOD, || used_millis * MILLISECOND).0
        };
        let rations = |enforced, reserves| [5, 15, 25].map(|used| after(enforced, reserves, used));
        assert_eq!(rations(true, false), [Ration::All; 3]);
        assert_eq!(rations(true, true), [Ration::All, Ration::Urgent, Ration::Urgent]);
        assert_eq!(rations(false, false), [Ration::All, Ration::Nothing, Ration::Nothing]);
        assert_eq!(rations(false, true), [Ration::All, Ration::Urgent, Ration::Nothing]);
    }

    #[test]
    fn scarce_cpu_goes_downstream_first_and_is_never_left_unused() {
        let mut throttle = Throttle::default();
        throttle.reserve(true, 0, 0);
        throttle.set(Limit { millicores: 100, lent_millicores: 0, enforced: true }, 0, 0);
        throttle.set_behind("b", ["a"].into_iter());
        let mut rations = |now| ["a", "b"].map(|operator| throttle.ration(operator, now, || 0).0);
        assert_eq!(rations(PERIOD / 10), [Ration::Urgent, Ration::All]);
        assert_eq!(rations(PERIOD), [Ration::All; 2]);
    }

    #[test]
    fn a_loan_is_asked_to_stay_only_while_it_is_used() {
        let mut throttle = Throttle::default();
        throttle.set(Limit { millicores: 500, lent_millicores: 400, enforced: true }, 0, 0);
        let mut cpu = 0;
        let told = [(1, 30), (2, 30), (3, 1), (4, 1)].map(|(period, used)| {
            cpu += used * MILLISECOND;
            throttle.ration("a", period * PERIOD, || cpu);
            // Behind a slow link, events are endangered whatever the CPU.
            throttle.strain(period * PERIOD, true).is_some_and(|strain| strain.borrowing)
        });
        assert_eq!(told, [true, true, true, false]);
    }
}
