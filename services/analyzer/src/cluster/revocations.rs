//! Keeps the revoked keys beside the certificate authority too, so that a restore cannot undo a revocation.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Once},
};

use anyhow::Context;
use prost::Message;
use weir_control::{
    membership,
    rights::tokens,
    state::{Access, Revocation, State},
};
use weir_mesh::versioned;

use crate::cluster::clock::unix_time;

const FILE: &str = "revoked-keys";

const FORMAT: u32 = 1;

#[derive(PartialEq, Message)]
struct Stored {
    #[prost(message, repeated, tag = "2")]
    revocations: Vec<Revocation>,
    #[prost(btree_map = "string, int64", tag = "3")]
    tokens: BTreeMap<String, i64>,
}

#[derive(Clone)]
pub struct RevocationList(PathBuf, Arc<Once>);

impl RevocationList {
    pub fn beside(authority: &Path) -> RevocationList {
        RevocationList(authority.join(FILE), Arc::new(Once::new()))
    }

    fn read(&self) -> Result<Stored, versioned::Error> {
        versioned::read(&self.0, FORMAT).map(Option::unwrap_or_default)
    }

    pub fn add_to(&self, state: &mut State) -> anyhow::Result<()> {
        let listed = self.read().with_context(|| format!("cannot read {}", self.0.display()))?;
        let keys = listed.revocations.iter().flat_map(|revocation| &revocation.keys);
        membership::revoke_keys(state, keys.map(|(key, expiry)| (key.as_str(), Some(*expiry))), unix_time());
        tokens::keep_revoked(Arc::make_mut(&mut state.access), listed.tokens.into_iter());
        Ok(())
    }

    pub fn update(&self, access: &Access) {
        let listed =
            Stored { revocations: access.revocations.clone(), tokens: access.revoked_tokens.clone() };
        if listed != Stored::default()
            && !self.read().is_ok_and(|stored| stored == listed)
            && let Err(error) = versioned::write(&self.0, &listed, FORMAT)
        {
            self.1.call_once(|| tracing::warn!("cannot write {} ({error}), so after a restore only the agents will know which keys are revoked", self.0.display()));
        }
    }
}
