//! Puts desired state, agents' statuses and measurements together for a reader.

use std::sync::Arc;

use weir_proto::v1::{self as pb, NodeState, OperatorState, PipelineState};

use crate::{
    act::failover,
    cluster::{Cluster, Statuses, operator_status},
    decide::{figures, liveness::suspicion},
    state::{self, Node, State, hosts},
};

/// One moment of all that a status is made from.
pub struct View<'a> {
    cluster: &'a Cluster,
    pub state: Arc<State>,
    snapshot: &'a pb::Snapshot,
}

impl<'a> View<'a> {
    pub fn new(cluster: &'a Cluster, snapshot: &'a pb::Snapshot) -> View<'a> {
        View { cluster, state: cluster.state(), snapshot }
    }

    /// An empty `only` means all pipelines.
    pub fn describe(&self, only: &str) -> pb::GetStatusResponse {
        let (state, warnings) = (&self.state, self.cluster.warnings.lock().clone());
        let refusal =
            |(name, node): (&String, &Node)| Some(format!("{name} is refused: {}", node.refusal.as_ref()?.0));
        let deployments = state.deployments.iter().filter(|(name, _)| only.is_empty() || *name == only);
        pb::GetStatusResponse {
            nodes: state.nodes.iter().map(|(name, node)| self.node(name, node)).collect(),
            pipelines: deployments.map(|(_, deployment)| self.pipeline(deployment)).collect(),
            links: self.snapshot.links.clone(),
            warnings: suspicion(state)
                .map(|why| format!("{why}; for a node that is really gone, run `weir drain NODE --lost`"))
                .into_iter()
                .chain(state.nodes.iter().filter_map(refusal))
                .chain(warnings.into_values())
                .collect(),
        }
    }

    pub fn node(&self, name: &str, node: &Node) -> pb::NodeStatus {
        let measured = self.snapshot.nodes.iter().find(|measured| measured.name == name);
        pb::NodeStatus {
            name: name.to_owned(),
            state: match node {
                Node { lost: true, .. } => NodeState::Lost,
                Node { connected: false, .. } => NodeState::Disconnected,
                Node { drained: true, .. } => NodeState::Drained,
                _ => NodeState::Ready,
            }
            .into(),
            agent: Some(node.agent.clone()),
            capacity: measured.and_then(|measured| measured.capacity),
        }
    }

    pub fn pipeline(&self, deployment: &pb::Deployment) -> pb::PipelineStatus {
        let View { cluster, state, snapshot } = self;
        let finding = cluster.findings.lock().get(&deployment.uid).cloned();
        let figures = figures::measure(state, deployment, snapshot);
        pb::PipelineStatus {
            finding,
            figures,
            ..pipeline(cluster, state, &cluster.statuses.borrow(), snapshot, deployment)
        }
    }
}

fn pipeline(
    cluster: &Cluster,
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
    hosts(deployment)
        .into_iter()
        .for_each(|node| status.problems.extend(node_problems(cluster, state, statuses, deployment, node)));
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
            if worker.pid == 0 {
                status.set_state(PipelineState::Degraded);
            }
        } else if worker.restarts > 0 {
            status.warnings.push(format!(
                "the worker on {node} has gone back to a checkpoint (restarts: {})",
                worker.restarts
            ));
        }
        status.workers.insert(node.to_owned(), worker.clone());
    }
    let uncopied = deployment
        .operators
        .iter()
        .filter(|(_, owner)| state::pipeline(deployment).failover && !owner.copied);
    status.warnings.extend(
        uncopied
            .map(|(name, _)| format!("`{name}` has no copy, since no other node that it allows is ready")),
    );
    for (name, owner) in &deployment.operators {
        let avoided = |(node, until)| {
            format!("a move of `{name}` to {node} made things worse, and is not tried again before {until}")
        };
        status.warnings.extend(
            owner
                .avoids
                .iter()
                .map(|(node, until)| avoided((node, prost_types::Timestamp { nanos: 0, ..*until }))),
        );
    }
    status
}

fn node_problems(
    cluster: &Cluster,
    state: &State,
    statuses: &Statuses,
    deployment: &pb::Deployment,
    node: &str,
) -> Vec<String> {
    let fails_over = state::pipeline(deployment).failover;
    if state.is_lost(node) {
        let plans = failover::plan(cluster, state, statuses, deployment, node, false)
            .into_iter()
            .filter(|_| fails_over);
        let waits =
            plans.filter_map(|(name, plan)| Some(format!("`{name}` waits for {node}: {}", plan.err()?)));
        return [format!("{node} is lost")].into_iter().chain(waits).collect();
    }
    if !state.is_connected(node) {
        return vec![format!("{node} is disconnected")];
    }
    let worker = statuses.get(node).and_then(|status| status.workers.get(&deployment.uid));
    let mut errors =
        worker.iter().flat_map(|worker| worker.operators.values()).map(|status| &status.checkpoint_error);
    let is_unreachable = |holder: &String| {
        let has_given_up = state.nodes.get(node).is_some_and(|node| node.out_of_reach.contains(holder));
        !state.is_connected(holder)
            || (has_given_up && statuses.get(node).is_some_and(|status| !status.linked.contains(holder)))
    };
    let holder = deployment.copy_holders.get(node).filter(|holder| fails_over && is_unreachable(holder));
    let is_withheld = deployment.withheld_from.iter().any(|other| other == node);
    let problems = [
        errors
            .find(|error| !error.is_empty())
            .map(|error| format!("the worker on {node} has no checkpoints, so its sources wait: {error}")),
        holder.map(|holder| {
            format!("{holder} is out of reach, and holds the copy that the worker on {node} waits for")
        }),
        is_withheld
            .then(|| format!("{node} stopped it after the backup was made; apply it again, or delete it")),
    ];
    problems.into_iter().flatten().collect()
}
