//! The search tree. Its leaves are amounts of downtime, and each keeps its best placement.
//!
//! Downtime is a maximum: the first long move pays for all the others, and no single move would
//! ever be worth it. So a leaf treats its allowance as paid. UCT halves the range of allowances
//! to find where rollouts are best spent, and every leaf takes what helps it from every rollout.

use weir_model::scenario::fleet::NodeIndex;

use super::{
    NOISE, Quality, in_parallel,
    incremental_cost::IncrementalCost,
    precomputed::{Precomputed, Region},
    rollout::Outcome,
};

use crate::Options;
use weir_proto::v1::Algorithm;

/// A power of two. With the ratio, the allowances span a hundredfold, and the last is 0.
const LEAVES: usize = 64;
const RATIO: f64 = 0.93;
const MIXING_REACH: usize = 4;

#[derive(Clone)]
pub(super) struct Leaf {
    pub allowance: f64,
    pub placement: Vec<NodeIndex>,
    pub standing: Quality,
}

pub(super) struct SearchTree<'a> {
    precomputed: &'a Precomputed<'a>,
    pub leaves: Vec<Leaf>,
    /// Of the tree's states, as a binary heap from index 1.
    visits: Vec<f64>,
    downtime_unit: f64,
    first_cost: f64,
    /// This is a share of the gain found so far.
    exploration: f64,
}

impl<'a> SearchTree<'a> {
    pub fn new(precomputed: &'a Precomputed<'a>, start: &[NodeIndex], options: &Options) -> Self {
        let scenario = precomputed.scenario;
        let (standing, downtime_unit) = (
            Quality::of(&mut IncrementalCost::new(scenario, start), precomputed),
            scenario.unit_costs().downtime,
        );
        // A few targets for each operator give the scale of its pauses.
        let (nodes, stride) = (scenario.fleet.nodes.len(), scenario.fleet.nodes.len().div_ceil(16));
        let pauses = precomputed.movable.iter().flat_map(|&operator| {
            (operator % stride..nodes).step_by(stride).map(move |node| scenario.pause_seconds(operator, node))
        });
        let longest = pauses.filter(|pause| pause.is_finite()).fold(0.0, f64::max);
        // No pause is worth more than the whole cost.
        let worthwhile = if standing.strain < 0.5 { standing.cost / downtime_unit } else { f64::INFINITY };
        let highest = longest.min(worthwhile).min(scenario.pause_budget_seconds.unwrap_or(f64::INFINITY));
        let count = if downtime_unit > 0.0 && highest > 0.0 && options.algorithm != Algorithm::Annealing {
            LEAVES
        } else {
            1
        };
        let leaf = |index: usize| {
            let allowance = if index + 1 == count { 0.0 } else { highest * RATIO.powi(index as i32) };
            Leaf { allowance, placement: start.to_vec(), standing }
        };
        SearchTree {
            precomputed,
            leaves: (0..count).map(leaf).collect(),
            visits: vec![0.0; 2 * count],
            downtime_unit,
            first_cost: standing.cost,
            exploration: options.exploration,
        }
    }

    fn energy(&self, leaf: &Leaf) -> f64 {
        leaf.standing.energy(leaf.allowance, self.downtime_unit)
    }

    fn least_energy(&self, leaves: std::ops::Range<usize>) -> f64 {
        self.leaves[leaves].iter().map(|leaf| self.energy(leaf)).fold(f64::INFINITY, f64::min)
    }

    /// The leaf for the next rollout. A branch is worth its best leaf, not its mean.
    pub fn select(&mut self) -> usize {
        let (mut state, mut range) = (1, 0..self.leaves.len());
        let least = self.least_energy(range.clone());
        // Until something gains, all allowances are in doubt alike.
        let scale = Some((self.first_cost - least).abs())
            .filter(|gain| *gain > 0.05 * self.first_cost)
            .unwrap_or(self.first_cost.max(NOISE));
        while range.len() > 1 {
            self.visits[state] += 1.0;
            let middle = range.start + range.len() / 2;
            let bound = |child: usize, leaves| {
                let bonus = (2.0 * self.visits[state].ln().max(1.0) / self.visits[child]).sqrt();
                (least - self.least_energy(leaves)) / scale + self.exploration * bonus
            };
            let (upper, lower) = (range.start..middle, middle..range.end);
            let go_up = bound(2 * state, upper.clone()) >= bound(2 * state + 1, lower.clone());
            (state, range) = if go_up { (2 * state, upper) } else { (2 * state + 1, lower) };
        }
        self.visits[state] += 1.0;
        range.start
    }

    /// Each leaf takes from each rollout its whole placement, or the regions that help it.
    pub fn back_up(&mut self, finished: &[(usize, Outcome)], cores: usize) {
        let (precomputed, unit) = (self.precomputed, self.downtime_unit);
        let improve = |index: usize| {
            let mut leaf = self.leaves[index].clone();
            for (from, Outcome { placement, standing, regions }) in finished {
                // Mixing is not free, and far leaves have little to learn from this one.
                let mixed = (regions.len() > 1 && index.abs_diff(*from) <= MIXING_REACH)
                    .then(|| mix(precomputed, &leaf, placement, regions));
                for (placement, standing) in mixed
                    .iter()
                    .map(|(placement, standing)| (placement, standing))
                    .chain([(placement, standing)])
                {
                    if standing.energy(leaf.allowance, unit) < self.energy(&leaf) - NOISE {
                        (leaf.placement, leaf.standing) = (placement.clone(), *standing);
                    }
                }
            }
            Some(leaf)
        };
        let mixing = finished.iter().any(|(_, outcome)| outcome.regions.len() > 1);
        self.leaves = in_parallel(self.leaves.len(), if mixing { cores } else { 1 }, improve);
    }

    /// By the true cost, in which no downtime is paid for.
    pub fn best(&self) -> &Leaf {
        let cost = |leaf: &&Leaf| leaf.standing.energy(0.0, self.downtime_unit);
        self.leaves.iter().min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or(&self.leaves[0])
    }
}

fn mix(
    precomputed: &Precomputed,
    leaf: &Leaf,
    other: &[NodeIndex],
    regions: &[Region],
) -> (Vec<NodeIndex>, Quality) {
    let mut costs = IncrementalCost::new(precomputed.scenario, &leaf.placement);
    for region in regions {
        let differing =
            region.operators.iter().filter(|&&operator| costs.placement[operator] != other[operator]);
        let changes: Vec<_> = differing.map(|&operator| (operator, other[operator])).collect();
        let energy = |costs: &mut IncrementalCost| {
            Quality::of_region(costs, region).energy(leaf.allowance, costs.units.downtime)
        };
        let before = energy(&mut costs);
        costs.apply(&changes);
        if energy(&mut costs) >= before - NOISE {
            costs.undo();
        }
    }
    let standing = Quality::of(&mut costs, precomputed);
    (costs.placement, standing)
}
