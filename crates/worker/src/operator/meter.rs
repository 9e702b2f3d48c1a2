//! Counts what an operator does between samples.

use std::{collections::BTreeMap, sync::Arc};

use weir_model::{
    latency::LatencyHistogram,
    pipeline::priority::{PRIORITIES, RANKS, Rank},
};
use weir_operators::api::clock::{self, Nanos};
use weir_proto::v1 as pb;

use crate::stream::event::Event;

/// This records what happened in one turn of an operator's loop.
#[derive(Default)]
pub struct Activity {
    pub events_in: u64,
    pub bytes_in: u64,
    pub events_out: u64,
    pub bytes_out: u64,
    pub shed_events: u64,
    /// Events that reached a sink are counted by their priority and their age in nanoseconds.
    latencies: Vec<((Rank, u64), u64)>,
    /// Some event had used up much of its latency objective before it was handled.
    pub endangered: bool,
    /// These are how long the turn took and, for a source, the total lateness of the rows that it read.
    pub elapsed: Nanos,
    pub read_late_nanos: f64,
    /// These count the input events and the output events that still wait at the end of the turn.
    pub left_waiting: [u64; 2],
    /// There is one count for each outgoing stream.
    pub stream_events: Vec<u64>,
    /// `watched` names the outputs that someone is watching. `tapped` has their events and all dead letters.
    pub watched: Vec<String>,
    pub tapped: Vec<(Arc<str>, Event)>,
    /// These are for the agent to keep.
    pub dead_letters: Vec<pb::DeadLetter>,
}

impl Activity {
    pub fn watching(watched: Vec<String>) -> Activity {
        Activity { watched, ..Activity::default() }
    }

    #[inline(always)]
    pub fn count_output(&mut self, event: &Event) {
        self.events_out += 1;
        self.bytes_out += event.wire_bytes();
    }

    #[inline]
    pub fn note_latency(&mut self, priority: Rank, nanos: u64) {
        match self.latencies.last_mut().filter(|(last, _)| *last == (priority, nanos)) {
            Some((_, events)) => *events += 1,
            None => self.latencies.push(((priority, nanos), 1)),
        }
    }
}

#[allow(clippy::large_enum_variant)]
pub enum Levels {
    /// The operator does not run here.
    Absent,
    /// Only the events that wait have been counted since the last turn.
    Unchanged,
    /// Where load comes in, the levels come with the input that is due and unread.
    New(pb::OperatorLevels, Option<u64>),
}

/// An operator shares its meter with the thread that takes samples.
#[derive(Default)]
pub struct Meter {
    sample: pb::OperatorSample,
    latencies: [Option<LatencyHistogram>; RANKS],
    running_since: Option<Nanos>,
    /// These count the input that is due and unread, now and at the last sample, where load comes in.
    overdue: Option<u64>,
    overdue_before: u64,
    timing: pb::Timing,
    waiting: [u64; 2],
}

impl Meter {
    pub fn describe(&mut self, name: &str, epoch: u64, inputs: Vec<String>, outputs: Vec<String>) {
        let mut transits = std::mem::take(&mut self.timing.transits);
        let carry_over = |sender: String| (sender.clone(), transits.remove(&sender).unwrap_or_default());
        self.timing.transits = inputs.into_iter().map(carry_over).collect();
        if outputs != self.sample.outputs {
            self.sample.output_events.clear();
        }
        (self.sample.name, self.sample.epoch, self.sample.outputs) = (name.to_owned(), epoch, outputs);
    }

    pub fn on_batch(&mut self, sender: &str, events: usize, transit_nanos: u64) {
        if let Some(transit) = self.timing.transits.get_mut(sender) {
            transit.events += events as u64;
            transit.seconds += events as f64 * transit_nanos as f64 / 1e9;
        }
    }

    /// Notes that events have crossed a fused stream to this operator, where they now wait.
    pub fn on_handed(&mut self, sender: &str, events: u64, now: Nanos) {
        self.on_batch(sender, events as usize, 0);
        self.count_time(now);
        self.waiting[0] += events;
        self.sample.levels.iter_mut().for_each(|levels| levels.backlog_events += events);
    }

    /// Notes that events have left this operator over a fused stream.
    pub fn on_handed_on(&mut self, events: u64, now: Nanos) {
        self.count_time(now);
        self.waiting[1] = self.waiting[1].saturating_sub(events);
        if let Some(levels) = &mut self.sample.levels {
            levels.backlog_events = levels.backlog_events.saturating_sub(events);
        }
    }

    pub fn record(&mut self, now: Nanos, activity: Activity, cpu: Nanos, levels: Levels) {
        self.count_time(now);
        match levels {
            Levels::Absent => return self.running_since = None,
            Levels::Unchanged => {
                let [before, after] =
                    [self.waiting, activity.left_waiting].map(|[input, output]| input + output);
                if let Some(levels) = &mut self.sample.levels {
                    levels.backlog_events = (levels.backlog_events + after).saturating_sub(before);
                }
            }
            Levels::New(mut levels, overdue) => {
                if let Some(surveyed) = self.sample.levels.take_if(|_| levels.totals.is_none()) {
                    (levels.totals, levels.awaited_input) = (surveyed.totals, surveyed.awaited_input);
                }
                (self.sample.levels, self.overdue) = (Some(levels), overdue);
            }
        }
        // `now` is when the turn began, and a sample may have counted part of the turn already.
        self.running_since = self.running_since.max(Some(now));
        self.waiting = activity.left_waiting;
        self.timing.queued_seconds += activity.read_late_nanos / 1e9;
        self.timing.handling_seconds += activity.events_in as f64 * clock::seconds(activity.elapsed);
        self.timing.busy_seconds +=
            if activity.events_in > 0 { clock::seconds(activity.elapsed) } else { 0.0 };
        self.sample.events_in += activity.events_in;
        self.sample.bytes_in += activity.bytes_in;
        self.sample.events_out += activity.events_out;
        self.sample.bytes_out += activity.bytes_out;
        self.sample.shed_events += activity.shed_events;
        self.sample.output_events.resize(self.sample.outputs.len(), 0);
        self.sample
            .output_events
            .iter_mut()
            .zip(activity.stream_events)
            .for_each(|(sum, events)| *sum += events);
        self.sample.cpu_seconds += clock::seconds(cpu);
        for ((lane, nanos), events) in activity.latencies {
            self.latencies[lane].get_or_insert_default().record(nanos.div_ceil(1000), events);
        }
    }

    fn count_time(&mut self, now: Nanos) {
        if let Some(since) = self.running_since.as_mut().filter(|since| **since < now) {
            let seconds = clock::seconds(now - std::mem::replace(since, now));
            self.sample.seconds += seconds;
            // Little's law gives the total wait, so no event needs a timestamp of its own.
            self.timing.queued_seconds += self.waiting[0] as f64 * seconds;
            self.timing.unsent_seconds += self.waiting[1] as f64 * seconds;
        }
    }

    /// Returns the sample, or `None` if the operator has not run here since the last one.
    pub fn take(&mut self, now: Nanos) -> Option<pb::OperatorSample> {
        self.count_time(now);
        let pb::OperatorSample { name, epoch, outputs, levels, .. } = self.sample.clone();
        let next = pb::OperatorSample { name, epoch, outputs, levels, ..Default::default() };
        let mut sample = std::mem::replace(&mut self.sample, next);
        let transits: BTreeMap<_, _> =
            self.timing.transits.keys().map(|sender| (sender.clone(), pb::Transit::default())).collect();
        sample.timing =
            Some(std::mem::replace(&mut self.timing, pb::Timing { transits, ..Default::default() }));
        sample.offered_events = self.overdue.map(|overdue| {
            (sample.events_in + overdue).saturating_sub(std::mem::replace(&mut self.overdue_before, overdue))
                as f64
        });
        for (histogram, priority) in self.latencies.iter_mut().zip(PRIORITIES) {
            let histogram = histogram.take().map(|histogram| histogram.to_message());
            sample.latencies.extend(
                histogram.is_some().then(|| pb::PriorityLatency { priority: priority.into(), histogram }),
            );
        }
        (sample.seconds > 0.0).then_some(sample)
    }
}

#[cfg(test)]
mod tests {
    use weir_operators::api::clock::SECOND;

    use super::*;

    #[test]
    fn a_turn_that_spans_a_sample_has_its_time_counted_once() {
        let mut meter = Meter::default();
        meter.record(0, Activity::default(), 0, Levels::Unchanged);
        assert_eq!(meter.take(SECOND).unwrap().seconds, 1.0);
        let turn = Activity { events_in: 4, elapsed: SECOND, ..Activity::default() };
        meter.record(SECOND / 4, turn, 0, Levels::Unchanged);
        assert_eq!(meter.take(2 * SECOND).unwrap().seconds, 1.0);
    }

    #[test]
    fn waits_are_summed_over_events_and_start_anew_with_each_sample() {
        let mut meter = Meter::default();
        meter.describe("b", 1, vec!["a".into()], vec![]);
        meter.on_batch("a", 10, SECOND as u64 / 4);
        meter.on_batch("stranger", 10, SECOND as u64);
        let turn =
            Activity { events_in: 4, elapsed: SECOND / 2, left_waiting: [6, 1], ..Activity::default() };
        meter.record(0, turn, 0, Levels::New(Default::default(), None));
        let timing = meter.take(2 * SECOND).unwrap().timing.unwrap();
        assert_eq!((timing.queued_seconds, timing.handling_seconds, timing.unsent_seconds), (12.0, 2.0, 2.0));
        assert_eq!(timing.transits, [("a".into(), pb::Transit { events: 10, seconds: 2.5 })].into());
        let timing = meter.take(3 * SECOND).unwrap().timing.unwrap();
        assert_eq!(
            (timing.queued_seconds, timing.handling_seconds, timing.transits["a"].events),
            (6.0, 0.0, 0)
        );
    }
}
