//! Takes back moves that gain nothing. Downtime is a maximum, so a search can make them for free.

use std::collections::BTreeMap;

use weir_model::{
    graph::OperatorIndex,
    scenario::{Placement, Scenario, cost::Evaluator},
};

use crate::{auto::MoveFilter, search::choices::Score};

/// A gain below this is rounding.
const NOISE: f64 = 1e-12;
/// Keeps the work on a long chain linear.
const LARGEST_BRANCH: usize = 32;

pub(crate) fn undo_idle_moves(scenario: &Scenario, placement: &mut Placement) {
    let (mut evaluator, mut move_filter) = (Evaluator::new(scenario), MoveFilter::new(scenario, placement));
    let mut best = Score::of(&mut evaluator, placement);
    let mut undone = true;
    while std::mem::take(&mut undone) {
        for group in groups(scenario, placement) {
            if group.iter().all(|&operator| placement[operator] == scenario.current[operator])
                || !move_filter.may_go_home(&group)
            {
                continue;
            }
            let mut trial = placement.clone();
            group.iter().for_each(|&operator| trial[operator] = scenario.current[operator]);
            let score = Score::of(&mut evaluator, &trial);
            if score <= (Score { cost: best.cost + NOISE, ..best }) {
                move_filter.send_home(&group);
                (*placement, best, undone) = (trial, score, true);
            }
        }
    }
}

/// Moves can be idle together though none is alone. So beside each moved operator, this lists all
/// of them, those with one destination, and those that streams join: either way, up, and down.
fn groups(scenario: &Scenario, placement: &Placement) -> Vec<Vec<OperatorIndex>> {
    let graph = &scenario.graph;
    let has_moved = |&operator: &OperatorIndex| {
        scenario.current[operator].is_some_and(|home| Some(home) != placement[operator])
    };
    let moved: Vec<OperatorIndex> = (0..placement.len()).filter(has_moved).collect();
    let mut by_destination = BTreeMap::<_, Vec<OperatorIndex>>::new();
    moved.iter().for_each(|&operator| by_destination.entry(placement[operator]).or_default().push(operator));
    let branch = |first: OperatorIndex, (up, down): (bool, bool)| {
        let (mut group, mut visited) = (vec![first], 0);
        while let Some(&member) = group.get(visited) {
            visited += 1;
            for next in graph
                .upstream(member)
                .filter(|_| up)
                .chain(graph.downstream(member).filter(|_| down))
                .filter(has_moved)
            {
                if group.len() < LARGEST_BRANCH && !group.contains(&next) {
                    group.push(next);
                }
            }
        }
        group
    };
    let directions = [(true, true), (true, false), (false, true), (false, false)];
    let branches =
        directions.into_iter().flat_map(|direction| moved.iter().map(move |&first| branch(first, direction)));
    [moved.clone()].into_iter().chain(by_destination.into_values()).chain(branches).collect()
}
