//! Records who may join or call, and who may not. These are stored formats. Times are in seconds since 1970.

use std::collections::BTreeMap;

use weir_model::{ids::Millicores, labels::Labels};
use weir_proto::v1 as pb;

use super::Node;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Access {
    /// The key is the node's name.
    #[prost(btree_map = "string, message", tag = "1")]
    pub invitations: BTreeMap<String, Invitation>,
    /// The oldest revocation comes first.
    #[prost(message, repeated, tag = "2")]
    pub revocations: Vec<Revocation>,
    /// The key is the SHA-256 of the token's secret.
    #[prost(btree_map = "string, message", tag = "3")]
    pub tokens: BTreeMap<String, pb::AccessToken>,
    /// The key is the group's name.
    #[prost(btree_map = "string, message", tag = "4")]
    pub groups: BTreeMap<String, pb::Group>,
    /// Each team maps to the millicores that it may have on a shared node.
    #[prost(btree_map = "string, uint32", tag = "5")]
    pub quotas: BTreeMap<String, u32>,
    /// Each revoked token's hash maps to its expiry, so that a restore does not bring the token back.
    #[prost(btree_map = "string, int64", tag = "6")]
    pub revoked_tokens: BTreeMap<String, i64>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Invitation {
    #[prost(string, tag = "1")]
    pub token_sha256: String,
    #[prost(string, tag = "2")]
    pub site: String,
    #[prost(btree_map = "string, string", tag = "3")]
    pub labels: Labels,
    #[prost(int64, tag = "4")]
    pub expires_at: i64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Revocation {
    #[prost(string, tag = "1")]
    pub node: String,
    /// Each key maps to the expiry of its last certificate.
    #[prost(btree_map = "string, int64", tag = "2")]
    pub keys: BTreeMap<String, i64>,
    /// In a fleet without TLS, only this id tells agents apart.
    #[prost(string, tag = "3")]
    pub agent_id: String,
    #[prost(int64, tag = "4")]
    pub kept_until: i64,
    /// The site and the labels are kept for the node's replacement.
    #[prost(string, tag = "5")]
    pub site: String,
    #[prost(btree_map = "string, string", tag = "6")]
    pub labels: Labels,
}

impl Access {
    pub fn revoked_keys(&self) -> Vec<String> {
        self.revocations.iter().flat_map(|revocation| revocation.keys.keys().cloned()).collect()
    }

    pub fn is_revoked(&self, key: &str) -> bool {
        self.revocations.iter().any(|revocation| revocation.keys.contains_key(key))
    }

    /// A node that is labelled with the team's name is its own, and has no quota.
    pub fn quota(&self, team: &str, node: &Node) -> Option<Millicores> {
        let is_shared = node.labels.get("team").is_none_or(|owner| owner != team);
        self.quotas.get(team).filter(|_| is_shared).copied().map(Millicores)
    }

    pub fn forget_expired(&mut self, now: i64) {
        self.tokens.retain(|_, token| token.expires_at.is_some_and(|time| time.seconds > now));
        self.revoked_tokens.retain(|_, expiry| *expiry > now);
        self.invitations.retain(|_, invitation| invitation.expires_at > now);
        self.revocations.retain(|revocation| revocation.kept_until > now);
        self.revocations.iter_mut().for_each(|revocation| revocation.keys.retain(|_, expiry| *expiry >= now));
    }
}
