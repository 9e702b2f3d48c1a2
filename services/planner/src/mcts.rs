//! MCTS-UCT over the decision process of Veith et al. (ICPP 2019).
//!
//! A step gives the next operator, in breadth-first order, a node. Those after it stay where they
//! are, so every state is a whole placement, and the answer is the best one seen. Under `auto`,
//! each new best is first climbed from until nothing near it is better.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use weir_model::{
    cost::Evaluator,
    fleet::NodeIndex,
    graph::OperatorIndex,
    scenario::{Placement, Scenario},
};

use weir_proto::v1::Algorithm;

use crate::{Options, climb::Climber};

/// Rewards are differences of costs near 1, so little exploration goes a long way.
const EXPLORATION: f64 = 0.005;
/// Bounds the memory of a long search. Rollouts go on from a full tree.
const MOST_STATES: usize = 2_000_000;

/// Fewer broken constraints beat any cost.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) struct Score {
    breaches: usize,
    cost: f64,
}

impl Score {
    pub fn of(evaluator: &mut Evaluator, placement: &Placement) -> Score {
        let cost = evaluator.cost(placement);
        Score { breaches: evaluator.breaches.len(), cost }
    }

    fn penalty(self) -> f64 {
        self.breaches as f64 + self.cost.min(2.0)
    }
}

#[derive(Default)]
struct State {
    visits: f64,
    reward: f64,
    /// One for each action tried, in the step's order.
    children: Vec<usize>,
}

pub(crate) struct Step {
    pub operator: OperatorIndex,
    /// Staying comes first.
    pub actions: Vec<NodeIndex>,
}

/// The best placement seen, and the iterations done.
pub(crate) fn search(scenario: &Scenario, options: &Options, stop: &dyn Fn() -> bool) -> (Placement, u64) {
    let (start, steps) = decision_process(scenario);
    let mut evaluator = Evaluator::new(scenario);
    let mut random = ChaCha8Rng::seed_from_u64(options.seed);
    let start_score = Score::of(&mut evaluator, &start);
    let mut best = (start_score, start.clone());
    let mut tree = vec![State::default()];
    let mut climber = (options.algorithm != Algorithm::MctsUct).then(|| Climber::new(scenario, &steps));
    let mut iterations = 0;
    while iterations < options.iterations && !steps.is_empty() && !stop() {
        iterations += 1;
        if climber.as_mut().is_some_and(|climber| climber.step(&mut evaluator, &mut best)) {
            continue;
        }
        let (mut placement, mut score, mut path) = (start.clone(), start_score, vec![0]);
        let mut state = Some(0);
        for Step { operator, actions } in &steps {
            let action = match state {
                Some(parent) => descend(&mut tree, parent, actions.len(), &mut path, &mut state),
                None => random.random_range(0..actions.len()),
            };
            if placement[*operator].replace(actions[action]) != Some(actions[action]) {
                score = Score::of(&mut evaluator, &placement);
            }
            if score < best.0 {
                best = (score, placement.clone());
            }
            if score.breaches > start_score.breaches {
                break;
            }
        }
        for &visited in &path {
            tree[visited].visits += 1.0;
            tree[visited].reward += start_score.penalty() - score.penalty();
        }
    }
    (best.1, iterations)
}

/// Takes an untried action and leaves the tree, or else the action with the highest UCB1 bound.
fn descend(
    tree: &mut Vec<State>,
    parent: usize,
    actions: usize,
    path: &mut Vec<usize>,
    state: &mut Option<usize>,
) -> usize {
    let tried = tree[parent].children.len();
    if tried < actions {
        if tree.len() < MOST_STATES {
            let child = tree.len();
            tree.push(State::default());
            tree[parent].children.push(child);
            path.push(child);
        }
        *state = None;
        return tried;
    }
    let confidence = 2.0 * tree[parent].visits.ln();
    let bound = |action: &usize| {
        let State { visits, reward, .. } = tree[tree[parent].children[*action]];
        reward / visits + EXPLORATION * (confidence / visits).sqrt()
    };
    let action = (0..actions).max_by(|a, b| bound(a).total_cmp(&bound(b))).unwrap_or_default();
    path.push(tree[parent].children[action]);
    *state = path.last().copied();
    action
}

/// The first state, in which every operator has a node, and a step for each that has a choice.
fn decision_process(scenario: &Scenario) -> (Placement, Vec<Step>) {
    let mut start = scenario.current.clone();
    let mut steps = Vec::new();
    for &operator in &scenario.graph.order {
        let can_take = |&node: &NodeIndex| {
            let reachable = || {
                let pause = scenario.pause_seconds(operator, node);
                pause.is_finite() && scenario.within_budget(pause)
            };
            scenario.permits(operator, node)
                && scenario.operators[operator].bytes <= scenario.fleet.nodes[node].memory_bytes
                && (scenario.current[operator].is_none_or(|home| home == node) || reachable())
        };
        let mut actions: Vec<NodeIndex> = (0..scenario.fleet.nodes.len()).filter(can_take).collect();
        let nearby = scenario.graph.upstream(operator).map(|upstream| start[upstream]);
        let mut preferred = std::iter::once(start[operator]).chain(nearby);
        if let Some(first) =
            preferred.find_map(|node| actions.iter().position(|action| Some(*action) == node))
        {
            actions.swap(0, first);
        }
        start[operator] = actions.first().copied().or(start[operator]).or(Some(0));
        if actions.len() > 1 {
            steps.push(Step { operator, actions });
        }
    }
    (start, steps)
}
