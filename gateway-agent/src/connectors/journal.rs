//! What a network source has acknowledged since its last checkpoint. A file is `ID.FIRST`, after the
//! journal and the number of its first message, and holds entries, each after its length and its CRC-32.
//! Its version is that of the checkpoint which names it.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use prost::Message;
use weir_mesh::sealed;

use super::intake::Arrival;

const FILE_BYTES: usize = 1 << 20;

#[derive(Clone, Message)]
pub struct Entry {
    #[prost(message, repeated, tag = "1")]
    pub arrivals: Vec<Arrival>,
    #[prost(fixed64, repeated, tag = "2")]
    pub receipts: Vec<u64>,
}

#[derive(Clone)]
pub struct Journal {
    pub directory: PathBuf,
    pub id: u64,
}

pub struct Writer {
    journal: Journal,
    /// With its length. After a failure there is none, since what follows a torn entry could not be read.
    file: Option<(File, usize)>,
    next: u64,
}

impl Journal {
    /// Each with the number of its first message, in order. `None` stands for another journal's.
    fn files(&self) -> Vec<(Option<u64>, PathBuf)> {
        let prefix = format!("{:016x}.", self.id);
        let first = |path: &Path| path.file_name()?.to_str()?.strip_prefix(&prefix)?.parse().ok();
        let paths = fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut files: Vec<_> = paths.map(|path| (first(&path), path)).collect();
        files.sort();
        files
    }

    pub fn exists(&self) -> bool {
        self.files().iter().any(|(first, _)| first.is_some())
    }

    /// The entries from the message numbered `from` on.
    pub fn read(&self, from: u64) -> io::Result<Vec<Entry>> {
        let mut entries: Vec<(u64, Entry)> = Vec::new();
        for (first, path) in self.files() {
            let Some(mut number) = first else { continue };
            // A write that failed may have reached the disk all the same. Its numbers were used again.
            entries.retain(|(earlier, _)| *earlier < number);
            let bytes = fs::read(&path)?;
            let mut rest = &bytes[..];
            while let Some(entry) = next_entry(&mut rest) {
                let next = number + entry.arrivals.len() as u64;
                entries.extend((number >= from).then_some((number, entry)));
                number = next;
            }
            // A crash tears only the last entry.
            if next_entry(&mut rest).is_some() {
                tracing::error!("{} is damaged, so acknowledged messages in it may be lost", path.display());
            }
        }
        Ok(entries.into_iter().map(|(_, entry)| entry).collect())
    }

    /// Once a checkpoint names this journal and has the messages before `number`.
    pub fn forget_before(&self, number: u64) {
        let files = self.files();
        for (index, (first, path)) in files.iter().enumerate() {
            let is_covered = files.get(index + 1).is_some_and(|(next, _)| *next <= Some(number));
            if first.is_none() || is_covered {
                let _ = fs::remove_file(path);
            }
        }
    }

    pub fn writer(&self, next: u64) -> io::Result<Writer> {
        Ok(Writer { file: Some((self.create(next)?, 0)), journal: self.clone(), next })
    }

    fn create(&self, first: u64) -> io::Result<File> {
        let path = self.directory.join(format!("{:016x}.{first}", self.id));
        let file = fs::create_dir_all(&self.directory).and_then(|()| File::create(&path))?;
        sealed::sync(&path).and_then(|()| sealed::sync(&self.directory)).map(|()| file)
    }
}

/// `None` at the end, which a crash may have torn.
fn next_entry(rest: &mut &[u8]) -> Option<Entry> {
    let (length, after) = rest.split_first_chunk()?;
    let (crc32, after) = after.split_first_chunk()?;
    let (bytes, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *rest = after;
    (!bytes.is_empty() && crc32fast::hash(bytes).to_le_bytes() == *crc32)
        .then(|| Entry::decode(bytes).ok())?
}

impl Writer {
    /// On return it survives a power cut.
    pub fn append(&mut self, entry: &Entry) -> io::Result<()> {
        let (mut file, length) = match self.file.take().filter(|(_, length)| *length < FILE_BYTES) {
            Some(open) => open,
            None => (self.journal.create(self.next)?, 0),
        };
        let bytes = entry.encode_to_vec();
        let header = [bytes.len() as u32, crc32fast::hash(&bytes)].map(u32::to_le_bytes);
        file.write_all(&[header.as_flattened(), &bytes].concat()).and_then(|()| file.sync_data())?;
        (self.file, self.next) =
            (Some((file, length + bytes.len())), self.next + entry.arrivals.len() as u64);
        Ok(())
    }
}
