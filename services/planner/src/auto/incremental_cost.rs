//! The cost model, kept up to date as operators move. A change costs only its own streams' hops.

use weir_model::{
    graph::{OperatorIndex, StreamIndex},
    scenario::{Scenario, Terms, fleet::NodeIndex, network::HopIndex},
};

use std::collections::HashMap;
use weir_model::scenario::fleet::Fleet;

/// A queue over its limit is priced as if at it. Its violation is counted apart, and the sums stay
/// small enough to subtract from exactly.
const HIGHEST_UTILISATION: f64 = 0.9999;

pub(super) type Change = (OperatorIndex, NodeIndex);

/// What a part adds to the whole.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Account {
    /// Without downtime.
    pub cost: f64,
    /// For each broken constraint, 1 and up to 1 more by how far it is broken.
    pub strain: f64,
}

#[derive(Clone, Default)]
struct NodeLoad {
    guests: Vec<OperatorIndex>,
    busy: f64,
    account: Account,
}

#[derive(Clone, Copy, Default)]
struct HopLoad {
    load: f64,
    /// Transmission times, weighted by paths.
    work: f64,
    account: Account,
}

pub(super) struct IncrementalCost<'a> {
    pub scenario: &'a Scenario,
    pub units: Terms,
    pub placement: Vec<NodeIndex>,
    pub pauses: Vec<f64>,
    pub total: Account,
    nodes: Vec<NodeLoad>,
    hops: Vec<HopLoad>,
    ceiling: f64,
    /// This many messages pass between edge and cloud each second.
    messages: f64,
    /// These are the routes of the streams that go round full links.
    detours: HashMap<StreamIndex, Vec<HopIndex>>,
    journal: Journal,
    /// Reused between calls.
    route: Vec<HopIndex>,
    streams: Vec<StreamIndex>,
    touched: Vec<NodeIndex>,
    pipelines: Vec<usize>,
    path_seconds: Vec<f64>,
}

/// What the last change overwrote. Most changes are taken back, and copying beats pricing again.
#[derive(Default)]
struct Journal {
    messages: f64,
    detours: Vec<(StreamIndex, Option<Vec<HopIndex>>)>,
    total: Account,
    operators: Vec<(OperatorIndex, NodeIndex, f64)>,
    nodes: Vec<(NodeIndex, f64, Account)>,
    hops: Vec<(HopIndex, HopLoad)>,
}

impl Account {
    fn replace(&mut self, part: &mut Account, new: Account) {
        self.cost += new.cost - part.cost;
        self.strain += new.strain - part.strain;
        *part = new;
    }
}

/// `load` and `limit` are in any one unit.
fn strain(broken: bool, load: f64, limit: f64) -> f64 {
    if broken { 2.0 - limit / load.max(f64::MIN_POSITIVE) } else { 0.0 }
}

impl<'a> IncrementalCost<'a> {
    pub fn new(scenario: &'a Scenario, placement: &[NodeIndex]) -> Self {
        let mut costs = IncrementalCost {
            scenario,
            units: scenario.unit_costs(),
            placement: placement.to_vec(),
            pauses: vec![0.0; placement.len()],
            total: Account::default(),
            nodes: vec![NodeLoad::default(); scenario.fleet.nodes.len()],
            hops: vec![HopLoad::default(); scenario.fleet.network.hops.len()],
            ceiling: scenario.max_utilisation.min(HIGHEST_UTILISATION),
            journal: Journal::default(),
            messages: 0.0,
            detours: HashMap::new(),
            pipelines: Vec::new(),
            route: Vec::new(),
            streams: Vec::new(),
            touched: Vec::new(),
            path_seconds: vec![0.0; placement.len()],
        };
        for (operator, &node) in placement.iter().enumerate() {
            costs.nodes[node].guests.push(operator);
            costs.book_move(operator, 1.0);
        }
        (0..costs.nodes.len()).for_each(|node| costs.price_node(node));
        (0..scenario.streams.len()).for_each(|stream| costs.book_stream(stream, 1.0));
        costs
    }

    /// No operator may be listed twice.
    pub fn apply(&mut self, changes: &[Change]) {
        (self.journal.total, self.journal.messages) = (self.total, self.messages);
        self.journal.detours.clear();
        self.journal.operators.clear();
        self.journal.nodes.clear();
        self.journal.hops.clear();
        let graph = &self.scenario.graph;
        let (mut streams, mut touched) =
            (std::mem::take(&mut self.streams), std::mem::take(&mut self.touched));
        for &(operator, _) in changes.iter() {
            streams.extend(graph.inputs[operator].iter().chain(&graph.outputs[operator]));
        }
        if changes.len() > 1 {
            streams.sort_unstable();
            streams.dedup();
        }
        streams.iter().for_each(|&stream| self.book_stream(stream, -1.0));
        for &(operator, node) in changes {
            self.journal.operators.push((operator, self.placement[operator], self.pauses[operator]));
            touched.extend([node, self.placement[operator]]);
            self.book_move(operator, -1.0);
            self.rehouse(operator, node);
            self.book_move(operator, 1.0);
        }
        streams.drain(..).for_each(|stream| self.book_stream(stream, 1.0));
        touched.sort_unstable();
        touched.dedup();
        touched.drain(..).for_each(|node| self.price_node(node));
        (self.streams, self.touched) = (streams, touched);
    }

    /// Takes back the last [`IncrementalCost::apply`].
    pub fn undo(&mut self) {
        (self.total, self.messages) = (self.journal.total, self.journal.messages);
        while let Some((stream, before)) = self.journal.detours.pop() {
            self.detours.remove(&stream);
            self.detours.extend(before.map(|route| (stream, route)));
        }
        while let Some((operator, node, pause)) = self.journal.operators.pop() {
            self.rehouse(operator, node);
            self.pauses[operator] = pause;
        }
        for (node, busy, account) in self.journal.nodes.drain(..) {
            (self.nodes[node].busy, self.nodes[node].account) = (busy, account);
        }
        self.journal.hops.drain(..).rev().for_each(|(hop, load)| self.hops[hop] = load);
    }

    fn rehouse(&mut self, operator: OperatorIndex, node: NodeIndex) {
        let guests = &mut self.nodes[std::mem::replace(&mut self.placement[operator], node)].guests;
        if let Some(place) = guests.iter().position(|guest| *guest == operator) {
            guests.swap_remove(place);
        }
        self.nodes[node].guests.push(operator);
    }

    fn book_move(&mut self, operator: OperatorIndex, sign: f64) {
        let (scenario, node) = (self.scenario, self.placement[operator]);
        if sign > 0.0 || scenario.operators[operator].copied_bytes > 0.0 {
            self.pauses[operator] = scenario.pause_with(operator, node, &mut self.route);
            self.total.cost += sign * scenario.copy_cost(operator, node, &self.route);
        }
        let (moved, pause) =
            (scenario.current[operator].is_some_and(|home| home != node), self.pauses[operator]);
        let broken = u8::from(!scenario.permits(operator, node))
            + u8::from(moved && !(pause.is_finite() && scenario.within_budget(pause)));
        self.total.strain += sign * 2.0 * f64::from(broken);
    }

    fn operator_seconds(&self, operator: OperatorIndex) -> f64 {
        let node = self.placement[operator];
        let (guest, host) = (&self.scenario.operators[operator], &self.scenario.fleet.nodes[node]);
        let service = guest.cpu_seconds / (host.speed * host.cores.min(1.0));
        let neighbours = if self.scenario.shared { self.nodes[node].busy } else { 0.0 };
        guest.gather_seconds + service / (1.0 - neighbours.max(guest.rate * service).min(self.ceiling))
    }

    fn price_node(&mut self, node: NodeIndex) {
        let (Scenario { operators, max_utilisation: limit, .. }, host) =
            (self.scenario, &self.scenario.fleet.nodes[node]);
        self.journal.nodes.push((node, self.nodes[node].busy, self.nodes[node].account));
        let (mut demand, mut heaviest, mut bytes, mut work, mut gathering) = (0.0, 0f64, 0.0, 0.0, 0.0);
        for &index in &self.nodes[node].guests {
            let guest = &operators[index];
            demand += self.scenario.cores_on(index, node, |other| Some(self.placement[other]));
            (heaviest, gathering) =
                (heaviest.max(guest.cores), gathering + guest.paths * guest.gather_seconds);
            (bytes, work) = (bytes + guest.bytes, work + guest.paths * guest.cpu_seconds);
        }
        if self.scenario.overheads.worker_cores > 0.0 {
            self.pipelines.extend(self.nodes[node].guests.iter().map(|&guest| operators[guest].pipeline));
            self.pipelines.sort_unstable();
            self.pipelines.dedup();
            demand += self.scenario.overheads.worker_cores * self.pipelines.drain(..).len() as f64;
        }
        let (busy, one_core, pace) =
            (demand / (host.speed * host.cores), heaviest / host.speed, host.speed * host.cores.min(1.0));
        self.nodes[node].busy = busy;
        let latency = if self.scenario.shared && heaviest <= busy * pace {
            // All wait alike, so one division serves.
            gathering + work / (pace * (1.0 - busy.min(self.ceiling)))
        } else {
            self.nodes[node]
                .guests
                .iter()
                .map(|&guest| operators[guest].paths * self.operator_seconds(guest))
                .sum()
        };
        let strain = strain(one_core >= *limit, one_core, *limit)
            + strain(busy >= *limit, busy, *limit)
            + strain(bytes > host.memory_bytes, bytes, host.memory_bytes);
        let new = Account { cost: self.units.latency * latency, strain };
        self.total.replace(&mut self.nodes[node].account, new);
    }

    /// Adds a stream to its hops, or with a `sign` of -1 takes it off.
    fn book_stream(&mut self, index: StreamIndex, sign: f64) {
        let Scenario { fleet, graph, streams, shared, max_utilisation: limit, .. } = self.scenario;
        let (from, to) = (self.placement[graph.streams[index].0], self.placement[graph.streams[index].1]);
        if from == to {
            return;
        }
        let (stream, [from_site, to_site]) = (&streams[index], [from, to].map(|node| fleet.nodes[node].site));
        let (traffic, mut latency) =
            (stream.rate * stream.size_bytes, self.scenario.overheads.crossing_seconds);
        let wan = if from_site == to_site { 0.0 } else { traffic };
        let is_billed = fleet.sites[from_site].kind != fleet.sites[to_site].kind;
        let mut money = if is_billed { stream.usd_per_month } else { 0.0 };
        if is_billed && self.scenario.prices.has_tiers() {
            let before = self.scenario.prices.for_hub(self.messages);
            self.messages += sign * stream.messages;
            self.total.cost += self.units.money * (self.scenario.prices.for_hub(self.messages) - before);
        }

        self.route.clear();
        if !fleet.network.route(from, to, &mut self.route) {
            self.total.strain += sign * 2.0;
        }
        if self.scenario.chooses_routes {
            self.choose_route(index, sign);
        }
        for &index in &self.route {
            let (hop, booked) = (&fleet.network.hops[index], &mut self.hops[index]);
            self.journal.hops.push((index, *booked));
            let service = hop.transmission_seconds(stream.size_bytes);
            booked.load += sign * stream.rate * service;
            money += hop.usd_per_month(traffic);
            latency += hop.latency_seconds;
            if *shared {
                booked.work += sign * stream.paths * service;
            } else {
                latency += service / (1.0 - (stream.rate * service).min(self.ceiling));
            }
            let cost = self.units.latency * booked.work / (1.0 - booked.load.min(self.ceiling));
            self.total.replace(
                &mut booked.account,
                Account { cost, strain: strain(booked.load >= *limit, booked.load, *limit) },
            );
        }
        self.total.cost += sign
            * (self.units.latency * stream.paths * latency + self.units.wan * wan + self.units.money * money);
    }

    /// Turns `route` into the one that a stream takes, or with a `sign` of -1 into the one that it took.
    fn choose_route(&mut self, index: StreamIndex, sign: f64) {
        let Scenario { fleet: Fleet { network, .. }, streams, max_utilisation, .. } = self.scenario;
        let has_room = |hop: HopIndex| {
            let own = streams[index].rate * network.hops[hop].transmission_seconds(streams[index].size_bytes);
            self.hops[hop].load + own < *max_utilisation
        };
        if sign > 0.0 && network.go_round(&mut self.route, 0, has_room) {
            self.journal.detours.push((index, self.detours.insert(index, self.route.clone())));
        } else if let Some(detour) = self.detours.remove(&index) {
            self.route.clone_from(&detour);
            self.journal.detours.push((index, Some(detour)));
        }
    }

    fn stream_seconds(&mut self, index: StreamIndex) -> f64 {
        let Scenario { fleet, graph, streams, shared, .. } = self.scenario;
        self.route.clear();
        fleet.network.route(
            self.placement[graph.streams[index].0],
            self.placement[graph.streams[index].1],
            &mut self.route,
        );
        let route = self.detours.get(&index).unwrap_or(&self.route);
        let seconds = |&hop: &HopIndex| {
            let service = fleet.network.hops[hop].transmission_seconds(streams[index].size_bytes);
            let load = if *shared { self.hops[hop].load } else { streams[index].rate * service };
            service / (1.0 - load.min(self.ceiling)) + fleet.network.hops[hop].latency_seconds
        };
        let crossing = if route.is_empty() { 0.0 } else { self.scenario.overheads.crossing_seconds };
        crossing + route.iter().map(seconds).sum::<f64>()
    }

    /// The strain of latency ceilings. They do not add up by parts, so this walks `operators`, which
    /// must have each after all that feed it.
    pub fn ceiling_strain(&mut self, operators: &[OperatorIndex]) -> f64 {
        let (graph, mut total) = (&self.scenario.graph, 0.0);
        for &operator in operators {
            let arrival = |&stream: &StreamIndex| {
                self.path_seconds[graph.streams[stream].0] + self.stream_seconds(stream)
            };
            let seconds = graph.inputs[operator].iter().map(arrival).fold(0.0, f64::max)
                + self.operator_seconds(operator);
            self.path_seconds[operator] = seconds;
            total += self.scenario.operators[operator]
                .max_latency_seconds
                .map_or(0.0, |most| strain(seconds > most, seconds, most));
        }
        total
    }

    /// Of these operators. A move without a route is strain, not downtime.
    pub fn longest_pause(&self, operators: impl Iterator<Item = OperatorIndex>) -> f64 {
        operators.map(|operator| self.pauses[operator]).filter(|pause| pause.is_finite()).fold(0.0, f64::max)
    }
}
