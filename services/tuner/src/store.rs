//! Keeps the models in a file, so that they survive a restart.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use prost::Message;
use weir_mesh::{DataDir, versioned};
use weir_proto::v1 as pb;

use crate::{Tuner, memory::Memory};

const FORMAT: u32 = 1;

pub(crate) struct Store {
    path: PathBuf,
    _directory: DataDir,
}

/// The file `tuner.state` holds this message after its version.
#[derive(Message)]
struct State {
    #[prost(message, repeated, tag = "2")]
    pipelines: Vec<Named>,
}

#[derive(Message)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "2")]
    memory: Memory,
}

impl Store {
    /// A damaged file is set aside, and the tuner starts afresh and says so.
    pub fn open(directory: &Path, default: pb::Tuning) -> anyhow::Result<(Store, Tuner)> {
        let directory = DataDir::claim(directory, "tuner")?;
        let (path, mut tuner) = (directory.path().join("tuner.state"), Tuner::new(default));
        weir_mesh::private::restrict(&path);
        match versioned::read(&path, FORMAT).map(Option::unwrap_or_default) {
            Ok(State { pipelines }) => {
                tuner.calls =
                    pipelines.iter().map(|named| named.memory.call + 1).max().unwrap_or_default().into();
                tuner.memories = pipelines.into_iter().map(|Named { name, memory }| (name, memory)).collect();
            }
            Err(versioned::Error::Damaged) => {
                let aside = path.with_extension("damaged");
                std::fs::rename(&path, &aside)
                    .with_context(|| format!("cannot set {} aside", path.display()))?;
                let damage = format!(
                    "the tuner's saved models were damaged, so limits hold while it learns again; the file is now {}",
                    aside.display()
                );
                tracing::warn!("{damage}");
                tuner.damage = Some(damage);
            }
            Err(error) => bail!("cannot read {}: {error}", path.display()),
        }
        Ok((Store { path, _directory: directory }, tuner))
    }

    pub fn save(&self, tuner: &Tuner) -> anyhow::Result<()> {
        let sorted: BTreeMap<_, _> =
            tuner.memories.iter().map(|entry| (entry.key().clone(), entry.value().clone())).collect();
        let pipelines = sorted.into_iter().map(|(name, memory)| Named { name, memory }).collect();
        let written = versioned::write(&self.path, &State { pipelines }, FORMAT);
        written.with_context(|| format!("the tuner cannot save its models in {}", self.path.display()))
    }
}
