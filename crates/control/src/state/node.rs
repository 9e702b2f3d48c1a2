//! Holds what is known of one node.

use std::collections::{BTreeMap, BTreeSet};

use weir_model::{
    ids::NodeName,
    labels::{self, Labels},
};
use weir_proto::v1 as pb;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    /// This is the agent's hello, but with the site and the site's kind that are in force.
    pub agent: pb::AgentHello,
    pub drained: bool,
    pub lost: bool,
    /// The node's agent has not attached since the store was restored.
    pub awaited: bool,
    pub identity: Identity,
    /// The fields from here on are not stored. This one and `labels` follow from the declared fleet.
    pub unschedulable: bool,
    pub labels: Labels,
    pub connected: bool,
    /// This says why its agent was last refused, and when, in seconds of the analyzer's uptime.
    pub refusal: Option<(String, f64)>,
    /// The node has had no link to these copy holders, though both ends were connected.
    pub out_of_reach: BTreeSet<NodeName>,
}

/// With this, two `Arc`s of one node are equal without a look inside.
impl Eq for Node {}

/// This is a stored format.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Identity {
    /// The site, the labels and the enrolled key are empty unless the node has enrolled.
    #[prost(string, tag = "1")]
    pub site: String,
    #[prost(btree_map = "string, string", tag = "2")]
    pub labels: Labels,
    #[prost(string, tag = "3")]
    pub enrolled_key: String,
    /// Each key that the node has used maps to the expiry of its last certificate, in seconds since 1970.
    #[prost(btree_map = "string, int64", tag = "4")]
    pub keys: BTreeMap<String, i64>,
    #[prost(bool, tag = "5")]
    pub removed: bool,
}

impl Node {
    pub fn name(&self) -> &NodeName {
        NodeName::of(&self.agent.name)
    }
    /// Returns false for a node that is only declared, or has only enrolled.
    pub fn has_attached(&self) -> bool {
        !self.agent.id.is_empty()
    }

    /// Returns whether some machine holds this node's name.
    pub fn is_member(&self) -> bool {
        !self.identity.removed && (self.has_attached() || !self.identity.enrolled_key.is_empty())
    }

    /// Returns whether the node is both lost and drained, which is how a user says that it will not return.
    pub fn is_given_up(&self) -> bool {
        self.lost && self.drained
    }

    pub fn is_silent(&self) -> bool {
        self.has_attached() && !self.connected && !self.lost && self.refusal.is_none()
    }

    /// Returns whether operators that are not pinned to the node may arrive.
    pub fn is_open(&self) -> bool {
        !self.drained && !self.unschedulable
    }

    /// Returns whether its agent is too old to take part in a move, or to read a current agent's state.
    pub fn is_outdated(&self) -> bool {
        self.agent.checkpoint_format < weir_proto::CHECKPOINT_FORMAT
    }

    pub fn is_in_cloud(&self) -> bool {
        self.agent.site_kind() == pb::SiteKind::Cloud
    }

    /// `place` is a node's name, a site's, or a selector.
    pub fn is_in(&self, place: &str) -> bool {
        self.agent.name == place || self.agent.site == place || labels::selects(place, &self.labels)
    }
}
