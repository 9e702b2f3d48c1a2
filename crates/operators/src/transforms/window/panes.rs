//! One key's open windows. Windows that overlap share the summaries of the panes that they are made of.

use bytes::Bytes;
use prost::Message;
use weir_record::{Record, RecordBuilder, Value};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    feed::Feeds,
    summary::{Reading, Summary},
};
use crate::{
    api::{Cause, Emitted, Item, Out, clock::Nanos, state::State, stored_rank},
    transforms::{
        keyed::{Kept, bounded, convert},
        window::settings::{WINDOW_BOUNDS, Window},
    },
};

const MOST_RUNS: usize = 4;
const MOST_RETIRED: usize = 256;

/// Positions and lengths are in records, or in milliseconds. Windows start at multiples of `slide`.
pub struct Layout {
    pub window: Window,
    pub size: i64,
    slide: i64,
    pane: i64,
    inputs: Vec<(String, bool)>,
    shows_bounds: bool,
}

#[derive(Message)]
pub struct Panes {
    /// This is a record that holds the key's fields.
    #[prost(bytes = "bytes", tag = "1")]
    key: Bytes,
    /// The panes are sorted by their start.
    #[prost(message, repeated, tag = "2")]
    panes: Vec<Pane>,
    /// This is the furthest position so far.
    #[prost(sint64, optional, tag = "3")]
    pub latest: Option<i64>,
    /// No window that ends at or before this position will be emitted any more.
    #[prost(sint64, optional, tag = "4")]
    pub closed_until: Option<i64>,
    /// This field and those below serve only time windows.
    #[prost(message, optional, boxed, tag = "5")]
    pub feeds: Option<Box<Feeds>>,
    /// The emitted windows form runs between the jumps of the key's clock. The last run is the current one.
    #[prost(message, repeated, tag = "6")]
    runs: Vec<Run>,
    #[prost(bool, tag = "7")]
    pub has_jumped: bool,
}

/// A run reaches from the start of its first window to the end of its last.
#[derive(Clone, Copy, Message)]
struct Run {
    #[prost(sint64, tag = "1")]
    start: i64,
    #[prost(sint64, tag = "2")]
    end: i64,
}

#[derive(Message)]
struct Pane {
    #[prost(sint64, tag = "1")]
    start: i64,
    #[prost(uint64, tag = "2")]
    records: u64,
    #[prost(uint32, tag = "3")]
    priority: u32,
    /// There is one summary for each input field.
    #[prost(message, repeated, tag = "4")]
    summaries: Vec<Summary>,
    /// In a time window, `origin` and `offset` are the id of the pane's first event.
    #[prost(fixed64, tag = "5")]
    origin: u64,
    #[prost(uint64, tag = "6")]
    offset: u64,
    #[prost(message, repeated, tag = "7")]
    retired: Vec<Retired>,
}

/// An update has stopped aggregating this field. Its pane keeps it current, in case of a rollback.
#[derive(Message)]
struct Retired {
    #[prost(string, tag = "1")]
    field: String,
    #[prost(bool, tag = "2")]
    is_numeric: bool,
    #[prost(message, required, tag = "3")]
    summary: Summary,
}

/// Reads one field, and returns `None` for a gap.
#[inline(always)]
fn reading<'a>(record: &'a Record, name: &str, is_numeric: bool) -> Result<Option<Reading<'a>>, String> {
    let field = record.raw_value(name).and_then(|raw| Some((raw, Value::decode(raw)?)));
    let Some((raw, value)) = field.filter(|(_, value)| !matches!(value, Value::Null)) else {
        return Ok(None);
    };
    let number = if is_numeric { bounded(value.reading(name)?, name)? } else { None };
    Ok(Some(Reading { raw, number, is_integer: matches!(value, Value::Integer(_)) }))
}

impl Layout {
    pub fn new(window: &Window, shows_bounds: bool) -> Layout {
        let [size, slide, pane] =
            [window.size, window.slide, window.pane()].map(|length| length.min(1 << 60) as i64);
        let inputs = window.inputs().into_iter().map(|(name, numeric)| (name.to_owned(), numeric)).collect();
        Layout { window: window.clone(), size, slide, pane, inputs, shows_bounds }
    }

    /// Returns a reading for each input field, or `None` for a gap.
    #[inline(always)]
    pub fn read<'a>(
        &self,
        record: &'a Record,
    ) -> Result<smallvec::SmallVec<[Option<Reading<'a>>; 4]>, String> {
        let mut readings = smallvec::SmallVec::new();
        for (name, is_numeric) in &self.inputs {
            readings.push(reading(record, name, *is_numeric)?);
        }
        Ok(readings)
    }

    /// Returns the start of the first window that ends after `position`.
    pub fn first_start(&self, position: i64) -> i64 {
        ((position - self.size).div_euclid(self.slide) + 1) * self.slide
    }
}

impl Kept for Panes {
    /// A key is looked at again because of an odd reading, or of an input that it waits for.
    fn alarm(&self) -> Option<Nanos> {
        let feeds = self.feeds.as_ref()?;
        feeds.all.iter().filter_map(|feed| feed.odd.first()?.believed_at).chain(feeds.recheck_at).min()
    }
}

impl Panes {
    /// Gives the aggregates of each open window so far.
    pub fn describe(&self, layout: &Layout) -> serde_json::Value {
        let mut out = Out::default();
        if let Ok(mut copy) = Panes::decode(&self.encode_to_vec()[..]) {
            copy.close(layout, i64::MAX, &mut out);
        }
        let window = |item: &Item| match &item.made {
            Emitted::Record(_, record) | Emitted::Rejection(_, record) => {
                serde_json::from_str(&record.json()).ok()
            }
        };
        let windows: Vec<serde_json::Value> = out.items.iter().filter_map(window).collect();
        serde_json::json!({"open_windows": windows})
    }
    pub fn is_empty(&self) -> bool {
        self.panes.is_empty()
    }

    #[inline(always)]
    pub fn is_too_late(&self, layout: &Layout, position: i64) -> bool {
        // Most readings are beyond all that has closed, and seeing that takes no division.
        let is_beyond = self.closed_until.is_none_or(|closed| closed <= position)
            && self.runs.iter().all(|run| run.end <= position);
        !is_beyond && self.has_closed(layout, position)
    }

    fn has_closed(&self, layout: &Layout, position: i64) -> bool {
        let last_start = position - position.rem_euclid(layout.slide);
        self.closed_until.is_some_and(|closed| position < layout.first_start(closed))
            || self.has_emitted(last_start, last_start + layout.size)
    }

    /// Returns whether the whole range lies within windows that were emitted.
    pub fn has_emitted(&self, start: i64, end: i64) -> bool {
        self.runs.iter().any(|run| run.start <= start && end <= run.end)
    }

    /// Assumes that a key which was stored without runs has emitted everything up to its watermark.
    pub fn assume_emitted(&mut self) {
        self.runs.extend(self.closed_until.map(|end| Run { start: i64::MIN, end }));
    }

    fn note_emitted(&mut self, start: i64, end: i64) {
        let has_jumped = std::mem::take(&mut self.has_jumped);
        match self.runs.last_mut().filter(|_| !has_jumped) {
            Some(run) => *run = Run { start: run.start.min(start), end: run.end.max(end) },
            None => {
                if self.runs.len() >= MOST_RUNS {
                    self.runs.sort_by_key(|run| run.start);
                    let second = self.runs.remove(1);
                    self.runs[0].end = self.runs[0].end.max(second.end);
                }
                self.runs.reserve_exact(1);
                self.runs.push(Run { start, end });
            }
        }
    }

    /// Emits the windows that begin after `position`, which a clock that has gone back will not reach.
    pub fn close_beyond(&mut self, layout: &Layout, position: i64, out: &mut Out) {
        let beyond = self.panes.split_off(self.panes.partition_point(|pane| pane.start <= position));
        let (near, closed_until) = (std::mem::replace(&mut self.panes, beyond), self.closed_until);
        self.has_jumped = true;
        self.close(layout, i64::MAX, out);
        (self.panes, self.closed_until, self.has_jumped) = (near, closed_until, true);
    }

    /// Each input is a field, with whether it is read as a number.
    pub fn rearrange(&mut self, before: &[(&str, bool)], after: &[(&str, bool)]) {
        for pane in &mut self.panes {
            let retire = |(&(field, is_numeric), summary): (&(&str, bool), Summary)| Retired {
                field: field.to_owned(),
                is_numeric,
                summary,
            };
            let current = before.iter().zip(std::mem::take(&mut pane.summaries)).map(retire);
            // Retired summaries come first, because the older of two for a field has seen more readings.
            let mut known: Vec<Retired> = pane.retired.drain(..).chain(current).collect();
            let carried = |&(field, is_numeric): &(&str, bool)| {
                let of_field = || known.iter().filter(|old| old.field == field);
                match of_field().find(|old| old.is_numeric || !is_numeric).or(of_field().next()) {
                    Some(old) => old.summary.clone().lacking(false, !old.is_numeric),
                    None => Summary::default().lacking(true, true),
                }
            };
            pane.summaries = after.iter().map(carried).collect();
            known.retain(|old| {
                !old.summary.lacks_readings
                    && !after
                        .iter()
                        .any(|&(field, is_numeric)| field == old.field && (is_numeric || !old.is_numeric))
            });
            known.truncate(MOST_RETIRED);
            pane.retired = known;
        }
    }

    pub fn add(
        &mut self,
        layout: &Layout,
        position: i64,
        record: &Record,
        readings: &[Option<Reading>],
        cause: Cause,
    ) {
        if self.key.is_empty() {
            let mut key = RecordBuilder::new(48);
            layout
                .window
                .keys
                .fields
                .iter()
                .filter_map(|name| record.raw(name))
                .for_each(|field| key.copy(field));
            self.key = key.finish().to_shared();
        }
        self.latest = self.latest.max(Some(position));
        // Most readings fall in the newest pane, which spares them a division.
        let newest = self
            .panes
            .last()
            .map(|pane| pane.start)
            .filter(|start| (0..layout.pane).contains(&(position - start)));
        let (start, priority) =
            (newest.unwrap_or_else(|| position - position.rem_euclid(layout.pane)), cause.priority as u32);
        let index = self.panes.binary_search_by_key(&start, |pane| pane.start).unwrap_or_else(|index| {
            self.panes.reserve_exact(usize::from(self.panes.is_empty()));
            let summaries = vec![Summary::default(); readings.len()];
            let (origin, offset) = if layout.shows_bounds { (cause.origin, cause.offset) } else { (0, 0) };
            self.panes.insert(
                index,
                Pane { start, records: 0, priority, summaries, origin, offset, retired: Vec::new() },
            );
            index
        });
        let pane = &mut self.panes[index];
        (pane.records, pane.priority) = (pane.records + 1, pane.priority.min(priority));
        for (summary, reading) in pane.summaries.iter_mut().zip(readings) {
            reading.iter().for_each(|reading| summary.add(position, reading));
        }
        for Retired { field, is_numeric, summary } in &mut pane.retired {
            reading(record, field, *is_numeric)
                .into_iter()
                .flatten()
                .for_each(|reading| summary.add(position, &reading));
        }
    }

    /// Emits the windows that end by `watermark` and hold a record.
    #[inline(always)]
    pub fn close(&mut self, layout: &Layout, watermark: i64, out: &mut Out) {
        // No window with a record ends before the first pane does.
        let reached = self.closed_until.map_or(watermark, |closed| closed.max(watermark));
        if self.panes.first().is_none_or(|first| first.start + layout.pane <= reached) {
            self.close_each(layout, watermark, out);
        }
    }

    fn close_each(&mut self, layout: &Layout, watermark: i64, out: &mut Out) {
        while let Some(first) = self.panes.first() {
            let start = layout.first_start(self.closed_until.unwrap_or(first.start).max(first.start));
            if start > first.start {
                self.panes.drain(..self.panes.partition_point(|pane| pane.start < start));
            } else if start + layout.size <= watermark {
                if !self.has_emitted(start, start + layout.size) {
                    self.emit(layout, start, out);
                    if layout.shows_bounds {
                        self.note_emitted(start, start + layout.size);
                    }
                }
                self.closed_until = Some(start + layout.size);
            } else {
                return;
            }
        }
        self.panes = Vec::new();
    }

    fn emit(&self, layout: &Layout, start: i64, out: &mut Out) {
        let panes = &self.panes[..self.panes.partition_point(|pane| pane.start < start + layout.size)];
        let mut summaries = vec![Summary::default(); layout.inputs.len()];
        for pane in panes {
            summaries.iter_mut().zip(&pane.summaries).for_each(|(whole, part)| whole.merge(part));
        }
        let mut result = RecordBuilder::new(160);
        Record::from_bytes(&self.key).raw_fields().for_each(|field| result.copy(field));
        for (name, bound) in
            WINDOW_BOUNDS.into_iter().zip([start, start + layout.size]).filter(|_| layout.shows_bounds)
        {
            result.push(name, Value::Integer(bound));
        }
        for aggregate in &layout.window.aggregates {
            let input = layout.inputs.iter().position(|(name, _)| Some(name) == aggregate.field.as_ref());
            let records = || Value::Integer(panes.iter().map(|pane| pane.records).sum::<u64>() as i64);
            result.push(
                &aggregate.into,
                input.map_or_else(records, |input| summaries[input].value(aggregate.function)),
            );
        }
        let priority = panes.iter().map(|pane| pane.priority).min().unwrap_or_default();
        match panes.first().filter(|_| layout.shows_bounds) {
            // The id is the window's, since after a crash an event may close what a timer closed before.
            Some(first) => {
                let origin = xxh3_64_with_seed(&[&self.key[..], &start.to_le_bytes()].concat(), first.origin);
                out.push_with_id((origin, first.offset), stored_rank(priority), result.finish())
            }
            None => out.push_as(stored_rank(priority), result.finish()),
        }
    }
}

/// Each field keeps its summaries. A new field is null in open windows, since it saw only part of them.
pub fn carry_over(old: &Window, new: &Window, stores: [&State; 2]) -> Option<anyhow::Result<()>> {
    let (before, after) = (old.inputs(), new.inputs());
    (before != after).then(|| convert::rewrite(stores, |panes: &mut Panes| panes.rearrange(&before, &after)))
}
