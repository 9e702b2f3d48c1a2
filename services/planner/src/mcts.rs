//! The tree searches of Veith et al. (ICPP 2019): MCTS, MCTS-UCT and TDTS-Sarsa(λ).
//!
//! A step gives the next operator, in breadth-first order, a node. Those after it stay where they
//! are, so every state is a whole placement, and the answer is the best one seen.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use weir_model::{
    graph::OperatorIndex,
    scenario::{Placement, Scenario, cost::Evaluator, fleet::NodeIndex},
};
use weir_proto::v1::Algorithm;

use crate::search::{
    choices::{self, Score},
    options::{Options, ProgressReporter},
};

/// Bounds the memory of a long search. Rollouts go on from a full tree.
const MOST_STATES: usize = 2_000_000;

#[derive(Default)]
struct State {
    visits: f64,
    /// Q of the action that leads here.
    value: f64,
    /// One for each action tried, in the step's order.
    children: Vec<usize>,
}

struct Tree<'a> {
    states: Vec<State>,
    options: &'a Options,
}

/// The best placement seen, and the iterations done.
pub(crate) fn search(
    scenario: &Scenario,
    options: &Options,
    watcher: &dyn ProgressReporter,
) -> (Placement, u64) {
    let start = choices::deployed(&choices::start(scenario));
    let steps = steps(scenario, &start, watcher);
    let mut evaluator = Evaluator::new(scenario);
    let mut random = ChaCha8Rng::seed_from_u64(options.seed);
    let start_score = Score::of(&mut evaluator, &start);
    let penalty = |score: Score| score.breaches as f64 + score.cost.min(2.0);
    let (mut best, mut iterations) = ((start_score, start.clone()), 0);
    let mut tree = Tree { states: vec![State::default()], options };
    while iterations < options.iterations && !steps.is_empty() && !watcher.stopped() {
        iterations += 1;
        let (mut placement, mut score) = (start.clone(), start_score);
        let (mut path, mut in_tree, mut length) = (vec![0], true, 0);
        for (operator, actions) in &steps {
            let action;
            (action, in_tree) = if in_tree {
                tree.descend(&mut path, actions.len())
            } else {
                (random.random_range(0..actions.len()), false)
            };
            length += 1;
            if placement[*operator].replace(actions[action]) != Some(actions[action]) {
                score = Score::of(&mut evaluator, &placement);
            }
            if score < best.0 {
                best = (score, placement.clone());
                if score.breaches == 0 {
                    watcher.improved(score.cost);
                }
            }
            if score.breaches > start_score.breaches {
                break;
            }
        }
        tree.back_up(&path, length, penalty(start_score) - penalty(score));
    }
    (best.1, iterations)
}

/// Each operator that has a choice, with its actions. Staying comes first.
fn steps(
    scenario: &Scenario,
    start: &Placement,
    watcher: &dyn ProgressReporter,
) -> Vec<(OperatorIndex, Vec<NodeIndex>)> {
    let step = |&operator: &OperatorIndex| {
        let mut actions: Vec<NodeIndex> = choices::candidates(scenario, operator).collect();
        actions.sort_by_key(|&node| Some(node) != start[operator]);
        (actions.len() > 1).then_some((operator, actions))
    };
    scenario.graph.order.iter().take_while(|_| !watcher.stopped()).filter_map(step).collect()
}

impl Tree<'_> {
    /// The action to take at the end of `path`, and whether its state was in the tree already.
    fn descend(&mut self, path: &mut Vec<usize>, actions: usize) -> (usize, bool) {
        let parent = path.last().copied().unwrap_or_default();
        let State { visits, children, .. } = &self.states[parent];
        let greedy = self.options.algorithm == Algorithm::Mcts;
        let bonus = if greedy { 0.0 } else { self.options.exploration * (2.0 * visits.ln()).sqrt() };
        let bound = |&child: &usize| self.states[child].value + bonus / self.states[child].visits.sqrt();
        let best = children.iter().map(bound).enumerate().max_by(|a, b| a.1.total_cmp(&b.1));
        // An untried action is worth 0 to the greedy policy, and more than any other to UCB1.
        let tried = children.len();
        if let Some((action, _)) = best.filter(|(_, value)| tried == actions || (greedy && *value > 0.0)) {
            path.push(children[action]);
            return (action, true);
        }
        let child = self.states.len();
        if child < MOST_STATES {
            self.states.push(State::default());
            self.states[parent].children.push(child);
            path.push(child);
        }
        (tried, false)
    }

    /// An episode of `length` steps has its whole reward in the last. With γ and λ at 1, this
    /// temporal-difference backup is the plain average of rewards that the other two use.
    fn back_up(&mut self, path: &[usize], length: usize, reward: f64) {
        let sarsa = self.options.algorithm == Algorithm::TdtsSarsa;
        let (gamma, lambda) = if sarsa { (self.options.gamma, self.options.lambda) } else { (1.0, 1.0) };
        let (mut error_sum, mut next_value) = (0.0, 0.0);
        for step in (1..=length).rev() {
            let value = path.get(step).map_or(0.0, |&state| self.states[state].value);
            let gained = if step == length { reward } else { 0.0 };
            error_sum = lambda * gamma * error_sum + gained + gamma * next_value - value;
            next_value = value;
            if let Some(&state) = path.get(step) {
                self.states[state].visits += 1.0;
                self.states[state].value += error_sum / self.states[state].visits;
            }
        }
        self.states[0].visits += 1.0;
    }
}

#[cfg(test)]
mod tests {
    use weir_proto::v1 as pb;

    use super::*;

    #[test]
    fn backups_match_a_calculation_on_paper() {
        let values = |algorithm: Algorithm| {
            let request = pb::PlanRequest {
                algorithm: algorithm.into(),
                gamma: Some(0.5),
                lambda: Some(0.5),
                ..Default::default()
            };
            let options = Options::new(&request, 0).unwrap();
            let mut tree = Tree { states: (0..3).map(|_| State::default()).collect(), options: &options };
            tree.back_up(&[0, 1, 2], 2, 8.0);
            tree.back_up(&[0, 1, 2], 2, 4.0);
            [tree.states[1].value, tree.states[2].value]
        };
        assert_eq!(values(Algorithm::MctsUct), [6.0, 6.0]);
        // The first step's λ-returns are 0.25 × 8, and 0.5 × (0.5 × 8 + 0.5 × 4).
        assert_eq!(values(Algorithm::TdtsSarsa), [2.5, 6.0]);
    }
}
