//! Finds how busy one pipeline's workers can be while it meets its objective.
//!
//! CPU demand is measured. What must be learned is latency as a function of utilisation (demand
//! over limit) and load. A Gaussian process models how its logarithm departs from a queueing
//! curve, and the choice is the highest utilisation that is likely to be on time. Uncertainty
//! counts against a choice, so the optimiser edges outward from what it has seen.

use std::collections::VecDeque;

use statrs::distribution::{ContinuousCDF, Normal};
use weir_model::pipeline::millicore_bounds;
use weir_proto::v1 as pb;

use crate::gaussian_process::{GaussianProcess, Point};

/// Fitting is cubic in this, and old samples describe old costs.
const MOST_SAMPLES: usize = 48;
const UTILISATIONS: [f64; 11] = [0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5, 0.45, 0.4, 0.35];
/// For when no utilisation is predicted to help, or no latency was measured.
const FALLBACK_UTILISATION: f64 = 0.6;
const CONFIDENCE: f64 = 0.95;
/// Standard deviations of log latency: between utilisations, and between intervals at the same one.
const SIGNAL: f64 = 0.5;
const NOISE: f64 = 0.1;
/// A worker this close to its limit was held back by it.
const SATURATED: f64 = 0.9;
/// A starved worker's cost per event is a poor guide to a far higher rate.
const LARGEST_GROWTH: f64 = 8.0;
const STEP_MILLICORES: f64 = 50.0;

#[derive(Default)]
pub(crate) struct Optimiser {
    samples: VecDeque<Sample>,
    backlog_events: f64,
}

struct Sample {
    utilisation: f64,
    load: f64,
    p95_ms: f64,
}

pub(crate) struct Proposal {
    /// In the order of the pipeline's workers.
    pub millicores: Vec<u32>,
    pub reasons: Vec<String>,
}

fn point(utilisation: f64, load: f64) -> Point {
    [utilisation / 0.25, load.max(1e-3).ln() / 1.5]
}

impl Optimiser {
    pub fn propose(&mut self, pipeline: &pb::TunePipeline, interval_seconds: f64) -> Proposal {
        let backlog: f64 = pipeline.workers.iter().map(|worker| worker.backlog_events).sum();
        let inherited = std::mem::replace(&mut self.backlog_events, backlog);
        let offered = pipeline.events_per_second;
        let processed =
            pipeline.processed_per_second.unwrap_or(offered - (backlog - inherited) / interval_seconds);
        // What is in flight at any moment is no backlog.
        let normal_backlog = offered * pipeline.slo_p95_ms / 1e3;
        let to_serve = offered + (backlog - normal_backlog).max(0.0) / interval_seconds;
        let growth = if to_serve > 0.0 { (to_serve / processed.max(0.0)).min(LARGEST_GROWTH) } else { 1.0 };

        let p95_ms = pipeline.p95_ms.filter(|p95| *p95 > 0.0);
        let busiest = pipeline.workers.iter().map(utilisation).fold(0.0, f64::max);
        // Latency that came from a backlog says nothing about this utilisation.
        if let Some(p95_ms) = p95_ms.filter(|_| backlog.max(inherited) <= normal_backlog) {
            self.samples.push_back(Sample { utilisation: busiest, load: offered, p95_ms });
            self.samples.drain(..self.samples.len().saturating_sub(MOST_SAMPLES));
        }
        let (target, why) = self.choose(offered, pipeline.slo_p95_ms);

        let behind = backlog > normal_backlog || p95_ms.is_some_and(|p95| p95 > pipeline.slo_p95_ms);
        let bounds = millicore_bounds(pipeline.min_millicores, pipeline.max_millicores);
        let limit = |worker: &pb::TuneWorker| {
            let demand = worker.used_millicores * growth;
            let mut wanted = demand / target;
            if behind && utilisation(worker) >= SATURATED {
                wanted = wanted.max(1.5 * f64::from(worker.limit_millicores));
            }
            let millicores = ((wanted / STEP_MILLICORES).ceil() * STEP_MILLICORES) as u32;
            let millicores = millicores.clamp(*bounds.start(), *bounds.end());
            (millicores, format!("the load needs {demand:.0}m; {why}"))
        };
        let (millicores, reasons) = pipeline.workers.iter().map(limit).unzip();
        Proposal { millicores, reasons }
    }

    fn choose(&self, load: f64, slo_ms: f64) -> (f64, String) {
        let fallback = |why: &str| {
            (FALLBACK_UTILISATION, format!("{why}, so it aims at {:.0}% busy", FALLBACK_UTILISATION * 100.0))
        };
        let Some(floor_ms) = self.samples.iter().map(|sample| sample.p95_ms).reduce(f64::min) else {
            return fallback("no latency is known yet");
        };
        // Waiting grows as in a single queue, from nothing to the whole objective at 95% busy.
        let prior = |utilisation: f64| {
            let utilisation = utilisation.min(0.95);
            (floor_ms + slo_ms * 0.055 * utilisation.powi(2) / (1.0 - utilisation)).ln()
        };
        let residual = |sample: &Sample| {
            (point(sample.utilisation, sample.load), sample.p95_ms.ln() - prior(sample.utilisation))
        };
        let residuals: Vec<_> = self.samples.iter().map(residual).collect();
        let Some(process) = GaussianProcess::fit(&residuals, SIGNAL, NOISE) else {
            return fallback("the latency model could not be fitted");
        };
        let forecasts = UTILISATIONS.map(|utilisation| {
            let (mean, deviation) = process.predict(&point(utilisation, load));
            let log_p95 = prior(utilisation) + mean;
            (
                utilisation,
                log_p95.exp(),
                Normal::standard().cdf((slo_ms.ln() - log_p95) / deviation.hypot(NOISE)),
            )
        });
        let safe = forecasts.iter().find(|(_, _, on_time)| *on_time >= CONFIDENCE);
        let likeliest =
            forecasts.iter().max_by(|a, b| a.2.total_cmp(&b.2)).filter(|(_, _, on_time)| *on_time >= 0.1);
        match safe.or(likeliest) {
            Some(&(utilisation, p95_ms, on_time)) => {
                let (busy, chance) = (utilisation * 100.0, (on_time * 100.0).floor().min(99.0));
                (
                    utilisation,
                    format!(
                        "at {busy:.0}% busy, p95 should be {p95_ms:.0} ms and on time with {chance}% chance"
                    ),
                )
            }
            None => fallback("more CPU is not expected to make it on time"),
        }
    }
}

fn utilisation(worker: &pb::TuneWorker) -> f64 {
    (worker.used_millicores / f64::from(worker.limit_millicores.max(1))).min(1.0)
}
