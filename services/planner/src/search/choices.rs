//! What every algorithm shares: where an operator can go, where a search starts, and what is better.

use weir_model::{
    graph::OperatorIndex,
    scenario::{Placement, Scenario, cost::Evaluator, fleet::NodeIndex},
};

/// Fewer broken constraints beat any cost.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) struct Score {
    pub breaches: usize,
    pub cost: f64,
}

impl Score {
    pub fn of(evaluator: &mut Evaluator, placement: &Placement) -> Score {
        let cost = evaluator.cost(placement);
        Score { breaches: evaluator.breaches.len(), cost }
    }
}

/// Whether the operator may be on the node, can get there, and would fit if it were alone.
pub(crate) fn can_take(scenario: &Scenario, operator: OperatorIndex, node: NodeIndex) -> bool {
    let (guest, host) = (&scenario.operators[operator], &scenario.fleet.nodes[node]);
    let reachable = || {
        let pause = scenario.pause_seconds(operator, node);
        pause.is_finite() && scenario.within_budget(pause)
    };
    scenario.permits(operator, node)
        && guest.bytes <= host.memory_bytes
        && guest.cores / (host.speed * host.cores.min(1.0)) < scenario.max_utilisation
        && (scenario.current[operator].is_none_or(|home| home == node) || reachable())
}

pub(crate) fn candidates(scenario: &Scenario, operator: OperatorIndex) -> impl Iterator<Item = NodeIndex> {
    let range = scenario.operators[operator].pin.map_or(0..scenario.fleet.nodes.len(), |pin| pin..pin + 1);
    range.filter(move |&node| can_take(scenario, operator, node))
}

/// The current placement. An operator that is not deployed, or cannot stay, is beside one that feeds it.
pub(crate) fn start(scenario: &Scenario) -> Vec<NodeIndex> {
    let mut start = vec![0; scenario.operators.len()];
    for &operator in &scenario.graph.order {
        let home = scenario.current[operator];
        let mut nearby =
            home.into_iter().chain(scenario.graph.upstream(operator).map(|upstream| start[upstream]));
        let fitting = nearby.find(|&node| can_take(scenario, operator, node));
        let permitted = || (0..scenario.fleet.nodes.len()).find(|&node| scenario.permits(operator, node));
        start[operator] = fitting
            .or_else(|| candidates(scenario, operator).next())
            .or(home)
            .or_else(permitted)
            .unwrap_or_default();
    }
    start
}

pub(crate) fn deployed(nodes: &[NodeIndex]) -> Placement {
    nodes.iter().copied().map(Some).collect()
}
