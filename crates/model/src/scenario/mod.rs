//! A validated scenario, with everything worked out that no placement changes.

pub mod algorithm;
pub mod cost;
pub mod fleet;
pub mod network;

use weir_proto::v1 as pb;

pub use crate::pipeline::figures::Terms;
use crate::{
    basics::{
        graph::{Graph, OperatorIndex},
        labels,
        problem::Problems,
    },
    pipeline::{
        figures::{check_figures, check_latency_bounds, check_overheads, check_weights},
        prices::Prices,
    },
};
use fleet::{Fleet, NodeIndex, Place};

pub const SECONDS_PER_MONTH: f64 = 2_592_000.0;
pub const DEFAULT_MAX_UTILISATION: f64 = 0.9;

/// Downtime is scaled by this many seconds when there is no pause budget.
const DEFAULT_DOWNTIME_SCALE: f64 = 10.0;

/// A placement holds each operator's node, or `None` if the operator is not deployed.
pub type Placement = Vec<Option<NodeIndex>>;

#[derive(Debug)]
pub struct Scenario {
    pub fleet: Fleet,
    pub graph: Graph,
    pub operators: Vec<Operator>,
    pub streams: Vec<Stream>,
    pub current: Placement,
    /// The weights add up to 1.
    pub weights: Terms,
    pub scales: Terms,
    pub pause_budget_seconds: Option<f64>,
    pub restart_seconds: f64,
    pub overheads: pb::Overheads,
    pub prices: Prices,
    /// If this is set, a stream goes round links that have no room for it.
    pub chooses_routes: bool,
    pub max_utilisation: f64,
    /// If this is set, neighbours on a node or link slow each other.
    pub shared: bool,
    /// This wait is summed over all paths, and is the same in every placement.
    pub window_wait_seconds: f64,
}

#[derive(Debug, Default)]
pub struct Operator {
    /// This many events reach the operator each second.
    pub rate: f64,
    pub cpu_seconds: f64,
    /// They come in this many batches each second.
    pub batches: f64,
    pub batch_cpu_seconds: f64,
    /// A move pauses it for this long beside a restart and the time on the route.
    pub pause_seconds: f64,
    /// It keeps this many reference cores busy, wherever it runs.
    pub cores: f64,
    /// An event waits this long in a source, on average, for its batch to gather.
    pub gather_seconds: f64,
    /// Operators that streams join have the same number.
    pub pipeline: usize,
    /// It needs this much memory, for both code and state.
    pub bytes: f64,
    /// A move carries the first while the operator is paused, and the second before.
    pub paused_bytes: f64,
    pub copied_bytes: f64,
    /// This many source-to-sink paths pass through the operator.
    pub paths: f64,
    pub max_latency_seconds: Option<f64>,
    pub pin: Option<NodeIndex>,
    /// An empty list allows every node.
    pub allow: Vec<Place>,
}

#[derive(Clone, Debug, Default)]
pub struct Stream {
    pub rate: f64,
    pub size_bytes: f64,
    pub batches: f64,
    /// A provider counts this many messages each second.
    pub messages: f64,
    pub paths: f64,
    /// The stream costs this much if it crosses between edge and cloud.
    pub usd_per_month: f64,
}

impl Scenario {
    pub fn new(message: &pb::Scenario) -> Result<Scenario, Problems> {
        let mut problems = Problems::default();
        let fleet = Fleet::check(message, &mut problems);
        let graph = Graph::check(&message.operators, &message.streams, &mut problems);
        let operators = message.operators.iter().enumerate().map(|(index, operator)| {
            let at = format!("operators[{index}]");
            check_figures(&at, operator, &mut problems);
            if let Some(graph) = &graph {
                check_source_figures(&at, operator, graph.inputs[index].is_empty(), &mut problems);
                check_latency_bounds(&at, operator, graph.outputs[index].is_empty(), &mut problems);
            }
            constraints(&at, operator, message.placement.get(&operator.name), &fleet, &mut problems)
        });
        let operators: Vec<Operator> = operators.collect();
        for (index, stream) in message.streams.iter().enumerate() {
            check_share(&format!("streams[{index}]"), "share", stream.share.unwrap_or(1.0), &mut problems);
        }
        let weights = check_weights(message.objective, &mut problems);
        let prices = Prices::check(message.prices, &mut problems);
        let overheads = check_overheads(message.overheads, &mut problems);
        let budget = message
            .pause_budget_seconds
            .map(|value| problems.non_negative("", "pause_budget_seconds", value));
        let restart_seconds = problems.non_negative("", "restart_seconds", message.restart_seconds);
        let max_utilisation = message.max_utilisation.unwrap_or(DEFAULT_MAX_UTILISATION);
        if max_utilisation == 0.0 {
            problems.positive("", "max_utilisation", max_utilisation);
        }
        check_share("", "max_utilisation", max_utilisation, &mut problems);
        let Some(graph) = graph else { return Err(problems) };

        let mut current: Placement = operators.iter().map(|operator| operator.pin).collect();
        for (name, node) in &message.placement {
            let node = fleet.require_node(format!("placement.{name}"), node, &mut problems);
            if let Some(operator) = graph.require(format!("placement.{name}"), name, &mut problems) {
                current[operator] = node;
            }
        }
        let mut scenario = problems.or(Scenario {
            streams: vec![Stream::default(); graph.streams.len()],
            fleet,
            graph,
            operators,
            current,
            weights,
            scales: Terms::default(),
            pause_budget_seconds: budget,
            restart_seconds,
            overheads,
            prices,
            chooses_routes: message.routing() == pb::Routing::Chosen,
            max_utilisation,
            shared: message.queueing() != pb::Queueing::Isolated,
            window_wait_seconds: 0.0,
        })?;
        scenario.count_paths();
        scenario.number_pipelines();
        scenario.follow_flows(message);
        scenario.set_scales()?;
        Ok(scenario)
    }

    pub fn set_objective(&mut self, objective: pb::Objective) -> Result<(), Problems> {
        let mut problems = Problems::default();
        let weights = check_weights(Some(objective), &mut problems);
        self.weights = problems.or(weights)?;
        Ok(())
    }

    /// Returns whether `pin`, `allow` and `schedulable` let an operator be on a node.
    pub fn permits(&self, operator: OperatorIndex, node: NodeIndex) -> bool {
        let Operator { pin, allow, .. } = &self.operators[operator];
        let host = &self.fleet.nodes[node];
        pin.map_or(host.schedulable, |pin| pin == node)
            && (allow.is_empty()
                || allow.contains(&Place::Node(node))
                || allow.contains(&Place::Site(host.site)))
    }

    fn count_paths(&mut self) {
        let graph = &self.graph;
        let mut from_sources = vec![0.0; self.operators.len()];
        for &operator in &graph.order {
            from_sources[operator] =
                graph.upstream(operator).map(|up| from_sources[up]).sum::<f64>().max(1.0);
        }
        let mut to_sinks = vec![0.0; self.operators.len()];
        for &operator in graph.order.iter().rev() {
            to_sinks[operator] = graph.downstream(operator).map(|down| to_sinks[down]).sum::<f64>().max(1.0);
            self.operators[operator].paths = from_sources[operator] * to_sinks[operator];
        }
        for (stream, &(from, to)) in self.streams.iter_mut().zip(&graph.streams) {
            stream.paths = from_sources[from] * to_sinks[to];
        }
    }

    fn number_pipelines(&mut self) {
        let (graph, mut is_numbered, mut number) = (&self.graph, vec![false; self.operators.len()], 0);
        for first in 0..is_numbered.len() {
            let (is_new, mut frontier) = (!is_numbered[first], vec![first]);
            while let Some(operator) = frontier.pop() {
                if !std::mem::replace(&mut is_numbered[operator], true) {
                    self.operators[operator].pipeline = number;
                    frontier.extend(graph.upstream(operator).chain(graph.downstream(operator)));
                }
            }
            number += usize::from(is_new);
        }
    }

    /// Returns the reference cores that an operator takes on `node`, with its ends of the streams that leave there.
    pub fn cores_on(
        &self,
        operator: OperatorIndex,
        node: NodeIndex,
        node_of: impl Fn(OperatorIndex) -> Option<NodeIndex>,
    ) -> f64 {
        let (graph, own) = (&self.graph, self.operators[operator].cores);
        if self.overheads.crossing_cpu_seconds == 0.0 {
            return own;
        }
        let crosses = |&&stream: &&usize| {
            let (from, to) = graph.streams[stream];
            node_of(if from == operator { to } else { from }).is_some_and(|other| other != node)
        };
        let crossing = graph.inputs[operator].iter().chain(&graph.outputs[operator]).filter(crosses);
        own + self.overheads.crossing_cpu_seconds
            * crossing.map(|&stream| self.streams[stream].batches).sum::<f64>()
    }

    fn follow_flows(&mut self, message: &pb::Scenario) {
        for &index in &self.graph.order {
            let given = &message.operators[index];
            let inputs = self.graph.inputs[index].iter().map(|&stream| &self.streams[stream]);
            let rate = given.rate.unwrap_or_else(|| inputs.clone().map(|stream| stream.rate).sum());
            let gathered = given.rate.map(|rate| rate.min(given.gather_seconds.recip()));
            let batches =
                gathered.unwrap_or_else(|| inputs.clone().map(|stream| stream.batches).fold(0.0, f64::max));
            let mean_size = || inputs.map(|stream| stream.rate * stream.size_bytes).sum::<f64>() / rate;
            let size = given.event_size_bytes.unwrap_or_else(|| if rate > 0.0 { mean_size() } else { 0.0 });

            let operator = &mut self.operators[index];
            operator.rate = rate;
            operator.cpu_seconds = given.cpu_seconds;
            operator.batch_cpu_seconds = given.batch_cpu_seconds.unwrap_or(self.overheads.batch_cpu_seconds);
            operator.pause_seconds = given.pause_seconds.unwrap_or(self.overheads.pause_seconds);
            (operator.batches, operator.cores) =
                (batches, rate * given.cpu_seconds + batches * operator.batch_cpu_seconds);
            // A slow source sends each event as it falls due.
            operator.gather_seconds = if gathered < given.rate { given.gather_seconds / 2.0 } else { 0.0 };
            let state = given.state_bytes.unwrap_or(given.window * size);
            let paused = given.paused_state_bytes.unwrap_or(state).min(state);
            operator.bytes = given.memory_bytes + given.cached_state_bytes.unwrap_or(state);
            (operator.paused_bytes, operator.copied_bytes) = (given.memory_bytes + paused, state - paused);
            if rate > 0.0 {
                self.window_wait_seconds += operator.paths * given.window / rate;
            }
            for &output in &self.graph.outputs[index] {
                let stream = &mut self.streams[output];
                stream.rate =
                    rate * given.selectivity.unwrap_or(1.0) * message.streams[output].share.unwrap_or(1.0);
                stream.size_bytes = size * given.size_ratio.unwrap_or(1.0);
                stream.batches = stream.rate.min(batches);
                stream.messages = self.prices.messages_per_second(stream.rate, stream.size_bytes);
                stream.usd_per_month = self.prices.for_stream(stream.messages);
            }
        }
    }

    fn set_scales(&mut self) -> Result<(), Problems> {
        let sources = self.operators.iter().zip(&self.graph.inputs).filter(|(_, inputs)| inputs.is_empty());
        let paths: f64 = sources.map(|(source, _)| source.paths).sum();
        // Without the overheads, latency would outweigh all else on a fleet whose links are short.
        let work: f64 =
            self.operators.iter().map(|own| own.paths * (own.cpu_seconds + own.gather_seconds)).sum();
        let span = self.fleet.network.span_seconds() + self.overheads.crossing_seconds;
        self.scales = Terms {
            latency: 2.0 * span * paths + work,
            wan: self.streams.iter().map(|stream| stream.rate * stream.size_bytes).sum(),
            money: self.streams.iter().map(|stream| stream.usd_per_month).sum::<f64>()
                + self.prices.for_hub(self.streams.iter().map(|stream| stream.messages).sum()),
            downtime: self.pause_budget_seconds.unwrap_or(DEFAULT_DOWNTIME_SCALE),
        };
        // The scale assumes that every stream also takes the most expensive link.
        let metered = self.fleet.network.hops.iter().map(|hop| hop.usd_per_month(self.scales.wan));
        self.scales.money += metered.fold(0.0, f64::max);
        let mut problems = Problems::default();
        if !(self.scales.latency + self.scales.wan + self.scales.money + self.window_wait_seconds).is_finite()
        {
            let message = "the graph's paths or flows are too large to count";
            problems.add("streams", message, "check its selectivities and size ratios, or split it");
        }
        problems.or(())
    }
}

/// Returns the nodes that a selector picks, or `None` for a name. A scenario's names may contain `=`.
fn selected(path: &str, place: &str, fleet: &Fleet, problems: &mut Problems) -> Option<Vec<NodeIndex>> {
    let nodes = (labels::is_selector(place) && fleet.find(place).is_none()).then(|| fleet.select(place))?;
    if nodes.is_empty() {
        problems.add(path, format!("no node has the labels `{place}`"), "label a node or its site");
    }
    Some(nodes)
}

fn constraints(
    at: &str,
    operator: &pb::Operator,
    now: Option<&String>,
    fleet: &Fleet,
    problems: &mut Problems,
) -> Operator {
    let mut allow = Vec::new();
    for (index, place) in operator.allow.iter().enumerate() {
        let path = format!("{at}.allow[{index}]");
        match selected(&path, place, fleet, problems) {
            Some(nodes) => allow.extend(nodes.into_iter().map(Place::Node)),
            None => allow.extend(fleet.require_place(path, place, problems)),
        }
    }
    let (path, now) = (format!("{at}.pin"), now.and_then(|node| fleet.node(node)));
    let is_allowed = |node: NodeIndex| {
        allow.contains(&Place::Node(node)) || allow.contains(&Place::Site(fleet.nodes[node].site))
    };
    let pin = match selected(&path, &operator.pin, fleet, problems) {
        Some(nodes) => nodes.into_iter().min_by_key(|node| (!is_allowed(*node), Some(*node) != now)),
        None if operator.pin.is_empty() => None,
        None => fleet.require_node(path, &operator.pin, problems),
    };
    Operator { pin, allow, max_latency_seconds: operator.max_latency_seconds, ..Operator::default() }
}

fn check_source_figures(at: &str, operator: &pb::Operator, is_source: bool, problems: &mut Problems) {
    let name = &operator.name;
    for (field, key, example, value) in [
        ("rate", "rate", "2000", operator.rate),
        ("event_size_bytes", "event_size", "400B", operator.event_size_bytes),
    ] {
        let (message, fix) = match (is_source, value) {
            (true, None) => (
                format!("`{name}` has no input, so it is a source and needs `{key}`"),
                format!("add `{key}: {example}`, or a stream to it"),
            ),
            (false, Some(_)) => {
                (format!("only a source takes `{key}`, and `{name}` has an input"), format!("remove `{key}`"))
            }
            _ => continue,
        };
        problems.add(format!("{at}.{field}"), message, fix);
    }
}

fn check_share(parent: &str, field: &str, share: f64, problems: &mut Problems) {
    if !(0.0..=1.0).contains(&share) {
        problems.add(
            crate::basics::problem::join(parent, field),
            format!("{share} is not a share"),
            "use a number from 0 to 1",
        );
    }
}
