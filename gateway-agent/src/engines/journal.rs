//! Keeps a record that must outlive the agent in a versioned file.

use std::path::{Path, PathBuf};

use anyhow::Context;
use prost::Message;
use weir_mesh::{sealed, versioned};

use super::Job;

const FORMAT: u32 = 1;

#[derive(Message)]
struct Stored {
    #[prost(bytes = "vec", tag = "2")]
    record: Vec<u8>,
}

pub struct Journal<T> {
    path: Option<PathBuf>,
    pub record: T,
}

pub fn read<T: Message + Default>(path: &Path) -> anyhow::Result<T> {
    Ok(T::decode(&*versioned::read::<Stored>(path, FORMAT)?.unwrap_or_default().record)?)
}

impl<T: Message + Default> Journal<T> {
    /// Opens a journal. A job that is not deployed keeps its journal only in memory.
    pub fn open(job: &Job, name: &str) -> anyhow::Result<Journal<T>> {
        let path = job.directory.as_ref().map(|directory| directory.join(name));
        let record =
            path.as_ref().map(|path| read(path).with_context(|| format!("cannot use {}", path.display())));
        Ok(Journal { record: record.transpose()?.unwrap_or_default(), path })
    }

    pub fn save(&self) -> anyhow::Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let stored = Stored { record: self.record.encode_to_vec() };
        let write = || {
            if let Some(directory) = path.parent().filter(|directory| !directory.exists()) {
                weir_mesh::private::create_directory(directory)?;
                sealed::sync(directory)?;
            }
            versioned::write(path, &stored, FORMAT)
        };
        tokio::task::block_in_place(write).with_context(|| format!("cannot write {}", path.display()))
    }
}
