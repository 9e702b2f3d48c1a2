//! A directory whose power can be cut. What was not synced is then lost, torn or written out of order: each sector, each
//! file's length and each name is either as it is now or as it was at its last sync.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use weir_operators::api::fsync::Disk;

const SECTOR_BYTES: usize = 512;

/// Files are held open, so that their inodes are not used again.
type Listing = BTreeMap<PathBuf, Arc<File>>;
/// A directory has no contents.
type Image = BTreeMap<PathBuf, (u64, Option<Vec<u8>>)>;

struct Platter {
    root: PathBuf,
    random: ChaCha8Rng,
    /// The key of both is an inode.
    contents: HashMap<u64, (Arc<File>, Vec<u8>)>,
    listings: HashMap<u64, (Arc<File>, Listing)>,
    /// The power fails in place of the sync that brings this to zero.
    fuse: Option<u32>,
    /// The power has failed, and left this.
    image: Option<Image>,
}

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<Platter>>);

fn inode(file: &File) -> u64 {
    file.metadata().unwrap().ino()
}

fn reopened(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn list(directory: &File) -> Listing {
    let entries = fs::read_dir(reopened(directory)).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().into(), Arc::new(File::open(entry.path()).unwrap()))).collect()
}

impl Platter {
    fn sync(&mut self, file: &File) {
        let held = Arc::new(File::open(reopened(file)).unwrap());
        match file.metadata().unwrap().is_dir() {
            true => drop(self.listings.insert(inode(file), (held, list(file)))),
            false => drop(self.contents.insert(inode(file), (held, fs::read(reopened(file)).unwrap()))),
        }
    }

    fn sync_all(&mut self, file: &File) {
        self.sync(file);
        list(file).values().for_each(|entry| self.sync_all(entry));
    }

    fn tear(&mut self, file: &File, survival: f64) -> Vec<u8> {
        let (now, synced) = (fs::read(reopened(file)).unwrap(), self.contents.get(&inode(file)));
        let mut torn = synced.map(|(_, bytes)| bytes.clone()).unwrap_or_default();
        if self.random.random_bool(survival) {
            let between = self.random.random_range(now.len().min(torn.len())..=now.len());
            torn.resize(if self.random.random_bool(survival) { now.len() } else { between }, 0);
        }
        for (old, new) in torn.chunks_mut(SECTOR_BYTES).zip(now.chunks(SECTOR_BYTES)) {
            if self.random.random_bool(survival) {
                old.iter_mut().zip(new).for_each(|(old, new)| *old = *new);
            }
        }
        torn
    }

    fn remains(&mut self, path: &Path, directory: &File, survival: f64, image: &mut Image) {
        let synced =
            self.listings.get(&inode(directory)).map(|(_, listing)| listing.clone()).unwrap_or_default();
        let now = list(directory);
        for name in now.keys().chain(synced.keys()).collect::<BTreeSet<_>>() {
            let Some(file) = if self.random.random_bool(survival) { &now } else { &synced }.get(name) else {
                continue;
            };
            let is_directory = file.metadata().unwrap().is_dir();
            image.insert(path.join(name), (inode(file), (!is_directory).then(|| self.tear(file, survival))));
            if is_directory {
                self.remains(&path.join(name), file, survival, image);
            }
        }
    }

    fn fail(&mut self) {
        let (root, mut image) = (self.root.clone(), Image::new());
        let survival = [0.0, 0.5, 0.5, 0.9][self.random.random_range(0..4)];
        self.remains(&root, &File::open(&root).unwrap(), survival, &mut image);
        self.image = Some(image);
    }
}

fn remove_others(directory: &Path, image: &Image) {
    for entry in fs::read_dir(directory).unwrap().flatten() {
        match image.get(&entry.path()).filter(|(own, _)| *own == entry.metadata().unwrap().ino()) {
            Some((_, None)) => remove_others(&entry.path(), image),
            Some(_) => {}
            None => fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path())).unwrap(),
        }
    }
}

impl SimulatedDisk {
    pub fn new(root: &Path, seed: u64) -> SimulatedDisk {
        let (contents, listings, random) = (HashMap::new(), HashMap::new(), ChaCha8Rng::seed_from_u64(seed));
        let mut platter = Platter { root: root.into(), random, contents, listings, fuse: None, image: None };
        platter.sync_all(&File::open(root).unwrap());
        SimulatedDisk(Arc::new(Mutex::new(platter)))
    }

    pub fn disk(&self) -> Disk {
        let platter = self.0.clone();
        Disk::simulated(move |file| {
            let mut platter = platter.lock();
            platter.fuse = platter.fuse.map(|left| left - 1);
            if platter.fuse.take_if(|left| *left == 0).is_some() {
                platter.fail();
            }
            platter.sync(file);
        })
    }

    /// Cuts the power just before this many more syncs have ended. The code goes on, and must not be heard any more.
    pub fn cut_power(&self, syncs: u32) {
        let mut platter = self.0.lock();
        match syncs {
            _ if platter.image.is_some() => {}
            0 => (platter.fuse, ()) = (None, platter.fail()),
            _ => platter.fuse = Some(syncs),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.0.lock().image.is_some()
    }

    /// Puts in place what the cut has left.
    pub fn power_on(&self) {
        let platter = &mut *self.0.lock();
        let image = platter.image.take().unwrap();
        remove_others(&platter.root, &image);
        for (path, (_, contents)) in image {
            let Some(bytes) = contents else {
                fs::create_dir_all(path).unwrap();
                continue;
            };
            let file = File::options().write(true).create(true).truncate(false).open(path).unwrap();
            file.write_all_at(&bytes, 0).and_then(|()| file.set_len(bytes.len() as u64)).unwrap();
        }
        (platter.contents, platter.listings) = Default::default();
        platter.sync_all(&File::open(&platter.root).unwrap());
    }
}
