//! A worker's directory. Its file `checkpoint` is a CRC-32 and a `Checkpoint`, and is replaced whole. The one
//! before stays as `checkpoint.previous`, with the spool files that it names, in case of damage.
//! `checkpoint.twin` duplicates the last one, so that most damage costs nothing. The twin is overwritten and
//! never synced, which spares the disk. It starts with the previous checkpoint's CRC-32, which tells whether
//! it is current.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use weir_mesh::{private, sealed, versioned};
use weir_operators::api::fsync::sync_or_exit;
use weir_proto::v1 as pb;

use crate::{operator::running::SNAPSHOT_FORMAT, stream::spool};

pub const FORMAT: u32 = 2;
const LARGEST_TWIN: usize = 16 << 20;
/// The lock is retried because the worker of an agent that was killed may still be writing.
const LOCK_ATTEMPTS: u32 = 300;
const LOCK_RETRY: Duration = Duration::from_millis(50);

pub struct CheckpointStore {
    directory: PathBuf,
    _lock: File,
    /// These are the spool files that the last checkpoint names.
    synced: HashSet<PathBuf>,
    only_in_previous: Vec<PathBuf>,
    /// These are the operators in the last checkpoint, each with its incarnation and its epoch.
    owned: Vec<(String, u64, u64)>,
    /// This is the CRC-32 of what `checkpoint.previous` will hold after the next write.
    last_crc32: u32,
    /// This says why the store read the previous checkpoint and not the last.
    pub setback: Option<String>,
}

fn entries(directory: &Path, extension: Option<&str>) -> Vec<PathBuf> {
    let all = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    all.filter(|path| extension.is_none_or(|wanted| path.extension().is_some_and(|found| found == wanted)))
        .collect()
}

pub fn decode(bytes: Bytes) -> Result<pb::Checkpoint, versioned::Error> {
    let checkpoint: pb::Checkpoint = versioned::decode(bytes, FORMAT)?;
    let mut operators = checkpoint.operators.values();
    operators.try_for_each(|operator| versioned::check(operator.format_version.into(), SNAPSHOT_FORMAT))?;
    Ok(checkpoint)
}

/// The checkpointer writes through this trait.
pub trait CheckpointWriter: Send {
    fn path(&self) -> PathBuf;

    /// Lists the spool files. It must run before the cut, since a later file may be in use though no
    /// checkpoint names it.
    fn files_so_far(&self) -> Vec<PathBuf>;

    /// Writes a checkpoint so that it and the files that it names survive a power cut, and returns its size.
    /// Files in `earlier` that neither it nor the previous checkpoint names are removed.
    fn write(&mut self, checkpoint: pb::Checkpoint, earlier: Vec<PathBuf>) -> io::Result<u64>;

    /// Makes the previous checkpoint the same as the last. If that fails, the one before still stands.
    fn write_spare(&mut self);
}

impl CheckpointStore {
    pub fn open(directory: PathBuf) -> anyhow::Result<CheckpointStore> {
        let lock = private::create_directory(&directory).and_then(|()| File::open(&directory));
        let lock = lock.with_context(|| format!("cannot use {}", directory.display()))?;
        for _ in 0..LOCK_ATTEMPTS {
            if lock.try_lock().is_ok() {
                // A worker that was killed leaves its programs' directories behind.
                entries(&directory, Some("files")).iter().for_each(|left| drop(fs::remove_dir_all(left)));
                return Ok(CheckpointStore {
                    directory,
                    _lock: lock,
                    synced: HashSet::new(),
                    only_in_previous: Vec::new(),
                    owned: Vec::new(),
                    last_crc32: 0,
                    setback: None,
                });
            }
            std::thread::sleep(LOCK_RETRY);
        }
        anyhow::bail!("another worker is using {}", directory.display())
    }

    fn previous(&self) -> PathBuf {
        self.path().with_extension("previous")
    }

    fn twin(&self) -> PathBuf {
        self.path().with_extension("twin")
    }

    /// Returns the twin's checkpoint if that is `previous` or the one after it.
    fn read_twin(&self, previous: &[u8]) -> Option<Vec<u8>> {
        let twin = sealed::read(&self.twin()).ok()??;
        let (before, last) = twin.split_first_chunk()?;
        (*before == crc32fast::hash(previous).to_le_bytes() || last == previous).then(|| last.to_vec())
    }

    /// Reads the last checkpoint, or returns an empty one if there is none.
    pub fn read(&mut self) -> Result<pb::Checkpoint, String> {
        let (path, previous) = (self.path(), self.previous());
        let unusable = |cause: &dyn std::fmt::Display| format!("cannot use {}: {cause}", path.display());
        let bytes = match (sealed::read(&path), || sealed::read(&previous)) {
            (Ok(Some(bytes)), _) => bytes,
            // A crash came between the two renames of a write, so nothing had been promised on the new one.
            (Ok(None), previous) => previous().map_err(|cause| unusable(&cause))?.unwrap_or_default(),
            (Err(cause), previous) => {
                let fix = "remove it and `checkpoint.previous`, and restart the agent to start afresh";
                let previous =
                    previous().ok().flatten().filter(|_| cause.kind() != io::ErrorKind::PermissionDenied);
                let previous = previous.ok_or_else(|| unusable(&format_args!("{cause}; {fix}")))?;
                let last = self.read_twin(&previous);
                self.setback = last.is_none().then(|| {
                    "its worker's checkpoint was damaged, so it has gone back to the one before".to_owned()
                });
                let bytes = last.unwrap_or(previous);
                tracing::warn!("{} was damaged, and is written anew", path.display());
                sealed::write(&path, &bytes).map_err(|cause| unusable(&cause))?;
                bytes
            }
        };
        let checkpoint = decode(bytes.into()).map_err(|cause| unusable(&cause))?;
        self.synced = self.spool_files(&checkpoint);
        Ok(checkpoint)
    }

    fn spool_files(&self, checkpoint: &pb::Checkpoint) -> HashSet<PathBuf> {
        let spools = spool::directory(&self.directory);
        let outputs = checkpoint.operators.values().flat_map(|operator| operator.outputs.values());
        let files = outputs.flat_map(|stream| &stream.lanes).flat_map(|lane| &lane.spool_files);
        files.map(|file| spool::path(&spools, file.id)).collect()
    }
}

impl CheckpointWriter for CheckpointStore {
    fn path(&self) -> PathBuf {
        self.directory.join("checkpoint")
    }

    fn files_so_far(&self) -> Vec<PathBuf> {
        entries(&spool::directory(&self.directory), None)
    }

    fn write(&mut self, checkpoint: pb::Checkpoint, earlier: Vec<PathBuf>) -> io::Result<u64> {
        let (spools, named) = (spool::directory(&self.directory), self.spool_files(&checkpoint));
        let new: Vec<&PathBuf> = named.difference(&self.synced).collect();
        for path in new.iter().copied().chain(new.first().map(|_| &spools)) {
            match File::open(path) {
                // A missing file's events are counted as lost when their turn comes.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => sync_or_exit(&file?, &path.display()),
            }
        }
        let owned: Vec<_> =
            checkpoint.operators.iter().map(|(name, own)| (name.clone(), own.instance, own.epoch)).collect();
        let bytes = versioned::encode(&pb::Checkpoint { format_version: 0, ..checkpoint }, FORMAT);
        // The previous checkpoint is a fallback only if it has the same operators.
        if owned == self.owned {
            sealed::write_keeping(&self.path(), &bytes, &self.previous())?;
        } else {
            sealed::write(&self.path(), &bytes).and_then(|()| sealed::write(&self.previous(), &bytes))?;
        }
        let before = std::mem::replace(&mut self.last_crc32, crc32fast::hash(&bytes)).to_le_bytes();
        if bytes.len() <= LARGEST_TWIN {
            let _ = sealed::overwrite(&self.twin(), &[&before, &bytes]);
        }
        let before = std::mem::replace(&mut self.synced, named);
        let is_named = |path: &PathBuf| self.synced.contains(path) || before.contains(path);
        earlier.iter().filter(|path| !is_named(path)).for_each(|path| drop(fs::remove_file(path)));
        (self.owned, self.only_in_previous) = (owned, before.difference(&self.synced).cloned().collect());
        Ok(bytes.len() as u64)
    }

    fn write_spare(&mut self) {
        let last = sealed::read(&self.path()).ok().flatten();
        if last.is_some_and(|bytes| sealed::write(&self.previous(), &bytes).is_ok()) {
            self.only_in_previous.drain(..).for_each(|path| drop(fs::remove_file(path)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_checkpoint_gives_way_to_its_twin_or_else_to_the_one_before() {
        let directory = tempfile::tempdir().unwrap();
        let mut store = CheckpointStore::open(directory.path().into()).unwrap();
        let checkpoint = |state: &'static str, epoch| pb::Checkpoint {
            format_version: FORMAT,
            operators: [(
                "a".to_owned(),
                pb::OperatorSnapshot { state: state.into(), epoch, ..Default::default() },
            )]
            .into(),
            ..Default::default()
        };
        for (written, rests, expected) in [
            ([checkpoint("1", 1), checkpoint("2", 1)], false, checkpoint("1", 1)),
            ([checkpoint("3", 1), checkpoint("4", 1)], true, checkpoint("4", 1)),
            ([checkpoint("5", 1), checkpoint("6", 2)], false, checkpoint("6", 2)),
        ] {
            let (stale, last) = (fs::read(store.twin()).unwrap_or_default(), written[1].clone());
            written.into_iter().for_each(|checkpoint| _ = store.write(checkpoint, Vec::new()).unwrap());
            rests.then(|| store.write_spare());
            fs::write(store.path(), "damage").unwrap();
            assert_eq!((store.read().unwrap(), &store.setback), (last, &None));
            fs::write(store.twin(), stale).unwrap();
            fs::write(store.path(), "damage").unwrap();
            assert_eq!(store.read().unwrap(), expected);
            assert!(store.setback.take().is_some());
        }
    }

    #[test]
    fn a_newer_format_is_told_from_damage() {
        let directory = tempfile::tempdir().unwrap();
        let mut store = CheckpointStore::open(directory.path().into()).unwrap();
        sealed::write(&store.path(), b"\x08\x63\x10\x01").unwrap();
        assert!(store.read().unwrap_err().contains("format 99"));
        sealed::write(&store.path(), b"\x08\x02\x1a\x07\x0a\x01a\x12\x02\x08\x62").unwrap();
        assert!(store.read().unwrap_err().contains("format 98"));
        fs::write(store.path(), [0; 64]).unwrap();
        assert!(store.read().unwrap_err().contains("damaged"));
    }
}
