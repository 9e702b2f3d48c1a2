//! A record that must outlive the agent: a CRC-32, then a message whose field 1 is its format.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use prost::Message;
use weir_mesh::sealed::{self, format_version};

use super::Job;

const FORMAT: u32 = 1;

#[derive(Message)]
struct Stored {
    #[prost(uint32, tag = "1")]
    format_version: u32,
    #[prost(bytes = "vec", tag = "2")]
    record: Vec<u8>,
}

pub struct Journal<T> {
    path: Option<PathBuf>,
    pub record: T,
}

pub fn read<T: Message + Default>(path: &Path) -> anyhow::Result<T> {
    let Some(bytes) = sealed::read(path)? else { return Ok(T::default()) };
    ensure!(format_version(&bytes)? <= FORMAT, "a newer release wrote it");
    Ok(T::decode(&*Stored::decode(&*bytes)?.record)?)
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
        let stored = Stored { format_version: FORMAT, record: self.record.encode_to_vec() }.encode_to_vec();
        let write = || {
            if let Some(directory) = path.parent().filter(|directory| !directory.exists()) {
                weir_mesh::private::create_directory(directory)?;
                sealed::sync(directory)?;
            }
            sealed::write(path, &stored)
        };
        tokio::task::block_in_place(write).with_context(|| format!("cannot write {}", path.display()))
    }
}
