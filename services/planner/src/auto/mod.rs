//! The default search: UCT over how much downtime to allow, with annealing as its rollouts.
//!
//! Rollouts run in rounds, each with a random stream of its own, and are backed up in order. So
//! the answer depends on the seed and the iterations, and not on the cores or their timing.

mod incremental_cost;
mod precomputed;
mod rollout;
mod search_tree;

use std::sync::{
    OnceLock,
    atomic::{AtomicUsize, Ordering},
};

use incremental_cost::IncrementalCost;
use precomputed::{Precomputed, Region};
use rand::SeedableRng;
use rollout::Rollout;
use search_tree::SearchTree;
use weir_model::scenario::{Placement, Scenario, cost::Evaluator};

use crate::search::{
    choices::{self, Score},
    options::{Options, ProgressReporter},
};

type Random = rand_chacha::ChaCha8Rng;

/// About the work of one episode of the published searches.
const PROPOSALS_PER_ITERATION: u64 = 100;
/// Early rounds are few and short, for a quick first answer. Later ones can use more cores.
const FIRST_EFFORT: u64 = 16;
const MOST_EFFORT: u64 = 128;
const MOST_ROLLOUTS_PER_ROUND: usize = 64;
/// A gain below this is rounding.
const NOISE: f64 = 1e-10;
/// Far above any cost, so that feasibility comes first.
const STRAIN_PENALTY: f64 = 1e3;

/// How good a placement is, before its downtime is priced.
#[derive(Clone, Copy)]
struct Quality {
    cost: f64,
    strain: f64,
    downtime: f64,
}

impl Quality {
    fn of(costs: &mut IncrementalCost, precomputed: &Precomputed) -> Quality {
        let downtime = costs.longest_pause(0..costs.placement.len());
        Quality {
            cost: costs.total.cost,
            strain: costs.total.strain + costs.ceiling_strain(&precomputed.watched),
            downtime,
        }
    }

    /// With only the region's own pauses and ceilings.
    fn of_region(costs: &mut IncrementalCost, region: &Region) -> Quality {
        let downtime = if costs.units.downtime > 0.0 {
            costs.longest_pause(region.operators.iter().copied())
        } else {
            0.0
        };
        Quality {
            cost: costs.total.cost,
            strain: costs.total.strain + costs.ceiling_strain(&region.watched),
            downtime,
        }
    }

    fn energy(self, allowance: f64, downtime_unit: f64) -> f64 {
        // Any real strain is at least 1. The rest is rounding.
        let strain = if self.strain < 0.5 { 0.0 } else { self.strain };
        self.cost + downtime_unit * self.downtime.max(allowance) + STRAIN_PENALTY * strain
    }
}

/// The best placement found, and the iterations done.
pub(crate) fn search(
    scenario: &Scenario,
    options: &Options,
    watcher: &dyn ProgressReporter,
) -> (Placement, u64) {
    let (precomputed, start) = (Precomputed::new(scenario), choices::start(scenario));
    let mut evaluator = Evaluator::new(scenario);
    let mut best = (Score { breaches: usize::MAX, cost: 0.0 }, Vec::new());
    // The full model has the last word on every answer.
    let mut offer = |nodes: &[usize]| {
        let placement = choices::deployed(nodes);
        let score = Score::of(&mut evaluator, &placement);
        if score < best.0 {
            best = (score, placement);
            if score.breaches == 0 {
                watcher.improved(score.cost);
            }
        }
    };
    offer(&start);
    let mut tree = SearchTree::new(&precomputed, &start, options);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let (mut iterations, mut rollouts) = (0, 0);
    for round in (0..).take_while(|_| !precomputed.movable.is_empty()) {
        let effort = (FIRST_EFFORT << (round / 2).min(8)).min(MOST_EFFORT);
        let each = (effort * precomputed.movable.len() as u64).div_ceil(PROPOSALS_PER_ITERATION);
        let wanted = (4 + round / 4 * 4).min(MOST_ROLLOUTS_PER_ROUND);
        let affordable = (options.iterations.saturating_sub(iterations) / each).max(u64::from(round == 0));
        let leaves: Vec<usize> = (0..affordable.min(wanted as u64)).map(|_| tree.select()).collect();
        let roll_out = |index: usize| {
            let (leaf, mut random) = (&tree.leaves[leaves[index]], Random::seed_from_u64(options.seed));
            random.set_stream(rollouts + index as u64);
            let costs = IncrementalCost::new(scenario, &leaf.placement);
            Rollout {
                precomputed: &precomputed,
                costs,
                random,
                allowance: leaf.allowance,
                proposals_per_operator: effort,
            }
            .run(watcher)
        };
        let finished: Vec<_> =
            leaves.iter().copied().zip(in_parallel(leaves.len(), cores, roll_out)).collect();
        tree.back_up(&finished, cores);
        offer(&tree.best().placement);
        (iterations, rollouts) =
            (iterations + each * finished.len() as u64, rollouts + finished.len() as u64);
        if finished.len() < wanted {
            break;
        }
    }
    (best.1, iterations)
}

/// The results of the jobs, in order, up to the first that was stopped.
fn in_parallel<T: Send + Sync>(jobs: usize, cores: usize, job: impl Fn(usize) -> Option<T> + Sync) -> Vec<T> {
    let (results, next): (Vec<OnceLock<T>>, _) =
        ((0..jobs).map(|_| OnceLock::new()).collect(), AtomicUsize::new(0));
    let work = || {
        let claims =
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&index| index < jobs);
        claims
            .map_while(|index| Some((index, job(index)?)))
            .for_each(|(index, result)| _ = results[index].set(result));
    };
    std::thread::scope(|scope| {
        // With fewer threads than asked for, the others do more.
        (1..cores.min(jobs)).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
        work();
    });
    results.into_iter().map_while(OnceLock::into_inner).collect()
}

/// Tells cheaply which moves are plainly worth keeping, so that only the others need the full model.
pub(crate) struct MoveFilter<'a>(IncrementalCost<'a>);

impl<'a> MoveFilter<'a> {
    pub fn new(scenario: &'a Scenario, placement: &Placement) -> Self {
        MoveFilter(IncrementalCost::new(
            scenario,
            &placement.iter().map(|node| node.unwrap_or_default()).collect::<Vec<_>>(),
        ))
    }

    /// False if sending the group home would surely be worse.
    pub fn may_go_home(&mut self, group: &[usize]) -> bool {
        let cost = |costs: &IncrementalCost| {
            costs.total.cost + costs.units.downtime * costs.longest_pause(0..costs.placement.len())
        };
        let (before, strained) = (cost(&self.0), self.0.total.strain > 0.5);
        self.send_home(group);
        let after = cost(&self.0);
        self.0.undo();
        strained || after <= before + NOISE
    }

    pub fn send_home(&mut self, group: &[usize]) {
        let home = |&operator: &usize| Some((operator, self.0.scenario.current[operator]?));
        self.0.apply(&group.iter().filter_map(home).collect::<Vec<_>>());
    }
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::tests::random_scenario;

    #[test]
    fn incremental_and_full_evaluation_agree() {
        let mut feasible = 0;
        for seed in 0..200 {
            let (scenario, mut random) =
                (Scenario::new(&random_scenario(seed, 9, 6)).unwrap(), Random::seed_from_u64(seed));
            let (precomputed, mut costs) =
                (Precomputed::new(&scenario), IncrementalCost::new(&scenario, &choices::start(&scenario)));
            for _ in 0..200 {
                let first = random.random_range(0..8);
                let changes = [first, first + 1].map(|operator| (operator, random.random_range(0..6)));
                costs.apply(&changes[..random.random_range(1..=2)]);
                if random.random_bool(0.3) {
                    costs.undo();
                }
                let (standing, full) = (
                    Quality::of(&mut costs, &precomputed),
                    scenario.evaluate(&choices::deployed(&costs.placement)),
                );
                assert_eq!(standing.strain < 0.5, full.feasible, "seed {seed}");
                match full.cost {
                    Some(cost) => assert!(
                        (standing.energy(0.0, costs.units.downtime) - cost).abs() < 1e-9,
                        "seed {seed}"
                    ),
                    None => costs = IncrementalCost::new(&scenario, &choices::start(&scenario)),
                }
                feasible += usize::from(full.feasible);
            }
        }
        assert!(feasible > 2000, "{feasible}");
    }

    #[test]
    fn results_do_not_depend_on_the_number_of_cores() {
        for cores in [1, 2, 7] {
            assert_eq!(in_parallel(9, cores, |index| (index != 5).then_some(index)), [0, 1, 2, 3, 4]);
        }
    }
}
