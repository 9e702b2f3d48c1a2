//! A worker's directory. Its file `checkpoint` is a CRC-32 and a `Checkpoint`, and is replaced whole.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use prost::Message;
use weir_mesh::sealed;
use weir_proto::v1 as pb;

use crate::{
    disk::format_version,
    worker::{instance::SNAPSHOT_FORMAT, spool},
};

pub const FORMAT: u32 = 2;
/// The worker of an agent that was killed may still be writing.
const LOCK_ATTEMPTS: u32 = 300;
const LOCK_RETRY: Duration = Duration::from_millis(50);

pub struct Store {
    directory: PathBuf,
    _lock: File,
    /// The spool files that the last checkpoint names.
    synced: HashSet<PathBuf>,
}

fn entries(directory: &Path, extension: Option<&str>) -> Vec<PathBuf> {
    let all = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    all.filter(|path| extension.is_none_or(|wanted| path.extension().is_some_and(|found| found == wanted)))
        .collect()
}

pub fn decode(bytes: Bytes) -> Result<pb::Checkpoint, String> {
    let check = |found: u32, known: u32| match found > known {
        true => Err(format!("it has format {found} and this release knows {known}; upgrade this agent")),
        false => Ok(()),
    };
    check(format_version(&bytes).map_err(|error| error.to_string())?, FORMAT)?;
    let checkpoint = pb::Checkpoint::decode(bytes).map_err(|error| error.to_string())?;
    checkpoint.operators.values().try_for_each(|operator| check(operator.format_version, SNAPSHOT_FORMAT))?;
    Ok(checkpoint)
}

impl Store {
    pub fn open(directory: PathBuf) -> anyhow::Result<Store> {
        let lock = fs::create_dir_all(&directory).and_then(|()| File::open(&directory));
        let lock = lock.with_context(|| format!("cannot use {}", directory.display()))?;
        for _ in 0..LOCK_ATTEMPTS {
            if lock.try_lock().is_ok() {
                // The directories of programs whose worker was killed.
                entries(&directory, Some("files")).iter().for_each(|left| drop(fs::remove_dir_all(left)));
                return Ok(Store { directory, _lock: lock, synced: HashSet::new() });
            }
            std::thread::sleep(LOCK_RETRY);
        }
        anyhow::bail!("another worker is using {}", directory.display())
    }

    pub fn path(&self) -> PathBuf {
        self.directory.join("checkpoint")
    }

    /// An empty one if there is none.
    pub fn read(&self) -> Result<pb::Checkpoint, String> {
        let damaged = |path: &Path, cause: &dyn std::fmt::Display| {
            format!("cannot use {}: {cause}; remove it and restart the agent to start afresh", path.display())
        };
        let path = self.path();
        if let Some(bytes) = sealed::read(&path).map_err(|cause| damaged(&path, &cause))? {
            return decode(bytes.into()).map_err(|cause| format!("cannot use {}: {cause}", path.display()));
        }
        // Format 1 has a file for each operator: OPERATOR.INSTANCE.snapshot.
        let mut checkpoint = pb::Checkpoint::default();
        for path in entries(&self.directory, Some("snapshot")) {
            let read =
                || io::Result::Ok(pb::OperatorSnapshot::decode(&*sealed::read(&path)?.unwrap_or_default())?);
            let snapshot = read().map_err(|cause| damaged(&path, &cause))?;
            let name = path.with_extension("").file_stem().unwrap_or_default().to_string_lossy().into_owned();
            if checkpoint.operators.get(&name).is_none_or(|other| other.instance < snapshot.instance) {
                checkpoint.operators.insert(name, snapshot);
            }
        }
        Ok(checkpoint)
    }

    /// Ask before the operators are cut: a file that is written later may be in use though no checkpoint names it.
    pub fn files_so_far(&self) -> Vec<PathBuf> {
        [entries(&spool::directory(&self.directory), None), entries(&self.directory, Some("snapshot"))]
            .concat()
    }

    /// On return it survives a power cut, with the files that it names. Those of `earlier` that it does
    /// not name are removed. Returns its size.
    pub fn write(&mut self, checkpoint: pb::Checkpoint, earlier: Vec<PathBuf>) -> io::Result<u64> {
        let spools = spool::directory(&self.directory);
        let outputs = checkpoint.operators.values().flat_map(|operator| operator.outputs.values());
        let files = outputs.flat_map(|stream| &stream.lanes).flat_map(|lane| &lane.spool_files);
        let named: HashSet<PathBuf> = files.map(|file| spool::path(&spools, file.id)).collect();
        let new: Vec<&PathBuf> = named.difference(&self.synced).collect();
        for path in new.iter().copied().chain(new.first().map(|_| &spools)) {
            match File::open(path) {
                // Its events are counted as lost when their turn comes.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => file?.sync_all()?,
            }
        }
        let bytes = checkpoint.encode_to_vec();
        drop(checkpoint);
        sealed::write(&self.path(), &bytes)?;
        earlier.iter().filter(|path| !named.contains(*path)).for_each(|path| drop(fs::remove_file(path)));
        self.synced = named;
        Ok(bytes.len() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snapshots_of_the_first_format_become_a_checkpoint() {
        let directory = tempfile::tempdir().unwrap();
        let old = directory.path().join("a.b.7.snapshot");
        sealed::write(&old, b"\x08\x01\x10\x07\x1a\x02hi").unwrap();
        let mut store = Store::open(directory.path().into()).unwrap();
        let checkpoint = store.read().unwrap();
        assert_eq!(
            (checkpoint.operators["a.b"].instance, &checkpoint.operators["a.b"].state[..]),
            (7, &b"hi"[..])
        );
        store.write(checkpoint.clone(), store.files_so_far()).unwrap();
        assert!(!old.exists() && store.read().unwrap() == checkpoint);
    }

    #[test]
    fn a_newer_format_is_told_from_damage() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path().into()).unwrap();
        sealed::write(&store.path(), b"\x08\x63\x10\x01").unwrap();
        assert!(store.read().unwrap_err().contains("format 99"));
        sealed::write(&store.path(), b"\x08\x02\x1a\x07\x0a\x01a\x12\x02\x08\x62").unwrap();
        assert!(store.read().unwrap_err().contains("format 98"));
        fs::write(store.path(), [0; 64]).unwrap();
        assert!(store.read().unwrap_err().contains("damaged"));
    }
}
