//! Picks the next vector of limits to try, by a Gaussian process over the scores so far.

use std::ops::RangeInclusive;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use statrs::distribution::{Continuous, ContinuousCDF, Normal};
use weir_proto::v1::Acquisition;

use super::Trial;
use crate::proposal::gaussian_process::{GaussianProcess, climb, rational_quadratic};

const STEP_MILLICORES: u32 = 50;
/// Enough to meet every limit of one worker within the default bounds.
const CANDIDATES: usize = 1000;
/// The usual settings: the least gain that counts, and the width of the confidence bound.
const XI: f64 = 0.01;
const KAPPA: f64 = 1.96;
/// Amplitude, length scale, shape and noise, as powers of two.
const FIRST_GUESS: [i32; 4] = [0, -2, 0, -4];
const SEARCHED: [(i32, i32); 4] = [(-2, 3), (-6, 2), (-3, 3), (-8, 0)];

pub(super) fn next_trial(
    trials: &[Trial],
    slo_ms: f64,
    bounds: RangeInclusive<u32>,
    acquisition: Acquisition,
) -> Vec<u32> {
    let scores = standardised(trials.iter().map(|trial| trial.score(slo_ms)).collect());
    let span = f64::from((bounds.end() - bounds.start()).max(1));
    let kernel = |powers: [i32; 4], a: &[u32], b: &[u32]| {
        let [amplitude, length, shape, _] = powers.map(|power| 2f64.powi(power));
        let squares = a.iter().zip(b).map(|(a, b)| (f64::from(a.abs_diff(*b)) / span / length).powi(2));
        amplitude * amplitude * rational_quadratic(squares.sum(), shape)
    };
    let fit = |powers: [i32; 4]| {
        let noise = |a, b| if a == b { 4f64.powi(powers[3]) } else { 0.0 };
        GaussianProcess::fit(&scores, |a, b| {
            kernel(powers, &trials[a].millicores, &trials[b].millicores) + noise(a, b)
        })
    };
    let powers = climb(FIRST_GUESS, SEARCHED, |powers| Some(fit(powers)?.log_likelihood()));
    let process = fit(powers);
    let best = scores.iter().copied().fold(f64::INFINITY, f64::min);
    let worth = |limits: &Vec<u32>| {
        let covariance = |trial: usize| kernel(powers, &trials[trial].millicores, limits);
        let (mean, variance) = process.as_ref()?.predict(4f64.powi(powers[0]), covariance);
        Some(promise(acquisition, best, mean, variance.sqrt().max(1e-9)))
    };

    // Seeded by the trials, so that the same requests give the same limits.
    let mut random = ChaCha8Rng::seed_from_u64(
        trials.iter().fold(0, |seed: u64, trial| seed.rotate_left(13) ^ trial.total() as u64),
    );
    let workers = trials.first().map_or(0, |trial| trial.millicores.len());
    let mut limit =
        || bounds.start() + STEP_MILLICORES * random.random_range(0..=span as u32 / STEP_MILLICORES);
    let candidates = (0..CANDIDATES).map(|_| (0..workers).map(|_| limit()).collect::<Vec<u32>>());
    let untried = candidates.filter(|limits| trials.iter().all(|trial| trial.millicores != *limits));
    let chosen =
        untried.map(|limits| (worth(&limits).unwrap_or_default(), limits)).max_by(|a, b| a.0.total_cmp(&b.0));
    chosen.map(|(_, limits)| limits).unwrap_or_default()
}

fn standardised(scores: Vec<f64>) -> Vec<f64> {
    let mean = scores.iter().sum::<f64>() / scores.len() as f64;
    let variance = scores.iter().map(|score| (score - mean).powi(2)).sum::<f64>() / scores.len() as f64;
    scores.iter().map(|score| (score - mean) / variance.sqrt().max(1e-9)).collect()
}

/// Higher is better. Scores are minimised.
fn promise(acquisition: Acquisition, best: f64, mean: f64, deviation: f64) -> f64 {
    let (normal, gain) = (Normal::standard(), best - mean - XI);
    match acquisition {
        Acquisition::Unspecified | Acquisition::ExpectedImprovement => {
            gain * normal.cdf(gain / deviation) + deviation * normal.pdf(gain / deviation)
        }
        Acquisition::ProbabilityOfImprovement => normal.cdf(gain / deviation),
        Acquisition::LowerConfidenceBound => KAPPA * deviation - mean,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn acquisitions_have_their_textbook_values() {
        let all = [
            Acquisition::ExpectedImprovement,
            Acquisition::ProbabilityOfImprovement,
            Acquisition::LowerConfidenceBound,
        ];
        // The mean is one deviation better than the best so far.
        for (acquisition, expected) in all.into_iter().zip([2.0 * 1.083_315, 0.841_345, 4.92]) {
            assert!((promise(acquisition, 1.0 + XI, -1.0, 2.0) - expected).abs() < 1e-5, "{acquisition:?}");
        }
    }
}
