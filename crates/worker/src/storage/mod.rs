//! A worker's directory.
//!
//! Checkpoints take turns between the files `checkpoint` and `checkpoint.alternate`, each a CRC-32 and a `Checkpoint`.
//! One is overwritten in place while the other stands, so a small checkpoint costs the disk one page. The files of state
//! and spools that either names are kept.
//!
//! `checkpoint.twin` duplicates the last one, so that most damage costs nothing. It is never synced, which spares the
//! disk. It starts with the CRC-32 of the checkpoint before, which tells whether it is current.

pub mod copier;
pub mod holder;
pub mod round;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use prost::Message;
use weir_mesh::{private, sealed, versioned};
use weir_operators::api::{fsync::Disk, host::Host};
use weir_proto::v1 as pb;

use crate::{
    operator::running::SNAPSHOT_FORMAT,
    state::files::{self, FileId, Files, LARGEST_TWIN},
};

pub const FORMAT: u32 = weir_proto::CHECKPOINT_FORMAT;
const PAGE_BYTES: usize = 4096;
const SLOTS: [&str; 2] = ["checkpoint", "checkpoint.alternate"];
/// The lock is retried because the worker of an agent that was killed may still be writing.
const LOCK_ATTEMPTS: u32 = 300;
const LOCK_RETRY: Duration = Duration::from_millis(50);

/// This has the length of each file, or 0 for a spool's.
type Named = BTreeMap<FileId, u64>;

pub struct CheckpointStore {
    files: Arc<Files>,
    disk: Disk,
    boot_id: String,
    _lock: File,
    /// This slot has the last checkpoint.
    slot: usize,
    sequence: u64,
    /// These are the files that the last checkpoint names, and those that the one before does.
    named: [Named; 2],
    /// No checkpoint names these, but they were in use when they were last looked at.
    unnamed: Vec<FileId>,
    /// These are the operators in the last checkpoint, each with its incarnation and its epoch.
    owned: Option<Vec<(String, u64, u64)>>,
    last_crc32: u32,
    /// This says why the store read the previous checkpoint and not the last.
    pub setback: Option<String>,
}

pub fn decode(bytes: Bytes) -> Result<pb::Checkpoint, versioned::Error> {
    let checkpoint: pb::Checkpoint = versioned::decode(bytes, FORMAT)?;
    let mut operators = checkpoint.operators.values();
    operators.try_for_each(|operator| versioned::check(operator.format_version.into(), SNAPSHOT_FORMAT))?;
    Ok(pb::Checkpoint { padding: Bytes::new(), ..checkpoint })
}

/// With its CRC-32, the result fills whole pages.
fn encode(checkpoint: pb::Checkpoint) -> Vec<u8> {
    let mut bytes = versioned::encode(&pb::Checkpoint { format_version: 0, ..checkpoint }, FORMAT);
    // The padding's own tag and length take three bytes, once it is this long.
    let (used, least) = (size_of::<u32>() + bytes.len() + 3, 128);
    let padding = vec![0; (used + least).next_multiple_of(PAGE_BYTES) - used].into();
    pb::Checkpoint { padding, ..Default::default() }.encode_raw(&mut bytes);
    bytes
}

fn named_by(checkpoint: &pb::Checkpoint) -> Named {
    let of = |snapshot| files::of_state(snapshot).chain(files::of_spools(snapshot).map(|id| id.up_to(0)));
    files::lengths(checkpoint.operators.values().flat_map(of))
}

/// The checkpointer writes through this trait.
pub trait CheckpointWriter: Send {
    fn path(&self) -> PathBuf;

    /// Lists the files of state and spools. It must run before the cut, since a later file may be in use though no
    /// checkpoint names it.
    fn files_so_far(&self) -> Vec<FileId>;

    /// Writes a checkpoint so that it and the files that it names survive a power cut, and returns how many bytes that
    /// took. Files in `earlier` that nothing needs any more are removed, and those in `unfinished` are synced.
    fn write(
        &mut self,
        checkpoint: pb::Checkpoint,
        earlier: Vec<FileId>,
        unfinished: &[FileId],
    ) -> io::Result<u64>;

    /// Reads back what was last written.
    fn last(&self) -> Result<pb::Checkpoint, String>;

    /// Makes the previous checkpoint the same as the last. If that fails, the last still stands.
    fn write_spare(&mut self);
}

impl CheckpointStore {
    pub fn open(files: Arc<Files>, host: &Host) -> anyhow::Result<CheckpointStore> {
        let directory = &files.directory;
        let lock = private::create_directory(directory).and_then(|()| File::open(directory));
        let lock = lock.with_context(|| format!("cannot use {}", directory.display()))?;
        let is_locked = |_: &u32| lock.try_lock().inspect_err(|_| std::thread::sleep(LOCK_RETRY)).is_ok();
        (0..LOCK_ATTEMPTS)
            .find(is_locked)
            .with_context(|| format!("another worker is using {}", directory.display()))?;
        // A worker that was killed leaves its programs' directories behind.
        let entries = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
        entries
            .filter(|path| path.extension().is_some_and(|own| own == "files"))
            .for_each(|left| drop(fs::remove_dir_all(left)));
        // This was the name of the checkpoint before the last in format 2.
        let _ = fs::rename(directory.join("checkpoint.previous"), directory.join(SLOTS[1]));
        let (named, unnamed, owned, setback) = Default::default();
        let (disk, boot_id) = (host.disk.clone(), host.boot.id.clone());
        Ok(CheckpointStore {
            files,
            disk,
            boot_id,
            _lock: lock,
            slot: 1,
            sequence: 0,
            named,
            unnamed,
            owned,
            last_crc32: 0,
            setback,
        })
    }

    fn path_of(&self, slot: usize) -> PathBuf {
        self.files.directory.join(SLOTS[slot])
    }

    fn twin(&self) -> PathBuf {
        self.path_of(0).with_extension("twin")
    }

    /// Returns the last checkpoint, if the twin shows that it is `sound` or the one after that.
    fn read_twin(&self, sound: &[u8]) -> Option<Vec<u8>> {
        let twin = sealed::read(&self.twin()).ok()??;
        let (before, last) = twin.split_first_chunk()?;
        let is_current = *before == crc32fast::hash(sound).to_le_bytes() || last == sound;
        is_current.then(|| if last.is_empty() { sound } else { last }.to_vec())
    }

    /// Reads the last checkpoint, or returns an empty one if there is none.
    pub fn read(&mut self) -> Result<pb::Checkpoint, String> {
        let path = self.path_of(0);
        let unusable = |cause: &dyn std::fmt::Display| format!("cannot use {}: {cause}", path.display());
        let open = |bytes: Vec<u8>| decode(bytes.into()).map_err(|cause| unusable(&cause));
        let checkpoint = match [0, 1].map(|slot| sealed::read(&self.path_of(slot))) {
            [Ok(None), Ok(None)] => return Ok(pb::Checkpoint::default()),
            [Ok(first), Ok(second)] => {
                let found = [first.map(open).transpose()?, second.map(open).transpose()?];
                let sequence = |slot: usize| found[slot].as_ref().map(|checkpoint| checkpoint.sequence);
                self.slot = usize::from(sequence(1) > sequence(0));
                self.named[1] = found[1 - self.slot].as_ref().map(named_by).unwrap_or_default();
                found.into_iter().nth(self.slot).flatten().unwrap_or_default()
            }
            [Err(cause), _] | [_, Err(cause)] if cause.kind() == io::ErrorKind::PermissionDenied => {
                return Err(unusable(&cause));
            }
            found @ ([Ok(Some(_)), _] | [_, Ok(Some(_))]) => {
                self.slot = usize::from(found[0].is_err());
                let sound = found.into_iter().flatten().flatten().next().unwrap_or_default();
                let last = self.read_twin(&sound);
                let checkpoint = open(last.clone().unwrap_or(sound))?;
                // A power cut tears the checkpoint that is being written, on which nothing has been promised.
                let may_be_torn = checkpoint.sequence > 0 && checkpoint.boot_id != self.boot_id;
                self.setback = (last.is_none() && !may_be_torn).then(|| {
                    "its worker's checkpoint was damaged, so it has gone back to the one before".to_owned()
                });
                if let Some(last) = last {
                    self.overwrite(&last).map_err(|cause| unusable(&cause))?;
                }
                checkpoint
            }
            [Err(cause), _] | [_, Err(cause)] => {
                let fix = "remove it and `checkpoint.alternate`, and restart the agent to start afresh";
                return Err(unusable(&format_args!("{cause}; {fix}")));
            }
        };
        // The last worker may have ended before it had synced this, and is about to be relied on.
        let sync = |file: File| self.disk.sync(&file).and_then(|()| self.disk.sync_name(&path));
        File::open(self.path_of(self.slot)).and_then(sync).map_err(|cause| unusable(&cause))?;
        (self.sequence, self.named[0]) = (checkpoint.sequence, named_by(&checkpoint));
        Ok(checkpoint)
    }

    /// Writes the slot that does not have the last checkpoint, which it then has.
    fn overwrite(&mut self, bytes: &[u8]) -> io::Result<()> {
        let (path, crc32) = (self.path_of(1 - self.slot), crc32fast::hash(bytes));
        // A slot gets its name only once it is whole, so that the first checkpoint cannot be torn with none beside it.
        let target = if path.exists() { path.clone() } else { path.with_added_extension("partial") };
        let (file, length) = (files::open_to_write(&target)?, (size_of::<u32>() + bytes.len()) as u64);
        file.write_all_at(&crc32.to_le_bytes(), 0)
            .and_then(|()| file.write_all_at(bytes, size_of::<u32>() as u64))?;
        if file.metadata()?.len() != length {
            file.set_len(length)?;
        }
        self.disk.sync(&file)?;
        if target != path {
            fs::rename(target, &path).and_then(|()| self.disk.sync_name(&path))?;
        }
        self.slot = 1 - self.slot;
        let before = std::mem::replace(&mut self.last_crc32, crc32);
        // The twin of a large checkpoint only says which one is the last.
        let (before, bytes) =
            if bytes.len() as u64 <= LARGEST_TWIN { (before, bytes) } else { (crc32, &[][..]) };
        let _ = sealed::overwrite(&self.twin(), &[&before.to_le_bytes(), bytes]);
        Ok(())
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        match File::open(path) {
            // A missing spool file's events are counted as lost when their turn comes.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            file => file.map(|file| self.disk.sync_or_exit(&file, &path.display())),
        }
    }

    fn remove_unneeded(&mut self, mut candidates: Vec<FileId>) {
        candidates.retain(|id| self.named.iter().all(|named| !named.contains_key(id)));
        self.unnamed = self.files.remove_unpinned(candidates);
    }
}

impl CheckpointWriter for CheckpointStore {
    fn path(&self) -> PathBuf {
        self.path_of(0)
    }

    fn files_so_far(&self) -> Vec<FileId> {
        FileId::all_in(&self.files.directory)
    }

    fn write(
        &mut self,
        checkpoint: pb::Checkpoint,
        earlier: Vec<FileId>,
        unfinished: &[FileId],
    ) -> io::Result<u64> {
        let (directory, named, mut written) = (&self.files.directory, named_by(&checkpoint), 0);
        let mut new_names = BTreeMap::new();
        for (id, length) in &named {
            let synced = self.named[0].get(id);
            if synced.is_none_or(|synced| synced < length) {
                self.sync(&id.path(directory))?;
                written += synced.map_or(0, |synced| length - synced);
                new_names.extend(synced.is_none().then_some((id.is_spool, *id)));
            }
        }
        for path in new_names.values().map(|id| id.path(directory)) {
            path.ancestors()
                .take(2)
                .filter(|own| own.exists())
                .try_for_each(|own| self.disk.sync_name(own))?;
        }
        unfinished.iter().try_for_each(|id| self.sync(&id.path(directory)))?;
        let owned =
            checkpoint.operators.iter().map(|(name, own)| (name.clone(), own.instance, own.epoch)).collect();
        self.sequence += 1;
        let bytes =
            encode(pb::Checkpoint { sequence: self.sequence, boot_id: self.boot_id.clone(), ..checkpoint });
        // A write that has failed may count after a crash all the same, so its files stay too.
        self.overwrite(&bytes).inspect_err(|_| self.named[1].extend(&named))?;
        self.named = [named, std::mem::take(&mut self.named[0])];
        // The previous checkpoint is a fallback only if it has the same operators.
        if self.owned.as_ref() != Some(&owned) {
            self.overwrite(&bytes)?;
            self.named[1].clear();
        }
        self.owned = Some(owned);
        self.remove_unneeded(earlier);
        Ok(written + bytes.len() as u64)
    }

    fn last(&self) -> Result<pb::Checkpoint, String> {
        let bytes = sealed::read(&self.path_of(self.slot)).map_err(|error| error.to_string())?;
        decode(bytes.unwrap_or_default().into()).map_err(|error| error.to_string())
    }

    fn write_spare(&mut self) {
        let last = sealed::read(&self.path_of(self.slot)).ok().flatten();
        if last.is_some_and(|bytes| self.overwrite(&bytes).is_ok()) {
            // A spool's file that has been written since the last checkpoint is neither named nor pinned.
            let unnamed = self.unnamed.drain(..).filter(|id| !id.is_spool);
            let candidates = unnamed.chain(std::mem::take(&mut self.named[1]).into_keys()).collect();
            self.remove_unneeded(candidates);
        }
    }
}

#[cfg(test)]
mod tests;
