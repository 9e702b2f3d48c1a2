//! A file that may still be written to. It then ends after its last whole line.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

/// This many bytes are compared, at a file's start and at the end of its known part, to tell it from a file
/// that has replaced it.
const SAMPLE_BYTES: u64 = 1024;
/// A suffix from this number up, such as `.20260301`, is a date and not a rotation count.
const LEAST_DATE: u32 = 100_000;

pub struct TailedFile {
    file: File,
    at: u64,
    pub end: u64,
    /// The file had this length at the last look.
    seen: u64,
    fingerprint: u32,
    /// This holds how far the file has been read, and the fingerprint of that part.
    read: (u64, u32),
}

#[derive(PartialEq)]
pub enum Change {
    None,
    Grown,
    /// The file was rewritten, or another file has its name and the old one has been read to its end.
    Replaced,
}

/// Lists the files that `path` may have been rotated to, such as `a.log.1` or `a-2026.log` for `a.log`.
pub fn rotations(path: &Path) -> impl Iterator<Item = PathBuf> {
    let stem = path.file_stem().unwrap_or_default().as_encoded_bytes();
    let beside =
        path.parent().and_then(|directory| directory.read_dir().ok()).into_iter().flatten().flatten();
    let regular = beside.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    regular
        .filter(move |entry| entry.file_name().as_encoded_bytes().starts_with(stem))
        .map(|entry| entry.path())
}

/// Finds the file that was rotated next after the one with this inode: `a.log.1`, if that one is `a.log.2`.
/// Under other names, such as dated ones, it is the next written file whose name differs only in its digits.
pub fn next_rotation(path: &Path, inode: u64) -> Option<PathBuf> {
    let own = rotations(path).find(|other| other.metadata().is_ok_and(|other| other.ino() == inode))?;
    let age = own.extension().and_then(|age| age.to_str()?.parse::<u32>().ok());
    if let Some(age) = age.filter(|age| *age < LEAST_DATE && own.with_extension("") == path) {
        return Some(own.with_extension(age.checked_sub(1)?.to_string())).filter(|next| next.is_file());
    }
    let shape = |file: &Path| weir_model::faults::pattern(&file.to_string_lossy());
    let rank = |file: PathBuf| Some((file.metadata().ok()?.modified().ok()?, file));
    let (alike, own) =
        (rotations(path).filter(|other| other != path && shape(other) == shape(&own)), rank(own.clone())?);
    alike.filter_map(rank).filter(|other| *other > own).min().map(|(_, next)| next)
}

impl TailedFile {
    pub fn open(path: &Path, follow: bool) -> io::Result<TailedFile> {
        // Opening a pipe would wait for a writer.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut file = TailedFile {
            file: File::open(path)?,
            at: 0,
            end: u64::MAX,
            seen: 0,
            fingerprint: 0,
            read: (0, 0),
        };
        if follow {
            file.end = 0;
            file.look(path)?;
        }
        Ok(file)
    }

    pub fn length(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    pub fn inode(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.ino())
    }

    pub fn handle(&self) -> Option<File> {
        self.file.try_clone().ok()
    }

    /// Hashes the start and the end of the file's first `length` bytes.
    pub fn fingerprint(&self, length: u64) -> io::Result<u32> {
        let (size, mut sample) = (length.min(SAMPLE_BYTES), crc32fast::Hasher::new());
        for start in [0, length - size] {
            let mut bytes = [0; SAMPLE_BYTES as usize];
            let read = self.file.read_at(&mut bytes[..size as usize], start)?;
            sample.update(&bytes[..read]);
        }
        Ok(sample.finalize())
    }

    /// Returns whether the part of the file that was seen has been overwritten since.
    pub fn is_rewritten(&self) -> io::Result<bool> {
        let differs = |(length, known): (u64, u32)| {
            io::Result::Ok(self.length()? < length || self.fingerprint(length)? != known)
        };
        Ok(differs(self.read)? || (self.end != u64::MAX && differs((self.end, self.fingerprint))?))
    }

    /// Checks the file for changes. Call it only when everything up to `end` has been read.
    pub fn look(&mut self, path: &Path) -> io::Result<Change> {
        // The name is checked first, so no line can be added between the last look and the switch.
        let successor =
            path.metadata().ok().filter(|named| named.len() > 0).map(|named| (named.dev(), named.ino()));
        let own = self.file.metadata()?;
        let (length, before) = (own.len(), self.end);
        if self.is_rewritten()? {
            return Ok(Change::Replaced);
        }
        let abandoned = successor.is_some_and(|named| named != (own.dev(), own.ino()));
        let from = std::mem::replace(&mut self.seen, length).min(length);
        self.end = if abandoned { length } else { self.last_line_end(from, length)?.unwrap_or(self.end) };
        if self.end > before {
            self.fingerprint = self.fingerprint(self.end)?;
            return Ok(Change::Grown);
        }
        Ok(if abandoned { Change::Replaced } else { Change::None })
    }

    fn last_line_end(&self, from: u64, mut to: u64) -> io::Result<Option<u64>> {
        let mut block = [0; 4096];
        while to > from {
            let start = to.saturating_sub(block.len() as u64).max(from);
            let read = self.file.read_at(&mut block[..(to - start) as usize], start)?;
            if let Some(index) = memchr::memrchr(b'\n', &block[..read]) {
                return Ok(Some(start + index as u64 + 1));
            }
            to = start;
        }
        Ok(None)
    }
}

impl Read for TailedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = self.end.saturating_sub(self.at).min(buffer.len() as u64) as usize;
        let read = self.file.read_at(&mut buffer[..most], self.at)?;
        // What lies at this offset now is not the rest of the row that came before it.
        if most > 0 && self.is_rewritten()? {
            return Err(io::Error::other("it was written over while it was read, so it is read anew"));
        }
        self.at += read as u64;
        if read > 0 {
            self.read = (self.at, self.fingerprint(self.at)?);
        }
        Ok(read)
    }
}

impl Seek for TailedFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Start(at) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.at = at;
        Ok(at)
    }
}
