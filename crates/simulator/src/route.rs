//! What an event sets off on a node, from the operator at which it enters there.

use std::collections::BTreeMap;

use weir_model::{
    graph::{OperatorIndex, StreamIndex},
    scenario::{fleet::NodeIndex, network::HopIndex},
};

use crate::Simulation;

/// All amounts are for one event that enters.
#[derive(Clone, Default)]
pub(crate) struct Route {
    /// The operators on the node that it reaches, each with the events that it gets.
    pub visits: Vec<(OperatorIndex, f64)>,
    pub sinks: Vec<(OperatorIndex, f64)>,
    pub exits: Vec<(StreamIndex, f64)>,
}

/// What a route costs at one moment, in seconds of its node's CPU.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub work: f64,
    /// The time that one event takes, alone, along the slowest path.
    pub passage: f64,
    /// Each operator has one thread, so the busiest bounds how many cores can be used.
    pub cores: f64,
}

/// A stream between two nodes. It queues only at its narrowest hop.
#[derive(Clone, Copy)]
pub(crate) struct Crossing {
    pub hop: HopIndex,
    pub seconds_per_event: f64,
    /// Latency, and one event's transmission on the other hops.
    pub delay: f64,
    pub between_sites: bool,
}

impl Route {
    pub fn new(simulation: &Simulation, placement: &[NodeIndex], entry: OperatorIndex) -> Route {
        let (graph, written) = (&simulation.scenario.graph, &simulation.written);
        let (mut route, mut reached) = (Route::default(), BTreeMap::from([(entry, 1.0)]));
        for operator in &graph.order {
            let Some(events) = reached.remove(operator) else { continue };
            route.visits.push((*operator, events));
            route.sinks.extend(graph.outputs[*operator].is_empty().then_some((*operator, events)));
            for &stream in &graph.outputs[*operator] {
                let passed = written.operators[*operator].selectivity.unwrap_or(1.0)
                    * written.streams[stream].share.unwrap_or(1.0);
                match graph.streams[stream].1 {
                    next if placement[next] == placement[entry] => {
                        *reached.entry(next).or_default() += events * passed
                    }
                    _ => route.exits.push((stream, events * passed)),
                }
            }
        }
        route
    }

    /// Returns the reference CPU seconds that so many events take beside their own work, if they come in at most so many batches.
    pub fn overhead(
        &self,
        scenario: &weir_model::scenario::Scenario,
        events: f64,
        most_batches: f64,
        has_crossed: bool,
    ) -> f64 {
        let batches = |share: &f64| (events * share).min(most_batches);
        let crossings = self.exits.iter().map(|(_, share)| share).chain(has_crossed.then_some(&1.0));
        let visit = |(operator, share): &(usize, f64)| {
            scenario.operators[*operator].batch_cpu_seconds * batches(share)
        };
        self.visits.iter().map(visit).sum::<f64>()
            + scenario.overheads.crossing_cpu_seconds * crossings.map(batches).sum::<f64>()
    }

    /// `seconds` is each operator's CPU time for an event.
    pub fn cost(&self, simulation: &Simulation, seconds: &[f64], node_cores: f64) -> Cost {
        let (mut cost, mut busiest, mut arrivals) = (Cost::default(), 0.0, BTreeMap::new());
        for &(operator, events) in &self.visits {
            let upstream =
                simulation.scenario.graph.upstream(operator).filter_map(|up| arrivals.get(&up).copied());
            let done = upstream.fold(0.0, f64::max) + seconds[operator];
            arrivals.insert(operator, done);
            (cost.work, cost.passage) = (cost.work + events * seconds[operator], cost.passage.max(done));
            busiest = f64::max(busiest, events * seconds[operator]);
        }
        Cost { cores: (cost.work / busiest).min(node_cores).max(1.0), ..cost }
    }
}

impl Crossing {
    /// `None` on one node, or with no route.
    pub fn new(simulation: &Simulation, placement: &[NodeIndex], stream: StreamIndex) -> Option<Crossing> {
        let (fleet, (from, to)) = (&simulation.scenario.fleet, simulation.scenario.graph.streams[stream]);
        let mut hops = Vec::new();
        fleet.network.route(placement[from], placement[to], &mut hops);
        let transmission = |hop: &HopIndex| {
            fleet.network.hops[*hop].transmission_seconds(simulation.scenario.streams[stream].size_bytes)
        };
        let hop = *hops.iter().max_by(|a, b| transmission(a).total_cmp(&transmission(b)))?;
        let passage: f64 =
            hops.iter().map(|hop| fleet.network.hops[*hop].latency_seconds + transmission(hop)).sum();
        Some(Crossing {
            hop,
            seconds_per_event: transmission(&hop),
            delay: passage - transmission(&hop) + simulation.scenario.overheads.crossing_seconds,
            between_sites: fleet.nodes[placement[from]].site != fleet.nodes[placement[to]].site,
        })
    }
}
