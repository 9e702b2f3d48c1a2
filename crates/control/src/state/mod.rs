//! The desired state of the fleet.

mod access;
mod declared;
mod definition;
mod deployment;
mod diff;
mod drafts;
mod index;
mod node;
mod wire;

use std::{
    collections::BTreeSet,
    sync::{Arc, LazyLock},
};

pub use access::{Access, Invitation, Revocation};
pub use declared::FleetSpec;
pub use definition::{Definition, Fallback, StoredDefinition, TrialStats, written};
pub use deployment::{Deployment, Limits, Move, Ownership, Partner, Placement, Recovery};
pub use diff::{CONTRACTS, differences};
use index::Index;
pub use index::{Table, Tag, changes};
pub use node::{Identity, Node};
use weir_model::{
    catalog::Catalog,
    ids::{NodeName, PipelineName},
    pipeline::template::instance_name,
};
use weir_proto::v1 as pb;
pub use wire::to_message;

static NO_PIPELINE: LazyLock<pb::Pipeline> = LazyLock::new(pb::Pipeline::default);

/// The state's parts are shared, so that a copy is cheap, and so is finding out what has changed.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// The catalog says what the kinds in the pipelines can do. It is not stored.
    pub catalog: &'static dyn Catalog,
    pub store_id: String,
    /// The generation rises with every change.
    /// Epochs, operators' incarnations and move ids are drawn from it.
    pub generation: u64,
    /// The key is the name of a pipeline or an instance.
    pub deployments: Table<PipelineName, Deployment>,
    /// These are the pipelines as users applied them. Rollouts bring the deployments in line with them.
    pub definitions: Table<PipelineName, Definition>,
    pub nodes: Table<NodeName, Node>,
    pub fleet: Arc<FleetSpec>,
    pub access: Arc<Access>,
    pub restored: Option<Restored>,
    /// Each recent start of the analyzer has its id and the generation that it found. The oldest comes first.
    pub runs: Arc<Vec<(u64, u64)>>,
    pub derived: Derived,
}

/// This follows from the rest of the state, and is not stored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Derived {
    deployments: Index<PipelineName, Deployment>,
    nodes: Index<NodeName, Node>,
    /// These deployments would take a better holder for a copy, if one turned up.
    pub(crate) wanting_holders: imbl::OrdSet<(String, PipelineName)>,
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

impl State {
    pub fn new(catalog: &'static dyn Catalog) -> State {
        State {
            catalog,
            store_id: String::new(),
            generation: 0,
            deployments: Table::new(),
            definitions: Table::new(),
            nodes: Table::new(),
            fleet: Arc::default(),
            access: Arc::default(),
            restored: None,
            runs: Arc::default(),
            derived: Derived::default(),
        }
    }

    pub fn refresh_indexes(&mut self) {
        self.derived.deployments.refresh(&self.deployments);
        self.derived.nodes.refresh(&self.nodes);
    }

    pub fn deployments_with(&self, tag: &Tag) -> Vec<&Arc<Deployment>> {
        self.derived.deployments.find(&self.deployments, tag)
    }

    /// Returns the deployments that have a worker, a limit or a copy on the node.
    pub fn deployments_at(&self, node: &NodeName) -> Vec<&Arc<Deployment>> {
        self.deployments_with(&Tag::Involves(node.clone()))
    }

    pub fn nodes_with(&self, tag: &Tag) -> Vec<&Arc<Node>> {
        self.derived.nodes.find(&self.nodes, tag)
    }

    pub fn nodes_at(&self, site: &str) -> Vec<&Arc<Node>> {
        self.nodes_with(&Tag::AtSite(site.to_owned()))
    }

    /// Yields every deployment for a change. It takes time for the whole fleet.
    pub fn deployments_mut(&mut self) -> impl Iterator<Item = &mut Arc<Deployment>> {
        self.deployments.iter_mut().map(|(_, deployment)| deployment)
    }
    pub fn deployment_mut(&mut self, name: &PipelineName) -> Option<&mut Deployment> {
        self.deployments.get_mut(name).map(Arc::make_mut)
    }

    pub fn node_mut(&mut self, name: &NodeName) -> Option<&mut Node> {
        self.nodes.get_mut(name).map(Arc::make_mut)
    }

    pub fn definition_mut(&mut self, name: &PipelineName) -> Option<&mut Definition> {
        self.definitions.get_mut(name).map(Arc::make_mut)
    }

    pub fn is_connected(&self, node: &NodeName) -> bool {
        self.nodes.get(node).is_some_and(|node| node.connected)
    }

    pub fn is_lost(&self, node: &NodeName) -> bool {
        self.nodes.get(node).is_some_and(|node| node.lost)
    }

    pub fn is_given_up(&self, node: &NodeName) -> bool {
        self.nodes.get(node).is_some_and(|node| node.is_given_up())
    }

    /// Returns whether the agent of `reader` knows the format of the state that `writer` makes.
    pub fn can_read(&self, reader: &NodeName, writer: &NodeName) -> bool {
        let is_outdated = |node| self.nodes.get(node).is_some_and(|node: &Arc<Node>| node.is_outdated());
        !is_outdated(reader) || is_outdated(writer)
    }

    /// Returns a node of the deployment that is disconnected and may return.
    pub fn absent_host<'a>(&self, deployment: &'a Deployment) -> Option<&'a NodeName> {
        let mut nodes = deployment.operators.values().flat_map(Ownership::nodes).chain(deployment.driver());
        nodes.find(|node| !self.is_connected(node) && !self.is_given_up(node))
    }

    /// Returns the deployment of this name, and then its instances.
    pub fn parts(&self, name: &PipelineName) -> impl Iterator<Item = &Arc<Deployment>> + use<'_> {
        let prefix = PipelineName::from(instance_name(name, ""));
        let instances = self
            .deployments
            .range(prefix.clone()..)
            .take_while(move |(other, _)| other.starts_with(prefix.as_str()));
        self.deployments.get(name).into_iter().chain(instances.map(|(_, instance)| instance))
    }

    /// Returns the names of all pipelines and instances.
    pub fn names(&self) -> BTreeSet<&PipelineName> {
        self.deployments.keys().chain(self.definitions.keys()).collect()
    }

    /// Returns every pipeline that runs, or that a rollback could bring back.
    pub fn pipelines(&self) -> impl Iterator<Item = &pb::Pipeline> {
        let remembered = self.definitions.values().flat_map(|definition| {
            definition
                .revisions
                .iter()
                .map(written)
                .chain(definition.trials.values().map(|trial| &trial.pipeline))
        });
        self.deployments.values().map(|deployment| &*deployment.pipeline).chain(remembered)
    }

    /// Makes what a deployment runs the newest revision of its pipeline.
    pub fn define_as_deployed(&mut self, name: &PipelineName) {
        let Some(deployment) = self.deployments.get(name).filter(|found| found.pipeline.part.is_none())
        else {
            return;
        };
        let definition = self.definitions.entry(name.to_owned()).or_default();
        if definition.pipeline() != deployment.applied() {
            Arc::make_mut(definition).add(pb::Revision {
                number: deployment.applied_revision(),
                pipeline: Some(deployment.applied().clone()),
                state: pb::RevisionState::Good.into(),
                ..Default::default()
            });
        }
    }
}
