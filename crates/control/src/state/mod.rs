//! The desired state of the fleet.

mod access;
mod declared;
mod definition;
mod diff;
mod node;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
};

use weir_model::pipeline::{engine, template::instance_name};
use weir_proto::v1 as pb;

pub use access::{Access, Invitation, Revocation};
pub use declared::FleetSpec;
pub use definition::{Definition, Fallback, TrialStats, written};
pub use diff::{CONTRACTS, differences};
pub use node::{Identity, Node};

static NO_PIPELINE: LazyLock<pb::Pipeline> = LazyLock::new(pb::Pipeline::default);

/// The state's parts are shared, so that a copy is cheap and a comparison of pointers shows what has changed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub store_id: String,
    /// The generation rises with every change.
    /// Epochs, operators' incarnations and move ids are drawn from it.
    pub generation: u64,
    /// The key is the name of a pipeline or an instance.
    pub deployments: BTreeMap<String, Arc<pb::Deployment>>,
    /// These are the pipelines as users applied them. Rollouts bring the deployments in line with them.
    pub definitions: BTreeMap<String, Arc<Definition>>,
    pub nodes: BTreeMap<String, Arc<Node>>,
    pub fleet: Arc<FleetSpec>,
    pub access: Arc<Access>,
    pub restored: Option<Restored>,
    /// Each recent start of the analyzer has its id and the generation that it found. The oldest comes first.
    pub runs: Arc<Vec<(u64, u64)>>,
}

/// This describes a store that was restored from a backup.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Restored {
    pub backup_generation: u64,
    /// The restored store went on from this generation.
    pub resumed_generation: u64,
    /// The store takes newer revisions of pipelines from the agents that run them.
    pub trusts_agents: bool,
}

/// Returns the nodes that have a worker for a deployment.
pub fn hosts(deployment: &pb::Deployment) -> BTreeSet<&str> {
    deployment.operators.values().flat_map(nodes_of).collect()
}

/// Returns the deployment's hosts, the nodes that keep state for undoing an update, and its engine's driver.
pub fn agents(deployment: &pb::Deployment) -> BTreeSet<&str> {
    let earlier = deployment.previous.iter().flat_map(|previous| hosts(previous));
    hosts(deployment).into_iter().chain(earlier).chain(engine::driver(pipeline(deployment))).collect()
}

/// Returns the operator's node, and both ends of its move.
pub fn nodes_of(owner: &pb::Ownership) -> impl Iterator<Item = &str> {
    let ends = owner.r#move.iter().flat_map(|pending| [&pending.from, &pending.to]);
    std::iter::once(&owner.node).chain(ends).map(String::as_str)
}

/// Returns the name under which a pipeline or an instance was applied.
pub fn applied_as(name: &str) -> &str {
    name.split('@').next().unwrap_or(name)
}

/// Returns the revision number that users see. `revision` counts every change, even one that was taken back.
pub fn applied_revision(deployment: &pb::Deployment) -> u64 {
    if deployment.applied_revision == 0 { deployment.revision } else { deployment.applied_revision }
}

/// Returns the moves in progress, each with its operator's name.
pub fn moves(deployment: &pb::Deployment) -> impl Iterator<Item = (&String, &pb::Move)> {
    deployment.operators.iter().filter_map(|(name, ownership)| Some((name, ownership.r#move.as_ref()?)))
}

pub fn drop_uncommitted_move(ownership: &mut pb::Ownership) {
    ownership.r#move.take_if(|pending| pending.phase() != pb::MovePhase::Committed);
}

pub fn placement(deployment: &pb::Deployment) -> BTreeMap<String, String> {
    deployment.operators.iter().map(|(name, ownership)| (name.clone(), ownership.node.clone())).collect()
}

pub fn pipeline(deployment: &pb::Deployment) -> &pb::Pipeline {
    deployment.pipeline.as_ref().unwrap_or(&NO_PIPELINE)
}

/// Returns the pipeline as it was applied, without what its engine has added.
pub fn applied(deployment: &pb::Deployment) -> &pb::Pipeline {
    engine::written(pipeline(deployment))
}

pub fn has_engine(deployment: &pb::Deployment) -> bool {
    pipeline(deployment).engine.is_some()
}

/// Returns the newest epoch among the operators. It rises with every move, whoever asked for it.
pub fn epoch(deployment: &pb::Deployment) -> u64 {
    deployment.operators.values().map(|ownership| ownership.epoch).max().unwrap_or_default()
}

pub fn advises(deployment: &pb::Deployment) -> bool {
    pipeline(deployment).mode() == pb::Mode::Advise
}

/// Returns the outcome that a new action of the loop starts with.
/// The caller carries out one that is in progress.
pub fn outcome_of_action(deployment: &pb::Deployment) -> pb::Outcome {
    if advises(deployment) { pb::Outcome::Advised } else { pb::Outcome::InProgress }
}

/// Returns a decision that names the deployment and is otherwise empty.
pub fn decision_about(deployment: &pb::Deployment) -> pb::Decision {
    pb::Decision {
        pipeline: pipeline(deployment).name.clone(),
        uid: deployment.uid.clone(),
        revision: deployment.revision,
        epoch: epoch(deployment),
        ..Default::default()
    }
}

/// Describes a move of the operator from wherever it is now.
pub fn migration(deployment: &pb::Deployment, operator: &str, to: &str) -> pb::Migration {
    pb::Migration {
        pipeline: pipeline(deployment).name.clone(),
        operator: operator.to_owned(),
        from: deployment.operators.get(operator).map(|owner| owner.node.clone()).unwrap_or_default(),
        to: to.to_owned(),
        ..Default::default()
    }
}

impl State {
    pub fn deployment_mut(&mut self, name: &str) -> Option<&mut pb::Deployment> {
        self.deployments.get_mut(name).map(Arc::make_mut)
    }

    pub fn node_mut(&mut self, name: &str) -> Option<&mut Node> {
        self.nodes.get_mut(name).map(Arc::make_mut)
    }

    pub fn definition_mut(&mut self, name: &str) -> Option<&mut Definition> {
        self.definitions.get_mut(name).map(Arc::make_mut)
    }

    pub fn is_connected(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.connected)
    }

    pub fn is_lost(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.lost)
    }

    pub fn is_given_up(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.is_given_up())
    }

    /// Returns a node of the deployment that is disconnected and may return.
    pub fn absent_host<'a>(&self, deployment: &'a pb::Deployment) -> Option<&'a str> {
        let mut nodes =
            deployment.operators.values().flat_map(nodes_of).chain(engine::driver(pipeline(deployment)));
        nodes.find(|node| !self.is_connected(node) && !self.is_given_up(node))
    }

    /// Returns the deployment of this name, and then its instances.
    pub fn parts(&self, name: &str) -> impl Iterator<Item = &Arc<pb::Deployment>> + use<'_> {
        let prefix = instance_name(name, "");
        let instances =
            self.deployments.range(prefix.clone()..).take_while(move |(other, _)| other.starts_with(&prefix));
        self.deployments.get(name).into_iter().chain(instances.map(|(_, instance)| instance))
    }

    /// Returns the names of all pipelines and instances.
    pub fn names(&self) -> BTreeSet<&String> {
        self.deployments.keys().chain(self.definitions.keys()).collect()
    }

    /// Returns every pipeline that runs, or that a rollback could bring back.
    pub fn pipelines(&self) -> impl Iterator<Item = &pb::Pipeline> {
        let memory = self.definitions.values().flat_map(|definition| {
            definition
                .revisions
                .iter()
                .map(written)
                .chain(definition.trials.values().map(|trial| &trial.pipeline))
        });
        self.deployments.values().map(|deployment| pipeline(deployment)).chain(memory)
    }

    /// Makes what a deployment runs the newest revision of its pipeline.
    pub fn define_as_deployed(&mut self, name: &str) {
        let Some(deployment) = self.deployments.get(name).filter(|found| pipeline(found).part.is_none())
        else {
            return;
        };
        let definition = self.definitions.entry(name.to_owned()).or_default();
        if definition.pipeline() != applied(deployment) {
            Arc::make_mut(definition).add(pb::Revision {
                number: applied_revision(deployment),
                pipeline: Some(applied(deployment).clone()),
                state: pb::RevisionState::Good.into(),
                ..Default::default()
            });
        }
    }
}

/// Gathers all the inputs that it takes to make a decision again.
pub fn decision_inputs(
    deployment: &pb::Deployment,
    occasion: pb::decision_inputs::Occasion,
) -> pb::DecisionInputs {
    pb::DecisionInputs {
        release: env!("CARGO_PKG_VERSION").to_owned(),
        deployment: Some(deployment.clone()),
        occasion: Some(occasion),
    }
}
