//! Broken constraints, and the messages that describe them.

use weir_proto::v1::{self as pb, ViolationKind};

use crate::{
    basics::{
        graph::{OperatorIndex, StreamIndex},
        units::{show_bytes, show_duration},
    },
    scenario::{
        Scenario,
        fleet::NodeIndex,
        network::{HopEnds, HopIndex},
    },
};

const MOST_NAMED: usize = 6;

/// A breach is a constraint that a placement breaks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Breach {
    Undeployed(OperatorIndex),
    Forbidden(OperatorIndex, NodeIndex),
    /// An operator runs on one core, however many its node has.
    OperatorCpu {
        operator: OperatorIndex,
        node: NodeIndex,
        utilisation: f64,
    },
    NodeCpu {
        node: NodeIndex,
        utilisation: f64,
    },
    Memory {
        node: NodeIndex,
        bytes: f64,
    },
    Bandwidth {
        hop: HopIndex,
        utilisation: f64,
    },
    NoStreamRoute(StreamIndex),
    NoMoveRoute(OperatorIndex),
    Downtime {
        operator: OperatorIndex,
        seconds: f64,
    },
    /// The slowest path to a sink takes longer than the sink's `max_latency`.
    Latency {
        operator: OperatorIndex,
        seconds: f64,
    },
}

impl Breach {
    pub fn describe(&self, scenario: &Scenario, placement: &[Option<NodeIndex>]) -> pb::Violation {
        let Scenario { fleet, graph, max_utilisation, .. } = scenario;
        let name = |operator: OperatorIndex| graph.names[operator].clone();
        let host = |node: NodeIndex| fleet.nodes[node].name.clone();
        let overloaded = |what: &str, utilisation: f64| {
            let (needed, limit) = (utilisation * 100.0, max_utilisation * 100.0);
            (
                format!("needs {needed:.1}% of {what}, and must stay under {limit:.0}%"),
                Some(utilisation - max_utilisation),
            )
        };
        let too_long = |what: &str, seconds: f64, bound: &str, most: Option<f64>| {
            let most = most.unwrap_or_default();
            let taken = if seconds.is_finite() { show_duration(seconds) } else { "ever".to_owned() };
            (format!("{what} {taken}, and {bound} is {}", show_duration(most)), Some(seconds - most))
        };
        let plain = |fault: &str| (fault.to_owned(), None);
        let (kind, subject, (fault, short_by)) = match *self {
            Breach::Undeployed(operator) => {
                (ViolationKind::Placement, name(operator), plain("is not deployed"))
            }
            Breach::Forbidden(operator, node) => {
                let fault =
                    format!("may not run on {}, by its pin, its allow or the node's schedulable", host(node));
                (ViolationKind::Placement, name(operator), plain(&fault))
            }
            Breach::OperatorCpu { operator, node, utilisation } => (
                ViolationKind::Cpu,
                name(operator),
                overloaded(&format!("one core of {}", host(node)), utilisation),
            ),
            Breach::NodeCpu { node, utilisation } => {
                (ViolationKind::Cpu, host(node), overloaded("its CPU", utilisation))
            }
            Breach::Memory { node, bytes } => {
                let has = fleet.nodes[node].memory_bytes;
                let fault = format!("needs {} of memory and has {}", show_bytes(bytes), show_bytes(has));
                (ViolationKind::Memory, host(node), (fault, Some(bytes - has)))
            }
            Breach::Bandwidth { hop, utilisation } => {
                let subject = match fleet.network.ends(hop) {
                    HopEnds::Up(node) => format!("{} uplink", host(node)),
                    HopEnds::Down(node) => format!("{} downlink", host(node)),
                    HopEnds::Wan { from, to } => {
                        format!("{} -> {}", fleet.sites[from].name, fleet.sites[to].name)
                    }
                };
                (ViolationKind::Bandwidth, subject, overloaded("its bandwidth", utilisation))
            }
            Breach::NoStreamRoute(stream) => {
                let (from, to) = graph.streams[stream];
                (ViolationKind::Route, format!("{} -> {}", name(from), name(to)), plain("has no route"))
            }
            Breach::NoMoveRoute(operator) => {
                (ViolationKind::Route, name(operator), plain("has no route to move by"))
            }
            Breach::Downtime { operator, seconds } => (
                ViolationKind::Downtime,
                name(operator),
                too_long("would pause for", seconds, "the budget", scenario.pause_budget_seconds),
            ),
            Breach::Latency { operator, seconds } => {
                let ceiling = scenario.operators[operator].max_latency_seconds;
                (
                    ViolationKind::Latency,
                    name(operator),
                    too_long("waits on its slowest path for", seconds, "its ceiling", ceiling),
                )
            }
        };
        let operators: Vec<String> = self.operators(scenario, placement).into_iter().map(name).collect();
        let mut message = format!("{subject} {fault}");
        if matches!(self, Breach::NodeCpu { .. } | Breach::Memory { .. } | Breach::Bandwidth { .. }) {
            let more = if operators.len() > MOST_NAMED { ", ..." } else { "" };
            message += &format!(" (for {}{more})", operators[..operators.len().min(MOST_NAMED)].join(", "));
        }
        pb::Violation {
            kind: kind.into(),
            message,
            subject,
            short_by: short_by.filter(|by| by.is_finite()),
            operators,
        }
    }

    fn operators(&self, scenario: &Scenario, placement: &[Option<NodeIndex>]) -> Vec<OperatorIndex> {
        let all = 0..placement.len();
        match *self {
            Breach::Undeployed(operator)
            | Breach::Forbidden(operator, _)
            | Breach::NoMoveRoute(operator)
            | Breach::OperatorCpu { operator, .. }
            | Breach::Downtime { operator, .. }
            | Breach::Latency { operator, .. } => vec![operator],
            Breach::NodeCpu { node, .. } | Breach::Memory { node, .. } => {
                all.filter(|&operator| placement[operator] == Some(node)).collect()
            }
            Breach::NoStreamRoute(stream) => <[_; 2]>::from(scenario.graph.streams[stream]).into(),
            Breach::Bandwidth { hop, .. } => {
                let sends_over_it = |from: OperatorIndex, to: OperatorIndex| {
                    let mut route = Vec::new();
                    placement[from].zip(placement[to]).is_some_and(|(from, to)| {
                        scenario.fleet.network.route(from, to, &mut route) && route.contains(&hop)
                    })
                };
                all.filter(|&from| scenario.graph.downstream(from).any(|to| sends_over_it(from, to)))
                    .collect()
            }
        }
    }
}
