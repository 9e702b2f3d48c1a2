//! Puts desired state, agents' statuses and measurements together for a reader.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use weir_control::{
    health::{
        figures, metrics_of,
        symptoms::{self, Symptoms},
    },
    membership::liveness::suspicion,
    placement::{misplaced, steering},
    state::{Deployment, Node, Ownership, State, to_message},
};
use weir_model::ids::{NodeName, PipelineName};
use weir_proto::v1::{self as pb, NodeState, OperatorState, PipelineState};

use crate::{
    act::{engines, executor::Executor, failover},
    api::Api,
    cluster::agents::{Statuses, operator_status},
};

/// A worker that has run for this long since it died is well again.
const RESTART_SHOWN_FOR: Duration = Duration::from_secs(600);

/// A scope says how much of a status is wanted.
#[derive(Default)]
pub struct Scope<'a> {
    /// An empty name means all pipelines.
    pub pipeline: PipelineName,
    /// `None` means all nodes.
    pub nodes: Option<BTreeSet<&'a NodeName>>,
    pub brief: bool,
}

fn deployments<'a>(state: &'a State, pipeline: &PipelineName) -> Vec<&'a Arc<Deployment>> {
    if pipeline.is_empty() { state.deployments.values().collect() } else { state.parts(pipeline).collect() }
}

/// Returns the nodes at the sites that a pipeline uses, and for an instance also those that it sends to.
pub fn nearby<'a>(state: &'a State, pipeline: &PipelineName) -> BTreeSet<&'a NodeName> {
    let used = deployments(state, pipeline).into_iter().flat_map(|deployment| deployment.hosts());
    let site = pipeline.split_once('@').map(|(_, site)| site);
    let sites: BTreeSet<&str> =
        used.filter_map(|node| Some(state.nodes.get(node)?.agent.site.as_str())).chain(site).collect();
    let partners = state
        .deployments
        .get(pipeline)
        .filter(|_| site.is_some())
        .into_iter()
        .flat_map(|own| own.partners.values());
    let receivers = partners.flat_map(|partner| partner.operators.values()).map(|owner| &owner.node);
    sites.into_iter().flat_map(|site| state.nodes_at(site)).map(|node| node.name()).chain(receivers).collect()
}

/// A view holds the state and the measurements that one status is made from.
pub struct View<'a> {
    executor: &'a Executor,
    api: &'a Api,
    /// It has only what the caller may see.
    pub state: State,
    snapshot: &'a pb::Snapshot,
}

impl<'a> View<'a> {
    pub fn new(api: &'a Api, state: State, snapshot: &'a pb::Snapshot) -> View<'a> {
        View { executor: &api.executor, api, state, snapshot }
    }

    pub fn describe(&self, scope: &Scope) -> pb::GetStatusResponse {
        let (state, warnings) = (&self.state, self.api.services.warnings.current());
        let stale = || format!("{}; nodes and workers are shown as they last were", self.api.trouble.lock());
        let refusal = |(name, node): (&NodeName, &Arc<Node>)| {
            Some(format!("{name} is refused: {}", node.refusal.as_ref()?.0))
        };
        let is_shown = |node: &NodeName| {
            state.nodes.contains_key(node) && scope.nodes.as_ref().is_none_or(|nodes| nodes.contains(node))
        };
        let links = self.snapshot.links.iter().filter(|link| {
            !scope.brief && is_shown(NodeName::of(&link.from)) && is_shown(NodeName::of(&link.to))
        });
        let pipeline = |deployment: &Arc<Deployment>| self.pipeline_in(deployment, scope.brief);
        pb::GetStatusResponse {
            nodes: state
                .nodes
                .iter()
                .filter(|(name, _)| is_shown(name))
                .map(|(name, node)| self.node(name, node))
                .collect(),
            pipelines: deployments(state, &scope.pipeline).into_iter().map(pipeline).collect(),
            links: links.cloned().collect(),
            rollouts: self.rollouts(&scope.pipeline),
            warnings: suspicion(state)
                .map(|why| format!("{why}; for a node that is really gone, run `weir drain NODE --lost`"))
                .into_iter()
                .chain(state.nodes.iter().filter_map(refusal))
                .chain(warnings.into_values())
                .chain(self.api.is_retired().then(stale))
                .collect(),
            leader: self.api.leader(),
        }
    }

    pub fn node(&self, name: &str, node: &Node) -> pb::NodeStatus {
        let measured = self.snapshot.nodes.binary_search_by_key(&name, |measured| &measured.name).ok();
        let expiry = node.identity.keys.values().max();
        pb::NodeStatus {
            name: name.to_owned(),
            state: match node {
                Node { identity, .. } if identity.removed => NodeState::Removed,
                Node { lost: true, .. } => NodeState::Lost,
                Node { connected: false, .. } => NodeState::Disconnected,
                Node { drained: true, .. } => NodeState::Drained,
                _ => NodeState::Ready,
            }
            .into(),
            agent: Some(node.agent.clone()),
            capacity: measured.and_then(|index| self.snapshot.nodes[index].capacity),
            labels: node.labels.clone(),
            certificate_expires_at: expiry.map(|&seconds| prost_types::Timestamp { seconds, nanos: 0 }),
        }
    }

    /// Returns the rollouts to show.
    /// For an instance, that is its pipeline's rollout, narrowed to that instance.
    fn rollouts(&self, pipeline: &PipelineName) -> Vec<pb::Rollout> {
        let report = self.executor.rollouts.latest();
        let is_asked_for = |rollout: &&pb::Rollout| {
            (pipeline.is_empty() || rollout.name == pipeline.applied_as())
                && self.state.definitions.contains_key(&rollout.name)
        };
        let is_news = |rollout: &&pb::Rollout| {
            rollout.has_for_each
                || rollout.instances.iter().any(|own| own.state() != pb::InstanceState::Current)
        };
        let narrowed = |rollout: &pb::Rollout| {
            let mut rollout = rollout.clone();
            rollout.instances.retain(|own| own.name == *pipeline || !pipeline.contains('@'));
            rollout
        };
        report.by_name.values().filter(is_asked_for).filter(is_news).map(narrowed).collect()
    }

    pub fn pipeline(&self, deployment: &Deployment) -> pb::PipelineStatus {
        self.pipeline_in(deployment, false)
    }

    fn pipeline_in(&self, deployment: &Deployment, brief: bool) -> pb::PipelineStatus {
        let View { executor, state, snapshot, .. } = self;
        let finding = executor.observations.finding(&deployment.uid);
        let figures = figures::measure(state, deployment, snapshot);
        let Symptoms { rejections, problems, warnings } = symptoms::of(state, deployment, snapshot);
        let mut status = pb::PipelineStatus {
            finding,
            figures,
            rejections,
            paused: deployment.paused,
            ..pipeline(executor, state, &executor.agents.statuses(), deployment)
        };
        if !problems.is_empty() {
            status.set_state(PipelineState::Degraded);
        }
        status.problems.extend(problems);
        status.warnings.splice(..0, warnings);
        if !brief {
            return pb::PipelineStatus {
                deployment: Some(deployment.to_message()),
                metrics: metrics_of(deployment, snapshot).cloned(),
                ..status
            };
        }
        let (pb::Pipeline { name, part, team, .. }, operators) =
            (&*deployment.pipeline, to_message(&deployment.operators, Ownership::to_message));
        let outline = pb::Deployment {
            uid: deployment.uid.clone(),
            pipeline: Some(pb::Pipeline {
                name: name.clone(),
                part: part.clone(),
                team: team.clone(),
                ..Default::default()
            }),
            revision: deployment.revision,
            applied_revision: deployment.applied_revision,
            shedding: deployment.shedding,
            operators,
            ..Default::default()
        };
        pb::PipelineStatus { deployment: Some(outline), workers: Default::default(), ..status }
    }
}

fn pipeline(
    executor: &Executor,
    state: &State,
    statuses: &Statuses,
    deployment: &Deployment,
) -> pb::PipelineStatus {
    let mut status = pb::PipelineStatus::default();
    let is_ruled_out =
        |(name, node)| format!("`{name}` is on {node}, which its `pin` or `allow` now rules out");
    status
        .problems
        .extend(misplaced(state, deployment).filter(|_| !deployment.is_moving()).map(is_ruled_out));
    status.problems.extend(steering::problems(
        state,
        deployment,
        engines::driver_status(deployment, statuses),
    ));
    let mut starting = false;
    for (name, Ownership { node, .. }) in &deployment.operators {
        match operator_status(statuses, node, &deployment.uid, name) {
            Some(failed) if !failed.error.is_empty() => {
                status.problems.push(format!("`{name}` on {node}: {}", failed.error))
            }
            found => starting |= found.is_none_or(|status| status.state() == OperatorState::Fetching),
        }
    }
    deployment
        .hosts()
        .into_iter()
        .for_each(|node| status.problems.extend(node_problems(executor, state, statuses, deployment, node)));
    status.set_state(match () {
        () if !status.problems.is_empty() => PipelineState::Degraded,
        () if deployment.is_moving() => PipelineState::Migrating,
        () if starting => PipelineState::Starting,
        () => PipelineState::Running,
    });
    for node in deployment.hosts() {
        let Some(worker) = statuses.get(node).and_then(|status| status.workers.get(&deployment.uid)) else {
            continue;
        };
        if !worker.error.is_empty() {
            status.problems.push(format!("the worker on {node}: {}", worker.error));
            if worker.pid == 0 {
                status.set_state(PipelineState::Degraded);
            }
        } else if worker.restarted_at.is_some_and(is_recent) {
            status.warnings.push(format!(
                "the worker on {node} has gone back to a checkpoint (restarts: {}, the last at {})",
                worker.restarts,
                symptoms::show_time(worker.restarted_at)
            ));
        }
        let warning = |(name, own): (&String, &pb::OperatorStatus)| {
            (!own.warning.is_empty()).then(|| format!("`{name}` on {node}: {}", own.warning))
        };
        status.warnings.extend(worker.operators.iter().filter_map(warning));
        status.workers.insert(node.to_string(), worker.clone());
    }
    let uncopied =
        deployment.operators.iter().filter(|(_, owner)| deployment.pipeline.failover && !owner.copied);
    status.warnings.extend(
        uncopied
            .map(|(name, _)| format!("`{name}` has no copy, since no other node that it allows is ready")),
    );
    for (name, owner) in &deployment.operators {
        let avoided = |(node, until)| {
            format!(
                "a move of `{name}` to {node} made things worse or was refused, and is not tried again before {until}"
            )
        };
        status.warnings.extend(
            owner
                .avoids
                .iter()
                .map(|(node, until)| avoided((node, prost_types::Timestamp { nanos: 0, ..(*until).into() }))),
        );
    }
    status
}

fn is_recent(time: prost_types::Timestamp) -> bool {
    SystemTime::try_from(time).is_ok_and(|time| time.elapsed().unwrap_or_default() < RESTART_SHOWN_FOR)
}

fn node_problems(
    executor: &Executor,
    state: &State,
    statuses: &Statuses,
    deployment: &Deployment,
    node: &NodeName,
) -> Vec<String> {
    let fails_over = deployment.pipeline.failover;
    if state.is_lost(node) {
        let plans = failover::plan(executor, state, statuses, deployment, node, false)
            .into_iter()
            .filter(|_| fails_over);
        let waits =
            plans.filter_map(|(name, plan)| Some(format!("`{name}` waits for {node}: {}", plan.err()?)));
        let is_removed = state.nodes.get(node).is_some_and(|node| node.identity.removed);
        let gone = if is_removed { "is removed, and has no replacement yet" } else { "is lost" };
        return [format!("{node} {gone}")].into_iter().chain(waits).collect();
    }
    if !state.is_connected(node) {
        return vec![format!("{node} is disconnected")];
    }
    let worker = statuses.get(node).and_then(|status| status.workers.get(&deployment.uid));
    let mut errors =
        worker.iter().flat_map(|worker| worker.operators.values()).map(|status| &status.checkpoint_error);
    let is_unreachable = |holder: &NodeName| {
        let has_given_up = state.nodes.get(node).is_some_and(|node| node.out_of_reach.contains(holder));
        !state.is_connected(holder)
            || (has_given_up
                && statuses.get(node).is_some_and(|status| status.linked.iter().all(|peer| peer != holder)))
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
