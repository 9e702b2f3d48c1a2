//! A short log of what has happened since a checkpoint.
//!
//! It takes turns between two files, and overwrites one when a checkpoint covers all of it. So it creates no
//! files while it runs, and a sync costs the disk one page. Each entry is a CRC-32, a length, a number and the
//! contents. Numbers rise by one, which tells current entries from what is left of older ones.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Buf;
use weir_mesh::private;

use super::fsync::Disk;

const HEADER_BYTES: usize = 16;

/// The key is the entry's number.
pub type Entries = BTreeMap<u64, Vec<u8>>;

pub struct Ring {
    /// The one that is being written comes first.
    halves: [Half; 2],
    /// These are the numbers of the last entry that was added, and of the last that has been written.
    pub last: u64,
    pub written: u64,
    unwritten: Vec<u8>,
}

struct Half {
    file: Arc<File>,
    length: u64,
    last: u64,
    is_synced: bool,
}

fn paths(path: &Path) -> [PathBuf; 3] {
    ["a", "b", "partial"].map(|ending| path.with_added_extension(ending))
}

fn encode(number: u64, contents: impl FnOnce(&mut Vec<u8>), out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(&[0; 8]);
    out.extend_from_slice(&number.to_le_bytes());
    contents(out);
    let length = (out.len() - start - HEADER_BYTES) as u32;
    out[start + 4..start + 8].copy_from_slice(&length.to_le_bytes());
    let crc32 = crc32fast::hash(&out[start + 4..]);
    out[start..start + 4].copy_from_slice(&crc32.to_le_bytes());
}

fn decode<'a>(rest: &mut &'a [u8]) -> Option<(u64, &'a [u8])> {
    let crc32 = rest.try_get_u32_le().ok()?;
    let checked = *rest;
    let (length, number) = (rest.try_get_u32_le().ok()? as usize, rest.try_get_u64_le().ok()?);
    let contents = rest.split_off(..length)?;
    (crc32fast::hash(&checked[..checked.len() - rest.len()]) == crc32).then_some((number, contents))
}

impl Ring {
    pub fn exists(path: &Path) -> bool {
        paths(path)[0].exists()
    }

    /// Returns the entries up to `covered` that are still there, and those that follow it without a gap.
    pub fn read(path: &Path, covered: u64) -> io::Result<Entries> {
        let mut entries = Entries::new();
        for path in &paths(path)[..2] {
            let bytes = match fs::read(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                bytes => bytes?,
            };
            let (mut rest, mut last) = (&bytes[..], 0);
            while let Some((number, contents)) = decode(&mut rest).filter(|(number, _)| *number > last) {
                entries.insert(number, contents.to_vec());
                last = number;
            }
        }
        let gap = (covered + 1..).find(|number| !entries.contains_key(number));
        entries.retain(|number, _| Some(*number) < gap);
        Ok(entries)
    }

    /// Replaces the log with one that has these entries, and goes on after them and after `covered`.
    pub fn create(path: &Path, covered: u64, entries: &Entries, disk: &Disk) -> io::Result<Ring> {
        let ([first, second, partial], mut bytes) = (paths(path), Vec::new());
        for (number, contents) in entries {
            encode(*number, |out| out.extend_from_slice(contents), &mut bytes);
        }
        let mut file = private::create(&partial)?;
        file.write_all(&bytes).and_then(|()| disk.sync(&file))?;
        // The second file may have entries that the first lacks until the new name lasts.
        fs::rename(partial, &first).and_then(|()| disk.sync_name(&first))?;
        let other = private::create(&second)?;
        disk.sync(&other).and_then(|()| disk.sync_name(&second))?;
        let last = entries.last_key_value().map_or(covered, |(last, _)| covered.max(*last));
        let half = |file, length, last| Half { file: Arc::new(file), length, last, is_synced: true };
        let halves = [half(file, bytes.len() as u64, last), half(other, 0, 0)];
        Ok(Ring { halves, last, written: last, unwritten: Vec::new() })
    }

    /// Adds an entry in memory, and returns its number. `contents` appends them to its argument.
    pub fn add(&mut self, contents: impl FnOnce(&mut Vec<u8>)) -> u64 {
        self.last += 1;
        encode(self.last, contents, &mut self.unwritten);
        self.last
    }

    pub fn unwritten_bytes(&self) -> usize {
        self.unwritten.len()
    }

    /// On return, all entries survive the end of this process.
    pub fn write(&mut self) -> io::Result<()> {
        let half = &mut self.halves[0];
        if !self.unwritten.is_empty() {
            half.file.write_all_at(&self.unwritten, half.length)?;
            (half.length, half.last) = (half.length + self.unwritten.len() as u64, self.last);
            half.is_synced = false;
            self.unwritten.clear();
        }
        self.written = self.last;
        Ok(())
    }

    /// Drops the entries that could not be written. Those that follow count only once a checkpoint covers the gap.
    pub fn drop_unwritten(&mut self) {
        self.unwritten.clear();
    }

    /// Returns the files to sync so that the written entries survive a power cut.
    pub fn take_unsynced(&mut self) -> Vec<Arc<File>> {
        let unsynced =
            |half: &mut Half| (!std::mem::replace(&mut half.is_synced, true)).then(|| half.file.clone());
        self.halves.iter_mut().filter_map(unsynced).collect()
    }

    /// Notes that a checkpoint on disk covers the entries up to this one.
    pub fn cover(&mut self, covered: u64) {
        if self.halves[1].last <= covered && self.halves[0].length > 0 {
            self.halves.swap(0, 1);
            self.halves[0].length = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_back_what_no_checkpoint_covers_and_stays_small() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let mut ring = Ring::create(&path, 0, &Entries::new(), &Disk::default()).unwrap();
        let contents = |number: u64| vec![number as u8; number as usize % 7];
        for number in 1..=1000 {
            ring.add(|out| out.extend(contents(number)));
            ring.write().unwrap();
            let covered = (number / 10 * 10).saturating_sub(3);
            if number % 10 == 0 {
                ring.cover(covered);
            }
            let found = Ring::read(&path, covered).unwrap().split_off(&(covered + 1));
            assert!(found.into_iter().eq((covered + 1..=number).map(|number| (number, contents(number)))));
        }
        assert!(paths(&path)[..2].iter().all(|path| path.metadata().unwrap().len() < 500));
    }

    #[test]
    fn nothing_after_a_torn_entry_counts() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let entries = (1..=3).map(|number| (number, vec![7; 4])).collect();
        let mut ring = Ring::create(&path, 0, &entries, &Disk::default()).unwrap();
        ring.cover(0);
        ring.add(|_| {});
        ring.write().unwrap();
        assert_eq!(Ring::read(&path, 0).unwrap().len(), 4);
        File::options().write(true).open(&paths(&path)[0]).unwrap().write_all_at(&[0], 37).unwrap();
        assert_eq!(Ring::read(&path, 0).unwrap().into_keys().collect::<Vec<_>>(), [1]);
    }
}
