//! Weighs CPU against the chance of a late interval.

use std::ops::RangeInclusive;

use super::{forecast::LoadForecast, latency::Condition};
use crate::proposal::{Measured, assigned};

/// The latency model is asked about utilisations from 2% to 99.4%, this far apart in log odds, and
/// up to eight times closer where its answer changes by more than `COARSEST`.
const STEP: f64 = 0.45;
const STEPS: RangeInclusive<i32> = -9..=11;
const HALVINGS: usize = 3;
const COARSEST: f64 = 0.03;
/// Limits are tried this factor apart.
const FINENESS: f64 = 1.01;
/// Limits in force are kept if they cost at most this much more than the best, so that they settle.
const INERTIA: f64 = 0.025;
/// Limits that count on loans still have this much over the demand, so that a backlog drains.
const LEAST_RATIO_ON_LOANS: f64 = 1.08;

pub(super) struct Choice {
    /// Limit over demand: the least that is likely to do if demand stays as it is, and the chosen.
    pub essential_ratio: f64,
    /// For each worker.
    pub limits: Vec<u32>,
    pub chance_late: f64,
}

pub(super) struct Chooser<'a> {
    measured: &'a Measured<'a>,
    load_forecast: &'a LoadForecast,
    /// Each worker's part of the demand.
    shares: Vec<f64>,
    /// The distribution of the utilisation at which it turns late: rising values, each with its chance.
    edges: Vec<(f64, f64)>,
    /// No total below this multiple of the demand is chosen.
    least_ratio: f64,
}

/// With the busiest worker at this utilisation.
pub(super) fn condition_at(measured: &Measured, demands: &[f64], busy: f64) -> Condition {
    let (total, least) = (demands.iter().sum(), f64::from(*measured.bounds().start()));
    let busiest = demands.iter().copied().fold(0.0, f64::max);
    // A smaller worker may be held above its share by the least limit.
    let of_worker = |demand: &f64| if *demand == busiest { busy } else { busy.min(demand / least) };
    Condition::new(demands.iter().map(of_worker), measured.queueing_rate(total), total)
}

fn shares(demands: &[f64]) -> Vec<f64> {
    let total: f64 = demands.iter().sum();
    let share = |demand: &f64| if total > 0.0 { demand / total } else { 1.0 / demands.len() as f64 };
    demands.iter().map(share).collect()
}

impl<'a> Chooser<'a> {
    pub fn new(
        measured: &'a Measured,
        demands: &[f64],
        load_forecast: &'a LoadForecast,
        chance_late: impl Fn(&Condition) -> f64,
    ) -> Chooser<'a> {
        let ask = |busy: f64| (busy, chance_late(&condition_at(measured, demands, busy)));
        let mut curve: Vec<(f64, f64)> =
            STEPS.map(|step| ask(1.0 / (1.0 + (-STEP * f64::from(step)).exp()))).collect();
        for _ in 0..HALVINGS {
            let steep = curve.windows(2).filter(|pair| pair[1].1 - pair[0].1 > COARSEST && pair[0].1 < 0.5);
            let between: Vec<_> = steep.map(|pair| ask(pair[0].0.midpoint(pair[1].0))).collect();
            curve.extend(between);
            curve.sort_by(|a, b| a.0.total_cmp(&b.0));
        }
        curve.push((1.0, 1.0));
        // More CPU is never worse, whatever the model makes of utilisations that it has not seen.
        let safest =
            curve.iter().fold((0.0, 1.0), |safest, point| if point.1 < safest.1 { *point } else { safest });
        let (mut edges, mut below) = (Vec::new(), (0.0, 0.0));
        for (busy, chance) in curve {
            let chance = if busy < safest.0 { safest.1 } else { chance.max(below.1) };
            edges.push(((busy + below.0) / 2.0, chance - below.1));
            below = (busy, chance);
        }
        edges.retain(|(_, chance)| *chance > 1e-5);
        Chooser { measured, load_forecast, shares: shares(demands), edges, least_ratio: 1.0 }
    }

    /// Here a miss is a loan, which is needed beyond the utilisation `edge`.
    pub fn on_loans(
        measured: &'a Measured,
        demands: &[f64],
        load_forecast: &'a LoadForecast,
        edge: f64,
    ) -> Chooser<'a> {
        let edges = vec![(edge, 1.0)];
        Chooser { measured, load_forecast, shares: shares(demands), edges, least_ratio: LEAST_RATIO_ON_LOANS }
    }

    /// The expected cost of these limits, and their chance of being late.
    pub fn weigh(&self, limits: &[u32], price: f64) -> (f64, f64) {
        let carried = limits.iter().zip(&self.shares).map(|(limit, share)| f64::from(*limit) / share);
        let carried = carried.fold(f64::INFINITY, f64::min);
        let chance: f64 = self
            .edges
            .iter()
            .map(|(busy, chance)| chance * self.load_forecast.chance_above(carried * busy))
            .sum();
        (limits.iter().copied().map(f64::from).sum::<f64>() + price * chance, chance)
    }

    /// `price` is that of one late interval, in millicores for an interval.
    pub fn choose(&self, price: f64) -> Choice {
        let demand = self.load_forecast.millicores().max(1.0);
        let limits_for = |total: f64| {
            self.shares.iter().map(|share| self.measured.limit(share * total)).collect::<Vec<_>>()
        };
        let largest_share = self.shares.iter().copied().fold(0.0, f64::max);
        let mut total =
            (self.least_ratio * demand).max(f64::from(*self.measured.bounds().start()) / largest_share);
        let (mut best, mut least) = (limits_for(total), (f64::INFINITY, 1.0));
        // No more is worth trying once the CPU alone costs more than the best so far.
        while total < least.0 {
            let limits = limits_for(total);
            let weighed = self.weigh(&limits, price);
            if weighed.0 < least.0 {
                (best, least) = (limits, weighed);
            }
            total *= FINENESS;
        }
        let in_force: Vec<u32> = self
            .measured
            .pipeline
            .workers
            .iter()
            .map(|worker| self.measured.limit(assigned(worker).into()))
            .collect();
        let unchanged = self.weigh(&in_force, price);
        let keeps_up = in_force.iter().copied().map(f64::from).sum::<f64>() >= demand;
        let stays = keeps_up && unchanged.0 <= least.0 * (1.0 + INERTIA);
        let (limits, chance_late) = if stays { (in_force, unchanged.1) } else { (best, least.1) };

        let mut chance = 0.0;
        let median = self.edges.iter().find(|(_, more)| {
            chance += more;
            chance >= 0.5
        });
        Choice { essential_ratio: median.map_or(1.0, |(busy, _)| busy.recip().max(1.0)), limits, chance_late }
    }
}
