//! A request's settings, checked and with their defaults.

use std::time::Duration;

use weir_model::Problems;
use weir_proto::v1::{self as pb, Algorithm};

const DEFAULT_ITERATIONS: u64 = 10_000;
const DEFAULT_AUTO_ITERATIONS_PER_OPERATOR: u64 = 100;
const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(60);
const LONGEST_TIME_LIMIT: Duration = Duration::from_secs(3600);
/// Rewards are differences of costs near 1, so little exploration goes a long way.
const DEFAULT_EXPLORATION: f64 = 0.005;
const DEFAULT_AUTO_EXPLORATION: f64 = 0.08;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub algorithm: Algorithm,
    pub iterations: u64,
    /// For the caller to enforce, through its [`ProgressReporter`].
    pub time_limit: Duration,
    pub seed: u64,
    pub exploration: f64,
    pub gamma: f64,
    pub lambda: f64,
    pub pareto: bool,
}

/// A search's only view of the world outside, and so of time.
pub trait ProgressReporter: Sync {
    /// How much of the time is gone. The search stops at 1.
    fn elapsed_share(&self) -> f64;

    /// Called with the cost of each feasible placement that is the best so far.
    fn improved(&self, _cost: f64) {}

    fn stopped(&self) -> bool {
        self.elapsed_share() >= 1.0
    }
}

impl<F: Fn() -> f64 + Sync> ProgressReporter for F {
    fn elapsed_share(&self) -> f64 {
        self()
    }
}

impl Options {
    pub fn new(request: &pb::PlanRequest, operators: usize) -> Result<Options, Problems> {
        let mut problems = Problems::default();
        let algorithm = match Algorithm::try_from(request.algorithm) {
            Ok(Algorithm::Unspecified) => Algorithm::Auto,
            known => known.unwrap_or_else(|_| {
                problems.add("algorithm", "this release does not have that algorithm", "leave it out");
                Algorithm::Auto
            }),
        };
        if request.iterations == Some(0) {
            problems.add("iterations", "the value is 0", "use a number above 0");
        }
        if request.pareto && matches!(algorithm, Algorithm::CloudOnly | Algorithm::Tcep) {
            problems.add("pareto", "a baseline has only one plan", "choose an algorithm that searches");
        }
        let time_limit =
            request.time_limit_seconds.map(|seconds| match Duration::try_from_secs_f64(seconds) {
                Ok(limit) if !limit.is_zero() && limit <= LONGEST_TIME_LIMIT => limit,
                _ => {
                    problems.add(
                        "time_limit_seconds",
                        "it must be above 0 and at most an hour",
                        "give a time in that range",
                    );
                    Duration::ZERO
                }
            });
        let anneals = matches!(algorithm, Algorithm::Auto | Algorithm::Annealing);
        let usual = if anneals { DEFAULT_AUTO_EXPLORATION } else { DEFAULT_EXPLORATION };
        let exploration = problems.non_negative("", "exploration", request.exploration.unwrap_or(usual));
        let [gamma, lambda] =
            [("gamma", request.gamma.unwrap_or(1.0)), ("lambda", request.lambda.unwrap_or(0.9))].map(
                |(name, rate)| {
                    if !(0.0..=1.0).contains(&rate) {
                        problems.add(name, format!("{rate} is not a rate"), "use a number from 0 to 1");
                    }
                    rate
                },
            );
        let by_size = if anneals { DEFAULT_AUTO_ITERATIONS_PER_OPERATOR * operators as u64 } else { 0 };
        let default_iterations = by_size.max(DEFAULT_ITERATIONS) * if request.pareto { 4 } else { 1 };
        problems.or(Options {
            algorithm,
            iterations: request.iterations.unwrap_or(time_limit.map_or(default_iterations, |_| u64::MAX)),
            time_limit: time_limit
                .unwrap_or(request.iterations.map_or(DEFAULT_TIME_LIMIT, |_| LONGEST_TIME_LIMIT)),
            seed: request.seed,
            exploration,
            gamma,
            lambda,
            pareto: request.pareto,
        })
    }
}
