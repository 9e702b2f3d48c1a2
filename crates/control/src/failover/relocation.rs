//! Decides the moves that follow from a user's request or a lost node. They need no planner.

use std::sync::Arc;

use weir_model::pipeline::validate;
use weir_proto::v1::{self as pb, Trigger, decision_inputs::Occasion, relocation_inputs::Cause};

use crate::{
    failover,
    health::{assess, figures},
    placement::{candidates, is_free, neighbours, place, pricing::Pricing, scenario, topology::Topology},
    state::{self, Node, State, hosts},
};

/// Pairs each operator on `node` with where it goes, or with `None` if it has nowhere to go. Each goes beside
/// a neighbour if it can, and the control loop improves on that later.
pub fn evacuation<'a>(
    state: &State,
    deployment: &'a pb::Deployment,
    node: &str,
) -> Vec<(&'a pb::Operator, Option<String>)> {
    let (pipeline, placement) = (state::pipeline(deployment), state::placement(deployment));
    let is_there = |operator: &&pb::Operator| placement.get(&operator.name).is_some_and(|host| host == node);
    let target = |operator: &'a pb::Operator| {
        let preferred = neighbours(pipeline, &operator.name, &placement).chain(hosts(deployment));
        (operator, candidates(state, pipeline, operator, preferred).next().map(str::to_owned))
    };
    pipeline.operators.iter().filter(is_there).map(target).collect()
}

/// Decides the moves that `cause` calls for. Returns `None` if nothing moves.
pub fn decide(state: &State, deployment: &pb::Deployment, cause: &Cause) -> Option<pb::Decision> {
    let (trigger, reason, targets): (_, _, Vec<(String, String)>) = match cause {
        Cause::Manual(asked) => (
            Trigger::Manual,
            "a user asked for it".to_owned(),
            vec![(asked.operator.clone(), asked.to.clone())],
        ),
        Cause::Drain(node) => {
            let movable = evacuation(state, deployment, node)
                .into_iter()
                .filter(|(operator, _)| is_free(state::pipeline(deployment), operator));
            let targets = movable.filter_map(|(operator, to)| Some((operator.name.clone(), to?)));
            (Trigger::Drain, format!("{node} is being drained"), targets.collect())
        }
        Cause::Apply(_) => {
            let pipeline = state::pipeline(deployment);
            let placement = place(state, pipeline, &validate(pipeline).ok()?).ok()?;
            let reason =
                format!("revision {} rules out the old placement", state::applied_revision(deployment));
            (Trigger::Apply, reason, placement.into_iter().collect())
        }
        Cause::Lost(lost) => {
            let found = failover::replacements_from(state, deployment, lost);
            return failover::replace(&mut deployment.clone(), &found, 0, &failover::lost(&lost.node));
        }
        Cause::NewDisk(node) => return failover::restore(&mut deployment.clone(), node, 0),
    };
    let migrations = targets.iter().map(|(operator, to)| state::migration(deployment, operator, to));
    let migrations: Vec<_> = migrations.filter(|migration| migration.from != migration.to).collect();
    (!migrations.is_empty()).then(|| pb::Decision {
        trigger: trigger.into(),
        reason,
        migrations,
        ..state::decision_about(deployment)
    })
}

/// Adds what the last interval and the cost model say of the moves, as far as they can.
pub fn annotate(decision: &mut pb::Decision, state: &State, snapshot: &pb::Snapshot) -> Option<()> {
    let mut deployment = pb::Deployment::clone(state.deployments.get(&decision.pipeline)?);
    decision.observed = figures::measure(state, &deployment, snapshot);
    for migration in &decision.migrations {
        let owner = deployment.operators.get_mut(&migration.operator)?;
        (owner.held, owner.avoids) = Default::default();
    }
    let scenario = scenario::build(
        &Topology::of(state, snapshot),
        &deployment,
        assess(&deployment, snapshot).ok()?.metrics,
    );
    Pricing::new(&scenario.ok()?, &deployment).map(|pricing| pricing.annotate(decision))
}

pub fn inputs(state: &State, deployment: &pb::Deployment, cause: Cause) -> pb::DecisionInputs {
    let known = |(name, node): (&String, &Arc<Node>)| pb::KnownNode {
        name: name.clone(),
        site: node.agent.site.clone(),
        connected: node.connected,
        open: node.is_open(),
        lost: node.lost,
        labels: node.labels.clone(),
        in_cloud: node.is_in_cloud(),
        unschedulable: node.unschedulable && !node.drained,
    };
    let chooses_nodes = !matches!(cause, Cause::Manual(_) | Cause::NewDisk(_));
    let nodes = state.nodes.iter().filter(|_| chooses_nodes).map(known).collect();
    state::decision_inputs(
        deployment,
        Occasion::Relocation(pb::RelocationInputs { nodes, cause: Some(cause) }),
    )
}

/// Rebuilds from recorded inputs as much of the state as [`decide`] reads.
pub fn recall(inputs: &pb::RelocationInputs, deployment: &pb::Deployment) -> State {
    let node = |known: &pb::KnownNode| {
        let kind = if known.in_cloud { pb::SiteKind::Cloud } else { pb::SiteKind::Edge };
        let agent = pb::AgentHello {
            name: known.name.clone(),
            site: known.site.clone(),
            site_kind: kind.into(),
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
        (known.name.clone(), Arc::new(node))
    };
    State {
        deployments: [(state::pipeline(deployment).name.clone(), deployment.clone().into())].into(),
        nodes: inputs.nodes.iter().map(node).collect(),
        ..State::default()
    }
}
