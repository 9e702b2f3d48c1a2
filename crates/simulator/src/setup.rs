//! Turns a scenario into the pipelines and the desired state that an analyzer would hold.

use std::{collections::BTreeMap, sync::Arc};

use weir_control::{
    limits,
    state::{Deployment, Node, Ownership, State},
};
use weir_model::{
    Problems, graph::OperatorIndex, labels, pipeline::priority::MEDIUM, scenario::Scenario, suggest,
};
use weir_operators::CATALOG;
use weir_planner::Options;
use weir_proto::v1::{self as pb, priority_rule::Rule};

use crate::{Settings, load};

const MOST_INTERVALS: f64 = 200_000.0;
/// Each path can carry a batch of its own.
const MOST_PATHS: f64 = 10_000.0;
/// With moves, every pair of sites is measured and every pipeline planned, in every interval.
const MOST_NODES_WITH_MOVES: usize = 256;
const FIRST_PLAN_ITERATIONS: u64 = 2000;

/// A scenario and settings that have been checked. Operators that streams join are one pipeline,
/// named after the first of them.
pub struct Simulation {
    pub(crate) written: pb::Scenario,
    pub(crate) scenario: Scenario,
    pub settings: Settings,
    /// The operators of each pipeline, and the pipeline of each operator.
    pub(crate) members: Vec<Vec<OperatorIndex>>,
    pub(crate) pipeline_of: Vec<usize>,
    /// The sources of each pipeline let events gather for this long at most.
    pub(crate) gather_seconds: Vec<f64>,
    pub(crate) state: State,
}

impl Simulation {
    /// Problems with the settings have paths that start with `--`.
    pub fn new(mut written: pb::Scenario, settings: Settings) -> Result<Simulation, Problems> {
        let mut scenario = Scenario::new(&written)?;
        if scenario.current.contains(&None) {
            let request = pb::PlanRequest { iterations: Some(FIRST_PLAN_ITERATIONS), ..Default::default() };
            let options = Options::new(&request, scenario.operators.len())?;
            written.placement = weir_planner::plan(&mut scenario, &options, &|| 0.0)
                .placement
                .into_iter()
                .chain(written.placement)
                .collect();
            scenario = Scenario::new(&written)?;
        }
        check(&scenario, &settings)?;
        let pipeline_of: Vec<usize> = scenario.operators.iter().map(|operator| operator.pipeline).collect();
        let mut members = vec![Vec::new(); pipeline_of.iter().max().map_or(0, |last| last + 1)];
        pipeline_of.iter().enumerate().for_each(|(operator, pipeline)| members[*pipeline].push(operator));
        let longest = |own: &Vec<usize>| {
            own.iter().map(|&index| written.operators[index].gather_seconds).fold(0.0, f64::max)
        };
        let gather_seconds = members.iter().map(longest).collect();
        let mut simulation = Simulation {
            written,
            scenario,
            settings,
            members,
            pipeline_of,
            gather_seconds,
            state: State::new(CATALOG),
        };
        simulation.state = simulation.first_state();
        Ok(simulation)
    }

    pub(crate) fn intervals(&self) -> u64 {
        (self.settings.duration / self.settings.interval).floor() as u64
    }

    /// A pipeline's name is also its deployment's uid.
    pub(crate) fn pipeline_name(&self, pipeline: usize) -> &String {
        &self.scenario.graph.names[self.members[pipeline][0]]
    }

    fn first_state(&self) -> State {
        let fleet = &self.scenario.fleet;
        let node = |node: &weir_model::scenario::fleet::Node| {
            let agent = pb::AgentHello {
                checkpoint_format: weir_proto::CHECKPOINT_FORMAT,
                name: node.name.clone(),
                site: fleet.sites[node.site].name.clone(),
                capacity_millicores: ((node.cores * 1000.0).round() as u32).max(1),
                lends: true,
                ..Default::default()
            };
            let labels = labels::layered(&agent.site, [&fleet.sites[node.site].labels, &node.labels]);
            let known =
                Node { agent, labels, unschedulable: !node.schedulable, connected: true, ..Node::default() };
            (weir_model::ids::NodeName::from(node.name.as_str()), Arc::new(known))
        };
        let deployments = (0..self.members.len()).map(|pipeline| {
            (
                weir_model::ids::PipelineName::from(self.pipeline_name(pipeline).as_str()),
                Arc::new(self.deployment(pipeline)),
            )
        });
        let mut state = State {
            nodes: fleet.nodes.iter().map(node).collect(),
            deployments: deployments.collect(),
            ..State::new(CATALOG)
        };
        limits::settle(&mut state);
        state
    }

    fn deployment(&self, pipeline: usize) -> Deployment {
        let Simulation { written, scenario, settings, .. } = self;
        let operator = |&index: &OperatorIndex| {
            let operator = written.operators[index].clone();
            let sorts = scenario.graph.inputs[index].is_empty() && settings.mix[MEDIUM] < 1.0;
            pb::Operator {
                priority: sorts.then(|| pb::PriorityRule { rule: Some(Rule::Field("priority".to_owned())) }),
                slo: operator.slo.or(operator
                    .max_latency_seconds
                    .map(|seconds| pb::Slo { p95_seconds: Some(seconds), ..Default::default() })),
                ..operator
            }
        };
        let streams = written
            .streams
            .iter()
            .zip(&scenario.graph.streams)
            .filter(|(_, (from, _))| self.pipeline_of[*from] == pipeline);
        let owner = |&index: &OperatorIndex| {
            let node = scenario.fleet.nodes[scenario.current[index]?].name.clone();
            Some((
                scenario.graph.names[index].as_str().into(),
                Ownership { node: node.into(), held: !settings.moves, ..Default::default() },
            ))
        };
        let name = self.pipeline_name(pipeline).clone();
        let definition = pb::Pipeline {
            name: name.clone(),
            slo: Some(pb::Slo { p95_seconds: Some(settings.slo), ..Default::default() }),
            operators: self.members[pipeline].iter().map(operator).collect(),
            streams: streams.map(|(stream, _)| stream.clone()).collect(),
            objective: written.objective,
            // A scenario has prices even if it names none, and a live pipeline does not.
            prices: Some(written.prices.unwrap_or_default()).map(|own| match own.tariff() {
                pb::Tariff::Unspecified => pb::Prices { tariff: pb::Tariff::AwsIotCore.into(), ..own },
                _ => own,
            }),
            pause_budget_seconds: written.pause_budget_seconds,
            cpu_limit: Some(pb::CpuLimit { lend: Some(settings.reflex), ..Default::default() }),
            scheduling: Some(settings.scheduling),
            shedding: settings.shedding.then(pb::Shedding::default),
            ..Default::default()
        };
        let operators: BTreeMap<_, _> = self.members[pipeline].iter().filter_map(owner).collect();
        Deployment {
            name: name.as_str().into(),
            uid: name,
            pipeline: Arc::new(definition),
            operators,
            ..Default::default()
        }
    }
}

fn check(scenario: &Scenario, settings: &Settings) -> Result<(), Problems> {
    let (mut problems, graph) = (Problems::default(), &scenario.graph);
    if settings.interval < 1.0 || settings.interval.fract() != 0.0 {
        problems.add("--interval", "an interval is a whole number of seconds", "write it like 15s");
    } else if !(1.0..=MOST_INTERVALS).contains(&(settings.duration / settings.interval)) {
        let length = weir_model::units::show_duration(settings.duration);
        let message = format!("a run has from 1 to 200,000 intervals, and this one lasts {length}");
        problems.add(
            "--duration",
            message,
            "set it, or --interval; by default a run is as long as its trace",
        );
    }
    let sources = || (0..graph.names.len()).filter(|&operator| graph.inputs[operator].is_empty());
    let source_names = || sources().map(|source| graph.names[source].as_str());
    for (name, trace) in &settings.traces {
        if !name.is_empty() && source_names().all(|source| source != name) {
            problems.add("--trace", format!("no source is called `{name}`"), suggest(name, source_names()));
        } else if load::mean(trace, settings) == 0.0 {
            problems.add(
                "--trace",
                "a trace has no load in the time that is simulated",
                "change --skip or --duration",
            );
        }
    }
    for (name, factor) in &settings.drifts {
        graph.require("--drift".to_owned(), name, &mut problems);
        problems.positive("", "--drift", *factor);
    }
    if sources().map(|source| scenario.operators[source].paths).sum::<f64>() > MOST_PATHS {
        problems.add(
            "streams",
            "there are more than 10,000 paths from sources to sinks",
            "simulate a part of it",
        );
    }
    if settings.moves && scenario.fleet.nodes.len() > MOST_NODES_WITH_MOVES {
        problems.add("nodes", "moves are simulated on at most 256 nodes", "add --no-moves");
    }
    let stuck = [pb::ViolationKind::Route, pb::ViolationKind::Placement];
    for violation in scenario
        .evaluate(&scenario.current)
        .violations
        .iter()
        .filter(|violation| stuck.contains(&violation.kind()))
    {
        problems.add("placement", &violation.message, "start from a placement in which events can flow");
    }
    problems.or(())
}
