//! Checks a request, so that the optimiser meets only sound figures.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
};

use weir_model::{
    Problems,
    pipeline::{check_millicores, tuning},
};
use weir_proto::v1 as pb;

use crate::tuner::MOST_PIPELINES;

const MOST_NODES: usize = 20_000;
/// Names are remembered.
const LONGEST_NAME: usize = 512;

pub(crate) fn validate(request: &pb::TuneRequest) -> Result<(), Problems> {
    let mut problems = Problems::default();
    problems.positive("", "interval_seconds", request.interval_seconds);
    if !problems.at_most("nodes", request.nodes.len(), MOST_NODES)
        || !problems.at_most("pipelines", request.pipelines.len(), MOST_PIPELINES)
    {
        return Err(problems);
    }
    let mut nodes = HashSet::new();
    for (index, node) in request.nodes.iter().enumerate() {
        let at = format!("nodes[{index}]");
        claim(&mut nodes, format!("{at}.name"), &node.name, &mut problems);
        problems.positive(&at, "capacity_millicores", node.capacity_millicores.into());
    }
    let mut pipelines = HashSet::new();
    for (index, pipeline) in request.pipelines.iter().enumerate() {
        let at = format!("pipelines[{index}]");
        claim(&mut pipelines, format!("{at}.name"), &pipeline.name, &mut problems);
        problems.positive(&at, "slo_p95_ms", pipeline.slo_p95_ms);
        problems.non_negative(&at, "p95_ms", pipeline.p95_ms());
        problems.non_negative(&at, "events_per_second", pipeline.events_per_second);
        problems.non_negative(&at, "processed_per_second", pipeline.processed_per_second());
        let bound = if pipeline.min_millicores.is_some() { "min" } else { "max" };
        let bounds = format!("{at}.{bound}_millicores");
        check_millicores(&bounds, pipeline.min_millicores, pipeline.max_millicores, &mut problems);
        tuning::check(&format!("{at}.tuning"), &pipeline.tuning.unwrap_or_default(), &mut problems);
        let mut hosts = HashSet::new();
        for (index, worker) in pipeline.workers.iter().enumerate() {
            let at = format!("{at}.workers[{index}]");
            claim(&mut hosts, format!("{at}.node"), &worker.node, &mut problems);
            if !nodes.contains(worker.node.as_str()) {
                let fix = problems.suggest(&worker.node, nodes.iter().copied());
                problems.add(format!("{at}.node"), format!("`{}` is not among the nodes", worker.node), fix);
            }
            problems.non_negative(&at, "used_millicores", worker.used_millicores);
            problems.non_negative(&at, "backlog_events", worker.backlog_events);
            problems.non_negative(&at, "lent_millicores", worker.lent_millicores());
            problems.non_negative(&at, "lendable_millicores", worker.lendable_millicores());
            problems.non_negative(&at, "demand_millicores", worker.demand_millicores());
            problems.non_negative(&at, "throttled_share", worker.throttled_share());
        }
    }
    problems.or(())
}

/// A worker that used CPU under a limit of 0 had no limit but its node.
pub(crate) fn with_limits(request: &pb::TuneRequest) -> Cow<'_, pb::TuneRequest> {
    let unlimited = |worker: &pb::TuneWorker| worker.limit_millicores == 0 && worker.used_millicores > 0.0;
    if !request.pipelines.iter().flat_map(|pipeline| &pipeline.workers).any(unlimited) {
        return Cow::Borrowed(request);
    }
    let capacities: HashMap<_, _> =
        request.nodes.iter().map(|node| (&node.name, node.capacity_millicores)).collect();
    let mut limited = request.clone();
    for worker in limited.pipelines.iter_mut().flat_map(|pipeline| &mut pipeline.workers) {
        let capacity = capacities.get(&worker.node).filter(|_| unlimited(worker));
        worker.limit_millicores = capacity.copied().unwrap_or(worker.limit_millicores);
    }
    Cow::Owned(limited)
}

fn claim<'a>(names: &mut HashSet<&'a str>, path: String, name: &'a str, problems: &mut Problems) {
    if name.is_empty() {
        problems.add(path, "the name is missing", "add one");
    } else if name.len() > LONGEST_NAME {
        problems.add(path, format!("the name is longer than {LONGEST_NAME} bytes"), "shorten it");
    } else if !names.insert(name) {
        problems.add(path, format!("`{name}` is listed twice"), "list it once");
    }
}
