//! From a scenario to a plan.

use weir_model::{
    Problems,
    scenario::{Placement, Scenario},
};
use weir_proto::v1::{self as pb, Algorithm, Verdict};

use crate::{
    auto, baselines,
    idle::undo_idle_moves,
    mcts, pareto,
    proof::{self, Finding},
    search::options::{Options, ProgressReporter},
};

/// Searches until the iterations are done or the watcher's time is up. Baselines aside, the plan
/// is never worse than the current placement. The scenario is left as it was.
pub fn plan(scenario: &mut Scenario, options: &Options, watcher: &dyn ProgressReporter) -> pb::PlanResponse {
    let (front, mut placement, iterations) = if options.pareto {
        let (front, own_answer, iterations) = pareto::front(scenario, options, watcher);
        let cheapest = front.first().cloned().unwrap_or(own_answer);
        (front, cheapest, iterations)
    } else {
        let (placement, iterations) = search(scenario, options, watcher);
        (Vec::new(), placement, iterations)
    };
    let attempt = scenario.evaluate(&placement);
    let (verdict, blockers) = match (!attempt.feasible).then(|| proof::examine(scenario, &placement)) {
        None => (Verdict::Feasible, Vec::new()),
        Some(Finding::Impossible(blockers)) => (Verdict::Impossible, blockers),
        Some(Finding::Feasible(found)) if options.algorithm == Algorithm::Auto => {
            placement = found;
            undo_idle_moves(scenario, &mut placement);
            (Verdict::Feasible, Vec::new())
        }
        Some(_) => (Verdict::NotFound, attempt.violations),
    };
    let pb::Alternative { evaluation, placement, migrations } = describe(scenario, &placement);
    pb::PlanResponse {
        before: Some(scenario.evaluate(&scenario.current)),
        after: evaluation,
        placement,
        migrations,
        iterations,
        verdict: verdict.into(),
        blockers,
        pareto: front.iter().map(|placement| describe(scenario, placement)).collect(),
    }
}

/// Answers a request by its iterations alone. With none, it answers as a search does that is out of time at once.
pub fn plan_untimed(request: &pb::PlanRequest) -> Result<pb::PlanResponse, Problems> {
    let mut scenario = Scenario::new(request.scenario.as_ref().unwrap_or(&Default::default()))?;
    let iterations = request.iterations.map(|iterations| iterations.max(1));
    let options = Options::new(&pb::PlanRequest { iterations, ..request.clone() }, scenario.operators.len())?;
    Ok(plan(&mut scenario, &options, &|| f64::from(request.iterations == Some(0))))
}

/// With the iterations done.
pub(crate) fn search(
    scenario: &Scenario,
    options: &Options,
    watcher: &dyn ProgressReporter,
) -> (Placement, u64) {
    let (mut placement, iterations) = match options.algorithm {
        Algorithm::Auto | Algorithm::Annealing | Algorithm::Unspecified => {
            auto::search(scenario, options, watcher)
        }
        Algorithm::Mcts | Algorithm::MctsUct | Algorithm::TdtsSarsa => {
            mcts::search(scenario, options, watcher)
        }
        baseline @ (Algorithm::CloudOnly | Algorithm::Tcep) => {
            return (baselines::deploy(scenario, baseline == Algorithm::Tcep, watcher), 0);
        }
    };
    undo_idle_moves(scenario, &mut placement);
    (placement, iterations)
}

fn describe(scenario: &Scenario, placement: &Placement) -> pb::Alternative {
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
    pb::Alternative {
        evaluation: Some(scenario.evaluate(placement)),
        placement: placed()
            .map(|(operator, to)| (scenario.graph.names[operator].clone(), node(to)))
            .collect(),
        migrations: placed().filter_map(migration).collect(),
    }
}
