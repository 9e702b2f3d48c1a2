//! The files that a checkpoint names: those of keyed state, and those of spools.
//!
//! A file's bytes never change once they are written, so copies and moves send only what the other end lacks. A file
//! is removed when no checkpoint names it and nobody has pinned it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use weir_proto::v1 as pb;

use crate::stream::spool;

/// State of up to this size is written twice, so that damage to one file costs nothing. A twin is never synced.
pub const LARGEST_TWIN: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FileId {
    pub id: u64,
    pub is_spool: bool,
}

pub type Pin = Arc<()>;

impl FileId {
    pub fn of(file: &pb::StoredFile) -> FileId {
        FileId { id: file.id, is_spool: file.is_spool }
    }

    pub fn up_to(self, length: u64) -> pb::StoredFile {
        pb::StoredFile { id: self.id, is_spool: self.is_spool, length }
    }

    fn directory(directory: &Path, is_spool: bool) -> PathBuf {
        if is_spool { spool::directory(directory) } else { directory.join("state") }
    }

    pub fn path(self, directory: &Path) -> PathBuf {
        spool::path(&FileId::directory(directory, self.is_spool), self.id)
    }

    pub fn twin(self, directory: &Path) -> PathBuf {
        self.path(directory).with_extension("twin")
    }

    pub fn remove(self, directory: &Path) {
        let path = self.path(directory);
        [path.with_extension("partial"), self.twin(directory), path]
            .iter()
            .for_each(|own| drop(fs::remove_file(own)));
    }

    pub fn all_in(directory: &Path) -> Vec<FileId> {
        let of_kind = |is_spool| {
            let entries =
                fs::read_dir(FileId::directory(directory, is_spool)).into_iter().flatten().flatten();
            let id = |name: &Path| u64::from_str_radix(name.file_stem()?.to_str()?, 16).ok();
            entries.filter_map(move |entry| Some(FileId { id: id(entry.file_name().as_ref())?, is_spool }))
        };
        [false, true].into_iter().flat_map(of_kind).collect()
    }
}

/// Returns the files of keyed state that a snapshot names.
pub fn of_state(snapshot: &pb::OperatorSnapshot) -> impl Iterator<Item = pb::StoredFile> {
    let layers = snapshot.keyed.iter().flat_map(|keyed| &keyed.layers).filter(|layer| layer.length > 0);
    layers.map(|layer| FileId { id: layer.id, is_spool: false }.up_to(layer.length))
}

/// Returns the greatest length at which each file is named, since replicas may share one.
pub fn lengths(files: impl Iterator<Item = pb::StoredFile>) -> BTreeMap<FileId, u64> {
    let mut lengths = BTreeMap::new();
    for file in files {
        lengths
            .entry(FileId::of(&file))
            .and_modify(|known| *known = file.length.max(*known))
            .or_insert(file.length);
    }
    lengths
}

pub fn of_spools(snapshot: &pb::OperatorSnapshot) -> impl Iterator<Item = FileId> {
    let lanes = snapshot.outputs.values().flat_map(|stream| &stream.lanes);
    lanes.flat_map(|lane| &lane.spool_files).map(|file| FileId { id: file.id, is_spool: true })
}

/// Opens a file for writing at any offset, and keeps what it has.
pub fn open_to_write(path: &Path) -> io::Result<File> {
    let open = || File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
    open()
        .or_else(|_| path.parent().map_or(Ok(()), weir_mesh::private::create_directory).and_then(|()| open()))
}

/// All of a worker's operators share this.
pub struct Files {
    pub directory: PathBuf,
    pins: Mutex<BTreeMap<FileId, Weak<()>>>,
    /// Each operator may use this much memory for its keys.
    memory_bytes: AtomicU64,
}

impl Files {
    pub fn new(directory: PathBuf) -> Files {
        Files { directory, pins: Mutex::default(), memory_bytes: AtomicU64::new(u64::MAX) }
    }

    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes.load(Ordering::Relaxed)
    }

    pub fn set_memory_bytes(&self, bytes: u64) {
        self.memory_bytes.store(bytes, Ordering::Relaxed);
    }

    pub fn pin(&self, id: FileId) -> Pin {
        let mut pins = self.pins.lock();
        pins.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let pin = Pin::default();
            pins.insert(id, Arc::downgrade(&pin));
            pin
        })
    }

    /// Removes the files that nobody has pinned, and returns the others.
    pub fn remove_unpinned(&self, mut ids: Vec<FileId>) -> Vec<FileId> {
        let mut pins = self.pins.lock();
        pins.retain(|_, pin| pin.strong_count() > 0);
        ids.extract_if(.., |id| !pins.contains_key(id)).for_each(|id| id.remove(&self.directory));
        ids
    }

    pub fn create(&self, id: u64, has_twin: bool) -> io::Result<StateFile> {
        let id = FileId { id, is_spool: false };
        let (pin, path) = (self.pin(id), id.path(&self.directory));
        let file = Some(open_to_write(&path)?);
        let twin = has_twin.then(|| open_to_write(&id.twin(&self.directory)).ok()).flatten();
        Ok(StateFile { id, path, file, twin, _pin: pin })
    }

    pub fn open(&self, id: u64) -> io::Result<StateFile> {
        let id = FileId { id, is_spool: false };
        let (pin, path) = (self.pin(id), id.path(&self.directory));
        let twin = File::open(id.twin(&self.directory)).ok();
        let file = match File::open(&path) {
            Err(error) if twin.is_none() => {
                return Err(io::Error::other(format!("cannot read {}: {error}", path.display())));
            }
            file => file.ok(),
        };
        Ok(StateFile { id, path, file, twin, _pin: pin })
    }
}

pub struct StateFile {
    pub id: FileId,
    path: PathBuf,
    file: Option<File>,
    twin: Option<File>,
    _pin: Pin,
}

impl StateFile {
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.iter().try_for_each(|file| file.write_all_at(bytes, offset))?;
        self.twin.iter().for_each(|twin| drop(twin.write_all_at(bytes, offset)));
        Ok(())
    }

    /// Fills `bytes` from the file, or else from its twin, so that they pass `is_sound`.
    pub fn read_at(&self, bytes: &mut [u8], offset: u64, is_sound: impl Fn(&[u8]) -> bool) -> io::Result<()> {
        let mut cause = "it is damaged".to_owned();
        for file in self.file.iter().chain(&self.twin) {
            match file.read_exact_at(bytes, offset) {
                Ok(()) if is_sound(bytes) => return Ok(()),
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => cause = error.to_string(),
                _ => {}
            }
        }
        Err(io::Error::other(format!("cannot read {}: {cause}", self.path.display())))
    }

    /// Returns whether the file is long enough, so that no damaged length makes a reader allocate much.
    pub fn has(&self, length: u64) -> bool {
        self.file
            .iter()
            .chain(&self.twin)
            .any(|file| file.metadata().is_ok_and(|found| found.len() >= length))
    }
}
