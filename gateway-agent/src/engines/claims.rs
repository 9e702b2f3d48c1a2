//! What one pipeline on an agent has to itself for a while, such as a cgroup.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

#[derive(Default)]
pub struct Claims(Mutex<HashMap<String, Weak<str>>>);

/// A claim lasts until it is dropped. Its text is the error that other claimants get.
pub type Claim = Arc<str>;

impl Claims {
    pub fn take(&self, thing: &str, refusal: &str) -> anyhow::Result<Claim> {
        let mut claims = self.0.lock();
        claims.retain(|_, claim| claim.strong_count() > 0);
        if let Some(refusal) = claims.get(thing).and_then(Weak::upgrade) {
            anyhow::bail!("{refusal}");
        }
        let claim = Claim::from(refusal);
        claims.insert(thing.to_owned(), Arc::downgrade(&claim));
        Ok(claim)
    }
}
