//! Reads all the files whose names match a pattern, in the order of their names. It keeps its place in
//! each, so any of them may go on growing.

use std::{
    collections::{HashMap, HashSet},
    fs::{DirEntry, File, Metadata},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use prost::Message;
use weir_record::{Record, formats::BadRow};

use super::{alarm::Alarm, reader::Reader};
use crate::{
    api::{
        Condition, Row, Source,
        clock::{MILLISECOND, Nanos},
        paths::PathPolicy,
    },
    connectors::file::settings::FileSource,
};

const SCAN_INTERVAL: Nanos = 250 * MILLISECOND;
/// A file that has a successor counts as complete, last row included, once it is unchanged for this long.
const SETTLING: Duration = Duration::from_secs(2);
const MOST_FILES: usize = 20_000;

/// A cursor holds what is known of one file. It is a stored format.
#[derive(Clone, Message)]
struct FileCursor {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(uint64, tag = "2")]
    inode: u64,
    /// This holds the name and inode that the file was first seen with. Its rows' ids come from this.
    #[prost(string, tag = "3")]
    identity: String,
    #[prost(bytes = "vec", tag = "4")]
    reader: Vec<u8>,
    /// These are the file's length and modification time when it was last read to its end.
    #[prost(int64, repeated, tag = "5")]
    seen: Vec<i64>,
    /// The file's last line has no line break yet, and has not been read.
    #[prost(bool, tag = "6")]
    has_open_line: bool,
}

/// This is the stored form. Its tag differs from all those in the state of a single-file source.
#[derive(Message)]
struct State {
    #[prost(message, repeated, tag = "5")]
    places: Vec<FileCursor>,
}

pub struct FileSet {
    config: FileSource,
    paths: PathPolicy,
    directory: PathBuf,
    /// The places are in the order of their files' names.
    places: Vec<FileCursor>,
    /// These places had more to read at the last scan, in reverse order. The flag marks complete files.
    unread: Vec<(usize, Vec<i64>, bool)>,
    reading: Option<(usize, Vec<i64>, Reader)>,
    scanned_at: Option<Nanos>,
    /// With an alarm, a directory that has fallen quiet is not scanned until it changes.
    alarm: Option<Arc<Alarm>>,
    /// The last scan found nothing to read or wait for, and only files that change through this directory alone.
    may_sleep: bool,
    loss: Option<String>,
    quiesced: bool,
}

/// Makes a sort key in which numbers count by their value, so that `day-9` comes before `day-10`.
fn order(name: &str) -> Vec<(usize, Vec<u8>)> {
    let pieces = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let key = |piece: &[u8]| {
        let digits: Vec<u8> = piece.iter().copied().skip_while(|byte| *byte == b'0').collect();
        if piece[0].is_ascii_digit() { (digits.len(), digits) } else { (0, piece.to_vec()) }
    };
    pieces.map(key).collect()
}

fn stamp(file: &Metadata) -> Vec<i64> {
    vec![file.len() as i64, file.mtime(), file.mtime_nsec()]
}

impl FileSet {
    pub fn open(config: &FileSource, paths: &PathPolicy, state: &[u8]) -> anyhow::Result<FileSet> {
        let directory = config.pattern().map_or(Path::new(""), |(directory, _)| directory);
        Ok(FileSet {
            config: config.clone(),
            paths: paths.clone(),
            directory: paths.resolve(&directory.to_string_lossy())?,
            places: State::decode(state).context("its state cannot be read")?.places,
            unread: Vec::new(),
            reading: None,
            scanned_at: None,
            alarm: None,
            may_sleep: false,
            loss: None,
            quiesced: false,
        })
    }

    /// Lets a followed directory wake its operator.
    pub fn waking(self, wake: Arc<dyn Fn() + Send + Sync>) -> FileSet {
        FileSet { alarm: Some(Alarm::new(wake)), ..self }
    }

    fn is_asleep(&self) -> bool {
        self.may_sleep && self.alarm.as_ref().is_some_and(|alarm| alarm.is_set())
    }

    fn list(&self) -> anyhow::Result<Vec<(String, Metadata)>> {
        let (pattern, entries) = match (self.config.pattern(), self.directory.read_dir()) {
            (_, Err(error)) if self.config.follow && error.kind() == std::io::ErrorKind::NotFound => {
                return Ok(Vec::new());
            }
            (pattern, entries) => {
                (pattern, entries.with_context(|| format!("cannot read {}", self.directory.display()))?)
            }
        };
        let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let names = names.filter(|name| {
            !name.starts_with('.') && pattern.iter().all(|(_, pattern)| pattern.matches(name))
        });
        let with_metadata = |name: String| {
            Some((self.directory.join(&name).metadata().ok().filter(Metadata::is_file)?, name))
        };
        let mut files: Vec<_> =
            names.filter_map(with_metadata).map(|(file, name)| (name, file)).take(MOST_FILES + 1).collect();
        ensure!(
            files.len() <= MOST_FILES,
            "more than {MOST_FILES} files match {}; move old ones away",
            self.config.path
        );
        ensure!(self.config.follow || !files.is_empty(), "no file matches {}", self.config.path);
        files.sort_by_cached_key(|(name, _)| (order(name), name.clone()));
        // A link such as `latest.csv` leads to a file that is there under its own name too.
        let mut inodes = HashSet::new();
        files.retain(|(_, file)| inodes.insert(file.ino()));
        Ok(files)
    }

    fn scan(&mut self, now: Nanos) -> anyhow::Result<()> {
        // The alarm is set before the scan, so that no change can fall between the two.
        if let Some(alarm) = self.alarm.as_ref().filter(|_| self.may_sleep)
            && let Ok(directory) = self.directory.metadata()
        {
            alarm.set(&self.directory, directory.ino());
        }
        let files = self.list()?;
        (self.scanned_at, self.may_sleep) = (Some(now), false);
        // A disk that is not mounted yet looks empty, and its files must not be read again.
        if files.is_empty() {
            return Ok(());
        }
        let present: HashMap<u64, &Metadata> = files.iter().map(|(_, file)| (file.ino(), file)).collect();
        // A file keeps its inode when it is renamed, and its name when it is saved anew or its disk is mounted.
        let is_renamed = |place: &FileCursor| {
            present
                .get(&place.inode)
                .is_some_and(|file| place.seen.first().is_none_or(|length| file.len() as i64 >= *length))
        };
        let (by_inode, by_name): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.places).into_iter().partition(is_renamed);
        let mut by_inode: HashMap<u64, FileCursor> =
            by_inode.into_iter().map(|place| (place.inode, place)).collect();
        let mut by_name: HashMap<String, FileCursor> =
            by_name.into_iter().map(|place| (place.name.clone(), place)).collect();
        for (index, (name, file)) in files.iter().enumerate() {
            let new = || FileCursor { identity: format!("{name} {}", file.ino()), ..FileCursor::default() };
            let place = by_inode.remove(&file.ino()).or_else(|| by_name.remove(name)).unwrap_or_else(new);
            let changed = file.modified().unwrap_or(SystemTime::UNIX_EPOCH);
            let is_successor = |(_, next): &(String, Metadata)| {
                next.created().or(next.modified()).is_ok_and(|born| born >= changed)
            };
            let is_succeeded = files.get(index + 1).is_some_and(is_successor);
            let is_whole = !self.config.follow
                || (is_succeeded && changed.elapsed().is_ok_and(|still| still >= SETTLING));
            if place.seen != stamp(file) || (is_whole && place.has_open_line) {
                self.unread.push((index, stamp(file), is_whole));
            } else if is_succeeded && place.has_open_line && changed.elapsed().is_ok() {
                // Later files wait, because this file's last row comes before theirs.
                self.unread.push((index, Vec::new(), false));
            }
            self.places.push(FileCursor { name: name.clone(), inode: file.ino(), ..place });
        }
        self.unread.reverse();
        // A link may lead to a file elsewhere, even to one that does not exist yet.
        let is_link = |entry: DirEntry| entry.file_type().is_ok_and(|kind| kind.is_symlink());
        self.may_sleep = self.unread.is_empty()
            && self.places.iter().all(|place| !place.has_open_line)
            && files.iter().all(|(_, file)| file.nlink() == 1)
            && self.directory.read_dir().is_ok_and(|entries| !entries.flatten().any(is_link));
        Ok(())
    }

    fn open_reader(&self, place: &FileCursor, is_whole: bool, now: Nanos) -> anyhow::Result<Reader> {
        let path = Path::new(&self.config.path).with_file_name(&place.name).to_string_lossy().into_owned();
        let config = FileSource { path, follow: !is_whole, ..self.config.clone() };
        Ok(Reader::open(&config, &self.paths.resolve(&config.path)?, None, &place.reader, now)?
            .known_as(&place.identity))
    }
}

impl Source for FileSet {
    fn next(&mut self, now: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>> {
        while !self.quiesced && self.next_due(now).is_some_and(|due| due <= now) {
            if let Some((index, seen, reader)) = &mut self.reading {
                if let Some(row) = reader.next(now, out)?.filter(|_| !reader.is_at_end()) {
                    return Ok(Some(row));
                }
                let place = &mut self.places[*index];
                place.has_open_line = seen.first().is_some_and(|length| reader.bytes() < *length as u64);
                (place.reader, place.seen) = (reader.state(now), std::mem::take(seen));
                self.reading = None;
                // The next scan says whether later files have to wait for that line.
                if place.has_open_line {
                    (self.unread, self.scanned_at) = (Vec::new(), None);
                }
                continue;
            }
            match self.unread.pop() {
                None => self.scan(now)?,
                Some((_, seen, _)) if seen.is_empty() => self.unread.clear(),
                Some((index, seen, is_whole)) => match self.open_reader(&self.places[index], is_whole, now) {
                    Ok(mut reader) => {
                        self.loss = reader.loss.take().or(self.loss.take());
                        self.reading = Some((index, seen, reader));
                    }
                    // One file that cannot be read holds up no other. It is tried again when it changes.
                    Err(error) => {
                        let place = &mut self.places[index];
                        let series =
                            xxhash_rust::xxh3::xxh3_64(format!("{}{seen:?}", place.identity).as_bytes());
                        (place.seen, place.has_open_line) = (seen, false);
                        let rejection = Some(BadRow::new(format!("{error:#}"), place.name.as_bytes()));
                        return Ok(Some(Row { series, number: 0, due: now, bytes: 0, rejection }));
                    }
                },
            }
        }
        Ok(None)
    }

    fn next_due(&self, now: Nanos) -> Option<Nanos> {
        match self.scanned_at.filter(|_| self.reading.is_none() && self.unread.is_empty()) {
            Some(at) => (self.config.follow && !self.is_asleep()).then_some(at + SCAN_INTERVAL),
            None => Some(now),
        }
    }

    fn overdue_rows(&self, now: Nanos) -> u64 {
        self.reading.as_ref().map_or(0, |(_, _, reader)| reader.overdue_rows(now))
    }

    fn caught_up_until(&self, now: Nanos) -> Option<Nanos> {
        if self.next_due(now).is_none() {
            Some(now)
        } else {
            self.scanned_at.filter(|_| self.reading.is_none() && self.unread.is_empty())
        }
    }

    fn take_loss(&mut self) -> Option<(u64, String)> {
        Some((0, self.loss.take()?))
    }

    fn finished(&self) -> bool {
        !self.config.follow && self.next_due(0).is_none()
    }

    fn quiesce(&mut self, quiesced: bool) {
        self.quiesced = quiesced;
    }

    fn on_cut(&mut self) -> Option<File> {
        self.reading.as_ref()?.2.followed_file()
    }

    fn condition(&self) -> Condition {
        let is_missing = self.scanned_at.is_some() && self.places.is_empty();
        let trouble = is_missing.then(|| format!("no file matches {} yet", self.config.path));
        Condition { trouble: trouble.unwrap_or_default(), ..Condition::default() }
    }

    fn state(&self, now: Nanos) -> Vec<u8> {
        let mut places = self.places.clone();
        self.reading.iter().for_each(|(index, _, reader)| places[*index].reader = reader.state(now));
        State { places }.encode_to_vec()
    }
}
