//! Where operators may run, and where they go when nothing has been measured.

use std::collections::{BTreeMap, BTreeSet};

pub use weir_model::durability::anchor;
use weir_model::{Problems, catalog::Config, pipeline::Shape, suggest};
use weir_proto::v1 as pb;

use crate::state::{Node, State};

/// By `pin` and `allow`.
pub fn permits(operator: &pb::Operator, node: &Node) -> bool {
    (operator.pin.is_empty() || operator.pin == node.agent.name) && allows(operator, node)
}

/// Whether its data may be there, if only as a copy.
pub fn allows(operator: &pb::Operator, node: &Node) -> bool {
    let pb::AgentHello { name, site, .. } = &node.agent;
    operator.allow.is_empty() || operator.allow.contains(name) || operator.allow.contains(site)
}

/// The nodes that can take the operator now, the `preferred` ones first.
pub fn candidates<'a>(
    state: &'a State,
    operator: &pb::Operator,
    preferred: impl Iterator<Item = &'a str>,
) -> impl Iterator<Item = &'a str> {
    let can_take = |node: &Node| {
        node.connected && permits(operator, node) && (node.is_open() || !operator.pin.is_empty())
    };
    preferred
        .chain(state.nodes.keys().map(String::as_str))
        .filter(move |name| state.nodes.get(*name).is_some_and(can_take))
}

/// The nodes of the operators that feed this one, then of those that it feeds.
pub fn neighbours<'a>(
    pipeline: &'a pb::Pipeline,
    operator: &'a str,
    placement: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = &'a str> {
    let upstream =
        pipeline.streams.iter().filter(move |stream| stream.to == operator).map(|stream| &stream.from);
    let downstream =
        pipeline.streams.iter().filter(move |stream| stream.from == operator).map(|stream| &stream.to);
    upstream.chain(downstream).filter_map(|name| placement.get(name)).map(String::as_str)
}

/// Checks that every node and site that the pipeline names exists, and that they agree.
pub fn check_names(state: &State, pipeline: &pb::Pipeline) -> Result<(), Problems> {
    let mut problems = Problems::default();
    let nodes = || state.nodes.keys().map(String::as_str);
    let places: BTreeSet<&str> =
        nodes().chain(state.nodes.values().map(|node| node.agent.site.as_str())).collect();
    for (index, operator) in pipeline.operators.iter().enumerate() {
        let name = &operator.name;
        let mut allow_is_sound = true;
        for (item, place) in
            operator.allow.iter().enumerate().filter(|(_, place)| !places.contains(place.as_str()))
        {
            let fix = suggest(place, places.iter().copied());
            problems.add(
                format!("operators[{index}].allow[{item}]"),
                format!("no node or site is called `{place}`"),
                fix,
            );
            allow_is_sound = false;
        }
        let pin = Some(&operator.pin).filter(|pin| !pin.is_empty());
        for (path, node) in [
            (format!("operators[{index}].pin"), pin),
            (format!("placement.{name}"), pipeline.placement.get(name)),
        ] {
            match node.map(|node| (node, state.nodes.get(node))) {
                Some((node, None)) => {
                    problems.add(path, format!("no node is called `{node}`"), suggest(node, nodes()))
                }
                Some((node, Some(host))) if allow_is_sound && !permits(operator, host) => {
                    problems.add(
                        path,
                        format!("the `pin` or `allow` of `{name}` rules out {node}"),
                        "make them agree",
                    );
                }
                _ => {}
            }
        }
    }
    problems.or(())
}

/// A node for every operator. One that runs already stays, if it may. The error says who has nowhere to go.
pub fn place(
    state: &State,
    pipeline: &pb::Pipeline,
    shape: &Shape,
) -> Result<BTreeMap<String, String>, String> {
    let running = state.deployments.get(&pipeline.name).map(|deployment| &deployment.operators);
    let runs_on = |name: &str, node: &str| {
        running.and_then(|running| running.get(name)).is_some_and(|owner| owner.node == node)
    };
    let mut placement = BTreeMap::new();
    for operator in &pipeline.operators {
        let now = running.and_then(|running| running.get(&operator.name)).map(|ownership| &ownership.node);
        let stays = now.filter(|node| state.nodes.get(*node).is_some_and(|node| permits(operator, node)));
        let pin = Some(&operator.pin).filter(|pin| !pin.is_empty());
        let asked = pipeline
            .placement
            .get(&operator.name)
            .filter(|node| state.nodes.get(*node).is_some_and(Node::is_open));
        placement.extend(stays.or(pin).or(asked).map(|node| (operator.name.clone(), node.clone())));
    }
    for operator in shape.graph.order.iter().map(|&index| &pipeline.operators[index]) {
        let name = &operator.name;
        let node = placement
            .get(name)
            .map(String::as_str)
            .or_else(|| candidates(state, operator, neighbours(pipeline, name, &placement)).next());
        match node.map(str::to_owned) {
            Some(node) if state.is_connected(&node) || (state.is_given_up(&node) && runs_on(name, &node)) => {
                placement.insert(name.clone(), node)
            }
            Some(node) => return Err(format!("`{name}` belongs on {node}, whose agent is not connected")),
            None => return Err(format!("no node that `{name}` may run on is ready")),
        };
    }
    Ok(placement)
}

/// The deployment that runs `pipeline`. An operator that can carry its state to its new node stays
/// where it is for now: it gets there by a move.
pub fn deploy(
    state: &State,
    pipeline: &pb::Pipeline,
    shape: &Shape,
    placement: &BTreeMap<String, String>,
    new_uid: String,
) -> pb::Deployment {
    let old = state.deployments.get(&pipeline.name).map(|old| pb::Deployment::clone(old));
    let mut old = old.unwrap_or(pb::Deployment { uid: new_uid, ..Default::default() });
    let ownership = |(name, config): (&String, &Config)| {
        let node = placement.get(name)?;
        let kept = old.operators.remove(name).filter(|kept| kept.node == *node || config.anchor().is_none());
        let fresh = pb::Ownership {
            node: node.clone(),
            epoch: state.generation,
            instance: state.generation,
            ..Default::default()
        };
        Some((name.clone(), kept.unwrap_or(fresh)))
    };
    let operators = shape.graph.names.iter().zip(&shape.configs).filter_map(ownership).collect();
    pb::Deployment {
        pipeline: Some(pipeline.clone()),
        revision: old.revision + 1,
        operators,
        withheld_from: Vec::new(),
        shedding: old.shedding && pipeline.shedding.is_some() && pipeline.mode() != pb::Mode::Advise,
        ..old
    }
}
