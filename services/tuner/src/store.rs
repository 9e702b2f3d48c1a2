//! Keeps the models in a file, so that they survive a restart.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use prost::Message;
use weir_mesh::{DataDir, sealed};
use weir_proto::v1 as pb;

use crate::{Tuner, memory::Memory};

const FORMAT: u32 = 1;

pub(crate) struct Store {
    path: PathBuf,
    _directory: DataDir,
}

/// Read first, since a newer format may lay out the rest in another way.
#[derive(Message)]
struct Header {
    #[prost(uint32, tag = "1")]
    format_version: u32,
}

/// The file `tuner.state`, after a CRC-32.
#[derive(Message)]
struct State {
    #[prost(uint32, tag = "1")]
    format_version: u32,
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
        let contents = sealed::read(&path).map(Option::unwrap_or_default);
        if contents
            .iter()
            .flat_map(|contents| Header::decode(&**contents))
            .any(|header| header.format_version > FORMAT)
        {
            bail!("{} was written by a newer release; upgrade this tuner", path.display());
        }
        match contents.and_then(|contents| Ok(State::decode(&*contents)?)) {
            Ok(State { pipelines, .. }) => {
                tuner.calls =
                    pipelines.iter().map(|named| named.memory.call + 1).max().unwrap_or_default().into();
                tuner.memories = pipelines.into_iter().map(|Named { name, memory }| (name, memory)).collect();
            }
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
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
            Err(error) => return Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
        Ok((Store { path, _directory: directory }, tuner))
    }

    pub fn save(&self, tuner: &Tuner) -> anyhow::Result<()> {
        let sorted: BTreeMap<_, _> =
            tuner.memories.iter().map(|entry| (entry.key().clone(), entry.value().clone())).collect();
        let pipelines = sorted.into_iter().map(|(name, memory)| Named { name, memory }).collect();
        let written = sealed::write(&self.path, &State { format_version: FORMAT, pipelines }.encode_to_vec());
        written.with_context(|| format!("the tuner cannot save its models in {}", self.path.display()))
    }
}
