//! The chance of being late at a given utilisation and load.
//!
//! The prior is a queue, whose wait grows with the odds of finding a worker busy. A Gaussian
//! process learns a floor under that wait and a factor on it, which varies smoothly with
//! utilisation, load and the cost of an event. Latencies here are shares of the objective.

use crate::proposal::gaussian_process::{GaussianProcess, climb, rational_quadratic};

/// The 95th percentile of an exponential wait, in means.
const TAIL: f64 = 3.0;
/// Arrivals bunch, so waits do not shrink without end as the rate grows.
const BUNCHING_SECONDS: f64 = 0.001;
const BUSIEST: f64 = 0.995;
/// Below these odds, all utilisations are alike.
const IDLE_ODDS: f64 = 0.05;
/// Fitting is cubic in the samples. A cell keeps only its newest, so that rare conditions are remembered.
const MOST_SAMPLES: usize = 40;
const SAMPLES_PER_CELL: usize = 3;
/// In pressure, and in the logarithm of load.
const CELL: [f64; 2] = [0.3, 0.5];
/// In the logarithms of load and of cost.
const LENGTHS: [f64; 2] = [1.0, 0.5];
/// How far latency may wander in an interval, which is how old samples lose their weight.
const WANDER: f64 = 0.0002;
const LATEST_KEPT: f64 = 4.0;
/// The factor's deviation, its length scale in pressure, and the noise, as powers of two.
const FIRST_GUESS: [i32; 3] = [1, 0, -4];
/// Far worse queues than the prior's look like noise from the first guess, so a climb starts here too.
const STEEP_GUESS: [i32; 3] = [6, 0, -5];
const SEARCHED: [(i32, i32); 3] = [(-2, 9), (-2, 2), (-6, -2)];
const REFIT_INTERVALS: u64 = 8;
/// In deviations. Two such errors in a row, in one direction, mean that the workload has changed.
const SURPRISE: f64 = 4.0;

/// Where a pipeline runs.
#[derive(Clone, Copy, prost::Message)]
pub(super) struct Condition {
    /// Summed over its workers: busy time over idle time.
    #[prost(double, tag = "1")]
    odds: f64,
    #[prost(double, tag = "2")]
    events_per_second: f64,
    #[prost(double, tag = "3")]
    demand_millicores: f64,
}

#[derive(Clone, prost::Message)]
struct Sample {
    #[prost(message, required, tag = "1")]
    condition: Condition,
    #[prost(double, tag = "2")]
    p95_ms: f64,
    #[prost(uint64, tag = "3")]
    interval: u64,
}

#[derive(Clone, prost::Message)]
pub(super) struct Latency {
    /// Oldest first.
    #[prost(message, repeated, tag = "1")]
    samples: Vec<Sample>,
    #[prost(sint32, repeated, tag = "2")]
    powers: Vec<i32>,
    /// The last sample's error, in deviations.
    #[prost(double, tag = "3")]
    surprise: f64,
}

/// A condition as the kernel sees it.
#[derive(Clone, Copy)]
struct Point {
    wait: f64,
    pressure: f64,
    log_load: f64,
    log_cost: f64,
}

impl Condition {
    pub fn new(
        utilisations: impl Iterator<Item = f64>,
        events_per_second: f64,
        demand_millicores: f64,
    ) -> Condition {
        let odds = utilisations.map(|busy| busy.min(BUSIEST)).map(|busy| busy / (1.0 - busy)).sum();
        Condition { odds, events_per_second: events_per_second.max(1e-3), demand_millicores }
    }

    /// It rises by about ln 2 whenever the prior's wait doubles.
    fn pressure(&self) -> f64 {
        (self.odds + IDLE_ODDS).ln()
    }

    fn point(&self, slo_ms: f64) -> Point {
        Point {
            wait: self.odds * (TAIL / self.events_per_second + BUNCHING_SECONDS) * 1e3 / slo_ms,
            pressure: self.pressure(),
            log_load: self.events_per_second.ln(),
            log_cost: (self.demand_millicores.max(1.0) / self.events_per_second).ln(),
        }
    }

    fn cell(&self) -> [i64; 2] {
        [self.pressure() / CELL[0], self.events_per_second.ln() / CELL[1]]
            .map(|position| position.floor() as i64)
    }

    pub fn is_busier_than(&self, other: &Condition) -> bool {
        self.odds > other.odds
    }
}

fn noise(powers: [i32; 3], latency: f64) -> f64 {
    2f64.powi(powers[2]) * (latency.clamp(0.0, 1.5) + 0.1)
}

pub(super) enum Belief {
    /// The queue alone, on top of a floor.
    Prior {
        floor_ms: f64,
        slo_ms: f64,
    },
    Learned(Posterior),
}

impl Belief {
    /// The mean and the standard deviation, noise included.
    fn expect(&self, condition: &Condition) -> (f64, f64) {
        let ((mean, variance), powers) = match self {
            Belief::Prior { floor_ms, slo_ms } => {
                ((floor_ms / slo_ms + condition.point(*slo_ms).wait, 0.0), FIRST_GUESS)
            }
            Belief::Learned(posterior) => (posterior.predict(condition), posterior.powers),
        };
        (mean, (variance + noise(powers, mean).powi(2)).sqrt())
    }

    /// The same, in milliseconds.
    pub fn latency_ms(&self, condition: &Condition) -> (f64, f64) {
        let (Belief::Prior { slo_ms, .. } | Belief::Learned(Posterior { slo_ms, .. })) = self;
        let (mean, deviation) = self.expect(condition);
        (mean * slo_ms, deviation * slo_ms)
    }

    pub fn chance_late(&self, condition: &Condition) -> f64 {
        let (mean, deviation) = self.expect(condition);
        // A logistic curve, since latencies have heavier tails than a normal one.
        let chance = 1.0 / (1.0 + (2.0 * (1.0 - mean) / deviation).exp());
        match self {
            Belief::Prior { .. } => chance,
            // No model foresees a cliff, so ground that is far from every sample is doubted anyway.
            Belief::Learned(posterior) => {
                chance.max((0.1 * (condition.pressure() - posterior.trusted)).clamp(0.0, 1.0))
            }
        }
    }
}

fn kernel(powers: [i32; 3], a: &Point, b: &Point) -> f64 {
    let distance = ((a.pressure - b.pressure) / 2f64.powi(powers[1])).powi(2)
        + ((a.log_load - b.log_load) / LENGTHS[0]).powi(2)
        + ((a.log_cost - b.log_cost) / LENGTHS[1]).powi(2);
    1.0 + a.wait * b.wait * 4f64.powi(powers[0]) * (1.0 + 0.25 * rational_quadratic(distance, 1.0))
}

pub(super) struct Posterior {
    process: GaussianProcess,
    points: Vec<Point>,
    powers: [i32; 3],
    slo_ms: f64,
    /// The pressure up to which what was seen vouches for the model.
    trusted: f64,
}

impl Latency {
    pub fn forget(&mut self) {
        *self = Latency::default();
    }

    /// With the p95 of each.
    pub fn seen(&self) -> impl Iterator<Item = (Condition, f64)> {
        self.samples.iter().map(|sample| (sample.condition, sample.p95_ms))
    }

    pub fn least_ms(&self) -> Option<f64> {
        self.samples.iter().map(|sample| sample.p95_ms).reduce(f64::min)
    }

    fn powers(&self) -> [i32; 3] {
        self.powers.as_slice().try_into().unwrap_or(FIRST_GUESS)
    }

    pub fn record(&mut self, condition: Condition, p95_ms: f64, interval: u64) {
        // What was slower under less pressure had another cause, such as a cold start, that has passed.
        let refuted = |old: &Sample| {
            let (then, now) = (old.condition.point(1.0), condition.point(1.0));
            old.p95_ms > 2.0 * p95_ms && then.wait < now.wait && then.pressure + CELL[0] < now.pressure
        };
        self.samples.retain(|old| !refuted(old));
        self.samples.push(Sample { condition, p95_ms, interval });
        let cells: Vec<_> = self.samples.iter().map(|sample| sample.condition.cell()).collect();
        let crowd = |index: &usize| cells.iter().filter(|cell| **cell == cells[*index]).count();
        let oldest_of_fullest = (0..cells.len()).rev().max_by_key(crowd);
        if let Some(index) =
            oldest_of_fullest.filter(|index| crowd(index) > SAMPLES_PER_CELL || cells.len() > MOST_SAMPLES)
        {
            self.samples.remove(index);
        }
    }

    /// Records a sample, and fits the hyperparameters again now and then.
    pub fn learn(&mut self, condition: Condition, p95_ms: f64, slo_ms: f64, interval: u64) {
        let surprise =
            self.posterior(slo_ms, interval).map_or(0.0, |before| before.surprise(&condition, p95_ms));
        let changed = surprise * std::mem::replace(&mut self.surprise, surprise) > 0.0;
        if changed {
            self.samples.drain(..self.samples.len().saturating_sub(1));
            (self.powers, self.surprise) = (Vec::new(), 0.0);
        }
        self.record(condition, p95_ms, interval);
        if surprise != 0.0
            || p95_ms > slo_ms
            || self.samples.len() < MOST_SAMPLES / 4
            || interval.is_multiple_of(REFIT_INTERVALS)
        {
            let score = |powers: [i32; 3]| {
                let departure: i32 =
                    powers.iter().zip(FIRST_GUESS).map(|(power, guess)| (power - guess).abs()).sum();
                Some(self.fit(powers, slo_ms, interval)?.0.log_likelihood() - 0.3 * f64::from(departure))
            };
            let starts = [self.powers()]
                .into_iter()
                .chain((surprise != 0.0 || p95_ms > slo_ms).then_some(STEEP_GUESS));
            let fits = starts
                .map(|start| climb(start, SEARCHED, score))
                .filter_map(|powers| Some((score(powers)?, powers)));
            self.powers =
                fits.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(FIRST_GUESS, |(_, powers)| powers).into();
        }
    }

    fn fit(&self, powers: [i32; 3], slo_ms: f64, interval: u64) -> Option<(GaussianProcess, Vec<Point>)> {
        let points: Vec<Point> = self.samples.iter().map(|sample| sample.condition.point(slo_ms)).collect();
        let latency = |index: usize| (self.samples[index].p95_ms / slo_ms).min(LATEST_KEPT);
        let departures: Vec<f64> =
            (0..points.len()).map(|index| latency(index) - points[index].wait).collect();
        let own_variance = |index: usize| {
            let age = interval.saturating_sub(self.samples[index].interval) as f64;
            noise(powers, latency(index)).powi(2) + (WANDER * age).powi(2)
        };
        let covariance =
            |a, b| kernel(powers, &points[a], &points[b]) + if a == b { own_variance(a) } else { 0.0 };
        Some((GaussianProcess::fit(&departures, covariance)?, points))
    }

    /// `None` without samples.
    pub fn posterior(&self, slo_ms: f64, interval: u64) -> Option<Posterior> {
        // Even if all of a sample's latency were queueing, it could bear this much more pressure.
        let vouched = |sample: &Sample| {
            sample.condition.pressure() + (0.9 * slo_ms / sample.p95_ms).ln().clamp(0.25, 1.8)
        };
        let trusted = self.samples.iter().map(vouched).reduce(f64::max)?;
        let (process, points) = self.fit(self.powers(), slo_ms, interval)?;
        Some(Posterior { process, points, powers: self.powers(), slo_ms, trusted })
    }
}

impl Posterior {
    fn predict(&self, condition: &Condition) -> (f64, f64) {
        let point = condition.point(self.slo_ms);
        let covariance = |sample: usize| kernel(self.powers, &self.points[sample], &point);
        let (departure, variance) = self.process.predict(kernel(self.powers, &point, &point), covariance);
        (point.wait + departure, variance)
    }

    /// In deviations; 0 for an error that is ordinary, or too small to matter.
    fn surprise(&self, condition: &Condition, p95_ms: f64) -> f64 {
        let (mean, variance) = self.predict(condition);
        let error = (p95_ms / self.slo_ms).min(LATEST_KEPT) - mean.min(LATEST_KEPT);
        let deviations = error / (variance + noise(self.powers, mean).powi(2)).sqrt();
        if deviations.abs() > SURPRISE && error.abs() > 0.15 { deviations } else { 0.0 }
    }
}
