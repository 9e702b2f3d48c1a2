//! Decides where operators may run, and where they go when nothing has been measured.

pub mod alternatives;
pub mod demand;
pub mod joint;
pub mod links;
mod order;
pub mod pricing;
pub mod rescale;
pub mod scenario;
pub mod steering;
pub mod topology;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use weir_model::pipeline::durability::anchor;
use weir_model::{
    Problems,
    catalog::{Catalog, Settings, connectors},
    ids::{NodeName, OperatorName},
    labels::{self, is_selector},
    pipeline::{
        CheckedPipeline, engine, replicas, streams,
        template::{has_variable, site_of},
    },
    suggest,
};
use weir_proto::v1 as pb;

use crate::state::{Deployment, Node, Ownership, Placement, State, Tag};

/// Returns whether `pin`, `allow` and the agent's connectors let the operator run on the node.
pub fn permits(pipeline: &pb::Pipeline, operator: &pb::Operator, node: &Node) -> bool {
    let is_home = || home(pipeline, operator).is_none_or(|site| node.agent.site == site);
    (operator.pin.is_empty() || is_pinned_to(operator, node))
        && is_home()
        && allows(pipeline, operator, node)
        && lacking_connector(pipeline, operator, node).is_none()
}

/// Returns a connector that the node's agent would need to run the operator, and was built without.
pub fn lacking_connector(
    pipeline: &pb::Pipeline,
    operator: &pb::Operator,
    node: &Node,
) -> Option<&'static str> {
    // An agent of the first release cannot even read a pipeline that has one.
    let read = if node.is_outdated() { &pipeline.operators[..] } else { std::slice::from_ref(operator) };
    let mut needed = read.iter().flat_map(connectors::needed_by).filter(|_| node.has_attached());
    needed.find(|name| !node.agent.connectors.iter().any(|own| own == name))
}

pub fn is_pinned_to(operator: &pb::Operator, node: &Node) -> bool {
    operator.pin == node.agent.name || labels::selects(&operator.pin, &node.labels)
}

/// Returns the site that an operator is confined to. In an instance, an unpinned source and a selector that
/// names no site both mean the instance's own site.
fn home<'a>(pipeline: &'a pb::Pipeline, operator: &pb::Operator) -> Option<&'a str> {
    site_of(pipeline).filter(|_| match operator.pin.as_str() {
        "" => streams::is_source(pipeline, &operator.name),
        pin => is_selector(pin) && !labels::tests(pin, labels::SITE),
    })
}

/// Returns whether the operator's data may be on the node, if only as a copy.
pub fn allows(pipeline: &pb::Pipeline, operator: &pb::Operator, node: &Node) -> bool {
    let is_allowed = |allow: &&Vec<String>| allow.is_empty() || allow.iter().any(|place| node.is_in(place));
    [&pipeline.allow, &operator.allow].iter().all(is_allowed)
        && pipeline.within.iter().all(|(key, value)| node.labels.get(key) == Some(value))
        // An agent of the first release would not keep teams' files apart.
        && (pipeline.team.is_empty() || !node.has_attached() || !node.is_outdated())
        && pipeline.steering.as_ref().is_none_or(|steering| steering.nodes.contains(&node.agent.name))
}

/// Returns whether the operator could take its state to another node, if no pin held it.
pub fn is_portable(operator: &pb::Operator, catalog: &dyn Catalog) -> bool {
    let is_an_engines = operator.kind.is_empty();
    is_an_engines || catalog.settings(operator).is_some_and(|config| carries_state(operator, &*config))
}

/// With a `pin`, a loopback address means the server on whichever node that names.
fn carries_state(operator: &pb::Operator, config: &dyn Settings) -> bool {
    config.anchor().is_none() && (operator.pin.is_empty() || !config.dials_loopback())
}

/// Returns whether the operator would find another server at its address on `to` than it has on `from`.
pub fn changes_server(state: &State, operator: &pb::Operator, from: &str, to: &str) -> bool {
    let id = |node| state.nodes.get(node).map(|node| &node.agent.loopback_id).filter(|id| !id.is_empty());
    from != to
        && (id(from).is_none() || id(from) != id(to))
        && state.catalog.settings(operator).is_some_and(|config| config.dials_loopback())
}

/// Says why Weir does not move the operator of its own accord. An engine could move a source or a sink, but
/// not the system that it reads or writes.
pub fn tie(pipeline: &pb::Pipeline, operator: &pb::Operator, catalog: &dyn Catalog) -> Option<String> {
    let is_an_end =
        || streams::is_source(pipeline, &operator.name) || streams::is_sink(pipeline, &operator.name);
    let reason = || "it is a source or a sink, which only `weir migrate` moves".to_owned();
    anchor(operator, catalog).or_else(|| (pipeline.engine.is_some() && is_an_end()).then(reason))
}

pub fn is_free(pipeline: &pb::Pipeline, operator: &pb::Operator, catalog: &dyn Catalog) -> bool {
    tie(pipeline, operator, catalog).is_none()
}

/// A pin by name holds even on a drained node, and any pin holds on a node that is not schedulable.
pub fn is_open_to(operator: &pb::Operator, node: &Node) -> bool {
    node.is_open() || operator.pin == node.agent.name || (!operator.pin.is_empty() && !node.drained)
}

/// Finds an operator that runs where it no longer may, as after a change of labels. Returns it and its node.
pub fn misplaced<'a>(state: &State, deployment: &'a Deployment) -> Option<(&'a OperatorName, &'a NodeName)> {
    let pipeline = &*deployment.pipeline;
    pipeline.operators.iter().find_map(|operator| {
        let node = &deployment.operators.get(&operator.name)?.node;
        (!permits(pipeline, operator, state.nodes.get(node)?))
            .then_some((OperatorName::of(&operator.name), node))
    })
}

/// Returns the nodes that can take the operator now, the `preferred` ones first. For an instance, its own
/// site comes next, and then the clouds.
pub fn candidates<'a>(
    state: &'a State,
    pipeline: &'a pb::Pipeline,
    operator: &'a pb::Operator,
    preferred: impl Iterator<Item = &'a NodeName>,
) -> impl Iterator<Item = &'a NodeName> {
    let site = site_of(pipeline).into_iter();
    let at_home = site.clone().flat_map(|site| state.nodes_at(site));
    let in_clouds = site.flat_map(|_| state.nodes_with(&Tag::InCloud));
    let preferred = preferred.filter_map(|name| state.nodes.get(name));
    let nodes = preferred.chain(at_home).chain(in_clouds).chain(state.nodes.values());
    let can_take = nodes
        .filter(|node| node.connected && permits(pipeline, operator, node) && is_open_to(operator, node));
    can_take.map(|node| node.name())
}

/// Picks the first of the `candidates`, unless the replicas that have `taken` it leave no core for another. It then
/// picks the node at the same site that has the most to spare.
pub fn spread<'a>(
    state: &State,
    mut candidates: impl Iterator<Item = &'a NodeName>,
    taken: &[&NodeName],
) -> Option<&'a NodeName> {
    let (first, agent) = (candidates.next()?, |node: &NodeName| &state.nodes[node].agent);
    let share = |node: &NodeName| {
        let replicas = taken.iter().filter(|other| **other == node).count() as u32;
        (agent(node).capacity_millicores / (replicas + 1)).min(1000)
    };
    let near = candidates
        .take(if taken.contains(&first) { usize::MAX } else { 0 })
        .filter(|node| agent(node).site == agent(first).site);
    Some(near.fold(
        first,
        |best, node| if share(node) > share(best) && state.can_read(node, first) { node } else { best },
    ))
}

/// Returns the nodes of the operators that feed this one, and then of those that it feeds.
pub fn neighbours<'a>(
    pipeline: &'a pb::Pipeline,
    operator: &'a OperatorName,
    placement: &'a Placement,
) -> impl Iterator<Item = &'a NodeName> {
    let upstream =
        pipeline.streams.iter().filter(move |stream| stream.to == *operator).map(|stream| &stream.from);
    let downstream =
        pipeline.streams.iter().filter(move |stream| stream.from == *operator).map(|stream| &stream.to);
    upstream.chain(downstream).filter_map(|name| placement.get(name))
}

/// Checks that every node and site that the pipeline names exists, and that `pin` and `allow` agree.
/// Selectors and names with variables are skipped, since their nodes may have yet to join.
pub fn check_names(state: &State, pipeline: &pb::Pipeline) -> Result<(), Problems> {
    let mut problems = Problems::default();
    let nodes = || state.nodes.keys().map(NodeName::as_str);
    let sites = state
        .nodes
        .values()
        .map(|node| &node.agent.site)
        .chain(state.fleet.message.sites.iter().map(|site| &site.name));
    let places: BTreeSet<&str> = nodes().chain(sites.map(String::as_str)).collect();
    let is_a_name = |place: &str| {
        !(place.is_empty() || is_selector(place) || (pipeline.for_each.is_some() && has_variable(place)))
    };
    // This returns false if an unknown name or a variable hides what the list allows.
    let check_allow = |at: &str, allow: &[String], problems: &mut Problems| {
        let is_unknown = |(_, place): &(usize, &String)| is_a_name(place) && !places.contains(place.as_str());
        for (item, place) in allow.iter().enumerate().filter(is_unknown) {
            let fix = suggest(place, places.iter().copied());
            problems.add(format!("{at}allow[{item}]"), format!("no node or site is called `{place}`"), fix);
        }
        allow.iter().enumerate().all(|item| !is_unknown(&item) && !has_variable(item.1))
    };
    let mut driver = pipeline.engine.iter().map(|engine| &engine.pin);
    if let Some(node) = driver.find(|pin| is_a_name(pin) && !state.nodes.contains_key(*pin)) {
        problems.add("engine.pin", format!("no node is called `{node}`"), suggest(node, nodes()));
    }
    let shared_is_sound = check_allow("", &pipeline.allow, &mut problems);
    for (index, operator) in pipeline.operators.iter().enumerate() {
        let name = &operator.name;
        let is_sound = check_allow(&format!("operators[{index}]."), &operator.allow, &mut problems)
            && shared_is_sound
            && !has_variable(&operator.pin);
        for (path, node) in [
            (format!("operators[{index}].pin"), Some(&operator.pin)),
            (format!("placement.{name}"), pipeline.placement.get(name)),
        ] {
            match node.filter(|node| is_a_name(node)).map(|node| (node, state.nodes.get(node))) {
                Some((node, None)) => {
                    problems.add(path, format!("no node is called `{node}`"), suggest(node, nodes()))
                }
                Some((node, Some(host))) if lacking_connector(pipeline, operator, host).is_some() => {
                    let lacking = lacking_connector(pipeline, operator, host).unwrap_or_default();
                    let fix = format!(
                        "give it an agent that is built with the feature `{lacking}`, or choose another node"
                    );
                    problems.add(path, format!("the agent on {node} lacks the connector `{lacking}`"), fix)
                }
                Some((node, Some(host))) if is_sound && !permits(pipeline, operator, host) => {
                    problems.add(
                        path,
                        match pipeline.within.is_empty() && pipeline.team.is_empty() {
                            true => format!("the `pin` or `allow` of `{name}` rules out {node}"),
                            false => {
                                format!("`{name}` may not run on {node}: {}", constraints(pipeline, operator))
                            }
                        },
                        "make them agree",
                    );
                }
                _ => {}
            }
        }
    }
    problems.or(())
}

/// Describes in words all that limits where the operator runs.
pub fn constraints(pipeline: &pb::Pipeline, operator: &pb::Operator) -> String {
    let listed = |what: &str, allow: &[String]| {
        (!allow.is_empty()).then(|| format!("{what} `allow` is {}", allow.join(", ")))
    };
    let parts = [
        (!operator.pin.is_empty()).then(|| format!("its `pin` is {}", operator.pin)),
        home(pipeline, operator).map(|site| format!("it belongs at {site}")),
        listed("its", &operator.allow),
        listed("the pipeline's", &pipeline.allow),
        (!pipeline.within.is_empty())
            .then(|| format!("the pipeline's `within` is {}", labels::selector(&pipeline.within))),
        (!pipeline.team.is_empty()).then(|| "a team's pipeline needs an agent of this release".to_owned()),
        Some(Vec::from_iter(connectors::needed_by(operator)).join("` and `"))
            .filter(|needed| !needed.is_empty())
            .map(|needed| format!("it needs an agent with the connector `{needed}`")),
        pipeline.steering.as_ref().map(|steering| match steering.nodes.join(", ") {
            nodes if nodes.is_empty() => "its engine has no workers".to_owned(),
            nodes => format!("its engine has workers on {nodes}"),
        }),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", and ")
}

/// Chooses a node for every operator. A running one stays if it may. The error names one with nowhere to go.
pub fn place(state: &State, pipeline: &pb::Pipeline, shape: &CheckedPipeline) -> Result<Placement, String> {
    let running = state.deployments.get(&pipeline.name).map(|deployment| &deployment.operators);
    let runs_on = |name: &OperatorName, node: &NodeName| {
        running.and_then(|running| running.get(name)).is_some_and(|owner| owner.node == *node)
    };
    let mut placement = BTreeMap::new();
    for operator in &pipeline.operators {
        let now = running.and_then(|running| running.get(&operator.name)).map(|ownership| &ownership.node);
        let may_be_on =
            |node: &&NodeName| state.nodes.get(*node).is_some_and(|node| permits(pipeline, operator, node));
        let (stays, pin) = (now.filter(may_be_on), Some(NodeName::of(&operator.pin)).filter(may_be_on));
        let asked = pipeline.placement.get(&operator.name).map(NodeName::of);
        let asked = asked.filter(|node| may_be_on(node) && state.nodes[*node].is_open());
        let name = OperatorName::of(&operator.name);
        placement.extend(stays.or(pin).or(asked).map(|node| (name.clone(), node.clone())));
    }
    for operator in shape.graph.order.iter().map(|&index| &pipeline.operators[index]) {
        let name = OperatorName::of(&operator.name);
        let node = placement.get(name).or_else(|| {
            let is_sibling =
                |(other, _): &(&OperatorName, _)| replicas::operator_of(other) == replicas::operator_of(name);
            let taken: Vec<_> = placement.iter().filter(is_sibling).map(|(_, node)| node).collect();
            spread(
                state,
                candidates(state, pipeline, operator, neighbours(pipeline, name, &placement)),
                &taken,
            )
        });
        match node.cloned() {
            Some(node) if state.is_connected(&node) || (state.is_given_up(&node) && runs_on(name, &node)) => {
                placement.insert(name.clone(), node)
            }
            Some(node) => return Err(format!("`{name}` belongs on {node}, whose agent is not connected")),
            None => {
                let why = Some(constraints(pipeline, operator)).filter(|why| !why.is_empty());
                return Err(format!(
                    "no node that `{name}` may run on is ready{}",
                    why.map(|why| format!(" ({why})")).unwrap_or_default()
                ));
            }
        };
    }
    Ok(placement)
}

/// Builds the deployment that runs `pipeline`. An operator that can carry its state to its new node stays
/// where it is for now, and gets there by a move. A new deployment has no uid yet.
pub fn deploy(
    old: Option<&Deployment>,
    pipeline: &pb::Pipeline,
    shape: &CheckedPipeline,
    placement: &Placement,
    generation: u64,
) -> Deployment {
    let mut old = old.cloned().unwrap_or_default();
    let ownership = |(index, name): (usize, &String)| {
        let node = placement.get(name)?;
        let can_move = shape
            .configs
            .get(index)
            .zip(pipeline.operators.get(index))
            .map_or(engine::cannot_move(pipeline).is_none(), |(config, operator)| {
                carries_state(operator, &**config)
            });
        let kept = old.operators.remove(name).filter(|kept| kept.node == *node || can_move);
        Some((name.clone().into(), kept.unwrap_or_else(|| Ownership::fresh(node.clone(), generation))))
    };
    let operators = shape.graph.names.iter().enumerate().filter_map(ownership).collect();
    if old.has_engine() && !old.advises() {
        old.limited_nodes = old.limits.keys().cloned().collect();
    }
    Deployment {
        name: pipeline.name.as_str().into(),
        pipeline: Arc::new(pipeline.clone()),
        revision: old.revision + 1,
        operators,
        withheld_from: Vec::new(),
        steered_at: if pipeline.engine.is_some() { generation } else { 0 },
        shedding: old.shedding && pipeline.shedding.is_some() && pipeline.mode() != pb::Mode::Advise,
        ..old
    }
}
