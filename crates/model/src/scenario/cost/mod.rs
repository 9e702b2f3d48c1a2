//! Prices a placement. The equations are in `docs/scenarios.md`.

mod breach;

use std::ops::Range;

use weir_proto::v1 as pb;

use super::{
    Scenario, Terms,
    fleet::NodeIndex,
    network::{HopEnds, HopIndex},
};
use crate::basics::graph::OperatorIndex;
pub use breach::Breach;

/// What a move copies ahead is priced as traffic that is spread over this long.
const PAYBACK_SECONDS: f64 = 86_400.0;

/// Prices placements of one scenario, and reuses its memory between them.
pub struct Evaluator<'a> {
    scenario: &'a Scenario,
    busy: Vec<f64>,
    memory: Vec<f64>,
    load: Vec<f64>,
    /// `hops` holds the hops of all streams, and `routes` holds each stream's range in it.
    hops: Vec<HopIndex>,
    routes: Vec<Range<usize>>,
    /// Each operator and stream has a latency. An operator's finally includes its slowest input path.
    operator_seconds: Vec<f64>,
    stream_seconds: Vec<f64>,
    /// Window waits are left out of latency here. A metric that has no value is infinite.
    pub metrics: Terms,
    pub breaches: Vec<Breach>,
    /// The operators keep this many cores busy, summed over their nodes.
    pub cores: f64,
    /// Each pair is a node and a pipeline with an operator there.
    workers: Vec<(NodeIndex, usize)>,
    detours: Vec<usize>,
}

/// Returns the time to serve one event in a queue that is busy for `utilisation` of the time.
pub fn queued_seconds(service_seconds: f64, utilisation: f64) -> f64 {
    if utilisation < 1.0 { service_seconds / (1.0 - utilisation) } else { f64::INFINITY }
}

impl Scenario {
    pub fn evaluate(&self, placement: &[Option<NodeIndex>]) -> pb::Evaluation {
        let mut evaluator = Evaluator::new(self);
        let cost = evaluator.cost(placement);
        let finite = |value: f64| value.is_finite().then_some(value);
        let Terms { latency, wan, money, downtime } = evaluator.metrics;
        let feasible = evaluator.breaches.is_empty();
        pb::Evaluation {
            feasible,
            violations: evaluator.breaches.iter().map(|breach| breach.describe(self, placement)).collect(),
            cost: finite(cost).filter(|_| feasible),
            detours: evaluator.detours.iter().map(|&stream| evaluator.describe_detour(stream)).collect(),
            metrics: Some(pb::Metrics {
                latency_s: finite(latency + self.window_wait_seconds),
                wan_bytes_per_s: finite(wan),
                usd_per_month: finite(money),
                downtime_s: finite(downtime),
            }),
        }
    }

    /// Returns what one unit of each metric adds to the cost.
    pub fn unit_costs(&self) -> Terms {
        let unit = |weight: f64, scale: f64| if scale > 0.0 { weight / scale } else { 0.0 };
        Terms {
            latency: unit(self.weights.latency, self.scales.latency),
            wan: unit(self.weights.wan, self.scales.wan),
            money: unit(self.weights.money, self.scales.money),
            downtime: unit(self.weights.downtime, self.scales.downtime),
        }
    }

    /// Returns how long a move from its current node pauses an operator. It is infinite if there is no route.
    pub fn pause_seconds(&self, operator: OperatorIndex, to: NodeIndex) -> f64 {
        self.pause_with(operator, to, &mut Vec::new())
    }

    /// Works like [`Scenario::pause_seconds`], with a route buffer that the caller reuses.
    pub fn pause_with(&self, operator: OperatorIndex, to: NodeIndex, route: &mut Vec<HopIndex>) -> f64 {
        route.clear();
        let Some(from) = self.current[operator] else { return 0.0 };
        let network = &self.fleet.network;
        if !network.route(from, to, route) {
            return f64::INFINITY;
        }
        let bytes = self.operators[operator].paused_bytes;
        let hops = route.iter().map(|&hop| network.hops[hop]);
        let restart =
            if from == to { 0.0 } else { self.restart_seconds + self.operators[operator].pause_seconds };
        hops.fold(restart, |sum, hop| sum + hop.transmission_seconds(bytes) + hop.latency_seconds)
    }

    /// Returns what the state that a move copies ahead adds to the cost. `route` is the move's.
    pub fn copy_cost(&self, operator: OperatorIndex, to: NodeIndex, route: &[HopIndex]) -> f64 {
        let (rate, fleet) = (self.operators[operator].copied_bytes / PAYBACK_SECONDS, &self.fleet);
        let Some(from) = self.current[operator].filter(|_| rate > 0.0) else { return 0.0 };
        let wan = if fleet.nodes[from].site == fleet.nodes[to].site { 0.0 } else { rate };
        let money: f64 = route.iter().map(|&hop| fleet.network.hops[hop].usd_per_month(rate)).sum();
        let units = self.unit_costs();
        units.wan * wan + units.money * money
    }

    /// Returns whether a move with this pause fits the budget. A budget of 0 forbids every move.
    pub fn within_budget(&self, pause_seconds: f64) -> bool {
        self.pause_budget_seconds.is_none_or(|budget| budget > 0.0 && pause_seconds <= budget)
    }
}

impl<'a> Evaluator<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        Evaluator {
            scenario,
            busy: vec![0.0; scenario.fleet.nodes.len()],
            memory: vec![0.0; scenario.fleet.nodes.len()],
            load: vec![0.0; scenario.fleet.network.hops.len()],
            hops: Vec::new(),
            routes: Vec::new(),
            operator_seconds: vec![0.0; scenario.operators.len()],
            stream_seconds: vec![0.0; scenario.streams.len()],
            metrics: Terms::default(),
            breaches: Vec::new(),
            cores: 0.0,
            workers: Vec::new(),
            detours: Vec::new(),
        }
    }

    /// Returns how long the slowest path through an operator takes in the last placement.
    pub fn seconds_through(&self, operator: OperatorIndex) -> f64 {
        self.operator_seconds[operator]
    }

    /// Returns the hops that a stream takes in the last placement.
    fn route(&self, stream: usize) -> &[HopIndex] {
        &self.hops[self.routes[stream].clone()]
    }

    fn describe_detour(&self, stream: usize) -> pb::Detour {
        let Scenario { graph, fleet, .. } = self.scenario;
        let site = |&hop: &HopIndex| match fleet.network.ends(hop) {
            HopEnds::Up(node) => Some(fleet.nodes[node].site),
            HopEnds::Wan { to, .. } => Some(to),
            HopEnds::Down(_) => None,
        };
        let [from, to] = <[_; 2]>::from(graph.streams[stream]).map(|operator| graph.names[operator].clone());
        let sites = self.route(stream).iter().filter_map(site).map(|site| fleet.sites[site].name.clone());
        pb::Detour { from, to, sites: sites.collect() }
    }

    /// Fills in `metrics` and `breaches`. The cost means something only without breaches.
    pub fn cost(&mut self, placement: &[Option<NodeIndex>]) -> f64 {
        (self.metrics, self.cores) = (Terms::default(), 0.0);
        self.breaches.clear();
        self.operator_seconds.fill(0.0);
        self.stream_seconds.fill(0.0);
        self.price_operators(placement);
        self.route_streams(placement);
        self.price_hops();
        let copies = self.price_moves(placement);
        self.check_ceilings();
        let (units, metrics) = (self.scenario.unit_costs(), self.metrics);
        let term = |unit: f64, metric: f64| if unit > 0.0 { unit * metric } else { 0.0 };
        term(units.latency, metrics.latency)
            + term(units.wan, metrics.wan)
            + term(units.money, metrics.money)
            + term(units.downtime, metrics.downtime)
            + copies
    }

    fn price_operators(&mut self, placement: &[Option<NodeIndex>]) {
        let Scenario { operators, fleet, shared, max_utilisation, overheads, .. } = self.scenario;
        let mut take = |node: NodeIndex, cores: f64| {
            let host = &fleet.nodes[node];
            self.busy[node] += cores / (host.speed * host.cores);
            self.cores += cores / host.speed;
        };
        for (index, (operator, node)) in operators.iter().zip(placement).enumerate() {
            let Some(node) = *node else { continue };
            take(node, self.scenario.cores_on(index, node, |other| placement[other]));
            self.memory[node] += operator.bytes;
            self.workers.extend((overheads.worker_cores > 0.0).then_some((node, operator.pipeline)));
        }
        self.workers.sort_unstable();
        self.workers.dedup();
        self.workers.drain(..).for_each(|(node, _)| take(node, overheads.worker_cores));
        for (index, (operator, node)) in operators.iter().zip(placement).enumerate() {
            let Some(node) = *node else {
                self.breaches.push(Breach::Undeployed(index));
                self.metrics.latency = f64::INFINITY;
                continue;
            };
            if !self.scenario.permits(index, node) {
                self.breaches.push(Breach::Forbidden(index, node));
            }
            let host = &fleet.nodes[node];
            let utilisation = operator.cores / host.speed;
            if utilisation >= *max_utilisation {
                self.breaches.push(Breach::OperatorCpu { operator: index, node, utilisation });
            }
            let service = operator.cpu_seconds / (host.speed * host.cores.min(1.0));
            let neighbours = if *shared { self.busy[node] } else { 0.0 };
            self.operator_seconds[index] =
                operator.gather_seconds + queued_seconds(service, neighbours.max(operator.rate * service));
            self.metrics.latency += operator.paths * self.operator_seconds[index];
        }
        // Taking each total checks a node once, and leaves it clear for the next placement.
        for &node in placement.iter().flatten() {
            let (utilisation, bytes) =
                (std::mem::take(&mut self.busy[node]), std::mem::take(&mut self.memory[node]));
            if utilisation >= *max_utilisation {
                self.breaches.push(Breach::NodeCpu { node, utilisation });
            }
            if bytes > fleet.nodes[node].memory_bytes {
                self.breaches.push(Breach::Memory { node, bytes });
            }
        }
    }

    fn route_streams(&mut self, placement: &[Option<NodeIndex>]) {
        let Scenario { streams, graph, fleet, prices, chooses_routes, max_utilisation, .. } = self.scenario;
        let mut messages = 0.0;
        self.detours.clear();
        self.hops.clear();
        self.routes.clear();
        for (index, (stream, &(from, to))) in streams.iter().zip(&graph.streams).enumerate() {
            let start = self.hops.len();
            if let (Some(from), Some(to)) = (placement[from], placement[to]) {
                if !fleet.network.route(from, to, &mut self.hops) {
                    self.breaches.push(Breach::NoStreamRoute(index));
                    self.metrics.latency = f64::INFINITY;
                }
                let has_room = |hop: HopIndex| {
                    self.load[hop]
                        + stream.rate * fleet.network.hops[hop].transmission_seconds(stream.size_bytes)
                        < *max_utilisation
                };
                if *chooses_routes && fleet.network.go_round(&mut self.hops, start, has_room) {
                    self.detours.push(index);
                }
                if from != to {
                    self.stream_seconds[index] = self.scenario.overheads.crossing_seconds;
                }
                let (from, to) = (fleet.nodes[from].site, fleet.nodes[to].site);
                if from != to {
                    self.metrics.wan += stream.rate * stream.size_bytes;
                }
                if fleet.sites[from].kind != fleet.sites[to].kind {
                    self.metrics.money += stream.usd_per_month;
                    messages += stream.messages;
                }
            } else {
                (self.metrics.wan, self.metrics.money) = (f64::INFINITY, f64::INFINITY);
            }
            for &hop in &self.hops[start..] {
                self.metrics.money += fleet.network.hops[hop].usd_per_month(stream.rate * stream.size_bytes);
                self.load[hop] +=
                    stream.rate * fleet.network.hops[hop].transmission_seconds(stream.size_bytes);
            }
            self.routes.push(start..self.hops.len());
        }
        self.metrics.money += prices.for_hub(messages);
    }

    fn price_hops(&mut self) {
        let Scenario { streams, fleet, shared, max_utilisation, .. } = self.scenario;
        for ((stream, route), seconds) in streams.iter().zip(&self.routes).zip(&mut self.stream_seconds) {
            for &index in &self.hops[route.clone()] {
                let hop = fleet.network.hops[index];
                let service = hop.transmission_seconds(stream.size_bytes);
                let utilisation = if *shared { self.load[index] } else { stream.rate * service };
                *seconds += queued_seconds(service, utilisation) + hop.latency_seconds;
            }
            self.metrics.latency += stream.paths * *seconds;
        }
        for &hop in &self.hops {
            let utilisation = std::mem::take(&mut self.load[hop]);
            if utilisation >= *max_utilisation {
                self.breaches.push(Breach::Bandwidth { hop, utilisation });
            }
        }
    }

    fn check_ceilings(&mut self) {
        let Scenario { operators, graph, .. } = self.scenario;
        for &operator in &graph.order {
            let arrival = |&stream: &usize| {
                self.operator_seconds[graph.streams[stream].0] + self.stream_seconds[stream]
            };
            let seconds = graph.inputs[operator].iter().map(arrival).fold(0.0, f64::max)
                + self.operator_seconds[operator];
            self.operator_seconds[operator] = seconds;
            if operators[operator].max_latency_seconds.is_some_and(|ceiling| seconds > ceiling) {
                self.breaches.push(Breach::Latency { operator, seconds });
            }
        }
    }

    /// Returns the cost of what the moves copy ahead.
    fn price_moves(&mut self, placement: &[Option<NodeIndex>]) -> f64 {
        let (mut copies, mut route) = (0.0, Vec::new());
        for (operator, (from, to)) in self.scenario.current.iter().zip(placement).enumerate() {
            let Some(to) = to.filter(|to| from.is_some_and(|from| from != *to)) else { continue };
            let seconds = self.scenario.pause_with(operator, to, &mut route);
            copies += self.scenario.copy_cost(operator, to, &route);
            self.metrics.downtime = self.metrics.downtime.max(seconds);
            if seconds.is_infinite() {
                self.breaches.push(Breach::NoMoveRoute(operator));
            } else if !self.scenario.within_budget(seconds) {
                self.breaches.push(Breach::Downtime { operator, seconds });
            }
        }
        copies
    }
}

#[cfg(test)]
mod tests;
