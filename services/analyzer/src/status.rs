//! Puts desired state, agents' statuses and measurements together for a reader.

use std::collections::HashMap;

use weir_proto::v1::{self as pb, NodeState, OperatorState, PipelineState};

use crate::{
    cluster::{Statuses, operator_status},
    state::{self, Node, State, hosts},
};

pub fn describe(
    state: &State,
    statuses: &Statuses,
    snapshot: pb::Snapshot,
    warnings: Vec<String>,
    findings: &HashMap<String, pb::Finding>,
) -> pb::GetStatusResponse {
    let node = |(name, node): (&String, &Node)| pb::NodeStatus {
        name: name.clone(),
        state: match node {
            Node { connected: false, .. } => NodeState::Disconnected,
            Node { drained: true, .. } => NodeState::Drained,
            _ => NodeState::Ready,
        }
        .into(),
        agent: Some(node.agent.clone()),
        capacity: snapshot
            .nodes
            .iter()
            .find(|measured| measured.name == *name)
            .and_then(|measured| measured.capacity),
    };
    pb::GetStatusResponse {
        nodes: state.nodes.iter().map(node).collect(),
        pipelines: state
            .deployments
            .values()
            .map(|deployment| pb::PipelineStatus {
                finding: findings.get(&deployment.uid).cloned(),
                ..pipeline(state, statuses, &snapshot, deployment)
            })
            .collect(),
        links: snapshot.links,
        warnings,
    }
}

fn pipeline(
    state: &State,
    statuses: &Statuses,
    snapshot: &pb::Snapshot,
    deployment: &pb::Deployment,
) -> pb::PipelineStatus {
    let mut status = pb::PipelineStatus {
        deployment: Some(deployment.clone()),
        metrics: snapshot.pipelines.iter().find(|metrics| metrics.uid == deployment.uid).cloned(),
        ..Default::default()
    };
    let mut starting = false;
    for (name, pb::Ownership { node, .. }) in &deployment.operators {
        match operator_status(statuses, node, &deployment.uid, name) {
            Some(failed) if !failed.error.is_empty() => {
                status.problems.push(format!("`{name}` on {node}: {}", failed.error))
            }
            found => starting |= found.is_none_or(|status| status.state() == OperatorState::Fetching),
        }
    }
    let silent = hosts(deployment).into_iter().filter(|node| !state.is_connected(node));
    status.problems.extend(silent.map(|node| format!("{node} is disconnected")));
    status.set_state(match () {
        () if !status.problems.is_empty() => PipelineState::Degraded,
        () if state::moves(deployment).next().is_some() => PipelineState::Migrating,
        () if starting => PipelineState::Starting,
        () => PipelineState::Running,
    });
    for node in hosts(deployment) {
        let Some(worker) = statuses.get(node).and_then(|status| status.workers.get(&deployment.uid)) else {
            continue;
        };
        if !worker.error.is_empty() {
            status.problems.push(format!("the worker on {node}: {}", worker.error));
        } else if worker.restarts > 0 {
            status.problems.push(format!(
                "the worker on {node} has died and lost its state (restarts: {})",
                worker.restarts
            ));
        }
        status.workers.insert(node.to_owned(), worker.clone());
    }
    status
}
