//! Records who may still join, and who may not. These are stored formats. Times are in seconds since 1970.

use std::collections::BTreeMap;

use weir_model::labels::Labels;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Access {
    /// The key is the node's name.
    #[prost(btree_map = "string, message", tag = "1")]
    pub invitations: BTreeMap<String, Invitation>,
    /// The oldest revocation comes first.
    #[prost(message, repeated, tag = "2")]
    pub revocations: Vec<Revocation>,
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

    pub fn forget_expired(&mut self, now: i64) {
        self.invitations.retain(|_, invitation| invitation.expires_at > now);
        self.revocations.retain(|revocation| revocation.kept_until > now);
        self.revocations.iter_mut().for_each(|revocation| revocation.keys.retain(|_, expiry| *expiry >= now));
    }
}
