//! The shared part of the operators that follow each key's readings in the order of their own times.

use prost::Message;
use weir_model::{catalog::FieldUse, reader::Fields};
use weir_proto::v1 as pb;
use weir_record::Record;

use super::{
    keyed::{Due, Kept, Keyed, state_is_in, write_key},
    settings::{Keys, keys},
};
use crate::api::{
    BuildArgs, BuiltOperator, Input, Operator, Out,
    clock::{self, Nanos},
    event_time::{self, EventTime, event_time},
};

/// A key whose readings have all been late for this long, and this many times, has a clock that was set back.
const LONGEST_LATE_MILLIS: i64 = 60_000;
const MOST_LATE_READINGS: u32 = 3;
/// A time that is this far ahead of the readings before and after it was a glitch.
const GLITCH_MILLIS: i64 = 3_600_000;
const DAY_MILLIS: i64 = 86_400_000;

/// These settings say what makes a series, and how its readings are timed.
#[derive(Clone, Debug, PartialEq)]
pub struct Timeline {
    pub keys: Keys,
    pub time: EventTime,
}

pub fn timeline(fields: &Fields) -> Timeline {
    Timeline { keys: keys(fields), time: event_time(fields) }
}

impl Timeline {
    pub fn fields(&self) -> FieldUse {
        FieldUse::passing().reading("key", &self.keys.fields).reading("time", self.time.named())
    }

    pub fn continues(&self, old: &Timeline) -> bool {
        (&self.keys.fields, &self.time.field) == (&old.keys.fields, &old.time.field)
    }

    /// Returns the shortest of the operator's own timeouts and the one after which keys are forgotten.
    pub fn timeout_seconds(&self, own: &[f64]) -> Option<f64> {
        own.iter()
            .copied()
            .filter(|seconds| *seconds > 0.0)
            .chain(self.keys.forget_after_seconds)
            .reduce(f64::min)
    }

    pub fn build(&self, rule: impl Rule + 'static, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        let series = Keyed::new(&args.context.store, 0, self.keys.max, self.keys.forget_after_seconds);
        Ok(BuiltOperator::operator(Follower { rule, timeline: self.clone(), key: Vec::new(), series }))
    }
}

#[derive(Clone, Copy)]
pub struct Moment {
    /// This is the reading's own time, or else that of its arrival.
    pub millis: i64,
    pub is_own: bool,
    /// The key's clock was set back before this reading.
    pub is_set_back: bool,
    /// This is the time on the operator's clock, on which timers are set.
    pub clock: Nanos,
}

impl Moment {
    /// Returns when the operator's clock will have reached a time of the readings.
    pub fn clock_at(&self, millis: i64) -> Nanos {
        self.clock.saturating_add(millis.saturating_sub(self.millis).saturating_mul(clock::MILLISECOND))
    }
}

pub fn millis(seconds: f64) -> i64 {
    (seconds * 1e3).round() as i64
}

pub trait Rule: Send {
    type State: Kept;
    type Reading;

    /// Everything that can fail does so here, before any state changes.
    fn read(&self, record: &Record) -> Result<Self::Reading, String>;

    fn step(
        &self,
        state: &mut Self::State,
        reading: Self::Reading,
        at: Moment,
        record: &Record,
        out: &mut Out,
    );

    /// Takes a reading that is older than one which its key has had. A dead letter has been superseded by that
    /// one, and would otherwise stay a dead letter for good.
    fn on_late(&self, _: &Self::State, record: &Record, out: &mut Out) {
        if out.cause.redriven_from().is_none() {
            out.reject("it is late: its key has had a newer reading".to_owned(), record.clone());
        }
    }

    /// Handles the state's [`Kept::alarm`], and must move it.
    fn on_alarm(&self, _: &mut Self::State, _: &mut Out) {}

    fn on_end(&self, _: &mut Self::State, _: &mut Out) {}

    fn describe(&self, state: &Self::State) -> serde_json::Value;
}

/// This is a stored format.
#[derive(Message)]
#[prost(skip_debug)]
struct Series<S: Kept> {
    #[prost(message, required, tag = "1")]
    state: S,
    /// These are the times of the last two readings that were taken.
    #[prost(sint64, optional, tag = "2")]
    latest: Option<i64>,
    #[prost(sint64, optional, tag = "3")]
    before: Option<i64>,
    /// Since this time of day, every reading has been late.
    #[prost(sint64, optional, tag = "4")]
    late_since: Option<i64>,
    #[prost(uint32, tag = "5")]
    late_readings: u32,
}

impl<S: Kept> Kept for Series<S> {
    fn alarm(&self) -> Option<Nanos> {
        self.state.alarm()
    }
}

impl<S: Kept> Series<S> {
    /// Returns `None` for a late reading, and else whether the key's clock was set back before it. One wrong time must
    /// not make all that follow it late.
    fn take(&mut self, millis: i64, out: &mut Out) -> Option<bool> {
        let Some(latest) = self.latest.filter(|latest| millis < *latest) else {
            (self.before, self.latest, self.late_since, self.late_readings) =
                (self.latest, Some(millis), None, 0);
            return Some(false);
        };
        if out.cause.redriven_from().is_some() {
            return None;
        }
        out.depends_on_time();
        let (now, ahead) = (clock::wall_millis(), latest - millis);
        let was_glitch = ahead > GLITCH_MILLIS
            && self
                .before
                .map_or(latest > now + DAY_MILLIS, |before| (1..ahead / 10).contains(&(millis - before)));
        self.late_readings = self.late_readings.saturating_add(1);
        let is_set_back = now - *self.late_since.get_or_insert(now) >= LONGEST_LATE_MILLIS
            && self.late_readings >= MOST_LATE_READINGS;
        (was_glitch || is_set_back).then(|| {
            (self.latest, self.late_since, self.late_readings) = (Some(millis), None, 0);
            !was_glitch
        })
    }

    fn earliest_next(&self) -> Option<i64> {
        let latest = self.latest?;
        Some(event_time::earliest_after(
            latest,
            self.before.is_some_and(|before| latest - before >= event_time::HOUR_MILLIS),
        ))
    }
}

struct Follower<R: Rule> {
    rule: R,
    timeline: Timeline,
    key: Vec<u8>,
    series: Keyed<Series<R::State>>,
}

impl<R: Rule> Follower<R> {
    fn change(&mut self, key: &[u8], change: impl FnOnce(&R, &mut R::State)) {
        let Ok(Some(series)) = self.series.get_mut(key) else { return };
        let due = series.alarm();
        change(&self.rule, &mut series.state);
        let alarm = series.alarm();
        self.series.move_alarm(key, due, alarm);
    }
}

impl<R: Rule> Operator for Follower<R> {
    fn process(&mut self, &Input { record, time, .. }: &Input, out: &mut Out) -> Result<(), String> {
        write_key(&self.timeline.keys.fields, record, &mut self.key)?;
        let (reading, known) = (self.rule.read(record)?, self.series.get(&self.key)?);
        let latest = known.and_then(|own| own.latest);
        let own = self.timeline.time.read_if_there(record, known.and_then(Series::earliest_next))?;
        let millis = own.or(out.cause.redriven_from()).unwrap_or_else(|| {
            out.depends_on_time();
            clock::wall_millis().max(latest.unwrap_or(i64::MIN))
        });
        let series = self.series.touch(&self.key, time)?;
        let (due, at) = (series.alarm(), |is_set_back| Moment {
            millis,
            is_own: own.is_some(),
            is_set_back,
            clock: time,
        });
        match series.take(millis, out).map(at) {
            Some(at) => self.rule.step(&mut series.state, reading, at, record, out),
            None => self.rule.on_late(&series.state, record, out),
        }
        let alarm = series.alarm();
        self.series.move_alarm(&self.key, due, alarm);
        Ok(())
    }

    fn on_timer(&mut self, time: Nanos, out: &mut Out) -> bool {
        let Some((key, due)) = self.series.next_due(time) else { return false };
        match due {
            Due::Alarm => self.change(&key, |rule, state| rule.on_alarm(state, out)),
            Due::Silence => {
                self.change(&key, |rule, state| rule.on_end(state, out));
                drop(self.series.take(&key))
            }
        }
        true
    }

    fn on_end(&mut self, out: &mut Out) -> bool {
        let key = self.series.next_of_all();
        key.map(|key| self.change(&key, |rule, state| rule.on_end(state, out))).is_some()
    }

    state_is_in!(series, with_alarms);

    fn show(&mut self, query: &pb::StateQuery) -> anyhow::Result<Vec<pb::StateEntry>> {
        self.series.show(query, |series| self.rule.describe(&series.state))
    }
}
