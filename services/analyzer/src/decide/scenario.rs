//! Writes a running pipeline and its fleet down as a scenario, from what was measured.

use std::collections::BTreeMap;

use weir_model::{fleet::Fleet, pipeline::bounds, slo, streams};
use weir_proto::v1 as pb;

use super::{health::assess, placement::anchor};
use crate::state::{self, State};

/// Bandwidth is not probed. These stand in where the fleet file is silent.
const DEFAULT_LAN_BPS: f64 = 1e9;
const DEFAULT_WAN_BPS: f64 = 1e8;
/// A node that others have filled is still a node.
const LEAST_CORES: f64 = 0.01;

/// The error says what has not been measured.
pub fn build(
    state: &State,
    declared: Option<&Fleet>,
    snapshot: &pb::Snapshot,
    deployment: &pb::Deployment,
    metrics: &pb::PipelineMetrics,
) -> Result<pb::Scenario, String> {
    let mut scenario = fleet(state, declared, snapshot, Some(deployment));
    let pb::Pipeline { objective, prices, pause_budget_seconds, .. } = *state::pipeline(deployment);
    (scenario.objective, scenario.prices, scenario.pause_budget_seconds) =
        (objective, prices, pause_budget_seconds);
    add_pipeline(&mut scenario, deployment, metrics, "").map(|()| scenario)
}

/// Every pipeline on the whole fleet, and what was left out.
pub fn whole(
    state: &State,
    declared: Option<&Fleet>,
    snapshot: &pb::Snapshot,
) -> (pb::Scenario, Vec<String>) {
    let (mut scenario, mut terms) = (fleet(state, declared, snapshot, None), Vec::new());
    let is_absent = |name: &&String| scenario.nodes.iter().all(|node| node.name != **name);
    let mut warnings: Vec<_> = state
        .nodes
        .keys()
        .filter(is_absent)
        .map(|name| format!("{name} is left out, since it does not report"))
        .collect();
    for (name, deployment) in &state.deployments {
        let pb::Pipeline { objective, prices, pause_budget_seconds, .. } = *state::pipeline(deployment);
        let added = assess(deployment, snapshot)
            .and_then(|health| add_pipeline(&mut scenario, deployment, health.metrics, &format!("{name}/")));
        match added {
            Ok(()) => terms.push((objective, prices, pause_budget_seconds)),
            Err(why) => warnings.push(format!("{name} is left out, since {why}")),
        }
    }
    terms.dedup();
    match terms[..] {
        [] => {}
        [shared] => (scenario.objective, scenario.prices, scenario.pause_budget_seconds) = shared,
        _ => warnings.push(
            "the pipelines differ in `objective`, `prices` or `pause_budget`, so the defaults stand"
                .to_owned(),
        ),
    }
    (scenario, warnings)
}

/// With `viewpoint`, as much of it as is left for that pipeline.
fn fleet(
    state: &State,
    declared: Option<&Fleet>,
    snapshot: &pb::Snapshot,
    viewpoint: Option<&pb::Deployment>,
) -> pb::Scenario {
    let nodes: Vec<pb::Node> = snapshot
        .nodes
        .iter()
        .filter_map(|measured| node(state, declared, snapshot, viewpoint, measured))
        .collect();
    let (sites, links) = network(state, declared, snapshot, &nodes);
    pb::Scenario { sites, links, nodes, ..Default::default() }
}

/// All of it or nothing, with `prefix` before its operators' names.
fn add_pipeline(
    scenario: &mut pb::Scenario,
    deployment: &pb::Deployment,
    metrics: &pb::PipelineMetrics,
    prefix: &str,
) -> Result<(), String> {
    let (pipeline, nodes) = (state::pipeline(deployment), &scenario.nodes);
    let renamed = |name: &str| format!("{prefix}{name}");
    // Dead letters are rare and in no hurry, so their paths must not pull at the others.
    let (flow, mut placement) = (streams::main_flow(pipeline), state::placement(deployment));
    placement.retain(|name, _| flow.contains(name.as_str()));
    if let Some(silent) = placement.values().find(|host| nodes.iter().all(|node| node.name != **host)) {
        return Err(format!("{silent} is not connected"));
    }
    let objectives = slo::objectives(pipeline);
    let exists = |place: &String| nodes.iter().any(|node| node.name == *place || node.site == *place);
    let measured = |name: &str| metrics.operators.iter().find(|measured| measured.name == name);
    let stream = |written: &pb::Stream| {
        let share = measured(&written.from).and_then(|from| from.output_shares.get(&written.to));
        // Dead letters on the same stream can make it more than 1.
        pb::Stream {
            share: share.map(|share| share.min(1.0)),
            from: renamed(&written.from),
            to: renamed(&written.to),
            ..written.clone()
        }
    };
    let in_flow =
        |stream: &&pb::Stream| flow.contains(stream.from.as_str()) && streams::carries_results(stream);
    let operators =
        pipeline.operators.iter().filter(|written| flow.contains(written.name.as_str())).map(|written| {
            let measured = measured(&written.name);
            let is_source = pipeline.streams.iter().all(|stream| stream.to != written.name);
            let mut operator = measured
                .and_then(|measured| operator(written, measured, is_source))
                .ok_or(format!("the load on `{}` is not known", written.name))?;
            let owner = deployment.operators.get(&written.name);
            let fixed = owner.filter(|owner| owner.held || anchor(written).is_some());
            (operator.name, operator.pin) =
                (renamed(&written.name), fixed.map(|owner| owner.node.clone()).unwrap_or_default());
            operator.allow.retain(exists);
            if let Some(owner) = owner.filter(|owner| !owner.avoids.is_empty()) {
                let is_allowed = |node: &&pb::Node| {
                    (written.allow.is_empty()
                        || written.allow.contains(&node.name)
                        || written.allow.contains(&node.site))
                        && (node.name == owner.node || !owner.avoids.contains_key(&node.name))
                };
                operator.allow = nodes.iter().filter(is_allowed).map(|node| node.name.clone()).collect();
            }
            if streams::is_sink(pipeline, &written.name) {
                // All priorities take the same path, so it has to do for the most demanding.
                let tightest = written
                    .slo
                    .or(pipeline.slo)
                    .map(|_| slo::range(&objectives, |sink, _| sink == written.name).0);
                operator.max_latency_seconds = written.max_latency_seconds.or(tightest);
            }
            Ok(operator)
        });
    let operators: Vec<_> = operators.collect::<Result<_, String>>()?;
    scenario.operators.extend(operators);
    scenario.streams.extend(pipeline.streams.iter().filter(in_flow).map(stream));
    scenario.placement.extend(placement.into_iter().map(|(name, node)| (renamed(&name), node)));
    Ok(())
}

/// A figure in the pipeline's file stands in only for what has had no events to be measured by.
fn operator(written: &pb::Operator, measured: &pb::OperatorMetrics, is_source: bool) -> Option<pb::Operator> {
    let offered = measured.offered_per_second?;
    let levels = measured.levels.clone().unwrap_or_default();
    let size = measured.input_size_bytes.or(written.event_size_bytes).unwrap_or_default();
    let size_ratio = measured.output_size_bytes.filter(|_| size > 0.0).map(|output| output / size);
    Some(pb::Operator {
        rate: is_source.then_some(offered),
        event_size_bytes: is_source.then_some(size),
        cpu_seconds: measured.cpu_seconds_per_event.unwrap_or(written.cpu_seconds),
        selectivity: measured.selectivity.or(written.selectivity),
        size_ratio: size_ratio.or(written.size_ratio),
        // A move carries the queue too. A source's backlog is still in its file.
        state_bytes: Some(
            levels.state_bytes as f64 + if is_source { 0.0 } else { levels.backlog_events as f64 * size },
        ),
        config: None,
        files: BTreeMap::new(),
        ..written.clone()
    })
}

/// From a `viewpoint`: with what other pipelines use taken off, and no more CPU than a worker may be given.
fn node(
    state: &State,
    declared: Option<&Fleet>,
    snapshot: &pb::Snapshot,
    viewpoint: Option<&pb::Deployment>,
    measured: &pb::NodeMetrics,
) -> Option<pb::Node> {
    let (name, capacity) = (&measured.name, measured.capacity?);
    let known = state.nodes.get(name).filter(|node| node.connected)?;
    let others =
        || snapshot.pipelines.iter().filter(|other| viewpoint.is_some_and(|own| other.uid != own.uid));
    let used: f64 = others()
        .flat_map(|other| &other.workers)
        .filter(|worker| worker.node == *name)
        .map(|worker| worker.used_millicores)
        .sum();
    let hosted = others().flat_map(|other| &other.operators).filter(|operator| operator.node == *name);
    let stored: f64 = hosted.filter_map(|operator| Some(operator.levels.as_ref()?.state_bytes as f64)).sum();
    let most = viewpoint.map_or(u32::MAX, |own| *bounds(state::pipeline(own)).end());
    let bandwidth_bps = declared.and_then(|fleet| Some(fleet.nodes[fleet.node(name)?].lan.bandwidth_bps));
    Some(pb::Node {
        name: name.clone(),
        site: known.agent.site.clone(),
        cores: Some(((f64::from(capacity.millicores) - used).min(most.into()) / 1000.0).max(LEAST_CORES)),
        speed: Some(capacity.speed),
        memory_bytes: Some((capacity.memory_bytes as f64 - stored).max(0.0)),
        lan: Some(pb::Lan { latency_seconds: None, bandwidth_bps }),
        schedulable: Some(known.is_open()),
        labels: BTreeMap::new(),
    })
}

/// Two sites have a link only if a probe has crossed it.
fn network(
    state: &State,
    declared: Option<&Fleet>,
    snapshot: &pb::Snapshot,
    nodes: &[pb::Node],
) -> (Vec<pb::Site>, Vec<pb::Link>) {
    let site_of: BTreeMap<&str, &str> =
        nodes.iter().map(|node| (node.name.as_str(), node.site.as_str())).collect();
    let mut latencies: BTreeMap<(&str, &str), f64> = BTreeMap::new();
    for link in &snapshot.links {
        if let (Some(&a), Some(&b)) = (site_of.get(link.from.as_str()), site_of.get(link.to.as_str())) {
            let least = latencies.entry((a.min(b), a.max(b))).or_insert(f64::INFINITY);
            *least = least.min(link.latency_seconds);
        }
    }
    // A probe crosses two access links, and between sites the WAN as well.
    let access = |site: &str| latencies.get(&(site, site)).map_or(0.0, |latency| latency / 2.0);
    let site = |(&node, &name): (&&str, &&str)| {
        let written = declared.and_then(|fleet| Some(&fleet.sites[fleet.site(name)?]));
        let reported = state
            .nodes
            .get(node)
            .map(|node| node.agent.site_kind())
            .filter(|kind| *kind != pb::SiteKind::Unspecified);
        let kind = written.map(|site| site.kind).or(reported).unwrap_or(pb::SiteKind::Edge);
        let bandwidth_bps = Some(written.map_or(DEFAULT_LAN_BPS, |site| site.lan.bandwidth_bps));
        let lan = Some(pb::Lan { latency_seconds: Some(access(name)), bandwidth_bps });
        (name.to_owned(), pb::Site { name: name.to_owned(), kind: kind.into(), lan, labels: BTreeMap::new() })
    };
    let link = |(&(a, b), latency): (&(&str, &str), &f64)| {
        let route = declared.and_then(|fleet| fleet.network.between(fleet.site(a)?, fleet.site(b)?));
        pb::Link {
            between: vec![a.to_owned(), b.to_owned()],
            latency_seconds: (latency - access(a) - access(b)).max(0.0),
            bandwidth_bps: route.map_or(DEFAULT_WAN_BPS, |route| route.bandwidth_bps),
            price_per_gb: route.map_or(0.0, |route| route.price_per_gb),
        }
    };
    let sites: BTreeMap<String, pb::Site> = site_of.iter().map(site).collect();
    (sites.into_values().collect(), latencies.iter().filter(|((a, b), _)| a != b).map(link).collect())
}
