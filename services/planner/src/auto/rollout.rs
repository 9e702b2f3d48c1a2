//! A rollout: anneals each region in turn, and keeps the best that it saw there.

use rand::{RngExt, seq::IndexedRandom};
use weir_model::{
    graph::OperatorIndex,
    scenario::{fleet::NodeIndex, network::HopEnds},
};

use super::{
    Quality, Random,
    incremental_cost::{Change, IncrementalCost},
    precomputed::{Precomputed, Region},
};
use crate::search::options::ProgressReporter;

/// Temperatures, as powers of ten of a region's share of the cost. Crossing a WAN link changes
/// the cost by a tenth, and a better node in the same site by a ten-thousandth.
const FIRST_TEMPERATURES: std::ops::Range<f64> = -3.5..-1.0;
const LAST_TEMPERATURE: f64 = -5.0;

pub(super) struct Rollout<'a> {
    pub precomputed: &'a Precomputed<'a>,
    pub costs: IncrementalCost<'a>,
    pub random: Random,
    /// Downtime up to this counts as paid for.
    pub allowance: f64,
    pub proposals_per_operator: u64,
}

pub(super) struct Outcome {
    pub placement: Vec<NodeIndex>,
    pub standing: Quality,
    pub regions: Vec<Region>,
}

/// Which of an operator's neighbours go with it.
#[derive(Clone, Copy, PartialEq)]
enum MoveScope {
    Both,
    Upstream,
    Downstream,
}

impl Rollout<'_> {
    /// `None` if it was stopped.
    pub fn run(mut self, watcher: &dyn ProgressReporter) -> Option<Outcome> {
        let regions = self.precomputed.regions(&mut self.random);
        let mut inside = vec![false; self.costs.placement.len()];
        for region in &regions {
            region.operators.iter().for_each(|&operator| inside[operator] = true);
            self.anneal(region, &inside, watcher)?;
            region.operators.iter().for_each(|&operator| inside[operator] = false);
        }
        let standing = Quality::of(&mut self.costs, self.precomputed);
        Some(Outcome { placement: self.costs.placement, standing, regions })
    }

    fn anneal(&mut self, region: &Region, inside: &[bool], watcher: &dyn ProgressReporter) -> Option<()> {
        let allowance = self.allowance;
        // Pauses elsewhere are not taken as paid for, or the longest could never come down.
        let energy = |costs: &mut IncrementalCost| {
            Quality::of_region(costs, region).energy(allowance, costs.units.downtime)
        };
        let snapshot = |costs: &IncrementalCost| -> Vec<Change> {
            region.operators.iter().map(|&operator| (operator, costs.placement[operator])).collect()
        };
        let proposals = self.proposals_per_operator * region.operators.len() as u64;
        let first = self.random.random_range(FIRST_TEMPERATURES);
        let mut temperature =
            10f64.powf(first) * region.operators.len() as f64 / self.precomputed.movable.len() as f64;
        let cooling = 10f64.powf((LAST_TEMPERATURE - first) / proposals as f64);

        let mut now = energy(&mut self.costs);
        let (mut best, mut changes) = ((now, snapshot(&self.costs)), Vec::new());
        for proposal in 0..proposals {
            if proposal % 256 == 0 && watcher.stopped() {
                return None;
            }
            temperature *= cooling;
            changes.clear();
            if self.propose(region, inside, &mut changes).is_none() || changes.is_empty() {
                continue;
            }
            self.costs.apply(&changes);
            let then = energy(&mut self.costs);
            if then > now && then - now > -temperature * self.random.random::<f64>().ln() {
                self.costs.undo();
                continue;
            }
            now = then;
            if now < best.0 - super::NOISE {
                best = (now, snapshot(&self.costs));
            }
        }
        self.costs.apply(&best.1);
        Some(())
    }

    /// One operator, a connected group, or an exchange between two nodes.
    fn propose(&mut self, region: &Region, inside: &[bool], changes: &mut Vec<Change>) -> Option<()> {
        let operator = *region.operators.choose(&mut self.random)?;
        let (from, shape) = (self.costs.placement[operator], self.random.random_range(0..100));
        changes.push((operator, from));
        let reach = [MoveScope::Both, MoveScope::Upstream, MoveScope::Downstream][shape % 3];
        let site = |node: NodeIndex| self.precomputed.scenario.fleet.nodes[node].site;
        // A ragged group finds the cuts that no whole branch has.
        let ragged = if self.random.random_bool(0.4) {
            self.random.random::<u64>() | self.random.random::<u64>()
        } else {
            u64::MAX
        };
        let free = |other: OperatorIndex| inside[other] && ragged >> (other % 64) & 1 == 1;
        match shape {
            0..40 | 90.. => {}
            40..72 => self.gather(changes, reach, |other, node| free(other) && node == from),
            72..84 => self.gather(changes, reach, |other, node| free(other) && site(node) == site(from)),
            84..90 => self.gather(changes, reach, |other, _| free(other)),
        }
        let guide = changes.choose(&mut self.random)?.0;
        let to = self.target(guide)?;
        // A group that is too much for one small node can still gain by spreading over its site.
        let (spread, mut node) = (changes.len() > 1 && self.random.random_bool(0.3), to);
        for change in changes.iter_mut() {
            change.1 = node;
            if spread && self.random.random_bool(0.6) {
                node = *self.precomputed.nodes_at[site(to)].choose(&mut self.random)?;
            }
        }
        let on = |node: NodeIndex| {
            let placement = &self.costs.placement;
            region.operators.iter().copied().filter(move |&other| placement[other] == node && from != to)
        };
        match shape {
            90..96 => changes.push((on(to).nth(self.random.random_range(0..on(to).count().max(1)))?, from)),
            96.. => {
                changes.clear();
                changes.extend(on(from).map(|other| (other, to)).chain(on(to).map(|other| (other, from))));
            }
            _ => {}
        }
        changes.retain(|&(operator, node)| {
            self.costs.placement[operator] != node && self.precomputed.scenario.permits(operator, node)
        });
        Some(())
    }

    fn gather(
        &self,
        group: &mut Vec<Change>,
        reach: MoveScope,
        joins: impl Fn(OperatorIndex, NodeIndex) -> bool,
    ) {
        let mut visited = 0;
        while let Some(&(member, _)) = group.get(visited) {
            visited += 1;
            let neighbours = &self.precomputed.neighbours[member];
            let (upstream, downstream) =
                neighbours.split_at(self.precomputed.scenario.graph.inputs[member].len());
            let next = match reach {
                MoveScope::Both => neighbours,
                MoveScope::Upstream => upstream,
                MoveScope::Downstream => downstream,
            };
            for &other in next {
                let node = self.costs.placement[other];
                if joins(other, node) && !group.contains(&(other, node)) {
                    group.push((other, node));
                }
            }
        }
    }

    /// Of thousands of nodes, the few that can help are near the operator's neighbours, its home,
    /// or the route between them, or have proved good for others. Any node keeps a small chance.
    fn target(&mut self, operator: OperatorIndex) -> Option<NodeIndex> {
        let (Precomputed { scenario, neighbours, adjacent, nodes_at, allowed, movable, .. }, random) =
            (self.precomputed, &mut self.random);
        let (fleet, here) = (&scenario.fleet, self.costs.placement[operator]);
        let beside = neighbours[operator].choose(random).map_or(here, |&other| self.costs.placement[other]);
        let home = scenario.current[operator].unwrap_or(here);
        let site = match random.random_range(0..100) {
            0..26 => return Some(beside),
            26..30 => return Some(home),
            30..36 => return Some(self.costs.placement[*movable.choose(random)?]),
            36..52 => fleet.nodes[here].site,
            52..62 => fleet.nodes[beside].site,
            62..66 => fleet.nodes[home].site,
            66..74 => {
                let mut route = Vec::new();
                fleet.network.route(if random.random() { here } else { home }, beside, &mut route);
                let HopEnds::Wan { to, .. } = fleet.network.ends(*route.choose(random)?) else {
                    return Some(beside);
                };
                to
            }
            74..96 => {
                let first = fleet.nodes[*[here, beside, home].choose(random)?].site;
                (0..random.random_range(1..=3))
                    .try_fold(first, |site, _| favouring_the_first(&adjacent[site], random))?
            }
            _ => {
                return allowed[operator]
                    .as_ref()
                    .map_or(Some(random.random_range(0..fleet.nodes.len())), |nodes| {
                        nodes.choose(random).copied()
                    });
            }
        };
        favouring_the_first(&nodes_at[site], random)
    }
}

/// The first tenth of a list gets about a third of the picks.
fn favouring_the_first(ranked: &[usize], random: &mut Random) -> Option<usize> {
    ranked.get((random.random::<f64>().powi(2) * ranked.len() as f64) as usize).copied()
}
