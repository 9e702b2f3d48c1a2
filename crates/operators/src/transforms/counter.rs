//! Turns the readings of a counter into what it has gained since the one before.

use prost::Message;
use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{duration, number, required_text, text_or},
    },
    reader::Fields,
};
use weir_record::{Record, Value};

use super::{
    keyed::{Kept, bounded_reading},
    timeline::{Moment, Rule, Timeline, timeline},
};
use crate::api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, Out, event_time::EventTime};

pub const KIND: Kind =
    Kind::new("counter", "Adds the increase and the rate of a counter that may reset or wrap", read)
        .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "It adds three fields to each record: `increase` is what the counter has gained since the key's last reading, \
        `rate` is that gain for each `per`, and `increase_since` is the time of that last reading. To add up a day, \
        give the window `time: increase_since`, so that the reading at midnight counts for the day that it ends.\n\n\
        A fall of more than a tenth is a reset, after which the whole reading is the increase. A smaller fall is \
        jitter, and gains nothing until the counter has passed its old value. A single zero between two readings that \
        go on from each other is a glitch. The increase is null for a key's first reading, for a gap or a negative value, and for a \
        reading that is older than the key's latest. The rate is also null for records without a time.",
    example: "{key: meter, field: kwh, per: 1h, rate_into: kw}",
    settings: &[
        ("field", "This field holds the counter."),
        (
            "into",
            "This field takes the increase, and the one with `_since` behind its name the time. The default is `increase`.",
        ),
        ("rate_into", "This field takes the rate. The default is `rate`."),
        ("per", "The rate is the increase in this much time. The default is 1s."),
        (
            "wraps_at",
            "The counter goes back to 0 when it would reach this value, such as 65536. A fall that is explained by \
            a gain of less than half of that is a wrap, and not a reset.",
        ),
    ],
};

/// A counter that keeps this share of its value has not been reset.
const JITTER: f64 = 0.9;
/// Up to here a float holds every integer.
const EXACT_INTEGERS: f64 = (1u64 << 53) as f64;

#[derive(Clone, Debug, PartialEq)]
struct Counter {
    timeline: Timeline,
    field: String,
    /// These fields take the increase, the rate, and the time of the reading before.
    into: [String; 3],
    per_seconds: f64,
    wraps_at: Option<f64>,
}

fn read(fields: &Fields) -> Option<Config> {
    let (field, increase) = (required_text(fields, "field", "kwh"), text_or(fields, "into", "increase"));
    let (since, rate) = (format!("{increase}_since"), text_or(fields, "rate_into", "rate"));
    if [&increase, &since].contains(&&rate) {
        fields
            .fail::<()>("the increase and the rate would go into one field", "change `into` or `rate_into`");
    }
    let (per_seconds, wraps_at) =
        (fields.get("per").and_then(duration).unwrap_or(1.0), number(fields, "wraps_at", 1.0..=1e20));
    let timeline = timeline(fields);
    Some(Config::of(Counter {
        timeline,
        field: field?,
        into: [increase, rate, since],
        per_seconds,
        wraps_at,
    }))
}

impl Settings for Counter {
    fn fields(&self) -> FieldUse {
        self.timeline.fields().reading("field", [&self.field]).adding(&self.into)
    }

    fn has_state(&self) -> bool {
        true
    }

    fn optional_fields(&self) -> Vec<&str> {
        vec![&self.field]
    }

    fn timeout_seconds(&self) -> Option<f64> {
        self.timeline.timeout_seconds(&[])
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| self.timeline.continues(&old.timeline) && self.field == old.field)
    }
}

impl Build for Counter {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        self.timeline.build(self.clone(), args)
    }

    fn event_time(&self) -> Option<&EventTime> {
        Some(&self.timeline.time)
    }
}

#[derive(Message)]
struct Count {
    #[prost(double, optional, tag = "1")]
    value: Option<f64>,
    #[prost(sint64, tag = "2")]
    millis: i64,
    /// The counter has read zero since it had this value.
    #[prost(double, optional, tag = "3")]
    before_zero: Option<f64>,
}

impl Kept for Count {}

/// Drops the digits that only come from binary fractions, so that 1000.3 less 1000.1 is 0.2.
fn rounded(difference: f64, of: f64) -> f64 {
    let scale = 10f64.powi(14 - of.abs().max(1.0).log10().ceil() as i32);
    if scale > 1.0 { (difference * scale).round() / scale } else { difference }
}

impl Counter {
    /// Returns what the counter has gained, and the value to go on from.
    fn gain(&self, old: f64, new: f64) -> (f64, f64) {
        let wrapped = self
            .wraps_at
            .map(|end| (end - old + new, end))
            .filter(|(gain, end)| (0.0..end / 2.0).contains(gain));
        match wrapped {
            _ if new >= old => (rounded(new - old, new), new),
            Some((gain, end)) => (rounded(gain, end), new),
            None if new >= old - (1.0 - JITTER) * old => (0.0, old),
            None => (new, new),
        }
    }

    fn emit(&self, record: &Record, [increase, rate]: [Value; 2], since: i64, out: &mut Out) {
        let [into, rate_into, since_into] = &self.into;
        out.push(record.with(&[(into, increase), (rate_into, rate), (since_into, Value::Integer(since))]));
    }
}

impl Rule for Counter {
    type State = Count;
    type Reading = Option<f64>;

    fn read(&self, record: &Record) -> Result<Option<f64>, String> {
        // Devices send -1 and the like for a reading that has failed.
        Ok(bounded_reading(record, &self.field)?.filter(|reading| *reading >= 0.0))
    }

    fn step(&self, count: &mut Count, reading: Option<f64>, at: Moment, record: &Record, out: &mut Out) {
        let (Some(old), Some(new)) = (count.value.filter(|_| !at.is_set_back), reading) else {
            if reading.is_some() {
                *count = Count { value: reading, millis: at.millis, before_zero: None };
            }
            // A window behind it has not gone beyond the last reading, and the next increase starts there.
            let since = if count.value.is_some() { count.millis } else { at.millis };
            return self.emit(record, [Value::Null; 2], since, out);
        };
        // Only the next reading tells whether a zero was a glitch, a reset or a wrap.
        let before_zero = (new == 0.0).then(|| count.before_zero.unwrap_or(old));
        let (gain, value) = match count.before_zero {
            _ if new == 0.0 => (0.0, 0.0),
            Some(before) if new >= before / JITTER => (new, new),
            before => self.gain(before.unwrap_or(old), new),
        };
        let since = std::mem::replace(count, Count { value: Some(value), millis: at.millis, before_zero })
            .millis
            .min(at.millis);
        let is_whole = matches!(record.get(&self.field), Some(Value::Integer(_)))
            && gain.fract() == 0.0
            && gain < EXACT_INTEGERS;
        let increase = if is_whole { Value::Integer(gain as i64) } else { Value::float(gain) };
        let rate = gain * self.per_seconds * 1e3 / (at.millis - since) as f64;
        self.emit(
            record,
            [increase, if at.is_own { Value::float(rounded(rate, rate)) } else { Value::Null }],
            since,
            out,
        );
    }

    fn on_late(&self, count: &Count, record: &Record, out: &mut Out) {
        self.emit(record, [Value::Null; 2], count.millis, out);
    }

    fn describe(&self, count: &Count) -> serde_json::Value {
        serde_json::json!({"value": count.value, "time": count.millis})
    }
}
