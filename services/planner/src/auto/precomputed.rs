//! What rollouts need to know of a scenario, worked out once.

use std::cmp::Ordering;

use rand::RngExt;
use weir_model::{
    graph::OperatorIndex,
    scenario::{
        Scenario,
        fleet::{NodeIndex, SiteIndex},
    },
};

use super::Random;

/// A region is annealed as one. Larger ones mix too slowly, and hide gains behind others' losses.
const LARGEST_REGION: usize = 32;
/// Up to this size, every ceiling is watched in every region, and not only the region's own.
const SMALL_GRAPH: usize = 100;

pub(super) struct Precomputed<'a> {
    pub scenario: &'a Scenario,
    pub neighbours: Vec<Vec<OperatorIndex>>,
    /// By site: the sites a link away, nearest first; and its nodes, strongest first.
    pub adjacent: Vec<Vec<SiteIndex>>,
    pub nodes_at: Vec<Vec<NodeIndex>>,
    /// For an operator with an `allow`, its nodes.
    pub allowed: Vec<Option<Vec<NodeIndex>>>,
    pub movable: Vec<OperatorIndex>,
    /// The operators that lead to a latency ceiling, each after all that feed it.
    pub watched: Vec<OperatorIndex>,
}

#[derive(Clone)]
pub(super) struct Region {
    pub operators: Vec<OperatorIndex>,
    /// The part of [`Precomputed::watched`] to check as they move.
    pub watched: Vec<OperatorIndex>,
}

impl<'a> Precomputed<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        let Scenario { graph, fleet, operators, .. } = scenario;
        let all = || 0..operators.len();
        let mut nodes_at = vec![Vec::new(); fleet.sites.len()];
        fleet.nodes.iter().enumerate().for_each(|(index, node)| nodes_at[node.site].push(index));
        let strength = |&node: &NodeIndex| {
            (fleet.nodes[node].speed, fleet.nodes[node].cores, -fleet.nodes[node].lan.latency_seconds)
        };
        nodes_at.iter_mut().for_each(|nodes| {
            nodes.sort_by(|a, b| strength(b).partial_cmp(&strength(a)).unwrap_or(Ordering::Equal))
        });
        let adjacent = |site| {
            let mut links: Vec<_> = fleet.network.adjacent(site).collect();
            links.sort_by(|a, b| a.1.latency_seconds.total_cmp(&b.1.latency_seconds));
            links.into_iter().map(|(other, _)| other).collect()
        };
        let permitted =
            |operator| (0..fleet.nodes.len()).filter(|&node| scenario.permits(operator, node)).collect();
        let mut leads_to_ceiling = vec![false; operators.len()];
        for &operator in graph.order.iter().rev() {
            leads_to_ceiling[operator] = operators[operator].max_latency_seconds.is_some()
                || graph.downstream(operator).any(|next| leads_to_ceiling[next]);
        }
        Precomputed {
            scenario,
            neighbours: all()
                .map(|operator| graph.upstream(operator).chain(graph.downstream(operator)).collect())
                .collect(),
            adjacent: (0..fleet.sites.len()).map(adjacent).collect(),
            nodes_at,
            allowed: all()
                .map(|operator| (!operators[operator].allow.is_empty()).then(|| permitted(operator)))
                .collect(),
            movable: all().filter(|&operator| operators[operator].pin.is_none()).collect(),
            watched: graph.order.iter().copied().filter(|&operator| leads_to_ceiling[operator]).collect(),
        }
    }

    /// Breadth first through operators that are not taken, which it takes.
    fn grow(&self, first: OperatorIndex, taken: &mut [bool]) -> Vec<OperatorIndex> {
        let mut members: Vec<OperatorIndex> =
            (!std::mem::replace(&mut taken[first], true)).then_some(first).into_iter().collect();
        let mut visited = 0;
        while let Some(&member) = members.get(visited) {
            visited += 1;
            for &next in &self.neighbours[member] {
                if members.len() < LARGEST_REGION && !std::mem::replace(&mut taken[next], true) {
                    members.push(next);
                }
            }
        }
        members
    }

    /// Cuts the movable operators into connected regions, differently each time.
    pub fn regions(&self, random: &mut Random) -> Vec<Region> {
        if self.movable.len() <= LARGEST_REGION {
            return vec![Region { operators: self.movable.clone(), watched: self.watched.clone() }];
        }
        let mut taken: Vec<bool> =
            self.scenario.operators.iter().map(|operator| operator.pin.is_some()).collect();
        let (before, after) = self.movable.split_at(random.random_range(0..self.movable.len()));
        let region = |&first: &OperatorIndex| {
            let operators = Some(self.grow(first, &mut taken)).filter(|members| !members.is_empty())?;
            let near = |&other: &OperatorIndex| {
                let all = &self.scenario.operators;
                all.len() <= SMALL_GRAPH || all[other].pipeline == all[first].pipeline
            };
            Some(Region { operators, watched: self.watched.iter().copied().filter(near).collect() })
        };
        after.iter().chain(before).filter_map(region).collect()
    }
}
