//! Reads the rows of a file: once, in a loop or as it grows, and on a schedule if it has one.

use std::{
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use prost::Message;
use weir_model::{catalog::Decoding, trace::Schedule};
use weir_record::{
    Record,
    formats::{
        BadRow,
        lines::{Lines, Position},
        rows::Rows,
    },
};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    alarm::Alarm,
    tailed_file::{Change, TailedFile, next_rotation, rotations},
};
use crate::{
    api::{
        Row,
        clock::{self, MILLISECOND, Nanos},
    },
    connectors::file::settings::FileSource,
};

const FOLLOW_INTERVAL: Nanos = 25 * MILLISECOND;

/// A file that grows steadily is cheaper to check than to be told of, so it must have been quiet this often.
const QUIET_LOOKS: u32 = 4;

pub struct Reader {
    config: FileSource,
    path: PathBuf,
    series: u64,
    /// This is `None` while a followed file does not exist.
    file: Option<OpenFile>,
    /// These are the columns of the last row that a followed file has given.
    columns: Vec<String>,
    rows: u64,
    /// This counts the files already left behind, and their rows. Each file's rows have ids of their own.
    earlier: (u64, u64),
    /// A file with no rows must not be looped for ever.
    rows_at_last_loop: Option<u64>,
    at_end: bool,
    empty_looks: u32,
    /// A followed file was last checked at this time.
    looked_at: Nanos,
    /// With an alarm, a followed file that has fallen quiet is not checked until it changes.
    pub alarm: Option<Arc<Alarm>>,
    /// This says why rows may have been missed, until that is reported.
    pub loss: Option<String>,
    /// The schedule is paired with its start. Latency counts from when a row is due, not from when
    /// backpressure lets it be read.
    schedule: Option<(Arc<Schedule>, Nanos)>,
}

struct OpenFile {
    rows: Rows<TailedFile>,
    first_row: Position,
    bytes: u64,
}

/// This is the stored form of a reader.
#[derive(Message)]
struct State {
    #[prost(uint64, tag = "1")]
    byte: u64,
    #[prost(uint64, tag = "2")]
    line: u64,
    #[prost(uint64, tag = "3")]
    rows: u64,
    #[prost(uint64, tag = "4")]
    overdue_rows: u64,
    /// The fingerprint covers the part of the file that has been read.
    #[prost(fixed32, optional, tag = "5")]
    fingerprint: Option<u32>,
    /// Columns are stored only for a followed file.
    #[prost(string, repeated, tag = "6")]
    columns: Vec<String>,
    #[prost(uint64, optional, tag = "7")]
    inode: Option<u64>,
    #[prost(uint64, tag = "8")]
    earlier_files: u64,
    #[prost(uint64, tag = "9")]
    earlier_rows: u64,
}

impl State {
    /// Returns whether `path` is the file that was being read, or a copy of it.
    fn is_of(&self, path: &Path) -> io::Result<bool> {
        let file = TailedFile::open(path, false)?;
        Ok(match self.byte {
            0 => self.inode.is_none() || self.inode == Some(file.inode()?),
            byte => {
                byte <= file.length()?
                    && self.fingerprint.is_none_or(|known| file.fingerprint(byte).ok() == Some(known))
            }
        })
    }

    /// Finds where the file is now. If it is gone, the state is reset for the file that has its name.
    fn find(&mut self, path: &Path, follow: bool) -> io::Result<Option<PathBuf>> {
        let is_there = match self.is_of(path) {
            Err(error) if follow && error.kind() == io::ErrorKind::NotFound => self.fingerprint.is_none(),
            known => known?,
        };
        let rotated = || rotations(path).filter(|_| follow).find(|other| self.is_of(other).unwrap_or(false));
        let found = if is_there { Some(path.to_owned()) } else { rotated() };
        if found.is_none() {
            (self.byte, self.line, self.earlier_files, self.earlier_rows) =
                (0, 0, self.earlier_files.wrapping_add(1), self.rows);
        }
        Ok(found)
    }
}

impl OpenFile {
    fn open(config: &FileSource, path: &Path, state: &State) -> io::Result<Option<OpenFile>> {
        let file = match TailedFile::open(path, config.follow) {
            Err(error) if config.follow && error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let bytes = file.length()?;
        let mut rows = match Rows::of_file(Lines::new(file)?, &config.decoding) {
            rows if state.columns.is_empty() || !config.decoding.columns.is_empty() => rows?,
            Ok(rows)
                if rows.has_numbers() || rows.columns().iter().any(|name| state.columns.contains(name)) =>
            {
                rows
            }
            // A writer whose file was rotated under it does not repeat its header.
            _ => {
                let decoding = Decoding { columns: state.columns.clone(), ..config.decoding.clone() };
                Rows::of_file(Lines::new(TailedFile::open(path, config.follow)?)?, &decoding)?
            }
        };
        let first_row = rows.lines.position;
        if state.byte > first_row.byte {
            rows.lines.seek(Position { byte: state.byte, line: state.line })?;
        }
        Ok(Some(OpenFile { rows, first_row, bytes }))
    }
}

impl Reader {
    pub fn open(
        config: &FileSource,
        path: &Path,
        schedule: Option<Arc<Schedule>>,
        state: &[u8],
        now: Nanos,
    ) -> anyhow::Result<Reader> {
        let mut state = State::decode(state).context("its state cannot be read")?;
        let found = state.find(path, config.follow);
        let loss = matches!(found, Ok(None))
            .then(|| format!("{} was replaced while it was not read, and the old file is gone", config.path));
        let due_now = state.rows as f64 + state.overdue_rows as f64;
        // A trace may begin with silence.
        let begun = |schedule: &Schedule| {
            if due_now == 0.0 { now } else { now - clock::nanos(schedule.seconds_until(due_now)) }
        };
        Ok(Reader {
            config: config.clone(),
            path: path.to_owned(),
            series: xxh3_64(config.path.as_bytes()),
            file: found
                .and_then(|found| OpenFile::open(config, found.as_deref().unwrap_or(path), &state))
                .with_context(|| format!("cannot read {}", path.display()))?,
            rows: state.rows,
            earlier: (state.earlier_files, state.earlier_rows),
            columns: state.columns,
            rows_at_last_loop: None,
            at_end: false,
            empty_looks: 0,
            looked_at: now,
            alarm: None,
            loss,
            schedule: schedule.map(|schedule| (schedule.clone(), begun(&schedule))),
        })
    }

    pub fn state(&self, now: Nanos) -> Vec<u8> {
        let is_rewritten = |file: &TailedFile| file.is_rewritten().unwrap_or(false);
        let lines =
            self.file.as_ref().map(|file| &file.rows.lines).filter(|lines| !is_rewritten(lines.source()));
        let Position { byte, line } = lines.map(|lines| lines.position).unwrap_or_default();
        let fingerprint = lines.and_then(|lines| lines.source().fingerprint(byte).ok());
        let (rows, overdue_rows, columns) = (self.rows, self.behind_schedule(now), self.columns.clone());
        let inode = lines.and_then(|lines| lines.source().inode().ok());
        let (earlier_files, earlier_rows) =
            if lines.is_none() && self.file.is_some() { self.with_this_file() } else { self.earlier };
        State { byte, line, rows, overdue_rows, fingerprint, columns, inode, earlier_files, earlier_rows }
            .encode_to_vec()
    }

    fn with_this_file(&self) -> (u64, u64) {
        (self.earlier.0.wrapping_add(1), self.rows)
    }

    /// Returns the followed file so it can be synced. Otherwise a power cut could make it seem another file.
    pub fn followed_file(&self) -> Option<File> {
        self.file.as_ref().filter(|_| self.config.follow)?.rows.lines.source().handle()
    }

    /// Opens a second reader at the same row, on the same schedule.
    pub fn fork(&self, now: Nanos) -> anyhow::Result<Reader> {
        Ok(Reader {
            schedule: self.schedule.clone(),
            ..Reader::open(&self.config, &self.path, None, &self.state(now), now)?
        })
    }

    /// Returns how many rows have been read.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Returns the moment up to which all due rows have been read.
    pub fn caught_up_until(&self, now: Nanos) -> Option<Nanos> {
        match self.next_due(now) {
            None => Some(now),
            Some(due) if self.is_paced() => Some(due.min(now)),
            Some(_) => self.at_end.then_some(self.looked_at),
        }
    }

    pub fn is_at_end(&self) -> bool {
        self.at_end
    }

    /// Derives the rows' ids from `name` instead of the file's path.
    pub fn known_as(self, name: &str) -> Reader {
        Reader { series: xxh3_64(name.as_bytes()), ..self }
    }

    /// Returns how many bytes of the file have been read.
    pub fn bytes(&self) -> u64 {
        self.file.as_ref().map_or(0, |file| file.rows.lines.position.byte)
    }

    pub fn is_paced(&self) -> bool {
        self.schedule.is_some()
    }

    /// Returns the path of the followed file, if that does not exist yet.
    pub fn missing_file(&self) -> Option<&Path> {
        self.file.is_none().then_some(&self.path)
    }

    pub fn finished(&self) -> bool {
        (self.at_end && !self.config.follow) || self.config.limit.is_some_and(|limit| self.rows >= limit)
    }

    /// Returns when the next row is due or may have arrived, or `None` if there are no more or the alarm will tell.
    pub fn next_due(&self, now: Nanos) -> Option<Nanos> {
        let is_quiet = self.at_end && self.alarm.as_ref().is_some_and(|alarm| alarm.is_set());
        (!self.finished() && !is_quiet).then(|| match &self.schedule {
            Some((schedule, start)) => start + clock::nanos(schedule.seconds_until(self.rows as f64)),
            None if self.at_end => self.looked_at + FOLLOW_INTERVAL,
            None => now,
        })
    }

    /// Counts the rows that are due and unread. How many are left in the file is estimated from its size.
    pub fn overdue_rows(&self, now: Nanos) -> u64 {
        let behind = self.behind_schedule(now);
        let Some(file) = self.file.as_ref().filter(|_| !self.config.looped && self.rows > 0) else {
            return behind;
        };
        let (at, lines) = (file.rows.lines.position, &file.rows.lines);
        let bytes_per_line = (at.byte as f64 / at.line.max(1) as f64).max(1.0);
        let left = |end: u64| (end.saturating_sub(at.byte) as f64 / bytes_per_line).ceil() as u64;
        match self.config.follow {
            true if self.at_end || self.finished() => 0,
            true => left(lines.source().length().unwrap_or_default()),
            false => behind.min(left(file.bytes)),
        }
    }

    fn behind_schedule(&self, now: Nanos) -> u64 {
        let Some((schedule, start)) = self.schedule.as_ref().filter(|_| !self.finished()) else { return 0 };
        // The rounding of a moment must not make a row late that is only just due.
        let due = schedule.rows_within(clock::seconds(now - start) + 1e-9) as u64;
        due.min(self.config.limit.unwrap_or(u64::MAX)).saturating_sub(self.rows)
    }

    /// Reads a row if one is due, and appends its records.
    pub fn next(&mut self, now: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>> {
        while let Some(due) = self.next_due(now).filter(|due| *due <= now) {
            let read = self.read(now, out).with_context(|| format!("cannot read {}", self.path.display()))?;
            let Some((bytes, rejection)) = read else { continue };
            self.rows += 1;
            let due = if self.config.follow { self.looked_at } else { due };
            let (series, number) =
                (self.series.wrapping_add(self.earlier.0), (self.rows - 1).saturating_sub(self.earlier.1));
            return Ok(Some(Row { series, number, due, bytes, rejection }));
        }
        Ok(None)
    }

    /// Returns a row's length and any fault in it, or `None` for an empty row and at the end of the file.
    fn read(&mut self, now: Nanos, out: &mut Vec<Record>) -> io::Result<Option<(u64, Option<BadRow>)>> {
        if let Some(file) = self.file.as_mut().filter(|_| !self.at_end) {
            let (start, records) = (file.rows.lines.position, out.len());
            match file.rows.read(out)? {
                Some(Ok(())) if out.len() == records => return Ok(None),
                Some(row) => {
                    if self.config.follow && self.columns != file.rows.columns() {
                        self.columns = file.rows.columns().to_vec();
                    }
                    let rejection =
                        row.err().map(|bad| bad.at(format_args!("{}:{}", self.config.path, start.line + 1)));
                    return Ok(Some((file.rows.lines.position.byte - start.byte, rejection)));
                }
                None if self.config.looped
                    && self.rows_at_last_loop.replace(self.rows) != Some(self.rows) =>
                {
                    return file.rows.lines.seek(file.first_row).map(|()| None);
                }
                None => {}
            }
        }
        // The alarm is set before the look, so that no change can fall between the two.
        if let Some((alarm, file)) =
            self.alarm.as_ref().zip(self.file.as_ref()).filter(|_| self.empty_looks >= QUIET_LOOKS)
        {
            alarm.set(&self.path, file.rows.lines.source().inode()?);
        }
        self.at_end = !self.config.follow || !self.look_for_more()?;
        self.empty_looks = if self.at_end { self.empty_looks.saturating_add(1) } else { 0 };
        self.looked_at = now;
        Ok(None)
    }

    fn look_for_more(&mut self) -> io::Result<bool> {
        let mut next = None;
        if let Some(file) = &mut self.file {
            match file.rows.lines.source_mut().look(&self.path)? {
                Change::None => return Ok(false),
                Change::Grown if file.rows.lines.position != file.first_row => return Ok(true),
                // Until a row has come, what looked like the header may have been a title.
                Change::Grown
                    if self.path.metadata().ok().map(|named| named.ino())
                        == Some(file.rows.lines.source().inode()?) => {}
                Change::Grown => return Ok(true),
                Change::Replaced => {
                    next = next_rotation(&self.path, file.rows.lines.source().inode()?);
                    (self.file, self.earlier) = (None, self.with_this_file())
                }
            }
        }
        self.file = OpenFile::open(
            &self.config,
            next.as_ref().unwrap_or(&self.path),
            &State { columns: self.columns.clone(), ..State::default() },
        )?;
        Ok(self.file.is_some())
    }
}
