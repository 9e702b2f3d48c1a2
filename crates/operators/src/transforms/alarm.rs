//! Raises an alarm once a condition has held for some time, and clears it once another has.

use prost::Message;
use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{duration, expression, optional_text},
    },
    expression::Expression,
    pipeline::replicas::operator_of,
    reader::Fields,
    units::DURATION,
};
use weir_record::{Record, Value};

use super::{
    expression::holds,
    keyed::Kept,
    timeline::{Moment, Rule, Timeline, millis, timeline},
};
use crate::api::{
    Build, BuildArgs, BuiltOperator, Config, Kind, Manual, Out, StoredEvent,
    clock::{self, Nanos},
    event_time::EventTime,
};

pub const KIND: Kind =
    Kind::new("alarm", "Raises an alarm when a condition has held for some time, and clears it", read)
        .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "It sends one record when a key's alarm is raised and one when it is cleared. Each is the key's latest \
        reading with four more fields: `alarm` has the alarm's name, `alarm_state` is `raised` or `cleared`, \
        `alarm_since` is when the condition began, and `alarm_time` is when the state changed. Times are Unix \
        milliseconds.\n\n\
        A reading holds until the next one, so a sensor that reports only changes raises the alarm too, \
        up to ten seconds later. Time in which the input is cut off does not count. A null in a field of the condition \
        is a gap, and changes nothing. A reading that is older than the key's latest is rejected. A dead letter that \
        is sent again changes nothing if its reading is older than that, or than both `for` and a minute.",
    example: "{key: sensor, when: \"temperature > 8\", for: 5min, clear: \"temperature < 7\"}",
    settings: &[
        ("when", "The alarm is raised once this CEL expression has been true for `for`."),
        ("for", "The condition must hold this long. By default one reading is enough."),
        (
            "clear",
            "The alarm is cleared once this expression is true and `when` is not. A gap between the two gives \
            hysteresis. By default it is cleared as soon as `when` is false.",
        ),
        ("clear_for", "The condition for clearing must hold this long. By default one reading is enough."),
        ("name", "This goes into the field `alarm`. The default is the operator's name."),
    ],
};

pub const FIELDS: [&str; 4] = ["alarm", "alarm_state", "alarm_since", "alarm_time"];
/// A timer waits a tenth longer than the condition must hold, up to this, so that a reading that is due then decides.
const LONGEST_GRACE_MILLIS: i64 = 10_000;
const LEAST_STALE_MILLIS: i64 = 60_000;

#[derive(Clone, Debug, PartialEq)]
struct Alarm {
    timeline: Timeline,
    name: Option<String>,
    when: Expression,
    clear: Option<Expression>,
    /// The conditions for raising and for clearing must hold this long.
    seconds: [f64; 2],
}

fn read(fields: &Fields) -> Option<Config> {
    let when = fields.require("when", "\"temperature > 8\"").and_then(|field| expression(&field));
    let clear = fields.get("clear").and_then(|field| expression(&field));
    let seconds = ["for", "clear_for"].map(|key| {
        let set =
            fields.get(key).filter(|field| field.quantity(&DURATION).is_some_and(|seconds| seconds != 0.0));
        set.and_then(duration).unwrap_or_default()
    });
    let (name, timeline) = (optional_text(fields, "name"), timeline(fields));
    Some(Config::of(Alarm { timeline, name, when: when?, clear, seconds }))
}

impl Settings for Alarm {
    fn fields(&self) -> FieldUse {
        self.timeline.fields().adding(FIELDS)
    }

    fn has_state(&self) -> bool {
        true
    }

    fn expressions(&self) -> Vec<(String, &Expression)> {
        let clear = self.clear.iter().map(|clear| ("clear".to_owned(), clear));
        clear.chain([("when".to_owned(), &self.when)]).collect()
    }

    fn timeout_seconds(&self) -> Option<f64> {
        self.timeline.timeout_seconds(&self.seconds)
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| self.timeline.continues(&old.timeline))
    }
}

impl Build for Alarm {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        self.timeline.build(Alarm { name: Some(name_or_own(&self.name, args)), ..self.clone() }, args)
    }

    fn event_time(&self) -> Option<&EventTime> {
        Some(&self.timeline.time)
    }
}

pub fn name_or_own(name: &Option<String>, args: &BuildArgs) -> String {
    name.clone().unwrap_or_else(|| operator_of(&args.spec.name).to_owned())
}

/// Makes the record that tells of an alarm. The times are when its condition began, and when its state changed.
pub fn notice(record: &Record, name: &str, is_raised: bool, times: [i64; 2]) -> Record {
    let state = Value::Text(if is_raised { "raised" } else { "cleared" });
    let values = [Value::Text(name), state, Value::Integer(times[0]), Value::Integer(times[1])];
    record.with(&FIELDS.into_iter().zip(values).collect::<Vec<_>>())
}

#[derive(Message)]
struct State {
    /// While the alarm is raised, this is when its condition began.
    #[prost(sint64, optional, tag = "1")]
    raised_since: Option<i64>,
    #[prost(message, optional, tag = "2")]
    pending: Option<Pending>,
}

/// The condition that would change the alarm's state holds, but has not held for long enough.
#[derive(Message)]
struct Pending {
    #[prost(sint64, tag = "1")]
    since: i64,
    #[prost(int64, tag = "2")]
    due: Nanos,
    #[prost(message, required, tag = "3")]
    latest: StoredEvent,
}

impl Kept for State {
    fn alarm(&self) -> Option<Nanos> {
        self.pending.as_ref().map(|pending| pending.due)
    }
}

/// Returns `None` if the expression fails for a gap in one of its fields.
fn holds_or_gap(condition: &Expression, record: &Record) -> Result<Option<bool>, String> {
    match holds(condition, record) {
        Err(_) if condition.paths().iter().any(|path| is_null(record, path)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn is_null(record: &Record, path: &String) -> bool {
    let revealed = record.revealing(std::slice::from_ref(path));
    revealed.as_ref().unwrap_or(record).get(path) == Some(Value::Null)
}

fn with_grace(wait: i64) -> i64 {
    wait + (wait / 10).min(LONGEST_GRACE_MILLIS)
}

impl Alarm {
    fn wait_millis(&self, state: &State) -> i64 {
        millis(self.seconds[usize::from(state.raised_since.is_some())])
    }

    fn turn(&self, state: &mut State, since: i64, record: &Record, out: &mut Out) {
        let (times, is_raised) = (
            [state.raised_since.unwrap_or(since), since + self.wait_millis(state)],
            state.raised_since.is_none(),
        );
        state.raised_since = is_raised.then_some(since);
        out.push(notice(record, self.name.as_deref().unwrap_or_default(), is_raised, times));
    }
}

impl Rule for Alarm {
    type State = State;
    /// This says whether the reading speaks for raising the alarm, and whether for clearing it.
    type Reading = Option<[bool; 2]>;

    fn read(&self, record: &Record) -> Result<Self::Reading, String> {
        let Some(raises) = holds_or_gap(&self.when, record)? else { return Ok(None) };
        let clears = self.clear.as_ref().map_or(Ok(Some(true)), |clear| holds_or_gap(clear, record))?;
        Ok(Some([raises, !raises && clears == Some(true)]))
    }

    fn step(&self, state: &mut State, reading: Self::Reading, at: Moment, record: &Record, out: &mut Out) {
        let stale_after = millis(self.seconds[0]).max(LEAST_STALE_MILLIS);
        let is_stale = out
            .cause
            .redriven_from()
            .is_some_and(|then| clock::wall_millis() - then.min(at.millis) > stale_after);
        let Some(speaks_for) = reading.filter(|_| !is_stale) else { return };
        // In a backlog no timer runs, so the readings' own times must lead to the same result.
        if state
            .pending
            .as_ref()
            .is_some_and(|pending| at.millis > pending.since + with_grace(self.wait_millis(state)))
        {
            let cause = out.cause;
            self.on_alarm(state, out);
            out.caused_by(cause);
        }
        let since = state.pending.take().map_or(at.millis, |pending| pending.since.min(at.millis));
        let wait = self.wait_millis(state);
        if !speaks_for[usize::from(state.raised_since.is_some())] {
            return;
        }
        if at.millis >= since + wait {
            return self.turn(state, since, record, out);
        }
        let due = at.clock_at(since + with_grace(wait));
        state.pending = Some(Pending { since, due, latest: StoredEvent::new(record, out.cause) });
    }

    fn on_alarm(&self, state: &mut State, out: &mut Out) {
        if let Some(Pending { since, latest, .. }) = state.pending.take() {
            self.turn(state, since, &out.timed_out(latest), out);
        }
    }

    fn describe(&self, state: &State) -> serde_json::Value {
        let changing_since = state.pending.as_ref().map(|pending| pending.since);
        serde_json::json!({"raised": state.raised_since.is_some(), "raised_since": state.raised_since, "changing_since": changing_since})
    }
}
