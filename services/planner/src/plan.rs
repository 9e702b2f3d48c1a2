//! From a scenario to a plan.

use std::time::Duration;

use weir_model::{
    Problems,
    cost::Evaluator,
    scenario::{Placement, Scenario},
};
use weir_proto::v1 as pb;

use crate::mcts::{self, Score};

const DEFAULT_ITERATIONS: u64 = 10_000;
const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(60);
const LONGEST_TIME_LIMIT: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub algorithm: pb::Algorithm,
    pub iterations: u64,
    /// For the caller to enforce, through `stop`.
    pub time_limit: Duration,
    pub seed: u64,
}

impl Options {
    pub fn new(request: &pb::PlanRequest) -> Result<Options, Problems> {
        let mut problems = Problems::default();
        if pb::Algorithm::try_from(request.algorithm).is_err() {
            problems.add("algorithm", "this release does not have that algorithm", "leave it out");
        }
        if request.iterations == Some(0) {
            problems.add("iterations", "the value is 0", "use a number above 0");
        }
        let time_limit =
            request.time_limit_seconds.map(|seconds| match Duration::try_from_secs_f64(seconds) {
                Ok(limit) if !limit.is_zero() && limit <= LONGEST_TIME_LIMIT => limit,
                _ => {
                    problems.add(
                        "time_limit_seconds",
                        "it must be above 0 and at most an hour",
                        "shorten it",
                    );
                    Duration::ZERO
                }
            });
        problems.or(Options {
            algorithm: request.algorithm(),
            iterations: request.iterations.unwrap_or(time_limit.map_or(DEFAULT_ITERATIONS, |_| u64::MAX)),
            time_limit: time_limit
                .unwrap_or(request.iterations.map_or(DEFAULT_TIME_LIMIT, |_| LONGEST_TIME_LIMIT)),
            seed: request.seed,
        })
    }
}

/// Searches until the iterations are done or `stop` says so. The plan is never worse than the
/// current placement.
pub fn plan(scenario: &Scenario, options: &Options, stop: &dyn Fn() -> bool) -> pb::PlanResponse {
    let (mut placement, iterations) = mcts::search(scenario, options, stop);
    undo_idle_moves(scenario, &mut placement);

    let node = |node: usize| scenario.fleet.nodes[node].name.clone();
    let placed = || placement.iter().enumerate().filter_map(|(operator, node)| Some((operator, (*node)?)));
    let migration = |(operator, to): (usize, usize)| {
        Some(pb::PlannedMove {
            operator: scenario.graph.names[operator].clone(),
            from: node(scenario.current[operator].filter(|from| *from != to)?),
            to: node(to),
            pause_seconds: Some(scenario.pause_seconds(operator, to)).filter(|seconds| seconds.is_finite()),
        })
    };
    pb::PlanResponse {
        before: Some(scenario.evaluate(&scenario.current)),
        after: Some(scenario.evaluate(&placement)),
        placement: placed()
            .map(|(operator, to)| (scenario.graph.names[operator].clone(), node(to)))
            .collect(),
        migrations: placed().filter_map(migration).collect(),
        iterations,
    }
}

/// Downtime is a maximum, so a random rollout can add moves that cost nothing and gain nothing.
fn undo_idle_moves(scenario: &Scenario, placement: &mut Placement) {
    let mut evaluator = Evaluator::new(scenario);
    let mut best = Score::of(&mut evaluator, placement);
    let mut undone = true;
    while std::mem::take(&mut undone) {
        for (operator, &home) in scenario.current.iter().enumerate() {
            if home.is_none() || home == placement[operator] {
                continue;
            }
            let planned = std::mem::replace(&mut placement[operator], home);
            match Score::of(&mut evaluator, placement) {
                score if score <= best => (best, undone) = (score, true),
                _ => placement[operator] = planned,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use weir_model::files::Document;

    use super::*;

    const EXAMPLE: &str = include_str!("../../../examples/scenario.yaml");

    fn planned(text: &str) -> pb::PlanResponse {
        let scenario = Document::parse("test", text).unwrap().scenario().unwrap();
        plan(&scenario, &Options::new(&pb::PlanRequest::default()).unwrap(), &|| false)
    }

    #[test]
    fn work_that_shrinks_the_data_moves_to_the_edge() {
        let plan = planned(EXAMPLE);
        assert_eq!((plan.placement["clean"].as_str(), plan.placement["average"].as_str()), ("gw-1", "gw-1"));
        assert!(plan.after.unwrap().cost < plan.before.unwrap().cost);
    }

    #[test]
    fn a_good_placement_is_left_alone() {
        assert_eq!(
            planned(&EXAMPLE.replace("clean: vm-1, average: vm-1", "clean: gw-1, average: gw-1")).migrations,
            []
        );
        assert_eq!(planned(&EXAMPLE.replace("pause_budget: 2s", "pause_budget: 0s")).migrations, []);
    }

    #[test]
    fn undeployed_operators_are_placed_without_a_move() {
        let plan = planned(&EXAMPLE.replace("clean: vm-1, average: vm-1", ""));
        assert_eq!((plan.placement.len(), plan.migrations.len()), (4, 0));
        assert!(plan.after.unwrap().feasible && !plan.before.unwrap().feasible);
    }

    #[test]
    fn an_overloaded_node_is_relieved() {
        let plan = planned(&EXAMPLE.replace("clean: vm-1", "clean: gw-1").replace("cpu: 40us", "cpu: 400us"));
        assert!(plan.after.unwrap().feasible && !plan.before.unwrap().feasible);
        assert_eq!(plan.placement["clean"], "vm-1");
    }
}
