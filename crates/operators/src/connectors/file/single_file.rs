//! A source that can read ahead for urgent rows while the others wait in its file.

use std::{collections::VecDeque, fs::File, path::Path, sync::Arc};

use anyhow::Context;
use prost::Message;
use weir_model::trace::Schedule;
use weir_record::Record;

use super::reader::Reader;
use crate::{
    api::{Condition, Row, Source, clock::Nanos},
    connectors::file::settings::FileSource,
};

/// Once this many records have been taken early, urgent rows wait like the rest.
const MOST_TAKEN_EARLY: usize = 1 << 20;

pub struct SingleFile {
    reader: Reader,
    quiesced: bool,
    /// The scout is a second reader, further on in the same file.
    scout: Option<Reader>,
    /// The scout has sent these records, and the reader has yet to pass them. Each is a row and an index.
    taken: VecDeque<(u64, u32)>,
}

/// This is the stored form of the source.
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

impl SingleFile {
    pub fn open(
        config: &FileSource,
        path: &Path,
        schedule: Option<Arc<Schedule>>,
        state: &[u8],
        now: Nanos,
    ) -> anyhow::Result<SingleFile> {
        let state = State::decode(state).context("its state cannot be read")?;
        let open = |state: &[u8]| Reader::open(config, path, schedule.clone(), state, now);
        Ok(SingleFile {
            reader: open(&state.reader)?,
            quiesced: false,
            scout: state.scout.as_deref().map(open).transpose()?,
            taken: state.taken_rows.into_iter().zip(state.taken_indices).collect(),
        })
    }

    /// Lets a followed file wake its operator.
    pub fn waking(mut self, wake: Arc<dyn Fn() + Send + Sync>) -> SingleFile {
        self.reader.alarm = Some(super::alarm::Alarm::new(wake));
        self
    }
}

impl crate::api::Lookahead for SingleFile {
    fn can_scout(&self) -> bool {
        self.reader.is_paced() && !self.quiesced
    }

    fn is_scouting(&self) -> bool {
        self.scout.is_some()
    }

    fn scout(&mut self, now: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>> {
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

    fn take_early(&mut self, row: u64, index: usize) {
        self.taken.push_back((row, index as u32));
    }

    fn has_taken_early(&self) -> bool {
        !self.taken.is_empty()
    }

    fn was_taken_early(&mut self, row: u64, index: usize) -> bool {
        let record = (row, index as u32);
        std::iter::from_fn(|| self.taken.pop_front_if(|taken| *taken <= record)).last() == Some(record)
    }
}

impl Source for SingleFile {
    fn next(&mut self, now: Nanos, out: &mut Vec<Record>) -> anyhow::Result<Option<Row>> {
        let row = if self.quiesced { None } else { self.reader.next(now, out)? };
        self.scout.take_if(|scout| scout.rows() <= self.reader.rows());
        Ok(row)
    }

    fn next_due(&self, now: Nanos) -> Option<Nanos> {
        self.reader.next_due(now)
    }

    fn overdue_rows(&self, now: Nanos) -> u64 {
        self.reader.overdue_rows(now)
    }

    fn caught_up_until(&self, now: Nanos) -> Option<Nanos> {
        self.reader.caught_up_until(now)
    }

    fn take_loss(&mut self) -> Option<(u64, String)> {
        Some((0, self.reader.loss.take()?))
    }

    fn finished(&self) -> bool {
        self.reader.finished()
    }

    fn quiesce(&mut self, quiesced: bool) {
        self.quiesced = quiesced;
    }

    fn on_cut(&mut self) -> Option<File> {
        self.reader.followed_file()
    }

    fn lookahead(&mut self) -> Option<&mut dyn crate::api::Lookahead> {
        Some(self)
    }

    fn condition(&self) -> Condition {
        let trouble = self.reader.missing_file().map(|path| format!("{} does not exist yet", path.display()));
        Condition { trouble: trouble.unwrap_or_default(), ..Condition::default() }
    }

    fn state(&self, now: Nanos) -> Vec<u8> {
        let (taken_rows, taken_indices) = self.taken.iter().copied().unzip();
        let scout = self.scout.as_ref().map(|scout| scout.state(now));
        State { reader: self.reader.state(now), scout, taken_rows, taken_indices }.encode_to_vec()
    }
}
