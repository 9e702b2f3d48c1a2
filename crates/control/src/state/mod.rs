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
pub use declared::Declared;
pub use definition::{Definition, Fallback, Record, written};
pub use diff::{CONTRACTS, differences};
pub use node::{Identity, Node};

static NO_PIPELINE: LazyLock<pb::Pipeline> = LazyLock::new(pb::Pipeline::default);

/// Its parts are shared, so that a copy is cheap and shows what has changed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub store_id: String,
    /// Rises with every change. Epochs, instances and move ids are drawn from it.
    pub generation: u64,
    /// By the names of pipelines and instances.
    pub deployments: BTreeMap<String, Arc<pb::Deployment>>,
    /// What the deployments are brought in line with.
    pub definitions: BTreeMap<String, Arc<Definition>>,
    pub nodes: BTreeMap<String, Arc<Node>>,
    pub fleet: Arc<Declared>,
    pub access: Arc<Access>,
    pub restored: Option<Restored>,
    /// The recent starts of the analyzer, oldest first: an id, and the generation that it found.
    pub runs: Arc<Vec<(u64, u64)>>,
}

/// Of a store that was made from a backup.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Restored {
    pub backup_generation: u64,
    /// The generation that it went on from.
    pub resumed_generation: u64,
    /// It takes newer revisions of pipelines from the agents that run them.
    pub trusts_agents: bool,
}

/// The nodes that have a worker for a deployment.
pub fn hosts(deployment: &pb::Deployment) -> BTreeSet<&str> {
    deployment.operators.values().flat_map(nodes_of).collect()
}

/// Its hosts, those that keep state for an update to be taken back, and the node that talks to its engine.
pub fn agents(deployment: &pb::Deployment) -> BTreeSet<&str> {
    let earlier = deployment.previous.iter().flat_map(|previous| hosts(previous));
    hosts(deployment).into_iter().chain(earlier).chain(engine::driver(pipeline(deployment))).collect()
}

/// Its node, and both ends of its move.
pub fn nodes_of(owner: &pb::Ownership) -> impl Iterator<Item = &str> {
    let ends = owner.r#move.iter().flat_map(|pending| [&pending.from, &pending.to]);
    std::iter::once(&owner.node).chain(ends).map(String::as_str)
}

/// The name under which a pipeline or an instance was applied.
pub fn applied_as(name: &str) -> &str {
    name.split('@').next().unwrap_or(name)
}

/// The number that users know. `revision` counts every change, also one that was taken back.
pub fn applied_revision(deployment: &pb::Deployment) -> u64 {
    if deployment.applied_revision == 0 { deployment.revision } else { deployment.applied_revision }
}

/// The moves in progress, by operator.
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

/// Without what its engine has added.
pub fn applied(deployment: &pb::Deployment) -> &pb::Pipeline {
    engine::written(pipeline(deployment))
}

pub fn has_engine(deployment: &pb::Deployment) -> bool {
    pipeline(deployment).engine.is_some()
}

/// The newest among its operators. It rises with every move, whoever asked for it.
pub fn epoch(deployment: &pb::Deployment) -> u64 {
    deployment.operators.values().map(|ownership| ownership.epoch).max().unwrap_or_default()
}

pub fn advises(deployment: &pb::Deployment) -> bool {
    pipeline(deployment).mode() == pb::Mode::Advise
}

/// Of one that the loop wants. One that is in progress is for the loop's driver to carry out.
pub fn outcome_of_action(deployment: &pb::Deployment) -> pb::Outcome {
    if advises(deployment) { pb::Outcome::Advised } else { pb::Outcome::InProgress }
}

/// An empty one.
pub fn decision_about(deployment: &pb::Deployment) -> pb::Decision {
    pb::Decision {
        pipeline: pipeline(deployment).name.clone(),
        uid: deployment.uid.clone(),
        revision: deployment.revision,
        epoch: epoch(deployment),
        ..Default::default()
    }
}

/// From wherever the operator is now.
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

    /// A node of the deployment that is away, and may return.
    pub fn absent_host<'a>(&self, deployment: &'a pb::Deployment) -> Option<&'a str> {
        let mut nodes =
            deployment.operators.values().flat_map(nodes_of).chain(engine::driver(pipeline(deployment)));
        nodes.find(|node| !self.is_connected(node) && !self.is_given_up(node))
    }

    /// The deployment of this name, and then the instances of it.
    pub fn parts(&self, name: &str) -> impl Iterator<Item = &Arc<pb::Deployment>> + use<'_> {
        let prefix = instance_name(name, "");
        let instances =
            self.deployments.range(prefix.clone()..).take_while(move |(other, _)| other.starts_with(&prefix));
        self.deployments.get(name).into_iter().chain(instances.map(|(_, instance)| instance))
    }

    /// Of pipelines and of their instances.
    pub fn names(&self) -> BTreeSet<&String> {
        self.deployments.keys().chain(self.definitions.keys()).collect()
    }

    /// All that run, or that a rollback could bring back.
    pub fn pipelines(&self) -> impl Iterator<Item = &pb::Pipeline> {
        let remembered = self.definitions.values().flat_map(|definition| {
            definition
                .revisions
                .iter()
                .map(written)
                .chain(definition.trials.values().map(|trial| &trial.pipeline))
        });
        self.deployments.values().map(|deployment| pipeline(deployment)).chain(remembered)
    }

    /// Takes what a deployment runs for its pipeline's newest revision.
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

/// These are all that it takes to make a decision again.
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
