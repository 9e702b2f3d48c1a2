//! Decides the moves that follow from a user's request or a lost node. They need no planner.

use std::sync::Arc;

use weir_model::{
    catalog::Catalog,
    ids::{Epoch, NodeName, OperatorName},
    pipeline::validate,
};
use weir_proto::v1::{self as pb, Trigger, decision_inputs::Occasion, relocation_inputs::Cause};

use crate::{
    calibration::Overheads,
    failover,
    health::{assess, figures},
    placement::{candidates, is_free, neighbours, place, pricing::Pricing, scenario, topology::Topology},
    state::{Deployment, Node, State},
};

/// Pairs each operator on `node` with where it goes, or with `None` if it has nowhere to go. Each goes beside
/// a neighbour if it can, and the control loop improves on that later.
pub fn evacuation<'a>(
    state: &State,
    deployment: &'a Deployment,
    node: &NodeName,
) -> Vec<(&'a pb::Operator, Option<NodeName>)> {
    let (pipeline, placement) = (&*deployment.pipeline, deployment.placement());
    let is_there = |operator: &&pb::Operator| placement.get(&operator.name).is_some_and(|host| host == node);
    let target = |operator: &'a pb::Operator| {
        let preferred =
            neighbours(pipeline, OperatorName::of(&operator.name), &placement).chain(deployment.hosts());
        (
            operator,
            candidates(state, pipeline, operator, preferred).find(|to| state.can_read(to, node)).cloned(),
        )
    };
    pipeline.operators.iter().filter(is_there).map(target).collect()
}

/// Decides the moves that `cause` calls for. Returns `None` if nothing moves.
pub fn decide(state: &State, deployment: &Deployment, cause: &Cause) -> Option<pb::Decision> {
    let (trigger, reason, targets): (_, _, Vec<(OperatorName, NodeName)>) = match cause {
        Cause::Manual(asked) => (
            Trigger::Manual,
            "a user asked for it".to_owned(),
            vec![(asked.operator.as_str().into(), asked.to.as_str().into())],
        ),
        Cause::Drain(node) => {
            let movable = evacuation(state, deployment, NodeName::of(node))
                .into_iter()
                .filter(|(operator, _)| is_free(&deployment.pipeline, operator, state.catalog));
            let targets = movable.filter_map(|(operator, to)| Some((operator.name.as_str().into(), to?)));
            (Trigger::Drain, format!("{node} is being drained"), targets.collect())
        }
        Cause::Apply(_) => {
            let pipeline = &*deployment.pipeline;
            let placement = place(state, pipeline, &validate(pipeline, state.catalog).ok()?).ok()?;
            let reason = format!("revision {} rules out the old placement", deployment.applied_revision());
            (Trigger::Apply, reason, placement.into_iter().collect())
        }
        Cause::Replicas(_) => return crate::placement::rescale::into_bounds(state, deployment),
        Cause::Lost(lost) => {
            let found = failover::replacements_from(state, deployment, lost);
            return failover::replace(
                &mut deployment.clone(),
                &found,
                Epoch(0),
                &failover::lost(NodeName::of(&lost.node)),
            );
        }
        Cause::NewDisk(node) => {
            return failover::restore(&mut deployment.clone(), NodeName::of(node), Epoch(0));
        }
    };
    let migrations = targets.iter().map(|(operator, to)| deployment.migration(operator, to));
    let migrations: Vec<_> = migrations.filter(|migration| migration.from != migration.to).collect();
    (!migrations.is_empty()).then(|| pb::Decision {
        trigger: trigger.into(),
        reason,
        migrations,
        ..deployment.decision()
    })
}

/// Adds what the last interval and the cost model say of the moves, as far as they can.
pub fn annotate(
    decision: &mut pb::Decision,
    state: &State,
    snapshot: &pb::Snapshot,
    overheads: Overheads,
) -> Option<()> {
    let mut deployment = Deployment::clone(state.deployments.get(&decision.pipeline)?);
    decision.observed = figures::measure(state, &deployment, snapshot);
    for migration in &decision.migrations {
        let owner = deployment.operators.get_mut(&migration.operator)?;
        (owner.held, owner.avoids) = Default::default();
    }
    assess(&deployment, snapshot).ok()?;
    let scenario = scenario::build(&Topology::of(state, snapshot, overheads), &deployment);
    Pricing::new(&scenario.ok()?, &deployment).map(|pricing| pricing.annotate(decision))
}

pub fn inputs(state: &State, deployment: &Deployment, cause: Cause) -> pb::DecisionInputs {
    let known = |(name, node): (&NodeName, &Arc<Node>)| pb::KnownNode {
        name: name.to_string(),
        site: node.agent.site.clone(),
        connected: node.connected,
        open: node.is_open(),
        lost: node.lost,
        labels: node.labels.clone(),
        in_cloud: node.is_in_cloud(),
        unschedulable: node.unschedulable && !node.drained,
        outdated: node.is_outdated(),
        capacity_millicores: node.agent.capacity_millicores,
        connectors: node.agent.connectors.clone(),
    };
    let chooses_nodes = !matches!(cause, Cause::Manual(_) | Cause::NewDisk(_));
    let nodes = state.nodes.iter().filter(|_| chooses_nodes).map(known).collect();
    deployment.decision_inputs(Occasion::Relocation(pb::RelocationInputs { nodes, cause: Some(cause) }))
}

/// Rebuilds from recorded inputs as much of the state as [`decide`] reads.
pub fn recall(
    inputs: &pb::RelocationInputs,
    deployment: &Deployment,
    catalog: &'static dyn Catalog,
) -> State {
    let node = |known: &pb::KnownNode| {
        let kind = if known.in_cloud { pb::SiteKind::Cloud } else { pb::SiteKind::Edge };
        let agent = pb::AgentHello {
            name: known.name.clone(),
            site: known.site.clone(),
            site_kind: kind.into(),
            capacity_millicores: known.capacity_millicores,
            connectors: known.connectors.clone(),
            checkpoint_format: if known.outdated { 0 } else { weir_proto::CHECKPOINT_FORMAT },
            ..Default::default()
        };
        let node = Node {
            agent,
            connected: known.connected,
            drained: !known.open && !known.unschedulable,
            unschedulable: known.unschedulable,
            labels: known.labels.clone(),
            lost: known.lost,
            ..Node::default()
        };
        (NodeName::from(known.name.as_str()), Arc::new(node))
    };
    State {
        deployments: crate::state::Table::unit(deployment.name.clone(), deployment.clone().into()),
        nodes: inputs.nodes.iter().map(node).collect(),
        ..State::new(catalog)
    }
}
