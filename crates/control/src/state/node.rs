//! What is known of one node.

use std::collections::{BTreeMap, BTreeSet};

use weir_model::labels::{self, Labels};
use weir_proto::v1 as pb;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    /// Its site, and that site's kind, are the ones in force.
    pub agent: pb::AgentHello,
    pub drained: bool,
    pub lost: bool,
    /// It has not called since the store was restored.
    pub awaited: bool,
    pub identity: Identity,
    /// The rest are not stored. These two follow from the declared fleet.
    pub unschedulable: bool,
    pub labels: Labels,
    pub connected: bool,
    /// Why its agent was last turned away, and when, in seconds of the analyzer's uptime.
    pub refusal: Option<(String, f64)>,
    /// The holders that it has had no link to, though both were connected.
    pub out_of_reach: BTreeSet<String>,
}

/// A stored format.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Identity {
    /// These three are empty unless it has enrolled.
    #[prost(string, tag = "1")]
    pub site: String,
    #[prost(btree_map = "string, string", tag = "2")]
    pub labels: Labels,
    #[prost(string, tag = "3")]
    pub enrolled_key: String,
    /// All that it has been seen with, and when the last certificate of each expires, in seconds since 1970.
    #[prost(btree_map = "string, int64", tag = "4")]
    pub keys: BTreeMap<String, i64>,
    #[prost(bool, tag = "5")]
    pub removed: bool,
}

impl Node {
    /// False for one that is only declared, or has only enrolled.
    pub fn has_attached(&self) -> bool {
        !self.agent.id.is_empty()
    }

    /// Some machine has its name.
    pub fn is_member(&self) -> bool {
        !self.identity.removed && (self.has_attached() || !self.identity.enrolled_key.is_empty())
    }

    /// A user has said that it will not return.
    pub fn is_given_up(&self) -> bool {
        self.lost && self.drained
    }

    pub fn is_silent(&self) -> bool {
        self.has_attached() && !self.connected && !self.lost && self.refusal.is_none()
    }

    /// Whether operators that are not pinned to it may arrive.
    pub fn is_open(&self) -> bool {
        !self.drained && !self.unschedulable
    }

    pub fn is_in_cloud(&self) -> bool {
        self.agent.site_kind() == pb::SiteKind::Cloud
    }

    /// `place` is a node's name, a site's, or a selector.
    pub fn is_in(&self, place: &str) -> bool {
        self.agent.name == place || self.agent.site == place || labels::selects(place, &self.labels)
    }
}
