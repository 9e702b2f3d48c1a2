//! Hill climbing from the best placement so far.
//!
//! Moving one operator across a WAN link often gains nothing unless its neighbours go too, so it
//! also tries an operator with all that is upstream of it, and with all that is downstream.

use weir_model::{
    cost::Evaluator,
    scenario::{Placement, Scenario},
};

use crate::mcts::{Score, Step};

/// Keeps an iteration short on a large fleet.
const NODES_PER_ITERATION: usize = 16;

pub(crate) struct Climber<'a> {
    scenario: &'a Scenario,
    steps: &'a [Step],
    /// The next step and action to try.
    cursor: (usize, usize),
    /// The best score, and for how many whole steps nothing has beaten it.
    summit: Option<(Score, usize)>,
}

impl<'a> Climber<'a> {
    pub fn new(scenario: &'a Scenario, steps: &'a [Step]) -> Self {
        Climber { scenario, steps, cursor: (0, 0), summit: None }
    }

    /// One iteration's work. False, with nothing done, when `best` has no better neighbour.
    pub fn step(&mut self, evaluator: &mut Evaluator, best: &mut (Score, Placement)) -> bool {
        let mut fruitless = self.summit.filter(|(score, _)| *score == best.0).map_or(0, |(_, steps)| steps);
        if fruitless > self.steps.len() {
            return false;
        }
        let (before, (step, first)) = (best.0, self.cursor);
        let Step { operator, actions } = &self.steps[step];
        let groups = [vec![*operator], self.reach(*operator, true), self.reach(*operator, false)];
        for &node in actions.iter().skip(first).take(NODES_PER_ITERATION) {
            for group in &groups {
                let mut placement = best.1.clone();
                let free = group.iter().filter(|&&member| self.scenario.permits(member, node));
                free.for_each(|&member| placement[member] = Some(node));
                let score = Score::of(evaluator, &placement);
                if score < best.0 {
                    *best = (score, placement);
                }
            }
        }
        self.cursor = (step, first + NODES_PER_ITERATION);
        if self.cursor.1 >= actions.len() {
            (self.cursor, fruitless) = (((step + 1) % self.steps.len(), 0), fruitless + 1);
        }
        self.summit = Some((best.0, if best.0 < before { 0 } else { fruitless }));
        true
    }

    /// An operator and everything upstream, or else downstream, of it.
    fn reach(&self, operator: usize, upstream: bool) -> Vec<usize> {
        let graph = &self.scenario.graph;
        let (mut group, mut seen, mut visited) = (vec![operator], vec![false; graph.names.len()], 0);
        while let Some(&member) = group.get(visited) {
            visited += 1;
            let next: Vec<usize> =
                if upstream { graph.upstream(member).collect() } else { graph.downstream(member).collect() };
            group.extend(next.into_iter().filter(|&other| !std::mem::replace(&mut seen[other], true)));
        }
        group
    }
}
