//! The journal holds what a network source has acknowledged since its last checkpoint. A file is named
//! `ID.FIRST`, after the journal and the number of its first message. Each entry in it follows its length and
//! its CRC-32. The format's version is that of the checkpoint which names the journal.

//! Each message has an entry of its own, with its number, so that damage costs only what it has touched.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use prost::Message;
use weir_mesh::{private, sealed};

use super::source_buffer::Arrival;

const FILE_BYTES: usize = 1 << 20;
const HEADER_BYTES: usize = 8;

#[derive(Clone, Message)]
pub struct Entry {
    #[prost(message, repeated, tag = "1")]
    pub arrivals: Vec<Arrival>,
    #[prost(fixed64, repeated, tag = "2")]
    pub dedup_keys: Vec<u64>,
    /// More entries of the same write follow. If a crash has cut them off, none was acknowledged.
    #[prost(bool, tag = "3")]
    pub goes_on: bool,
}

/// This holds what a journal has from some message on.
#[derive(Default)]
pub struct Contents {
    pub entries: Vec<Entry>,
    /// `next` is the number of the next message, and `lost` counts the missing ones before it.
    pub next: u64,
    pub lost: u64,
}

#[derive(Clone)]
pub struct Journal {
    pub directory: PathBuf,
    pub id: u64,
}

pub struct Writer {
    journal: Journal,
    /// This is the open file and its length. A failure drops it, so nothing follows a torn entry.
    file: Option<(File, usize)>,
    next: u64,
}

impl Journal {
    /// Lists the files in order, each with its first message's number, or `None` if from another journal.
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

    /// Reads the journal, starting at the message numbered `from`.
    pub fn read(&self, from: u64) -> io::Result<Contents> {
        let (mut entries, mut next) = (Vec::<(u64, Entry)>::new(), from);
        for (first, path) in self.files() {
            let Some(first) = first else { continue };
            // A write that failed may have reached the disk all the same. Its numbers were used again.
            entries.retain(|(earlier, _)| *earlier < first);
            let found;
            (found, next) = read_file(&fs::read(&path)?, first);
            entries.extend(found.into_iter().filter(|(number, _)| *number >= from));
        }
        let mut contents = Contents { next: from, ..Contents::default() };
        for (number, mut entry) in entries {
            let missing = number.saturating_sub(contents.next);
            (contents.lost, contents.next) = (contents.lost + missing, number + entry.arrivals.len() as u64);
            // Rows that are numbered in turn would take the ids of those that are missing.
            if missing > 0 && entry.arrivals.iter().any(|arrival| arrival.number.is_none()) {
                entry
                    .arrivals
                    .insert(0, Arrival { new_series: Some(self.id ^ number), ..Arrival::default() });
            }
            contents.entries.push(entry);
        }
        contents.lost += next.saturating_sub(contents.next);
        contents.next = contents.next.max(next);
        Ok(contents)
    }

    /// Deletes old files, once a checkpoint names this journal and covers the messages before `number`.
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
        let file = private::create_directory(&self.directory).and_then(|()| private::create(&path))?;
        sealed::sync(&path).and_then(|()| sealed::sync(&self.directory)).map(|()| file)
    }
}

/// Decodes the entry at the start of `bytes`, and returns it with its encoded length.
fn entry_at(bytes: &[u8]) -> Option<(Entry, usize)> {
    let length = HEADER_BYTES.saturating_add(u32::from_le_bytes(*bytes.first_chunk()?) as usize);
    Some((checked(bytes.get(..length)?)?, length))
}

/// Decodes an entry if its checksum holds, whatever length its header states.
fn checked(whole: &[u8]) -> Option<Entry> {
    let (header, body) = whole.split_at_checked(HEADER_BYTES)?;
    // Every entry starts with this tag, which saves most checksums during a search for the next entry.
    (body.first() == Some(&0x0a) && crc32fast::hash(body).to_le_bytes() == header[4..])
        .then(|| Entry::decode(body).ok())?
}

/// Returns a file's entries, each with the number of its first message, and the number that follows them.
fn read_file(mut rest: &[u8], mut number: u64) -> (Vec<(u64, Entry)>, u64) {
    let mut entries: Vec<(u64, Entry)> = Vec::new();
    while !rest.is_empty() {
        let (entry, length) =
            entry_at(rest).map(|(entry, length)| (Some(entry), length)).unwrap_or_else(|| {
                let length =
                    (1..rest.len()).find(|start| entry_at(&rest[*start..]).is_some()).unwrap_or(rest.len());
                (checked(&rest[..length]), length)
            });
        let (bytes, after) = rest.split_at(length);
        rest = after;
        match entry {
            Some(entry) => {
                let first = entry.arrivals.first().and_then(|arrival| arrival.number).unwrap_or(number);
                number = first.saturating_add(entry.arrivals.len() as u64);
                entries.push((first, entry));
            }
            None if rest.is_empty() && is_torn(bytes) => {}
            None => {
                let remains = Entry::decode(bytes.get(HEADER_BYTES..).unwrap_or_default());
                number += remains.map_or(1, |entry| entry.arrivals.len().max(1) as u64);
            }
        }
    }
    while let Some((first, _)) = entries.pop_if(|(first, last)| last.goes_on && *first + 1 == number) {
        number = first;
    }
    (entries, number)
}

/// A crash leaves the last entry short, or zeros in place of its end.
fn is_torn(bytes: &[u8]) -> bool {
    let length = bytes.first_chunk().map_or(usize::MAX, |length| u32::from_le_bytes(*length) as usize);
    bytes.len().saturating_sub(HEADER_BYTES) < length || bytes.ends_with(&[0; 4])
}

impl Writer {
    /// Appends the entry and syncs it, so that it survives a power cut.
    pub fn append(&mut self, entry: &Entry) -> io::Result<()> {
        let (mut file, length) = match self.file.take().filter(|(_, length)| *length < FILE_BYTES) {
            Some(open) => open,
            None => (self.journal.create(self.next)?, 0),
        };
        let mut bytes = Vec::new();
        for (index, arrival) in entry.arrivals.iter().enumerate() {
            let goes_on = index + 1 < entry.arrivals.len();
            let dedup_keys = if goes_on { Vec::new() } else { entry.dedup_keys.clone() };
            let body = Entry { arrivals: vec![arrival.clone()], dedup_keys, goes_on }.encode_to_vec();
            bytes.extend([body.len() as u32, crc32fast::hash(&body)].map(u32::to_le_bytes).as_flattened());
            bytes.extend(body);
        }
        file.write_all(&bytes).and_then(|()| file.sync_data())?;
        (self.file, self.next) =
            (Some((file, length + bytes.len())), self.next + entry.arrivals.len() as u64);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_byte_costs_at_most_its_own_message_and_that_is_counted() {
        let directory = tempfile::tempdir().unwrap();
        let journal = Journal { directory: directory.path().into(), id: 1 };
        let mut writer = journal.writer(0).unwrap();
        let arrival = |number| Arrival { number: Some(number), ..Arrival::new(b"{\"a\":1}", String::new()) };
        for numbers in [0..1, 1..4, 4..6] {
            writer.append(&Entry { arrivals: numbers.map(arrival).collect(), ..Entry::default() }).unwrap();
        }
        let path = journal.files().remove(0).1;
        let (whole, mut costs) = (fs::read(&path).unwrap(), [0; 2]);
        let read = |bytes: &[u8]| {
            fs::write(&path, bytes).unwrap();
            let Contents { entries, next, lost } = journal.read(1).unwrap();
            (entries.iter().map(|entry| entry.arrivals[0].number.unwrap()).collect::<Vec<_>>(), next, lost)
        };
        for (index, bit) in (0..whole.len()).flat_map(|index| [(index, 1), (index, 0x80)]) {
            let mut damaged = whole.clone();
            damaged[index] ^= bit;
            let (numbers, next, lost) = read(&damaged);
            assert!(
                numbers.is_sorted() && numbers.len() as u64 + lost == 5 && next == 6,
                "{index}: {numbers:?} {lost}"
            );
            costs[lost as usize] += 1;
        }
        assert!(costs.iter().all(|count| *count > 0));
        assert_eq!(
            read(&whole[..whole.len() - 3]),
            (vec![1, 2, 3], 4, 0),
            "a torn write was never acknowledged"
        );
    }
}
