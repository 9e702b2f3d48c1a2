//! Turns full logs into runs, and many runs into few. A merge goes in small steps between the operator's turns.

use std::{io, ops::Range};

use weir_operators::api::clock::{MILLISECOND, Nanos, SECOND};

use super::{
    Store,
    files::{FileId, LARGEST_TWIN},
    layer::{self, Body, Layer},
    log::Log,
    run::{Run, Writer},
};
use crate::stream::spool;

/// A step takes about a millisecond.
const STEP_BYTES: u64 = 96 << 10;
/// Unless changes come faster, merging takes a twentieth of a core.
const STEP_INTERVAL: Nanos = 20 * MILLISECOND;
/// Each byte of change pays for merging this many.
const MERGED_PER_BYTE: u64 = 16;
/// A run joins a merge unless it is this many times the size of the newer layers in it.
const SIZE_RATIO: u64 = 2;
/// A log is full at the size of the state below it, within these bounds, so that merging it at most doubles writes.
const LOG_BYTES: (u64, u64) = (256 << 10, 16 << 20);
/// Each run costs a search one read, so events wait while there are more than this.
const MOST_RUNS: usize = 24;
/// So small a merge may use the room that is left free for checkpoints.
const SMALL_BYTES: u64 = 1 << 20;
const RETRY: Nanos = SECOND;

pub struct Merge {
    id: u64,
    /// It makes a run of each of these, from the last to the first.
    left: Vec<Range<u32>>,
    writer: Option<Writer>,
    made: Vec<Run>,
    /// A rescale waits for it.
    is_split: bool,
}

#[derive(Default)]
pub struct Merging {
    /// A later one reads newer layers, and goes first.
    merges: Vec<Merge>,
    step_at: Nanos,
    pub paid_bytes: u64,
    /// This says why no merge can be made, and when to try again.
    trouble: Option<(String, Nanos)>,
}

impl Store {
    fn memory_for_a_log(&self) -> u64 {
        self.files.memory_bytes() / 4
    }

    fn is_log_full(&self) -> bool {
        let below: u64 = self.layers.iter().map(Layer::bytes).sum();
        self.log.len() > below.clamp(LOG_BYTES.0, LOG_BYTES.1)
            || self.log.memory_bytes() > self.memory_for_a_log()
    }

    /// Returns whether the operator may take more events.
    pub fn has_room(&self) -> bool {
        let runs = || self.layers.iter().filter(|layer| !layer.is_held && !layer.is_damaged).count();
        let is_crowded = runs() > MOST_RUNS && !self.merging.merges.is_empty();
        !(is_crowded || self.layers.iter().any(Layer::is_log) && self.is_log_full())
    }

    /// Says what keeps the operator from taking events, or will soon.
    pub fn trouble(&self) -> Option<&str> {
        self.merging.trouble.as_ref().map(|(trouble, _)| trouble.as_str())
    }

    /// Returns the files that merges are writing.
    pub fn unfinished_files(&self) -> impl Iterator<Item = FileId> {
        let runs =
            self.merging.merges.iter().flat_map(|own| own.writer.iter().map(|own| &own.run).chain(&own.made));
        runs.map(|run| run.file.id)
    }

    fn freeze_log(&mut self) {
        self.save_log();
        let log = std::mem::replace(&mut self.log, Log::new(crate::id::fresh()));
        self.layers.extend((log.entries > 0).then(|| Layer::new(Body::Log(log), self.groups.clone())));
    }

    /// Does the merging that is due, and returns when there is more.
    pub fn tend(&mut self, now: Nanos) -> Option<Nanos> {
        if self.log.len() > 0 && !self.layers.iter().any(Layer::is_log) && self.is_log_full() {
            self.freeze_log();
        }
        if self.merging.trouble.as_ref().is_none_or(|(_, retry_at)| *retry_at <= now) {
            self.merging.trouble = self.begin_merges().err().map(|trouble| (trouble, now + RETRY));
        }
        let is_pressed = !self.has_room() || self.is_splitting();
        let is_due = is_pressed || self.merging.step_at <= now;
        let steps = (self.merging.paid_bytes * MERGED_PER_BYTE / STEP_BYTES).clamp(is_due.into(), 4);
        for _ in 0..steps {
            self.merging.paid_bytes = self.merging.paid_bytes.saturating_sub(STEP_BYTES / MERGED_PER_BYTE);
            self.merging.step_at = now + STEP_INTERVAL;
            if let Err(trouble) = self.step() {
                self.merging.trouble = Some((trouble, now + RETRY));
            }
        }
        let retry_at = self.merging.trouble.as_ref().map(|(_, retry_at)| *retry_at);
        if self.merging.merges.is_empty() {
            self.merging.paid_bytes = 0;
            return retry_at.or(self.layers.iter().any(Layer::is_log).then_some(now));
        }
        Some(if is_pressed { now } else { self.merging.step_at })
    }

    /// Merges until there is room, however long that takes.
    pub(super) fn merge_now(&mut self) -> Result<(), String> {
        if self.is_log_full() {
            self.freeze_log();
            while self.begin_merges().map(|()| !self.merging.merges.is_empty())? {
                self.step()?;
            }
        }
        Ok(())
    }

    /// Starts a merge of the newest layers, if they are of a size.
    fn begin_merges(&mut self) -> Result<(), String> {
        let is_free = |layer: &Layer| layer.merge.is_none() && !layer.is_held && !layer.is_damaged;
        let first_log = self.layers.iter().position(|layer| layer.is_log() && layer.merge.is_none());
        let Some(least) =
            first_log.or(self.layers.len().checked_sub(1).filter(|last| is_free(&self.layers[*last])))
        else {
            return Ok(());
        };
        // The operator may have to wait for a log's memory, so that takes part in no long merge.
        let most = first_log.map_or(u64::MAX, |_| 4 * self.memory_for_a_log().min(LOG_BYTES.1));
        let (mut start, mut bytes) = (least, self.layers[least..].iter().map(Layer::bytes).sum::<u64>());
        while let Some(older) = self.layers[..start].last().filter(|older| is_free(older))
            && older.bytes() <= SIZE_RATIO * bytes.max(LOG_BYTES.0)
            && bytes + older.bytes() <= most
        {
            (start, bytes) = (start - 1, bytes + older.bytes());
        }
        // The runs of a split have no keys in common.
        let overlap = |pair: &[Layer]| pair[0].visible.end > pair[1].visible.start;
        if first_log.is_none() && !self.layers[start..].windows(2).any(overlap) {
            return Ok(());
        }
        match (self.begin(start, vec![self.groups.clone()], false), first_log) {
            (Err(_), Some(_)) if start < least => self.begin(least, vec![self.groups.clone()], false),
            (Err(_), None) => Ok(()),
            (outcome, _) => outcome,
        }
    }

    fn begin(&mut self, start: usize, left: Vec<Range<u32>>, is_split: bool) -> Result<(), String> {
        let bytes: u64 = self.layers[start..].iter().map(Layer::bytes).sum();
        if bytes > SMALL_BYTES || self.bytes() > LARGEST_TWIN {
            spool::check_room(&self.files.directory, bytes).map_err(|error| self.cannot_write(&error))?;
        }
        // A merge that reads some of these layers already gives way.
        let id = crate::id::fresh();
        self.layers[start..]
            .iter()
            .filter_map(|layer| layer.merge)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|own| self.cancel(own));
        self.layers[start..].iter_mut().for_each(|layer| layer.merge = Some(id));
        self.merging.merges.push(Merge { id, left, writer: None, made: Vec::new(), is_split });
        Ok(())
    }

    fn cannot_write(&self, error: &io::Error) -> String {
        format!("its state cannot be written to {}, so events wait: {error}", self.files.directory.display())
    }

    fn cancel(&mut self, id: u64) {
        let cancelled = self.merging.merges.extract_if(.., |merge| merge.id == id);
        // They are removed at once, since they may be what fills the disk.
        let runs: Vec<Run> =
            cancelled.flat_map(|own| own.writer.map(|own| own.run).into_iter().chain(own.made)).collect();
        self.files.remove_unpinned(runs.into_iter().map(|run| run.file.id).collect());
        self.layers.iter_mut().for_each(|layer| _ = layer.merge.take_if(|own| *own == id));
    }

    fn step(&mut self) -> Result<(), String> {
        let has_twin = self.bytes() <= LARGEST_TWIN;
        let Some(merge) = self.merging.merges.last_mut() else { return Ok(()) };
        let (id, is_read) = (merge.id, |layer: &&Layer| layer.merge == Some(merge.id));
        let start = self.layers.iter().position(|layer| is_read(&layer)).unwrap_or_default();
        let read = start..start + self.layers[start..].iter().take_while(is_read).count();
        let (layers, files) = (&self.layers[read.clone()], &self.files);
        let mut write = || {
            if let Some(groups) = merge.left.pop_if(|_| merge.writer.is_none()) {
                let size = [0, 1].map(|part| layers.iter().map(|layer| layer.size_in(&groups)[part]).sum());
                let file = files.create(crate::id::fresh(), has_twin).map_err(|error| (None, error))?;
                merge.writer = Some(Writer::new(file, groups, size, STEP_BYTES));
            }
            if let Some(writer) = &mut merge.writer
                && let Some(hashes) = writer.next_hashes()
            {
                let written = layer::read(layers, None, &hashes, start > 0, |entries| writer.step(entries));
                written
                    .map_err(|(index, error)| (Some(start + index), error))?
                    .map_err(|error| (None, error))?;
            }
            merge.made.extend(
                merge.writer.take_if(|writer| writer.next_hashes().is_none()).map(|writer| writer.run),
            );
            Ok(merge.writer.is_none() && merge.left.is_empty())
        };
        self.written_bytes += STEP_BYTES;
        match write() {
            Ok(false) => {}
            Ok(true) => {
                let made = self
                    .merging
                    .merges
                    .pop()
                    .into_iter()
                    .flat_map(|merge| merge.made)
                    .filter(|run| run.entries > 0);
                let layer =
                    |run: Run| Layer { visible: run.groups.clone(), ..Layer::new(Body::Run(run), 0..0) };
                self.layers.splice(read, made.map(layer).collect::<Vec<_>>());
                self.version += 1;
            }
            // The keys in its other buckets can still be read, so it stays as it is.
            Err((Some(damaged), error)) => {
                tracing::error!("{error}");
                self.layers[damaged].is_damaged = true;
                self.cancel(id);
            }
            Err((None, error)) => {
                self.cancel(id);
                return Err(self.cannot_write(&error));
            }
        }
        Ok(())
    }

    /// Keeps its present runs as they are while they are copied, or lets all be merged again.
    pub fn hold_runs(&mut self, holds: bool) {
        let merges =
            self.layers.iter().filter(|layer| holds && !layer.is_log()).filter_map(|layer| layer.merge);
        merges.collect::<Vec<_>>().into_iter().for_each(|id| self.cancel(id));
        self.layers.iter_mut().for_each(|layer| layer.is_held = holds && !layer.is_log());
    }

    /// Starts to rewrite the store with a run for each range of groups, so that no replica copies another's keys.
    pub fn split(&mut self, mut ranges: Vec<Range<u32>>) {
        if ranges.len() > 1 && self.bytes() > SMALL_BYTES && self.layers.iter().all(|layer| !layer.is_damaged)
        {
            self.freeze_log();
            ranges.sort_by_key(|range| std::cmp::Reverse(range.start));
            // Without the room for that, each replica copies it all.
            let _ = self.begin(0, ranges, true);
        }
    }

    pub fn is_splitting(&self) -> bool {
        self.merging.merges.iter().any(|merge| merge.is_split)
    }
}
