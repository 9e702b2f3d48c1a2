//! Reads the rows of a file, on a schedule if it has a rate.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use anyhow::Context;
use prost::Message;
use weir_model::catalog::{self, Format};

use crate::{
    clock::{Nanos, SECOND},
    formats::{
        csv::Table,
        json,
        lines::{LONGEST_ROW, Lines, NOT_UTF8, Position},
        senml,
    },
    record::{Record, Value},
};

pub struct FileSource {
    config: catalog::FileSource,
    path: PathBuf,
    lines: Lines<File>,
    table: Option<Table>,
    first_row: Position,
    file_bytes: u64,
    buffer: Vec<u8>,
    rows: u64,
    /// A file with no rows must not be looped for ever.
    rows_at_last_loop: Option<u64>,
    at_end: bool,
    /// A moment, and the number of the row that was due at it. Latency counts from when a row is
    /// due, not from when backpressure lets it be read.
    schedule: (Nanos, f64),
}

pub struct Row {
    /// Counts on through loops.
    pub number: u64,
    pub due: Nanos,
    pub bytes: u64,
    pub rejection: Option<String>,
}

/// The stored form.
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
}

impl FileSource {
    pub fn open(
        config: &catalog::FileSource,
        path: &Path,
        state: &[u8],
        now: Nanos,
    ) -> anyhow::Result<FileSource> {
        let state = State::decode(state).context("its state cannot be read")?;
        let open = || -> io::Result<FileSource> {
            // Opening a pipe would wait for a writer.
            if !path.metadata()?.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            let mut lines = Lines::new(File::open(path)?)?;
            let table = (config.format == Format::Csv).then(|| Table::open(&mut lines)).transpose()?;
            let first_row = lines.position;
            if state.byte > first_row.byte {
                lines.seek(Position { byte: state.byte, line: state.line })?;
            }
            Ok(FileSource {
                config: config.clone(),
                path: path.to_owned(),
                lines,
                table,
                first_row,
                file_bytes: path.metadata()?.len(),
                buffer: Vec::new(),
                rows: state.rows,
                rows_at_last_loop: None,
                at_end: false,
                schedule: (now, state.rows as f64 + state.overdue_rows as f64),
            })
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn state(&self, now: Nanos) -> Vec<u8> {
        let Position { byte, line } = self.lines.position;
        State { byte, line, rows: self.rows, overdue_rows: self.behind_schedule(now) }.encode_to_vec()
    }

    /// A second reader at the same row, on the same schedule.
    pub fn fork(&self, now: Nanos) -> anyhow::Result<FileSource> {
        Ok(FileSource {
            schedule: self.schedule,
            ..FileSource::open(&self.config, &self.path, &self.state(now), now)?
        })
    }

    /// How many it has read.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn is_paced(&self) -> bool {
        self.config.rate.is_some()
    }

    pub fn finished(&self) -> bool {
        self.at_end || self.config.limit.is_some_and(|limit| self.rows >= limit)
    }

    /// When the next row is due; `None` when there are no more.
    pub fn next_due(&self, now: Nanos) -> Option<Nanos> {
        let (start, row_at_start) = self.schedule;
        let scheduled = |rate: f64| {
            start.saturating_add(((self.rows as f64 - row_at_start) / rate * SECOND as f64) as Nanos)
        };
        (!self.finished()).then(|| self.config.rate.map_or(now, scheduled))
    }

    /// How many of the rows that are due are left in the file is estimated from its size.
    pub fn overdue_rows(&self, now: Nanos) -> u64 {
        let (at, behind) = (self.lines.position.byte, self.behind_schedule(now));
        if self.config.looped || self.rows == 0 {
            return behind;
        }
        let bytes_per_row = at.saturating_sub(self.first_row.byte) as f64 / self.rows as f64;
        behind.min((self.file_bytes.saturating_sub(at) as f64 / bytes_per_row).ceil() as u64)
    }

    fn behind_schedule(&self, now: Nanos) -> u64 {
        let Some((rate, due)) = self.config.rate.zip(self.next_due(now)) else { return 0 };
        let overdue = (now.saturating_sub(due) as f64 / SECOND as f64 * rate) as u64;
        overdue.min(self.config.limit.map_or(u64::MAX, |limit| limit - self.rows))
    }

    /// Reads a row if one is due, and appends its records.
    pub fn next(&mut self, now: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>> {
        while let Some(due) = self.next_due(now).filter(|due| *due <= now) {
            let (start, records) = (self.lines.position, out.len());
            let rejection =
                match self.read(out).with_context(|| format!("cannot read {}", self.path.display()))? {
                    Some(Ok(())) if out.len() == records => continue,
                    Some(outcome) => outcome
                        .err()
                        .map(|reason| format!("{}:{}: {reason}", self.config.path, start.line + 1)),
                    None if self.config.looped
                        && self.rows_at_last_loop.replace(self.rows) != Some(self.rows) =>
                    {
                        self.lines.seek(self.first_row)?;
                        continue;
                    }
                    None => {
                        self.at_end = true;
                        continue;
                    }
                };
            self.rows += 1;
            return Ok(Some(Row {
                number: self.rows - 1,
                due,
                bytes: self.lines.position.byte - start.byte,
                rejection,
            }));
        }
        Ok(None)
    }

    /// Reads on while the line in the buffer leaves a SenML pack open. Unless that gives a sound
    /// pack, it goes back, so that one broken line costs no other.
    fn read_open_pack(&mut self, out: &mut Vec<Record>) -> io::Result<bool> {
        let is_open = |row: &[u8]| row.trim_ascii().starts_with(b"[") && !row.trim_ascii().ends_with(b"]");
        if !is_open(&self.buffer) {
            return Ok(false);
        }
        let (mut pack, after_first_line) = (self.buffer.clone(), self.lines.position);
        while is_open(&pack) && pack.len() <= LONGEST_ROW && self.lines.read(&mut pack)? {}
        let sound = std::str::from_utf8(&pack).is_ok_and(|pack| senml::parse(pack, out).is_ok());
        if !sound {
            self.lines.seek(after_first_line)?;
        }
        Ok(sound)
    }

    /// `None` at the end of the file. An empty row appends nothing.
    fn read(&mut self, out: &mut Vec<Record>) -> io::Result<Option<Result<(), String>>> {
        if let Some(table) = &mut self.table {
            return Ok(table.next(&mut self.lines)?.map(|row| row.map(|record| out.extend(record))));
        }
        self.buffer.clear();
        if !self.lines.read(&mut self.buffer)? {
            return Ok(None);
        }
        if self.config.format == Format::Senml && self.read_open_pack(out)? {
            return Ok(Some(Ok(())));
        }
        if self.buffer.len() > LONGEST_ROW {
            return Ok(Some(Err("the row is longer than 1 MiB".into())));
        }
        let Ok(line) = std::str::from_utf8(&self.buffer[..self.buffer.len() - 1]) else {
            return Ok(Some(Err(NOT_UTF8.into())));
        };
        Ok(Some(match self.config.format {
            _ if line.trim().is_empty() => Ok(()),
            Format::Senml => senml::parse(line, out),
            Format::Jsonl => json::parse(line).map(|record| out.push(record)),
            Format::Lines | Format::Csv => {
                out.push([("line", Value::Text(line))].into_iter().collect());
                Ok(())
            }
        }))
    }
}
