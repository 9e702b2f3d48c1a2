//! One key's open windows. Windows that overlap share the summaries of the panes that they are made of.

use bytes::Bytes;
use prost::Message;
use weir_record::{Record, RecordBuilder, Value};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    coverage::Span,
    feed::Feeds,
    summary::{Needs, Reading, Summary},
};
use crate::{
    api::{Cause, Emitted, Item, Out, clock::Nanos, event_time, state::State, stored_rank},
    transforms::{
        keyed::{Kept, bounded, convert},
        window::settings::{Function, WINDOW_BOUNDS, Window},
    },
};

const MOST_RUNS: usize = 4;
const MOST_RETIRED: usize = 256;

/// Positions and lengths are in records, or in milliseconds. Windows start at multiples of `slide`, or as their
/// calendar says.
pub struct Layout {
    pub window: Window,
    pub size: i64,
    slide: i64,
    pane: i64,
    inputs: Vec<(String, bool, Needs)>,
    shows_bounds: bool,
    /// Some aggregate needs to know how the readings are spread.
    keeps_spans: bool,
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
    /// These are the last readings before the first pane, where aggregates need them.
    #[prost(message, repeated, tag = "8")]
    carried: Vec<Carried>,
    /// This is 0 if the last two steps in time were an hour or more.
    #[prost(uint32, tag = "9")]
    brisk_steps: u32,
}

/// One without a field stands for the last record.
#[derive(Message)]
struct Carried {
    #[prost(string, tag = "1")]
    field: String,
    #[prost(sint64, tag = "2")]
    position: i64,
    #[prost(double, tag = "3")]
    value: f64,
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
    #[prost(message, optional, boxed, tag = "8")]
    span: Option<Box<Span>>,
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
fn reading<'a>(
    record: &'a Record,
    name: &str,
    is_numeric: bool,
    needs: Needs,
) -> Result<Option<Reading<'a>>, String> {
    let field = record.raw_value(name).and_then(|raw| Some((raw, Value::decode(raw)?)));
    let Some((raw, value)) = field.filter(|(_, value)| !matches!(value, Value::Null)) else {
        return Ok(None);
    };
    let number = if is_numeric { bounded(value.reading(name)?, name)? } else { None };
    Ok(Some(Reading { raw, number, is_integer: matches!(value, Value::Integer(_)), needs }))
}

impl Layout {
    pub fn new(window: &Window, shows_bounds: bool) -> Layout {
        let [size, slide, pane] =
            [window.size, window.slide, window.pane()].map(|length| length.min(1 << 60) as i64);
        let input = |(name, is_numeric): (&str, bool)| {
            let mut of_field = window
                .aggregates
                .iter()
                .filter(|own| own.field.as_deref() == Some(name))
                .map(|own| own.function);
            let digest = of_field.clone().any(|function| matches!(function, Function::Percentile(_)));
            (
                name.to_owned(),
                is_numeric,
                Needs { digest, trace: of_field.any(|function| function == Function::TimeMean) },
            )
        };
        let (inputs, keeps_spans) = (
            window.inputs().into_iter().map(input).collect(),
            shows_bounds && window.uses(Function::Partial),
        );
        Layout { window: window.clone(), size, slide, pane, inputs, shows_bounds, keeps_spans }
    }

    /// Returns a reading for each input field, or `None` for a gap.
    #[inline(always)]
    pub fn read<'a>(
        &self,
        record: &'a Record,
    ) -> Result<smallvec::SmallVec<[Option<Reading<'a>>; 4]>, String> {
        let mut readings = smallvec::SmallVec::new();
        for (name, is_numeric, needs) in &self.inputs {
            readings.push(reading(record, name, *is_numeric, *needs)?);
        }
        Ok(readings)
    }

    /// Returns the start of the first window that ends after `position`.
    pub fn first_start(&self, position: i64) -> i64 {
        self.on_calendar(position).map_or_else(
            || ((position - self.size).div_euclid(self.slide) + 1) * self.slide,
            |(start, _)| start,
        )
    }

    pub fn end_of(&self, start: i64) -> i64 {
        self.on_calendar(start).map_or(start + self.size, |(_, end)| end)
    }

    #[inline(always)]
    fn on_calendar(&self, position: i64) -> Option<(i64, i64)> {
        self.window.calendar.as_ref().map(|calendar| calendar.bounds(position))
    }

    #[inline(always)]
    fn end_of_pane(&self, start: i64) -> i64 {
        self.on_calendar(start).map_or(start + self.pane, |(_, end)| end)
    }

    /// Makes a window's record. `of_input` gives the value of an aggregate of the input with that index, and
    /// `of_window` that of any other.
    pub fn result<'a>(
        &self,
        (key, (start, end)): (&[u8], (i64, i64)),
        of_input: impl Fn(Function, usize) -> Value<'a>,
        of_window: impl Fn(Function) -> Value<'a>,
    ) -> Record {
        let mut result = RecordBuilder::new(160);
        Record::from_bytes(key).raw_fields().for_each(|field| result.copy(field));
        for (name, bound) in WINDOW_BOUNDS.into_iter().zip([start, end]).filter(|_| self.shows_bounds) {
            result.push(name, Value::Integer(bound));
        }
        for aggregate in &self.window.aggregates {
            let input = self.inputs.iter().position(|(name, ..)| Some(name) == aggregate.field.as_ref());
            let function = aggregate.function;
            result.push(
                &aggregate.into,
                input.map_or_else(|| of_window(function), |input| of_input(function, input)),
            );
        }
        result.finish()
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

    /// Returns the time that tells the next reading's hour when the clocks go back.
    pub fn earliest_next(&self) -> Option<i64> {
        self.latest.map(|latest| event_time::earliest_after(latest, self.brisk_steps == 0))
    }

    pub fn is_open_at(&self, layout: &Layout, position: i64) -> bool {
        self.panes.iter().any(|pane| (pane.start..layout.end_of_pane(pane.start)).contains(&position))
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
        let (last_start, end) =
            layout.on_calendar(position).unwrap_or((last_start, last_start + layout.size));
        self.closed_until.is_some_and(|closed| position < layout.first_start(closed))
            || self.has_emitted(last_start, end)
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
            self.key = record.only(&layout.window.keys.fields).to_shared();
        }
        if let Some(latest) = self.latest.filter(|_| layout.shows_bounds) {
            self.brisk_steps = if position - latest < event_time::HOUR_MILLIS {
                2
            } else {
                self.brisk_steps.saturating_sub(1)
            };
        }
        self.latest = self.latest.max(Some(position));
        // Most readings fall in the newest pane, which spares them a division.
        let newest = self
            .panes
            .last()
            .map(|pane| pane.start)
            .filter(|start| {
                layout.window.calendar.is_none() && (0..layout.pane).contains(&(position - start))
            })
            .or_else(|| layout.on_calendar(position).map(|(start, _)| start));
        let (start, priority) =
            (newest.unwrap_or_else(|| position - position.rem_euclid(layout.pane)), cause.priority as u32);
        let index = self.panes.binary_search_by_key(&start, |pane| pane.start).unwrap_or_else(|index| {
            self.panes.reserve_exact(usize::from(self.panes.is_empty()));
            let summaries = vec![Summary::default(); readings.len()];
            let (origin, offset) = if layout.shows_bounds { (cause.origin, cause.offset) } else { (0, 0) };
            self.panes.insert(
                index,
                Pane { start, records: 0, priority, summaries, origin, offset, ..Pane::default() },
            );
            index
        });
        let pane = &mut self.panes[index];
        (pane.records, pane.priority) = (pane.records + 1, pane.priority.min(priority));
        if layout.keeps_spans {
            let span = Span::at(position);
            let span = pane.span.as_ref().map_or(span, |known| known.with(span));
            **pane.span.get_or_insert_default() = span;
        }
        for (summary, reading) in pane.summaries.iter_mut().zip(readings) {
            reading.iter().for_each(|reading| summary.add(position, reading));
        }
        for Retired { field, is_numeric, summary } in &mut pane.retired {
            reading(record, field, *is_numeric, Needs::default())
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
        if self.panes.first().is_none_or(|first| layout.end_of_pane(first.start) <= reached) {
            self.close_each(layout, watermark, out);
        }
    }

    fn close_each(&mut self, layout: &Layout, watermark: i64, out: &mut Out) {
        while let Some(first) = self.panes.first() {
            // A pane that was stored by UTC's days may reach beyond the local day that it starts in.
            let is_owed = |closed: &i64| {
                layout
                    .on_calendar(first.start)
                    .is_some_and(|(start, end)| start != first.start && end < *closed)
            };
            let closed = self.closed_until.filter(|closed| !is_owed(closed));
            let start = layout.first_start(closed.unwrap_or(first.start).max(first.start));
            let end = layout.end_of(start);
            if start > first.start {
                self.drop_before(layout, start);
            } else if end <= watermark {
                if !self.has_emitted(start, end) {
                    self.emit(layout, (start, end), out);
                    if layout.shows_bounds {
                        self.note_emitted(start, end);
                    }
                }
                self.closed_until = Some(end);
            } else {
                return;
            }
        }
        self.panes = Vec::new();
    }

    fn drop_before(&mut self, layout: &Layout, start: i64) {
        for pane in self.panes.drain(..self.panes.partition_point(|pane| pane.start < start)) {
            let of_fields = layout.inputs.iter().zip(&pane.summaries);
            let of_fields = of_fields
                .filter_map(|((field, ..), summary)| Some((field.as_str(), summary.trace.as_ref()?.last()?)));
            for (field, (position, value)) in
                of_fields.chain(pane.span.as_ref().map(|span| ("", (span.last, 0.0))))
            {
                self.carried.retain(|carried| carried.field != field);
                self.carried.push(Carried { field: field.to_owned(), position, value });
            }
        }
    }

    fn emit(&self, layout: &Layout, (start, end): (i64, i64), out: &mut Out) {
        let panes = &self.panes[..self.panes.partition_point(|pane| pane.start < end)];
        let mut summaries = vec![Summary::default(); layout.inputs.len()];
        for pane in panes {
            summaries.iter_mut().zip(&pane.summaries).for_each(|(whole, part)| whole.merge(part));
        }
        // A live key is forgotten after a longer silence, and a replay must give the same result.
        let carried = |field: &str| {
            let is_it =
                |own: &&Carried| own.field == field && (start - layout.size..start).contains(&own.position);
            self.carried.iter().find(is_it).map(|own| own.value)
        };
        let records = panes.iter().map(|pane| pane.records).sum::<u64>() as i64;
        let is_partial = || {
            let span = panes.iter().filter_map(|pane| pane.span.as_deref().copied()).reduce(Span::with);
            let goes_on = [
                carried("").is_some(),
                self.panes.get(panes.len()).is_some_and(|next| next.start < layout.end_of(end)),
            ];
            let max_gap = layout.window.max_gap.map(|millis| millis as i64);
            span.filter(|span| span.readings == records)
                .map(|span| span.is_partial((start, end), goes_on, max_gap))
        };
        let result = layout.result(
            (&self.key, (start, end)),
            |function, input| {
                summaries[input].value(function, (start, end), carried(&layout.inputs[input].0))
            },
            |function| match function {
                Function::Partial if layout.shows_bounds => is_partial().map_or(Value::Null, Value::Bool),
                Function::Partial => Value::Bool(records < layout.size),
                _ => Value::Integer(records),
            },
        );
        let priority = panes.iter().map(|pane| pane.priority).min().unwrap_or_default();
        match panes.first().filter(|_| layout.shows_bounds) {
            // The id is the window's, since after a crash an event may close what a timer closed before.
            Some(first) => {
                let origin = xxh3_64_with_seed(&[&self.key[..], &start.to_le_bytes()].concat(), first.origin);
                out.push_with_id((origin, first.offset), stored_rank(priority), result)
            }
            None => out.push_as(stored_rank(priority), result),
        }
    }
}

/// Each field keeps its summaries. A new field is null in open windows, since it saw only part of them.
pub fn carry_over(old: &Window, new: &Window, stores: [&State; 2]) -> Option<anyhow::Result<()>> {
    let (before, after) = (old.inputs(), new.inputs());
    (before != after).then(|| convert::rewrite(stores, |panes: &mut Panes| panes.rearrange(&before, &after)))
}
