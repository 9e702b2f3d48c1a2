//! A source that can read ahead for urgent rows while the others wait in its file.

use std::{collections::VecDeque, path::Path};

use anyhow::Context;
use prost::Message;
use weir_model::catalog;

use super::file_source::{FileSource, Row};
use crate::{clock::Nanos, record::Record};

/// Beyond this, urgent rows wait like the rest.
const MOST_TAKEN_EARLY: usize = 1 << 20;

pub struct Source {
    reader: FileSource,
    /// A second reader, further on in the same file.
    scout: Option<FileSource>,
    /// The records that the scout has sent and the reader has yet to pass: a row's number, and an index in it.
    taken: VecDeque<(u64, u32)>,
}

/// The stored form.
#[derive(Message)]
struct State {
    #[prost(bytes = "vec", tag = "1")]
    reader: Vec<u8>,
    #[prost(bytes = "vec", optional, tag = "2")]
    scout: Option<Vec<u8>>,
    #[prost(uint64, repeated, tag = "3")]
    taken_rows: Vec<u64>,
    #[prost(uint32, repeated, tag = "4")]
    taken_indices: Vec<u32>,
}

impl Source {
    pub fn open(
        config: &catalog::FileSource,
        path: &Path,
        state: &[u8],
        now: Nanos,
    ) -> anyhow::Result<Source> {
        let state = State::decode(state).context("its state cannot be read")?;
        Ok(Source {
            reader: FileSource::open(config, path, &state.reader, now)?,
            scout: state.scout.map(|scout| FileSource::open(config, path, &scout, now)).transpose()?,
            taken: state.taken_rows.into_iter().zip(state.taken_indices).collect(),
        })
    }

    pub fn state(&self, now: Nanos) -> Vec<u8> {
        let (taken_rows, taken_indices) = self.taken.iter().copied().unzip();
        let scout = self.scout.as_ref().map(|scout| scout.state(now));
        State { reader: self.reader.state(now), scout, taken_rows, taken_indices }.encode_to_vec()
    }

    /// Where it stands with all rows, urgent or not.
    pub fn reader(&self) -> &FileSource {
        &self.reader
    }

    pub fn is_scouting(&self) -> bool {
        self.scout.is_some()
    }

    pub fn next(&mut self, now: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>> {
        let row = self.reader.next(now, out)?;
        self.scout.take_if(|scout| scout.rows() <= self.reader.rows());
        Ok(row)
    }

    /// The next row that is due and that neither reader has seen. [`Source::next`] will give it again.
    pub fn scout(&mut self, now: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>> {
        if self.taken.len() >= MOST_TAKEN_EARLY {
            return Ok(None);
        }
        match &mut self.scout {
            Some(scout) => scout.next(now, out),
            none if self.reader.next_due(now).is_some_and(|due| due <= now) => {
                none.insert(self.reader.fork(now)?).next(now, out)
            }
            _ => Ok(None),
        }
    }

    pub fn take_early(&mut self, row: u64, index: usize) {
        self.taken.push_back((row, index as u32));
    }

    /// To be asked once for each record that [`Source::next`] gives.
    pub fn was_taken_early(&mut self, row: u64, index: usize) -> bool {
        let record = (row, index as u32);
        std::iter::from_fn(|| self.taken.pop_front_if(|taken| *taken <= record)).last() == Some(record)
    }
}
