//! Adds to each record the value that one field had in its key's record before.

use prost::Message;
use weir_model::{
    catalog::{FieldUse, Settings},
    reader::Fields,
};
use weir_record::{Record, Value};

use super::{
    keyed::Kept,
    per_key::{PerKey, Step},
    settings::{Series, series},
};
use crate::api::{Build, BuildArgs, BuiltOperator, Config, Kind, Manual, Out};

pub const KIND: Kind =
    Kind::new("previous", "Adds the value that a field had before", read).described_by(&MANUAL);

const MANUAL: Manual = Manual {
    about: "It adds the last value that the key had in `field`, in the order of arrival. A gap is no value. The result \
        is null for a key's first record, and for a dead letter that is sent again.",
    example: "{key: door, field: state, into: was}",
    settings: &[
        ("field", "The value of this field is remembered. It may be of any type."),
        ("into", "This field takes the result. The default is `previous`."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
struct Previous(Series);

fn read(fields: &Fields) -> Option<Config> {
    Some(Config::of(Previous(series(fields, "previous")?)))
}

impl Settings for Previous {
    fn fields(&self) -> FieldUse {
        self.0.fields()
    }

    fn has_state(&self) -> bool {
        true
    }

    fn optional_fields(&self) -> Vec<&str> {
        vec![&self.0.field]
    }

    fn timeout_seconds(&self) -> Option<f64> {
        self.0.keys.forget_after_seconds
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>().is_some_and(|old| self.0.continues(&old.0))
    }
}

impl Build for Previous {
    fn build(&self, args: &BuildArgs) -> anyhow::Result<BuiltOperator> {
        Ok(BuiltOperator::operator(PerKey::new(&self.0.keys, self.clone(), args)))
    }
}

#[derive(Message)]
struct Last {
    #[prost(bytes = "vec", tag = "1")]
    raw: Vec<u8>,
}

impl Kept for Last {}

impl Step for Previous {
    type State = Last;
    type Reading = ();

    fn read(&self, _: &Record) -> Result<(), String> {
        Ok(())
    }

    fn step(&self, last: &mut Last, (): (), record: &Record, out: &mut Out) {
        let (Series { field, into, .. }, is_in_turn) = (&self.0, out.cause.redriven_from().is_none());
        out.push(
            record.with(&[(into, Value::decode(&last.raw).filter(|_| is_in_turn).unwrap_or(Value::Null))]),
        );
        if let Some(raw) =
            record.raw_value(field).filter(|raw| is_in_turn && Value::decode(raw) != Some(Value::Null))
        {
            raw.clone_into(&mut last.raw);
        }
    }

    fn describe(&self, last: &Last) -> serde_json::Value {
        let record: Record =
            [("last", Value::decode(&last.raw).unwrap_or(Value::Null))].into_iter().collect();
        serde_json::from_str(&record.json()).unwrap_or_default()
    }
}
