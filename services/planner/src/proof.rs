//! Tries to prove that no placement is feasible.
//!
//! Deploying one more operator never mends a broken constraint, so whatever a partial placement
//! breaks, all of its completions break too.

use weir_model::{
    graph::OperatorIndex,
    scenario::{
        Placement, Scenario,
        cost::{Breach, Evaluator},
        fleet::NodeIndex,
    },
    units::{show_bytes, show_number},
};
use weir_proto::v1::{self as pb, ViolationKind};

use crate::search::choices;

/// Operators priced in the exhaustive search, in all. It is a count, so that answers repeat.
const EFFORT: usize = 1_000_000;
/// Bounds the exhaustive search's recursion.
const MOST_FREE_OPERATORS: usize = 64;

pub(crate) enum Finding {
    Impossible(Vec<pb::Violation>),
    Feasible(Placement),
    Unknown,
}

struct Prover<'a> {
    scenario: &'a Scenario,
    evaluator: Evaluator<'a>,
    placement: Placement,
    effort_left: usize,
}

/// `attempt` is the search's best placement. Its faults stand for a proof by exhaustion.
pub(crate) fn examine(scenario: &Scenario, attempt: &Placement) -> Finding {
    let placement = vec![None; scenario.operators.len()];
    let mut prover = Prover { scenario, evaluator: Evaluator::new(scenario), placement, effort_left: EFFORT };
    // Where routes are chosen, one more stream can send another a better way.
    if scenario.chooses_routes {
        return Some(fleet_too_small(scenario))
            .filter(|blockers| !blockers.is_empty())
            .map_or(Finding::Unknown, Finding::Impossible);
    }
    let (mut blockers, mut free) = (Vec::new(), Vec::new());
    let mut forced = prover.placement.clone();
    for &operator in &scenario.graph.order {
        match choices::candidates(scenario, operator).take(2).collect::<Vec<_>>()[..] {
            [] => blockers.extend(prover.nearest_miss(operator)),
            [only] => forced[operator] = Some(only),
            _ => free.push(operator),
        }
    }
    prover.placement = forced;
    blockers.extend(prover.violations());
    if blockers.is_empty() {
        blockers.extend(fleet_too_small(scenario));
    }
    if !blockers.is_empty() {
        return Finding::Impossible(blockers);
    }
    let nodes = |&operator: &OperatorIndex| (operator, choices::candidates(scenario, operator).collect());
    match (free.len() <= MOST_FREE_OPERATORS)
        .then(|| prover.complete(&free.iter().map(nodes).collect::<Vec<_>>()))
        .flatten()
    {
        Some(true) => Finding::Feasible(prover.placement),
        Some(false) => Finding::Impossible(scenario.evaluate(attempt).violations),
        None => Finding::Unknown,
    }
}

impl Prover<'_> {
    fn breaches(&mut self) -> Vec<Breach> {
        self.evaluator.cost(&self.placement);
        self.evaluator
            .breaches
            .iter()
            .filter(|breach| !matches!(breach, Breach::Undeployed(_)))
            .copied()
            .collect()
    }

    fn violations(&mut self) -> Vec<pb::Violation> {
        self.breaches().iter().map(|breach| breach.describe(self.scenario, &self.placement)).collect()
    }

    /// What an operator that fits nowhere breaks, alone, on the node that it comes closest to fitting.
    fn nearest_miss(&mut self, operator: OperatorIndex) -> Vec<pb::Violation> {
        let (scenario, guest) = (self.scenario, &self.scenario.operators[operator]);
        let strain = |&node: &NodeIndex| {
            let host = &scenario.fleet.nodes[node];
            let cpu = guest.cores / (host.speed * host.cores.min(1.0) * scenario.max_utilisation);
            let pause =
                scenario.pause_seconds(operator, node) / scenario.pause_budget_seconds.unwrap_or(f64::MAX);
            cpu.max(guest.bytes / host.memory_bytes).max(pause)
        };
        let permitted = (0..scenario.fleet.nodes.len()).filter(|&node| scenario.permits(operator, node));
        let nearest = permitted.min_by(|a, b| strain(a).total_cmp(&strain(b)));
        self.placement[operator] = nearest.or(guest.pin).or(scenario.current[operator]).or(Some(0));
        let mut violations = self.violations();
        self.placement[operator] = None;
        violations.dedup_by_key(|violation| violation.kind);
        for violation in &mut violations {
            violation.message = format!(
                "no node can take {}; at best, {}",
                scenario.graph.names[operator], violation.message
            );
        }
        violations
    }

    /// Whether the placement can be completed, which it then is. `None` when the effort runs out.
    fn complete(&mut self, free: &[(OperatorIndex, Vec<NodeIndex>)]) -> Option<bool> {
        let Some(((operator, nodes), rest)) = free.split_first() else { return Some(true) };
        for &node in nodes {
            self.effort_left = self.effort_left.checked_sub(self.placement.len())?;
            self.placement[*operator] = Some(node);
            if self.breaches().is_empty() && self.complete(rest)? {
                return Some(true);
            }
        }
        self.placement[*operator] = None;
        Some(false)
    }
}

fn fleet_too_small(scenario: &Scenario) -> Vec<pb::Violation> {
    let Scenario { operators, fleet, max_utilisation, .. } = scenario;
    let usable =
        |&(node, _): &(usize, _)| (0..operators.len()).any(|operator| scenario.permits(operator, node));
    let hosts: Vec<_> = fleet.nodes.iter().enumerate().filter(usable).map(|(_, host)| host).collect();
    let cpu: f64 = operators.iter().map(|operator| operator.cores).sum();
    let cores: f64 = hosts.iter().map(|host| host.speed * host.cores).sum();
    let bytes: f64 = operators.iter().map(|operator| operator.bytes).sum();
    let memory: f64 = hosts.iter().map(|host| host.memory_bytes).sum();
    let violation = |kind: ViolationKind, needed: String, had: String, short_by| pb::Violation {
        kind: kind.into(),
        subject: "the fleet".to_owned(),
        message: format!("the operators need {needed}, and the nodes that they may use have {had} to give"),
        short_by: Some(short_by),
        operators: Vec::new(),
    };
    let for_cpu = || {
        violation(
            ViolationKind::Cpu,
            show_number(cpu) + " reference cores",
            show_number(cores * max_utilisation),
            cpu / cores - max_utilisation,
        )
    };
    let for_memory = || {
        violation(ViolationKind::Memory, show_bytes(bytes) + " of memory", show_bytes(memory), bytes - memory)
    };
    (cpu >= cores * max_utilisation)
        .then(for_cpu)
        .into_iter()
        .chain((bytes > memory).then(for_memory))
        .collect()
}
