//! Decides whether a pipeline's limits may leave rare rises to loans.
//!
//! Where a node has CPU to lend, a limit that falls short costs a loan and not a late interval,
//! so far less room is worth reserving.

use weir_model::pipeline::lending::DANGER;

use crate::proposal::Measured;

/// A loan needs this long to come, since the kernel may stop the worker for a period before it can ask.
const REACTION_MS: f64 = 150.0;
/// This many late intervals are forgiven, and one more for each so many intervals that pass.
const LATE_BUDGET: (f64, f64) = (2.0, 200.0);
/// How much the record of rescues fades with each loan.
const FADING: f64 = 0.99;
/// Before any loan, it is as if this many had come too late, of so many.
const PRIOR: (f64, f64) = (0.5, 10.0);

/// A limit that is this close to its demand would follow every flicker, so it changes by this share, and these millicores, at least.
const LEAST_STEP: (f64, u32) = (0.05, 4);

/// Loans are no longer rare once they come in this share of the intervals, of which the last so many count.
const FREQUENT: (f64, f64) = (0.25, 30.0);
/// They are then not counted on for this many intervals, and for twice as many each time, up to the second.
const PAUSE: (u32, u32) = (30, 7680);
const PAUSE_HALVING: u32 = 200;

#[derive(Clone, prost::Message)]
pub(super) struct Loans {
    /// The limits that were last proposed count on loans.
    #[prost(bool, tag = "1")]
    pub are_counted_on: bool,
    /// This is how much of the budget of late intervals has been spent.
    #[prost(double, tag = "2")]
    spent: f64,
    /// These count the intervals that needed a loan, and those of them that were late all the same.
    #[prost(double, tag = "3")]
    needed: f64,
    #[prost(double, tag = "4")]
    failed: f64,
    /// This share of recent intervals has needed a loan.
    #[prost(double, tag = "5")]
    frequency: f64,
    /// These are the intervals that are left of a pause, and the length of the last one.
    #[prost(uint32, tag = "6")]
    paused_for: u32,
    #[prost(uint32, tag = "7")]
    last_pause: u32,
    /// This many intervals have counted on loans and needed none, since the pause was last halved.
    #[prost(uint32, tag = "8")]
    worked_for: u32,
}

impl Loans {
    /// `floor_ms` is the latency that the pipeline has with CPU to spare.
    pub fn observe(&mut self, measured: &Measured, demands: &[f64], floor_ms: f64) {
        let workers = &measured.pipeline.workers;
        let late = f64::from(u8::from(self.are_counted_on && measured.late()));
        self.spent = (self.spent + late - 1.0 / LATE_BUDGET.1).max(0.0);
        let is_needed =
            self.are_counted_on && (measured.late() || workers.iter().any(|own| own.lent_millicores() > 0.0));
        if is_needed {
            (self.needed, self.failed) = (FADING * self.needed + 1.0, FADING * self.failed + late);
        }
        self.frequency += (f64::from(u8::from(is_needed)) - self.frequency) / FREQUENT.1;
        self.paused_for = self.paused_for.saturating_sub(1);
        // The pause shrinks again while loans work, or a long-lived pipeline would end at the longest.
        self.worked_for += u32::from(self.are_counted_on && !is_needed);
        if self.worked_for >= PAUSE_HALVING {
            (self.last_pause, self.worked_for) = (self.last_pause / 2, 0);
        }
        if self.frequency > FREQUENT.0 {
            self.last_pause = self.last_pause.saturating_mul(2).clamp(PAUSE.0, PAUSE.1);
            (self.paused_for, self.frequency) = (self.last_pause, 0.0);
        }
        let slo_ms = measured.pipeline.slo_p95_ms;
        let most = f64::from(*measured.bounds().end());
        let can_double = workers.iter().zip(demands).all(|(worker, demand)| {
            worker.lendable_millicores.is_some_and(|lendable| lendable >= *demand) && 2.0 * demand <= most
        });
        self.are_counted_on = can_double
            && slo_ms - floor_ms.max(DANGER * slo_ms) >= REACTION_MS
            && self.spent <= LATE_BUDGET.0 - 1.0
            && self.paused_for == 0
            && !measured.late();
    }

    /// Returns the chance that an interval which needs a loan is late all the same.
    pub fn chance_to_fail(&self) -> f64 {
        (self.failed + PRIOR.0) / (self.needed + PRIOR.1)
    }
}

/// Rounds a small raise up to a step, and drops a small cut.
pub(super) fn stepped(in_force: u32, wanted: u32) -> u32 {
    let step = ((LEAST_STEP.0 * f64::from(in_force)) as u32).max(LEAST_STEP.1);
    match wanted.abs_diff(in_force) < step {
        true if wanted > in_force => in_force.saturating_add(step),
        true => in_force,
        false => wanted,
    }
}

/// Returns the utilisation beyond which an interval's backlog grows old enough to need a loan.
pub(super) fn utilisation_that_borrows(measured: &Measured, floor_ms: f64) -> f64 {
    let slack_seconds = (DANGER * measured.pipeline.slo_p95_ms - floor_ms).max(0.0) / 1e3;
    1.0 + slack_seconds / measured.seconds
}
