//! Passes a key's reading only if it differs enough from the last one passed, or a heartbeat is due.

use bytes::Bytes;
use prost::Message;
use weir_model::{
    catalog::{
        FieldUse, Settings,
        settings::{distinct_names, duration, number},
    },
    reader::Fields,
};
use weir_record::{Record, Value};

use super::{
    keyed::Kept,
    timeline::{Moment, Rule, Timeline, millis, timeline},
};
use crate::api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, Out, event_time::EventTime};

pub const KIND: Kind =
    Kind::new("deadband", "Passes a reading only if it has changed, or a heartbeat is due", read)
        .described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "It passes a key's first record, and then each in which one of the `fields` differs from the last value \
        that was passed, so a slow drift is reported too. A change to or from null always counts. A field that a \
        record lacks has not changed, and a reading that is older than the key's latest is rejected.",
    example: "{key: sensor, fields: [temperature], by: 0.5, heartbeat: 15min}",
    settings: &[
        ("fields", "These fields are compared. They may hold any value."),
        ("by", "A number must change by more than this. The default is 0."),
        (
            "by_percent",
            "A number must also change by more than this share of its last value. The default is 0.",
        ),
        ("heartbeat", "A reading passes anyway once the last one passed is this old. No reading is made up."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
struct Deadband {
    timeline: Timeline,
    fields: Vec<String>,
    by: f64,
    by_percent: f64,
    heartbeat_seconds: Option<f64>,
}

fn read(fields: &Fields) -> Option<Config> {
    let compared = fields.require("fields", "[temperature]").and_then(distinct_names);
    let [by, by_percent] =
        ["by", "by_percent"].map(|key| number(fields, key, 0.0..=1e18).unwrap_or_default());
    let (heartbeat_seconds, timeline) = (fields.get("heartbeat").and_then(duration), timeline(fields));
    Some(Config::of(Deadband { timeline, fields: compared?, by, by_percent, heartbeat_seconds }))
}

impl Settings for Deadband {
    fn fields(&self) -> FieldUse {
        self.timeline.fields().reading("fields", &self.fields)
    }

    fn has_state(&self) -> bool {
        true
    }

    fn optional_fields(&self) -> Vec<&str> {
        self.fields.iter().map(String::as_str).collect()
    }

    fn timeout_seconds(&self) -> Option<f64> {
        self.timeline.timeout_seconds(&[])
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| self.timeline.continues(&old.timeline))
    }
}

impl Build for Deadband {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        self.timeline.build(self.clone(), args)
    }

    fn event_time(&self) -> Option<&EventTime> {
        Some(&self.timeline.time)
    }
}

#[derive(Message)]
struct Passed {
    /// This is a record with the last value of each field that was passed.
    #[prost(bytes = "bytes", tag = "1")]
    values: Bytes,
    #[prost(sint64, tag = "2")]
    millis: i64,
}

impl Kept for Passed {}

impl Deadband {
    fn differ(&self, old: Value, new: Value) -> bool {
        let band = |old: f64| self.by.max(old.abs() * self.by_percent / 100.0);
        match old.number().zip(new.number()) {
            // In binary, 20.3 and 20.2 are a little more than 0.1 apart.
            Some((old, new)) if band(old) > 0.0 => {
                (new - old).abs() > band(old) + 4.0 * f64::EPSILON * old.abs().max(new.abs())
            }
            Some(_) => old.key() != new.key(),
            None => old.canonical() != new.canonical(),
        }
    }
}

impl Rule for Deadband {
    type State = Passed;
    type Reading = ();

    fn read(&self, record: &Record) -> Result<(), String> {
        let has_any = self.fields.iter().any(|field| record.raw(field).is_some());
        if has_any { Ok(()) } else { Err("the record has none of the `fields`".to_owned()) }
    }

    fn step(&self, passed: &mut Passed, (): (), at: Moment, record: &Record, out: &mut Out) {
        let old = Record::from_bytes(&passed.values);
        let has_changed = |field: &String| {
            record.get(field).is_some_and(|new| old.get(field).is_none_or(|old| self.differ(old, new)))
        };
        let is_due = self
            .heartbeat_seconds
            .is_some_and(|seconds| !(0..millis(seconds)).contains(&(at.millis - passed.millis)));
        if is_due || self.fields.iter().any(has_changed) {
            let values = self
                .fields
                .iter()
                .filter_map(|field| Some((field.as_str(), record.get(field).or(old.get(field))?)));
            *passed = Passed { values: values.collect::<Record>().to_shared(), millis: at.millis };
            out.pass();
        }
    }

    fn describe(&self, passed: &Passed) -> serde_json::Value {
        let values =
            serde_json::from_str::<serde_json::Value>(&Record::from_bytes(&passed.values).json()).ok();
        serde_json::json!({"passed": values, "time": passed.millis})
    }
}
