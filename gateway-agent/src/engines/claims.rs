//! What one pipeline on an agent has to itself for a while, such as a cgroup.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

#[derive(Default)]
pub struct Claims(Mutex<HashMap<String, Weak<str>>>);

/// It lasts until it is dropped, and holds the words with which others are turned away.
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
