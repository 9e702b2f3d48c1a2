//! The default strategy. CPU demand is measured and forecast; only the room that latency needs
//! above it is learned. Uncertainty in either counts against a low limit, so it edges outward
//! from what it has seen, and never has to be late to learn.

mod choice;
mod cpu_probe;
mod demand;
mod forecast;
mod latency;
mod model_view;

use choice::{Choice, Chooser};
use cpu_probe::{CpuProbe, Verdict};
use demand::Demand;
use forecast::Forecast;
use latency::{Belief, Condition, Latency};
use weir_proto::v1 as pb;

use crate::proposal::{Measured, Proposal, assigned, capacity::Claim, utilisation};

/// One late interval is worth this many intervals of the pipeline's usual CPU.
const PRICE_OF_LATENESS: f64 = 10.0;
/// Or of this much, for a pipeline so small that saving on it is worth little.
const LEAST_USUAL_MILLICORES: f64 = 300.0;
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

        let (load_forecast, belief) = (self.forecast.load_forecast(), self.belief(measured, learns));
        let chooser =
            Chooser::new(measured, &demands, &load_forecast, |condition| belief.chance_late(condition));
        let choice = chooser.choose(self.price_of_lateness());
        let claims =
            (0..workers.len()).map(|index| self.claim(measured, &choice, &verdict, index, demands[index]));
        let claims = claims.collect();
        Proposal {
            claims,
            demands,
            not_cpu: if let Verdict::NotCpu(evidence) = verdict { Some(evidence) } else { None },
        }
    }

    fn belief(&self, measured: &Measured, learns: bool) -> Belief {
        let slo_ms = measured.pipeline.slo_p95_ms;
        let floor_ms =
            self.latency.least_ms().map_or(UNKNOWN_FLOOR * slo_ms, |least| least.min(0.8 * slo_ms));
        let posterior = learns.then(|| self.latency.posterior(slo_ms, self.forecast.intervals)).flatten();
        posterior.map_or(Belief::Prior { floor_ms, slo_ms }, Belief::Learned)
    }

    fn price_of_lateness(&self) -> f64 {
        PRICE_OF_LATENESS * self.usual_millicores.max(LEAST_USUAL_MILLICORES)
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
        // A worker that needed a loan wanted all of its own limit at some moment, whatever its mean.
        let peak = |(worker, demand): (&pb::TuneWorker, &f64)| {
            demand.max(if worker.lent_millicores() > 0.0 { assigned(worker).into() } else { 0.0 })
        };
        let total: f64 = measured.pipeline.workers.iter().zip(demands).map(peak).sum();
        // Far more than could ever be granted is all the same, and must not be remembered for long.
        let total = total.min(2.0 * f64::from(*measured.bounds().end()) * demands.len() as f64);
        self.forecast.observe(total);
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
        let debt = self.demand.debt(measured, worker) / measured.seconds;
        let keeping_up = measured.limit(demand / UTILISATION_WHILE_NOT_CPU);
        // Where no limit looks likely to do, the least would be the cheapest way to be late.
        if choice.chance_late > 0.5 && !matches!(verdict, Verdict::NotCpu(_)) {
            prudent = prudent.max(in_force).max(keeping_up);
        }
        let load_forecast = match verdict {
            Verdict::NotCpu(evidence) => {
                let aim = keeping_up.max(prudent);
                prudent = if in_force.abs_diff(aim) < aim / 10 { in_force } else { aim };
                format!("CPU is not why it is late: {evidence}")
            }
            Verdict::Trial => "it is late though not full, so twice the limit is tried".to_owned(),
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
