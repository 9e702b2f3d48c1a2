//! Writes a running pipeline and its fleet down as a scenario, from what was measured.

use std::collections::BTreeMap;

use weir_model::{
    catalog::{Role, Settings, connectors},
    ids::NodeName,
    labels::is_selector,
    pipeline::{
        engine, slo, streams,
        template::{crossings, receiver, site_of},
    },
};
use weir_proto::v1 as pb;

use super::{allows, changes_server, is_free, lacking_connector, topology::Topology};
use crate::{
    health::assess,
    state::{Deployment, Ownership, State, to_message},
};

use super::{
    demand::OperatorDemand,
    topology::{Resource, Tenant, prices_of},
    view::View,
};
use weir_model::{pipeline::prices, scenario::DEFAULT_MAX_UTILISATION};

/// A live move sends about this much of the keyed state and the queues while the operator is paused.
const LAST_ROUND_BYTES: f64 = (32 << 10) as f64;

type Terms = (Option<pb::Objective>, Option<pb::Prices>, Option<f64>, f64);

pub(super) fn terms(state: &State, deployment: &Deployment) -> Terms {
    let pb::Pipeline { objective, pause_budget_seconds, .. } = *deployment.pipeline;
    let restart_seconds = engine::abilities(&deployment.pipeline).map_or(0.0, |own| own.restart_seconds);
    (objective, Some(prices_of(state, deployment)), pause_budget_seconds, restart_seconds)
}

/// Returns the fleet as these tenants see it, on the terms of the first. It has no operators yet.
pub(super) fn begin<'a>(
    topology: &Topology<'a>,
    view: &View<'a>,
    tenants: &[&Tenant<'a>],
    share: f64,
) -> pb::Scenario {
    let mut scenario = topology.left_to(view, tenants, share);
    (scenario.objective, scenario.prices, scenario.pause_budget_seconds, scenario.restart_seconds) =
        terms(topology.state, tenants[0].deployment);
    scenario.overheads = Some(tenants[0].demand.overheads).filter(|own| *own != pb::Overheads::default());
    scenario
        .prices
        .iter_mut()
        .for_each(|own| own.other_messages_per_second += topology.load_beside(Resource::Hub, tenants));
    scenario
}

/// Builds the scenario of one deployment. The error says what has not been measured.
pub fn build(topology: &Topology, deployment: &Deployment) -> Result<pb::Scenario, String> {
    let tenant = topology.tenants.get(deployment.name.as_str()).ok_or("no worker has reported")?;
    let mut scenario = begin(topology, &topology.view(tenant), &[tenant], DEFAULT_MAX_UTILISATION);
    add_pipeline(&mut scenario, topology.state, deployment, tenant, "").map(|()| scenario)
}

/// Builds a scenario of every pipeline on the whole fleet, with warnings about what was left out.
pub fn whole(topology: &Topology, snapshot: &pb::Snapshot) -> (pb::Scenario, Vec<String>) {
    let (state, mut scenario, mut all_terms) = (topology.state, topology.whole(), Vec::new());
    scenario.overheads = Some(topology.overheads.fleet).filter(|own| *own != pb::Overheads::default());
    scenario.prices = Some(prices::as_declared(state.fleet.message.prices));
    let is_absent = |name: &&NodeName| scenario.nodes.iter().all(|node| node.name != **name);
    let mut warnings: Vec<_> = state
        .nodes
        .keys()
        .filter(is_absent)
        .map(|name| format!("{name} is left out, since it does not report"))
        .collect();
    for (name, deployment) in &state.deployments {
        let added = assess(deployment, snapshot).and_then(|_| {
            add_pipeline(
                &mut scenario,
                state,
                deployment,
                &topology.tenants[name.as_str()],
                &format!("{name}/"),
            )
        });
        match added {
            Ok(()) => all_terms.push(terms(state, deployment)),
            Err(why) => warnings.push(format!("{name} is left out, since {why}")),
        }
    }
    all_terms.dedup();
    match all_terms[..] {
        [] => {}
        [shared] => (scenario.objective, scenario.prices, scenario.pause_budget_seconds, scenario.restart_seconds) = shared,
        _ => warnings.push(
            "the pipelines differ in `objective`, `prices`, `pause_budget` or `engine`, so the fleet's prices and the defaults stand"
                .to_owned(),
        ),
    }
    (scenario, warnings)
}

/// Adds the whole pipeline, with `prefix` before its operators' names. On an error it adds nothing.
pub(super) fn add_pipeline(
    scenario: &mut pb::Scenario,
    state: &State,
    deployment: &Deployment,
    Tenant { metrics, demand, .. }: &Tenant,
    prefix: &str,
) -> Result<(), String> {
    let (pipeline, nodes) = (&*deployment.pipeline, &scenario.nodes);
    let renamed = |name: &str| format!("{prefix}{name}");
    // Dead letters are rare and not urgent, so their paths must not influence the placement.
    let (flow, mut placement) = (streams::main_flow(pipeline), deployment.placement());
    placement.retain(|name, _| flow.contains(name.as_str()));
    if let Some(silent) = placement.values().find(|host| nodes.iter().all(|node| node.name != **host)) {
        return Err(format!("{silent} is not connected"));
    }
    let objectives = slo::objectives(pipeline);
    // What an instance sends to fleet-wide operators ends, for the planner, in a sink on their node.
    let far_node = |stream: &pb::Stream| {
        let node = &deployment.partners.values().next()?.operators.get(&stream.to)?.node;
        nodes.iter().any(|known| known.name == *node).then(|| node.to_string())
    };
    let in_flow =
        |stream: &&pb::Stream| flow.contains(stream.from.as_str()) && streams::carries_results(stream);
    let leaving: Vec<&pb::Stream> =
        crossings(pipeline).iter().filter(in_flow).filter(|stream| far_node(stream).is_some()).collect();
    let measured = |name: &str| metrics.operators.iter().find(|measured| measured.name == name);
    let stream = |written: &pb::Stream| {
        let share =
            measured(&written.from).and_then(|from| from.output_shares.get(&receiver(pipeline, written)));
        // Dead letters on the same stream can make the share more than 1.
        pb::Stream {
            share: share.map(|share| share.min(1.0)),
            from: renamed(&written.from),
            to: renamed(&receiver(pipeline, written)),
            ..written.clone()
        }
    };
    let operators =
        pipeline.operators.iter().filter(|written| flow.contains(written.name.as_str())).map(|written| {
            let measured = measured(&written.name);

            let mut operator = measured
                .and_then(|measured| {
                    operator(pipeline, written, measured, demand.operators.get(written.name.as_str())?)
                })
                .ok_or(format!("the load on `{}` is not known", written.name))?;
            let owner = deployment.operators.get(&written.name);
            if operator.rate.is_some() && demand.overheads != pb::Overheads::default() {
                operator.gather_seconds = slo::gather_seconds(&objectives);
            }
            operator.allow = allowed(state, pipeline, written, owner, nodes);
            // The planner does not see the streams from all instances,
            // so it cannot price moving their receiver.
            let is_fed_from_afar = site_of(pipeline).is_none()
                && crossings(pipeline).iter().any(|stream| stream.to == written.name);
            let has_nowhere =
                operator.allow.is_empty() && !(written.allow.is_empty() && pipeline.allow.is_empty());
            let fixed = owner.filter(|owner| {
                let is_stuck = !deployment.has_engine()
                    && state.nodes.get(&owner.node).is_some_and(|node| node.is_outdated());
                owner.held
                    || is_stuck
                    || is_fed_from_afar
                    || has_nowhere
                    || !is_free(pipeline, written, state.catalog)
            });
            (operator.name, operator.pin) =
                (renamed(&written.name), fixed.map(|owner| owner.node.to_string()).unwrap_or_default());
            if streams::is_sink(pipeline, &written.name)
                && leaving.iter().all(|stream| stream.from != written.name)
            {
                // All priorities take the same path, so the path must meet the tightest objective.
                let tightest = written
                    .slo
                    .or(pipeline.slo)
                    .map(|_| slo::range(&objectives, |sink, _| sink == written.name).0);
                operator.max_latency_seconds = written.max_latency_seconds.or(tightest);
            }
            Ok(operator)
        });
    let operators: Vec<_> = operators.collect::<Result<_, String>>()?;
    let far_ends: BTreeMap<String, String> =
        leaving.iter().filter_map(|stream| Some((receiver(pipeline, stream), far_node(stream)?))).collect();
    let far_end = |(name, node): (&String, &String)| pb::Operator {
        name: renamed(name),
        pin: node.clone(),
        ..Default::default()
    };
    scenario.operators.extend(operators.into_iter().chain(far_ends.iter().map(far_end)));
    scenario.streams.extend(pipeline.streams.iter().filter(in_flow).chain(leaving).map(stream));
    scenario.placement.extend(
        to_message(&placement, ToString::to_string)
            .into_iter()
            .chain(far_ends)
            .map(|(name, node)| (renamed(&name), node)),
    );
    Ok(())
}

/// Translates the operator's `allow` for a scenario of these nodes, which have no labels.
fn allowed(
    state: &State,
    pipeline: &pb::Pipeline,
    written: &pb::Operator,
    owner: Option<&Ownership>,
    nodes: &[pb::Node],
) -> Vec<String> {
    let avoids =
        |node: &String| owner.is_some_and(|owner| *node != owner.node && owner.avoids.contains_key(node));
    // The cost model does not see the traffic to a connector's server, so it would drag the connector across the WAN.
    let is_an_end = streams::is_source(pipeline, &written.name) || streams::is_sink(pipeline, &written.name);
    let dials =
        |config: std::sync::Arc<dyn Settings>| config.role() != Role::Transform && config.anchor().is_none();
    let stays = is_an_end
        && written.allow.is_empty()
        && written.pin.is_empty()
        && state.catalog.settings(written).is_some_and(dials);
    let site =
        owner.filter(|_| stays).and_then(|owner| state.nodes.get(&owner.node)).map(|node| &node.agent.site);
    let needs_no_connector =
        pipeline.operators.iter().all(|operator| connectors::needed_by(operator).next().is_none());
    let is_plain = pipeline.allow.is_empty()
        && site.is_none()
        && needs_no_connector
        && pipeline.engine.is_none()
        && !written.allow.iter().any(|place| is_selector(place));
    if is_plain && owner.is_none_or(|owner| owner.avoids.is_empty()) {
        let exists = |place: &&String| nodes.iter().any(|node| node.name == **place || node.site == **place);
        return written.allow.iter().filter(exists).cloned().collect();
    }
    let is_allowed = |name: &&String| {
        !avoids(name)
            && state.nodes.get(*name).is_some_and(|node| {
                allows(pipeline, written, node)
                    && lacking_connector(pipeline, written, node).is_none()
                    && (needs_no_connector
                        || owner.is_none_or(|owner| !changes_server(state, written, &owner.node, name)))
                    && site.is_none_or(|site| node.agent.site == *site)
            })
    };
    nodes.iter().map(|node| &node.name).filter(is_allowed).cloned().collect()
}

/// Describes an operator by its measurements. The pipeline's file fills in only what could not be measured.
fn operator(
    pipeline: &pb::Pipeline,
    written: &pb::Operator,
    measured: &pb::OperatorMetrics,
    demand: &OperatorDemand,
) -> Option<pb::Operator> {
    let is_source = streams::is_source(pipeline, &written.name);
    let offered = measured.offered_per_second?;
    let levels = measured.levels.clone().unwrap_or_default();
    let size = measured.input_size_bytes.or(written.event_size_bytes).unwrap_or_default();
    let size_ratio = measured.output_size_bytes.filter(|_| size > 0.0).map(|output| output / size);
    // A move carries the queue too. A source's backlog is still in its file.
    let queue_bytes = if is_source { 0.0 } else { levels.backlog_events as f64 * size };
    let (state_bytes, in_memory) =
        (levels.state_bytes as f64 + queue_bytes, demand.memory_bytes + queue_bytes);
    let is_live = pipeline.engine.is_none() && pipeline.move_mode() != pb::MoveMode::Paused;
    let copied_ahead =
        if is_live { levels.keyed_state_bytes as f64 + queue_bytes - LAST_ROUND_BYTES } else { 0.0 };
    Some(pb::Operator {
        rate: is_source.then_some(offered),
        event_size_bytes: is_source.then_some(size),
        cpu_seconds: demand.cpu_seconds.unwrap_or(written.cpu_seconds),
        batch_cpu_seconds: demand.batch_cpu_seconds,
        pause_seconds: written.pause_seconds.or(demand.pause_seconds),
        selectivity: measured.selectivity.or(written.selectivity),
        size_ratio: size_ratio.or(written.size_ratio),
        state_bytes: Some(state_bytes),
        paused_state_bytes: (copied_ahead > 0.0).then_some((state_bytes - copied_ahead).max(0.0)),
        cached_state_bytes: (in_memory != state_bytes).then_some(in_memory),
        replicas: None,
        config: None,
        files: BTreeMap::new(),
        fleet_wide: false,
        ..written.clone()
    })
}
