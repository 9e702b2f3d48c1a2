//! Keeps the revoked keys beside the certificate authority too, so that a restore cannot undo a revocation.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Once},
};

use anyhow::Context;
use prost::Message;
use weir_control::{
    membership,
    state::{Access, State},
};
use weir_mesh::sealed;

use super::unix_time;

const FILE: &str = "revoked-keys";

#[derive(Clone)]
pub struct RevocationList(PathBuf, Arc<Once>);

impl RevocationList {
    pub fn beside(authority: &Path) -> RevocationList {
        RevocationList(authority.join(FILE), Arc::new(Once::new()))
    }

    pub fn add_to(&self, state: &mut State) -> anyhow::Result<()> {
        let read = || anyhow::Ok(Access::decode(&sealed::read(&self.0)?.unwrap_or_default()[..])?);
        let listed = read().with_context(|| format!("cannot read {}", self.0.display()))?;
        let keys = listed.revocations.iter().flat_map(|revocation| &revocation.keys);
        membership::revoke_keys(state, keys.map(|(key, expiry)| (key.as_str(), Some(*expiry))), unix_time());
        Ok(())
    }

    pub fn update(&self, access: &Access) {
        let listed = Access { revocations: access.revocations.clone(), ..Access::default() }.encode_to_vec();
        if !listed.is_empty()
            && sealed::read(&self.0).ok().flatten().as_ref() != Some(&listed)
            && let Err(error) = sealed::write(&self.0, &listed)
        {
            self.1.call_once(|| tracing::warn!("cannot write {} ({error}), so after a restore only the agents will know which keys are revoked", self.0.display()));
        }
    }
}
