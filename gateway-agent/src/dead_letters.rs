//! Keeps each pipeline's dead letters on disk, apart from its checkpoints, so that they outlast updates and moves.
//!
//! A pipeline's directory has two logs, `older` and `newer`. Each entry is a length, a CRC-32 and an [`Entry`], which
//! is a stored format. When the newer log is full it replaces the older.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use prost::Message;
use weir_mesh::private;
use weir_proto::v1 as pb;

use crate::disk::is_uid;

pub const DIRECTORY: &str = "dead-letters";
const LOGS: [&str; 2] = ["older", "newer"];
const LOG_BYTES: u64 = 8 << 20;
/// A pipeline that rejects everything may write both logs once in this time, which spares an SD card.
const REFILL: Duration = Duration::from_secs(3600);
const SYNC_WAIT: Duration = Duration::from_secs(2);
/// A pipeline's letters go when it has had none for this long.
const KEPT_FOR: Duration = Duration::from_secs(30 * 86_400);
const PAGE_BYTES: usize = 1 << 20;

#[derive(Message)]
struct Entry {
    #[prost(message, repeated, tag = "1")]
    letters: Vec<pb::DeadLetter>,
    /// The letters with these ids have been sent again.
    #[prost(fixed64, repeated, tag = "2")]
    removed: Vec<u64>,
    /// Some letters were not kept, or have made way.
    #[prost(bool, tag = "3")]
    has_overflowed: bool,
}

struct Log {
    directory: PathBuf,
    newer: Arc<File>,
    bytes: u64,
    last_number: u64,
    /// This many more bytes could be written at that time.
    allowance: (f64, Instant),
    has_noted_overflow: bool,
}

pub struct DeadLetters {
    directory: PathBuf,
    /// The key is the deployment's uid.
    open: Mutex<HashMap<String, Log>>,
}

/// Returns a log's entries, and the length of the part that holds them. A crash may have torn the last.
fn entries(path: PathBuf) -> io::Result<(Vec<Entry>, u64)> {
    let bytes = fs::read(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(Vec::new()) } else { Err(error) })?;
    let mut rest = &bytes[..];
    let next = || {
        let (length, after) = rest.split_first_chunk()?;
        let (crc, after) = after.split_first_chunk()?;
        let (body, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        let entry = Entry::decode(body).ok().filter(|_| crc32fast::hash(body) == u32::from_le_bytes(*crc))?;
        rest = after;
        Some(entry)
    };
    let entries = std::iter::from_fn(next).collect();
    Ok((entries, (bytes.len() - rest.len()) as u64))
}

impl Log {
    fn open(directory: PathBuf) -> io::Result<Log> {
        private::create_directory(&directory)?;
        let [older, newer] = LOGS.map(|name| entries(directory.join(name)));
        let ((older, _), (newer, bytes)) = (older?, newer?);
        let last_number =
            older.iter().chain(&newer).flat_map(|entry| &entry.letters).map(|letter| letter.number).max();
        let file = File::options().create(true).append(true).mode(0o600).open(directory.join(LOGS[1]))?;
        file.set_len(bytes)?;
        let (last_number, allowance) =
            (last_number.unwrap_or_default(), (2.0 * LOG_BYTES as f64, Instant::now()));
        Ok(Log { directory, newer: Arc::new(file), bytes, last_number, allowance, has_noted_overflow: false })
    }

    fn append(&mut self, entry: &Entry) -> io::Result<()> {
        let body = entry.encode_to_vec();
        let framed =
            [&(body.len() as u32).to_le_bytes(), &crc32fast::hash(&body).to_le_bytes(), &body[..]].concat();
        (&*self.newer).write_all(&framed).inspect_err(|_| drop(self.newer.set_len(self.bytes)))?;
        self.bytes += framed.len() as u64;
        Ok(())
    }

    /// Returns the letters by their numbers, and whether there have been more.
    fn read(&self) -> io::Result<(BTreeMap<u64, pb::DeadLetter>, bool)> {
        let (mut letters, mut has_overflowed) = (HashMap::new(), false);
        for name in LOGS {
            for entry in entries(self.directory.join(name))?.0 {
                entry.letters.into_iter().for_each(|letter| _ = letters.entry(letter.id).or_insert(letter));
                entry.removed.iter().for_each(|id| _ = letters.remove(id));
                has_overflowed |= entry.has_overflowed;
            }
        }
        Ok((
            letters.into_values().map(|letter: pb::DeadLetter| (letter.number, letter)).collect(),
            has_overflowed,
        ))
    }

    fn keep(&mut self, mut letters: Vec<pb::DeadLetter>, now: Instant) -> io::Result<()> {
        let (most, (left, then)) = (2.0 * LOG_BYTES as f64, self.allowance);
        let allowance = most.min(left + most * now.saturating_duration_since(then).div_duration_f64(REFILL));
        if allowance <= 0.0 {
            let is_news = !std::mem::replace(&mut self.has_noted_overflow, true);
            return if is_news {
                self.append(&Entry { has_overflowed: true, ..Entry::default() })
            } else {
                Ok(())
            };
        }
        let mut has_overflowed = false;
        if self.bytes >= LOG_BYTES {
            let (older, kept) = (entries(self.directory.join(LOGS[0]))?.0, self.read()?.0);
            has_overflowed =
                older.iter().flat_map(|entry| &entry.letters).any(|letter| kept.contains_key(&letter.number));
            self.newer.sync_data()?;
            fs::rename(self.directory.join(LOGS[1]), self.directory.join(LOGS[0]))?;
            *self = Log { last_number: self.last_number, ..Log::open(self.directory.clone())? };
        }
        for letter in &mut letters {
            self.last_number += 1;
            letter.number = self.last_number;
        }
        let entry = Entry { letters, removed: Vec::new(), has_overflowed };
        self.allowance = (allowance - entry.encoded_len() as f64, now);
        self.append(&entry)
    }

    fn answer(&mut self, query: &pb::DeadLetterQuery) -> io::Result<pb::DeadLetterPage> {
        if !query.remove.is_empty() {
            self.append(&Entry { removed: query.remove.clone(), ..Entry::default() })?;
            self.newer.sync_data()?;
        }
        let (all, has_overflowed) = self.read()?;
        let mut letters: Vec<_> = all
            .into_values()
            .filter(|own| query.operator.is_empty() || own.operator == query.operator)
            .collect();
        let count = letters.len() as u64;
        match query.until {
            Some(until) => letters.retain(|letter| query.after < letter.number && letter.number <= until),
            None => letters.reverse(),
        }
        let mut bytes = 0;
        letters.truncate(query.limit as usize);
        letters.retain(|letter| {
            bytes += letter.encoded_len();
            bytes - letter.encoded_len() < PAGE_BYTES
        });
        letters.sort_by_key(|letter| letter.number);
        Ok(pb::DeadLetterPage {
            letters,
            count,
            last_number: self.last_number,
            has_overflowed,
            error: String::new(),
        })
    }
}

impl DeadLetters {
    pub fn new(directory: PathBuf) -> DeadLetters {
        DeadLetters { directory, open: Mutex::default() }
    }

    fn with<T>(&self, uid: &str, work: impl FnOnce(&mut Log) -> io::Result<T>) -> io::Result<T> {
        let mut open = self.open.lock();
        let mut log = open.remove(uid).map_or_else(|| Log::open(self.directory.join(uid)), Ok)?;
        // A log that has failed is opened anew next time.
        work(&mut log).inspect(|_| _ = open.insert(uid.to_owned(), log))
    }

    /// Appends letters, and syncs them a moment later.
    pub fn keep(&self, uid: &str, letters: Vec<pb::DeadLetter>) -> io::Result<()> {
        self.with(uid, |log| {
            log.keep(letters, Instant::now())?;
            // A sync that is already waiting holds the file too.
            if Arc::strong_count(&log.newer) == 1 {
                let file = log.newer.clone();
                tokio::spawn(async move {
                    tokio::time::sleep(SYNC_WAIT).await;
                    let own = file.try_clone();
                    drop(file);
                    tokio::task::spawn_blocking(move || own?.sync_data());
                });
            }
            Ok(())
        })
    }

    pub fn answer(&self, uid: &str, query: &pb::DeadLetterQuery) -> pb::DeadLetterPage {
        if !is_uid(uid) || !self.directory.join(uid).exists() {
            return pb::DeadLetterPage::default();
        }
        self.with(uid, |log| log.answer(query))
            .unwrap_or_else(|error| pb::DeadLetterPage { error: error.to_string(), ..Default::default() })
    }

    /// Removes the letters of deleted pipelines and those that are too old. Returns the uids that still have some.
    pub fn sweep(&self, deleted: &[String]) -> Vec<String> {
        let (mut open, mut kept) = (self.open.lock(), Vec::new());
        for entry in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            let uid = entry.file_name().to_string_lossy().into_owned();
            let written = entry.path().join(LOGS[1]).metadata().and_then(|found| found.modified());
            let is_old = written
                .is_ok_and(|time| SystemTime::now().duration_since(time).is_ok_and(|age| age > KEPT_FOR));
            if is_old || deleted.contains(&uid) {
                open.remove(&uid);
                let _ = fs::remove_dir_all(entry.path());
            } else {
                kept.push(uid);
            }
        }
        kept.sort_unstable();
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn letters(ids: std::ops::Range<u64>, bytes: usize) -> Vec<pb::DeadLetter> {
        ids.map(|id| pb::DeadLetter { id, reason: "x".repeat(bytes), ..Default::default() }).collect()
    }

    fn ids(log: &mut Log, query: pb::DeadLetterQuery) -> Vec<u64> {
        log.answer(&query).unwrap().letters.iter().map(|letter| letter.id).collect()
    }

    #[test]
    fn letters_outlast_a_torn_write_and_come_once_until_they_are_removed() {
        let (directory, now) = (tempfile::tempdir().unwrap(), Instant::now());
        let mut log = Log::open(directory.path().into()).unwrap();
        [0..3, 2..5, 5..6].into_iter().for_each(|range| log.keep(letters(range, 10), now).unwrap());
        log.newer.set_len(log.bytes - 1).unwrap();
        let mut log = Log::open(directory.path().into()).unwrap();
        log.keep(letters(6..7, 10), now).unwrap();
        assert_eq!(
            ids(&mut log, pb::DeadLetterQuery { limit: 99, ..Default::default() }),
            [0, 1, 2, 3, 4, 6]
        );
        assert_eq!(
            ids(&mut log, pb::DeadLetterQuery { limit: 2, remove: vec![1, 6], ..Default::default() }),
            [3, 4]
        );
        assert_eq!(
            ids(&mut log, pb::DeadLetterQuery { limit: 9, after: 1, until: Some(5), ..Default::default() }),
            [2, 3]
        );
    }

    #[test]
    fn a_flood_is_bounded_in_size_and_in_what_it_writes() {
        let (directory, start) = (tempfile::tempdir().unwrap(), Instant::now());
        let mut log = Log::open(directory.path().into()).unwrap();
        (0..40).for_each(|id| log.keep(letters(id..id + 1, 1 << 20), start).unwrap());
        let page = log.answer(&pb::DeadLetterQuery { limit: 99, ..Default::default() }).unwrap();
        assert_eq!((page.count, page.has_overflowed, page.letters.len()), (16, true, 1));
        (40..43).for_each(|id| log.keep(letters(id..id + 1, 1 << 20), start + REFILL).unwrap());
        let kept: Vec<u64> = log.read().unwrap().0.values().map(|letter| letter.id).collect();
        assert_eq!(kept, [8, 9, 10, 11, 12, 13, 14, 15, 40, 41, 42]);
    }
}
