//! The plans that no other beats on all four metrics, found by searching under many weights.

use weir_model::scenario::{Placement, Scenario, Terms};

use crate::{
    plan::search,
    search::{
        choices,
        options::{Options, ProgressReporter},
    },
};

/// A part of another watcher's time.
struct Slice<'a> {
    whole: &'a dyn ProgressReporter,
    until_share: f64,
}

impl ProgressReporter for Slice<'_> {
    fn elapsed_share(&self) -> f64 {
        self.whole.elapsed_share() / self.until_share
    }
}

/// Every subset of the metrics, with the others as tie-breakers; then latency against each other
/// metric at ten to one and one to ten, since that is the usual trade.
fn weightings() -> Vec<Terms> {
    let subsets = (1..16)
        .map(|subset: u32| [0, 1, 2, 3].map(|metric| if subset >> metric & 1 == 1 { 1.0 } else { 1e-4 }));
    let trades = [0.1, 10.0]
        .into_iter()
        .flat_map(|ratio| [[1.0, ratio, ratio, 1e-4], [1.0, 1e-4, 1e-4, ratio], [1.0, 1.0, 1.0, ratio]]);
    let normalised = |weights: [f64; 4]| {
        let [latency, wan, money, downtime] = weights.map(|weight| weight / weights.iter().sum::<f64>());
        Terms { latency, wan, money, downtime }
    };
    subsets.chain(trades).map(normalised).collect()
}

/// The non-dominated feasible placements, cheapest first by the scenario's own weights; that
/// objective's own answer; and the iterations done.
pub(crate) fn front(
    scenario: &mut Scenario,
    options: &Options,
    watcher: &dyn ProgressReporter,
) -> (Vec<Placement>, Placement, u64) {
    let own = scenario.weights;
    let all: Vec<Terms> = std::iter::once(own).chain(weightings()).collect();
    let each = Options { iterations: (options.iterations / all.len() as u64).max(1), ..*options };
    let (mut found, mut iterations) = (vec![choices::deployed(&choices::start(scenario))], 0);
    for (index, weights) in all.iter().enumerate() {
        scenario.weights = *weights;
        let (placement, done) = search(
            scenario,
            &each,
            &Slice { whole: watcher, until_share: (index + 1) as f64 / all.len() as f64 },
        );
        found.push(placement);
        iterations += done;
    }
    scenario.weights = own;

    let own_answer = found[1].clone();
    let priced = |placement: Placement| {
        let evaluation = scenario.evaluate(&placement);
        let metrics = evaluation.metrics?;
        Some((
            evaluation.cost?,
            [metrics.latency_s?, metrics.wan_bytes_per_s?, metrics.usd_per_month?, metrics.downtime_s?],
            placement,
        ))
    };
    let mut found: Vec<_> = found.into_iter().filter_map(priced).collect();
    found.sort_by(|a, b| a.0.total_cmp(&b.0));
    let covers = |a: &[f64; 4], b: &[f64; 4]| a.iter().zip(b).all(|(a, b)| a <= b);
    // Of plans with the same metrics, the first stays.
    let beaten = |index: usize| {
        let metrics = &found[index].1;
        found
            .iter()
            .enumerate()
            .any(|(other, plan)| covers(&plan.1, metrics) && (other < index || plan.1 != *metrics))
    };
    (
        (0..found.len()).filter(|&index| !beaten(index)).map(|index| found[index].2.clone()).collect(),
        own_answer,
        iterations,
    )
}
