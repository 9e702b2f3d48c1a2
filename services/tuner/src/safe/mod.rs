//! The default strategy. CPU demand is measured and forecast; only the room that latency needs
//! above it is learned. Uncertainty in either counts against a low limit, so it edges outward
//! from what it has seen, and never has to be late to learn.

mod choice;
mod cpu_probe;
mod demand;
mod forecast;
mod latency;
mod loans;
mod model_view;
mod season;

use choice::{Choice, Chooser};
use cpu_probe::{CpuProbe, Verdict};
use demand::Demand;
use forecast::{Forecast, LoadForecast};
use latency::{Belief, Condition, Latency};
use loans::Loans;
use weir_proto::v1 as pb;

use crate::proposal::{Measured, Proposal, assigned, capacity::Claim, utilisation};

/// One late interval is worth this many intervals of the pipeline's usual CPU.
const PRICE_OF_LATENESS: f64 = 10.0;
/// Or of this much, for a pipeline so small that saving on it is worth little.
const LEAST_USUAL_MILLICORES: f64 = 300.0;
/// A loan doubles a limit for part of an interval, so one is worth this many intervals of the pipeline's demand.
const PRICE_OF_A_LOAN: f64 = 0.75;
const USUAL_INTERVALS: f64 = 300.0;
/// With nothing known of latency, waits are taken to be as if this much of the objective were gone.
const UNKNOWN_FLOOR: f64 = 0.5;
/// Low enough for most workloads to be on time again once the other cause has gone.
const UTILISATION_WHILE_NOT_CPU: f64 = 0.65;
/// Demand that has strayed by less than this has given no cause for room.
const FLAT: f64 = 0.005;
/// A backlog that is gone in this share of an interval does not reach its 95th percentile.
const UNNOTICED: f64 = 0.04;
/// A larger one makes the next interval late anyway, and is cleared in this share of it.
const CLEARING: f64 = 0.6;
/// A loan raises a limit by no more than its own mean, and this share. Load that has risen counts apart from that.
const MOST_FOR_A_LOAN: f64 = 0.25;

/// The room that loans have shown a need for fades by this share in each interval without one.
const ROOM_FADING: f64 = 0.03;

#[derive(Clone, prost::Message)]
pub(crate) struct Safe {
    #[prost(message, required, tag = "1")]
    demand: Demand,
    #[prost(message, required, tag = "2")]
    forecast: Forecast,
    #[prost(message, required, tag = "3")]
    latency: Latency,
    #[prost(message, required, tag = "4")]
    cpu_probe: CpuProbe,
    #[prost(double, tag = "5")]
    usual_millicores: f64,
    /// Each node maps to the millicores above its mean demand that its worker has needed for its bursts.
    #[prost(btree_map = "string, double", tag = "6")]
    rooms: std::collections::BTreeMap<String, f64>,
    #[prost(message, required, tag = "7")]
    loans: Loans,
}

impl Safe {
    /// Without `learns`, the queueing prior stands alone.
    pub fn propose(&mut self, measured: &Measured, learns: bool) -> Proposal {
        let workers = &measured.pipeline.workers;
        if workers.is_empty() {
            return Proposal::default();
        }
        if self.demand.has_moved(workers) {
            (self.latency, self.cpu_probe) = Default::default();
        }
        let inherited = measured.excess_events(self.demand.backlog_events.unwrap_or_default());
        let excess = measured.excess_events(measured.backlog_events());
        let demands = self.demand.measure(measured);
        let verdict = self.cpu_probe.observe(measured, excess < inherited / 2.0);
        if matches!(verdict, Verdict::NotCpu(_)) {
            if self.cpu_probe.has_lasted() {
                self.latency.forget();
            }
        } else if inherited == 0.0 && excess <= 0.01 * measured.pipeline.events_per_second * measured.seconds
        {
            self.sample_latency(measured, &demands, learns);
        }

        self.follow_demand(measured, &demands);

        self.loans.observe(measured, &demands, self.latency.least_ms().unwrap_or(self.floor_ms(measured)));

        let load_forecast = self.forecast.load_forecast(measured.seconds);
        let (chooser, price) = self.chooser(measured, &demands, &load_forecast, learns);
        let choice = chooser.choose(price);
        let claims =
            (0..workers.len()).map(|index| self.claim(measured, &choice, &verdict, index, demands[index]));
        let claims = claims.collect();
        Proposal {
            claims,
            demands,
            counts_on_loans: self.loans.are_counted_on,
            not_cpu: if let Verdict::NotCpu(evidence) = verdict { Some(evidence) } else { None },
        }
    }

    /// Returns what weighs limits, and the price of an interval in which they fall short.
    fn chooser<'a>(
        &self,
        measured: &'a Measured,
        demands: &[f64],
        load_forecast: &'a LoadForecast,
        learns: bool,
    ) -> (Chooser<'a>, f64) {
        if self.loans.are_counted_on {
            let edge = loans::utilisation_that_borrows(measured, self.floor_ms(measured));
            let chooser = Chooser::on_loans(measured, demands, load_forecast, edge);
            return (chooser, PRICE_OF_A_LOAN * load_forecast.millicores());
        }
        let belief = self.belief(measured, learns);
        let chooser =
            Chooser::new(measured, demands, load_forecast, |condition| belief.chance_late(condition));
        (chooser, PRICE_OF_LATENESS * self.usual_millicores.max(LEAST_USUAL_MILLICORES))
    }

    fn floor_ms(&self, measured: &Measured) -> f64 {
        let slo_ms = measured.pipeline.slo_p95_ms;
        self.latency.least_ms().map_or(UNKNOWN_FLOOR * slo_ms, |least| least.min(0.8 * slo_ms))
    }

    fn belief(&self, measured: &Measured, learns: bool) -> Belief {
        let (slo_ms, floor_ms) = (measured.pipeline.slo_p95_ms, self.floor_ms(measured));
        let posterior = learns.then(|| self.latency.posterior(slo_ms, self.forecast.intervals)).flatten();
        posterior.map_or(Belief::Prior { floor_ms, slo_ms }, Belief::Learned)
    }

    fn sample_latency(&mut self, measured: &Measured, demands: &[f64], learns: bool) {
        let pb::TunePipeline { workers, slo_p95_ms, .. } = measured.pipeline;
        // Latency that a loan kept down, or that overload drove up, says nothing of a utilisation.
        let typical = |worker: &pb::TuneWorker| {
            worker.lent_millicores() == 0.0 && (utilisation(worker) < 0.99 || !measured.late())
        };
        let Some(p95_ms) = measured.p95_ms().filter(|_| workers.iter().all(typical)) else {
            return;
        };
        let demand = demands.iter().sum();
        let condition =
            Condition::new(workers.iter().map(utilisation), measured.queueing_rate(demand), demand);
        if learns {
            self.latency.learn(condition, p95_ms, *slo_p95_ms, self.forecast.intervals);
        } else {
            self.latency.record(condition, p95_ms, self.forecast.intervals);
        }
    }

    fn follow_demand(&mut self, measured: &Measured, demands: &[f64]) {
        let mut known = std::mem::take(&mut self.rooms);
        for (worker, demand) in measured.pipeline.workers.iter().zip(demands) {
            let (limit, before) =
                (f64::from(assigned(worker)), known.remove(&worker.node).unwrap_or_default());
            // A loan that was counted on shows no need for room.
            let shown = (worker.lent_millicores() > 0.0 && !self.loans.are_counted_on)
                .then(|| limit + worker.lent_millicores().min(MOST_FOR_A_LOAN * limit) - demand);
            self.rooms.insert(worker.node.clone(), shown.unwrap_or((1.0 - ROOM_FADING) * before).max(0.0));
        }
        let total: f64 = demands.iter().sum();
        // Far more than could ever be granted is all the same, and must not be remembered for long.
        let total = total.min(2.0 * f64::from(*measured.bounds().end()) * demands.len() as f64);
        let end_time =
            measured.pipeline.end_time.map(|time| time.seconds as f64 + 1e-9 * f64::from(time.nanos));
        self.forecast.observe(total, measured.seconds, end_time);
        self.usual_millicores +=
            (total - self.usual_millicores) / USUAL_INTERVALS.min(self.forecast.intervals as f64);
    }

    fn claim(
        &self,
        measured: &Measured,
        choice: &Choice,
        verdict: &Verdict,
        index: usize,
        demand: f64,
    ) -> Claim {
        let worker = &measured.pipeline.workers[index];
        let (in_force, mut prudent) = (measured.limit(assigned(worker).into()), choice.limits[index]);
        prudent = prudent.max(measured.limit(demand + self.rooms.get(&worker.node).unwrap_or(&0.0)));
        if self.loans.are_counted_on {
            prudent = measured.limit(loans::stepped(in_force, prudent).into());
        }
        let peak = self.forecast.coming_peak(measured.seconds);
        let debt = self.demand.debt(measured, worker) / measured.seconds;
        let keeping_up = measured.limit(demand / UTILISATION_WHILE_NOT_CPU);
        // Where no limit looks likely to do, the least would be the cheapest way to be late.
        if choice.chance_late > 0.5 && !self.loans.are_counted_on && !matches!(verdict, Verdict::NotCpu(_)) {
            prudent = prudent.max(in_force).max(keeping_up);
        }
        let load_forecast = match verdict {
            Verdict::NotCpu(evidence) => {
                let aim = keeping_up.max(prudent);
                prudent = if in_force.abs_diff(aim) < aim / 10 { in_force } else { aim };
                format!("CPU is not why it is late: {evidence}")
            }
            Verdict::Trial => "it is late though not full, so twice the limit is tried".to_owned(),
            Verdict::None if let Some((peak, period)) = peak => {
                format!(
                    "a peak of {peak:.0}m in all is due, which comes every {}",
                    weir_model::units::show_duration(period)
                )
            }
            // The chance is that of an interval which starts with no backlog.
            Verdict::None if measured.late() || debt > 0.0 => {
                "it gets room for queueing and recent rises".to_owned()
            }
            Verdict::None
                if prudent > in_force
                    && !measured.late()
                    && debt == 0.0
                    && self.forecast.unrest < FLAT
                    && worker.lent_millicores() == 0.0 =>
            {
                prudent = in_force;
                "it is on time, and its demand is flat".to_owned()
            }
            Verdict::None if self.loans.are_counted_on => format!(
                "it gets room for usual rises, and {} has {:.0}m to lend it for larger ones",
                worker.node,
                worker.lendable_millicores()
            ),
            Verdict::None => {
                let chance = (1000.0 * (1.0 - choice.chance_late)).floor().min(999.0) / 10.0;
                format!("with room for queueing and recent rises it is on time with {chance:.1}% chance")
            }
        };
        let mut reason = format!("the load needs {demand:.0}m; {load_forecast}");
        let mut wanted = prudent.max(if matches!(verdict, Verdict::Trial) {
            measured.limit(2.0 * f64::from(in_force))
        } else {
            0
        });
        if debt > 0.0 && !matches!(verdict, Verdict::NotCpu(_)) {
            // What arrives while the backlog lasts is late too.
            let hidden = debt / (UNNOTICED * demand);
            let extra = if hidden < 0.6 { demand * hidden / (1.0 - hidden) } else { debt / CLEARING };
            wanted = wanted.max(measured.limit(f64::from(prudent) + extra));
            reason += "; more clears its backlog";
        }
        Claim {
            essential: measured.limit(demand * choice.essential_ratio).min(prudent),
            prudent,
            wanted,
            reason,
        }
    }
}
