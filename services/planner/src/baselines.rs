//! The deployments that Veith et al. compare with. Neither looks at where operators run now.

use weir_model::scenario::{
    Placement, Scenario,
    cost::{Breach, Evaluator},
    fleet::NodeIndex,
};
use weir_proto::v1::SiteKind;

use crate::search::{choices, options::ProgressReporter};

/// Everything in the cloud; or, for TCEP, on the node in the middle of the ranking by spare CPU,
/// and in the cloud if that breaks a constraint. Operators that time runs out for stay where they are.
pub(crate) fn deploy(scenario: &Scenario, tcep: bool, watcher: &dyn ProgressReporter) -> Placement {
    let Scenario { fleet, operators, graph, .. } = scenario;
    let mut placement: Placement = operators.iter().map(|operator| operator.pin).collect();
    let mut spare: Vec<f64> = fleet.nodes.iter().map(|node| node.speed * node.cores).collect();
    let (mut evaluator, fallback) = (Evaluator::new(scenario), choices::start(scenario));
    let mut breaches = |placement: &Placement| {
        evaluator.cost(placement);
        let of_deploying = |breach: &&Breach| {
            !matches!(breach, Breach::Undeployed(_) | Breach::Downtime { .. } | Breach::NoMoveRoute(_))
        };
        evaluator.breaches.iter().filter(of_deploying).count()
    };
    let (pinned, free): (Vec<usize>, Vec<usize>) =
        graph.order.iter().partition(|&&operator| placement[operator].is_some());
    for operator in pinned.into_iter().chain(free) {
        if placement[operator].is_none() {
            let permitted = || (0..fleet.nodes.len()).filter(|&node| scenario.permits(operator, node));
            let mut ranked: Vec<NodeIndex> = permitted().collect();
            ranked.sort_by(|a, b| spare[*a].total_cmp(&spare[*b]));
            let middle = ranked.get(ranked.len() / 2).copied().filter(|_| tcep);
            let cloud =
                || permitted().filter(|&node| fleet.sites[fleet.nodes[node].site].kind == SiteKind::Cloud);
            let before = breaches(&placement);
            let fitting =
                middle.into_iter().chain(cloud()).take_while(|_| !watcher.stopped()).find(|&node| {
                    placement[operator] = Some(node);
                    breaches(&placement) <= before
                });
            placement[operator] = fitting
                .or_else(|| cloud().next().filter(|_| !watcher.stopped()))
                .or(Some(fallback[operator]));
        }
        placement[operator]
            .into_iter()
            .for_each(|node| spare[node] -= operators[operator].rate * operators[operator].cpu_seconds);
    }
    placement
}
